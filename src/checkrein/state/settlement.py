"""An operator's word on whether a write took effect."""

from typing import Any

from checkrein.errors import ThreadBusy, UsageError
from checkrein.redaction import Redactor
from checkrein.state import calls, journal, lease, moves, tasks
from checkrein.state.actions import status_of
from checkrein.state.calls import CallRow, State
from checkrein.state.database import Database
from checkrein.state.journal import Draft, Listener
from checkrein.state.moves import Cause
from checkrein.state.records import Settled
from checkrein.state.threads import lock_thread

_FOUND: dict[State, str] = {
    "done": "It was found that this took effect.",
    "retry": "It was found that this did not take effect. It is to be tried again.",
    "not_done": "It was found that this did not take effect, and it is not tried again.",
}


def settle(
    database: Database,
    action: str,
    status: State,
    result: Any,
    by: str | None,
    revision: int | None,
    listener: Listener,
) -> None:
    """Store what an operator has found out about a write, or raise if it cannot be settled."""
    if not (row := calls.get(database, action)):
        raise UsageError(
            f"Action {action!r} is not in this storage, so there is nothing to settle."
        )
    with database.transaction(durable=True):
        lock_thread(database, row.thread)
        [row] = moves.expire(
            database, [tasks.note_death(database, calls.get(database, action) or row)]
        )
        if revision not in (None, row.revision or 0):
            raise UsageError(
                f"Action {action!r} has been tried again since it was shown, so nothing was "
                "changed. Find out what became of the new attempt."
            )
        if row.status == "started":
            raise UsageError(
                f"Action {action!r} is still running, so there is nothing to settle. "
                f"If its process has just ended, try again in {lease.SECONDS:g} seconds."
            )
        if not _is_open_to(row, status):
            raise UsageError(
                f"Action {action!r} is {status_of(row)}, so there is nothing to settle."
            )
        if status != "done" and calls.is_running(database, row):
            raise ThreadBusy(
                f"The tool of action {action} is still running, and may yet do it. "
                f"If its process has ended, try again in {lease.SECONDS:g} seconds."
            )
        entry = Settled(row.step, action, "done" if status == "done" else "not_done", by)
        journal.append(
            database, row.task, Draft(row.step, "settle", entry.data(Redactor())), listener
        )
        if row.status not in calls.OPEN and row.verdict:
            journal.free_result(database, row.own_task, row.own_step, row.verdict["source"])
        why, by = _FOUND[status], by or "operator"
        error = None if status == "done" else ["rejected", why]
        changes: Any = {
            "result": result if status == "done" else None,
            "reason": why,
            "error": error,
        }
        moves.move(database, row, status, Cause(why, by), decision=True, settled_by=by, **changes)


def _is_open_to(row: CallRow, status: State) -> bool:
    """Return whether the write's outcome is open, or rests on an operator's word alone."""
    if row.effect != "write" or row.status == status:
        return False
    by_operator = row.settled_by not in (None, "reconcile") and row.status in _FOUND
    return row.status in ("unknown", "waiting", "retry") or by_operator
