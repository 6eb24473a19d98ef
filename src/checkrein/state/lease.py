"""One holder at a time, for as long as it keeps proving that it is alive."""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable

from checkrein.concurrency import at_fork
from checkrein.errors import StorageError, ThreadBusy
from checkrein.state.backlog import Backlog
from checkrein.state.database import Database

SECONDS = 10.0  # how long a silent holder keeps its lease


class Lease:
    """Taken on construction, or `ThreadBusy`. `on_beat` runs with each heartbeat."""

    def __init__(
        self, database: Database, name: str, on_beat: Callable[[], object] = lambda: None
    ) -> None:
        self.name = name
        self.holder = secrets.token_hex(16)
        self.backlog = Backlog()  # of the holder, who clears it before letting go
        self._database = database
        self._on_beat = on_beat
        self._released = False
        self._renewed = time.time()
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
        if not self._is_fresh() and (self._released or not self._renew()):
            raise self.lost()

    async def confirm(self) -> None:
        """`check`, for a coroutine."""
        if not self._is_fresh():
            await self._database.threads.run(self.check)

    def _is_fresh(self) -> bool:
        # By the wall clock, because the monotonic one stands still while a machine sleeps.
        return not self._released and 0 <= time.time() - self._renewed < SECONDS / 2

    def lost(self) -> ThreadBusy:
        return ThreadBusy(f"This run no longer holds thread {self.name!r}, so it has stopped.")

    def release(self) -> None:
        self._released = True
        _keeper.drop(self._database, self)
        with contextlib.suppress(StorageError):  # it then lapses by itself
            self._database.rows(
                "DELETE FROM rein_leases WHERE name = ? AND holder = ?", (self.name, self.holder)
            )

    def _renew(self) -> bool:
        asked = time.time()
        held = self._database.rows(
            "UPDATE rein_leases SET expires = {now} + ? WHERE name = ? AND holder = ? RETURNING 1",
            (SECONDS, self.name, self.holder),
        )
        self._renewed = asked if held else 0.0
        return bool(held)

    def beat(self) -> None:
        with contextlib.suppress(StorageError):
            if self._renew():
                self._on_beat()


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
                threading.Thread(target=self._renew, args=[database], daemon=True).start()
            self._kept.setdefault(database, set()).add(lease)

    def drop(self, database: Database, lease: Lease) -> None:
        with self._guard:
            self._kept.get(database, set()).discard(lease)

    def _renew(self, database: Database) -> None:
        while True:
            time.sleep(SECONDS / 5)
            with self._guard:
                if not (leases := [*self._kept[database]]):
                    del self._kept[database]
                    return
            for lease in leases:
                lease.beat()


_keeper = _Keeper()
at_fork(after_in_child=_keeper.reset)


def holder_of(database: Database, name: str) -> str | None:
    query = "SELECT holder FROM rein_leases WHERE name = ? AND expires >= {now}"
    return next((holder for (holder,) in database.rows(query, (name,))), None)
