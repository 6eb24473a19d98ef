"""Picks the branch of a task's journal that replay follows.

A journal can hold a step more than once: after a crash or a rewind, when processes race, or when a
frozen process writes late. Of each step, this keeps the records that the task continued from.
"""

from collections.abc import Callable, Iterable
from typing import Any

from checkrein.state.budget import RESUMABLE, Stop
from checkrein.state.journal import Record, reply_mark

Entry = tuple[Record, Any]  # with its unredacted part


def followed_branch(
    entries: Iterable[Entry], stop: Stop | None, agreed: Callable[[int], str | None]
) -> list[Entry]:
    """`stop` is the task's stored stop, and `agreed` gives the mark of a step's agreed reply."""
    branch = _Branch(stop, agreed)
    for record, raw in entries:
        branch.add(record, raw)
    return branch.entries


class _Branch:
    def __init__(self, stop: Stop | None, agreed: Callable[[int], str | None]) -> None:
        self._stop, self._agreed = stop, agreed
        self.entries: list[Entry] = []
        self._replies: dict[int, int] = {}  # by step, the reply's place in `entries`

    def add(self, record: Record, raw: Any) -> None:
        if record.kind in ("resume", "settle") or record.data.get("stop") == Stop.cancelled:
            return
        asked = record.kind == "model" and record.data["purpose"] == "step"
        if asked and record.step in self._replies:
            if not self._supersedes(record.step, raw):
                return
            del self.entries[self._replies[record.step] :]
            self._replies = {step: at for step, at in self._replies.items() if step < record.step}
        elif self._has_ended() or self._is_stale(record):
            return
        if asked and "message" in raw:
            self._replies[record.step] = len(self.entries)
        self.entries.append((record, raw))

    def _supersedes(self, step: int, raw: Any) -> bool:
        at, mark = self._replies[step], _mark(raw)
        if mark == _mark(self.entries[at][1]):
            return at == len(self.entries) - 1  # the later one also counts the step that was lost
        return self._agreed(step) in (None, mark)

    def _has_ended(self) -> bool:
        last = self.entries[-1][0] if self.entries else None
        return bool(last and last.kind == "stop" and last.data["stop"] not in RESUMABLE)

    def _is_stale(self, record: Record) -> bool:
        newest = next(reversed(self._replies), 0)
        if record.kind == "model":
            return record.step <= newest
        if record.kind == "stop":
            # A crash can lose the newest reply before it has reached the thread.
            lost = record.step == newest - 1 and self._replies[newest] == len(self.entries) - 1
            return (record.step < newest and not lost) or not self._holds(record)
        calls = self._beside(record, "call")
        if record.kind == "call":
            ended = {old.data["source"] for old in calls if not old.data["stop"]}
            return record.step < newest or record.data["source"] in ended
        return record.step < newest or (record.kind == "approval" and bool(calls))

    def _holds(self, record: Record) -> bool:
        """Whether the stop took effect, and nothing had removed its cause by then."""
        match stop := record.data["stop"]:
            case Stop.awaiting_approval:
                decided = {old.data["action"] for old in self._beside(record, "approval")}
                return decided.isdisjoint(action["id"] for action in record.data["pending"])
            case Stop.outcome_unknown:
                calls = {old.data["source"]: old for old in self._beside(record, "call")}
                return any(call.data["stop"] == stop for call in calls.values())
        return stop in RESUMABLE or stop == self._stop

    def _beside(self, record: Record, kind: str) -> list[Record]:
        """The records of this kind in its step."""
        since = self.entries[self._replies.get(record.step, 0) :]
        return [old for old, _ in since if (old.kind, old.step) == (kind, record.step)]


def _mark(raw: Any) -> str:
    return reply_mark(raw["message"]["data"]) if "message" in raw else ""
