"""A task is known by its place and a stored id, and a thread by its owner."""

import asyncio
import itertools
import random
import re
import threading
import uuid
from collections import Counter
from types import SimpleNamespace

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Command, Send
from support.agents import assert_valid, lookup_tool, results, scripted
from support.payouts import RETRY, ROUTES, Answers, Payouts, host, thread

from checkrein import CheckreinError, NotOwner, Principal, ToolContext, tool
from checkrein.evals import replay
from checkrein.testing import ScriptedModel, call

ANN, BO = Principal("ann", tenant="north"), Principal("bo", tenant="south")
NO_ANSWERS = {"answers": []}

sync_and_async = pytest.mark.parametrize(
    "run", [ROUTES["invoke"], ROUTES["ainvoke"]], ids=["sync", "async"]
)
with_and_without_id = pytest.mark.parametrize("name", ["job-1", None])


@pytest.fixture
def desk(tmp_path):
    return Payouts(storage=tmp_path / "runs.db")


def said(text, name=None):
    return {"messages": [HumanMessage(text, id=name)]}


def failing(times):
    """A node's own last step, which fails so many times."""
    left = [ConnectionError("The CRM is down.")] * times

    def step():
        if left:
            raise left.pop()

    return step


def approving(state):
    return {
        pause.id: {
            "decisions": [
                {"type": "approve", "action_id": each["id"]}
                for each in pause.value["action_requests"]
            ]
        }
        for pause in state["__interrupt__"]
    }


# Words and ids


@pytest.mark.parametrize("route", ROUTES)
def test_the_same_words_sent_twice_are_two_tasks(desk, route):
    for _ in range(2):
        assert ROUTES[route](desk.graph, {"messages": "Pay A"}, thread())["answer"] == "Paid A"
    assert desk.paid == ["A", "A"]


def test_a_message_object_with_no_id_that_is_sent_to_two_threads_is_two_tasks(desk):
    given = said("Pay A")
    desk.graph.invoke(given, thread("one"))
    desk.graph.invoke(given, thread("two"))
    assert desk.paid == ["A", "A"]


@pytest.mark.parametrize("route", ROUTES)
def test_a_message_that_is_sent_again_under_its_id_is_one_task(desk, route):
    for _ in range(2):
        assert ROUTES[route](desk.graph, said("Pay A", "job-1"), thread())["answer"] == "Paid A"
    assert desk.paid == ["A"]


@pytest.mark.parametrize("names", [["job-1", "job-2"], [None, None]], ids=str)
def test_the_same_words_twice_need_ids_or_a_person_when_the_host_keeps_no_history(desk, names):
    for name in names:
        desk.agent.server_graph.invoke(said("Pay A", name), thread())
    asked = desk.agent.storage.pending()
    assert (len(desk.paid), len(asked)) == ((2, 0) if names[0] else (1, 1))


def test_a_request_id_is_scoped_to_its_thread_when_one_is_named(desk):
    for name in ("one", "two", "one", "two"):
        assert desk.agent.run("Pay A", thread_id=name, request_id="job-1").answer == "Paid A"
    assert desk.paid == ["A", "A"]


def test_a_request_id_is_not_taken_for_other_words(desk):
    desk.agent.run("Pay A", request_id="job-1")
    with pytest.raises(CheckreinError, match="different task"):
        desk.agent.run("Pay B", request_id="job-1")
    assert desk.paid == ["A"]


# Fan-out


@sync_and_async
@pytest.mark.parametrize("names", [["a", "b", "c"], ["same"] * 3, [None] * 3], ids=str)
def test_branches_that_send_equal_words_are_separate_tasks(desk, run, names):
    def route(_):
        return [Send("desk", said("Pay A", name)) for name in names]

    run(host(desk.graph, MessagesState, route=route), {"messages": []}, thread())
    assert desk.paid == ["A"] * 3


def fanning_out(desk, *orders):
    """A new parent, which has none of an earlier one's checkpoints."""
    sends = [Send("desk", said(f"Pay {order}", order)) for order in orders]
    return host(desk.graph, MessagesState, route=lambda _: sends)


ONE_AT_A_TIME = thread() | {"max_concurrency": 1}


@pytest.mark.parametrize("again", ["B", "CBA", "DAB", "BB"])
def test_a_fan_out_that_is_planned_anew_knows_each_request_by_its_id(desk, again):
    fanning_out(desk, *"ABC").invoke({"messages": []}, thread())
    state = fanning_out(desk, *again).invoke({"messages": []}, thread())
    assert Counter(desk.paid) == Counter("ABC") | Counter(again)
    answers = [each.text for each in state["messages"] if each.text.startswith("Paid")]
    assert set(answers) == {f"Paid {order}" for order in again}


def test_a_branch_that_has_moved_keeps_its_pending_action():
    desk = Payouts(writes="ask")
    fanning_out(desk, *"AB").invoke({"messages": []}, thread())
    parent = fanning_out(desk, "B")
    state = parent.invoke({"messages": []}, thread())
    parent.invoke(Command(resume=approving(state)), thread())
    assert desk.paid == ["B"]
    assert [action.args["order"] for action in desk.agent.storage.pending()] == ["A"]


