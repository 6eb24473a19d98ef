"""One process's turn at a task: who is asking, and the live parts that no checkpoint holds."""

import asyncio
import json
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from langchain_core.runnables import RunnableConfig

from checkrein.context import attachments, prompt
from checkrein.context.answers import Answers
from checkrein.context.evidence import read_pins
from checkrein.context.offer import Offer
from checkrein.context.policy import TaskContract
from checkrein.context.window import Window
from checkrein.errors import NotOwner, UsageError
from checkrein.events import Event
from checkrein.models.spending import SpendLimiter
from checkrein.models.step import Model
from checkrein.models.turns import sent_texts
from checkrein.redaction import Redactor
from checkrein.runs.feed import Feed
from checkrein.runs.interrupts import answering
from checkrein.runs.place import Place
from checkrein.runs.setup import Instructions, Setup, ToolChoice
from checkrein.runtime.concurrency import KeyedLock, on_thread
from checkrein.runtime.timing import Deadline
from checkrein.state.backlog import Backlog
from checkrein.state.budget import Budget
from checkrein.state.database import check_format
from checkrein.state.history import History, receipt
from checkrein.state.journal import Journal
from checkrein.state.lease import Lease
from checkrein.state.meter import Meter
from checkrein.state.origins import OriginIndex
from checkrein.state.principal import Principal
from checkrein.state.records import Brief
from checkrein.state.schema import CALL, Task
from checkrein.state.store import TaskStore
from checkrein.state.tasks import check_owner
from checkrein.tools.approval.decisions import Approvals
from checkrein.tools.checks import awaited_hook, call_hook
from checkrein.tools.executor import Executor
from checkrein.tools.limits import Limit
from checkrein.tools.origins import Origins
from checkrein.tools.scope import Job, Scope

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Run:
    """The parts that a node works with. Each was given only what it needs."""

    store: TaskStore
    window: Window
    model: Model
    executor: Executor
    approvals: Approvals
    answers: Answers
    budget: Budget
    terms: TaskContract
    history: Callable[[list[Any]], History]
    feed: Feed | None
    before_step: Callable[[], Awaitable[None]]
    place: Place
    chat_ui: bool  # its caller is a stock chat client

    def emit(self, event: Event) -> None:
        if self.feed:
            self.feed.put(event)


