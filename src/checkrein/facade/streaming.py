"""A run as its caller sees it: from a thread or an event loop, as a result or as events."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from checkrein.events import Event, StopEvent
from checkrein.result import Result
from checkrein.runs.feed import Feed
from checkrein.runs.run import Caller
from checkrein.runtime.concurrency import (
    WIND_DOWN,
    Started,
    agent_loop,
    on_agent_loop,
    start_on_agent_loop,
    wait_done,
)

T = TypeVar("T")
Work = Callable[[], Coroutine[Any, Any, Result[Any]]]

log = logging.getLogger("checkrein")


async def awaited(caller: Caller, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    caller.loop = asyncio.get_running_loop()
    return await on_agent_loop(work())


def streamed(caller: Caller, work: Work) -> Iterator[Event]:
    feed = caller.feed = Feed(paced=True)
    running, read = start_on_agent_loop(work()), 0
    running.future.add_done_callback(feed.close)
    try:
        while feed.beyond(read).result() or read < len(feed.events):
            yield feed.events[read]
            read += 1
        yield StopEvent(running.future.result())
    finally:
        running.cancel()
        wait([running.future], WIND_DOWN)


async def astreamed(caller: Caller, work: Work) -> AsyncIterator[Event]:
    caller.loop = asyncio.get_running_loop()
    feed = caller.feed = Feed(paced=True)
    running, read = Started(work(), agent_loop()), 0
    running.future.add_done_callback(feed.close)
    try:
        while await wait_done(feed.beyond(read)) and read < len(feed.events):
            yield feed.events[read]
            read += 1
        yield StopEvent(running.future.result())
    finally:
        running.cancel()
        await wait_done(running.future, WIND_DOWN)


async def launched(caller: Caller, work: Work) -> str:
    """The thread's id, once its task is stored. The run goes on with nobody waiting for it."""
    feed = caller.feed = Feed()
    running = Started(work(), agent_loop())

    def finish(done: Future[Any]) -> None:
        feed.close()
        if caller.opened.done() and (error := done.exception()):
            log.error("The run of thread %r failed: %r", caller.thread_id, error)
        caller.note_opened()

    running.future.add_done_callback(finish)
    try:
        await wait_done(caller.opened)
    finally:
        if caller.turn and not caller.turn.done():  # its caller has gone, and never learns the id
            running.cancel()
    if running.future.done():
        running.future.result()
    return str(caller.thread_id)
