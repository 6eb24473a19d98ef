"""The facade."""

import os
import secrets
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Generic, Self, TypedDict, Unpack

from langchain_core.language_models import BaseChatModel
from langchain_core.tools import BaseTool

from checkrein import driver
from checkrein.errors import ToolError, UsageError
from checkrein.events import Event
from checkrein.graph.evidence import pin
from checkrein.graph.options import ContextPolicy, TaskContract
from checkrein.graph.pausing import decisions_from
from checkrein.graph.run import Run
from checkrein.graph.setup import Setup, ToolChoice
from checkrein.graph.wiring import Graph, build_graph, with_storage
from checkrein.models.lineup import Lineup
from checkrein.models.prices import Price
from checkrein.result import OutputT, Result
from checkrein.state.budget import Budget
from checkrein.state.principal import ANONYMOUS, Principal
from checkrein.storage import Storage
from checkrein.streaming import Work, astreamed, awaited, streamed
from checkrein.tools.arguments import digest
from checkrein.tools.declare import Target
from checkrein.tools.gates import Writes
from checkrein.tools.limits import Limit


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
    ) -> None:
        if callable(tools) or isinstance(tools, BaseTool) or isinstance(fallback_models, str):
            raise UsageError("tools and fallback_models are lists. Put a single one in [].")
        tools = list(tools or ())
        self._given = {name: value for name, value in locals().items() if name != "self"}
        lineup = Lineup([model, *fallback_models], timeout=model_timeout, prices=prices or {})
        self._setup = Setup(
            lineup=lineup,
            tools=tools,
            instructions=instructions,
            output=output,
            budget=budget or Budget(),
            window=lineup.window if window is None else window,
            writes=writes,
            tool_choice=tool_choice,
            principal=principal or ANONYMOUS,
            model_timeout=model_timeout,
            prices=prices or {},
            task_limit=task_limit or Limit(concurrency=32),
            principal_limit=principal_limit or Limit(),
            context=context or ContextPolicy(),
            contract=contract or TaskContract(),
            redact=redact,
            open_database=lambda: self.storage._database,
        )
        #: The graph with no checkpointer, for a LangGraph server, which brings its own.
        self.server_graph = build_graph(self._setup)
        self._graph = with_storage(self.server_graph, self._setup)
        #: A plain compiled graph. It has a checkpointer if the agent was given a `storage`.
        self.graph: Graph = self.server_graph if storage is None else self._graph

    @cached_property
    def storage(self) -> Storage:
        given = self._given["storage"]
        return given if isinstance(given, Storage) else Storage(given)

    def replace(self, **changes: Any) -> "Agent[Any]":
        """A new agent with some of this one's arguments changed."""
        return Agent(**self._given | changes)

    def run(self, task: str, **options: Unpack[RunOptions]) -> Result[OutputT]:
        """Run one task to its stop."""
        return self._start(task, **options)[1]()

    async def arun(self, task: str, **options: Unpack[RunOptions]) -> Result[OutputT]:
        return await awaited(*self._start(task, **options))

    def stream(self, task: str, **options: Unpack[RunOptions]) -> Iterator[Event]:
        """Run one task and yield its events. Closing the iterator cancels the run."""
        return streamed(*self._start(task, **options))

    def astream(self, task: str, **options: Unpack[RunOptions]) -> AsyncIterator[Event]:
        return astreamed(*self._start(task, **options))

    def resume(self, thread_id: str, **options: Unpack[ResumeOptions]) -> Result[OutputT]:
        """Go on after a pause, a crash, a halt or a settled action."""
        return self._resume(thread_id, **options)[1]()

    async def aresume(self, thread_id: str, **options: Unpack[ResumeOptions]) -> Result[OutputT]:
        return await awaited(*self._resume(thread_id, **options))

    def stream_resume(self, thread_id: str, **options: Unpack[ResumeOptions]) -> Iterator[Event]:
        return streamed(*self._resume(thread_id, **options))

    def astream_resume(
        self, thread_id: str, **options: Unpack[ResumeOptions]
    ) -> AsyncIterator[Event]:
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
        run = self._run(thread_id, principal)
        history = run.history(driver.snapshot(self._graph, run).values["messages"])
        note = {"finding": finding, "quotation": quotation, "source": source}
        try:
            pin(note, history, self._setup, str(run.thread_id))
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
    ) -> tuple[Run, Work]:
        if not isinstance(task, str) or not task.strip():
            raise UsageError(
                "The task is empty or is no text. Say in words what the agent should do."
            )
        if request_id is not None and not (
            isinstance(request_id, str) and 0 < len(request_id) <= 256 and request_id.isprintable()
        ):
            raise UsageError("A request id is a string of 1 to 256 printable characters.")
        run = self._run(secrets.token_hex(8) if thread_id is None else thread_id, principal)
        if request_id and thread_id is None:
            run.thread_id = digest([run.principal.key, request_id])[:24]
        run.choice = tool_choice
        text = task.encode(errors="replace").decode()
        return run, partial(driver.start, self._graph, run, text, request_id)

    def _resume(
        self,
        thread_id: str,
        approve: Iterable[str] = (),
        reject: Mapping[str, str] | Iterable[str] = (),
        edit: Mapping[str, Mapping[str, Any]] | None = None,
        approver: str | None = None,
        principal: Principal | None = None,
    ) -> tuple[Run, Work]:
        run = self._run(thread_id, principal)
        given = decisions_from(approve, reject, edit or {}, approver)
        return run, partial(driver.resume, self._graph, run, given)

    def _run(self, thread_id: str, principal: Principal | None) -> Run:
        if not isinstance(principal, Principal | None):
            raise UsageError(f"principal is a checkrein.Principal, not {principal!r}.")
        if not 0 < len(thread_id := str(thread_id)) <= 256 or not thread_id.isprintable():
            raise UsageError("A thread id is 1 to 256 printable characters.")
        return Run(self._setup, principal or self._setup.principal, thread_id)
