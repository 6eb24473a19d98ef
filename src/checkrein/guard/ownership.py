"""Whose a stored task is, when several agents share a storage.

A name settles it. An agent with no name cannot be told for certain from its own last release, so
it goes by what the task has recorded of its agent's instructions and tools.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

from checkrein.errors import UsageError
from checkrein.guard.config import GuardConfig
from checkrein.state import journal
from checkrein.state.tasks import TaskInfo
from checkrein.tools.declaration.control import NAMES


class Build(NamedTuple):
    prompt: str | None  # its hash. A guard has none
    tools: frozenset[str]

    @classmethod
    def of(cls, pinned: Mapping[str, Any]) -> "Build":
        return cls(pinned.get("prompt"), frozenset(pinned["tools"].keys() - NAMES))


_unnamed: Counter[tuple[str, Build]] = Counter()  # the open agents of this process, by storage


def note_agent(config: GuardConfig) -> Callable[[], object]:
    """Note that an agent uses its storage in this process, until the result is called."""
    if config.name or config.is_temporary:
        return lambda: None
    key = [(config.database.identity, Build.of(config.snapshot))]
    _unnamed.update(key)
    return partial(_unnamed.subtract, key)


def relation(config: GuardConfig, task: TaskInfo) -> Literal["own", "earlier release"] | None:
    """Return how a task stands to this agent or guard, or None if it is another's.

    It uses the database.
    """
    if config.name or task.agent:
        return "own" if task.agent == config.name else None
    pinned, now = journal.pinned(config.database, task.id), Build.of(config.snapshot)
    if not pinned or (then := Build.of(pinned)) == now:
        return "own"
    is_conversation = task.host == "agent" and now.prompt
    if is_conversation and _unnamed[config.database.identity, then] > 0:
        return None
    return "earlier release" if then.tools & now.tools or then.tools == now.tools else None


def is_anothers(config: GuardConfig, task: TaskInfo) -> bool:
    """Return whether names say for certain that the task is another agent's."""
    return bool(config.name and task.agent and config.name != task.agent)


def check_not_anothers(config: GuardConfig, task: TaskInfo) -> None:
    """Refuse to act for another agent, whose tools may share their names with this one's."""
    if is_anothers(config, task):
        raise UsageError(
            f"That belongs to the agent {task.agent!r}, and this is {config.name!r}, so nothing "
            "was changed. Use that agent."
        )
