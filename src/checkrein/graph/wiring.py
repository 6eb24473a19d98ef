"""Joins the nodes, and lets LangGraph call each of them from `invoke` and from `ainvoke`."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda
from langgraph.graph import END, START, StateGraph

from checkrein.graph import chat, routes
from checkrein.graph.begin import begin
from checkrein.graph.entry import Graph, find_invocation
from checkrein.graph.nodes import (
    approve,
    assemble_context,
    execute_tools,
    finish,
    model,
    validate_tools,
)
from checkrein.graph.run import Invocation, Run
from checkrein.runtime.concurrency import on_agent_loop, run_sync
from checkrein.state.budget import Stopped
from checkrein.state.schema import Input, Output, State, Update

Work = Callable[[State, Invocation], Awaitable[Update]]


def build_graph() -> Graph:
    """Return the graph, with no checkpointer. Each run brings its agent's settings."""
    graph = StateGraph(State, input_schema=Input, output_schema=Output)
    graph.add_node("begin", Node("begin", begin))
    for node in (assemble_context, model, validate_tools, approve, execute_tools, finish):
        graph.add_node(node.__name__, Node(node.__name__, _in_task(node)))

    def branch(source: str, route: Callable[[routes.RouteState], str], **targets: str) -> None:
        graph.add_conditional_edges(source, Edge(route), dict[Hashable, str](targets.items()))

    graph.add_edge(START, "begin")
    branch(
        "begin",
        routes.after_begin,
        request="assemble_context",
        held_calls="validate_tools",
        already_ended=END,
    )
    branch(
        "assemble_context",
        routes.after_assembly,
        planned="model",
        stopped="finish",
    )
    branch(
        "model",
        routes.after_model,
        reply="validate_tools",
        unfinished="assemble_context",
        max_steps="finish",
        stopped="finish",
    )
    branch(
        "validate_tools",
        routes.after_validation,
        calls="execute_tools",
        awaiting_approval="approve",
        corrected="assemble_context",
        answered="finish",
        stopped="finish",
    )
    branch("approve", routes.after_approval, decided="execute_tools", awaiting_approval="approve")
    branch(
        "execute_tools",
        routes.after_tools,
        results="assemble_context",
        sub_agent_asks="approve",
        repeated_call="finish",  # a drawing labels the edge with the alphabet's first of these
        typed_answer="finish",
        stopped="finish",
    )
    graph.add_edge("finish", END)
    # The budget ends a run, with a reason. LangGraph's own limit would only raise.
    return graph.compile(name="checkrein").with_config(recursion_limit=10**9)


def _in_task(node: Callable[[State, Run], Awaitable[Update]]) -> Work:
    """Give a node the parts of the task that `begin` has opened."""

    async def work(state: State, invocation: Invocation) -> Update:
        return await node(state, await invocation.enter(state["task"]))

    return work


class Node(Runnable[State, Update]):
    """A node that is written once, as a coroutine for the agent loop."""

    def __init__(self, name: str, work: Work) -> None:
        self.name, self._work = name, work

    def invoke(self, input: State, config: RunnableConfig | None = None, **_: Any) -> Update:
        return run_sync(self._step(input, find_invocation(config, input, None)))

    async def ainvoke(self, input: State, config: RunnableConfig | None = None, **_: Any) -> Update:
        invocation = find_invocation(config, input, asyncio.get_running_loop())
        return await on_agent_loop(self._step(input, invocation))

    async def _step(self, state: State, invocation: Invocation) -> Update:
        if not invocation.hosted:
            return await self._stopping(state, invocation)
        return await chat.for_client(self._stopping, state, invocation)

    async def _stopping(self, state: State, invocation: Invocation) -> Update:
        try:
            return await self._work(state, invocation)
        except Stopped as stopped:
            return {"stop": stopped.stop.value, "detail": stopped.detail}


class Edge(RunnableLambda[Any, str]):
    """A route, called in place. A thread and a callback run would cost more than most nodes."""

    def __init__(self, route: Callable[[Any], str]) -> None:
        super().__init__(route)
        self._route = route

    def invoke(self, input: Any, config: RunnableConfig | None = None, **_: Any) -> str:
        return self._route(input)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **_: Any) -> str:
        return self._route(input)
