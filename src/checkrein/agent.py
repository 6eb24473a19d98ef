"""`Agent`: a model, the loop around it, and a guard for its tools."""

import inspect
from collections.abc import (
    AsyncIterator,
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import ExitStack
from functools import partial
from typing import Annotated, Any, Never, Unpack

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.tools import BaseTool, StructuredTool
from langgraph.store.base import BaseStore
from pydantic import Field

from checkrein.context.evidence import pin
from checkrein.context.policy import ContextPolicy, TaskContract
from checkrein.errors import ToolError, UsageError, suggestion
from checkrein.events import EventOf, OutputT
from checkrein.graph.attach import follow
from checkrein.graph.config import AgentConfig, Instructions, ToolChoice, fill_toolbox
from checkrein.graph.delegation import AgentAsTool
from checkrein.graph.entry import AgentGraph
from checkrein.graph.options import RunOptions, Task, checked_task
from checkrein.graph.run import spend_limiter
from checkrein.graph.runner import GraphRunner
from checkrein.graph.streaming import astreamed, callers_loop_lasts, launched, streamed
from checkrein.graph.transcript import conversation
from checkrein.guard.answers import AnswerCheck
from checkrein.guard.api import Location, Operations, Work, awaited, blocking, prepare_process
from checkrein.guard.backend import RealTools
from checkrein.guard.config import CAPACITY, TASK_LIMIT, UNSAID, GuardConfig, warn_if_unsaid
from checkrein.guard.ownership import note_agent
from checkrein.guard.request import ResumeOptions
from checkrein.models.fallbacks import FallbackChain
from checkrein.models.prices import Price
from checkrein.result import Result
from checkrein.runtime.settings import COUNT, NAMES, NONE, PERIOD, Kind, check_settings, instance_of
from checkrein.state.actions import Action
from checkrein.state.budget import Budget
from checkrein.state.caps import Caps, Spending
from checkrein.state.history import History
from checkrein.state.principal import ANONYMOUS, Principal, as_names
from checkrein.state.schema import State
from checkrein.state.threads import check_owner
from checkrein.tools.declaration.declare import Target, tool, with_contract
from checkrein.tools.limits import Limit
from checkrein.tools.toolbox import Writes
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
    "trusted": NAMES,
    "store": instance_of(BaseStore) | NONE,
}
_FROM_CREATE_AGENT = {
    **dict.fromkeys(("system_prompt", "prompt"), "Pass instructions= in its place."),
    "checkpointer": 'Pass storage="runs.db" or a postgresql:// address in its place.',
    "response_format": "Pass output= in its place.",
    "context_schema": "Pass deps= and principal= to each run in its place.",
    **dict.fromkeys(("interrupt_before", "interrupt_after"), 'Pass writes="ask" in its place.'),
    **dict.fromkeys(("middleware", "state_schema"), "Keep create_agent, and add a Guard to it."),
}


def _unknown_keyword(name: str) -> TypeError:
    advice = _FROM_CREATE_AGENT.get(name) or suggestion(name, inspect.signature(Agent).parameters)
    return TypeError(f"Agent() got an unexpected keyword argument {name!r}. {advice}")


