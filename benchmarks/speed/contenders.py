"""Each contender is built on a SQLite file, and gives a function that runs the work once."""

import asyncio
import os
import sqlite3
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypedDict

from langchain.agents import AgentState, create_agent, middleware
from langchain_core.messages import ToolMessage
from langchain_core.tools import StructuredTool
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, StateGraph
from langgraph.graph.message import _messages_delta_reducer

from benchmarks.speed.work import Model, Work, read_page
from checkrein import Agent, Budget, tool

os.environ.update(LANGSMITH_TRACING="false", OPENAI_AGENTS_DISABLE_TRACING="1")

Runner = Callable[[str], str | None]  # from a thread id to the answer
# The same journal and flushing as checkrein's own connection.
PRAGMAS = "PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL"
_LIMIT = 10**6
_Delta = Annotated[list[Any], DeltaChannel(_messages_delta_reducer)]


class DeltaState(AgentState[Any]):
    messages: _Delta  # type: ignore[misc]


class FloorState(TypedDict):
    messages: _Delta


def our_agent(work: Work, path: Path | None) -> Agent[Any]:
    """The defaults, but for a budget that is large enough for the work."""
    budget = Budget(steps=_LIMIT, calls=_LIMIT, attempts=_LIMIT, seconds=_LIMIT)
    return Agent(
        Model(work=work),
        [tool(work.tool, effect="read", outside=False)],
        budget=budget,
        storage=path,
    )


def checkrein(work: Work, path: Path) -> Runner:
    agent = our_agent(work, path)
    return lambda thread: agent.run("Read the report.", thread_id=thread).answer


def stock_guards() -> list[Any]:
    return [
        middleware.ModelCallLimitMiddleware(run_limit=_LIMIT),
        middleware.ToolCallLimitMiddleware(run_limit=_LIMIT),
        middleware.ModelRetryMiddleware(),
        middleware.ToolRetryMiddleware(),
        middleware.PIIMiddleware("email", apply_to_output=True, apply_to_tool_results=True),
        middleware.HumanInTheLoopMiddleware({"send_notice": True}),
    ]


def peer_graph(work: Work, saver: Any, guards: bool, delta: bool) -> Any:
    return create_agent(
        Model(work=work),
        [work.tool],
        middleware=stock_guards() if guards else [],
        state_schema=DeltaState if delta else None,
        checkpointer=saver,
    )


def graph_arguments(thread: str) -> dict[str, Any]:
    return {
        "input": {"messages": [{"role": "user", "content": "Read the report."}]},
        "config": {"configurable": {"thread_id": thread}, "recursion_limit": _LIMIT},
        "durability": "sync",
    }


def saver_at(path: Path) -> SqliteSaver:
    connection = sqlite3.connect(path, check_same_thread=False)
    connection.executescript(PRAGMAS)
    saver = SqliteSaver(connection)
    saver.setup()
    return saver


def _runner(graph: Any) -> Runner:
    return lambda thread: graph.invoke(**graph_arguments(thread))["messages"][-1].content


def langchain(work: Work, path: Path, guards: bool = False, delta: bool = False) -> Runner:
    return _runner(peer_graph(work, saver_at(path), guards, delta))


def floor(work: Work, path: Path) -> Runner:
    """The four nodes, with no guard in any of them."""
    model, reader = Model(work=work), StructuredTool.from_function(read_page)

    def execute(state: FloorState) -> dict[str, list[ToolMessage]]:
        return {"messages": [reader.invoke(call) for call in state["messages"][-1].tool_calls]}

    graph = StateGraph(FloorState)
    graph.add_node("assemble", lambda state: {})
    graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_node("validate", lambda state: {})
    graph.add_node("execute", execute)
    graph.add_edge(START, "assemble").add_edge("assemble", "model")
    graph.add_conditional_edges(
        "model", lambda state: "validate" if state["messages"][-1].tool_calls else END
    )
    graph.add_edge("validate", "execute").add_edge("execute", "assemble")
    return _runner(graph.compile(saver_at(path)))


def pydantic_ai(work: Work, path: Path) -> Runner:
    """It stores nothing: its durable execution needs a separate system."""
    import pydantic_ai as ai
    from pydantic_ai.models.function import FunctionModel

    async def reply(messages: list[Any], _: Any) -> ai.ModelResponse:
        last = messages[-1].parts[-1]
        page = work.next_page(last.content if last.part_kind == "tool-return" else None)
        part = ai.ToolCallPart("read_page", {"page": page}) if page else ai.TextPart("done")
        # Without a reported usage, the test model would count the whole history's tokens.
        return ai.ModelResponse([part], usage=ai.RequestUsage(input_tokens=1, output_tokens=1))

    agent = ai.Agent(FunctionModel(reply), tools=[read_page])
    limits = ai.UsageLimits(request_limit=_LIMIT)
    return lambda _: asyncio.run(agent.run("Read the report.", usage_limits=limits)).output


def openai_agents(work: Work, path: Path) -> Runner:
    """Its SQLite session stores the messages, but no checkpoint to resume a turn from."""
    import agents
    from agents.testing import assistant_message, function_call

    class Scripted(agents.Model):
        async def get_response(self, *_: Any, **request: Any) -> agents.ModelResponse:
            page = work.next_page(request["input"][-1].get("output"))
            call = function_call("read_page", {"page": page}, call_id=f"c{page}")
            output = [call if page else assistant_message("done")]
            return agents.ModelResponse(output, agents.Usage(), None)

        def stream_response(self, *_: Any, **__: Any) -> Any:
            raise NotImplementedError("nothing is streamed here")

    agent = agents.Agent("reader", model=Scripted(), tools=[agents.function_tool(read_page)])

    def run(thread: str) -> str:
        session = agents.SQLiteSession(thread, path)
        running = agents.Runner.run(agent, "Read the report.", max_turns=_LIMIT, session=session)
        return str(asyncio.run(running).final_output)

    return run


OURS, BARE, GUARDED = "checkrein", "create_agent", "create_agent, guards, delta"
CONTENDERS: dict[str, Callable[[Work, Path], Runner]] = {
    OURS: checkrein,
    BARE: langchain,
    "create_agent, guards": partial(langchain, guards=True),
    "create_agent, delta": partial(langchain, delta=True),
    GUARDED: partial(langchain, guards=True, delta=True),
    "four bare nodes, delta": floor,
    "pydantic-ai": pydantic_ai,
    "openai-agents": openai_agents,
}
