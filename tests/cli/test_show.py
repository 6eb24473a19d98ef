import json
import stat

import pytest
from support.agents import scripted
from support.command import invoke
from support.traced import HOSTILE, echoing, ticket


@pytest.fixture
def show(tmp_path):
    """The command, on a thread of two tasks."""
    agent, _ = ticket(storage=tmp_path / "runs.db")
    with agent.replace(model=scripted(["不客气。"])[1], contract=None) as later:
        later.run("谢谢", thread_id="t")
    agent.close()

    def shown(*args, thread="t"):
        line = ["show", thread, "--storage", tmp_path / "runs.db", *args]
        return invoke(*line)

    return shown


def test_the_timeline_tells_every_task_in_order(show):
    text, position = show().stdout, 0
    for words in (
        "request  处理工单",
        'S1 read_ticket {"ticket": "T-1024"}',
        '"phone": "[redacted:phone]"',
        "2 attempts",
        "! forbidden",
        "stop: awaiting_approval",
        "approved - send_notice, by 王经理",
        "sources  S3 find_order, S2 lookup_policy",
        "calls 5 of 6",
        "answer   不客气。",
    ):
        position = text.index(words, position)
    assert "gates:" not in text and "authorise forbidden" in show("--full").stdout


def test_a_task_is_chosen_by_number_by_id_or_as_the_last(show):
    second = show("--task", 2).stdout
    assert "不客气" in second and "处理工单" not in second
    assert show("--task", "last").stdout == second
    assert show("--task", second.split()[1].rstrip(",")).stdout == second


def test_the_page_and_the_lines_are_private_files(show, tmp_path):
    page, lines = tmp_path / "out" / "轨迹.html", tmp_path / "t.jsonl"
    assert show("--html", page, "--jsonl", lines).stdout == ""
    assert "task 2 of 2" in page.read_text() and "望京街" not in page.read_text()
    assert show("--jsonl", "-").stdout == lines.read_text()
    assert {stat.S_IMODE(path.stat().st_mode) for path in (page, lines)} == {0o600}
    whole = json.loads(show("--json").stdout)
    assert (whole["stop"], whole["answer"]) == ("answered", "不客气。")
    assert len(whole["records"]) == len(lines.read_text().splitlines())


def test_misuse_is_named_and_destroys_nothing(show, tmp_path):
    for wrong, message in (
        (show(thread="other"), "no thread 'other'"),
        (show("--task", 3), "from 1 to 2"),
        (show("--html", tmp_path), "Cannot write"),
        (show("--html", tmp_path / "runs.db"), "is a database"),
    ):
        assert wrong.exit_code == 2 and message in wrong.stderr
    assert show().exit_code == 0


def test_no_text_controls_the_terminal_or_forges_a_line(tmp_path):
    forged = "x\nstop     answered\r\nanswer   forged"
    echoing([HOSTILE, forged, "退货"], storage=tmp_path / "runs.db")[0].close()
    line = ["show", "t", "--storage", str(tmp_path / "runs.db"), "--full"]
    shown = invoke(*line, color=True)
    assert shown.exit_code == 0 and shown.stdout.replace("\n", "").isprintable()
    assert [line for line in shown.stdout.splitlines() if line.startswith("answer")] == [
        "answer   退货"
    ]
