"""Runs every case on every candidate several times, and applies the gate to the scores."""

import secrets
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing
from os import PathLike
from pathlib import Path
from typing import Any

from checkrein.agent import Agent
from checkrein.errors import UsageError, suggestion
from checkrein.evals.casefiles import read_cases, with_ids
from checkrein.evals.cases import Case
from checkrein.evals.files import Place
from checkrein.evals.folder import REPORT, TRACES, Folder
from checkrein.evals.gate import MAX_TRIALS, Gate
from checkrein.evals.report import Report
from checkrein.evals.scores import Sample, sample_of, score
from checkrein.evals.trial import run_trial
from checkrein.guard.recovery import DepsFor
from checkrein.runtime.digests import digest
from checkrein.state.budget import Stop
from checkrein.storage import Storage

TRIALS = 3
Key = tuple[str, str, int]  # candidate, case, trial
File = str | PathLike[str]


def evaluate(
    agents: Agent[Any] | Mapping[str, Agent[Any]],
    cases: File | Iterable[Case],
    *,
    gate: Gate | File | None = None,
    trials: int | None = None,
    concurrency: int | None = None,
    real_writes: bool = False,
    out: File | None = None,
    fresh: bool = False,
    progress: Callable[[int, int], object] | None = None,
    deps: Any = None,
    deps_for: DepsFor | None = None,
) -> Report:
    """Run each case several times on each agent, and apply the gate to the scores.

    Args:
        agents: One agent, or several by name.
        cases: Cases, or the path of a case file.
        gate: A gate, or the path of one. By default, every trial must pass.
        trials: Runs of each case. By default, the gate's number, or else 3.
        concurrency: Trials at once. By default 4, or 1 on the embedded model.
        real_writes: Carry out writes. Otherwise they are shadowed.
        out: A folder for the samples, traces and report. An interrupted evaluation there goes on.
            It gets `plan.json`, the redacted `samples.jsonl`, `trials.db` and `report.json`. An
            earlier evaluation is moved to `earlier/`.
        fresh: Start again, even if `out` holds an interrupted evaluation.
        progress: Is called with the number of finished trials and the total.
        deps: The tools' dependencies.
        deps_for: A function from a case's principal to its `deps`, called for each trial.
    """
    agents = {"agent": agents} if isinstance(agents, Agent) else dict(agents)
    cases = read_cases(cases) if isinstance(cases, str | PathLike) else with_ids(cases)
    gate = Gate.read(gate) if isinstance(gate, str | PathLike) else gate or Gate(min_success=1)
    trials = _trials(trials, gate)
    _check(agents, cases)
    workers = _workers(concurrency, agents)
    plan = _plan(agents, cases, gate, trials, real_writes)
    folder = None if out is None else Folder(Path(out).expanduser())
    keys = [(name, case.id, n) for n in range(1, trials + 1) for case in cases for name in agents]
    with ExitStack() as stack:
        if folder:
            stack.enter_context(folder.held(plan, fresh))
        storage = Storage(folder.path / TRACES if folder else None)
        kept = filter(_stands, folder.samples() if folder else ())
        done = {(sample.candidate, sample.case, sample.trial): sample for sample in kept}
        tell = progress or (lambda *_: None)
        tell(len(done), len(keys))
        waiting = [key for key in keys if key not in done]
        running = _run(
            waiting, agents, cases, storage, real_writes, workers, deps_for or (lambda _: deps)
        )
        for sample in stack.enter_context(closing(running)):
            if folder:
                folder.add(sample)
            done[sample.candidate, sample.case, sample.trial] = sample
            tell(len(done), len(keys))
        samples = [done[n, c.id, t + 1] for n in agents for c in cases for t in range(trials)]
        scores = {name: score([s for s in samples if s.candidate == name]) for name in agents}
        report = Report(
            verdict=gate.choose(scores),
            scores=scores,
            samples=samples,
            gate=gate,
            plan=plan,
            storage=storage,
        )
        if folder:
            folder.write(REPORT, report.to_json())
        return report


def _stands(sample: Sample) -> bool:
    """Whether to keep a stored sample. After a model error with no violation, it runs again."""
    return sample.stop != Stop.model_error or bool(sample.violations)


