"""What operators hear and see: alerts, stalled tasks, the overview and a tool's progress."""

import signal
import sqlite3
import time
from contextlib import closing
from functools import partial

import pytest
from conformance.hosts import needs
from conformance.shop import BOSS, LOOKUP, NOTIFY, REFUND, THREAD
from langgraph.checkpoint.sqlite import SqliteSaver
from support.agents import assert_valid
from support.chat_service import chat_service, titles
from support.forks import die, exit_code, fork
from support.lapses import lapse_leases

from checkrein.alerts import Alerts


@pytest.fixture
def news(host):
    """Deliver the alerts that are due, and return their titles."""
    with chat_service() as chat:
        alerts = Alerts(chat.url)

        def deliver():
            chat.got.clear()
            alerts.deliver(host.storage)
            return titles(chat)

        yield deliver


def totals(host):
    [figures] = host.storage.overview(by=["tenant"])
    assert figures.tenant == "north"
    return figures


def test_a_pending_action_is_news_once_and_again_after_an_edit(host, news):
    [action] = host.ask_approval(REFUND)
    assert news() == ["An action needs a decision"]
    host.chat()
    assert news() == []
    host.guard.decide(action.id, approve=True, approver=BOSS, edit={"order": "B"})
    assert news() == ["An action needs a decision"]


def test_an_action_that_is_decided_first_is_no_news(host, news):
    [action] = host.ask_approval(REFUND)
    host.answer(approve=[action.id], approver=BOSS)
    assert (news(), host.storage.stalled(idle_for=0)) == ([], [])


def test_an_unknown_outcome_is_news_each_time_that_it_is_tried(host, shop, news):
    shop.before = [ConnectionResetError(), ConnectionResetError()]
    host.ask(REFUND)
    for _ in range(2):
        assert (news(), news()) == (["It is not known whether an action took effect"], [])
        [action] = host.storage.unsettled()
        host.storage.settle(action.id, done=False)
        host.keep_up()
    assert (news(), shop.done, host.storage.stalled(idle_for=0)) == ([], ["refund A"], [])


@needs("an end to its loop")
def test_a_halted_task_is_stalled_until_it_has_gone_on(host, shop, news):
    host.storage.halt(tenant="north")
    host.ask(REFUND)
    host.keep_up()
    assert (news(), len(host.storage.stalled()), shop.done) == (["A task has stalled"], 1, [])
    host.storage.unhalt(tenant="north")
    shop.replies[:] = [REFUND]
    host.keep_up()
    assert (news(), shop.done, host.storage.stalled(idle_for=0)) == ([], ["refund A"], [])


def test_a_decision_from_elsewhere_reaches_the_model_and_leaves_nothing_stalled(host, shop):
    [action] = host.ask_approval(REFUND)
    host.keep_up()
    host.guard.decide(action.id, approve=True, approver=BOSS)
    host.keep_up()
    asked = len(shop.model.requests)
    host.keep_up()
    assert (shop.done, host.held_by, host.storage.stalled(idle_for=0)) == (["refund A"], None, [])
    assert len(shop.model.requests) == asked
    assert not asked or host.heard() == ["paid 10"]


def test_a_decision_after_a_new_message_leaves_nothing_stalled(host, shop):
    [action] = host.ask_approval(REFUND)
    host.chat()
    host.guard.decide(action.id, approve=True, approver=BOSS)
    host.keep_up()
    assert (shop.done, host.storage.stalled(idle_for=0)) == (["refund A"], [])


def test_a_task_that_has_paused_counts_once_in_the_overview(host):
    [action] = host.ask_approval(REFUND)
    assert (totals(host).stops, totals(host).asks) == ({"awaiting_approval": 1}, 1)
    host.answer(approve=[action.id], approver=BOSS)
    after = totals(host)
    [task] = host.storage.tasks(THREAD)  # `tool_node` never sees the answer
    assert (after.tasks, after.asks, after.stops) == (1, 1, {"answered": 1} if task.stop else {})


def test_the_overview_agrees_with_the_tasks_after_a_late_decision(host):
    [action] = host.ask_approval(REFUND)
    host.ask(LOOKUP)
    host.guard.decide(action.id, approve=True, approver=BOSS)
    host.recover()
    stops = [task.stop for task in host.storage.tasks(THREAD) if task.stop]
    assert totals(host).stops == {stop: stops.count(stop) for stop in stops}


def test_a_tools_progress_shows_until_it_has_returned(host):
    with host.busy():
        for _ in range(3000):
            if said := host.storage.progress(THREAD):
                break
            time.sleep(0.01)
        assert (said.tool, said.text) == ("linger", "还在查")
    assert host.storage.progress(THREAD) is None


