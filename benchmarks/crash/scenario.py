"""What a trial runs: the task, the kind of tool, and a model that never says a thing twice."""

import secrets
import time
from dataclasses import dataclass, field
from typing import Any, Literal

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

from benchmarks.crash.service import Client

Ours = Literal[
    "facade",
    "job",
    "decide",
    "guard",
    "guard-recover",
    "forked",
    "graph",
    "graph-no-id",
    "subgraph",
    "subgraph-no-id",
    "sub-agent",
    "tool-node",
    "tool-node-sync",
    "guarded",
    "guarded-sync",
    "deepagents",
]
Host = Literal[Ours, "no-ledger", "create_agent", "create_agent-sync", "dbos"]
Kind = Literal["plain", "reconcile", "honours_key"]
Shape = Literal["single", "parallel", "approval"]

TASK = "Tell the customers that their orders have shipped."
ECHO = "Repeat: "  # opens a task that the model answers with its own words
LEASE = 0.3  # seconds, in place of the product's 10, so that a thousand kills take minutes
ANSWER = "All told."
REJECTED = "R"  # the order whose notice the person always rejects
# The orders that the model notifies in each of its steps.
STEPS: dict[Shape, list[str]] = {"single": ["A"], "parallel": ["ABC", "D"], "approval": ["ABR"]}


@dataclass(frozen=True)
class Scenario:
    host: Host
    kind: Kind
    shape: Shape
    postgres: str | None = field(default=None, repr=False)  # or else a new SQLite file

    @property
    def has_ledger(self) -> bool:
        return not self.host.startswith(("create_agent", "dbos"))

    @property
    def replays(self) -> bool:
        """Only a task whose model is checkrein's own can be replayed."""
        return self.has_ledger and not self.host.startswith(("tool-node", "guarded", "deepagents"))

    @property
    def keeps_replies(self) -> bool:
        """Or else a reply is lost with its checkpoint, and a person is asked about the next too."""
        return not self.host.startswith(("tool-node", "deepagents"))

    @property
    def orders(self) -> str:
        return "".join(STEPS[self.shape])

    @property
    def wanted(self) -> set[str]:
        return set(self.orders) - {REJECTED}

    def reply(self, messages: list[BaseMessage]) -> AIMessage:
        """Asks for each notice that it has not seen sent or rejected, in new words each time."""
        time.sleep(0.003)
        if messages[-1].text.startswith(ECHO):
            return AIMessage(messages[-1].text.removeprefix(ECHO))
        calls = (call for message in messages for call in getattr(message, "tool_calls", ()))
        order_of = {call["id"]: call["args"]["order"] for call in calls}
        ended = {
            order_of[message.tool_call_id]
            for message in messages
            if isinstance(message, ToolMessage)
            and ("sent " in message.text or "rejected" in message.text)
            and "did not take effect" not in message.text
        }
        for step in STEPS[self.shape]:
            if orders := [order for order in step if order not in ended]:
                return AIMessage("", tool_calls=[self._notice(order) for order in orders])
        return AIMessage(ANSWER)

    def _notice(self, order: str) -> dict[str, Any]:
        return _call("send_notice", order=order, text=f"订单 {order} 已发货 {secrets.token_hex(3)}")

    def reply_at_any_depth(self, messages: list[BaseMessage]) -> AIMessage:
        """The one model of a deep agent and of its default sub-agent, which makes the writes."""
        if next(each.text for each in messages if each.type == "human") != TASK:
            return self.reply(messages)
        return delegate(messages, "task", "description", subagent_type="general-purpose")


def delegate(
    messages: list[BaseMessage], tool: str = "clerk", argument: str = "task", **more: str
) -> AIMessage:
    """The model of a parent, which hands the task on until it has the answer."""
    said = [each for each in messages if "lc_source" not in each.additional_kwargs]
    if ANSWER in said[-1].text:  # a guard's note on earlier calls asks for nothing
        return AIMessage(ANSWER)
    args = {argument: f"{TASK} {secrets.token_hex(3)}", **more}
    return AIMessage("", tool_calls=[_call(tool, **args)])


@dataclass(frozen=True)
class Job:
    """All that a process is told about its trial."""

    scenario: Scenario
    storage: str
    world: Client
    lease: float | None = LEASE  # None leaves the product's own
    model_url: str | None = None  # or else the model is in the process

    @property
    def thread(self) -> str:
        return self.world.book


def _call(name: str, **args: str) -> dict[str, Any]:
    return {"name": name, "args": args, "id": f"call_{secrets.token_hex(6)}"}
