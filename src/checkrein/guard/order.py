"""What the results of a reply's earlier calls mean for its later ones.

The model wrote all calls of a reply before it had any result. After a write has failed, or a person
has answered a question, the later writes may no longer be wanted.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from langchain_core.messages import ToolMessage

from checkrein.errors import ToolError
from checkrein.state.budget import RESUMABLE, Stop, Stopped
from checkrein.state.history import receipt
from checkrein.tools.toolbox import Toolbox

Upset = Literal["failure", "answer", "rejection"]

_AGAIN = "Ask for it again if it is still wanted."
SKIPPED: dict[Upset, ToolError] = {
    "failure": ToolError("skipped", f"This was not run, since an earlier write failed. {_AGAIN}"),
    "answer": ToolError("skipped", f"This was not run, since an earlier answer is new. {_AGAIN}"),
    "rejection": ToolError(
        "skipped", f"This was not run, since an earlier write was not approved. {_AGAIN}"
    ),
}


@dataclass(frozen=True)
class Finished:
    """A call's result, and the stop that it brings about."""

    message: ToolMessage
    stopped: Stopped | None = None

    @property
    def is_held(self) -> bool:
        """A held call keeps its place, and gets its real result when the task is resumed."""
        return self.stopped is not None and self.stopped.stop in RESUMABLE


def first_stop(finished: Sequence[Finished]) -> Stopped | None:
    """Return the reply's stop: for a decision, or a write in doubt, or else any other."""
    ranks = ({Stop.awaiting_approval}, {Stop.outcome_unknown}, RESUMABLE)
    stops = [each.stopped for each in finished if each.stopped]
    return min(stops, key=lambda each: [each.stop not in rank for rank in ranks], default=None)


@dataclass
class EarlierCalls:
    """What has become of the calls of a reply that come before the ones still to run."""

    has_write: bool = False
    held_by: Stopped | None = None  # one of them must be resumed first
    upsets: set[Upset | None] = field(default_factory=set)

    def follow(self, toolbox: Toolbox, finished: Sequence[Finished]) -> None:
        for each in finished:
            self.held_by = self.held_by or (each.stopped if each.is_held else None)
            self.has_write |= each.message.name in toolbox.changing
            self.upsets.add(None if each.is_held else upset_by(toolbox, each.message))

    def follow_absent_write(self) -> None:
        """Take in that the host has kept one of the writes from its tool."""
        self.upsets.add("failure")


def may_have_written(toolbox: Toolbox, tool: str) -> bool:
    """Return whether a call to this name was meant to change something. A misspelt one may be."""
    return tool in toolbox.changing or tool not in toolbox.contracts


def waits_for_model(toolbox: Toolbox, tool: str) -> bool:
    return tool in toolbox.changing and not toolbox.contracts[tool].independent


def upset_by(toolbox: Toolbox, result: ToolMessage) -> Upset | None:
    """Return how a call's final result upsets the plan of its reply, if it does."""
    facts = receipt(result)
    if facts.get("question"):
        return "answer"
    if facts.get("error") in (None, "skipped") or not may_have_written(toolbox, result.name or ""):
        return None
    return "rejection" if facts.get("refused") == "person" else "failure"
