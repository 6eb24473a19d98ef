"""Protects what is downstream: concurrency, rates and circuit breakers.

Rates, breakers and a service's concurrency live in the storage, so they hold across processes.
The concurrency of a task, a principal or the threads is counted in this process.
"""

import asyncio
import math
import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from typing import ClassVar

from checkrein.errors import StorageError, ToolError
from checkrein.runtime.concurrency import at_fork, spawn, wait_done
from checkrein.runtime.digests import digest
from checkrein.runtime.timing import Deadline
from checkrein.state import counters
from checkrein.state.database import Database
from checkrein.state.lease import Lease, living
from checkrein.state.store import TaskStore
from checkrein.tools.limits import Limit, Service

_UNSTAMPED = 10.0  # seconds for which a permit that is not yet stamped keeps its place
_TICK = 0.002  # SQLite's clock counts whole milliseconds, so a stamp could be early by one
_POLL = 0.02  # seconds between two looks at a service's queue
POOL = "threads"


def thread_limits(tool: str) -> dict[str, Limit]:
    """Return a sync tool's limits. A call that hangs leaves the `POOL`, so other tools go on."""
    return {f"{POOL}:{tool}": Limit(concurrency=64), POOL: Limit(concurrency=256)}


class Slot:
    """One place under each concurrency limit, taken all at once so that waiters cannot deadlock.

    A tool may wait for another agent, whose own tools need places too. For those, a place whose
    holder only waits in this way counts as free. Slots are touched on the agent loop alone.
    """

    taken: ClassVar[dict[str, list["Slot"]]] = {}
    waiting: ClassVar[dict["Slot", Future[None]]] = {}  # in the order of arrival

    def __init__(self, limits: Mapping[str, Limit]) -> None:
        self.due = math.inf  # when its attempt should have ended
        self._caps = {name: each.concurrency for name, each in limits.items() if each.concurrency}
        self._outer = enclosing.get()
        self._inner: set[Slot] = set()

    async def take(self, deadline: Deadline, patience: float) -> None:
        """Wait for the places, or raise `ToolError`. In both cases `release` must follow."""
        if self._outer:
            self._outer._inner.add(self)
            self._admit(self.waiting)
        granted = self.waiting[self] = Future[None]()
        self._admit([self])
        while not granted.done():
            full, holders = self._blockers()
            hung = Deadline(max(slot.due for slot in holders) + patience)
            if (left := min(hung, deadline).left()) <= 0:
                what = "the service" if full.startswith("service:") else "every place for this tool"
                raise ToolError("unavailable", f"Earlier calls are still using {what}.")
            await wait_done(granted, min(left, patience))

    def _blockers(self) -> tuple[str, list["Slot"]]:
        """The first limit that is full, and its holders."""
        for name, cap in self._caps.items():
            holders = self.taken.get(name, [])
            holders = [each for each in holders if not each._inner] if self._outer else holders
            if len(holders) >= cap:
                return name, holders
        return "", []

    def release(self) -> None:
        self.waiting.pop(self, None)
        if self._outer:
            self._outer._inner.discard(self)
        self.leave(*self._caps)

    def leave(self, *names: str) -> None:
        """Give up the places under these limits."""
        for name in names:
            if self in (holders := self.taken.get(name, [])):
                holders.remove(self)
                if not holders:
                    del self.taken[name]
        self._admit(self.waiting)

    def _admit(self, slots: Iterable["Slot"]) -> None:
        for slot in [*slots]:
            if not slot._blockers()[1]:
                for name in slot._caps:
                    self.taken.setdefault(name, []).append(slot)
                self.waiting.pop(slot).set_result(None)


enclosing: ContextVar[Slot | None] = ContextVar("checkrein_slot", default=None)  # a tool's own
at_fork(after_in_child=Slot.taken.clear)
at_fork(after_in_child=Slot.waiting.clear)


class SharedPlace:
    """One place under a service's concurrency, among all processes. They are served in order.

    It is held by a lease of its own, and so is free soon after its process has died.
    """

    def __init__(self, store: TaskStore, service: Service | None) -> None:
        self._store, self._most = store, service.concurrency if service else None
        self._name, self._lease = f"service:{service and service.name}", Lease(store.database)
        self._is_queued = False
        outer = enclosing.get()
        while outer and self._name not in outer._caps:
            outer = outer._outer
        if outer:  # a tool that waits for this one lends it its place
            self._most = None

    async def take(self, patience: float) -> None:
        """Wait for the place, or raise `ToolError`. In both cases `leave` must follow."""
        fewest, give_up = math.inf, self._store.deadline
        while self._most and (ahead := await self._store.run(self._ahead)) >= self._most:
            if ahead < fewest:
                fewest, give_up = ahead, self._store.deadline.within(2 * patience)
            if give_up.left() <= 0:
                raise ToolError("unavailable", "Earlier calls are still using the service.")
            await asyncio.sleep(_POLL)

    def _ahead(self) -> int:
        """Join the service's queue, and return how many living holders are before this one."""
        database, own = self._store.database, self._lease.holder
        with counters.locked(database, self._name) as queue:
            for dead in queue.items.keys() - living(database, [*queue.items]):
                queue.remove(dead)
            if not self._is_queued:
                self._lease.take()
                self._is_queued = True
            if own not in queue.items:
                queue.put(own, 1 + max((each.amount for each in queue.items.values()), default=0))
        return sum(each.amount < queue.amount(own) for each in queue.items.values())

    def leave(self) -> None:
        """Give up the place. The next caller who looks removes it from the queue."""
        if self._is_queued:
            self._lease.release()

    def leave_soon(self, then: Callable[[], object]) -> None:
        """Leave without blocking the caller, which may be an event loop."""
        if self._is_queued:
            spawn(self.leave).add_done_callback(lambda _: then())
        else:
            then()