@needs("a graph of the user's")
def test_of_two_workers_only_one_continues_a_graph(host):
    [action] = host.ask_approval(REFUND)
    host.guard.decide(action.id, approve=True, approver=BOSS)
    called = []

    def while_another_recovers(task):
        called.append(task.id)
        host.guard.recover(continue_graph=lambda task: called.append("the other"))

    for _ in range(2):
        host.guard.recover(continue_graph=while_another_recovers)
    assert (called, host.storage.stalled(idle_for=0)) == ([action.task_id], [])
    host.go_on()  # later, from the queue to which that function has handed it
    assert host.heard() == ["paid 10"]


IN_USERS_GRAPH = pytest.mark.parametrize(
    "host", ["tool_node", "create_agent", "agent_as_node", "deep_agent"], indirect=True
)


@IN_USERS_GRAPH
def test_a_graph_that_fails_while_it_is_continued_waits_to_be_tried_again(host, shop, news):
    [action] = host.ask_approval(REFUND, ConnectionError())
    host.guard.decide(action.id, approve=True, approver=BOSS)
    for _ in range(2):
        host.keep_up()
    assert ([task.stop for task in host.storage.stalled()], len(shop.model.requests)) == (
        ["model_error"],
        2,
    )
    assert news() == ["A task has stalled"]
    host.guard.recover(also=["model_error"], continue_graph=host.continue_graph)
    state = host.graph.get_state(host.config)
    assert (state.next, state.values["messages"][-1].text) == ((), "Fine.")
    assert (shop.done, host.storage.stalled(idle_for=0)) == (["refund A"], [])


@IN_USERS_GRAPH
def test_a_graph_whose_worker_dies_while_it_is_continued_is_continued_again(
    host, shop, monkeypatch
):
    [action] = host.ask_approval(REFUND, ConnectionError())
    host.guard.decide(action.id, approve=True, approver=BOSS)
    with monkeypatch.context() as dying:
        dying.setattr("checkrein.guard.graph_tasks._end", lambda *_: None)
        host.keep_up()
    for _ in range(2):
        host.keep_up()
    state = host.graph.get_state(host.config)
    assert (state.next, len(shop.model.requests), shop.done) == ((), 3, ["refund A"])


@pytest.mark.slow
@IN_USERS_GRAPH
@pytest.mark.parametrize("by", ["reconcile", "an operator"])
def test_a_graph_that_died_in_a_write_is_continued(host, shop, by, tmp_path, monkeypatch):
    def deploy():
        connection = sqlite3.connect(tmp_path / "checkpoints.db", check_same_thread=False)
        host.saver = SqliteSaver(connection)
        host.deploy({"reconcile": lambda key: "paid 10"} if by == "reconcile" else {})
        return closing(connection)

    def die_while_paying():
        shop.after = [die]
        with deploy():
            host.graph.invoke = partial(host.graph.invoke, durability="sync")
            host.ask([REFUND, NOTIFY])

    assert exit_code(fork(die_while_paying)) == -signal.SIGKILL
    with deploy():
        lapse_leases(host.storage)
        monkeypatch.setattr("checkrein.state.lease.SECONDS", 1.0)
        time.sleep(0.5)  # in which no other run has taken the task up
        if by == "an operator":
            host.storage.settle(host.storage.unsettled()[0].id, done=True, result="paid 10")
        for _ in range(2):
            host.keep_up()
    assert (shop.done, host.heard()) == (["notify hello"], ["paid 10", "sent"])
    assert (len(shop.model.requests), host.storage.unsettled()) == (1, [])


@needs("a model", "an end to its loop", "a graph of the user's")
def test_the_model_hears_once_of_a_write_that_was_approved_after_a_new_message(host, shop):
    [action] = host.ask_approval(REFUND)
    host.chat()
    host.guard.decide(action.id, approve=True, approver=BOSS)
    for _ in range(2):
        host.chat()
    assert_valid(told := host.graph.get_state(host.config).values["messages"])
    assert sum("paid 10" in each.text for each in told) == 1


@needs("a model", "an end to its loop", "a graph of the user's")
def test_the_model_hears_of_a_write_that_came_before_a_pause_which_a_message_ended(host, shop):
    host.deploy({"approval": True})
    host.ask(NOTIFY, REFUND)
    host.chat()
    told = [each.text for each in host.graph.get_state(host.config).values["messages"]]
    assert sum('"sent"' in each or "is done. sent" in each for each in told) == 1
