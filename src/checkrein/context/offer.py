"""Which tools a request offers, and which of them the model must call."""

from collections.abc import Sequence
from dataclasses import dataclass

from checkrein.context.relevance import discussed_tools
from checkrein.state.budget import Stop, Stopped
from checkrein.state.history import History
from checkrein.state.principal import Principal
from checkrein.tools.declaration.control import FINAL_ANSWER, FIND_TOOLS
from checkrein.tools.toolbox import RELEVANT, Toolbox


@dataclass(frozen=True)
class Offer:
    toolbox: Toolbox
    principal: Principal
    choice: str | list[str]  # the task's `tool_choice`
    max_tools: int

    def usable(self) -> list[str]:
        tools, choice = self.toolbox.permitted(self.principal), self.choice
        return tools if isinstance(choice, str) else [name for name in tools if name in choice]

    def make(self, history: History, earlier: Sequence[str] = ()) -> tuple[list[str], str]:
        """The tools, and the choice among them. `earlier` were on offer at the task's last step."""
        own, choice = self.toolbox.own, self.choice
        if choice == "none":
            return [name for name in own if name == FINAL_ANSWER], "auto"
        tools = self.usable()
        # A forced choice holds until a call passes the gates. A typed answer is itself a call, so
        # there "required" can hold to the end.
        holds = not history.task.passed or (choice == "required" and FINAL_ANSWER in own)
        forced = choice if isinstance(choice, str) and holds else "auto"
        if forced not in ("auto", "required", *tools, *own):
            raise Stopped(
                Stop.refused,
                f"tool_choice names {forced}, which is not on offer. A write tool needs `writes`, "
                "and a tool with roles needs a principal who has one.",
            )
        if len(tools) > self.max_tools:
            tools = [*self._relevant(tools, forced, history, earlier), FIND_TOOLS.name]
        tools += own
        return tools, forced if tools else "auto"

    def _relevant(
        self, tools: list[str], forced: str, history: History, earlier: Sequence[str]
    ) -> list[str]:
        recent = [name for name in history.known_tools if name in self.toolbox.contracts]
        wanted = {
            *self.toolbox.search(history.request.text, tools),
            *discussed_tools(history, lambda text: self.toolbox.search(text, tools)),
            *recent[-2 * RELEVANT :],
            forced,
        }
        if wanted.intersection(tools) <= {*earlier}:  # a change would cost the provider's cache
            wanted = {*earlier}
        return [name for name in tools if name in wanted]

    def tokens(self, tools: Sequence[str]) -> int:
        return sum(self.toolbox.tokens.get(name, 0) for name in tools)
