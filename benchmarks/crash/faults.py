"""Runs inside a child: names the boundaries that it passes, and strikes at one of them."""

import json
import os
import resource
import signal
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from checkrein.state.lease import THREAD_NAME

_TABLES = {  # what a transaction that adds nothing to the journal is called: the first that fits
    "INSERT INTO rein_heads": "checkpoint",
    "INSERT INTO rein_leases": "lease",
    "DELETE FROM rein_leases": "release",
    "UPDATE rein_tasks": "task",
    "INSERT INTO rein_threads": "thread",
}


@dataclass(frozen=True)
class Fault:
    what: Literal["kill", "freeze", "full", "locked"] = "kill"
    at: str | None = None  # a boundary, such as "after effect #1"
    after: float | None = None  # or else seconds into the run, timed by the parent
    lag: float = 0.0  # seconds that each checkpoint takes, as on a slow disk
    wakes: bool = True  # whether a frozen process is continued, or killed


@dataclass
class _Transaction:
    """What one transaction has done so far."""

    statements: list[str] = field(default_factory=list)
    records: list[str] = field(default_factory=list)  # a record's kind, or a call's new status
    moves: list[tuple[str, str]] = field(default_factory=list)  # a call's new status, and its id

    def add(self, sql: str, values: Sequence[Any]) -> None:
        self.statements.append(sql)
        if sql.startswith("INSERT INTO rein_journal"):
            _, _, kind, _, _, data, *_ = values
            if kind == "action":
                story = json.loads(data)
                self.moves.append((kind := story["status"], story["action"]))
            self.records.append(kind)

    @property
    def name(self) -> str:
        fits = (_TABLES[s] for s in _TABLES if any(sql.startswith(s) for sql in self.statements))
        return "+".join(dict.fromkeys(self.records)) or next(fits, "other")


class Boundaries:
    """There is one before and one after each transaction, lock, checkpoint and effect.

    What a transaction stores is known only once it has run. So it is found by its number, and the
    rest of a name such as "before transaction #5: started" is added when it has committed.
    `on_move` hears of each call's new status, and its id, as soon as that is committed.
    """

    def __init__(self, storage: str, on_move: Callable[[str, str], object]) -> None:
        self._storage, self._on_move = storage, on_move
        self._open = threading.local()
        self.idle: list[Callable[[], Any]] = []  # within each, a SQLite file has no transaction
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

    def around_store(
        self, name: str, function: Callable[..., Any], *args: Any, **keywords: Any
    ) -> Any:
        """The same as `around`, for something that a slow disk delays."""
        time.sleep(self._fault.lag)
        return self.around(name, function, *args, **keywords)

    def watch_saver(self, saver: Any, prefix: str = "") -> None:
        """Watch the methods that store: `put` and `put_writes`, with `prefix` before each."""

        def watched(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
            def store(*args: Any, **keywords: Any) -> Any:
                with self._inside(_Transaction()):
                    return method(*args, **keywords)

            def save(*args: Any, **keywords: Any) -> Any:
                if self._transaction:  # a runner stores all that it has collected at once
                    return method(*args, **keywords)
                return self.around_store(name, store, *args, **keywords)

            return save

        for name, method in {"checkpoint": "put", "node's writes": "put_writes"}.items():
            setattr(saver, prefix + method, watched(name, getattr(saver, prefix + method)))

    def watch_database(self, database: Any) -> None:
        rows, transaction = database.rows, database.transaction

        def watched_rows(sql: str, values: Sequence[Any] = ()) -> Any:
            # Heartbeats come at no fixed place, so they would shift the names of the boundaries.
            beat = threading.current_thread().name == THREAD_NAME or "SET expires = {now}" in sql
            if sql.startswith("SELECT") or (beat and not self._transaction):
                return rows(sql, values)
            with self._committing() as changes:  # outside a transaction, it commits alone
                changes.add(sql, values)
                return rows(sql, values)

        @contextmanager
        def watched_transaction(**keywords: Any) -> Iterator[None]:
            with self._committing(), transaction(**keywords):
                yield

        database.rows, database.transaction = watched_rows, watched_transaction
        database.lock = partial(self.around, "lock", database.lock)
        self._database = database
        self.idle.append(database.connection)
        self.watch_saver(database.saver, "_")

    @property
    def _transaction(self) -> _Transaction | None:
        return getattr(self._open, "transaction", None)

    @contextmanager
    def _inside(self, transaction: _Transaction) -> Iterator[_Transaction]:
        self._open.transaction = transaction
        try:
            yield transaction
        finally:
            self._open.transaction = None

    @contextmanager
    def _committing(self) -> Iterator[_Transaction]:
        if self._transaction:
            yield self._transaction
            return
        passed, place = self.passed, self._pass("before transaction")
        with self._inside(_Transaction()) as changes:
            yield changes
        for move in changes.moves:
            self._on_move(*move)
        passed[place] += f": {changes.name}"
        self._pass("after transaction", f": {changes.name}")

    def _pass(self, name: str, detail: str = "") -> int:
        """Return the boundary's place in `passed`."""
        with self._counting:
            # Counted by name, because checkpoints are stored in the background, in no fixed order.
            self._times[name] += 1
            self.passed.append((numbered := f"{name} #{self._times[name]}") + detail)
            if self._fault.at and numbered == self._fault.at.partition(":")[0]:
                getattr(self, f"_{self._fault.what}")()
            return len(self.passed) - 1

    def _kill(self) -> None:
        os.kill(os.getpid(), signal.SIGKILL)

    def _freeze(self) -> None:
        with ExitStack() as held:  # frozen inside a transaction, it would only lock everyone out
            for idle in self.idle:
                held.enter_context(idle())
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
