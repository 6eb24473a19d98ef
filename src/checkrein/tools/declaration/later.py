"""What a tool returns when its result is not there yet."""

import traceback
from dataclasses import KW_ONLY, dataclass
from typing import Any

from checkrein.runtime.settings import FLAG, NONE, PERIOD, check_settings


@dataclass(frozen=True)
class Later:
    """A tool returns this when its result is not ready. The task waits for `resume(results=...)`.

    The tool does not run again. Its `fields` and `outside` apply to the delivered result.

    If the user has written meanwhile, the task that asked still gets the result. A write's outcome
    is unknown if it expires, or if you deliver an exception other than a `ToolError`.

    Attributes:
        note: Any JSON value that tells your application what the task waits for.
        question: The user's next message counts as its answer. Otherwise the call keeps waiting.
        expires_in: The seconds after which no result is accepted.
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
    """The result of a tool that called LangGraph's `interrupt()`.

    The tool has done nothing yet, and runs again with the answer.
    """

    @property
    def kind(self) -> str:
        return "interrupt"


def interruption(error: BaseException) -> Interrupted | None:
    """Return the pause that `error` stands for, if the tool itself called `interrupt()`.

    A graph that the tool invoked cannot pause, since it would start over and repeat what it did.
    """
    if type(error).__name__ != "GraphInterrupt":
        return None
    modules = (frame.f_globals["__name__"] for frame, _ in traceback.walk_tb(error.__traceback__))
    if any(module.startswith("langgraph.pregel") for module in modules):
        error.add_note("A graph inside a tool cannot pause. For an agent, use agent.as_tool().")
        return None
    return Interrupted(error.args[0][0].value, question=True)
