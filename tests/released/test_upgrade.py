"""The step from an old storage format is whole, whatever interrupts it and whoever takes it."""

import itertools
import sqlite3
import tracemalloc
from contextlib import suppress
from pathlib import Path

import pytest
from released.desk import OWNER, Desk, contents
from released.samples import execute, in_old_format
from support.command import invoke
from support.forks import die, exit_code, fork
from support.marked import found_in
from support.postgres import empty_database

from checkrein import Storage, StorageError
from checkrein.state.migration import old
from checkrein.state.sqlite import SqliteDatabase
from checkrein.state.tables import FORMAT

in_full_files = in_old_format("threads.db", "threads.sql")
OLD_TABLES = ("format", "threads", "leases", "tasks", "actions", "trace", "gauges")


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(old, "BATCH", 7)


def assert_whole(sample):
    tasks = [(name, task) for name, thread in sample.then.items() for task in thread["tasks"]]
    paused = {(name, action["id"]) for name, task in tasks for action in task["pending"]}
    with Storage(sample.location, create=False) as storage:
        assert contents(storage) == sample.then
        assert [task.thread_id for task in storage.threads()] == [*sample.then]
        inbox = storage.pending(tenant="north")
        assert {(action.thread_id, action.id) for action in inbox} == paused != set()
        assert all(action.principal == OWNER for action in inbox)  # the roles too
        assert [a.created for a in inbox] == sorted(a.created for a in inbox)
        for whose in ({"principal": OWNER}, {"tenant": "north"}):
            found = {task.thread_id: task.principal for task in storage.threads(**whose)}
            assert found == dict.fromkeys(sample.then, OWNER)


def schema(location):
    """The names of all tables and indexes, and the tables' columns."""
    if "://" in location:
        query = """SELECT relname, attname FROM pg_class JOIN pg_attribute ON attrelid = oid
            WHERE relname LIKE 'rein%' AND attnum > 0"""
    else:
        query = """SELECT object.name, columns.name FROM sqlite_master AS object
            LEFT JOIN pragma_table_info(object.name) AS columns WHERE object.name LIKE '%rein%'"""
    return set(execute(location, query))


def old_rows(location):
    rows = (execute(location, f"SELECT * FROM rein_{name} ORDER BY 1") for name in OLD_TABLES)
    return schema(location), *rows


@in_full_files
def test_an_upgraded_storage_has_the_tables_and_indexes_of_a_new_one(sample, tmp_path):
    def of_new(location):
        Storage(location).close()
        return schema(location)

    assert_whole(sample)
    if sample.file.suffix == ".db":
        assert schema(sample.location) == of_new(str(tmp_path / "new.db"))
    else:
        with empty_database() as address:
            assert schema(sample.location) == of_new(address)


@in_full_files
def test_the_ledger_keeps_its_order(sample):
    before = execute(sample.location, "SELECT id FROM rein_actions ORDER BY seq")
    with Storage(sample.location) as storage:
        assert [(action.id,) for action in storage.actions()] == before


@in_full_files
def test_an_old_pause_is_decided_from_the_inbox_or_withdrawn_and_stays_gone(sample):
    desk, other = Desk(sample.location, "paused"), Desk(sample.location, "defaulted")
    with desk.agent, other.agent:
        before = {action.thread_id: action for action in desk.agent.storage.pending()}
        action = before["paused"]
        assert desk.resume(approve=[action.id], principal=action.principal).stop == "answered"
        other.run("orders 北店")
    with Storage(sample.location) as storage:
        assert {a.thread_id for a in storage.pending()} == before.keys() - {"paused", "defaulted"}
        assert storage.action(before["defaulted"].id).status == "withdrawn"


@in_full_files
def test_old_interrupted_tasks_are_recovered_with_no_write_repeated(sample):
    with (desk := Desk(sample.location, "any")).agent:
        found = {result.thread_id: result.stop for result in desk.agent.recover()}
    killed = {name for name in sample.then if name.startswith("killed")}
    assert found.keys() == killed - {"killed-in-delegated-write"}  # which is another agent's
    assert found["killed-in-write"] == "outcome_unknown"
    assert [tool for tool, *_ in desk.effects] == ["ship"]  # whose service honours its key


def dying_before(number, location):
    """For `fork`: opens the storage, and dies before the n-th statement that is no query."""
    import psycopg

    changes, connect, run = itertools.count(), sqlite3.connect, psycopg.Connection.execute

    def watch(statement):
        reads = statement.lstrip().startswith(("SELECT", "PRAGMA", "SET", "--"))
        if not reads and next(changes) == number:
            die()

    def watched(*given, **more):
        connection = connect(*given, **more)
        connection.set_trace_callback(watch)
        return connection

    def executed(connection, text, *rest, **more):
        watch(text)
        return run(connection, text, *rest, **more)

    def child():
        sqlite3.connect, psycopg.Connection.execute = watched, executed
        Storage(location)

    return child


def database_class(sample):
    if sample.file.suffix == ".db":
        return SqliteDatabase
    from checkrein.state.postgres import PostgresDatabase

    return PostgresDatabase


