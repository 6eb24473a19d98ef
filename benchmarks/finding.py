"""Time to find threads and actions in a large store, to write to it, and to prune a thread.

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

from checkrein import Agent, Principal, Storage, tool
from checkrein.state.database import is_postgres
from checkrein.testing import ScriptedModel, call

PAGE = 50
OLD = 100  # threads that are old enough to be pruned
BUSY, QUIET = Principal("busy", "large"), Principal("quiet", "small")
GONE = Principal("gone", "former")  # has many threads, and all of them early
STATUSES = {"done": 900, "rejected": 50, "not_done": 49.8, "unknown": 0.2}  # of a task's write
TENANTS = (..., "large", "small", "former", "none")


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
    """Each task has one write, and one record in the journal."""
    tasks, writes, records, owners = [], [], [], {}
    chance, now = random.Random(0), time.time()
    ending = json.dumps({"answer": "Your order has shipped. " * 8})
    body = json.dumps({"args": {"order": "A-1"}, "reason": "It is large."})
    for number, (thread, who, stop, last) in enumerate(history(threads)):
        task, is_old = f"{number:032x}", number % threads < OLD
        [status] = ["done"] if is_old else chance.choices([*STATUSES], [*STATUSES.values()])
        if is_old:
            stop = "answered"
        elif stop == "awaiting_approval":
            stop, status = (stop, "pending") if last else ("superseded", "withdrawn")
        owners[thread], tenant, roles = who.columns
        both = {"id": task, "thread": thread, "tenant": tenant, "updated": now - 1e7 * is_old}
        tasks.append(
            both
            | {"opening": task, "place": "", "sender": "", "host": "agent", "agent": ""}
            | {"owner": who.key, "roles": roles, "has_deps": 0, "latest": int(last), "due": 0}
            | {"stop": stop, "ending": ending}
        )
        writes.append(
            both
            | {"task": task, "step": 1, "own_task": task, "own_step": 1, "tool": "refund"}
            | {"effect": "write", "asked": 1, "fingerprint": task, "status": status, "claims": 1}
            | {"created": now, "body": body}
        )
        records.append({"task": task, "step": 0, "kind": "start", "key": "start", "at": now})
    insert(storage, "rein_threads", [{"id": name, "owner": key} for name, key in owners.items()])
    insert(storage, "rein_tasks", tasks)
    insert(storage, "rein_calls", writes)
    insert(storage, "rein_journal", records)


def insert(storage: Storage, table: str, rows: Sequence[dict[str, Any]]) -> None:
    into, marks = f"{table} ({', '.join(rows[0])})", f"({', '.join('?' * len(rows[0]))})"
    for first in range(0, len(rows), 1000):
        batch = rows[first : first + 1000]
        values = [value for row in batch for value in row.values()]
        storage._database.rows(
            f"INSERT INTO {into} VALUES {', '.join([marks] * len(batch))}", values
        )


def thread_pages(storage: Storage, threads: int) -> Iterator[partial[Any]]:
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


def action_pages(storage: Storage, threads: int) -> Iterator[partial[Any]]:
    statuses = (None, "pending", "done", "unknown", "expired", ["rejected", "withdrawn"])
    pages = (None, f"{threads * 3 // 2:032x}", f"{threads * 3 - 100:032x}")
    for status, tenant, after in itertools.product(statuses, TENANTS, pages):
        yield partial(storage.actions, status=status, tenant=tenant, after=after, limit=PAGE)


def agent_on(storage: Storage) -> Agent[Any]:
    @tool(effect="write")
    def refund(order: str) -> str:
        """Pay an order's price back."""
        return "refunded"

    def reply(messages: Sequence[Any]) -> Any:
        return "Done." if messages[-1].type == "tool" else call("refund", order="A-1")

    model = ScriptedModel(reply, keep_requests=False)
    return Agent(model, [refund], writes="allow", storage=storage)


def milliseconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return (time.perf_counter() - started) * 1000


def typical(call: Callable[[], object]) -> float:
    return statistics.median([milliseconds(call) for _ in range(12)][-5:])


def report(name: str, pages: Iterator[partial[Any]]) -> None:
    times = sorted(((typical(page), page.keywords) for page in pages), key=lambda each: each[0])
    print(f"{name}(): {len(times)} calls, median {times[len(times) // 2][0]:.1f} ms. The slowest:")
    for took, keywords in times[-3:]:
        print(f"  {took:.1f} ms {keywords}")


def main(threads: int, location: str) -> None:
    with Storage(location) as storage:
        fill(storage, threads)
        if is_postgres(location):
            storage._database.rows("VACUUM ANALYZE")  # as the server does by itself in time
        report("threads", thread_pages(storage, threads))
        report("actions", action_pages(storage, threads))
        for name, tenant in itertools.product(("pending", "unsettled"), (..., "large", "none")):
            found = partial(getattr(storage, name), tenant=tenant)
            print(f"{name}(tenant={tenant!r}): {len(found())} actions, {typical(found):.1f} ms")
        agent = agent_on(storage)
        print(f"recover() with nothing to do: {typical(agent.recover):.1f} ms")
        print(f"a task with one write: {typical(partial(agent.run, 'Refund A-1.')):.1f} ms")
        search = min(milliseconds(partial(storage.prune, timedelta(days=999))) for _ in range(3))
        each = (milliseconds(partial(storage.prune, timedelta(days=30))) - search) / OLD
        print(f"prune(): {search:.0f} ms to search, and {each:.1f} ms for each thread")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        given = [*sys.argv[1:], None, None]
        main(int(given[0] or 100_000), given[1] or str(Path(folder) / "runs.db"))
