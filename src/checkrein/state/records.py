"""The kinds of record in a task's journal.

`data` is what every reader of the trace sees: the program's own ids and figures, and what anyone
else said, redacted. `raw` is exactly what was said, and only recovery and replay read it. An event
that changes the graph's state keeps that change in `raw["update"]`, so that a checkpoint which was
never stored can be made again.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    ToolMessage,
    messages_from_dict,
    messages_to_dict,
)

from checkrein.redaction import Redactor
from checkrein.runtime.media import Attachment, references
from checkrein.state.budget import Budget, Stop, Usage
from checkrein.state.history import attached, receipt
from checkrein.state.principal import Principal
from checkrein.state.schema import Facts, Origin, Plan, Update

Json = dict[str, Any]
Kind = Literal[
    "start",
    "model",
    "feedback",
    "approval",
    "call",
    "settle",
    "order",  # who has asked for an undo, if that is not the task's own user
    "resume",
    "stop",
    "action",  # a move of a stored call. The trace gathers these by action
    # The trace leaves the rest out.
    "held",  # the calls of a reply that has to wait
    "shown",  # what the user had read of a reply that was cut off
    "progress",  # what a running tool has told the user
    "update",  # a change to the graph's state that no other record holds
    "host",  # what a node in the user's own graph must remember
]
Purpose = Literal["step", "context", "summary"]


@dataclass(frozen=True)
class Entry:
    """An event before it is redacted and stored. Each subclass is one kind of record."""

    kind: ClassVar[Kind]
    step: int
    update: Update | None = field(default=None, kw_only=True)

    def data(self, redact: Redactor) -> Json:
        raise NotImplementedError

    def raw(self) -> Json:
        return {"update": dump_update(self.update)} if self.update else {}


def dump_message(message: BaseMessage) -> Json:
    fields = {name: value for name, value in vars(message).items() if value or name == "content"}
    return {"type": message.type, "data": fields}


def load_tool_message(raw: Json) -> ToolMessage:
    """Return the result that a record of the kind `call` holds."""
    return ToolMessage(**raw["message"]["data"])


def dump_update(update: Update) -> Json:
    """Return a node's update as JSON. Its key `node` names that node."""
    return update | {"messages": [*map(dump_message, update.get("messages", ()))]}


def load_update(raw: Json) -> Update:
    update: Update = raw.get("update", {})
    return update | {"messages": messages_from_dict(update.get("messages", ()))}


def _said(redact: Redactor, **said: Any) -> Json:
    return {name: redact(value) for name, value in said.items() if value is not None}


def _listed(files: Sequence[Attachment], redact: Redactor) -> Json:
    listed = [each.dump() | _said(redact, filename=each.filename) for each in files]
    return {"attachments": listed} if listed else {}


@dataclass(frozen=True)
class TaskOverrides:
    """What was set for one task alone, and stays with it."""

    instructions: str = ""
    budget: Budget | None = None
    timezone: str | None = None
    tools: list[str] | None = None  # the only ones that it may be offered

    def dump(self) -> Json:
        given = {name: value for name, value in vars(self).items() if value is not None}
        return given | {"budget": self.budget and vars(self.budget)}

    @classmethod
    def load(cls, stored: Json) -> "TaskOverrides":
        budget = stored["budget"] and Budget(**stored["budget"])
        return cls(stored["instructions"], budget, stored.get("timezone"), stored.get("tools"))


@dataclass(frozen=True, kw_only=True)
class Started(Entry):
    kind = "start"
    thread: str
    request: BaseMessage
    principal: Principal
    agent: str
    pinned: Json
    overrides: TaskOverrides
    earlier: int = 0  # messages before the request
    # Those that a host sent along, which no task has recorded. If a larger graph has added others
    # after the request, they are all there, and so are one more than `earlier`.
    given: Sequence[BaseMessage] = ()
    choice: str | list[str] = "auto"
    instructions: str = ""
    call: Json | None = None  # the tool and arguments, if the task is one call with no model
    delegated: Json | None = None  # for a sub-agent's task: the parent's task, tool and source

    def data(self, redact: Redactor) -> Json:
        facts: Json = {"history": self.earlier, "choice": self.choice, "pinned": self.pinned}
        budget = self.overrides.budget and vars(self.overrides.budget)
        special = {"agent": self.agent, "delegated": self.delegated, "budget": budget}
        facts |= {name: value for name, value in special.items() if value}
        facts |= {"direct": True} if self.call else {}
        facts |= _listed(attached(self.request), redact)
        return facts | _said(
            redact,
            thread_id=self.thread,
            request=self.request.text,
            principal=self._principal(),
            instructions=self.instructions,
        )

    def raw(self) -> Json:
        return super().raw() | {
            "request": self.request.content,
            "principal": self._principal(),
            "history": messages_to_dict(self.given),
            "brief": self.overrides.dump(),
            "call": self.call,
        }

    def _principal(self) -> Json:
        return {**vars(self.principal), "roles": sorted(self.principal.roles)}


@dataclass(frozen=True, kw_only=True)
class Resumed(Entry):
    kind = "resume"
    thread: str
    agent: str
    pinned: Json

    def data(self, redact: Redactor) -> Json:
        named = {"agent": self.agent} if self.agent else {}
        return {"pinned": self.pinned, **named} | _said(redact, thread_id=self.thread)


