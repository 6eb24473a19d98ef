"""A reader for each kind of document. A `ValueError` says why a file cannot be read at all."""

from collections.abc import Callable, Iterator

from checkrein.runtime.textfiles import decode_text
from checkrein.tools.builtin.formats.html import html_text
from checkrein.tools.builtin.formats.office import read_office
from checkrein.tools.builtin.formats.pdf import read_pdf
from checkrein.tools.builtin.formats.records import csv_passages
from checkrein.tools.builtin.passages import Passage, Unread, from_markdown


def _decoded(data: bytes) -> str:
    """Without the padding of some exports."""
    return decode_text(data).replace("\0", "")


READERS: dict[str, Callable[[bytes], Iterator[Passage | Unread]]] = {
    **dict.fromkeys(
        ["", ".md", ".markdown", ".mdx", ".txt", ".text", ".rst", ".adoc"],
        lambda data: from_markdown(_decoded(data)),
    ),
    **dict.fromkeys([".html", ".htm", ".xhtml"], lambda data: from_markdown(html_text(data))),
    **dict.fromkeys([".csv", ".tsv"], lambda data: csv_passages(_decoded(data))),
    **dict.fromkeys([".docx", ".doc", ".xlsx", ".xlsm", ".xls", ".pptx", ".ppt"], read_office),
    ".pdf": read_pdf,
}
