"""What `stream` and `astream` yield while a task runs."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal

from typing_extensions import TypeVar

if TYPE_CHECKING:
    from checkrein.result import Result

__all__ = ["CallEvent", "Event", "ResultEvent", "StopEvent", "TextEvent"]

OutputT = TypeVar("OutputT", default=Any)


@dataclass(frozen=True)
class TextEvent:
    """A piece of the model's text. It may still be corrected: only the result holds the answer.

    With `retract`, `text` is empty, and all the text of this step so far is taken back.
    """

    type: ClassVar[Literal["text"]] = "text"
    step: int
    text: str
    retract: bool = field(default=False, kw_only=True)


@dataclass(frozen=True)
class CallEvent:
    """The model has requested a call. No gate has judged it yet.

    If a sub-agent made the request, `parent` is the id of the call to that sub-agent.
    """

    type: ClassVar[Literal["call"]] = "call"
    step: int
    id: str
    tool: str
    args: dict[str, Any]
    parent: str | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class ResultEvent:
    """A call has ended. `content` is the JSON that the model gets, and `error` its code."""

    type: ClassVar[Literal["result"]] = "result"
    step: int
    id: str
    tool: str
    content: str
    error: str | None
    parent: str | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class StopEvent(Generic[OutputT]):
    """The run has ended with `result`. This is always the last event."""

    type: ClassVar[Literal["stop"]] = "stop"
    result: "Result[OutputT]"


Event = TextEvent | CallEvent | ResultEvent | StopEvent
"""Any of these events. Its `type` is `"text"`, `"call"`, `"result"` or `"stop"`."""

EventOf = TextEvent | CallEvent | ResultEvent | StopEvent[OutputT]  # of an agent with that output
