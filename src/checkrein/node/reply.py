"""The reply that a `tool_node` answers: which task and step it is, and which calls it holds."""

import asyncio
import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, convert_to_messages
from langchain_core.runnables import RunnableConfig

from checkrein.digests import digest
from checkrein.errors import UsageError
from checkrein.graph.entry import CALLER, find_caller
from checkrein.setup import Setup
from checkrein.state import gauges
from checkrein.state.database import FORMAT
from checkrein.state.history import is_request
from checkrein.state.schema import Task
from checkrein.state.tasks import Opening, check_owner, open_task
from checkrein.tools.verdicts import Call


def messages_of(state: Any, key: str) -> list[BaseMessage]:
    found = state.get(key) if isinstance(state, Mapping) else getattr(state, key, state)
    messages = convert_to_messages(found) if isinstance(found, list) else []
    if not any(isinstance(message, AIMessage) for message in messages):
        raise UsageError(f"tool_node needs a state whose {key!r} holds a model's reply.")
    return messages


class Reply:
    """It is known by how many calls came before it, so one that is made anew keeps its place."""

    def __init__(
        self,
        setup: Setup,
        messages: list[BaseMessage],
        config: RunnableConfig,
        loop: asyncio.AbstractEventLoop | None,
    ) -> None:
        at, self._message = [(i, m) for i, m in enumerate(messages) if isinstance(m, AIMessage)][-1]
        self.messages = messages[: at + 1]
        self.asks = [*self._message.tool_calls, *self._message.invalid_tool_calls]
        settings = config.get("configurable", {})
        caller = self.caller = find_caller(setup, {"configurable": settings | {CALLER: None}}, loop)
        path = config.get("metadata", {}).get("langgraph_path", ())
        self._levels = settings.get("checkpoint_ns", "").split("|")
        branch = "".join(f"[{step}]" for step in path if type(step) is int)
        caller.place = replace(caller.place, parents=tuple(self._levels), branch=branch)
        caller.shared = True  # the model is not ours, and may ask otherwise after a rewind
        self._first = max((i for i, m in enumerate(self.messages) if is_request(m)), default=0)
        self.request = self.messages[self._first] if at else HumanMessage("(none)")

    def open(self) -> Task:
        """It uses the database."""
        caller, database = self.caller, self.caller.setup.database
        request = self.request.id or digest([self._first, self.request.content])
        # With no thread, a request's id names one. Failing that, it lasts for this node's tries.
        known = self.request.id or self._levels[0] or secrets.token_hex(8)
        thread = caller.thread_id or digest([caller.principal.key, known])[:16]
        check_owner(database, thread, caller.principal, claim=True)
        name = "|".join(caller.place.path) + caller.place.branch + request
        task = open_task(database, Opening(thread=thread, name=name, principal=caller.principal))
        before = self.calls()[0].source

        def number(steps: Any, _: float) -> tuple[list[str], int]:
            steps = [*dict.fromkeys([*(steps or ()), before])]
            return steps, steps.index(before) + 1

        return Task(
            format=FORMAT,
            id=task,
            thread=thread,
            owner=caller.principal.key,
            request=request,
            step=gauges.change(database, f"steps:{task}", number, thread),
            choice="auto",
            corrections=0,
            scale=1.0,
            direct=True,
        )

    def calls(self) -> list[Call]:
        first = self.caller.history(self.messages).calls - len(self.asks) + 1
        return [_call(asked, f"S{number}") for number, asked in enumerate(self.asks, first)]


def _call(asked: Mapping[str, Any], source: str) -> Call:
    call = Call(asked["id"] or source, asked["name"] or "", {}, source)
    if "error" in asked:
        return replace(call, problem="The arguments are not one JSON object. Send them again.")
    return replace(call, args=asked["args"])
