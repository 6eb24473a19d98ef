"""A stored thread as replay reads it, and as a case file holds it.

It names no task or action id, since those are new in every run, and it leaves out work that a
crash made the agent do again.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from langchain_core.messages import ToolMessage
from pydantic import BaseModel, ConfigDict, Field

from checkrein.errors import Code, UsageError
from checkrein.evals.playback.branch import followed_branch
from checkrein.runtime.media import Attachment, references
from checkrein.state import calls, journal, tasks
from checkrein.state.budget import Budget, Stop
from checkrein.state.database import Database
from checkrein.state.history import receipt
from checkrein.state.journal import Record, Stored
from checkrein.state.results import whole_result
from checkrein.state.schema import Facts, Origin
from checkrein.state.tasks import TaskInfo

# These notes say where a result came from, so they are recorded. Replay writes the others anew.
_NOTES = (
    "cached_seconds",
    "stale_seconds",
    "fallback",
    "already_done",
    "shadow",
    "expired",
    "unverified",
)


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", ser_json_inf_nan="constants")


class Turn(_Part):
    step: int
    purpose: Literal["step", "context", "summary"] = "step"
    message: dict[str, Any] | None = None  # the fields of the reply, as it arrived
    failure: Literal["overflow", "deadline", "failed"] | None = None
    model: str | None = None
    entries: int = 0  # of the history, when it was asked
    left_out: list[tuple[int, int, str]] = []  # spans of the history that were shrunk or dropped
    corrected: bool = False  # the reply was sent back
    steps: int = 0  # spent so far, which includes those that a crash lost
    seconds: float = 0


class Call(_Part):
    step: int
    source: str = Field(pattern=r"^S\d{1,9}$")
    tool: str
    args: dict[str, Any] = {}
    gates: dict[str, str] = {}
    asked: bool = False  # it passed the gates and reached its tool
    repeat: bool = False  # it stands for the same write as an earlier call
    borrowed: bool = False  # it got the result of a write that another agent or task had made
    withdrawn: bool = False  # its user took it back before it had run
    attempts: int = Field(0, ge=0, le=10_000)
    data: Any = None  # whole, also where the model saw a page
    notes: dict[str, Any] = {}
    error: Code | None = None
    message: str = ""
    origins: list[Origin] = []
    outside: bool = False
    # The next three are for a call to a sub-agent: whether it wrote, and the task's counts by then.
    wrote: bool = False
    calls: int = 0
    steps: int = 0
    later: Literal["result", "question", "interrupt"] | None = None
    stop: Stop | None = None


class Decision(_Part):
    position: int = Field(ge=0)  # among the actions that were pending
    type: Literal["approve", "reject", "edit"]
    message: str | None = None
    args: dict[str, Any] | None = None
    roles: list[str] = []  # the approver's
    withdrawn: bool = False  # by the user who had asked
    stays: bool = False  # the action still needed another person


class Leg(_Part):
    """The part of a task from a start or a resume to the next stop. A crash leaves no `stop`."""

    order: int = 0  # among all legs of its thread, since a task can go on after later ones
    detached: bool = False  # it holds only a decision or its calls, and the task did not go on
    died_idle: bool = False  # its process died before it had begun any write
    decisions: list[Decision] = []
    turns: list[Turn] = []
    calls: list[Call] = []
    stop: Stop | None = None
    step: int = 0  # at which it stopped
    pending: list[str] = []  # the tools of the actions that then awaited a decision


class OpenWrite(_Part):
    """A write that an earlier task left without a result, and its status when this task began."""

    tool: str
    args: dict[str, Any]
    status: Literal["done", "not_done", "retry", "unknown"]
    result: Any = None


class Caller(_Part):
    id: str = ""
    tenant: Any = None
    roles: list[str] = []


class Task(_Part):
    request: str = Field(min_length=1)
    attachments: list[Attachment] = []  # without their bodies, which no gate reads
    principal: Caller = Caller()
    choice: str | list[str] | None = None  # None when it was the agent's own
    pinned: dict[str, Any]
    history: list[dict[str, Any]] = []  # messages that a host sent before the request
    is_afresh: bool = False  # no message came before it, although an earlier task did
    instructions: str = ""  # set for this task alone, like the budget
    budget: Budget | None = None
    call: dict[str, Any] | None = None  # its tool and args, if it is one call with no model
    taken_up: list[str] = []  # only `upgrade` reads this
    expired: list[str] = []  # the sources of earlier calls whose wait had run out
    open_writes: list[OpenWrite] = []
    facts: dict[str, Facts] = {}  # by the source of each call that has some
    legs: list[Leg] = Field(min_length=1)
    superseded: bool = False  # a new message ended its last wait
    answer: Any = None
    outside: str | None = None  # for a sub-agent: the tool that had brought outside content
    tool: str = ""  # for a sub-agent: its name as a tool
    children: list["Task"] = []


class Recording(_Part):
    format: int = 2
    redacted: bool = False
    tasks: list[Task] = Field(min_length=1)


def load_recording(database: Database, thread: str, only: str | None = None) -> Recording:
    """Read every task of the thread, or `only` the one with this id."""
    found = tasks.of_thread(database, thread)
    starts = [start.number for each in found if (start := journal.find(database, each.id, "start"))]
    chosen = [each for each in found if only in (None, each.id)]
    read = [task for info in chosen if (task := _Reader(database, thread, starts).task(info))]
    if not read:
        raise UsageError(f"There is no thread {thread!r}. {database.name} was searched.")
    for number, task in enumerate(read):
        if task.legs[-1].stop is None:
            _close_abandoned(task.legs[-1], read[number + 1 :])
    for place, leg in enumerate(
        sorted((leg for t in read for leg in t.legs), key=lambda leg: leg.order)
    ):
        leg.order = place
    return Recording(tasks=read)


def _close_abandoned(leg: Leg, later: list[Task]) -> None:
    """Drop a crashed leg's last reply, if later tasks show that it never reached the thread."""
    for requests, task in enumerate(later, 1):
        if seen := [turn.entries for turn in task.legs[0].turns if turn.entries]:
            before = seen[0] - requests
            _drop_lost_reply(leg, lambda turn: turn.entries >= before)  # noqa: B023
            return


