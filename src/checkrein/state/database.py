"""The storage format, and the little that a database must do to hold it.

Every statement in `state` runs unchanged on SQLite and PostgreSQL: `?` stands for a parameter
and `{now}` for the database's clock in seconds. Each claim is a single statement.
"""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeGuard

from langgraph.checkpoint.base import BaseCheckpointSaver

from checkrein.errors import StorageError, UsageError, missing_extra
from checkrein.runtime.concurrency import Pool

FORMAT = 2
THREADS = 8  # statements of one process that run at once

_FORMAT_1 = (
    "CREATE TABLE IF NOT EXISTS rein_format (version INTEGER PRIMARY KEY)",
    """CREATE TABLE IF NOT EXISTS rein_threads (
        id TEXT PRIMARY KEY, owner TEXT NOT NULL, outside TEXT)""",
    """CREATE TABLE IF NOT EXISTS rein_leases (
        name TEXT PRIMARY KEY, holder TEXT NOT NULL, expires DOUBLE PRECISION NOT NULL)""",
    """CREATE TABLE IF NOT EXISTS rein_tasks (
        seq {serial}, id TEXT NOT NULL UNIQUE, thread TEXT NOT NULL,
        opening TEXT NOT NULL, turn TEXT NOT NULL, stop TEXT, ending TEXT,
        steps BIGINT NOT NULL DEFAULT 0, calls BIGINT NOT NULL DEFAULT 0,
        attempts BIGINT NOT NULL DEFAULT 0, seconds DOUBLE PRECISION NOT NULL DEFAULT 0,
        input_tokens BIGINT NOT NULL DEFAULT 0, output_tokens BIGINT NOT NULL DEFAULT 0,
        cost DOUBLE PRECISION NOT NULL DEFAULT 0, updated DOUBLE PRECISION NOT NULL,
        UNIQUE (thread, opening))""",
    """CREATE TABLE IF NOT EXISTS rein_actions (
        seq {serial}, id TEXT NOT NULL UNIQUE, thread TEXT NOT NULL, task TEXT NOT NULL,
        step BIGINT NOT NULL, tool TEXT NOT NULL, args TEXT NOT NULL, fingerprint TEXT NOT NULL,
        status TEXT NOT NULL, claims BIGINT NOT NULL, result TEXT, approver TEXT,
        settled_by TEXT, updated DOUBLE PRECISION NOT NULL)""",
    "CREATE INDEX IF NOT EXISTS rein_actions_thread ON rein_actions (thread, fingerprint)",
    "CREATE INDEX IF NOT EXISTS rein_actions_task ON rein_actions (task, step)",
    """CREATE TABLE IF NOT EXISTS rein_trace (
        seq {serial}, task TEXT NOT NULL, step BIGINT NOT NULL, kind TEXT NOT NULL,
        at DOUBLE PRECISION NOT NULL, data TEXT NOT NULL, raw TEXT)""",
    "CREATE INDEX IF NOT EXISTS rein_trace_task ON rein_trace (task, step)",
    """CREATE TABLE IF NOT EXISTS rein_results (
        task TEXT NOT NULL, source TEXT NOT NULL, body TEXT NOT NULL,
        PRIMARY KEY (task, source))""",
    """CREATE TABLE IF NOT EXISTS rein_gauges (
        name TEXT PRIMARY KEY, thread TEXT, value TEXT NOT NULL, version BIGINT NOT NULL)""",
    "INSERT INTO rein_format VALUES (1) ON CONFLICT DO NOTHING",
)
_FORMAT_2 = (
    *(
        f"ALTER TABLE rein_tasks ADD COLUMN {column} TEXT"
        for column in ("owner", "tenant", "roles", "agent", "parent")
    ),
    "ALTER TABLE rein_tasks ADD COLUMN latest BIGINT NOT NULL DEFAULT 1",
    "CREATE INDEX rein_tasks_thread ON rein_tasks (thread, seq)",
    "CREATE INDEX rein_tasks_unowned ON rein_tasks (seq) WHERE owner IS NULL",
    *(
        f"CREATE INDEX rein_latest_{'_'.join(key)} ON rein_tasks ({', '.join(key)}) "
        "WHERE latest = 1 AND parent IS NULL"
        for whose in ((), ("owner",), ("tenant",))
        for key in ((*whose, "seq"), (*whose, "stop", "seq"))
    ),
    "CREATE INDEX rein_tasks_parent ON rein_tasks (parent) WHERE parent IS NOT NULL",
    """CREATE TABLE rein_waits (
        seq {serial}, id TEXT NOT NULL, kind TEXT NOT NULL, thread TEXT NOT NULL,
        task TEXT NOT NULL, tenant TEXT NOT NULL, place TEXT NOT NULL, ticket TEXT NOT NULL,
        fingerprint TEXT NOT NULL, lasting BIGINT NOT NULL, status TEXT NOT NULL,
        asked TEXT NOT NULL, verdict TEXT, outcome TEXT,
        created DOUBLE PRECISION NOT NULL, expires DOUBLE PRECISION, UNIQUE (id, kind))""",
    "CREATE INDEX rein_waits_thread ON rein_waits (thread)",
    "CREATE INDEX rein_waits_inbox ON rein_waits (status, tenant)",
    """CREATE TABLE rein_attachments (
        thread TEXT NOT NULL, id TEXT NOT NULL, body TEXT NOT NULL, PRIMARY KEY (thread, id))""",
    """CREATE TABLE rein_words (
        thread TEXT NOT NULL, name TEXT NOT NULL, body TEXT NOT NULL,
        PRIMARY KEY (thread, name))""",
    """CREATE TABLE rein_origins (
        seq {serial}, thread TEXT NOT NULL, token TEXT NOT NULL, name TEXT NOT NULL, note TEXT,
        UNIQUE (thread, token, name))""",
    "CREATE INDEX rein_origins_order ON rein_origins (thread, token, seq)",
    "CREATE INDEX rein_gauges_thread ON rein_gauges (thread)",
    "INSERT INTO rein_format VALUES (2)",
)


