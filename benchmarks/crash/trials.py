"""One trial: faults, then recovery, then the world's count against the ledger's."""

import secrets
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, get_args

from benchmarks.crash.child import Child, Ending, fresh
from benchmarks.crash.faults import Fault
from benchmarks.crash.hosts import HOSTS, Facade
from benchmarks.crash.master import Master, over_http
from benchmarks.crash.scenario import LEASE, REJECTED, Job, Scenario
from benchmarks.crash.service import Client, Service
from checkrein import CheckreinError, Storage
from checkrein.evals import replay
from checkrein.state.actions import Status

FAILURES = (
    *("duplicated", "unrecorded", "stuck", "lost", "unapproved"),
    *("forgotten", "asked_again", "diverged"),
)


@dataclass(frozen=True)
class Trial:
    scenario: Scenario
    faults: tuple[Fault, ...] = ()  # one process for each, in turn
    racers: int = 1  # processes that then resume at the same moment
    lease: float | None = LEASE


@dataclass
class Finding:
    trial: Trial
    counts: Counter[str] = field(default_factory=Counter)
    endings: list[Ending] = field(default_factory=list)
    unrecorded: set[str] = field(default_factory=set)  # keys of effects
    forgotten: set[str] = field(default_factory=set)  # ids of actions that a person was to decide
    decided: dict[str, int] = field(default_factory=dict)  # by order: the notes made until then
    divergences: list[str] = field(default_factory=list)

    @property
    def failures(self) -> dict[str, int]:
        return {name: self.counts[name] for name in FAILURES if self.counts[name]}

    def __str__(self) -> str:
        endings = [f"{e.how} {e.detail[-700:] * (e.how != 'answered')}" for e in self.endings]
        return "\n  ".join([f"{self.failures} in {self.trial}", *endings, *self.divergences])


def run_trial(trial: Trial, service: Service) -> Finding:
    finding = Finding(trial)
    with _job(trial, service) as job, _children(job, finding) as child:
        for fault in trial.faults:
            _strike(child, fault, job, finding)
            _audit(job, service, finding, ("started", "unknown", "done"))
        if trial.racers > 1:
            racers = [child() for _ in range(trial.racers)]
            finding.endings += [racer.end() for racer in [racer.go() for racer in racers]]
            _audit(job, service, finding, ("started", "unknown", "done"))
        # Also after a race or a thaw: the loser must not have spoilt the thread.
        finding.endings.append(last := child().go().end())
        _audit(job, service, finding, ("done",))
    done = Counter(effect.order for effect in service.effects[job.world.book])
    notes, hows = service.notes[job.world.book], [ending.how for ending in finding.endings]
    asks, again = trial.scenario.shape == "approval", _asked_again(finding, notes)
    finding.counts.update(
        trials=1,
        kills=hows.count("killed"),
        effects=done.total(),
        duplicated=done.total() - len(done),
        unrecorded=len(finding.unrecorded),
        stuck=last.how != "answered" or "stuck" in hows,
        lost=len(trial.scenario.wanted - done.keys()),
        unapproved=sum(asks and f"approved {order}" not in notes for order in done),
        decisions=len(finding.decided),
        forgotten=len(finding.forgotten),
        asked_again=again * trial.scenario.keeps_replies,
        asked_reworded=bool(again) and not trial.scenario.keeps_replies,
        diverged=len(finding.divergences),
        operator="operator" in notes,
        warned=any(note.startswith("warned") for note in notes),
        held="held" in hows,
        storage_errors=hows.count("storage"),
    )
    return finding


def _asked_again(finding: Finding, notes: list[str]) -> int:
    """Count the questions that came after a stored decision, and the decisions beyond the first."""
    later = sum(f"asked {order}" in notes[since:] for order, since in finding.decided.items())
    decisions = (note for note in notes if note.startswith(("stored approved", "stored rejected")))
    stored = sum(f"warned {note.split()[-1]}" not in notes for note in decisions)
    asks = finding.trial.scenario.shape == "approval"
    return later + asks * max(0, stored - len(finding.trial.scenario.orders))