@in_full_files
def test_an_old_storage_refuses_a_key_unchanged_and_is_whole_once_encrypted(sample, monkeypatch):
    before = old_rows(sample.location)
    monkeypatch.setenv("CHECKREIN_KEY", "a key of some length")
    with pytest.raises(StorageError, match="not encrypted"):
        Storage(sample.location)
    assert old_rows(sample.location) == before
    assert found_in(sample.location, ["north", "refund"]) == ["north", "refund"]
    assert invoke("encrypt", "--storage", sample.location).exit_code == 0
    assert found_in(sample.location, ['"north"', "refund"]) == []
    assert_whole(sample)


@pytest.mark.real
@in_old_format("threads.db")
@pytest.mark.parametrize("key", [None, "a key of some length"])
def test_an_old_file_is_copied_whole(sample, key, address, monkeypatch):
    if key:
        monkeypatch.setenv("CHECKREIN_KEY", key)
        invoke("encrypt", "--storage", sample.location)
    assert invoke("copy", sample.location, address).exit_code == 0
    sample.location = address
    assert_whole(sample)


def is_upgraded(location):
    return execute(location, "SELECT max(version) FROM rein_format") == [(FORMAT,)]


@in_full_files
@pytest.mark.slow
def test_an_upgrade_that_is_killed_changes_nothing_and_the_next_opening_is_whole(sample):
    before = old_rows(sample.location)
    for number in itertools.count(0, 2 if sample.file.suffix == ".db" else 7):
        exit_code(fork(dying_before(number, sample.location)))
        if is_upgraded(sample.location):
            break
        assert old_rows(sample.location) == before
    assert number > 60
    assert_whole(sample)


@in_full_files
def test_an_upgrade_that_meets_an_error_changes_nothing(sample, monkeypatch):
    def failing_at(number):
        def rows(self, *given):
            if next(statements) == number:
                raise StorageError("The disk is full.")
            return real(self, *given)

        statements = itertools.count()
        return rows

    kind = database_class(sample)
    before, real = old_rows(sample.location), kind.rows
    for number in itertools.count(0, 11 if sample.file.suffix == ".db" else 29):
        with monkeypatch.context() as patch, suppress(StorageError):
            patch.setattr(kind, "rows", failing_at(number))
            Storage(sample.location).close()
            break
        assert old_rows(sample.location) == before
    assert number > 100
    assert_whole(sample)


@in_full_files
def test_processes_that_upgrade_at_once_each_see_all_of_it(sample):
    children = [fork(lambda: assert_whole(sample)) for _ in range(5)]
    assert [*map(exit_code, children)] == [0] * 5


@in_old_format("*.db")
def test_a_read_only_file_is_read_whole_and_never_seems_to_change(sample):
    Path(sample.location).chmod(0o444)
    assert_whole(sample)
    with Storage(sample.location, create=False) as storage:

        def refused():
            with pytest.raises(StorageError, match="read-only"):
                storage.halt()

        refused()
        assert exit_code(fork(refused)) == 0
    assert Path(sample.location).read_bytes() == sample.file.read_bytes()


@in_full_files
def test_a_newer_format_is_refused_and_left_as_it_is(sample):
    execute(sample.location, f"INSERT INTO rein_format VALUES ({FORMAT + 1})")
    before = old_rows(sample.location)
    with pytest.raises(StorageError, match=f"format {FORMAT + 1}.*nothing was changed"):
        Storage(sample.location)
    assert old_rows(sample.location) == before


@in_full_files
def test_an_old_storage_with_no_threads_opens(sample):
    for name in OLD_TABLES[1:]:
        execute(sample.location, f"DELETE FROM rein_{name}")
    with (desk := Desk(sample.location, "new")).agent:
        assert (desk.agent.storage.threads(), desk.run("pay").stop) == ([], "answered")


def multiply(location, times):
    """Adds copies of the finished tasks in which nobody was asked. Their ids end with a number."""
    numbers = f"""(WITH RECURSIVE counted (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM counted
        WHERE n < {times}) SELECT '#' || n AS n FROM counted) AS numbers"""
    finished = """(SELECT id FROM rein_tasks WHERE stop = 'answered' AND id NOT LIKE '%#%'
        AND id NOT IN (SELECT task FROM rein_waits))"""
    for statement in (
        f"INSERT INTO rein_threads (id, owner) SELECT id || n, owner FROM rein_threads, {numbers}",
        "INSERT INTO rein_trace (task, step, kind, at, data, raw) "
        f"SELECT task || n, step, kind, at, data, raw FROM rein_trace, {numbers} "
        f"WHERE task IN {finished} ORDER BY n, seq",
        "INSERT INTO rein_tasks (id, thread, opening, turn, stop, ending, updated) "
        "SELECT id || n, thread || n, opening, turn, stop, ending, updated "
        f"FROM rein_tasks, {numbers} WHERE id IN {finished} ORDER BY n, seq",
    ):
        execute(location, statement)


@in_old_format("threads.db", "threads.sql", holding="second-person")
@pytest.mark.slow
def test_a_large_storage_is_upgraded_in_little_memory(sample, monkeypatch):
    monkeypatch.setattr(old, "BATCH", 50)
    multiply(sample.location, 150)
    size = "SELECT count(*), sum(length(data) + coalesce(length(raw), 0)) FROM"
    [(records, characters)] = execute(sample.location, f"{size} rein_trace")
    database_class(sample)  # so that its imports are not counted
    tracemalloc.start()
    try:
        Storage(sample.location).close()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 5_000_000 < characters / 2
    shown = f"{size} rein_journal WHERE kind <> 'action' AND data IS NOT NULL"
    assert execute(sample.location, shown) == [(records, characters)]
