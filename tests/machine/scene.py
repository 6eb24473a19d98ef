"""Several workers on one storage, and what people have asked of them and been told."""

import logging
import re
from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, get_args

from machine import checks
from machine.faults import Clock, Crash, Meanwhile, Outage, Worker, open_storage, simulated_time
from machine.world import DEPS, Release, World

from checkrein import Budget, Principal, StorageError, ThreadBusy
from checkrein.errors import UsageError
from checkrein.state.actions import Status

WORKERS = 2
BOSSES = [Principal(name, "north", ["finance"]) for name in ("bo", "cy", "di")]
# What the interface says to a move that comes too late, or from the wrong person.
_TURNED_DOWN = re.compile("nothing was (changed|erased)|nothing to settle|There is no thread")


def deps_for(principal):
    return DEPS if principal.id == "ann" else None


@dataclass
class Request:
    """A message or a direct call. Its `number` is its request id."""

    number: int
    thread: str
    plan: Any
    orders: str
    budget: Budget | None = None
    is_call: bool = False
    taken: bool = False  # a worker has said that it is stored


class Scene(ExitStack):
    def __init__(self, location, writes="allow", tally=None):
        super().__init__()
        self.location, self.release = location, Release(1, writes)
        self.tally = Counter() if tally is None else tally
        self.world, self.clock = World(), Clock()
        self.requests: list[Request] = []
        self.approvals = defaultdict(set)  # by action: each amount, version and approver
        self.editors = defaultdict(set)  # by action
        self.warned = set()  # actions whose approver was told that the same is already done
        self.approved = set()  # actions whose approval was acknowledged
        self.denied = set()  # and those whose rejection or withdrawal was
        self.mistaken = set()  # actions that an operator has wrongly settled as done
        self.erased_in_error = 0  # what pruned actions of that kind had taken from the quota
        self.erased_requests = []  # those of erased threads in which a write had taken effect
        self.erased_votes = defaultdict(set)  # by action and revision: who had approved it
        self.redeployed = set()  # threads that have seen more than one release
        self.spent = {}  # by task, when it was last looked at
        self.origins = {}  # the request of each task
        self._workers, self._errors = {}, []
        self.enter_context(simulated_time())
        self.storage = self.enter_context(open_storage(location, self.clock))  # it never fails
        self.callback(self.stop_workers)
        self._listen()

    def _listen(self):
        """Collect what `recover` logs in place of raising it, and keep the rest quiet."""
        handler, log = logging.Handler(), logging.getLogger("checkrein")
        handler.emit = lambda record: record.exc_info and self._errors.append(record.exc_info[1])
        log.addHandler(handler)
        self.callback(log.removeHandler, handler)
        self.callback(setattr, log, "propagate", log.propagate)
        log.propagate = False

    def worker(self, number):
        if (number := number % WORKERS) not in self._workers:
            self._workers[number] = Worker(self.location, self.clock, self.world, self.release)
        return self._workers[number]

    def stop_workers(self):
        while self._workers:
            self._workers.popitem()[1].close()

    def step(self, move, fault=None, worker=0):
        """Make a move on one worker, and check every invariant."""
        if not move.is_possible(self):
            return
        if isinstance(fault, Meanwhile) and not move.interruptible:
            fault = None
        acting = self.worker(worker)

        def interlude(other):
            if other.is_possible(self):
                self._make(other, self.worker(worker + 1))

        self._make(move, acting, fault, interlude)
        self.tally["steps"] += 1
        if acting.struck:
            self.tally[type(acting.struck).__name__] += 1
        if acting.dead:
            self._workers.pop(worker % WORKERS).close()
        errors, self._errors = self._errors, []
        for error in errors:
            if not _is_documented(error, acting.struck):
                raise error
        assert acting.dead or not acting.leases, "A lease is renewed for ever."
        checks.after_step(self)
        if not acting.struck and not errors:
            move.check(self)

    def _make(self, move, worker, fault=None, interlude=None):
        try:
            with worker.working(fault, interlude):
                move.make(self, worker)
        except Exception as error:
            self._errors.append(error)

    def threads(self):
        return sorted(task.thread_id for task in self.storage.threads())

    def tasks(self):
        return [task for thread in self.threads() for task in self.storage.tasks(thread)]

    def actions(self):
        return self.storage.actions(status=get_args(Status))

    def request_of(self, task):
        if task.id not in self.origins:
            [start] = self.storage.trace(task.id).of("start")
            if start.data["request"].startswith("Call undo"):
                return Request(-1, task.thread_id, None, "", task.overrides.budget, is_call=True)
            number = re.search(r'"(?:number": |order": "r)(\d+)', start.data["request"])[1]
            found = [each for each in self.requests if each.number == int(number)]
            assert found, f"An erased request was taken a second time: {task}"
            self.origins[task.id] = found[0]
        return self.origins[task.id]

    def forget(self, thread):
        if any(each.thread == thread for each in self.world.effects):
            self.erased_requests += [r for r in self.requests if r.thread == thread and r.taken]
        self.requests = [each for each in self.requests if each.thread != thread]
        self.redeployed.discard(thread)
        self.world.forget(thread)


def _is_documented(error, fault):
    if isinstance(error, StorageError):
        return isinstance(fault, Crash | Outage)
    if isinstance(error, ThreadBusy):
        return fault is not None or "has not stopped" in str(error)
    return isinstance(error, UsageError) and bool(_TURNED_DOWN.search(str(error)))
