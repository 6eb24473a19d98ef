"""A run as a stream of events, or in the background."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any

from checkrein.errors import StorageError
from checkrein.events import Event, StopEvent
from checkrein.guard.api import Work
from checkrein.guard.request import RunHandle
from checkrein.result import Result
from checkrein.runtime import shutdown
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
    running, read = start_on_agent_loop(work(handle := RunHandle(None, feed))), 0
    running.future.add_done_callback(feed.close)
    try:
        while feed.beyond(read).result() or read < len(feed.events):
            yield feed.events[read]
            read += 1
        yield StopEvent(running.future.result())
    except SystemExit:
        handle.leave_to_recover()
        raise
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


def callers_loop_lasts() -> Callable[[], bool]:
    """Return a test of whether the calling coroutine's loop will be there to finish a tool.

    An async view under WSGI gets a loop of its own, on another thread, which ends with the view.
    """
    try:
        loop, view = asyncio.get_running_loop(), asyncio.current_task()
    except RuntimeError:
        return lambda: False
    is_main = threading.current_thread() is threading.main_thread()
    return lambda: loop.is_running() and (is_main or not view or view.done())


async def launched(
    work: Work[Result[Any]], thread: str, lasts: Callable[[], bool], caller: RunHandle
) -> str:
    """Return the thread's id once its task is stored. The run goes on in the background."""
    feed = Feed()
    handle = RunHandle(None, feed)
    handle.outlive(caller.loop, lasts)
    running = Started(work(handle), agent_loop())

    def finish(done: Future[Any]) -> None:
        feed.close()
        if handle.opened.done() and (error := done.exception()):
            database = handle.store.database if handle.store else None
            if isinstance(error, StorageError) and shutdown.has_begun(database):
                log.info("The task of thread %r is left to `recover` by a shutdown.", thread)
            else:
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
