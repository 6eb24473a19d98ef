"""Finds the figures in an answer that its evidence does not support."""

import bisect
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_UNITS = {
    **{"%": 0.01, "k": 1e3, "thousand": 1e3, "千": 1e3, "万": 1e4, "m": 1e6, "million": 1e6},
    **{"百万": 1e6, "千万": 1e7, "亿": 1e8, "billion": 1e9, "bn": 1e9},
}
_UNIT = "|".join(sorted(_UNITS, key=len, reverse=True))
_FIGURE = re.compile(
    r"(?<![a-z\d])(\d{1,3}(?:,\d{3}){1,9}(?!\d)|\d{1,30}+)(?:\.(\d{1,30}))?"
    rf"(?: ?({_UNIT})(?![a-z]))?"
)
_GROUPED = re.compile(r"\d{1,3}(?:,\d{3}){1,9}(?:\.\d{1,30})?")
_NUMBER = re.compile(r"\d{1,30}(?:\.\d{1,30})?")
_CHINESE = re.compile("[零一二两三四五六七八九十百千万]{1,16}")
_LIST_MARK = re.compile(r"^\W{0,6}\d{1,2}(?:[.)](?= )|、)", re.MULTILINE)
_OPERANDS = 12  # with more, some pair of them would give almost any figure


class _Figure(NamedTuple):
    text: str
    value: float
    slack: float  # half of its last digit, so that rounding is allowed
    units: tuple[float, ...]  # what it may have to be multiplied by
    money: bool  # if so, a result may hold it in cents

    def among(self, ordered: list[float]) -> bool:
        for scale in self.units + (100.0,) * self.money:
            index = bisect.bisect_left(ordered, (self.value - self.slack) * scale)
            if index < len(ordered) and ordered[index] <= (self.value + self.slack) * scale:
                return True
        return False


def untraced(answer: str, evidence: Iterable[str]) -> list[str]:
    """Figures that are neither in the evidence nor one step of arithmetic from two that are.

    Whole numbers under 10 are left out: they are mostly counts of what the answer lists.
    """
    if not (figures := list(_figures(_LIST_MARK.sub("", answer)))):
        return []
    known = sorted({value for text in evidence for value in _values(text)})
    traced = [figure for figure in figures if figure.among(known)]
    operands = list(dict.fromkeys(f.value * scale for f in traced for scale in f.units))
    derived = sorted(_derived(operands[:_OPERANDS]))
    missing = (f for f in figures if not (f.among(known) or f.among(derived)))
    return list(dict.fromkeys(f.text for f in missing if not re.fullmatch(r"0?\d", f.text)))


def _figures(text: str) -> Iterator[_Figure]:
    for match in _FIGURE.finditer(unicodedata.normalize("NFKC", text).lower()):
        whole, decimals = match[1].replace(",", ""), match[2] or ""
        value, slack = float(f"{whole}.{decimals}"), 0.5001 / 10 ** len(decimals)
        units = (1.0, _UNITS[match[3]]) if match[3] else (1.0,)
        yield _Figure(match[0], value, slack, units, len(decimals) == 2 and not match[3])


def _values(text: str) -> Iterator[float]:
    """Every possible value of every number. In JSON, 100,200 may be one number or two."""
    text = unicodedata.normalize("NFKC", text)
    yield from map(float, _NUMBER.findall(text))
    yield from (float(number.replace(",", "")) for number in _GROUPED.findall(text))
    for match in _FIGURE.finditer(text.lower()):
        if unit := match[3]:
            yield float(f"{match[1].replace(',', '')}.{match[2] or 0}") * _UNITS[unit]
    yield from map(_from_chinese, _CHINESE.findall(text))


def _from_chinese(numeral: str) -> float:
    """Read a Chinese numeral. Documents often write 十五日 where an answer writes 15."""
    total = digit = 0.0
    for character in numeral:
        value = 2 if character == "两" else unicodedata.numeric(character)
        if value < 10:
            digit = value
        elif value < 10_000:
            total, digit = total + (digit or 1) * value, 0
        else:
            total, digit = (total + digit) * value, 0
    return total + digit


def _derived(operands: list[float]) -> Iterator[float]:
    for one, other in itertools.permutations(operands, 2):
        yield from (one + other, abs(one - other), one * other)
        if other:
            yield from (one / other, abs(one - other) / other)
