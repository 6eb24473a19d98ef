"""The reply that a guard answers in somebody else's graph: its task, its step and its calls.

The messages are the host's. It may have trimmed them, given them no ids, or sent them down several
branches, so whatever must last is kept in the storage or in the receipts of our results.
"""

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

from checkrein.errors import NotOwner, UsageError
from checkrein.graph.position import branch_of, levels_of, line_of
from checkrein.guard.context import CallContext, HostView
from checkrein.guard.held import HeldReply, read_held
from checkrein.guard.verdicts import Call, dump
from checkrein.integrations.host_node import HostNode
from checkrein.integrations.strangers import STRANGER
from checkrein.redaction import Redactor
from checkrein.runtime.concurrency import KeyedLock
from checkrein.runtime.digests import digest
from checkrein.runtime.langgraph import run_of
from checkrein.state import journal
from checkrein.state.history import FEEDBACK, History, is_request, receipt, said_before
from checkrein.state.journal import Draft
from checkrein.state.schema import call_ids
from checkrein.state.store import TaskStore
from checkrein.state.tasks import TaskInfo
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


def is_added(message: BaseMessage) -> bool:
    """Return whether LangChain's middleware says that it has written this, as for a summary."""
    return message.type == "human" and "lc_source" in message.additional_kwargs


def as_feedback(message: BaseMessage, place: int) -> BaseMessage:
    """Return a user-role message under an id that says that a program has written it."""
    return (
        message.model_copy(update={"id": f"{FEEDBACK}{place}"}) if is_request(message) else message
    )


def _as_the_graphs_own(messages: Sequence[BaseMessage], request: str) -> list[BaseMessage]:
    """Relabel user messages that the graph has added within a task. They are not the user's words.

    Such a message stands between two results of one request. `request` is that of the next result.
    """
    known, added = [*messages], list[int]()
    for place, message in reversed([*enumerate(messages)]):
        if heard := receipt(message).get("request"):
            for each in added if heard == request else ():
                known[each] = as_feedback(messages[each], each)
            request, added = heard, []
        elif is_added(message):
            known[place] = as_feedback(message, place)
        elif is_request(message):
            added.append(place)
    return known


class HostReply:
    """The newest reply in a host's messages, with its request, its history and its calls.

    A reply is known by how many calls came before it, so one made anew keeps its step.
    """

    step: int  # these two are set by `open`
    mark: str  # equal only for this very reply, when the node is run again

    def __init__(self, node: HostNode, messages: list[BaseMessage]) -> None:
        at, reply = [(i, m) for i, m in enumerate(messages) if isinstance(m, AIMessage)][-1]
        self.node, self.reply, self.messages = node, reply, messages[: at + 1]
        self.asks = [*reply.tool_calls, *reply.invalid_tool_calls]
        self._branch = "" if node.in_agent else branch_of(node.config)
        first = max((i for i, m in enumerate(self.messages) if is_request(m)), default=0)
        self._opening = self.messages[first] if at else HumanMessage("(none)")
        self._request = self._name_request(first)
        if (running := self._running_request(first)) != self._request:
            self._request = running
            self.messages[first] = as_feedback(self.messages[first], first)
        self.history = History()
        self.history.extend(_as_the_graphs_own(self.messages, self._request))
        self.calls = self._calls()

    def mark_outside(self) -> None:
        """Count the results of the graph's other tools as outside content, if not trusted."""
        guard = self.node.guard
        self.history.distrust_all_but({*guard.trusted, *guard.toolbox.contracts})

    def _name_request(self, first: int) -> str:
        """Return a lasting name for the user's request, which is the message at `first`."""
        opening = self.messages[first]
        for message in reversed(self.messages[first:]):
            if heard := receipt(message).get("request"):
                return heard
        if opening.id:
            return opening.id
        if self.node.settings.get("thread_id") and is_request(opening):
            return digest([first, opening.content])
        outermost = levels_of(self.node.settings)[0]
        return digest(outermost or secrets.token_hex(8))  # it lasts for this node's tries

    def _running_request(self, first: int) -> str:
        """Return the request that this run of the graph is at work on.

        A user message that turns up in the middle of that work, such as a summary, opens no task.
        """
        run, before = run_of(self.node.settings), self.messages[:first][-1:]
        if not run or self._branch:
            return self._request
        key = (run, self.node.settings.get("thread_id"), self.node.outer, self.node.position.place)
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
        guard, redact = self.node.guard, self.node.guard.redactor()
        for message in self.messages if guard.toolbox.sensitive else ():
            redact.learn([message.text, *(c["args"] for c in getattr(message, "tool_calls", ()))])
        context = self._enter_task(redact)
        # The model is not ours, and may ask otherwise in another branch or after a rewind.
        line = line_of(self.node.settings, levels_of(self.node.settings))
        view = HostView(lambda: self.history, line, self.mark)
        return replace(context, writing=KeyedLock(), view=view)

    def _enter_task(self, redact: Redactor) -> CallContext:
        def count(context: CallContext, _: Sequence[TaskInfo]) -> None:
            self._count(context.store)

        earlier = len(self.messages) - 1
        try:
            more = {"redact": redact, "said_before": said_before(self.history.messages)}
            return self.node.open(self._request, self._opening, earlier, count, **more)
        except NotOwner:
            # The graph keeps this reply, and the owner's next run would carry it out.
            if not self.node.find(self._request):
                note_outside(self.node.guard.database, self.node.request("").thread_id, STRANGER)
            raise

    def _find_step(self, store: TaskStore, position: str) -> int:
        known = journal.find(store.database, store.id, key := f"position:{position}")
        step = known.record.step if known else journal.last_step(store.database, store.id) + 1
        store.append(Draft(step, "host", None, key=key))
        return step

    def _step_in(self, store: TaskStore) -> int:
        return self._find_step(store, self._branch + self.calls[0].source)

    def _count(self, store: TaskStore) -> None:
        """Give the reply its step, and spend its calls once, in the open transaction."""
        self.step = self._step_in(store)
        self.mark = digest([store.id, self.step, [*map(dump, self.calls)]])
        if counted := journal.find(store.database, store.id, key := f"calls:{self.mark}"):
            allowed = counted.raw["allowed"]
        else:
            allowed = store.meter.take_calls(len(self.calls))
            store.append(Draft(self.step, "host", None, {"allowed": allowed}, key))
        self.calls[allowed:] = [replace(call, over_budget=True) for call in self.calls[allowed:]]

    def held(self, store: TaskStore) -> HeldReply | None:
        """Return this reply's calls as they were kept at its pause, if it has had one."""
        held = read_held(store.database, store.id, self.step)
        return held if held and held.host.get("mark") == self.mark else None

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
