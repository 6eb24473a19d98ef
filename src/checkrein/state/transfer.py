"""Moves a SQLite storage into PostgreSQL: all of it, or nothing.

Either both have a cipher or neither has. Each has a data key of its own.
"""

import sqlite3
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from psycopg import Connection

from checkrein.errors import ThreadBusy, UsageError
from checkrein.state import halts, rollup
from checkrein.state.cipher import SEALED
from checkrein.state.postgres import PostgresDatabase, escaped, saver_on
from checkrein.state.sealing import checkpoints_of, put_all
from checkrein.state.sqlite import SqliteDatabase

_TABLES = (
    *("rein_threads", "rein_tasks", "rein_calls", "rein_results", "rein_attachments"),
    *("rein_words", "rein_origins", "rein_heads", "rein_packs", "rein_alerts"),
)
_MOVED = "This storage was copied to PostgreSQL. Resume its threads there."
Recast = Callable[[Sequence[Any]], list[Any]]  # gives a row of the source as the target stores it
_JOURNAL_NUMBERS = {"rein_tasks": ["unsaved"], "rein_calls": ["started", "moved", "queued"]}


def copy_storage(source: SqliteDatabase, target: PostgresDatabase) -> dict[str, int]:
    """The rows copied, by table. The source is left halted, since a paused or unfinished
    thread that went on in both places would write twice."""
    # Nothing starts in the source from here to its halt.
    with source.connection() as old, source.transaction():
        if held := source.rows("SELECT name FROM rein_leases WHERE expires >= {now}"):
            raise ThreadBusy(
                f"A run is using {held[0][0]!r}, so nothing was copied. Stop it, and try again."
            )
        with target.transaction(), target.connection() as new:
            recast = partial(_recast, source, target)
            threads = recast([thread for (thread,) in old.execute("SELECT id FROM rein_threads")])
            _refuse_known_threads(threads, new, target)
            counts = {table: _copy_table(old, new, table, recast) for table in _TABLES}
            counts["rein_journal"] = _copy_journal(old, new, threads, recast)
            _copy_shared(source, new, recast)
            rollup.add_storage(target, source)
            _copy_checkpoints(source, target, old, new)
        if halts.EVERYTHING not in halts.halts(source):
            halts.halt(source, halts.EVERYTHING, _MOVED)
    return counts


def _recast(source: SqliteDatabase, target: PostgresDatabase, row: Sequence[Any]) -> list[Any]:
    if not (source.cipher and target.cipher):
        return [*map(escaped, row)]
    return [
        target.cipher.seal(source.cipher.open(each))
        if isinstance(each, str) and each.startswith(SEALED)
        else each
        for each in row
    ]


def _refuse_known_threads(
    threads: list[str], new: Connection[Any], target: PostgresDatabase
) -> None:
    if known := new.execute("SELECT id FROM rein_threads WHERE id = ANY(%s)", [threads]).fetchall():
        [first] = target.cipher.open_values(known[0]) if target.cipher else known[0]
        raise UsageError(
            f"{target.name} already holds {len(known)} of these threads, such as {first!r}, so "
            "nothing was copied. Delete them on one side, or copy into another database."
        )


def _copy_table(old: sqlite3.Connection, new: Connection[Any], table: str, recast: Recast) -> int:
    """The target numbers the rows anew, in the same order, after any that it has."""
    columns = ", ".join(c[1] for c in old.execute(f"PRAGMA table_info({table})") if c[1] != "seq")
    rows = old.execute(f"SELECT {columns} FROM {table} ORDER BY rowid")
    return _load(new, f"{table} ({columns})", map(recast, rows))


def _load(new: Connection[Any], into: str, rows: Iterable[list[Any]]) -> int:
    with new.cursor() as cursor:
        with cursor.copy(f"COPY {into} FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)
        return cursor.rowcount


def _copy_journal(
    old: sqlite3.Connection, new: Connection[Any], threads: list[str], recast: Recast
) -> int:
    """Copy the journal behind the target's own. Tasks and calls name records by their numbers."""
    [(last,)] = old.execute("SELECT coalesce(max(seq), 0) FROM rein_journal")
    new.execute("LOCK TABLE rein_journal IN EXCLUSIVE MODE")
    numbers = "pg_get_serial_sequence('rein_journal', 'seq')"
    [(shift,)] = new.execute(f"SELECT nextval({numbers})").fetchall()
    new.execute(f"SELECT setval({numbers}, %s)", [shift + last])
    columns = "task, step, kind, key, at, data, raw"
    rows = old.execute(f"SELECT seq + ?, {columns} FROM rein_journal", [shift])
    for table, names in _JOURNAL_NUMBERS.items():
        shifted = ", ".join(f"{name} = {name} + {int(shift)}" for name in names)
        new.execute(f"UPDATE {table} SET {shifted} WHERE thread = ANY(%s)", [threads])
    return _load(new, f"rein_journal (seq, {columns})", map(recast, rows))


def _copy_shared(source: SqliteDatabase, new: Connection[Any], recast: Recast) -> None:
    """Copy counters and halts. Where both sides have one, the target's own stands."""
    moved = source.cipher.seal(_MOVED) if source.cipher else _MOVED
    with new.pipeline():
        for row in source.raw_rows("SELECT * FROM rein_counters"):
            query = "INSERT INTO rein_counters VALUES (%s, %s, %s, %s, %s) ON CONFLICT DO NOTHING"
            new.execute(query, recast(row))
        for row in source.raw_rows("SELECT * FROM rein_halts WHERE reason <> ?", [moved]):
            query = "INSERT INTO rein_halts VALUES (%s, %s) ON CONFLICT DO NOTHING"
            new.execute(query, recast(row))


def _copy_checkpoints(
    source: SqliteDatabase, target: PostgresDatabase, old: sqlite3.Connection, new: Connection[Any]
) -> None:
    """The two savers store a node's writes alike, but lay out a checkpoint differently."""

    def recast_write(row: Sequence[Any]) -> list[Any]:
        thread, *place, value = row
        if source.cipher and target.cipher:
            _, value = target.cipher.encrypt(source.cipher.decrypt("", value))
        return [*_recast(source, target, [thread]), *map(escaped, place), value]

    keys = "thread_id, checkpoint_ns, checkpoint_id, task_id, task_path, idx, channel, type"
    writes = old.execute(f"SELECT {keys}, value FROM writes")
    _load(new, f"checkpoint_writes ({keys}, blob)", map(recast_write, writes))
    saver = saver_on(new, target.cipher)
    for (thread,) in source.rows("SELECT DISTINCT thread_id FROM checkpoints"):
        put_all(saver, checkpoints_of(source.saver, thread))
