"""Notices a model that varies its words and learns nothing new.

A read or a refusal has a gist: its tool, the names and ids among its arguments, and what came of
it. A reply is stale if the task has had the gist of each of its results before.
"""

import re
from collections.abc import Sequence

from langchain_core.messages import ToolMessage

from checkrein.guard.context import CallContext, Outcome
from checkrein.guard.verdicts import Refused, Verdict
from checkrein.runtime.digests import digest
from checkrein.state.budget import Stop, Stopped
from checkrein.state.history import TaskProgress, receipt
from checkrein.tools.arguments.forms import nodes
from checkrein.tools.declaration.control import PIN_FINDING
from checkrein.tools.values import dumps

_PHRASE = re.compile(r"\S\s+\S+\s+\S|[，。！？?]|[\u3400-\u9fff]{5}")  # as opposed to a name
_WORDS = {"q", "query", "question", "keyword", "keywords", "search", "text"}  # even if only one
# A field that tells of the request itself, and so differs every time.
_OF_REQUEST = re.compile(
    r'"((req|request|trace|log)[_-]?id|(took|elapsed|latency)\w*|\w+_ms)":("[^"]*"|[\d.]+)', re.I
)
_PATIENCE = 4  # stale replies that are allowed beyond `Budget.repeats`
_WARNING = 3  # replies before the stop, from which on the model gets a hint
_HINT = "This keeps giving the same result. Try something else, or say what you could not get."


def note_gist(
    verdict: Verdict, outcome: Outcome, progress: TaskProgress, context: CallContext
) -> None:
    """Give the outcome of a read or a refusal its gist, and warn a model that is getting stuck."""
    tool, error = verdict.call.tool, outcome.error
    if (
        outcome.stopped
        or outcome.wrote
        or (not error and (verdict.intent or tool == PIN_FINDING.name))
    ):
        return
    leaves = [(p, str(v)) for p, v in nodes(verdict.call.args) if not isinstance(v, dict | list)]
    names = [v for p, v in leaves if not _PHRASE.search(v) and not _WORDS.intersection(p)]
    ids = [] if isinstance(verdict, Refused) else names
    said = error.code if error else _OF_REQUEST.sub("", dumps(outcome.data))
    for _, words in leaves:  # a result may quote its query
        said = said.replace(dumps(words)[1:-1], "") if len(words) > 2 else said
    outcome.gist = digest([tool, ids, said])[:12]
    if outcome.gist in progress.gists and progress.stale + 1 >= _most(tool, context) - _WARNING:
        outcome.notes["hint"] = _HINT


def stuck(
    results: Sequence[ToolMessage], progress: TaskProgress, context: CallContext
) -> Stopped | None:
    """Return `repeated_call` if these results of one reply are one stale reply too many."""
    if not results or any(receipt(each).get("gist") not in progress.gists for each in results):
        return None
    if progress.stale + 1 < max(_most(str(each.name), context) for each in results):
        return None
    return Stopped(
        Stop.repeated_call,
        f"{progress.stale + 1} replies in a row asked {results[0].name} in other words, and learnt "
        "nothing new. If it is meant to be polled, declare it with tool(..., repeats=N).",
    )


def _most(tool: str, context: CallContext) -> int:
    contract = context.contracts.get(tool)
    return ((contract and contract.repeats) or context.budget.repeats) + _PATIENCE
