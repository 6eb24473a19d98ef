"""`guard.tools`: tools for `create_agent` that hold the gates and the ledger inside them.

So no order of middleware gets round them, and they are safe in a sub-agent that has no middleware.
"""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn, Self

from cachetools import LRUCache
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.tools import StructuredTool
from langgraph.errors import GraphBubbleUp
from langgraph.prebuilt import ToolRuntime
from pydantic import Field

from checkrein.errors import UsageError
from checkrein.graph.position import outermost_checkpoint
from checkrein.guard import approval
from checkrein.guard.config import GuardConfig
from checkrein.guard.context import CallContext
from checkrein.guard.order import Finished
from checkrein.guard.verdicts import Awaiting, Call, Verdict, load_call
from checkrein.integrations.answers import spending_a_strangers
from checkrein.integrations.gathering import Gathering
from checkrein.integrations.replies import HostReply, as_feedback, is_added, messages_of
from checkrein.integrations.sites import BY_MIDDLEWARE, Site
from checkrein.integrations.steps import Step
from checkrein.redaction import Redactor
from checkrein.runtime.concurrency import KeyedLock, on_agent_loop, run_sync
from checkrein.runtime.digests import digest
from checkrein.runtime.langgraph import has_checkpointer, pause_silently, run_of
from checkrein.state import calls, journal
from checkrein.state.history import receipt
from checkrein.state.store import TaskStore
from checkrein.tools.declaration.contract import Contract

STATE = "checkrein"  # the key of the agent's state under which the middleware keeps its notes
_RUNTIME = "checkrein_runtime"
_OUTSIDE_AGENT = (
    "A tool of guard.tools runs only inside create_agent or a ToolNode. "
    "To make a call yourself, use guard.call."
)
_gatherings: LRUCache[object, Gathering] = LRUCache(5_000)  # those that have not ended
_opening = KeyedLock()


def _outside_agent(checkrein_runtime: ToolRuntime[Any, Any], **_: Any) -> NoReturn:
    """A `ToolNode` reads this signature, and so hands over its state."""
    raise UsageError(_OUTSIDE_AGENT)


class GuardedTool(StructuredTool):
    guard: Any = Field(exclude=True, repr=False)
    trusted: Any = Field(exclude=True, repr=False)

    @classmethod
    def of(cls, contract: Contract, guard: GuardConfig, trusted: Collection[str]) -> Self:
        return cls(
            name=contract.name,
            description=contract.description,
            args_schema=contract.arguments.schema,
            func=_outside_agent,
            return_direct=contract.return_direct,
            guard=guard,
            trusted=trusted,
        )

    def invoke(self, input: Any, config: RunnableConfig | None = None, **_: Any) -> Any:
        return run_sync(self._answer(input, ensure_config(config), None))

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **_: Any) -> Any:
        loop = asyncio.get_running_loop()
        return await on_agent_loop(self._answer(input, ensure_config(config), loop))

    def _run(self, *_: Any, **__: Any) -> NoReturn:
        raise UsageError(_OUTSIDE_AGENT)

    async def _answer(
        self, given: Any, config: RunnableConfig, loop: asyncio.AbstractEventLoop | None
    ) -> ToolMessage:
        args = dict(given.get("args", {})) if isinstance(given, Mapping) else {}
        if not isinstance(runtime := args.pop(_RUNTIME, None), ToolRuntime):
            raise UsageError(_OUTSIDE_AGENT)
        site, state = Site(self.guard, config, loop, in_agent=True), runtime.state
        await site.guard.toolbox.refresh()
        _check_can_write(site, self.name)
        messages = messages_of(state, "messages")
        reply = next(each for each in reversed(messages) if isinstance(each, AIMessage))
        is_own = given["id"] in _guarded_ids(reply, self.guard)
        # Middleware may turn another tool's call into one of ours. That is a reply of its own.
        where = (run_of(site.settings), outermost_checkpoint(site.settings), site.outer)
        key = (where, self.guard, reply.id, None if is_own else given["id"])
        async with _opening.turn(key):
            if not (gathering := _gatherings.get(key)):
                asked = None if is_own else {**given, "args": args}
                made = AgentReply(site, messages, runtime, self.trusted, asked)
                gathering = _gatherings[key] = await site.guard.database.threads.run(made.gather)
        first = next(each for each in gathering.reply.calls if each.id == given["id"])
        call = replace(first, tool=self.name, args=args, problem=None)
        try:
            return await _ToolTask(gathering, call, state, config).result()
        finally:
            if gathering.ended.keys() >= {each.id for each in gathering.reply.calls}:
                _gatherings.pop(key, None)


