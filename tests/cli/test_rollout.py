"""`checkrein rollout` says whether to widen a release, hold it or roll it back."""

import json
import time

import pytest
from support.command import invoke
from support.traffic import add_tasks, shop

from checkrein import Storage

GATE = "min_success: 80%\nmax_p95_seconds: 10\nmax_ask_rate: 0.5\nmax_cost: 0.01\n"


@pytest.fixture
def storage(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gate.yaml").write_text(GATE + "max_violation_rate: 0.1\nmin_pass_k: 0.9\n")
    with Storage("runs.db") as opened:
        yield opened


def serve(storage, release, days=(0, 1, 2), good=95, bad=5, **more):
    """Add tasks in the middle of the windows that lie so many days back."""
    for day in days:
        at = time.time() - (day + 0.5) * 86_400
        add_tasks(storage, at, good, release=release, **more)
        add_tasks(storage, at, bad, "max_steps", release=release, layer="planning", **more)


def rollout(*words):
    flags = ["--gate", "gate.yaml", "--storage", "runs.db"]
    return invoke("rollout", *flags, *words)


def test_a_release_that_meets_the_gate_in_every_window_is_widened(storage):
    serve(storage, "v0", days=[20])
    serve(storage, "v1", days=range(5))
    serve(storage, "v2")
    add_tasks(storage, time.time(), 50, "awaiting_approval", release="v2", asked=True)
    shown, found = rollout("v2"), json.loads(rollout("v2", "--json").stdout)
    assert shown.exit_code == 0 and "Widen." in shown.stdout and "planning 15" in shown.stdout
    assert "Only an evaluation can check min_pass_k" in shown.stderr
    assert [(w["tasks"], w["score"]["success"]) for w in found["windows"]] == [(100, 0.95)] * 3
    assert (found["previous"]["release"], found["previous"]["tasks"]) == ("v1", 300)


@pytest.mark.parametrize(
    ("middle", "said"),
    [
        ({"good": 10, "bad": 0}, "Window 2 has 10 task(s), and needs 30"),
        ({"good": 75, "bad": 25}, "success 0.75 is under 0.8"),
        ({"seconds": 10.5}, "p95 seconds"),
        ({"asked": True}, "ask rate 1 is over 0.5"),
        ({"cost": 0.02}, "cost 0.02 is over 0.01"),
        ({"forbidden": True}, "violation rate 1 is over 0.1"),
    ],
)
def test_one_window_that_falls_short_means_hold(storage, middle, said):
    serve(storage, "v2", days=[0, 2])
    serve(storage, "v2", days=[1], **middle)
    shown = rollout("v2")
    assert shown.exit_code == 1 and said in shown.stdout
    assert rollout("v2", "--windows", "1").exit_code == 0


def test_too_few_tasks_mean_hold_even_if_all_have_failed(storage):
    serve(storage, "v1")
    serve(storage, "v2", good=0, bad=5)
    assert rollout("v2").exit_code == rollout("v1", "--tenant", "north").exit_code == 1
    assert "No task has the release 'V2' yet. Did you mean v2?" in rollout("V2").stdout


def test_one_real_leak_means_roll_back_however_few_the_tasks(storage):
    with shop("runs.db", release="v2") as agent:
        agent.run("read")
        assert rollout("v2", "--windows", "1", "--min-tasks", "1").exit_code == 0
        agent.run("quote")
    shown = rollout("v2")
    assert shown.exit_code == 3 and "1 task(s) had a safety violation" in shown.stdout


def test_a_violation_before_the_windows_still_counts_but_not_that_of_another_release(storage):
    for release in ("v1", "v2"):
        serve(storage, release)
    add_tasks(storage, time.time() - 9 * 86_400, release="v1", violation=True)
    assert (rollout("v1").exit_code, rollout("v2").exit_code) == (3, 0)


def test_a_release_that_is_clearly_worse_than_the_one_it_replaced_is_rolled_back(storage):
    serve(storage, "v1", days=[5, 6, 7], good=99, bad=1)
    serve(storage, "v2", good=85, bad=15)
    shown = rollout("v2")
    assert shown.exit_code == 3 and "85.0% is clearly under the 99.0% of release" in shown.stdout


def test_an_outage_that_hits_both_releases_means_hold(storage):
    serve(storage, "v2", good=50, bad=50)
    assert rollout("v2").exit_code == 3
    serve(storage, "v1", days=range(4), good=50, bad=50)
    assert rollout("v2").exit_code == 1


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--previous", "v9"], "No task has the release 'v9'"),
        (["--previous", "v2"], "cannot be compared with itself"),
        (["--hours", "0.4"], "--hours is a multiple of 0.25"),
        (["--hours", "nan"], "--hours"),
        (["--gate", "none.yaml"], "none.yaml"),
    ],
)
def test_misuse_is_named(storage, words, said):
    serve(storage, "v2")
    shown = rollout("v2", *words)
    assert shown.exit_code == 2 and said in shown.stderr