@pytest.mark.parametrize("orders", ["AB", "AA"])
def test_a_doubt_in_one_branch_holds_up_no_other(desk, orders):
    desk.faults.append(ConnectionResetError())
    fanning_out(desk, *orders).invoke({"messages": []}, ONE_AT_A_TIME)
    assert (desk.paid, desk.agent.storage.pending()) == ([*orders], [])


def test_a_doubt_holds_up_no_copy_of_its_request_after_a_lost_checkpoint(desk):
    desk.faults.append(ConnectionResetError())
    for orders in ("A", "AA"):
        fanning_out(desk, *orders).invoke({"messages": []}, ONE_AT_A_TIME)
    assert (desk.paid, desk.agent.storage.pending()) == (["A", "A"], [])


def test_a_doubt_holds_up_another_request_of_a_later_fan_out(desk):
    desk.faults.append(ConnectionResetError())
    for orders in ("A", "AB"):
        fanning_out(desk, *orders).invoke({"messages": []}, ONE_AT_A_TIME)
    assert (desk.paid, len(desk.agent.storage.pending())) == (["A"], 1)


def test_a_branch_that_tries_again_after_a_doubt_needs_a_person(desk):
    def node(_):
        return {"answers": [desk.graph.invoke(said("Pay A", "job-1"))["stop"] for _ in range(2)]}

    desk.faults.append(ConnectionResetError())
    host(node, route=lambda _: [Send("desk", NO_ANSWERS)]).invoke(NO_ANSWERS, thread())
    assert (desk.paid, len(desk.agent.storage.pending())) == (["A"], 1)


@sync_and_async
@with_and_without_id
def test_each_branch_is_answered_for_its_own_customer(run, name):
    together = threading.Barrier(3, timeout=30)

    def reply(messages):
        together.wait()
        return messages[0].text.split()[-1]

    graph = scripted(reply, writes="ask")[0].graph

    def node(customer):
        given = [SystemMessage(f"Serve {customer}"), HumanMessage("Who am I?", id=name)]
        return {"answers": [(customer, graph.invoke({"messages": given})["answer"])]}

    parent = host(node, route=lambda _: [Send("desk", who) for who in ("ann", "bo", "cai")])
    answers = run(parent, NO_ANSWERS, thread())["answers"]
    assert answers == [("ann", "ann"), ("bo", "bo"), ("cai", "cai")]


@with_and_without_id
def test_a_fan_out_inside_a_fan_out_keeps_every_branch_apart(desk, name):
    def twice(_):
        return [Send("desk", NO_ANSWERS)] * 2

    def node(_):
        return {"answers": [desk.graph.invoke(said("Pay A", name))["answer"]]}

    parent = host(host(node, route=twice, saver=None), route=twice)
    parent.invoke(NO_ANSWERS, thread())
    assert desk.paid == ["A"] * 4
    if name:
        parent.invoke(None, [*parent.get_state_history(thread())][1].config)
        assert desk.paid == ["A"] * 4


@with_and_without_id
def test_two_nodes_that_send_equal_words_are_separate_tasks(desk, name):
    def node(_):
        return {"answers": [desk.graph.invoke(said("Pay A", name))["answer"]]}

    graph = StateGraph(Answers).add_node("one", node).add_node("two", node)
    graph.add_edge(START, "one").add_edge(START, "two")
    graph.compile(InMemorySaver()).invoke(NO_ANSWERS, thread())
    assert desk.paid == ["A", "A"]


@sync_and_async
def test_each_branch_pauses_for_an_approval_of_its_own(run):
    desk = Payouts(writes="ask")
    parent = host(
        desk.graph, MessagesState, route=lambda _: [Send("desk", said("Pay A")) for _ in "123"]
    )
    first, *others = approving(run(parent, {"messages": []}, thread())).items()
    assert len({each["decisions"][0]["action_id"] for _, each in (first, *others)}) == 3

    run(parent, Command(resume=dict([first])), thread())
    assert desk.paid == ["A"]
    run(parent, Command(resume=dict(others)), thread())
    assert desk.paid == ["A"] * 3


@with_and_without_id
def test_a_node_that_sends_equal_words_twice_pauses_for_each(name):
    desk = Payouts(writes="ask")

    def node(_):
        return {"answers": [desk.graph.invoke(said("Pay A", name))["answer"] for _ in range(2)]}

    parent = host(node)
    state = parent.invoke(NO_ANSWERS, thread())
    for times in (1, 2):
        state = parent.invoke(Command(resume=approving(state)), parent.get_state(thread()).config)
        assert desk.paid == ["A"] * times
    assert state["answers"] == ["Paid A"] * 2


