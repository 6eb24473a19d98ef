"""What only PostgreSQL has: an address with a password, a server that goes down, and `copy`."""

import json
import logging
import subprocess
import sys
import time
import traceback
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from support.agents import assert_valid
from support.command import invoke
from support.notices import notifier
from support.postgres import empty_database, service, sql
from support.processes import checkrein, free_port

from benchmarks.workers.processes import Servers
from checkrein import CheckreinError, NotOwner, Principal, Storage, StorageError
from checkrein.guard import writes
from checkrein.state import connections, lease
from checkrein.state.database import open_database

real = pytest.mark.real


def refusal(address, caplog):
    """The error's message, and all that could be printed or logged about it."""
    with caplog.at_level(logging.DEBUG), pytest.raises(CheckreinError) as raised:
        Storage(address)
    command = invoke("threads", "--storage", address)
    assert command.exit_code and str(raised.value)[:30] in command.output
    printed = [*traceback.format_exception(raised.value), caplog.text, command.output]
    return str(raised.value), "".join(printed)


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("postgresql://ann:hush-hush@127.0.0.1:{}/db", "refused"),
        ("postgresql+psycopg://ann:hush%40hush@127.0.0.1:{}/db", "refused"),
        ("postgresql://127.0.0.1:{}/db?user=ann&password=hush", "refused"),
        ("postgresql://ann:hush@hush@127.0.0.1:{}/db", "percent-encoded"),
        ("postgresql://ann:hush/hush@127.0.0.1:{}/db", "percent-encoded"),
        ("postgresql://ann:hush%zz@127.0.0.1:{}/db", "percent-encoded"),
        ("postgresql://ann:hush@127.0.0.1:{}/db?colour=red", "libpq's parameters"),
        ("postgresql://ann:hush@127.0.0.1:{}/db?sslmode=maybe", "sslmode"),
        ("postgres:/ann:hush@127.0.0.1:{}/db", "postgresql://"),
        ("host=127.0.0.1 port={} password=hush", "postgresql://"),
    ],
)
def test_a_bad_address_names_its_cause_and_never_its_password(address, cause, caplog):
    message, printed = refusal(address.format(free_port()), caplog)
    assert cause in message
    assert "hush" not in printed


@real
def test_a_server_that_turns_us_away_says_why_without_the_password(address, caplog):
    password = urlsplit(address).password
    for wrong, cause in [
        (address.replace(password, f"{password}-not"), "password authentication failed"),
        (f"{address}_not", "does not exist"),
    ]:
        message, printed = refusal(wrong, caplog)
        assert cause in message
        assert password not in printed


@real
def test_a_database_that_cannot_hold_all_text_is_refused():
    latin = empty_database("ENCODING 'LATIN1' TEMPLATE template0")
    with latin as address, pytest.raises(StorageError, match="UTF8"):
        Storage(address)


@real
def test_a_read_only_server_runs_no_write_and_says_so(address):
    Storage(address).close()
    sent, read_only = [], f"{address}?options=-c%20default_transaction_read_only%3Don"
    with pytest.raises(StorageError, match="read-only; name the primary"):
        notifier(read_only, sent).run("hello")
    assert sent == []


@real
def test_a_role_that_cannot_create_tables_uses_those_that_exist(address):
    role = address.rpartition("/")[2]
    limited = f"{address}?options=-c%20role%3D{role}"
    sql(address, f"CREATE ROLE {role}; REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    try:
        with pytest.raises(StorageError, match="let the owner connect first"):
            Storage(limited)
        Storage(address).close()
        sql(
            address,
            f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}",
        )
        assert notifier(limited, []).run("hello").stop == "answered"
    finally:
        sql(address, f"DROP OWNED BY {role}; DROP ROLE {role}")


# The start of a program whose work is done in forked processes, as on a pre-forking server.
FORKING = """
import os, sys, time
from support.agents import codes, scripted
from checkrein import Service, ToolError, tool
from checkrein.testing import call

def agent(function, **options):
    def reply(messages):
        words = messages[-1].text.split() if messages[-1].type == "human" else ()
        return [call("ask", key=word) for word in words] or "done"

    ask = tool(function, effect="read", name="ask", description="Ask the service.", **options)
    return scripted(reply, ask, storage=sys.argv[1])[0]

def in_processes(count, work):
    children = []
    for _ in range(count):
        children.append(os.fork())
        if not children[-1]:
            work()
            sys.exit()
    assert not any(os.waitpid(child, 0)[1] for child in children)

def say(value):
    os.write(1, f"{value}\\n".encode())
"""


def said_by(program, address):
    command, tests = [sys.executable, "-c", FORKING + program, address], Path(__file__).parents[1]
    return subprocess.check_output(command, cwd=tests, text=True, timeout=200).split()


@real
def test_processes_that_set_up_at_once_share_one_rate(address):
    program = """
options = {"service": Service("crm", rate=4, per=0.5)}
in_processes(8, lambda: agent(lambda key: say(time.time()), **options).run("a b"))
"""
    starts = sorted(map(float, said_by(program, address)))
    assert len(starts) == 16
    assert min(late - early for early, late in zip(starts, starts[4:], strict=False)) >= 0.5


@real
def test_forked_processes_share_a_breaker_and_leave_their_parents_connections_alone(address):
    program = """
def down(key):
    raise ToolError("unavailable")

shared = agent(down, service=Service("crm", failures=2), attempts=1)
def work():
    say(*codes(shared.run("a")))

work()
in_processes(1, work)
in_processes(2, work)
work()
"""
    assert said_by(program, address) == ["unavailable"] * 2 + ["circuit_open"] * 3


