"""One agent for every shop. Each run is given its customer, and that customer's shop."""

import os
from typing import Any

from checkrein import (
    Agent,
    Budget,
    CheckreinError,
    Principal,
    Quota,
    SpendCap,
    ToolContext,
    ToolError,
    tool,
)
from checkrein.models import default_model
from checkrein.tools.builtin import ask_user
from examples.database import state_file
from examples.desk.shops import SHOPS, Shop


def shop_of(user: Principal) -> Shop:
    if user.tenant not in SHOPS:
        raise CheckreinError("Only the people of a shop can chat.")
    return SHOPS[user.tenant]


def instructions(user: Principal, shop: Shop) -> str:
    return (
        f"You work at the help desk of {shop.name}. Answer briefly, in plain text and in the "
        f"customer's language. The shop's policy: {shop.policy}"
    )


@tool(effect="read", outside=False, trusted_fields={"id": ["order"]})
def list_orders(ctx: ToolContext[Shop]) -> list[dict[str, str]]:
    """List the customer's orders, each with its item, price and status."""
    return [*ctx.deps.orders(ctx.principal.id).values()]


def refundable(args: dict[str, Any], ctx: ToolContext[Shop]) -> str | None:
    if not (order := ctx.deps.orders(ctx.principal.id).get(args["order"])):
        return "The customer has no such order. Look at list_orders."
    return None if order["status"] == "delivered" else f"The order is {order['status']}."


@tool(
    effect="write",
    rule=refundable,
    approvers=["supervisor"],
    expires_in=24 * 3600,
    targets=["order"],
    once_per=["order"],
    quotas=[Quota("daily refunds", most=20, period="day")],
    undo=lambda action, ctx: ctx.deps.take_back(action.args["order"]),
    reconcile=lambda key, ctx: ctx.deps.receipt(key),
)
def refund(order: str, reason: str, ctx: ToolContext[Shop]) -> str:
    """Pay back the price of a delivered order. Only when the customer asks for a refund."""
    ctx.progress("正在联系银行…" if ctx.deps.language == "zh" else "Contacting the bank…")
    if receipt := ctx.deps.refund(order, key=ctx.idempotency_key):
        return receipt
    raise ToolError("rejected", "The order has been refunded already.")


agent = Agent(
    default_model(),
    tools=[list_orders, refund, ask_user],
    name="desk",
    instructions=instructions,
    writes="allow",
    budget=Budget(steps=6, seconds=300),
    caps=[SpendCap(tokens=int(os.getenv("DESK_DAILY_TOKENS", "500000")), per="tenant")],
    storage=os.getenv("CHECKREIN_STORAGE") or state_file("desk"),
)
