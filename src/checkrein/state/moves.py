"""The state machine that each stored call follows.

`MOVES` is the whole machine, and `move` is the only function that changes a call's state. Each
state that is not final has an owner who moves it on:

    pending            a person, who finds it in the inbox
    approved, retry    the run that is at work on it, or else `recover`
    started            the process that holds its lease, or else an operator
    waiting, paused    whoever delivers its result or its answer
    unknown            the tool's `reconcile`, or else an operator
"""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from checkrein.errors import Code
from checkrein.state import calls, counters, lease, quotas, rollup
from checkrein.state.attachments import with_references
from checkrein.state.budget import Stop
from checkrein.state.calls import COUNTED, RUNNABLE, CallRow, State
from checkrein.state.database import Database, marks
from checkrein.state.journal import Draft, append, find
from checkrein.state.principal import Principal

MOVES: dict[State | None, Collection[State]] = {
    None: ("pending", "approved", "started", "waiting", "paused", "not_done", "shadowed"),
    "pending": ("pending", "approved", "rejected", "expired", "withdrawn"),
    "approved": ("started", "pending", "not_done", "withdrawn", "shadowed"),
    "started": ("done", "not_done", "retry", "unknown", "waiting", "paused"),
    "waiting": ("done", "not_done", "retry", "unknown", "expired", "withdrawn"),
    "paused": ("retry", "not_done", "expired", "withdrawn"),
    "unknown": ("done", "not_done", "retry", "started"),
    "retry": ("started", "pending", "not_done", "done", "shadowed"),
    # Only an undo, a corrected settlement, or an outcome that arrives late leaves these.
    "done": ("undone", "not_done", "retry"),
    "undone": ["done"],
    "not_done": ("done", "retry"),
}
_READ_MOVES = ("done", "waiting", "paused")  # a read runs with no claim, so it is never `started`
_HOLDING_UP: dict[State, tuple[Stop, str]] = {  # the stop of a task that has such a call
    "pending": (Stop.awaiting_approval, "An action needs a person's decision."),
    "unknown": (Stop.outcome_unknown, "It is not known whether a write took effect."),
    "waiting": (Stop.awaiting_result, "A result is not there yet."),
    "paused": (Stop.awaiting_result, "A result is not there yet."),
}
_WAITS_FOR_CALLS = (Stop.awaiting_approval, Stop.awaiting_result, Stop.outcome_unknown, Stop.halted)


@dataclass(frozen=True)
class Cause:
    """Why a call moves, for its story in the trace. Nothing in it may need redaction."""

    what: str
    by: str | None = None
    args: Any = None  # already redacted


def move(
    database: Database,
    row: CallRow,
    status: State,
    cause: Cause,
    *,
    decision: bool = False,
    expires_in: float | None = None,
    **changes: Any,
) -> CallRow:
    """Move a call to `status`, record that, and update its task. Return the row as it then stands.

    The open transaction must have locked the thread before it read `row`. `decision` says that a
    person has moved the call.
    """
    runs_unclaimed = row.effect == "read" and row.status in RUNNABLE and status in _READ_MOVES
    if status not in MOVES.get(row.status, ()) and not runs_unclaimed:
        raise AssertionError(f"Call {row.id} cannot go from {row.status} to {status}.")
    story = {"action": row.id, "status": status, "what": cause.what}
    story |= {name: value for name in ("by", "args") if (value := getattr(cause, name))}
    number = append(database, row.task, Draft(row.step, "action", story))
    new = replace(row, status=status, moved=number, overdue=False, reason=None, error=None)
    new = replace(new, **changes)
    if status == "started":
        new = replace(new, claims=row.claims + 1, started=row.started or number)
    if status == "started" and row.claims:  # what an operator has found out is now out of date
        new = replace(new, revision=(row.revision or 0) + 1)
    if row.status is None and status in ("pending", "approved"):
        new = replace(new, queued=number)
    if row.status is None and row.undoes and (order := find(database, row.task, "order")):
        person = Principal(order.record.data["by"], order.record.data["tenant"])
        new = replace(new, ordered_by=person.id, editors=[person.key])
    if "result" in changes:
        new = replace(new, result=with_references(database, row.thread, new.result))
    new = calls.save(database, _count(database, row, new), row.status, decision, expires_in)
    if status != "started" and row.status is not None:
        _update_tasks(database, new)
    if (
        row.undoes
        and "done" in (row.status, status)
        and (reversed_ := calls.get(database, row.undoes))
    ):
        _follow_undo(database, reversed_, new)
    return new


