"""The reply that a `tool_node` answers: which task and step it is, and which calls it holds.

The messages are the host's. It may have trimmed them, given them no ids, or sent them down several
branches, so whatever must last is kept in the storage or in the receipts of our results.
"""

import asyncio
import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    HumanMessage,
    ToolMessage,
    convert_to_messages,
)
from langchain_core.runnables import RunnableConfig

from checkrein.errors import UsageError
from checkrein.graph.entry import CALLER, find_caller
from checkrein.runs.place import branch_of
from checkrein.runs.setup import Setup
from checkrein.runtime.digests import digest
from checkrein.state import gauges
from checkrein.state.database import FORMAT
from checkrein.state.history import is_request, receipt
from checkrein.state.schema import Task
from checkrein.state.tasks import Opening, check_owner, open_task
from checkrein.state.waits import withdraw_waits
from checkrein.tools.verdicts import Call, dump


def messages_of(state: Any, key: str) -> list[BaseMessage]:
    found = state.get(key) if isinstance(state, Mapping) else getattr(state, key, state)
    with suppress(ValueError):
        messages = convert_to_messages(found) if isinstance(found, list) else []
        if any(isinstance(message, AIMessage) for message in messages):
            return messages
    raise UsageError(
        f"tool_node needs a state whose {key!r} holds a model's reply. "
        "Give it the messages, and not bare calls."
    )


class Reply:
    """It is known by how many calls came before it, so one that is made anew keeps its place."""

    def __init__(
        self,
        setup: Setup,
        messages: list[BaseMessage],
        config: RunnableConfig,
        loop: asyncio.AbstractEventLoop | None,
    ) -> None:
        at, reply = [(i, m) for i, m in enumerate(messages) if isinstance(m, AIMessage)][-1]
        self.messages = messages[: at + 1]
        self.asks = [*reply.tool_calls, *reply.invalid_tool_calls]
        settings = config.get("configurable", {})
        caller = self.caller = find_caller(setup, {"configurable": settings | {CALLER: None}}, loop)
        self._branch = branch_of(config)
        self._checkpoint = settings.get("checkpoint_map", {}).get("") or secrets.token_hex(8)
        levels = settings.get("checkpoint_ns", "").split("|")
        first = max((i for i, m in enumerate(self.messages) if is_request(m)), default=0)
        self.request = self.messages[first] if at else HumanMessage("(none)")
        self._request = self._name_request(first, levels[0])
        caller.place = replace(caller.place, parents=tuple(levels), branch=f"[{self._request}]")
        caller.shared = True  # the model is not ours, and may ask otherwise after a rewind
        self.calls = self._calls()

    def _name_request(self, first: int, node: str) -> str:
        opening = self.messages[first]
        for message in reversed(self.messages[first:]):
            if heard := receipt(message).get("request"):
                return heard
        if opening.id:
            return opening.id
        if self.caller.thread_id and is_request(opening):
            return digest([first, opening.content])
        return digest(node or secrets.token_hex(8))  # it lasts for this node's tries

    def _calls(self) -> list[Call]:
        sources = (int(receipt(each).get("source", "S0")[1:]) for each in self.messages)
        before = max([self.caller.history(self.messages).calls - len(self.asks), *sources])
        calls: dict[str, Call] = {}
        for number, asked in enumerate(self.asks, before + 1):
            source = f"S{number}"
            name = asked["id"] or source
            call = Call(
                f"{name}:{source}" if name in calls else name, asked["name"] or "", {}, source
            )
            calls[call.id] = _with_arguments(call, asked)
        return [*calls.values()]

    def open(self) -> Task:
        """All branches of a request share its task. It uses the database."""
        caller, database = self.caller, self.caller.setup.database
        thread = caller.thread_id or digest([caller.principal.key, self._request])[:16]
        check_owner(database, thread, caller.principal, claim=True)
        node = "|".join(caller.place.path)
        name = node + caller.place.branch
        task = open_task(database, Opening(thread=thread, name=name, principal=caller.principal))
        if not gauges.read(database, f"steps:{task}"):
            self._displace_earlier(thread, node, task)
        position = self._branch + self.calls[0].source
        return Task(
            format=FORMAT,
            id=task,
            thread=thread,
            owner=caller.principal.key,
            request=self._request,
            step=gauges.position(database, f"steps:{task}", position, thread) + 1,
            choice="auto",
            corrections=0,
            scale=1.0,
            direct=True,
        )

    def _displace_earlier(self, thread: str, node: str, task: str) -> None:
        """Withdraw what waits for this node's earlier requests, but not for those beside it."""
        database, name = self.caller.setup.database, f"requests:{digest([thread, node])}"
        for place, checkpoint in (gauges.read(database, name) or {}).items():
            if checkpoint != self._checkpoint:
                withdraw_waits(database, thread, place, task)

        def join(places: Any, _: float) -> tuple[dict[str, str], None]:
            beside = {p: at for p, at in (places or {}).items() if at == self._checkpoint}
            return beside | {node + self.caller.place.branch: self._checkpoint}, None

        gauges.change(database, name, join, thread)

    def mark(self, task: Task) -> str:
        """Equal only for this very reply, when the node is run again."""
        return digest([task["id"], task["step"], [*map(dump, self.calls)]])

    def count(self, task: Task) -> int:
        """The task's calls up to the last of this reply. It uses the database."""
        mark = self.mark(task)

        def add(counts: Any, _: float) -> tuple[dict[str, int], int]:
            counts = counts or {}
            counts.setdefault(mark, max(counts.values(), default=0) + len(self.calls))
            return counts, counts[mark]

        return gauges.change(self.caller.setup.database, f"asked:{task['id']}", add, task["thread"])

    def sign(self, task: Task, result: ToolMessage) -> ToolMessage:
        """Providers reuse the ids of calls, and a message with a known id replaces the old one."""
        receipt(result)["request"] = self._request
        return result.model_copy(update={"id": f"{self.mark(task)[:12]}:{result.tool_call_id}"})

    def answers(self, task: Task, results: Iterable[ToolMessage]) -> list[ToolMessage]:
        """Under the ids that the model gave. One from the journal may be another branch's."""
        return [
            self.sign(task, each).model_copy(update={"tool_call_id": asked["id"] or call.id})
            for each, asked, call in zip(results, self.asks, self.calls, strict=True)
        ]


def _with_arguments(call: Call, asked: Mapping[str, Any]) -> Call:
    if "error" in asked:
        return replace(call, problem="The arguments are not one JSON object. Send them again.")
    return replace(call, args=asked["args"])
