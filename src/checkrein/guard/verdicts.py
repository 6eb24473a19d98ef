"""A call, and what the gates can make of it. A checkpoint holds these as JSON."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

from checkrein.errors import Code, ToolError
from checkrein.runtime.digests import digest
from checkrein.state.budget import Stop, Stopped
from checkrein.state.calls import RUNNABLE, CallRow
from checkrein.state.schema import Facts, Origin, StoredCall


@dataclass(frozen=True)
class Call:
    """What the model has asked for. With a `problem`, its request could not be read."""

    id: str
    tool: str
    args: dict[str, Any]
    source: str
    repairs: Sequence[str] = ()
    problem: str | None = None
    ticket: str | None = None  # the id of its row, where that cannot be worked out
    over_budget: bool = False  # the task had no calls left for it

    @property
    def request(self) -> str:
        """A digest of the call as the model wrote it."""
        return digest([self.source, self.tool, self.args])


@dataclass(frozen=True, kw_only=True)
class Intent:
    """The write that a call stands for, as it was when it was judged."""

    action: str
    mode: str | None
    shown: dict[str, Any] | None  # the values that the tool is to get
    contract: str | None  # the tool's hash
    repeat: bool = False  # the action is that of an earlier call, which this one duplicates
    again: bool = False  # the model asks for a write a second time, knowing of the first
    approver: str | None = None
    once: str | None = None  # the business action that it is


@dataclass(frozen=True, kw_only=True)
class Judged:
    """A call with what the gates found. Each of its subclasses is one verdict."""

    call: Call
    gates: dict[str, str]  # what each gate said
    fingerprint: str | None = None
    values: dict[str, Any] | None = None  # the arguments, if validation made defaults for them
    notes: dict[str, Any] = field(default_factory=dict)  # shown to the model beside the result
    origins: list[Origin] = field(default_factory=list)
    facts: Facts = field(default_factory=Facts)
    intent: Intent | None = None

    @property
    def shown(self) -> dict[str, Any]:
        """The values that its tool is to get."""
        shown = self.intent.shown if self.intent else self.values
        return self.call.args if shown is None else shown

    @property
    def is_duplicate(self) -> bool:
        """Whether it stands for the action of an earlier call, and so has no row of its own."""
        return bool(self.intent and self.intent.repeat)

    def ticket(self, task: str) -> str:
        """Return the id that the call has, or would have, in the table of calls."""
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


Verdict = Refused | Ready | Awaiting


def refused(judged: Judged, error: ToolError, **gates: str) -> Refused:
    return Refused(**judged_fields(judged, gates=judged.gates | gates), error=error)


def awaiting(judged: Judged, reason: str) -> Awaiting:
    return Awaiting(**judged_fields(judged, gates=judged.gates | {"approve": "ask"}), reason=reason)


def judged_fields(judged: Judged, **changes: Any) -> dict[str, Any]:
    """Return the fields that all verdicts share, to make a verdict of another kind from."""
    return {name: getattr(judged, name) for name in Judged.__annotations__} | changes


def dump(each: Call | Judged) -> StoredCall:
    call = each if isinstance(each, Call) else each.call
    more: dict[str, Any] = {"repairs": [*call.repairs], "ticket": call.ticket}
    more["over_budget"] = call.over_budget
    if isinstance(each, Judged):
        more |= judged_fields(each, call=None, intent=None) | (
            vars(each.intent) if each.intent else {}
        )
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
    more = (stored.get("ticket"), stored.get("over_budget", False))
    return Call(*named, stored.get("repairs", ()), problem, *more)


def is_judged(stored: StoredCall) -> bool:
    return "gates" in stored


def load_verdict(stored: StoredCall) -> Verdict:
    found: dict[str, Any] = {
        "call": load_call(stored),
        "gates": dict(stored["gates"]),
        **{name: stored.get(name) for name in ("fingerprint", "values")},
        "notes": stored.get("notes", {}),
        "origins": stored.get("origins", []),
        "facts": stored.get("facts", {}),
    }
    if "action" in stored:
        written: dict[str, Any] = {name: stored.get(name) for name in Intent.__annotations__}
        found["intent"] = Intent(**written)
    if error := stored.get("error"):
        stop = Stopped(Stop(stored["stop"][0]), stored["stop"][1]) if "stop" in stored else None
        return Refused(**found, error=ToolError(cast(Code, error[0]), error[1]), stop=stop)
    return Awaiting(**found, reason=stored["ask"]) if "ask" in stored else Ready(**found)


def as_stored(call: Call, row: CallRow) -> Verdict:
    """Return a call's verdict as its row now has it, after any decision, expiry or withdrawal."""
    assert row.verdict
    stored = load_verdict(row.verdict)
    stored = replace(stored, call=replace(stored.call, id=call.id, ticket=row.id))
    if isinstance(stored, Awaiting) and row.status != "pending":
        return refused(stored, row.failure, approve=str(row.status))
    return stored


def still_waiting(row: CallRow) -> Stopped:
    """Return the stop for a call that has not ended, in words for the model."""
    if row.status == "pending":
        detail = f"{row.tool} has not been done. It awaits a person's decision."
    elif row.status in RUNNABLE:
        detail = f"{row.tool} has not been done yet. It is waiting for its turn to run."
    else:
        return Stopped(Stop.awaiting_result, f"The result of {row.tool} is not there yet.")
    return Stopped(Stop.awaiting_approval, detail)


def asked_before(row: CallRow) -> ToolError:
    """Return the error for a duplicate of a call that has not ended."""
    return ToolError("pending", f"The same was asked before. {still_waiting(row).detail}")


def unknown(row: CallRow, error: ToolError | None = None) -> Stopped:
    """Return the stop for a write whose outcome is not known."""
    cause = f" Its last attempt ended with {str(error)[:500]}" if error else ""
    return Stopped(
        Stop.outcome_unknown,
        f"It is not known whether {row.tool} (action {row.id}) took effect. "
        f"It is not repeated until that is settled.{cause}",
    )
