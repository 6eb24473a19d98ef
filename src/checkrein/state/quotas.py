"""What writes have taken from their quotas. Each total is one item, however many writes it holds.

`moves.move` takes and returns the shares, so a total always agrees with the table of calls.
"""

from collections.abc import Sequence
from decimal import Context, Decimal
from typing import NotRequired, TypedDict
from zoneinfo import ZoneInfo

from checkrein.state import counters
from checkrein.state.caps import Period, period_end
from checkrein.state.database import Database

EXACT = Context(prec=100)  # far more digits than any sum of accepted amounts has
_USED = "used"


class Share(TypedDict):
    """One write's part of one total."""

    counter: str
    amount: str
    period: Period | None
    zone: str | None
    ends: NotRequired[float | None]  # the end of the period in which it was taken


def used(database: Database, share: Share) -> tuple[Decimal, float | None]:
    """Return the total of which `share` would be a part, and when that resets."""
    counter = counters.read(database, share["counter"])
    return counter.amount(_USED), _ends(counter, share)


def lock(database: Database, shares: Sequence[Share]) -> None:
    """Keep these totals as they are until the open transaction ends. One order avoids deadlocks."""
    for name in sorted(share["counter"] for share in shares):
        database.serialise(name)


def take(database: Database, shares: Sequence[Share]) -> list[Share]:
    """Add shares to their totals, in the open transaction."""
    lock(database, shares)
    taken: list[Share] = []
    for share in shares:
        counter = counters.read(database, share["counter"])
        taken.append(share | {"ends": (ends := _ends(counter, share))})
        counter.put(_USED, EXACT.add(counter.amount(_USED), Decimal(share["amount"])), ends)
    return taken


def give_back(database: Database, shares: Sequence[Share]) -> None:
    """Return shares, in the open transaction. That gives nothing to a later period."""
    lock(database, shares)
    for share in shares:
        counter = counters.read(database, share["counter"])
        if (item := counter.items.get(_USED)) and item.expires == share["ends"]:
            counter.put(_USED, EXACT.subtract(item.amount, Decimal(share["amount"])), item.expires)


def _ends(counter: counters.Counter, share: Share) -> float | None:
    if share["period"] is None:
        return None
    if item := counter.items.get(_USED):
        return item.expires
    zone = ZoneInfo(share["zone"]) if share["zone"] else None
    return period_end(share["period"], counter.now, zone)
