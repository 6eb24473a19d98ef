"""The SQL statements of a task with one write, and the source files that it enters."""

import multiprocessing
import sqlite3
import sys
import tempfile
import threading
from collections import Counter
from pathlib import Path
from types import FrameType
from typing import Any
from unittest.mock import patch

import checkrein
from benchmarks.speed.contenders import BARE, CONTENDERS, OURS
from benchmarks.speed.work import Model, Work, read_page
from checkrein import Agent, tool

_SOURCE = str(Path(checkrein.__file__).parent)


def one_write() -> dict[str, dict[str, Any]]:
    """Each is counted in a new process, since only new threads can be given a profiler."""
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        return {name: pool.apply(_count, (name,)) for name in (OURS, BARE)}


def _count(name: str) -> dict[str, Any]:
    statements, files, connect = list[str](), set[str](), sqlite3.connect

    def traced(*args: Any, **options: Any) -> sqlite3.Connection:
        connection: sqlite3.Connection = connect(*args, **options)
        connection.set_trace_callback(statements.append)
        return connection

    def entered(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and frame.f_code.co_filename.startswith(_SOURCE):
            files.add(frame.f_code.co_filename)

    threading.setprofile(entered)
    sys.setprofile(entered)
    with tempfile.TemporaryDirectory() as folder, patch("sqlite3.connect", traced):
        path = Path(folder) / "runs.db"
        run = _writing(path) if name == OURS else CONTENDERS[name](Work(1), path)
        run("warm-up")
        statements.clear()
        files.clear()
        assert run("counted") == "done"
    kinds = Counter(statement.split()[0].upper() for statement in statements)
    return {"statements": len(statements), "by kind": kinds, "our source files": len(files)}


def _writing(path: Path) -> Any:
    write = tool(read_page, effect="write")
    agent = Agent(Model(work=Work(1)), [write], writes="allow", storage=path)
    return lambda thread: agent.run("Read the report.", thread_id=thread).answer
