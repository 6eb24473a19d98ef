"""Reads the figures of the overview from the sums that `rollup` keeps."""

import json
import math
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, tzinfo
from itertools import accumulate
from typing import Any

from checkrein.errors import UsageError
from checkrein.state import rollup, tasks
from checkrein.state.database import Database
from checkrein.state.rollup import ALL_TENANTS, LENGTHS, NEW_IN_BLOCKS, SUMS, slot_of
from checkrein.state.tables import FIGURES, LATENCIES, LAYERS, STOPS
from checkrein.state.threads import lock_thread

GROUPS = ("day", "tenant", "release")
QUARTER = LENGTHS[0]
_EXTENT = """SELECT min(first), max(last) FROM (
    SELECT (SELECT min(block) FROM rein_figures) AS first,
        (SELECT max(block) FROM rein_figures) AS last
    UNION ALL SELECT min(slot), max(slot) FROM rein_figures_new) AS ends"""


@dataclass(frozen=True, kw_only=True)
class Figures:
    """How a group of tasks went. Each task counts once, as it stood at its latest stop.

    Under `tool_node`, most tasks never stop, and those are not counted.

    Attributes:
        day: The day on which they began. It is `None` if they are not grouped by it.
        tenant: Their tenant. It is `None` if they have none, or are not grouped by it.
        release: The `release` of the agent that began them, or `None` if not grouped by it.
        tasks: How many they are. A task counts from its first stop on.
        stops: How many have each stop.
        failures: How many have failed, by the likely layer: `planning`, `arguments`, `tool`,
            `context` or `policy`. `tool` includes the model's provider, and so `model_error`.
        asks: In how many a person was asked to decide.
        latency_p50: The median of their active seconds, estimated from a histogram.
        latency_p95: The 95th percentile of the same.
        cost: What they cost together, in US dollars.
        violations: In how many the answer leaked a sensitive value, or a violation was reported.
        irregular: How many had a violation, or asked for a tool that was not on offer.
    """

    day: date | None = None
    tenant: str | None = None
    release: str | None = None
    tasks: int
    stops: dict[str, int]
    failures: dict[str, int]
    asks: int
    latency_p50: float
    latency_p95: float
    cost: float
    violations: int = 0
    irregular: int = 0


def read_figures(
    database: Database,
    since: float,
    until: float,
    tenant: str | None,
    by: Collection[str],
    zone: tzinfo | None,
) -> list[Figures]:
    """Return the figures of each group, in order. `tenant` is a key, or None for all tenants."""
    [(first, last)] = database.rows(_EXTENT)
    if first is None or since >= until or since >= last + QUARTER or until <= first - QUARTER:
        return []
    start = slot_of(max(since, first))
    end = math.ceil(min(until, slot_of(last) + QUARTER) / QUARTER) * QUARTER
    periods = [*_days(start, end, zone)] if "day" in by else [(None, start, end)]
    blocks = {
        block: index for index, (_, *edges) in enumerate(periods) for block in _blocks(*edges)
    }
    if not blocks:
        return []
    whose = "tenant <> ?" if tenant is None and "tenant" in by else "tenant = ?"
    where = f"block IN ({', '.join(map(str, blocks))}) AND {whose}"
    columns = f"block, tenant, release, {', '.join(FIGURES)}"
    keys = f"column2, tenant{', release' if 'release' in by else ''}"
    # One statement reads both tables, so that it sees each row once, even during a fold.
    rows = database.rows(
        f"SELECT {SUMS}, {keys} FROM (SELECT {columns} FROM rein_figures WHERE {where} "
        f"UNION ALL SELECT {columns} FROM ({NEW_IN_BLOCKS}) AS fresh WHERE {where}) AS sums "
        f"JOIN (VALUES {', '.join(map(str, blocks.items()))}) AS periods ON column1 = block "
        f"GROUP BY {keys}",
        [tenant or ALL_TENANTS] * 2,
    )
    found, size = [], len(FIGURES)
    for row in sorted(rows, key=lambda row: row[size:]):
        period, key, *release = row[size:]
        group = {"day": periods[period][0], "release": release[0] if release else None}
        found.append(_figures(row, tenant=json.loads(key) if "tenant" in by else None, **group))
    return found


def _days(start: int, end: int, zone: tzinfo | None) -> Iterator[tuple[date | None, int, int]]:
    """Yield each day in the zone, with its part of the time from `start` to `end`."""
    day = datetime.fromtimestamp(start, zone).date()
    while start < end:
        following = day + timedelta(days=1)
        midnight = slot_of(datetime.combine(following, time(), zone).timestamp())
        yield day, start, min(midnight, end)
        day, start = following, midnight


def _blocks(start: int, end: int) -> Iterator[int]:
    """Yield the numbers of the fewest blocks that make up the time from `start` to `end`."""
    while start < end:
        index = max(i for i, n in enumerate(LENGTHS) if start % n == 0 and start + n <= end)
        yield start + index
        start += LENGTHS[index]


def _figures(sums: Sequence[Any], **group: Any) -> Figures:
    """`sums` begins with the values of `FIGURES`."""
    cost, count, asks, violations, irregular, *rest = sums[: len(FIGURES)]
    up_to = [0, *accumulate(rest[-len(LATENCIES) :])]
    return Figures(
        **group,
        tasks=count,
        stops={name: n for name, n in zip(STOPS, rest, strict=False) if n},
        failures={name: n for name, n in zip(LAYERS, rest[len(STOPS) :], strict=False) if n},
        asks=asks,
        latency_p50=_percentile(up_to, 0.5),
        latency_p95=_percentile(up_to, 0.95),
        cost=cost,
        violations=violations,
        irregular=irregular,
    )


def _percentile(up_to: Sequence[int], share: float) -> float:
    """Interpolate in a histogram. `up_to` counts the tasks before each bucket, and then all."""
    rank = up_to[-1] * share
    bucket = bisect_left(up_to, rank) - 1
    low, high = LATENCIES[bucket - 1] if bucket else 0, LATENCIES[bucket]
    return low + (high - low) * (rank - up_to[bucket]) / (up_to[bucket + 1] - up_to[bucket])


def report_violation(database: Database, task_id: str) -> None:
    if not (task := tasks.get(database, task_id)):
        raise UsageError(f"There is no task {task_id!r} in this storage.")
    with database.transaction(durable=True):
        lock_thread(database, task.thread_id)
        if root := rollup.mark(database, task_id, "violation"):
            rollup.recount(database, root)
