"""A stored thread as replay reads it, and as a case file holds it.

It names no task or action id, since those are new in every run, and it leaves out work that a
crash made the agent do again.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from langchain_core.messages import ToolMessage
from pydantic import BaseModel, ConfigDict, Field

from checkrein.errors import Code, UsageError
from checkrein.evals.playback.branch import followed_branch
from checkrein.runtime.media import Attachment, references
from checkrein.state.budget import Budget, Stop
from checkrein.state.database import Database
from checkrein.state.history import receipt
from checkrein.state.journal import Record, agreed_mark, read_journal
from checkrein.state.results import whole_result
from checkrein.state.schema import Origin
from checkrein.state.tasks import TaskInfo, find_tasks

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


class Leg(_Part):
    """The part of a task from a start or a resume to the next stop. A crash leaves no `stop`."""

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
    status: Literal["done", "not_done", "unknown"]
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
    instructions: str = ""  # set for this task alone, like the budget
    budget: Budget | None = None
    call: dict[str, Any] | None = None  # its tool and args, if it is one call with no model
    taken_up: list[str] = []  # the sources of earlier calls with which it goes on
    expired: list[str] = []  # the sources of earlier calls whose wait had run out
    open_writes: list[OpenWrite] = []
    legs: list[Leg] = Field(min_length=1)
    answer: Any = None
    outside: str | None = None  # for a sub-agent: the tool that had brought outside content
    tool: str = ""  # for a sub-agent: its name as a tool
    children: list["Task"] = []


class Recording(_Part):
    format: int = 1
    redacted: bool = False
    tasks: list[Task] = Field(min_length=1)


def load_recording(database: Database, thread: str, *, last: bool = False) -> Recording:
    """Every task of the thread, or only the `last`."""
    reader = _Reader(database, thread)
    found = find_tasks(database, "thread = ? AND parent IS NULL", thread)
    tasks = [task for info in (found[-1:] if last else found) if (task := reader.task(info))]
    if not tasks:
        raise UsageError(f"There is no thread {thread!r}. {database.name} was searched.")
    for number, task in enumerate(tasks):
        if task.legs[-1].stop is None:
            _close_abandoned(task.legs[-1], tasks[number + 1 :])
    return Recording(tasks=tasks)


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
    _sources: dict[str, str] = field(default_factory=dict)  # of each action's first call
    _concluded: set[str] = field(default_factory=set)  # actions whose result a call has given
    _pending: list[str] = field(default_factory=list)

    def task(self, info: TaskInfo) -> Task | None:
        records = read_journal(self.database, info.id)
        if not records or records[0][0].kind != "start":
            return None  # its process died before anything was done
        self._sources.clear()
        start, raw = records[0]
        choice, pinned = start.data["choice"], start.data["pinned"]
        task = Task(
            request=raw["request"] if isinstance(raw["request"], str) else _text(raw["request"]),
            attachments=references(raw["request"]),
            principal=raw["principal"],
            choice=None if choice == pinned.get("tool_choice") else choice,
            pinned=pinned,
            history=raw.get("history", []),
            **raw.get("brief", {}),
            **{name: raw[name] for name in ("call", "taken_up", "expired") if name in raw},
            open_writes=self._open_writes(info.id, start.at),
            legs=[Leg()],
            answer=info.ending.get("output") or info.ending.get("answer"),
        )
        agreed = partial(agreed_mark, self.database, info.id)
        for entry in followed_branch(records[1:], info.stop, agreed):
            self._add(task.legs, *entry)
        if asked := start.data.get("delegated"):
            task.tool, task.outside, task.open_writes = asked["tool"], raw["outside"], []
            if task.budget and info.stop == Stop.max_calls:  # other agents spent the rest
                task.budget = replace(task.budget, calls=info.usage.calls)
        below = find_tasks(self.database, "parent = ?", info.id)
        children = (_Reader(self.database, self.thread).task(child) for child in below)
        task.children = [*filter(None, children)]
        return task

    def _add(self, legs: list[Leg], record: Record, raw: Any) -> None:
        data, leg = record.data, legs[-1]
        if record.kind == "approval" and data["action"] not in self._pending:
            return  # given again after a crash
        if record.kind == "stop" and data["stop"] == leg.stop:
            return  # resumed to no effect, or recorded again after a crash
        if leg.stop:
            legs.append(leg := Leg())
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
            )
            leg.decisions = [*(old for old in leg.decisions if old.position != position), new]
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
        if action and not data["stop"]:
            self._concluded.add(action)
        asked = data["version"] is not None
        return Call(
            step=record.step,
            source=data["source"],
            tool=message.name or "",
            args=raw["args"],
            gates=data["gates"],
            asked=asked,
            repeat=first != data["source"],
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

    def _open_writes(self, task: str, began: float) -> list[OpenWrite]:
        rows = self.database.rows(
            "SELECT id, tool, args, status, result, updated FROM rein_actions WHERE thread = ? "
            "AND status <> 'shadowed' AND task IN (SELECT id FROM rein_tasks WHERE thread = ? "
            "AND seq < (SELECT seq FROM rein_tasks WHERE id = ?)) ORDER BY seq",
            (self.thread, self.thread, task),
        )
        return [
            OpenWrite(tool=tool, args=json.loads(args), status="unknown")
            if status == "started" or updated > began + 0.001  # the ledger rounds to milliseconds
            else OpenWrite(
                tool=tool, args=json.loads(args), status=status, result=json.loads(result or "null")
            )
            for action, tool, args, status, result, updated in rows
            if action not in self._concluded
        ]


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
