"""SQLite storage: one connection, shared by the checkpoints and our own tables."""

import os
import secrets
import sqlite3
import stat
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout
from langgraph.checkpoint.sqlite import SqliteSaver

from checkrein.errors import StorageError
from checkrein.runtime.concurrency import Pool, at_fork
from checkrein.runtime.privacy import make_private
from checkrein.state.cipher import Cipher
from checkrein.state.database import THREADS, Transactions, check_format
from checkrein.state.migration import migrate
from checkrein.state.saver import Saver
from checkrein.state.sealing import BlobTable
from checkrein.state.tables import FORMAT

BUSY_SECONDS = 8.0
_OLDEST = (3, 35)  # for RETURNING
_SET_UP_SECONDS = 60.0
_NOW = "((julianday('now') - 2440587.5) * 86400.0)"
_ADVICE = {
    "SQLITE_NOTADB": "It is not a SQLite file; check the path.",
    "SQLITE_CORRUPT": "It is corrupt; restore it from a backup, or use another file.",
    "SQLITE_READONLY": "It is read-only; make it and its folder writable.",
    "SQLITE_BUSY": "Another program holds it locked; try again when that has finished.",
    "SQLITE_FULL": "Free some disk space, then resume.",
    "SQLITE_IOERR": "Check the disk and its free space, then resume.",
}


