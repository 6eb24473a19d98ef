"""Turns a trace into the lines and figures that the timeline and the page both show."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

from checkrein.runtime.media import Attachment, references
from checkrein.state.budget import RESUMABLE, Stop
from checkrein.trace.records import PASSED, ActionStory, Record, Trace

Tone = Literal["ok", "wait", "bad", "plain"]

_WAITING = {*RESUMABLE, Stop.handoff, Stop.refused, Stop.superseded} - {Stop.model_error}
_PURPOSES = {"step": "model", "context": "model: context summary", "summary": "model: summary"}
_DECIDED = {"approve": "approved", "edit": "edited", "reject": "rejected"}
_ACTION_TONES: dict[str, Tone] = {
    **dict.fromkeys(("pending", "approved", "started", "unknown"), "wait"),
    "done": "ok",
    **dict.fromkeys(("shadowed", "undone"), "plain"),
}
_FLAGS = {
    "cached_seconds": "cached",
    "stale_seconds": "stale",
    "fallback": "fallback",
    "already_done": "done before",
    "shadow": "shadowed",
    "outside": "outside content",
    "page": "paged",
    "expired": "expired",
}


@dataclass
class Line:
    """One record. `brief` stands beside its name, and `details` are shown on request."""

    kind: str
    name: str
    tone: Tone = "plain"
    brief: Any = None
    outcome: Any = None
    tags: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    source: str = ""
    gates: dict[str, str] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    seconds: float | None = None
    attachments: list[Attachment] = field(default_factory=list)
    end: float = 0.0  # seconds of active time since the task began

    @property
    def start(self) -> float:
        return max(0.0, self.end - (self.seconds or 0))


@dataclass(frozen=True)
class Spent:
    name: str
    used: str
    limit: str | None
    share: float


@dataclass(frozen=True)
class ActionLines:
    """One action's story: its present status, and a time and a sentence for each change."""

    id: str
    tool: str
    args: Any
    status: str
    tone: Tone
    changes: list[tuple[str, str]]


def _action(story: ActionStory, requester: str | None) -> ActionLines:
    changes = [(_clock(r.at), _change(r.data)) for r in story.records]
    if requester:
        changes[:0] = [(changes[0][0] if changes else "", f"It was asked for by {requester}.")]
    tone = _ACTION_TONES.get(story.status, "bad")
    return ActionLines(story.id, story.tool, story.args, story.status, tone, changes)


def _change(data: dict[str, Any]) -> str:
    return f"{data['what']} ({data['by']})" if "by" in data else str(data["what"])


