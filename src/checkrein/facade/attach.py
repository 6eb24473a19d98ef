"""Following a thread's newest task from its start, wherever it runs."""

import asyncio
import time
from typing import Any

from checkrein.errors import UsageError
from checkrein.facade.driver import Driver
from checkrein.facade.holders import POLL, check_thread, local_holder
from checkrein.facade.transcript import task_events
from checkrein.result import Result
from checkrein.runs.feed import Feed
from checkrein.runs.run import Caller
from checkrein.runtime.concurrency import wait_done
from checkrein.state import lease
from checkrein.state.lease import holder_of
from checkrein.state.tasks import LATEST, find_tasks


async def follow(driver: Driver, caller: Caller) -> Result[Any]:
    """A run of this process is followed word by word, and any other through the storage."""
    database, thread, feed = driver.setup.database, str(caller.thread_id), caller.feed
    assert feed
    await caller.storing(check_thread, caller)
    relayed, told, head, messages = await _relay(caller, feed), set[str](), None, []
    give_up = time.monotonic() + lease.SECONDS
    while True:
        held = await caller.storing(holder_of, database, thread)
        tasks = await caller.storing(find_tasks, database, f"thread = ? AND {LATEST}", thread)
        newest = await database.saver.aget_tuple({"configurable": {"thread_id": thread}})
        if newest and newest.config != head:
            head = newest.config
            messages = (await caller.storing(driver.snapshot, caller)).values["messages"]
            for event in () if relayed else task_events(messages):
                if repr(event) not in told:
                    told.add(repr(event))
                    feed.put(event)
        if held:
            give_up = time.monotonic() + lease.SECONDS
        elif tasks and tasks[0].stop:
            return await driver.result(tasks[0].id, messages)
        elif time.monotonic() > give_up:
            raise UsageError(f"Thread {thread!r} was interrupted, and nobody has resumed it.")
        await asyncio.sleep(POLL)


async def _relay(caller: Caller, feed: Feed) -> bool:
    if not (holder := local_holder(caller)) or not (source := holder.caller.feed):
        return False
    while not holder.caller.opened.done() and not holder.gone.done():
        await wait_done(holder.caller.opened, POLL)
    read = 0
    while (
        holder.caller.began and await wait_done(source.beyond(read)) and read < len(source.events)
    ):
        feed.put(source.events[read])
        read += 1
    return holder.caller.began
