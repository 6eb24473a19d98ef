"""Usage: python -m benchmarks.machine [--examples N] [--seed S] [--steps N] [--postgres]

Runs the state machine of `tests/machine` for long. It prints the shortest steps that break an
invariant, or else what it has been through. That every thread replays is one of them.
"""

import argparse
import os
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.workers.processes import Servers

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from machine.machine import explore, sqlite_file
from support.postgres import empty_database

SERVER = "CHECKREIN_TEST_POSTGRES"
COLUMNS = {
    "examples": "examples",
    "steps": "steps",
    "Crash": "crashes",
    "Outage": "storage errors",
    "Meanwhile": "races",
    "replayed": "threads replayed",
    "seconds": "seconds",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=30, help="the most moves in one example")
    parser.add_argument("--postgres", action="store_true", help=f"on ${SERVER}, or a new server")
    given = parser.parse_args()
    with ExitStack() as stack:
        if given.postgres and not os.getenv(SERVER):
            os.environ[SERVER] = stack.enter_context(Servers("postgres")).postgres
        began = time.monotonic()
        tally = explore(
            given.examples,
            given.seed,
            steps=given.steps,
            new_location=empty_database if given.postgres else sqlite_file,
        )
        tally["seconds"] = round(time.monotonic() - began)
    for row in (COLUMNS.values(), ["--:"] * len(COLUMNS), [f"{tally[c]:,}" for c in COLUMNS]):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