@dataclass(eq=False)
class Caller:
    """The facade makes one for a whole run. Under a bare graph, each node gets its own."""

    setup: Setup
    principal: Principal
    thread_id: str | None
    choice: ToolChoice | None = None
    deps: Any = None
    instructions: Instructions = ""  # for a task that it opens, as is the budget
    budget: Budget | None = None
    config: RunnableConfig = field(default_factory=RunnableConfig)
    place: Place = field(default_factory=Place)
    approver: Principal | None = None  # set when the host or a server has authenticated one
    feed: Feed | None = None
    loop: asyncio.AbstractEventLoop | None = None
    lease: Lease | None = None
    brief: Brief | None = None  # of the task that it opens, once that is known
    parent: Job | None = None  # the call by which a sub-agent is asked
    committed: bool = False  # it acts on a decision or a result, which a Stop must not throw away
    root: "Caller | None" = None  # for a sub-agent: the host's
    shared: bool = False  # other agents or branches write in its task too
    redact: Redactor | None = None

    def __post_init__(self) -> None:
        self._redact = self.redact = self.redact or self.setup.redactor()
        self._history = History(sent_texts)
        self.run: Run | None = None
        self.opened: Future[None] = Future()  # its task is stored, and so can be recovered
        self.turn: Future[None] | None = None  # ends its wait in the agent's queue
        self.driving: asyncio.Task[Any] | None = None
        self.stopping = False
        self.began = False  # it has opened a task, and so its feed holds all of that task's events

    @property
    def address(self) -> str | None:
        """Where its checkpoints are. Everything else of a sub-agent is in its parent's thread."""
        return f"sub-agent:{self.parent.ticket}" if self.parent else self.thread_id

    @property
    def agent(self) -> str:
        """What a trace calls the agent."""
        return self.setup.name or (self.parent.call.tool if self.parent else "")

    def note_opened(self) -> None:
        if not self.opened.done():
            self.opened.set_result(None)
            if self.stopping:
                self.stop()

    def end_wait(self) -> None:
        if self.turn and not self.turn.done():
            self.turn.set_result(None)

    def stop(self) -> None:
        """End the run as `cancelled`, as soon as it has a task to end."""
        self.stopping = True
        self.end_wait()
        due = self.opened.done() and not self.committed
        if due and self.driving and not self.driving.cancelling():
            self.driving.cancel()

    async def _before_step(self, store: TaskStore) -> None:
        root = self.root or self
        root.committed = False
        if root.stopping:
            root.stop()
            await asyncio.sleep(0)  # where it arrives
        if self.feed:
            await self.feed.keep_pace(store.deadline)

    async def prepare(self) -> Brief:
        """Instructions that are a function are asked for once, when a task opens."""
        if self.brief is None:
            agents = "" if self.setup.standing else await self._said(self.setup.instructions)
            texts = (agents, await self._said(self.instructions))
            self.brief = Brief("\n\n".join(filter(None, texts)), self.budget)
        return self.brief

    async def _said(self, instructions: Instructions) -> str:
        if isinstance(instructions, str):
            return instructions
        deadline = Deadline(time.monotonic() + (self.budget or self.setup.budget).seconds)
        asked = partial(instructions, self.principal, self.deps)
        future = await awaited_hook(asked, deadline, self.loop)
        if future and isinstance(text := future.result(), str):
            return text
        raise UsageError("The instructions function must return a string, within the deadline.")

    def allowance(self) -> SpendLimiter:
        setup, zone = self.setup, self.setup.context.timezone
        return SpendLimiter(self._caps, self.principal, setup.lineup, setup.database, zone)

    async def _caps(self, deadline: Deadline) -> object:
        if not callable(caps := self.setup.caps):
            return caps
        if future := await awaited_hook(partial(caps, self.principal), deadline, self.loop):
            return future.result()
        raise UsageError("The caps function did not return within the deadline.")

    async def enter(self, task: Task) -> Run:
        """Start the task's clock, and build its parts."""
        if not self.run or self.run.store.id != task["id"]:
            check_format(task["format"], f"Thread {task['thread']!r}")
            if not self.setup.loaded.is_set() and not task.get("direct"):
                await on_thread(self.setup.load_model)
            self.run = self._build(task, *await self.storing(self._store, task))
        return self.run

    async def storing(self, function: Callable[..., T], *args: Any) -> T:
        """Call a function that uses the database, after the checkpoints that are still due."""
        backlog = self.lease.backlog if self.lease else Backlog()
        return await self.setup.database.threads.run(backlog.then, function, *args)

    def check_owner(self, task: Task | None) -> None:
        if task and task["owner"] != self.principal.key:
            raise NotOwner(f"Thread {task['thread']!r} belongs to another principal.")
        if self.thread_id and not self.lease:
            check_owner(self.setup.database, self.thread_id, self.principal, claim=True)

    def count_time(self) -> None:
        if self.run:
            self.run.store.meter.add()

    def history(self, messages: list[Any]) -> History:
        """It is read again only if a message was changed, and otherwise extended."""
        if messages[: len(self._history.messages)] != self._history.messages:
            self._history = History(sent_texts)
        new = messages[len(self._history.messages) :]
        self._history.extend(new)
        for message in new if self.setup.toolbox.sensitive else ():
            calls = getattr(message, "tool_calls", ())
            self._redact.learn([message.text, *(call["args"] for call in calls)])
            if path := receipt(message).get("path"):
                self._redact.learn(dict.fromkeys(path.split("/"), json.loads(message.text)["data"]))
        return self._history

    def window(
        self,
        choice: str | list[str],
        brief: Brief,
        store: TaskStore | None = None,
        today: str | None = None,
    ) -> Window:
        """With no `store`, it can only say what fits."""
        address, thread = (store.address, store.thread) if store else ("", "")
        setup, day = self.setup, today or prompt.today(self.setup.context.timezone)
        typed = setup.toolbox.final_answer is not None
        return Window(
            size=setup.window,
            page=setup.page,
            system=prompt.system_text(self.instructed(brief), setup.contract, typed, day),
            offer=Offer(setup.toolbox, self.principal, choice, setup.context.max_tools),
            policy=setup.context,
            stable=setup.lineup.caches_prefix,
            read_pins=partial(self.storing, read_pins, setup.database, address),
            fetch_attachments=partial(self.storing, attachments.fetch, setup.database, thread),
        )

    def instructed(self, brief: Brief) -> str:
        return "\n\n".join(filter(None, (self.setup.standing, brief.instructions)))

    def _store(self, task: Task) -> tuple[TaskStore, Brief]:
        setup, task_id, thread = self.setup, task["id"], task["thread"]
        self.check_owner(task)
        journal = Journal(setup.database, task_id, thread, self._redact, setup.listener)
        brief = (task.get("briefed") and (journal.brief() or self.brief)) or Brief()
        above = self.parent.scope.store if self.parent else None
        budget = brief.budget or setup.budget
        store = TaskStore(
            database=setup.database,
            id=task_id,
            thread=thread,
            meter=Meter(setup.database, task_id, thread, budget, above.meter if above else None),
            journal=journal,
            reached=journal.last_step(),
            learn=self._redact.learn,
            lease=self.lease,
            # A larger graph may run several agents on one thread at once.
            lease_name=f"{thread}/{task_id}" if self.place.parents else thread,
            address=str(self.address) if above else thread,
            place=above.place if above else "|".join(self.place.path) + self.place.branch,
        )
        return store, brief

    def _build(self, task: Task, store: TaskStore, brief: Brief) -> Run:
        setup, toolbox = self.setup, self.setup.toolbox
        budget, emit = brief.budget or setup.budget, self.feed.put if self.feed else None
        limits: Mapping[str, Limit] = {
            f"task:{store.id}": setup.task_limit,
            f"principal:{self.principal.key}": setup.principal_limit,
        }
        above: tuple[Job, ...] = ()
        writing = KeyedLock() if toolbox.sub_agents or self.shared else None
        origins = Origins(
            OriginIndex(store.database, store.thread),
            toolbox.all_sensitive,
            tracked=bool(toolbox.targets),
            hears_user=not any(node.startswith(CALL) for node in self.place.nodes),
        )
        if job := self.parent:
            origins = job.scope.origins
            above, writing, limits = (*job.scope.above, job), job.scope.writing, job.scope.limits
        scope = Scope(
            store=store,
            principal=self.principal,
            budget=budget,
            limits=limits,
            loop=self.loop,
            deps=self.deps,
            approver=self.approver,
            on_pending=setup.on_pending,
            answering=answering,
            delegate=lambda job: job.contract.sub_agent.serve(job, self),
            origins=origins,
            unattended=setup.unattended,
            above=above,
            writing=writing,
        )
        model = Model(
            asker=setup.asker,
            prices=setup.lineup,
            schemas=setup.schemas,
            writes=toolbox.writing,
            may_write=setup.writes != "off",
            budget=budget,
            allowance=self.allowance(),
            store=store,
            emit=emit,
        )
        window = self.window(task["choice"], brief, store, task.get("today"))
        window.work = partial(call_hook, scope=scope, timeout=math.inf)
        return Run(
            store=store,
            window=window,
            model=model,
            executor=Executor(toolbox, setup.writes, setup.world, scope, emit),
            answers=Answers(toolbox.final_answer, setup.contract.cite, scope),
            budget=budget,
            terms=setup.contract,
            history=self.history,
            approvals=Approvals(toolbox, scope),
            feed=self.feed,
            before_step=partial(self._before_step, store),
            place=self.place,
            chat_ui=setup.chat_ui and not self.lease,
        )
