"""One invocation of the graph, and the live parts of its task, which no checkpoint holds."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from langchain_core.messages import BaseMessage

from checkrein.context import attachments, prompt
from checkrein.context.answers import Answers
from checkrein.context.offer import Offer
from checkrein.context.window import Window
from checkrein.errors import NotOwner, UsageError
from checkrein.graph.config import AgentConfig, Instructions, ToolChoice
from checkrein.graph.position import GraphPosition
from checkrein.guard.context import CallContext, Delegation, HostView, open_context
from checkrein.guard.hooks import awaited_hook, call_hook
from checkrein.guard.request import RunHandle, RunRequest
from checkrein.models.spending import SpendLimiter
from checkrein.models.step import Model
from checkrein.models.turns import sent_texts
from checkrein.redaction import Redactor
from checkrein.runtime.concurrency import on_thread
from checkrein.runtime.digests import digest
from checkrein.runtime.timing import Deadline
from checkrein.state import tasks
from checkrein.state.database import check_format
from checkrein.state.history import History, receipt
from checkrein.state.principal import Principal
from checkrein.state.records import TaskOverrides
from checkrein.state.schema import UNNAMED, Task
from checkrein.state.store import TaskStore
from checkrein.state.tasks import NewTask, TaskInfo
from checkrein.state.threads import check_owner

# The id of a message that came with none: ours, or the UUID that LangGraph gives it.
_MADE_UP = re.compile(rf"{UNNAMED}.*|(lc_)?[0-9a-f]{{8}}(-[0-9a-f]{{4}}){{3}}-[0-9a-f]{{12}}")


@dataclass(frozen=True, kw_only=True)
class Run:
    """The parts that a node works with."""

    invocation: "Invocation"
    context: CallContext
    window: Window
    model: Model
    answers: Answers

    @property
    def store(self) -> TaskStore:
        return self.context.store

    def history(self, messages: list[Any]) -> History:
        return self.invocation.history(messages)

    def journalled(self, node: str, update: dict[str, Any]) -> dict[str, Any] | None:
        """Return a node's update as the journal keeps it, unless each node has a checkpoint."""
        return None if self.invocation.hosted else update | {"node": node}


@dataclass(frozen=True, kw_only=True)
class Opening:
    """What a runner gives for the task that it opens."""

    messages: Sequence[BaseMessage] = ()
    choice: ToolChoice | None = None
    overrides: TaskOverrides | None = None
    delegated: dict[str, str] | None = None  # for a sub-agent: the parent's task, tool and source


@dataclass(eq=False)
class Invocation:
    """One call of the graph. All of its nodes share it."""

    config: AgentConfig
    request: RunRequest
    handle: RunHandle
    address: str  # of its checkpoints and pins: its thread, unless it is a sub-agent's
    hosted: bool = False  # the user's own code or a server has called the graph, and no runner
    position: GraphPosition = field(default_factory=GraphPosition)
    opening: Opening = field(default_factory=Opening)
    continues: TaskInfo | None = None  # the task with which a runner goes on
    above: tuple[Delegation, ...] = ()

    def __post_init__(self) -> None:
        parent = self.above[-1].context.store.redact if self.above else None
        self.redact: Redactor = parent or self.config.guard.redactor()
        self.run: Run | None = None
        self._history = History(sent_texts)

    @property
    def chat_ui(self) -> bool:
        return self.hosted and self.config.chat_ui

    @property
    def agent(self) -> str:
        """What a trace calls the agent."""
        return self.config.guard.name or (self.above[-1].tool if self.above else "")

    def history(self, messages: list[Any]) -> History:
        """Return what the messages say. They are read again only if one of them was changed."""
        if messages[: len(self._history.messages)] != self._history.messages:
            self._history = History(sent_texts)
        new = messages[len(self._history.messages) :]
        self._history.extend(new)
        for message in new if self.config.toolbox.sensitive else ():
            calls = getattr(message, "tool_calls", ())
            self.redact.learn([message.text, *(call["args"] for call in calls)])
            if path := receipt(message).get("path"):
                self.redact.learn(dict.fromkeys(path.split("/"), json.loads(message.text)["data"]))
        return self._history

    def check_owner(self, task: Task | None) -> None:
        if task and task["owner"] != self.request.principal.key:
            raise NotOwner(f"Thread {task['thread']!r} belongs to another principal.")

    async def load_model(self) -> None:
        if not self.config.loaded.is_set():
            await on_thread(self.config.load_model)

    async def enter(self, task: Task) -> Run:
        """Return the parts of the state's task. The first call starts its clock."""
        if not self.run or self.run.store.id != task["id"]:
            check_format(task["format"], f"Thread {task['thread']!r}")
            self.check_owner(task)
            await self.load_model()
            self.work_on(await self.config.guard.database.threads.run(self._context, task), task)
        assert self.run
        return self.run

    def work_on(self, context: CallContext, task: Task, *, began: bool = False) -> None:
        if self.hosted and self.position.hears_user:  # a tool's own action covers a graph in it
            name = "" if _MADE_UP.fullmatch(task["request"]) else digest(task["request"])
            view = HostView(lambda: self._history, self.position.line, task["id"], name)
            context = replace(context, view=view)
        self.run = open_run(self, context, task)
        self.handle.work_on(context.store, began=began)

    def _context(self, task: Task) -> CallContext:
        guard, request = self.config.guard, self.request
        # A server keeps its own checkpoints, and they can outlive a storage that is only in memory.
        if not (stored := tasks.get(guard.database, task["id"])):
            with guard.database.transaction():
                check_owner(guard.database, task["thread"], request.principal, create=True)
                stored = tasks.create(guard.database, self.new_task(task["id"]), task["id"])
        return open_context(guard, request, self.handle, stored, **self.context_options)

    @property
    def context_options(self) -> dict[str, Any]:
        return {"above": self.above, "redact": self.redact, "hears_user": self.position.hears_user}

    def new_task(self, opening: str, overrides: TaskOverrides | None = None) -> NewTask:
        return NewTask(
            thread=self.request.thread_id,
            opening=opening,
            principal=self.request.principal,
            host="graph" if self.hosted else "agent",
            agent=self.config.guard.name,
            has_deps=self.request.deps is not None,
            place=self.position.place,
            sender=self.position.sender,
            is_nested=bool(self.position.nodes),
            parent=self.above[-1].context.store.id if self.above else None,
            overrides=overrides or TaskOverrides(),
            release=self.config.release,
        )


