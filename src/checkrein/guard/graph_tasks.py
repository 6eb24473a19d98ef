"""Hands a task back to the user's own graph, which alone can give its model another turn."""

from asyncio import AbstractEventLoop
from collections.abc import Callable
from functools import partial

from checkrein.errors import ThreadBusy
from checkrein.guard.hooks import awaited_hook
from checkrein.guard.ownership import relation
from checkrein.guard.runner import Runner
from checkrein.runtime.timing import Deadline
from checkrein.state import calls, counters, tasks
from checkrein.state.budget import Stop
from checkrein.state.database import Database
from checkrein.state.lease import Lease
from checkrein.state.store import end_task
from checkrein.state.tasks import HANDED_BACK, TaskInfo
from checkrein.state.threads import lock_if_stored

ContinueGraph = Callable[[TaskInfo], object]

_MOVED_ON = "Its thread has moved on. The model hears of its calls with the next message."
_FAILED = "Its graph could not be continued. The log has the error."


def due_in_graphs(runner: Runner, idle_for: float, thread: str | None) -> list[TaskInfo]:
    """Return the tasks whose graph should go on. It uses the database.

    Only `Agent.resume` goes back to a task after its user has written again. A task that is out of
    its reach is ended here.
    """
    config, database, due = runner.config, runner.config.database, []
    for row in tasks.died_in_graphs(database, config.name):
        with database.transaction():
            if lock_if_stored(database, row.thread) and (now := calls.get(database, row.id)):
                tasks.note_death(database, now)
    begun = (tasks.get(database, each) for each in counters.read(database, HANDED_BACK).items)
    found = [*filter(None, begun), *tasks.due_in_graphs(database, config.name, idle_for)]
    for task in {each.id: each for each in found}.values():
        if thread not in (None, task.thread_id) or not relation(config, task):
            continue
        if task.stop and not task.due:  # its worker died just after the graph had stopped it
            counters.remove_item(database, HANDED_BACK, task.id)
        elif runner.can_go_on(task) or not tasks.successors(database, task):
            due.append(task)
        else:
            counters.remove_item(database, HANDED_BACK, task.id)
            end = partial(end_task, database, task, Stop.superseded, _MOVED_ON, config.listener)
            _if_unchanged(database, task, end)
    return due


async def hand_back(
    runner: Runner, task: TaskInfo, continue_graph: ContinueGraph, loop: AbstractEventLoop | None
) -> None:
    """Call the user's function, in one worker at a time. If that dies, another calls it again."""
    database, run = runner.config.database, runner.config.database.threads.run
    try:
        lease = await run(Lease(database, f"\t{task.id}").take)
    except ThreadBusy:
        return
    try:
        if await run(_begin, database, task):
            deadline = Deadline.after(runner.config.budget.seconds)
            called = await awaited_hook(partial(continue_graph, task), deadline, loop)
            await run(_end, runner, task, bool(called and not called.exception()))
            if not called:
                raise TimeoutError("continue_graph did not return within the budget of seconds.")
            called.result()
    finally:
        await run(lease.release)


def _begin(database: Database, task: TaskInfo) -> bool:
    """Mark a task as handed back, unless another worker has been quicker."""
    with counters.locked(database, HANDED_BACK, task.thread_id) as begun:
        is_due = tasks.get(database, task.id) == task and bool(task.stop or task.id in begun.items)
        if is_due:
            begun.put(task.id, 1)
        return is_due


def _end(runner: Runner, task: TaskInfo, has_returned: bool) -> None:
    database = runner.config.database
    with database.transaction():
        now = lock_if_stored(database, task.thread_id) and tasks.get(database, task.id)
        counters.remove_item(database, HANDED_BACK, task.id)
        if has_returned:  # the graph may have had nothing left to do, or may run from a queue
            _if_unchanged(database, task, partial(tasks.reopen, database, task.id))
        elif now and (now.due or not now.stop):
            end_task(database, now, Stop.model_error, _FAILED, runner.config.listener)


def _if_unchanged(database: Database, task: TaskInfo, change: Callable[[], object]) -> None:
    """Make a change, unless the task has been worked on since it was read, or has open calls."""
    with database.transaction():
        is_same = lock_if_stored(database, task.thread_id) and tasks.get(database, task.id) == task
        if is_same and all(row.task != task.id for row in calls.open_in(database, task.thread_id)):
            change()
