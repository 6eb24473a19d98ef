"""Two ordinary LangChain tools over made-up orders. They know nothing of checkrein."""

import sqlite3
from functools import partial
from typing import Any

from langchain.tools import tool

from examples.database import opened

PRICES = {"A1": 30, "A2": 45, "A3": 400}


def _fill(db: sqlite3.Connection) -> None:
    db.execute("CREATE TABLE refunds (order_id TEXT, euros INTEGER)")


database = partial(opened, "refunds", _fill)


def refunded() -> dict[str, int]:
    """Return the euros that have been paid back for each order."""
    with database() as db:
        return dict(db.execute("SELECT order_id, sum(euros) FROM refunds GROUP BY 1").fetchall())


@tool
def find_order(order: str) -> dict[str, Any] | str:
    """Look up the price of an order, given its id."""
    if order not in PRICES:
        return f"There is no order {order}."
    return {"price": PRICES[order], "refunded": refunded().get(order, 0)}


@tool
def refund(order: str, euros: int) -> str:
    """Pay a customer money back for an order, given its id."""
    with database() as db:
        db.execute("INSERT INTO refunds VALUES (?, ?)", (order, euros))
    return f"Refunded {euros} euros for order {order}."
