"""Tasks of every kind, for the tests of the overview, its metrics and a rollout."""

from checkrein import Agent, Budget, Price, ToolError, tool
from checkrein.state import rollup
from checkrein.state.principal import tenant_key
from checkrein.testing import ScriptedModel, call

PRICES = {"ScriptedModel": Price(input=2, output=0)}
CALLS = {
    "pay": call("pay", amount=5),
    "lose": call("pay", amount=0),
    "stray": call("wipe"),
    "quote": call("customer"),
    "read": call("customer"),
}
LOOPS = {
    "circle": call("customer"),
    "garble": call("pay", amount="much"),
    "outage": call("stock"),
    "trespass": call("wipe"),
}


@tool(effect="write")
def pay(amount: int) -> str:
    """Pay an amount. The response to a payment of nothing is lost."""
    if not amount:
        raise ConnectionResetError
    return "paid"


@tool(effect="read", outside=False, sensitive=["code"])
def customer() -> dict:
    """Look the customer up."""
    return {"name": "Li", "code": "Gold Kestrel"}


@tool(effect="read", outside=False)
def stock() -> str:
    """Look the stock up."""
    raise ToolError("internal", "It is down.")


@tool(effect="write", roles=["admin"])
def wipe() -> str:
    """Delete everything."""
    return "wiped"


def _reply(messages):
    word = next(m.text for m in reversed(messages) if m.type == "human").split()[0]
    if word == "fail":
        return ValueError("The model is down.")
    if word in LOOPS or (word in CALLS and messages[-1].type == "human"):
        return (CALLS | LOOPS)[word]
    return "Your code is Gold Kestrel." if word == "quote" else "Done."


def shop(storage, **options):
    """An agent whose model does what the first word of the task says."""
    options = {"writes": "ask", "budget": Budget(steps=2)} | options
    return Agent(ScriptedModel(_reply), [pay, customer, stock, wipe], storage=storage, **options)


def add_tasks(storage, at, count=1, stop="answered", *, tenant=None, release="", **more):
    """Count tasks that began at the time `at`, with no wait for that time to come."""
    facts = {"layer": None, "seconds": 1.0, "cost": 0.0}
    facts |= {"asked": False, "forbidden": False, "violation": False}
    figures = rollup.Share(stop, **facts | more).figures
    sums = {name: amount * count for name, amount in figures.items()}
    rollup.append(storage._database, rollup.slot_of(at), tenant_key(tenant), release, sums)
