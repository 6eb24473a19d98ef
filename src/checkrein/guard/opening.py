"""Opens a task, and decides what becomes of the calls that earlier tasks have left open.

A user's new message withdraws what only waited for that user. It never undoes a person's approval,
and the calls of one reply stay or go together.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from checkrein.errors import UsageError
from checkrein.guard.config import GuardConfig
from checkrein.guard.context import CallContext, Delegation, context_of, open_context, stored_task
from checkrein.guard.held import HeldReply, read_held
from checkrein.guard.late_results import LateResults
from checkrein.guard.matching import SUPERSEDED, earlier_tasks, find_task
from checkrein.guard.request import RunHandle, RunRequest
from checkrein.redaction import Redactor
from checkrein.state import calls, journal, moves, tasks
from checkrein.state.budget import WAITING, Stop
from checkrein.state.calls import CallRow
from checkrein.state.database import Database
from checkrein.state.journal import Draft
from checkrein.state.moves import Cause
from checkrein.state.records import Ending, Started, dump_update
from checkrein.state.schema import Update
from checkrein.state.store import end_task
from checkrein.state.tasks import NewTask, TaskInfo
from checkrein.state.threads import check_owner, dropped_if_erased, lock_thread, note_roles

NEW_MESSAGE = "A new message came before this call was run."


def open_task(
    config: GuardConfig,
    request: RunRequest,
    handle: RunHandle,
    new: NewTask,
    started: Started,
    *,
    redact: Redactor,
    is_message: bool,
    above: tuple[Delegation, ...] = (),
    hears_user: bool = True,
    tell: Callable[[CallContext, Sequence[TaskInfo]], Update] | None = None,
    records: Sequence[Draft] = (),
    said_before: Sequence[Any] = (),
) -> tuple[CallContext, Update]:
    """Open a task as one event, or find it if it was opened before. It uses the database.

    `tell` gives the change to the conversation, given the open tasks before this one. In a larger
    graph, `said_before` has the contents of the user's earlier messages.
    """
    database, data = config.database, started.data(redact)
    with dropped_if_erased(database, new.thread), database.transaction():
        is_first = handle.thread_is_new
        if not handle.lease:
            is_first = not check_owner(database, new.thread, new.principal, create=True)
        thread = lock_thread(database, new.thread, handle.lease)
        new, found = (new, None) if is_first else find_task(config, new, started)
        new = replace(new, release=started.pinned.get("release", ""))
        task = found or tasks.create(database, new, is_first=is_first)
        if not found and not above and thread.roles != new.principal.roles:
            note_roles(database, new.thread, new.principal.roles)
        more: Any = {"above": above, "redact": redact, "hears_user": hears_user}
        context = open_context(config, request, handle, task, None if found else thread, **more)
        is_newest = is_message and not (found or is_first)
        earlier = earlier_tasks(database, task, said_before) if is_newest else []
        lost, expired = _withdraw(database, new.thread, earlier)
        update = tell(context, earlier) if tell else {}
        for each in earlier:
            leave_behind(context, each)
        raw = started.raw() | {"outside": thread.outside, "expired": expired}
        raw |= {"update": dump_update(update)} if update and task.host == "agent" else {}
        context.store.append(
            Draft(0, "start", data | ({"lost": lost} if lost else {}), raw, "start")
        )
        for record in records:
            context.store.append(record)
    return context, update


def outlasts_message(step: Sequence[CallRow]) -> bool:
    """Return whether the open calls of one step stay open when the user writes again."""
    if any(row.approvers and row.status in ("pending", "approved") for row in step):
        return True
    return any(row.is_owed and row.decided for row in step)


def _withdraw(
    database: Database, thread: str, earlier: Sequence[TaskInfo]
) -> tuple[list[dict[str, Any]], list[str]]:
    """End the calls that a new message ends. Return them for the trace, and those that expired."""
    names, ended = {task.id for task in earlier}, []
    rows = [row for row in calls.open_in(database, thread) if row.task in names] if names else []
    ended += [row for row in moves.expire(database, rows) if row.lapsed and row not in rows]
    rows = [row for row in rows if not row.overdue]
    for _, group in groupby(
        sorted(rows, key=lambda r: (r.task, r.step)), lambda r: (r.task, r.step)
    ):
        stays = outlasts_message(step := [*group])
        for row in step:
            cause = Cause("The user sent a new message.")
            if row.status == "paused" or (row.status, row.later) == ("waiting", "question"):
                why = "A new message came before this call had its answer."
                ended.append(moves.end_wait(database, row, "withdrawn", cause, why))
            elif row.status in ("pending", "approved") and not stays:
                ended.append(moves.refuse(database, row, "withdrawn", cause, NEW_MESSAGE))
            elif row.status == "retry" and not stays:
                moves.refuse(
                    database, row, "not_done", cause, row.failure.message, row.failure.code
                )
            elif row.status == "started":
                moves.note_crash(database, row)
    lost = [
        {
            "source": r.verdict["source"],
            "tool": r.tool,
            "fate": "expired" if r.lapsed else "withdrawn",
        }
        for r in ended
        if r.verdict and (r.asked or r.later)
    ]
    return lost, [each["source"] for each in lost if each["fate"] == "expired"]


def leave_behind(context: CallContext, task: TaskInfo) -> None:
    """Bring a task to rest whose thread has turned to another, in the open transaction.

    If it has open calls, it waits for them. Otherwise it is over.
    """
    if task.is_finished or task.host == "call":  # a call needs no conversation in order to end
        return
    database, task = context.store.database, stored_task(context.config, task.id)
    if not (rows := [r for r in calls.open_in(database, task.thread_id) if r.task == task.id]):
        if task.host == "graph" and not task.stop:  # its host never says when it is over
            tasks.set_due(database, task.id, False)
        elif task.due or task.stop in (*WAITING, Stop.outcome_unknown):
            end_task(database, task, Stop.superseded, SUPERSEDED, context.config.listener)
        return
    if held := read_held(database, task.id):  # the model has been told of all the rest
        still = LateResults(context).still_needed(task.id, held.verdicts)
        if len(still) < len(held.verdicts):
            journal.append(database, task.id, replace(held, verdicts=still).draft())
    if not task.stop and (stop := moves.held_up_by(rows, task.id)):
        tasks.set_stop(database, task.id, stop[0], Ending(stop[1]), due=False)


def keep_held(database: Database, task: str, held: HeldReply) -> None:
    """Keep the calls of a task that was cut off before it could do so itself."""
    known = read_held(database, task)
    if held.verdicts and (not known or known.step != held.step):
        journal.append(database, task, held.draft())


async def reconcile_interrupted(
    config: GuardConfig, request: RunRequest, handle: RunHandle
) -> None:
    """Ask what became of the thread's writes in doubt, before a new task is told of them."""
    database = config.database

    def doubtful() -> list[tuple[CallRow, CallContext | None]]:
        with database.transaction():
            lock_thread(database, request.thread_id, handle.lease)
            rows = [
                moves.note_crash(database, r) for r in calls.open_in(database, request.thread_id)
            ]
        return [
            (
                row,
                context_of(
                    open_context(config, request, handle, stored_task(config, row.task)), row
                ),
            )
            for row in rows
            if row.status == "unknown"
        ]

    for row, context in await database.threads.run(doubtful):
        if context and (contract := context.contracts.get(row.tool)):
            await config.backend.reconcile(row, contract, context)


def check_same_request(database: Database, task: TaskInfo, content: Any) -> None:
    start = journal.find(database, task.id, "start")
    if start and start.raw["request"] != content:
        raise UsageError("This request id has been used for a different task. Use a new one.")
