"""A host's model replies twice to one request, in other words, and the first write is held up."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import tools_condition
from langgraph.types import Command

from checkrein import Agent, tool, tool_node
from checkrein.evals import replay
from checkrein.testing import ScriptedModel, call

CONFIG = {"configurable": {"thread_id": "t"}}
WARNING = "This may repeat it."


class Post:
    """With `lost`, the connection breaks "before" or "after" the first notice is sent."""

    def __init__(self, lost=None, **declared):
        self.sent, self._lost, self.before_sending = [], lost, lambda: None
        words = (f"It has shipped{'!' * count}" for count in itertools.count())

        @tool(effect="write", **declared)
        def notify(order: str, text: str) -> str:
            """Tell the customer of an order."""
            self.before_sending()
            lost, self._lost = self._lost, None
            self.sent += [order] * (lost != "before")
            if lost:
                raise ConnectionResetError
            return "sent"

        def reply(messages):
            is_done = messages[-1].type == "tool" and "error" not in messages[-1].text
            return "Done." if is_done else call("notify", order="A", text=next(words))

        self.notify, self.model = notify, ScriptedModel(reply)

    def start(self, writes):
        """Run a graph that ends after its first tools, and return its guard."""
        node = tool_node([self.notify], writes=writes, storage=":memory:")
        graph = StateGraph(MessagesState).add_node("tools", node).add_edge("tools", END)
        graph.add_node("model", lambda state: {"messages": [self.model.invoke(state["messages"])]})
        graph.add_edge(START, "model").add_conditional_edges("model", tools_condition)
        self.graph, self.guard = graph.compile(InMemorySaver()), node.guard
        self.graph.invoke(
            {"messages": [HumanMessage("Tell them.", id="1")]}, CONFIG, durability="sync"
        )
        return node.guard

    def lose_the_reply(self):
        history = self.graph.get_state_history(CONFIG)
        self.graph.invoke(None, next(each.config for each in history if each.next == ("model",)))


@pytest.mark.parametrize("order", [1, -1], ids=["older first", "newer first"])
def test_the_approver_of_the_second_wording_is_told_that_the_first_has_run(order):
    guard = (post := Post()).start("ask")
    post.lose_the_reply()
    for action in guard.storage.pending()[::order]:
        guard.decide(action.id, approve=True)
    [done], [asked] = guard.storage.actions(status="done"), guard.storage.pending()
    assert post.sent == ["A"]
    assert done.id in asked.reason and WARNING in asked.reason
    assert guard.decide(asked.id, approve=True).status == "done"


def test_that_holds_if_the_first_runs_while_the_second_is_at_the_gates():
    def approve_the_first(principal, args):
        for action in guards[0].storage.pending() if guards else ():
            guards.pop().decide(action.id, approve=True)
        return True

    guards, post = [], Post(approval=approve_the_first)
    guards.append(guard := post.start("allow"))
    post.lose_the_reply()
    [second] = guard.storage.pending()
    assert WARNING in guard.decide(second.id, approve=True).reason
    assert post.sent == ["A"]


@pytest.mark.parametrize("decided", ["while it runs", "once it has ended"])
def test_a_person_who_was_asked_while_the_first_wording_ran_is_told_how_it_ended(decided):
    post, entered, may_leave = Post(), threading.Event(), threading.Event()
    post.before_sending = lambda: entered.set() or may_leave.wait(60)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(post.start, "allow")
        assert entered.wait(60)
        post.before_sending = lambda: None
        post.lose_the_reply()
        [second] = post.guard.storage.pending()
        if decided == "while it runs":
            post.guard.decide(second.id, approve=True)
        may_leave.set()
        first.result()
    if decided == "once it has ended":
        post.guard.decide(second.id, approve=True)
    post.guard.recover()
    again = post.guard.storage.action(second.id)
    assert (post.sent, again.status, ", done)" in again.reason) == (["A"], "pending", True)
    assert post.guard.decide(second.id, approve=True).status == "done"


def test_a_write_that_is_found_not_done_asks_if_it_has_been_made_anew():
    guard = (post := Post("before")).start("allow")
    [old] = guard.storage.unsettled()
    guard.storage.settle(old.id, done=False)
    post.lose_the_reply()
    guard.recover()
    [asked] = guard.storage.pending()
    assert (post.sent, asked.id, WARNING in asked.reason) == (["A"], old.id, True)


def test_an_agent_asks_too_before_it_retries_a_write_that_has_been_made_anew():
    post = Post("before")
    agent = Agent(post.model, [post.notify], writes="allow", storage=":memory:")
    [old] = agent.run("Tell them.", thread_id="t").actions
    [new] = agent.run("Try again.", thread_id="t").pending
    agent.resume("t", approve=[new.id])
    agent.storage.settle(old.id, done=False)
    agent.recover()
    assert (post.sent, [each.id for each in agent.storage.pending()]) == (["A"], [old.id])


def test_a_model_that_has_not_heard_that_its_write_was_done_does_not_reword_it_unasked():
    guard = (post := Post("after")).start("allow")
    guard.storage.settle(guard.storage.unsettled()[0].id, done=True)
    post.graph.invoke({"messages": []}, CONFIG)
    [asked] = guard.storage.pending()
    assert (post.sent, WARNING in asked.reason) == (["A"], True)


def test_a_thread_replays_although_its_host_has_lost_the_first_task_of_it():
    post = Post()
    agent = Agent(post.model, [post.notify], writes="allow", storage=":memory:")
    outer = StateGraph(MessagesState).add_node("agent", agent.graph).add_edge(START, "agent")
    for _ in range(2):
        outer.compile(InMemorySaver()).invoke({"messages": [("user", "Tell them.")]}, CONFIG)
    assert (post.sent, len(agent.storage.pending())) == (["A"], 1)
    replay(agent, "t").check()


def test_an_answer_to_an_older_question_does_not_approve_what_came_back_with_a_warning():
    guard = (post := Post()).start("ask")
    post.lose_the_reply()
    [asked] = post.graph.get_state(CONFIG).interrupts[0].value["action_requests"]
    for action in guard.storage.pending():
        guard.decide(action.id, approve=True)
    stale = {"type": "approve", "action_id": asked["id"], "revision": asked["revision"]}
    [pause] = post.graph.invoke(Command(resume={"decisions": [stale]}), CONFIG)["__interrupt__"]
    [again] = pause.value["action_requests"]
    assert (post.sent, again["revision"]) == (["A"], 1) and WARNING in again["description"]
