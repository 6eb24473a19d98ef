"""The world outside checkrein: tools with their effects, and a model that follows a plan.

It keeps its own books. The checks compare those with what the storage says.
"""

import json
from collections import Counter
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.types import interrupt
from support.agents import assert_valid

from checkrein import Agent, Later, Principal, Quota, ToolContext, ToolError, tool
from checkrein.testing import ScriptedModel, call
from checkrein.tools.builtin import ask_user

DAY = 86_400.0
QUOTA = 12
OWNERS = {"a": Principal("ann", "north"), "b": Principal("bob", "north")}  # by thread
DEPS = "the shop"
WRITES = {
    "pay": {},
    "ship": {"honours_key": True},
    "book": {"reconcile": lambda key: process.get().world.find(key)},
    "refund": {"approval": True, "expires_in": DAY},
    "wire": {"approval": True, "approvers": ["finance"]},
    "grant": {"approvers": ["finance"], "quorum": 2, "undo": lambda it, ctx: _undo(it, ctx)},
    "spend": {"quotas": [Quota("spending", most=QUOTA, of="amount")]},
    "lend": {"quotas": [Quota("lending", most=5, of="amount", per="thread", over="ask")]},
    "hold": {"once_per": ["amount"], "undo": lambda it, ctx: _undo(it, ctx)},
    "export": {},  # it starts a job, whose result comes later
    "confirm": {},  # it calls `interrupt()` first
}
# What can happen to the first try of a write: whether it takes effect, and the error.
LUCK = {
    "fine": (True, None),
    "reply lost": (True, "timeout"),
    "request lost": (False, "timeout"),
    "down": (False, "unavailable"),
    "refused": (False, "rejected"),
}

process: ContextVar[Any] = ContextVar("process")  # the worker on whose behalf this code runs


class Release(NamedTuple):
    version: int = 1
    writes: str = "allow"


class Write(NamedTuple):
    """One entry into a write's tool."""

    thread: str
    tool: str
    order: str
    amount: int
    key: str
    release: Release


@dataclass
class World:
    tries: list[Write] = field(default_factory=list)
    effects: list[Write] = field(default_factory=list)
    erased: list[Write] = field(default_factory=list)  # effects whose thread has been pruned
    luck: dict[tuple[str, str], str] = field(default_factory=dict)  # by tool and order
    attempts: Counter[str] = field(default_factory=Counter)  # by thread
    replies: Counter[str] = field(default_factory=Counter)  # by thread
    outages: set[int] = field(default_factory=set)  # requests at which the model fails once
    complaints: list[str] = field(default_factory=list)  # raising would only fail the call

    def find(self, key):
        return next((receipt(each) for each in self.effects if each.key == key), None)

    def standing(self, effects):
        """Return those of `effects` that have not been undone."""
        undone = {each.order for each in (*self.effects, *self.erased) if each.tool == "undo"}
        return [each for each in effects if each.key not in undone]

    def forget(self, thread):
        self.erased += [each for each in self.effects if each.thread == thread]
        self.tries = [each for each in self.tries if each.thread != thread]
        self.effects = [each for each in self.effects if each.thread != thread]
        del self.attempts[thread], self.replies[thread]


def receipt(write):
    return {"made": f"{write.tool} {write.order}"}


# Tools


def _enter(ctx):
    worker = process.get()
    worker.reach("in a tool")
    worker.world.attempts[ctx.thread_id] += 1
    if ctx.deps != DEPS and ctx.principal.id == "ann":
        worker.world.complaints.append("A tool ran without the deps of its task.")
    return worker, worker.world


def _undo(action, ctx):
    worker, world = _enter(ctx)
    this = Write(ctx.thread_id, "undo", action.id, 0, ctx.idempotency_key, worker.release)
    world.tries.append(this)
    world.effects.append(this)
    worker.reach("after an effect")
    return receipt(this)


