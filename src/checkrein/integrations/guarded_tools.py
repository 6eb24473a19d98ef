"""`guard.tools`: tools for `create_agent` that hold the gates and the ledger inside them.

So no order of middleware gets round them, and they are safe in a sub-agent that has no middleware.
"""

import asyncio
import json
from collections.abc import Mapping, Sequence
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
from checkrein.integrations.gathering import Gathering
from checkrein.integrations.host_node import BY_MIDDLEWARE, HostNode
from checkrein.integrations.replies import HostReply, as_feedback, is_added, messages_of
from checkrein.integrations.resume_values import spend_if_not_owner
from checkrein.integrations.steps import HostStep
from checkrein.redaction import Redactor
from checkrein.runtime.concurrency import KeyedLock, on_agent_loop, run_sync
from checkrein.runtime.digests import digest
from checkrein.runtime.langgraph import has_checkpointer, pause_silently, run_of
from checkrein.state import calls, journal
from checkrein.state.budget import WAITING, Stop, Stopped
from checkrein.state.records import load_tool_message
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
    """Refuse a direct call. A `ToolNode` reads this signature, and so hands over its state."""
    raise UsageError(_OUTSIDE_AGENT)


class GuardedTool(StructuredTool):
    guard: Any = Field(exclude=True, repr=False)

    @classmethod
    def of(cls, contract: Contract, guard: GuardConfig) -> Self:
        return cls(
            name=contract.name,
            description=contract.description,
            args_schema=contract.arguments.schema,
            func=_outside_agent,
            return_direct=contract.return_direct,
            guard=guard,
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
        node, state = HostNode(self.guard, config, loop, in_agent=True), runtime.state
        await node.guard.toolbox.refresh()
        _check_can_write(node, self.name)
        messages = messages_of(state, "messages")
        reply = next(each for each in reversed(messages) if isinstance(each, AIMessage))
        is_own = given["id"] in (
            c["id"] for c in reply.tool_calls if _is_guarded(c["name"], self.guard)
        )
        # Middleware may turn another tool's call into one of ours. That is a reply of its own.
        where = (run_of(node.settings), outermost_checkpoint(node.settings), node.outer)
        key = (where, self.guard, reply.id, None if is_own else given["id"])
        async with _opening.turn(key):
            if not (gathering := _gatherings.get(key)):
                asked = None if is_own else {**given, "args": args}
                made = AgentReply(node, messages, runtime, asked)
                gathering = _gatherings[key] = await node.guard.database.threads.run(made.gather)
        call = gathering.arrive(given["id"], self.name, args)
        try:
            result = await _CallStep(gathering, call, state, config).result()
            return result.model_copy(update={"tool_call_id": given["id"] or ""})
        finally:
            if gathering.ended.keys() >= {each.id for each in gathering.reply.calls}:
                _gatherings.pop(key, None)


def _check_can_write(node: HostNode, tool: str) -> None:
    if tool not in node.guard.toolbox.changing or node.guard.writes == "shadow":
        return
    if not has_checkpointer(node.settings) or not node.settings.get("thread_id"):
        raise UsageError(
            f"{tool} was not run. It writes, and only a thread with checkpoints can wait for "
            "approval or go on safely after a crash. Pass checkpointer= when you create the agent, "
            'and config={"configurable": {"thread_id": ...}} to each run.'
        )


def _is_guarded(tool: str, guard: GuardConfig) -> bool:
    return tool in guard.toolbox.contracts and tool not in guard.toolbox.control


class AgentReply(HostReply):
    """The calls that one reply of a `create_agent` model makes to the guard's tools."""

    def __init__(
        self,
        node: HostNode,
        messages: list[BaseMessage],
        runtime: ToolRuntime[Any, Any],
        only: Mapping[str, Any] | None,
    ) -> None:
        state = runtime.state
        self._notes = state.get(STATE) or {} if isinstance(state, Mapping) else {}
        if name := self._notes.get("request"):
            messages = own_words_only(messages, name.removeprefix(BY_MIDDLEWARE))
        super().__init__(node, messages)
        self._request, self._only = name or self._request, only
        self._answered = {
            each.tool_call_id: each
            for each in messages[len(self.messages) :]
            if isinstance(each, ToolMessage)
        }
        known = {*node.guard.toolbox.contracts, *(each.name for each in runtime.tools)}
        self._misspelt = [] if only else [each for each in self.calls if each.tool not in known]
        asked = [*zip(self.calls, self.reply.tool_calls, strict=False)]  # the unreadable come last
        if only:
            source = next((call.source for call, raw in asked if raw["id"] == only["id"]), "S0")
            self.calls = [Call(only["id"], only["name"], only["args"], source)]
        else:
            self.calls = [call for call, _ in asked if _is_guarded(call.tool, node.guard)]
        given = {call.id: raw["id"] for call, raw in asked}
        self._given_ids = {each.id: given.get(each.id, each.id) for each in self.calls}
        if not self._notes:  # with no middleware, nothing has noted where the messages came from
            self.mark_outside()
            if any(map(is_added, self.messages)):
                self.history.outside["a summary"] = None

    def _enter_task(self, redact: Redactor) -> CallContext:
        node = self.node
        task = node.callers_task() if node.is_sub_agent else node.find(self._request)
        if node.is_sub_agent and not task:
            self.history.outside["another agent's words"] = None
        if not task:
            return super()._enter_task(redact)
        with node.guard.database.transaction():
            context = node.join(task, redact=redact)
            self._count(context.store)
        return context

    def _step_in(self, store: TaskStore) -> int:
        if self._notes.get("reply") == self.reply.id and not self._only:
            return int(self._notes["step"])
        return self._find_step(store, digest([self.reply.id, self.calls[0].id]))

    def gather(self) -> Gathering:
        """Open the reply, and read what earlier runs have made of it. It uses the database."""
        with spend_if_not_owner(self.node):
            store = (context := self.open()).store
        ids = {each.id for each in self.calls}
        gathering = Gathering(self, context, self._given_ids, self._misspelt)
        gathering.absent |= self._answered.keys()  # by middleware, as when a person rejects one
        if self.step > store.last_tried_step:
            return gathering
        if held := self.held(store):  # a call that it left out was kept back, unless it now arrives
            gathering.held |= {each.call.id: each for each in held.verdicts}
            gathering.absent |= ids - gathering.held.keys()
        for row in (rows := calls.of_step(store.database, store.id, self.step)):
            if row.verdict and not row.via and row.verdict["id"] in ids:
                gathering.begun[row.verdict["id"]] = load_call(row.verdict)
        for stored in (results := journal.of_kind(store.database, store.id, "call", self.step)):
            if (result := load_tool_message(stored.raw)).tool_call_id not in ids:
                continue
            if stored.key:
                gathering.ended[result.tool_call_id] = Finished(result)
            elif (stop := stored.record.data.get("stop")) and stop not in WAITING:
                stopped = Stopped(Stop(stop), json.loads(result.text)["error"]["message"])
                gathering.stopped[result.tool_call_id] = Finished(result, stopped)
        if not (held or rows or results):  # the middleware has only recorded the reply
            store.note_untouched(self.step)
        return gathering


class _CallStep(HostStep):
    """One call's part in its reply. The first call that has to wait pauses for all of them."""

    def __init__(
        self, gathering: Gathering, call: Call, state: Any, config: RunnableConfig
    ) -> None:
        super().__init__(gathering.reply, gathering.context.seeing(lambda: state, config), state)
        self._gathering, self._call, self._has_waited = gathering, call, bool(gathering.held)

    async def result(self) -> ToolMessage:
        gathering, call = self._gathering, self._call
        try:
            if call.id not in gathering.ended:
                [gathering.ended[call.id]] = await self._work()
        except GraphBubbleUp:
            gathering.is_paused = True
            raise
        except BaseException as error:
            gathering.error = error
            raise
        finally:
            gathering.notify_change()
        result = self._reply.sign((ended := gathering.ended[call.id]).message)
        if stopped := ended.stopped:  # with `return_direct`, no later message names it
            said = {"stop": str(stopped.stop), "detail": stopped.detail}
            result.response_metadata = result.response_metadata | said
        return await self._with_files(result)

    @property
    def _answer_key(self) -> str:
        return f"{self._reply.mark}:{self._call.source}"  # each task has answers of its own

    async def _judged(self) -> Sequence[Verdict]:
        """Wait for this call's turn, and return the verdicts of all calls that are still to run."""
        gathering, changing = self._gathering, self._context.config.toolbox.changing
        earlier = gathering.before(self._call)
        is_write = self._call.tool in changing
        await self._after([each for each in earlier if is_write or each.tool in changing])
        while True:
            verdicts = await self._refreshed()
            asked = [v.call for v in verdicts if isinstance(v, Awaiting)]
            if not asked and not gathering.held:
                return verdicts
            await self._after(earlier)
            if gathering.held or any(each.id in gathering.arrived for each in asked):
                return await self._refreshed()
            await gathering.wait_for_arrivals(asked[:1])  # it may come with other arguments

    async def _after(self, earlier: Sequence[Call]) -> None:
        """Wait until the earlier calls have ended. Leave the node if one of them has paused."""
        await self._gathering.wait_for_ends(earlier)
        if self._gathering.is_paused:
            pause_silently()

    async def _refreshed(self) -> list[Verdict]:
        """Judge the reply again if a call has arrived with other arguments, or not at all."""
        gathering = self._gathering
        async with gathering.judging:
            if (wanted := gathering.calls) != gathering.judged:
                is_known = all(each.id in gathering.held for each in wanted)
                in_order = sorted([*wanted, *gathering.misspelt], key=lambda c: int(c.source[1:]))
                new = [] if is_known else await self._judge(in_order)
                by_id = {each.call.id: each for each in new} | gathering.held
                gathering.judged, gathering.verdicts = wanted, [by_id[each.id] for each in wanted]
        return gathering.verdicts

    async def _execute(self, verdicts: Sequence[Verdict]) -> list[Finished]:
        gathering, execution, store = self._gathering, self._execution(), self._store
        # A sub-agent shares its caller's task, and must not lift a stop that ends that one's loop.
        is_stopped = store.task.stop and not self._reply.node.is_sub_agent
        if (self._has_waited or is_stopped) and not (self._is_cancelled or gathering.is_reopened):
            gathering.is_reopened = True
            await store.run(store.reopen)
        earlier, results = gathering.before(self._call), gathering.results
        ended = [results[each.id] for each in earlier if each.id in results]
        execution.earlier.follow(toolbox := self._context.config.toolbox, ended)
        kept_back = gathering.absent - gathering.stopped.keys()
        if any(each.id in kept_back and each.tool in toolbox.changing for each in earlier):
            execution.earlier.follow_absent_write()
        finished = await self._run(execution, [v for v in verdicts if v.call.id == self._call.id])
        gathering.ran[self._call.id] = finished[0]
        is_last = all(each.id in gathering.ran | gathering.ended for each in gathering.calls)
        if is_last or finished[0].stopped:
            await self._conclude([*(gathering.results | gathering.ran).values()])
        return finished

    async def _pause(self, now: approval.ReplyStatus) -> approval.ReplyStatus:
        """Pause for the whole reply, with the calls that have really arrived."""
        gathering = self._gathering
        await self._after(gathering.before(self._call))
        gathering.is_reopened = False
        if not gathering.held:
            gathering.is_paused = True  # the others leave, and so free their threads for the rest
            gathering.notify_change()
            await gathering.wait_for_arrivals(gathering.calls)
            now = await self._read_status(await self._refreshed())
        return await super()._pause(now)


def own_words_only(messages: Sequence[BaseMessage], request: str) -> list[BaseMessage]:
    """Relabel each user-role message that has come after the request, or has taken its place."""
    at = next((place for place, each in enumerate(messages) if each.id == request), -1)
    return [
        each if place <= at else as_feedback(each, place) for place, each in enumerate(messages)
    ]
