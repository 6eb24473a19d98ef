"""`tool_node` in a graph that is not ours."""

import asyncio
import json
import operator
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import tools_condition
from langgraph.types import Command, RetryPolicy, interrupt
from support.agents import codes, lookup_tool, results, scripted

from checkrein import CheckreinError, NotOwner, Principal, ToolError, tool, tool_node
from checkrein.testing import ScriptedModel, call

CONFIG = {"configurable": {"thread_id": "t"}}
ANN, BOSS = Principal("ann", "north"), Principal("bo", "north", ["supervisor"])
A, B = call("refund", order="A"), call("refund", order="B")


class Appended(TypedDict):
    messages: Annotated[list, operator.add]


class Shop:
    def __init__(self, location=None, fail=None, **declared):
        self.location, self.paid, self.saver = location, [], InMemorySaver()

        @tool(effect="write", **declared)
        def refund(order: str) -> str:
            """Pay an order's price back."""
            self.paid.append(order)
            if fail:
                raise fail
            return f"refunded {order}"

        self.refund = refund

    def graph(self, replies, *tools, state=MessagesState, around=None, **settings):
        """Its model gives the `replies` in turn after each request, with new ids each time."""

        def script(messages):
            asked = max(i for i, m in enumerate(messages) if m.type == "human")
            return [*replies, "Done."][sum(m.type == "ai" for m in messages[asked:])]

        model, settings = ScriptedModel(script), {"writes": "allow"} | settings
        node = self.node = tool_node([self.refund, *tools], storage=self.location, **settings)
        graph = StateGraph(state)
        graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
        retry = RetryPolicy(initial_interval=0, jitter=False)
        graph.add_node("tools", around(node) if around else node, retry_policy=retry)
        graph.add_edge(START, "model").add_conditional_edges("model", tools_condition)
        return graph.add_edge("tools", "model").compile(self.saver)


def ask(text="Help."):
    return {"messages": [HumanMessage(text)]}


def decide(state, kind="approve", index=0):
    action = state["__interrupt__"][0].value["action_requests"][index]["id"]
    return Command(resume={"decisions": [{"type": kind, "action_id": action}]})


def test_calls_pass_the_gates_and_a_write_is_made_once_for_each_request():
    shop = Shop(rule=lambda args: None if args["order"] == "A" else "No such order.")
    graph = shop.graph([[A, B, call("lookup", key="k"), call("nothing")], A], lookup_tool())
    state = asyncio.run(graph.ainvoke(ask(), CONFIG))
    assert codes(state["messages"]) == [None, "invalid_arguments", None, "unknown_tool", None]
    assert "already_done" in results(state["messages"])[-1] and shop.paid == ["A"]
    graph.invoke(ask("Once more."), CONFIG)
    assert shop.paid == ["A", "A"]
    first, _ = shop.node.storage.tasks("t")
    assert "refunded A" in shop.node.storage.trace(first.id).to_text()


def test_approval_is_an_interrupt_that_survives_restarts_and_bad_answers(location):
    shop = Shop(location)

    def go(given):
        return shop.graph([[A, B]], writes="ask").invoke(given, CONFIG)

    both = go(ask())
    assert len(shop.node.storage.pending()) == 2
    refused = go(Command(resume={"decisions": [{"type": "approve"}]}))
    assert "malformed" in refused["__interrupt__"][0].value["detail"]
    one = go(decide(both, "reject"))
    assert "not awaiting" in go(decide(both))["__interrupt__"][0].value["detail"]
    done = go(decide(one))
    assert (codes(done["messages"]), shop.paid) == (["rejected", None], ["B"])
    assert shop.node.storage.pending() == []


def test_a_refused_approval_does_not_count_when_a_supervisor_later_rejects():
    shop = Shop(approvers=["supervisor"])
    graph = shop.graph([A])
    paused = graph.invoke(ask(), CONFIG, context=ANN)
    graph.invoke(decide(paused), CONFIG, context=ANN)
    with pytest.raises(NotOwner):
        graph.invoke(None, CONFIG, context=Principal("eve"))
    done = graph.invoke(
        decide(paused, "reject"), CONFIG, context={"principal": ANN, "approver": BOSS}
    )
    assert (codes(done["messages"]), shop.paid) == (["rejected"], [])


