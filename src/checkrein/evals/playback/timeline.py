"""Puts the journals of a lane's tasks into one order, and finds what came between their steps.

A call's result stands for the moves by which its run got there. Any other move was made from
outside, or by a run that was then cut off. Replay has to make those at the same point.
"""

import json
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from checkrein.evals.playback.recording import Move
from checkrein.state import journal, tasks
from checkrein.state.calls import CallRow
from checkrein.state.database import Database
from checkrein.state.journal import Stored
from checkrein.state.records import load_tool_message
from checkrein.state.results import whole_result
from checkrein.state.tasks import TaskInfo

_MARKS = ("start", "model", "call", "stop", "approval")
_WAITS = ("waiting", "paused")


@dataclass(frozen=True)
class Moved:
    number: int  # in the journal
    move: Move
    detached: bool  # its task had stopped


@dataclass
class Timeline:
    """Numbers are those of the journal, and tasks are named by their ids."""

    marks: list[tuple[int, str]] = field(default_factory=list)  # each event, with its root task
    starts: list[int] = field(default_factory=list)  # of the root tasks
    moves: dict[str, list[Moved]] = field(default_factory=dict)  # by the task that asked
    decided: dict[int, str] = field(default_factory=dict)  # the source of each decision's call
    withdrawals: set[int] = field(default_factory=set)
    resumes: set[int] = field(default_factory=set)
    roots: Collection[str] = ()  # the tasks of its lane
    rows: Sequence[CallRow] = ()  # of the whole thread
    old: set[str] = field(default_factory=set)  # tasks whose moves a migration has made up

    @property
    def end(self) -> int:
        return self.marks[-1][0] + 1 if self.marks else 0

    def is_interrupted(self, task: TaskInfo, since: int, until: int) -> bool:
        """Return whether another task acted between two records. A sub-agent is replayed alone."""
        first, last = (bisect_left(self.marks, (number,)) for number in (since, until))
        return not task.parent and any(other != task.id for _, other in self.marks[first:last])


def read_timeline(
    database: Database, roots: Sequence[TaskInfo], stored_calls: Sequence[CallRow]
) -> Timeline:
    family = {task.id: root.id for root in roots for task in _with_children(database, root)}
    records = [each for task in family for each in journal.read(database, task) if each.record.data]
    records.sort(key=lambda each: each.number)
    rows = {row.id: row for row in stored_calls if row.task in family}
    line = Timeline(roots={root.id for root in roots}, rows=stored_calls)
    for stored in records:
        record = stored.record
        if record.kind in _MARKS:
            line.marks.append((stored.number, family[record.task_id]))
        if record.kind == "start" and family[record.task_id] == record.task_id:
            line.starts.append(stored.number)
        if record.kind == "start" and ("taken_up" in stored.raw or "expired" not in stored.raw):
            line.old.add(record.task_id)
        if record.kind == "resume" and record.task_id not in line.old:
            line.resumes.add(stored.number)
        made = rows.get(record.data["action"]) if record.kind == "approval" else None
        if made and made.verdict and record.data.get("withdrawn") and not _was_rejected(made):
            line.withdrawals.add(stored.number)
        elif made and made.verdict and made.task not in line.old:
            line.decided[stored.number] = made.verdict["source"]
    for row, moved in _unaccounted(database, records, rows, family, line.withdrawals):
        if row.task in line.old and moved.move.by != "user":
            continue
        line.moves.setdefault(row.own_task, []).append(moved)
        line.marks.append((moved.number, row.task))
    line.marks.sort()
    return line


def _with_children(database: Database, task: TaskInfo) -> Iterator[TaskInfo]:
    yield task
    for child in tasks.children(database, task.id):
        yield from _with_children(database, child)


def _was_rejected(row: CallRow) -> bool:
    """Return whether a user took an action back by a decision, which also changes its verdict."""
    return bool(row.verdict and row.verdict["gates"].get("approve") == "reject")


