"""Moves a SQLite storage into PostgreSQL: all of it, or nothing."""

import sqlite3
from typing import Any

from langchain_core.runnables import RunnableConfig
from psycopg import Connection

from checkrein.errors import ThreadBusy, UsageError
from checkrein.state import halts, rollup
from checkrein.state.postgres import PostgresDatabase, escaped, put_checkpoint, stock_saver
from checkrein.state.sqlite import SqliteDatabase

_TABLES = (
    *("rein_threads", "rein_tasks", "rein_calls", "rein_results", "rein_attachments"),
    *("rein_words", "rein_origins", "rein_heads", "rein_packs", "rein_alerts"),
)
_MOVED = "This storage was copied to PostgreSQL. Resume its threads there."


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
            _refuse_known_threads(old, new, target.name)
            counts = {table: _copy_table(old, new, table) for table in _TABLES}
            counts["rein_journal"] = _copy_journal(old, new)
            _copy_shared(old, new)
            rollup.add_storage(target, source)
            _copy_checkpoints(source, old, new)
        if halts.EVERYTHING not in halts.halts(source):
            halts.halt(source, halts.EVERYTHING, _MOVED)
    return counts


def _refuse_known_threads(old: sqlite3.Connection, new: Connection[Any], name: str) -> None:
    threads = [escaped(thread) for (thread,) in old.execute("SELECT id FROM rein_threads")]
    if known := new.execute("SELECT id FROM rein_threads WHERE id = ANY(%s)", [threads]).fetchall():
        raise UsageError(
            f"{name} already holds {len(known)} of these threads, such as {known[0][0]!r}, so "
            "nothing was copied. Delete them on one side, or copy into another database."
        )


def _copy_table(old: sqlite3.Connection, new: Connection[Any], table: str) -> int:
    """The target numbers the rows anew, in the same order, after any that it has."""
    columns = ", ".join(c[1] for c in old.execute(f"PRAGMA table_info({table})") if c[1] != "seq")
    rows = old.execute(f"SELECT {columns} FROM {table} ORDER BY rowid")
    return _load(new, f"{table} ({columns})", rows)


def _load(new: Connection[Any], into: str, rows: sqlite3.Cursor) -> int:
    with new.cursor() as cursor:
        with cursor.copy(f"COPY {into} FROM STDIN") as copy:
            for row in rows:
                copy.write_row([*map(escaped, row)])
        return cursor.rowcount


def _copy_journal(old: sqlite3.Connection, new: Connection[Any]) -> int:
    """Copy the journal behind the target's own. Tasks and calls name records by their numbers."""
    [(last,)] = old.execute("SELECT coalesce(max(seq), 0) FROM rein_journal")
    new.execute("LOCK TABLE rein_journal IN EXCLUSIVE MODE")
    numbers = "pg_get_serial_sequence('rein_journal', 'seq')"
    [(shift,)] = new.execute(f"SELECT nextval({numbers})").fetchall()
    new.execute(f"SELECT setval({numbers}, %s)", [shift + last])
    columns = "task, step, kind, key, at, data, raw"
    rows = old.execute(f"SELECT seq + ?, {columns} FROM rein_journal", [shift])
    threads = [escaped(thread) for (thread,) in old.execute("SELECT id FROM rein_threads")]
    for table, column in (("rein_tasks", "unsaved"), ("rein_calls", "started")):
        moved = f"UPDATE {table} SET {column} = {column} + %s WHERE thread = ANY(%s)"
        new.execute(moved, [shift, threads])
    return _load(new, f"rein_journal (seq, {columns})", rows)


def _copy_shared(old: sqlite3.Connection, new: Connection[Any]) -> None:
    """Copy counters and halts. Where both sides have one, the target's own stands."""
    with new.pipeline():
        for row in old.execute("SELECT * FROM rein_counters"):
            query = "INSERT INTO rein_counters VALUES (%s, %s, %s, %s, %s) ON CONFLICT DO NOTHING"
            new.execute(query, [*map(escaped, row)])
        for row in old.execute("SELECT * FROM rein_halts WHERE reason <> ?", [_MOVED]):
            query = "INSERT INTO rein_halts VALUES (%s, %s) ON CONFLICT DO NOTHING"
            new.execute(query, [*map(escaped, row)])


def _copy_checkpoints(
    source: SqliteDatabase, old: sqlite3.Connection, new: Connection[Any]
) -> None:
    """The two savers store a node's writes alike, but lay out a checkpoint differently."""
    keys = "thread_id, checkpoint_ns, checkpoint_id, task_id, task_path, idx, channel, type"
    _load(
        new, f"checkpoint_writes ({keys}, blob)", old.execute(f"SELECT {keys}, value FROM writes")
    )
    saver = stock_saver(new)
    for (thread,) in old.execute("SELECT DISTINCT thread_id FROM checkpoints"):
        stored: set[tuple[str, str, Any]] = set()
        for saved in source.saver.list({"configurable": {"thread_id": thread}}):
            place = saved.config["configurable"]["checkpoint_ns"]
            first: RunnableConfig = {"configurable": {"thread_id": thread, "checkpoint_ns": place}}
            versions = saved.checkpoint["channel_versions"]
            unseen = {k: v for k, v in versions.items() if (place, k, v) not in stored}
            parent = saved.parent_config or first
            put_checkpoint(saver, parent, saved.checkpoint, saved.metadata, unseen)
            stored.update((place, k, v) for k, v in unseen.items())
