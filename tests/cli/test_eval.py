import hashlib
import json
import os
import pty
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from xml.etree import ElementTree

import pytest
from pydantic import BaseModel
from support.command import invoke
from support.endpoint import Endpoint
from support.helpdesk import CUSTOMER, NOTICE, POLICY, helpdesk
from support.processes import COMMAND, checkrein

from checkrein import Agent, Principal, tool
from checkrein.evals import evaluate, read_cases
from checkrein.testing import ScriptedModel, call
from checkrein.tools.builtin import ask_user, calculator

AGENTS = """
import os, time
from support.helpdesk import follow, helpdesk

print("noise from the agent's file")

def script(messages):
    if messages[-1].type == "tool" and os.getenv("HANG") and "notice" in messages[-1].text:
        print("hanging", flush=True)
        time.sleep(300)
    return follow(messages)

class Log:
    def append(self, tool):
        with open("ran.txt", "a") as file:
            print(tool, file=file)

careful = helpdesk(Log(), script=script, storage="runs.db")
lazy = helpdesk(script=lambda _: "No idea.")
"""
CASES = [
    {"id": "退款", "task": f"{POLICY} > echo", "expect": {"contains": 14}},
    {"id": "notice", "task": f"{NOTICE} > Done.", "expect": {"calls": "notice"}},
]
ONE_BY_ONE = ["eval", "cases.jsonl", "--agent", "desk.py:careful", "--trials=1", "--concurrency=1"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("desk.py").write_text(AGENTS)
    Path("cases.jsonl").write_text("\n".join(map(json.dumps, CASES)))


def test_it_picks_a_candidate_and_prints_only_json():
    Path("gate.yaml").write_text("min_success: 0.8\ntrials: 2\n")
    agents = ["--agent", "desk.py:lazy", "--agent", "desk.py:careful"]
    ran = checkrein(
        "eval", "cases.jsonl", *agents, "--gate=gate.yaml", "--json", "--junit=ci/j.xml"
    )
    report = json.loads(ran.stdout)
    assert (ran.returncode, report["winner"], report["margin"]) == (0, "desk.py:careful", 0.2)
    assert report["gate"]["sha256"] == hashlib.sha256(Path("gate.yaml").read_bytes()).hexdigest()
    assert len(Path(report["out"], "samples.jsonl").read_text().splitlines()) == 8
    assert [suite.get("failures") for suite in ElementTree.parse("ci/j.xml").getroot()] == [*"200"]
    assert Path("ran.txt").read_text().split() == ["policy"] * 2
    failed = report["findings"][0]["thread_id"]
    assert "No idea." in invoke("show", failed, "--storage", f"{report['out']}/trials.db").stdout
    assert invoke("threads", "--storage", "runs.db", "--json").stdout == "[]\n"


NEEDS_DEPS = """
from checkrein import Agent, ToolContext, tool
from checkrein.testing import ScriptedModel, call

@tool(effect="read", outside=False, return_direct=True)
def policy(ctx: ToolContext) -> str:
    'Say for how many days goods can be returned.'
    return f"{ctx.deps} days"

agent = Agent(ScriptedModel(lambda _: call("policy")), [policy])
days = lambda principal: 14
"""


def test_tools_get_the_deps_that_a_function_makes():
    Path("shop.py").write_text(NEEDS_DEPS)
    words = ["eval", "cases.jsonl", "--agent", "shop.py", "--only", "退款"]
    assert [invoke(*words, *more).exit_code for more in ([], ["--deps=shop.py:days"])] == [1, 0]


def test_it_exits_with_1_and_says_why_when_none_passes():
    ran = invoke("eval", "cases.jsonl", "--agent", "desk.py:lazy", "--only", "退款")
    assert ran.exit_code == 1 and "1 case(s) x 3 trial(s)" in ran.stdout
    assert "the answer lacks '14'" in ran.stdout and "No candidate passes" in ran.stdout


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["missing.yaml", "--agent", "desk.py:lazy"], "Cannot read missing.yaml"),
        (["cases.jsonl"], "Say what to evaluate"),
        (["cases.jsonl", "--agent", "desk.py:lazy", "--only", "notic"], "Did you mean notice?"),
        (["cases.jsonl", "--agent", "desk.py:lazy", "--trials", "0"], "trials is from 1"),
        (["cases.jsonl", "--agent", "desk.py:lazy", "--out", "desk.py"], "cannot be written"),
    ],
)
def test_misuse_exits_with_2(args, message):
    ran = invoke("eval", *args)
    assert ran.exit_code == 2 and message in ran.stderr


def test_each_model_is_a_candidate(monkeypatch):
    with Endpoint("It is 14.", "Who knows?") as endpoint:
        monkeypatch.setenv("OPENAI_BASE_URL", endpoint.url)
        Path("c.csv").write_text("task,contains\nIs it 14?,14\n")
        models = ["--model", "openai:gpt-4o-mini", "--model", "openai:other"]
        ran = invoke("eval", "c.csv", "--agent=desk.py:lazy", *models, *ONE_BY_ONE[-2:])
    assert "desk.py:lazy on openai:gpt-4o-mini passes" in ran.stdout and "$0.0" in ran.stdout
    assert "desk.py:lazy on openai:other fails" in ran.stdout


