"""One holder at a time, for as long as it keeps proving that it is alive."""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

from checkrein.errors import StorageError, ThreadBusy
from checkrein.runtime.concurrency import at_fork
from checkrein.state.database import Database, marks

SECONDS = 10.0  # how long a silent holder keeps its lease
THREAD_NAME = "checkrein-leases"
_BATCH = 1_000  # leases that one statement renews


class Lease:
    """A name that one holder has at a time. With no `name`, it only shows that its holder lives.

    Args:
        on_cancel: The heartbeat calls it once another process has asked the holder to stop.
        take_time: It gives the holder's task, and the seconds not yet counted for it.
            Each heartbeat stores them, so that a crash refills no budget.
    """

    def __init__(
        self,
        database: Database,
        name: str = "",
        *,
        on_cancel: Callable[[], object] = lambda: None,
        take_time: Callable[[], tuple[str, float] | None] = lambda: None,
    ) -> None:
        self.holder = secrets.token_hex(16)
        self.name = name or f"\t{self.holder}"  # no thread's id holds a tab
        self.database = database
        self.on_cancel, self.take_time = on_cancel, take_time
        self.released = False
        self.renewed = 0.0

    def take(self) -> Self:
        """Take the lease, or raise `ThreadBusy`."""
        self.renewed = time.time()
        if not self.database.rows(
            "INSERT INTO rein_leases VALUES (?, ?, {now} + ?, 0) ON CONFLICT (name) DO UPDATE "
            "SET holder = excluded.holder, expires = excluded.expires, cancelled = 0 "
            "WHERE rein_leases.expires < {now} RETURNING 1",
            (self.name, self.holder, SECONDS),
        ):
            raise _busy(self.name)
        self.database.after_commit(partial(_keeper.keep, self.database, self))
        return self

    def check(self) -> None:
        """Raise unless the lease is certainly still ours. Costs nothing while heartbeats land."""
        if not self._is_fresh() and (self.released or not _renew(self.database, [self])):
            raise self.lost()

    async def confirm(self) -> None:
        """Do as `check` does, from a coroutine."""
        if not self._is_fresh():
            await self.database.threads.run(self.check)

    def _is_fresh(self) -> bool:
        # By the wall clock, because the monotonic one stands still while a machine sleeps.
        return not self.released and 0 <= time.time() - self.renewed < SECONDS / 2

    def lost(self) -> ThreadBusy:
        return ThreadBusy("This run was taken for dead, and another goes on, so it has stopped.")

    def release(self) -> None:
        if self.released:
            return
        self.released = True
        _keeper.drop(self.database, self)
        with contextlib.suppress(StorageError):  # it then lapses by itself
            query = "DELETE FROM rein_leases WHERE name = ? AND holder = ?"
            self.database.rows(query, (self.name, self.holder))


def _renew(database: Database, leases: Sequence[Lease]) -> list[Lease]:
    """Renew leases, and return those that are still held.

    In a busy process, each statement and each row costs a long wait for the interpreter's lock.
    So leases are renewed together, and only the lost and cancelled ones are read back.
    """
    asked, holders = time.time(), [each.holder for each in leases]
    database.rows(
        f"UPDATE rein_leases SET expires = {{now}} + ? WHERE holder IN ({marks(holders)})",
        [SECONDS, *holders],
    )
    changed = dict(
        database.rows(
            f"SELECT column1, cancelled FROM (VALUES {', '.join(['(?)'] * len(leases))}) AS ours "
            "LEFT JOIN rein_leases ON holder = column1 WHERE cancelled IS NULL OR cancelled = 1",
            holders,
        )
    )
    for each in leases:
        each.renewed = asked if changed.get(each.holder, True) else 0.0
        if changed.get(each.holder):
            each.on_cancel()
    return [each for each in leases if each.renewed]


def _count_time(database: Database, leases: Sequence[Lease]) -> None:
    if spent := [found for each in leases if not each.released and (found := each.take_time())]:
        rows = ", ".join(["(?, CAST(? AS DOUBLE PRECISION))"] * len(spent))
        database.rows(
            "UPDATE rein_tasks SET seconds = seconds + column2, updated = {now} "
            f"FROM (VALUES {rows}) AS spent WHERE id = column1",
            [value for pair in spent for value in pair],
        )


class _Keeper:
    """Renews leases from one thread for each database, so that no busy loop or pool loses one."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._guard = threading.Lock()
        self._kept: dict[Database, set[Lease]] = {}

    def keep(self, database: Database, lease: Lease) -> None:
        with self._guard:
            if database not in self._kept:
                serve = partial(self._serve, database)
                threading.Thread(target=serve, name=THREAD_NAME, daemon=True).start()
            self._kept.setdefault(database, set()).add(lease)

    def drop(self, database: Database, lease: Lease) -> None:
        with self._guard:
            self._kept.get(database, set()).discard(lease)

    def held(self, database: Database) -> list[Lease]:
        with self._guard:
            return [*self._kept.get(database, ())]

    def _serve(self, database: Database) -> None:
        while True:
            time.sleep(SECONDS / 5)
            with self._guard:
                if not (leases := [*self._kept[database]]):
                    del self._kept[database]
                    return
            for start in range(0, len(leases), _BATCH):
                with contextlib.suppress(StorageError):
                    _count_time(database, _renew(database, leases[start : start + _BATCH]))


_keeper = _Keeper()
at_fork(after_in_child=_keeper.reset)


def release_all(database: Database) -> None:
    """Free all that this process holds, so that others need not wait for it to lapse."""
    for each in _keeper.held(database):
        each.release()


def holder_of(database: Database, name: str) -> str | None:
    query = "SELECT holder FROM rein_leases WHERE name = ? AND expires >= {now}"
    return next((holder for (holder,) in database.rows(query, (name,))), None)


def check_free(database: Database, name: str) -> None:
    if holder_of(database, name):
        raise _busy(name)


def _busy(thread: str) -> ThreadBusy:
    return ThreadBusy(
        f"Thread {thread!r} is held by another run. Try again when that has stopped; "
        f"if its process died, the thread is free within {SECONDS:g} seconds."
    )


def living(database: Database, holders: Sequence[str]) -> set[str]:
    """Return those of `holders` whose lease has not lapsed."""
    query = (
        f"SELECT holder FROM rein_leases WHERE expires >= {{now}} AND holder IN ({marks(holders)})"
    )
    return {holder for (holder,) in database.rows(query, holders)} if holders else set()


def revoke(database: Database, holder: str | None) -> bool:
    """End a lapsed lease for good, so that a frozen holder starts nothing when it wakes.

    Return whether the holder is now without one.
    """
    database.rows("DELETE FROM rein_leases WHERE holder = ? AND expires < {now}", (holder,))
    return not database.rows("SELECT 1 FROM rein_leases WHERE holder = ?", (holder,))


def ask_to_stop(database: Database, name: str) -> str | None:
    """Tell the holder of a lease to stop, with its next heartbeat. Return who that is."""
    query = (
        "UPDATE rein_leases SET cancelled = 1 WHERE name = ? AND expires >= {now} RETURNING holder"
    )
    return next((holder for (holder,) in database.rows(query, (name,))), None)
