"""What people have done to an action since it was asked for: its edits, and its undos."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from checkrein import Action, Stop, Storage

_OPEN = ("pending", "approved", "started", "unknown")


@dataclass(frozen=True)
class Edits:
    """Who has edited an action, and its arguments before and after. Both are redacted."""

    editors: Sequence[str] = ()
    before: Mapping[str, Any] = field(default_factory=dict)
    after: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Undos:
    """An action's undos, oldest first. One that a halt holds back is no action yet."""

    actions: Sequence[Action]
    is_halted: bool

    @property
    def is_open(self) -> bool:
        return self.is_halted or any(a.status in _OPEN or a.will_retry for a in self.actions)


def is_revised(action: Action) -> bool:
    """Return whether an action has come back to the inbox, as it does after an edit."""
    return action.status == "pending" and action.revision > 0


def read_edits(storage: Storage, action: Action) -> Edits:
    """Read an action's story, in which only an edit has both a person and arguments. It blocks."""
    stories = (each for each in storage.trace(action.task_id).actions if each.id == action.id)
    versions = [r.data for each in stories for r in each.records if "args" in r.data]
    editors = [each["by"] for each in versions if "by" in each]
    return Edits(editors, versions[0]["args"], versions[-1]["args"]) if editors else Edits()


def find_undos(storage: Storage, action: Action, in_thread: Sequence[Action]) -> Undos:
    """Return an action's undos among the actions of its thread. It blocks."""
    is_halted = action.status == "done" and any(
        task.stop == Stop.halted and task.opening.startswith(f"undo:{action.task_id}:")
        for task in storage.tasks(action.thread_id)
    )
    return Undos([each for each in in_thread if each.undoes == action.id], is_halted)
