"""Finds the threads in which a guard has work to do, and takes them up side by side."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from checkrein.errors import ThreadBusy
from checkrein.guard import leasing
from checkrein.guard.config import GuardConfig
from checkrein.guard.context import check_deps
from checkrein.guard.graph_tasks import ContinueGraph, due_in_graphs, hand_back
from checkrein.guard.hooks import awaited_hook
from checkrein.guard.ownership import relation
from checkrein.guard.request import RunHandle, RunRequest
from checkrein.guard.runner import Runner, is_still_halted
from checkrein.result import Result
from checkrein.runtime.timing import Deadline
from checkrein.state import lease, tasks
from checkrein.state.budget import SUSPENDED
from checkrein.state.principal import Principal
from checkrein.state.tasks import TaskInfo
from checkrein.state.threads import lock_if_stored

DepsFor = Callable[[Principal], Any]
AT_ONCE = 16  # threads that one worker recovers at a time

log = logging.getLogger("checkrein")


def unfinished(runner: Runner, idle_for: float = 0, thread: str | None = None) -> list[TaskInfo]:
    """Return a task for each thread that has work. It is one with `deps`, if there is any."""
    database, name = runner.config.database, runner.config.name
    due, owing = tasks.due_for(database, name, idle_for), tasks.owing(database, name, idle_for)
    found = [t for t in due if thread in (None, t.thread_id) and runner.is_mine(t)]
    found += [t for t in owing if thread in (None, t.thread_id) and relation(runner.config, t)]
    return [*{task.thread_id: task for task in sorted(found, key=lambda t: t.has_deps)}.values()]


def make_due(runner: Runner, stops: Collection[str], thread: str | None, in_graphs: bool) -> None:
    """Let `recover` take up the latest tasks that have one of these stops."""
    database = runner.config.database
    if thread is None:
        pages = (tasks.latest_of_threads(database, {"stop": s}, None, None, False) for s in stops)
        found = [task for page in pages for task in page]
    else:
        found = [t for t in tasks.current(database, thread) if t.latest and t.stop in stops]
    for task in found:
        is_free = not is_still_halted(database, task)
        is_handed_back = in_graphs and task.host == "graph" and task.stop in SUSPENDED
        if is_free and (relation(runner.config, task) if is_handed_back else runner.is_mine(task)):
            with database.transaction():
                if (
                    lock_if_stored(database, task.thread_id)
                    and tasks.get(database, task.id) == task
                ):
                    tasks.set_due(database, task.id, True)


async def recover(
    runner: Runner,
    deps_for: DepsFor | None,
    idle_for: float,
    loop: asyncio.AbstractEventLoop | None,
    thread: str | None = None,
    also: Collection[str] = (),
    continue_graph: ContinueGraph | None = None,
) -> list[Result[Any]]:
    """Go on with all that is due or owed. Other workers may be taking some of it."""
    config, places = runner.config, asyncio.Semaphore(AT_ONCE)
    if also:
        await config.database.threads.run(make_due, runner, also, thread, bool(continue_graph))
    found = await config.database.threads.run(unfinished, runner, idle_for, thread)
    for task in () if deps_for else found:
        check_deps(task, RunRequest(task.principal, task.thread_id, config.deps))
    # By then, the lease of any process that is dead now has lapsed.
    give_up = time.monotonic() + lease.SECONDS + 2 * leasing.POLL

    deps_of = partial(made_deps, config, deps_for, loop)

    async def one(task: TaskInfo) -> list[Result[Any]]:
        with _logged(task):
            request = RunRequest(task.principal, task.thread_id, await deps_of(task.principal))
            while not leasing.local_holder(config.database, task.thread_id):
                (handle := RunHandle(loop)).leave_to_recover()
                try:
                    async with places:
                        return await runner.recover(request, handle)
                except ThreadBusy:
                    if handle.lease or time.monotonic() > give_up:
                        break
                    await asyncio.sleep(lease.SECONDS / 20)
        return []

    async def in_graph(task: TaskInfo, function: ContinueGraph) -> None:
        with _logged(task):
            async with places:
                await hand_back(runner, task, function, loop)

    results = [result for some in await asyncio.gather(*map(one, found)) for result in some]
    left = await config.database.threads.run(due_in_graphs, runner, idle_for, thread)
    if continue_graph:
        await asyncio.gather(*(in_graph(task, continue_graph) for task in left))
    return results


@contextmanager
def _logged(task: TaskInfo) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        told = "Thread %r could not be recovered; the others go on. %r"
        log.exception(told, task.thread_id, error)


async def made_deps(
    config: GuardConfig,
    deps_for: DepsFor | None,
    loop: asyncio.AbstractEventLoop | None,
    principal: Principal,
) -> Any:
    if not deps_for:
        return config.deps
    deadline = Deadline.after(config.budget.seconds)
    if made := await awaited_hook(partial(deps_for, principal), deadline, loop):
        return made.result()
    raise TimeoutError("deps_for gave nothing within the agent's budget of seconds.")
