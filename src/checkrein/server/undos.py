"""Finds an action's undos, also one that has not become an action yet."""

from collections.abc import Sequence
from dataclasses import dataclass

from checkrein import Action, Stop, Storage

_OPEN = ("pending", "approved", "started", "unknown")


@dataclass(frozen=True)
class Undos:
    """An action's undos, oldest first. One that a halt holds back is no action yet."""

    actions: Sequence[Action]
    is_halted: bool

    @property
    def is_open(self) -> bool:
        return self.is_halted or any(a.status in _OPEN or a.will_retry for a in self.actions)


def find_undos(storage: Storage, action: Action, in_thread: Sequence[Action]) -> Undos:
    """Return an action's undos among the actions of its thread. It blocks."""
    is_halted = action.status == "done" and any(
        task.stop == Stop.halted and task.opening.startswith(f"undo:{action.task_id}:")
        for task in storage.tasks(action.thread_id)
    )
    return Undos([each for each in in_thread if each.undoes == action.id], is_halted)