@dataclass(frozen=True, kw_only=True)
class Asked(Entry):
    """What a model's reply and its failure have in common."""

    kind = "model"
    purpose: Purpose
    plan: Plan | None
    seconds: float
    retries: Sequence[str]

    def data(self, redact: Redactor) -> Json:
        hidden = ("summary", "newest", "spare")
        context = self.plan and {k: v for k, v in self.plan.items() if k not in hidden}
        facts = {"purpose": self.purpose, "context": context, "seconds": self.seconds}
        return facts | _said(redact, retries=self.retries or None)


@dataclass(frozen=True, kw_only=True)
class Replied(Asked):
    message: AIMessage
    model: str
    text: str
    calls: Sequence[Json]
    repairs: Sequence[str]
    used: Usage  # by this reply

    def data(self, redact: Redactor) -> Json:
        tokens = {name: count for name, count in vars(self.used).items() if "tokens" in name}
        facts = {"model": self.model, **tokens}
        said = _said(
            redact, text=self.text or None, calls=self.calls or None, repairs=self.repairs or None
        )
        return super().data(redact) | facts | said

    def raw(self) -> Json:
        return {"purpose": self.purpose, "message": dump_message(self.message)}


@dataclass(frozen=True, kw_only=True)
class Failed(Asked):
    failure: str
    error: str

    def data(self, redact: Redactor) -> Json:
        return super().data(redact) | {"failure": self.failure} | _said(redact, error=self.error)

    def raw(self) -> Json:
        return {"purpose": self.purpose, "failure": self.failure}


@dataclass(frozen=True)
class Corrected(Entry):
    kind = "feedback"
    text: str

    def data(self, redact: Redactor) -> Json:
        return _said(redact, text=self.text)


@dataclass(frozen=True)
class Decided(Entry):
    kind = "approval"
    decision: Json
    approver: str | None
    authenticated: Principal | None
    detached: bool = False  # the task did not go on with it
    withdrawn: bool = False  # the user who had asked took it back

    def data(self, redact: Redactor) -> Json:
        given, edit = self.decision, self.decision["edited_action"]
        facts = {"action": given["action_id"], "decision": given["type"]}
        who: Json = {"approver": self.approver} if self.approver else {}
        who |= {name: True for name in ("detached", "withdrawn") if getattr(self, name)}
        who |= {"roles": sorted(self.authenticated.roles)} if self.authenticated else {}
        return facts | who | _said(redact, reason=given["message"], args=edit and edit["args"])

    def raw(self) -> Json:
        return self.decision


@dataclass(frozen=True, kw_only=True)
class Called(Entry):
    kind = "call"
    result: ToolMessage
    args: Json
    repairs: Sequence[str]
    gates: dict[str, str]
    origins: Sequence[Origin]
    facts: Facts
    version: str | None  # of the tool, if the call got as far as that
    action: str | None
    seconds: float
    attempts: int
    later: str | None
    stop: Stop | None
    detached: bool  # it was run for a decision alone, while its task waited

    def data(self, redact: Redactor) -> Json:
        result, facts = self.result, receipt(self.result)
        said = _said(
            redact,
            tool=result.name,
            args=self.args,
            result=_page_masked(result, redact),
            origins=self.origins or None,
            repairs=self.repairs or None,
        )
        # A file in a sensitive field is masked with it.
        files = references(json.loads(result.text)) if facts.get("outside") else ()
        return {
            "id": result.tool_call_id,
            "source": facts["source"],
            "version": self.version,
            "gates": self.gates,
            "action": self.action,
            "seconds": self.seconds,
            "attempts": self.attempts,
            "size": len(result.text),
            "error": facts.get("error"),
            "stop": self.stop and self.stop.value,
            **({"later": self.later} if self.later else {}),
            **({"detached": True} if self.detached else {}),
            **_listed([each for each in files if each.id in said["result"]], redact),
        } | said

    def raw(self) -> Json:
        said = {"args": self.args, "message": dump_message(self.result), "origins": self.origins}
        return said | ({"facts": self.facts} if self.facts else {})


def _page_masked(result: ToolMessage, redact: Redactor) -> str:
    """A page that was read from inside a sensitive field no longer shows the field's name."""
    if result.name != "read_result" or "data" not in (shown := json.loads(result.text)):
        return result.text
    path = receipt(result).get("path", "")
    return json.dumps({**shown, "data": redact.page(path, shown["data"])}, ensure_ascii=False)


@dataclass(frozen=True)
class Settled(Entry):
    kind = "settle"
    action: str
    status: str
    by: str | None

    def data(self, redact: Redactor) -> Json:
        return {"action": self.action, "status": self.status} | ({"by": self.by} if self.by else {})


@dataclass(frozen=True)
class Ending:
    """What a stop leaves for the caller."""

    detail: str | None = None
    answer: str | None = None
    output: Any = None
    summary: str | None = None
    sources: Sequence[str] = ()
    unverified: bool = False
    pending: Sequence[Json] = ()
    unknown_links: Sequence[str] = ()


CANCELLED = "The run was cancelled."
GAVE_UP = "Its caller closed the stream or gave up waiting."


@dataclass(frozen=True)
class Ended(Entry):
    kind = "stop"
    stop: Stop
    ending: Ending

    def data(self, redact: Redactor) -> Json:
        end = self.ending
        facts: Json = {"stop": self.stop.value}
        if end.pending:
            facts["pending"] = [
                {**each, **_said(redact, args=each["args"], reason=each["reason"])}
                for each in end.pending
            ]
        else:
            facts |= {"sources": [*end.sources], "unverified": end.unverified}
        return facts | _said(
            redact, detail=end.detail, answer=end.answer, output=end.output, summary=end.summary
        )
