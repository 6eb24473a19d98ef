"""LangGraph offers a thread's last resume value again. It must not count for anybody else."""

import pytest
from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command

from checkrein import CheckreinError, Guard, NotOwner, Principal, tool, tool_node
from checkrein.testing import ScriptedModel, call

CONFIG = {"configurable": {"thread_id": "t"}}
ANN, EVE = Principal("ann", "north"), Principal("eve", "south")
LI, WANG = (Principal(name, "north", ["finance"]) for name in ("li", "wang"))


def in_create_agent(refund, model):
    guard = Guard([refund], writes="ask", storage=":memory:")
    ours = [guard.middleware()]
    return guard, create_agent(model, guard.tools, middleware=ours, checkpointer=InMemorySaver())


def in_a_graph(refund, model):
    node = tool_node([refund], writes="ask", storage=":memory:")
    graph = StateGraph(MessagesState).add_node("tools", node)
    graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_edge(START, "model").add_edge("model", "tools")
    return node.guard, graph.compile(InMemorySaver())


class Paused:
    def __init__(self, build, **declared):
        self.paid = []

        @tool(effect="write", **declared)
        def refund(amount: int) -> str:
            """Pay money back."""
            self.paid.append(amount)
            return "paid"

        self.refund = refund
        self.guard, self.graph = build(refund, ScriptedModel([call("refund", amount=10), "Done."]))
        self.go_on({"messages": [("user", "Refund me.")]})
        [self.action] = self.guard.storage.pending()

    def go_on(self, given=None, **context):
        state = self.graph.invoke(given, CONFIG, context={"principal": ANN} | context)
        return [each.value["detail"] for each in state.get("__interrupt__", ())]

    def answer(self, type="approve", id=None, **more):
        decision = {"type": type, "action_id": self.action.id, **more}
        return Command(resume={"decisions": [decision], "id": id})


@pytest.fixture(params=[in_create_agent, in_a_graph])
def build(request):
    return request.param


@pytest.mark.parametrize(("first", "quorum"), [(LI, 2), (ANN, 1)], ids=["a vote", "a refused one"])
def test_an_answer_is_not_the_vote_of_whoever_continues_the_thread(build, first, quorum):
    app = Paused(build, approvers=["finance"], quorum=quorum)
    app.go_on(app.answer(), approver=first)
    [detail] = app.go_on(approver=WANG)
    assert app.paid == [] and "was given before" in detail
    assert app.go_on(app.answer(id="second"), approver=WANG) == [] and app.paid == [10]


def test_the_owner_does_not_inherit_a_strangers_answer(build):
    app = Paused(build)
    with pytest.raises(NotOwner):
        app.go_on(app.answer("edit", edited_action={"args": {"amount": 9999}}), principal=EVE)
    assert app.go_on() and app.paid == []
    assert app.go_on(app.answer()) == [] and app.paid == [10]


def test_a_guard_in_shadow_mode_takes_no_approval(build):
    app = Paused(build)
    with pytest.raises(CheckreinError, match="shadowed"):
        Guard([app.refund], writes="shadow", storage=app.guard.storage).decide(
            app.action.id, approve=True
        )
    assert app.guard.storage.action(app.action.id).status == "pending"
