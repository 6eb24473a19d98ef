"""What checkrein asks of SQLite at the start, and who may read the files that it writes."""

import os
import sqlite3

import pytest

from checkrein import Agent, Storage, StorageError, tool
from checkrein.testing import ScriptedModel, call
from checkrein.trace.export import write_private


@pytest.fixture(autouse=True)
def open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def modes(folder):
    return {path.name: path.stat().st_mode & 0o777 for path in folder.iterdir()}


def modes_during_a_write(path):
    found = {}

    @tool(effect="write")
    def look() -> None:
        """Note who may read the storage."""
        found.update(modes(path.resolve().parent))

    Agent(ScriptedModel([call("look"), "Done."]), [look], writes="allow", storage=path).run("Go.")
    return found


@pytest.mark.parametrize("mode", [None, 0o644, 0o660], ids=["new", "touched", "for a group"])
def test_an_empty_storage_with_its_log_and_locks_becomes_private(tmp_path, mode):
    if mode:
        (tmp_path / "runs.db").touch(mode)
    found = modes_during_a_write(tmp_path / "runs.db")
    assert {name.rpartition(".")[2] for name in found} == {"db", "db-wal", "db-shm", "lock"}
    assert {*found.values()} == {0o600}


def test_a_copy_that_anyone_can_read_becomes_private_also_through_a_link(tmp_path):
    (data := tmp_path / "data").mkdir()
    first = Storage(data / "runs.db")
    for path in data.iterdir():
        path.chmod(0o644)
    (tmp_path / "link.db").symlink_to(data / "runs.db")
    assert {*modes_during_a_write(tmp_path / "link.db").values()} == {0o600}
    first.close()


def test_a_storage_that_was_shared_with_only_a_group_stays_so(tmp_path):
    Storage(tmp_path / "runs.db").close()
    (tmp_path / "runs.db").chmod(0o640)
    assert modes_during_a_write(tmp_path / "runs.db")["runs.db"] == 0o640


def test_an_export_over_an_old_file_is_private(tmp_path):
    (tmp_path / "trace.html").touch(0o644)
    write_private(tmp_path / "trace.html", "A trace.")
    assert modes(tmp_path) == {"trace.html": 0o600}


def test_too_old_a_sqlite_is_named_before_a_file_is_made(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(StorageError, match=r"needs SQLite 3\.35 or newer.* has 3\.34\.1"):
        Agent(ScriptedModel([]), storage=tmp_path / "runs.db")
    assert not modes(tmp_path)
