"""A run as a stream of events, or in the background."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future, wait
from typing import Any

from checkrein.events import Event, StopEvent
from checkrein.guard.api import Work
from checkrein.guard.request import RunHandle
from checkrein.result import Result
from checkrein.runtime.concurrency import (
    WIND_DOWN,
    Started,
    agent_loop,
    start_on_agent_loop,
    wait_done,
)
from checkrein.runtime.feed import Feed

log = logging.getLogger("checkrein")


def streamed(work: Work[Result[Any]]) -> Iterator[Event]:
    feed = Feed(paced=True)
    running, read = start_on_agent_loop(work(RunHandle(None, feed))), 0
    running.future.add_done_callback(feed.close)
    try:
        while feed.beyond(read).result() or read < len(feed.events):
            yield feed.events[read]
            read += 1
        yield StopEvent(running.future.result())
    finally:
        running.cancel()
        wait([running.future], WIND_DOWN)


async def astreamed(work: Work[Result[Any]]) -> AsyncIterator[Event]:
    feed = Feed(paced=True)
    running, read = Started(work(RunHandle(asyncio.get_running_loop(), feed)), agent_loop()), 0
    running.future.add_done_callback(feed.close)
    try:
        while await wait_done(feed.beyond(read)) and read < len(feed.events):
            yield feed.events[read]
            read += 1
        yield StopEvent(running.future.result())
    finally:
        running.cancel()
        await wait_done(running.future, WIND_DOWN)


async def launched(work: Work[Result[Any]], thread: str, caller: RunHandle) -> str:
    """Return the thread's id once its task is stored. The run goes on in the background."""
    feed = Feed()
    handle = RunHandle(caller.loop, feed)
    running = Started(work(handle), agent_loop())

    def finish(done: Future[Any]) -> None:
        feed.close()
        if handle.opened.done() and (error := done.exception()):
            log.error("The run of thread %r failed: %r", thread, error)
        handle.note_opened()

    running.future.add_done_callback(finish)
    try:
        await wait_done(handle.opened)
    finally:
        if not handle.admitted.done():  # its caller has gone, and never learns the id
            running.cancel()
    if running.future.done():
        running.future.result()
    return thread
