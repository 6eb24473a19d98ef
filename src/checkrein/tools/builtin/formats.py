"""The text of each kind of document. A `ValueError` says why there is none."""

import io
import re
import threading
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import Any

from checkrein.errors import missing_extra
from checkrein.tables import Row, read_rows
from checkrein.textfiles import MAX_BYTES, decode_text
from checkrein.tools.builtin.passages import Passage, from_markdown, pack

_UNSEEN = "script, style, template, svg, iframe, nav, [hidden]"
_pdfium = threading.Lock()  # PDFium must not be entered by two threads at once


def html_text(html: str, check: Callable[[], None] = lambda: None) -> str:
    """What a reader of the page sees, as Markdown without link targets and images.

    `check` is called at each tag and text, and may raise to stop the work.
    """
    from bs4 import BeautifulSoup
    from bs4.element import PageElement, Tag
    from markdownify import MarkdownConverter

    class Soup(BeautifulSoup):
        def handle_data(self, data: str) -> None:
            check()
            super().handle_data(data)

        def endData(self, *args: Any, **keywords: Any) -> None:
            check()
            super().endData(*args, **keywords)

    class CheckedTag(Tag):
        @property
        def children(self) -> Iterator[PageElement]:
            check()
            return super().children

    with warnings.catch_warnings(action="ignore"):  # about input that looks like XML or a URL
        soup = Soup(html, "html.parser", element_classes={Tag: CheckedTag})
    for element in soup.select(_UNSEEN):
        check()
        element.extract()
    if title := soup.find("title"):
        if soup.find("h1"):
            title.extract()
        else:
            title.name = "h1"
    converter = MarkdownConverter(
        heading_style="atx",
        bullets="-",
        strip=["a", "img", "b", "strong", "i", "em"],
        escape_asterisks=False,
        escape_underscores=False,
        table_infer_header=True,
    )
    try:
        text = converter.convert_soup(soup)
    except RecursionError:  # old pages leave hundreds of tags open
        text = soup.get_text("\n")
    return re.sub(r"\n{3,}", "\n\n", text).strip()


def pdf_pages(data: bytes, check: Callable[[], None] = lambda: None) -> list[str]:
    try:
        import pypdfium2  # type: ignore[import-untyped]
    except ImportError:
        raise missing_extra("documents", "Reading PDF") from None
    pages = []
    with _pdfium:
        try:
            with pypdfium2.PdfDocument(data) as document:
                for page in document:
                    check()
                    pages.append(page.get_textpage().get_text_range())
        except pypdfium2.PdfiumError as error:
            locked = "password" in str(error).lower()
            raise ValueError("it needs a password" if locked else "it is no valid PDF") from None
    if not any(page.strip() for page in pages):
        raise ValueError("it has no text; a scan needs OCR first")
    # PDFium marks a hyphen that it found at the end of a line.
    return [re.sub("[\x02\ufffe]", "", page).replace("\r\n", "\n") for page in pages]


def _pdf(data: bytes) -> Iterator[Passage]:
    for number, page in enumerate(pdf_pages(data), 1):
        yield from (Passage(f"page {number}", part.text) for part in from_markdown(page))


def _word(data: bytes) -> Iterator[Passage]:
    try:
        import mammoth  # type: ignore[import-untyped]
    except ImportError:
        raise missing_extra("documents", "Reading Word files") from None
    if not zipfile.is_zipfile(io.BytesIO(data)):
        raise ValueError("it is damaged, needs a password, or is an old .doc file")
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        parts = [part for part in archive.infolist() if "/media/" not in part.filename]
    if sum(part.file_size for part in parts) > MAX_BYTES:
        raise ValueError(f"it unpacks to over {MAX_BYTES // 10**6} MB")
    converted = mammoth.convert_to_html(
        io.BytesIO(data),
        convert_image=lambda image: [],
        style_map="p[style-name='Title'] => h1:fresh",
        include_embedded_style_map=False,
    )
    return from_markdown(html_text(converted.value))


def _table(data: bytes) -> Iterator[Passage]:
    """Each row with its column names, since a row is found and read without its header."""
    rows = [
        (number, [" ".join(cell.split()) for cell in row])
        for number, (_, row) in enumerate(read_rows(_decoded(data), _regularity), 1)
        if "".join(row).strip() and not (number == 1 and row[0].startswith("sep="))
    ]
    # Titles and notes above the header fill fewer cells than it does. Its corner may be blank.
    filled = [1 + sum(map(bool, row[1:])) for _, row in rows[:50]]
    start = next((at for at, count in enumerate(filled) if count >= 0.7 * max(filled)), 0)
    lone = rows[: start if len(rows) > start + 1 else None]
    for number, row in lone:
        yield from (Passage(f"row {number}", part) for part in pack([" ".join(row)]))
    for number, row in rows[len(lone) + 1 :]:
        pairs = zip_longest(rows[start][1], row, fillvalue="")
        line = "; ".join(f"{name}: {cell}" if name else cell for name, cell in pairs if cell)
        yield from (Passage(f"row {number}", part) for part in pack([line]))


def _regularity(sample: list[Row]) -> tuple[int, int]:
    """How many rows share one width over 1, and that width."""
    widths = Counter(len(row.cells) for row in sample)
    return max(((rows, width) for width, rows in widths.items() if width > 1), default=(0, 0))


def _decoded(data: bytes) -> str:
    """Without the colour codes and padding of saved terminal output and exports."""
    return re.sub(r"\x1b\[[\d;]*m|\x00", "", decode_text(data))


def _text(data: bytes) -> Iterator[Passage]:
    return from_markdown(_decoded(data))


def _html(data: bytes) -> Iterator[Passage]:
    return from_markdown(html_text(decode_text(data)))


READERS: dict[str, Callable[[bytes], Iterator[Passage]]] = {
    **dict.fromkeys(["", ".md", ".markdown", ".mdx", ".txt", ".text", ".rst", ".adoc"], _text),
    **dict.fromkeys([".html", ".htm", ".xhtml"], _html),
    **dict.fromkeys([".csv", ".tsv"], _table),
    ".pdf": _pdf,
    ".docx": _word,
}
