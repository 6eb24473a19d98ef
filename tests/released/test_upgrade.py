"""The step from storage format 1 is whole, whatever interrupts it and whoever takes it at once."""

import itertools
import json
import shutil
import sqlite3
from contextlib import contextmanager
from pathlib import Path

import pytest
from released.desk import OWNER, Desk, contents
from support.forks import die, exit_code, fork
from support.postgres import empty_database, sql

from checkrein import Storage, StorageError
from checkrein.state import lease, upgrade

RELEASE = Path(__file__).parent / "0.1.0"


@pytest.fixture(params=["threads.db", pytest.param("threads.sql", marks=pytest.mark.real)])
def old(request, tmp_path, monkeypatch):
    """Makes a fresh copy of a frozen storage. `then` is what the release read in it."""
    monkeypatch.setattr(upgrade, "BATCH", 7)
    monkeypatch.setattr(lease, "SECONDS", 0.5)
    file, numbers = RELEASE / request.param, itertools.count()

    @contextmanager
    def copy():
        if file.suffix == ".db":
            yield str(shutil.copy(file, tmp_path / f"{next(numbers)}.db"))
            return
        with empty_database() as address:
            sql(address, file.read_text(encoding="utf-8"))
            yield address

    copy.then = json.loads(Path(f"{file}.json").read_text(encoding="utf-8"))
    return copy


def assert_whole(location, then):
    paused = {a["id"]: name for name, each in then.items() for a in each["tasks"][-1]["pending"]}
    with Storage(location, create=False) as storage:
        assert contents(storage) == then
        inbox = storage.pending(tenant="north")
        assert [(action.id, action.thread_id) for action in inbox] == [*paused.items()] != []
        assert all(action.principal == OWNER for action in inbox)  # the roles too
        assert [a.created for a in inbox] == [storage.tasks(a.thread_id)[-1].updated for a in inbox]
        for whose in ({"principal": OWNER}, {"tenant": "north"}):
            assert {t.thread_id: t.principal for t in storage.threads(**whose)} == dict.fromkeys(
                then, OWNER
            )


def test_an_old_pause_is_decided_from_the_inbox_or_withdrawn_and_stays_gone(old):
    with old() as location:
        assert_whole(location, old.then)
        desk, other = Desk(location, "paused"), Desk(location, "defaulted")
        with desk.agent, other.agent:
            [action] = [a for a in desk.agent.storage.pending() if a.thread_id == "paused"]
            assert desk.resume(approve=[action.id], principal=action.principal).stop == "answered"
            other.run("orders 北店")
        with Storage(location) as storage:
            assert {a.thread_id for a in storage.pending()} == {"partly-decided", "reasoning"}


def test_old_interrupted_tasks_are_recovered_with_no_write_repeated(old):
    with old() as location, (desk := Desk(location, "any")).agent:
        found = {result.thread_id: result.stop for result in desk.agent.recover()}
    assert found.keys() == {name for name in old.then if name.startswith("killed")}
    assert found["killed-in-write"] == "outcome_unknown"
    assert [tool for tool, *_ in desk.effects] == ["ship"]  # whose service honours its key


def dying_before(number, location):
    """For `fork`: opens the storage, and dies before the n-th statement that is no query."""
    import psycopg

    changes, connect, execute = itertools.count(), sqlite3.connect, psycopg.Connection.execute

    def watch(statement):
        if (
            not statement.lstrip().startswith(("SELECT", "PRAGMA", "SET"))
            and next(changes) == number
        ):
            die()

    def watched(*given, **more):
        connection = connect(*given, **more)
        connection.set_trace_callback(watch)
        return connection

    def executed(connection, text, *rest, **more):
        watch(text)
        return execute(connection, text, *rest, **more)

    def child():
        sqlite3.connect, psycopg.Connection.execute = watched, executed
        Storage(location)

    return child


def test_an_upgrade_that_is_killed_at_any_statement_is_finished_by_the_next_opening(old):
    for number in itertools.count():
        with old() as location:
            status = exit_code(fork(dying_before(number, location)))
            assert_whole(location, old.then)
        if status >= 0:
            break
    assert (status, number > 30) == (0, True)


def test_processes_that_upgrade_at_once_each_see_all_of_it(old):
    with old() as location:
        children = [fork(lambda: assert_whole(location, old.then)) for _ in range(5)]
        assert [*map(exit_code, children)] == [0] * 5


@pytest.mark.parametrize("old", ["threads.db"], indirect=True)
def test_a_read_only_file_is_read_whole_and_never_seems_to_change(old):
    with old() as location:
        Path(location).chmod(0o444)
        assert_whole(location, old.then)
        with Storage(location, create=False) as storage:

            def refused():
                with pytest.raises(StorageError, match="read-only"):
                    storage.halt()

            refused()
            assert exit_code(fork(refused)) == 0
        assert Path(location).read_bytes() == (RELEASE / "threads.db").read_bytes()
