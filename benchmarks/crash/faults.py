"""Runs inside a child: names the boundaries that it passes, and strikes at one of them."""

import os
import resource
import signal
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from checkrein.state.lease import THREAD_NAME

_unwatched = threading.local()


@dataclass(frozen=True)
class Fault:
    what: Literal["kill", "freeze", "full", "locked"] = "kill"
    at: str | None = None  # a boundary, such as "after effect #1"
    after: float | None = None  # or else seconds into the run, timed by the parent
    lag: float = 0.0  # seconds that each checkpoint takes, as on a slow disk
    wakes: bool = True  # whether a frozen process is continued, or killed


class Boundaries:
    """There is one before and one after each storage write, lock, checkpoint and effect."""

    def __init__(self, storage: str) -> None:
        self._storage = storage
        self._idle: Callable[[], Any] = nullcontext  # on SQLite, no transaction is open meanwhile
        self.arm(Fault())

    def arm(self, fault: Fault, on_freeze: Callable[[], object] = int) -> None:
        """Count from here."""
        self.passed: list[str] = []
        self._fault, self._on_freeze = fault, on_freeze
        self._times = Counter[str]()
        self._counting = threading.Lock()

    def around(self, name: str, function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        self._pass(f"before {name}")
        result = function(*args, **keywords)
        self._pass(f"after {name}")
        return result

    def watch_saver(self, saver: Any) -> None:
        def watched(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
            def save(*args: Any, **keywords: Any) -> Any:
                time.sleep(self._fault.lag)
                return self.around(name, method, *args, **keywords)

            return save

        saver.put = watched("checkpoint", saver.put)
        saver.put_writes = watched("node's writes", saver.put_writes)

    def watch_database(self, database: Any) -> None:
        rows = database.rows

        def watched(sql: str, *args: Any, **keywords: Any) -> Any:
            # Heartbeats come at no fixed place, so they would shift the names of the boundaries.
            beat = threading.current_thread().name == THREAD_NAME or "UPDATE rein_leases" in sql
            if sql.startswith("SELECT") or beat or getattr(_unwatched, "now", False):
                return rows(sql, *args, **keywords)
            table = next(word for word in sql.split() if word.startswith("rein_"))
            _unwatched.now = True
            try:
                return self.around(f"{sql.split()[0]} {table}", rows, sql, *args, **keywords)
            finally:
                _unwatched.now = False

        database.rows, self._idle = watched, database.connection
        self._database = database
        database.lock = partial(self.around, "lock", database.lock)
        self.watch_saver(database.saver)

    def _pass(self, name: str) -> None:
        with self._counting:
            # Counted by name, because checkpoints are stored in the background, in no fixed order.
            self._times[name] += 1
            self.passed.append(f"{name} #{self._times[name]}")
            if self.passed[-1] == self._fault.at:
                getattr(self, f"_{self._fault.what}")()

    def _kill(self) -> None:
        os.kill(os.getpid(), signal.SIGKILL)

    def _freeze(self) -> None:
        with self._idle():  # frozen inside a transaction, it would only lock everyone out
            self._on_freeze()
            signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)

    def _full(self) -> None:
        """From here on, the kernel refuses every write to a file."""
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

    def _locked(self) -> None:
        with self._database.connection() as connection:
            connection.execute("PRAGMA busy_timeout = 50")
        self._blocker = sqlite3.connect(self._storage, 30, check_same_thread=False)
        self._blocker.execute("BEGIN IMMEDIATE")
