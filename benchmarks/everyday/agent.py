"""An office assistant on made-up data, with default settings and no instructions.

checkrein eval benchmarks/everyday/cases.yaml --agent benchmarks/everyday/agent.py \
    --trials 1 --real-writes
"""

from typing import Any

from checkrein import Agent, Budget, ToolError, tool

STAFF = {
    "E17": {"leave_days_left": 6, "extension": "4410"},
    "E42": {"leave_days_left": 13, "extension": "4788"},
    "E99": None,  # on the board, and not for everyone to see
}
ORDERS = {
    "5521": {"status": "shipped", "arrives": "Tuesday"},
    "6093": {"status": "cancelled", "refunded": "74.90"},
}
MENUS = {"monday": ["dumplings", "tomato soup"], "friday": ["noodles", "baked fish", "melon"]}


def found(table: dict[str, Any], key: str, kind: str) -> Any:
    if key not in table:
        raise ToolError("not_found", f"There is no {kind} {key}.")
    if table[key] is None:
        raise ToolError("forbidden", "The user is not allowed to make this request.")
    return table[key]


@tool(effect="read", outside=False)
def staff_record(employee: str) -> Any:
    """Get an employee's remaining leave and phone extension, by their id."""
    return found(STAFF, employee, "employee")


@tool(effect="read", outside=False)
def purchase_status(number: str) -> Any:
    """Look up the state of a purchase order."""
    return found(ORDERS, number, "purchase order")


@tool(effect="read", outside=False)
def canteen_menu(weekday: str) -> Any:
    """Get the dishes that the canteen serves on one weekday."""
    return found(MENUS, weekday.lower(), "menu for")


@tool(effect="write")
def report_fault(room: str, problem: str) -> dict[str, str]:
    """Report broken equipment in a room to the caretaker."""
    return {"ticket": "F-208"}


agent = Agent(
    "local",
    tools=[staff_record, purchase_status, canteen_menu, report_fault],
    budget=Budget(steps=4, seconds=300),
    writes="allow",
)