@pytest.mark.parametrize("state", [MessagesState, Appended])
@pytest.mark.parametrize("repeatable", [False, True])
def test_retries_and_time_travel_repeat_no_write(state, repeatable):
    shop, tries = Shop(repeatable=repeatable), []

    def flaky(node):
        def tools(state):
            update = node.invoke(state)
            tries.append(1)
            if len(tries) == 1:
                raise ConnectionError
            return update

        return tools

    graph, wanted = shop.graph([A, B, A], state=state, around=flaky), "ABA" if repeatable else "AB"
    graph.invoke(ask(), CONFIG)
    assert "".join(shop.paid) == wanted
    for earlier in [*graph.get_state_history(CONFIG)][1:]:
        assert graph.invoke(None, earlier.config)["messages"][-1].text == "Done."
    assert "".join(shop.paid) == wanted


def test_a_write_in_doubt_is_not_repeated_by_a_later_request():
    shop = Shop(fail=ToolError("timeout"))
    graph = shop.graph([A])
    graph.invoke(ask(), CONFIG)
    state = graph.invoke(ask("Try again."), CONFIG)
    assert (codes(state["messages"]), shop.paid) == (["outcome_unknown"] * 2, ["A"])


def test_outside_content_makes_a_write_ask_and_a_large_result_comes_whole():
    @tool(effect="read", outside=True)
    def page() -> str:
        """Read a long page of the web."""
        return "word " * 50_000

    shop = Shop()
    state = shop.graph([call("page"), A], page).invoke(ask(), CONFIG)
    assert len(results(state["messages"])[0]["data"]) == 250_000
    assert "__interrupt__" in state and shop.paid == []


def test_a_tools_own_interrupt_gets_its_own_answer():
    @tool(effect="write", approval=True)
    def send() -> str:
        """Send a letter once a person has worded it."""
        return f"sent {interrupt('Words?')}"

    graph = Shop().graph([call("send")], send)
    [asked] = graph.invoke(decide(graph.invoke(ask(), CONFIG)), CONFIG)["__interrupt__"]
    [wait] = asked.value["waiting"]
    done = graph.invoke(Command(resume={"results": {wait["id"]: "你好"}}), CONFIG)
    assert (wait["note"], results(done["messages"])[0]["data"]) == ("Words?", "sent 你好")


def test_a_sub_agents_approval_comes_up():
    shop = Shop(approval=True)
    child, _ = scripted([A, "Refunded."], shop.refund, writes="allow")
    clerk = child.as_tool(name="clerk", description="Handles refunds for one order.")
    graph = shop.graph([call("clerk", task="Refund A")], clerk)
    done = graph.invoke(decide(graph.invoke(ask(), CONFIG)), CONFIG)
    assert (results(done["messages"])[0]["data"], shop.paid) == ("Refunded.", ["A"])


def test_it_can_be_invoked_by_itself():
    node = tool_node([lookup_tool()])
    broken = {"name": "lookup", "args": "{", "id": "2", "error": None}
    asked = [call("lookup", key="a") | {"id": "1"}]
    answers = node.invoke([AIMessage("", tool_calls=asked, invalid_tool_calls=[broken])])
    assert [(m.tool_call_id, m.status) for m in answers] == [("1", "success"), ("2", "error")]
    assert json.loads(answers[0].text)["data"] == "value of a"
    with pytest.raises(CheckreinError, match="holds a model's reply"):
        node.invoke({"history": []})


@pytest.mark.parametrize("first", ["retry", "approval"])
def test_two_branches_that_each_hold_an_approval_for_one_write_make_it_once(first):
    outage, paid = [ToolError("outcome_unknown")], []

    @tool(effect="write")
    def pay(order: str) -> str:
        """Pay for an order."""
        if outage:
            raise outage.pop()
        paid.append(order)
        return "paid"

    def settling(node):
        def tools(state, config):
            for action in node.storage.unsettled():
                node.storage.settle(action.id, done=False)
            return node.invoke(state, config)

        return tools

    wanted = call("pay", order="A")
    graph = Shop().graph([wanted, wanted], pay, writes="ask", around=settling)
    paused = graph.invoke(ask(), CONFIG)
    before = graph.get_state(CONFIG).config
    paused = graph.invoke(decide(paused), CONFIG)  # its outcome is unknown, so the model asks anew
    later = graph.get_state(CONFIG).config
    branches = {"retry": (None, before), "approval": (decide(paused), later)}
    for given, config in (branches.pop(first), *branches.values()):
        graph.invoke(given, config, interrupt_after=["tools"])
    assert paid == ["A"]
