"""Amounts that all processes share: quotas, spend caps, rates and circuit breakers.

A counter is a set of named items. Each has an exact amount, and may expire by the database's clock.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal

from checkrein.state.database import Database, marks

_WRITES = "writes"


@dataclass(frozen=True)
class Item:
    amount: Decimal
    expires: float | None


@dataclass
class Counter:
    """One counter as it stands at `now`. Items that have expired are left out."""

    database: Database
    name: str
    now: float
    items: dict[str, Item]
    thread: str | None = None  # with which it is deleted

    def amount(self, item: str) -> Decimal:
        return self.items[item].amount if item in self.items else Decimal(0)

    def put(self, item: str, amount: Decimal | float, expires: float | None = None) -> None:
        self.items[item] = Item(Decimal(str(amount)), expires)
        self.database.rows(
            "INSERT INTO rein_counters VALUES (?, ?, ?, ?, ?) ON CONFLICT (name, item) "
            "DO UPDATE SET amount = excluded.amount, expires = excluded.expires",
            (self.name, item, self.thread, str(amount), expires),
        )

    def remove(self, item: str) -> None:
        self.items.pop(item, None)
        remove_item(self.database, self.name, item)


def read(database: Database, name: str, thread: str | None = None) -> Counter:
    rows = database.rows(
        "SELECT clock.now, item, amount, expires FROM (SELECT {now} AS now) AS clock "
        "LEFT JOIN rein_counters ON name = ? AND (expires IS NULL OR expires > clock.now)",
        (name,),
    )
    items = {item: Item(Decimal(amount), ends) for _, item, amount, ends in rows if amount}
    return Counter(database, name, float(rows[0][0]), items, thread)


@contextmanager
def locked(database: Database, name: str, thread: str | None = None) -> Iterator[Counter]:
    """Read a counter in order to change it. Nobody else changes it until the transaction ends."""
    with database.transaction():
        database.serialise(name)
        database.rows("DELETE FROM rein_counters WHERE name = ? AND expires <= {now}", (name,))
        yield read(database, name, thread)


def writes_ended(database: Database) -> Decimal:
    """Return a number that changes whenever any process ends a write. Cached reads depend on it."""
    return read(database, _WRITES).amount("")


def count_write(database: Database) -> None:
    database.rows(
        "INSERT INTO rein_counters VALUES (?, '', NULL, '1', NULL) ON CONFLICT (name, item) "
        "DO UPDATE SET amount = CAST(CAST(rein_counters.amount AS BIGINT) + 1 AS TEXT)",
        (_WRITES,),
    )


def forget_writes(database: Database) -> None:
    """Start that number again. The database adds to it, so it must never be sealed."""
    remove_item(database, _WRITES, "")


def remove_expired(database: Database) -> None:
    """Delete what has expired. One counter at a time, so that this cannot deadlock with a run."""
    for (name,) in database.rows("SELECT DISTINCT name FROM rein_counters WHERE expires <= {now}"):
        with locked(database, name):
            pass


def add_item(database: Database, name: str, item: str) -> None:
    """Use a counter as a set, and add to it for good."""
    query = "INSERT INTO rein_counters VALUES (?, ?, NULL, '1', NULL) ON CONFLICT DO NOTHING"
    database.rows(query, (name, item))


def find_items(database: Database, name: str, items: Sequence[str]) -> set[str]:
    """Return those of `items` that such a set holds."""
    query = f"SELECT item FROM rein_counters WHERE name = ? AND item IN ({marks(items)})"
    return {item for (item,) in database.rows(query, (name, *items))}


def remove_item(database: Database, name: str, item: str) -> None:
    database.rows("DELETE FROM rein_counters WHERE name = ? AND item = ?", (name, item))