@pytest.fixture(scope="module")
def own_server():
    service("POSTGRES")  # skips unless the programs are there
    with Servers("postgres") as servers:
        yield servers


@pytest.fixture
def server(own_server, monkeypatch):
    """One that a test may crash. Outages and leases are cut short."""
    monkeypatch.setattr(connections, "PATIENCE", 0.2)
    monkeypatch.setattr(lease, "SECONDS", 1.0)
    yield own_server
    own_server.do("start", "postgres")


def bring_back(server):
    server.do("start", "postgres")
    while sql(
        server.postgres, "SELECT 1 FROM rein_leases WHERE expires > extract(epoch FROM now())"
    ):
        time.sleep(0.1)


@real
def test_no_write_runs_while_the_server_is_down_and_the_task_goes_on_afterwards(server):
    sent, faults = [], [lambda: server.do("crash")]
    agent = notifier(server.postgres, sent, on_reply=lambda: faults and faults.pop()())
    for _ in range(2):  # it goes down between the model's reply and the write, and stays down
        with pytest.raises(StorageError, match="Nothing is written meanwhile; resume") as raised:
            agent.run("hello", request_id="down")
        assert urlsplit(server.postgres).password not in str(raised.value)
    assert sent == []
    bring_back(server)
    assert (agent.run("hello", request_id="down").stop, sent) == ("answered", ["hello"])


@real
def test_the_outcome_of_a_write_is_stored_once_the_server_is_back(server, monkeypatch):
    monkeypatch.setattr(writes, "_SILENT_WAIT", 12.0)  # the resumed run now comes before the retry
    sent = []
    agent = notifier(server.postgres, sent, on_send=lambda: server.do("crash"))
    with pytest.raises(StorageError):
        agent.run("hello", thread_id="lost")
    bring_back(server)
    result = agent.resume("lost")
    assert (result.stop, result.actions[0].settled_by, sent) == ("answered", None, ["hello"])


@real
def test_a_restart_between_two_runs_goes_unnoticed(server):
    agent = notifier(server.postgres, [])
    agent.run("one", thread_id="restart")
    server.do("stop", "postgres")
    server.do("start", "postgres")
    assert agent.run("two", thread_id="restart").answer == "two"


@real
def test_a_copy_takes_paused_threads_and_unsettled_actions_along(address, tmp_path):
    file, sent, ann = tmp_path / "runs.db", [], Principal("ann")
    done = notifier(file, sent).run("完成\0", request_id="job-1")
    notifier(file, sent, fails=True).run("lost", thread_id="unknown")
    [asked] = (
        notifier(file, sent, writes="ask").run("wait", thread_id="paused", principal=ann).pending
    )
    notifier(address, []).run("was here before", thread_id="native")

    copied = checkrein("copy", file, address)
    assert copied.returncode == 0, copied.stderr
    assert "3 thread(s), with 3 task(s) and 3 action(s)" in copied.stderr

    numbers = "SELECT count(*) FROM rein_calls AS c JOIN rein_journal AS j ON j.task = c.task AND"
    assert sql(address, f"{numbers} j.seq = c.moved AND j.kind = 'action'") == [(4,)]
    assert sql(address, f"{numbers} j.seq = c.queued AND j.kind = 'action'") == [(1,)]

    left = notifier(file, sent, writes="ask").resume("paused", approve=[asked.id], principal=ann)
    assert left.stop == "halted" and "copied to PostgreSQL" in left.detail
    moved = notifier(address, sent, writes="ask")
    again = moved.run("完成\0", request_id="job-1")
    assert (again.messages, again.usage, again.actions) == (done.messages, done.usage, done.actions)
    assert list(again.trace) == list(done.trace)
    with pytest.raises(NotOwner):
        moved.resume("paused")
    approved = moved.resume("paused", approve=[asked.id], principal=ann)
    assert approved.stop == "answered"
    assert_valid(approved.messages)

    assert moved.resume("unknown").stop == "outcome_unknown"
    [action] = json.loads(invoke("actions", "--json", "--storage", address).stdout)
    assert invoke("settle", action["id"], "--done", "--storage", address).exit_code == 0
    assert moved.resume("unknown").stop == "answered"
    assert sent == ["完成\0", "lost", "wait"]


@real
def test_a_copy_that_is_refused_changes_neither_side(address, tmp_path):
    file = tmp_path / "runs.db"
    for thread in ("mine", "both"):
        notifier(file, []).run("hello", thread_id=thread)
    with closing(open_database(file)) as database:
        held = lease.Lease(database, "mine").take()
        assert "A run is using 'mine'" in invoke("copy", file, address).output
        held.release()
    notifier(address, []).run("hello", thread_id="both")
    assert "already holds 1 of these threads" in invoke("copy", file, address).output
    assert [task.thread_id for task in Storage(address).threads()] == ["both"]
    assert Storage(file).halts() == {}


def test_a_copy_in_the_wrong_direction_or_of_no_file_is_refused(tmp_path):
    file, address = tmp_path / "runs.db", f"postgresql://ann:hush@127.0.0.1:{free_port()}/db"
    for words, cause in [((address, file), "SQLite file first"), ((file, address), "runs.db")]:
        refused = invoke("copy", *words)
        assert refused.exit_code == 2
        assert cause in "".join(refused.output.splitlines()) and "hush" not in refused.output
    assert not file.exists()
