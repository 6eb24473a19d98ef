"""Protecting what is downstream: concurrency, rates and circuit breakers.

Rates and breakers live in the storage, so they hold across processes. Concurrency is counted
in this process, because only here can a slot be held until its thread has really ended.
"""

import asyncio
import contextlib
import math
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, ClassVar

from checkrein.errors import StorageError, ToolError
from checkrein.runtime.concurrency import at_fork, wait_done
from checkrein.runtime.settings import COUNT, NONE, PERIOD, SECONDS, TEXT, check_settings
from checkrein.runtime.timing import Deadline
from checkrein.state import gauges
from checkrein.state.database import Database
from checkrein.state.store import TaskStore

_HELD = 10.0  # seconds for which a turn that is not yet stamped keeps its place
_TICK = 0.002  # SQLite's clock counts whole milliseconds, so a stamp could be early by one


@dataclass(frozen=True, kw_only=True)
class Limit:
    """At most `concurrency` attempts at once, and at most `rate` started in any `per` seconds."""

    concurrency: int | None = None
    rate: int | None = None
    per: float = 1.0

    def __post_init__(self) -> None:
        cap = COUNT | NONE
        check_settings(type(self).__name__, vars(self), concurrency=cap, rate=cap, per=PERIOD)


@dataclass(frozen=True)
class Service(Limit):
    """A system that several tools call, with a shared `Limit` and a circuit breaker.

    After `failures` attempts in a row end in `timeout` or `unavailable`, its tools fail with
    `circuit_open` for `recovery` seconds. Then one attempt tests it.
    """

    name: str
    _: KW_ONLY
    failures: int = 5
    recovery: float = 30.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_settings("Service", vars(self), name=TEXT, failures=COUNT, recovery=SECONDS)


POOL = "threads"


def thread_limits(tool: str) -> dict[str, Limit]:
    """For a sync tool. A call that hangs leaves the `POOL`, and then holds up only its own tool."""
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
        """Whatever comes of it, `release` must follow."""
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


class Turn:
    """One place under each rate, taken when all have room at the same moment.

    A request reaches its service a varying time after its turn was granted. So the place is
    only held at first, and its window starts when it is stamped, after the request has left.
    """

    def __init__(self, store: TaskStore, limits: Mapping[str, Limit]) -> None:
        self._store = store
        self._held: list[tuple[str, float, str | None]] = []
        self._rates = {name: limit for name, limit in limits.items() if limit.rate}
        # How long after its start a call that is still running is taken to have arrived.
        self.travel = min([min(1.0, limit.per / 10) for limit in self._rates.values()], default=0.0)

    async def take(self) -> None:
        while self._rates and (wait := await self._store.run(self._take_all)):
            await self.end(used=False)
            if wait >= self._store.deadline.left():
                message = "The rate limit leaves no time for this call."
                raise ToolError("rate_limited", message, wait)
            await asyncio.sleep(wait)

    def _take_all(self) -> float:
        for name, limit in self._rates.items():
            gauge, owner = f"rate:{name}", self._store.thread if name.startswith("task:") else None
            place, wait = gauges.change(self._store.database, gauge, partial(_take, limit), owner)
            if wait:
                return wait
            self._held.append((gauge, place, owner))
        return 0.0

    async def end(self, *, used: bool) -> None:
        """Stamp the places, or give them back. If that fails they lapse by themselves."""
        with contextlib.suppress(StorageError):
            while self._held:
                gauge, place, owner = self._held.pop()
                stamp = partial(_stamp, place, used)
                await self._store.run(gauges.change, self._store.database, gauge, stamp, owner)


def _take(limit: Limit, stamps: Any, now: float) -> tuple[Any, tuple[float, float]]:
    recent = sorted(stamp for stamp in stamps or () if stamp > now - limit.per)
    if limit.rate and len(recent) >= limit.rate:
        return stamps, (0.0, max(0.001, min(recent[-limit.rate], now) + limit.per - now))
    return [*recent, now + _HELD], (now + _HELD, 0.0)


def _stamp(place: float, used: bool, stamps: Any, now: float) -> tuple[list[float], None]:
    stamps = stamps or []
    if place in stamps:
        stamps.remove(place)
    return stamps + [now + _TICK] * used, None


def pass_breaker(database: Database, service: Service, timeout: float) -> None:
    def decide(breaker: Any, now: float) -> tuple[Any, float]:
        if not breaker or breaker["failures"] < service.failures:
            return breaker, 0.0
        if now < breaker["until"]:
            return breaker, breaker["until"] - now
        return {**breaker, "until": now + timeout}, 0.0  # this attempt is the only probe

    if wait := gauges.change(database, f"breaker:{service.name}", decide):
        message = f"{service.name} keeps failing, and is left alone for {math.ceil(wait)} s."
        raise ToolError("circuit_open", message, wait)


def report_health(database: Database, service: Service, healthy: bool) -> None:
    def decide(breaker: Any, now: float) -> tuple[Any, None]:
        failures = (breaker["failures"] if breaker else 0) + 1
        return None if healthy else {"failures": failures, "until": now + service.recovery}, None

    gauges.change(database, f"breaker:{service.name}", decide)
