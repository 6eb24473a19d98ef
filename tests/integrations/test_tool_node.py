"""`tool_node` in a graph that is not ours."""

import asyncio
import json
import operator
import time
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import create_react_agent, tools_condition
from langgraph.types import Command, RetryPolicy, Send, interrupt
from support.agents import codes, lookup_tool, results, scripted

from checkrein import Budget, CheckreinError, NotOwner, Principal, ToolError, tool, tool_node
from checkrein.testing import ScriptedModel, call
from checkrein.tools.builtin import ask_user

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


def test_an_approved_write_that_one_in_doubt_held_up_runs_when_the_model_asks_again():
    shop = Shop(fail=ToolError("timeout"))

    def settling(node):
        def tools(state):
            for action in node.storage.unsettled():
                node.storage.settle(action.id, done=True)
            return node.invoke(state)

        return tools

    graph = shop.graph([[A, B], [A, B]], writes="ask", around=settling)
    one = graph.invoke(decide(graph.invoke(ask(), CONFIG)), CONFIG)
    state = graph.invoke(decide(one), CONFIG)
    assert "__interrupt__" not in state and shop.paid == ["A", "B"]
    assert "already_done" in results(state["messages"])[2]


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
                node.storage.settle(action.id, done=False, retry=False)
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


def loop(think, node, *, state=MessagesState, route=tools_condition, saver=None):
    graph = StateGraph(state).add_node("model", think).add_node("tools", node)
    graph.add_edge(START, "model").add_conditional_edges("model", route)
    return graph.add_edge("tools", "model").compile(saver)


def fanned(inner, sent):
    """A graph that runs `inner` once for each input that `sent(state)` gives, all at once."""
    graph = StateGraph(MessagesState).add_node("worker", inner)
    graph.add_conditional_edges(START, lambda state: [Send("worker", s) for s in sent(state)])
    return graph.compile(InMemorySaver())


def test_calls_that_share_an_id_each_run_as_asked_and_keep_their_results():
    shop, same = Shop(), {"id": "call_0"}
    state = shop.graph([[A | same, B | same], call("refund", order="C") | same]).invoke(
        ask(), CONFIG
    )
    assert shop.paid == ["A", "B", "C"]
    assert [each["data"][-1] for each in results(state["messages"])] == ["A", "B", "C"]
    assert {m.tool_call_id for m in state["messages"] if m.type == "tool"} == {"call_0"}


@pytest.mark.parametrize("kept", [1, 2])
def test_a_task_outlasts_the_trimming_of_its_request(kept):
    shop, seen = Shop(), []
    reads = [call("lookup", key=key) for key in "abcd"]
    model = ScriptedModel([A, *reads[:2], A, *reads[2:], "Done."])

    def think(state):
        old = [RemoveMessage(each.id) for each in state["messages"][:-kept]]
        return {"messages": [*old, model.invoke(state["messages"])]}

    node = tool_node([shop.refund, lookup_tool(seen)], writes="allow", budget=Budget(calls=5))
    loop(think, node, saver=InMemorySaver()).invoke(ask(), CONFIG)
    assert (shop.paid, seen, len(node.storage.tasks("t"))) == (["A"], ["a", "b", "c"], 1)


def test_a_request_that_is_built_anew_at_each_step_is_still_one_task():
    seen = []
    model = ScriptedModel([*(call("lookup", key=key) for key in "abc"), "Done."] * 2)
    node = tool_node([lookup_tool(seen)], budget=Budget(attempts=2))

    def tools(state):
        return node.invoke({"messages": [HumanMessage("Help."), *state["messages"][1:]]})

    graph = loop(lambda state: {"messages": [model.invoke(state["messages"])]}, tools)
    graph.invoke(ask())
    graph.invoke(ask())
    assert seen == [*"abab"]


@pytest.mark.parametrize("said", [("user", "Help."), {"role": "user", "content": "Help."}])
def test_a_request_that_is_no_message_object_is_one_task_through_a_pause_and_a_retry(said):
    shop, tries = Shop(), []

    def tools(state):
        update = node.invoke(state)
        tries.append(1)
        if len(tries) == 1:
            raise ConnectionError
        return update

    node, model = tool_node([shop.refund], writes="ask"), ScriptedModel([A, "Done."] * 2)
    graph = StateGraph(Appended).add_edge(START, "model").add_edge("tools", "model")
    graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_node("tools", tools, retry_policy=RetryPolicy(initial_interval=0, jitter=False))
    graph = graph.add_conditional_edges("model", tools_condition).compile(InMemorySaver())
    for paid in ("A", "AA"):
        done = graph.invoke(decide(graph.invoke({"messages": [said]}, CONFIG)), CONFIG)
        assert (done["messages"][-1].text, "".join(shop.paid)) == ("Done.", paid)


