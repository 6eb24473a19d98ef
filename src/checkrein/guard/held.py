"""The calls of a reply that has to wait. The journal keeps them, so that any process can go on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from checkrein.guard.verdicts import Verdict, dump, load_verdict
from checkrein.state import journal
from checkrein.state.database import Database
from checkrein.state.journal import Draft


@dataclass(frozen=True)
class HeldReply:
    step: int
    verdicts: Sequence[Verdict]
    limit: int | None = None  # the tokens that one result may show; None shows it whole
    page: int | None = None  # how many of them may be text
    host: dict[str, Any] = field(default_factory=dict)  # what its host needs in order to go on

    def draft(self) -> Draft:
        raw = {"calls": [*map(dump, self.verdicts)], "host": self.host}
        return Draft(self.step, "held", None, raw | {"limit": self.limit, "page": self.page})


def read_held(database: Database, task: str, step: int | None = None) -> HeldReply | None:
    """Return the calls that a task last held, at `step` or at any."""
    for stored in journal.of_kind(database, task, "held", step)[-1:]:
        raw = stored.raw
        verdicts = [*map(load_verdict, raw["calls"])]
        return HeldReply(stored.record.step, verdicts, raw["limit"], raw["page"], raw["host"])
    return None
