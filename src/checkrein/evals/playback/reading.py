"""Reads a thread's journal as a recording, and cuts each task into its legs."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from langchain_core.messages import ToolMessage

from checkrein.errors import UsageError
from checkrein.evals.playback.branch import followed_branch
from checkrein.evals.playback.inferring import open_writes
from checkrein.evals.playback.lanes import split_into_lanes
from checkrein.evals.playback.others import Ledger, OthersLog
from checkrein.evals.playback.recording import Call, Decision, Leg, Recording, Task, Turn
from checkrein.evals.playback.timeline import Moved, Timeline, read_timeline
from checkrein.runtime.media import references
from checkrein.state import calls, journal, tasks
from checkrein.state.budget import Stop
from checkrein.state.database import Database
from checkrein.state.history import receipt
from checkrein.state.journal import Record, Stored
from checkrein.state.results import whole_result
from checkrein.state.schema import Facts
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
_SHARED: dict[Stop | None, str] = {Stop.max_calls: "calls", Stop.max_attempts: "attempts"}


def load_recording(database: Database, thread: str, agent: str) -> Recording:
    """Read the thread's tasks. If some lanes are those of the `agent`, the others are left out."""
    found, rows = tasks.of_thread(database, thread), calls.of_thread(database, thread)
    lanes, by_id = split_into_lanes(database, found), dict[str, Task]()
    ledger = Ledger(database, found, rows)
    its_own = [lane for lane in lanes if any(info.agent == agent for info in lane)]
    for number, lane in enumerate(its_own or lanes, 1):
        timeline = read_timeline(database, lane, rows)
        for info in lane:
            if task := _Reader(database, timeline, OthersLog(ledger, info, timeline.roots)).task(
                info
            ):
                task.lane, by_id[info.id] = number if len(lanes) > 1 else 0, task
        own = [by_id[info.id] for info in lane if info.id in by_id]
        for later, task in enumerate(own, 1):
            if (ran := [leg for leg in task.legs if leg.has_run]) and ran[-1].stop is None:
                _close_abandoned(ran[-1], own[later:])
    if not (read := [by_id[info.id] for info in found if info.id in by_id]):
        raise UsageError(f"There is no thread {thread!r}. {database.name} was searched.")
    for place, leg in enumerate(
        sorted((leg for t in read for leg in t.legs), key=lambda leg: leg.order)
    ):
        leg.order = place
    return Recording(tasks=read)


def load_played(database: Database, info: TaskInfo, breaks: Sequence[int]) -> Task:
    """Read a task that replay has run. A new leg begins after each journal number in `breaks`."""
    timeline = Timeline(marks=[(number, "") for number in breaks])
    task = _Reader(database, timeline, OthersLog(Ledger(database, (), ()), info, ())).task(info)
    assert task
    return task


def _close_abandoned(leg: Leg, later: list[Task]) -> None:
    """Drop a crashed leg's last reply, if later tasks show that it never reached the thread."""
    for requests, task in enumerate(later, 1):
        if task.history or task.is_afresh:
            return  # its host has sent it another conversation
        if seen := [turn.entries for each in task.legs for turn in each.turns if turn.entries]:
            before = seen[0] - requests
            _drop_lost_reply(leg, lambda turn: turn.entries >= before)  # noqa: B023
            return


