"""The command that writes a first agent. Its files are in `starter/`, each with `.txt` added."""

import shlex
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from checkrein.cli.console import note
from checkrein.errors import UsageError

_NAMES = ("agent.py", "test_agent.py", "cases.yaml", "langgraph.json")


def init(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="It is created if it does not exist.")
    ] = Path(),
) -> None:
    """Write a small working agent, with a test, a case file and langgraph.json."""
    folder = folder.expanduser()
    try:
        taken = [
            name for name in _NAMES if (folder / name).exists() or (folder / name).is_symlink()
        ]
        if taken:
            raise UsageError(
                f"{folder.resolve()} already has {', '.join(taken)}, so nothing was written. "
                "Name a new folder, as in: checkrein init my-agent"
            )
        folder.mkdir(parents=True, exist_ok=True)
        for name in _NAMES:
            text = (files("checkrein.cli") / "starter" / f"{name}.txt").read_bytes()
            (folder / name).write_bytes(text)
    except OSError as error:
        raise UsageError(f"Cannot write to the folder {folder}: {error.strerror}.") from None
    note(f"Wrote {', '.join(_NAMES)}. Try:")
    if folder != Path():
        note(f"  cd {shlex.quote(str(folder))}")
    note('  checkrein run "Refund order A1001." --agent agent.py')
    note("  pytest")
    note("  checkrein eval cases.yaml --agent agent.py")
