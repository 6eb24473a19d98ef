"""An operator's and a supervisor's commands, for an agent that needs `deps`."""

import json
import shlex
from pathlib import Path

import pytest
from support.command import invoke

DESK = '''
from pathlib import Path
from checkrein import Agent, ToolContext, tool
from checkrein.testing import ScriptedModel, call

@tool(effect="write", approvers=["boss"], sensitive=["card"])
def refund(order: str, card: str, ctx: ToolContext) -> str:
    """Pay an order's price back."""
    if Path("down").exists():
        raise ConnectionResetError
    with ctx.deps.open("a") as bank:
        bank.write(order)
    return "paid"

def script(messages):
    first, *orders = messages[-1].text.split()
    asked = [call("refund", order=each, card="Gold Kestrel") for each in orders]
    return asked if first == "Refund" else "Fine."

def deps(principal):
    return Path(f"{principal.id}.bank")

async def async_deps(principal):
    return deps(principal)

agent = Agent(ScriptedModel(script), [refund], writes="allow")
'''
AGENT, DEPS = ["--agent", "desk.py"], ["--deps", "desk.py"]
ANN = ["--user", "ann", "--tenant", "north"]
BOSS = ["--approver", "bo", "--approver-role", "boss"]
GOING_ON = pytest.mark.parametrize(
    "command", [["resume", "t", *ANN], ["recover"]], ids=["resume", "recover"]
)


@pytest.fixture(autouse=True)
def desk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CHECKREIN_STORAGE", str(tmp_path / "runs.db"))
    Path("desk.py").write_text(DESK, encoding="utf-8")


def as_json(*words):
    return json.loads(invoke(*words, "--json").stdout)


def say(text):
    """Send Ann's message, and return the ids in the inbox."""
    invoke("run", text, "--thread", "t", *AGENT, *DEPS, *ANN)
    return [row["id"] for row in as_json("pending")]


def approve(action, *more):
    return invoke("decide", action, "--approve", *AGENT, *BOSS, *more)


def paid():
    return Path("ann.bank").read_text() if Path("ann.bank").exists() else ""


def advised(ran):
    return shlex.split(ran.stderr.rpartition(": checkrein ")[2])


@pytest.fixture
def unknown():
    """The id of an approved refund whose bank was down."""
    [action] = say("Refund A")
    Path("down").touch()
    assert approve(action, *DEPS).exit_code == 1
    Path("down").unlink()
    return action


def test_decide_pays_both_refunds_of_a_message_though_the_customer_writes_in_between():
    first, second = say("Refund A B")
    assert "is approved" in approve(first, *DEPS).stderr
    assert (say("Thanks."), paid()) == ([second], "")
    ran = approve(second, "--deps", "desk.py:async_deps", "--json")
    assert (ran.exit_code, json.loads(ran.stdout)["result"], paid()) == (0, "paid", "AB")


def test_decide_rejects_with_a_reason_and_needs_no_deps_for_that():
    [action] = say("Refund A")
    ended = as_json("decide", action, "--reject", "--reason", "Too late.", *AGENT, *BOSS)
    assert (ended["status"], ended["reason"]) == ("rejected", "Too late.")
    assert [row["id"] for row in as_json("actions", "--status", "rejected")] == [action]


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ([*AGENT, *DEPS, *BOSS], "--approve or --reject"),
        (["--approve", *AGENT, *BOSS], "--deps"),
        (["--approve", *AGENT, *DEPS], "second person"),
        (["--approve", *DEPS, *BOSS], "--agent"),
        (["--approve", *AGENT, *BOSS, "--deps", "desk.py:agent"], "function of the principal"),
    ],
)
def test_a_decision_that_lacks_something_says_what_and_changes_nothing(words, advice):
    [action] = say("Refund A")
    ran = invoke("decide", action, *words)
    assert ran.exit_code == 2 and advice in " ".join(ran.stderr.split())
    assert ([row["id"] for row in as_json("pending")], paid()) == ([action], "")