def _check_can_write(site: Site, tool: str) -> None:
    if tool not in site.guard.toolbox.changing or site.guard.writes == "shadow":
        return
    if not has_checkpointer(site.settings) or not site.settings.get("thread_id"):
        raise UsageError(
            f"{tool} was not run. It writes, and only a thread with checkpoints can wait for "
            "approval or go on safely after a crash. Pass checkpointer= when you create the agent, "
            'and config={"configurable": {"thread_id": ...}} to each run.'
        )


def _guarded_ids(reply: AIMessage, guard: GuardConfig) -> list[str | None]:
    own = guard.toolbox.contracts.keys() - guard.toolbox.control
    return [each["id"] for each in reply.tool_calls if each["name"] in own]


class AgentReply(HostReply):
    """The calls that one reply of a `create_agent` model makes to the guard's tools."""

    def __init__(
        self,
        site: Site,
        messages: list[BaseMessage],
        runtime: ToolRuntime[Any, Any],
        trusted: Collection[str],
        only: Mapping[str, Any] | None,
    ) -> None:
        state = runtime.state
        self._notes = state.get(STATE) or {} if isinstance(state, Mapping) else {}
        if name := self._notes.get("request"):
            messages = own_words_only(messages, name.removeprefix(BY_MIDDLEWARE))
        super().__init__(site, messages)
        self._request, self._only = name or self._request, only
        self._answered = {
            each.tool_call_id: each
            for each in messages[len(self.messages) :]
            if isinstance(each, ToolMessage)
        }
        wanted = [only["id"]] if only else _guarded_ids(self.reply, site.guard)
        known = {*site.guard.toolbox.contracts, *(each.name for each in runtime.tools)}
        self._misspelt = [] if only else [each for each in self.calls if each.tool not in known]
        self.calls = [each for each in self.calls if each.id in wanted]
        if only:
            source = self.calls[0].source if self.calls else "S0"
            self.calls = [Call(only["id"], only["name"], only["args"], source)]
        if not self._notes:
            self._assume_the_worst(trusted)

    def _assume_the_worst(self, trusted: Collection[str]) -> None:
        """With no middleware in this agent, nothing has noted where its messages came from."""
        known = {*trusted, *self.site.guard.toolbox.contracts}
        for message in self.messages:
            if message.type == "tool" and not receipt(message) and message.name not in known:
                self.history.outside[message.name or "a tool"] = None
            elif is_added(message):
                self.history.outside["a summary"] = None

    def _enter_task(self, redact: Redactor) -> CallContext:
        site = self.site
        task = site.callers_task() if site.is_sub_agent else site.find(self._request)
        if site.is_sub_agent and not task:
            self.history.outside["another agent's words"] = None
        if not task:
            return super()._enter_task(redact)
        with site.guard.database.transaction():
            context = site.join(task, redact=redact)
            self._count(context.store)
        return context

    def _step_in(self, store: TaskStore) -> int:
        if self._notes.get("reply") == self.reply.id and not self._only:
            return int(self._notes["step"])
        return self._find_step(store, digest([self.reply.id, self.calls[0].id]))

    def gather(self) -> Gathering:
        """Open the reply, and read what earlier runs have made of it. It uses the database."""
        with spending_a_strangers(self.site):
            store = (context := self.open()).store
        ids = {each.source: each.id for each in self.calls}
        gathering = Gathering(self, context, self._misspelt)
        gathering.absent |= self._answered.keys()  # by middleware, as when a person rejects one
        if self.step > store.last_tried_step:
            return gathering
        if held := self.held(store):  # a call that it left out was kept back, unless it now arrives
            gathering.held |= {each.call.id: each for each in held.verdicts}
            gathering.absent |= {*ids.values()} - gathering.held.keys()
        for row in (rows := calls.of_step(store.database, store.id, self.step)):
            if row.verdict and not row.via and (name := ids.get(row.verdict["source"])):
                gathering.begun[name] = load_call(row.verdict)
        for stored in (results := journal.of_kind(store.database, store.id, "call", self.step)):
            if stored.key and (name := ids.get(stored.record.data["source"])):
                gathering.ended[name] = Finished(ToolMessage(**stored.raw["message"]["data"]))
        if not (held or rows or results):  # the middleware has only recorded the reply
            store.note_untouched(self.step)
        return gathering


