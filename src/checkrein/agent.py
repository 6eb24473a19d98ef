"""The facade."""

import os
import secrets
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Generic, Self, TypedDict, Unpack

from langchain_core.language_models import BaseChatModel
from langchain_core.tools import BaseTool

from checkrein.concurrency import run_at_home
from checkrein.context.evidence import pin
from checkrein.context.policy import ContextPolicy, TaskContract
from checkrein.digests import digest
from checkrein.driver import Driver
from checkrein.errors import ToolError, UsageError
from checkrein.events import EventOf, OutputT
from checkrein.models.lineup import Lineup
from checkrein.models.prices import Price
from checkrein.result import Result
from checkrein.run import Caller
from checkrein.setup import Setup, ToolChoice, fill_toolbox
from checkrein.state.budget import Budget
from checkrein.state.principal import ANONYMOUS, Principal
from checkrein.storage import Storage
from checkrein.streaming import Work, astreamed, awaited, streamed
from checkrein.tools.approval import decisions_from
from checkrein.tools.declare import Target
from checkrein.tools.gates import Writes
from checkrein.tools.limits import Limit
from checkrein.tools.settings import PERIOD, Kind, check_settings, instance_of

_KINDS = {
    "model_timeout": PERIOD,
    "prices": Kind(
        "a Price for each model's name",
        lambda v: isinstance(v, Mapping) and all(isinstance(p, Price) for p in v.values()),
    ),
    "context": instance_of(ContextPolicy),
    "contract": instance_of(TaskContract),
}


class RunOptions(TypedDict, total=False):
    thread_id: str | None
    principal: Principal | None
    tool_choice: ToolChoice | None
    request_id: str | None  # a request that is delivered again continues its first task


class ResumeOptions(TypedDict, total=False):
    approve: Iterable[str]
    reject: Mapping[str, str] | Iterable[str]  # a reason by action id, or just ids
    edit: Mapping[str, Mapping[str, Any]]  # new arguments by action id
    approver: str | None
    principal: Principal | None


