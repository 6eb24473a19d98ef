"""Spend caps: what a principal or a tenant may spend in a period."""

import asyncio
import threading
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from langchain_core.messages import AIMessage
from support.agents import lookup_tool, scripted
from support.endpoint import Endpoint, says
from support.forks import die, exit_code, fork

from checkrein import Agent, Budget, CheckreinError, ContextPolicy, Price, Principal, SpendCap
from checkrein.evals import Case, evaluate, replay
from checkrein.state import lease
from checkrein.state.caps import period_end
from checkrein.testing import call

ANN, BO, CY = Principal("安", "北"), Principal("bo", "北"), Principal("安", "south")
AGES = 10**9  # a period that does not end during a test


def costing(tokens, text="Hi.", *calls):
    usage = {"input_tokens": 10, "output_tokens": tokens - 10, "total_tokens": tokens}
    return AIMessage(text, tool_calls=[{**c, "id": "c"} for c in calls], usage_metadata=usage)


def spent(agent, who=None):
    return [each.spent for each in agent.spending(who)]


def test_each_principal_and_each_tenant_has_a_tally_of_its_own(location):
    caps = [SpendCap(tokens=1000, period=AGES), SpendCap(tokens=1500, per="tenant", period=AGES)]
    agent, model = scripted(lambda _: costing(500), caps=caps, storage=location)
    results = [agent.run("Hi.", principal=who) for who in (ANN, ANN, ANN, BO, BO, CY)]
    assert [(r.detail or "")[:8] for r in results] == ["", "", "The prin", "", "The tena", ""]
    assert {r.stop for r in results} == {"answered", "spend_cap"}
    assert len(model.requests) == 4
    assert results[2].usage.steps == 0
    assert [spent(agent, who) for who in (ANN, BO, CY)] == [[1000, 1500], [500, 1500], [500, 500]]
    assert [each.left for each in asyncio.run(agent.aspending(BO))] == [500, 0]


def test_a_stopped_task_goes_on_under_a_higher_tier_and_replays_without_spending():
    tiers = {"安": 500}
    agent, _ = scripted(
        [costing(500, "", call("lookup", key="a")), costing(100)],
        lookup_tool(),
        caps=lambda who: [SpendCap(tokens=tiers[who.id], period=AGES)],
    )
    assert agent.run("Look.", thread_id="t", principal=ANN).stop == "spend_cap"
    replay(agent, "t").check()
    assert agent.resume("t", principal=ANN).stop == "spend_cap"
    tiers["安"] = 5000
    result = agent.resume("t", principal=ANN)
    assert (result.answer, result.usage.steps) == ("Hi.", 2)
    tiers["安"] = 0
    replay(agent, "t").check()
    assert spent(agent, ANN) == [600]


def test_a_sub_agent_spends_under_its_parents_caps():
    limit = [1200]
    child, _ = scripted([costing(500, "", call("lookup", key="a")), costing(100)], lookup_tool())
    agent, _ = scripted(
        [costing(500, "", call("clerk", task="Look.")), costing(100)],
        child.as_tool(name="clerk", description="Ask the clerk to look something up."),
        caps=lambda _: [SpendCap(tokens=limit[0], period=AGES)],
    )
    assert (agent.run("Ask.", thread_id="t").stop, spent(agent)) == ("spend_cap", [1000])
    replay(agent, "t").check()
    limit[0] = 5000
    assert (agent.resume("t").answer, spent(agent)) == ("Hi.", [1200])
    replay(agent, "t").check()


def test_a_new_period_starts_from_nothing():
    zone = ContextPolicy(timezone="Asia/Shanghai")
    agent, _ = scripted(lambda _: costing(500), caps=[SpendCap(tokens=500)], context=zone)
    agent.run("Hi.")
    stopped, [today] = agent.run("Hi.", thread_id="t"), agent.spending()
    assert stopped.detail.endswith(f"It resets at {today.resets:%Y-%m-%d} 00:00:00+08:00.")
    agent.storage._database.rows("UPDATE rein_counters SET expires = 1 WHERE name LIKE 'spent:%'")
    assert spent(agent) == [0]
    assert agent.resume("t").answer == "Hi."


@pytest.mark.parametrize(
    ("period", "zone", "now", "end"),
    [
        ("hour", "Asia/Kolkata", "2026-01-01T10:59:59+05:30", "2026-01-01T11:00+05:30"),
        ("hour", "Europe/Oslo", "2026-10-25T02:30+01:00", "2026-10-25T03:00+01:00"),
        ("day", "Europe/Oslo", "2026-03-29T00:00+01:00", "2026-03-30T00:00+02:00"),
        ("month", "Asia/Shanghai", "2026-01-31T23:00+08:00", "2026-02-01T00:00+08:00"),
        ("month", "Asia/Shanghai", "2026-11-30T16:00+00:00", "2027-01-01T00:00+08:00"),
        (600, "UTC", "2026-01-01T10:10+00:00", "2026-01-01T10:20+00:00"),
    ],
)
def test_periods_follow_the_calendar_of_the_time_zone(period, zone, now, end):
    now, end = (datetime.fromisoformat(each).timestamp() for each in (now, end))
    assert period_end(period, now, ZoneInfo(zone)) == end