def test_two_agents_that_one_node_gives_the_same_message_each_do_their_work(tmp_path):
    one, two = (Payouts(storage=tmp_path / "runs.db", instructions=who) for who in ("A", "B"))

    def node(_):
        return {
            "answers": [each.graph.invoke(said("Pay A", "job"))["answer"] for each in (one, two)]
        }

    host(node).invoke(NO_ANSWERS, thread())
    assert one.paid == two.paid == ["A"]


# A parent's retries


@with_and_without_id
@pytest.mark.parametrize("saver", [InMemorySaver, None])
def test_a_node_that_is_retried_does_not_pay_again(desk, name, saver):
    last_step = failing(2)

    def node(_):
        answer = desk.graph.invoke(said("Pay A B", name))["answer"]
        last_step()
        return {"answers": [answer]}

    state = host(node, retry_policy=RETRY, saver=saver).invoke(NO_ANSWERS, thread())
    assert (state["answers"], desk.paid) == (["Paid A B"], ["A", "B"])


@with_and_without_id
def test_an_async_node_that_is_retried_does_not_pay_again(desk, name):
    last_step = failing(2)

    async def node(_):
        state = await desk.graph.ainvoke(said("Pay A", name))
        last_step()
        return {"answers": [state["answer"]]}

    state = asyncio.run(host(node, retry_policy=RETRY).ainvoke(NO_ANSWERS, thread()))
    assert (state["answers"], desk.paid) == (["Paid A"], ["A"])


@with_and_without_id
@pytest.mark.parametrize("fails_after", range(4))
def test_a_retried_node_that_runs_several_tasks_does_each_once(desk, name, fails_after):
    step, orders = failing(2), "ABBA"

    def node(_):
        answers = []
        for index, order in enumerate(orders):
            if index == fails_after:
                step()
            given = said(f"Pay {order}", name and f"{name}-{index}")
            answers.append(desk.graph.invoke(given)["answer"])
        return {"answers": answers}

    state = host(node, retry_policy=RETRY).invoke(NO_ANSWERS, thread())
    assert (state["answers"], desk.paid) == ([f"Paid {order}" for order in orders], [*orders])


def test_going_back_to_a_node_that_was_retried_halfway_pays_nothing_again(desk):
    step = failing(1)

    def node(_):
        desk.graph.invoke(said("Pay A", "first"))
        step()
        return {"answers": [desk.graph.invoke(said("Pay B", "second"))["answer"]]}

    parent = host(node, retry_policy=RETRY)
    parent.invoke(NO_ANSWERS, thread())
    parent.invoke(None, [*parent.get_state_history(thread())][1].config)
    assert desk.paid == ["A", "B"]


@with_and_without_id
def test_a_retried_node_that_runs_tasks_at_once_does_each_once(desk, name):
    last_step = failing(1)

    async def node(_):
        given = [said(f"Pay {order}", name and f"{name}-{order}") for order in "ABC"]
        states = await asyncio.gather(*map(desk.graph.ainvoke, given))
        last_step()
        return {"answers": [state["answer"] for state in states]}

    state = asyncio.run(host(node, retry_policy=RETRY).ainvoke(NO_ANSWERS, thread()))
    assert (state["answers"], sorted(desk.paid)) == (["Paid A", "Paid B", "Paid C"], [*"ABC"])


@with_and_without_id
def test_a_retry_of_one_branch_is_not_taken_for_another_branch(desk, name):
    steps = [failing(times) for times in range(3)]

    def node(branch):
        answer = desk.graph.invoke(said("Pay A", name))["answer"]
        steps[branch["index"]]()
        return {"answers": [answer]}

    def route(_):
        return [Send("desk", {"index": index}) for index in range(3)]

    host(node, route=route, retry_policy=RETRY).invoke(NO_ANSWERS, thread())
    assert desk.paid == ["A"] * 3


@with_and_without_id
def test_a_parent_that_failed_and_is_resumed_does_not_pay_again(desk, name):
    last_step = failing(1)

    def node(_):
        answer = desk.graph.invoke(said("Pay A", name))["answer"]
        last_step()
        return {"answers": [answer]}

    parent = host(node)
    with pytest.raises(ConnectionError):
        parent.invoke(NO_ANSWERS, thread())
    assert (parent.invoke(None, thread())["answers"], desk.paid) == (["Paid A"], ["A"])


@with_and_without_id
def test_a_node_that_is_retried_after_an_approval_does_not_pay_again(name):
    desk, last_step = Payouts(writes="ask"), failing(1)

    def node(_):
        answer = desk.graph.invoke(said("Pay A", name))["answer"]
        last_step()
        return {"answers": [answer]}

    parent = host(node, retry_policy=RETRY)
    paused = parent.invoke(NO_ANSWERS, thread())
    state = parent.invoke(Command(resume=approving(paused)), thread())
    assert (state["answers"], desk.paid) == (["Paid A"], ["A"])


