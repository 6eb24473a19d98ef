"""PostgreSQL storage, for workers on many machines. The checkpoints share its connections.

Every transaction runs under READ COMMITTED, and is sent once: when a connection breaks, nobody
knows whether it committed, so the caller gets a `StorageError`. Every commit is durable, because a
worker outlives a crash of the server and must not go on from what the server has forgotten.
"""

import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from psycopg import Connection
from psycopg.sql import SQL, Composed, Identifier

from checkrein.errors import StorageError
from checkrein.runtime.concurrency import Pool
from checkrein.state.cipher import Cipher
from checkrein.state.connections import Connections
from checkrein.state.database import THREADS, Transactions, check_format
from checkrein.state.migration import migrate
from checkrein.state.saver import Saver
from checkrein.state.sealing import BlobTable, Sealing
from checkrein.state.tables import FORMAT

_NOW = "date_part('epoch', clock_timestamp())"
_SERIAL = "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY"
_SET_UP_LOCK = int.from_bytes(b"checkrei")
_SET_UP_SECONDS = 60.0
_HOLD = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = 0"


class PostgresDatabase:
    cipher: Cipher | None = None

    def __init__(self, address: str, *, create: bool = True, upgrade: bool = True) -> None:
        self._connections = Connections(address)
        self.name, self.threads, self.closed = self._connections.name, Pool(THREADS), False
        self.identity = self.name
        self._transactions, self._local = Transactions(), threading.local()
        self._locks: WeakKeyDictionary[Connection[Any], set[str]] = WeakKeyDictionary()
        self._ours: set[tuple[int, str]] = set()  # by process. A server forgets them in a restart
        self.saver: Saver = _Saver(self)
        try:
            with self._connections.bare() as connection:
                check_format(_version(connection), self.name, upgrade=upgrade)
                self._set_up(connection, create)
        except BaseException:
            self.close()
            raise

    def connection(self) -> AbstractContextManager[Connection[Any]]:
        """Borrow a connection, or use that of this thread's open transaction."""
        held = getattr(self._local, "connection", None)
        return nullcontext(held) if held else self._connections.one()

    def rows(self, sql: str, values: Sequence[Any] = ()) -> list[Any]:
        if not (cipher := self.cipher):
            return self.raw_rows(sql, values)
        return [*map(cipher.open_values, self.raw_rows(sql, cipher.seal_values(values)))]

    def raw_rows(self, sql: str, values: Sequence[Any] = ()) -> list[Any]:
        with self.connection() as connection:
            cursor = connection.execute(_translated(sql), [*map(escaped, values)])
            rows = cursor.fetchall() if cursor.rownumber is not None else []
        return [tuple(map(_unescaped, row)) for row in rows]

    def transaction(self, *, durable: bool = False) -> AbstractContextManager[None]:
        return self._transactions.joined(self._begin)

    def after_commit(self, function: Callable[[], object]) -> None:
        self._transactions.after_commit(function)

    def serialise(self, name: str) -> None:
        self.rows("SELECT pg_advisory_xact_lock(hashtextextended(?, 1))", (name,))

    def lock_tables(self, names: Sequence[str]) -> None:
        self.rows(f"LOCK TABLE {', '.join(names)} IN EXCLUSIVE MODE")

    @contextmanager
    def _begin(self) -> Iterator[None]:
        with self._connections.transaction() as connection, self._using(connection):
            yield

    @contextmanager
    def _using(self, connection: Connection[Any]) -> Iterator[None]:
        self._local.connection = connection
        try:
            yield
        finally:
            self._local.connection = None

    def lock(self, name: str) -> Callable[[], object]:
        """A transaction stays open while any is held, so that a pooler keeps us on one session.

        It has no snapshot and changes no row, so it holds nothing else up. With parameters in
        place of literals, it would keep a snapshot.
        """
        with self._connections.lasting() as holder:
            if not (held := self._locks.setdefault(holder, set())):
                holder.execute(_HOLD)
            holder.execute(_on_lock("pg_advisory_lock", name), prepare=False)
            held.add(name)
        self._ours.add(ours := (os.getpid(), name))

        def unlock() -> None:
            self._ours.discard(ours)
            with suppress(StorageError), self._connections.lasting() as now:
                if now is holder:  # a connection that broke holds nothing any more
                    held.discard(name)
                    holder.execute(_on_lock("pg_advisory_unlock", name), prepare=False)
                    if not held:
                        holder.execute("COMMIT")

        return unlock

    def is_locked(self, name: str) -> bool:
        if (os.getpid(), name) in self._ours:
            return True
        with self.connection() as connection:
            query = _on_lock("pg_try_advisory_xact_lock_shared", name)
            return not connection.execute(query).fetchall()[0][0]

    def scrub(self, *, rebuild: bool = False) -> bool:
        """Vacuuming and the log are the server's own business."""
        return True

    def close(self) -> None:
        self.closed = True
        self._connections.close()

    def _set_up(self, connection: Connection[Any], create: bool) -> None:
        if connection.info.parameter_status("server_encoding") != "UTF8":
            raise StorageError(f"{self.name} cannot hold all text. Use one with ENCODING 'UTF8'.")
        give_up = time.monotonic() + _SET_UP_SECONDS
        while not self._is_ready(connection, create):
            with self._connections.lasting() as holder:
                holder.execute(_HOLD)
                # Polled, because a statement that waited for the lock would deadlock with the
                # holder's CREATE INDEX CONCURRENTLY.
                if _value(holder, f"SELECT pg_try_advisory_xact_lock({_SET_UP_LOCK})"):
                    PostgresSaver(connection).setup()
                    with self._using(connection), self._transactions.joined(connection.transaction):
                        migrate(self, _version(connection), _SERIAL)
                elif time.monotonic() > give_up:
                    raise StorageError(f"{self.name} is still being set up by another process.")
                holder.execute("COMMIT")
            time.sleep(0.05)

    def _is_ready(self, connection: Connection[Any], create: bool) -> bool:
        """Only reads, so that a role that may not create tables can use those that exist."""
        check_format(version := _version(connection), self.name)
        if not version and not create:
            raise StorageError(f"{self.name} holds no checkrein data. Check the address.")
        migrated = "SELECT max(v) + 1 FROM checkpoint_migrations"
        return version == FORMAT and _value(connection, migrated) >= len(PostgresSaver.MIGRATIONS)


