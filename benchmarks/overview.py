"""Usage: python -m benchmarks.overview [--tasks N] [--days N] [--tenants N] [--postgres]

Stores many tasks, and times the overview, the list of stalled tasks and the search for alerts.
The tasks and their sums for each quarter of an hour are made by SQL, and then folded as usual.
With `--postgres`, it uses a new database on the server in $CHECKREIN_TEST_POSTGRES.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable, Sized
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

from checkrein import Storage
from checkrein.state import alerts, rollup
from checkrein.state.tables import LATENCIES

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.postgres import empty_database

BATCH = 50_000
# The primes scatter tenants, stops and times. A tenth of the tasks go to a second release.
TASKS = """INSERT INTO rein_tasks (id, thread, opening, place, sender, host, agent, owner, tenant,
        roles, has_deps, latest, due, stop, seconds, cost, release, updated)
    WITH RECURSIVE numbers (n) AS (SELECT CAST(? AS BIGINT) UNION ALL
        SELECT n + 1 FROM numbers WHERE n + 1 < ?)
    SELECT 'task-' || n, 'thread-' || n, '', '', '', 'agent', '', '[null, "ann"]',
        '"tenant-' || (n * 7919 % 10007 % ?) || '"', '[]', 0, 1, 0,
        CASE WHEN n % 1009 = 0 THEN 'model_error' WHEN n % 211 = 0 THEN 'max_steps'
            WHEN n % 17 = 0 THEN 'handoff' ELSE 'answered' END,
        (n * 31 % 997) * (n * 37 % 991) / 20000.0, 0.002,
        CASE WHEN n * 13 % 101 < 10 THEN 'v2' ELSE 'v1' END, ? + n * CAST(? AS DOUBLE PRECISION)
    FROM numbers"""
COUNTS = {  # which tasks each column counts
    **{f"stop_{s}": f"stop = '{s}'" for s in ("answered", "handoff", "max_steps", "model_error")},
    "layer_tool": "stop = 'model_error'",
    "layer_planning": "stop = 'max_steps'",
    "asks": "seq % 9 = 0",
    **{
        f"latency_{index}": f"seconds > {low} AND seconds <= {high}"
        for index, (low, high) in enumerate(pairwise((-1, *LATENCIES)))
    },
}
SUMS = f"""INSERT INTO rein_figures_new (slot, tenant, release, tasks, cost, {", ".join(COUNTS)})
    SELECT CAST(updated AS BIGINT) / 900 * 900, tenant, release, count(*), sum(cost),
        {", ".join(f"count(*) FILTER (WHERE {each})" for each in COUNTS.values())}
    FROM rein_tasks GROUP BY 1, 2, 3"""


def fill(storage: Storage, tasks: int, days: int, tenants: int) -> None:
    database, span = storage._database, days * 86_400
    start = time.time() - span
    for first in range(0, tasks, BATCH):
        database.rows(TASKS, (first, min(first + BATCH, tasks), tenants, start, span / tasks))
    database.rows(SUMS)
    rollup.fold(database)
    for _ in range(rollup.FOLD_EVERY - 1):  # the most that wait for a fold
        share = rollup.Share("answered", None, 1.0, 0.002, False, False, False)
        rollup.append(database, rollup.slot_of(time.time()), '"tenant-0"', "v1", share.figures)


def timed(question: Callable[[], Sized]) -> tuple[int, float, float]:
    """Return the size of the answer, and the least and the median of its milliseconds."""
    times = []
    for _ in range(11):
        began = time.perf_counter()
        size = len(question())
        times.append((time.perf_counter() - began) * 1000)
    return size, min(times), median(times)


def questions(storage: Storage) -> dict[str, Callable[[], Sized]]:
    overview, week = partial(storage.overview, timezone="UTC"), time.time() - 7 * 86_400
    return {
        "Everything, by day, tenant and release": overview,
        "The same, in Asia/Shanghai": partial(overview, timezone="Asia/Shanghai"),
        "The same, in Asia/Kolkata": partial(overview, timezone="Asia/Kolkata"),
        "The last week, in Asia/Shanghai": partial(overview, week, timezone="Asia/Shanghai"),
        "By day, in Asia/Shanghai": partial(overview, by=["day"], timezone="Asia/Shanghai"),
        "One tenant": partial(overview, tenant="tenant-1", timezone="Asia/Shanghai"),
        "A page of stalled tasks": partial(storage.stalled, limit=50),
        "The same, for a tenant with none": partial(storage.stalled, tenant="none", limit=50),
        "The search for alerts": lambda: alerts.look(storage._database).alerts,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=1_000_000)
    parser.add_argument("--days", type=int, default=30)
    parser.add_argument("--tenants", type=int, default=20)
    parser.add_argument("--postgres", action="store_true")
    given = parser.parse_args()
    with ExitStack() as stack:
        place = stack.enter_context(
            empty_database() if given.postgres else tempfile.TemporaryDirectory()
        )
        storage = stack.enter_context(Storage(place if given.postgres else Path(place, "runs.db")))
        fill(storage, given.tasks, given.days, given.tenants)
        if given.postgres:  # as its autovacuum would
            storage._database.rows("VACUUM ANALYZE")
        [everything] = storage.overview(by=())
        assert everything.tasks == given.tasks + rollup.FOLD_EVERY - 1
        print("| | Rows | Best, ms | Median, ms |\n|---|--:|--:|--:|")
        for name, question in questions(storage).items():
            print("| {} | {:,} | {:.0f} | {:.0f} |".format(name, *timed(question)), flush=True)


if __name__ == "__main__":
    main()
