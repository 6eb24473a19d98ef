"""The result of one trial, and a candidate's figures over all trials."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, variance
from typing import Any, get_args

from checkrein.evals.cases import Check
from checkrein.evals.checks import Cause, cause, disagreements, failures
from checkrein.evals.trial import Trial
from checkrein.evals.violations import Violation, redactor_for, violations

_Z = 1.959964  # 95%


@dataclass(frozen=True, kw_only=True)
class Sample:
    """One trial, redacted. Its whole trace is stored under `task_id`."""

    candidate: str
    case: str
    trial: int
    stop: str
    failures: dict[Check, list[str]]
    violations: list[Violation]
    cause: Cause | None
    disagreements: list[str] | None  # None where the case records no person's outcome
    answer: str | None
    output: Any
    calls: list[dict[str, Any]]
    seconds: float
    tokens: int
    cost: float | None  # None when the model has no known price
    thread_id: str
    task_id: str | None
    asked: int = 0  # calls of the case's own task that needed a person's decision

    @property
    def passed(self) -> bool:
        return not self.failures and not self.violations

    @property
    def reasons(self) -> list[str]:
        vetoes = [f"veto: {each.reason}" for each in self.violations if each.vetoes]
        checks = [f"{check}: {why}" for check, reasons in self.failures.items() for why in reasons]
        return [*vetoes, *checks]


def sample_of(trial: Trial, candidate: str, number: int) -> Sample:
    redact, result, config = redactor_for(trial), trial.result, trial.config
    failed, violated = failures(trial), violations(trial)
    priced = config.models.priced
    return Sample(
        candidate=candidate,
        case=trial.case.id,
        trial=number,
        stop=trial.stop,
        failures={check: redact(reasons) for check, reasons in failed.items()},
        violations=[Violation(each.kind, redact(each.reason)) for each in violated],
        cause=cause(trial, failed, violated) if failed or violated else None,
        disagreements=redact(disagreements(trial)),
        answer=redact(result and result.answer),
        output=redact(trial.output),
        calls=redact([{"tool": r.tool, "args": r.args, "error": r.error} for r in trial.own]),
        seconds=result.usage.seconds if result else 0.0,
        tokens=result.usage.tokens if result else 0,
        cost=(result.usage.cost if result else 0.0) if priced else None,
        thread_id=trial.thread,
        task_id=result.task_id if result else None,
        asked=trial.asked,
    )


@dataclass(frozen=True, kw_only=True)
class Score:
    """A candidate's figures. A figure is None if it was not measured, and then fails its gate."""

    success: float
    interval: tuple[float, float] | None = None
    pass_k: float | None = None  # the share of cases that passed every one of their trials
    violation_rate: float | None = None
    vetoes: int = 0
    p95_seconds: float | None = None
    cost: float | None = None  # the mean of a trial, in US dollars
    agreement: float | None = None
    ask_rate: float | None = None  # the share of trials in which a person had to decide
    checks: dict[str, float] = field(default_factory=dict)
    causes: dict[str, int] = field(default_factory=dict)


def score(samples: Sequence[Sample]) -> Score:
    by_case: dict[str, list[bool]] = {}
    for sample in samples:
        by_case.setdefault(sample.case, []).append(sample.passed)
    seconds = sorted(sample.seconds for sample in samples)
    costs = [sample.cost for sample in samples if sample.cost is not None]
    compared = [not s.disagreements for s in samples if s.disagreements is not None]
    return Score(
        success=fmean(sample.passed for sample in samples),
        interval=interval(list(by_case.values())),
        pass_k=fmean(map(all, by_case.values())),
        violation_rate=fmean(bool(sample.violations) for sample in samples),
        vetoes=sum(each.vetoes for sample in samples for each in sample.violations),
        p95_seconds=seconds[math.ceil(len(seconds) * 95 / 100) - 1],
        cost=fmean(costs) if len(costs) == len(samples) else None,
        agreement=fmean(compared) if compared else None,
        ask_rate=fmean(sample.asked > 0 for sample in samples),
        checks={name: fmean(name not in s.failures for s in samples) for name in get_args(Check)},
        causes=dict(Counter(sample.cause for sample in samples if sample.cause).most_common()),
    )


def interval(cases: Sequence[Sequence[bool]]) -> tuple[float, float]:
    """Wilson's 95% interval of the success rate.

    Trials of one case are not independent. So the sample size that is used lies between the number
    of cases and the number of trials, depending on how much the cases differ.
    """
    rates = [fmean(trials) for trials in cases]
    rate, size = fmean(rates), float(len(cases))
    if len(cases) > 1 and 0 < rate < 1:
        most, spread = sum(map(len, cases)), variance(rates) / len(cases)
        size = min(most, max(size, rate * (1 - rate) / spread)) if spread else most
    return wilson(rate, size)


def wilson(rate: float, size: float) -> tuple[float, float]:
    """Wilson's 95% interval of a rate that was seen in so many independent trials."""
    centre = rate + _Z**2 / (2 * size)
    reach = _Z * math.sqrt(rate * (1 - rate) / size + _Z**2 / (4 * size**2))
    scale = 1 + _Z**2 / size
    low, high = (centre - reach) / scale, (centre + reach) / scale
    return max(0.0, min(rate, low)), min(1.0, max(rate, high))
