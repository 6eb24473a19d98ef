"""Looks inside a zipped Office file: whether it is safe to convert, and what would be lost."""

import io
import zipfile
from collections.abc import Iterator
from xml.etree import ElementTree

from checkrein.tools.builtin.passages import Unread

MAX_UNPACKED = 100_000_000
MAX_PARTS = 10_000
MAX_TAGS = 2_000_000

_SHEET = "{http://schemas.openxmlformats.org/spreadsheetml/2006/main}"
_DRAWING = "{http://schemas.openxmlformats.org/drawingml/2006/spreadsheetDrawing}"
_LOST = {
    "{http://schemas.openxmlformats.org/officeDocument/2006/math}oMath": "the layout of equations",
    f"{_SHEET}comment": "notes on cells",
    f"{_DRAWING}clientData": "pictures, charts and text boxes",
}
_UNCALCULATED = "formulas with no result (open it in Excel and save it)"


def unread_parts(data: bytes) -> list[Unread]:
    """Raises `ValueError` past a limit. Any part may be the body, whatever its name says."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        entries = archive.infolist()
        if len(entries) > MAX_PARTS or sum(entry.file_size for entry in entries) > MAX_UNPACKED:
            limits = f"{MAX_UNPACKED // 10**6} MB or {MAX_PARTS:,} parts"
            raise ValueError(f"it unpacks to over {limits}; split it")
        if any(entry.flag_bits & 1 for entry in entries):
            raise ValueError("it needs a password")
        # With a size, no more is unpacked than the entry declares.
        parts = {entry.filename: archive.open(entry).read(entry.file_size) for entry in entries}
    if sum(part.count(b"<") for part in parts.values()) > MAX_TAGS:
        raise ValueError(f"it has over {MAX_TAGS:,} tags; split it")
    found = {loss for name, part in parts.items() if name.endswith(".xml") for loss in _lost(part)}
    # Some writers put 0 for each result, and leave the work to Excel.
    if {"zero", "recalculate"} <= found:
        found.add(_UNCALCULATED)
    return sorted(map(Unread, found - {"zero", "recalculate"}))


def _lost(xml: bytes) -> Iterator[str]:
    try:
        for _, element in ElementTree.iterparse(io.BytesIO(xml)):
            tag = element.tag.removeprefix(_SHEET)
            if tag in ("f", "v"):
                continue  # their cell comes next
            if element.tag in _LOST:
                yield _LOST[element.tag]
            elif tag in ("row", "col") and element.get("hidden") in ("1", "true"):
                yield "hidden rows or columns"
            elif tag == "sheet" and element.get("state", "visible") != "visible":
                yield "hidden sheets"
            elif tag == "calcPr" and element.get("fullCalcOnLoad") in ("1", "true"):
                yield "recalculate"
            elif tag == "c" and element.find(f"{_SHEET}f") is not None:
                result = element.findtext(f"{_SHEET}v")
                if result == "0" or not (result or element.get("t") == "str"):
                    yield "zero" if result else _UNCALCULATED
            element.clear()
    except ElementTree.ParseError:
        yield "damaged parts"
