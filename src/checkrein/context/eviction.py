"""Makes room in the window: asks the selection policy, and holds it to what must stay."""

from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

from checkrein.context.prompt import shrunk
from checkrein.context.selection import Item, Select, joined, live, oldest_first
from checkrein.errors import UsageError
from checkrein.state.history import ACTION_KEYS, History, receipt
from checkrein.state.schema import Fate, Span

_DROPPED = "older than the window holds"


def size(spans: Sequence[Span], history: History) -> int:
    return sum(_tokens(index, fate, history) for index, fate in live(spans, len(history.entries)))


def dropped_actions(spans: Sequence[Span], history: History) -> set[str]:
    """Return the writes of which a request with these spans shows the model nothing."""
    dropped = (history.entries[s["first"] : s["last"] + 1] for s in spans if s["fate"] == "drop")
    facts = (receipt(each) for entries in dropped for entry in entries for each in entry.messages)
    return {str(dict(each)[name]) for each in facts for name in ACTION_KEYS if name in each}


def evict(spans: Sequence[Span], history: History, room: int, select: Select) -> list[Span]:
    """`spans` with as much more shrunk or dropped as `select` likes and `room` demands."""
    positions = dict(live(spans, len(history.entries)))
    required = _required(positions, history, room)
    items = [
        _item(index, required.get(index, fate), index in required, history)
        for index, fate in positions.items()
    ]
    fates = list(select(items, room) or ())
    if len(fates) != len(items) or not set(fates) <= set(get_args(Fate)):
        raise UsageError('A selection policy gives "keep", "shrink" or "drop" for every item.')
    chosen = [
        item if _stays(item, fate) else replace(item, fate=fate)
        for item, fate in zip(items, fates, strict=True)
    ]
    result = [span.copy() for span in spans if span["fate"] == "drop"]
    for span in result:  # one reason for all of them lets them join; the trace has the first one
        span["why"] = _DROPPED
    # The window holds whatever a user's policy says: ours evicts what is still over.
    for index, item, fate in zip(positions, chosen, oldest_first(chosen, room), strict=True):
        if fate != "keep":
            own = select is not oldest_first and fate == item.fate and not item.required
            why = "chosen by the policy" if own else _why(item, fate)
            result.append(Span(first=index, last=index, fate=fate, why=why))
    return joined(result)


def _stays(item: Item, fate: Fate) -> bool:
    return item.required or (fate == "shrink" and item.kind == "answer")


def _why(item: Item, fate: Fate) -> str:
    if fate == "drop":
        return "an error that no longer matters" if item.obsolete else _DROPPED
    if item.kind == "answer":
        return "a long answer, of which the end is kept"
    return "an older result, which can be read again"


def _required(positions: dict[int, Fate], history: History, room: int) -> dict[int, Fate]:
    entries, request = history.entries, history.task.request
    required: dict[int, Fate] = dict.fromkeys((*history.system, request, len(entries) - 1), "keep")
    is_too_large = sum(_tokens(*each, history) for each in required.items()) > room
    if is_too_large and entries[-1].kind == "results":  # it can be read again, in smaller pages
        required[len(entries) - 1] = "shrink"
    # When a correction or an error came last, the results before it are still the newest.
    results = [i for i in positions if i > request and entries[i].kind == "results"][-1:]
    wishes: list[tuple[int, Fate]] = [(index, "keep") for index in results]
    if request - 1 in positions and entries[request - 1].kind == "answer":
        wishes += [(request - 1, "keep"), (request - 1, "shrink")]  # what the request replies to
    for index, fate in wishes:
        wished = {index: fate} | required
        if sum(_tokens(*each, history) for each in wished.items()) <= room:
            required = wished
    return required


def _item(index: int, fate: Fate, required: bool, history: History) -> Item:
    entry, task = history.entries[index], history.task
    failing = index > task.request and any(m.name in task.failing for m in entry.messages)
    obsolete = entry.kind in ("errors", "feedback", "orphan") and not failing
    small = _tokens(index, fate if entry.kind == "answer" else "shrink", history)
    return Item(entry.kind, entry.messages, entry.tokens, small, fate, required, obsolete)


def _tokens(index: int, fate: Fate, history: History) -> int:
    entry = history.entries[index]
    return (entry if fate == "keep" else shrunk(entry, history)).tokens