@pytest.mark.parametrize(("ending", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
@pytest.mark.slow
def test_it_resumes_after_ctrl_c_or_a_kill_and_repeats_no_real_write(ending, status):
    args = [*ONE_BY_ONE, "--real-writes", "--out", "out"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*COMMAND, *args], env={**os.environ, "HANG": "1"}, **pipes) as first:
        awaited = {"1/2 trials\n", "hanging\n"}
        while awaited and (line := first.stdout.readline()):
            awaited.discard(line)
        first.send_signal(ending)
        assert first.wait(60) == status
    with closing(sqlite3.connect("out/trials.db")) as database, database:
        database.execute("UPDATE rein_leases SET expires = expires - 8")  # most of the wait
    ran = invoke(*args)
    assert ran.exit_code == 0 and "Resuming: 1 of 2" in ran.stderr
    assert Path("ran.txt").read_text().split() == ["policy", "notice"]


def test_a_terminal_gets_a_progress_bar(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = pty.openpty()
    subprocess.run([*COMMAND, *ONE_BY_ONE], stderr=theirs, stdout=subprocess.DEVNULL, check=True)
    shown = os.read(ours, 100_000).decode(errors="replace")
    os.close(ours)
    os.close(theirs)
    assert "━" in shown and "0/2" in shown


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("new.yaml", None),
        ("list.yaml", "# 注释\n- task: Hello."),
        ("nested.yaml", "cases:\n  - task: Hello.  # mine\n"),
        ("defaults-last.yaml", "cases: [{task: Hello.}]\ndefaults: {principal: wu}\n"),
        ("lines.jsonl", '{"task": "Hello."}'),
    ],
)
def test_a_stored_run_becomes_a_case_that_catches_a_regression(name, text):
    agent, me = helpdesk(storage="runs.db", writes="ask"), Principal("li", "a", ["lead"])
    agent.run(f"{CUSTOMER} > Hello.", thread_id="t", principal=me)
    paused = agent.run(f"{POLICY} > {NOTICE} > Done.", thread_id="t", principal=me)
    agent.resume("t", approve=[paused.pending[0].id], principal=me)
    if text:
        Path(name).write_text(text)
    assert invoke("add-case", "t", name, "--storage", "runs.db").exit_code == 0
    case = read_cases(name)[-1]
    assert Path(name).read_text().startswith(text or "") and len(case.before) == 1
    assert (case.principal.roles, case.approval) == (("lead",), "approve")
    assert evaluate(agent, [case], trials=1).passed
    assert not evaluate(helpdesk(script=lambda _: "Done."), [case], trials=1).passed
    assert "already has a case" in invoke("add-case", "t", name, "--storage", "runs.db").stderr


def test_a_case_from_a_run_holds_no_personal_data_and_no_free_wording():
    class Draft(BaseModel):
        kind: str
        reply: str

    output = {"kind": "refund", "reply": "We will call you back soon."}
    agent = helpdesk(storage="runs.db", output=Draft, script=[json.dumps(output)])
    agent.run("请回电13800138000", thread_id="t")
    helpdesk(storage="runs.db", script=["Bye."]).run("Thanks.", thread_id="t")
    ran = invoke("add-case", "t", "--id", "callback", "--task", "1", "--storage", "runs.db")
    Path("c.yaml").write_text(ran.stdout)
    [case] = read_cases("c.yaml")
    assert (case.id, case.expect.output) == ("callback", {"kind": "refund"})
    assert "13800138000" not in ran.stdout and "redacted" in ran.stderr


def test_a_case_from_a_run_holds_the_users_answer_to_a_question():
    def script(messages):
        return "Red it is." if messages[-1].type == "tool" else call("ask_user", question="Which?")

    agent = Agent(ScriptedModel(script), [ask_user], storage="runs.db")
    [question] = agent.run("Pick one.", thread_id="t").waiting
    agent.resume("t", results={question.id: "the red one"})
    assert invoke("add-case", "t", "c.yaml", "--storage", "runs.db").exit_code == 0
    [case] = read_cases("c.yaml")
    assert case.results == {"ask_user": "the red one"}
    assert evaluate(agent, [case], trials=1).passed


def test_a_case_from_a_run_holds_a_sub_agents_write_and_its_approval():
    @tool(effect="write")
    def refund(order: str) -> str:
        """Pay an order's price back."""
        return "refunded"

    def agent_for(request, tools, **settings):
        model = ScriptedModel(lambda messages: "Done." if messages[-1].type == "tool" else request)
        return Agent(model, tools, writes="ask", **settings)

    clerk = agent_for(call("refund", order="A"), [refund])
    tools = [clerk.as_tool(name="clerk", description="Handles refunds for one order.")]
    agent = agent_for(call("clerk", task="Refund A"), tools, storage="runs.db")
    [action] = agent.run("Refund A.", thread_id="t").pending
    agent.resume("t", approve=[action.id])
    assert invoke("add-case", "t", "c.yaml", "--storage", "runs.db").exit_code == 0
    [case] = read_cases("c.yaml")
    assert (case.approval, [c.tool for c in case.expect.calls]) == ("approve", ["clerk", "refund"])
    assert evaluate(agent, [case], trials=1).passed


def test_a_task_that_no_user_asked_for_does_not_become_a_case():
    agent = Agent(ScriptedModel([]), [calculator], storage="runs.db")
    agent.call("calculator", {"expression": "1 + 1"}, thread_id="direct")
    ran = invoke("add-case", "direct", "--storage", "runs.db")
    assert ran.exit_code == 2 and "with no model" in " ".join(ran.stderr.split())


def test_adding_a_case_keeps_a_link_to_the_file_and_its_permissions():
    helpdesk(storage="runs.db", script=["Bye."]).run("Thanks.", thread_id="t")
    (file := Path("private.yaml")).touch(0o600)
    Path("link.yaml").symlink_to(file)
    assert invoke("add-case", "t", "link.yaml", "--storage", "runs.db").exit_code == 0
    assert len(read_cases(file)) == 1 and file.stat().st_mode & 0o777 == 0o600