class Story:
    def __init__(self, trace: Trace) -> None:
        self.task_id = trace.task_id
        starts = trace.of("start")
        self.opening: dict[str, Any] = starts[0].data if starts else {}
        self.pinned: dict[str, Any] = self.opening.get("pinned", {})
        self.attachments = references(self.opening.get("attachments"))
        self.images = trace._images
        asked = self.opening.get("delegated")
        self.delegated = f"sub-agent {asked['tool']}, for {asked['source']}" if asked else ""
        self.request: str = self.opening.get("request", "")
        if self.opening.get("direct"):
            self.request = f"(no model) {self.request}"
        self.began = _clock(trace.records[0].at) if trace.records else ""
        # The step that made each entry of the history. Earlier tasks' entries are not in it.
        self._entries: dict[int, int] = {}
        self._tools: dict[str, str] = {}  # by action
        self._waiting: set[str] = set()  # the sources of calls whose result is to come later
        self.steps: dict[int, list[Line]] = {}
        self.seconds = 0.0
        self._lay_out(trace)
        work = [r for r in trace if r.kind != "settle" and not r.data.get("detached")]
        self.ending = work[-1].data if work and work[-1].kind == "stop" else {}
        self.stop: str = self.ending.get("stop", "unfinished")
        self.tone = _stop_tone(self.stop)
        self.usage: dict[str, float] = next(
            (record.data["usage"] for record in reversed(work) if "usage" in record.data), {}
        )
        calls = {line.source: line for lines in self.steps.values() for line in lines}
        requester = self.opening.get("principal", {}).get("id")
        self.actions = [_action(each, requester) for each in trace.actions]
        self.sources = [(source, calls.get(source)) for source in self.ending.get("sources", ())]

    @property
    def budget(self) -> Iterator[Spent]:
        tokens = self.usage.get("input_tokens", 0) + self.usage.get("output_tokens", 0)
        usage = {**self.usage, "tokens": tokens}
        limits = self.opening.get("budget") or self.pinned.get("budget", {})
        for name in ("steps", "calls", "attempts", "seconds", "tokens", "cost"):
            used, limit = usage.get(name, 0), limits.get(name)
            if used or limit is not None:
                cap = None if limit is None else _figure(name, limit)
                yield Spent(name, _figure(name, used), cap, min(1.0, used / limit) if limit else 0)

    def _lay_out(self, trace: Trace) -> None:
        origin, before = None, None
        for record in trace:
            origin = record.at if origin is None else origin
            # Pauses are left out, or a long wait for a person would fill the whole time axis.
            if before and (before.kind in ("stop", "settle") or _is_apart(record)):
                origin += max(0.0, record.at - record.data.get("seconds", 0) - before.at)
            before = record
            if line := self._line(record):
                line.end = max(0.0, record.at - origin)
                self.seconds = max(self.seconds, line.end)
                self.steps.setdefault(record.step, []).append(line)
        for lines in self.steps.values():
            _order_calls(lines)

    def _line(self, record: Record) -> Line | None:
        data, when = record.data, _clock(record.at)
        match record.kind:
            case "start" if lost := data.get("lost"):
                fates = ", ".join(f"{c['source']} {c['tool']} {c['fate']}" for c in lost)
                return Line("resume", "no longer waiting", "wait", fates)
            case "model":
                return self._turn(record)
            case "call":
                self._tools[data.get("action") or ""] = data["tool"]
                line = _call(data)
                if data["error"] == "pending":
                    self._waiting |= {line.source} if data.get("later") else set()
                elif line.source in self._waiting and "expired" not in line.tags:
                    line.tags.append("came later")
                return line
            case "feedback":
                return Line("feedback", "sent back", "wait", data["text"])
            case "approval" | "settle":
                return self._judgement(data, when)
            case "order":
                return Line("approval", "undo ordered", "ok", f"by {data['by']}, {when}")
            case "resume":
                pinned = data["pinned"]
                changed = [name for name in self.pinned if self.pinned[name] != pinned.get(name)]
                tags = [f"{name} changed" for name in changed]
                return Line("resume", "resumed", brief=when, tags=tags)
            case "stop":
                pending = data.get("pending", ())
                self._tools |= {action["id"]: action["tool"] for action in pending}
                asks = {
                    f"pending {action['id']}": f"{action['tool']} {as_text(action['args'])}"
                    f"\n{action['reason']}"
                    for action in pending
                }
                tone = _stop_tone(data["stop"])
                return Line("stop", f"stop: {data['stop']}", tone, data.get("detail"), details=asks)
        return None

    def _judgement(self, data: dict[str, Any], when: str) -> Line:
        verdict = _DECIDED.get(data.get("decision", "")) or f"settled as {data['status']}"
        verdict, who = (
            "withdrawn" if data.get("withdrawn") else verdict,
            data.get("approver") or data.get("by"),
        )
        tool = self._tools.get(data["action"], f"action {data['action']}")
        return Line(
            "approval",
            verdict,
            "bad" if verdict in ("rejected", "withdrawn") else "ok",
            f"{tool}{f', by {who}' if who else ''}, {when}",
            data.get("args") or data.get("reason"),
            details={"action": data["action"]},
        )

    def _turn(self, record: Record) -> Line:
        data, context = record.data, record.data["context"]
        line = Line("model", _PURPOSES[data["purpose"]], seconds=data["seconds"])
        calls = data.get("calls", ())
        asked = ", ".join(str(call["tool"]) for call in calls)
        line.brief = data.get("text") or (asked and f"asks for {asked}")
        if failure := data.get("failure"):
            line.tone, line.brief, line.tags = "bad", data.get("error"), [failure]
            line.details["error"] = line.brief
        else:
            line.details["tokens"] = f"{data['input_tokens']:,} in, {data['output_tokens']:,} out"
        if retries := data.get("retries"):
            line.tags.append(f"{len(retries) + 1} tries")
        if context:
            self._entries.setdefault(context["entries"], record.step)
            gone = sum(span["last"] - span["first"] + 1 for span in context["spans"])
            line.left_out = [self._span(span) for span in context["spans"]]
            part = f"{context['entries'] - gone} of {context['entries']} parts of the thread whole"
            saw = part if gone else "the whole thread"
            line.details["saw"] = f"{saw}; about {context['tokens']:,} tokens"
            forced = "" if context["choice"] == "auto" else f" (must call: {context['choice']})"
            line.details["tools on offer"] = (", ".join(context["tools"]) or "none") + forced
        more = {
            "model": data.get("model"),
            "reply": data.get("text"),
            "requests": "\n".join(f"{c['tool']} {as_text(c['args'])}" for c in calls),
            "repairs": data.get("repairs"),
            "retried after": "\n".join(retries or ()),
        }
        line.details |= {label: value for label, value in more.items() if value}
        return line

    def _span(self, span: dict[str, Any]) -> str:
        first, last = (self._entries.get(span[end]) for end in ("first", "last"))
        if last is None:
            what = f"{span['last'] - span['first'] + 1} part(s) of earlier tasks"
        elif first is None:
            what = f"earlier tasks and up to step {last}"
        else:
            what = f"step {first}" if first == last else f"steps {first}-{last}"
        return f"{'shrunk' if span['fate'] == 'shrink' else 'dropped'} {what}: {span['why']}"


