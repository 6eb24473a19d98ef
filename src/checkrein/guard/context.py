"""What judging and running the calls of one task needs, and what a call gives back."""

import logging
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from checkrein.errors import StorageError, ToolError, UsageError
from checkrein.guard.config import GuardConfig
from checkrein.guard.origins import Origins
from checkrein.guard.request import RunHandle, RunRequest
from checkrein.guard.verdicts import Call, Judged, Verdict, dump
from checkrein.redaction import Redactor
from checkrein.runtime.concurrency import KeyedLock
from checkrein.runtime.digests import digest
from checkrein.runtime.langgraph import tool_runtimes
from checkrein.runtime.timing import Deadline
from checkrein.state import journal, tasks
from checkrein.state.budget import Budget, Stopped
from checkrein.state.calls import CallRow, Occasion
from checkrein.state.history import History, is_request
from checkrein.state.lease import Lease
from checkrein.state.origins import OriginIndex
from checkrein.state.principal import Principal
from checkrein.state.store import TaskStore
from checkrein.state.tasks import TaskInfo
from checkrein.state.threads import Thread, lock_thread, note_roles
from checkrein.tools.arguments import Values
from checkrein.tools.declaration.context import ToolContext
from checkrein.tools.declaration.contract import Contract
from checkrein.tools.limits import Limit
from checkrein.tools.values import is_empty

log = logging.getLogger("checkrein.tools")


@dataclass(frozen=True)
class Delegation:
    """The call by which a sub-agent was given its task."""

    context: "CallContext"  # of the parent
    tool: str
    ticket: str
    step: int
    call_id: str


@dataclass(frozen=True)
class HostView:
    """What the model has before it in the user's own graph, which may have lost or cut messages."""

    history: Callable[[], History]
    line: Sequence[Sequence[str]]  # each graph's checkpoint and task, from the outermost one down
    reply: str  # equal for calls that certainly know of each other
    name: str = ""  # the program's own id for the request. Another id says that it is new
    repeated: set[str] = field(default_factory=set)  # actions that this run has asked for again

    @property
    def occasion(self) -> Occasion:
        said = [each.content for each in self.history().messages if is_request(each)]
        words = digest(said) if said else self.reply
        return Occasion(words=words, line=self.line, reply=self.reply, name=self.name)


@dataclass(frozen=True, kw_only=True)
class CallContext:
    """One task, as one run works on its calls."""

    config: GuardConfig
    request: RunRequest
    handle: RunHandle
    store: TaskStore
    budget: Budget
    limits: Mapping[str, Limit]
    origins: Origins
    lease: Lease | None  # shows other processes that this one lives; a write needs it
    above: tuple[Delegation, ...] = ()  # outermost first
    writing: KeyedLock | None = None  # set when several agents or branches share the task
    runtime: Callable[[str], Any] | None = None  # makes LangGraph's `ToolRuntime` for a call's id
    view: HostView | None = None  # None where the messages are ours, and so complete
    dropped_actions: Callable[[], Collection[str]] = tuple  # those that have left the window
    # The arguments that this run has validated and not yet used, by call id and fingerprint.
    validated: dict[tuple[str, str | None], Values] = field(default_factory=dict)

    @property
    def principal(self) -> Principal:
        return self.request.principal

    @property
    def contracts(self) -> Mapping[str, Contract]:
        return self.config.toolbox.contracts

    @property
    def root(self) -> TaskStore:
        """The task that the host started. Its sub-agents' actions belong to it too."""
        return self.above[0].context.store if self.above else self.store

    def root_step(self, step: int) -> int:
        return self.above[0].step if self.above else step

    def for_tool(self, deadline: Deadline, **more: Any) -> ToolContext:
        ids: Any = {"thread_id": self.store.thread, "task_id": self.store.id} | more
        deps = self.request.deps
        return ToolContext(principal=self.principal, deps=deps, deadline=deadline.at, **ids)

    def seeing(self, state: Callable[[], Any], config: Any = None) -> "CallContext":
        """Return this context for tools that ask for the graph's state, store or runtime."""
        if not self.config.toolbox.injects:
            return self
        parent = self.above[-1].context.runtime if self.above else None
        outer = parent("") if parent else None
        return replace(self, runtime=tool_runtimes(state, self.request.deps, outer, config))

    def new_row(self, verdict: Judged, step: int) -> CallRow:
        """Return the row that a call gets when it is first stored."""
        return CallRow(
            id=verdict.ticket(self.store.id),
            thread=self.store.thread,
            task=self.root.id,
            step=self.root_step(step),
            own_task=self.store.id,
            own_step=step,
            tool=verdict.call.tool,
            effect="write" if verdict.intent else "read",
            fingerprint=verdict.fingerprint or "",
            principal=self.principal,
            args=verdict.shown,
            verdict=dump(verdict),
            call_id=self.above[0].call_id if self.above else verdict.call.id,
            request=verdict.call.request,
            via=[[each.tool, each.ticket] for each in self.above],
            once=verdict.intent.once if verdict.intent else None,
            occasion=self.view.occasion if self.view and verdict.intent else None,
        )

    async def report(self, what: str, error: BaseException) -> None:
        """Log an exception as redacted text. With `exc_info`, handlers would get it unredacted."""

        def write() -> None:
            text = self.store.redact("".join(traceback.format_exception(error))[-20_000:])
            log.warning("%s failed in task %s:\n%s", what, self.store.id, text.rstrip())

        await self.store.run(write)


