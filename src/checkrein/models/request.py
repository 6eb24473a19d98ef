"""What the graph asks of a model, and what it gets back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from langchain_core.messages import AIMessage, BaseMessage

from checkrein.models.reading import Reading, read_reply
from checkrein.runtime.timing import Deadline

Listener = Callable[[str], None]

LEAST_REPLY = 16  # tokens; if the budget has less left, the model is not asked
USUAL_REPLY_LIMIT = 8000  # tokens, if the model's own limit is unknown; a higher one may be refused


@dataclass(frozen=True)
class Request:
    messages: Sequence[BaseMessage]
    tools: Sequence[dict[str, Any]] = ()  # OpenAI function dicts, with real names and full schemas
    tool_choice: str = "auto"  # or "required", "none", or a tool's name
    max_tokens: int | None = None  # what the budget allows, which may exceed the model's limit
    estimated_tokens: int = 0
    held: bool = False  # its text must pass a check first, so it is not streamed
    internal: bool = False  # the reply is only for the program, so no chat client shows it
    attachments: Mapping[str, str] = field(default_factory=dict, repr=False)  # base64, by id
    reader: Callable[[AIMessage], Reading] | None = field(default=None, compare=False, repr=False)

    def read(self, reply: AIMessage) -> Reading:
        """Read a reply as the graph will, so that streams and callbacks show the same thing."""
        return self.reader(reply) if self.reader else read_reply(reply, self.schemas)

    @property
    def functions(self) -> list[dict[str, Any]]:
        return [tool.get("function", tool) for tool in self.tools]

    @property
    def schemas(self) -> dict[str, Any]:
        return {each["name"]: each.get("parameters", {}) for each in self.functions}


@dataclass(frozen=True)
class Answered:
    """A model's reply. Recovery and replay store only `message`, so it must hold everything."""

    message: AIMessage
    model: str


class ModelFailure(Exception):
    """No model replied. The message gives the cause and what to do."""

    def __init__(self, kind: Literal["overflow", "deadline", "failed"], message: str) -> None:
        super().__init__(message)
        self.kind = kind
        self.message = message


class ModelBackend(Protocol):
    async def ask(
        self,
        request: Request,
        deadline: Deadline,
        on_text: Listener | None = None,
        on_retry: Listener | None = None,
    ) -> Answered:
        """Get one reply, or raise `ModelFailure`. It runs on the agent loop.

        A call of `on_retry` means that the text given to `on_text` so far must be discarded.
        """
