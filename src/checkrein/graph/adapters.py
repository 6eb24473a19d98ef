"""Lets LangGraph call a node that is written once, as a coroutine, from `invoke` and `ainvoke`."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import wraps
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda

from checkrein.graph.entry import find_caller
from checkrein.runs import chat
from checkrein.runs.run import Caller, Run
from checkrein.runs.setup import Setup
from checkrein.runtime.concurrency import on_agent_loop, run_sync
from checkrein.state.budget import Stopped
from checkrein.state.schema import State, Update


class Node(Runnable[State, Update]):
    def __init__(self, work: Callable[[State, Caller], Awaitable[Update]], setup: Setup) -> None:
        self.name, self._work, self._setup = work.__name__, work, setup

    def invoke(self, input: State, config: RunnableConfig | None = None, **_: Any) -> Update:
        return run_sync(self._step(input, find_caller(self._setup, config, None)))

    async def ainvoke(self, input: State, config: RunnableConfig | None = None, **_: Any) -> Update:
        caller = find_caller(self._setup, config, asyncio.get_running_loop())
        return await on_agent_loop(self._step(input, caller))

    async def _step(self, state: State, caller: Caller) -> Update:
        if void := await chat.void_messages(state, caller):
            state = {**state, "messages": [m for m in state["messages"] if m not in void]}
        try:
            update = await self._work(state, caller)
        except Stopped as stopped:
            update = {"stop": stopped.stop.value, "detail": stopped.detail}
        if caller.run and caller.run.chat_ui:
            update = await chat.presented(update, state, caller.run)
        if caller.lease:
            await caller.lease.confirm()  # a holder that has lost the thread must not write to it
        else:
            await self._setup.database.threads.run(caller.count_time)
        return chat.removing(void, update)


def in_task(
    node: Callable[[State, Run], Awaitable[Update]],
) -> Callable[[State, Caller], Awaitable[Update]]:
    """Every node after `begin` works with the parts of the task that it opened."""

    @wraps(node)
    async def work(state: State, caller: Caller) -> Update:
        return await node(state, await caller.enter(state["task"]))

    return work


class Edge(RunnableLambda[Any, str]):
    """A route, called in place. A thread and a callback run would cost more than most nodes."""

    def __init__(self, route: Callable[[Any], str]) -> None:
        super().__init__(route)
        self._route = route

    def invoke(self, input: Any, config: RunnableConfig | None = None, **_: Any) -> str:
        return self._route(input)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **_: Any) -> str:
        return self._route(input)
