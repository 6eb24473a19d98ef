"""What a task has spent."""

import threading
import time
from typing import Any

from checkrein.errors import StorageError
from checkrein.state import gauges
from checkrein.state.budget import Budget, Usage, limit_reached
from checkrein.state.database import Database
from checkrein.state.tasks import SPENT, find_tasks


class Meter:
    """A task's spending. It is stored before the work starts, so a restart refills nothing."""

    def __init__(
        self,
        database: Database,
        task: str,
        thread: str,
        budget: Budget,
        parent: "Meter | None" = None,
    ) -> None:
        """What a sub-agent spends, its `parent` spends too."""
        self._database, self._task, self._thread, self._budget = database, task, thread, budget
        self._parent = parent
        self._lock: threading.RLock = parent._lock if parent else threading.RLock()
        self._counted = time.monotonic()
        # A server keeps its own checkpoints, and they can outlive in-memory storage.
        while not (found := find_tasks(database, "id = ?", task)):
            database.rows(
                "INSERT INTO rein_tasks (id, thread, opening, turn, updated) "
                "VALUES (?, ?, ?, '', {now}) ON CONFLICT DO NOTHING",
                (task, thread, task),
            )
        self.usage = found[0].usage
        self.ends_at = self._counted + budget.seconds - self.usage.seconds
        self.ends_at = min(self.ends_at, parent.ends_at) if parent else self.ends_at

    def left(self, name: str) -> float:
        own: float = self._budget.limit(name) - getattr(self.usage, name)
        return min(own, self._parent.left(name)) if self._parent else own

    def reserve(self, wanted: Usage) -> None:
        """Spend `wanted` if it fits the budget, and raise `Stopped` if it does not."""
        with self._lock:
            self._check(wanted)
            if self._parent:
                self._parent.reserve(wanted)
            while not self._add(wanted, unchanged=True):  # another process got in between
                self._add(Usage())
                self._check(wanted)

    def _check(self, wanted: Usage) -> None:
        spent = Usage(**{**vars(self.usage), "seconds": self._active()})
        if stopped := limit_reached(self._budget, spent, wanted):
            raise stopped

    def share_calls(self, asked: int) -> int:
        """How many of the `asked` calls fit a budget that several agents spend. It counts them."""

        def count(counted: Any, _: float) -> tuple[int, tuple[int, int]]:
            before = counted or 0
            now = max(before, int(min(asked, before + self.left("calls"))))
            return now, (before, now)

        with self._lock:
            before, now = gauges.change(self._database, f"calls:{self._task}", count, self._thread)
            self.add(Usage(calls=now - before))
        return now

    def add(self, amount: Usage | None = None) -> None:
        """Count what cannot be refused: time that has passed, tokens that a reply really took."""
        with self._lock:
            if self._parent and amount:
                self._parent.add(amount)
            self._add(amount or Usage())

    def _active(self) -> float:
        return self.usage.seconds + time.monotonic() - self._counted

    def _add(self, amount: Usage, *, unchanged: bool = False) -> bool:
        now = time.monotonic()
        more = {name: getattr(amount, name) for name in SPENT} | {"seconds": now - self._counted}
        rows = self._database.rows(
            _SPEND + (_UNCHANGED if unchanged else "") + f" RETURNING {', '.join(SPENT)}",
            (*more.values(), self._task, *(self.usage.steps, self.usage.attempts) * unchanged),
        )
        if rows:
            self.usage, self._counted = Usage(*rows[0]), now
        elif not unchanged:
            raise StorageError(f"Task {self._task} was deleted while it ran.")
        return bool(rows)


_SPEND = (
    "UPDATE rein_tasks SET "
    + "".join(f"{name} = {name} + ?, " for name in SPENT)
    + "updated = {now} WHERE id = ?"
)
_UNCHANGED = " AND steps = ? AND attempts = ?"
