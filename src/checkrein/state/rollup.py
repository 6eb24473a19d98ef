"""Keeps the sums from which the overview is read. They name no user, thread or task.

A task counts once, in the quarter of an hour in which it began, as it stood at its latest stop. Its
row remembers that in `counted`, so a later stop adds only the difference.

An event changes no shared row, and so it neither waits for another nor deadlocks. It appends its
difference to `rein_figures_new`. Now and then, `fold` adds those rows to `rein_figures`, which has
blocks of several lengths, so that a few blocks make up a day in any time zone.
"""

import json
import logging
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from checkrein.errors import StorageError
from checkrein.state.calls import UNDO
from checkrein.state.database import Database, marks
from checkrein.state.failures import Layer, layer_of
from checkrein.state.tables import FIGURES, LATENCIES

# In seconds. A block is numbered by its start plus the index of its length.
LENGTHS = (900, 3_600, 14_400, 28_800, 86_400)
ALL_TENANTS = "*"  # a tenant's key is JSON, so none is this
FOLD_EVERY = 200  # differences

SUMS = ", ".join(f"sum({name}) AS {name}" for name in FIGURES)
# Each new row, once for every block that it belongs to.
NEW_IN_BLOCKS = f"""SELECT slot / lengths.column2 * lengths.column2 + lengths.column1 AS block,
        CASE WHEN whose.column1 = 1 THEN tenant ELSE '{ALL_TENANTS}' END AS tenant,
        release, taken, {", ".join(FIGURES)}
    FROM rein_figures_new, (VALUES {", ".join(map(str, enumerate(LENGTHS)))}) AS lengths,
        (VALUES (0), (1)) AS whose"""
_FOLD = f"""INSERT INTO rein_figures (block, tenant, release, {", ".join(FIGURES)})
    SELECT block, tenant, release, {SUMS} FROM ({NEW_IN_BLOCKS}) AS fresh WHERE taken = 1
    GROUP BY block, tenant, release ON CONFLICT (block, tenant, release) DO UPDATE
    SET {", ".join(f"{name} = rein_figures.{name} + excluded.{name}" for name in FIGURES)}"""
_SELECT = """SELECT id, coalesce(created, updated), tenant, release, host, counted, stop, seconds,
        cost, EXISTS (SELECT 1 FROM rein_calls WHERE task = rein_tasks.id AND asked = 1),
        forbidden, violation, opening
    FROM rein_tasks WHERE parent IS NULL"""
_AT_ONCE = 500  # tasks of a migration

log = logging.getLogger("checkrein")


@dataclass(frozen=True)
class Share:
    """What one task adds to the sums."""

    stop: str | None
    layer: Layer | None
    seconds: float
    cost: float
    asked: bool
    forbidden: bool
    violation: bool

    @property
    def figures(self) -> dict[str, float]:
        ones = {
            "tasks": True,
            f"stop_{self.stop}": self.stop,
            f"layer_{self.layer}": self.layer,
            f"latency_{bisect_left(LATENCIES[:-1], self.seconds)}": True,
            "asks": self.asked,
            "irregular": self.forbidden or self.violation,
            "violations": self.violation,
        }
        return {"cost": self.cost} | {name: 1 for name, counts in ones.items() if counts}

    def dump(self) -> str:
        return json.dumps([*vars(self).values()])


@dataclass(frozen=True)
class Change:
    """A task's share before and after one event. `tenant` is the tenant's key."""

    slot: int
    tenant: str
    release: str
    before: Share | None
    after: Share
    is_stop: bool  # if not, only something else about the task has changed

    @property
    def difference(self) -> dict[str, float]:
        old, new = self.before.figures if self.before else {}, self.after.figures
        return {name: by for name in new | old if (by := new.get(name, 0) - old.get(name, 0))}


watchers: list[Callable[[Change], None]] = []  # each hears of a change once it is committed


