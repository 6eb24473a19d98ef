"""The operator's kill switch."""

from checkrein.state.budget import Stop, Stopped
from checkrein.state.database import Database

EVERYTHING = "*"


def halt(database: Database, tool: str, reason: str) -> None:
    database.rows(
        "INSERT INTO rein_halts VALUES (?, ?) "
        "ON CONFLICT (tool) DO UPDATE SET reason = excluded.reason",
        (tool, reason),
    )


def unhalt(database: Database, tool: str) -> None:
    database.rows("DELETE FROM rein_halts WHERE tool = ?", (tool,))


def halts(database: Database) -> dict[str, str]:
    return dict(database.rows("SELECT tool, reason FROM rein_halts"))


def check_halt(database: Database, tool: str = EVERYTHING) -> None:
    """Stop the task if an operator has halted all work, or this tool."""
    found = halts(database)
    for name in (EVERYTHING, tool):
        if name in found:
            what = "all work" if name == EVERYTHING else f"the tool {name}"
            raise Stopped(Stop.halted, f"An operator has halted {what}. {found[name]}".strip())
