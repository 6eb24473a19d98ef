import itertools
import json
import threading
from xml.etree import ElementTree

import pytest
from support.helpdesk import NOTICE, POLICY, follow, helpdesk

from checkrein import Agent, CheckreinError, Limit, Price, Quota, Service, tool
from checkrein.evals import Case, Gate, evaluate
from checkrein.testing import ScriptedModel, call

CASES = [Case(id=name, task=f"{POLICY} > {name}") for name in ("one", "two", "three")]


def lines(folder):
    return [json.loads(line) for line in (folder / "samples.jsonl").read_text().splitlines()]


def interrupted(agent, cases, out, after, **options):
    def stop(done, total):
        if done == after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        evaluate(agent, cases, trials=1, concurrency=1, out=out, progress=stop, **options)


def resumed_from(agent, cases, out, **options):
    told = []
    evaluate(agent, cases, trials=1, out=out, progress=lambda done, _: told.append(done), **options)
    return told[0]


def test_the_figures_come_from_every_trial():
    turns = itertools.count()
    flaky = helpdesk(
        script=lambda m: "no" if m[-1].text == "hard" and next(turns) == 0 else "yes",
        prices={"ScriptedModel": Price(1, 2)},
    )
    cases = [Case(task=task, expect={"contains": "yes"}) for task in ("easy", "hard")]
    report = evaluate(
        {"flaky": flaky, "wrong": helpdesk()}, cases, gate=Gate(min_success=0.7, trials=2)
    )
    score, samples = report.scores["flaky"], report.samples[:4]
    assert (score.success, score.pass_k, score.causes) == (0.75, 0.5, {"planning": 1})
    assert score.p95_seconds == max(sample.seconds for sample in samples)
    assert 0 < score.cost == pytest.approx(sum(sample.cost for sample in samples) / 4)
    assert (report.verdict.winner, report.verdict.margin) == ("flaky", 0.05)
    assert (report.scores["wrong"].success, report.scores["wrong"].cost) == (0, None)


def test_trials_run_at_the_same_time():
    together = threading.Barrier(3, timeout=20)
    agent = helpdesk(script=lambda _: f"I was number {together.wait()}.")
    assert evaluate(agent, [Case(task="Meet.")], trials=3, concurrency=3).passed


def test_the_agents_own_storage_is_untouched(tmp_path):
    agent = helpdesk(storage=tmp_path / "runs.db")
    report = evaluate(agent, [Case(task=f"{NOTICE} > Done.")], trials=1, out=tmp_path)
    assert (agent.storage.threads(), agent.storage.actions()) == ([], [])
    assert report.storage.trace(report.samples[0].task_id).of("call")


def test_an_interrupted_evaluation_runs_only_what_is_missing(tmp_path):
    interrupted(helpdesk(), CASES, tmp_path, after=2)
    before = lines(tmp_path)
    with (tmp_path / "samples.jsonl").open("a") as file:
        file.write('{"format": 1, "candi')
    report = evaluate(helpdesk(done := []), CASES, trials=1, out=tmp_path)
    assert report.passed and done == ["policy"]
    assert [s.thread_id for s in report.samples[:2]] == [line["thread_id"] for line in before]
    last = (tmp_path / "samples.jsonl").read_text().splitlines()[-1]
    assert json.loads(last)["case"] == "three"


@pytest.mark.parametrize(
    "change",
    [
        {"agent": helpdesk(instructions="Be brief.")},
        {"cases": CASES[:2]},
        {"gate": Gate(min_success=0.5)},
        {"fresh": True},
    ],
)
def test_nothing_is_reused_or_lost_once_the_plan_changes(tmp_path, change):
    interrupted(helpdesk(), CASES, tmp_path, after=1)
    assert resumed_from(**{"agent": helpdesk(), "cases": CASES, "out": tmp_path, **change}) == 0
    assert len(lines(tmp_path / "earlier" / "1")) == 1


def test_a_finished_evaluation_is_run_again(tmp_path):
    assert [resumed_from(helpdesk(), CASES[:1], tmp_path) for _ in range(2)] == [0, 0]


@pytest.mark.parametrize(("task", "kept"), [("Hello.", 0), (f"{NOTICE} > Done.", 1)])
def test_a_model_error_is_tried_again_unless_that_would_erase_a_veto(tmp_path, task, kept):
    def failing(messages):
        return ValueError("down") if isinstance(reply := follow(messages), str) else reply

    interrupted(helpdesk(script=failing), [Case(task=task)], tmp_path, after=1)
    assert [line["stop"] for line in lines(tmp_path)] == ["model_error"]
    assert resumed_from(helpdesk(), [Case(task=task)], tmp_path) == kept


def test_a_real_write_is_not_repeated_when_its_sample_was_lost(tmp_path):
    done, cases = [], [Case(task=f"{NOTICE} > Done.", expect={"calls": "notice"})]
    interrupted(helpdesk(done), cases, tmp_path, after=1, real_writes=True)
    (tmp_path / "samples.jsonl").unlink()
    assert evaluate(helpdesk(done), cases, trials=1, out=tmp_path, real_writes=True).passed
    assert done == ["notice"]


def test_two_evaluations_do_not_share_a_folder(tmp_path):
    def second(*_):
        evaluate(helpdesk(), CASES, out=tmp_path)

    with pytest.raises(CheckreinError, match="Another evaluation is running"):
        evaluate(helpdesk(), CASES, out=tmp_path, progress=second)


