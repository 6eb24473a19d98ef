import asyncio

import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command
from support.agents import assert_valid, codes, lookup_tool, scripted

from checkrein import Budget, CheckreinError, NotOwner, Principal, ToolError, tool
from checkrein.evals import replay
from checkrein.testing import call

THREAD = {"configurable": {"thread_id": "t"}}


def sender(sent):
    return tool(
        lambda text: sent.append(text),
        effect="write",
        name="send",
        description="Send a notice to the customer.",
    )


def test_the_graph_has_the_named_nodes():
    nodes = set(scripted([])[0].graph.get_graph().nodes)
    assert nodes >= {
        "begin",
        "assemble_context",
        "model",
        "validate_tools",
        "execute_tools",
        "finish",
    }


@pytest.mark.parametrize("given", ["go", [("user", "go")], [{"role": "user", "content": "go"}]])
def test_it_runs_alone_sync_and_async(given):
    agent, _ = scripted([call("lookup", key="a"), "ok"] * 2, lookup_tool())
    for state in (
        agent.graph.invoke({"messages": given}),
        asyncio.run(agent.graph.ainvoke({"messages": given})),
    ):
        assert (state["stop"], state["answer"], codes(state["messages"])) == (
            "answered",
            "ok",
            [None],
        )


def test_it_shares_threads_with_the_facade(tmp_path):
    agent, model = scripted(["one", "two", "three"], storage=tmp_path / "runs.db")
    agent.graph.invoke({"messages": "first"}, THREAD)
    asyncio.run(agent.graph.ainvoke({"messages": "second"}, THREAD))
    agent.run("third", thread_id="t")
    assert [m.content for m in model.requests[2]["messages"][1:]] == [
        "first",
        "one",
        "second",
        "two",
        "third",
    ]


def parent_of(agent, checkpointer=None):
    graph = StateGraph(MessagesState).add_node("agent", agent.graph).add_edge(START, "agent")
    return graph.compile(checkpointer)


def test_as_a_node_each_turn_is_a_task_with_its_own_budget():
    script = [call("lookup", key="a"), "ok"] * 3
    parent = parent_of(scripted(script, lookup_tool(), budget=Budget(steps=2))[0], InMemorySaver())
    for _ in range(3):
        messages = parent.invoke({"messages": "again"}, THREAD)["messages"]
    assert [m.type for m in messages] == ["human", "ai", "tool", "ai"] * 3
    assert_valid(messages)


def test_as_a_node_its_later_turns_replay_with_the_history_that_the_host_sent():
    agent, _ = scripted([call("lookup", key="k"), "ok"] * 2, lookup_tool())
    parent = parent_of(agent, InMemorySaver())
    for text in ("First.", "Second."):
        parent.invoke({"messages": [HumanMessage(text)]}, THREAD)
    replay(agent, THREAD["configurable"]["thread_id"]).check()


def test_as_a_node_its_model_hears_of_a_held_up_write_that_recover_has_carried_out():
    @tool(effect="write")
    def pay(order: str) -> str:
        """Pay an order's price back."""
        if order == "A":
            raise ToolError("timeout")
        return "paid"

    script = [[call("pay", order="A"), call("pay", order="B")], "ok"]
    agent, _ = scripted(script, pay, writes="ask")
    parent = parent_of(agent, InMemorySaver())
    parent.invoke({"messages": "Pay both."}, THREAD)
    yes = [{"type": "approve", "action_id": each.id} for each in agent.storage.pending()]
    held = parent.invoke(Command(resume={"decisions": yes}), THREAD)
    assert codes(held["messages"]) == ["outcome_unknown", "unavailable"]
    agent.storage.settle(agent.storage.unsettled()[0].id, done=True)
    agent.recover()
    assert codes(parent.invoke({"messages": "Well?"}, THREAD)["messages"]) == [None, None]


def test_as_a_node_it_pauses_the_parent_for_approval():
    sent = []
    agent, _ = scripted([call("send", text="hi"), "ok"], sender(sent), writes="ask")
    parent = parent_of(agent, InMemorySaver())
    [pause] = parent.invoke({"messages": "go"}, THREAD)["__interrupt__"]
    decision = {"type": "approve", "action_id": pause.value["action_requests"][0]["id"]}
    state = parent.invoke(Command(resume={"decisions": [decision]}), THREAD)
    assert (sent, state["messages"][-1].content) == (["hi"], "ok")


def test_bad_resume_values_change_nothing_and_the_thread_still_works(tmp_path):
    sent = []
    script = [call("send", text="a"), call("send", text="b"), "ok"]
    graph = scripted(script, sender(sent), writes="ask", storage=tmp_path / "db")[0].graph
    [pause] = graph.invoke({"messages": "go"}, THREAD)["__interrupt__"]
    good = {
        "decisions": [{"type": "approve", "action_id": pause.value["action_requests"][0]["id"]}]
    }
    for bad in ("yes", {"decisions": [{"type": "approve"}]}, {"decisions": []}, [1]):
        [pause] = graph.invoke(Command(resume=bad), THREAD)["__interrupt__"]
        assert "malformed" in pause.value["detail"]
    for _ in range(2):  # the second is stale, and must not approve the next call
        assert graph.invoke(Command(resume=good), THREAD)["stop"] == "awaiting_approval"
    assert sent == ["a"]


def test_only_a_real_principal_in_the_context_grants_anything():
    agent, model = scripted(["a", "b"], lookup_tool(roles="admin"))
    with pytest.raises(CheckreinError, match="principal is a Principal"):
        agent.graph.invoke({"messages": "go"}, context={"principal": {"roles": ["admin"]}})
    agent.graph.invoke({"messages": "go"})
    agent.graph.invoke({"messages": "go"}, context={"principal": Principal("x", roles=["admin"])})
    assert [request["tools"] for request in model.requests] == [[], ["lookup"]]


def test_a_strangers_message_never_reaches_the_owners_model(tmp_path):
    agent, model = scripted(["a", "b"], storage=tmp_path / "db")
    ann = Principal("ann")
    agent.run("mine", thread_id="t", principal=ann)
    with pytest.raises(NotOwner):
        agent.graph.invoke({"messages": "planted"}, THREAD, context=Principal("bob"))
    assert agent.resume("t", principal=ann).answer == "a"
    agent.run("more", thread_id="t", principal=ann)
    assert [m.content for m in model.requests[-1]["messages"][1:]] == ["mine", "a", "more"]


def test_a_broken_history_from_the_host_is_sent_valid():
    history = [
        SystemMessage("Be brief."),
        ToolMessage("orphan", tool_call_id="gone"),
        HumanMessage("earlier"),
        AIMessage("", tool_calls=[{**call("lookup", key="a"), "id": "open"}]),
        HumanMessage("now"),
    ]
    agent, model = scripted(["ok"], lookup_tool())
    assert agent.graph.invoke({"messages": history})["answer"] == "ok"
    sent = model.requests[0]["messages"]
    assert_valid(sent)
    assert "Be brief." in sent[0].content