@dataclass
class _Reader:
    database: Database
    thread: str
    starts: Sequence[int] = ()  # the journal's numbers for the openings of the thread's tasks
    _sources: dict[str, str] = field(default_factory=dict)  # of each action's first call
    _pending: list[str] = field(default_factory=list)

    def task(self, info: TaskInfo) -> Task | None:
        records = [r for r in journal.read(self.database, info.id) if r.record.kind != "progress"]
        if not (first := next((each for each in records if each.key == "start"), None)):
            return None  # its process died before anything was done
        start, raw = first.record, first.raw
        choice, pinned = start.data["choice"], start.data["pinned"]
        task = Task(
            request=raw["request"] if isinstance(raw["request"], str) else _text(raw["request"]),
            attachments=references(raw["request"]),
            principal=raw["principal"],
            choice=None if choice == pinned.get("tool_choice") else choice,
            pinned=pinned,
            history=raw.get("history", []),
            is_afresh=start.data.get("history") == 0
            and info.host == "graph"
            and any(number < first.number for number in self.starts),
            **{k: v for k, v in raw.get("brief", {}).items() if k in ("instructions", "budget")},
            **{name: raw[name] for name in ("call", "taken_up", "expired") if name in raw},
            open_writes=self._open_writes(first) if not info.parent else [],
            facts=_facts(records),
            legs=[Leg(order=first.number)],
            superseded=info.stop == Stop.superseded,
            answer=info.ending.get("output") or info.ending.get("answer"),
        )
        for stored in followed_branch([each for each in records if each is not first], info.stop):
            self._add(task.legs, stored)
        begun = [r.number for r in records if r.record.data.get("status") == "started"]
        for leg in task.legs[:-1]:
            overtaken = min((n for n in self.starts if n > leg.order), default=0)
            has_begun = any(leg.order <= n < overtaken for n in begun)
            leg.died_idle = not (leg.stop or leg.detached or has_begun)
        if asked := start.data.get("delegated"):
            task.tool, task.outside = asked["tool"], raw["outside"]
            if task.budget and info.stop == Stop.max_calls:  # other agents spent the rest
                task.budget = replace(task.budget, calls=info.usage.calls)
        below = tasks.children(self.database, info.id)
        children = (_Reader(self.database, self.thread).task(child) for child in below)
        task.children = [*filter(None, children)]
        return task

    def _add(self, legs: list[Leg], stored: Stored) -> None:
        record, raw, data, leg = stored.record, stored.raw, stored.record.data, legs[-1]
        if record.kind == "approval" and data["action"] not in self._pending:
            return  # given again after a crash
        if record.kind == "stop" and data["stop"] == leg.stop:
            return  # resumed to no effect, or recorded again after a crash
        detached = data.get("detached", False)
        is_overtaken = any(leg.order < n < stored.number for n in self.starts)
        is_apart = is_overtaken or (detached and record.kind == "approval")
        if leg.stop or leg.detached != detached or is_apart:
            legs.append(leg := Leg(order=stored.number, detached=detached))
        if record.kind == "model":
            _add_turn(leg, record, raw)
        elif record.kind == "feedback" and leg.turns:
            leg.turns[-1].corrected = True
        elif record.kind == "call":
            call = self._call(record, raw)
            leg.calls = [*(old for old in leg.calls if old.source != call.source), call]
        elif record.kind == "approval":
            edit, position = raw["edited_action"] or {}, self._pending.index(data["action"])
            new = Decision(
                position=position,
                type=raw["type"],
                message=raw["message"],
                args=edit.get("args"),
                roles=data.get("roles", []),
                withdrawn=data.get("withdrawn", False),
                stays=data.get("stays", False),
            )
            leg.decisions = [*(d for d in leg.decisions if d.position != position or d.stays), new]
        elif record.kind == "stop":
            leg.stop, leg.step = Stop(data["stop"]), record.step
            _drop_lost_reply(leg, lambda turn: turn.step > leg.step)
            own = [action for action in data.get("pending", ()) if "delegated" not in action]
            leg.pending, self._pending = [a["tool"] for a in own], [a["id"] for a in own]
            if leg.stop == Stop.deadline and _was_being_judged(leg):
                leg.stop = None  # a check was too slow, which says nothing about today's code

    def _call(self, record: Record, raw: Any) -> Call:
        data, message = record.data, ToolMessage(**raw["message"]["data"])
        shown, facts, action = json.loads(message.text), receipt(message), data["action"]
        first = self._sources.setdefault(action, data["source"]) if action else data["source"]
        asked = data["version"] is not None
        made = calls.get(self.database, action) if action else None
        is_over = "already_done" in shown or (
            data["error"] == "rejected" and made and made.status == "done"
        )
        return Call(
            step=record.step,
            source=data["source"],
            tool=message.name or "",
            args=raw["args"],
            gates=data["gates"],
            asked=asked,
            repeat=first != data["source"],
            borrowed=bool(made and made.own_task != record.task_id and is_over),
            withdrawn=bool(made and made.status == "withdrawn" and data["error"] == "rejected"),
            attempts=data["attempts"],
            data=whole_result(self.database, message) if asked else None,
            notes={name: shown[name] for name in _NOTES if name in shown},
            error=data["error"],
            message=shown.get("error", {}).get("message", ""),
            origins=raw.get("origins", []),
            outside=facts.get("outside", False),
            wrote=facts.get("wrote", False),
            calls=data["usage"]["calls"],
            steps=data["usage"]["steps"],
            later=data.get("later"),
            stop=data["stop"],
        )

    def _open_writes(self, start: Stored) -> list[OpenWrite]:
        """Return the writes that had been in doubt before a task began, as they then stood."""
        found = []
        for row in calls.of_thread(self.database, self.thread):
            if row.effect != "write" or not row.claims or row.task == start.record.task_id:
                continue
            moves = [
                (stored.number, stored.record.data["status"])
                for stored in journal.of_kind(self.database, row.task, "action", row.step)
                if stored.record.data["action"] == row.id
            ]
            states = [status for number, status in moves if number < start.number]
            if states and ("unknown" in states or states[-1] == "started"):
                status: Any = (
                    states[-1] if states[-1] in ("done", "not_done", "retry") else "unknown"
                )
                result = row.result if status == "done" else None
                found.append(OpenWrite(tool=row.tool, args=row.args, status=status, result=result))
        return found