def upgrades(version: int, serial: str) -> list[str]:
    """From a format, or from 0 for none, to today's. They are run in one transaction."""
    return [each.replace("{serial}", serial) for step in _FORMATS[version:] for each in step]


_FORMATS = (_FORMAT_1, _FORMAT_2)


class Database(Protocol):
    """Its methods block, and so does all of `state`. A coroutine calls them on `threads`."""

    name: str  # for the start of a sentence in an error
    saver: BaseCheckpointSaver[Any]
    threads: Pool

    def rows(self, sql: str, values: Sequence[Any] = (), *, durable: bool = False) -> list[Any]:
        """Run and commit one statement, or raise `StorageError`. `durable` survives power loss."""

    def lock(self, name: str) -> Callable[[], object]:
        """Held until the returned function is called or the process dies, even if it is frozen."""

    def is_locked(self, name: str) -> bool: ...

    def scrub(self) -> None:
        """Leave no copy of deleted rows on disk, as far as that is in our hands."""

    def close(self) -> None: ...


# Some other kind of address. Taken for a path, it would put its password into a file's name.
_NO_PATH = re.compile(r"://|^\s*postgres[\w+]*:|(^|\s)(host|dbname|password)\s*=", re.IGNORECASE)


def is_postgres(location: object) -> TypeGuard[str]:
    """SQLAlchemy's `postgresql+driver://` counts too."""
    return isinstance(location, str) and bool(re.match(r"postgres(ql)?(\+\w+)?://", location))


def open_database(location: str | os.PathLike[str] | None, *, create: bool = True) -> Database:
    from checkrein.state.sqlite import SqliteDatabase

    if location is None or location == ":memory:":
        return SqliteDatabase(None)
    if is_postgres(location):
        try:
            from checkrein.state.postgres import PostgresDatabase
        except ImportError as error:
            raise missing_extra("postgres", "PostgreSQL storage") from error
        return PostgresDatabase(location, create=create)
    if (
        not isinstance(location, str | os.PathLike)
        or _NO_PATH.search(str(location))
        or not location
    ):
        raise UsageError("storage is None, the path of a SQLite file or a postgresql:// address.")
    return SqliteDatabase(location, create=create)


def check_format(version: int, name: str) -> None:
    if version > FORMAT:
        raise StorageError(
            f"{name} is in storage format {version}, and this checkrein reads up to {FORMAT}. "
            "Upgrade checkrein; nothing was changed."
        )