def test_an_approval_by_resume_needs_the_deps_too():
    [action] = say("Refund A")
    command = ["resume", "t", "--approve", action, *AGENT, *ANN, *BOSS]
    assert "--deps" in invoke(*command).stderr
    assert (invoke(*command, *DEPS).exit_code, paid()) == (0, "A")


@GOING_ON
@pytest.mark.parametrize("has_written", [False, True])
def test_a_write_that_was_not_done_is_paid_once_the_deps_are_given(unknown, command, has_written):
    if has_written:
        say("Hello?")
    invoke("settle", unknown, "--not-done")
    forgetful = invoke(*command, *AGENT)
    assert (forgetful.exit_code, paid()) == (2, "") and "--deps" in forgetful.stderr
    assert (invoke(*command, *AGENT, *DEPS).exit_code, paid()) == (0, "A")


def test_an_approval_during_a_halt_is_paid_by_recover():
    [action] = say("Refund A")
    invoke("halt", "--tool", "refund")
    assert "is approved" in approve(action, *DEPS).stderr
    invoke("unhalt", "--tool", "refund")
    assert (invoke("recover", *AGENT, *DEPS).exit_code, paid()) == (0, "A")


def test_a_halt_of_one_tenant_is_named_until_it_is_lifted():
    [action] = say("Refund A")
    assert "all work of the tenant north" in invoke("halt", "--tenant", "north").stderr
    assert "is approved" in approve(action, *DEPS).stderr
    assert 'Still halted: all work in tenant "north"' in invoke("unhalt").stderr
    assert "Nothing is halted" in invoke("unhalt", "--tenant", "north").stderr
    assert (invoke("recover", *AGENT, *DEPS).exit_code, paid()) == (0, "A")


def test_actions_and_settle_name_the_user_the_thread_and_the_next_command(unknown):
    [row] = as_json("actions")
    assert (row["id"], row["user"], row["tenant"], row["thread"]) == (unknown, "ann", "north", "t")
    listing = invoke("actions")
    assert "Kestrel" not in listing.output + json.dumps(row)
    settled = invoke(*advised(listing), "--not-done")
    assert "refund in thread t, of ann" in settled.stderr
    following = [word.replace("FILE.py", "desk.py") for word in advised(settled)]
    assert (invoke(*following).exit_code, paid()) == (0, "A")


@pytest.mark.parametrize(
    ("last_word", "status"), [(["--done"], "done"), (["--not-done", "--no-retry"], "not_done")]
)
def test_a_mistaken_settlement_is_corrected(unknown, last_word, status):
    invoke("settle", unknown, "--not-done")
    assert invoke("settle", unknown, *last_word, "--by", "olga").exit_code == 0
    invoke("recover", *AGENT, *DEPS)
    assert (paid(), as_json("actions", "--thread", "t")[0]["status"]) == ("", status)
    assert "(olga)" in invoke("show", "t").stdout


def test_actions_are_listed_a_page_at_a_time():
    ids = say("Refund A B C")
    listing = ["actions", "--status", "pending", "--tenant", "north", "--limit", "2"]
    more = invoke(*listing).stderr.rpartition("add: ")[2].split()
    assert [row["id"] for row in (*as_json(*listing), *as_json(*listing, *more))] == ids
    assert as_json("actions", "--status", "pending", "--tenant", "south") == []


def test_a_deps_function_that_raises_is_named_and_fails_the_command(unknown):
    Path("broken.py").write_text("def deps(principal):\n    raise OSError('no bank')")
    invoke("settle", unknown, "--not-done")
    ran = invoke("recover", *AGENT, "--deps", "broken.py")
    assert (ran.exit_code, paid()) == (1, "")
    assert "no bank" in ran.stderr
    assert (invoke("recover", *AGENT, *DEPS).exit_code, paid()) == (0, "A")


def test_decide_names_the_flag_for_the_approvers_role():
    [action] = say("Refund A")
    ran = invoke("decide", action, "--approve", *AGENT, *DEPS)
    assert (ran.exit_code, paid()) == (2, "")
    assert "--approver-role boss" in ran.stderr
