"""The trace, which is the redacted view of a task's journal."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from checkrein.redaction import printable
from checkrein.runtime.media import MAX_TOTAL, references
from checkrein.state import calls, journal, tasks
from checkrein.state.actions import Status, is_action, status_of
from checkrein.state.attachments import read_bodies
from checkrein.state.calls import CallRow
from checkrein.state.database import Database
from checkrein.state.journal import Listener
from checkrein.state.journal import Record as Record
from checkrein.state.records import Kind
from checkrein.trace.export import json_text

PASSED = frozenset({"pass", "approve", "edit"})  # the verdicts by which a gate lets a call through
_LINE_FORMAT = 1

log = logging.getLogger("checkrein.trace")
observers: list[Listener] = []


@dataclass(frozen=True)
class ActionStory:
    """All that has happened to one action, redacted.

    Attributes:
        id: The action's id.
        tool: The tool's name.
        status: Its status when the trace was read.
        records: Each change, in order. Its `data` has the new `status` and `what` happened, and
            may have `by` and `args`.
    """

    id: str
    tool: str
    status: Status
    records: Sequence[Record]

    @property
    def args(self) -> Any:
        """The arguments with which it last stood."""
        return next((r.data["args"] for r in reversed(self.records) if "args" in r.data), None)


@dataclass(frozen=True, repr=False)
class Trace:
    """The redacted records of one task. Iterate over it to get them in order.

    Attributes:
        children: The traces of the sub-agents that the task called.
        actions: The story of each of the task's actions, those of its sub-agents included.
    """

    task_id: str
    records: Sequence[Record]
    children: Sequence["Trace"] = ()
    actions: Sequence[ActionStory] = ()
    _images: Mapping[str, str] = field(default_factory=dict, compare=False)  # for the page

    def tree(self) -> list["Trace"]:
        """Return this trace, followed by those of all sub-agents under it."""
        return [self, *(each for child in self.children for each in child.tree())]

    def __iter__(self) -> Iterator[Record]:
        return iter(self.records)

    def __len__(self) -> int:
        return len(self.records)

    def __repr__(self) -> str:
        return f"<Trace of task {self.task_id}: {len(self)} records>"

    def of(self, kind: Kind) -> list[Record]:
        """Return the records of one kind, such as `"call"`."""
        return [record for record in self.records if record.kind == kind]

    def to_jsonl(self) -> str:
        """Return one line of JSON for each record, including those of sub-agents."""
        lines = (
            {"format": _LINE_FORMAT, **vars(record)} for each in self.tree() for record in each
        )
        return "".join(json_text(line) + "\n" for line in lines)

    def to_text(self, *, full: bool = False) -> str:
        """Return the timeline that `checkrein show` prints. With `full`, nothing is cut."""
        from checkrein.trace.timeline import timeline

        return timeline(self, full=full)

    def to_html(self) -> str:
        """Return an HTML page that needs no other file, no network and no script."""
        from checkrein.trace.page import page

        return page([self], standalone=True)

    def _repr_html_(self) -> str:
        from checkrein.trace.page import page

        return page([self], standalone=False)


def load_trace(database: Database, task: str, rows: Sequence[CallRow] | None = None) -> Trace:
    """Read a task's trace. `rows` are its stored calls, if the caller has them at hand."""
    every = journal.read_redacted(database, task)
    records, moves = [r for r in every if r.kind != "action"], dict[str, list[Record]]()
    for record in every:
        if record.kind == "action":
            moves.setdefault(record.data["action"], []).append(record)
    stories = [
        ActionStory(row.id, row.tool, status_of(row), moves.get(row.id, []))
        for row in (calls.of_task(database, task, "") if rows is None else rows)
        if is_action(row)
    ]
    children = [load_trace(database, child.id, ()) for child in tasks.children(database, task)]
    return Trace(task, records, children, stories, _images(database, task, records))


def _images(database: Database, task: str, records: Sequence[Record]) -> Mapping[str, str]:
    listed = references([record.data.get("attachments") for record in records])
    if not (images := [each for each in dict.fromkeys(listed) if each.kind == "image"]):
        return {}
    totals = accumulate(each.size for each in images)
    shown = [each for each, total in zip(images, totals, strict=True) if total <= MAX_TOTAL]
    stored = tasks.get(database, task)
    return read_bodies(database, stored.thread_id, shown) if stored else {}


def announce(record: Record) -> None:
    """Tell the log and the observers of a record that has just been stored."""
    if log.isEnabledFor(logging.INFO):
        text = printable(json.dumps(record.data, ensure_ascii=False))
        place = (record.task_id, record.step, record.kind)
        log.info("task %s step %d %s %s", *place, text, extra={"record": record})
    for observer in tuple(observers):
        try:
            observer(record)
        except Exception:
            log.exception("A trace observer failed; the task goes on.")
