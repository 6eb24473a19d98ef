import subprocess
import sys
from pathlib import Path

import pytest
from support.command import invoke

from checkrein import CheckreinError
from checkrein.evals import in_canary

USERS = [f"用户-{number}" for number in range(5000)]


def chosen(percent, **options):
    return {user for user in USERS if in_canary(user, percent, **options)}


def test_a_canary_takes_its_share_and_only_grows():
    assert set() == chosen(0) < chosen(0.5) < chosen(10) < chosen(100) == set(USERS)
    assert len(chosen(10)) == pytest.approx(500, abs=60)
    assert len(chosen(10) & chosen(10, release="v2")) == pytest.approx(50, abs=25)


def test_the_split_never_changes_between_processes_or_versions():
    assert [n for n in range(80) if in_canary(f"user-{n}", 10, release="v2")] == [45, 50, 53, 72]


@pytest.mark.parametrize(("key", "percent"), [("a", 101), ("a", float("nan")), (None, 5)])
def test_a_split_that_makes_no_sense_is_refused(key, percent):
    with pytest.raises(CheckreinError):
        in_canary(key, percent)


WORKER = '''
import sys
from checkrein import Agent, tool
from checkrein.testing import ScriptedModel, call

@tool(effect="read", outside=False)
def wait() -> str:
    """Wait until the test lets the task go on."""
    print("waiting", flush=True)
    return sys.stdin.readline()

@tool(effect="write")
def send() -> str:
    """Send the notice to the customer."""
    with open("sent.txt", "a") as file:
        print("sent", file=file)
    return "sent"

def script(messages):
    return [call("wait"), call("send"), "Done."][sum(m.type == "ai" for m in messages)]

agent = Agent(ScriptedModel(script), [wait, send], writes="allow", storage="runs.db")
if __name__ == "__main__":
    result = agent.run("Go.", thread_id="t")
    print(result.stop, result.usage.steps, result.detail)
'''


@pytest.mark.parametrize(("scope", "steps"), [([], 1), (["--tool", "send"], 2)])
@pytest.mark.slow
def test_a_running_process_obeys_the_kill_switch_and_can_be_resumed(
    tmp_path, monkeypatch, scope, steps
):
    def command(*args):
        return invoke(*args, "--storage", "runs.db")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("worker.py").write_text(WORKER)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "worker.py"], **pipes) as worker:
        assert worker.stdout.readline() == "waiting\n"
        assert command("halt", *scope, "--reason", "事故").exit_code == 0
        said = worker.communicate("go\n", timeout=60)[0]
    assert said.startswith(f"halted {steps} ") and "事故" in said
    resume = ["resume", "t", "--agent", "worker.py"]
    assert command(*resume).exit_code == 1 and not Path("sent.txt").exists()
    command("unhalt", *scope)
    assert command(*resume).stdout == "Done.\n"
    assert Path("sent.txt").read_text() == "sent\n"
