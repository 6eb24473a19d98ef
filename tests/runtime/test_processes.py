"""Forks, frozen holders and crashes, with real processes."""

import asyncio
import itertools
import os
import random
import secrets
import signal
import threading
from collections import Counter
from contextlib import suppress
from functools import partial

import pytest
from langchain_core.messages import HumanMessage
from langgraph.graph import MessagesState
from langgraph.types import Send
from support.agents import assert_valid, results, scripted
from support.forks import die, doomed, exit_code, fork, when_free
from support.payouts import host, thread

from checkrein import Principal, Stop, Storage, ThreadBusy, ToolContext, tool
from checkrein.evals import replay
from checkrein.testing import call

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def short_lease(monkeypatch):
    monkeypatch.setattr("checkrein.state.lease.SECONDS", 0.25)


class Cashier:
    """Looks an order up, and pays it into a file that every process sees."""

    def __init__(self, folder, storage, **options):
        self.before_effect = lambda: None
        self._file = folder / "payments"
        self._file.touch()
        pay = tool(self.pay, effect="write", reconcile=self._order_paid_under, **options)
        self.agent, _ = scripted(
            self._reply,
            tool(self.look_up, effect="read", outside=False),
            pay,
            writes="allow",
            storage=storage,
        )

    def look_up(self, order: str) -> str:
        """Look up one order."""
        return "unpaid"

    def pay(self, order: str, memo: str, ctx: ToolContext) -> str:
        """Pay out one order."""
        self.before_effect()
        with self._file.open("a") as file:
            file.write(f"{ctx.idempotency_key} {order}\n")
        return order

    @property
    def paid(self):
        return [line.split()[1] for line in self._file.read_text().splitlines()]

    def _order_paid_under(self, key):
        return dict(map(str.split, self._file.read_text().splitlines())).get(key)

    def _reply(self, messages):
        if messages[-1].type == "tool":
            return f"Paid {results(messages)[-1].get('data')}"
        order = messages[-1].text.split()[-1]
        return [call("look_up", order=order), call("pay", order=order, memo=secrets.token_hex(4))]

    def job(self, order, **options):
        result = when_free(lambda: self.agent.run(f"Pay {order}", request_id=order, **options))
        assert result.answer == f"Paid {order}", result
        return result


# Forks


def test_children_of_one_agent_each_answer_their_own_tenant(tmp_path, location):
    cashier = Cashier(tmp_path, location)
    cashier.job("first")  # so that every thread, loop and connection exists before the fork

    def serve(tenant):
        who = Principal("ann", tenant=tenant)
        cashier.job(f"{tenant}-1", principal=who)
        running = cashier.agent.arun(f"Pay {tenant}-2", principal=who)
        assert asyncio.run(running).answer == f"Paid {tenant}-2"

    children = [fork(lambda tenant=tenant: serve(tenant)) for tenant in ("north", "south")]
    serve("west")
    assert [*map(exit_code, children)] == [0, 0]
    assert len(cashier.paid) == len(set(cashier.paid)) == 7
    assert sorted(a.result for a in cashier.agent.storage.actions()) == sorted(cashier.paid)


def test_children_that_get_the_same_request_pay_once(tmp_path, location):
    cashier = Cashier(tmp_path, location)
    children = [fork(lambda: cashier.job("A")) for _ in range(3)]
    assert [*map(exit_code, children)] == [0] * 3
    assert cashier.paid == ["A"]


def test_a_childs_ledger_survives_when_its_parent_closes_the_agent(tmp_path, location):
    cashier, (up, child_up), (child_down, down) = Cashier(tmp_path, location), os.pipe(), os.pipe()

    def worker():
        cashier.job("A")
        os.write(child_up, b".")
        os.read(child_down, 1)
        cashier.job("B")

    child = fork(worker)
    os.close(child_up)
    os.read(up, 1)
    cashier.agent.close()
    os.write(down, b".")
    assert exit_code(child) == 0

    Cashier(tmp_path, location).job("B")
    assert cashier.paid == ["A", "B"]


def test_a_parent_goes_on_when_its_child_closes_the_agent(tmp_path, location):
    cashier = Cashier(tmp_path, location)
    cashier.job("A")
    assert exit_code(fork(cashier.agent.close)) == 0
    cashier.job("B")
    with Storage(location) as storage:
        assert [action.result for action in storage.actions()] == ["A", "B"]


def test_a_child_has_its_own_copy_of_a_storage_in_memory(tmp_path):
    cashier = Cashier(tmp_path, ":memory:")
    cashier.job("A")
    assert exit_code(fork(lambda: [cashier.job("A"), cashier.job("B")])) == 0
    assert cashier.paid == ["A", "B"]
    assert [action.result for action in cashier.agent.storage.actions()] == ["A"]


def test_a_fork_in_the_middle_of_a_write_disturbs_neither_side(tmp_path, location):
    cashier, inside, go_on = Cashier(tmp_path, location), threading.Event(), threading.Event()
    cashier.before_effect = lambda: (inside.set(), go_on.wait(30))
    running = threading.Thread(target=cashier.job, args=["A"])
    running.start()
    assert inside.wait(30)
    cashier.before_effect = lambda: None
    assert exit_code(fork(lambda: cashier.job("B"))) == 0
    go_on.set()
    running.join()
    assert (cashier.job("A").actions[0].status, cashier.paid) == ("done", ["B", "A"])


