"""Tells the story of each old call in "action" records, each at its place among the old records.

The places matter to replay, which asks how a write stood when a later task began. A story is shown
in the trace, so its words are ours, or come from the redacted part of a record.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from checkrein.state.calls import State
from checkrein.state.migration.old import OldRecord, OldThread
from checkrein.state.migration.rows import OldCall
from checkrein.state.records import Json

_ROUNDING = 0.001  # seconds, to which SQLite's clock is rounded
_WHAT: dict[State, str] = {
    "pending": "It needs a person's decision.",
    "approved": "It was approved.",
    "started": "It was started.",
    "waiting": "Its result is to come later.",
    "paused": "Its tool asked a question.",
    "unknown": "It is not known whether this took effect.",
    "retry": "It has not taken effect, and is to be tried again.",
    "done": "It was done.",
    "not_done": "It was not carried out.",
    "rejected": "It was rejected.",
    "expired": "Its time ran out.",
    "withdrawn": "The user sent a new message.",
    "shadowed": "Recorded, but not carried out.",
}
_UNASKED = "It needs no approval, and waits for the rest of its reply."
_FOUND = {
    True: "It was found that this took effect.",
    False: "It was found that this did not take effect.",
}


@dataclass(frozen=True)
class NewRecord:
    """A record for the journal. `place` sorts it among the old records of its thread."""

    place: float
    task: str
    step: int
    kind: str
    at: float
    key: str | None = None
    data: Json | None = None
    raw: Json | None = None
    copies: int = 0  # the old record whose raw part it has
    is_same: bool = False  # it has that record's data too

    @property
    def columns(self) -> tuple[Any, ...]:
        data, raw = (part and json.dumps(part) for part in (self.data, self.raw))
        own = (self.task, self.step, self.kind, self.key, self.at)
        return (*own, data, raw, self.copies, int(self.is_same))


@dataclass
class _Story:
    call: OldCall
    records: list[NewRecord] = field(default_factory=list)
    status: State | None = None

    def move(self, status: State, place: float, at: float, **more: Any) -> None:
        """Add a move, unless the call is there already. No move comes before the last."""
        if status == self.status:
            return
        if last := self.records[-1] if self.records else None:
            place, at = max(place, last.place), max(at, last.at)
        else:
            more["args"] = next(_redacted_args(self.call), None)
        row, self.status = self.call.row, status
        data = {"action": row.id, "status": status, "what": _WHAT[status]}
        data |= {name: value for name, value in more.items() if value}
        self.records.append(NewRecord(place, row.task, row.step, "action", at, data=data))

    def add(self, record: OldRecord) -> None:
        data, after = record.data, (record.index + 0.5, record.at)
        if record.kind == "stop" and self.status is None:
            self.move("pending", record.index - 0.5, record.at)
        elif record.kind == "approval":
            status: State = "rejected" if data["decision"] == "reject" else "approved"
            what = "It was edited and approved." if data["decision"] == "edit" else _WHAT[status]
            what = f"{what} {data.get('reason') or ''}".strip()
            self.move(status, *after, what=what, by=data.get("approver"), args=data.get("args"))
        elif record.kind == "settle":
            self.settle(data["status"] == "done", data.get("by") or "operator", *after)
        elif record.kind == "call" and (data["attempts"] or data.get("later")):
            self.start(record if record in self.call.calls else None)
            self.move(_outcome(record), record.index - 0.5, record.at)
        elif record.kind == "call" and data["stop"] == "outcome_unknown":
            self.start()
            self.move("unknown", record.index - 0.5, record.at)

    def start(self, attempt: OldRecord | None = None) -> None:
        """Add the start of a write. If it has no record, it follows the model's reply."""
        if not self.call.row.claims or self.status in ("unknown", "waiting", "done"):
            return
        if attempt:
            self.move("started", attempt.index - 0.5, attempt.at - attempt.data["seconds"])
        else:
            reply = _asked_in(self.call)
            self.move("started", reply.index + 0.5 if reply else 0, reply.at if reply else 0)

    def settle(self, is_done: bool, by: str, place: float, at: float) -> None:
        self.start()
        self.move("unknown", place, at)
        is_tried_again = self.call.status not in ("not_done", "withdrawn", "pending")
        status: State = "done" if is_done else "retry" if is_tried_again else "not_done"
        self.move(status, place, at, what=_FOUND[is_done], by=by)

    def end(self) -> None:
        """Add whatever has happened since the last record of the call."""
        row = self.call.row
        assert row.status
        if row.status == self.status:
            return
        moment = (_place_at(self.call.thread, row.updated), row.updated)
        if row.settled_by and row.status in ("done", "not_done", "retry"):
            self.settle(row.status == "done", row.settled_by, *moment)
        elif self.status is None or row.status in ("started", "unknown", "done"):
            self.start()
        what = _UNASKED if row.status == "approved" and not row.asked else None
        by = row.approver if row.status in ("approved", "rejected") else None
        self.move(row.status, *moment, what=what, by=by)


def story_of(call: OldCall) -> list[NewRecord]:
    story = _Story(call)
    if call.approval and not any(record.kind == "stop" for record in call.mentions):
        story.move("pending", _place_at(call.thread, call.row.created), call.row.created)
    for record in call.mentions:
        if record.kind != "call" or record.data["attempts"] or record in call.calls:
            story.add(record)
    story.end()
    return story.records


def _outcome(record: OldRecord) -> State:
    if later := record.data.get("later"):
        return "paused" if later == "interrupt" else "waiting"
    if record.data["stop"]:
        return "unknown" if record.data["stop"] == "outcome_unknown" else "retry"
    return "not_done" if record.error else "done"


def _place_at(thread: OldThread, at: float) -> float:
    later = (record.index for record in thread.records if record.at + _ROUNDING >= at)
    return next(later, len(thread.records)) - 0.5


def _asked_in(call: OldCall) -> OldRecord | None:
    """Return the record of the reply that asked for a call, or else its task's first."""
    replies = (r for r in call.own_task.records if r.is_reply and r.step == call.own_step)
    return next(replies, call.own_task.start)


def _redacted_args(call: OldCall) -> Iterator[Any]:
    """Yield each form in which the trace shows the call's arguments, the best first."""
    for record in call.mentions:
        yield from (a["args"] for a in record.data.get("pending", ()) if a["id"] == call.ticket)
    yield from (record.data["args"] for record in call.calls)
    reply, row = _asked_in(call), call.row
    asked = reply.data.get("calls", ()) if reply else ()
    same = [each["args"] for each in asked if each["tool"] == row.tool]
    exact = (row.args, row.verdict and row.verdict["args"])
    yield from (args for args in same if len(same) == 1 or args in exact)
