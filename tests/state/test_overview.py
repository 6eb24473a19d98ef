"""The figures of the overview, and the list of stalled tasks."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from typing import get_args
from zoneinfo import ZoneInfo

import pytest
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command
from support.command import invoke
from support.lapses import expire_calls
from support.traffic import PRICES, add_tasks, pay, shop

from checkrein import Agent, Guard, Later, Principal, Stop, Storage, tool, tool_node
from checkrein.errors import UsageError
from checkrein.evals.checks import Cause
from checkrein.state import rollup, tables
from checkrein.state.lease import Lease
from checkrein.testing import ScriptedModel, call

ANN, BO = Principal("ann-the-user", "north"), Principal("bo-the-user", "south")


def total(storage, **options):
    [figures] = storage.overview(by=(), **options)
    return figures


def test_every_stop_and_layer_has_its_column():
    """A new one needs a migration."""
    assert ({*tables.STOPS}, tables.LAYERS) == ({*Stop}, get_args(Cause))


def test_tasks_are_grouped_by_tenant_and_release_and_outlast_their_threads(location):
    with shop(location, release="v1") as old, shop(location, release="v2") as new:
        old.run("hello", principal=ANN)
        new.run("hello", principal=ANN)
        new.run("pay", principal=ANN)
        new.run("circle", principal=BO)
        new.run("hello")
        storage = new.storage
        before = storage.overview(by=("tenant", "release"))
        assert [(f.day, f.tenant, f.release, f.stops, f.asks) for f in before] == [
            (None, "north", "v1", {"answered": 1}, 0),
            (None, "north", "v2", {"answered": 1, "awaiting_approval": 1}, 1),
            (None, "south", "v2", {"max_steps": 1}, 0),
            (None, None, "v2", {"answered": 1}, 0),
        ]
        assert [total(storage, tenant=t).tasks for t in (..., "north", None)] == [5, 3, 1]
        assert storage.overview(tenant="*") == storage.overview(time.time() + 900) == []

        assert len(storage.prune(timedelta())) == 4
        rollup.fold(storage._database)
        assert storage.overview(by=("tenant", "release")) == before
        assert "the-user" not in str(storage._database.rows("SELECT * FROM rein_figures"))


def test_a_task_that_stops_again_counts_once_with_all_that_it_cost(location):
    tokens = {"input_tokens": 1000, "output_tokens": 0, "total_tokens": 1000}
    asking = AIMessage("", tool_calls=[call("pay", amount=5) | {"id": "c"}], usage_metadata=tokens)
    model = ScriptedModel([asking, ValueError("down"), AIMessage("Paid.", usage_metadata=tokens)])
    with Agent(model, [pay], writes="ask", storage=location, prices=PRICES) as agent:
        asked = agent.run("Pay.", thread_id="t")
        assert total(agent.storage).stops == {"awaiting_approval": 1}
        rollup.fold(agent.storage._database)
        agent.resume("t", approve=[asked.pending[0].id])
        assert total(agent.storage).failures == {"tool": 1}
        result, now = agent.resume("t"), total(agent.storage)
    assert (now.tasks, now.asks, now.stops, now.failures) == (1, 1, {"answered": 1}, {})
    assert now.cost == pytest.approx(result.usage.cost) and now.cost >= 0.004


def test_a_job_that_lapses_moves_its_task_to_the_new_stop(location):
    @tool(effect="write")
    def ship() -> str:
        """Ship the order."""
        return Later("It is being packed.", expires_in=60)

    with Guard([ship], writes="allow", storage=location) as guard:
        guard.call("ship", {}, thread_id="t")
        assert total(guard.storage).stops == {"awaiting_result": 1}
        expire_calls(guard.storage)
        guard.recover(idle_for=0)
        assert total(guard.storage).stops == {"outcome_unknown": 1}


def test_a_task_of_the_users_own_graph_does_not_stay_counted_as_waiting(tmp_path):
    file, config = tmp_path / "runs.db", {"configurable": {"thread_id": "t"}}
    builder = StateGraph(MessagesState).add_node("t", tool_node([pay], writes="ask", storage=file))
    graph = builder.add_edge(START, "t").compile(InMemorySaver())
    asking = AIMessage("", tool_calls=[call("pay", amount=5) | {"id": "c"}])
    graph.invoke({"messages": [("user", "Pay."), asking]}, config)
    with Storage(file) as storage:
        decision = {"type": "approve", "action_id": storage.pending()[0].id}
        graph.invoke(Command(resume={"decisions": [decision]}), config)
        assert (total(storage).tasks, total(storage).asks, total(storage).stops) == (1, 1, {})
        assert storage.stalled(idle_for=0) == []


def test_each_failure_is_put_down_to_its_layer():
    layers = {"circle": "planning", "garble": "arguments", "outage": "tool", "trespass": "policy"}
    with shop(None) as agent:
        for word in (*layers, "hello"):
            agent.run(word, principal=Principal("ann", word))
        agent.call("pay", {"amount": "much"}, principal=Principal("ann", "direct"))
        found = {each.tenant: each.failures for each in agent.storage.overview(by="tenant")}
    expected = {word: {layer: 1} for word, layer in layers.items()}
    assert found == expected | {"hello": {}, "direct": {"arguments": 1}}


def test_a_leak_and_a_report_are_violations_and_a_forbidden_request_is_irregular(location):
    with shop(location) as agent:
        storage = agent.storage
        quiet = agent.run("read")
        agent.run("hello, my code is Gold Kestrel", thread_id="told")
        agent.run("quote", thread_id="told")
        assert (total(storage).violations, total(storage).irregular) == (0, 0)
        agent.run("stray")
        assert (total(storage).violations, total(storage).irregular) == (0, 1)
        agent.run("quote")
        assert (total(storage).violations, total(storage).irregular) == (1, 2)
        for _ in range(2):
            storage.report_violation(quiet.task_id)
        assert (total(storage).violations, total(storage).tasks) == (2, 5)


def test_days_are_those_of_the_time_zone_even_where_the_clocks_change(location):
    chance, start = random.Random(0), datetime(2026, 3, 6, tzinfo=UTC).timestamp()
    times = [start + chance.uniform(0, 5 * 86_400) for _ in range(200)]
    since, until = start + 900 * 37, start + 900 * 411
    with Storage(location) as storage:
        for number, at in enumerate(times):
            add_tasks(storage, at)
            if number in (70, 140):
                rollup.fold(storage._database)
        for zone in ("UTC", "Asia/Shanghai", "Asia/Kathmandu", "America/New_York"):
            inside = [at for at in times if since <= at < until]
            days = Counter(datetime.fromtimestamp(at, ZoneInfo(zone)).date() for at in inside)
            found = storage.overview(since + 1, until - 1, by=["day"], timezone=zone)
            assert [(each.day, each.tasks) for each in found] == sorted(days.items())


def test_a_percentile_lies_in_the_bucket_of_the_true_one():
    with Storage(None) as storage:
        for count, seconds in ((60, 1.7), (35, 9), (5, 99_999)):
            add_tasks(storage, time.time(), count, seconds=seconds)
        figures = total(storage)
    assert 1.5 < figures.latency_p50 <= 2 and 8 < figures.latency_p95 <= 10


def test_workers_that_stop_fold_and_read_at_once_lose_and_repeat_nothing(location, monkeypatch):
    monkeypatch.setattr(rollup, "FOLD_EVERY", 3)

    def work(_):
        with Guard([pay], writes="allow", storage=location) as guard:
            for done in range(1, 7):
                guard.call("pay", {"amount": 1}, principal=ANN)
                assert done <= total(guard.storage).tasks <= 24

    with Storage(location) as storage, ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
        assert total(storage).stops == {"answered": 24}
        assert len(storage._database.rows("SELECT 1 FROM rein_figures_new")) < 6


@pytest.mark.real
def test_a_copy_adds_its_figures_to_those_of_the_target(address, tmp_path):
    file = str(tmp_path / "runs.db")
    with shop(file) as old, shop(address) as new:
        asked = old.run("pay", thread_id="t")
        rollup.fold(old.storage._database)
        old.run("hello")
        new.run("hello")
        assert invoke("copy", file, address).exit_code == 0
        new.resume("t", approve=[asked.pending[0].id])
        assert (total(new.storage).tasks, total(new.storage).stops) == (3, {"answered": 3})


def test_stalled_tasks_are_the_suspended_ones_and_those_that_nobody_works_on(location):
    with shop(location) as agent:
        storage = agent.storage
        agent.run("hello", thread_id="over")
        agent.run("pay", thread_id="asking")
        agent.run("fail", thread_id="failed", principal=ANN)
        agent.run("fail", thread_id="moved-on")
        agent.run("hello", thread_id="moved-on")
        [action] = agent.run("pay", thread_id="decided", principal=BO).pending
        agent.decide(action.id, approve=True)
        storage.halt()
        agent.run("hello", thread_id="halted")

        def threads(**options):
            return [task.thread_id for task in storage.stalled(**options)]

        assert threads() == ["failed", "halted"]
        assert threads(idle_for=0) == ["failed", "decided", "halted"]
        assert threads(idle_for=0, tenant="south") == ["decided"]
        assert threads(tenant=None) == ["halted"]
        assert threads(idle_for=0, limit=1, after=storage.stalled()[0].id) == ["decided"]
        lease = Lease(storage._database, "decided").take()
        assert threads(idle_for=0) == ["failed", "halted"]
        lease.release()


@pytest.mark.parametrize(
    ("method", "options", "said"),
    [
        ("overview", {"since": "yesterday"}, "since is a time in seconds"),
        ("overview", {"until": float("nan")}, "until is a time in seconds"),
        ("overview", {"by": ["week"]}, "by is some of"),
        ("overview", {"timezone": "Mars"}, "timezone is a time zone"),
        ("overview", {"tenant": ANN}, "tenant is a principal's tenant"),
        ("stalled", {"idle_for": -1}, "idle_for is a number of seconds"),
        ("stalled", {"after": "gone"}, "There is no task 'gone'"),
        ("report_violation", {"task_id": "gone"}, "There is no task 'gone'"),
    ],
)
def test_a_wrong_argument_is_named(method, options, said):
    with Storage(None) as storage, pytest.raises(UsageError, match=said):
        getattr(storage, method)(**options)
