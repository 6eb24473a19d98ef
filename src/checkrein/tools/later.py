"""What a tool returns when its result is not there yet."""

import traceback
from dataclasses import KW_ONLY, dataclass
from typing import Any

from checkrein.tools.settings import FLAG, NONE, PERIOD, check_settings


@dataclass(frozen=True)
class Later:
    """The task pauses until `resume(results=...)` gives this call its result.

    `note` tells the host what is waited for. A `question` is one that the user may also answer
    with their next message, which then withdraws the call.
    """

    note: Any = None
    _: KW_ONLY
    question: bool = False
    expires_in: float | None = None

    def __post_init__(self) -> None:
        check_settings("Later", vars(self), question=FLAG, expires_in=PERIOD | NONE)

    @property
    def kind(self) -> str:
        return "question" if self.question else "result"


class Interrupted(Later):
    """LangGraph's `interrupt()`: the tool has done nothing yet, and runs again with the answer."""

    @property
    def kind(self) -> str:
        return "interrupt"


def interruption(error: BaseException) -> Interrupted | None:
    """Only the tool's own. A graph that it invoked would start over, and repeat what it did."""
    if type(error).__name__ != "GraphInterrupt":
        return None
    modules = (frame.f_globals["__name__"] for frame, _ in traceback.walk_tb(error.__traceback__))
    if any(module.startswith("langgraph.pregel") for module in modules):
        error.add_note("A graph inside a tool cannot pause. For an agent, use agent.as_tool().")
        return None
    return Interrupted(error.args[0][0].value, question=True)
