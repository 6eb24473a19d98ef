"""A process's connections to PostgreSQL, and errors that never show the password.

psycopg's own pool connects in the background. Its caller would get a timeout in place of the
cause, and after an outage would wait out a back-off that has grown to minutes.
"""

import os
import re
import selectors
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import psycopg
from psycopg import Connection
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus

from checkrein.errors import StorageError, UsageError
from checkrein.runtime.concurrency import at_fork

SIZE = 8  # connections at most; each is held for one transaction, never across a model or a tool
PATIENCE = 5.0  # seconds of an outage that are waited out, so that a restart fails few runs
_QUEUE_SECONDS = 30.0
_DEFAULTS = {
    "fallback_application_name": "checkrein",
    "connect_timeout": "5",
    # A server that vanishes without a word is noticed within some 20 seconds.
    "keepalives_idle": "10",
    "keepalives_interval": "3",
    "keepalives_count": "3",
    "tcp_user_timeout": "20000",
}
_SETTINGS = """
    SET {scope} lock_timeout = '8s';
    SELECT set_config('synchronous_commit', 'on', {local})
    WHERE current_setting('synchronous_commit') = 'off'"""
_FOR_SESSION = "SET default_transaction_isolation = 'read committed';" + _SETTINGS.format(
    scope="SESSION", local="false"
)
_BEGIN = (
    "BEGIN ISOLATION LEVEL READ COMMITTED; "
    "SET LOCAL idle_in_transaction_session_timeout = '8s';"  # a frozen process frees its rows
)
_FOR_TRANSACTION = _BEGIN + _SETTINGS.format(scope="LOCAL", local="true")
_SERVER = """
    SELECT pg_backend_pid(), current_setting('default_transaction_isolation') = 'read committed'
    AND current_setting('synchronous_commit') <> 'off' AND current_setting('lock_timeout') <> '0'"""
_UNREACHABLE = "Check the server and the address. Nothing is written meanwhile; resume afterwards."
_ADVICE = {
    "25006": "It is read-only; name the primary server.",
    "42501": "Grant this role what it lacks, or let the owner connect first.",
    "53100": "Free some disk space, then resume.",
    "55P03": "Another program holds it locked; try again when that has finished.",
}


