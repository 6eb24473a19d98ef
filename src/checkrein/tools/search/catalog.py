"""Ranks tools against a task by their words, so that only a few need to be offered."""

import re
from collections.abc import Container, Iterator, Sequence
from typing import Any

from checkrein.tools.search.ranking import Ranking, rarity
from checkrein.tools.search.terms import terms

MAX_QUERY = 4_000  # characters read from each end of a long task

_WEIGHTS = (3.0, 1.5, 0.6)  # of a term in the name, the description and the parameters
_NUMBER = 0.3  # a number in a task is mostly a value, and says little about the tool
_CLAUSE_END = re.compile(r"[.?!;]\s|[。？！；\n]|,? (?:and )?(?:also|then) |, and |然后|另外")


class ToolIndex:
    """BM25 over OpenAI function dicts. It never changes once built, so threads can share it."""

    def __init__(self, specs: Sequence[dict[str, Any]]) -> None:
        functions = [spec.get("function", spec) for spec in specs]
        self._names = [function["name"] for function in functions]
        self._ranking = Ranking([_fields(function) for function in functions], _WEIGHTS)

    def search(self, query: str, among: Container[str], limit: int) -> list[str]:
        """Up to `limit` names from `among`, best first. Tools that share no word are left out."""
        if len(query) > 2 * MAX_QUERY:
            query = f"{query[:MAX_QUERY]}\n{query[-MAX_QUERY:]}"
        whole = self._scores(query, among)
        best = max(whole.values(), default=1.0)
        scores = {name: score / best for name, score in whole.items()}
        # A task often asks for several things; the wordiest must not crowd out the others.
        for clause in _CLAUSE_END.split(query):
            part = self._scores(clause, among)
            top = max(max(part.values(), default=0.0), 0.4 * best)
            for name, score in part.items():
                mixed = (whole.get(name, 0.0) / best + score / top) / 2
                scores[name] = max(scores.get(name, 0.0), mixed)
        for word in re.findall(r"[\w.-]+", query, re.ASCII):
            if (name := word.rstrip(".")) in self._names and name in among:
                # A name that is also a plain word ("search") may be there by chance.
                scores[name] = scores.get(name, 0.0) + (0.1 if name.isalpha() else 1.0)
        return sorted(scores, key=lambda name: (-scores[name], name))[: max(0, limit)]

    def _scores(self, query: str, among: Container[str]) -> dict[str, float]:
        holders = self._ranking.counts
        worths = {
            term: rarity(term, len(holders[term]), len(self._names))
            * (_NUMBER if term.isdigit() else 1)
            for term in terms(query, characters=True)
            if term in holders
        }
        scores = self._ranking.scores(worths).items()
        return {self._names[at]: score for at, score in scores if self._names[at] in among}


def _fields(function: dict[str, Any]) -> list[list[str]]:
    parameters = " ".join(_schema_words(function.get("parameters")))
    texts = [function["name"], function.get("description") or "", parameters]
    return [terms(text, characters=True) for text in texts]


def _schema_words(schema: object, depth: int = 0) -> Iterator[str]:
    """Names, descriptions and allowed values of parameters."""
    if isinstance(schema, list):
        for item in schema:
            yield from _schema_words(item, depth + 1)
    elif isinstance(schema, dict) and depth < 12:
        for key, value in schema.items():
            if key == "description" and isinstance(value, str):
                yield value
            elif (key, type(value)) in (("enum", list), ("properties", dict)):
                yield from map(str, value)
            yield from _schema_words(value, depth + 1)
