"""Picks the branch of a task's journal that replay follows.

A journal can hold a step more than once: after a crash or a rewind, when processes race, or when a
frozen process writes late. Of each step, this keeps the records that the task continued from.
"""

from collections.abc import Callable, Sequence
from typing import Any

from checkrein.runtime.digests import digest
from checkrein.state.budget import RESUMABLE, Stop
from checkrein.state.journal import Record, Stored

Entry = tuple[Record, Any]  # with its unredacted part


def followed_branch(records: Sequence[Stored], stop: Stop | None) -> list[Stored]:
    """Return the records that the task went on from. `stop` is its stored stop."""
    kept = {s.record.step: _mark(s.raw) for s in records if s.key and s.record.kind == "model"}
    branch = _Branch(stop, kept.get)
    for stored in records:
        branch.add(stored.record, stored.raw)
    followed = {id(record) for record, _ in branch.entries}
    return [stored for stored in records if id(stored.record) in followed]


class _Branch:
    def __init__(self, stop: Stop | None, agreed: Callable[[int], str | None]) -> None:
        self._stop, self._agreed = stop, agreed
        self.entries: list[Entry] = []
        self._is_superseded = self._is_resumed = False
        self._asked: set[str] = set()  # the task's own actions that have waited at a pause
        self._has_asked = False  # one has gone to the inbox since the last pause
        self._replies: dict[int, int] = {}  # by step, the reply's place in `entries`

    def add(self, record: Record, raw: Any) -> None:
        if self._is_superseded and not record.data.get("detached"):
            return  # from a run that has woken too late
        self._is_superseded |= record.data.get("stop") == Stop.superseded == self._stop
        if record.kind in ("resume", "stop"):
            self._is_resumed = record.kind == "resume"
        if record.kind == "action" and record.data["status"] in ("pending", "approved"):
            self._asked.add(record.data["action"])
            self._has_asked |= record.data["status"] == "pending"
        if self._is_echo(record):
            return
        from_outside = record.data.get("stop") in (Stop.cancelled, Stop.superseded)
        if not record.data or record.kind in ("resume", "settle", "action") or from_outside:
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

    def _is_echo(self, record: Record) -> bool:
        """Return whether a rival run has only met a pause that was already there."""
        if record.data.get("stop") != Stop.awaiting_approval or record.data.get("detached"):
            return False
        if record.kind == "stop":
            self._has_asked = False
            return not record.data.get("pending")
        return record.data["action"] in self._asked and not self._has_asked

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
            held = {(old.data["source"], old.data["stop"]) for old in calls}
            is_after_stop = bool(self.entries) and self.entries[-1][0].kind == "stop"
            is_repeat = (record.data["source"], record.data["stop"]) in held
            is_repeat &= record.data["stop"] == Stop.outcome_unknown
            is_undecided = record.data["gates"].get("approve") == "ask"
            is_undecided &= not record.data.get("detached")
            is_rivals = is_after_stop and not self._is_resumed and (is_repeat or is_undecided)
            return record.step < newest or record.data["source"] in ended or is_rivals
        ran = any(not old.data["stop"] for old in calls) and not self._is_paused()
        return record.step < newest or (record.kind == "approval" and ran)

    def _is_paused(self) -> bool:
        """Return whether the newest call or stop has left the step waiting for a person."""
        last = next(r for r, _ in reversed(self.entries) if r.kind in ("call", "stop"))
        return bool(last.data["stop"] == Stop.awaiting_approval)

    def _holds(self, record: Record) -> bool:
        """Whether the stop took effect, and nothing had removed its cause by then."""
        match stop := record.data["stop"]:
            case Stop.awaiting_approval:
                given = self._beside(record, "approval")
                decided = {old.data["action"] for old in given if "stays" not in old.data}
                decided -= {
                    c.data["action"] for c in self._beside(record, "call") if c.data["stop"] == stop
                }
                return decided.isdisjoint(action["id"] for action in record.data.get("pending", ()))
            case Stop.outcome_unknown:
                calls = {old.data["source"]: old for old in self._beside(record, "call")}
                return any(call.data["error"] == stop for call in calls.values())
        return stop in RESUMABLE or stop == self._stop

    def _beside(self, record: Record, kind: str) -> list[Record]:
        """The records of this kind in its step."""
        since = self.entries[self._replies.get(record.step, 0) :]
        return [old for old, _ in since if (old.kind, old.step) == (kind, record.step)]


def _mark(raw: Any) -> str:
    """Return a value that is equal for two records of the same reply."""
    parts = ("content", "tool_calls", "invalid_tool_calls", "additional_kwargs")
    return (
        digest([raw["message"]["data"].get(p) or None for p in parts]) if "message" in raw else ""
    )
