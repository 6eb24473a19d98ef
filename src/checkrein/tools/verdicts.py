"""A call, and what the gates can make of it. A checkpoint holds these as JSON."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from checkrein.errors import Code, ToolError
from checkrein.runtime.digests import digest
from checkrein.state.budget import Stop, Stopped
from checkrein.state.schema import Origin, StoredCall


@dataclass(frozen=True)
class Call:
    """What the model has asked for. With a `problem`, its request could not be read."""

    id: str
    tool: str
    args: dict[str, Any]
    source: str
    repairs: Sequence[str] = ()
    problem: str | None = None
    ticket: str | None = None  # set when it goes on with a call of an earlier task


@dataclass(frozen=True, kw_only=True)
class Intent:
    """The write that a call stands for, as it was when it was judged."""

    action: str
    mode: str | None
    shown: dict[str, Any] | None  # the values that the tool is to get
    contract: str | None  # the tool's hash
    repeat: bool = False  # an earlier call has asked for this very action
    again: bool = False  # the model asks for a write a second time, knowing of the first
    approver: str | None = None


@dataclass(frozen=True, kw_only=True)
class Judged:
    call: Call
    gates: dict[str, str]  # what each gate said
    fingerprint: str | None = None
    values: dict[str, Any] | None = None  # the arguments, if validation made defaults for them
    notes: dict[str, Any] = field(default_factory=dict)  # shown to the model beside the result
    origins: list[Origin] = field(default_factory=list)
    intent: Intent | None = None

    @property
    def shown(self) -> dict[str, Any]:
        """The values that its tool is to get."""
        shown = self.intent.shown if self.intent else self.values
        return self.call.args if shown is None else shown

    def ticket(self, task: str) -> str:
        """What the call is known by while it waits, also once its task is over."""
        if self.intent:
            return self.intent.action
        return self.call.ticket or digest([task, self.call.source, self.fingerprint])


@dataclass(frozen=True, kw_only=True)
class Refused(Judged):
    error: ToolError
    stop: Stopped | None = None  # set when this call ends the task


@dataclass(frozen=True, kw_only=True)
class Ready(Judged):
    """It may run."""


@dataclass(frozen=True, kw_only=True)
class Awaiting(Judged):
    """It may run once a person has approved it."""

    reason: str

    @property
    def action(self) -> str:
        """A read that awaits a decision was given its ticket when it was judged."""
        return self.ticket("")


Verdict = Refused | Ready | Awaiting


def findings(judged: Judged, **changes: Any) -> dict[str, Any]:
    """What one kind of verdict hands on to another."""
    return {name: getattr(judged, name) for name in Judged.__annotations__} | changes


def dump(each: Call | Verdict) -> StoredCall:
    call = each if isinstance(each, Call) else each.call
    more: dict[str, Any] = {"repairs": [*call.repairs], "ticket": call.ticket}
    if isinstance(each, Judged):
        more |= findings(each, call=None, intent=None) | (vars(each.intent) if each.intent else {})
    match each:
        case Call(problem=str(problem)):
            more["error"] = ["invalid_arguments", problem]
        case Refused(error=error, stop=stop):
            more["error"] = [error.code, error.message]
            more["stop"] = stop and [stop.stop.value, stop.detail]
        case Awaiting(reason=reason):
            more["ask"] = reason
    kept = {name: value for name, value in more.items() if value or (name, value) == ("shown", {})}
    named = {"id": call.id, "tool": call.tool, "args": call.args, "source": call.source}
    return cast(StoredCall, named | kept)


def load(stored: StoredCall) -> Call | Verdict:
    return load_verdict(stored) if is_judged(stored) else load_call(stored)


def load_call(stored: StoredCall) -> Call:
    problem = stored["error"][1] if "error" in stored and not is_judged(stored) else None
    named = (stored["id"], stored["tool"], stored["args"], stored["source"])
    return Call(*named, stored.get("repairs", ()), problem, stored.get("ticket"))


def is_judged(stored: StoredCall) -> bool:
    return "gates" in stored


def load_verdict(stored: StoredCall) -> Verdict:
    found: dict[str, Any] = {
        "call": load_call(stored),
        "gates": dict(stored["gates"]),
        **{name: stored.get(name) for name in ("fingerprint", "values")},
        "notes": stored.get("notes", {}),
        "origins": stored.get("origins", []),
    }
    if "action" in stored:
        written: dict[str, Any] = {name: stored.get(name) for name in Intent.__annotations__}
        found["intent"] = Intent(**written)
    if error := stored.get("error"):
        stop = Stopped(Stop(stored["stop"][0]), stored["stop"][1]) if "stop" in stored else None
        return Refused(**found, error=ToolError(cast(Code, error[0]), error[1]), stop=stop)
    return Awaiting(**found, reason=stored["ask"]) if "ask" in stored else Ready(**found)
