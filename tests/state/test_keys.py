import ast
import itertools
import re
import sqlite3
from contextlib import closing
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import get_args

import pytest
from support.command import invoke
from support.forks import die, exit_code, fork
from support.marked import (
    ANN,
    BO,
    CY,
    DEE,
    EVERYONES,
    KEY,
    NEW_KEY,
    Bank,
    ask,
    found_in,
    guessable_digests,
    stored_bytes,
)
from support.notices import notifier

import checkrein.state
from checkrein import CheckreinError, Storage, StorageError
from checkrein.state import alerts, calls, keys, rollup, tables
from checkrein.state.budget import SUSPENDED
from checkrein.state.cipher import CLEAR_WORDS
from checkrein.state.database import connect
from checkrein.state.lease import Lease
from checkrein.state.origins import OriginIndex

on_sqlite = pytest.mark.parametrize("location", ["sqlite"], indirect=True)


def command(*words, key=KEY, new_key=None):
    env = {"CHECKREIN_KEY": key, "CHECKREIN_NEW_KEY": new_key}
    return invoke(*words, env=env)


def assert_goes_on(bank):
    """Every look-up, limit and idempotency key still holds."""
    agent, before = bank.agent, bank.effects[:]
    assert bank.redeliver(ANN, "annsword").stop == "answered"
    again = agent.call("refund", {"order": "annsword-3", "amount": 1}, principal=DEE)
    assert "already been done" in again.detail and bank.effects == before
    assert agent.quotas(ANN)["refunds"].used == 30
    assert agent.spending(ANN)[0].spent > 0
    assert bank.storage.halts() == {"quote": "halt-reason"}
    [overall] = bank.storage.overview(by=[])
    assert [each.tasks for each in bank.storage.overview(by=["tenant"])] == [overall.tasks]
    assert not alerts.claim(bank.storage._database, bank.alerts()[0], "address")
    assert len(bank.storage.threads(principal=ANN)) == 8

    index = OriginIndex(bank.storage._database, "annsword-thread")
    assert index.user_said("annsword") and index.field("annsword@home.example", "to")[0]
    assert "annsword-p123" in index.secrets()

    action = bank.pending_of(ANN)
    with pytest.raises(CheckreinError, match="already approved"):
        agent.decide(action.id, approve=True, approver=BO)
    agent.decide(action.id, approve=True, approver=CY)
    assert bank.effects == [*before, ("wire annsword-5", action.id)]
    assert agent.resume(action.thread_id, principal=ANN).stop == "answered"


def test_with_a_key_no_marked_word_or_guessable_digest_is_stored(location):
    with Storage(location, key=KEY) as storage:
        bank = Bank(storage).use_everything()
        empty = [name for name in tables.TABLES if not rows_in(storage, name)]
        assert {*empty} <= {"rein_leases"}
        assert found_in(location, [*EVERYONES, *guessable_digests(bank), KEY]) == []
        assert_goes_on(bank)


def rows_in(storage, table):
    return storage._database.raw_rows(f"SELECT 1 FROM {table} LIMIT 1")


def test_encrypting_and_changing_the_key_keep_everything_and_leave_nothing(bank, location):
    words, before = [*EVERYONES, *guessable_digests(bank)], bank.contents()
    assert found_in(location, words) == words
    assert "is now encrypted" in command("encrypt", "--storage", location).stderr
    assert found_in(location, words) == []
    assert "already encrypted" in command("encrypt", "--storage", location).stderr

    [(wrapped,)] = bank.storage._database.raw_rows("SELECT wrapped FROM rein_key")
    for said in ("now has the new key", "already had the new key"):
        assert said in command("change-key", "--storage", location, new_key=NEW_KEY).stderr
    assert found_in(location, [wrapped]) == []
    with pytest.raises(StorageError, match="another key"):
        Storage(location, key=KEY)
    with Storage(location, key=NEW_KEY) as storage:
        bank.open(storage)
        assert bank.contents() == before
        assert_goes_on(bank)