class RatePermit:
    """One place under each rate, taken when all have room at the same moment.

    A request reaches its service a varying time after its permit was granted. So the place is
    only held at first, and its window starts when it is stamped, after the request has left.
    """

    def __init__(self, store: TaskStore, limits: Mapping[str, Limit]) -> None:
        self._store, self._item, self._asked = store, "", 0.0
        self._rates = {name: limits[name] for name in sorted(limits) if limits[name].rate}
        # How long after its start a call that is still running is taken to have arrived.
        self.travel = min([min(1.0, limit.per / 10) for limit in self._rates.values()], default=0.0)

    async def take(self, deadline: Deadline) -> None:
        """Wait for the places, or raise `ToolError`. Stale ones are given back first."""
        await self.end(used=False)
        while self._rates and ((wait := await self._store.run(self._take_all)) or self.is_stale):
            await self.end(used=False)
            if wait >= deadline.left():
                message = "The rate limit leaves no time for this call."
                raise ToolError("rate_limited", message, wait)
            await asyncio.sleep(wait)

    @property
    def is_stale(self) -> bool:
        """Whether its places may have lapsed, as after a slow check or an outage of the storage."""
        # By the wall clock, because the monotonic one stands still while a machine sleeps.
        return bool(self._item) and not 0 <= time.time() - self._asked < _UNSTAMPED / 2

    async def end(self, *, used: bool) -> None:
        """Stamp the places, or give them back. If that fails they lapse by themselves."""
        if self._item:
            with suppress(StorageError):
                await self._store.run(self._end_all, used)

    def _take_all(self) -> float:
        """Take all places, or return the seconds until there may be room."""
        self._asked = time.time()
        with self._store.database.transaction():
            found = self._counters()
            if wait := max(_wait(counter, limit) for counter, limit in found):
                return wait
            self._item = secrets.token_hex(8)
            for counter, limit in found:
                counter.put(self._item, 1, counter.now + _UNSTAMPED + limit.per)
        return 0.0

    def _end_all(self, used: bool) -> None:
        item, self._item = self._item, ""
        with self._store.database.transaction():
            for counter, limit in self._counters():
                if used:
                    counter.put(item, 1, counter.now + _TICK + limit.per)
                else:
                    counter.remove(item)

    def _counters(self) -> list[tuple[counters.Counter, Limit]]:
        store, found = self._store, []
        for name, limit in self._rates.items():
            thread = store.thread if name.startswith("task:") else None
            with counters.locked(store.database, f"rate:{digest(name)}", thread) as counter:
                found.append((counter, limit))
        return found


def _wait(counter: counters.Counter, limit: Limit) -> float:
    ends = sorted(item.expires or 0.0 for item in counter.items.values())
    if not limit.rate or len(ends) < limit.rate:
        return 0.0
    return max(0.001, min(ends[-limit.rate] - counter.now, limit.per))


def pass_breaker(database: Database, service: Service, timeout: float) -> None:
    """Raise `circuit_open` while the service is left alone."""
    name = f"breaker:{service.name}"
    if counters.read(database, name).amount("failures") < service.failures:
        return
    with counters.locked(database, name) as breaker:
        if not (opened := breaker.items.get("open")):
            breaker.put("open", 1, breaker.now + timeout)  # this attempt is the only probe
            return
    wait = (opened.expires or 0.0) - breaker.now
    message = f"{service.name} keeps failing, and is left alone for {math.ceil(wait)} s."
    raise ToolError("circuit_open", message, wait)


def report_health(database: Database, service: Service, healthy: bool) -> None:
    name = f"breaker:{service.name}"
    if healthy and not counters.read(database, name).items:
        return
    with counters.locked(database, name) as breaker:
        if healthy:
            breaker.remove("failures")
            breaker.remove("open")
        else:
            breaker.put("failures", breaker.amount("failures") + 1)
            breaker.put("open", 1, breaker.now + service.recovery)