class Agent(Operations[OutputT]):
    """A model with its tools and their limits. One agent can serve many threads at once.

    Each method that waits has an async form, whose name starts with `a`: `arun`, `astream`,
    `aresume`, `adecide` and so on.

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
        name: What tells its tasks from those of other agents that share the storage.
        unattended: Refuse a call that outside content may have caused, and ask nobody.
        on_pending: It is called once with each new pending `Action`, and has 10 seconds.
        caps: A list of `SpendCap`, or a function of the principal that returns one.
        chat_ui: Make the graphs suit chat clients such as Agent Chat UI.
        store: A LangGraph store, for tools that ask for one.
        capacity: The most runs at once in this process. Ten times as many may wait.
        check_answer: `check_answer(answer, actions)` sends an answer back to the model by returning
            `False` or advice. `actions` are the task's, in any state. Text is held until it passes.
            It gets a `ToolContext` if it takes one more argument.
        release: A name for this version of the agent. Each task records it.
        trusted: The names of tools that run elsewhere, as in a larger graph, and whose results no
            outsider can write. The results of any others count as outside content.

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
        writes: Writes = UNSAID,
        storage: Location = None,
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
        check_answer: AnswerCheck | None = None,
        release: str = "",
        trusted: Collection[str] = (),
        **mistaken: Never,
    ) -> None:
        if mistaken:
            raise _unknown_keyword(min(mistaken))
        if callable(tools) or isinstance(tools, BaseTool) or isinstance(fallback_models, str):
            raise UsageError("tools and fallback_models are lists. Put a single one in [].")
        tools = list(tools or ())
        self._given = {
            key: value for key, value in locals().items() if key not in ("self", "mistaken")
        }
        context, contract, prices = (
            context or ContextPolicy(),
            contract or TaskContract(),
            prices or {},
        )
        check_settings("Agent", locals(), **_KINDS)
        models = FallbackChain(
            [model, *fallback_models],
            timeout=model_timeout,
            prices=prices,
            provider_tools=provider_tools,
        )
        window = models.window if window is None else window
        guard = GuardConfig(
            owner="Agent",
            toolbox=fill_toolbox(tools, writes, output, context.pins, contract),
            name=name,
            writes=writes,
            budget=budget or Budget(),
            principal=principal or ANONYMOUS,
            task_limit=task_limit or TASK_LIMIT,
            principal_limit=principal_limit or Limit(),
            redact=redact,
            unattended=unattended,
            on_pending=[] if on_pending is None else [on_pending],
            is_temporary=storage is None,
            capacity=capacity,
            timezone=context.timezone,
            store=store,
            caps=caps or (),
            check_question=check_answer,
            trusted={*as_names(trusted)},
            open_database=lambda: self.storage._database,  # late, so a mistake creates no file
            backend=RealTools(),
        )
        self._config = AgentConfig(
            guard=guard,
            models=models,
            backend=models,
            instructions=instructions,
            window=window,
            page=page_for(window),
            tool_choice=tool_choice,
            context=context,
            contract=contract,
            chat_ui=chat_ui,
            check_answer=check_answer,
            release=release,
        )
        warn_if_unsaid(writes, guard.toolbox)
        prepare_process(guard)
        self._location = storage
        self._graph = GraphRunner(self._config)
        self._runner = self._graph.runner
        own = {"agent": self._config, "catch_up": self._graph.catch_up}
        self.server_graph = AgentGraph.of(self._graph.bare, **own)
        saver = None if storage is None else self.storage._database.saver
        self.graph = self.server_graph.copy({"checkpointer": saver, "store": store})
        self._open = ExitStack()
        self._open.callback(note_agent(self._config.guard))

    def close(self) -> None:
        self._open.close()
        super().close()

    def replace(self, **changes: Any) -> "Agent[Any]":
        """Return a new agent with some arguments changed.

        To share a storage that is only in memory, also pass `storage=agent.storage`.
        """
        return Agent(**self._given | changes)

    def as_tool(self, *, name: str, description: str) -> StructuredTool:
        """Return this agent as a tool for another agent. Its one argument is `task`.

        Sub-agents nest up to 4 deep. `timeout` and `attempts` do not apply to them. A stream shows
        their calls and results, but not their text.
        """

        def delegate(task: Annotated[str, Field(pattern=r"\S", description=_TASK)]) -> str:
            raise UsageError(
                f"{name} is a sub-agent. Give it to a checkrein Agent or to checkrein.tool_node."
            )

        # What it reads marks the thread, so its own answer adds no outside content.
        about: Any = {"name": name, "description": description, "outside": False}
        made = tool(delegate, effect="read", sensitive=self._config.toolbox.sensitive, **about)
        sub_agent = AgentAsTool(self._config, self._given["budget"])
        return with_contract(made, sub_agent=sub_agent, echoes=True)

    def run(self, task: Task, **options: Unpack[RunOptions]) -> Result[OutputT]:
        """Run one task until it stops. `task` is a text, or a list of texts and attachments.

        Keyword Args:
            thread_id: The thread to start or continue: 1 to 256 printable characters.
            principal: The user for whom the task runs.
            request_id: If this id comes again, the first task continues or returns its result.
            deps: Any object, which tools get as `ctx.deps`. It is never stored.
            instructions: They are added to the agent's, and stored with the task.
            budget: It replaces the agent's, and is stored with the task.
            history: Earlier messages, for a new thread. What `history` returned keeps its marks of
                outside content. Messages with no marks count as outside content, if the agent has a
                tool that gives any.
            tool_choice: It replaces the agent's.
            timezone: The user's, such as `"Asia/Shanghai"`, for today's date. It is stored too.
            config: LangChain's `callbacks`, `tags`, `metadata`, `run_name`, `run_id` and
                `configurable`. It is never stored.
        """
        return blocking(self._start(task, options))

    async def arun(self, task: Task, **options: Unpack[RunOptions]) -> Result[OutputT]:
        return await awaited(self._start(task, options))

    def stream(self, task: Task, **options: Unpack[RunOptions]) -> Iterator[EventOf[OutputT]]:
        """Run one task as `run` does, and yield its events. Closing the iterator ends the run."""
        return streamed(self._start(task, options))

    def astream(self, task: Task, **options: Unpack[RunOptions]) -> AsyncIterator[EventOf[OutputT]]:
        return astreamed(self._start(task, options))

    def stream_resume(
        self, thread_id: str, **options: Unpack[ResumeOptions]
    ) -> Iterator[EventOf[OutputT]]:
        """Continue a task as `resume` does, and yield its events."""
        return streamed(self._resume(thread_id, options))

    def astream_resume(
        self, thread_id: str, **options: Unpack[ResumeOptions]
    ) -> AsyncIterator[EventOf[OutputT]]:
        return astreamed(self._resume(thread_id, options))

    def start(self, task: Task, **options: Unpack[RunOptions]) -> str:
        """Run a task in the background. Return the thread's id once the task is stored."""
        return blocking(self._launch(task, options))

    async def astart(self, task: Task, **options: Unpack[RunOptions]) -> str:
        return await awaited(self._launch(task, options))

    def start_resume(self, thread_id: str, **options: Unpack[ResumeOptions]) -> str:
        """Do as `resume` does, in the background. Return once decisions and results are stored."""
        return blocking(self._launch_resume(thread_id, options))

    async def astart_resume(self, thread_id: str, **options: Unpack[ResumeOptions]) -> str:
        return await awaited(self._launch_resume(thread_id, options))

    def accept(self, task: Task, **options: Unpack[RunOptions]) -> str:
        """Store a task without running it, and return the thread's id. Any process can run it."""
        return blocking(self._accept(task, options))

    async def aaccept(self, task: Task, **options: Unpack[RunOptions]) -> str:
        return await awaited(self._accept(task, options))

    def attach(
        self, thread_id: str, *, principal: Principal | None = None
    ) -> Iterator[EventOf[OutputT]]:
        """Yield the events of the thread's latest task from its start. Leaving does not stop it.

        Text comes word by word only if `start` or `stream` began the task in this process.
        Otherwise each reply comes whole, without the events of sub-agents.
        """
        return streamed(partial(follow, self._graph, self._request(thread_id, principal)))

    def aattach(
        self, thread_id: str, *, principal: Principal | None = None
    ) -> AsyncIterator[EventOf[OutputT]]:
        return astreamed(partial(follow, self._graph, self._request(thread_id, principal)))

    def history(self, thread_id: str, *, principal: Principal | None = None) -> list[BaseMessage]:
        """Return what the user and the agent said to each other, not redacted and not paged.

        Each message has its task's id in `response_metadata["task_id"]`.
        """
        state = self._own_state(thread_id, principal)
        return conversation(state, self._config.guard, str(thread_id))

    async def ahistory(
        self, thread_id: str, *, principal: Principal | None = None
    ) -> list[BaseMessage]:
        threads = self._config.guard.database.threads
        return await threads.run(self.history, thread_id, principal=principal)

    def spending(self, principal: Principal | None = None) -> list[Spending]:
        """Return `cap`, `spent`, `left` and `resets` for each of the principal's spend caps."""
        return blocking(self._spending(principal))

    async def aspending(self, principal: Principal | None = None) -> list[Spending]:
        return await awaited(self._spending(principal))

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
        (history := History()).extend(self._own_state(thread_id, principal)["messages"])
        note = {"finding": finding, "quotation": quotation, "source": source}
        try:
            pin(note, history, self._config.guard.database, str(thread_id), self._config.window)
        except ToolError as error:
            raise UsageError(f"The finding was not pinned: {error.message}") from None

    def _start(self, task: Task, options: RunOptions) -> Work[Result[Any]]:
        request, new = checked_task(self._config, task, options)
        return lambda handle: self._graph.start(request, handle, new)

    def _launch(self, task: Task, options: RunOptions) -> Work[str]:
        request, new = checked_task(self._config, task, options)
        work = partial(self._graph.start, request, new=new)
        return partial(launched, work, request.thread_id, callers_loop_lasts())

    def _launch_resume(self, thread_id: str, options: ResumeOptions) -> Work[str]:
        work = self._resume(thread_id, options)
        return partial(launched, work, str(thread_id), callers_loop_lasts())

    def _accept(self, task: Task, options: RunOptions) -> Work[str]:
        request, new = checked_task(self._config, task, options)
        return lambda handle: self._graph.accept(request, handle, new)

    def _spending(self, principal: Principal | None) -> Work[list[Spending]]:
        whose = self._request("any", principal).principal
        return self._if_readable(
            lambda handle: spend_limiter(self._config, whose, handle).spending()
        )

    def _own_state(self, thread_id: str, principal: Principal | None) -> State:
        request = self._request(thread_id, principal)
        check_owner(self._config.guard.database, request.thread_id, request.principal, create=False)
        return self._graph.view(request.thread_id)