def _version(connection: Connection[Any]) -> int:
    if not _value(connection, "SELECT to_regclass('rein_format')"):
        return 0
    return _value(connection, "SELECT max(version) FROM rein_format") or 0


def _value(connection: Connection[Any], sql: str) -> Any:
    return connection.execute(sql, prepare=False).fetchall()[0][0]


def _on_lock(function: str, name: str) -> Composed:
    return SQL("SELECT {}(hashtextextended({}, 0))").format(Identifier(function), name)


@lru_cache(512)
def _translated(sql: str) -> str:
    sql = sql.replace("%", "%%").replace("?", "%s")
    return sql.replace("{now}", _NOW).replace("{for_update}", "FOR UPDATE")


# PostgreSQL's text cannot hold NUL. U+FFFF, which is no character, serves as an escape.
def escaped(value: Any) -> Any:
    if isinstance(value, str):
        return value.replace("\uffff", "\uffff1").replace("\0", "\uffff0")
    return value


def _unescaped(value: Any) -> Any:
    if isinstance(value, str):
        return value.replace("\uffff0", "\0").replace("\uffff1", "\uffff")
    return value


_NOT_JSONB = re.compile("[\0\ud800-\udfff]")


@dataclass
class _AsBlob:
    """The saver puts a bare string or number into JSONB; anything else is a serialised blob.

    JSONB refuses some strings, and is never encrypted.
    """

    value: str | float


class _Serializer(JsonPlusSerializer):
    def dumps_typed(self, obj: Any) -> tuple[str, bytes]:
        return super().dumps_typed(obj.value if isinstance(obj, _AsBlob) else obj)


def _put(saver: PostgresSaver, config: RunnableConfig, checkpoint: Any, *rest: Any) -> Any:
    def needs_blob(value: object) -> bool:
        if isinstance(saver.serde, EncryptedSerializer):
            return isinstance(value, str | int | float)
        return isinstance(value, str) and bool(_NOT_JSONB.search(value))

    values = {
        name: _AsBlob(value) if needs_blob(value) else value
        for name, value in checkpoint["channel_values"].items()
    }
    return saver.put(config, checkpoint | {"channel_values": values}, *rest)


def _pooled(operation: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: "_PooledSaver", *args: Any, **kwargs: Any) -> Any:
        with self.connect() as connection:
            return operation(PostgresSaver(connection, serde=self.serde), *args, **kwargs)

    return method


class _PooledSaver(BaseCheckpointSaver[str]):
    """A stock saver for each operation, since one holds a lock around all of its queries."""

    def __init__(self, connect: Callable[[], AbstractContextManager[Connection[Any]]]) -> None:
        super().__init__(serde=_Serializer())
        self.connect = connect

    get_tuple = _pooled(PostgresSaver.get_tuple)
    put = _pooled(_put)
    put_writes = _pooled(PostgresSaver.put_writes)
    prune = _pooled(PostgresSaver.prune)
    delete_thread = _pooled(PostgresSaver.delete_thread)
    # Read whole, because a slow reader must not keep a connection.
    list = _pooled(lambda saver, *args, **kwargs: iter([*saver.list(*args, **kwargs)]))


class _SealingSaver(Sealing, _PooledSaver):
    blob_tables = (
        BlobTable("checkpoint_writes", "blob"),
        BlobTable("checkpoint_blobs", "blob", ("checkpoint_ns", "channel", "version")),
    )


def saver_on(connection: Connection[Any], cipher: Cipher | None) -> Sealing:
    """Return a saver that stores checkpoints through one connection, and does nothing else."""
    saver = _SealingSaver(lambda: nullcontext(connection))
    if cipher:
        saver.use(cipher)
    return saver


class _Saver(Saver, _SealingSaver):
    def __init__(self, database: PostgresDatabase) -> None:
        _PooledSaver.__init__(self, database.connection)
        self.database = database
