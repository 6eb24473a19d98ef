"""Word, Excel and PowerPoint files.

Two converters share the work: office-oxide keeps more of a text, such as headers and
superscripts, and anydoc shows a spreadsheet's numbers and times as Excel does.
"""

import json
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

from checkrein.errors import missing_extra
from checkrein.tools.builtin.formats.archive import unpacked, unread_parts
from checkrein.tools.builtin.formats.grid import Cell, unmerged
from checkrein.tools.builtin.formats.html import html_text
from checkrein.tools.builtin.formats.records import record_passages
from checkrein.tools.builtin.passages import Passage, Unread, from_markdown

if TYPE_CHECKING:
    import anydoc

_LARGE_PICTURE = 120 * 360_000**2  # 120 cm², a fifth of a page, in Office's units
_CUT_SHORT = re.compile(r"<p>\[(unreadable slide|[^]<]* truncated)")
_NO_NUMBERS = Unread("the numbers of clauses and headings, if it has any (save it as .docx)")


def read_office(data: bytes) -> Iterator[Passage | Unread]:
    try:
        import anydoc
        import office_oxide

        from checkrein.tools.builtin.formats.word import with_numbers
    except ImportError:
        raise missing_extra("documents", "Reading Office files") from None
    is_zip = data.startswith(b"PK")
    parts = unpacked(data) if is_zip else {}
    unread = unread_parts(parts)
    try:
        match kind := anydoc.format_from_bytes(data):  # a suffix is often wrong
            case "docx" if numbered := with_numbers(parts):
                yield from _text(numbered[0], kind)
                unread += numbered[1]
            case "docx" | "doc":
                yield from _text(data, kind)
                unread.append(_NO_NUMBERS)
            case "pptx" | "ppt":
                yield from _text(data, kind)
            case "xlsx":
                yield from _workbook(anydoc.to_document(data))
            case _ if "EncryptedPackage".encode("utf-16-le") in data:
                raise ValueError("it needs a password")
            case _:
                raise ValueError(
                    "it is damaged or is not an Office file; open it and save it again"
                )
    except anydoc.ResourceLimitError as error:
        raise ValueError(f"it is too large to read ({error.limit}); split it") from None
    except (anydoc.ConvertError, office_oxide.OfficeOxideError) as error:
        locked = "encrypted" in str(error)
        raise ValueError("it needs a password" if locked else "it is damaged") from None
    yield from unread
    if kind == "ppt":
        yield Unread("charts, table layout and superscripts, if it has any (save it as .pptx)")
    elif kind == "xlsx" and not is_zip:
        yield Unread("hidden cells, notes and drawings, if it has any (save it as .xlsx)")


def _text(data: bytes, kind: Literal["docx", "doc", "pptx", "ppt"]) -> Iterator[Passage | Unread]:
    import office_oxide

    nodes: list[dict[str, Any]] = []
    with office_oxide.Document.from_bytes(data, kind) as document:
        html = re.sub("</?span[^>]*>", "", document.to_html())  # fonts, and most of the tags
        json.loads(document.to_ir_json(), object_hook=nodes.append)
    if kind in ("docx", "doc"):  # the converter's own numbers are not Word's
        html = re.sub(r"<(/?)ol\b[^>]*>", r"<\1ul>", html)
    # A slide with no title does not belong under the title of the one before it.
    parts = html.split("<hr />") if kind in ("pptx", "ppt") else [html]
    for part in parts:
        yield from from_markdown(html_text(part.encode(), charset="utf-8"))
    if any(map(_is_large_picture, nodes)):
        yield Unread("large pictures and embedded objects")
    if _CUT_SHORT.search(html) or any(node.get("text_truncated") for node in nodes):
        yield Unread("parts that are damaged or nested too deeply")


def _is_large_picture(node: dict[str, Any]) -> bool:
    area = (node.get("display_width_emu") or 0) * (node.get("display_height_emu") or 0)
    return node.get("type") == "image" and not 0 < area < _LARGE_PICTURE


def _workbook(document: "anydoc.Document") -> Iterator[Passage]:
    sheet = ""  # it is named only where there are several
    for block in document.blocks:
        if table := block.table:
            rows = [[_cell(cell) for slot in row if (cell := slot.cell)] for row in table.grid]
            yield from record_passages((sheet, cells) for cells in unmerged(rows))
        else:
            sheet = _words(block)


def _cell(cell: "anydoc.Cell") -> Cell:
    return Cell(" ".join(map(_words, cell.blocks)), cell.row_span, cell.col_span)


def _words(block: "anydoc.Block") -> str:
    marks = {True: "☑", False: "☐", None: " "}
    text = "".join(inline.text or marks[inline.checked] for inline in block.content or ())
    return re.sub("_x000[dD]_", "", text)  # how Excel stores the first half of a Windows line end
