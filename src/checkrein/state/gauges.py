"""Small named values that all processes share: rates, breakers, the kill switch, pins."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

from checkrein.state.budget import Stop, Stopped
from checkrein.state.database import Database

T = TypeVar("T")

HALT = "halt"
EVERYTHING = "*"


def read(database: Database, name: str) -> Any:
    rows = database.rows("SELECT value FROM rein_gauges WHERE name = ?", (name,))
    return json.loads(rows[0][0]) if rows else None


def change(
    database: Database,
    name: str,
    decide: Callable[[Any, float], tuple[Any, T]],
    thread: str | None = None,
) -> T:
    """Apply the pure `decide(value, now) -> (new value, verdict)` atomically.

    A gauge that names a `thread` is deleted with it.
    """
    while True:
        [(now, stored, version)] = database.rows(
            "SELECT {now}, max(value), coalesce(max(version), 0) FROM rein_gauges WHERE name = ?",
            (name,),
        )
        value, verdict = decide(json.loads(stored or "null"), float(now))
        text = json.dumps(value)
        if text == (stored or "null") or database.rows(
            "INSERT INTO rein_gauges VALUES (?, ?, ?, 1) ON CONFLICT (name) DO UPDATE "
            "SET value = excluded.value, version = rein_gauges.version + 1 "
            "WHERE rein_gauges.version = ? RETURNING 1",
            (name, thread, text, version),
        ):
            return verdict


def position(database: Database, name: str, value: str, thread: str) -> int:
    """The index of `value` among the different values that this gauge has been given."""

    def add(earlier: Any, _: float) -> tuple[list[str], int]:
        values = [*dict.fromkeys([*(earlier or ()), value])]
        return values, values.index(value)

    return change(database, name, add, thread)


def check_halt(database: Database, tool: str = EVERYTHING) -> None:
    """Stop the task if an operator has halted all work, or this tool."""
    halts = read(database, HALT) or {}
    for name in (EVERYTHING, tool):
        if name in halts:
            what = "all work" if name == EVERYTHING else f"the tool {name}"
            raise Stopped(Stop.halted, f"An operator has halted {what}. {halts[name]}".strip())