@with_and_without_id
def test_a_retry_two_levels_out_does_not_pay_again(desk, name):
    last_step = failing(2)
    inner = host(desk.graph, MessagesState, saver=None)

    def node(_):
        answer = inner.invoke(said("Pay A", name))["messages"][-1].text
        last_step()
        return {"answers": [answer]}

    state = host(node, retry_policy=RETRY).invoke(NO_ANSWERS, thread())
    assert desk.paid == ["A"]
    assert state["answers"] == ["Paid A"] if name else state["__interrupt__"]


def test_a_retried_node_that_calls_run_with_a_request_id_does_not_pay_again(desk):
    last_step = failing(2)

    def node(_):
        answer = desk.agent.run("Pay A", request_id="job-1").answer
        last_step()
        return {"answers": [answer]}

    state = host(node, retry_policy=RETRY).invoke(NO_ANSWERS, thread())
    assert (state["answers"], desk.paid) == (["Paid A"], ["A"])


# Time travel

SPELLINGS = {
    "text": lambda text: {"messages": text},
    "pair": lambda text: {"messages": [("user", text)]},
    "dict": lambda text: {"messages": [{"role": "user", "content": text}]},
    "object": said,
    "id": lambda text: said(text, text),
}


@pytest.mark.parametrize(("spelling", "route"), [*zip(SPELLINGS, [*ROUTES, "invoke"], strict=True)])
def test_going_back_to_any_checkpoint_pays_nothing_again(desk, spelling, route):
    run = ROUTES[route]
    for text in ("Pay A B", "Pay C"):
        run(desk.graph, SPELLINGS[spelling](text), thread())
    for checkpoint in [*desk.graph.get_state_history(thread())]:
        state = run(desk.graph, None, checkpoint.config)
        assert state["answer"] in ("Paid A B", "Paid C")
        assert desk.paid == ["A", "B", "C"], checkpoint.next
        assert_valid(state["messages"])


def test_going_back_after_run_pays_nothing_again(desk):
    for _ in range(2):
        desk.agent.run("Pay A", thread_id="t")
    checkpoints = [each for each in desk.graph.get_state_history(thread()) if "task" in each.values]
    assert len(checkpoints) == 2  # `run` stores one where each task stops
    for checkpoint in checkpoints:
        assert desk.graph.invoke(None, checkpoint.config)["answer"] == "Paid A"
        assert desk.paid == ["A", "A"], checkpoint.next


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_going_back_to_any_checkpoint_of_a_parent_pays_nothing_again(desk, spelling):
    parent = host(desk.graph, MessagesState)
    for text in ("Pay A B", "Pay C"):
        parent.invoke(SPELLINGS[spelling](text), thread())
    for checkpoint in [*parent.get_state_history(thread())]:
        parent.invoke(None, checkpoint.config)
        assert desk.paid == ["A", "B", "C"], (checkpoint.next, checkpoint.metadata)


@with_and_without_id
def test_going_back_to_a_node_that_makes_its_own_message_pays_nothing_again(desk, name):
    parent = host(lambda _: {"answers": [desk.graph.invoke(said("Pay A", name))["answer"]]})
    parent.invoke(NO_ANSWERS, thread())
    for checkpoint in [*parent.get_state_history(thread())]:
        state = parent.invoke(None, checkpoint.config)
        assert state["answers"] == ["Paid A"] or (not name and state["__interrupt__"])
        assert desk.paid == ["A"], checkpoint.next


@with_and_without_id
def test_going_back_to_before_a_fan_out_pays_nothing_again(desk, name):
    parent = host(
        desk.graph, MessagesState, route=lambda _: [Send("desk", said("Pay A", name)) for _ in "12"]
    )
    parent.invoke({"messages": []}, thread())
    for checkpoint in [*parent.get_state_history(thread())]:
        parent.invoke(None, checkpoint.config)
        assert desk.paid == ["A", "A"], checkpoint.next


@with_and_without_id
def test_going_back_to_a_checkpoint_inside_a_parents_node_pays_nothing_again(desk, name):
    parent = host(desk.graph, MessagesState)
    parent.invoke(said("Pay A B", name), thread())
    [node] = [task for c in parent.get_state_history(thread()) for task in c.tasks if task.state]
    inside = [*parent.get_state_history(node.state)]
    assert len(inside) > 8
    for checkpoint in inside:
        assert parent.invoke(None, checkpoint.config)["messages"][-1].text == "Paid A B"
        assert desk.paid == ["A", "B"], checkpoint.next


def test_going_back_to_any_checkpoint_and_approving_again_pays_nothing_again(tmp_path):
    desk = Payouts(writes="ask", storage=tmp_path / "runs.db")

    def to_the_end(given, config):
        state = desk.graph.invoke(given, config)
        while "__interrupt__" in state:
            state = desk.graph.invoke(Command(resume=approving(state)), thread())
        return state["answer"]

    assert to_the_end(said("Pay A B"), thread()) == "Paid A B"
    for checkpoint in [*desk.graph.get_state_history(thread())]:
        assert to_the_end(None, checkpoint.config) == "Paid A B"
        assert desk.paid == ["A", "B"], checkpoint.next