def slot_of(at: float) -> int:
    """Return the start of the quarter of an hour in which a time lies."""
    return int(at // LENGTHS[0]) * LENGTHS[0]


def count_stop(database: Database, task: str, stop: str) -> str | None:
    """Count a task that stops in the open transaction. The caller stores the result as `counted`.

    A sub-agent's task does not count, since its parent's holds what it has spent. Nor does an undo,
    which says nothing of how the agent works.
    """
    rows = _counting(database, task)
    return _count(database, _change(database, rows[0], stop)) if rows else None


def recount(database: Database, task: str) -> None:
    """Count a task as its row now stands, in a transaction that has locked its thread."""
    for row in _counting(database, task):
        counted = _count(database, _change(database, row))
        database.rows("UPDATE rein_tasks SET counted = ? WHERE id = ?", (counted, task))


def _counting(database: Database, task: str) -> list[Any]:
    rows = database.rows(f"{_SELECT} AND id = ?", (task,))
    return [row for row in rows if not row[-1].startswith(UNDO)]


def mark(database: Database, task: str, column: str) -> str | None:
    """Set `forbidden` or `violation` of a task and those above it. Return the topmost."""
    query = f"UPDATE rein_tasks SET {column} = 1 WHERE id = ? RETURNING parent"
    if not (rows := database.rows(query, (task,))):
        return None
    return mark(database, rows[0][0], column) if rows[0][0] else task


def _change(database: Database, row: Any, stop: str | None = None) -> Change:
    task, created, tenant, release, host, counted, stored, seconds, cost, *flags, _ = row
    stop, is_new = stop or stored, stop is not None
    after = Share(stop, layer_of(database, task, stop, host), seconds, cost, *map(bool, flags))
    before = Share(*json.loads(counted)) if counted else None
    is_stop = is_new or not before or before.stop != stop
    return Change(slot_of(created), tenant, release, before, after, is_stop)


def _count(database: Database, change: Change) -> str:
    if difference := change.difference:
        number = append(database, change.slot, change.tenant, change.release, difference)
        if number % FOLD_EVERY == 0:
            database.after_commit(partial(_fold_if_possible, database))
    for watcher in watchers:
        database.after_commit(partial(watcher, change))
    return change.after.dump()


def append(
    database: Database, slot: int, tenant: str, release: str, figures: Mapping[str, float]
) -> int:
    """Store a difference, and return its number."""
    values = (slot, tenant, release, *figures.values())
    [(number,)] = database.rows(
        f"INSERT INTO rein_figures_new (slot, tenant, release, {', '.join(figures)}) "
        f"VALUES ({marks(values)}) RETURNING seq",
        values,
    )
    return int(number)


def fold(database: Database) -> None:
    """Move the new rows into the blocks. No sum that a reader sees changes."""
    with database.transaction():
        database.serialise("\tfigures")
        # Marked first, because more rows may be committed between two of these statements.
        database.rows("UPDATE rein_figures_new SET taken = 1")
        database.rows(_FOLD)
        database.rows("DELETE FROM rein_figures_new WHERE taken = 1")


def _fold_if_possible(database: Database) -> None:
    try:
        fold(database)
    except StorageError as error:  # the task's own event has been committed
        log.warning("The overview's new rows are left for the next time. %s", error)


def count_stored(database: Database) -> None:
    """Count the stopped tasks of a storage that has just been migrated."""
    first = "SELECT min(at) FROM rein_journal WHERE task = rein_tasks.id"
    database.rows(f"UPDATE rein_tasks SET created = ({first})")
    [(last,)] = database.rows("SELECT coalesce(max(seq), 0) FROM rein_tasks")
    # By ranges, since PostgreSQL has no statistics yet, and might sort the whole table for a page.
    query = f"{_SELECT} AND stop IS NOT NULL AND seq > ? AND seq <= ?"
    for start in range(0, last, _AT_ONCE):
        if not (rows := database.rows(query, (start, start + _AT_ONCE))):
            continue
        changes = {row[0]: _change(database, row) for row in rows}
        sums = defaultdict[tuple[int, str, str], dict[str, float]](lambda: defaultdict(int))
        for change in changes.values():
            for name, amount in change.difference.items():
                sums[change.slot, change.tenant, change.release][name] += amount
        for key, figures in sums.items():
            append(database, *key, figures)
        database.rows(
            "UPDATE rein_tasks SET counted = column2 "
            f"FROM (VALUES {', '.join(['(?, ?)'] * len(rows))}) AS shares WHERE id = column1",
            [value for task, change in changes.items() for value in (task, change.after.dump())],
        )
    fold(database)


def add_storage(target: Database, source: Database) -> None:
    """Add the sums of one storage to those of another, in the open transaction of `target`."""
    names = f"tenant, release, {', '.join(FIGURES)}"
    for slot, tenant, release, *figures in source.rows(
        f"SELECT block, {names} FROM rein_figures WHERE block % ? = 0 AND tenant <> ? "
        f"UNION ALL SELECT slot, {names} FROM rein_figures_new",
        (LENGTHS[0], ALL_TENANTS),
    ):
        append(target, slot, tenant, release, dict(zip(FIGURES, figures, strict=True)))
    fold(target)
