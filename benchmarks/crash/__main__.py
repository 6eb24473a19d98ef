"""Usage: python -m benchmarks.crash [--postgres] [--every N] [--seed N] [HOST ...]

Prints a table, and exits with 1 if checkrein failed a trial or the control passed them all.
The host `dbos` runs only if it is named.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from importlib.util import find_spec
from itertools import product
from typing import Any, get_args

from benchmarks.crash.child import preload
from benchmarks.crash.faults import Fault
from benchmarks.crash.plans import (
    at_boundaries,
    at_random,
    frozen_in_a_write,
    racing,
    run_all,
    undisturbed,
)
from benchmarks.crash.scenario import Host, Kind, Ours, Scenario, Shape
from benchmarks.crash.service import Service
from benchmarks.crash.trials import FAILURES, Trial, takeover
from benchmarks.workers.processes import Servers

OURS = get_args(Ours)
PRICES = ("operator", "warned", "asked_reworded", "held", "storage_errors")
COLUMNS = ("trials", "kills", "effects", "decisions", "replays", *FAILURES, *PRICES)
TAKEOVER_SECONDS = 15
# Each kind of tool meets each shape in the other trials; the sweep takes these.
SWEPT: dict[str, list[tuple[Any, Any]]] = {
    "facade": [("plain", "approval"), ("reconcile", "parallel"), ("honours_key", "single")],
    "job": [("reconcile", "approval")],
    "decide": [("plain", "approval"), ("reconcile", "approval"), ("honours_key", "single")],
    "guard": [("reconcile", "approval"), ("plain", "single")],
    "guard-recover": [("plain", "approval"), ("reconcile", "single")],
    "forked": [("reconcile", "approval")],
    "graph": [("plain", "single"), ("honours_key", "parallel")],
    "graph-no-id": [("reconcile", "approval")],
    "subgraph": [("plain", "approval")],
    "sub-agent": [("reconcile", "approval"), ("plain", "single")],
    "tool-node": [("reconcile", "approval"), ("plain", "single")],
    "subgraph-no-id": [("reconcile", "single")],
    "tool-node-sync": [("reconcile", "single")],
    "guarded": [("plain", "approval"), ("reconcile", "parallel"), ("honours_key", "single")],
    "guarded-sync": [("reconcile", "approval"), ("plain", "single")],
    "deepagents": [("reconcile", "approval"), ("plain", "single")],
    "no-ledger": [("reconcile", "single")],
}
Rows = Iterator[tuple[str, list[Trial]]]


def their_rows(host: Host, service: Service, seed: int) -> Rows:
    for kind in ("plain", "honours_key"):
        each = [Scenario(host, kind, shape) for shape in get_args(Shape)]
        yield f"{kind}: boundaries", [t for s in each for t in at_boundaries(s, service)]
        yield f"{kind}: random", [t for s in each for t in at_random(s, service, 8, seed)]
        yield f"{kind}: racing", [t for s in each for t in racing(s, service, 4, seed)]


def rows(host: Host, service: Service, seed: int, postgres: str | None) -> Rows:
    if host not in SWEPT:
        yield from their_rows(host, service, seed)
        return
    swept = [Scenario(host, *pair, postgres) for pair in SWEPT[host]]
    yield "boundaries", [t for s in swept for t in at_boundaries(s, service)]
    if host not in OURS:
        return
    each = [Scenario(host, *pair, postgres) for pair in product(get_args(Kind), get_args(Shape))]
    yield "random", [t for s in each for t in at_random(s, service, 4, seed)]
    yield "racing", [t for s in each for t in racing(s, service, 2, seed)]
    small = [s for s in each if s.shape != "parallel"]
    yield "frozen in a write", [t for s in small for t in frozen_in_a_write(s, service)]
    one = Scenario(host, "reconcile", "single", postgres)
    if host not in ("job", "forked"):
        yield "frozen", at_boundaries(one, service, "freeze")
    for what in ("full", "locked") if host in ("facade", "graph") and not postgres else ():
        yield what, at_boundaries(one, service, what)


def report(host: Host, name: str, trials: list[Trial], service: Service) -> Counter[str]:
    findings = run_all(trials, service)
    total = sum((finding.counts for finding in findings), Counter[str]())
    print(f"| {host} | {name} |", " | ".join(f"{total[c]:d}" for c in COLUMNS), "|", flush=True)
    for finding in findings if host in OURS else ():
        if finding.failures:
            print(finding, file=sys.stderr)
    return total


def slowest_takeover(service: Service) -> float:
    names = undisturbed(Scenario("facade", "reconcile", "single"), service).boundaries
    ends = (": started", "effect #1", ": done")
    places = [name for name in names if name.startswith("after") and name.endswith(ends)]
    return max(takeover(service, Fault(at=at)) for at in places)


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("hosts", nargs="*", metavar="HOST", help=", ".join(get_args(Host)))
    parser.add_argument("--postgres", action="store_true", help="start a server, and store there")
    parser.add_argument("--every", type=int, default=1, help="run only every Nth trial")
    parser.add_argument("--seed", type=int, default=0, help="for random times, and which Nth")
    given = parser.parse_args()
    possible = OURS if given.postgres else get_args(Host)
    if unknown := set(given.hosts) - set(possible):
        parser.error(f"{min(unknown)!r} is not one of {', '.join(possible)}")
    if "dbos" in given.hosts:
        if not find_spec("dbos"):
            parser.error("dbos is not installed. Run `pip install -r benchmarks/requirements.txt`.")
        preload("benchmarks.crash.dbos_host")
    print("| host | faults |", " | ".join(COLUMNS), "|\n|---|---|" + "--:|" * len(COLUMNS))
    sound, hosts = True, given.hosts or [host for host in possible if host != "dbos"]
    with Service() as service, ExitStack() as stack:
        postgres = stack.enter_context(Servers("postgres")).postgres if given.postgres else None
        for host in hosts:
            for name, trials in rows(host, service, given.seed, postgres):
                total = report(host, name, trials[given.seed % given.every :: given.every], service)
                sound &= host not in OURS or not any(total[failure] for failure in FAILURES)
                sound &= host != "no-ledger" or given.every > 1 or total["duplicated"] > 0
        if "facade" in hosts and not postgres:
            slowest = slowest_takeover(service)
            print(f"\nA dead holder's task was answered within {slowest:.1f} s of its death.")
            sound &= slowest < TAKEOVER_SECONDS
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
