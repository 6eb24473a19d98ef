"""The examples' SQLite files, which stand in the user's state folder."""

import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

FORMAT = 1


def state_file(name: str) -> Path:
    state = Path(os.getenv("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    (state / "checkrein").mkdir(0o700, parents=True, exist_ok=True)
    return state / "checkrein" / f"example-{name}.db"


@contextmanager
def opened(name: str, fill: Callable[[sqlite3.Connection], None]) -> Iterator[sqlite3.Connection]:
    """One transaction. Whichever process comes first has `fill` write the sample data."""
    path = state_file(name)
    with closing(sqlite3.connect(path, timeout=30)) as db, db:
        db.row_factory = sqlite3.Row
        if not _format(db):
            db.execute("BEGIN IMMEDIATE")
            if not _format(db):
                fill(db)
                db.execute(f"PRAGMA user_version = {FORMAT}")
            db.commit()
        if _format(db) != FORMAT:
            raise RuntimeError(f"{path} was made by another version of the example. Delete it.")
        yield db


def _format(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])
