"""An agent that pays out the orders that its user names, and the graphs that host it."""

import asyncio
import itertools
import json
import operator
from typing import Annotated, TypedDict

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import RetryPolicy

from checkrein import Agent, tool
from checkrein.testing import ScriptedModel, call

RETRY = RetryPolicy(initial_interval=0, max_attempts=5, jitter=False)
_memos = itertools.count()


class Payouts:
    """ "Pay A B" pays A and then B. No two replies word a payment alike, so only the identity
    of the task can keep a repeated step from paying again."""

    def __init__(self, **options):
        self.paid = []
        self.faults, self.outages = [], []  # each is raised once: after a payment, or by the model

        @tool(effect="write")
        def pay(order: str, memo: str) -> str:
            """Pay out one order."""
            self.paid.append(order)
            if self.faults:
                raise self.faults.pop()
            return order

        self.model = ScriptedModel(self._reply)
        self.agent = Agent(self.model, [pay], **{"writes": "allow", **options})
        self.graph = self.agent.graph

    def _reply(self, messages):
        if self.outages:
            raise self.outages.pop()
        asked = max(index for index, message in enumerate(messages) if message.type == "human")
        orders = messages[asked].text.split()[1:]
        done = [json.loads(m.text).get("data") for m in messages[asked:] if m.type == "tool"]
        if len(done) < len(orders):
            return call("pay", order=orders[len(done)], memo=f"Wording {next(_memos)}")
        return f"Paid {' '.join(map(str, done))}"


class Answers(TypedDict):
    answers: Annotated[list[str], operator.add]


def host(node, state=Answers, *, route=None, saver=InMemorySaver, **options):
    """A graph of one node, named "desk". A `route` gives the `Send`s that lead to it."""
    graph = StateGraph(state).add_node("desk", node, **options)
    graph.add_conditional_edges(START, route or (lambda _: "desk"))
    return graph.compile(saver and saver())


def thread(name="t"):
    return {"configurable": {"thread_id": name}}


async def _last(stream):
    return [chunk async for chunk in stream][-1]


#: Each way to run a graph, as a function from the graph and its arguments to the last state.
ROUTES = {
    "invoke": lambda graph, *given, **more: graph.invoke(*given, **more),
    "ainvoke": lambda graph, *given, **more: asyncio.run(graph.ainvoke(*given, **more)),
    "stream": lambda graph, *given, **more: [*graph.stream(*given, stream_mode="values", **more)][
        -1
    ],
    "astream": lambda graph, *given, **more: asyncio.run(
        _last(graph.astream(*given, stream_mode="values", **more))
    ),
}
