"""The text of a PDF, page by page, with what was entered in its forms."""

import ctypes
import math
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from statistics import median
from typing import Any

from checkrein.errors import missing_extra
from checkrein.tools.builtin.formats.bidi import Letter, is_right_to_left, reading_order
from checkrein.tools.builtin.formats.scripts import Shift, shifted
from checkrein.tools.builtin.passages import Passage, Unread, from_markdown

_pdfium = threading.Lock()  # PDFium must not be entered by two threads at once


def read_pdf(data: bytes) -> Iterator[Passage | Unread]:
    pages, unread = pdf_pages(data)
    for number, page in enumerate(pages, 1):
        yield from (Passage(f"page {number}", part.text) for part in from_markdown(page))
    yield from unread


def pdf_pages(
    data: bytes, check: Callable[[], None] = lambda: None
) -> tuple[list[str], list[Unread]]:
    try:
        import pypdfium2  # type: ignore[import-untyped]
    except ImportError:
        raise missing_extra("documents", "Reading PDF") from None
    pages, scans, doubts = [], [], []
    with _pdfium:
        try:
            with pypdfium2.PdfDocument(data) as document:
                document.init_forms()
                for number, page in enumerate(document, 1):
                    check()
                    text = page.get_textpage()
                    words, is_sure = _text(text)
                    pages.append("\n\n".join([words, *_annotations(document, page)]).strip())
                    if _is_scan(page, text):
                        scans.append(str(number))
                    elif not is_sure:
                        doubts.append(str(number))
                    page.close()
                unread = [Unread("attached files")] if document.count_attachments() else []
        except pypdfium2.PdfiumError as error:
            locked = "password" in str(error).lower()
            raise ValueError("it needs a password" if locked else "it is no valid PDF") from None
    if not any(pages):
        raise ValueError("it has no text; a scan needs OCR first")
    if scans:
        unread.append(Unread(f"what needs OCR on page {_listed(scans)}"))
    if doubts:
        where = f"on page {_listed(doubts)}"
        unread.append(Unread(f"a sure order for some right-to-left letters or numbers {where}"))
    return pages, unread


def _listed(pages: list[str]) -> str:
    return ", ".join(pages[:10]) + (f" and {len(pages) - 10} more" if pages[10:] else "")


def _text(text: Any) -> tuple[str, bool]:
    """Return a page's text, and whether its order is sure."""
    from pypdfium2 import raw

    codes = (raw.FPDFText_GetUnicode(text, at) for at in range(text.count_chars()))
    page = "".join(chr(min(code, 0x10FFFF)) for code in codes)
    if backward := 0 if page.isascii() else sum(map(is_right_to_left, page)):
        joined, is_sure = _in_both_directions(
            text, page, 2 * backward > sum(map(str.isalpha, page))
        )
    else:
        joined, is_sure = _left_to_right(text, page, range(len(page))), True
    joined = joined.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    # PDFium marks a hyphen that it found at the end of a line.
    return re.sub("[\x00\x02\ufffe\r]", "", joined), is_sure


def _in_both_directions(text: Any, page: str, is_backward: bool) -> tuple[str, bool]:
    from pypdfium2 import raw

    lines, is_sure = [], True
    for places, letters in _lines(text, page):
        if any(is_right_to_left(letter.text) for letter in letters):
            line, is_line_sure = reading_order(letters, is_backward)
            is_mapped = not any(raw.FPDFText_HasUnicodeMapError(text, at) for at in places)
            is_sure &= is_line_sure and is_mapped
        else:
            line = _left_to_right(text, page, places)
        lines.append(line)
    return "\n".join(lines), is_sure


def _lines(text: Any, page: str) -> list[tuple[range, list[Letter]]]:
    """Return each line's places and letters. PDFium also breaks a line at a raised sign."""
    lines: list[tuple[range, list[Letter]]] = []
    baseline = math.inf
    for piece in re.finditer("[^\r\n\x02\ufffe]+", page):
        places = range(*piece.span())
        every = (_letter(text, page, at) for at in places if page[at] != "\0")
        # A space with no width is PDFium's own guess.
        if not (letters := [each for each in every if each.text.strip() or each.right > each.left]):
            continue
        own = median(letter.baseline for letter in letters)
        if abs(own - baseline) < 0.6 * median(letter.size for letter in letters):
            before, earlier = lines.pop()
            earlier += letters
            lines.append((range(before.start, places.stop), earlier))
        else:
            lines.append((places, letters))
            baseline = own
    return lines


