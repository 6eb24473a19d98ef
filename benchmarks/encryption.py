"""What a key costs: CPU for each task, and space.

    python -m benchmarks.encryption [--turns N]

Two agents, of which one has a key, take turns task by task on SQLite files. The model is scripted
and the tools do nothing, so all of the CPU is checkrein's and LangGraph's own.
"""

import argparse
import secrets
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.speed.work import Model, Work, read_page
from checkrein import Agent, Storage, tool

TEXT = "Please read the sales report, and tell me how the refunds for kettles have developed."
Run = Callable[[Agent[Any], str], object]


def _run(agent: Agent[Any], thread: str) -> object:
    return agent.run(TEXT, thread_id=thread).answer


def _invoke(agent: Agent[Any], thread: str) -> object:
    return agent.graph.invoke({"messages": [TEXT]}, {"configurable": {"thread_id": thread}})[
        "answer"
    ]


TASKS: dict[str, tuple[Any, int, Run]] = {
    "1 read": ("read", 1, _run),
    "1 write": ("write", 1, _run),
    "10 reads": ("read", 10, _run),
    "1 write, through `agent.graph`": ("write", 1, _invoke),
}


def measure(effect: Any, rounds: int, run: Run, turns: int) -> tuple[float, float, float]:
    """Return the milliseconds of a task with no key, and the ratios of CPU and of size."""
    tools = [tool(read_page, effect=effect, outside=False)]
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder) / name for name in ("clear.db", "encrypted.db")]
        with Storage(files[0]) as clear, Storage(files[1], key=secrets.token_urlsafe()) as keyed:
            agents = [
                Agent(Model(work=Work(rounds)), tools, writes="allow", storage=each)
                for each in (clear, keyed)
            ]
            seconds: list[list[float]] = [[], []]
            for turn in range(turns + 1):
                for index in (turn % 2, 1 - turn % 2):
                    began = time.process_time()
                    if run(agents[index], f"thread-{turn}") != "done":
                        raise AssertionError("The agent did not finish the work.")
                    seconds[index].append(time.process_time() - began)
        without, with_key = (median(each[1:]) for each in seconds)
        return without * 1000, with_key / without, files[1].stat().st_size / files[0].stat().st_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=100, help="tasks for each agent")
    turns = parser.parse_args().turns
    print("| Task | CPU with no key, ms | CPU with a key | Size with a key |\n|---|--:|--:|--:|")
    for name, task in TASKS.items():
        print("| {} | {:.1f} | {:.2f} | {:.2f} |".format(name, *measure(*task, turns)))


if __name__ == "__main__":
    main()
