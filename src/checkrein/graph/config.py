"""An agent's settings, checked once and shared by all of its runs."""

import threading
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from pydantic import BaseModel

from checkrein.context.policy import ContextPolicy, TaskContract
from checkrein.errors import UsageError
from checkrein.guard.answers import ANSWER_CHECK, AnswerCheck
from checkrein.guard.config import GuardConfig, check_writes
from checkrein.models.fallbacks import FallbackChain
from checkrein.models.request import ModelBackend
from checkrein.models.spending import checked_caps
from checkrein.runtime.digests import digest
from checkrein.runtime.settings import COUNT, FLAG, TEXT, check_settings, function_of
from checkrein.state.principal import Principal
from checkrein.tools.declaration import control
from checkrein.tools.declaration.declare import Target
from checkrein.tools.toolbox import Toolbox, Writes

ToolChoice = str | Sequence[str]
Instructions = str | Callable[[Principal, Any], str | Awaitable[str]]
INSTRUCTIONS = TEXT | function_of("principal", "deps")


@dataclass(frozen=True, kw_only=True, eq=False)
class AgentConfig:
    guard: GuardConfig
    models: FallbackChain
    backend: ModelBackend  # the models, unless replay has put a recording in their place
    instructions: Instructions
    window: int
    page: int
    tool_choice: ToolChoice
    context: ContextPolicy
    contract: TaskContract
    chat_ui: bool
    check_answer: AnswerCheck | None
    release: str
    loaded: threading.Event = field(default_factory=threading.Event)  # the model is ready

    def __post_init__(self) -> None:
        check_settings("Agent", vars(self), instructions=INSTRUCTIONS, chat_ui=FLAG, window=COUNT)
        check_settings("Agent", vars(self), check_answer=ANSWER_CHECK, release=TEXT)
        self._check_names("prefer", self.contract.prefer)
        if self.guard.budget.cost is not None:
            self.models.require_prices()
        if callable(self.guard.caps):
            check_settings("Agent", vars(self.guard), caps=function_of("principal"))
        else:
            checked_caps(self.guard.caps, self.models)
        versions = {
            "model": self.models.described[0],
            "prompt": digest([self.fixed_instructions, vars(self.contract)])[:12],
            "window": self.window,
            "page": self.page,
            "tool_choice": self.checked_choice(None),
            **({"release": self.release} if self.release else {}),
        }
        object.__setattr__(self, "guard", replace(self.guard, versions=versions))

    def with_guard(self, **changes: Any) -> Self:
        """Return a copy whose guard has some settings changed."""
        return replace(self, guard=replace(self.guard, **changes))

    @property
    def toolbox(self) -> Toolbox:
        return self.guard.toolbox

    @property
    def fixed_instructions(self) -> str:
        """The instructions that are the same for every task."""
        return self.instructions if isinstance(self.instructions, str) else ""

    def load_model(self) -> None:
        """Make the model ready. The embedded one may take minutes, and that is no task's time."""
        self.models.load()
        self.loaded.set()

    def checked_choice(self, choice: ToolChoice | None) -> str | list[str]:
        """Return a run's `tool_choice`, or else the agent's."""
        choice = self.tool_choice if choice is None else choice
        if choice in ("auto", "required", "none"):
            return str(choice)
        self._check_names("tool_choice", [choice] if isinstance(choice, str) else choice)
        return choice if isinstance(choice, str) else list(choice)

    def _check_names(self, option: str, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.toolbox.contracts:
                raise UsageError(f"{option} names {name!r}, which is not one of the agent's tools.")


def fill_toolbox(
    tools: Iterable[Target], writes: Writes, output: Any, pins: bool, contract: TaskContract
) -> Toolbox:
    """Return the user's tools, and those of the program's own that the settings call for."""
    check_writes(writes)
    if output and not (
        isinstance(output, type) and issubclass(output, BaseModel) and output is not BaseModel
    ):
        raise UsageError(
            f"output is a pydantic model class, not {output!r}. "
            "Use a subclass of pydantic.BaseModel, with a field for any other type."
        )
    own = {
        control.PIN_FINDING: pins,
        control.REFUSE: contract.on_empty == "refuse" or contract.cite,
        control.HAND_OFF: contract.on_empty == "handoff",
    } | ({control.final_answer(output): True} if output else {})
    return Toolbox(tools, writes, [each for each, used in own.items() if used])