# A holder that stops inside a write


@pytest.mark.parametrize("then", ["wakes", "dies"])
@pytest.mark.parametrize(
    "location",
    ["sqlite", *(pytest.param(name, marks=pytest.mark.real) for name in ("postgres", "pgbouncer"))],
    indirect=True,
)
def test_a_holder_that_is_frozen_inside_a_write_is_not_taken_for_dead(
    tmp_path, location, then, monkeypatch
):
    cashier = Cashier(tmp_path, location)

    def freeze():
        cashier.agent.storage.actions()  # a statement has just ended, so none is frozen halfway
        signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)

    def holder():
        cashier.before_effect = freeze
        with suppress(ThreadBusy):
            cashier.agent.run("Pay A", request_id="A")

    monkeypatch.setattr("checkrein.state.lease.SECONDS", 1.0)
    child = fork(holder)
    try:
        os.waitpid(child, os.WUNTRACED)
        result = when_free(lambda: cashier.agent.run("Pay A", request_id="A"))
        assert (result.stop, cashier.paid) == (Stop.outcome_unknown, [])
        with pytest.raises(ThreadBusy):
            cashier.agent.storage.settle(result.actions[0].id, done=False)
    finally:
        os.kill(child, signal.SIGCONT if then == "wakes" else signal.SIGKILL)
        exit_code(child)

    give_up = itertools.count(50, -1)  # PostgreSQL takes a moment to notice a death
    while cashier.agent.resume(result.thread_id).stop == Stop.outcome_unknown:
        assert next(give_up)
    assert (cashier.job("A").actions[0].status, cashier.paid) == ("done", ["A"])


def test_a_child_that_outlives_a_dead_holder_does_not_keep_its_write_in_doubt(tmp_path, location):
    cashier, (waiting, release) = Cashier(tmp_path, location), os.pipe()

    def holder():
        cashier.before_effect = lambda: (fork(lambda: os.read(waiting, 1)), die())
        cashier.job("A")

    try:
        assert exit_code(fork(holder)) == -signal.SIGKILL
        cashier.job("A")
    finally:
        os.write(release, b".")
    assert cashier.paid == ["A"]


# Crashes


def test_a_crash_before_any_change_to_the_storage_leaves_a_run_that_replays(tmp_path):
    cashier, orders = Cashier(tmp_path, tmp_path / "runs.db"), []
    cashier.job("undisturbed")
    while ended := exit_code(fork(doomed(len(orders), cashier.job, f"order-{len(orders)}"))):
        assert ended == -signal.SIGKILL
        orders.append(f"order-{len(orders)}")
    assert len(orders) > 20

    for order in orders:
        result = cashier.job(order)
        assert cashier.paid.count(order) == 1
        assert [record.kind for record in result.trace].count("start") == 1
        assert_valid(result.messages)
        replay(cashier.agent, result.thread_id).check()


def test_a_read_that_a_crash_cut_off_is_reported_as_interrupted(tmp_path):
    report = tool(
        die, effect="read", outside=False, name="report", description="Build the yearly report."
    )
    first, _ = scripted([call("report")], report, storage=tmp_path / "runs.db")
    assert exit_code(fork(lambda: first.run("Build it.", thread_id="t"))) == -signal.SIGKILL

    agent, _ = scripted(["Sorry."], report, storage=tmp_path / "runs.db")
    [told] = results(when_free(lambda: agent.run("What happened?", thread_id="t")))
    assert told["error"]["code"] == "unavailable" and "interrupted" in told["error"]["message"]
    replay(agent, "t").check()


@pytest.mark.parametrize("seed", range(4))
def test_no_schedule_of_forks_kills_rewinds_and_fan_outs_repeats_or_loses_an_effect(tmp_path, seed):
    rng, cashier, wanted = random.Random(seed), Cashier(tmp_path, tmp_path / "runs.db"), Counter()
    graph = cashier.agent.graph

    def fan_out(order):
        sends = [Send("desk", {"messages": [HumanMessage(f"Pay {order}", id=order)]})] * 2
        parent = host(graph, MessagesState, route=lambda _: sends)
        when_free(lambda: parent.invoke({"messages": []}, thread(order)))

    def bare(order):
        given = {"messages": [HumanMessage(f"Pay {order}", id=order)]}
        assert when_free(lambda: graph.invoke(given, thread(order)))["answer"] == f"Paid {order}"

    for order in "ABC":
        deliver = rng.choice([fan_out, bare, lambda order: cashier.job(order, thread_id=order)])
        for number in rng.choices(range(50), k=2):
            child = fork(doomed(number, deliver, order))
            assert exit_code(child) in (0, -signal.SIGKILL)
        deliver(order)
        if deliver is not fan_out:
            earlier = rng.choice([*graph.get_state_history(thread(order))])
            when_free(partial(graph.invoke, None, earlier.config))
        wanted[order] = 2 if deliver is fan_out else 1
        assert Counter(cashier.paid) == wanted
