"""Brings a storage of format 1 or 2 to today's format. No other code knows those formats.

    old        reads a batch of threads as the release stored them
    replies    finds the reply at which each task stands, and whether it can go on from there
    rows       makes one row for each call, out of the ledger, the waits and the trace
    stories    makes the "action" records of each row
    records    gives the old records their keys, and adds those that open work needs
    columns    makes the row of each task
    gauges     moves what is not tied to a task: halts, pins, counters and packs

All of it is one transaction, so an interruption leaves the old format as it was.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from checkrein.state import rollup
from checkrein.state.database import Database, check_format, marks
from checkrein.state.migration import gauges, old
from checkrein.state.migration.columns import call_columns, task_columns
from checkrein.state.migration.records import journal_of
from checkrein.state.migration.replies import find_replies, forget_unjudged_call
from checkrein.state.migration.rows import OldCall, calls_of
from checkrein.state.migration.stories import NewRecord
from checkrein.state.tables import FORMAT, definitions

_SET_ASIDE = ("actions", "trace", "gauges", "waits")
_ADDED_IN_2 = ("owner", "tenant", "roles", "agent", "parent")
_WAITS = """seq BIGINT, id TEXT, kind TEXT, thread TEXT, task TEXT, place TEXT, ticket TEXT,
    lasting BIGINT, status TEXT, asked TEXT, verdict TEXT, outcome TEXT,
    created DOUBLE PRECISION, expires DOUBLE PRECISION"""
# The old savers took the greatest id for the newest checkpoint.
_HEADS = """INSERT INTO rein_heads SELECT thread_id, checkpoint_ns, max(checkpoint_id)
    FROM checkpoints WHERE thread_id IN (SELECT id FROM rein_threads
        UNION ALL SELECT opening FROM rein_old_tasks WHERE parent IS NOT NULL)
    GROUP BY thread_id, checkpoint_ns"""
# A deletion that was interrupted has left tasks without their thread.
_LOST_THREADS = """INSERT INTO rein_threads (id, owner) SELECT thread, min(owner) FROM rein_tasks
    WHERE NOT EXISTS (SELECT 1 FROM rein_threads WHERE rein_threads.id = thread) GROUP BY thread"""
_NEWEST_ROLES = """UPDATE rein_threads SET roles = (SELECT roles FROM rein_tasks
    WHERE thread = rein_threads.id AND parent IS NULL ORDER BY seq DESC LIMIT 1)"""
# The ledger keeps its order, and the calls that were only in the inbox are merged in by time. A
# write was started no later than the last change of any write behind it.
_CALL_ORDER = """CASE WHEN seq IS NULL THEN created
    ELSE min(updated) OVER (PARTITION BY seq IS NULL ORDER BY seq DESC) END, seq, number"""
_COPY_RECORDS = """INSERT INTO rein_journal (task, step, kind, key, at, data, raw)
    SELECT column2, column3, column4, column5, column6,
        CASE WHEN column10 = 1 THEN trace.data ELSE column7 END, coalesce(column8, trace.raw)
    FROM (VALUES {rows}) AS listed LEFT JOIN rein_old_trace AS trace ON trace.seq = column9
    ORDER BY column1"""
_MOVES = "SELECT seq, data FROM rein_journal WHERE seq > ? AND kind = 'action' ORDER BY seq"


def migrate(database: Database, version: int, serial: str) -> None:
    """Upgrade from `version`, or from 0 for an empty database. The caller holds a transaction."""
    check_format(version, database.name)
    if version == FORMAT:
        return
    if version:
        _set_aside(database, version)
    for statement in definitions(serial):
        database.rows(statement)
    if version:
        database.rows(_HEADS)
        gauges.move_shared(database)
        _move_threads(database)
        rollup.count_stored(database)
        for name in (*_SET_ASIDE, "tasks"):
            database.rows(f"DROP TABLE rein_old_{name}")
    database.rows("INSERT INTO rein_format VALUES (?)", (FORMAT,))


def _set_aside(database: Database, version: int) -> None:
    """Give the old tables other names and the shape of format 2.

    That locks them. So a worker of the old release that still runs can start no more writes.
    """
    missing = "".join(f", CAST(NULL AS TEXT) AS {name}" for name in _ADDED_IN_2 if version == 1)
    for statement in (
        f"CREATE TABLE IF NOT EXISTS rein_waits ({_WAITS})",
        *(f"ALTER TABLE rein_{name} RENAME TO rein_old_{name}" for name in _SET_ASIDE),
        "DROP TABLE rein_leases",
        # A renamed table would keep the names of its indexes, which the new one needs.
        f"CREATE TABLE rein_old_tasks AS SELECT *{missing} FROM rein_tasks",
        "DROP TABLE rein_tasks",
        "CREATE INDEX rein_old_tasks_thread ON rein_old_tasks (thread)",
        "CREATE INDEX IF NOT EXISTS rein_gauges_thread ON rein_old_gauges (thread)",
        "ALTER TABLE rein_threads ADD COLUMN holder TEXT",
        "ALTER TABLE rein_threads ADD COLUMN pins TEXT",
        "ALTER TABLE rein_threads ADD COLUMN roles TEXT",
    ):
        database.rows(statement)


def _move_threads(database: Database) -> None:
    tasks, calls = _Staging(database, "tasks"), _Staging(database, "calls")
    for batch in old.batches(database):
        records, every = list[NewRecord](), list[OldCall]()
        for thread in batch:
            forget_unjudged_call(database, thread)
            replies = find_replies(database, thread)
            made = calls_of(database, thread, replies)
            records += journal_of(database, thread, replies, made)
            tasks.waiting += task_columns(thread, replies, [each.row for each in made])
            every += made
            gauges.move_pins(database, thread)
        moved = _append(database, records)
        calls.waiting += [call_columns(each, moved[each.ticket]) for each in every]
        tasks.store()
        calls.store()
    tasks.finish("seq")
    calls.finish(_CALL_ORDER)
    database.rows(_LOST_THREADS)
    database.rows(_NEWEST_ROLES)


def _append(database: Database, records: Sequence[NewRecord]) -> dict[str, int]:
    """Add records to the journal in order, and return the number of each call's last move.

    The database itself copies the bodies of old records.
    """
    [(last,)] = database.rows("SELECT coalesce(max(seq), 0) FROM rein_journal")
    for rows, values in _as_values([(n, *each.columns) for n, each in enumerate(records)]):
        database.rows(_COPY_RECORDS.format(rows=rows), values)
    moves = database.rows(_MOVES, (last,))
    return {json.loads(data)["action"]: number for number, data in moves}


@dataclass
class _Staging:
    """Gathers a table's rows thread by thread, so that they can be numbered across all threads."""

    database: Database
    table: str
    waiting: list[dict[str, Any]] = field(default_factory=list)
    _names: Sequence[str] = ()
    _count: int = 0

    def __post_init__(self) -> None:
        self.database.rows(
            f"CREATE TABLE rein_new_{self.table} AS "
            f"SELECT *, CAST(0 AS BIGINT) AS number FROM rein_{self.table}"
        )

    def store(self) -> None:
        self._names = [*self.waiting[0]] if self.waiting else self._names
        into = f"INSERT INTO rein_new_{self.table} (number, {', '.join(self._names)})"
        numbered = [(n, *row.values()) for n, row in enumerate(self.waiting, self._count)]
        for rows, values in _as_values(numbered):
            self.database.rows(f"{into} VALUES {rows}", values)
        self._count, self.waiting = self._count + len(numbered), []

    def finish(self, order: str) -> None:
        if names := ", ".join(name for name in self._names if name != "seq"):
            self.database.rows(
                f"INSERT INTO rein_{self.table} ({names}) "
                f"SELECT {names} FROM rein_new_{self.table} ORDER BY {order}"
            )
        self.database.rows(f"DROP TABLE rein_new_{self.table}")


def _as_values(rows: Sequence[Sequence[Any]]) -> Iterator[tuple[str, list[Any]]]:
    """Yield the text of a `VALUES` list and its parameters, for some of the rows at a time."""
    for some in old.chunks(rows):
        yield ", ".join(f"({marks(row)})" for row in some), [value for row in some for value in row]