@pytest.mark.real
@on_sqlite
def test_an_encrypted_file_is_copied_into_an_encrypted_database(bank, location, address):
    words, before = [*EVERYONES, *guessable_digests(bank)], bank.contents()
    assert "checkrein encrypt" in command("copy", location, address).stderr
    command("encrypt", "--storage", location)
    assert command("copy", location, address).exit_code == 0
    assert found_in(address, words) == []
    assert "such as '" in command("copy", location, address).stderr
    with Storage(address, key=KEY) as storage:
        bank.open(storage)
        assert bank.contents() == before
        assert_goes_on(bank)


def test_a_wrong_or_missing_key_is_one_error_and_changes_nothing(location):
    with Storage(location, key=KEY) as storage:
        notifier(storage, []).run("hello")
    before = stored_bytes(location)
    for key, cause in [(None, "no key was given"), (NEW_KEY, "another key")]:
        with pytest.raises(StorageError, match=cause):
            Storage(location, key=key)
        refused = command("threads", "--storage", location, key=key)
        assert refused.exit_code == 2 and cause in refused.stderr
    for name in ("encrypt", "change-key"):
        refused = command(name, "--storage", location, key=NEW_KEY, new_key=NEW_KEY + "!")
        assert "another key" in refused.stderr and NEW_KEY not in refused.output
    assert stored_bytes(location) == before
    assert "answered" in command("threads", "--storage", location).stdout


def test_a_key_for_a_storage_in_clear_is_refused(location):
    with notifier(location, []) as agent:
        agent.run("hello")
    before = stored_bytes(location)
    with pytest.raises(StorageError, match=r"not encrypted.*checkrein encrypt"):
        Storage(location, key=KEY)
    assert stored_bytes(location) == before


@pytest.mark.parametrize("key", ["", "short", 12345678901234567890])
def test_a_key_that_is_no_long_secret_creates_no_file(key, tmp_path):
    with pytest.raises(ValueError, match="at least 16 characters"):
        Storage(tmp_path / "runs.db", key=key)
    assert [*tmp_path.iterdir()] == []


def test_an_empty_variable_is_not_taken_for_no_key(tmp_path, monkeypatch):
    monkeypatch.setenv("CHECKREIN_KEY", "")
    with pytest.raises(ValueError, match="CHECKREIN_KEY is a secret"):
        Storage(tmp_path / "runs.db")
    assert "Set CHECKREIN_NEW_KEY" in command("change-key").stderr


def test_a_worker_that_was_left_running_with_no_key_writes_nothing(location):
    sent = []
    with notifier(location, sent) as agent:
        agent.run("hello", request_id="job-1")
        held = Lease(agent.storage._database, "t").take()
        assert "Stop all workers" in command("encrypt", "--storage", location).stderr
        held.release()
        assert command("encrypt", "--storage", location).exit_code == 0
        for late in (
            lambda: agent.run("hello", request_id="job-1"),
            lambda: agent.storage.erase(ANN),
        ):
            with pytest.raises(StorageError, match="encrypted since it was opened"):
                late()
    assert (sent, found_in(location, ["hello"])) == (["hello"], [])


def test_a_worker_that_was_left_running_with_no_key_gets_one_error_for_everything(location):
    with notifier(location, []) as agent:
        done, storage = agent.run("hello", thread_id="t"), agent.storage
        action, task = done.actions[0].id, done.task_id
        assert command("encrypt", "--storage", location).exit_code == 0
        given = {
            **dict.fromkeys(("tasks", "progress", "delete"), ("t",)),
            **dict.fromkeys(("trace", "report_violation"), (task,)),
            **dict.fromkeys(("erase", "export"), (ANN,)),
            "action": (action,),
            "revisions": (["t"],),
            "prune": (timedelta(0),),
        }
        names = {name for name in vars(Storage) if name[0] != "_"} - {"settle", "drain", "close"}
        for late in (
            *(partial(getattr(storage, name), *given.get(name, ())) for name in names),
            partial(storage.settle, action, done=True),
            partial(storage.halt, reason="a private reason"),
            partial(agent.decide, action, approve=True),
            partial(agent.withdraw, action),
            partial(agent.undo, task),
            *(partial(each, "t") for each in (agent.resume, agent.cancel, agent.history)),
            *(agent.recover, agent.quotas, agent.spending),
        ):
            with pytest.raises(StorageError, match="encrypted since it was opened"):
                late()
    assert found_in(location, ["a private reason"]) == []
    with Storage(location, key=KEY) as storage:
        assert (storage.halts(), len(storage.threads())) == ({}, 1)


