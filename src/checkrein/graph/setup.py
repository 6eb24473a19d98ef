"""An agent's settings, checked once and shared by all of its runs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_args

from langchain_core.language_models import BaseChatModel
from pydantic import BaseModel

from checkrein.errors import UsageError
from checkrein.graph.options import ContextPolicy, TaskContract
from checkrein.models.lineup import Lineup
from checkrein.models.names import describe_model
from checkrein.models.prices import ListPrice, Price, find_price
from checkrein.models.request import Asker
from checkrein.state.budget import Budget
from checkrein.state.database import Database
from checkrein.state.ledger import Action
from checkrein.state.principal import Principal
from checkrein.tools import control
from checkrein.tools.arguments import digest
from checkrein.tools.contract import Contract
from checkrein.tools.declare import Target
from checkrein.tools.gates import Writes
from checkrein.tools.limits import Limit
from checkrein.tools.reads import Reads
from checkrein.tools.scope import Outcome, Scope
from checkrein.tools.settings import (
    COUNT,
    NONE,
    PERIOD,
    TEXT,
    Kind,
    check_settings,
    function_of,
    instance_of,
)
from checkrein.tools.toolbox import Toolbox
from checkrein.tools.writes import Write

ToolChoice = str | Sequence[str]
_KINDS = {
    "instructions": TEXT,
    "budget": instance_of(Budget),
    "window": COUNT,
    "principal": instance_of(Principal),
    "model_timeout": PERIOD,
    "prices": Kind(
        "a Price for each model's name",
        lambda v: isinstance(v, Mapping) and all(isinstance(p, Price) for p in v.values()),
    ),
    "task_limit": instance_of(Limit),
    "principal_limit": instance_of(Limit),
    "context": instance_of(ContextPolicy),
    "contract": instance_of(TaskContract),
    "redact": function_of("text") | NONE,
}


@dataclass(kw_only=True, eq=False)
class Setup:
    lineup: Lineup
    tools: Iterable[Target]
    instructions: str
    output: Any
    budget: Budget
    window: int
    writes: Writes
    tool_choice: ToolChoice
    principal: Principal
    model_timeout: float
    prices: Mapping[str, Price]
    task_limit: Limit
    principal_limit: Limit
    context: ContextPolicy
    contract: TaskContract
    redact: Callable[[str], str] | None
    open_database: Callable[[], Database]

    def __post_init__(self) -> None:
        if self.writes not in get_args(Writes):
            raise UsageError(f"writes is one of {get_args(Writes)}, not {self.writes!r}.")
        if self.output and not (
            isinstance(self.output, type) and issubclass(self.output, BaseModel)
        ):
            raise UsageError(f"output is a pydantic model class, not {self.output!r}.")
        check_settings("Agent", vars(self), **_KINDS)
        own = {
            control.PIN_FINDING: self.context.pins,
            control.REFUSE: self.contract.on_empty == "refuse" or self.contract.cite,
            control.HAND_OFF: self.contract.on_empty == "handoff",
        } | ({control.final_answer(self.output): True} if self.output else {})
        self.models = self.lineup.models
        self.toolbox = Toolbox(self.tools, self.writes, [c for c, used in own.items() if used])
        self.schemas = {name: c.arguments.schema for name, c in self.toolbox.contracts.items()}
        self.checked_choice(self.tool_choice)
        self._check_names("prefer", self.contract.prefer)
        # The three ways to the outside world. Replay puts a recording in their place.
        self.asker: Asker = self.lineup
        self.reads = Reads()
        self.write: Callable[[Action, Contract, Scope, Outcome], Write] = Write
        if self.budget.cost is not None:
            self.lineup.require_prices()
        self.database = self.open_database()  # last, so that a mistake above creates no file

    def price(self, model: BaseChatModel) -> Price | ListPrice | None:
        return find_price(describe_model(model), self.prices)

    def checked_choice(self, choice: ToolChoice) -> str | list[str]:
        if choice in ("auto", "required", "none"):
            return str(choice)
        self._check_names("tool_choice", [choice] if isinstance(choice, str) else choice)
        return choice if isinstance(choice, str) else list(choice)

    def _check_names(self, option: str, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.toolbox.contracts:
                raise UsageError(f"{option} names {name!r}, which is not one of the agent's tools.")

    def load_model(self) -> None:
        """The embedded model may take minutes to fetch, and that is no task's time."""
        self.lineup.load()

    @cached_property
    def pinned(self) -> dict[str, Any]:
        """What a trace must name for a later run to be compared with it."""
        contracts = self.toolbox.contracts
        return {
            "model": self.lineup.described[0],
            "prompt": digest([self.instructions, vars(self.contract)])[:12],
            "tools": {name: contracts[name].hash for name in contracts},
            "budget": vars(self.budget),
            "window": self.window,
            "writes": self.writes,
            "tool_choice": self.checked_choice(self.tool_choice),
        }