def _count(database: Database, old: CallRow, new: CallRow) -> CallRow:
    """Bring the counters up to date with a move. Return the row with the shares that it holds."""
    if new.effect == "write" and (new.status in ("done", "unknown") or old.status == "done"):
        counters.count_write(database)
    if old.once and old.once != new.once:  # by an edit
        counters.remove_item(database, old.once, old.id)
    if new.once and new.status in ("pending", "approved", "started"):
        counters.add_item(database, new.once, new.id)
    if new.status in COUNTED and old.status not in COUNTED:
        return replace(new, shares=quotas.take(database, new.shares)) if new.shares else new
    if old.status in COUNTED and new.status not in COUNTED:
        quotas.give_back(database, old.shares)
    return new


def _follow_undo(database: Database, row: CallRow, undo: CallRow) -> None:
    status: State = "undone" if undo.status == "done" else "done"
    why = f"It was reversed by action {undo.id}." if status == "undone" else None
    if row.status in ("done", "undone") and row.status != status:
        move(database, row, status, Cause(why or "Its undo did not take effect."), reason=why)


def held_up_by(rows: Sequence[CallRow], task: str) -> tuple[Stop, str] | None:
    """Return the stop that a task's open calls force on it, with its detail."""
    states = {row.status for row in rows if row.task == task}
    return next((stop for status, stop in _HOLDING_UP.items() if status in states), None)


def _update_tasks(database: Database, moved: CallRow) -> None:
    """Give each task that waits for this call its new stop, or make it due to go on.

    Another task than the call's own waits for it if it asked for the same write in doubt.
    """
    waiting = database.rows(
        f"SELECT id, stop FROM rein_tasks WHERE thread = ? AND parent IS NULL AND stop IN "
        f"({marks(_WAITS_FOR_CALLS)}) AND (id = ? OR (stop = ? AND latest = 1))",
        (moved.thread, *map(str, _WAITS_FOR_CALLS), moved.task, str(Stop.outcome_unknown)),
    )
    rows = calls.open_in(database, moved.thread) if waiting else []
    for task, stop in waiting:
        if task != moved.task and any(row.in_doubt for row in rows):
            continue
        new, detail = held_up_by(rows, task) or (None, None)
        if new in (None, stop):
            query = "UPDATE rein_tasks SET due = ?, updated = {now} WHERE id = ?"
            database.rows(query, (int(new is None), task))
        else:
            database.rows(
                "UPDATE rein_tasks SET due = 0, stop = ?, ending = ?, updated = {now} WHERE id = ?",
                (str(new), json.dumps({"detail": detail}), task),
            )
            rollup.recount(database, task)


def refuse(
    database: Database, row: CallRow, status: State, cause: Cause, why: str, code: Code = "rejected"
) -> CallRow:
    """End a call that has not taken effect. The model is told `why`, and so is whoever looks."""
    return move(database, row, status, cause, reason=why, error=[code, why])


def end_wait(database: Database, row: CallRow, status: State, cause: Cause, why: str) -> CallRow:
    """End a call's wait with no result. A job that a write has started may still be going on."""
    return refuse(database, row, "unknown" if row.in_doubt else status, cause, why)


def expire(database: Database, rows: Sequence[CallRow]) -> list[CallRow]:
    """Return `rows`, after ending the wait of each whose time has run out."""

    def lapse(row: CallRow) -> CallRow:
        why = (
            "Nobody decided in time, so this expired and was not done."
            if row.status == "pending"
            else "No result came in time, so this call has expired."
        )
        cause = Cause("Its time ran out.")
        return end_wait(database, replace(row, lapsed=True), "expired", cause, why)

    return [lapse(row) if row.overdue else row for row in rows]


def note_crash(database: Database, row: CallRow) -> CallRow:
    """Return a call as it stands once a write whose process has gone is marked as unknown."""
    if row.status != "started" or not lease.revoke(database, row.holder):
        return row
    why = "Its process died or stopped answering while the write was under way."
    return move(database, row, "unknown", Cause(why), reason=why)