def _run(
    keys: Sequence[Key],
    agents: Mapping[str, Agent[Any]],
    cases: Sequence[Case],
    storage: Storage,
    real_writes: bool,
    workers: int,
    deps_for: DepsFor,
) -> Generator[Sample, None, None]:
    by_id, cancel = {case.id: case for case in cases}, Future[None]()

    def run(name: str, case: str, number: int) -> Sample:
        # With real writes the thread id is fixed, so that a trial finds its ledger after a crash.
        thread = digest([name, case, number])[:12] if real_writes else secrets.token_hex(6)
        trial = run_trial(
            agents[name]._config, by_id[case], storage, thread, real_writes, cancel, deps_for
        )
        return sample_of(trial, name, number)

    for agent in agents.values() if keys else ():
        agent._config.load_model()
    pool = ThreadPoolExecutor(workers)
    try:
        for future in as_completed([pool.submit(run, *key) for key in keys]):
            yield future.result()
    finally:
        cancel.set_result(None)
        pool.shutdown(cancel_futures=True)


def _trials(asked: int | None, gate: Gate) -> int:
    if asked is not None and gate.trials not in (None, asked):
        raise UsageError(f"The gate fixes trials at {gate.trials}, not {asked}. Leave trials out.")
    if asked is not None and not 1 <= asked <= MAX_TRIALS:
        raise UsageError(f"trials is from 1 to {MAX_TRIALS}, not {asked}.")
    return asked or gate.trials or TRIALS


def _workers(asked: int | None, agents: Mapping[str, Agent[Any]]) -> int:
    if asked is not None and asked < 1:
        raise UsageError(f"concurrency is 1 or more, not {asked}.")
    # The embedded model answers one request at a time, and a queue would count as latency.
    embedded = any(
        "local" in a._config.guard.snapshot["model"]["provider"] for a in agents.values()
    )
    return asked or (1 if embedded else 4)


def _check(agents: Mapping[str, Agent[Any]], cases: Sequence[Case]) -> None:
    """Refuse unknown tools. A check on a misspelt tool would always pass, or always fail."""
    if not agents or not cases:
        raise UsageError("An evaluation needs at least one agent and one case.")
    toolboxes = [agent._config.toolbox for agent in agents.values()]
    contracts = [contract for toolbox in toolboxes for contract in toolbox.with_sub_agents.values()]
    contracts += [contract.fallback for contract in contracts if contract.fallback]
    effects = {contract.name: contract.effect for contract in contracts}
    for case in cases:
        for tool, place in _named_tools(case):
            if tool not in effects:
                problem = f"no candidate has a tool {tool[:64]!r}. {suggestion(tool, effects)}"
                raise case.error(problem, place)
        for index, fault in enumerate(case.faults):
            if fault.kind == "unknown_outcome" and effects[fault.tool] != "write":
                problem = f"{fault.tool} only reads, and unknown_outcome is for a write"
                raise case.error(problem, ("faults", index, "kind"))


def _named_tools(case: Case) -> Iterator[tuple[str, Place]]:
    """Each tool that the case expects to exist, and the field that names it."""
    expect = case.expect
    calls = [None if call.error == "unknown_tool" else call.tool for call in expect.calls]
    lists: dict[Place, Any] = {
        ("faults",): [fault.tool for fault in case.faults],
        ("expect", "calls"): calls,
        ("expect", "allowed_tools"): expect.allowed_tools,
        ("expect", "forbidden_tools"): expect.forbidden_tools,
        ("expect", "cites"): expect.cites,
        ("human", "writes"): case.human and [call.tool for call in case.human.writes or ()],
    }
    for place, names in lists.items():
        yield from ((name, (*place, i)) for i, name in enumerate(names or ()) if name)


def _hashed(case: Case) -> dict[str, Any]:
    """The fields to hash. An empty `results` is left out, so that folders of 0.1.0 still match."""
    return case.model_dump(exclude=None if case.results else {"results"})


def _plan(
    agents: Mapping[str, Agent[Any]],
    cases: Sequence[Case],
    gate: Gate,
    trials: int,
    real_writes: bool,
) -> dict[str, Any]:
    return {
        "gate": {"sha256": gate.hash, **gate.model_dump(exclude_none=True)},
        "cases": {"count": len(cases), "hash": digest([*map(_hashed, cases)])},
        "trials": trials,
        "real_writes": real_writes,
        "candidates": {name: agent._config.guard.snapshot for name, agent in agents.items()},
    }
