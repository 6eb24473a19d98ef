"""What the messages say about a thread, gathered as they arrive so that no step rereads them."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, TypedDict, cast

from langchain_core.messages import AIMessage, BaseMessage, SystemMessage, ToolMessage

from checkrein.runtime.media import Attachment, detached, is_media, references
from checkrein.runtime.tokens import estimate_tokens
from checkrein.state.schema import call_ids

FEEDBACK = "feedback:"  # starts the id of a user-role message that the program wrote
NOTICE = "notice:"  # starts the id of a message for a chat's user, which the model never gets
HIDDEN = "do-not-render-"  # chat clients leave out a message whose id starts with this
ACTION_KEYS = ("action", "unknown", "waiting")  # under which a receipt names a write
BLOCKED = "checkrein_blocked"  # marks a message that a provider's content filter has refused
GIVEN = "checkrein"  # in the `additional_kwargs` of a request that the program wrote
RECEIPT = "receipt"  # in the `response_metadata` of a result whose tool gave an artifact
STOPPED_HERE = "\n\n(The user stopped this reply here.)"
OUT_OF_TIME = "\n\n(The time ran out here.)"
ATTACHMENT = "an attachment"  # stands for the tool, when a user's file is the outside content
HISTORY = "earlier messages"  # and this, when those that a caller gave may rest on some
OUTSIDE = "outside"  # in a reply's `response_metadata`: what its thread had read, or "" for nothing
_OVERHEAD = 6  # tokens of a chat template around one message or call

Kind = Literal["system", "user", "answer", "results", "errors", "feedback", "orphan"]


class Receipt(TypedDict, total=False):
    """What the program knows of a result, and the model never sees. As a rule, its `artifact`."""

    source: str
    task: str
    request: str  # the user's message, for a `tool_node`, whose graph may trim that away
    fingerprint: str
    error: str
    action: str  # the write that this result confirms
    unknown: str  # the write whose outcome this result does not know
    waiting: str  # the ticket of the call, while this stands in for its result
    settled: str  # the write whose settlement this result reports
    reused: bool  # that write had been done before
    wrote: bool  # a sub-agent, which this result is from, may have changed something
    refused: Literal["gate", "person"]  # the call did not get as far as its tool
    gist: str  # of a read or a refusal; see `guard/loops.py`
    question: bool  # a person was asked something, and has answered
    unverified: bool  # it is a sub-agent's answer that may be untrue
    read: bool
    empty: bool
    outside: bool
    paged: bool  # the whole result is in the results table
    covers: str
    kept: list[str]  # the fields that stay when it is shrunk
    path: str  # the part of another result that this page shows
    found: list[str]  # tools that this result puts on offer
    more: bool  # it holds files that did not go with it
    attachments: list[dict[str, Any]]  # references to the files that the model gets with it


def receipt(message: BaseMessage) -> Receipt:
    if not isinstance(message, ToolMessage):
        return {}
    kept = message.response_metadata.get(RECEIPT) or message.artifact
    return cast(Receipt, kept if isinstance(kept, dict) and "task" in kept else {})


def with_artifact(result: ToolMessage, artifact: Any) -> ToolMessage:
    """Return the result with its tool's own artifact. The receipt moves to its metadata."""
    moved = {"artifact": artifact, "response_metadata": {RECEIPT: receipt(result)}}
    return result.model_copy(update=moved)


def is_request(message: BaseMessage) -> bool:
    """Whether this message opens a task."""
    return message.type == "human" and not (message.id or "").startswith(
        (FEEDBACK, HIDDEN + FEEDBACK)
    )


def without_notices(messages: Sequence[BaseMessage]) -> list[BaseMessage]:
    return [message for message in messages if not (message.id or "").startswith(NOTICE)]


def said_before(messages: Sequence[BaseMessage]) -> list[Any]:
    """Return the contents of the requests before the newest."""
    return [each.content for each in messages if is_request(each)][:-1]


def is_said_by_user(message: BaseMessage) -> bool:
    return is_request(message) and GIVEN not in message.additional_kwargs


def newest_request(messages: Sequence[BaseMessage]) -> BaseMessage | None:
    """Return the newest request. One with no id was only added for the model, and is skipped."""
    return next((each for each in reversed(messages) if each.id and is_request(each)), None)


def attached(message: BaseMessage) -> list[Attachment]:
    """The files that go to the model with this message."""
    if message.type == "ai":
        return []
    return references(message.content) or references(receipt(message).get("attachments"))


def _sendable(message: BaseMessage) -> BaseMessage:
    """Return a stand-in for a blocked message, which would make every later request fail too."""
    if BLOCKED not in message.additional_kwargs:
        return message
    text = "(Left out, because a content filter has refused it.)"
    if not isinstance(message, ToolMessage):
        return message.model_copy(update={"content": text})
    facts = receipt(message) | {"attachments": []}
    content = json.dumps({"source": facts.get("source"), "data": text})
    bare = {"artifact": facts, "response_metadata": {}}
    return message.model_copy(update={"content": content, **bare})


