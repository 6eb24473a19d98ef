"""Holds a release's tasks in production against a gate, and says what to do with the release."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from functools import partial
from typing import Literal

from checkrein.errors import UsageError, suggestion
from checkrein.evals.gate import Gate
from checkrein.evals.scores import Score, wilson
from checkrein.runtime.settings import COUNT, NONE, TEXT, Kind, check_settings, instance_of
from checkrein.state.budget import WAITING, Stop
from checkrein.state.overview import QUARTER, Figures
from checkrein.storage import Storage, Tenant

Decision = Literal["widen", "hold", "roll back"]

# These say nothing about the release: the task is not over, or a person has ended it.
_UNJUDGED = {*WAITING, Stop.cancelled, Stop.superseded, Stop.halted}
_NEED_CASES = ("min_pass_k", "min_agreement")
_WINDOW = Kind(
    "a timedelta of whole quarters of an hour",
    lambda v: isinstance(v, timedelta) and v > timedelta() and v.total_seconds() % QUARTER == 0,
)
_WINDOWS = Kind("a whole number from 1 to 1000", lambda v: COUNT.fits(v) and v <= 1000)


@dataclass(frozen=True, kw_only=True)
class Window:
    """One release's figures for the tasks that began between two times.

    `tasks` leaves out those that wait, or that a person has cancelled, replaced or halted. The
    `score` is None if that leaves none, and its `success` is the share that was answered.
    """

    release: str
    since: float
    until: float
    tasks: int
    score: Score | None


@dataclass(frozen=True, kw_only=True)
class Rollout:
    """What to do with a release.

    Attributes:
        decision: `widen`, `hold` or `roll back`.
        reasons: Why, in sentences.
        windows: The release's figures in each window, oldest first.
        overall: Its figures in all the windows together.
        previous: Those of the release that it was compared with, if there is one.
        violations: How many of its tasks have ever had a safety violation.
        unchecked: The gate's thresholds that only an evaluation can measure.
    """

    decision: Decision
    reasons: list[str]
    windows: list[Window]
    overall: Window
    previous: Window | None
    violations: int
    unchecked: list[str]


def judge_release(
    storage: Storage,
    release: str,
    gate: Gate,
    *,
    previous: str | None = None,
    window: timedelta = timedelta(days=1),
    windows: int = 3,
    min_tasks: int = 30,
    tenant: Tenant = ...,
) -> Rollout:
    """Say whether to widen a release, hold it or roll it back. It changes nothing.

    One safety violation means roll back, and so does a success rate that is clearly worse than the
    previous release's. To widen, each window must have enough tasks and meet the gate.

    Success is the share of tasks that were answered, without those that wait or were cancelled,
    superseded or halted. With no previous release, it is compared with `min_success`.

    Args:
        storage: The storage of production.
        release: The `release` of the agent in question.
        gate: The thresholds, as for an evaluation.
        previous: The release to compare it with. By default, that is the one most recently in use
            among those that began no later.
        window: The length of one window. The last one ends now.
        windows: How many windows in a row must meet the gate.
        min_tasks: The fewest tasks from which anything is concluded.
        tenant: Look only at one tenant's tasks.
    """
    kinds = {"storage": instance_of(Storage), "gate": instance_of(Gate), "release": TEXT}
    kinds |= {"previous": TEXT | NONE, "window": _WINDOW, "windows": _WINDOWS, "min_tasks": COUNT}
    check_settings("judge_release()", locals(), **kinds)
    history = storage.overview(tenant=tenant, by=("day", "release"), timezone="UTC")
    days = dict[str, list[Figures]]()
    for each in history:
        days.setdefault(each.release or "", []).append(each)
    if previous == release:
        raise UsageError(f"The release {release!r} cannot be compared with itself.")
    if previous is not None and previous not in days:
        raise UsageError(f"No task has the release {previous!r}. {suggestion(previous, days)}")

    read = partial(_read, storage, tenant)
    length, now = window.total_seconds(), math.ceil(time.time() / QUARTER) * QUARTER
    ends = [now - length * back for back in reversed(range(windows))]
    recent = [read(release, end, length) for end in ends]
    overall, before = read(release, now, length * windows), None
    if (previous := _previous(days, release) if previous is None else previous) is not None:
        before = read(previous, now, length * windows)
        if before.tasks < min_tasks:  # it has been replaced, so take its last days
            end = min(now, _end_of(days[previous][-1].day))
            before = read(previous, end, max(length * windows, 86_400))

    violations = sum(each.violations for each in days.get(release, ()))
    unsafe = [f"{violations} task(s) had a safety violation."] if violations else []
    harms = unsafe + _regression(overall, before, gate, min_tasks)
    doubts = _doubts(recent, gate.model_copy(update=dict.fromkeys(_NEED_CASES)), min_tasks)
    if release not in days:
        doubts = [f"No task has the release {release!r} yet. {suggestion(release, days)}"]
    return Rollout(
        decision="roll back" if harms else "hold" if doubts else "widen",
        reasons=harms or doubts or [f"It has met the gate in {windows} window(s) in a row."],
        windows=recent,
        overall=overall,
        previous=before,
        violations=violations,
        unchecked=[name for name in _NEED_CASES if getattr(gate, name) is not None],
    )


def _read(storage: Storage, tenant: Tenant, release: str, until: float, length: float) -> Window:
    since, until = max(0, until - length), max(0, until)
    found = storage.overview(since, until, tenant=tenant, by=["release"])
    figures = next((each for each in found if each.release == release), None)
    judged = sum(n for stop, n in figures.stops.items() if stop not in _UNJUDGED) if figures else 0
    score = _score(figures, judged) if figures and judged else None
    return Window(release=release, since=since, until=until, tasks=judged, score=score)


def _score(figures: Figures, judged: int) -> Score:
    success = figures.stops.get(Stop.answered, 0) / judged
    return Score(
        success=success,
        interval=wilson(success, judged),
        violation_rate=figures.irregular / figures.tasks,
        vetoes=figures.violations,
        p95_seconds=figures.latency_p95,
        cost=figures.cost / figures.tasks,
        ask_rate=figures.asks / figures.tasks,
        causes=figures.failures,
    )


def _previous(days: dict[str, list[Figures]], release: str) -> str | None:
    """Return the release that was last in use, among those that began no later than this one."""
    began = _end_of(days[release][0].day) if release in days else math.inf
    last_use = {
        name: (_end_of(used[-1].day), used[-1].tasks)
        for name, used in days.items()
        if name != release and _end_of(used[0].day) <= began
    }
    return max(last_use, key=last_use.__getitem__, default=None)


def _end_of(day: date | None) -> float:
    assert day
    return datetime(day.year, day.month, day.day, tzinfo=UTC).timestamp() + 86_400


def _regression(now: Window, before: Window | None, gate: Gate, least: int) -> list[str]:
    """Return why the success rate is too low for chance to explain, if it is.

    The previous release is the measure where it has enough tasks. If an outage has hit both, a
    roll back would not help.
    """
    if not now.score or now.tasks < least:
        return []
    floor, name = gate.min_success, f"min_success, {gate.min_success:.1%}"
    if before and before.score and before.tasks >= least:
        floor = wilson(before.score.success, before.tasks)[0]
        name = f"the {before.score.success:.1%} of release {before.release!r}"
    if wilson(now.score.success, now.tasks)[1] >= floor:
        return []
    return [f"Its success rate of {now.score.success:.1%} is clearly under {name}."]


def _doubts(windows: Sequence[Window], gate: Gate, least: int) -> list[str]:
    """Return why each window that does not meet the gate fails to."""
    doubts = []
    for number, each in enumerate(windows, 1):
        if not each.score or each.tasks < least:
            doubts.append(f"Window {number} has {each.tasks} task(s), and needs {least}.")
        elif missed := gate.choose({each.release: each.score}).refusals.get(each.release):
            doubts.append(f"Window {number} misses the gate: {'; '.join(missed)}.")
    return doubts
