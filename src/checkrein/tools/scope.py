"""What executing a call needs from its run, and what it gives back."""

import asyncio
import logging
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from checkrein.errors import ToolError
from checkrein.runtime.concurrency import KeyedLock
from checkrein.runtime.timing import Deadline
from checkrein.state.budget import Budget, Stopped
from checkrein.state.ledger import Action
from checkrein.state.principal import Principal
from checkrein.state.store import TaskStore
from checkrein.tools.arguments import Values
from checkrein.tools.declaration.context import ToolContext
from checkrein.tools.declaration.contract import Contract
from checkrein.tools.limits import Limit
from checkrein.tools.origins import Origins
from checkrein.tools.values import is_empty
from checkrein.tools.verdicts import Call, Verdict

log = logging.getLogger("checkrein.tools")


@dataclass(frozen=True, kw_only=True)
class Scope:
    store: TaskStore
    principal: Principal
    budget: Budget
    limits: Mapping[str, Limit]
    loop: asyncio.AbstractEventLoop | None = None  # the caller's, on which async tools run
    deps: Any = None
    approver: Principal | None = None  # who decides, if the host has authenticated them
    on_pending: Callable[[Action], object] | None = None
    # LangChain's settings under which a tool's `interrupt()` gets these answers.
    answering: Callable[[Sequence[Any]], dict[str, Any]]

    origins: Origins
    unattended: bool = False  # what outside content may have planted is refused, not asked about
    delegate: Callable[["Job"], Awaitable[Any]]  # runs a call to a sub-agent
    runtime: Callable[[str], Any] | None = None  # makes LangGraph's `ToolRuntime` for a call's id
    above: tuple["Job", ...] = ()  # the calls by which this task was delegated, outermost first
    writing: KeyedLock | None = None  # set when several agents share the task

    @property
    def root(self) -> TaskStore:
        """Of the task that the host started. Actions and waits belong to it."""
        return self.above[0].scope.store if self.above else self.store

    def context(self, deadline: Deadline, **more: Any) -> ToolContext:
        ids: Any = {"thread_id": self.store.thread, "task_id": self.store.id} | more
        return ToolContext(principal=self.principal, deps=self.deps, deadline=deadline.at, **ids)

    async def report(self, what: str, error: BaseException) -> None:
        """Log the real exception. As text, because `exc_info` would reach handlers unredacted."""

        def write() -> None:
            text = self.store.journal.redact("".join(traceback.format_exception(error))[-20_000:])
            log.warning("%s failed in task %s:\n%s", what, self.store.id, text.rstrip())

        await self.store.run(write)


@dataclass
class Outcome:
    """How a call ended. It is filled in as the call goes on."""

    data: Any = None
    error: ToolError | None = None
    artifact: Any = None  # for the program, and not for the model
    notes: dict[str, Any] = field(default_factory=dict)  # shown to the model beside the result
    attempts: int = 0
    stopped: Stopped | None = None  # set when this call ends the task
    found: list[str] = field(default_factory=list)  # tools that it puts on offer
    served_by: Contract | None = None  # set when a tool was asked
    waiting: str = ""  # the call's ticket, when its result is not there yet
    later: str | None = None  # the kind of `Later` that the tool returned
    answers: list[Any] = field(default_factory=list)  # to the tool's interrupts so far
    wrote: bool = False  # it was a sub-agent, which may have changed something
    path: str = ""  # set when the data is a part of an earlier result

    @property
    def empty(self) -> bool:
        return self.error.code == "not_found" if self.error else is_empty(self.data)


@dataclass(frozen=True)
class Job:
    """A call that has passed the gates, on its way to its tool."""

    verdict: Verdict
    step: int
    contract: Contract
    values: Values
    scope: Scope
    outcome: Outcome

    @property
    def call(self) -> Call:
        return self.verdict.call

    @property
    def ticket(self) -> str:
        return self.verdict.ticket(self.scope.store.id)