def _size(texts: Callable[[BaseMessage], list[str]], message: BaseMessage) -> int:
    sent = filter(None, texts(message))
    files = sum(each.tokens for each in attached(message))
    return (sum(estimate_tokens(text) + _OVERHEAD for text in sent) or _OVERHEAD) + files


@dataclass(slots=True)
class Entry:
    """Messages that stay or go together: one message, or a reply with its results."""

    kind: Kind
    messages: list[BaseMessage]
    size: Callable[[BaseMessage], int]
    stub: "Entry | None" = None  # its shrunk form, once that has been needed
    open_calls: dict[str, str] = field(default_factory=dict)  # their tools, by call id
    _counted: int = 0  # of its messages
    _tokens: int = 0

    @property
    def tokens(self) -> int:
        """Counted on first use, since most of a long thread has left the window for good."""
        while self._counted < len(self.messages):
            self._tokens += self.size(self.messages[self._counted])
            self._counted += 1
        return self._tokens


@dataclass
class TaskProgress:
    """The part of the history that belongs to one task."""

    request: int = 0  # index of the entry that holds it
    calls: int = 0
    passed: int = 0  # of its calls, those that no gate has refused
    asked: Counter[str] = field(default_factory=Counter)  # identical requests, by fingerprint
    written: dict[str, str] = field(default_factory=dict)  # completed actions, by fingerprint
    empty: Counter[str] = field(default_factory=Counter)  # empty reads, by tool
    delivered: set[str] = field(default_factory=set)  # tools that have returned something
    failing: set[str] = field(default_factory=set)  # tools whose latest read failed
    # The tools of requests that ended in an error, by fingerprint. Unreadable ones go by the tool.
    failed: dict[str, str] = field(default_factory=dict)
    gists: set[str] = field(default_factory=set)  # of its results
    stale: int = 0  # replies in a row that have brought no new one
    _counted: object = None  # the last reply that `stale` has taken in

    def note_gist(self, gist: str | None, reply: object) -> None:
        if gist not in self.gists:
            self.gists.update([gist] if gist else [])
            self.stale = 0
        elif reply is not self._counted:
            self.stale += 1
        self._counted = reply

    def is_unverified(self, writes: Collection[str]) -> bool:
        """Return whether an answer may claim what the task has not read or done."""
        return bool(self.failing) or any(tool in writes for tool in self.failed.values())

    def note_write(self, fingerprint: str, action: str) -> None:
        """Note a write, and restart the counts of repeats, since the world has changed.

        Reads always start again. The other writes do so only if this one is new.
        """
        new = fingerprint not in self.written
        self.written.setdefault(fingerprint, action)
        still = [fingerprint] if new else self.written
        self.asked = Counter({key: self.asked[key] for key in still})


