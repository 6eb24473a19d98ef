"""Finds the results and the tools that a task is about, by their words."""

from collections.abc import Callable, Sequence
from itertools import chain, zip_longest

from langchain_core.messages import BaseMessage

from checkrein.runtime.tokens import estimate_tokens
from checkrein.state.history import History
from checkrein.tools.search.ranking import Ranking, rarity
from checkrein.tools.search.terms import terms

_WEIGHTS = (3.0, 1.0)  # of a term in a call's arguments, and in its result
_END = 500  # characters that are read from each end of a long message
_SHORT = 40  # tokens; such a request seldom says all that it is about
_LOOK_BACK = 40  # entries
_MESSAGES = 6  # three exchanges, since "Yes" may be followed by "Are you sure?"


def asked_about(said: Sequence[str], replies: Sequence[Sequence[BaseMessage]]) -> list[int]:
    """Return the positions of the replies whose calls and results match best, the best first.

    `said` has the request, and then the messages before it. The first that matches counts.
    """
    queries = [set(terms(_ends(text))) for text in said]
    if not replies or not (words := set[str]().union(*queries)):
        return []
    ranking = Ranking([*map(_fields, replies)], _WEIGHTS, only=words)
    # A word that most results have tells none of them from the others.
    worths = {
        term: rarity(term, len(holders), len(replies))
        for term, holders in ranking.counts.items()
        if len(holders) <= (len(replies) + 1) // 2
    }
    for query in queries:
        if scores := ranking.scores({term: worths[term] for term in sorted(query & {*worths})}):
            least = max(scores.values()) / 2
            best = sorted(scores, key=lambda at: (scores[at], at), reverse=True)
            return [at for at in best if scores[at] >= least]
    return []


def discussed_tools(history: History, search: Callable[[str], list[str]]) -> list[str]:
    """Return the tools that match what was said just before the request."""
    request = history.task.request
    before = reversed(history.entries[max(0, request - _LOOK_BACK) : request])
    said = [entry.messages[0].text for entry in before if entry.kind in ("user", "answer")]
    by_rank = zip_longest(*(search(_ends(text)) for text in said[:_MESSAGES]))
    names = [*dict.fromkeys(filter(None, chain.from_iterable(by_rank)))]
    return names[: 10 if estimate_tokens(history.request.text) <= _SHORT else 3]


def _fields(reply: Sequence[BaseMessage]) -> list[list[str]]:
    calls = getattr(reply[0], "tool_calls", ())
    arguments = " ".join(str(value) for call in calls for value in call["args"].values())
    return [terms(arguments), terms(" ".join(result.text for result in reply[1:]))]


def _ends(text: str) -> str:
    return text if len(text) <= 2 * _END else f"{text[:_END]}\n{text[-_END:]}"
