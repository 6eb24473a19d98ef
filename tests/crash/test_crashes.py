"""A quick cut through `python -m benchmarks.crash`: real processes, files and sockets."""

import sys

import pytest

if sys.platform == "win32":
    pytest.skip("needs fork, SIGKILL and SIGSTOP", allow_module_level=True)

from support.postgres import empty_database

from benchmarks.crash.faults import Fault
from benchmarks.crash.limits import FAILURES, FIT, race
from benchmarks.crash.plans import (
    at_boundaries,
    at_random,
    frozen_in_a_write,
    racing,
    run_all,
    undisturbed,
)
from benchmarks.crash.scenario import Scenario
from benchmarks.crash.service import Service
from benchmarks.crash.trials import Trial, takeover
from checkrein.state import lease

pytestmark = pytest.mark.slow

THE_WRITE = (": started", "effect", ": done")


@pytest.fixture(scope="module")
def service():
    with Service() as running:
        yield running


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.real)])
def postgres(request):
    if request.param == "sqlite":
        yield None
    else:
        with empty_database() as address:
            yield address


def survived(trials, service):
    findings = run_all(trials, service)
    assert findings
    assert not [str(finding) for finding in findings if finding.failures]
    return findings


def before(names, *words):
    """The boundaries before the transactions that are called by one of these words."""
    return [n for n in names if n.startswith("before") and n.partition(": ")[2].startswith(words)]


def total(findings, name):
    return sum(finding.counts[name] for finding in findings)


@pytest.mark.parametrize(
    ("host", "kind"),
    [("facade", "plain"), ("job", "reconcile"), ("graph", "honours_key"), ("guard", "plain")],
)
def test_a_kill_on_either_side_of_a_write_never_repeats_it(service, host, kind):
    trials = at_boundaries(Scenario(host, kind, "single"), service, only=THE_WRITE)
    findings = survived(trials, service)
    assert total(findings, "kills") == total(findings, "effects") == 6
    assert total(findings, "replays") == 12  # after each kill, and after each recovery
    # Only between the intent and the outcome, and only a tool that can neither ask nor retry.
    assert total(findings, "operator") == (4 if kind == "plain" else 0)


def test_the_harness_finds_duplicates_when_the_ledger_is_forgotten(service):
    trials = at_boundaries(Scenario("no-ledger", "reconcile", "single"), service, only=("effect",))
    before, after = run_all(trials, service)
    assert "duplicated" not in before.failures
    assert after.failures["duplicated"] == 1
    assert after.failures["unrecorded"] == 1


@pytest.mark.parametrize("host", ["facade", "decide", "guard-recover", "graph"])
def test_a_kill_around_a_decision_loses_no_approval(service, postgres, host):
    scenario = Scenario(host, "reconcile", "approval", postgres)
    names = undisturbed(scenario, service).boundaries
    asking, deciding = before(names, "pending")[0], before(names, "approval", "resume+")[0]
    places = [
        at.replace("before", side) for at in (asking, deciding) for side in ("before", "after")
    ]
    places.append(before(names, "started")[0])
    findings = survived([Trial(scenario, (Fault(at=at, lag=0.005),)) for at in places], service)
    assert (total(findings, "kills"), total(findings, "decisions")) == (5, 15)


def test_a_kill_while_a_decision_is_being_stored_leaves_the_thread_usable(service):
    scenario = Scenario("facade", "reconcile", "approval")
    names = undisturbed(scenario, service).boundaries
    first, intent = (names.index(before(names, word)[0]) for word in ("pending", "started"))
    places = [at for at in names[first + 2 : intent] if at.startswith("after")]
    findings = survived([Trial(scenario, (Fault(at=at),)) for at in places], service)
    assert total(findings, "kills") == len(places) > 3


def test_the_harness_finds_lost_approvals_when_the_ledger_is_forgotten(service):
    trial = Trial(Scenario("no-ledger", "reconcile", "approval"), (Fault(at="after effect #1"),))
    assert run_all([trial], service)[0].failures["forgotten"] == 3


def test_a_bare_graph_whose_checkpoints_lag_behind_its_write_does_not_reword_it(service):
    scenario = Scenario("graph", "reconcile", "single")
    [slow] = run_all([Trial(scenario, (Fault(lag=0.1),))], service)
    names = slow.endings[0].boundaries
    effect = names.index("after effect #1")
    assert "after checkpoint #4" not in names[:effect]  # the first that holds the reply
    survived([Trial(scenario, (Fault(at=at, lag=0.1),)) for at in names[effect:][:6:2]], service)


@pytest.mark.parametrize("host", ["facade", "graph"])
def test_parallel_writes_survive_kills_at_random_times(service, host):
    survived(at_random(Scenario(host, "reconcile", "parallel"), service, 4, seed=1), service)


@pytest.mark.parametrize("host", ["facade", "graph"])
def test_processes_that_resume_at_once_write_once(service, host):
    survived(racing(Scenario(host, "reconcile", "parallel"), service, 4, seed=0), service)


