"""Guarded `create_agent` apps as the nodes of a larger graph: supervisors, handoffs, fan-outs."""

import pytest
from langchain.agents import create_agent
from langchain.tools import ToolRuntime
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.tools import tool as their_tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Command, Send
from support.agents import results
from support.payouts import RETRY, host, thread

from checkrein import Budget, Guard, Later, tool, tool_node
from checkrein.testing import ScriptedModel, call

REQUEST = {"messages": [HumanMessage("Refund my orders.", id="m1")]}


@their_tool
def transfer(runtime: ToolRuntime) -> Command:
    """Hand the conversation to the other agent."""
    done = ToolMessage("{}", name="transfer", tool_call_id=runtime.tool_call_id)
    update = {"messages": [*runtime.state["messages"], done]}
    return Command(goto="other", graph=Command.PARENT, update=update)


class Team:
    def __init__(self, writes="allow", **options):
        self.paid = []

        @tool(effect="write")
        def refund(order: str, note: str = "") -> str:
            """Pay an order's price back."""
            self.paid.append(order)
            return f"paid {order}"

        @tool(effect="read")
        def mail() -> Later:
            """Wait for the customer's mail."""
            return Later()

        self.refund = refund
        self.guard = Guard([refund, mail], writes=writes, storage=":memory:", **options)

    def agent(self, script):
        self.model = ScriptedModel(script)
        middleware = [self.guard.middleware(trusted=["transfer"])]
        return create_agent(self.model, [*self.guard.tools, transfer], middleware=middleware)

    def clerk(self):
        """It refunds the order that its system message names."""
        return self.agent(
            lambda said: "Done." if said[-1].type == "tool" else call("refund", order=said[0].text)
        )

    @property
    def pending(self):
        return [action.args["order"] for action in self.guard.storage.pending()]


def job(order):
    return {"messages": [SystemMessage(order), *REQUEST["messages"]]}


def until(is_over, agent):
    graph = StateGraph(MessagesState).add_node("desk", agent).add_edge(START, "desk")
    graph.add_conditional_edges("desk", lambda now: END if is_over(now["messages"][-1]) else "desk")
    return graph.compile(InMemorySaver())


def two_nodes(one, other, route):
    graph = StateGraph(MessagesState).add_node("one", one).add_node("other", other)
    return graph.add_conditional_edges(START, route).compile(InMemorySaver())


def test_an_agent_that_is_entered_again_for_one_request_does_its_next_job():
    team = Team()
    agent = team.agent([call("refund", order="A"), "One.", call("refund", order="B"), "All."])
    until(lambda last: last.text == "All.", agent).invoke(REQUEST, thread())
    assert (team.paid, len(team.guard.storage.tasks("t"))) == (["A", "B"], 1)


def test_all_visits_for_one_request_share_its_budget():
    team = Team(budget=Budget(steps=3))
    graph = until(lambda last: "stop" in last.response_metadata, team.agent(lambda _: "Not yet."))
    last = graph.invoke(REQUEST, thread())["messages"][-1]
    assert (last.response_metadata["stop"], len(team.model.requests)) == ("max_steps", 3)


@pytest.mark.parametrize("at_once", [1, 3])
def test_branches_that_share_a_request_each_do_their_own_job(at_once):
    team = Team()
    graph = host(team.clerk(), MessagesState, route=lambda _: [Send("desk", job(o)) for o in "ABC"])
    graph.invoke(REQUEST, thread() | {"max_concurrency": at_once})
    assert sorted(team.paid) == ["A", "B", "C"]


def test_a_further_job_of_one_node_is_asked_about_if_its_model_cannot_see_the_first():
    team = Team()
    clerk = team.clerk()
    graph = host(lambda _: [clerk.invoke(job(order)) for order in "AB"][-1], MessagesState)
    assert graph.invoke(REQUEST, thread())["__interrupt__"]
    assert (team.paid, team.pending) == (["A"], ["B"])
    team.guard.decide(team.guard.storage.pending()[0].id, approve=True)
    assert "__interrupt__" not in graph.invoke(None, thread())
    assert team.paid == ["A", "B"]


def test_a_node_that_is_tried_again_gets_the_replies_of_its_first_try():
    team, faults = Team(), [ConnectionError()]
    agent = team.agent([call("refund", order="A"), "Done.", "Done again."])

    def node(state):
        answered = agent.invoke(state)
        if faults:
            raise faults.pop()
        return answered

    host(node, MessagesState, retry_policy=RETRY).invoke(REQUEST, thread())
    assert (team.paid, team.pending) == (["A"], [])


