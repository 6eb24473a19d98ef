"""Which trials to run. Each plan starts from an undisturbed run of its scenario."""

import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

from benchmarks.crash.child import Ending
from benchmarks.crash.faults import Fault
from benchmarks.crash.scenario import Scenario
from benchmarks.crash.service import Service
from benchmarks.crash.trials import Finding, Trial, run_trial

AT_ONCE = 4  # a trial mostly waits for a lease to lapse


def run_all(trials: Sequence[Trial], service: Service) -> list[Finding]:
    # A `tool_node`'s guard has no name, so its `recover` would take up another trial's tasks.
    alone = any(t.scenario.postgres and t.scenario.host.startswith("tool-node") for t in trials)
    # DBOS waits for no lease. Its trials would slow each other, and random kills would come early.
    alone |= any(t.scenario.host == "dbos" for t in trials)
    with ThreadPoolExecutor(1 if alone else AT_ONCE) as pool:
        return list(pool.map(partial(run_trial, service=service), trials))


@cache
def undisturbed(scenario: Scenario, service: Service) -> Ending:
    finding = run_trial(Trial(scenario), service)
    assert finding.endings[0].how == "answered", str(finding)
    return finding.endings[0]


def at_boundaries(
    scenario: Scenario, service: Service, what: Any = "kill", only: tuple[str, ...] = ("",)
) -> list[Trial]:
    """A fault at each boundary, or at those whose names hold one of the words in `only`."""
    return [
        Trial(scenario, (Fault(what, name),))
        for name in undisturbed(scenario, service).boundaries
        if any(word in name for word in only)
    ]


def frozen_in_a_write(scenario: Scenario, service: Service) -> list[Trial]:
    """Frozen inside the tool, on either side of each effect, and then continued or killed."""
    return [
        Trial(scenario, (Fault("freeze", name, wakes=wakes),))
        for name in undisturbed(scenario, service).boundaries
        if "effect" in name
        for wakes in (True, False)
    ]


def at_random(scenario: Scenario, service: Service, count: int, seed: int) -> list[Trial]:
    """Three kills in a row, so that recovery is killed too. Every other trial has a slow disk."""
    rng, seconds = random.Random(f"{seed} {scenario}"), undisturbed(scenario, service).seconds

    def faults(lag: float) -> tuple[Fault, ...]:
        longest = (seconds + 10 * lag, seconds / 2, seconds / 2)
        return tuple(Fault(after=rng.uniform(0, most), lag=lag) for most in longest)

    return [Trial(scenario, faults(0.01 * (number % 2))) for number in range(count)]


def racing(scenario: Scenario, service: Service, count: int, seed: int) -> list[Trial]:
    """One kill before the last effect is recorded, and then three processes resume at once."""
    rng, names = random.Random(f"{seed} {scenario}"), undisturbed(scenario, service).boundaries
    last = max(number for number, name in enumerate(names) if "after effect" in name)
    return [
        Trial(scenario, (Fault(at=at),), racers=3) for at in rng.choices(names[: last + 1], k=count)
    ]
