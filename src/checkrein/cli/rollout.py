"""The command that says whether to widen a release, hold it or roll it back."""

from dataclasses import asdict
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from checkrein.cli import options as flag
from checkrein.cli.console import note, say, say_json, say_table
from checkrein.errors import UsageError

if TYPE_CHECKING:
    from checkrein.evals.rollout import Window

_EXIT = {"widen": 0, "hold": 1, "roll back": 3}
_HEADER = (
    "window",
    "release",
    "from",
    "tasks",
    "success",
    "95%",
    "asks",
    "p95",
    "cost",
    "failures",
)


def rollout(
    release: Annotated[str, Argument(metavar="RELEASE", help="The `release` of an Agent.")],
    gate: Annotated[Path, Option(metavar="FILE", help="Thresholds, as for eval.")],
    storage: flag.Location = None,
    previous: Annotated[
        str | None, Option(metavar="RELEASE", help="To compare with; by default the one before.")
    ] = None,
    hours: Annotated[float, Option(min=0.25, max=8784, help="The length of a window.")] = 24,
    windows: Annotated[int, Option(min=1, help="How many in a row must meet the gate.")] = 3,
    min_tasks: Annotated[int, Option(min=1, help="The fewest tasks in a window.")] = 30,
    tenant: Annotated[str | None, Option(help="Only this tenant's tasks.")] = None,
    as_json: flag.AsJson = False,
) -> None:
    """Judge a release by its tasks. Exits with 0 to widen, 1 to hold and 3 to roll back."""
    from checkrein.evals import Gate, judge_release

    if hours % 0.25:
        raise UsageError(f"--hours is a multiple of 0.25, not {hours:g}.")
    thresholds = Gate.read(gate)
    with flag.open_storage(storage) as stored:
        found = judge_release(
            stored,
            release,
            thresholds,
            previous=previous,
            window=timedelta(hours=hours),
            windows=windows,
            min_tasks=min_tasks,
            tenant=... if tenant is None else tenant,
        )
    if as_json:
        say_json(asdict(found))
    else:
        rows = [*enumerate(found.windows, 1), ("all", found.overall), ("before", found.previous)]
        say_table(_HEADER, [[label, *_cells(each)] for label, each in rows if each])
        say("\n".join([f"\n{found.decision.capitalize()}.", *found.reasons]))
        if found.unchecked:
            note(f"Only an evaluation can check {' and '.join(found.unchecked)}.")
    raise typer.Exit(_EXIT[found.decision])


def _cells(window: "Window") -> list[object]:
    began = f"{datetime.fromtimestamp(window.since):%Y-%m-%d %H:%M}"
    cells: list[object] = [window.release or "(none)", began, window.tasks]
    if not (score := window.score) or not score.interval:
        return [*cells, *"-" * 6]
    return [
        *cells,
        f"{score.success:.1%}",
        "{:.0%} to {:.0%}".format(*score.interval),
        f"{score.ask_rate:.0%}",
        f"{score.p95_seconds:.1f} s",
        f"${score.cost:.4f}",
        ", ".join(f"{layer} {count}" for layer, count in score.causes.items()) or "-",
    ]
