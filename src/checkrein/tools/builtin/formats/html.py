"""HTML as Markdown, for web pages and for Word and PowerPoint files once they are converted."""

import re
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from checkrein.runtime.textfiles import decode_text
from checkrein.tools.builtin.formats.grid import Cell, unmerged
from checkrein.tools.builtin.formats.scripts import shifted

if TYPE_CHECKING:
    from bs4 import BeautifulSoup, Tag

MAX_TAGS = 1_000_000
LATIN_1 = ("iso-8859-1", "latin1")  # which servers and editors declare when they do not know

_UNSEEN = "script, style, template, svg, iframe, nav, [hidden]"


def html_text(
    html: bytes, check: Callable[[], None] = lambda: None, charset: str | None = None
) -> str:
    """What a reader of the page sees, as Markdown without link targets and images.

    `check` is called at each tag and text, and may raise to stop the work.
    """
    from markdownify import MarkdownConverter

    if not html:
        return ""  # the parser would log that it cannot decode it
    soup = _parsed(html, check, charset)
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
    )

    def markdown(tag: "Tag") -> str:
        try:
            return str(converter.convert_soup(tag))
        except RecursionError:  # old pages leave hundreds of tags open
            return tag.get_text("\n")

    for element in reversed(soup.find_all(["sup", "sub", "table"])):  # the inner ones first
        check()
        if element.name == "table":
            rows = _rows(element, markdown)
            element.append(soup.new_tag("p", string=_table(unmerged(rows))))
            element.name = "div"  # with its caption
        else:
            element.replace_with(shifted(element.get_text(), "^" if element.name == "sup" else "_"))
    return re.sub(r"\n{3,}", "\n\n", markdown(soup)).strip()


def _parsed(html: bytes, check: Callable[[], None], charset: str | None) -> "BeautifulSoup":
    from bs4 import BeautifulSoup
    from bs4.element import PageElement, Tag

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

    if html.count(b"<") > MAX_TAGS:
        raise ValueError(f"it has over {MAX_TAGS:,} tags; split it")
    with warnings.catch_warnings(action="ignore"):  # about input that looks like XML or a URL
        soup = Soup(
            html,
            "html.parser",
            from_encoding=charset,
            exclude_encodings=LATIN_1,
            element_classes={Tag: CheckedTag},
        )
    if soup.original_encoding not in (charset, soup.declared_html_encoding):
        decode_text(html)  # the parser had to guess, and it never says that the text is damaged
    return soup


def _rows(table: "Tag", markdown: Callable[["Tag"], str]) -> list[list[Cell]]:
    """Takes the rows out. From the end, since a cell with no end tag holds all that follow it."""
    rows: list[list[Cell]] = [[]]
    for element in reversed(table.find_all(["tr", "td", "th"])):
        if element.extract().name == "tr":
            rows.append([])
            continue
        element.name = "div"
        text = " ".join(markdown(element).split()).replace("|", "\\|")
        rows[-1].append(Cell(text, _span(element, "rowspan"), _span(element, "colspan")))
    return [row[::-1] for row in reversed(rows)]


def _span(cell: "Tag", name: str) -> int:
    number = re.match(r"\s*([1-9][0-9]{0,5})", str(cell.get(name)))
    return int(number[1]) if number else 1


def _table(grid: list[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in grid if any(row)]
    return "\n".join([lines[0], "| --- " * max(map(len, grid)) + "|", *lines[1:]]) if lines else ""
