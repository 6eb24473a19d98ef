"""The text of a PDF, page by page, with what was entered in its forms."""

import ctypes
import re
import threading
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

from checkrein.errors import missing_extra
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
    pages, scans = [], []
    with _pdfium:
        try:
            with pypdfium2.PdfDocument(data) as document:
                document.init_forms()
                for number, page in enumerate(document, 1):
                    check()
                    text = page.get_textpage()
                    pages.append("\n\n".join([_text(text), *_annotations(document, page)]).strip())
                    if _is_scan(page, text):
                        scans.append(str(number))
                    page.close()
                unread = [Unread("attached files")] if document.count_attachments() else []
        except pypdfium2.PdfiumError as error:
            locked = "password" in str(error).lower()
            raise ValueError("it needs a password" if locked else "it is no valid PDF") from None
    if not any(pages):
        raise ValueError("it has no text; a scan needs OCR first")
    if scans:
        listed = ", ".join(scans[:10]) + (f" and {len(scans) - 10} more" if scans[10:] else "")
        unread.append(Unread(f"what needs OCR on page {listed}"))
    return pages, unread


def _text(text: Any) -> str:
    runs = groupby(_characters(text), key=lambda pair: pair[1])
    parts = ((shift, "".join(character for character, _ in run)) for shift, run in runs)
    joined = "".join(shifted(part, shift) if shift else part for shift, part in parts)
    joined = joined.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    # PDFium marks a hyphen that it found at the end of a line.
    return re.sub("[\x00\x02\ufffe\r]", "", joined)


def _characters(text: Any) -> Iterator[tuple[str, Shift | None]]:
    """A PDF has no superscripts: only small digits that stand off the line of the text before."""
    from pypdfium2 import raw

    x, y = ctypes.c_double(), ctypes.c_double()
    baseline = size = end = 0.0
    gap = ""
    for at in range(text.count_chars()):
        character = chr(min(raw.FPDFText_GetUnicode(text, at), 0x10FFFF))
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