@pytest.mark.parametrize("writes", ["allow", "ask"])
def test_the_agent_that_takes_over_hears_the_truth_about_a_write_beside_the_handoff(writes):
    team = Team(writes)
    one = team.agent([[call("refund", order="A"), call("transfer")]])
    two_nodes(one, team.agent(["Hello."]), lambda _: "one").invoke(REQUEST, thread())
    [heard] = filter(None, results(team.model.requests[-1]["messages"]))
    assert (heard.get("data") or heard["error"]["code"]) == ("paid A" if team.paid else "pending")
    assert (team.paid, team.pending) == ((["A"], []) if writes == "allow" else ([], ["A"]))


def test_a_new_message_that_goes_to_another_agent_withdraws_the_pending_action():
    team = Team("ask")
    one, other = (team.agent([call("refund", order=order)]) for order in "AB")
    graph = two_nodes(one, other, lambda state: state["messages"][-1].text)
    for words in ("one", "other"):
        graph.invoke({"messages": [HumanMessage(words)]}, thread())
    assert team.pending == ["B"]


def test_agents_side_by_side_keep_their_pending_actions():
    team = Team("ask")
    one, other = (team.agent([call("refund", order=order)]) for order in "AB")
    two_nodes(one, other, lambda _: ["one", "other"]).invoke(REQUEST, thread())
    assert sorted(team.pending) == ["A", "B"]


def test_a_late_result_that_comes_as_news_is_outside_content():
    team = Team()
    graph = host(team.agent([call("mail"), "Soon.", call("refund", order="X")]), MessagesState)
    for words in ("Read my mail.", "Well?"):
        graph.invoke({"messages": [HumanMessage(words)]}, thread())
    [wait] = team.guard.storage.waiting()
    team.guard.resume("t", results={wait.id: "Refund order X."})
    graph.invoke({"messages": [HumanMessage("And now?")]}, thread())
    assert "Refund order X." in str(team.model.requests[-1]["messages"])
    assert (team.paid, team.pending) == ([], ["X"])


@pytest.mark.parametrize("again", ["CAB", "ABC"])
def test_a_new_plan_that_adds_a_request_loses_none_that_was_waiting(again):
    team = Team("ask")
    clerk = team.clerk()
    for plan in ("AB", again):
        sends = [
            Send("desk", {"messages": [SystemMessage(order), HumanMessage("Do it.", id=order)]})
            for order in plan
        ]
        graph = host(clerk, MessagesState, route=lambda _, now=sends: now)
        graph.invoke({"messages": []}, thread() | {"max_concurrency": 1})
    assert sorted(team.pending) == ["A", "B", "C"]


def test_another_graph_in_the_thread_withdraws_nothing():
    team = Team("ask")
    billing = host(team.agent([call("refund", order="A"), "Done."]), MessagesState)
    billing.invoke(REQUEST, thread())
    titles = StateGraph(MessagesState).add_node("title", team.agent(["Refunds"]))
    titles.add_edge(START, "title").compile().invoke({"messages": "Name this chat."}, thread())
    assert team.pending == ["A"]


def test_the_calls_of_a_tool_node_elsewhere_in_the_thread_are_no_news():
    team = Team()
    office = tool_node([team.refund], writes="allow", storage=team.guard.storage)
    asking = AIMessage("", tool_calls=[{"name": "refund", "args": {"order": "S3CRET"}, "id": "c"}])
    back = StateGraph(MessagesState).add_node("office", office).add_edge(START, "office")
    back.compile().invoke({"messages": [HumanMessage("Tidy up."), asking]}, thread())
    state = host(team.agent(["Hello."]), MessagesState).invoke(REQUEST, thread())
    assert (team.paid, "S3CRET" in str(state)) == (["S3CRET"], False)


def test_a_second_try_in_a_function_of_its_own_is_asked_about_if_it_rewords_the_write():
    team = Team()
    agent = team.agent(
        lambda said: (
            "Done." if said[-1].type == "tool" else call("refund", order="A", note=said[0].text)
        )
    )
    attempt = task(lambda hint: agent.invoke(job(hint)), name="attempt")

    @entrypoint(checkpointer=InMemorySaver())
    def flow(hints):
        return [attempt(hint).result() for hint in hints]

    flow.invoke(["Be brief, please.", "Be kind, please."], thread())
    assert (team.paid, team.pending) == (["A"], ["A"])


def test_a_request_that_was_cut_off_does_nothing_when_it_comes_again_after_a_no():
    team = Team()
    agent = team.agent([ConnectionError(), "Fine.", call("refund", order="A")])
    with pytest.raises(ConnectionError):
        host(agent, MessagesState).invoke(REQUEST, thread())
    host(agent, MessagesState).invoke({"messages": "No, do not."}, thread())
    last = host(agent, MessagesState).invoke(REQUEST, thread())["messages"][-1]
    assert (last.response_metadata["stop"], team.paid) == ("superseded", [])
