"""Counts the items of Word's lists, by the rules of ECMA-376, section 17.9."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from checkrein.tools.builtin.formats.numerals import numeral

LEVELS = 9
_LONGEST_LABEL = 100  # characters


@dataclass(frozen=True, kw_only=True)
class Level:
    """How one level of a list is counted and shown."""

    start: int = 0
    form: str = "decimal"
    pattern: str = ""  # such as "%1.%2", with a level's number in place of each %
    gap: str = " "  # between the label and the text
    restarted_by: int = LEVELS  # this many of the top levels make it start again
    is_legal: bool = False  # it shows the numbers of all levels in digits
    in_capitals: bool = False
    style: str | None = None  # paragraphs of this style are at this level


@dataclass(frozen=True, kw_only=True)
class WordList:
    """A list that paragraphs refer to. Lists of one `series` go on with each other's numbers."""

    id: int
    series: int
    levels: Mapping[int, Level]
    restarts: frozenset[int]  # levels that start again where this list first uses them


@dataclass
class ListCounter:
    """Gives the labels of one text's items, which must come in their order."""

    has_unknown_format: bool = False
    _numbers: dict[int, dict[int, int]] = field(default_factory=dict)  # by series and level
    _used: set[tuple[int, int]] = field(default_factory=set)  # lists with their levels

    def label(self, of: WordList, depth: int) -> str:
        """Count one more item, and return what Word shows before its text."""
        if not (level := of.levels.get(depth)):
            return ""
        numbers = self._count(of, depth)
        if level.form == "bullet":
            return "- "

        def shown(placeholder: re.Match[str]) -> str:
            at = int(placeholder[1]) - 1
            if at > depth or at not in of.levels:
                return ""
            form = of.levels[at].form
            if level.is_legal and form not in ("decimalZero", "none"):
                form = "decimal"
            text = numeral(numbers[at], form)
            self.has_unknown_format |= text is None
            return str(numbers[at]) if text is None else text

        label = re.sub("%([1-9])", shown, level.pattern[:_LONGEST_LABEL])[:_LONGEST_LABEL]
        return label and (label.upper() if level.in_capitals else label) + level.gap

    def _count(self, of: WordList, depth: int) -> dict[int, int]:
        numbers = self._numbers.setdefault(of.series, {})
        if depth in of.restarts and (of.id, depth) not in self._used:
            numbers.pop(depth, None)
        self._used.add((of.id, depth))
        numbers[depth] = numbers[depth] + 1 if depth in numbers else of.levels[depth].start
        for at in range(LEVELS):
            level = of.levels.get(at, Level())
            if at < depth:  # a level that was skipped counts as if it had had its first item
                numbers.setdefault(at, level.start)
            elif at > depth and depth < level.restarted_by:
                numbers.pop(at, None)
        return numbers
