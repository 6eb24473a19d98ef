"""What a task has spent."""

import threading
import time
from dataclasses import replace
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
        self.lock: threading.RLock = parent.lock if parent else threading.RLock()
        self._line: tuple[Meter, ...] = (*parent._line, self) if parent else (self,)
        # The most that each reply under way may yet take. No other agent of the task may spend it.
        self.promised: dict[Meter, Usage] = parent.promised if parent else {}
        self.sharers = 1  # how many of its calls run side by side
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
        own: float = self._budget.limit(name) - getattr(self._taken(), name)
        if not (parent := self._parent):
            return own
        return min(own, parent.left(name) - (name == "steps" and parent._budget.summary))

    def share(self, name: str) -> float:
        """The part of what is left that one reply may take."""
        own, parent = self.left(name), self._parent
        return min(own, parent.share(name) / parent.sharers) if parent else own

    def _taken(self) -> Usage:
        below = [usage for meter, usage in self.promised.copy().items() if self in meter._line]
        return replace(
            self.usage,
            output_tokens=sum(each.output_tokens for each in (self.usage, *below)),
            cost=sum(each.cost for each in (self.usage, *below)),
        )

    def reserve(self, wanted: Usage) -> None:
        """Spend `wanted` if it fits the budget, and raise `Stopped` if it does not."""
        with self.lock:
            self._check(wanted)
            if parent := self._parent:
                if wanted.steps and parent._budget.summary:  # its last step is not a sub-agent's
                    parent._check(Usage(steps=wanted.steps + 1))
                parent.reserve(wanted)
            while not self._add(wanted, unchanged=True):  # another process got in between
                self._add(Usage())
                self._check(wanted)

    def _check(self, wanted: Usage) -> None:
        spent = replace(self._taken(), seconds=self._active())
        if stopped := limit_reached(self._budget, spent, wanted):
            raise stopped

    def share_calls(self, asked: int) -> int:
        """How many of the `asked` calls fit a budget that several agents spend. It counts them."""

        def count(counted: Any, _: float) -> tuple[int, tuple[int, int]]:
            before = counted or 0
            now = max(before, int(min(asked, before + self.left("calls"))))
            return now, (before, now)

        with self.lock:
            before, now = gauges.change(self._database, f"calls:{self._task}", count, self._thread)
            self.add(Usage(calls=now - before))
        return now

    def add(self, amount: Usage | None = None) -> None:
        """Count what cannot be refused: time that has passed, tokens that a reply really took."""
        with self.lock:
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