def test_a_reply_that_comes_alone_is_not_taken_for_an_earlier_one():
    shop = Shop()
    node = tool_node([shop.refund], writes="allow", unattended=True)
    replies = [AIMessage("", tool_calls=[A | {"id": "1"}], id=name) for name in ("1", "1", "2")]
    told = [node.invoke([reply], CONFIG)[0] for reply in replies]
    assert shop.paid == ["A"] and "cannot see" in told[2].text
    assert [each.status for each in told] == ["success", "success", "error"]


def test_calls_that_are_sent_one_by_one_share_the_budget_the_ledger_and_their_rule():
    balance = [100]

    @tool(effect="write", rule=lambda args: args["amount"] <= balance[0])
    def withdraw(amount: int) -> str:
        """Take money out of the account."""
        time.sleep(0.05)
        balance[0] -= amount
        return "taken"

    def each_call(state):
        *before, reply = state["messages"]
        alone = [AIMessage("", tool_calls=[each]) for each in reply.tool_calls]
        return [Send("tools", {"messages": [*before, each]}) for each in alone] or END

    shop, takes = Shop(), [call("withdraw", amount=amount) for amount in (60, 70)]
    model = ScriptedModel([[*takes, A], [A], [B], "Done."])
    node = tool_node([withdraw, shop.refund], writes="allow", budget=Budget(calls=4))
    graph = loop(lambda s: {"messages": [model.invoke(s["messages"])]}, node, route=each_call)
    state = graph.invoke(ask(), CONFIG)
    assert balance[0] in (30, 40) and shop.paid == ["A"]
    assert codes(state["messages"])[-1] == "budget_exhausted"


def test_subgraphs_that_work_on_one_request_take_turns_to_write(location):
    class Item(MessagesState):
        order: Annotated[str, lambda _, new: new]

    def think(state):
        first = state["messages"][-1].type == "human"
        asked = [call("refund", order=state["order"]) | {"id": "1"}] if first else []
        return {"messages": [AIMessage("Done.", tool_calls=asked)]}

    shop = Shop(rule=lambda _: time.sleep(0.02))
    inner = loop(think, tool_node([shop.refund], writes="allow", storage=location), state=Item)
    graph = fanned(inner, lambda state: [state | {"order": order} for order in "ABC"])
    told = results(graph.invoke(ask(), CONFIG)["messages"])
    assert sorted(shop.paid) == sorted(each["data"][-1] for each in told) == [*"ABC"]


def test_a_request_withdraws_what_came_before_it_but_not_what_runs_beside_it():
    def script(messages):
        return call("ask_user", question=messages[0].text) if len(messages) == 1 else "Done."

    model, node = ScriptedModel(script), tool_node([ask_user])
    inner = loop(lambda state: {"messages": [model.invoke(state["messages"])]}, node)
    graph = fanned(inner, lambda state: map(ask, state["messages"][-1].text))
    graph.invoke(ask("ab"), CONFIG)
    pauses = graph.invoke(ask("cd"), CONFIG)["__interrupt__"]
    assert sorted(wait.note for wait in node.storage.waiting()) == ["c", "d"]
    pauses = graph.invoke(Command(resume={p.id: "Yes." for p in pauses}), CONFIG)["__interrupt__"]
    assert all('"results"' in pause.value["detail"] for pause in pauses)
    answers = {p.id: {"results": {p.value["waiting"][0]["id"]: "Yes."}} for p in pauses}
    told = results(graph.invoke(Command(resume=answers), CONFIG)["messages"])
    assert [each["data"] for each in told] == ["Yes.", "Yes."]


@pytest.mark.parametrize("writes", ["allow", "ask"])
def test_a_write_that_was_settled_as_done_is_not_made_again_by_a_model_that_never_heard_so(writes):
    shop = Shop(fail=ToolError("timeout"))
    graph = shop.graph([A], writes=writes)
    state = graph.invoke(ask(), CONFIG)
    if writes == "ask":
        graph.invoke(decide(state), CONFIG)
    [action] = shop.node.storage.unsettled()
    shop.node.storage.settle(action.id, done=True, result="refunded")
    told = results(graph.invoke(ask("Try again."), CONFIG)["messages"])[-1]
    assert (told["data"], "already_done" in told, shop.paid) == ("refunded", True, ["A"])


def test_a_sub_agent_whose_model_fails_says_so_and_lists_its_writes():
    shop = Shop()
    child, _ = scripted([A, ValueError("It is down.")], shop.refund, writes="allow")
    clerk = child.as_tool(name="clerk", description="Handles refunds for one order.")
    state = shop.graph([call("clerk", task="Refund A")], clerk).invoke(ask(), CONFIG)
    [told] = results(state["messages"])
    assert (told["error"]["code"], told["writes_so_far"][0]["status"]) == ("unavailable", "done")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_where_it_cannot_stand_it_says_what_to_do():
    node = tool_node([lookup_tool()])
    with pytest.raises(CheckreinError, match=r"checkrein\.Guard"):
        create_react_agent(ScriptedModel([]), node)
    with pytest.raises(CheckreinError, match="not bare calls"):
        node.invoke([call("lookup", key="a")])
