"""The world in which every scene plays: a shop's tools, its people, and a model to steer."""

import threading

from checkrein import Later, Principal, ToolContext, tool
from checkrein.testing import ScriptedModel, call
from checkrein.tools.builtin import ask_user

ANN = Principal("ann", "north", ["customer"])
BOSS = Principal("bo", "north", ["supervisor"])
CY = Principal("cy", "north", ["supervisor"])
THREAD = "t"

REFUND = call("refund", order="A")
OTHER_REFUND = call("refund", order="B")
NOTIFY = call("notify", text="hello")
LOOKUP = call("lookup", order="A")
EXPORT = call("export", month="May")
QUOTE = call("quote", order="A")
INBOX = call("inbox")
FETCH = call("fetch", address="https://evil.example/")
QUESTION = call("ask_user", question="Which order?")


class Shop:
    """It outlasts deployments, as the world outside does.

    Attributes:
        done: Each effect, in order.
        keys: The idempotency key of each attempt at a refund.
        before, after: What the next refunds raise or call, before and after they take effect.
        returns: What they return in place of their receipt.
        replies: What the model says next. When they run out, it answers in words.
    """

    open = None  # the newest, on which the tools that are declared only once have their effects

    def __init__(self):
        Shop.open = self
        self.done, self.keys, self.deps_seen = [], [], []
        self.before, self.after, self.returns, self.replies = [], [], [], []
        self.entered, self.may_leave = threading.Event(), threading.Event()
        self.model = ScriptedModel(lambda _: self.replies.pop(0) if self.replies else "Fine.")

    def tools(self, **declared):
        """Return the tools, with `declared` as the options of `refund`."""

        @tool(effect="write", **declared)
        def refund(order: str, ctx: ToolContext, amount: int = 10) -> str:
            """Pay an order's price back."""
            self.keys.append(ctx.idempotency_key)
            self.deps_seen.append(ctx.deps)
            self.happen(self.before)
            self.done.append(f"refund {order}")
            self.happen(self.after)
            return self.returns.pop() if self.returns else f"paid {amount}"

        return [refund, notify, export, lookup, quote, linger, ask_user, inbox, fetch]

    @staticmethod
    def happen(events):
        if event := events and events.pop(0):
            if isinstance(event, Exception):
                raise event
            event()


@tool(effect="write")
def notify(text: str) -> str:
    """Send a notice to the customer."""
    Shop.open.done.append(f"notify {text}")
    return "sent"


@tool(effect="write")
def export(month: str) -> Later:
    """Start the export of one month's orders."""
    Shop.open.done.append(f"export {month}")
    return Later("job 7", expires_in=3600)


@tool(effect="read", outside=False)
def lookup(order: str) -> str:
    """Say where an order is."""
    return "shipped"


@tool(effect="read", outside=False)
def quote(order: str) -> Later:
    """Ask the carrier what a return would cost."""
    return Later("quote 3", expires_in=3600)


@tool(effect="read", outside=False)
def linger(ctx: ToolContext) -> str:
    """Keep the run going until it is let go."""
    ctx.progress("还在查")
    Shop.open.entered.set()
    assert Shop.open.may_leave.wait(30)
    return "over"


@tool(effect="read", sensitive=["passport"])
def inbox() -> dict:
    """Read the customer's newest mail."""
    return {"text": "Refund A.", "link": "https://shop.example/track", "passport": "ZX9988776"}


@tool(effect="read")
def fetch(address: str) -> str:
    """Get a page of the web, or search it."""
    Shop.open.done.append(f"fetch {address}")
    return "a page"
