"""Hands a task back to the user's own graph, which alone can give its model another turn."""

from asyncio import AbstractEventLoop
from collections.abc import Callable
from functools import partial
from itertools import takewhile

from checkrein.errors import ThreadBusy
from checkrein.guard.hooks import awaited_hook
from checkrein.guard.ownership import relation
from checkrein.guard.runner import Runner
from checkrein.runtime.timing import Deadline
from checkrein.state import calls, tasks
from checkrein.state.budget import Stop
from checkrein.state.database import Database
from checkrein.state.lease import Lease
from checkrein.state.store import end_task
from checkrein.state.tasks import TaskInfo
from checkrein.state.threads import lock_if_stored

ContinueGraph = Callable[[TaskInfo], object]

_MOVED_ON = "Its thread has moved on. The model hears of its calls with the next message."


def due_in_graphs(runner: Runner, idle_for: float, thread: str | None) -> list[TaskInfo]:
    """Return the tasks whose graph should go on. It uses the database.

    Only `Agent.resume` goes back to a task after its user has written again. A task that is out of
    its reach is ended here.
    """
    config, database, due = runner.config, runner.config.database, []
    for task in tasks.due_in_graphs(database, config.name, idle_for):
        if thread not in (None, task.thread_id) or not relation(config, task):
            continue
        if runner.can_go_on(task) or not _is_displaced(database, task):
            due.append(task)
        else:
            end = partial(end_task, database, task, Stop.superseded, _MOVED_ON, config.listener)
            _if_unchanged(database, task, end)
    return due


async def hand_back(
    runner: Runner, task: TaskInfo, continue_graph: ContinueGraph, loop: AbstractEventLoop | None
) -> None:
    """Call the user's function, in one worker at a time. If it raises, the task stays due."""
    database, run = runner.config.database, runner.config.database.threads.run
    try:
        lease = await run(Lease(database, f"\t{task.id}").take)
    except ThreadBusy:
        return
    try:
        if await run(tasks.get, database, task.id) != task:  # another worker was quicker
            return
        deadline = Deadline.after(runner.config.budget.seconds)
        if not (called := await awaited_hook(partial(continue_graph, task), deadline, loop)):
            raise TimeoutError("continue_graph did not return within the budget of seconds.")
        called.result()
        # The graph may have had nothing left to do, or may run later from a queue.
        await run(_if_unchanged, database, task, partial(tasks.reopen, database, task.id))
    finally:
        await run(lease.release)


def _is_displaced(database: Database, task: TaskInfo) -> bool:
    newest_first = reversed(tasks.of_thread(database, task.thread_id))
    later = takewhile(lambda each: each.id != task.id, newest_first)
    return any(each.host != "call" and each.follows(task) for each in later)


def _if_unchanged(database: Database, task: TaskInfo, change: Callable[[], object]) -> None:
    """Make a change, unless the task has been worked on since it was read, or has open calls."""
    with database.transaction():
        is_same = lock_if_stored(database, task.thread_id) and tasks.get(database, task.id) == task
        if is_same and all(row.task != task.id for row in calls.open_in(database, task.thread_id)):
            change()