def test_a_frozen_holder_that_lost_its_lease_starts_no_write_when_it_wakes(service):
    scenario = Scenario("facade", "reconcile", "single")
    names = undisturbed(scenario, service).boundaries
    places = [*(at for at in names if at.endswith(": started")), *before(names, "task", "stop")]
    for finding in survived([Trial(scenario, (Fault("freeze", at),)) for at in places], service):
        successor, woken, _ = finding.endings
        assert successor.how == "answered"
        assert woken.busy == 1


@pytest.mark.parametrize("kind", ["plain", "reconcile", "honours_key"])
def test_a_holder_that_is_frozen_inside_a_write_is_not_taken_for_dead(service, postgres, kind):
    trials = frozen_in_a_write(Scenario("facade", kind, "single", postgres), service)
    findings = survived(trials, service)
    assert (total(findings, "effects"), total(findings, "kills")) == (4, 2)
    # Before the effect, the successor must wait, unless the service will drop the second request.
    first = "answered" if kind == "honours_key" else "held"
    assert [finding.endings[0].how for finding in findings] == [first] * 2 + ["answered"] * 2


@pytest.mark.parametrize("host", ["facade", "subgraph"])
def test_a_run_replays_although_a_woken_holder_records_its_calls_late(service, host):
    scenario, places = Scenario(host, "reconcile", "approval"), ("before", "after")
    survived([Trial(scenario, (Fault("freeze", f"{at} effect #2"),)) for at in places], service)


def test_a_run_that_wakes_after_a_newer_task_has_replaced_it_goes_no_further(service):
    survived(
        [Trial(Scenario("subgraph", "plain", "single"), (Fault("freeze", "after effect #1"),))],
        service,
    )


def test_a_run_replays_although_a_woken_rival_pauses_it_after_its_answer(service):
    scenario = Scenario("subgraph", "reconcile", "approval")
    places = before(undisturbed(scenario, service).boundaries, "model", "pending")[:2]
    survived([Trial(scenario, (Fault("freeze", at),)) for at in places], service)


@pytest.mark.parametrize("host", ["sub-agent", "tool-node"])
@pytest.mark.parametrize(("kind", "shape"), [("plain", "single"), ("reconcile", "approval")])
def test_a_kill_inside_a_sub_agent_or_a_tool_node_repeats_no_write(service, host, kind, shape):
    trials = at_boundaries(Scenario(host, kind, shape), service, only=("effect #1",))
    assert total(survived(trials, service), "kills") == 2


def test_a_tool_node_gives_a_settled_writes_result_without_asking_again(service):
    trial = Trial(Scenario("tool-node", "plain", "approval"), (Fault(at="after effect #1"),))
    assert total(survived([trial], service), "effects") == len(trial.scenario.wanted)


@pytest.mark.parametrize(("host", "duplicates"), [("create_agent", 1), ("guarded", 0)])
def test_create_agent_repeats_a_write_after_a_kill_unless_it_has_a_guard(service, host, duplicates):
    trial = Trial(Scenario(host, "plain", "single"), (Fault(at="after effect #1"),))
    [finding] = run_all([trial], service)
    assert finding.failures == ({"duplicated": duplicates} if duplicates else {})


def test_a_deep_agents_reworded_write_is_made_once_although_the_first_is_to_be_retried(service):
    trial = Trial(Scenario("deepagents", "plain", "single"), (Fault(at="before effect #1"),))
    assert total(survived([trial], service), "warned") == 1


@pytest.mark.real
def test_limits_hold_while_four_processes_race_and_are_killed(service, postgres):
    counts = race(service, postgres, seed=0)
    assert counts["kills"] and counts["refunds"] == FIT
    assert not [name for name in FAILURES if counts[name]]


def test_children_that_inherit_an_agent_can_die_without_harm_to_it(service, postgres):
    scenario = Scenario("forked", "reconcile", "single", postgres)
    trials = at_boundaries(scenario, service, only=("effect",)) + racing(scenario, service, 1, 0)
    assert total(survived(trials, service), "kills") == 3


@pytest.mark.parametrize("host", ["graph", "graph-no-id", "subgraph"])
def test_a_bare_graph_that_wakes_after_its_message_was_answered_does_not_write(service, host):
    scenario = Scenario(host, "reconcile", "single")
    trials = at_boundaries(scenario, service, "freeze", ("before checkpoint #1",))
    assert total(survived(trials[:1], service), "effects") == 1


@pytest.mark.parametrize(("what", "advice"), [("full", "space"), ("locked", "locked")])
def test_a_write_whose_intent_cannot_be_stored_does_not_run(service, what, advice):
    scenario = Scenario("facade", "reconcile", "single")
    places = [*before(undisturbed(scenario, service).boundaries, "started"), "after effect #1"]
    findings = survived([Trial(scenario, (Fault(what, at),)) for at in places], service)
    no_intent, no_outcome = (finding.endings[0] for finding in findings)
    assert no_intent.how == no_outcome.how == "storage"
    assert advice in no_intent.detail
    assert "before effect #1" not in no_intent.boundaries
    assert "after effect #1" in no_outcome.boundaries


@pytest.mark.real
def test_a_dead_holders_thread_is_taken_over_once_the_real_lease_has_lapsed(service):
    assert takeover(service, Fault(at="after effect #1")) > lease.SECONDS / 2