@with_and_without_id
def test_other_words_sent_from_an_earlier_checkpoint_are_a_new_task(desk, name):
    desk.graph.invoke(said("Pay A"), thread())
    earlier = desk.graph.get_state(thread()).config
    desk.graph.invoke(said("Pay B"), thread())
    assert desk.graph.invoke(said("Pay C", name), earlier)["answer"] == "Paid C"
    assert desk.paid == ["A", "B", "C"]


def test_a_message_that_is_edited_under_its_id_keeps_its_task_and_the_writes_made(desk):
    desk.graph.invoke(said("Pay A", "job-1"), thread())
    [*_, opened] = (c for c in desk.graph.get_state_history(thread()) if c.next == ("begin",))
    edited = desk.graph.update_state(opened.config, said("Pay A B", "job-1"))
    assert desk.graph.invoke(None, edited)["answer"] == "Paid A B"
    assert desk.paid == ["A", "B"]


# Graphs that tools invoke


def specialist(kind):
    model = ScriptedModel(lambda messages: f"Report on {messages[-1].text}")
    return create_agent(model, []) if kind == "stock" else scripted(model.script)[0].graph


@pytest.mark.parametrize("kind", ["stock", "checkrein"])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_graph_that_a_tool_invokes_gets_no_other_calls_checkpoints(tmp_path, kind, is_async):
    helper, arrived, resumed = specialist(kind), threading.Event(), threading.Event()

    def wait_for_turn(town):
        if town == "西安" and not resumed.is_set():
            arrived.set()
            resumed.wait(30)
            raise TimeoutError

    def research(town: str) -> str:
        wait_for_turn(town)
        return helper.invoke({"messages": town})["messages"][-1].text

    async def aresearch(town: str) -> str:
        await asyncio.to_thread(wait_for_turn, town)
        return (await helper.ainvoke({"messages": town}))["messages"][-1].text

    asking = tool(
        aresearch if is_async else research,
        effect="read",
        outside=False,
        name="ask",
        description="Ask about one town.",
    )
    script = [[call("ask", town="Oslo"), call("ask", town="西安")], "Done."]
    agent, _ = scripted(script, asking, storage=tmp_path / "runs.db")
    events = agent.stream("Compare them.", thread_id="t")
    next(event for event in events if event.type == "result")
    assert arrived.wait(30)
    events.close()
    resumed.set()
    told = [each["data"] for each in results(agent.resume("t"))]
    assert told == ["Report on Oslo", "Report on 西安"]


@with_and_without_id
def test_each_write_that_invokes_a_graph_really_runs_it(tmp_path, name):
    inner = Payouts()

    @tool(effect="write", repeatable=True)
    def delegate(order: str) -> str:
        """Have the cashier pay one order."""
        return inner.graph.invoke(said(f"Pay {order}", name))["answer"]

    script = [[call("delegate", order=order) for order in "AAB"], call("delegate", order="A"), "ok"]
    agent, _ = scripted(script, delegate, writes="allow", storage=tmp_path / "runs.db")
    result = agent.run("Pay them.", thread_id="t")
    assert [action.result for action in result.actions] == [f"Paid {o}" for o in "AABA"]
    assert inner.paid == [*"AABA"]


@pytest.mark.parametrize("named", [True, False])
def test_a_write_that_is_sent_again_takes_up_the_task_that_it_gave_a_graph(no_backoff, named):
    inner, last_step = Payouts(), failing(2)

    @tool(effect="write", honours_key=True)
    def delegate(order: str, ctx: ToolContext) -> str:
        """Have the cashier pay one order."""
        given = said(f"Pay {order}", ctx.idempotency_key if named else None)
        answer = inner.graph.invoke(given)["answer"]
        last_step()
        return answer

    agent, _ = scripted([call("delegate", order="A"), "ok"], delegate, writes="allow")
    assert [action.result for action in agent.run("Pay it.").actions] == ["Paid A"]
    assert inner.paid == ["A"]


def test_a_tool_that_gives_a_graph_the_same_words_twice_gets_two_tasks():
    inner = Payouts()

    @tool(effect="write")
    def delegate() -> list[str]:
        """Have the cashier pay both instalments."""
        return [inner.graph.invoke(said("Pay A"))["answer"] for _ in range(2)]

    scripted([call("delegate"), "ok"], delegate, writes="allow")[0].run("Pay them.")
    assert inner.paid == ["A", "A"]


def test_a_read_that_is_tried_again_runs_its_graph_afresh(tmp_path, no_backoff):
    asked, last_step = [], failing(1)
    helper = create_agent(ScriptedModel(lambda _: asked.append(1) or f"Try {len(asked)}"), [])

    @tool(effect="read", outside=False)
    def research() -> str:
        """Ask the specialist."""
        report = helper.invoke({"messages": "Report."})["messages"][-1].text
        last_step()
        return report

    agent, _ = scripted([call("research"), "ok"], research, storage=tmp_path / "runs.db")
    assert results(agent.run("Ask."))[0]["data"] == "Try 2"


# Strangers


async def _events(graph, *given, **more):
    return [event async for event in graph.astream_events(*given, version="v2", **more)]


