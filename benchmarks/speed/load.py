"""Parallel calls, concurrent runs, a long life, a huge result and start-up."""

import asyncio
import gc
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import tracemalloc
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import aiosqlite
import psutil
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from benchmarks.speed.contenders import PRAGMAS, graph_arguments, our_agent, peer_graph
from benchmarks.speed.work import Work
from checkrein import Agent, tool
from checkrein.testing import ScriptedModel, call


def _seconds(function: Callable[[], object], repeats: int) -> float:
    def once() -> float:
        started = time.perf_counter()
        function()
        return time.perf_counter() - started

    return statistics.median(once() for _ in range(repeats))


def _calling(function: Callable[..., Any], count: int, folder: str) -> Callable[[], object]:
    calls = [call("work", n=n) for n in range(count)]
    model = ScriptedModel(lambda m: "done" if m[-1].type == "tool" else calls, keep_requests=False)
    work = tool(
        function,
        effect="read",
        outside=False,
        name="work",
        description="Fetch the orders of one day.",
    )
    agent = Agent(model, [work], storage=Path(folder) / "runs.db")

    def run() -> None:
        result = agent.run("Go.")
        assert (result.answer, result.usage.attempts) == ("done", count)

    return run


def parallel_calls() -> dict[str, float]:
    """A whole run with 32 calls of 100 ms, against one with a single call."""

    async def asleep(n: int) -> None:
        await asyncio.sleep(0.1)

    with tempfile.TemporaryDirectory() as folder:
        return {
            kind: _seconds(_calling(function, 32, folder), 11)
            / _seconds(_calling(function, 1, folder), 11)
            for kind, function in (("sync", lambda n: time.sleep(0.1)), ("async", asleep))
        }


def huge_result() -> dict[str, dict[str, float]]:
    """What a 10 MB result adds to a run. Memory is the peak of Python's allocations."""
    rows = [{"order": n, "item": "kettle " * 10, "paid": 49.9} for n in range(92_000)]
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        small = _seconds(_calling(lambda n: "small", 1, folder), 3)
        for kind, value in (("text", "lorem ipsum\n" * 850_000), ("rows", rows)):
            run = _calling(partial(lambda n, result: result, result=value), 1, folder)
            added = _seconds(run, 3) - small
            tracemalloc.start()
            run()
            figures[kind] = {"s": added, "MB": tracemalloc.get_traced_memory()[1] / 1e6}
            tracemalloc.stop()
    return figures


async def _crowd(run: Callable[[str], Awaitable[Any]], runs: int) -> dict[str, float]:
    await run("warm-up")
    started, threads = time.perf_counter(), 0
    answers = asyncio.gather(*(run(str(n)) for n in range(runs)), return_exceptions=True)
    while not answers.done():
        threads = max(threads, threading.active_count())
        await asyncio.wait([answers], timeout=0.05)
    errors = sum(answer != "done" for answer in answers.result())
    return {"s": time.perf_counter() - started, "threads": threads, "errors": errors}


async def concurrent_runs(runs: int) -> dict[str, dict[str, float]]:
    """Each run is one async call and an answer, on one file, with the model at 2 s."""
    work, figures = Work(1, model_seconds=2, async_tool=True), {}
    with tempfile.TemporaryDirectory() as folder:
        async with aiosqlite.connect(Path(folder) / "peer.db") as connection:
            await connection.executescript(PRAGMAS)
            graph = peer_graph(work, AsyncSqliteSaver(connection), guards=False, delta=False)

            async def peer(thread: str) -> Any:
                return (await graph.ainvoke(**graph_arguments(thread)))["messages"][-1].content

            figures["create_agent"] = await _crowd(peer, runs)
        agent = our_agent(work, Path(folder) / "ours.db")

        async def ours(thread: str) -> str | None:
            return (await agent.arun("Read the report.", thread_id=thread)).answer

        figures["checkrein"] = await _crowd(ours, runs)
    return figures


def long_life(runs: int) -> dict[int, dict[str, float]]:
    """One agent with the default, in-memory storage."""
    agent, process, figures = our_agent(Work(1), None), psutil.Process(), {}
    time.sleep(6)  # idle threads of earlier measurements end
    for done in range(1, runs + 1):
        agent.run("Read the report.")
        if done in (runs // 10, runs // 2, runs):
            gc.collect()
            figures[done] = {
                "MB": process.memory_info().rss / 1e6,
                "threads": process.num_threads(),
                "files": process.num_fds(),
            }
    return figures


def help_seconds() -> float:
    command = [Path(sys.executable).with_name("checkrein"), "--help"]
    return _seconds(lambda: subprocess.run(command, check=True, capture_output=True), 11)