def _letter(text: Any, page: str, at: int) -> Letter:
    """Measure a character in the direction of its line, since a page may be turned."""
    from pypdfium2 import raw

    x, y = ctypes.c_double(), ctypes.c_double()
    raw.FPDFText_GetCharOrigin(text, at, x, y)
    raw.FPDFText_GetMatrix(text, at, matrix := raw.FS_MATRIX())
    turn = (-1j) ** (round(math.atan2(matrix.b, matrix.a) / (math.pi / 2)) % 4)
    left, bottom, right, top = text.get_charbox(at, loose=True)
    origin = complex(x.value, y.value) * turn
    left, right = sorted(
        (complex(*corner) * turn).real for corner in ((left, bottom), (right, top))
    )
    size = abs(raw.FPDFText_GetFontSize(text, at)) * math.hypot(matrix.c, matrix.d)
    return Letter(page[at], origin.real, left, right, origin.imag, size)


def _left_to_right(text: Any, page: str, places: Iterable[int]) -> str:
    runs = groupby(_characters(text, page, places), key=lambda pair: pair[1])
    parts = ((shift, "".join(character for character, _ in run)) for shift, run in runs)
    return "".join(shifted(part, shift) if shift else part for shift, part in parts)


def _characters(text: Any, page: str, places: Iterable[int]) -> Iterator[tuple[str, Shift | None]]:
    """A PDF has no superscripts: only small digits that stand off the line of the text before."""
    from pypdfium2 import raw

    x, y = ctypes.c_double(), ctypes.c_double()
    baseline = size = end = 0.0
    gap = ""
    for at in places:
        character = page[at]
        if character.isspace():
            gap += character
            continue
        left, bottom, right, top = text.get_charbox(at, loose=True)
        raw.FPDFText_GetCharOrigin(text, at, x, y)
        rise, follows, end = y.value - baseline, abs(left - end) < size / 5, right
        is_off_line = top - bottom < 0.9 * size and size / 20 < abs(rise) < 0.7 * size
        if follows and is_off_line and character in "0123456789+-−":
            yield character, "^" if rise > 0 else "_"
        else:
            # PDFium starts a new line wherever the text comes back from a superscript.
            is_same_line = abs(rise) < size / 20 and "\n" in gap
            yield (("" if follows else " ") if is_same_line else gap) + character, None
            baseline, size = y.value, top - bottom
        gap = ""


def _annotations(document: Any, page: Any) -> list[str]:
    """Form fields by their names, and notes."""
    from pypdfium2 import raw

    found = []
    for at in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, at)
        field = document.formenv, annotation
        if value := _string(raw.FPDFAnnot_GetFormFieldValue, *field):
            label = _string(raw.FPDFAnnot_GetFormFieldAlternateName, *field)
            found.append(f"{label or _string(raw.FPDFAnnot_GetFormFieldName, *field)}: {value}")
        elif raw.FPDFAnnot_GetSubtype(annotation) != raw.FPDF_ANNOT_LINK:
            found.append(_string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents"))
        raw.FPDFPage_CloseAnnot(annotation)
    return list(dict.fromkeys(found))


def _string(function: Callable[..., int], *args: Any) -> str:
    size = function(*args, None, 0)
    buffer = ctypes.create_string_buffer(size)
    function(*args, ctypes.cast(buffer, ctypes.POINTER(ctypes.c_ushort)), size)
    return buffer.raw[:-2].decode("utf-16-le", "replace")


def _is_scan(page: Any, text: Any) -> bool:
    """Whether it shows words that are not there as text, or a large picture that might."""
    from pypdfium2 import raw

    count = text.count_chars()
    if not count:
        return any(True for _ in page.get_objects())
    if sum(raw.FPDFText_HasUnicodeMapError(text, at) for at in range(count)) > count / 3:
        return True
    for picture in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]):
        left, bottom, right, top = bounds = picture.get_bounds()
        is_large = (right - left) * (top - bottom) > page.get_width() * page.get_height() / 5
        if is_large and len(text.get_text_bounded(*bounds)) < 100:  # more is the result of OCR
            return True
    return False
