"""Implements `decide`, `withdraw` and `undo`, which work on actions and ask no model."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import starmap

from checkrein.errors import NotApprover, NotOwner, ThreadBusy, UsageError
from checkrein.guard import leasing, rulings, undoing
from checkrein.guard.context import check_deps, stored_task
from checkrein.guard.decisions import Decisions
from checkrein.guard.ownership import check_not_anothers, is_anothers
from checkrein.guard.policies import short_of_quota
from checkrein.guard.request import RunHandle, RunRequest
from checkrein.guard.runner import Runner, for_requester
from checkrein.state import calls, tasks
from checkrein.state.actions import Action, as_action, is_action
from checkrein.state.calls import CallRow
from checkrein.state.database import Database, check_readable
from checkrein.state.principal import Principal, tenant_key
from checkrein.state.threads import lock_thread

DepsOf = Callable[[Principal], Awaitable[object]]
_AT_ONCE = 16  # threads whose decided actions are carried out at a time


async def decide(
    runner: Runner,
    given: Decisions,
    request: RunRequest,
    handle: RunHandle,
    deps_of: DepsOf | None = None,
) -> list[Action]:
    """Store decisions, all or none, and carry out what they set free. The threads may be busy."""
    decided = await store_decisions(runner, given, request, handle, deps_of)
    places, lanes = asyncio.Semaphore(_AT_ONCE), defaultdict[str | None, asyncio.Lock](asyncio.Lock)
    competing = await _competing(runner, [row for row, _ in decided])

    async def in_turn(row: CallRow, own: RunRequest) -> None:
        # A lock serves its waiters in order. Threads that compete for a quota share one.
        async with lanes[None if row.thread in competing else row.thread], places:
            await _after_decision(runner, row, own, handle)

    replies = {row.reply: (row, own) for row, own in decided}.values()
    for ended in await asyncio.gather(*starmap(in_turn, replies), return_exceptions=True):
        if isinstance(ended, BaseException):
            raise ended
    return [*map(as_action, await _rows(runner, [row.id for row, _ in decided]))]


async def _competing(runner: Runner, rows: Sequence[CallRow]) -> set[str]:
    """Return the threads of the approved actions that a quota covers only in part."""
    if len({row.thread for row in rows}) < 2:
        return set()
    config = runner.config
    now = await config.database.threads.run(calls.get_many, config.database, [r.id for r in rows])
    approved = [row for row in now if row.status == "approved"]
    short = await config.database.threads.run(short_of_quota, config, approved)
    return {row.thread for row in approved if row.id in short}


async def store_decisions(
    runner: Runner,
    given: Decisions,
    request: RunRequest,
    handle: RunHandle,
    deps_of: DepsOf | None = None,
    *,
    detached: bool = True,
) -> list[tuple[CallRow, RunRequest]]:
    """Check and store decisions, all or none. Return each action with the request that runs it."""
    database, approver = runner.config.database, request.approver
    rows = await _rows(runner, [each.action_id for each in given.decisions])
    for row in rows:
        if approver and tenant_key(approver.tenant) != tenant_key(row.principal.tenant):
            raise NotApprover(f"Action {row.id} is of another tenant, so nothing was changed.")
    decided, ruled = [], []
    for row, decision in rulings.match_decisions(rows, given):
        own = for_requester(request, row)
        own = replace(own, deps=await deps_of(row.principal)) if deps_of else own
        [root] = (await runner.contexts(own, handle, [row])).values()
        check_not_anothers(runner.config, root.store.task)
        ruled += [
            await rulings.check_decision(root, row, decision, given.approver, detached=detached)
        ]
        decided.append((row, own))

    def store() -> None:
        with database.transaction(durable=True):
            for thread in sorted({row.thread for row in rows}):  # one order avoids deadlocks
                lock_thread(database, thread)
            rulings.store_rulings(ruled)

    await database.threads.run(store)
    await rulings.notify_of_edits(ruled)
    return decided


async def withdraw(
    runner: Runner, action: str, reason: str, request: RunRequest, handle: RunHandle
) -> Action:
    """End an action that has not started, for the user who asked for it."""
    [row] = await _rows(runner, [action])
    if row.principal.key != request.principal.key:
        raise NotOwner(f"Action {action} was asked for by another principal.")
    if row.ordered_by:
        raise NotOwner(
            f"Action {action} is an undo that another person has ordered, so it cannot be "
            "withdrawn. Whoever may decide it can reject it."
        )
    await runner.config.database.threads.run(rulings.withdraw, runner.config, row, reason)
    task = await runner.config.database.threads.run(stored_task, runner.config, row.task)
    if not is_anothers(runner.config, task):  # or else its own `recover` does the rest
        await _after_decision(runner, row, for_requester(request, row), handle)
    return as_action((await _rows(runner, [action]))[0])


async def _after_decision(
    runner: Runner, row: CallRow, request: RunRequest, handle: RunHandle
) -> None:
    """Run the owed calls of the action's reply, and finish its task if that needs no model."""
    config, run = runner.config, runner.config.database.threads.run
    await runner.run_owed(request, handle, row.reply)
    task = await run(stored_task, config, row.task)
    if task.host == "call" and task.due and (request.deps is not None or not task.has_deps):
        with suppress(ThreadBusy):  # it is then left to `recover`
            (ending := RunHandle(handle.loop)).leave_to_recover()
            async with leasing.leased(config, request, ending):
                task = await run(stored_task, config, row.task)
                await runner.go_on(request, ending, [task] if task.due else [], task.id)


async def _rows(runner: Runner, actions: Sequence[str]) -> list[CallRow]:
    database = runner.config.database
    return await database.threads.run(lambda: [_action(database, each) for each in actions])


def _action(database: Database, action: str) -> CallRow:
    row = calls.get(database, action) if isinstance(action, str) else None
    if not row or not is_action(row):
        check_readable(database)
        raise UsageError(f"There is no action {str(action)[:64]!r} in this storage.")
    return row


async def undo(
    runner: Runner, task_id: str, by: Principal | None, request: RunRequest, handle: RunHandle
) -> list[Action]:
    """Reverse a task's writes in a task of its own, or go on with one that has not finished."""
    config, database = runner.config, runner.config.database
    run = database.threads.run
    if not (task := await run(tasks.get, database, str(task_id))) or task.parent:
        await run(check_readable, database)
        raise UsageError(f"There is no task {str(task_id)[:64]!r} in this storage.")
    check_not_anothers(config, task)
    if config.writes == "off":
        raise UsageError("This agent's writes are off, so nothing was changed.")
    request = replace(request, thread_id=task.thread_id)
    async with leasing.leased_and_queued(config, request, handle):
        check_deps(task, request)
        name, unfinished = await run(undoing.next_task, database, task)
        if unfinished:
            await runner.go_on(request, handle, [unfinished], unfinished.id)
        elif planned := await run(undoing.plan, config, task):
            call, budget = planned
            order = undoing.order(task, by)
            await runner.open_call(replace(request, budget=budget), handle, call, name, *order)
    return await run(undoing.report, config, task)
