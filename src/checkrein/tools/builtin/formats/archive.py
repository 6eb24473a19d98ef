"""Looks inside a zipped Office file: whether it is safe to convert, and what would be lost."""

import io
import zipfile
from collections import Counter
from xml.etree import ElementTree

from checkrein.tools.builtin.passages import Unread

MAX_UNPACKED = 100_000_000
MAX_PARTS = 10_000
MAX_TAGS = 2_000_000

_SCHEMAS = "{http://schemas.openxmlformats.org/"
_LOST = {
    _SCHEMAS + "officeDocument/2006/math}oMath": "the layout of equations",
    _SCHEMAS + "wordprocessingml/2006/main}ruby": "words with phonetic guides",
    _SCHEMAS + "spreadsheetml/2006/main}comment": "notes on cells",
    _SCHEMAS + "drawingml/2006/spreadsheetDrawing}clientData": "pictures, charts and text boxes",
}
_UNCALCULATED = "formulas with no result (open it in Excel and save it)"
_TRUE = ("1", "true")


def unread_parts(parts: dict[str, bytes]) -> list[Unread]:
    """Raises `ValueError` past a limit. Any part may be the body, whatever its name says."""
    if sum(part.count(b"<") for part in parts.values()) > MAX_TAGS:
        raise ValueError(f"it has over {MAX_TAGS:,} tags; split it")
    survey = _Survey()
    for name, part in parts.items():
        try:
            for _, element in ElementTree.iterparse(io.BytesIO(part)):
                survey.add(element)
        except (ElementTree.ParseError, LookupError, ValueError):  # or an unknown encoding
            if name.endswith(".xml"):
                survey.lost.add("damaged parts")
    if sum(size * survey.uses[at] for at, size in enumerate(survey.strings)) > MAX_UNPACKED:
        raise ValueError(f"its cells hold over {MAX_UNPACKED // 10**6} MB of text; split it")
    # Some writers put 0 for each result, and leave the work to Excel.
    if survey.has_zero_result and survey.is_recalculated:
        survey.lost.add(_UNCALCULATED)
    return sorted(map(Unread, survey.lost))


def unpacked(data: bytes) -> dict[str, bytes]:
    """Return the parts by their names. Raises `ValueError` past a limit."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        entries = archive.infolist()
        if len(entries) > MAX_PARTS or sum(entry.file_size for entry in entries) > MAX_UNPACKED:
            limits = f"{MAX_UNPACKED // 10**6} MB or {MAX_PARTS:,} parts"
            raise ValueError(f"it unpacks to over {limits}; split it")
        if any(entry.flag_bits & 1 for entry in entries):
            raise ValueError("it needs a password")
        # With a size, no more is unpacked than the entry declares.
        return {entry.filename: archive.open(entry).read(entry.file_size) for entry in entries}


class _Survey:
    def __init__(self) -> None:
        self.lost: set[str] = set()
        # A workbook stores each string once, and the converter copies it into every cell.
        self.strings: list[int] = []
        self.uses: Counter[int] = Counter()
        self.has_zero_result = self.is_recalculated = False

    def add(self, element: ElementTree.Element) -> None:
        match element.tag.rpartition("}")[2]:
            case "f" | "v" | "r" | "t":
                return  # kept for the cell or string around it, which comes next
            case "c":
                self._add_cell(element)
            case "si":
                self.strings.append(sum(map(len, element.itertext())))
            case "row" | "col" if element.get("hidden") in _TRUE:
                self.lost.add("hidden rows or columns")
            case "sheet" if element.get("state", "visible") != "visible":
                self.lost.add("hidden sheets")
            case "calcPr":
                self.is_recalculated = element.get("fullCalcOnLoad") in _TRUE
            case _ if element.tag in _LOST:
                self.lost.add(_LOST[element.tag])
        element.clear()

    def _add_cell(self, cell: ElementTree.Element) -> None:
        value = cell.findtext("{*}v", "").strip()
        if cell.get("t") == "s" and value:
            self.uses[int(value)] += 1
        elif cell.find("{*}f") is not None:
            self.has_zero_result |= value == "0"
            if not value and cell.get("t") != "str":
                self.lost.add(_UNCALCULATED)
