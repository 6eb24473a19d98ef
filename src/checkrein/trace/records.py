"""The trace, which is the redacted view of a task's journal."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from checkrein.redaction import printable
from checkrein.runtime.media import MAX_TOTAL, references
from checkrein.state.attachments import read_bodies
from checkrein.state.database import Database
from checkrein.state.journal import Listener, read_journal
from checkrein.state.journal import Record as Record
from checkrein.state.records import Kind
from checkrein.trace.export import json_text

PASSED = frozenset({"pass", "approve", "edit"})  # the verdicts by which a gate lets a call through
_LINE_FORMAT = 1

log = logging.getLogger("checkrein.trace")
observers: list[Listener] = []


@dataclass(frozen=True, repr=False)
class Trace:
    """The redacted records of one task. Iterate over it to get them in order.

    Attributes:
        children: The traces of the sub-agents that the task called.
    """

    task_id: str
    records: Sequence[Record]
    children: Sequence["Trace"] = ()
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


def load_trace(database: Database, task: str) -> Trace:
    records = [record for record, _ in read_journal(database, task, raw=False)]
    below = database.rows("SELECT id FROM rein_tasks WHERE parent = ? ORDER BY seq", (task,))
    children = [load_trace(database, child) for (child,) in below]
    return Trace(task, records, children, _images(database, task, records))


def _images(database: Database, task: str, records: Sequence[Record]) -> Mapping[str, str]:
    listed = references([record.data.get("attachments") for record in records])
    if not (images := [each for each in dict.fromkeys(listed) if each.kind == "image"]):
        return {}
    totals = accumulate(each.size for each in images)
    shown = [each for each, total in zip(images, totals, strict=True) if total <= MAX_TOTAL]
    threads = database.rows("SELECT thread FROM rein_tasks WHERE id = ?", (task,))
    return read_bodies(database, threads[0][0], shown) if threads else {}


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
