"""Resuming every task whose process died."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from checkrein.errors import ThreadBusy
from checkrein.facade.driver import Driver
from checkrein.facade.holders import POLL, local_holder
from checkrein.result import Result
from checkrein.runs.run import Caller
from checkrein.runs.setup import Setup
from checkrein.runtime.settings import SECONDS, check_settings
from checkrein.runtime.timing import Deadline
from checkrein.state import lease
from checkrein.state.principal import Principal
from checkrein.state.tasks import LATEST, TaskInfo, find_tasks
from checkrein.tools.checks import awaited_hook

DepsFor = Callable[[Principal], Any]
AT_ONCE = 16  # tasks that one worker recovers at a time

log = logging.getLogger("checkrein")


def interrupted(setup: Setup, idle_for: float = 0) -> list[TaskInfo]:
    """The agent's tasks that have no stop. Some may still be running."""
    where = f"stop IS NULL AND agent = ? AND updated <= {{now}} - ? AND {LATEST}"
    return find_tasks(setup.database, where, setup.name, idle_for)


async def recover(
    driver: Driver, deps_for: DepsFor, idle_for: float, loop: asyncio.AbstractEventLoop | None
) -> list[Result[Any]]:
    """The results of the tasks that this worker got. Another may be taking the rest."""
    check_settings("recover", {"idle_for": idle_for}, idle_for=SECONDS)
    database, places = driver.setup.database, asyncio.Semaphore(AT_ONCE)
    # By then, the lease of any process that is dead now has lapsed.
    give_up = time.monotonic() + lease.SECONDS + 2 * POLL

    async def one(task: TaskInfo) -> Result[Any] | None:
        try:
            deadline = Deadline.after(driver.setup.budget.seconds)
            if not (made := await awaited_hook(partial(deps_for, task.principal), deadline, loop)):
                raise TimeoutError("deps_for gave nothing within the agent's budget of seconds.")
            deps = made.result()
            caller = Caller(driver.setup, task.principal, task.thread_id, deps=deps, loop=loop)
            while not local_holder(caller):
                try:
                    async with places:
                        return await driver.recover(caller, task.id)
                except ThreadBusy:
                    if caller.lease or time.monotonic() > give_up:
                        break
                    await asyncio.sleep(lease.SECONDS / 20)
        except Exception:
            log.exception("Thread %r could not be recovered; the others go on.", task.thread_id)
        return None

    tasks = await database.threads.run(interrupted, driver.setup, idle_for)
    return [result for result in await asyncio.gather(*map(one, tasks)) if result]
