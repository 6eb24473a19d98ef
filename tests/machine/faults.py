"""Workers that crash, lose their storage or stand still at a chosen point, with no real waiting.

A point is the start of a transaction, the moment before or after its commit, or a place in a tool
or in the model. A statement that changes something outside a transaction counts as one.
"""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import count
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

from machine.world import model, process, tools

from checkrein import Agent, Budget, Guard, Storage, StorageError
from checkrein.graph.wiring import build_graph
from checkrein.guard import one_call
from checkrein.state import lease

LEASE = 1000.0  # seconds, so that no lease lapses by the real clock
BUDGET = Budget(steps=8, calls=10, attempts=10)
CHECKPOINT_IDS = "langgraph.checkpoint.base.id"
_one_graph = cache(build_graph)  # it holds no state, and is most of what a new worker costs


class Crash(NamedTuple):
    """The process dies. Its locks are released, and its leases lapse."""

    at: int | str  # the number of a point in the step, or the name of the first such point


class Outage(NamedTuple):
    """The storage fails, for so many statements or until the step is over."""

    at: int | str
    statements: int = 1


class Meanwhile(NamedTuple):
    """The worker stands still while another makes a move. If `frozen`, its leases lapse first."""

    at: int | str
    move: Any
    frozen: bool = False


@dataclass
class Clock:
    """How far the database's clock has been put forward."""

    ahead: float = 0.0

    def lapse_leases(self):
        self.ahead += LEASE + 1


def open_storage(location, clock):
    storage = Storage(location)
    database, rows = storage._database, storage._database.rows
    database.rows = lambda sql, values=(): rows(
        sql.replace("{now}", f"({{now}} + {clock.ahead})"), values
    )
    return storage


class Worker:
    """One process, with a storage of its own and an agent and a guard on it."""

    def __init__(self, location, clock, world, release):
        self.clock, self.world, self.release = clock, world, release
        self.storage = open_storage(location, clock)
        self.skew = 0.0  # of its wall clock
        self.dead = False
        self.struck = None  # the fault that has hit it in this step
        self.leases = set()  # those that its heartbeat renews
        self.background = []  # outcomes that it has yet to store
        self._fault, self._points, self._failing = None, count(), 0
        self._interlude: Callable[[Any], None] = lambda move: None
        self._unlocks, self._local = [], threading.local()
        database = self._database = self.storage._database
        for name in ("rows", "_begin", "lock"):
            wrapper = getattr(self, f"_{name.lstrip('_')}")
            setattr(database, name, partial(wrapper, getattr(database, name)))

    @cached_property
    def agent(self):
        return Agent(model(), tools(self.release.version), **self._options)

    @cached_property
    def guard(self):
        return Guard(tools(self.release.version), **self._options)

    @property
    def _options(self):
        return {"writes": self.release.writes, "storage": self.storage, "budget": BUDGET}

    @contextmanager
    def working(self, fault=None, interlude=None):
        """Make one step, in which `fault` may strike. `interlude` makes another worker's move."""
        self._fault, self._interlude, self._points, self.struck = fault, interlude, count(), None
        token = process.set(self)
        try:
            with patch(f"{CHECKPOINT_IDS}._last_v6_timestamp", None):  # it is one per process
                yield
        finally:
            self._fault, self._failing = None, 0
            while self.background and not self.dead:
                self.background.pop(0)()
            if isinstance(self.struck, Crash | Outage):
                self.clock.lapse_leases()
            process.reset(token)

    def close(self):
        while self._unlocks:
            self._unlocks.pop()()
        self.storage.close()

    def reach(self, point):
        """Pass a point. Raise if the process is dead, or if this point needs a storage that is."""
        fault, number = self._fault, next(self._points)
        is_due = fault and (fault.at == point if isinstance(fault.at, str) else number >= fault.at)
        if is_due and not (isinstance(fault, Meanwhile) and point == "before a commit"):
            self._fault, self.struck = None, fault
            self._strike(fault)
        if self.dead or point.endswith(("transaction", "commit")):
            self._use_storage()

    def _strike(self, fault):
        match fault:
            case Crash():
                self.dead = True
            case Outage():
                self._failing = fault.statements
            case Meanwhile():
                if fault.frozen:
                    self.clock.lapse_leases()
                    self.skew += LEASE + 1
                other = threading.Thread(target=self._interlude, args=[fault.move])
                other.start()
                other.join()
                if self.leases and not fault.frozen:  # a heartbeat, which brings word of a cancel
                    lease._renew(self._database, [*self.leases])

    def _use_storage(self):
        if self.dead or self._failing:
            self._failing = max(0, self._failing - 1)
            raise StorageError("The storage is out of reach.")

    def _rows(self, rows, sql, values=()):
        if getattr(self._local, "inside", False) or sql.lstrip().startswith(("SELECT", "PRAGMA")):
            self._use_storage()
            return rows(sql, values)
        self.reach("before a transaction")
        found = rows(sql, values)
        self.reach("after a commit")
        return found

    @contextmanager
    def _begin(self, begin, *args):
        self.reach("before a transaction")
        with begin(*args):
            self._local.inside = True
            try:
                yield
                self.reach("before a commit")
            finally:
                self._local.inside = False
        self.reach("after a commit")

    def _lock(self, lock, name):
        held = ExitStack()
        held.callback(lock(name))
        self._unlocks.append(held.close)
        return held.close


@contextmanager
def simulated_time():
    """Give each worker its own wall clock, and take out all that waits for the real one."""
    ticks, await_rival = count(step=int(10 * LEASE)), one_call.await_rival

    def now():
        return time.time() + getattr(process.get(None), "skew", 0)

    wall = SimpleNamespace(time=now, time_ns=lambda: int(now() * 1e9))
    impatient = SimpleNamespace(monotonic=lambda: next(ticks))
    keeper = SimpleNamespace(
        held=lambda _: [],
        keep=lambda _, held: getattr(process.get(None), "leases", set()).add(held),
        drop=lambda _, held: getattr(process.get(None), "leases", set()).discard(held),
    )
    replaced = {
        "checkrein.graph.runner.build_graph": _one_graph,
        f"{CHECKPOINT_IDS}.time": wall,
        "checkrein.state.journal.time": wall,
        "checkrein.state.lease.time": wall,
        "checkrein.state.lease.SECONDS": LEASE,
        "checkrein.state.lease._keeper": keeper,
        "checkrein.guard.recovery.time": impatient,
        "checkrein.guard.recovery.AT_ONCE": 1,  # so that the points come in one order
        "checkrein.guard.leasing.time": impatient,
        "checkrein.runtime.shutdown.SECONDS": 0,  # a worker is only closed when it is idle or dead
        "checkrein.guard.attempt.backoff": lambda *_: 0,
        "checkrein.guard.one_call.await_rival": lambda c, row, _: await_rival(c, row, 0),
        "checkrein.guard.writes._SILENT_WAIT": 0,
        "checkrein.guard.writes._GRACE": 30,  # every tool here returns at once
        "checkrein.guard.writes.spawn": lambda job: process.get().background.append(job),
    }
    with ExitStack() as stack:
        for name, value in replaced.items():
            stack.enter_context(patch(name, value))
        yield
