"""`guard.middleware()`: what the guard's tools cannot do from inside a `create_agent` graph.

It notes the user's own words, records each reply, offers only permitted tools, and ends the loop.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Annotated, Any, NotRequired

from langchain.agents.middleware import (
    AgentMiddleware,
    AgentState,
    ExtendedModelResponse,
    ModelRequest,
    ModelResponse,
    ToolCallRequest,
)
from langchain.agents.middleware.types import PrivateStateAttr
from langchain_core.messages import BaseMessage, HumanMessage, RemoveMessage, ToolMessage
from langchain_core.runnables import ensure_config
from langgraph.graph.message import REMOVE_ALL_MESSAGES

from checkrein.graph.position import outermost_checkpoint
from checkrein.guard.answers import AnswerCheck
from checkrein.guard.context import CallContext
from checkrein.guard.held import read_held
from checkrein.guard.late_results import LateResults, Unfinished
from checkrein.guard.opening import NEW_MESSAGE, reconcile_interrupted
from checkrein.guard.request import RunHandle
from checkrein.guard.runner import Runner
from checkrein.guard.verdicts import as_stored, load_call
from checkrein.integrations.guarded_tools import STATE, GuardedTool
from checkrein.integrations.host_node import BY_MIDDLEWARE, HostNode
from checkrein.integrations.replies import is_added
from checkrein.integrations.sub_agents import TaskEnded, below
from checkrein.integrations.turns import ModelTurn, Notes
from checkrein.runtime.concurrency import on_thread, run_sync
from checkrein.runtime.digests import digest
from checkrein.state import calls, tasks
from checkrein.state.budget import RESUMABLE, WAITING, Stop
from checkrein.state.history import History, receipt
from checkrein.state.schema import merge_messages
from checkrein.state.tasks import TaskInfo
from checkrein.state.threads import note_outside


class GuardState(AgentState[Any]):
    checkrein: NotRequired[Annotated[Notes, PrivateStateAttr]]


class GuardMiddleware(AgentMiddleware[GuardState, Any]):
    """Opens tasks and records replies. A hook that runs again finds its work in the storage."""

    state_schema = GuardState

    def __init__(self, runner: Runner, trusted: Collection[str], check: AnswerCheck | None) -> None:
        self._runner, self._trusted, self._check = runner, trusted, check

    def before_agent(self, state: GuardState, runtime: Any) -> dict[str, Any]:
        return _RunInput(self._runner, self._node(None), state).update()

    async def abefore_agent(self, state: GuardState, runtime: Any) -> dict[str, Any]:
        node = self._node(asyncio.get_running_loop())
        return await on_thread(_RunInput(self._runner, node, state).update)

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ExtendedModelResponse[Any]:
        turn = ModelTurn(self._node(None), request, self._trusted, self._check)
        while not (response := turn.begin()):
            with turn.asking() as asked:
                given = handler(asked)
            if response := turn.end(given):
                break
        return response

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ExtendedModelResponse[Any]:
        turn = ModelTurn(
            self._node(asyncio.get_running_loop()), request, self._trusted, self._check
        )
        while not (response := await on_thread(turn.begin)):
            with turn.asking() as asked:
                given = await handler(asked)
            if response := await on_thread(turn.end, given):
                break
        return response

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]
    ) -> Any:
        if isinstance(request.tool, GuardedTool):
            return handler(request)
        try:
            with below(self._node(None), _request_name(request)):
                return handler(request)
        except TaskEnded as ended:
            return _cut_short(request, ended)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        if isinstance(request.tool, GuardedTool):
            return await handler(request)
        try:
            with below(self._node(None), _request_name(request)):
                return await handler(request)
        except TaskEnded as ended:
            return _cut_short(request, ended)

    def _node(self, loop: asyncio.AbstractEventLoop | None) -> HostNode:
        return HostNode(self._runner.config, ensure_config(), loop, in_agent=True)


def _request_name(request: ToolCallRequest) -> str | None:
    notes: Notes | None = request.state.get(STATE)
    return notes["request"] if notes else None


def _cut_short(request: ToolCallRequest, ended: TaskEnded) -> ToolMessage:
    asked = request.tool_call
    text = f"This was ended before it had finished. {ended}"
    return ToolMessage(text, tool_call_id=asked["id"], name=asked["name"], status="error")


class _RunInput:
    """The input of one run: it opens a task, and the model hears what has become of older calls."""

    def __init__(self, runner: Runner, node: HostNode, state: GuardState) -> None:
        self._runner, self._node, self._before = runner, node, state.get("checkrein")
        self._messages = _with_ids(state["messages"], outermost_checkpoint(node.settings))
        self._lacked_ids = any(m.type == "human" and not m.id for m in state["messages"])
        self._said = [m for m in self._messages if m.type == "human" and not is_added(m)]
        self._request = self._said[-1] if self._said else HumanMessage("(none)")
        self._told: list[ToolMessage] = []
        (history := History()).extend(self._messages)
        self._history = history

    def update(self) -> dict[str, Any]:
        """Return the change to the agent's state. It uses the database."""
        node, name = self._node, f"{BY_MIDDLEWARE}{self._request.id}"
        if self._before and self._messages[-1:] != [self._request]:
            name = self._before["request"]  # the run brings no new words
        notes = self._before if self._before and self._before["request"] == name else None
        notes = notes or Notes(request=name, turn=0)
        if node.is_sub_agent and node.callers_task():
            return self._changed(notes)
        if self._history.unheard or any(entry.open_calls for entry in self._history.entries):
            run_sync(self._catch_up(name))
        earlier = len(self._messages) - 1
        node.open(name, self._request, earlier, self._tell, redact=node.guard.redactor())
        return self._changed(notes)

    def _changed(self, notes: Notes) -> dict[str, Any]:
        if not self._told and not self._lacked_ids:
            return {STATE: notes}
        messages = merge_messages(self._messages, [self._told])
        return {STATE: notes, "messages": [RemoveMessage(REMOVE_ALL_MESSAGES), *messages]}

    async def _catch_up(self, name: str) -> None:
        """Find out about writes in doubt, and carry out approved ones, before the model is told."""
        request, handle = self._node.request(name), RunHandle(self._node.loop)
        database = self._node.guard.database
        found = await database.threads.run(tasks.current, database, request.thread_id)
        if found and found[0].principal.key == request.principal.key:
            await reconcile_interrupted(self._node.guard, request, handle)
            await self._runner.run_owed(request, handle)

    def _tell(self, context: CallContext, before: Sequence[TaskInfo]) -> None:
        """Note the user's words and any outside content, and make the results of older calls."""
        store, is_known = context.store, bool(self._before)
        if store.task.stop in RESUMABLE - WAITING - {Stop.cancelled}:
            tasks.reopen(store.database, store.id)  # the same request is sent again
        if source := self._outside(is_known):
            note_outside(store.database, store.thread, source)
        for each in [] if self._node.is_sub_agent else self._said[-1 if is_known else 0 :]:
            context.origins.index.add_words("user", digest([each.id, each.text]), [each.text])
        has_open = any(entry.open_calls for entry in self._history.entries)
        # With no earlier task, open calls are those of this very request, which is sent again.
        task = before[-1] if before else store.task if has_open else None
        left = _unfinished(context, task) if task else None
        # Other middleware closes an open call with words of its own, which may be untrue.
        ours = {each.call.id for each in LateResults(context).judged(left)} if left else set()
        newest = max((n for n, m in enumerate(self._messages) if m.type == "ai"), default=0)
        kept = [
            each
            for place, each in enumerate(self._messages)
            if place < newest or receipt(each) or getattr(each, "tool_call_id", None) not in ours
        ]
        if len(kept) < len(self._messages):
            self._messages, self._history = kept, History()
            self._history.extend(kept)
        self._told = LateResults(context, self._request.text).results(
            self._history, left, NEW_MESSAGE
        )

    def _outside(self, is_known: bool) -> str | None:
        if self._node.is_sub_agent:
            return "another agent's words"
        if not is_known and any(map(is_added, self._messages)):
            return "a summary"
        unread = self._before.get("reads") if self._before else None
        return next(iter(self._history.outside), unread)


def _with_ids(messages: Sequence[BaseMessage], checkpoint: object) -> list[BaseMessage]:
    """Give each user message an id, which names its task. deepagents leaves some with none."""
    return [
        each.model_copy(update={"id": digest([checkpoint, place, each.content])[:24]})
        if each.type == "human" and not each.id
        else each
        for place, each in enumerate(messages)
    ]


def _unfinished(context: CallContext, task: TaskInfo) -> Unfinished:
    """Return the calls at which a task had paused, or was cut off."""
    database = context.store.database
    rows = calls.of_task(database, task.id, task.thread_id)
    rows = [row for row in rows if row.task == task.id and row.verdict and not row.via]
    step = max((row.step for row in rows), default=0)
    if held := read_held(database, task.id, step):
        return Unfinished(task.id, step, held.verdicts)
    verdicts = [as_stored(load_call(r.verdict), r) for r in rows if r.verdict and r.step == step]
    return Unfinished(task.id, step, verdicts)
