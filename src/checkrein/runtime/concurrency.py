"""Where work runs: two event loops and some threads, none of which holds the interpreter's exit.

Every run is a coroutine on the agent loop, and so are the models' clients, which must stay on one
loop. Nothing may block there. Blocking work goes to a thread, and a user's coroutine goes to its
caller's loop, or to the tool loop if the caller has none.
"""

import asyncio
import contextvars
import inspect
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Hashable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar
from weakref import WeakSet, WeakValueDictionary

from checkrein.errors import UsageError

T = TypeVar("T")

WIND_DOWN = 3.0  # seconds for a cancelled run to record where it stopped and free its thread
_IDLE_SECONDS = 5.0
_Job = Callable[[], None]


class Pool(ThreadPoolExecutor):
    """Daemon threads that are reused while work keeps coming. Past `size`, work queues.

    The standard pool joins its threads at exit, so one hung tool would keep the process alive.
    """

    def __init__(self, size: int | None = None) -> None:
        super().__init__()
        self._size = size
        self.reset()
        _pools.add(self)

    def reset(self) -> None:
        self._guard = threading.Lock()
        self._idle: list[queue.SimpleQueue[_Job]] = []
        self._backlog: deque[_Job] = deque()
        self._count = 0

    def submit(self, function: Callable[..., T], /, *args: Any, **keywords: Any) -> Future[T]:
        """Start `function` with the caller's context variables. The future cannot be cancelled."""
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        context = contextvars.copy_context()

        def job() -> None:
            try:
                future.set_result(context.run(function, *args, **keywords))
            except BaseException as error:
                future.set_exception(error)

        with self._guard:
            if self._idle:
                self._idle.pop().put(job)
            elif self._count == self._size:
                self._backlog.append(job)
            else:
                inbox: queue.SimpleQueue[_Job] = queue.SimpleQueue()
                inbox.put(job)
                threading.Thread(target=self._serve, args=[inbox], daemon=True).start()
                self._count += 1
        return future

    async def run(self, function: Callable[..., T], /, *args: Any, **keywords: Any) -> T:
        """Await short work that is never walked away from. A cancel arrives at the next `await`."""
        future, task = self.submit(function, *args, **keywords), asyncio.current_task()
        cancelled = False
        while not future.done():
            try:
                await wait_done(future)
            except asyncio.CancelledError:
                cancelled = True
        if cancelled and task:
            task.uncancel()
            task.cancel()
        return future.result()

    def _serve(self, inbox: queue.SimpleQueue[_Job]) -> None:
        while True:
            try:
                inbox.get(timeout=_IDLE_SECONDS)()
            except queue.Empty:
                with self._guard:
                    if inbox in self._idle:
                        self._idle.remove(inbox)
                        self._count -= 1
                        return
                continue
            with self._guard:
                if self._backlog:
                    inbox.put(self._backlog.popleft())
                else:
                    self._idle.append(inbox)


_pools: WeakSet[Pool] = WeakSet()
threads = Pool()
spawn = threads.submit

_loops: dict[str, asyncio.AbstractEventLoop] = {}
_starting = threading.Lock()
_inherited: list[object] = []


def agent_loop() -> asyncio.AbstractEventLoop:
    return _loop("agent")


def tool_loop() -> asyncio.AbstractEventLoop:
    return _loop("tools")


def _loop(name: str) -> asyncio.AbstractEventLoop:
    with _starting:
        if name not in _loops:
            check_real_threads()
            loop = _loops[name] = asyncio.new_event_loop()
            loop.set_default_executor(threads)  # LangChain runs a sync model there
            threading.Thread(
                target=_spin, args=[loop], name=f"checkrein-{name}", daemon=True
            ).start()
        return _loops[name]


def check_real_threads() -> None:
    """Under green threads, all share one event loop, which would break the whole process."""
    if not inspect.isbuiltin(threading.get_ident):
        raise UsageError(
            "checkrein needs real threads, and gevent or eventlet has replaced them. Use another "
            "kind of worker, such as gunicorn -k gthread or celery -P threads."
        )


