"""Usage: python -m benchmarks.workers faults [--tasks N] [--seed N]
       python -m benchmarks.workers throughput [--workers N ...] [--threads N ...]
       python -m benchmarks.workers statements

Each starts its own servers, with --pgbouncer a pooler too.
`faults` exits with 1 if a promise was broken.
"""

import argparse
import sys
from itertools import product

from benchmarks.crash.service import Service
from benchmarks.workers.faults import survive
from benchmarks.workers.processes import Servers
from benchmarks.workers.statements import count
from benchmarks.workers.throughput import measure


def main() -> int:
    parser = argparse.ArgumentParser(usage=str(__doc__).removeprefix("Usage: "))
    parser.add_argument("what", choices=["faults", "throughput", "statements"])
    parser.add_argument("--pgbouncer", action="store_true")
    parser.add_argument("--tasks", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 16], help="in each worker")
    given = parser.parse_args()
    if given.tasks < 50 or min(given.workers + given.threads) < 1:
        parser.error("it takes at least 50 tasks, 1 worker and 1 thread")
    names = ["postgres", "redis", *["pgbouncer"] * given.pgbouncer]
    with Servers(*names) as servers, Service() as world:
        if given.what == "statements":
            print(count(servers))
            return 0
        if given.what == "faults":
            found = survive(servers, world, given.tasks, given.seed)
            for name, value in (found.events | found.failures).items():
                print(f"{name}: {value}")
            return int(any(found.failures.values()))
        for threads, workers in product(given.threads, given.workers):
            figures = measure(servers, world, workers, threads)
            cells = ", ".join(f"{value:.2f} {name}" for name, value in figures.items())
            print(f"{workers} worker(s) of {threads} thread(s): {cells}", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