class SqliteDatabase:
    """With no path, a private database that SQLite keeps in memory, spills to a nameless
    temporary file once it outgrows the page cache, and forgets on close."""

    cipher: Cipher | None = None

    def __init__(
        self, path: str | os.PathLike[str] | None, *, create: bool = True, upgrade: bool = True
    ) -> None:
        _check_library()
        self._path = None if path is None else Path(path).expanduser().absolute()
        self.name = f"The storage file {path}" if path else "The in-memory storage"
        self.identity = os.path.realpath(path) if path else secrets.token_hex(8)
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        self._contents: sqlite3.Connection | None = None  # of a private database, across a fork
        self._settings = "PRAGMA synchronous=NORMAL; PRAGMA secure_delete=ON"
        self.threads, self.closed = Pool(THREADS), False
        self._transactions, self._own_locks = Transactions(), set[str]()
        if self._path:
            self._prepare_file(self._path, create)
        with _listing:
            _open.add(self)
        try:
            with self.connection() as connection:
                self.saver: Saver = _Saver(self, connection)
                self._set_up(connection, create, upgrade)
        except BaseException:
            self.close()
            raise

    def rows(self, sql: str, values: Sequence[Any] = ()) -> list[Any]:
        if not (cipher := self.cipher):
            return self.raw_rows(sql, values)
        return [*map(cipher.open_values, self.raw_rows(sql, cipher.seal_values(values)))]

    def raw_rows(self, sql: str, values: Sequence[Any] = ()) -> list[Any]:
        try:
            with self._lock:
                connection = self._connection or self._connect()
                return connection.execute(_translated(sql), values).fetchall()
        except sqlite3.Error as error:
            raise self._explained(error) from error

    def transaction(self, *, durable: bool = False) -> AbstractContextManager[None]:
        return self._transactions.joined(partial(self._begin, durable))

    def after_commit(self, function: Callable[[], object]) -> None:
        self._transactions.after_commit(function)

    def serialise(self, name: str) -> None:
        """Do nothing, since SQLite runs one transaction at a time."""

    def lock_tables(self, names: Sequence[str]) -> None:
        """Do nothing, for the same reason."""

    @contextmanager
    def _begin(self, durable: bool) -> Iterator[None]:
        with self.connection() as connection:
            if durable:  # the log is ordered, so this flush also secures every commit before it
                connection.execute("PRAGMA synchronous=FULL")
            try:
                with connection:
                    connection.execute("BEGIN IMMEDIATE")
                    yield
            finally:
                if durable:
                    connection.execute("PRAGMA synchronous=NORMAL")

    @contextmanager
    def connection(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock:
                yield self._connection or self._connect()
        except sqlite3.Error as error:
            raise self._explained(error) from error

    def lock(self, name: str) -> Callable[[], object]:
        if self._path is None:
            self._own_locks.add(name)  # no other process can ask
            return partial(self._own_locks.discard, name)
        file = FileLock(f"{self._path}-{name}.lock", mode=0o600, thread_local=False)
        try:
            file.acquire(BUSY_SECONDS)
        except OSError as error:
            raise StorageError(f"{self.name} needs a lock file beside it: {error}") from error
        return partial(_unlock, file)

    def is_locked(self, name: str) -> bool:
        file = FileLock(f"{self._path}-{name}.lock", mode=0o600, blocking=False)
        if self._path and Path(file.lock_file).exists():
            try:
                file.acquire()
            except Timeout:
                return True
            _unlock(file)
        return name in self._own_locks

    def scrub(self, *, rebuild: bool = False) -> bool:
        if rebuild:  # a row that has moved between pages can leave a copy in their unused parts
            self.rows("VACUUM")
        # `secure_delete` blanks the pages, but their earlier versions stay in the log.
        [(is_busy, _, _)] = self.rows("PRAGMA wal_checkpoint(TRUNCATE)")
        return not is_busy

    def close(self) -> None:
        self.closed = True
        with _listing:
            _open.discard(self)
        with suppress(StorageError), self.connection():
            self._close()

    def _connect(self) -> sqlite3.Connection:
        connection = self._connection = sqlite3.connect(
            self._path or "", timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        self._close = weakref.finalize(self, connection.close)
        self._close.atexit = False  # a daemon thread may still be recording a late outcome
        if self._contents:
            self._contents.backup(connection)
            self._contents = None
        connection.executescript(self._settings)
        return connection

    def suspend(self) -> None:
        """Close until `proceed`. SQLite's locks go wrong in a child that inherits the open file."""
        self._lock.acquire()
        if self._connection:
            if self._path is None:
                self._contents = sqlite3.connect(":memory:", check_same_thread=False)
                self._connection.backup(self._contents)
            self._close()
            self._connection = None

    def proceed(self) -> None:
        self._lock.release()

    def _prepare_file(self, path: Path, create: bool) -> None:
        if path.is_dir():
            raise StorageError(f"{self.name} is a folder. Name a file, such as {path}/runs.db.")
        if not path.exists() and not create:
            raise StorageError(f"{self.name} does not exist. Check the path.")
        if not path.exists():
            try:
                path.touch(0o600)
            except OSError as error:
                raise StorageError(
                    f"{self.name} cannot be created: {error.strerror}. "
                    "Check that its folder exists and is writable."
                ) from None
        elif create and not _is_writable(path):
            raise StorageError(f"{self.name} is read-only. Make it writable, or use another file.")
        elif _is_writable(path):
            _keep_private(path.resolve())

    def _set_up(self, connection: sqlite3.Connection, create: bool, upgrade: bool) -> None:
        check_format(version := _version(connection), self.name, upgrade=upgrade)
        if version == FORMAT:
            return
        if not version and not create:
            raise StorageError(f"{self.name} holds no checkrein data. Check the path.")
        if not self._path or _is_writable(self._path):
            self._migrate(connection)
            return
        # A read-only file is read through an upgraded copy. A change to that would be lost.
        self._path, self._contents, close = None, connection, self._close
        copy = self._connect()
        close()
        self._migrate(copy)
        self._settings += "; PRAGMA query_only=ON"
        copy.execute("PRAGMA query_only=ON")

    def _migrate(self, connection: sqlite3.Connection) -> None:
        give_up = time.monotonic() + _SET_UP_SECONDS
        while True:
            try:
                SqliteSaver(connection).setup()
                connection.execute("BEGIN IMMEDIATE")
                break
            except sqlite3.OperationalError as error:
                # Switching to WAL ignores the busy timeout, and another's upgrade may outlast it.
                if "locked" not in str(error) or time.monotonic() > give_up:
                    raise
                time.sleep(0.02)
        with self._transactions.joined(lambda: connection):
            migrate(self, _version(connection), "INTEGER PRIMARY KEY")

    def _explained(self, error: sqlite3.Error) -> StorageError:
        family = "_".join(str(getattr(error, "sqlite_errorname", "")).split("_")[:2])
        message = f"{self.name} cannot be used: {error}. {_ADVICE.get(family, '')}"
        return StorageError(message.strip())


def _check_library() -> None:
    if sqlite3.sqlite_version_info < _OLDEST:
        raise StorageError(
            f"checkrein needs SQLite {'.'.join(map(str, _OLDEST))} or newer, and this Python has "
            f"{'.'.join(map(str, sqlite3.sqlite_version_info))}. Upgrade the system's SQLite, use "
            "a Python that brings its own, as those of uv and conda do, or store in PostgreSQL."
        )


def _keep_private(path: Path) -> None:
    """Make a file private that was touched, copied or restored with the usual mode.

    SQLite gives the files that it adds the same mode. A file with data that only its group shares
    is left alone, because somebody has arranged that, perhaps for a backup.
    """
    found = path.stat()
    if not found.st_size or found.st_mode & stat.S_IRWXO:
        for ending in ("", "-wal", "-shm", "-journal"):
            make_private(path.with_name(path.name + ending))


@lru_cache(512)
def _translated(sql: str) -> str:
    return sql.replace("{now}", _NOW).replace("{for_update}", "")


def _is_writable(path: Path) -> bool:
    return bool(path.stat().st_mode & 0o222) and os.access(path, os.W_OK)


def _version(connection: sqlite3.Connection) -> int:
    if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'rein_format'").fetchall():
        return 0
    return connection.execute("SELECT max(version) FROM rein_format").fetchall()[0][0] or 0


def _unlock(file: BaseFileLock) -> None:
    file.release()
    with suppress(OSError):
        Path(file.lock_file).unlink()


_open: weakref.WeakSet[SqliteDatabase] = weakref.WeakSet()
_listing = threading.Lock()


def _before_fork() -> None:
    _listing.acquire()
    for database in _open:
        database.suspend()


def _after_fork() -> None:
    for database in _open:
        database.proceed()
    _listing.release()


at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)


class _Saver(Saver, SqliteSaver):
    """The stock saver on our connection, and so in our transactions.

    It overrides `cursor`, and sets `conn` and `is_setup`. The package's minor version is pinned.
    """

    blob_tables = (BlobTable("writes", "value"),)

    def __init__(self, database: SqliteDatabase, connection: sqlite3.Connection) -> None:
        SqliteSaver.__init__(self, connection)
        self.database, self._connection = database, database.connection
        self.is_setup = True

    @contextmanager
    def cursor(self, transaction: bool = True) -> Iterator[sqlite3.Cursor]:
        with self._connection() as connection, closing(connection.cursor()) as cursor:
            self.conn = connection
            with self.database.transaction() if transaction else nullcontext():
                yield cursor