def open_run(invocation: Invocation, context: CallContext, task: Task) -> Run:
    """Build the parts of one task."""
    config, store, handle = invocation.config, context.store, invocation.handle
    window = window_for(
        config, context.principal, task["choice"], store.task.overrides, task.get("today")
    )
    window.read_pins = lambda: store.shared.pins.get(invocation.address, [])
    window.fetch_attachments = partial(store.run, attachments.fetch, store.database, store.thread)
    window.work = partial(call_hook, context=context, timeout=math.inf)
    model = Model(
        backend=config.backend,
        prices=config.models,
        schemas=config.toolbox.schemas,
        writes=config.toolbox.writing,
        budget=context.budget,
        limiter=spend_limiter(config, context.principal, handle),
        store=store,
        emit=handle.feed.put if handle.feed else None,
    )
    answers = Answers(
        config.toolbox.final_answer, config.contract.cite, config.check_answer, context
    )
    return Run(invocation=invocation, context=context, window=window, model=model, answers=answers)


def window_for(
    config: AgentConfig,
    principal: Principal,
    choice: str | list[str],
    overrides: TaskOverrides,
    today: str | None = None,
) -> Window:
    typed = config.toolbox.final_answer is not None
    day = today or prompt.today(overrides.timezone or config.context.timezone)
    if choice == "auto" and overrides.tools is not None:
        choice = overrides.tools
    return Window(
        size=config.window,
        page=config.page,
        system=prompt.system_text(all_instructions(config, overrides), config.contract, typed, day),
        offer=Offer(config.toolbox, principal, choice, config.context.max_tools),
        policy=config.context,
        stable=config.models.caches_prefix,
    )


def all_instructions(config: AgentConfig, overrides: TaskOverrides) -> str:
    return "\n\n".join(filter(None, (config.fixed_instructions, overrides.instructions)))


async def task_overrides(
    config: AgentConfig, request: RunRequest, handle: RunHandle, added: Instructions = ""
) -> TaskOverrides:
    """Return what is set for one task. Instructions that are a function are asked for once."""

    async def said(instructions: Instructions) -> str:
        if isinstance(instructions, str):
            return instructions
        deadline = Deadline.after((request.budget or config.guard.budget).seconds)
        asked = partial(instructions, request.principal, request.deps)
        future = await awaited_hook(asked, deadline, handle.loop)
        if future and isinstance(text := future.result(), str):
            return text
        raise UsageError("The instructions function must return a string, within the deadline.")

    texts = (
        "" if config.fixed_instructions else await said(config.instructions),
        await said(added),
    )
    return TaskOverrides("\n\n".join(filter(None, texts)), request.budget, request.timezone)


def spend_limiter(config: AgentConfig, principal: Principal, handle: RunHandle) -> SpendLimiter:
    async def caps(deadline: Deadline) -> object:
        if not callable(given := config.guard.caps):
            return given
        if future := await awaited_hook(partial(given, principal), deadline, handle.loop):
            return future.result()
        raise UsageError("The caps function did not return within the deadline.")

    zone = config.context.timezone
    return SpendLimiter(caps, principal, config.models, config.guard.database, zone)
