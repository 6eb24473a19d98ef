"""Commands that evaluate agents and gather cases."""

import hashlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from checkrein.cli import options as flag
from checkrein.cli.console import note, output_diverted, say, say_json
from checkrein.cli.show import chosen_tasks
from checkrein.errors import UsageError

if TYPE_CHECKING:
    from checkrein.agent import Agent

Agents = Annotated[
    list[str] | None,
    Option("--agent", metavar="FILE.py:NAME", help="A candidate. Repeat it to compare several."),
]
Models = Annotated[
    list[str] | None,
    Option("--model", envvar="CHECKREIN_MODEL", help="In place of the agent's own. Repeatable."),
]


def evaluate(
    cases: Annotated[Path, Argument(metavar="CASES", help="A YAML, JSON Lines or CSV file.")],
    agent: Agents = None,
    model: Models = None,
    deps: flag.Deps = None,
    docs: flag.Docs = None,
    embeddings: flag.Embeddings = None,
    gate: Annotated[
        Path | None, Option(metavar="FILE", help="Thresholds. With none, every trial must pass.")
    ] = None,
    trials: Annotated[int | None, Option(help="Runs of each case; by default 3.")] = None,
    concurrency: Annotated[int | None, Option(help="Trials at once; by default 4.")] = None,
    only: Annotated[list[str] | None, Option(metavar="ID", help="Run just this case.")] = None,
    real_writes: Annotated[
        bool, Option("--real-writes", help="Carry out writes, which are otherwise shadowed.")
    ] = False,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="For the samples, traces and report.")
    ] = None,
    fresh: Annotated[bool, Option("--fresh", help="Do not resume an interrupted run.")] = False,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Also write JUnit XML.")] = None,
    as_json: flag.AsJson = False,
) -> None:
    """Run cases against agents. Exits with 0 if a candidate passes the gate, and 1 if none does."""
    from checkrein import evals
    from checkrein.cli.agents import import_deps
    from checkrein.errors import suggestion

    chosen, thresholds = evals.read_cases(cases), evals.Gate.read(gate) if gate else None
    for unknown in sorted(set(only or ()) - set(ids := [case.id for case in chosen])):
        raise UsageError(f"{cases} has no case {unknown!r}. {suggestion(unknown, ids[:200])}")
    out = out or _default_folder(cases)
    with output_diverted(as_json):
        candidates = _candidates(agent or (), model or (), docs, embeddings)
        with _progress() as progress:
            report = evals.evaluate(
                candidates,
                [case for case in chosen if not only or case.id in only],
                deps_for=import_deps(deps),
                gate=thresholds,
                trials=trials,
                concurrency=concurrency,
                real_writes=real_writes,
                out=out,
                fresh=fresh,
                progress=progress,
            )
    report.storage.close()
    if as_json:
        say_json({**report.to_json(), "out": str(out)})
    else:
        say(str(report))
    note(f"The samples and report are in {out}.")
    note(f"To see a trial: checkrein show THREAD --storage {out / 'trials.db'}")
    if junit:
        _write(junit, report.to_junit())
    raise typer.Exit(0 if report.passed else 1)


def _candidates(
    references: Sequence[str], models: Sequence[str], docs: Path | None, embeddings: str | None
) -> "dict[str, Agent[Any]]":
    from checkrein.cli.agents import build_agent

    if not references and not docs:
        raise UsageError("Say what to evaluate: --agent FILE.py:NAME, or --docs DIR.")
    return {
        " on ".join(filter(None, [reference or str(docs), model])): build_agent(
            flag.AgentFlags(docs, embeddings, reference, model=model, storage=":memory:")
        )
        for reference in references or [""]
        for model in models or [""]
    }


def _default_folder(cases: Path) -> Path:
    mark = hashlib.sha256(bytes(cases.resolve())).hexdigest()[:8]
    return flag.default_location().parent / "evals" / f"{cases.stem}-{mark}"


@contextmanager
def _progress() -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal, and a line for each tenth of the trials in a log."""
    from rich import progress as bars
    from rich.console import Console

    columns = (bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeRemainingColumn())
    bar = bars.Progress(
        "trials", *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    )

    def show(done: int, total: int) -> None:
        if not bar.tasks:
            if done:
                note(f"Resuming: {done} of {total} trials are done. --fresh starts again.")
            bar.add_task("", total=total, completed=done)
            if sys.stderr.isatty():
                bar.start()
            return
        bar.update(bar.task_ids[0], completed=done)
        if not bar.live.is_started and done * 10 // total > (done - 1) * 10 // total:
            note(f"{done}/{total} trials")

    try:
        yield show
    except KeyboardInterrupt:
        note("Interrupted. The same command goes on from here.", "yellow")
        raise
    finally:
        bar.live.stop()


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}.") from None


def add_case(
    thread: flag.Thread,
    cases: Annotated[
        Path | None,
        Argument(metavar="CASES", help="A YAML or JSON Lines file. With none, it is printed."),
    ] = None,
    task: Annotated[str, Option(metavar="N|ID|last", help="Which task, counted from 1.")] = "last",
    name: Annotated[str | None, Option("--id", help="What to call the case.")] = None,
    storage: flag.Location = None,
) -> None:
    """Turn a stored run into an evaluation case."""
    from checkrein.evals.capture import MASK, append_case, as_yaml, case_from_run

    with flag.open_storage(storage) as opened:
        tasks = opened.tasks(thread)
        [chosen] = chosen_tasks(tasks, task)
        traces = [opened.trace(each.id) for each in tasks[: tasks.index(chosen) + 1]]
    case = case_from_run(traces) | ({"id": name} if name else {})
    if cases:
        append_case(cases, case)
        note(f"Added {case['id']} to {cases}. It expects what happened: correct what was wrong.")
    else:
        say(as_yaml(case), end="")
    if MASK in str([case["task"], case.get("before"), case.get("principal")]):
        note("Part of its task or principal is redacted. Put made-up values there.", "yellow")
