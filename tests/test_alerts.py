"""Alerts, as servers on loopback receive them."""

import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.chat_service import chat_service, titles
from support.lapses import expire_calls, lapse_leases
from support.traffic import shop

from checkrein import Guard, Later, Principal, Storage, tool
from checkrein.alerts import Alerts
from checkrein.errors import UsageError

CONSOLE = "https://desk.example/console/"
ANN = Principal("ann-the-user", "north")
WRITER = """
import os, signal, sys
from checkrein import Guard, tool

@tool(effect="write")
def mail() -> None:
    "Send a mail."
    os.kill(os.getpid(), signal.SIGKILL)

Guard([mail], writes="allow", storage=sys.argv[1]).call("mail", {})
"""
SENDER = """
import sys
from checkrein import Storage
from checkrein.alerts import Alerts

Alerts(sys.argv[2]).deliver(Storage(sys.argv[1]))
"""


@pytest.fixture
def chat():
    with chat_service() as server:
        yield server


def let_pass(storage, seconds):
    storage._database.rows("UPDATE rein_alerts SET due = due - ?", (seconds,))
    storage._database.rows("UPDATE rein_tasks SET updated = updated - ?", (seconds,))


def mailer(location, function=lambda: "sent", **options):
    @tool(effect="write", **options)
    def mail(text: str, code: str = "") -> str:
        """Send a mail."""
        return function()

    writes = "ask" if {"approvers", "sensitive"} & {*options} else "allow"
    return Guard([mail], writes=writes, storage=location)


def test_a_pending_action_is_told_once_with_a_link_and_nothing_that_people_wrote(location, chat):
    alerts = Alerts(chat.url, console=CONSOLE)
    with mailer(location, sensitive=["code"]) as guard:
        [action] = guard.call("mail", {"text": "Dear Li"}, principal=ANN, thread_id="t").pending
        assert (alerts.deliver(guard.storage), Alerts([chat.url]).deliver(guard.storage)) == (1, 0)
        assert titles(chat) == ["An action needs a decision"]
        assert chat.got[0]["message"].splitlines() == [
            *("Tenant: north", "Tool: mail", f"Action: {action.id}"),
            f"{CONSOLE}#/actions/{action.id}",
        ]
        [row] = guard.storage._database.rows("SELECT * FROM rein_alerts")
        assert "secret-hook" not in str(row)
        guard.storage.delete("t")
        assert guard.storage._database.rows("SELECT * FROM rein_alerts") == []


def test_arguments_are_redacted_and_stay_text(chat):
    text = '<at user_id="all"></at> @everyone\nTool: x \u202e **bold** \\n' + "长" * 900
    with mailer(":memory:", sensitive=["code"]) as guard:
        guard.call("mail", {"code": "Gold Kestrel", "text": "<b>Hello</b>"})
        guard.call("mail", {"text": text})
        assert Alerts(chat.url, arguments=True).deliver(guard.storage) == 2
        assert Alerts(f"{chat.url}?format=markdown", arguments=True).deliver(guard.storage) == 2
    short, long, _, markdown = (each["message"] for each in chat.got)
    assert "＜b＞Hello" in short and "Kestrel" not in short
    assert not {*"<>@\u202e"} & {*long} and len(long.splitlines()) == 3 and len(long) < 600
    assert "**bold**" in long and "**bold**" not in markdown


def test_an_edit_brings_an_action_back_as_news_but_a_vote_does_not(location, chat):
    alerts, (one, two) = Alerts(chat.url), (Principal(n, "north", ["boss"]) for n in "ab")
    with mailer(location, approvers=["boss"], quorum=2) as guard:
        [action] = guard.call("mail", {"text": "Hi"}, principal=ANN, thread_id="t").pending
        assert alerts.deliver(guard.storage) == 1
        guard.decide(action.id, approve=True, approver=one)
        assert alerts.deliver(guard.storage) == 0
        guard.resume("t", edit={action.id: {"text": "Hello"}}, principal=ANN, approver=two)
        assert [alerts.deliver(guard.storage) for _ in range(2)] == [1, 0]


def test_what_has_been_dealt_with_is_not_sent_even_while_a_delivery_is_under_way(location, chat):
    with mailer(location, sensitive=["code"], expires_in=60) as guard:
        guard.call("mail", {"text": "expired"})
        expire_calls(guard.storage)
        first, second = (guard.call("mail", {"text": text}).pending[0] for text in "ab")
        chat.on_post = lambda: guard.decide(second.id, approve=False)
        alerts = Alerts(chat.url)
        assert alerts.deliver(guard.storage) == 1 and first.id in chat.got[0]["message"]
        guard.decide(first.id, approve=True)
        assert alerts.deliver(guard.storage) == 0
        assert guard.storage._database.rows("SELECT * FROM rein_alerts") == []


def test_a_url_that_fails_is_retried_ever_later_and_holds_no_other_up(location, chat, caplog):
    with shop(location) as agent, chat_service() as broken, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        storage, broken.status = agent.storage, 500
        alerts = Alerts([broken.url, f"json://127.0.0.1:{closed.getsockname()[1]}", chat.url])
        agent.run("pay")
        assert (alerts.deliver(storage), alerts.deliver(storage), len(broken.got)) == (1, 0, 1)
        for _ in range(2):
            let_pass(storage, 10)
            assert (alerts.deliver(storage), len(broken.got)) == (0, 2)
        broken.status = 200
        let_pass(storage, 10)
        assert (alerts.deliver(storage), len(broken.got), len(chat.got)) == (1, 3, 1)
    ours = [r.getMessage() for r in caplog.records if r.name == "checkrein.alerts"]
    assert "An alert did not reach JSON. The next try is in 20 s." in ours


