"""The `checkrein` command. Commands import the library when they run, so `--help` is quick."""

from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated

import typer

from checkrein.cli import (
    copy,
    evaluation,
    init,
    operations,
    privacy,
    replay,
    rollout,
    serve,
    show,
    tasks,
)
from checkrein.cli.console import guarded, say

app = typer.Typer(
    help="Run a tool-calling agent under a budget, and look after what it has stored.",
    epilog="Exit status: 0 answered, 1 any other stop, 2 misuse.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
COMMANDS: dict[str, Callable[..., None]] = {
    "init": init.init,
    "run": tasks.run,
    "chat": tasks.chat,
    "serve": serve.serve,
    "resume": tasks.resume,
    "decide": tasks.decide,
    "recover": tasks.recover,
    "cancel": operations.cancel,
    "show": show.show,
    "replay": replay.replay,
    "eval": evaluation.evaluate,
    "add-case": evaluation.add_case,
    "rollout": rollout.rollout,
    "threads": operations.threads,
    "pending": operations.pending,
    "actions": operations.actions,
    "settle": operations.settle,
    "halt": operations.halt,
    "unhalt": operations.unhalt,
    "delete": operations.delete,
    "prune": operations.prune,
    "erase": privacy.erase,
    "export": privacy.export,
    "encrypt": privacy.encrypt,
    "change-key": privacy.change_key,
    "copy": copy.copy,
}
for name, command in COMMANDS.items():
    app.command(name)(guarded(command))


def _show_version(wanted: bool) -> None:
    if wanted:
        say(f"checkrein {version('checkrein')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def main() -> None:
    app(prog_name="checkrein")
