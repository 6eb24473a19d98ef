"""The reply that a `tool_node` answers: which task and step it is, and which calls it holds.

The messages are the host's. It may have trimmed them, given them no ids, or sent them down several
branches, so whatever must last is kept in the storage or in the receipts of our results.
"""

import asyncio
import secrets
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from cachetools import LRUCache
from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    HumanMessage,
    ToolMessage,
    convert_to_messages,
)
from langchain_core.runnables import RunnableConfig

from checkrein.errors import UsageError
from checkrein.graph.entry import request_in
from checkrein.graph.position import GraphPosition, branch_of, levels_of, outermost_checkpoint
from checkrein.guard.config import GuardConfig
from checkrein.guard.context import CallContext, HostView
from checkrein.guard.opening import open_task
from checkrein.guard.request import RunHandle
from checkrein.guard.verdicts import Call, dump
from checkrein.runtime.concurrency import KeyedLock
from checkrein.runtime.digests import digest
from checkrein.runtime.langgraph import run_of, runtime_in
from checkrein.runtime.media import Bodies, detached
from checkrein.state import journal
from checkrein.state.attachments import keep_bodies
from checkrein.state.history import ATTACHMENT, FEEDBACK, History, is_request, receipt
from checkrein.state.journal import Draft
from checkrein.state.records import Started, TaskOverrides
from checkrein.state.schema import call_ids
from checkrein.state.store import TaskStore
from checkrein.state.tasks import NewTask, TaskInfo
from checkrein.state.threads import note_outside

_requests: LRUCache[object, str] = LRUCache(20_000)  # by each recent run of a graph, and its place
_listing = threading.Lock()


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


def is_summary(message: BaseMessage) -> bool:
    """Return whether LangChain's middleware has written this in place of earlier messages."""
    return message.additional_kwargs.get("lc_source") == "summarization"


def _as_the_graphs_own(messages: Sequence[BaseMessage], request: str) -> list[BaseMessage]:
    """Relabel user messages that the graph has added within a task. They are not the user's words.

    Such a message stands between two results of one request. `request` is that of the next result.
    """
    known, added = [*messages], list[int]()
    for place, message in reversed([*enumerate(messages)]):
        if heard := receipt(message).get("request"):
            for each in added if heard == request else ():
                known[each] = messages[each].model_copy(update={"id": f"{FEEDBACK}{each}"})
            request, added = heard, []
        elif is_summary(message):
            known[place] = message.model_copy(update={"id": f"{FEEDBACK}{place}"})
        elif is_request(message):
            added.append(place)
    return known