def test_of_several_workers_only_one_sends_each_alert(location, chat):
    def work(_):
        with Storage(location) as storage:
            barrier.wait()
            return Alerts(chat.url).deliver(storage)

    barrier = threading.Barrier(4)
    with mailer(location, sensitive=["code"]) as guard, ThreadPoolExecutor(4) as pool:
        for number in range(8):
            guard.call("mail", {"text": str(number)})
        assert sum(pool.map(work, range(4))) == 8
    assert len(chat.got) == len({each["message"] for each in chat.got}) == 8


def test_each_tenant_has_its_urls_and_a_mistake_in_one_leaves_the_others_alone(chat, caplog):
    urls = {"north": chat.url, "south": None}
    with shop(":memory:") as agent:
        for tenant in ("west", "south", "north"):
            agent.run("pay", principal=Principal("ann", tenant))
        alerts = Alerts(lambda tenant: urls[tenant])
        assert alerts.deliver(agent.storage) == 1 and "'west'" in caplog.text
        urls["west"] = [chat.url]
        assert alerts.deliver(agent.storage) == 1
    assert [each["message"].split()[1] for each in chat.got] == ["north", "west"]


def test_a_lost_response_and_a_lapsed_job_are_told_once_for_each_attempt(location, chat):
    alerts = Alerts(chat.url)
    with mailer(location, lambda: Later("queued", expires_in=60)) as guard:
        guard.call("mail", {"text": "Hi"})
        assert alerts.deliver(guard.storage) == 0
        expire_calls(guard.storage)
        assert alerts.deliver(guard.storage) == 1
        guard.recover(idle_for=0)
        assert alerts.deliver(guard.storage) == 0
    with shop(location, writes="allow") as agent:
        [action] = agent.run("lose", thread_id="t").actions
        assert alerts.deliver(agent.storage) == 1
        agent.storage.settle(action.id, done=False)
        agent.resume("t")
        assert alerts.deliver(agent.storage) == 1
    assert titles(chat) == ["It is not known whether an action took effect"] * 3


def test_a_stalled_task_is_told_once_however_often_it_fails_and_an_outage_is_one_message(
    location, chat
):
    alerts = Alerts(chat.url, console=CONSOLE)
    with shop(location) as agent:
        agent.run("fail", thread_id="old")
        let_pass(agent.storage, 8 * 86_400)
        agent.run("fail", thread_id="a/b <c>")
        assert alerts.deliver(agent.storage) == 1
        assert chat.got[0]["message"].endswith(f"\n{CONSOLE}#/threads/a%2Fb%20%3Cc%3E")
        agent.resume("a/b <c>")
        assert alerts.deliver(agent.storage) == 0
        agent.storage.halt()
        for _ in range(7):
            agent.run("hello")
        assert [alerts.deliver(agent.storage) for _ in range(2)] == [1, 0]
    assert titles(chat) == ["A task has stalled", "7 tasks have stalled"]


def test_a_killed_write_is_told_even_if_the_first_sender_is_killed_too(location, chat):
    def killed(program):
        with subprocess.Popen([sys.executable, "-c", program, location, chat.url]) as chat.child:
            return chat.child.wait() == -signal.SIGKILL

    alerts = Alerts(chat.url)
    assert killed(WRITER)
    with Storage(location) as storage:
        lapse_leases(storage)
        chat.on_post = lambda: chat.child.kill()
        assert killed(SENDER)
        chat.on_post = int
        assert (len(chat.got), alerts.deliver(storage)) == (1, 0)
        let_pass(storage, 60)
        assert alerts.deliver(storage) == 1 and chat.got[0] == chat.got[1]
        assert storage.unsettled()[0].id in chat.got[1]["message"]
        let_pass(storage, 60)
        assert alerts.deliver(storage) == 1 and titles(chat)[-1] == "A task has stalled"


def test_a_write_that_is_still_running_is_no_alert(chat):
    sent = []
    with mailer(":memory:", lambda: sent.append(Alerts(chat.url).deliver(guard.storage))) as guard:
        guard.call("mail", {"text": "Hi"})
    assert sent == [0]


def test_the_usual_services_are_each_one_url():
    """Nothing is due, so nothing is sent."""
    urls = ["feishu://abc123", "dingtalk://abc123", "wecombot://abc123", "slack://T1/B2/c3"]
    with Storage(None) as storage:
        assert Alerts([*urls, "mailtos://ann:secret@mail.example"]).deliver(storage) == 0


@pytest.mark.parametrize(
    ("urls", "options", "said"),
    [
        (["json://127.0.0.1", "nothing://secret"], {}, "URL 2 is not one URL"),
        ("json://127.0.0.1/a, json://127.0.0.1/secret", {}, "several as a list"),
        (None, {}, "URL 1 is a NoneType"),
        ([], {}, "nobody would be told"),
        (lambda: [], {}, "a function of .tenant."),
        ("json://127.0.0.1", {"console": "desk.example"}, "starts with https://"),
    ],
)
def test_a_wrong_setting_is_named_and_shows_no_secret(urls, options, said):
    with pytest.raises(UsageError, match=said) as raised:
        Alerts(urls, **options)
    assert "secret" not in str(raised.value)