def _spin(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        with suppress(SystemExit, KeyboardInterrupt):  # from a task that a user's code started
            loop.run_forever()


def _after_fork() -> None:
    """Threads do not cross a fork. Closing a loop on this side would break it on the other."""
    global _starting
    _starting = threading.Lock()
    _inherited.extend(_loops.values())
    _loops.clear()
    for pool in _pools:
        pool.reset()


def at_fork(**hooks: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


at_fork(after_in_child=_after_fork)


class Started(Generic[T]):
    """A coroutine on a loop of another thread. `future` ends only when the coroutine has."""

    def __init__(self, coroutine: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop) -> None:
        self.future: Future[T] = Future()
        self.future.set_running_or_notify_cancel()
        self._loop = loop
        loop.call_soon_threadsafe(self._begin, coroutine)

    def cancel(self) -> None:
        if not self.future.done() and not self._loop.is_closed():
            # In two turns of the loop, so that the coroutine has been entered and can clean up.
            self._loop.call_soon_threadsafe(lambda: self._loop.call_soon(self._task.cancel))

    def _begin(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self._task = self._loop.create_task(self._finish(coroutine))
        _running.add(self._task)
        self._task.add_done_callback(_running.discard)

    async def _finish(self, coroutine: Coroutine[Any, Any, T]) -> None:
        try:
            self.future.set_result(await coroutine)
        except BaseException as error:  # SystemExit too, which would end the loop
            self.future.set_exception(error)


_running: set[asyncio.Task[None]] = set()  # a loop holds its tasks only weakly


async def wait_done(future: Future[Any], seconds: float | None = None) -> bool:
    """Whether `future` ended within `seconds`. Giving up does nothing to the work behind it."""
    if future.done():
        return True
    loop = asyncio.get_running_loop()
    woken = loop.create_future()

    def wake() -> None:
        if not woken.done():
            woken.set_result(None)

    future.add_done_callback(partial(_call_on, loop, wake))
    timer = None if seconds is None else loop.call_later(min(seconds, 1e8), wake)
    try:
        await woken
    finally:
        if timer:
            timer.cancel()
    return future.done()


def _call_on(loop: asyncio.AbstractEventLoop, callback: Callable[[], None], _: object) -> None:
    if not loop.is_closed():
        loop.call_soon_threadsafe(callback)


async def on_thread(function: Callable[..., T], *args: Any) -> T:
    """Blocking work that can be walked away from: a cancel leaves it running."""
    await wait_done(future := spawn(function, *args))
    return future.result()


async def on_agent_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    """Await `coroutine` on the agent loop, from any loop."""
    if asyncio.get_running_loop() is agent_loop():
        return await coroutine
    work = Started(coroutine, agent_loop())
    try:
        await wait_done(work.future)
    finally:
        work.cancel()
        await wait_done(work.future, WIND_DOWN)
    return work.future.result()


def _running_loop() -> asyncio.AbstractEventLoop | None:
    with suppress(RuntimeError):
        return asyncio.get_running_loop()
    return None


def start_on_agent_loop(coroutine: Coroutine[Any, Any, T]) -> Started[T]:
    """For a caller that will block until `coroutine` has ended."""
    if _running_loop() in _loops.values():
        coroutine.close()
        raise UsageError(
            "A blocking method of an agent was called from an async tool, model or callback, "
            "where it would stop every run. Await the async method there."
        )
    return Started(coroutine, agent_loop())


def run_sync(
    coroutine: Coroutine[Any, Any, T],
    *,
    until: Future[Any] | None = None,
    on_exit: Callable[[], object] = lambda: None,
) -> T:
    """The bridge for every sync method. Ctrl-C cancels the coroutine, and so does `until`.

    So does `sys.exit` in a signal handler, and `on_exit` is called first.
    """
    work = start_on_agent_loop(coroutine)
    try:
        wait([work.future, until or work.future], return_when=FIRST_COMPLETED)
    except SystemExit:
        on_exit()
        raise
    finally:
        work.cancel()
        wait([work.future], WIND_DOWN)
    return work.future.result(0)


class KeyedLock:
    """One lock for each name that is in use. For the agent loop."""

    def __init__(self) -> None:
        self._locks: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()

    def turn(self, name: Hashable) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())
