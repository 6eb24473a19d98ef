"""A run as its caller sees it: from a thread or an event loop, as a result or as events."""

import asyncio
import queue
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import wait
from typing import Any

from checkrein.concurrency import WIND_DOWN, Started, at_home, ended, home_loop, start_at_home
from checkrein.events import Event, StopEvent
from checkrein.result import Result
from checkrein.run import Caller

Work = Callable[[], Coroutine[Any, Any, Result[Any]]]


async def awaited(caller: Caller, work: Work) -> Result[Any]:
    caller.loop = asyncio.get_running_loop()
    return await at_home(work())


def streamed(caller: Caller, work: Work) -> Iterator[Event]:
    events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
    caller.emit = events.put
    running = start_at_home(work())
    running.future.add_done_callback(lambda _: events.put(None))
    try:
        yield from iter(events.get, None)
        yield StopEvent(running.future.result())
    finally:
        running.cancel()
        wait([running.future], WIND_DOWN)


async def astreamed(caller: Caller, work: Work) -> AsyncIterator[Event]:
    events: asyncio.Queue[Event | None] = asyncio.Queue()
    loop = caller.loop = asyncio.get_running_loop()

    def emit(event: Event | None) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(events.put_nowait, event)

    caller.emit = emit
    running = Started(work(), home_loop())
    running.future.add_done_callback(lambda _: emit(None))
    try:
        while event := await events.get():
            yield event
        yield StopEvent(running.future.result())
    finally:
        running.cancel()
        await ended(running.future, WIND_DOWN)
