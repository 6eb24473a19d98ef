"""`guard.middleware()`: what the guard's tools cannot do from inside a `create_agent` graph.

It notes the user's own words, records each reply, offers only permitted tools, and ends the loop.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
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
from langchain_core.messages import ToolMessage
from langchain_core.runnables import ensure_config

from checkrein.guard.answers import AnswerCheck
from checkrein.guard.runner import Runner
from checkrein.integrations.guarded_tools import STATE, GuardedTool
from checkrein.integrations.host_node import HostNode
from checkrein.integrations.run_input import RunInput
from checkrein.integrations.sub_agents import TaskEnded, below
from checkrein.integrations.turns import ModelTurn, Notes
from checkrein.runtime.concurrency import on_thread


class GuardState(AgentState[Any]):
    checkrein: NotRequired[Annotated[Notes, PrivateStateAttr]]


class GuardMiddleware(AgentMiddleware[GuardState, Any]):
    """Opens tasks and records replies. A hook that runs again finds its work in the storage."""

    state_schema = GuardState

    def __init__(self, runner: Runner, check: AnswerCheck | None) -> None:
        self._runner, self._check = runner, check
        is_needed = check and runner.config.toolbox.sub_agents
        self._checking = replace(runner.config, check_question=check) if is_needed else None

    def before_agent(self, state: GuardState, runtime: Any) -> dict[str, Any]:
        return RunInput(self._runner, self._node(None), state).update()

    async def abefore_agent(self, state: GuardState, runtime: Any) -> dict[str, Any]:
        node = self._node(asyncio.get_running_loop())
        return await on_thread(RunInput(self._runner, node, state).update)

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ExtendedModelResponse[Any]:
        turn = ModelTurn(self._node(None), request, self._check)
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
        turn = ModelTurn(self._node(asyncio.get_running_loop()), request, self._check)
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
            return handler(self._with_check(request))
        try:
            with below(self._node(None), _request_name(request)):
                return handler(request)
        except TaskEnded as ended:
            return _cut_short(request, ended)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        if isinstance(request.tool, GuardedTool):
            return await handler(self._with_check(request))
        try:
            with below(self._node(None), _request_name(request)):
                return await handler(request)
        except TaskEnded as ended:
            return _cut_short(request, ended)

    def _with_check(self, request: ToolCallRequest) -> ToolCallRequest:
        """Hand the check down to sub-agents, for this call only: a guard may serve many agents."""
        tool = request.tool
        if self._checking and isinstance(tool, GuardedTool) and tool.guard is self._runner.config:
            return request.override(tool=tool.model_copy(update={"guard": self._checking}))
        return request

    def _node(self, loop: asyncio.AbstractEventLoop | None) -> HostNode:
        return HostNode(self._runner.config, ensure_config(), loop, in_agent=True)


def _request_name(request: ToolCallRequest) -> str | None:
    notes: Notes | None = request.state.get(STATE)
    return notes["request"] if notes else None


def _cut_short(request: ToolCallRequest, ended: TaskEnded) -> ToolMessage:
    asked = request.tool_call
    text = f"This was ended before it had finished. {ended}"
    return ToolMessage(text, tool_call_id=asked["id"], name=asked["name"], status="error")
