"""Time to replay stored ten-step runs, beside the time that recording them took.

Usage: python benchmarks/replay.py [RUNS]

Each run makes eight reads of 1 KB and one write, then answers. The model is scripted and the
tools answer at once, so recording costs only checkrein's own work on a SQLite file.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from langchain_core.messages import BaseMessage

from checkrein import Agent, tool
from checkrein.evals import replay
from checkrein.testing import Reply, ScriptedModel, call


@tool(effect="read", outside=False)
def fetch(page: int) -> str:
    """Fetch one page of the day's orders."""
    return f"order {page} was paid and shipped. " * 33


@tool(effect="write")
def send(text: str) -> str:
    """Send the report to the manager."""
    return "sent"


def script(messages: list[BaseMessage]) -> Reply:
    done = sum(message.type == "tool" for message in messages)
    return (
        call("fetch", page=done) if done < 8 else call("send", text="ok") if done < 9 else "Done."
    )


def timed(name: str, threads: list[str], work: Callable[[str], object]) -> float:
    wall, cpu = time.perf_counter(), time.process_time()
    assert all(work(thread) for thread in threads)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"{name} {len(threads)} ten-step runs: {wall:.1f} s, {cpu:.1f} s of CPU")
    return cpu


def main(runs: int) -> None:
    threads, model = [f"t{n}" for n in range(runs)], ScriptedModel(script, keep_requests=False)
    with (
        tempfile.TemporaryDirectory() as folder,
        Agent(model, [fetch, send], writes="allow", storage=Path(folder) / "runs.db") as agent,
    ):
        recorded = timed(
            "record", threads, lambda t: agent.run("Go.", thread_id=t).usage.steps == 10
        )
        replayed = timed("replay", threads, lambda thread: replay(agent, thread))
    print(f"replay takes {replayed / recorded:.2f} times the CPU of recording")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 100)
