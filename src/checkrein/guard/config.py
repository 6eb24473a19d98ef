"""A guard's settings, checked once and shared by all of its runs."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce
from typing import TYPE_CHECKING, Any, Protocol, cast, get_args

from checkrein.errors import UsageError
from checkrein.redaction import Redactor
from checkrein.runtime.settings import (
    COUNT,
    FLAG,
    NONE,
    TEXT,
    ZONE,
    check_settings,
    function_of,
    instance_of,
)
from checkrein.state.actions import Action
from checkrein.state.budget import Budget
from checkrein.state.caps import Caps
from checkrein.state.database import Database
from checkrein.state.journal import Listener
from checkrein.state.principal import Principal
from checkrein.state.schema import Facts
from checkrein.tools.limits import Limit
from checkrein.tools.toolbox import Toolbox, Writes
from checkrein.trace.records import announce

if TYPE_CHECKING:
    from langgraph.store.base import BaseStore

    from checkrein.guard.answers import AnswerCheck
    from checkrein.guard.context import CallContext, Job
    from checkrein.guard.verdicts import Call
    from checkrein.state.calls import CallRow
    from checkrein.tools.declaration.contract import Contract

CAPACITY = 1_000
TASK_LIMIT = Limit(concurrency=32)
_STORE = 'Pass storage="runs.db", or storage=":memory:" if that is meant.'
_KINDS = {
    "name": TEXT,
    "unattended": FLAG,
    "budget": instance_of(Budget),
    "capacity": COUNT,
    "timezone": ZONE | NONE,
    "principal": instance_of(Principal),
    "task_limit": instance_of(Limit),
    "principal_limit": instance_of(Limit),
    "redact": function_of("text") | NONE,
}


class ToolBackend(Protocol):
    """Where a call goes once nothing stands in its way. Replay and fault injection replace it.

    `read` and `write` give plain JSON values or a `Later`, or raise `ToolError` or `Stopped`.
    """

    def facts(self, call: "Call", found: Facts) -> Facts:
        """Return what the gates are to go by, given what the storage says about other calls."""

    async def read(self, job: "Job") -> Any: ...

    async def write(self, job: "Job", row: "CallRow") -> Any:
        """Claim the write, run it, and store its outcome."""

    async def reconcile(self, row: "CallRow", contract: "Contract", context: "CallContext") -> None:
        """Ask the tool's service what became of an unknown write, and store the answer."""


class SubAgent(Protocol):
    """An agent that is another's tool."""

    @property
    def toolbox(self) -> Toolbox: ...

    @property
    def redact(self) -> list[Callable[[str], str]]: ...

    def under(self, parent: "GuardConfig") -> "GuardConfig":
        """Return the settings with which it runs for this parent."""

    async def serve(self, job: "Job") -> Any:
        """Run one call to it, and return its answer."""


@dataclass(frozen=True, kw_only=True, eq=False)
class GuardConfig:
    owner: str  # what an error calls the object that was given these settings
    toolbox: Toolbox
    name: str
    writes: Writes
    budget: Budget
    principal: Principal
    task_limit: Limit
    principal_limit: Limit
    redact: Callable[[str], str] | None
    unattended: bool  # what outside content may have planted is refused, not asked about
    on_pending: Sequence[Callable[[Action], object]]
    is_temporary: bool  # no storage was named, so nothing outlives the process
    timezone: str | None = None  # of the periods of quotas
    # Tools that run elsewhere in the user's graph, and whose results no outsider can write.
    trusted: set[str] = field(default_factory=set)
    deps: Any = None  # for runs that are given none
    capacity: int = CAPACITY
    store: "BaseStore | None" = None  # LangGraph's, for tools that ask for it
    caps: Caps = ()  # they bind the models of sub-agents too
    # The outermost agent's `check_answer`. Its user reads the questions of sub-agents too.
    check_question: "AnswerCheck | None" = None
    versions: Mapping[str, Any] = field(default_factory=dict)  # of an agent's model and prompt

    # The ways out of the program. Replay and evaluation make a copy with others in their place.
    open_database: Callable[[], Database]
    backend: ToolBackend
    listener: Listener = field(default_factory=lambda: announce)
    scope: str = ""  # ends the names of quotas, `once_per` and users' limits. A trial has its own

    def __post_init__(self) -> None:
        check_settings(self.owner, vars(self), **_KINDS)
        for hook in self.on_pending:
            check_settings(self.owner, {"on_pending": hook}, on_pending=function_of("action"))

    @property
    def makes_writes(self) -> bool:
        return self.writes in ("ask", "allow") and bool(self.toolbox.changing)

    def warn_of_pause(self) -> None:
        if self.is_temporary:
            warnings.warn(
                f"A task pauses, but nothing outlives this process. {_STORE}", stacklevel=1
            )

    def check_request_id(self, request_id: str | None) -> None:
        if request_id and self.is_temporary and self.makes_writes:
            raise UsageError(
                "A request_id cannot keep a write from being repeated after a restart, or by "
                f"another process, unless it is stored. {_STORE}"
            )

    @cached_property
    def database(self) -> Database:
        return self.open_database()

    @property
    def snapshot(self) -> dict[str, Any]:
        """The versions and settings that a trace records as `pinned`, to compare runs by."""
        tools = self.toolbox.hashes
        return {**self.versions, "tools": tools, "budget": vars(self.budget), "writes": self.writes}

    @property
    def redacting(self) -> list[Callable[[str], str]]:
        """The user's masking functions, with those of all sub-agents."""
        below = [hook for each in self.toolbox.sub_agents.values() for hook in each.redact]
        return [*filter(None, [self.redact]), *below]

    def redactor(self) -> Redactor:
        """Make a run's redactor. Sub-agents share it, since a secret passes on in free text."""
        hooks = self.redacting
        chained = partial(reduce, lambda text, hook: hook(text), hooks)
        return Redactor(self.toolbox.sensitive, chained if hooks else None)


class _Unsaid(str):
    """The default of `writes`. It equals "off", and can be told from an "off" that was given."""


UNSAID = cast(Writes, _Unsaid("off"))


def warn_if_unsaid(writes: Writes, toolbox: Toolbox) -> None:
    if writes is UNSAID and toolbox.changing:
        warnings.warn(
            f"Tool {min(toolbox.changing)!r} writes, and is never offered, because writes are off "
            'by default. Pass writes="ask" or "allow", or writes="off" if that is meant.',
            stacklevel=3,
        )


def check_writes(writes: object) -> None:
    if writes not in get_args(Writes):
        raise UsageError(f"writes is one of {get_args(Writes)}, not {writes!r}.")