def _facts(records: Sequence[Stored]) -> dict[str, Facts]:
    """Return what the gates had read from the storage when each call was first judged."""
    found: dict[str, Facts] = {}
    for each in reversed(records):
        held = each.raw["calls"] if each.record.kind == "held" else []
        ran = [each.raw | each.record.data] if each.record.kind == "call" else []
        found |= {call["source"]: call["facts"] for call in (*held, *ran) if "facts" in call}
    return found


def _add_turn(leg: Leg, record: Record, raw: Any) -> None:
    data, usage = record.data, record.data.get("usage", {})
    context = data["context"] or {}
    turn = Turn(
        step=record.step,
        purpose=data["purpose"],
        message=raw["message"]["data"] if "message" in raw else None,
        failure=raw.get("failure"),
        model=data.get("model"),
        entries=context.get("entries", 0),
        left_out=[(span["first"], span["last"], span["fate"]) for span in context.get("spans", ())],
        steps=usage.get("steps", 0),
        seconds=round(usage.get("seconds", 0), 3),
    )
    # A step is asked again after an overflow. Any other repeat follows a crash, and replaces it.
    for index, old in enumerate(leg.turns if leg.turns and leg.turns[-1].step >= turn.step else ()):
        if (old.step, old.purpose) == (turn.step, turn.purpose) and old.failure != "overflow":
            del leg.turns[index:]
            break
    leg.turns.append(turn)


def _was_being_judged(leg: Leg) -> bool:
    last = leg.turns[-1] if leg.turns else None
    if not last or last.step != leg.step or last.purpose != "step" or last.corrected:
        return False
    return not any(call.step == leg.step for call in leg.calls)


def _drop_lost_reply(leg: Leg, is_lost: Callable[[Turn], bool]) -> None:
    """Drop the last reply if a crash came after it was recorded and before the thread got it."""
    last = leg.turns[-1] if leg.turns else None
    if last and last.purpose == "step" and last.message and is_lost(last):
        leg.turns.pop()


def _text(blocks: list[Any]) -> str:
    """A request that came as content blocks."""
    text = "".join(part if isinstance(part, str) else part.get("text", "") for part in blocks)
    return text.strip() or "(no text)"