class History:
    """An index of a thread's messages: their entries, results, writes and outside content.

    `texts` gives what is sent of a message, and so what counts against the window.
    """

    def __init__(self, texts: Callable[[BaseMessage], list[str]] = lambda m: [m.text]) -> None:
        self.size = partial(_size, texts)
        self.messages: list[BaseMessage] = []
        self.entries: list[Entry] = []
        self.task = TaskProgress()
        self.system: list[int] = []
        self.calls = 0
        self.call_ids: set[str] = set()
        self.sources: dict[str, ToolMessage] = {}
        self.outside: dict[str, None] = {}  # tools that brought outside content, in order
        self.read_from: dict[str, None] = {}  # tools that have answered, whatever they said then
        self._unmarked: dict[str, None] = {}  # tools with a result that carries no receipt
        self.actions: set[str] = set()  # the writes that a result speaks of
        # Each result as its task and call id. One with no receipt has its tool in the task's place.
        self.results: set[tuple[str, str]] = set()
        self.known_tools: dict[str, None] = {}  # tools that were used or found, oldest first
        # Results that may yet change, by task and source: unknown, still to come, or settled.
        self.provisional: dict[tuple[str, str], ToolMessage] = {}
        self.unheard: dict[str, str] = {}  # calls whose outcome the model lacks, by fingerprint
        self._progress: dict[str | None, TaskProgress] = {}  # of each task, by its request's id
        self.paged = False
        self.has_attachments = False

    @property
    def request(self) -> BaseMessage:
        return self.entries[self.task.request].messages[0]

    def extend(self, messages: Sequence[BaseMessage]) -> None:
        self.messages += messages
        for message in map(self._note_attachments, map(_sendable, without_notices(messages))):
            if isinstance(message, ToolMessage):
                calls = self.entries[-1].open_calls if self.entries else {}
                asked = calls.pop(message.tool_call_id, None)
                self._note_origin(message, message.name or asked or "")
                if asked is not None:
                    self._add_result(message)
                    continue
            self.entries.append(entry := Entry(self._open(message), [message], self.size))
            if isinstance(message, AIMessage):
                requests = (*message.tool_calls, *message.invalid_tool_calls)
                entry.open_calls = {call["id"] or "": call["name"] or "" for call in requests}

    def _note_attachments(self, message: BaseMessage) -> BaseMessage:
        """An entry holds references, also where a client's message holds the files."""
        message = detached(message)
        self.has_attachments |= bool(files := attached(message))
        if isinstance(message.content, list) and (files or any(map(is_media, message.content))):
            self.outside[ATTACHMENT] = None
        return message

    def distrust_all_but(self, tools: Collection[str]) -> None:
        """Count as outside content the results of other tools, which have passed no guard."""
        self.outside |= {name: None for name in self._unmarked if name not in tools}

    def _note_origin(self, result: ToolMessage, tool: str) -> None:
        """Note a result's writes and outside content. A host may send it back as bare text."""
        facts: Mapping[str, object] = receipt(result)
        self.results.add((str(facts.get("task", tool)), result.tool_call_id))
        self.actions.update(str(facts[n]) for n in ACTION_KEYS if n in facts)
        if not facts or facts.get("read"):
            self.read_from[tool] = None
        if not facts:
            self._unmarked[tool or "a tool"] = None
            with suppress(ValueError, TypeError, RecursionError):
                facts = dict(json.loads(result.text))
        if facts.get("outside"):
            self.outside[tool or "a tool"] = None

    def _open(self, message: BaseMessage) -> Kind:
        if isinstance(message, AIMessage):
            ids = call_ids(message)
            if source := message.response_metadata.get(OUTSIDE):
                self.outside[str(source)] = None
            self.call_ids.update(ids)
            self.calls += len(ids)
            self.task.calls += len(ids)
            return "errors" if ids else "answer"  # until one of its calls succeeds
        if isinstance(message, ToolMessage):
            return "orphan"
        if isinstance(message, SystemMessage):
            self.system.append(len(self.entries))
            return "system"
        if not is_request(message):
            return "feedback"
        given = message.additional_kwargs.get(GIVEN)
        earlier = (
            self._progress.get(str(given.get("continues"))) if isinstance(given, dict) else None
        )
        self.task = self._progress[message.id] = earlier or TaskProgress(request=len(self.entries))
        return "user"

    def _add_result(self, message: ToolMessage) -> None:
        entry, facts, tool = self.entries[-1], receipt(message), message.name or ""
        entry.messages.append(message)
        # An unknown write is no error to forget: the model must go on knowing that it may be done.
        if message.status != "error" or "unknown" in facts or "waiting" in facts:
            entry.kind = "results"
        call = (facts.get("task", ""), facts.get("source", ""))
        is_new = not self.provisional.pop(call, None) and facts.get("error") != "skipped"
        if is_new and "fingerprint" in facts:  # a late result is no second request
            self.task.asked[facts["fingerprint"]] += 1
        awaited = facts.get("unknown") or facts.get("waiting")
        if awaited or "settled" in facts:
            self.provisional[call] = message
        if awaited:
            self.unheard[facts.get("fingerprint", "")] = awaited
        elif facts.get("error") not in ("pending", "skipped"):
            self.unheard.pop(facts.get("fingerprint", ""), None)
        if "source" in facts:
            self.calls = max(self.calls, int(facts["source"][1:]))  # a host may have trimmed some
            if message.status != "error":
                self.sources[facts["source"]] = message
        self.paged |= facts.get("paged", False) or facts.get("more", False)
        for name in (tool, *facts.get("found", ())):
            self.known_tools.pop(name, None)
            self.known_tools[name] = None
        self.task.note_gist(facts.get("gist"), entry)
        self._note_progress(tool, facts)

    def _note_progress(self, tool: str, facts: Receipt) -> None:
        task, key = self.task, facts.get("fingerprint", tool)
        task.passed += facts.get("refused") != "gate"
        if "error" in facts:  # a corrected request has another fingerprint
            task.failed[tool if facts["error"] == "invalid_arguments" else key] = tool
        else:
            task.failed.pop(key, None)
            task.failed.pop(tool, None)
        if facts.get("reused"):
            task.written.setdefault(facts["fingerprint"], facts["action"])
        elif "action" in facts:
            task.note_write(facts["fingerprint"], facts["action"])
        elif facts.get("wrote"):
            task.asked = Counter({facts["fingerprint"]: task.asked[facts["fingerprint"]]})
        if facts.get("empty"):
            task.empty[tool] += 1
        elif facts.get("unverified") or (facts.get("read") and "error" in facts):
            task.failing.add(tool)
        elif facts.get("read"):
            task.failing.discard(tool)
            task.delivered.add(tool)


def blocked_newest(history: History) -> list[BaseMessage]:
    """Return the request or the results that the model had not yet taken, marked as blocked."""
    names = {m.id for m in history.entries[-1].messages if m.type != "ai"}
    return [
        each.model_copy(update={"additional_kwargs": each.additional_kwargs | {BLOCKED: True}})
        for each in history.messages
        if each.id in names and getattr(each, "status", None) != "error"
    ]