def test_processes_together_use_up_a_cost_cap_and_never_pass_it(location):
    billed = []

    def wordy(request):
        tokens = min(100, request.get("max_tokens") or request["max_completion_tokens"])
        billed.append((10 + 2 * tokens) / 1e6)
        usage = {"prompt_tokens": 10, "completion_tokens": tokens, "total_tokens": 10 + tokens}
        return says("Hi.", usage=usage, delay=0.02)

    with Endpoint(wordy) as server:
        model = server.model().model_copy(update={"max_tokens": 400})
        agent = Agent(
            model,
            storage=location,
            prices={model.model_name: Price(1, 2)},
            caps=[SpendCap(cost=0.004, per="tenant", period=AGES)],
        )

        async def user(name):
            while (result := await agent.arun("Hi.", principal=Principal(name, "北"))).answer:
                pass
            assert result.stop == "spend_cap", result.detail

        async def worker():
            await asyncio.gather(*map(user, "abc"))

        children = [fork(lambda: asyncio.run(worker())) for _ in range(3)]
        assert [*map(exit_code, children)] == [0, 0, 0]
    assert 0.0037 < sum(billed) <= 0.004  # less is left than the estimate of one prompt
    assert spent(agent, ANN) == [pytest.approx(sum(billed))]


def test_a_request_waits_for_a_hold_that_is_in_its_way_and_no_longer_than_its_deadline():
    asked, gate = threading.Event(), threading.Event()

    def script(messages):
        asked.set()
        assert gate.wait(30)
        return costing(100)

    agent, _ = scripted(script, caps=[SpendCap(tokens=1000, period=AGES)])
    first = agent.start("Hi.")
    assert asked.wait(30)
    second = agent.start("Hi.")
    assert agent.run("Hi.", budget=Budget(seconds=0.3)).stop == "deadline"
    assert spent(agent) == [0]
    gate.set()
    assert [[*agent.attach(each)][-1].result.answer for each in (first, second)] == ["Hi.", "Hi."]
    assert spent(agent) == [200]


def test_the_hold_of_a_process_that_died_stays_spent(location, monkeypatch):
    monkeypatch.setattr(lease, "SECONDS", 1)
    agent, _ = scripted(lambda _: die(), caps=[SpendCap(tokens=900, period=AGES)], storage=location)
    assert exit_code(fork(lambda: agent.run("Hi."))) < 0
    later, model = scripted([], caps=[SpendCap(tokens=900, period=AGES)], storage=location)
    assert (later.run("Hi.").stop, model.requests) == ("spend_cap", [])
    assert spent(later) == [900]


def test_a_failed_request_is_free_and_a_cancelled_one_costs_its_prompt():
    asked, gate = threading.Event(), threading.Event()

    def script(messages):
        if messages[-1].text == "Fail.":
            return ValueError()
        asked.set()
        return gate.wait(30) and "Late."

    agent, _ = scripted(script, caps=[SpendCap(tokens=50_000, period=AGES)])
    assert (agent.run("Fail.").stop, spent(agent)) == ("model_error", [0])
    thread = agent.start("Hi.")
    assert asked.wait(30)
    agent.cancel(thread)
    gate.set()
    assert 0 < spent(agent)[0] < 200


def test_an_evaluation_is_not_capped_and_spends_nothing():
    agent, _ = scripted(lambda _: costing(100), caps=[SpendCap(tokens=0)])
    assert evaluate(agent, [Case(id="hi", task="Hi.")], trials=1).passed
    assert spent(agent) == [0]


@pytest.mark.parametrize(
    "caps", [lambda who: 1 / 0, lambda who: None, lambda _: [SpendCap(cost=1)]]
)
def test_a_caps_function_that_fails_allows_nothing(caps):
    agent, model = scripted(["Hi."], caps=caps)
    result = agent.run("Hi.")
    assert (result.stop, model.requests) == ("spend_cap", [])
    assert result.detail.startswith("The caps function failed.")


@pytest.mark.parametrize(
    ("caps", "said"),
    [
        (lambda: [SpendCap()], "either cost or tokens"),
        (lambda: [SpendCap(cost=1, tokens=1)], "either cost or tokens"),
        (lambda: [SpendCap(tokens=float("nan"))], "0 or more"),
        (lambda: [SpendCap(tokens=1, per="user")], "per is"),
        (lambda: [SpendCap(tokens=1, period="week")], "period is"),
        (lambda: [SpendCap(cost=1)], "price of"),
        (lambda: SpendCap(tokens=1), "a list of SpendCap"),
        (lambda: lambda: [], "function of"),
    ],
)
def test_a_mistaken_cap_is_refused_where_it_is_written(caps, said):
    with pytest.raises(CheckreinError, match=said):
        scripted([], caps=caps())
