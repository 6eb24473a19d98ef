"""What a quota adds to a write's CPU, and what the guard adds to a `create_agent` app's."""

import gc
import itertools
import json
import sqlite3
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware

from benchmarks.speed.contenders import PRAGMAS, graph_arguments, saver_at, stock_guards
from benchmarks.speed.work import Model, Work, read_page
from checkrein import Agent, Guard, Quota, Storage, tool

Run = Callable[[str], object]  # it does one task, in the thread with this id
QUOTA = Quota("pages", most=10**9, of="page", period="day")
_STORED = 1_000_000
_threads = map(str, itertools.count())


def in_turns(runs: Mapping[str, Run], tasks: int, turns: int = 21) -> dict[str, str]:
    """Milliseconds of CPU for a task, and the median of each turn's ratio to the first run."""

    def cpu(run: Run) -> float:
        gc.collect()
        started = time.process_time()
        for _ in range(tasks):
            run(next(_threads))
        return (time.process_time() - started) * 1000 / tasks

    _, *samples = ([cpu(run) for run in runs.values()] for _ in range(1 + turns))
    return {
        name: f"{statistics.median(turn[place] for turn in samples):.2f} ms, "
        f"{statistics.median(turn[place] / turn[0] for turn in samples):.3f}"
        for place, name in enumerate(runs)
    }


def quota() -> dict[str, Any]:
    """`Guard.call` is a write with nothing else, so a quota has its largest share there."""

    def calling(storage: Storage, quotas: list[Quota]) -> Run:
        write = tool(read_page, effect="write", quotas=quotas)
        guard = Guard([write], writes="allow", storage=storage)
        return lambda thread: _expect(guard.call("read_page", {"page": 1}, thread_id=thread).answer)

    def running(storage: Storage, quotas: list[Quota]) -> Run:
        write = tool(read_page, effect="write", quotas=quotas)
        agent = Agent(Model(work=Work(1)), [write], writes="allow", storage=storage)
        return lambda thread: _expect(agent.run("Go.", thread_id=thread).actions[0].result)

    with (
        tempfile.TemporaryDirectory() as folder,
        Storage(Path(folder, "new.db")) as new,
        Storage(Path(folder, "full.db")) as full,
    ):
        calling(full, [QUOTA])("first")
        _copy_action(full, _STORED)
        cells = {
            "no quota": (new, []),
            "a quota": (new, [QUOTA]),
            f"no quota, {_STORED:,} actions": (full, []),
            f"a quota, {_STORED:,} actions": (full, [QUOTA]),
        }
        return {
            host: in_turns({name: build(*cell) for name, cell in cells.items()}, tasks)
            for host, build, tasks in (("Guard.call", calling, 30), ("Agent.run", running, 10))
        }


def _copy_action(storage: Storage, times: int) -> None:
    """Store the one action again under new ids, in threads of ten, each with its share of quota."""
    kept = "task, step, own_task, own_step, tenant, tool, effect, asked, status, claims, created"
    storage._database.rows(
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < ?) "
        f"INSERT INTO rein_calls (id, thread, fingerprint, {kept}, updated, body) "
        f"SELECT lower(hex(randomblob(16))), 'old ' || (i / 10), i, {kept}, updated, "
        "json_remove(body, '$.result', '$.verdict') FROM n, rein_calls WHERE seq = 1",
        (times,),
    )


class BareLedger(AgentMiddleware):
    """The least that remembers a write: each reply is stored, and a write is flushed twice.

    It has no gate, budget, lease, redaction or trace, and so is a floor for any guard's cost.
    """

    def __init__(self, path: Path) -> None:
        self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        self._db.executescript(f"{PRAGMAS}; CREATE TABLE records (body TEXT)")

    def before_agent(self, state: Any, runtime: Any) -> None:
        self._store(state["messages"][-1].model_dump_json())

    def wrap_model_call(self, request: Any, handler: Callable[[Any], Any]) -> Any:
        self._store((response := handler(request)).result[0].model_dump_json())
        return response

    def wrap_tool_call(self, request: Any, handler: Callable[[Any], Any]) -> Any:
        self._store(json.dumps(request.tool_call), "FULL")
        self._store((result := handler(request)).model_dump_json(), "FULL")
        return result

    def _store(self, body: str, flushing: str = "NORMAL") -> None:
        self._db.execute(f"PRAGMA synchronous={flushing}")
        self._db.execute("INSERT INTO records VALUES (?)", (body,))


def guarded(effect: Any, storage: Path) -> dict[str, Any]:
    declared = tool(read_page, effect=effect, outside=False)
    guard = Guard([declared], writes="allow", storage=storage)
    return {"tools": guard.tools, "middleware": [guard.middleware()]}


def app(work: Work, path: Path, parts: Mapping[str, Any]) -> Run:
    """`create_agent` on a SQLite checkpointer, with LangGraph's default durability."""
    graph = create_agent(Model(work=work), checkpointer=saver_at(path), **parts)

    def run(thread: str) -> None:
        messages = graph.invoke(**graph_arguments(thread) | {"durability": None})["messages"]
        assert (len(messages), messages[-1].text) == (2 * work.rounds + 2, "done")

    return run


def guard() -> dict[str, Any]:
    figures = {}
    for rounds, tasks in {1: 10, 10: 1}.items():
        with tempfile.TemporaryDirectory() as folder:
            parts: dict[str, dict[str, Any]] = {
                "create_agent": {"tools": [read_page]},
                "a bare ledger": {
                    "tools": [read_page],
                    "middleware": [BareLedger(Path(folder, "bare.db"))],
                },
                "LangChain's guards": {"tools": [read_page], "middleware": stock_guards()},
                "our guard, reads": guarded("read", Path(folder, "reads.db")),
                "our guard, writes": guarded("write", Path(folder, "writes.db")),
            }
            apps = {
                name: app(Work(rounds), Path(folder, f"{number}.db"), parts[name])
                for number, name in enumerate(parts)
            }
            figures[f"calls in a task: {rounds}"] = in_turns(apps, tasks)
    return figures


def _expect(result: object) -> None:
    assert result == read_page(1), result
