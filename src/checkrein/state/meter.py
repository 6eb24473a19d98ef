"""What a task has spent. It is stored before the work starts, so a restart refills nothing."""

import threading
import time
from dataclasses import replace

from checkrein.errors import StorageError
from checkrein.state import tasks
from checkrein.state.budget import Budget, Usage, limit_reached
from checkrein.state.database import Database


class Meter:
    """One run's view of a task's spending. What a sub-agent spends, its `parent` spends too.

    Its methods that spend are called in a transaction that has locked the task's thread.
    """

    def __init__(
        self,
        database: Database,
        task: tasks.TaskInfo,
        budget: Budget,
        parent: "Meter | None" = None,
    ) -> None:
        self._database, self._task, self._budget, self._parent = database, task.id, budget, parent
        self._line: tuple[Meter, ...] = (*parent._line, self) if parent else (self,)
        # The most that each reply under way may yet take. No other agent of the task may spend it.
        self.promised: dict[Meter, Usage] = parent.promised if parent else {}
        self._counting = threading.Lock()
        self.sharers = 1  # how many of its calls run side by side
        self.usage, self._counted = task.usage, time.monotonic()
        self.ends_at = self._counted + budget.seconds - self.usage.seconds
        self.ends_at = min(self.ends_at, parent.ends_at) if parent else self.ends_at

    def left(self, name: str) -> float:
        own: float = self._budget.limit(name) - getattr(self._taken(), name)
        if not (parent := self._parent):
            return own
        kept = parent._kept_steps if name == "steps" else 0
        return min(own, parent.left(name) - kept)

    def share(self, name: str) -> float:
        """Return the part of what is left that one reply may take."""
        own, parent = self.left(name), self._parent
        return min(own, parent.share(name) / parent.sharers) if parent else own

    @property
    def _kept_steps(self) -> int:
        """The step for the task's summary, which no sub-agent may use."""
        return 1 if self._budget.summary else 0

    def _taken(self) -> Usage:
        below = [usage for meter, usage in self.promised.copy().items() if self in meter._line]
        if not below:
            return self.usage
        return replace(
            self.usage,
            output_tokens=sum(each.output_tokens for each in (self.usage, *below)),
            cost=sum(each.cost for each in (self.usage, *below)),
        )

    def reserve(self, wanted: Usage) -> None:
        """Spend `wanted` if it fits the budget, and raise `Stopped` if it does not."""
        self.add(wanted)  # first, since that also reads what other processes have spent
        for meter in reversed(self._line):
            spent = meter._taken()
            if meter is not self and wanted.steps:
                spent = replace(spent, steps=spent.steps + meter._kept_steps)
            if stopped := limit_reached(meter._budget, spent, wanted):
                self.add(Usage() - wanted)
                raise stopped

    def take_calls(self, asked: int, used: Usage | None = None) -> int:
        """Spend `used`, and as many of the `asked` calls as fit. Return how many that is."""
        self.add(replace(used or Usage(), calls=asked))
        if (over := int(min(asked, max(0, -self.left("calls"))))) > 0:
            self.add(Usage(calls=-over))
        return asked - over

    def add(self, amount: Usage | None = None) -> None:
        """Count what cannot be refused: time that has passed, tokens that a reply really took."""
        for meter in self._line:
            more = vars(amount or Usage()) | {"seconds": meter.take_time()[1]}
            if not (usage := tasks.spend(self._database, meter._task, more)):
                raise StorageError(f"Task {meter._task} was deleted while it ran.")
            meter.usage = usage

    def take_time(self) -> tuple[str, float]:
        """Return the task, and the seconds since the last call. The caller must store them."""
        with self._counting:
            before, self._counted = self._counted, time.monotonic()
            return self._task, self._counted - before