class Agent(Generic[OutputT]):
    """A model, its tools and their limits. One agent serves any number of threads at once."""

    def __init__(
        self,
        model: str | BaseChatModel,
        tools: Iterable[Target] = (),
        *,
        instructions: str = "",
        output: type[OutputT] | None = None,
        budget: Budget | None = None,
        window: int | None = None,
        writes: Writes = "off",
        storage: str | os.PathLike[str] | Storage | None = None,
        tool_choice: ToolChoice = "auto",
        principal: Principal | None = None,
        fallback_models: Sequence[str | BaseChatModel] = (),
        model_timeout: float = 180,
        prices: Mapping[str, Price] | None = None,
        task_limit: Limit | None = None,
        principal_limit: Limit | None = None,
        context: ContextPolicy | None = None,
        contract: TaskContract | None = None,
        redact: Callable[[str], str] | None = None,
        provider_tools: Sequence[dict[str, Any]] = (),
    ) -> None:
        if callable(tools) or isinstance(tools, BaseTool) or isinstance(fallback_models, str):
            raise UsageError("tools and fallback_models are lists. Put a single one in [].")
        tools = list(tools or ())
        self._given = {name: value for name, value in locals().items() if name != "self"}
        context, contract, prices = (
            context or ContextPolicy(),
            contract or TaskContract(),
            prices or {},
        )
        check_settings("Agent", locals(), **_KINDS)
        lineup = Lineup(
            [model, *fallback_models],
            timeout=model_timeout,
            prices=prices,
            provider_tools=provider_tools,
        )
        self._setup = Setup(
            lineup=lineup,
            toolbox=fill_toolbox(tools, writes, output, context.pins, contract),
            instructions=instructions,
            budget=budget or Budget(),
            window=lineup.window if window is None else window,
            writes=writes,
            tool_choice=tool_choice,
            principal=principal or ANONYMOUS,
            task_limit=task_limit or Limit(concurrency=32),
            principal_limit=principal_limit or Limit(),
            context=context,
            contract=contract,
            redact=redact,
            open_database=lambda: self.storage._database,  # late, so a mistake creates no file
            asker=lineup,
        )
        self._driver = Driver(self._setup)
        #: The graph with no checkpointer, for a LangGraph server, which brings its own.
        self.server_graph = self._driver.server_graph
        #: A plain compiled graph. It has a checkpointer if the agent was given a `storage`.
        self.graph = self.server_graph if storage is None else self._driver.graph

    @cached_property
    def storage(self) -> Storage:
        given = self._given["storage"]
        return given if isinstance(given, Storage) else Storage(given)

    def replace(self, **changes: Any) -> "Agent[Any]":
        """A new agent with some of this one's arguments changed."""
        return Agent(**self._given | changes)

    def run(self, task: str, **options: Unpack[RunOptions]) -> Result[OutputT]:
        """Run one task to its stop."""
        return run_at_home(self._start(task, **options)[1]())

    async def arun(self, task: str, **options: Unpack[RunOptions]) -> Result[OutputT]:
        return await awaited(*self._start(task, **options))

    def stream(self, task: str, **options: Unpack[RunOptions]) -> Iterator[EventOf[OutputT]]:
        """Run one task and yield its events. Closing the iterator cancels the run."""
        return streamed(*self._start(task, **options))

    def astream(self, task: str, **options: Unpack[RunOptions]) -> AsyncIterator[EventOf[OutputT]]:
        return astreamed(*self._start(task, **options))

    def resume(self, thread_id: str, **options: Unpack[ResumeOptions]) -> Result[OutputT]:
        """Go on after a pause, a crash, a halt or a settled action."""
        return run_at_home(self._resume(thread_id, **options)[1]())

    async def aresume(self, thread_id: str, **options: Unpack[ResumeOptions]) -> Result[OutputT]:
        return await awaited(*self._resume(thread_id, **options))

    def stream_resume(
        self, thread_id: str, **options: Unpack[ResumeOptions]
    ) -> Iterator[EventOf[OutputT]]:
        return streamed(*self._resume(thread_id, **options))

    def astream_resume(
        self, thread_id: str, **options: Unpack[ResumeOptions]
    ) -> AsyncIterator[EventOf[OutputT]]:
        return astreamed(*self._resume(thread_id, **options))

    def pin(
        self,
        thread_id: str,
        finding: str,
        *,
        quotation: str,
        source: str,
        principal: Principal | None = None,
    ) -> None:
        """Keep a finding in every later request of the thread, with the words that support it."""
        caller, setup = self._caller(thread_id, principal), self._setup
        history = caller.history(self._driver.snapshot(caller).values["messages"])
        note = {"finding": finding, "quotation": quotation, "source": source}
        try:
            pin(note, history, setup.database, str(caller.thread_id), setup.window)
        except ToolError as error:
            raise UsageError(f"The finding was not pinned: {error.message}") from None

    def close(self) -> None:
        """Close the storage, unless it was passed in open."""
        if self.storage is not self._given["storage"]:
            self.storage.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(
        self,
        task: str,
        thread_id: str | None = None,
        principal: Principal | None = None,
        tool_choice: ToolChoice | None = None,
        request_id: str | None = None,
    ) -> tuple[Caller, Work]:
        if not isinstance(task, str) or not task.strip():
            raise UsageError(
                "The task is empty or is no text. Say in words what the agent should do."
            )
        if request_id is not None and not (
            isinstance(request_id, str) and 0 < len(request_id) <= 256 and request_id.isprintable()
        ):
            raise UsageError("A request id is a string of 1 to 256 printable characters.")
        caller = self._caller(secrets.token_hex(8) if thread_id is None else thread_id, principal)
        if request_id and thread_id is None:
            caller.thread_id = digest([caller.principal.key, request_id])[:24]
        caller.choice = tool_choice
        text = task.encode(errors="replace").decode()
        return caller, partial(self._driver.start, caller, text, request_id)

    def _resume(
        self,
        thread_id: str,
        approve: Iterable[str] = (),
        reject: Mapping[str, str] | Iterable[str] = (),
        edit: Mapping[str, Mapping[str, Any]] | None = None,
        approver: str | None = None,
        principal: Principal | None = None,
    ) -> tuple[Caller, Work]:
        caller = self._caller(thread_id, principal)
        given = decisions_from(approve, reject, edit or {}, approver)
        return caller, partial(self._driver.resume, caller, given)

    def _caller(self, thread_id: str, principal: Principal | None) -> Caller:
        if not isinstance(principal, Principal | None):
            raise UsageError(f"principal is a checkrein.Principal, not {principal!r}.")
        if not 0 < len(thread_id := str(thread_id)) <= 256 or not thread_id.isprintable():
            raise UsageError("A thread id is 1 to 256 printable characters.")
        return Caller(self._setup, principal or self._setup.principal, thread_id)