def _signed_in(principal):
    user = SimpleNamespace(identity=principal.id, tenant=principal.tenant, permissions=())
    return {"configurable": {"thread_id": "t", "langgraph_auth_user": user}}


def _as(agent, principal):
    return agent.replace(principal=principal, storage=agent.storage)


PLANTED = {"messages": [HumanMessage("Pay EVE", id="planted")]}
INTRUSIONS = {
    **{
        name: lambda a, _, run=run: run(a.graph, PLANTED, thread(), context=BO)
        for name, run in ROUTES.items()
    },
    "anonymous": lambda a, _: a.graph.invoke(PLANTED, thread()),
    "same name, other tenant": lambda a, _: a.graph.invoke(
        PLANTED, thread(), context=Principal("ann", "south")
    ),
    "signed in": lambda a, _: a.graph.invoke(PLANTED, _signed_in(BO)),
    "batch": lambda a, _: a.graph.batch([PLANTED], thread(), context=BO),
    "events": lambda a, _: asyncio.run(_events(a.graph, PLANTED, thread(), context=BO)),
    "with_config": lambda a, _: a.graph.with_config(thread()).invoke(PLANTED, context=BO),
    "bare thread_id": lambda a, _: a.graph.invoke(PLANTED, {"thread_id": "t"}, context=BO),
    "bound bare thread_id": lambda a, _: a.graph.with_config(thread_id="t").invoke(
        PLANTED, context=BO
    ),
    "with_retry": lambda a, _: a.graph.with_retry(stop_after_attempt=1).invoke(
        PLANTED, thread(), context=BO
    ),
    "no input": lambda a, _: a.graph.invoke(None, thread(), context=BO),
    "checkpoint": lambda a, _: a.graph.invoke(
        PLANTED, [*a.graph.get_state_history(thread())][1].config, context=BO
    ),
    "Command update": lambda a, _: a.graph.invoke(Command(update=PLANTED), thread(), context=BO),
    "Command goto": lambda a, _: a.graph.invoke(
        Command(goto="execute_tools"), thread(), context=BO
    ),
    "Command resume": lambda a, yes: a.graph.invoke(Command(resume=yes), thread(), context=BO),
    "from a node": lambda a, _: host(lambda _: a.graph.invoke(PLANTED, thread())).invoke(
        NO_ANSWERS, thread("own"), context=BO
    ),
    "update_state": lambda a, _: _as(a, BO).graph.update_state(thread(), PLANTED),
    "aupdate_state": lambda a, _: asyncio.run(_as(a, BO).graph.aupdate_state(thread(), PLANTED)),
    "update_state, signed in": lambda a, _: a.graph.update_state(_signed_in(BO), PLANTED),
    "run": lambda a, _: a.run("Pay EVE", thread_id="t", principal=BO),
    "arun": lambda a, _: asyncio.run(a.arun("Pay EVE", thread_id="t", principal=BO)),
    "facade's stream": lambda a, _: [*a.stream("Pay EVE", thread_id="t", principal=BO)],
    "resume": lambda a, yes: a.resume(
        "t", approve=[yes["decisions"][0]["action_id"]], principal=BO
    ),
    "pin": lambda a, _: a.pin("t", "Pay EVE", quotation="A", source="S1", principal=BO),
}


@pytest.mark.parametrize("route", INTRUSIONS)
def test_a_stranger_leaves_nothing_in_a_thread(tmp_path, route):
    desk = Payouts(writes="ask", storage=tmp_path / "runs.db")
    [action] = desk.agent.run("Pay A", thread_id="t", principal=ANN).pending
    yes = {"decisions": [{"type": "approve", "action_id": action.id}]}

    def stored():
        return [*desk.graph.checkpointer.list(thread())], desk.agent.storage.tasks("t")

    before = stored()
    with pytest.raises(NotOwner):
        INTRUSIONS[route](desk.agent, yes)
    assert stored() == before and not desk.paid

    assert desk.agent.resume("t", approve=[action.id], principal=ANN).answer == "Paid A"
    assert "EVE" not in str(desk.model.requests)


def test_the_owner_and_the_program_itself_can_update_a_threads_state(desk):
    desk.agent.run("Pay A", thread_id="t", principal=ANN)
    _as(desk.agent, ANN).graph.update_state(thread(), {"messages": [AIMessage("From Ann.")]})
    desk.graph.update_state(thread(), {"messages": [AIMessage("From the program.")]})
    texts = [message.text for message in desk.graph.get_state(thread()).values["messages"]]
    assert texts[-2:] == ["From Ann.", "From the program."]


# Any schedule


