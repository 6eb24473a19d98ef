"""The little that a database must do to hold the storage format.

Every statement in `state` runs unchanged on SQLite and PostgreSQL. `?` stands for a parameter,
`{now}` for the database's clock in seconds, and `{for_update}` locks the rows that are read.
"""

import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, Protocol, TypeGuard

from checkrein.errors import StorageError, UsageError, missing_extra
from checkrein.runtime.concurrency import Pool
from checkrein.state.tables import FORMAT

if TYPE_CHECKING:
    from checkrein.state.cipher import Cipher
    from checkrein.state.saver import Saver

THREADS = 8  # transactions of one process that run at once


class Transactions(threading.local):
    """Tracks each thread's open transaction, so that one begun inside another joins it."""

    _after_commit: list[Callable[[], object]] | None = None

    @contextmanager
    def joined(self, begin: Callable[[], AbstractContextManager[object]]) -> Iterator[None]:
        if self._after_commit is not None:
            yield
            return
        waiting: list[Callable[[], object]] = []
        self._after_commit = waiting
        try:
            with begin():
                yield
        finally:
            self._after_commit = None
        for function in waiting:
            function()

    def after_commit(self, function: Callable[[], object]) -> None:
        if self._after_commit is None:
            function()
        else:
            self._after_commit.append(function)


class Database(Protocol):
    """What `state` needs of SQLite or PostgreSQL. It blocks, so a coroutine uses `threads`."""

    name: str  # for the start of a sentence in an error
    identity: str  # equal for two that hold the same tables
    saver: "Saver"
    threads: Pool
    closed: bool
    cipher: "Cipher | None"  # with one, `rows` seals and opens every string

    def rows(self, sql: str, values: Sequence[Any] = ()) -> list[Any]:
        """Run one statement, or raise `StorageError`. Outside a transaction it commits alone."""

    def raw_rows(self, sql: str, values: Sequence[Any] = ()) -> list[Any]:
        """Do as `rows` does, with the values as they are stored."""

    def transaction(self, *, durable: bool = False) -> AbstractContextManager[None]:
        """Commit the block's statements together, or none. `durable` survives a power loss."""

    def after_commit(self, function: Callable[[], object]) -> None:
        """Call `function` once the open transaction has committed, or now if there is none."""

    def serialise(self, name: str) -> None:
        """Make other transactions that give this name wait until the open one has ended."""

    def lock_tables(self, names: Sequence[str]) -> None:
        """Let no other transaction change these tables until the open one has ended."""

    def lock(self, name: str) -> Callable[[], object]:
        """Hold a lock until the returned function is called or the process dies, even if frozen."""

    def is_locked(self, name: str) -> bool: ...

    def scrub(self, *, rebuild: bool = False) -> bool:
        """Leave no copy of deleted rows on disk, as far as that is in our hands.

        `rebuild` is thorough, and takes time in proportion to the storage's size. Return False if
        another program's reading has kept some copies.
        """

    def close(self) -> None: ...


def marks(values: Sequence[Any]) -> str:
    """Return one parameter for each value, for use in `IN (...)` or `VALUES (...)`."""
    return ", ".join("?" * len(values))


# Some other kind of address. Taken for a path, it would put its password into a file's name.
_NO_PATH = re.compile(r"://|^\s*postgres[\w+]*:|(^|\s)(host|dbname|password)\s*=", re.IGNORECASE)


def is_postgres(location: object) -> TypeGuard[str]:
    """Return whether this is a PostgreSQL address. SQLAlchemy's `postgresql+driver://` is one."""
    return isinstance(location, str) and bool(re.match(r"postgres(ql)?(\+\w+)?://", location))


def open_database(
    location: str | os.PathLike[str] | None, *, create: bool = True, key: str | bytes | None = None
) -> Database:
    """Open a storage with `key`, or with the environment's. Raise unless that is its key."""
    from checkrein.state.keys import given_key, unlock

    secret = given_key(key)
    database = connect(location, create=create, upgrade=not secret)
    try:
        unlock(database, secret, create=create)
    except BaseException:
        database.close()
        raise
    return database


def connect(
    location: str | os.PathLike[str] | None, *, create: bool = True, upgrade: bool = True
) -> Database:
    """Open a database with no cipher. Without `upgrade`, an earlier format is refused."""
    from checkrein.state.sqlite import SqliteDatabase

    if location is None or location == ":memory:":
        return SqliteDatabase(None)
    if is_postgres(location):
        try:
            from checkrein.state.postgres import PostgresDatabase
        except ImportError as error:
            raise missing_extra("postgres", "PostgreSQL storage") from error
        return PostgresDatabase(location, create=create, upgrade=upgrade)
    if (
        not isinstance(location, str | os.PathLike)
        or _NO_PATH.search(str(location))
        or not location
    ):
        raise UsageError("storage is None, the path of a SQLite file or a postgresql:// address.")
    return SqliteDatabase(location, create=create, upgrade=upgrade)


def check_readable(database: Database) -> None:
    """Raise if the storage has been encrypted since this process opened it with no key.

    Such a process would find nothing, and store in clear. A task is stopped by its thread's row,
    at no cost. Whatever reads or writes outside a thread calls this first.
    """
    if not database.cipher and database.rows("SELECT 1 FROM rein_key"):
        raise StorageError(
            f"{database.name} has been encrypted since it was opened, so nothing was changed. "
            "Open it again with its key."
        )


def not_encrypted(name: str) -> StorageError:
    return StorageError(
        f"{name} is not encrypted, and a key was given, so nothing was changed. "
        "Run `checkrein encrypt` on it, or leave out the key and CHECKREIN_KEY."
    )


def check_format(version: int, name: str, *, upgrade: bool = True) -> None:
    if 0 < version < FORMAT and not upgrade:  # no earlier format could be encrypted
        raise not_encrypted(name)
    if version > FORMAT:
        raise StorageError(
            f"{name} is in storage format {version}, and this checkrein reads up to {FORMAT}. "
            "Upgrade checkrein; nothing was changed."
        )
