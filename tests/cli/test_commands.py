import json
import os
import pty
import shlex
import signal
import subprocess
import sys
import time

import pytest
from support.command import invoke
from support.endpoint import Endpoint, Raw, calls, says
from support.processes import COMMAND, checkrein, free_port

AGENT = '''
from pathlib import Path
from checkrein import Agent, tool
from checkrein.testing import ScriptedModel, call

print("noise from the agent's file")

@tool(effect="write", sensitive=["pin"])
def send(text: str, pin: str) -> str:
    """Send a notice to the customer."""
    with Path(__file__).with_name("sent.txt").open("a") as sent:
        print(text, file=sent)
    if text == "lose it":
        raise ConnectionResetError
    return "sent"

def script(messages):
    last = messages[-1]
    if last.type == "tool":
        return "All \\x1b[31mdone"
    return call("send", text=last.content, pin="246810")

agent = Agent(ScriptedModel(script), [send], writes="ask")
'''


@pytest.fixture
def sender(tmp_path):
    (tmp_path / "desk.py").write_text(AGENT)
    return ["--agent", f"{tmp_path / 'desk.py'}:agent"]


def searching(request):
    last = request["messages"][-1]
    if last["role"] == "tool":
        return json.loads(last["content"])["data"]["passages"][0]["text"]
    return calls(("search_documents", {"query": last["content"]}))


def test_run_searches_a_folder_and_shows_each_step(tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs" / "退货.txt").write_bytes(
        "水壶可以在三十天内退货，请保留发票。".encode("gb18030")
    )
    (tmp_path / "docs" / "photo.png").write_bytes(b"\x89PNG")
    with Endpoint(searching) as model:
        ran = checkrein("run", "水壶退货", "--docs", tmp_path / "docs", env=model.env())
    assert (ran.returncode, ran.stdout) == (0, "水壶可以在三十天内退货，请保留发票。\n")
    assert (
        "→ search_documents" in ran.stderr
        and "退货.txt" in ran.stderr
        and "photo.png" in ran.stderr
    )


@pytest.mark.slow
def test_docs_can_be_searched_by_meaning(tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs" / "a.md").write_text("# Pay\nOn the 28th.\n# Leave\nYou have 25 days.")

    def serving(request):
        if "input" not in request:
            return searching(request)
        texts = [request["input"]] if isinstance(request["input"], str) else request["input"]
        vectors = [[0.1, float("Leave" in text or text == "vacation")] for text in texts]
        return Raw({"data": [{"embedding": vector} for vector in vectors]})

    flags = ["--docs", tmp_path / "docs", "--embeddings", "openai:any"]
    with Endpoint(serving) as model:
        ran = checkrein("run", "vacation", *flags, env=model.env())
    assert (ran.returncode, ran.stdout) == (0, "You have 25 days.\n")


def test_json_is_one_object_and_flags_decide_a_pause(sender, tmp_path):
    paused = checkrein("run", "你好", *sender, "--thread", "t", "--json")
    [action] = json.loads(paused.stdout)["pending"]
    assert (paused.returncode, json.loads(paused.stdout)["stop"]) == (1, "awaiting_approval")
    assert action["id"] in invoke("threads").stdout
    assert invoke("resume", "t", *sender, "--approve", "wrong").exit_code == 2
    edit = f'{action["id"]}={{"text": "您好", "pin": "1"}}'
    done = invoke("resume", "t", *sender, "--edit", edit, "--approver", "ann")
    assert (done.exit_code, (tmp_path / "sent.txt").read_text()) == (0, "您好\n")
    assert "\x1b[31m" not in done.stdout and "done" in done.stdout


def test_an_operator_lists_settles_and_resumes(sender, tmp_path):
    lost = invoke("run", "lose it", *sender, "--thread", "t", "--writes", "allow")
    assert lost.exit_code == 1 and "checkrein settle" in lost.stderr and "246810" not in lost.output
    [action] = json.loads(invoke("actions", "--json").stdout)
    assert action["args"]["text"] == "lose it" and "246810" not in invoke("actions").stdout
    assert invoke("delete", "t").exit_code == invoke("settle", action["id"]).exit_code == 2
    assert invoke("settle", action["id"], "--done").exit_code == 0
    assert invoke("resume", "t", *sender).exit_code == 0
    assert (tmp_path / "sent.txt").read_text() == "lose it\n"
    assert invoke("delete", "t").exit_code == 0
    assert json.loads(invoke("threads", "--json").stdout) == []


def test_chat_on_a_terminal_asks_for_approval(sender, tmp_path):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, "first\ny\nsecond\nn\nwrong customer\n第三\ny\n/exit\n".encode())
    ran = subprocess.run(
        [*COMMAND, "chat", *sender], stdin=terminal, capture_output=True, text=True, timeout=120
    )
    os.close(keyboard)
    os.close(terminal)
    assert (ran.returncode, (tmp_path / "sent.txt").read_text()) == (0, "first\n第三\n")
    assert "wrong customer" in ran.stderr