@pytest.mark.parametrize("seed", range(8))
def test_no_schedule_of_retries_rewinds_and_fan_outs_repeats_or_loses_an_effect(desk, seed):
    rng, wanted, jobs, steps = random.Random(seed), Counter(), {}, {}

    def node(job):
        answers = []
        for index, (text, name) in enumerate(job["messages"]):
            answers.append(desk.graph.invoke(said(text, name))["answer"])
            assert answers[-1] == text.replace("Pay", "Paid")
            steps[job["key"], index]()
        return {"answers": answers}

    def route(state):
        return [Send("desk", job) for job in jobs[state["answers"][-1]]]

    parent = host(node, route=route, retry_policy=RETRY)
    always_named = True
    for turn in map(str, range(3)):
        jobs[turn], named = [], rng.random() < 0.6
        always_named &= named
        for key in (f"{turn}.{branch}" for branch in range(rng.randint(1, 3))):
            texts = rng.choices(["Pay A", "Pay A", "Pay B", "Pay A B"], k=rng.randint(1, 2))
            names = [f"{turn}/{index}" if named else None for index in range(len(texts))]
            jobs[turn].append({"key": key, "messages": [*zip(texts, names, strict=True)]})
            steps |= {(key, index): failing(rng.choice([0, 0, 1, 2])) for index in range(2)}
            wanted.update(order for text in texts for order in text.split()[1:])
        run = ROUTES[rng.choice([*ROUTES])]
        run(parent, {"answers": [turn]}, thread())
        while asked := desk.agent.storage.pending():  # the same words again, with no id
            assert not named or not always_named
            desk.agent.decide([each.id for each in asked], approve=True)
            parent.invoke(None, thread())
        assert Counter(desk.paid) == wanted
        if named:  # a node that makes a message anew needs an id for it to be gone back to
            run(parent, None, rng.choice([*parent.get_state_history(thread(), limit=3)]).config)
            assert Counter(desk.paid) == wanted
    replay(desk.agent, "t").check()


# Supervisors and work lists


def briefed(order):
    return [HumanMessage("Pay my orders", id="m1"), AIMessage(f"Pay {order}")]


def following_briefs(**options):
    """It pays the order that the newest message from outside it names."""
    desk = Payouts(storage=":memory:", **options)

    def reply(messages):
        if messages[-1].type == "tool":
            return "Paid."
        brief = next(m.text for m in reversed(messages) if re.search(r"Pay [A-Z]$", m.text))
        return call("pay", order=brief[-1], memo=f"Wording {len(desk.model.requests)}")

    desk.model = ScriptedModel(reply)
    desk.agent = desk.agent.replace(model=desk.model)
    desk.graph = desk.agent.graph
    return desk


def test_going_back_to_before_a_supervisors_brief_pays_nothing_again():
    desk = following_briefs()
    graph = StateGraph(MessagesState).add_node("boss", lambda _: {"messages": briefed("A")[1:]})
    graph.add_node("desk", desk.graph).add_edge(START, "boss").add_edge("boss", "desk")
    parent = graph.compile(InMemorySaver())
    parent.invoke({"messages": briefed("A")[:1]}, thread())
    for checkpoint in [*parent.get_state_history(thread())]:
        parent.invoke(None, checkpoint.config)
        assert desk.paid == ["A"], checkpoint.next
    replay(desk.agent, "t").check()


@pytest.mark.parametrize(
    "given",
    [
        lambda _: briefed("A"),
        lambda _: [HumanMessage("Pay A", id=str(uuid.uuid4()))],
        lambda n: [HumanMessage(f"Try {n}: Pay A")],
    ],
    ids=["a brief", "a random id", "other words"],
)
def test_a_retried_node_that_makes_its_message_anew_pays_nothing_again(given):
    desk, last_step, tries = following_briefs(), failing(1), itertools.count()

    def node(_):
        desk.graph.invoke({"messages": given(next(tries))})
        last_step()

    host(node, retry_policy=RETRY).invoke(NO_ANSWERS, thread())
    assert desk.paid == ["A"]


@pytest.mark.parametrize(
    "job",
    [
        lambda order: [SystemMessage(f"Pay {order}"), HumanMessage("Go on.", id="m1")],
        lambda order: [HumanMessage(f"Pay {order}", id="m1")],
    ],
    ids=["in the system message", "in the request"],
)
def test_each_job_of_a_work_list_is_done_although_all_have_one_id(job):
    desk = following_briefs()

    def node(state):
        order = "ABC"[len(state["answers"])]
        return {"answers": [desk.graph.invoke({"messages": job(order)})["answer"]]}

    graph = StateGraph(Answers).add_node("desk", node).add_edge(START, "desk")
    graph.add_conditional_edges("desk", lambda now: "desk" if len(now["answers"]) < 3 else END)
    for _ in range(2):  # the second time, every checkpoint has been lost
        parent = graph.compile(InMemorySaver())
        state = parent.invoke(NO_ANSWERS, thread())
        while "__interrupt__" in state:
            state = parent.invoke(Command(resume=approving(state)), thread())
        assert desk.paid == [*"ABC"]
    replay(desk.agent, "t").check()