def test_encrypting_that_is_killed_changes_nothing(location):
    def dying_at(number):
        def child():
            database, statements = connect(location), itertools.count()
            real = database.raw_rows
            database.raw_rows = lambda *given: die() if next(statements) == number else real(*given)
            keys.encrypt(database, KEY.encode())

        return child

    with notifier(location, []) as agent:
        done = agent.run("hello", request_id="job-1")
    for number in itertools.count(0, 9):
        if exit_code(fork(dying_at(number))) == 0:
            break
        with Storage(location) as storage:
            assert storage.actions() == done.actions
    assert number > 40
    with Storage(location, key=KEY) as storage:
        assert notifier(storage, []).run("hello", request_id="job-1").messages == done.messages


def test_a_changed_value_is_reported_and_not_read(tmp_path):
    with Storage(file := tmp_path / "runs.db", key=KEY) as storage:
        agent = notifier(storage, [])
        agent.run("hello", thread_id="t")
        with closing(sqlite3.connect(file, isolation_level=None)) as other:
            other.execute("UPDATE rein_calls SET body = '~1AAAA' || substr(body, 3)")
            other.execute("UPDATE checkpoints SET checkpoint = zeroblob(64)")
        state = {"configurable": {"thread_id": "t"}}
        for read in (storage.actions, lambda: agent.graph.get_state(state)):
            with pytest.raises(StorageError, match="damaged"):
                read()


def test_checkpoints_are_still_found_by_their_metadata(location):
    with Storage(location, key=KEY) as storage:
        graph, config = notifier(storage, []).graph, {"configurable": {"thread_id": "done"}}
        for channel in ("web", "app"):
            graph.invoke({"messages": [channel]}, config | {"metadata": {"channel": channel}})
        [newest] = graph.get_state_history(config, filter={"channel": "web"}, limit=1)
        assert newest.values["answer"] == "web"
        assert graph.get_state(newest.config).values == newest.values
        with pytest.raises(ValueError, match=r"Use storage\.prune"):
            graph.checkpointer.prune(["done"])


def test_one_word_is_sealed_differently_in_each_thread():
    with Storage(None, key=KEY) as storage:
        for _ in range(2):
            Bank(storage).agent.run(ask("mail", to="eve@corp.example"))
        tokens = storage._database.raw_rows("SELECT DISTINCT thread, token FROM rein_origins")
    assert len({token for _, token in tokens}) == len(tokens) > 4


@on_sqlite
def test_a_reader_that_keeps_clear_text_in_the_log_is_reported(location, monkeypatch):
    monkeypatch.setattr("checkrein.state.sqlite.BUSY_SECONDS", 0.05)
    with notifier(location, []) as agent, closing(sqlite3.connect(location)) as reader:
        agent.run("hello")
        reader.execute("BEGIN").execute("SELECT * FROM rein_calls").fetchall()
        assert "run this command again" in command("encrypt", "--storage", location).stderr
        reader.rollback()
        assert command("encrypt", "--storage", location).exit_code == 0
        assert found_in(location, ["hello"]) == []


def test_no_statement_spells_out_a_word_that_is_stored_sealed():
    """Such a statement would work with no key, and silently find nothing with one."""
    files = [*Path(checkrein.state.__file__).parent.glob("*.py")]
    texts = [
        node.value
        for file in files
        if file.stem not in ("connections", "postgres", "sqlite", "cipher")
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    compared = r"(?:=|<>|IN|THEN|ELSE) \(?('\w*'(?:, '\w*')*)"
    words = {w for text in texts for some in re.findall(compared, text) for w in some.split(", ")}
    assert len(words) > 10
    words |= {*get_args(calls.State), *SUSPENDED, rollup.ALL_TENANTS}  # put in by f-strings
    assert {word.strip("'") for word in words} <= CLEAR_WORDS
    assert [text for text in texts if " LIKE " in text] == []


def test_the_columns_of_each_table_are_read_from_its_definition():
    with Storage(None) as storage:
        for table in tables.TABLES:
            made = storage._database.rows(f"PRAGMA table_info({table})")
            assert tables.columns(table) == [each[1] for each in made if each[1] != "seq"]
            assert {*tables.primary_key(table)} == {each[1] for each in made if each[5]}