def open_context(
    config: GuardConfig,
    request: RunRequest,
    handle: RunHandle,
    task: TaskInfo,
    fresh: Thread | None = None,
    *,
    above: tuple[Delegation, ...] = (),
    redact: Redactor | None = None,
    hears_user: bool = True,
) -> CallContext:
    """Start the clock of a stored task, and build its context. It uses the database.

    `fresh` is its thread's row, if the task has only just been created.
    """
    database, toolbox = config.database, config.toolbox
    parent = above[-1].context if above else None
    budget = task.overrides.budget or config.budget
    store = TaskStore(
        database,
        task,
        budget,
        redact=parent.store.redact if parent else redact or config.redactor(),
        listener=config.listener,
        lease=handle.lease,
        parent=parent.store if parent else None,
        last_tried_step=-1 if fresh else journal.last_step(database, task.id),
        shared=fresh or lock_thread(database, task.thread_id),
    )
    if not fresh:
        request = _without_lost_roles(request, handle, store)
    if parent:
        own = {"config": config, "request": request, "handle": handle, "store": store}
        more: Any = own | {"budget": budget, "above": above, "runtime": None, "validated": {}}
        return replace(parent, **more)
    return CallContext(
        config=config,
        request=request,
        handle=handle,
        store=store,
        budget=budget,
        limits={
            f"task:{task.id}": config.task_limit,
            f"principal:{request.principal.key}": config.principal_limit,
        },
        origins=Origins(
            OriginIndex(database, task.thread_id),
            toolbox.all_sensitive,
            tracked=bool(toolbox.targets or toolbox.all_sensitive or toolbox.sub_agents),
            hears_user=hears_user,
        ),
        lease=handle.lease,
        writing=KeyedLock() if toolbox.sub_agents else None,
    )


def _without_lost_roles(request: RunRequest, handle: RunHandle, store: TaskStore) -> RunRequest:
    """Take away the task's roles that its user has since been seen without."""
    task, given, known = store.task, request.principal, store.shared.roles
    if known is None or given.key != task.principal.key or task.parent:
        return request
    newly_lost = known.intersection(task.principal.roles).difference(given.roles)
    if newly_lost and handle.has_caller:
        note_roles(store.database, store.thread, known - newly_lost)
    lost = {*task.principal.roles} - known
    return replace(request, principal=replace(given, roles={*given.roles} - lost))


def context_of(root: CallContext, row: CallRow) -> CallContext | None:
    """Return the context of the agent that asked for a call, or None if that agent is gone.

    `root` is that of the call's root task. It uses the database.
    """
    line, context = list[TaskInfo](), root
    while len(line) < len(row.via):
        line.insert(0, stored_task(root.config, str(line[0].parent) if line else row.own_task))
    for (tool, ticket), task in zip(row.via, line, strict=True):
        if not (sub_agent := context.config.toolbox.sub_agents.get(tool)):
            return None
        above = (*context.above, Delegation(context, tool, ticket, row.step, row.call_id))
        config = sub_agent.under(context.config)
        context = open_context(config, root.request, root.handle, task, above=above)
    return context


def stored_task(config: GuardConfig, task: str) -> TaskInfo:
    if found := tasks.get(config.database, task):
        return found
    raise StorageError(f"Task {task} was deleted while it was in use.")


def check_deps(task: TaskInfo, request: RunRequest) -> None:
    """Refuse to go on without `deps`, since the task's hooks would then turn its calls down."""
    if task.has_deps and request.deps is None:
        raise UsageError(
            f"The task in thread {task.thread_id!r} was started with deps, and this call has "
            "none, so nothing was changed. Pass deps again, or deps_for to a server. "
            "On the command line, use --deps."
        )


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
    owed: str = ""  # the id of an approved call that was held up, and may yet run with no model
    settled: str = ""  # the action, when its result rests on a settlement that may be corrected
    later: str | None = None  # the kind of `Later` that the tool returned
    answers: list[Any] = field(default_factory=list)  # to the tool's interrupts so far
    gist: str = ""  # equal for two results from which the same is learnt
    was_question: bool = False  # the tool has asked a person something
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
    context: CallContext
    outcome: Outcome

    @property
    def call(self) -> Call:
        return self.verdict.call

    @property
    def ticket(self) -> str:
        return self.verdict.ticket(self.context.store.id)