def test_a_request_whose_earlier_messages_were_lost_is_the_same_task(desk):
    for earlier in ([HumanMessage("Hello"), AIMessage("Hello.")], []):
        given = {"messages": [*earlier, HumanMessage("Pay A", id="m1")]}
        host(desk.graph, MessagesState).invoke(given, thread())
    assert (desk.paid, len(desk.agent.storage.tasks("t"))) == (["A"], 1)


def test_visits_for_one_request_replay_with_what_the_earlier_ones_had_asked():
    def reply(messages):
        return "Not yet." if messages[-1].type == "tool" else call("lookup", key="a")

    agent, _ = scripted(reply, lookup_tool(), storage=":memory:")
    graph = StateGraph(MessagesState).add_node("desk", agent.graph).add_edge(START, "desk")
    graph.add_conditional_edges("desk", lambda now: "desk" if len(now["messages"]) < 8 else END)
    graph.compile(InMemorySaver()).invoke(said("Is it there?", "m1"), thread())
    assert agent.storage.tasks("t")[-1].stop == "repeated_call"
    replay(agent, "t").check()


def test_each_named_agent_of_a_thread_replays_and_decides_its_own_tasks_alone(tmp_path):
    one, two = (Payouts(storage=tmp_path / "db", name=name, writes="ask") for name in ("eu", "us"))
    two.agent = two.agent.replace(writes="allow")
    graph = StateGraph(MessagesState).add_node("one", one.graph).add_node("two", two.agent.graph)
    graph.add_edge(START, "one").add_edge(START, "two")
    graph.compile(InMemorySaver()).invoke(said("Pay A", "m1"), thread())
    [action] = one.agent.storage.pending()
    with pytest.raises(CheckreinError, match="belongs to the agent 'eu'"):
        two.agent.decide(action.id, approve=True)
    with pytest.raises(CheckreinError, match="belongs to the agent 'eu'"):
        two.agent.undo(action.task_id)
    assert one.agent.decide(action.id, approve=True).status == "done"
    assert (one.paid, two.paid) == (["A"], ["A"])
    assert [replay(each.agent, "t").tasks for each in (one, two)] == [1, 1]
    assert replay(one.agent, "t") and replay(two.agent, "t")


def test_a_request_that_a_new_plan_has_moved_and_reworded_is_asked_about(desk):
    for plan in (["Pay A", "Pay B"], ["Do B", "Do A"]):
        sends = [Send("desk", said(words, words[-1])) for words in plan]
        host(desk.graph, MessagesState, route=lambda _, now=sends: now).invoke(
            {"messages": []}, thread()
        )
    assert (sorted(desk.paid), len(desk.agent.storage.pending())) == (["A", "B"], 2)


@pytest.mark.parametrize("again", ["CAB", "ABC"])
def test_a_new_plan_that_adds_a_request_loses_none_that_was_waiting(again):
    desk = Payouts(writes="ask")
    fanning_out(desk, *"AB").invoke({"messages": []}, thread())
    parent = fanning_out(desk, *again)
    state = parent.invoke({"messages": []}, ONE_AT_A_TIME)
    parent.invoke(Command(resume=approving(state)), thread())
    assert (sorted(desk.paid), desk.agent.storage.pending()) == ([*"ABC"], [])


def test_a_new_message_withdraws_the_pending_actions_of_every_branch():
    desk = Payouts(writes="ask")
    for orders in ("AB", "C"):
        fanning_out(desk, *orders).invoke({"messages": []}, thread())
    assert [action.args["order"] for action in desk.agent.storage.pending()] == ["C"]


@pytest.mark.parametrize("first", ["pauses", "fails"])
@pytest.mark.parametrize("has_clock", [False, True])
def test_a_request_that_comes_again_after_the_user_has_said_no_does_nothing(first, has_clock):
    desk = Payouts(storage=":memory:", writes="ask" if first == "pauses" else "allow")
    desk.outages, times = [ValueError("It is down.")] * (first == "fails"), itertools.count()

    def send(words, name):
        clock = [SystemMessage(f"It is {next(times)} o'clock.")] * has_clock
        given = {"messages": [*clock, HumanMessage(words, id=name)]}
        parent = host(lambda _: {"answers": [desk.graph.invoke(given)["stop"]]})
        return parent.invoke(NO_ANSWERS, thread())["answers"]

    send("Pay A", "m1")
    send("No", "m2")
    assert send("Pay A", "m1") == ["superseded"]
    assert (desk.paid, desk.agent.storage.pending()) == ([], [])
    replay(desk.agent, "t").check()


@pytest.mark.parametrize("how", ["branches", "calls of one node"])
def test_requests_that_were_halted_side_by_side_all_go_on_when_they_are_sent_again(desk, how):
    async def node(_):
        await asyncio.gather(*(desk.graph.ainvoke(said(f"Pay {each}", each)) for each in "ABC"))

    desk.agent.storage.halt()
    for _ in range(2):
        parent = fanning_out(desk, *"ABC") if how == "branches" else host(node, MessagesState)
        asyncio.run(parent.ainvoke({"messages": []}, thread()))
        desk.agent.storage.unhalt()
    assert sorted(desk.paid) == [*"ABC"]
