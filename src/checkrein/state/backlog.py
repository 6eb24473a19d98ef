"""Statements that can wait for the run's next one, since each trip to a thread costs CPU.

Every effect, be it a request to a model or a tool's attempt, is paid for by a statement first.
So whatever is put off here is stored before the next effect, and in order.
"""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Backlog:
    def __init__(self) -> None:
        self._jobs: list[Callable[[], object]] = []
        self._clearing = threading.RLock()

    def add(self, job: Callable[[], object]) -> None:
        self._jobs.append(job)

    def clear(self) -> None:
        """A job that fails stays first, so that nothing is stored past a gap."""
        with self._clearing:
            while self._jobs:
                self._jobs[0]()
                del self._jobs[0]

    def then(self, function: Callable[..., T], *args: Any) -> T:
        self.clear()
        return function(*args)