def _is_apart(record: Record) -> bool:
    """Return whether a record may come long after the one before it, with no run in between."""
    from_outside = record.data.get("stop") == Stop.superseded or record.data.get("detached", False)
    return record.kind == "resume" or from_outside


def _call(data: dict[str, Any]) -> Line:
    try:
        body = dict(json.loads(data["result"]))
    except (ValueError, TypeError):  # after a hook or a mask, it may no longer be JSON
        body = {"data": data["result"]}
    error, gates = body.get("error"), data["gates"]
    message = error.get("message") if isinstance(error, dict) else error
    refused = [gate for gate, said in gates.items() if said not in PASSED]
    tags = ["write"] * bool(data["action"]) + [_FLAGS[flag] for flag in _FLAGS if flag in body]
    tags += [f"{data['attempts']} attempts"] * (data["attempts"] > 1)
    files = references(data.get("attachments"))
    tags += [f"{len(files)} attachment(s)"] * bool(files)
    tags += ["expired" if gates[gate] == "expired" else f"stopped at {gate}" for gate in refused]
    ran = "not run"
    if data["version"] is not None:
        ran = f"tool version {data['version']}, {data['attempts']} attempt(s)"
    details = {
        "arguments": data.get("args"),
        "result": body.get("data") if data["error"] is None else message,
        "notes": {k: v for k, v in body.items() if k not in ("source", "tool", "data", "error")},
        "origins": "\n".join(
            f"{each['argument']}: {each['value']} ({each['origin'] or 'no origin'})"
            for each in data.get("origins", ())
        ),
        "repairs": data.get("repairs"),
        "action": data["action"],
        "call": f"id {data['id']}, {ran}, {data['size']:,} characters",
    }
    return Line(
        "call",
        data["tool"],
        "ok" if data["error"] is None else "wait" if data.get("stop") in _WAITING else "bad",
        data.get("args"),
        f"{data['error']}: {message}" if data["error"] else as_text(body.get("data")),
        tags,
        {label: value for label, value in details.items() if value or value == 0},
        data["source"],
        gates,
        seconds=data["seconds"],
        attachments=files,
    )


def _order_calls(lines: list[Line]) -> None:
    """Sort parallel calls into the order of their request. They are recorded as they end."""
    first = 0
    for index, line in enumerate([*lines, None]):
        if line is None or line.kind != "call":
            lines[first:index] = sorted(lines[first:index], key=lambda call: int(call.source[1:]))
            first = index + 1


def _stop_tone(stop: str) -> Tone:
    return "ok" if stop == "answered" else "wait" if stop in (*_WAITING, "unfinished") else "bad"


def _clock(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).astimezone().isoformat(" ", "seconds")


def _figure(name: str, value: float) -> str:
    if name == "cost":
        return f"${value:.{6 if 0 < value < 0.001 else 4}f}"
    return f"{round(value, 2):,g}" if name == "seconds" else f"{value:,.0f}"


def duration(seconds: float) -> str:
    if 0 < seconds < 0.001:
        return "<1 ms"
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:,.1f} s"


def described(file: Attachment) -> str:
    return f"{file.filename or file.kind} ({file.mime_type}, {file.size:,} bytes)"


def as_text(value: Any, indent: int | None = None) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, indent=indent, default=str)


def cut(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]}…"
