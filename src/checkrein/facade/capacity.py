"""How many runs of an agent go on at once. The rest wait, before their budgets start."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from checkrein.errors import Overloaded
from checkrein.runs.run import Caller
from checkrein.runs.setup import Setup
from checkrein.runtime.concurrency import at_fork
from checkrein.tools.limits import enclosing

_WAITING = 10  # runs that may wait, for each that may go on


class _Queue:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._going: set[Caller] = set()
        self._waiting: dict[Caller, None] = {}  # in the order of arrival

    def join(self, caller: Caller) -> None:
        if len(self._waiting) >= (most := self._capacity * _WAITING):
            raise Overloaded(
                f"This agent has {self._capacity:,} run(s) going and {most:,} waiting, "
                "so it has not started another. Try again later, or add workers."
            )
        self._waiting[caller], caller.turn = None, Future()
        self._admit()

    def leave(self, caller: Caller) -> None:
        self._going.discard(caller)
        self._waiting.pop(caller, None)
        self._admit()

    def _admit(self) -> None:
        while self._waiting and len(self._going) < self._capacity:
            del self._waiting[caller := next(iter(self._waiting))]
            self._going.add(caller)
            caller.end_wait()


_queues: WeakKeyDictionary[Setup, _Queue] = WeakKeyDictionary()  # touched on the agent loop alone
at_fork(after_in_child=_queues.clear)


@contextmanager
def queued(caller: Caller) -> Iterator[None]:
    """Gives the caller a `turn` to wait for, or raises `Overloaded`."""
    if enclosing.get():  # a tool has started this run, and must not wait for its own run's place
        yield
        return
    queue = _queues.setdefault(caller.setup, _Queue(caller.setup.capacity))
    queue.join(caller)
    try:
        yield
    finally:
        queue.leave(caller)
