"""Tasks that each write once, while workers are killed at random and PostgreSQL crashes once."""

import random
import re
import threading
import time
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass
from urllib.parse import urlsplit

from benchmarks.crash.service import Service
from benchmarks.workers.fleet import Fleet
from benchmarks.workers.processes import Servers, wait_until
from checkrein import Storage

WORKERS, THREADS, RATE = 4, 8, 10
TASKS_PER_KILL = 25  # faults come after so many writes, not seconds, to be alike on any machine
OUTAGE_SECONDS = 12.0  # longer than a lease, and than the time that a connection is waited for
PATIENCE = 180.0


@dataclass(frozen=True)
class Findings:
    events: dict[str, object]
    failures: dict[str, int]  # each should be 0


def survive(servers: Servers, world: Service, tasks: int, seed: int) -> Findings:
    rng, orders = random.Random(seed), [f"order-{number}" for number in range(tasks)]
    kills = [rng.randrange(1, tasks * 9 // 10) for _ in range(tasks // TASKS_PER_KILL)]
    crash = rng.randrange(tasks // 3, tasks * 2 // 3)
    with Fleet(servers, world, WORKERS, THREADS, RATE) as fleet:
        fleet.await_workers()
        unsent = {*rng.sample(orders, tasks // 50)}
        front = threading.Thread(target=fleet.submit, args=(orders, 2 * RATE, unsent), daemon=True)
        front.start()
        for writes, what in sorted([(crash, "crash"), *((at, "kill") for at in kills)]):
            if not wait_until(lambda n=writes: len(fleet.effects) >= n, PATIENCE, 0.002):
                raise RuntimeError(f"Stalled at {len(fleet.effects)}:\n{fleet.logs()[-4000:]}")
            time.sleep(rng.choice([0, rng.uniform(0, 0.5)]))  # on a write's heels, or anywhere
            if what == "crash":
                outage = _outage(servers)
                continue
            wait_until(lambda: any(worker.is_ready() for worker in fleet.workers), PATIENCE)
            fleet.kill_and_replace(rng.choice([w for w in fleet.workers if w.is_ready()]))
        front.join()
        wait_until(fleet.is_idle, PATIENCE)
        wait_until(lambda: not fleet.sql("SELECT 1 FROM rein_tasks WHERE stop IS NULL"), PATIENCE)
    faults = {
        "workers killed": len(kills),
        "jobs that were never sent": len(unsent),
        # It takes a job off Redis's list and only then notes that it holds it.
        "jobs that Celery dropped": len({*fleet.unanswered(orders)} - unsent),
    }
    return _count(fleet, orders, faults, outage)


def _outage(servers: Servers) -> tuple[float, float]:
    servers.do("crash")
    down = time.time()
    time.sleep(OUTAGE_SECONDS)
    back = time.time()
    servers.do("start", "postgres")
    return down, back


def _count(
    fleet: Fleet, orders: list[str], faults: dict[str, int], outage: tuple[float, float]
) -> Findings:
    with Storage(fleet.address, create=False) as storage:
        threads, actions = storage.threads(), storage.actions()
        unsettled = storage.unsettled()
    [(stored,)] = fleet.sql("SELECT count(*) FROM rein_tasks")
    again = "SELECT task FROM rein_journal WHERE kind = 'resume' GROUP BY task HAVING count(*) > 1"
    answered = {task.id for task in threads if task.stop == "answered"}
    sent = Counter(effect.order for effect in fleet.effects)
    finished = {a.args["order"] for a in actions if a.task_id in answered} & sent.keys()
    done = {action.id for action in actions if action.status == "done"}
    times = sorted(effect.at for effect in fleet.effects)
    busiest = max(bisect_left(times, at + 1) - number for number, at in enumerate(times))
    (down, back), logs = outage, fleet.logs()
    errors = Counter(re.findall(r"Retry in \S+ StorageError\(.(.*).\)", logs))
    events = {
        "tasks": len(orders),
        **faults,
        "tasks resumed after a kill or the outage": len(fleet.sql(again)),
        "writes settled by reconcile": sum(a.settled_by == "reconcile" for a in actions),
        "effects": sent.total(),
        f"most effects in any second (limit {RATE})": busiest,
        "jobs retried on StorageError": errors.total(),
        "their commonest error": errors.most_common(1)[0][0] if errors else None,
        "seconds from the restart to the next effect": next(
            (round(at - back, 1) for at in times if at > back), None
        ),
    }
    failures = {
        "duplicated effects": sent.total() - len(sent),
        "lost tasks": len({*orders} - finished),
        "tasks started twice": max(0, stored - len(orders)),
        "effects missing from the ledger": len({e.key for e in fleet.effects} - done),
        "unsettled actions": len(unsettled),
        "effects over the rate limit": max(0, busiest - RATE),
        "effects while the database was down": sum(down < at < back for at in times),
        "passwords in the workers' logs": logs.count(str(urlsplit(fleet.address).password)),
    }
    return Findings(events, failures)