def _unaccounted(
    database: Database,
    records: Sequence[Stored],
    rows: dict[str, CallRow],
    family: dict[str, str],
    withdrawals: set[int],
) -> Iterator[tuple[CallRow, Moved]]:
    """Yield each move that replay would not make by running its calls to their results."""
    stories = defaultdict[str, list[Stored]](list)  # of each call: its moves and its results
    for each in records:
        if each.record.kind in ("action", "call") and each.record.data["action"]:
            stories[each.record.data["action"]].append(each)
    states, stopped = dict[str, str](), set[str]()
    under_way: list[tuple[CallRow, Moved]] = []  # a result may yet account for these
    for stored in records:
        kind, task, data = stored.record.kind, stored.record.task_id, stored.record.data
        row, move = rows.get(data.get("action") or ""), None
        if kind in ("stop", "resume"):
            (stopped.add if kind == "stop" else stopped.discard)(task)
        if row and row.verdict and stored.number in withdrawals:
            said = stored.raw["message"] or ""
            move = Move(source=row.verdict["source"], status="withdrawn", by="user", message=said)
        elif row and kind == "action":
            move = _move(row, states.get(row.id), data)
            states[row.id] = data["status"]
            if move:
                _add_outcome(database, move, row, stored.number, stories[row.id])
        if kind == "call":
            under_way = [(r, m) for r, m in under_way if not _is_result(stored, r)]
        if row and move:
            under_way.append((row, Moved(stored.number, move, row.task in stopped)))
            has_begun = any(other is row and each.move.begins for other, each in under_way)
            is_own = has_begun and move.by in ("run", "reconcile")
            if is_own and all(other.task == row.task for other, _ in under_way):
                continue
        elif kind not in (*_MARKS, "resume") or (
            kind == "call" and all(other.task == family[task] for other, _ in under_way)
        ):
            continue
        yield from under_way
        under_way = []
    yield from under_way


def _is_result(stored: Stored, row: CallRow) -> bool:
    """Return whether a record is the result of this call, or of one that repeats its write."""
    record, source = stored.record, row.verdict and row.verdict["source"]
    is_own = (record.task_id, record.data["source"]) == (row.own_task, source)
    return is_own or record.data["action"] == row.id


def _move(row: CallRow, old: str | None, data: dict[str, Any]) -> Move | None:
    """Return a move, unless today's code makes it by itself, as for a decision or a message."""
    new, by = data["status"], data.get("by")
    begins = new == "started" or (new in _WAITS and old != "started")
    who: Any
    if "undone" in (old, new):  # an undo names its action by an id that replay does not have
        who = "run"
    elif new == "expired" or (row.lapsed and (old, new) == ("waiting", "unknown")):
        who = "time"
    elif by and new in ("done", "not_done", "retry"):
        who = "reconcile" if by == "reconcile" else "operator"
    elif old in _WAITS and new != "withdrawn":
        who = "delivery"
    elif (
        begins or old in ("started", "unknown") or (old in ("retry", "not_done") and new == "done")
    ):
        who = "run"
    else:
        return None
    later = row.later if new in _WAITS else None
    source = row.verdict and row.verdict["source"]
    return Move(source=source, status=new, by=who, begins=begins, later=later) if source else None


def _add_outcome(
    database: Database, move: Move, row: CallRow, number: int, story: Sequence[Stored]
) -> None:
    """Give a move its result or its error. The row has only those of its last move."""
    after = [each for each in story if each.number > number]
    states = {each.record.data["status"] for each in after if each.record.kind == "action"}
    if not states or (move.status == "done" and "undone" in states and "started" not in states):
        move.result = row.result if move.status == "done" else None
        if row.error:
            move.error, move.message = row.failure.code, row.failure.message
    elif after[0].record.kind == "call":
        message = load_tool_message(after[0].raw)
        if error := json.loads(message.text).get("error"):
            move.error, move.message = error["code"], error["message"]
        elif move.status == "done":
            move.result = whole_result(database, message)