class Connections:
    def __init__(self, address: str) -> None:
        self._settings: dict[str, Any] = _DEFAULTS | _read(address) | {"client_encoding": "UTF8"}
        where = ":".join(filter(None, map(self._settings.get, ("host", "port"))))
        self.name = f"The PostgreSQL database {where}/{self._settings.get('dbname', '')}"
        self._pools: dict[tuple[str, int], _Pool] = {}  # by purpose and process
        self._closed = False
        self._down_since = -PATIENCE  # a wrong address is no outage, and is reported at once
        self._unset: weakref.WeakSet[Connection[Any]] = weakref.WeakSet()  # they lack our settings

    @contextmanager
    def one(self) -> Iterator[Connection[Any]]:
        with self.bare() as connection:
            if connection not in self._unset:
                yield connection
                return
            connection.execute(_FOR_TRANSACTION)
            yield connection
            connection.execute("COMMIT")

    @contextmanager
    def transaction(self) -> Iterator[Connection[Any]]:
        with self.bare() as connection:
            connection.execute(_FOR_TRANSACTION if connection in self._unset else _BEGIN)
            try:
                yield connection
            except BaseException:
                with suppress(psycopg.Error):  # a broken connection is then closed
                    connection.execute("ROLLBACK")
                raise
            connection.execute("COMMIT")

    def bare(self) -> AbstractContextManager[Connection[Any]]:
        """For statements that cannot stand in a transaction."""
        return self._borrow("statements", SIZE, TransactionStatus.IDLE)

    def lasting(self) -> AbstractContextManager[Connection[Any]]:
        """The one connection that holds this process's locks, for as long as it lasts."""
        return self._borrow("locks", 1, TransactionStatus.IDLE, TransactionStatus.INTRANS)

    @contextmanager
    def _borrow(
        self, purpose: str, size: int, *reusable: TransactionStatus
    ) -> Iterator[Connection[Any]]:
        if self._closed:
            raise StorageError(f"{self.name} has been closed. Open it again.")
        key, connection = (purpose, os.getpid()), None
        pool = self._pools.get(key) or self._pools.setdefault(key, _Pool(size))
        if not pool.places.acquire(timeout=_QUEUE_SECONDS):
            raise StorageError(f"{self.name} is not answering. {_UNREACHABLE}")
        try:
            connection = pool.take() or self._connect()
            yield connection
        except psycopg.Error as error:
            lost = connection is None or connection.closed
            advice = _UNREACHABLE if lost else _ADVICE.get(error.sqlstate or "", "")
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            # Not chained: psycopg's error holds the connection, and so the password.
            raise StorageError(f"{self.name} cannot be used: {cause}. {advice}".strip()) from None
        finally:
            if connection and not self._closed and connection.pgconn.transaction_status in reusable:
                pool.idle.append(connection)
            elif connection:
                connection.close()
            pool.places.release()

    def close(self) -> None:
        self._closed = True
        for pool in [*self._pools.values()]:
            _close_all(pool.idle)

    def _connect(self) -> Connection[Any]:
        """Nothing has been sent yet, so this alone is safe to try again."""
        while True:
            try:
                connection = psycopg.connect(autocommit=True, **self._settings)
                _made.add(connection)
                self._adjust(connection)
            except psycopg.OperationalError:
                self._down_since = min(self._down_since, time.monotonic())
                if time.monotonic() > self._down_since + PATIENCE:
                    raise
                time.sleep(0.1)
            else:
                self._down_since = float("inf")
                return connection

    def _adjust(self, connection: Connection[Any]) -> None:
        """A pooler greets with a process id of its own. Behind one, the session is not ours: the
        next statement may reach another, which has none of our settings or prepared statements."""
        [(process, suitable)] = connection.execute(_SERVER).fetchall()
        if process == connection.info.backend_pid:
            connection.execute(_FOR_SESSION)
            return
        connection.prepare_threshold = None
        if not suitable:
            self._unset.add(connection)


class _Pool:
    def __init__(self, size: int) -> None:
        self.places = threading.Semaphore(size)
        self.idle: list[Connection[Any]] = []
        weakref.finalize(self, _close_all, self.idle)

    def take(self) -> Connection[Any] | None:
        while True:
            try:
                connection = self.idle.pop()
            except IndexError:
                return None
            # A server says nothing to an idle connection but goodbye.
            with _Selector() as selector:
                selector.register(connection.fileno(), selectors.EVENT_READ)
                if not selector.select(0):
                    return connection
            connection.close()


_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
_made: weakref.WeakSet[Connection[Any]] = weakref.WeakSet()


def _disown() -> None:
    """A child must not end its parent's sessions, nor keep their locks alive after the parent."""
    with Path(os.devnull).open("r+b") as nothing:
        for connection in _made:
            with suppress(psycopg.Error):  # it is closed
                os.dup2(nothing.fileno(), connection.fileno(), inheritable=False)
    _made.clear()


at_fork(after_in_child=_disown)


def _close_all(idle: list[Connection[Any]]) -> None:
    connections, idle[:] = [*idle], []
    for connection in connections:
        connection.close()


def _read(address: str) -> dict[str, Any]:
    """libpq quotes what it cannot read, and takes the rest of a password with @ for a host."""
    rest = address.partition("://")[2]
    if rest.count("@") == min(1, re.split("[/?]", rest)[0].count("@")):
        try:
            return dict(conninfo_to_dict(f"postgresql://{rest}"))
        except (psycopg.Error, UnicodeError):
            pass
    raise UsageError(
        "The PostgreSQL address cannot be read. Write postgresql://USER:PASSWORD@HOST:PORT/NAME, "
        "with any @, /, ?, % or space in a part percent-encoded, and only libpq's parameters."
    )
