"""Usage: python -m benchmarks.crash.limits [--postgres] [--races N] [--seed N]

Four processes refund the same orders under one quota, undo some of the refunds, and are killed
meanwhile. Exits with 1 if a limit was passed, or a share of the quota or an undo was lost.
"""

import argparse
import random
import secrets
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from decimal import Decimal
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.crash.child import Child, Process, attempt
from benchmarks.crash.faults import Fault
from benchmarks.crash.hosts import Host
from benchmarks.crash.scenario import LEASE, Job, Scenario
from benchmarks.crash.service import Client, Effect, Service
from benchmarks.workers.processes import Servers
from checkrein import Action, CheckreinError, Guard, Principal, Quota, Storage, ToolContext, tool
from checkrein.state import lease

PROCESSES, KILLS = 4, 2  # each process is killed and replaced up to so many times
ORDERS, MISTAKEN = "ABCDEFGHIJ", "ABC"  # a refund of one of the second is undone
AMOUNT, FIT = Decimal("10.01"), 7
MOST = AMOUNT * (FIT + 1) - Decimal("0.01")  # one more refund would pass it by a cent
LIMITS = {"quotas": [Quota("refunds", most=MOST, of="amount")], "once_per": ["order"]}
FAILURES = ("over_quota", "refunded_twice", "undone_twice", "miscounted", "undo_lost", "stuck")


class Clerk(Host):
    """Asks for each refund in a thread of its own, and is also the operator of what is in doubt."""

    def __init__(self, job: Job, limits: dict[str, Any]) -> None:
        self._limits, self._left = limits, random.Random().sample(ORDERS, len(ORDERS))
        self.principal = Principal("clerk", tenant=job.thread)
        super().__init__(job)

    def build(self, storage: str) -> None:
        def refund(order: str, amount: Decimal, ctx: ToolContext) -> str:
            """Pay an order's price back to its customer."""
            return self.send(f"refund {order} {amount}", ctx.idempotency_key)

        def undo(action: Action, ctx: ToolContext) -> str:
            return self.send(f"undo {action.args['order']} {action.id}", ctx.idempotency_key)

        declared = tool(refund, effect="write", undo=undo, **self._limits)
        self.storage = Storage(storage)
        self.boundaries.watch_database(self.storage._database)
        self.guard = Guard(
            [declared],
            writes="allow",
            storage=self.storage,
            principal=self.principal,
            name=self.thread,
        )

    def advance(self) -> bool:
        if self._left:
            self.guard.call("refund", {"order": self._left.pop(), "amount": AMOUNT})
        else:
            self.guard.recover()
        for action in self.storage.unsettled(tenant=self.thread):
            found = self.world.ask("find", action.id)
            with suppress(CheckreinError):  # its tool is still running, or a rival has settled it
                self.storage.settle(action.id, done=bool(found), result=found)
        for action in self._mistakes():
            self.guard.undo(action.task_id)
        return not (self._left or self._mistakes() or self._unfinished())

    def _mistakes(self) -> list[Action]:
        done = self.storage.actions(status="done", tenant=self.thread)
        return [each for each in done if not each.undoes and each.args["order"] in MISTAKEN]

    def _unfinished(self) -> bool:
        actions = self.storage.actions(tenant=self.thread)
        return any(each.unsettled or each.will_retry for each in actions)


def _work(limits: dict[str, Any], job: Job, pipe: Connection) -> None:
    lease.SECONDS = LEASE
    attempt(Clerk(job, limits), pipe)


def _fault(rng: random.Random) -> Fault:
    side = rng.choice(["before", "after"])
    places = [f"{side} effect #1", f"{side} transaction #{rng.randint(1, 30)}"]
    return rng.choice([*(Fault(at=at) for at in places), Fault(after=rng.uniform(0, 0.5))])


def race(
    service: Service, postgres: str | None, seed: int, limits: dict[str, Any] = LIMITS
) -> Counter[str]:
    """Return how often each of `FAILURES` happened, with the numbers of kills and effects."""
    rng = random.Random(seed)
    faults = [[_fault(rng) for _ in range(KILLS)] for _ in range(PROCESSES)]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(PROCESSES) as pool:
        storage = postgres or str(Path(folder, "runs.db"))
        world = Client(service.port, secrets.token_hex(8))
        job = Job(Scenario("guard", "plain", "single", postgres), storage, world)

        def clerk() -> Child:
            return Child(Process(partial(_work, limits), job))

        def lane(child: Child, own: Sequence[Fault]) -> list[str]:
            child.go(own[0] if own else None)
            if own and own[0].after is not None:
                child.kill_after(own[0].after)
            if (ending := child.end()).how == "stuck":
                print(ending.detail, file=sys.stderr)
            return [ending.how, *(lane(clerk(), own[1:]) if ending.how == "killed" else ())]

        lanes = pool.map(lane, [clerk() for _ in faults], faults)
        hows = [how for each in lanes for how in each]
        time.sleep(LEASE)
        hows += lane(clerk(), ())  # with nobody beside it, it must be able to use up the quota
        with (auditor := Clerk(job, limits)).storage:
            uses = auditor.guard.quotas(auditor.principal)
    counts = _audit(service.effects[world.book], sum(each.used for each in uses.values()))
    counts.update(races=1, kills=hows.count("killed"))
    counts.update(stuck=len(hows) - hows.count("killed") - hows.count("answered"))
    return counts


def _audit(effects: Sequence[Effect], used: Decimal | int) -> Counter[str]:
    """An undo frees its order for another refund, and gives nothing back to the quota."""
    counts, paid, undone, standing = Counter[str](), Decimal(0), set[str](), set[str]()
    for effect in effects:
        what, order, detail = effect.order.split()
        if what == "refund":
            paid += Decimal(detail)
            counts.update(refunds=1, refunded_twice=order in standing)
            standing.add(order)
        else:
            counts.update(undos=1, undone_twice=detail in undone)
            undone.add(detail)
            standing.discard(order)
    counts.update(over_quota=paid > MOST, miscounted=not used == paid == AMOUNT * FIT)
    counts.update(undo_lost=len(standing & {*MISTAKEN}))
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--postgres", action="store_true", help="start a server, and store there")
    parser.add_argument("--races", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0, help="of the first race's kills")
    given = parser.parse_args()
    with Service() as service, ExitStack() as stack:
        postgres = stack.enter_context(Servers("postgres")).postgres if given.postgres else None
        seeds = range(given.seed, given.seed + given.races)
        total = sum((race(service, postgres, seed) for seed in seeds), Counter[str]())
        control = race(service, postgres, given.seed, limits={})
    for name, counts in {"With the limits": total, "The control, without them": control}.items():
        columns = ("races", "kills", "refunds", "undos", *FAILURES)
        print(f"{name}:", ", ".join(f"{column} {counts[column]:d}" for column in columns))
    is_sound = control["over_quota"] and not any(total[failure] for failure in FAILURES)
    return 0 if is_sound else 1


if __name__ == "__main__":
    sys.exit(main())
