"""Puts a printed line of Arabic or Hebrew into the order in which it is read.

A PDF says only where each glyph stands. PDFium guesses an order, but it turns ligatures round, and
misplaces numbers, brackets and Latin words. So the order is worked out from the positions.
"""

import re
import unicodedata
from bisect import bisect
from collections.abc import Sequence
from functools import cache
from itertools import groupby
from statistics import median
from typing import NamedTuple

from checkrein.tools.builtin.formats.scripts import shifted

# Each glyph has a class: R and L for letters of either direction, D for a digit, "," "-" "%" and
# "$" for the signs of numbers, "(" for a bracket, "|" for the gap between columns, or else " ".
_CLASSES = {"R": "R", "AL": "R", "L": "L", "EN": "D", "AN": "D", "CS": ",", "ES": "-", "ET": "$"}
_OPENING, _CLOSING = "([{«", ")]}»"
_SIGNS = {**dict.fromkeys(_OPENING + _CLOSING, "("), "%": "%", "٪": "%", "\t": "|"}
_LATIN = r"D*L(?:[^R|]*[LD])?%?"
_FORWARD = re.compile(rf"{_LATIN}|\$?D+(?:[,-]D+)*%?")
# After an Arabic letter, the parts of 10-20 are printed from right to left.
_FORWARD_IN_ARABIC = re.compile(rf"{_LATIN}|\$?D+(?:,D+)*%?")
_LONGEST_LIGATURE = 4  # more letters in one place have no positions of their own
_BACKWARD = re.compile(r"R(?:[^L]*R)?")


class Letter(NamedTuple):
    """A character as PDFium gives it. Its measures run along the line and across it."""

    text: str
    origin: float
    left: float
    right: float
    baseline: float
    size: float


def is_right_to_left(character: str) -> bool:
    return unicodedata.bidirectional(character) in ("R", "AL")


def reading_order(letters: Sequence[Letter], is_page_backward: bool) -> tuple[str, bool]:
    """Return the text of a line, and whether no other order could have been meant."""
    glyphs, is_sure = _glyphs(letters)
    classes = "".join(map(_class, glyphs))
    is_arabic = any(unicodedata.bidirectional(glyph[0]) == "AL" for glyph in glyphs)
    forward = _FORWARD_IN_ARABIC if is_arabic else _FORWARD
    # Many writers force such a number to run from left to right, and the page does not show that.
    is_sure &= not (is_arabic and "D-D" in re.sub(_LATIN, "", classes))
    is_sure &= 4 * sum(_is_mark(each.text) for each in letters) < len(letters)  # vowels pile up
    if _is_backward(classes, is_page_backward):
        glyphs = _backward(glyphs, classes, forward)
    else:
        for run in _BACKWARD.finditer(classes):
            part = slice(*run.span())
            glyphs[part] = _backward(glyphs[part], run[0], forward)
    return _with_paired_brackets(" ".join("".join(glyphs).split())), is_sure


def _is_backward(classes: str, is_page_backward: bool) -> bool:
    """Tell a line's direction from the letters at its ends, or else from its page."""
    strong = re.sub("[^RL]", "", classes)
    if (ends := {strong[:1], strong[-1:]}) == {"L"}:
        return is_page_backward and strong.count("R") > strong.count("L")
    return ends == {"R"} or is_page_backward


def _glyphs(letters: Sequence[Letter]) -> tuple[list[str], bool]:
    """Return the glyphs from left to right, with the gaps, and whether all ligatures are sure."""
    bases = [each for each in letters if not _is_mark(each.text)] or [*letters]
    size, baseline = median(each.size for each in bases), median(each.baseline for each in bases)
    by_origin = groupby(sorted(bases, key=lambda each: each.origin), key=lambda each: each.origin)
    clusters = [[*run] for _, run in by_origin]
    glyphs: list[str] = []
    is_sure, end = True, clusters[0][0].origin
    for cluster, marks in zip(clusters, _marks(letters, clusters), strict=True):
        first, text = cluster[0], "".join(each.text for each in cluster)
        if (gap := first.origin - end) > size / 6:
            glyphs.append("\t" if gap > size else " ")
        end = max(end, *(each.right for each in cluster))
        is_sure &= len(text) <= _LONGEST_LIGATURE
        if len(text) > 1 and is_right_to_left(text[0]):
            text, is_known = _ligature(text, cluster)
            is_sure &= is_known
        rise = first.baseline - baseline
        if text.isdecimal() and first.size < 0.9 * size and abs(rise) > size / 20:
            text = shifted(text, "^" if rise > 0 else "_")
        glyphs.append(text + marks)
    return glyphs, is_sure


def _marks(letters: Sequence[Letter], clusters: list[list[Letter]]) -> list[str]:
    """Return the vowel signs over and under each cluster."""
    origins = [cluster[0].origin for cluster in clusters]
    marks: list[dict[str, None]] = [{} for _ in clusters]
    for mark in (each for each in letters if _is_mark(each.text)):
        at = bisect(origins, mark.origin) - 1
        if origins[at] != mark.origin:
            at = max(0, bisect(origins, (mark.left + mark.right) / 2) - 1)
        at += clusters[at][0].text.isspace() and at + 1 < len(clusters)
        marks[at][mark.text] = None
    return ["".join(each) for each in marks]


def _ligature(given: str, cluster: list[Letter]) -> tuple[str, bool]:
    """Return the letters of one glyph in their order, and whether that is sure.

    PDFium turns them round, unless the file names the glyph by a code of its own.
    """
    known = {given, given[::-1]} & _ligatures()
    if len(known) == 1:
        return known.pop(), True
    if cluster[0].left != cluster[-1].left:  # the file spells it out, and each letter has a place
        return "".join(each.text for each in sorted(cluster, key=lambda each: -each.left)), True
    return given[::-1], not known


def _backward(glyphs: list[str], classes: str, forward: re.Pattern[str]) -> list[str]:
    """Return the glyphs from right to left, but numbers and Latin words as they stand."""
    glyphs = glyphs.copy()
    for run in forward.finditer(classes):
        start, end = run.span()
        end += run[0].count("(") % 2 and classes[end : end + 1] == "("
        glyphs[start:end] = reversed(glyphs[start:end])
    return glyphs[::-1]


def _with_paired_brackets(text: str) -> str:
    """Some files name a mirrored bracket by its shape, and some by its meaning."""
    result = [*text]
    for opening, closing in zip(_OPENING, _CLOSING, strict=True):
        depth = 0
        for bracket in re.finditer(f"[{re.escape(opening + closing)}]", text):
            at = bracket.start()
            starts, ends = not text[at - 1 : at].strip(), not text[at + 1 : at + 2].strip(" .,،؛:")
            opens = starts if starts != ends else not depth
            result[at], depth = (opening, depth + 1) if opens else (closing, max(0, depth - 1))
    return "".join(result)


def _class(glyph: str) -> str:
    return _SIGNS.get(glyph[0]) or _CLASSES.get(unicodedata.bidirectional(glyph[0]), " ")


def _is_mark(character: str) -> bool:
    return unicodedata.category(character) == "Mn"


@cache
def _ligatures() -> frozenset[str]:
    """Return the letters of each ligature that has a code in Unicode."""
    return frozenset(unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB4F, 0xFEFD))