def _write_tool(name, version):
    def write(order: str, ctx: ToolContext, amount: int = 5) -> Any:
        worker, world = _enter(ctx)
        this = Write(ctx.thread_id, name, order, amount, ctx.idempotency_key, worker.release)
        world.tries.append(this)
        if name == "confirm":
            interrupt("Are you sure?")
        takes_effect, error = LUCK[world.luck.pop((name, order), "fine")]
        if takes_effect and not (name == "ship" and world.find(this.key)):
            world.effects.append(this)
        worker.reach("after an effect")
        if error:
            raise ToolError(error)
        return Later("the job", expires_in=DAY) if name == "export" else receipt(this)

    about = f"Make the {name} of an order."
    return tool(
        write, effect="write", name=name, description=about, version=str(version), **WRITES[name]
    )


@tool(effect="read", outside=False)
def lookup(order: str, ctx: ToolContext) -> str:
    """Look up an order."""
    _enter(ctx)
    return "It is open."


@cache
def tools(version):
    own = [lookup, ask_user, *(_write_tool(name, version) for name in WRITES)]
    clerk = Agent(model(), own, writes="allow")
    return [*own, clerk.as_tool(name="clerk", description="Hand a job to the clerk.")]


# The model


class Ask(NamedTuple):
    """A call in a plan. Within a plan, the same `tool` and `item` are the same write."""

    tool: str
    item: int = 0
    luck: str = "fine"
    delegated: bool = False  # a sub-agent is asked to make it


def wording(number, thread, orders, plan):
    """Return a message that tells the model its replies. `orders` starts the name of each order."""
    replies = [[[a.tool, f"{orders}-{a.item}", a.delegated] for a in reply] for reply in plan]
    return json.dumps({"number": number, "thread": thread, "replies": replies})


def model():
    return ScriptedModel(_reply, keep_requests=False)


def _reply(messages):
    """Follow the newest plan, and spell each write in a new way whenever it is asked for.

    It repeats a write within a task if the plan says so. In a later task, it repeats each write
    that it has not been told is done.
    """
    worker = process.get()
    worker.reach("in the model")
    world = worker.world
    try:
        assert_valid(messages)
    except AssertionError as error:
        world.complaints.append(f"The model was sent messages that are not valid: {error}")
    plans = [n for n, m in enumerate(messages) if isinstance(m, HumanMessage) and "{" in m.text[:1]]
    plan, since = json.JSONDecoder().raw_decode(messages[plans[-1]].text)[0], messages[plans[-1] :]
    if plan["number"] in world.outages:
        world.outages.remove(plan["number"])
        return ValueError("The model is down.")
    world.replies[plan["thread"]] += 1
    turn, spelling = sum(isinstance(m, AIMessage) for m in since), world.replies[plan["thread"]]
    is_late = any(isinstance(m, HumanMessage) and "was waiting" in m.text for m in since)
    done = _known_as_done(messages if is_late else messages[: plans[-1]])
    wanted = [
        _spelt(name, order, spelling + n) if not delegated else _delegation(plan, name, order)
        for asked in plan["replies"][turn : turn + 1]
        for n, (name, order, delegated) in enumerate(asked)
        if f"{name} {order}" not in done
    ]
    return wanted or "That is all."


def _spelt(name, order, spelling):
    if name == "ask_user":
        return call(name, question=f"What about {order}?")
    if name == "lookup":
        return call(name, order=order)
    return call(name, **[{}, {"amount": 5}, {"amount": "5"}][spelling % 3], order=order)


def _delegation(plan, name, order):
    return call("clerk", task=json.dumps(plan | {"number": 0, "replies": [[[name, order, False]]]}))


def _known_as_done(messages):
    asked = {c["id"]: c for m in messages if isinstance(m, AIMessage) for c in m.tool_calls}
    done = set()
    for message in messages:
        if isinstance(message, ToolMessage) and (made := asked.get(message.tool_call_id)):
            told = json.loads(message.text)
            writes = [each for each in told.get("writes_so_far", ()) if each["status"] == "done"]
            done |= {f"{each['tool']} {each['args']['order']}" for each in writes}
            if "error" not in told and made["name"] == "clerk":
                [[[name, order, _]]] = json.loads(made["args"]["task"])["replies"]
                done.add(f"{name} {order}")
            elif "error" not in told:
                done.add(f"{made['name']} {made['args'].get('order')}")
    return done
