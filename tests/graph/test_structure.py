"""The graph shows its exits, and a run that waits costs no thread."""

import asyncio
import threading

import pytest
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from support.agents import lookup_tool, scripted

from checkrein import Agent, Budget, tool
from checkrein.testing import ScriptedModel, call

RUNS = 45


@pytest.mark.parametrize(
    ("exit", "script", "budget"),
    [
        ("answered", ["Done."], Budget()),
        ("max_steps", [call("lookup", key="a")], Budget(steps=1)),
        ("repeated_call", [call("lookup", key="a")] * 3, Budget()),
    ],
)
def test_a_conditional_edge_names_each_exit_and_a_run_leaves_by_it(exit, script, budget):
    graph = scripted(script, lookup_tool(), budget=budget)[0].graph
    named = {
        (edge.source, edge.target)
        for edge in graph.get_graph().edges
        if edge.conditional and exit in str(edge.data)
    }
    *_, before, last = graph.stream({"messages": "Go."}, stream_mode="updates")
    [(source, update)], [target] = before.items(), last
    assert (update["stop"], target) == (exit, "finish")
    assert (source, target) in named


def threads_while_waiting(where, host):
    """How many threads the process has while `RUNS` runs wait, beyond those that it had."""
    arrived, release = [], threading.Event()

    async def wait(here):
        if here == where:
            arrived.append(here)
            while not release.is_set():
                await asyncio.sleep(0.05)

    class Model(ScriptedModel):
        async def _agenerate(self, messages, *_, **__):
            if messages[-1].type == "tool":
                return ChatResult(generations=[ChatGeneration(message=AIMessage("Done."))])
            await wait("model")
            asking = AIMessage("", tool_calls=[{**call("slow"), "id": "a"}])
            return ChatResult(generations=[ChatGeneration(message=asking)])

    @tool(effect="write" if where == "write" else "read", timeout=120)
    async def slow() -> str:
        """Wait for a slow service."""
        await wait(where)
        return "ready"

    agent = Agent(Model([], disable_streaming=True), [slow], writes="allow")

    async def one():
        if host == "graph":
            return (await agent.graph.ainvoke({"messages": "Go."}))["answer"]
        return (await agent.arun("Go.")).answer

    async def main():
        before, runs = threading.active_count(), []
        for number in range(1, RUNS + 1):  # one by one, so that no burst of work needs threads
            runs.append(asyncio.create_task(one()))
            while len(arrived) < number:
                assert not runs[-1].done(), runs[-1].result()
                await asyncio.sleep(0.002)
        during = threading.active_count()
        release.set()
        assert await asyncio.gather(*runs) == ["Done."] * RUNS
        return during - before

    return asyncio.run(main())


@pytest.mark.parametrize(
    ("where", "host"), [("model", "arun"), ("read", "graph"), ("write", "arun")]
)
def test_runs_that_wait_for_an_async_model_or_tool_hold_no_thread_each(where, host):
    assert threads_while_waiting(where, host) < RUNS / 3
