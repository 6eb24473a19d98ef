"""Follows a thread's latest task from its start, wherever it runs."""

import asyncio
import time
from functools import partial
from typing import Any

from checkrein.errors import UsageError
from checkrein.graph.runner import GraphRunner
from checkrein.graph.transcript import task_events
from checkrein.guard.direct import call_messages
from checkrein.guard.leasing import POLL, LocalHolder, local_holder
from checkrein.guard.request import RunHandle, RunRequest
from checkrein.guard.runner import RunEnd
from checkrein.result import Result
from checkrein.runtime.concurrency import wait_done
from checkrein.runtime.feed import Feed
from checkrein.state import lease, tasks
from checkrein.state.lease import holder_of
from checkrein.state.threads import check_owner


async def follow(graph: GraphRunner, request: RunRequest, handle: RunHandle) -> Result[Any]:
    """Put the task's events into the handle's feed, and return its result.

    A run of this process is followed word by word, and any other through the storage.
    """
    database, thread, feed = graph.config.guard.database, request.thread_id, handle.feed
    assert feed
    run = database.threads.run
    await run(partial(check_owner, create=False), database, thread, request.principal)
    relayed, told, seen = await _relay(local_holder(database, thread), feed), set[str](), None
    give_up = time.monotonic() + lease.SECONDS
    while True:
        is_leased = await run(holder_of, database, thread)
        task = next((t for t in await run(tasks.current, database, thread) if t.latest), None)
        if task and not relayed and (task != seen or (task.stop and not is_leased)):
            seen, read = task, partial(call_messages, database, task.id, task.opening)
            for event in task_events(
                await run(read if task.host == "call" else partial(graph.messages, thread))
            ):
                if repr(event) not in told:
                    told.add(repr(event))
                    feed.put(event)
        is_queued = task and not task.stop and task.host == "agent" and not task.usage.steps
        if is_leased or is_queued:  # an accepted task waits for its worker, however long that takes
            give_up = time.monotonic() + lease.SECONDS
        elif task and task.stop:
            return await run(graph.runner.result, RunEnd(task.id))
        elif time.monotonic() > give_up:
            raise UsageError(f"Thread {thread!r} was interrupted, and nobody has resumed it.")
        await asyncio.sleep(POLL)


async def _relay(holder: LocalHolder | None, feed: Feed) -> bool:
    """Copy the events of a run of this process, if it has them all. Return whether it had."""
    if not holder or not (source := holder.handle.feed):
        return False
    while not holder.handle.opened.done() and not holder.gone.done():
        await wait_done(holder.handle.opened, POLL)
    read = 0
    while (
        holder.handle.began and await wait_done(source.beyond(read)) and read < len(source.events)
    ):
        feed.put(source.events[read])
        read += 1
    return holder.handle.began
