"""How many runs of an agent go on at once. The rest wait, before their budgets start."""

import asyncio
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext
from weakref import WeakKeyDictionary

from checkrein.concurrency import at_fork
from checkrein.errors import Overloaded
from checkrein.runs.setup import Setup
from checkrein.tools.limits import enclosing

_WAITING = 10  # runs that may wait, for each that may go on


class _Queue:
    def __init__(self, capacity: int) -> None:
        self.places, self.runs = asyncio.Semaphore(capacity), 0


_queues: WeakKeyDictionary[Setup, _Queue] = WeakKeyDictionary()  # touched on the home loop alone
at_fork(after_in_child=_queues.clear)


@contextmanager
def queued(setup: Setup) -> Iterator[AbstractAsyncContextManager[None]]:
    """Joins the queue, or raises `Overloaded`. Entering what it gives waits for a place."""
    if enclosing.get():  # a tool has started this run, and must not wait for its own run's place
        yield nullcontext()
        return
    queue = _queues.setdefault(setup, _Queue(setup.capacity))
    if queue.runs >= setup.capacity * (1 + _WAITING):
        raise Overloaded(
            f"This agent has {setup.capacity:,} run(s) going and {setup.capacity * _WAITING:,} "
            "waiting, so it has not started another. Try again later, or add workers."
        )
    queue.runs += 1
    try:
        yield queue.places
    finally:
        queue.runs -= 1
