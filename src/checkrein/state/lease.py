"""One holder at a time, for as long as it keeps proving that it is alive."""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Sequence

from checkrein.errors import StorageError, ThreadBusy
from checkrein.runtime.concurrency import at_fork
from checkrein.state.backlog import Backlog
from checkrein.state.database import Database

SECONDS = 10.0  # how long a silent holder keeps its lease
THREAD_NAME = "checkrein-leases"
_BATCH = 1_000  # leases that one statement renews


class Lease:
    """Taken on construction, or `ThreadBusy`. `on_beat` runs with each heartbeat."""

    def __init__(
        self, database: Database, name: str, on_beat: Callable[[], object] = lambda: None
    ) -> None:
        self.name = name
        self.holder = secrets.token_hex(16)
        self.backlog = Backlog()  # of the holder, who clears it before letting go
        self._database = database
        self.on_beat = on_beat
        self.released = False
        self.renewed = time.time()
        if not database.rows(
            "INSERT INTO rein_leases VALUES (?, ?, {now} + ?) ON CONFLICT (name) DO UPDATE "
            "SET holder = excluded.holder, expires = excluded.expires "
            "WHERE rein_leases.expires < {now} RETURNING 1",
            (name, self.holder, SECONDS),
        ):
            raise ThreadBusy(
                f"Thread {name!r} is held by another run. Try again when that has stopped; "
                f"if its process died, the thread is free within {SECONDS:g} seconds."
            )
        _keeper.keep(database, self)

    def check(self) -> None:
        """Raise unless the lease is certainly still ours. Costs nothing while heartbeats land."""
        if not self._is_fresh() and (self.released or not _renew(self._database, [self])):
            raise self.lost()

    async def confirm(self) -> None:
        """`check`, for a coroutine."""
        if not self._is_fresh():
            await self._database.threads.run(self.check)

    def _is_fresh(self) -> bool:
        # By the wall clock, because the monotonic one stands still while a machine sleeps.
        return not self.released and 0 <= time.time() - self.renewed < SECONDS / 2

    def lost(self) -> ThreadBusy:
        return ThreadBusy(f"This run no longer holds thread {self.name!r}, so it has stopped.")

    def release(self) -> None:
        self.released = True
        _keeper.drop(self._database, self)
        with contextlib.suppress(StorageError):  # it then lapses by itself
            self._database.rows(
                "DELETE FROM rein_leases WHERE name = ? AND holder = ?", (self.name, self.holder)
            )


def _renew(database: Database, leases: Sequence[Lease]) -> list[Lease]:
    """Those that are still held.

    In a busy process, each statement and each row costs a long wait for the interpreter's lock.
    So leases are renewed together, and only the lost ones are read back.
    """
    asked, marks = time.time(), ", ".join("?" * len(leases))
    database.rows(
        f"UPDATE rein_leases SET expires = {{now}} + ? WHERE name IN ({marks}) "
        f"AND holder IN ({marks})",
        [SECONDS, *(each.name for each in leases), *(each.holder for each in leases)],
    )
    lost = database.rows(
        f"SELECT column2 FROM (VALUES {', '.join(['(?, ?)'] * len(leases))}) AS ours "
        "WHERE NOT EXISTS (SELECT 1 FROM rein_leases WHERE name = column1 AND holder = column2)",
        [value for each in leases for value in (each.name, each.holder)],
    )
    for each in leases:
        each.renewed = 0.0 if (each.holder,) in lost else asked
    return [each for each in leases if each.renewed]


def _beat(leases: Sequence[Lease]) -> None:
    for each in leases:
        with contextlib.suppress(StorageError):
            if not each.released:
                each.on_beat()


def _started(function: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, name=THREAD_NAME, daemon=True)
    thread.start()
    return thread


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
                _started(self._serve, database)
            self._kept.setdefault(database, set()).add(lease)

    def drop(self, database: Database, lease: Lease) -> None:
        with self._guard:
            self._kept.get(database, set()).discard(lease)

    def _serve(self, database: Database) -> None:
        beating: threading.Thread | None = None
        while True:
            time.sleep(SECONDS / 5)
            with self._guard:
                if not (leases := [*self._kept[database]]):
                    del self._kept[database]
                    return
            held: list[Lease] = []
            for start in range(0, len(leases), _BATCH):
                with contextlib.suppress(StorageError):
                    held += _renew(database, leases[start : start + _BATCH])
            if not (beating and beating.is_alive()):  # however long these take, no lease waits
                beating = _started(_beat, held)


_keeper = _Keeper()
at_fork(after_in_child=_keeper.reset)


def holder_of(database: Database, name: str) -> str | None:
    query = "SELECT holder FROM rein_leases WHERE name = ? AND expires >= {now}"
    return next((holder for (holder,) in database.rows(query, (name,))), None)
