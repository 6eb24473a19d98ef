"""Works out from an old task's results what had happened to its calls in between.

Releases up to 0.2.0 kept no moves, and those that a migration makes up are only roughly in order.
"""

from collections.abc import Collection
from typing import Any

from checkrein.errors import ToolError
from checkrein.evals.playback.moving import AS_RECORDED, THREAD
from checkrein.evals.playback.recording import Leg, OpenWrite, Task
from checkrein.evals.playback.timeline import Timeline
from checkrein.state import calls, journal, moves
from checkrein.state.actions import as_wait
from checkrein.state.database import Database
from checkrein.state.journal import Stored


def open_writes(database: Database, timeline: Timeline, start: Stored) -> list[OpenWrite]:
    """Return the old writes that had been in doubt before a task began, as they then stood."""
    found = []
    for row in timeline.rows if timeline.old else ():
        if row.task not in timeline.old or row.task == start.record.task_id or not row.claims:
            continue
        states = [
            stored.record.data["status"]
            for stored in journal.of_kind(database, row.task, "action", row.step)
            if stored.record.data["action"] == row.id and stored.number < start.number
        ]
        if states and ("unknown" in states or states[-1] == "started"):
            status: Any = states[-1] if states[-1] in ("done", "not_done", "retry") else "unknown"
            result = row.result if status == "done" else None
            found.append(OpenWrite(tool=row.tool, args=row.args, status=status, result=result))
    return found


def before_task(database: Database, task: Task, old: Collection[str]) -> None:
    """Expire and settle the calls of the `old` tasks, as they had been when `task` began."""
    for row in calls.open_in(database, THREAD) if old else ():
        if row.task not in old:
            continue
        if row.verdict and row.verdict["source"] in task.expired:
            calls.run_out(database, row.id)
        same = [w for w in task.open_writes if (w.tool, row.args | w.args) == (row.tool, row.args)]
        if same and same[-1].status == "unknown" and row.status in calls.RUNNABLE:
            row = moves.move(database, row, "started", AS_RECORDED)  # and then a crash
        if (row := moves.note_crash(database, row)).status != "unknown":
            continue
        status: Any
        status, result = (same[-1].status, same[-1].result) if same else ("not_done", None)
        if status != "unknown":
            moves.move(database, row, status, AS_RECORDED, decision=True, result=result)


def before_leg(database: Database, task: str, leg: Leg) -> dict[str, Any]:
    """Expire or settle the calls whose results in `leg` say so. Return what is to be delivered."""
    results, recorded = dict[str, Any](), {call.source: call for call in leg.calls}
    for row in calls.open_in(database, THREAD):
        if row.task != task or not row.verdict or not (call := recorded.get(row.verdict["source"])):
            continue
        if call.notes.get("expired") or call.gates["approve"] == "expired":
            calls.run_out(database, row.id)
        elif row.status in ("waiting", "paused") and (call.error != "pending" or call.later):
            failed = call.error and row.status == "waiting"
            error = ToolError(call.error or "internal", call.message)
            results[as_wait(row).id] = error if failed else call.data
        elif leg.detached and row.status == "unknown":
            moves.move(database, row, "retry", AS_RECORDED, decision=True)
    return results
