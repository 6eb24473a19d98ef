"""Compares the turnover of a shop's broadcasts, lists their orders and sends a report."""

from typing import Annotated, Any

from pydantic import Field

from checkrein import Agent, Budget, Page, Principal, Quota, Service, ToolContext, tool
from checkrein.models import default_model
from examples.livestream import orders, studio

Broadcast = Annotated[str, Field(description="A broadcast's id, such as B7.")]
ORDERS = Service("orders", concurrency=2)
REPORTS = Quota("reports", most=10, period="day")  # for each shop, whoever approves them
PAGE = 5


def own_broadcasts(principal: Principal, args: dict[str, Any]) -> bool:
    named = {args[name] for name in ("broadcast", "first", "second") if name in args}
    return named <= orders.broadcasts(principal.tenant).keys()


def distinct(args: dict[str, Any]) -> str | None:
    return "Name two different broadcasts." if args["first"] == args["second"] else None


@tool(effect="read", outside=False, service=ORDERS)
def list_broadcasts(ctx: ToolContext) -> dict[str, str]:
    """List the ids and dates of the shop's past broadcasts."""
    return orders.broadcasts(ctx.principal.tenant)


@tool(
    effect="read",
    outside=False,
    service=ORDERS,
    rule=distinct,
    authorize=own_broadcasts,
    fresh_for=300,
    data_version=orders.revision,
)
def compare_turnover(first: Broadcast, second: Broadcast) -> dict[str, Any]:
    """Compare the exact turnover of two broadcasts. It does not cover profit or traffic."""
    return orders.comparison(first, second)


@tool(effect="read", outside=False, service=ORDERS, authorize=own_broadcasts, fields=["id", "yuan"])
def list_orders(broadcast: Broadcast, page: Annotated[int, Field(ge=1, le=10**6)] = 1) -> Page:
    """List one page of a broadcast's paid orders, largest first. Not for totals."""
    rows, total = orders.largest(broadcast, offset := (page - 1) * PAGE, PAGE)
    more = {"broadcast": broadcast, "page": page + 1} if offset + PAGE < total else None
    return Page(rows, total, offset, next=more)


@tool(
    effect="read", outside=False, service="studio", timeout=5, repeats=5
)  # no fresh_for, so never reused
def live_traffic(ctx: ToolContext) -> Any:
    """Get the number of viewers who are watching the shop's stream right now."""
    return studio.traffic(ctx.principal.tenant)


@tool(effect="write", service="studio", roles="manager", quotas=[REPORTS], reconcile=studio.receipt)
def send_report(text: str, ctx: ToolContext) -> Any:
    """Send a report notice to the shop's team. Only when the user asks to send one."""
    return studio.send(ctx.principal.tenant, text, key=ctx.idempotency_key)


agent = Agent(
    default_model(),
    tools=[list_broadcasts, compare_turnover, list_orders, live_traffic, send_report],
    instructions="Answer briefly with the tools' exact figures, in the language of the question.",
    budget=Budget(steps=6, calls=12, attempts=16),
    writes="ask",
    principal=Principal("demo", tenant="north", roles={"manager"}),
)
graph = agent.server_graph
