"""BM25, by which both tools and passages are ranked."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from checkrein.tools.search.terms import is_character

Fields = Sequence[list[str]]

_SATURATION = 1.5
_LENGTH = 0.6  # how much less a term counts in a longer field
_CHARACTER = 0.3


def rarity(term: str, holders: int, documents: int) -> float:
    """What a term that stands in `holders` of the `documents` is worth."""
    worth = math.log(1 + (documents - holders + 0.5) / (holders + 0.5))
    return worth * _CHARACTER if is_character(term) else worth


class Ranking:
    """Documents, known by position, that each have one list of terms for each of `weights`.

    For a single query, it is quicker to count `only` its terms.
    """

    def __init__(
        self, documents: Sequence[Fields], weights: Sequence[float], only: Collection[str] = ()
    ) -> None:
        means = [sum(map(len, field)) / len(documents) for field in zip(*documents, strict=True)]
        self.counts: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        for position, fields in enumerate(documents):
            for words, weight, mean in zip(fields, weights, means, strict=True):
                for term in (word for word in words if not only or word in only):
                    length = 1 - _LENGTH + _LENGTH * len(words) / mean
                    self.counts[term][position] += weight / length

    def scores(self, worths: Mapping[str, float]) -> dict[int, float]:
        """Of each document that holds one of the terms."""
        scores: dict[int, float] = defaultdict(float)
        for term, worth in worths.items():
            for position, count in self.counts.get(term, {}).items():
                scores[position] += worth * count / (count + _SATURATION)
        return scores