@pytest.mark.slow
def test_ctrl_c_stops_a_run_and_leaves_it_resumable():
    with Endpoint(
        calls(("calculator", {"expression": "0.1+0.2"})), says("never", delay=100), "0.3"
    ) as model:
        running = subprocess.Popen(
            [*COMMAND, "run", "Add them.", "--thread", "t"],
            env=os.environ | model.env(),
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        while len(model.requests) < 2 and running.poll() is None:
            time.sleep(0.05)
        running.send_signal(signal.SIGINT)
        said = running.communicate(timeout=30)[1]
        assert (
            running.returncode == 130 and "checkrein resume t" in said and "Traceback" not in said
        )
        resumed = invoke("resume", "t", env=model.env())
    assert (resumed.exit_code, resumed.stdout) == (0, "0.3\n")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["run", " "], "empty"),
        (["run", "hi", "--model", "openai:gpt-4o"], "OPENAI_API_KEY"),
        (["run", "hi", "--model", "gpt-4o"], "openai:NAME"),
        (["run", "hi", "--docs", "nowhere"], "nowhere does not exist"),
        (["run", "hi", "--agent", "nowhere.py:agent"], "nowhere.py does not exist"),
        (["run", "hi", "--agent", "desk.py:other"], "defines no 'other'"),
        (["run", "hi", "--agent", "desk.py:agent", "--storage", "desk.py"], "not a SQLite file"),
        (["resume", "t", "--agent", "desk.py:agent"], "no thread 't'"),
        (["actions", "--thread", "typo"], "no thread 'typo'"),
        (["threads", "--storage", "typo.db"], "does not exist"),
    ],
)
def test_bad_input_gets_one_message(args, message, sender, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ran = invoke(*args)
    assert ran.exit_code == 2 and message in ran.stderr and len(ran.stderr.splitlines()) == 1
    assert (tmp_path / "desk.py").read_text() == AGENT and not (tmp_path / "typo.db").exists()


def test_a_missing_extra_says_how_to_install_it():
    program = "import sys; sys.modules['mistralrs'] = None; from checkrein.cli import main; main()"
    ran = subprocess.run(
        [sys.executable, "-c", program, "run", "hi"], capture_output=True, text=True
    )
    assert ran.returncode == 2 and "[local]" in ran.stderr and "Traceback" not in ran.stderr


def test_an_unreachable_endpoint_is_a_named_stop():
    ran = invoke("run", "hi", env={"OPENAI_BASE_URL": f"http://127.0.0.1:{free_port()}/v1"})
    assert ran.exit_code == 1 and "model_error" in ran.stderr and "127.0.0.1" in ran.stderr


def test_help_loads_no_heavy_library():
    heavy = {"langgraph", "langchain_core", "pydantic"}
    program = f"import sys, checkrein.cli; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program]) == b"set()\n"


def pasted(said, command):
    """The arguments of the command that the output advises."""
    [line] = [line for line in said.splitlines() if f"checkrein {command} " in line]
    return shlex.split(line.partition("checkrein ")[2])


def test_the_advised_commands_can_be_pasted(sender, tmp_path):
    flags = ["--storage", tmp_path / "my runs.db", "--user", "ann@corp.cn", "--role", "clerk"]
    paused = invoke("run", "lose it", *sender, *flags)
    lost = invoke(*pasted(paused.stderr, "resume"))
    assert invoke(*pasted(lost.stderr, "settle"), "--done").exit_code == 0
    assert invoke(*pasted(lost.stderr, "resume")).exit_code == 0
    assert (tmp_path / "sent.txt").read_text() == "lose it\n"


def test_a_forgotten_flag_changes_neither_the_agent_nor_the_write_mode(sender, tmp_path):
    invoke("halt")
    assert invoke("run", "hi", *sender, "--thread", "t", "--writes", "shadow").exit_code == 1
    invoke("unhalt")
    with Endpoint() as model:
        assert "ran with send" in invoke("resume", "t", env=model.env()).stderr
    assert "ran with --writes shadow" in invoke("resume", "t", *sender).stderr
    assert invoke("resume", "t", *sender, "--writes", "shadow").exit_code == 0
    assert not (tmp_path / "sent.txt").exists()


def test_a_model_that_the_flag_replaces_needs_no_key(tmp_path):
    (tmp_path / "keyed.py").write_text('import checkrein\nagent = checkrein.Agent("openai:gpt-4o")')
    ran = invoke("run", "hi", "--agent", tmp_path / "keyed.py", "--model", "nonsense")
    assert "'nonsense' is not a model's name" in ran.stderr


def test_chat_asks_again_after_a_bad_edit_and_keeps_commands_from_the_model(sender, tmp_path):
    keyboard, terminal = pty.openpty()
    edits = b'e\n{bad\ne\n{"text": 5}\ne\n{"text": "mended", "pin": "1"}\n'
    os.write(keyboard, b"/help\nbytes \xff\n" + edits + b"/exit\n")
    ran = subprocess.run(
        [*COMMAND, "chat", *sender], stdin=terminal, capture_output=True, text=True, timeout=120
    )
    os.close(keyboard)
    os.close(terminal)
    assert (ran.returncode, (tmp_path / "sent.txt").read_text()) == (0, "mended\n")
    assert "one JSON object" in ran.stderr and ran.stderr.count("→ send") == 1
