"""The command that runs a stored thread through today's code."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from checkrein.cli import options as flag
from checkrein.cli.console import note, output_diverted, say, say_json


@flag.with_flags
def replay(
    flags: flag.AgentFlags,
    thread: Annotated[str, typer.Argument(metavar="THREAD", help="A thread id, or a saved .json.")],
    save: Annotated[
        Path | None, typer.Option(metavar="FILE.json", help="Save the run as a case, redacted.")
    ] = None,
    unredacted: Annotated[bool, typer.Option("--unredacted", help="Save it as it is.")] = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail if a pinned version changed, too.")
    ] = False,
    as_json: flag.AsJson = False,
) -> None:
    """Run a stored thread through today's code, with no model, tool or effect.

    Exit status: 0 if it goes as recorded, 1 if it diverges.
    """
    from checkrein.cli.agents import build_agent
    from checkrein.errors import UsageError
    from checkrein.evals import playback
    from checkrein.models.absence import without_model

    if save and not playback.is_file(str(save)):
        raise UsageError(f"A case's name ends in .json, and {save} does not.")
    if unredacted and not save:
        raise UsageError("--unredacted says how a case is saved. Add --save FILE.json.")
    if playback.is_file(thread):
        flags = replace(flags, storage=":memory:")
    else:
        flag.require_storage(flags.storage)
    with output_diverted(as_json):
        with without_model():
            built = build_agent(flags)
        report = playback.replay(built, thread)
        if save:
            report.save(save, redact=not unredacted)
    if as_json:
        changed = {name: {"recorded": a, "now": b} for name, (a, b) in report.changed.items()}
        found = report.divergence and vars(report.divergence)
        say_json({"same": bool(report), "divergence": found, "changed": changed})
    else:
        say(repr(report))
    if save:
        left = "Nothing is masked" if unredacted else "Names and business data are not masked"
        note(f"Saved {save}. {left}: read it before you commit it.")
    raise typer.Exit(0 if report and not (strict and report.changed) else 1)