class _ToolTask(Step):
    """One task's part in its reply. The first call that has to wait pauses for all of them."""

    def __init__(
        self, gathering: Gathering, call: Call, state: Any, config: RunnableConfig
    ) -> None:
        super().__init__(gathering.reply, gathering.context.seeing(lambda: state, config), state)
        self._all, self._call, self._has_waited = gathering, call, bool(gathering.held)

    async def result(self) -> ToolMessage:
        everyone, call = self._all, self._call
        everyone.arrive(call)
        try:
            if call.id not in everyone.ended:
                [everyone.ended[call.id]] = await self._work()
        except GraphBubbleUp:
            everyone.is_paused = True
            raise
        except BaseException as error:
            everyone.error = error
            raise
        finally:
            everyone.tell()
        return await self._with_files(self._reply.sign(everyone.ended[call.id].message))

    @property
    def _answer_key(self) -> str:
        return f"{self._reply.mark}:{self._call.source}"  # each task has answers of its own

    async def _judged(self) -> Sequence[Verdict]:
        """Wait for this call's turn, and return the verdicts of all calls that are still to run."""
        everyone, changing = self._all, self._context.config.toolbox.changing
        earlier = everyone.before(self._call)
        is_write = self._call.tool in changing
        await self._after([each for each in earlier if is_write or each.tool in changing])
        while True:
            verdicts = await self._refreshed()
            asked = [v.call for v in verdicts if isinstance(v, Awaiting)]
            if not asked and not everyone.held:
                return verdicts
            await self._after(earlier)
            if everyone.held or any(each.id in everyone.arrived for each in asked):
                return await self._refreshed()
            await everyone.wait_for_arrivals(asked[:1])  # it may come with other arguments

    async def _after(self, earlier: Sequence[Call]) -> None:
        await self._all.wait_for_ends(earlier)
        if self._all.is_paused:
            pause_silently()

    async def _refreshed(self) -> list[Verdict]:
        """Judge the reply again if a call has arrived with other arguments, or not at all."""
        everyone = self._all
        async with everyone.judging:
            if (wanted := everyone.calls) != everyone.judged:
                is_known = all(each.id in everyone.held for each in wanted)
                in_order = sorted([*wanted, *everyone.misspelt], key=lambda c: int(c.source[1:]))
                new = [] if is_known else await self._judge(in_order)
                by_id = {each.call.id: each for each in new} | everyone.held
                everyone.judged, everyone.verdicts = wanted, [by_id[each.id] for each in wanted]
        return everyone.verdicts

    async def _execute(self, verdicts: Sequence[Verdict]) -> list[Finished]:
        everyone, execution, store = self._all, self._execution(), self._store
        # A sub-agent shares its caller's task, and must not lift a stop that ends that one's loop.
        is_stopped = store.task.stop and not self._reply.site.is_sub_agent
        if (self._has_waited or is_stopped) and not (self._is_cancelled or everyone.is_reopened):
            everyone.is_reopened = True
            await store.run(store.reopen)
        earlier = everyone.before(self._call)
        ended = [everyone.ended[each.id] for each in earlier if each.id in everyone.ended]
        execution.earlier.follow(toolbox := self._context.config.toolbox, ended)
        if any(each.id in everyone.absent and each.tool in toolbox.changing for each in earlier):
            execution.earlier.follow_absent_write()
        finished = await self._run(execution, [v for v in verdicts if v.call.id == self._call.id])
        everyone.ran[self._call.id] = finished[0]
        is_last = all(each.id in everyone.ran | everyone.ended for each in everyone.calls)
        if is_last or finished[0].stopped:
            await self._conclude([*(everyone.ended | everyone.ran).values()])
        return finished

    async def _pause(self, now: approval.ReplyStatus) -> approval.ReplyStatus:
        """Pause for the whole reply, with the calls that have really arrived."""
        everyone = self._all
        await self._after(everyone.before(self._call))
        everyone.is_reopened = False
        if not everyone.held:
            everyone.is_paused = True  # the others leave, and so free their threads for the rest
            everyone.tell()
            await everyone.wait_for_arrivals(everyone.calls)
            now = await self._read_status(await self._refreshed())
        return await super()._pause(now)


def own_words_only(messages: Sequence[BaseMessage], request: str) -> list[BaseMessage]:
    """Relabel each user-role message that has come after the request, or has taken its place."""
    at = next((place for place, each in enumerate(messages) if each.id == request), -1)
    return [
        each if place <= at else as_feedback(each, place) for place, each in enumerate(messages)
    ]
