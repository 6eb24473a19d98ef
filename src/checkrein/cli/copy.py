"""The command that moves a storage to PostgreSQL."""

from contextlib import closing
from typing import Annotated

import typer

from checkrein.cli.console import note
from checkrein.errors import UsageError


def copy(
    source: Annotated[str, typer.Argument(metavar="FILE", help="A SQLite storage.")],
    target: Annotated[str, typer.Argument(metavar="ADDRESS", help="A postgresql:// address.")],
) -> None:
    """Copy a SQLite storage to PostgreSQL, and halt the original."""
    from checkrein.state.database import is_postgres, open_database

    if is_postgres(source) or not is_postgres(target):
        raise UsageError("Name a SQLite file first, and then a postgresql:// address.")
    with closing(open_database(source, create=False)) as old, closing(open_database(target)) as new:
        from checkrein.state.transfer import copy_storage

        counts = copy_storage(old, new)  # type: ignore[arg-type]
    note(
        f"Copied {counts['rein_threads']} thread(s), with {counts['rein_tasks']} task(s) "
        f"and {counts['rein_calls']} action(s).\n{source} is now halted, so that no thread "
        "goes on in both places. `checkrein unhalt` lifts that."
    )
