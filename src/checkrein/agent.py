"""The facade."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Annotated, Any, Generic, Self, Unpack, cast

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.tools import BaseTool, StructuredTool
from langgraph.store.base import BaseStore
from pydantic import Field

from checkrein.context.evidence import pin
from checkrein.context.policy import ContextPolicy, TaskContract
from checkrein.errors import ToolError, UsageError
from checkrein.events import EventOf, OutputT
from checkrein.facade.attach import follow
from checkrein.facade.delegation import SubAgent
from checkrein.facade.driver import Driver
from checkrein.facade.holders import cancel
from checkrein.facade.options import (
    CallOptions,
    ResumeOptions,
    RunOptions,
    Task,
    arguments_of,
    caller_of,
    check_keywords,
    message_id,
    opening_of,
)
from checkrein.facade.restart import DepsFor, recover
from checkrein.facade.streaming import Work, astreamed, awaited, launched, streamed
from checkrein.facade.transcript import conversation
from checkrein.models.fallbacks import FallbackChain
from checkrein.models.prices import Price
from checkrein.models.spending import Caps
from checkrein.result import Result
from checkrein.runs.opening import call_request
from checkrein.runs.run import Caller
from checkrein.runs.setup import CAPACITY, Instructions, Setup, ToolChoice, fill_toolbox
from checkrein.runtime.concurrency import on_agent_loop, run_sync
from checkrein.runtime.settings import COUNT, NONE, PERIOD, Kind, check_settings, instance_of
from checkrein.state.budget import Budget
from checkrein.state.caps import Spending
from checkrein.state.ledger import Action
from checkrein.state.principal import ANONYMOUS, Principal
from checkrein.state.records import Brief
from checkrein.storage import Storage
from checkrein.tools.approval import decisions_from
from checkrein.tools.declaration.declare import Target, tool
from checkrein.tools.gates import Writes
from checkrein.tools.limits import Limit
from checkrein.tools.values.paging import page_for

_TASK = "What to do, with all that it needs to know. It sees nothing else of this conversation."
_KINDS = {
    "model_timeout": PERIOD,
    "window": COUNT | NONE,
    "prices": Kind(
        "a Price for each model's name",
        lambda v: isinstance(v, Mapping) and all(isinstance(p, Price) for p in v.values()),
    ),
    "context": instance_of(ContextPolicy),
    "contract": instance_of(TaskContract),
}


class Agent(Generic[OutputT]):
    """A model with its tools and their limits. One agent can serve many threads at once.

    Each method that waits has an async form: `arun`, `astream`, `aresume`, `astream_resume`,
    `acall`, `astart`, `aaccept`, `aattach`, `acancel`, `arecover`, `ahistory` and `aspending`.

    Args:
        model: `"provider:name"`, `"local"`, or any LangChain chat model.
        tools: A tool that was not declared with `tool` counts as a write.
        instructions: The system prompt, or a function `(principal, deps)` that returns it.
        output: A pydantic model class that the answer must fit.
        budget: The limits of each task.
        window: The most tokens in one request. By default it follows the model, or is 32,000.
        writes: `"off"`, `"shadow"`, `"ask"` or `"allow"`.
        storage: A SQLite path, a `postgresql://` address or an open `Storage`. With `None`,
            nothing outlives the process.
        tool_choice: `"none"` forbids tools, and a list of names allows only those. `"required"`
            or one name forces the first call. With `output`, `"required"` holds at every step.
        principal: The principal of runs that name none.
        fallback_models: They are asked in order when the model fails.
        model_timeout: The seconds for which the model may send nothing.
        prices: A `Price` for each model's name, without its provider.
        task_limit: A limit on the attempts of one task. The default is 32 at once.
        principal_limit: A limit on the attempts of one principal.
        context: How the messages and tools of each request are chosen.
        contract: What an answer must be based on.
        redact: Your own masking of traces, from text to text. If it raises, all is masked.
        provider_tools: Tools that the provider runs itself, in the provider's format.
        name: Agents that share a storage need different names to recover only their own tasks.
        unattended: Refuse a call that outside content may have caused, and ask nobody.
        on_pending: It is called once with each new pending `Action`, and has 10 seconds.
        caps: A list of `SpendCap`, or a function of the principal that returns one.
        chat_ui: Make the graphs suit chat clients such as Agent Chat UI.
        store: A LangGraph store, for tools that ask for one.
        capacity: The most runs at once in this process. Ten times as many may wait.

    Attributes:
        graph: The compiled graph. With a `storage` it has a checkpointer and needs a `thread_id`.
        server_graph: The graph with no checkpointer, for a LangGraph server.
    """

    def __init__(
        self,
        model: str | BaseChatModel,
        tools: Iterable[Target] = (),
        *,
        instructions: Instructions = "",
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
        name: str = "",
        unattended: bool = False,
        on_pending: Callable[[Action], object] | None = None,
        caps: Caps = (),
        chat_ui: bool = False,
        store: BaseStore | None = None,
        capacity: int = CAPACITY,
    ) -> None:
        if callable(tools) or isinstance(tools, BaseTool) or isinstance(fallback_models, str):
            raise UsageError("tools and fallback_models are lists. Put a single one in [].")
        tools = list(tools or ())
        self._given = {key: value for key, value in locals().items() if key != "self"}
        context, contract, prices = (
            context or ContextPolicy(),
            contract or TaskContract(),
            prices or {},
        )
        check_settings("Agent", locals(), **_KINDS)
        lineup = FallbackChain(
            [model, *fallback_models],
            timeout=model_timeout,
            prices=prices,
            provider_tools=provider_tools,
        )
        window = lineup.window if window is None else window
        self._setup = Setup(
            lineup=lineup,
            toolbox=fill_toolbox(tools, writes, output, context.pins, contract),
            name=name,
            instructions=instructions,
            budget=budget or Budget(),
            caps=caps or (),
            window=window,
            page=page_for(window),
            capacity=capacity,
            writes=writes,
            tool_choice=tool_choice,
            principal=principal or ANONYMOUS,
            task_limit=task_limit or Limit(concurrency=32),
            principal_limit=principal_limit or Limit(),
            context=context,
            contract=contract,
            redact=redact,
            unattended=unattended,
            on_pending=on_pending,
            store=store,
            chat_ui=chat_ui,
            open_database=lambda: self.storage._database,  # late, so a mistake creates no file
            asker=lineup,
        )
        self._driver = Driver(self._setup)
        self.server_graph = self._driver.server_graph
        bare = self.server_graph.copy({"store": store}) if store else self.server_graph
        self.graph = bare if storage is None else self._driver.graph

    @cached_property
    def storage(self) -> Storage:
        """The `Storage` that holds this agent's threads."""
        given = self._given["storage"]
        return given if isinstance(given, Storage) else Storage(given)

    def replace(self, **changes: Any) -> "Agent[Any]":
        """Return a new agent with some arguments changed.

        To share a storage that is only in memory, also pass `storage=agent.storage`.
        """
        return Agent(**self._given | changes)

    def as_tool(self, *, name: str, description: str) -> StructuredTool:
        """Return this agent as a tool for another agent. Its one argument is `task`."""

        def delegate(task: Annotated[str, Field(pattern=r"\S", description=_TASK)]) -> str:
            raise UsageError(
                f"{name} is a sub-agent. Give it to a checkrein Agent or to checkrein.tool_node."
            )

        sensitive = self._setup.toolbox.sensitive
        made: Any = tool(
            delegate, effect="read", name=name, description=description, sensitive=sensitive
        )
        sub_agent = SubAgent(self._setup, self._given["budget"])
        made.contract = replace(made.contract, sub_agent=sub_agent)
        return cast(StructuredTool, made)

    def run(self, task: Task, **options: Unpack[RunOptions]) -> Result[OutputT]:
        """Run one task until it stops. `task` is a text, or a list of texts and attachments.

        Keyword Args:
            thread_id: The thread to start or continue: 1 to 256 printable characters.
            principal: The user for whom the task runs.
            request_id: If this id comes again, the first task continues or returns its result.
            deps: Any object, which tools get as `ctx.deps`. It is never stored.
            instructions: They are added to the agent's, and stored with the task.
            budget: It replaces the agent's, and is stored with the task.
            history: Earlier messages, for a new thread.
            tool_choice: It replaces the agent's.
            config: LangChain's `callbacks`, `tags`, `metadata`, `run_name`, `run_id` and
                `configurable`. It is never stored.
        """
        return run_sync(self._start(task, options)[1]())

    async def arun(self, task: Task, **options: Unpack[RunOptions]) -> Result[OutputT]:
        return await awaited(*self._start(task, options))

    def stream(self, task: Task, **options: Unpack[RunOptions]) -> Iterator[EventOf[OutputT]]:
        """Run one task as `run` does, and yield its events. Closing the iterator ends the run."""
        return streamed(*self._start(task, options))

    def astream(self, task: Task, **options: Unpack[RunOptions]) -> AsyncIterator[EventOf[OutputT]]:
        return astreamed(*self._start(task, options))

    def resume(self, thread_id: str, **options: Unpack[ResumeOptions]) -> Result[OutputT]:
        """Continue a task after a pause, a crash, a halt or a settled action.

        Give `principal`, `deps` and `config` again. Send decisions and results in separate calls.
        An old, repeated or malformed decision raises `CheckreinError` and changes nothing.

        Keyword Args:
            approve: The ids of actions to run.
            reject: A reason for each action id, or only the ids.
            edit: All the new arguments for each action id. They are checked, and then it runs.
            approver: Who decided. A tool with `approvers` needs a `Principal`, and not a name.
            results: A result or a `ToolError` for the id of each call that waits.
        """
        return run_sync(self._resume(thread_id, options)[1]())

    async def aresume(self, thread_id: str, **options: Unpack[ResumeOptions]) -> Result[OutputT]:
        return await awaited(*self._resume(thread_id, options))

    def stream_resume(
        self, thread_id: str, **options: Unpack[ResumeOptions]
    ) -> Iterator[EventOf[OutputT]]:
        """Continue a task as `resume` does, and yield its events."""
        return streamed(*self._resume(thread_id, options))

    def astream_resume(
        self, thread_id: str, **options: Unpack[ResumeOptions]
    ) -> AsyncIterator[EventOf[OutputT]]:
        return astreamed(*self._resume(thread_id, options))

    def call(
        self, tool: str, args: Mapping[str, Any] | None = None, **options: Unpack[CallOptions]
    ) -> Result[Any]:
        """Make one call through the gates, approval and the ledger, with no model.

        It takes `thread_id`, `principal`, `request_id`, `deps`, `budget` and `config`.
        """
        return run_sync(self._call(tool, args, options)[1]())

    async def acall(
        self, tool: str, args: Mapping[str, Any] | None = None, **options: Unpack[CallOptions]
    ) -> Result[Any]:
        return await awaited(*self._call(tool, args, options))

    def start(self, task: Task, **options: Unpack[RunOptions]) -> str:
        """Run a task in the background. Return the thread's id once the task is stored."""
        return run_sync(launched(*self._start(task, options)))

    async def astart(self, task: Task, **options: Unpack[RunOptions]) -> str:
        caller, work = self._start(task, options)
        return await awaited(caller, partial(launched, caller, work))

    def accept(self, task: Task, **options: Unpack[RunOptions]) -> str:
        """Store a task without running it, and return the thread's id. Any process can run it."""
        return run_sync(self._driver.accept(*opening_of(self._setup, task, options)))

    async def aaccept(self, task: Task, **options: Unpack[RunOptions]) -> str:
        caller, request, history = opening_of(self._setup, task, options)
        return await awaited(caller, partial(self._driver.accept, caller, request, history))

    def attach(
        self, thread_id: str, *, principal: Principal | None = None
    ) -> Iterator[EventOf[OutputT]]:
        """Yield the events of the thread's newest task from its start. Leaving does not stop it."""
        caller = self._caller(thread_id, principal)
        return streamed(caller, partial(follow, self._driver, caller))

    def aattach(
        self, thread_id: str, *, principal: Principal | None = None
    ) -> AsyncIterator[EventOf[OutputT]]:
        caller = self._caller(thread_id, principal)
        return astreamed(caller, partial(follow, self._driver, caller))

    def cancel(self, thread_id: str, *, principal: Principal | None = None) -> None:
        """Stop the thread's run, in any process. A write that has started still finishes."""
        run_sync(cancel(self._caller(thread_id, principal)))

    async def acancel(self, thread_id: str, *, principal: Principal | None = None) -> None:
        await on_agent_loop(cancel(self._caller(thread_id, principal)))

    def recover(
        self, *, deps: Any = None, deps_for: DepsFor | None = None, idle_for: float = 0
    ) -> list[Result[OutputT]]:
        """Resume each interrupted task under its own principal, and return the results.

        Args:
            deps: The `deps` of all the tasks.
            deps_for: A function, sync or async, that makes `deps` from a task's principal.
            idle_for: Skip tasks that were accepted or worked on within so many seconds.
        """
        return run_sync(recover(self._driver, deps_for or (lambda _: deps), idle_for, None))

    async def arecover(
        self, *, deps: Any = None, deps_for: DepsFor | None = None, idle_for: float = 0
    ) -> list[Result[OutputT]]:
        loop = asyncio.get_running_loop()
        return await on_agent_loop(
            recover(self._driver, deps_for or (lambda _: deps), idle_for, loop)
        )

    def history(self, thread_id: str, *, principal: Principal | None = None) -> list[BaseMessage]:
        """Return what the user and the agent said to each other, not redacted and not paged.

        Each message has its task's id in `response_metadata["task_id"]`.
        """
        caller = self._caller(thread_id, principal)
        state: Any = self._driver.snapshot(caller).values
        return conversation(state, self._setup.database, str(caller.thread_id))

    async def ahistory(
        self, thread_id: str, *, principal: Principal | None = None
    ) -> list[BaseMessage]:
        return await self._setup.database.threads.run(self.history, thread_id, principal=principal)

    def spending(self, principal: Principal | None = None) -> list[Spending]:
        """Return `cap`, `spent`, `left` and `resets` for each of the principal's spend caps."""
        return run_sync(
            caller_of(self._setup, None, {"principal": principal}).allowance().spending()
        )

    async def aspending(self, principal: Principal | None = None) -> list[Spending]:
        caller = caller_of(self._setup, None, {"principal": principal})
        return await awaited(caller, caller.allowance().spending)

    def pin(
        self,
        thread_id: str,
        finding: str,
        *,
        quotation: str,
        source: str,
        principal: Principal | None = None,
    ) -> None:
        """Keep a finding in every later request of the thread. `quotation` must be in `source`.

        A thread holds up to 20 pins, in a quarter of the window. They cannot be removed.
        """
        caller, setup = self._caller(thread_id, principal), self._setup
        history = caller.history(self._driver.snapshot(caller).values["messages"])
        note = {"finding": finding, "quotation": quotation, "source": source}
        try:
            pin(note, history, setup.database, str(caller.thread_id), setup.window)
        except ToolError as error:
            raise UsageError(f"The finding was not pinned: {error.message}") from None

    def close(self) -> None:
        """Close the storage, unless you passed in an open one. A `with` block does this too."""
        if self.storage is not self._given["storage"]:
            self.storage.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, task: Task, options: RunOptions) -> tuple[Caller, Work]:
        caller, request, history = opening_of(self._setup, task, options)
        return caller, partial(self._driver.start, caller, request, history, first=bool(history))

    def _call(
        self, tool: str, args: Mapping[str, Any] | None, options: CallOptions
    ) -> tuple[Caller, Work]:
        check_keywords(options, CallOptions)
        caller = caller_of(self._setup, options.get("thread_id"), options)
        caller.choice, caller.brief = "auto", Brief(budget=caller.budget)
        request = call_request(tool, arguments_of(tool, args), message_id(options))
        return caller, partial(self._driver.start, caller, request)

    def _resume(self, thread_id: str, options: ResumeOptions) -> tuple[Caller, Work]:
        check_keywords(options, ResumeOptions)
        caller, results = caller_of(self._setup, str(thread_id), options), options.get("results")
        given = decisions_from(*map(options.get, ("approve", "reject", "edit", "approver")))
        if results is None:
            return caller, partial(self._driver.resume, caller, given)
        if given or not isinstance(results, Mapping) or not results:
            raise UsageError("results is a dict of results by id. Send decisions in another call.")
        return caller, partial(self._driver.deliver, caller, {str(k): results[k] for k in results})

    def _caller(self, thread_id: str, principal: Principal | None) -> Caller:
        return caller_of(self._setup, str(thread_id), {"principal": principal})
