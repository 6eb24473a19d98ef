"""What a newcomer does first: ask for the version, make an agent, and paste a text into a chat."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pexpect
import pytest
from support.checkout import ROOT
from support.command import invoke
from support.endpoint import Endpoint, calls
from support.processes import COMMAND, checkrein

FILES = ["agent.py", "cases.yaml", "langgraph.json", "test_agent.py"]
PASTED = "请总结：\n\n\t第一行\n/exit is only a word here\n最后一行"


@pytest.fixture
def shop(tmp_path):
    assert invoke("init", tmp_path / "我的 shop").exit_code == 0
    return tmp_path / "我的 shop"


def test_the_version_is_the_packages():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    shown = invoke("--version")
    assert (shown.exit_code, shown.stdout) == (0, f"checkrein {version}\n")


@pytest.mark.slow
def test_a_new_agent_passes_its_own_tests_with_no_key(shop):
    assert sorted(each.name for each in shop.iterdir()) == FILES
    command = [Path(sys.executable).with_name("pytest"), "-q"]
    ran = subprocess.run(command, cwd=shop, capture_output=True, text=True, timeout=120)
    assert ran.returncode == 0 and "2 passed" in ran.stdout, ran.stdout
    assert not (shop / "refunds.txt").exists()


def test_a_new_agent_refunds_once_it_is_approved(shop):
    with Endpoint(calls(("refund_order", {"order_id": "A1001"})), "Refunded.") as model:
        given = {"env": model.env(), "cwd": shop}
        flags = ["--agent", "agent.py", "--json"]
        paused = json.loads(checkrein("run", "Refund order A1001.", *flags, **given).stdout)
        assert not (shop / "refunds.txt").exists()
        [action] = paused["pending"]
        ended = checkrein("resume", paused["thread_id"], "--approve", action["id"], *flags, **given)
    assert json.loads(ended.stdout)["answer"] == "Refunded."
    assert (shop / "refunds.txt").read_text() == f"A1001 39.00 {action['id']}\n"


@pytest.mark.slow
def test_a_new_agents_cases_pass_when_the_model_does_its_job(shop):
    script = [
        *(calls(("find_order", {"order_id": "A1002"})), "It has shipped."),
        *(calls(("refund_order", {"order_id": "A1001"})), "It is refunded."),
    ]
    flags = ["--agent", "agent.py", "--trials", 1, "--concurrency", 1]
    with Endpoint(*script) as model:
        ran = checkrein("eval", "cases.yaml", *flags, env=model.env(), cwd=shop)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert not (shop / "refunds.txt").exists()


def test_init_overwrites_nothing(tmp_path):
    (tmp_path / "cases.yaml").write_text("mine")
    refused = invoke("init", tmp_path)
    assert refused.exit_code == 2 and "already has cases.yaml" in refused.stderr
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [
        ("cases.yaml", "mine")
    ]

    refused = invoke("init", tmp_path / "cases.yaml")
    assert refused.exit_code == 2 and "Cannot write to the folder" in refused.stderr


@pytest.mark.parametrize("marked", [True, False], ids=["marked by the terminal", "unmarked"])
@pytest.mark.slow
def test_a_pasted_text_is_one_message(marked):
    typed = PASTED.replace("\n", "\r")
    with Endpoint("First reply.", "Second reply.") as model:
        env = os.environ | model.env() | {"TERM": "xterm", "LANG": "C.UTF-8"}
        chat = pexpect.spawn(COMMAND[0], [*COMMAND[1:], "chat"], env=env, timeout=120)
        for keys in (f"\x1b[200~{typed}\x1b[201~\r" if marked else f"{typed}\r", "Thanks.\r"):
            chat.expect("> ")
            chat.send(keys.encode())
            chat.expect("answered")
        chat.expect("> ")
        chat.sendline("/exit")
        chat.expect(pexpect.EOF)
        chat.close()
    said = [m["content"] for m in model.requests[-1]["messages"] if m["role"] == "user"]
    assert (said, chat.exitstatus) == ([PASTED, "Thanks."], 0)
