"""Calls whose result comes later: how they begin to wait, and how a result is delivered."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from checkrein.errors import IN_DOUBT, ThreadBusy, ToolError, UsageError
from checkrein.state import calls, moves
from checkrein.state.actions import wait_id
from checkrein.state.calls import CallRow
from checkrein.state.database import Database
from checkrein.state.moves import Cause
from checkrein.tools.declaration.later import Interrupted, Later
from checkrein.tools.faults import classify, failure_in
from checkrein.tools.toolbox import Toolbox
from checkrein.tools.values import plain

_DELIVERED = Cause("Its result was delivered.")


def begin_wait(database: Database, row: CallRow, later: Later) -> CallRow:
    """Store that a call waits, in the open transaction."""
    asks = isinstance(later, Interrupted)
    return moves.move(
        database,
        row,
        "paused" if asks else "waiting",
        Cause("Its tool asked a question." if asks else "Its result is to come later."),
        expires_in=later.expires_in,
        later=later.kind,
        lapsed=None,
        note=plain(later.note),
    )


@dataclass(frozen=True)
class Delivery:
    """A result for a call that waits. `value` is plain JSON, or a `ToolError`."""

    row: CallRow
    value: Any


def match_results(
    rows: Sequence[CallRow], results: Mapping[str, Any], toolbox: Toolbox
) -> tuple[list[Delivery], list[CallRow]]:
    """Return the new deliveries among `results`, and the calls that had theirs before."""
    known = {wait_id(row, n): (row, n) for row in rows for n in range(len(row.answers) + 1)}
    fresh, before = [], []
    for name, value in results.items():
        row, number = known.get(name, (None, 0))
        if row and row.status == "started":
            raise ThreadBusy(f"The tool of call {name} has not returned yet. Try again.")
        if not row or not row.later or row.status == "withdrawn":
            raise UsageError(
                f"No call waits for a result under the id {name[:64]!r}, so nothing was changed."
            )
        if row.overdue or row.lapsed:
            raise has_expired(row)
        if row.status in ("waiting", "paused") and number == len(row.answers):
            fresh.append(Delivery(row, _plain(row, value, toolbox)))
        else:
            before.append(row)
    return fresh, before


def has_expired(row: CallRow) -> UsageError:
    return UsageError(
        f"The wait of {row.tool} ({row.id}) has expired, so nothing was changed. "
        "Resume the thread with nothing more, or send it a message, and the model is told."
    )


def _plain(row: CallRow, value: Any, toolbox: Toolbox) -> Any:
    if isinstance(value, ToolError):
        return value
    if failure := failure_in(value):  # unlike a `ToolError`, it does not say that nothing changed
        error = classify(failure)
        return ToolError("outcome_unknown", error.message) if row.in_doubt else error
    contract = toolbox.contracts_via(row.via).get(row.tool)
    # An answer to an interrupt goes to its tool as it is.
    return plain(value, contract.fields if contract and row.status == "waiting" else ())


def deliver(database: Database, deliveries: Sequence[Delivery]) -> None:
    """Store results in the open transaction. The first one for a call counts."""
    for each in deliveries:
        _deliver(database, each)


def _deliver(database: Database, delivery: Delivery) -> None:
    row, value = calls.get(database, delivery.row.id), delivery.value
    if not row or not row.is_unchanged(delivery.row):
        return
    if isinstance(value, ToolError):
        status: Any = "unknown" if row.in_doubt and value.code in IN_DOUBT else "not_done"
        moves.refuse(database, row, status, _DELIVERED, value.message, value.code)
    elif row.status == "paused":
        answers = [*row.answers, value]
        moves.move(
            database, row, "retry", Cause("It was answered."), decision=True, answers=answers
        )
    else:
        moves.move(database, row, "done", _DELIVERED, result=value)
