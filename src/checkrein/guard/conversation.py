"""What running calls needs from the conversation in which they were asked for."""

from dataclasses import dataclass
from typing import Any, Protocol

from checkrein.errors import ToolError
from checkrein.guard.context import Outcome
from checkrein.tools.values import LARGEST_RESULT


class Conversation(Protocol):
    @property
    def limit(self) -> int:
        """The tokens that one result may show."""

    @property
    def page(self) -> int | None:
        """How many of them may be text, unless the tool says otherwise. None means all."""

    def control(self, tool: str, values: dict[str, Any]) -> Outcome:
        """Run one of the program's own tools. It may use the database."""

    def advise(self, tool: str, outcome: Outcome) -> None:
        """Add what the model should know about the outcome of a read."""


@dataclass(frozen=True)
class NoConversation:
    """Stands in where no model of ours is waiting. By default, results are shown whole."""

    limit: int = 2 * LARGEST_RESULT
    page: int | None = None

    def control(self, tool: str, values: dict[str, Any]) -> Outcome:
        raise ToolError("unknown_tool")

    def advise(self, tool: str, outcome: Outcome) -> None:
        pass