def takeover(service: Service, fault: Fault) -> float:
    """Seconds from a holder's death to its successor's answer, under the product's own lease."""
    with _job(Trial(Scenario("facade", "reconcile", "single"), lease=None), service) as job:
        successor = fresh(job)
        holder = fresh(job).go(fault).end()
        ending = successor.go().end()
    assert (holder.how, ending.how) == ("killed", "answered"), (holder, ending)
    assert ending.busy and len(service.effects[job.world.book]) == 1, ending
    return ending.seconds


@contextmanager
def _job(trial: Trial, service: Service) -> Iterator[Job]:
    with ExitStack() as stack:
        storage = trial.scenario.postgres
        storage = storage or str(
            Path(stack.enter_context(tempfile.TemporaryDirectory()), "runs.db")
        )
        job = Job(trial.scenario, storage, Client(service.port, secrets.token_hex(8)), trial.lease)
        yield stack.enter_context(over_http(job)) if trial.scenario.host == "forked" else job


@contextmanager
def _children(job: Job, finding: Finding) -> Iterator[Callable[[], Child]]:
    if job.scenario.host != "forked":
        yield partial(fresh, job)
        return
    master = Master(job)
    try:
        yield master.fork
    finally:
        finding.endings.append(master.end())


def _strike(child: Callable[[], Child], fault: Fault, job: Job, finding: Finding) -> None:
    victim = child().go(fault)
    lapse = job.lease if job.lease and job.scenario.has_ledger else 0
    if fault.after is not None:
        victim.kill_after(fault.after)
    if fault.what == "freeze" and victim.await_freeze():
        try:
            time.sleep(lapse)
            finding.endings.append(child().go().end())
        finally:
            victim.thaw(fault.wakes)
    finding.endings.append(victim.end())
    time.sleep(lapse)  # so that the next fault falls in the work, not in the wait


def _audit(job: Job, service: Service, finding: Finding, statuses: tuple[str, ...]) -> None:
    """The ledger must hold each effect in one of these states, and the thread must replay."""
    if not job.scenario.has_ledger:
        return
    is_own = job.scenario.replays and job.scenario.host != "no-ledger"
    host: Any = HOSTS[job.scenario.host](job) if is_own else Facade(job)
    with host.storage as storage:
        actions = storage.actions(job.thread)
        known = {action.id for action in actions if action.status in statuses}
        finding.unrecorded |= {effect.key for effect in service.effects[job.world.book]} - known
        if job.scenario.shape == "approval":
            _audit_approvals(storage, job, service, finding, ended=statuses == ("done",))
        if job.scenario.replays and (actions or _has_begun(storage, job.thread)):
            finding.counts["replays"] += 1
            try:
                replay(host.agent, job.thread).check()
            except Exception:
                finding.divergences.append(traceback.format_exc(-1))


def _audit_approvals(
    storage: Storage, job: Job, service: Service, finding: Finding, *, ended: bool
) -> None:
    """Each stored question is in the inbox or decided, and in the end each decision has held.

    No process of the trial is alive. Each told the service what it had committed, so that the
    storage is not the only witness.
    """
    notes, keys = service.notes[job.world.book], {e.key for e in service.effects[job.world.book]}
    told = [note.split()[1:] for note in notes if note.startswith("stored ")]
    stored = storage.actions(job.thread, status=get_args(Status))
    decided = {action.id: action for action in stored if action.decided}
    inbox = set() if ended else {action.id for action in storage.pending()}
    asked = {action.id for action in stored} | {name for _, name in told}
    finding.forgotten |= asked - inbox - decided.keys()
    finding.forgotten |= {name for status, name in told if status != "pending"} - decided.keys()
    for action in decided.values():
        if f"warned {action.id}" in notes:  # that decision rests on the world, and not on the order
            continue
        finding.decided.setdefault(order := action.args["order"], len(notes))
        due = ("rejected", False) if order == REJECTED else ("done", True)
        if ended and (action.status, action.id in keys) != due:
            finding.forgotten.add(action.id)


def _has_begun(storage: Storage, thread: str) -> bool:
    """A process that died before its task's first record has left nothing to replay."""
    try:
        return any(storage.trace(task.id).records for task in storage.tasks(thread))
    except CheckreinError as error:
        if not str(error).startswith(("There is no thread", "There is no task")):
            raise
        return False