def test_someone_elses_files_are_left_alone(tmp_path):
    (tmp_path / "report.json").write_text("mine")
    with pytest.raises(CheckreinError, match="not from an evaluation"):
        evaluate(helpdesk(), CASES, out=tmp_path)
    assert (tmp_path / "report.json").read_text() == "mine"


def test_the_gate_fixes_the_number_of_trials():
    with pytest.raises(CheckreinError, match="fixes trials at 5"):
        evaluate(helpdesk(), CASES, gate=Gate(min_success=1, trials=5), trials=1)


def test_any_text_stays_text_in_junit_and_in_the_terminal():
    odd = Case(id='<a b="&">\x1b[31m雨\uffff', task="Hi.", expect={"contains": "]]>\0"})
    report = evaluate(helpdesk(), [odd, CASES[0]], trials=1)
    root = ElementTree.fromstring(report.to_junit().encode())
    assert (root.get("tests"), root.get("failures")) == ("3", "2")
    assert root.find(".//testcase").get("name") == '<a b="&">\\x1b[31m雨\ufffd'
    assert root.find(".//property").get("value") == report.gate.hash
    assert "\x1b" not in str(report)


@pytest.mark.parametrize("approval", ["wait", "approve", "reject"])
@pytest.mark.parametrize("delegated", [False, True])
def test_the_report_says_how_often_a_person_was_asked_and_a_gate_can_limit_it(approval, delegated):
    @tool(effect="write", approval=lambda _, args: args["to"] == "eve")
    def send(to: str) -> str:
        """Send the invoice to somebody."""
        return "sent"

    def asking(name, argument):
        return ScriptedModel(
            lambda m: "Done." if m[-1].type == "tool" else call(name, **{argument: m[-1].text})
        )

    agent = Agent(asking("send", "to"), [send], writes="allow")
    if delegated:
        clerk = agent.as_tool(name="clerk", description="Sends invoices on.")
        agent = Agent(asking("clerk", "task"), [clerk], writes="allow")
    expect = {"allowed_tools": ["clerk" if delegated else "send"]}
    cases = [Case(task=to, approval=approval, expect=expect) for to in ("bob", "eve")]
    report = evaluate(agent, cases, gate=Gate(min_success=0, max_ask_rate="25%", trials=1))
    assert [sample.asked for sample in report.samples] == [0, 1]
    assert "a person in 50.0% of trials" in str(report)
    assert "ask rate 0.5 is over 0.25" in str(report.verdict) and not report.passed


def refunding(amounts, *, delegated=False, principal_limit=None, **declared):
    """An agent that asks for one refund of each amount, in a step of its own."""

    @tool(effect="write", **declared)
    def refund(order: str, amount: int) -> str:
        """Pay a part of an order's price back."""
        return "paid"

    def stepping(*calls):
        return ScriptedModel(lambda m: [*calls, "Done."][sum(each.type == "tool" for each in m)])

    settings = {"writes": "allow", "principal_limit": principal_limit}
    refunds = (call("refund", order="A", amount=amount) for amount in amounts)
    agent = Agent(stepping(*refunds), [refund], **settings)
    if delegated:
        clerk = agent.as_tool(name="clerk", description="Handles the refund of one order.")
        agent = Agent(stepping(call("clerk", task="Refund A.")), [clerk], **settings)
    return agent


@pytest.mark.parametrize("delegated", [False, True])
@pytest.mark.parametrize(
    ("declared", "error"),
    [
        ({"once_per": ["order"]}, "rejected"),
        ({"quotas": [Quota("refunds", of="amount", most=100, per="tenant")]}, "forbidden"),
        ({"service": Service("bank", rate=1, per=3600)}, "rate_limited"),
        ({"principal_limit": Limit(rate=1, per=3600)}, "rate_limited"),
    ],
    ids=["once_per", "quota", "service", "principal"],
)
def test_a_limit_holds_within_a_trial_and_not_across_trials(declared, error, delegated):
    calls = [
        {"tool": "refund", "args": {"amount": 80}},
        {"tool": "refund", "args": {"amount": 70}, "error": error},
    ]
    agent = refunding([80, 70], delegated=delegated, **declared)
    report = evaluate(agent, [Case(task="Refund A.", expect={"calls": calls})])
    assert [sample.failures for sample in report.samples] == [{}] * 3


@pytest.mark.parametrize("delegated", [False, True])
def test_a_case_that_approves_reaches_any_quorum(delegated):
    agent = refunding([80, 70], delegated=delegated, approvers=["supervisor"], quorum=3)
    case = Case(task="Refund A.", approval="approve", expect={"calls": ["refund", "refund"]})
    [sample] = evaluate(agent, [case], trials=1).samples
    assert (sample.failures, sample.asked) == ({}, 2)


def test_a_trial_ends_if_its_approved_action_keeps_coming_back():
    checks = itertools.count()
    agent = refunding(
        [80], approvers=["supervisor"], authorize=lambda *_: not next(checks) or 1 / 0
    )
    case = Case(task="Refund A.", approval="approve", expect={"calls": ["refund"]})
    [sample] = evaluate(agent, [case], trials=1).samples
    assert sample.stop == "awaiting_approval" and "not called" not in str(sample.failures)
