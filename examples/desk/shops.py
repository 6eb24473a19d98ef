"""The business behind the desk: made-up shops, with their orders and refunds in SQLite."""

import os
import sqlite3
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import yaml

from examples.database import opened

SAMPLE = yaml.safe_load(Path(__file__).with_name("sample.yaml").read_text(encoding="utf-8"))
BANK_SECONDS = float(os.getenv("DESK_BANK_SECONDS", "1"))
BANK_IS_SILENT = bool(os.getenv("DESK_BANK_SILENT"))  # it pays, and then answers nothing


def _fill(db: sqlite3.Connection) -> None:
    db.execute("CREATE TABLE orders (id TEXT PRIMARY KEY, shop, customer, item, price, status)")
    db.execute("CREATE TABLE refunds (key TEXT, receipt TEXT)")
    db.executemany(
        "INSERT INTO orders VALUES (:id, :shop, :customer, :item, :price, :status)",
        SAMPLE["orders"],
    )


database = partial(opened, "shops", _fill)


def _hear_from_bank() -> None:
    if BANK_IS_SILENT:
        raise TimeoutError("The bank did not answer.")


@dataclass(frozen=True)
class Shop:
    id: str
    name: str
    language: str
    policy: str

    def orders(self, customer: str) -> dict[str, dict[str, str]]:
        query = "SELECT id, item, price, status FROM orders WHERE shop = ? AND customer = ?"
        with database() as db:
            return {row["id"]: dict(row) for row in db.execute(query, (self.id, customer))}

    def refund(self, order: str, key: str) -> str | None:
        """The receipt, or None if the order cannot be refunded."""
        with database() as db:
            row = db.execute(
                "UPDATE orders SET status = 'refunded' "
                "WHERE shop = ? AND id = ? AND status = 'delivered' RETURNING price",
                (self.id, order),
            ).fetchone()
            if row is None:
                return None
            receipt = f"{row['price']} was paid back for order {order}."
            db.execute("INSERT INTO refunds VALUES (?, ?)", (key, receipt))
        time.sleep(BANK_SECONDS)  # as at a real bank, the money moves before the answer comes
        _hear_from_bank()
        return receipt

    def take_back(self, order: str) -> str:
        query = "UPDATE orders SET status = 'delivered' WHERE shop = ? AND id = ?"
        with database() as db:
            db.execute(query, (self.id, order))
        return f"The refund of order {order} was taken back."

    def receipt(self, key: str) -> str | None:
        """Of the refund that was made under this key, if there was one."""
        _hear_from_bank()
        with database() as db:
            row = db.execute("SELECT receipt FROM refunds WHERE key = ?", (key,)).fetchone()
        return row["receipt"] if row else None


SHOPS = {name: Shop(name, **shop) for name, shop in SAMPLE["shops"].items()}
