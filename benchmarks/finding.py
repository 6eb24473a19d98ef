"""Time to find threads and pending actions in a large store, and to prune a thread from it.

Usage: python benchmarks/finding.py [THREADS] [ADDRESS OF AN EMPTY POSTGRESQL DATABASE]

The rows are written directly, in the shape that runs leave them. Each call is made 12 times, which
is past the point where PostgreSQL prepares a statement, and the median of its last 5 counts.
"""

import itertools
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from checkrein import Principal, Storage
from checkrein.state.database import is_postgres

PAGE = 50
OLD = 100  # threads that are old enough to be pruned
BUSY, QUIET = Principal("busy", "large"), Principal("quiet", "small")
GONE = Principal("gone", "former")  # has many threads, and all of them early
TASK = "id, thread, opening, turn, stop, ending, updated, owner, tenant, roles, agent, latest"
WAIT = "id, kind, thread, task, tenant, place, ticket, fingerprint, lasting, status, asked, created"


def owner(number: int, threads: int, chance: random.Random) -> Principal:
    if number % (threads // 5) == 7:
        return QUIET
    if number < threads // 10:
        return GONE
    if (draw := chance.random()) < 0.2:
        return BUSY
    user = chance.randrange(threads // 10)
    return Principal(f"user {user}", "large" if draw < 0.6 else f"tenant {user % 200}")


def history(threads: int) -> Iterator[tuple[str, Principal, str, bool]]:
    """Three tasks a thread. Half of the earlier ones were left at a pause, and few of the last."""
    chance = random.Random(0)
    owners = [owner(number, threads, chance) for number in range(threads)]
    for last in (False, False, True):
        stops = ["answered", "awaiting_approval", "model_error", "max_steps"]
        weights = [985, 5, 9.9, 0.1] if last else [1, 1, 0, 0]
        for number, who in enumerate(owners):
            yield f"t{number}", who, chance.choices(stops, weights)[0], last


def fill(storage: Storage, threads: int) -> None:
    tasks, waits, now = [], [], time.time()
    ending = json.dumps({"answer": "Your order has shipped. " * 8})
    asked = json.dumps({"tool": "refund", "args": {"order": "A-1"}, "note": "It is large."})
    for number, (thread, who, stop, last) in enumerate(history(threads)):
        task, age = f"{number:032x}", 1e7 * (number % threads < OLD)
        tasks.append((task, thread, task, "", stop, ending, now - age, *who.columns, "", int(last)))
        if stop == "awaiting_approval":
            status, tenant = "open" if last and not age else "withdrawn", who.columns[1]
            waits.append(
                (task, "approval", thread, task, tenant, "", task, "", 0, status, asked, now)
            )
    insert(storage, f"rein_tasks ({TASK})", tasks)
    insert(storage, f"rein_waits ({WAIT})", waits)
    gauges = [(f"reply:{task}:1", thread, '"mark"', 1) for task, thread, *_ in tasks]
    insert(storage, "rein_gauges", gauges)


def insert(storage: Storage, into: str, rows: Sequence[Sequence[Any]]) -> None:
    for first in range(0, len(rows), 1000):
        batch = rows[first : first + 1000]
        values = ", ".join([f"({', '.join('?' * len(rows[0]))})"] * len(batch))
        storage._database.rows(f"INSERT INTO {into} VALUES {values}", [*itertools.chain(*batch)])


def calls(storage: Storage, threads: int) -> Iterator[partial[Any]]:
    owners: list[dict[str, Any]] = [{}, {"principal": BUSY, "tenant": "large"}]
    owners += [{"principal": who} for who in (BUSY, QUIET, GONE, Principal("nobody"))]
    owners += [{"tenant": name} for name in ("large", "small", "former", "none")]
    owners += [{"principal": BUSY, "tenant": "small"}]
    stops = (None, "answered", "awaiting_approval", "model_error", "max_steps", "halted")
    pages = (None, f"{threads * 5 // 2:032x}", f"{threads * 3 - 100:032x}")
    for whose, stop, after, newest in itertools.product(owners, stops, pages, (False, True)):
        yield partial(
            storage.threads, **whose, stop=stop, after=after, newest_first=newest, limit=PAGE
        )


def milliseconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return (time.perf_counter() - started) * 1000


def typical(call: Callable[[], object]) -> float:
    return statistics.median([milliseconds(call) for _ in range(12)][-5:])


def main(threads: int, location: str) -> None:
    with Storage(location) as storage:
        fill(storage, threads)
        if is_postgres(location):
            storage._database.rows("VACUUM ANALYZE")  # as the server does by itself in time
        times = sorted(
            ((typical(c), c.keywords) for c in calls(storage, threads)), key=lambda t: t[0]
        )
        median = times[len(times) // 2][0]
        print(f"threads(): {len(times)} calls, median {median:.1f} ms. The slowest:")
        for took, keywords in times[-3:]:
            print(f"  {took:.1f} ms {keywords}")
        for tenant in ("large", "tenant 7", "none"):
            inbox = partial(storage.pending, tenant=tenant)
            print(f"pending(tenant={tenant!r}): {len(inbox())} actions, {typical(inbox):.1f} ms")
        search = min(milliseconds(partial(storage.prune, timedelta(days=999))) for _ in range(3))
        each = (milliseconds(partial(storage.prune, timedelta(days=30))) - search) / OLD
        print(f"prune(): {search:.0f} ms to search, and {each:.1f} ms for each thread")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        given = [*sys.argv[1:], None, None]
        main(int(given[0] or 100_000), given[1] or str(Path(folder) / "runs.db"))