@dataclass
class _Reader:
    database: Database
    timeline: Timeline
    others: OthersLog
    _sources: dict[str, str] = field(default_factory=dict)  # of each action's first call
    _pending: list[str] = field(default_factory=list)
    _newest: int = 0  # the journal's number for what was last added to a leg
    _resumed: int = 0  # and for a resume, until its run has stored something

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
            is_in_history=len(raw.get("history", ())) > start.data.get("history", 0),
            is_afresh=start.data.get("history") == 0
            and info.host == "graph"
            and any(number < first.number for number in self.timeline.starts),
            **{k: v for k, v in raw.get("brief", {}).items() if k in ("instructions", "budget")},
            **{name: raw[name] for name in ("call", "taken_up") if name in raw},
            expired=raw.get("expired", []) if self.timeline.old else [],
            is_old=info.id in self.timeline.old,
            open_writes=[] if info.parent else open_writes(self.database, self.timeline, first),
            facts=_facts(records),
            legs=[Leg(order=first.number)],
            superseded=info.stop == Stop.superseded,
            answer=info.ending.get("output") or info.ending.get("answer"),
        )
        self._newest = first.number
        followed = followed_branch([each for each in records if each is not first], info.stop)
        cancels = [each for each in records if each.record.data.get("stop") == Stop.cancelled]
        resumes = [each for each in records if each.number in self.timeline.resumes]
        moved = self.timeline.moves.get(info.id, ())
        for each in sorted([*followed, *cancels, *resumes, *moved], key=lambda each: each.number):
            if isinstance(each, Moved):
                self._add_move(task.legs, each, info)
            elif each.record.kind == "resume":
                self._note_reopening(task.legs, each.number, info)
                self._resumed = each.number
            else:
                self._add(task.legs, each, info)
        self._note_reopening(task.legs, self.timeline.end, info)
        for leg in task.legs if not task.is_old else ():
            # The user's own graph never says when a task is over.
            leg.is_cut = not leg.stop and (leg is not task.legs[-1] or info.host != "graph")
        if asked := start.data.get("delegated"):
            task.tool, task.outside = asked["tool"], raw["outside"]
            if task.budget and (limit := _SHARED.get(info.stop)):  # other agents spent the rest
                task.budget = replace(task.budget, **{limit: getattr(info.usage, limit)})
        task.others = self.others.states
        task.children = [*filter(None, map(self._child, tasks.children(self.database, info.id)))]
        return task

    def _child(self, info: TaskInfo) -> Task | None:
        others = OthersLog(self.others.ledger, self.others.root, [info.id])
        return _Reader(self.database, self.timeline, others).task(info)

    def _note_reopening(self, legs: list[Leg], number: int, info: TaskInfo) -> None:
        """Give a resume a leg of its own, if another task has acted between it and `number`."""
        if self._resumed and self.timeline.is_interrupted(info, self._resumed, number):
            legs.append(Leg(order=max(self._resumed, self._newest), then="reopened"))
            self._resumed = 0

    def _follows(self, legs: list[Leg], number: int, info: TaskInfo) -> bool:
        """Take in what has this number. Return whether it comes straight after the last leg."""
        self._note_reopening(legs, number, info)
        since, self._newest = self._newest, number
        return not legs[-1].then and not self.timeline.is_interrupted(info, since, number)

    def _add_move(self, legs: list[Leg], moved: Moved, info: TaskInfo) -> None:
        leg, move = legs[-1], moved.move
        has_ended = leg.stop or leg.detached != moved.detached
        has_ended = has_ended or not all(each.begins for each in leg.moves)
        if not self._follows(legs, moved.number, info) or (move.begins and has_ended):
            legs.append(leg := Leg(order=moved.number, detached=moved.detached and move.begins))
        self._resumed = 0 if move.begins else self._resumed
        leg.moves.append(move)

    def _add(self, legs: list[Leg], stored: Stored, info: TaskInfo) -> None:
        record, raw, data, leg = stored.record, stored.raw, stored.record.data, legs[-1]
        if record.kind == "stop" and data["stop"] == Stop.cancelled:
            if not self._follows(legs, stored.number, info):
                legs.append(leg := Leg(order=stored.number))
            leg.then, self._resumed = "cancelled", 0
            return
        source = self.timeline.decided.get(stored.number)
        if stored.number in self.timeline.withdrawals:
            return  # it is one of the moves
        if record.kind == "approval" and not source and data["action"] not in self._pending:
            return  # given again after a crash
        ran = next((each for each in reversed(legs) if each.has_run), leg)
        if record.kind == "stop" and data["stop"] == ran.stop:
            self._resumed = 0
            for each in legs:
                each.then = (
                    None if each.then == "reopened" and each.order > ran.order else each.then
                )
            return  # resumed to no effect, or recorded again after a crash
        detached = data.get("detached", False)
        # A run stops by its calls' results, even if one has been settled or delivered meanwhile.
        is_late = record.kind == "stop" and leg.calls and not self._resumed
        is_late = is_late and not any(each.begins for each in leg.moves)
        has_ended = leg.stop or (leg.moves and not is_late)
        is_apart = not self._follows(legs, stored.number, info) or has_ended
        self._resumed = self._resumed if detached else 0
        if is_apart or leg.detached != detached or (detached and record.kind == "approval"):
            legs.append(leg := Leg(order=stored.number, detached=detached))
            if record.kind == "stop" and not ran.stop and ran.turns and ran.turns[-1].failure:
                leg.turns.append(ran.turns.pop())  # a run that is resumed would ask again
        if record.kind == "model":
            _add_turn(leg, record, raw)
            leg.turns[-1].others = self.others.catch_up(stored.number)
        elif record.kind == "feedback" and leg.turns:
            leg.turns[-1].corrected = True
        elif record.kind == "call":
            call = self._call(record, raw, is_below=bool(info.parent))
            call.others = self.others.catch_up(stored.number)
            leg.calls = [*(old for old in leg.calls if old.source != call.source), call]
        elif record.kind == "approval":
            edit, is_listed = raw["edited_action"] or {}, data["action"] in self._pending
            new = Decision(
                position=self._pending.index(data["action"]) if is_listed else 0,
                source=None if is_listed else source,
                type=raw["type"],
                message=raw["message"],
                args=edit.get("args"),
                roles=data.get("roles", []),
                withdrawn=data.get("withdrawn", False),
                stays=data.get("stays", False),
            )
            kept = [d for d in leg.decisions if d.subject != new.subject or d.stays]
            leg.decisions = [*kept, new]
        elif record.kind == "stop":
            leg.stop, leg.step = Stop(data["stop"]), record.step
            _drop_lost_reply(leg, lambda turn: turn.step > leg.step)
            own = [action for action in data.get("pending", ()) if "delegated" not in action]
            leg.pending, self._pending = [a["tool"] for a in own], [a["id"] for a in own]
            if leg.stop == Stop.deadline and _was_being_judged(leg):
                leg.stop = None  # a check was too slow, which says nothing about today's code

    def _call(self, record: Record, raw: Any, *, is_below: bool) -> Call:
        data, message = record.data, ToolMessage(**raw["message"]["data"])
        shown, facts, action = json.loads(message.text), receipt(message), data["action"]
        first = self._sources.setdefault(action, data["source"]) if action else data["source"]
        asked = data["version"] is not None
        made = calls.get(self.database, action) if action else None
        is_over = "already_done" in shown or (
            data["error"] == "rejected" and made and made.status in ("done", "undone")
        )
        foreign = [
            row
            for row in (self.timeline.rows if data["error"] or is_over else ())
            if row.own_task != record.task_id
            and (row.via or is_below or row.task not in self.timeline.roots)
        ]
        borrowed = is_over and made in foreign
        if data["gates"].get("approve") == "pending":
            borrowed = any(row.fingerprint == facts.get("fingerprint") for row in foreign)
        since = made.started if made and is_over and data["error"] else None
        return Call(
            step=record.step,
            source=data["source"],
            tool=message.name or "",
            args=raw["args"],
            gates=data["gates"],
            asked=asked,
            repeat=first != data["source"],
            borrowed=bool(borrowed),
            followed=bool(since and any((row.started or 0) > since for row in foreign)),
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


def _facts(records: Sequence[Stored]) -> dict[str, Facts]:
    """Return what the gates had read from the storage when each call was first judged."""
    found: dict[str, Facts] = {}
    for each in reversed(records):
        held = each.raw["calls"] if each.record.kind == "held" else []
        ran = [each.raw | each.record.data] if each.record.kind == "call" else []
        found |= {call["source"]: call["facts"] for call in (*held, *ran) if "facts" in call}
        if ran and ran[0].get("stop") == Stop.awaiting_approval and ran[0]["action"]:
            found.pop(ran[0]["source"], None)  # its claim read these, after the gates had passed it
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
        attempts=usage.get("attempts", 0),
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