class HostReply:
    """A reply is known by how many calls came before it, so one made anew keeps its step."""

    step: int  # these two are set by `open`
    mark: str  # equal only for this very reply, when the node is run again

    def __init__(
        self,
        guard: GuardConfig,
        messages: list[BaseMessage],
        config: RunnableConfig,
        loop: asyncio.AbstractEventLoop | None,
    ) -> None:
        at, reply = [(i, m) for i, m in enumerate(messages) if isinstance(m, AIMessage)][-1]
        self._guard, self._loop, self.messages = guard, loop, messages[: at + 1]
        self.asks = [*reply.tool_calls, *reply.invalid_tool_calls]
        self._settings = config.get("configurable", {})
        self._thread, self._branch = self._settings.get("thread_id"), branch_of(config)
        self._position = GraphPosition(levels_of(self._settings))
        first = max((i for i, m in enumerate(self.messages) if is_request(m)), default=0)
        self._opening = self.messages[first] if at else HumanMessage("(none)")
        self._request = self._name_request(first, self._position.parents[0])
        if (running := self._running_request(first)) != self._request:
            own = self._opening.model_copy(update={"id": f"{FEEDBACK}{first}"})
            self._request, self.messages[first] = running, own if at else reply
        self.history = History()
        self.history.extend(_as_the_graphs_own(self.messages, self._request))
        self.calls = self._calls()

    def _name_request(self, first: int, node: str) -> str:
        opening = self.messages[first]
        for message in reversed(self.messages[first:]):
            if heard := receipt(message).get("request"):
                return heard
        if opening.id:
            return opening.id
        if self._thread and is_request(opening):
            return digest([first, opening.content])
        return digest(node or secrets.token_hex(8))  # it lasts for this node's tries

    def _running_request(self, first: int) -> str:
        """Return the request that this run of the graph is at work on.

        A user message that turns up in the middle of that work, such as a summary, opens no task.
        """
        run, before = run_of(self._settings), self.messages[:first][-1:]
        if run is None or self._branch:
            return self._request
        key = (run, self._thread, self._position.parents[:-1], self._position.place)
        with _listing:
            if any(isinstance(each, AIMessage) and not call_ids(each) for each in before):
                _requests[key] = self._request  # the last one has had its answer
            return _requests.setdefault(key, self._request)

    def _calls(self) -> list[Call]:
        sources = (int(receipt(each).get("source", "S0")[1:]) for each in self.messages)
        before = max([self.history.calls - len(self.asks), *sources])
        calls: dict[str, Call] = {}
        for number, asked in enumerate(self.asks, before + 1):
            source = f"S{number}"
            name = asked["id"] or source
            call = Call(
                f"{name}:{source}" if name in calls else name, asked["name"] or "", {}, source
            )
            calls[call.id] = _with_arguments(call, asked)
        return [*calls.values()]

    def open(self) -> CallContext:
        """Open the task that all branches of a request share, and this reply's step in it."""
        guard, runtime, redact = self._guard, runtime_in(self._settings), self._guard.redactor()
        request = request_in(self._settings, runtime and runtime.context, guard, "")
        thread = str(self._thread or digest([request.principal.key, self._request])[:16])
        request, inline = replace(request, thread_id=thread), Bodies()
        stored = detached(self._opening, inline)
        for message in self.messages if guard.toolbox.sensitive else ():
            redact.learn([message.text, *(c["args"] for c in getattr(message, "tool_calls", ()))])
        whose: Any = {"thread": thread, "principal": request.principal, "agent": guard.name}
        new = NewTask(
            opening=f"{self._position.place}[{self._request}]",
            host="graph",
            has_deps=request.deps is not None,
            place=self._position.place,
            sender=outermost_checkpoint(self._settings) or secrets.token_hex(8),
            **whose,
        )
        earlier = len(self.messages) - 1
        started = Started(
            0,
            request=stored,
            earlier=earlier,
            pinned=guard.snapshot,
            overrides=TaskOverrides(),
            **whose,
        )

        def count(context: CallContext, _: Sequence[TaskInfo]) -> dict[str, Any]:
            keep_bodies(guard.database, thread, inline)
            if ATTACHMENT in self.history.outside:
                note_outside(guard.database, thread, ATTACHMENT)
            self._count(context.store)
            return {}

        options: Any = {"redact": redact, "hears_user": self._position.hears_user, "tell": count}
        context, _ = open_task(
            guard, request, RunHandle(self._loop), new, started, is_message=True, **options
        )
        # The model is not ours, and may ask otherwise in another branch or after a rewind.
        attempt, branch = outermost_checkpoint(self._settings), self._position.parents[:-1]
        view = HostView(lambda: self.history, attempt, digest([branch, self._branch]), self.mark)
        return replace(context, writing=KeyedLock(), view=view)

    def _count(self, store: TaskStore) -> None:
        """Give the reply its step, and spend its calls once, in the open transaction."""
        database, position = store.database, f"position:{self._branch}{self.calls[0].source}"
        known = journal.find(database, store.id, position)
        self.step = known.record.step if known else journal.last_step(database, store.id) + 1
        store.append(Draft(self.step, "host", None, key=position))
        self.mark = digest([store.id, self.step, [*map(dump, self.calls)]])
        if counted := journal.find(database, store.id, key := f"calls:{self.mark}"):
            allowed = counted.raw["allowed"]
        else:
            allowed = store.meter.take_calls(len(self.calls))
            store.append(Draft(self.step, "host", None, {"allowed": allowed}, key))
        self.calls[allowed:] = [replace(call, over_budget=True) for call in self.calls[allowed:]]

    def sign(self, result: ToolMessage) -> ToolMessage:
        """Give a result its own id. Providers reuse call ids, and a known id replaces a message."""
        receipt(result)["request"] = self._request
        return result.model_copy(update={"id": f"{self.mark[:12]}:{result.tool_call_id}"})

    def answers(self, results: Iterable[ToolMessage]) -> list[ToolMessage]:
        """Return the results under the ids that the model gave."""
        return [
            self.sign(each).model_copy(update={"tool_call_id": asked["id"] or call.id})
            for each, asked, call in zip(results, self.asks, self.calls, strict=True)
        ]


def _with_arguments(call: Call, asked: Mapping[str, Any]) -> Call:
    if "error" in asked:
        return replace(call, problem="The arguments are not one JSON object. Send them again.")
    return replace(call, args=asked["args"])
