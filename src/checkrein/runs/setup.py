"""An agent's settings, checked once and shared by all of its runs."""

import threading
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce
from itertools import chain
from typing import Any, get_args

from langgraph.store.base import BaseStore
from pydantic import BaseModel

from checkrein.context.policy import ContextPolicy, TaskContract
from checkrein.errors import UsageError
from checkrein.models.fallbacks import FallbackChain
from checkrein.models.request import ModelBackend
from checkrein.models.spending import Caps, checked_caps
from checkrein.redaction import Redactor
from checkrein.runtime.digests import digest
from checkrein.runtime.settings import (
    COUNT,
    FLAG,
    NONE,
    TEXT,
    check_settings,
    function_of,
    instance_of,
)
from checkrein.state.budget import Budget
from checkrein.state.database import Database
from checkrein.state.journal import Listener
from checkrein.state.ledger import Action
from checkrein.state.principal import Principal
from checkrein.tools.declaration import control
from checkrein.tools.declaration.declare import Target
from checkrein.tools.execution.world import RealWorld, World
from checkrein.tools.gates import Writes
from checkrein.tools.limits import Limit
from checkrein.tools.toolbox import Toolbox
from checkrein.tools.values.paging import SMALL_PAGE
from checkrein.trace.records import announce

CAPACITY = 1_000
ToolChoice = str | Sequence[str]
Instructions = str | Callable[[Principal, Any], str | Awaitable[str]]
INSTRUCTIONS = TEXT | function_of("principal", "deps")
_KINDS = {
    "name": TEXT,
    "unattended": FLAG,
    "instructions": INSTRUCTIONS,
    "on_pending": function_of("action") | NONE,
    "chat_ui": FLAG,
    "store": instance_of(BaseStore) | NONE,
    "budget": instance_of(Budget),
    "window": COUNT,
    "capacity": COUNT,
    "principal": instance_of(Principal),
    "task_limit": instance_of(Limit),
    "principal_limit": instance_of(Limit),
    "redact": function_of("text") | NONE,
}


@dataclass(frozen=True, kw_only=True, eq=False)
class Setup:
    lineup: FallbackChain
    toolbox: Toolbox
    name: str
    instructions: Instructions
    budget: Budget
    caps: Caps
    window: int
    writes: Writes
    tool_choice: ToolChoice
    principal: Principal
    task_limit: Limit
    principal_limit: Limit
    context: ContextPolicy
    contract: TaskContract
    redact: Callable[[str], str] | None
    unattended: bool
    on_pending: Callable[[Action], object] | None
    store: BaseStore | None  # LangGraph's, for tools that ask for it
    chat_ui: bool
    page: int = SMALL_PAGE
    capacity: int = CAPACITY

    # The ways out of the program. Replay and evaluation make a copy with others in their place.
    open_database: Callable[[], Database]
    asker: ModelBackend
    world: World = field(default_factory=RealWorld)
    listener: Listener = field(default_factory=lambda: announce)

    loaded: threading.Event = field(default_factory=threading.Event)  # the model is ready
    drivers: dict[object, Any] = field(default_factory=dict, init=False)  # of its sub-agents

    def __post_init__(self) -> None:
        check_settings("Agent", vars(self), **_KINDS)
        self.checked_choice(None)
        self._check_names("prefer", self.contract.prefer)
        if self.budget.cost is not None:
            self.lineup.require_prices()
        if callable(self.caps):
            check_settings("Agent", vars(self), caps=function_of("principal"))
        else:
            checked_caps(self.caps, self.lineup)

    @cached_property
    def database(self) -> Database:
        return self.open_database()

    @cached_property
    def schemas(self) -> dict[str, Any]:
        return {name: each.arguments.schema for name, each in self.toolbox.contracts.items()}

    @property
    def standing(self) -> str:
        """The instructions that are the same for every task."""
        return self.instructions if isinstance(self.instructions, str) else ""

    def redactor(self) -> Redactor:
        """Sub-agents share their parent's, since a secret passes between them in free text."""
        hooks = self._redacting()
        chained = partial(reduce, lambda text, hook: hook(text), hooks)
        return Redactor(self.toolbox.sensitive, chained if hooks else None)

    def _redacting(self) -> list[Callable[[str], str]]:
        below = (each.setup._redacting() for each in self.toolbox.sub_agents.values())
        return [*filter(None, [self.redact]), *chain(*below)]

    def load_model(self) -> None:
        """The embedded model may take minutes to fetch, and that is no task's time."""
        self.lineup.load()
        self.loaded.set()

    def checked_choice(self, choice: ToolChoice | None) -> str | list[str]:
        """A run's `tool_choice`, or else the agent's."""
        choice = self.tool_choice if choice is None else choice
        if choice in ("auto", "required", "none"):
            return str(choice)
        self._check_names("tool_choice", [choice] if isinstance(choice, str) else choice)
        return choice if isinstance(choice, str) else list(choice)

    def _check_names(self, option: str, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.toolbox.contracts:
                raise UsageError(f"{option} names {name!r}, which is not one of the agent's tools.")

    @cached_property
    def pinned(self) -> dict[str, Any]:
        """What a trace must name for a later run to be compared with it."""
        return {
            "model": self.lineup.described[0],
            "prompt": digest([self.standing, vars(self.contract)])[:12],
            "tools": {name: each.hash for name, each in self.toolbox.contracts.items()},
            "budget": vars(self.budget),
            "window": self.window,
            "page": self.page,
            "writes": self.writes,
            "tool_choice": self.checked_choice(None),
        }


def fill_toolbox(
    tools: Iterable[Target], writes: Writes, output: Any, pins: bool, contract: TaskContract
) -> Toolbox:
    """The user's tools, and those of the program's own that the settings call for."""
    if writes not in get_args(Writes):
        raise UsageError(f"writes is one of {get_args(Writes)}, not {writes!r}.")
    if output and not (isinstance(output, type) and BaseModel in output.__mro__[1:]):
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
