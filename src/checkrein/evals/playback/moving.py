"""Changes the calls in replay's storage as people, time and crashes had changed the real ones."""

import secrets
from contextlib import suppress
from typing import Any

from checkrein.errors import ToolError, UsageError
from checkrein.evals.playback.recording import Move
from checkrein.guard import rulings
from checkrein.guard.config import GuardConfig
from checkrein.guard.waiting import deliver, match_results
from checkrein.state import calls, moves
from checkrein.state.actions import as_wait
from checkrein.state.calls import CallRow
from checkrein.state.database import Database
from checkrein.state.moves import MOVES, Cause
from checkrein.state.settlement import settle

THREAD = "replay"
STAND_IN = "other:"  # starts the id of what stands for another agent's action
AS_RECORDED = Cause("As recorded.")


def row_of(config: GuardConfig, task: str, source: str) -> CallRow | None:
    rows = reversed(calls.of_thread(config.database, THREAD))
    own = (row for row in rows if row.task == task and row.verdict)
    return next((row for row in own if row.verdict and row.verdict["source"] == source), None)


def foreign_write(task: str, tool: str, args: dict[str, Any], fingerprint: str) -> CallRow:
    """Return a row that stands for another agent's write, since each agent is replayed alone."""
    place: Any = {"thread": THREAD, "task": task, "own_task": task, "step": 0, "own_step": 0}
    name = STAND_IN + secrets.token_hex(8)
    return CallRow(id=name, tool=tool, effect="write", args=args, fingerprint=fingerprint, **place)


def store_done(database: Database, row: CallRow, result: Any = None) -> None:
    begun = moves.move(database, row, "started", AS_RECORDED)
    moves.move(database, begun, "done", AS_RECORDED, result=result)


def make_move(config: GuardConfig, task: str, move: Move) -> None:
    """Make a move, if the call is in a state for it. If it is not, its result shows why."""
    database, row = config.database, row_of(config, task, move.source)
    if not row or move.status not in MOVES.get(row.status, ()):
        return
    match move.by:
        case "user":
            rulings.withdraw(config, row, move.message)
        case "time":
            calls.run_out(database, row.id)
            moves.expire(database, calls.get_many(database, [row.id]))
        case "operator":
            with suppress(UsageError):
                settle(database, row.id, move.status, move.result, None, None, lambda _: None)
        case "delivery" if row.status in ("waiting", "paused"):
            value = move.result
            if move.status in ("not_done", "unknown"):
                code = "outcome_unknown" if move.status == "unknown" else move.error
                value = ToolError(code or "internal", move.message)
            results = {as_wait(row).id: value}
            deliver(database, match_results([row], results, config.toolbox)[0])
        case "run" | "reconcile":
            moves.move(
                database,
                row,
                move.status,
                AS_RECORDED,
                result=row.result if "undone" in (row.status, move.status) else move.result,
                error=move.error and [move.error, move.message],
                later=move.later or row.later,
                settled_by=move.by if move.by == "reconcile" else None,
            )
