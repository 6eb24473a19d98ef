"""Reads threads as formats 1 and 2 stored them, a batch at a time.

Those formats kept a call in up to four places: the ledger (`rein_actions`), its waits, the trace,
and its verdict in the checkpoint. A call is known in all of them by its ticket, which is now the id
of its row. A decision or a result that came after later messages opened a new task, which "took up"
the call at its step 0.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from checkrein.runtime.digests import digest
from checkrein.state.budget import RESUMABLE
from checkrein.state.database import Database, marks
from checkrein.state.history import RECEIPT
from checkrein.state.principal import ANONYMOUS, Principal
from checkrein.state.records import Json

T = TypeVar("T")

BATCH = 200  # the tasks that are read together, and the rows of one statement
SPENT = ("steps", "calls", "attempts", "seconds", "input_tokens", "output_tokens", "cost")
SUB_AGENT = "sub-agent:"  # starts a sub-agent's opening, which is the address of its checkpoints

_BETWEEN = "thread > ? AND thread <= ?"
_TASKS = f"""SELECT thread, seq, id, opening, turn, stop, ending, updated, agent, parent,
    coalesce(owner, (SELECT owner FROM rein_threads WHERE rein_threads.id = thread)), roles,
    {", ".join(SPENT)} FROM rein_old_tasks WHERE {_BETWEEN} ORDER BY seq"""
_WRITES = f"""SELECT thread, args, result, seq, id, task, step, tool, fingerprint, status, claims,
    approver, settled_by, updated FROM rein_old_actions WHERE {_BETWEEN} ORDER BY seq"""
_WAITS = f"""SELECT thread, asked, verdict, outcome, id, kind, task, ticket,
    CASE WHEN status = 'open' AND expires <= {{now}} THEN 'expired' ELSE status END,
    created, expires, lasting, place FROM rein_old_waits WHERE {_BETWEEN} ORDER BY seq"""
_GAUGES = f"""SELECT thread, name, value FROM rein_old_gauges
    WHERE {_BETWEEN} AND name NOT LIKE 'pack:%'"""
_HEADS = f"SELECT thread FROM rein_heads WHERE {_BETWEEN} AND namespace = ''"
_NUMBERS = f"""SELECT seq FROM rein_old_trace
    WHERE task IN (SELECT id FROM rein_old_tasks WHERE {_BETWEEN}) ORDER BY seq"""
_RECORDS = """SELECT seq, task, step, kind, at, data, CASE WHEN kind <> 'model' THEN raw END
    FROM rein_old_trace WHERE seq IN ({marks}) ORDER BY seq"""
_BULKY = ("pinned", "context", "text", "result", "answer", "output", "summary", "instructions")


@dataclass
class OldRecord:
    """A record of the trace, without its long texts."""

    seq: int
    task: str
    step: int
    kind: str
    at: float
    data: Json
    raw: Json
    index: int = 0  # its place in its thread
    # These are for the record of a call.
    ticket: str = ""
    fingerprint: str = ""
    error: list[str] | None = None

    @property
    def is_result(self) -> bool:
        """Whether it gave a call its final result."""
        return self.kind == "call" and not self.data["stop"]

    @property
    def is_reply(self) -> bool:
        """Whether it holds the model's reply for a step."""
        return self.kind == "model" and self.data["purpose"] == "step" and "model" in self.data


@dataclass
class OldTask:
    seq: int
    id: str
    opening: str
    turn: str  # in format 1, a digest of its place and its request; empty in format 2
    stop: str | None
    stored_ending: str | None
    updated: float
    agent: str | None  # None if the user's own graph ran it
    parent: str | None
    owner: str | None
    roles: str | None
    spent: Sequence[float]
    records: list[OldRecord] = field(default_factory=list)
    is_unheard: bool = False  # it is one call, of which the thread's messages say nothing

    @cached_property
    def start(self) -> OldRecord | None:
        return next((record for record in self.records if record.kind == "start"), None)

    @property
    def given(self) -> Json:
        """The unredacted part of its first record."""
        return self.start.raw if self.start else {}

    @property
    def ending(self) -> Json:
        ending: Json = json.loads(self.stored_ending or "{}")
        return ending

    @cached_property
    def principal(self) -> Principal:
        began_with = self.given.get("principal", {}).get("roles", [])
        roles = json.loads(self.roles) if self.roles else began_with
        return Principal.of(self.owner or ANONYMOUS.key, roles)

    @property
    def is_finished(self) -> bool:
        return self.stop is not None and self.stop not in RESUMABLE

    @cached_property
    def last_step(self) -> int:
        return max((record.step for record in self.records), default=0)


@dataclass(frozen=True)
class OldWrite:
    """A row of the ledger. Its task and step are those of the thread's own agent."""

    args: Json
    result: Any
    seq: int
    id: str
    task: str
    step: int
    tool: str
    fingerprint: str
    status: str
    claims: int
    approver: str | None
    settled_by: str | None
    updated: float


@dataclass(frozen=True)
class OldWait:
    """One wait of a call. A call can have one for its approval and several for results."""

    id: str
    kind: str  # "approval" or "result"
    task: str
    outer_ticket: str  # of the thread's own agent's call: this one, or one to a sub-agent
    status: str  # "open", "closed", "expired" or "withdrawn"
    created: float
    expires: float | None = None
    lasting: int = 0
    place: str = "*"  # not known
    tool: str = ""
    args: Json = field(default_factory=dict)
    note: Any = None
    approvers: Sequence[str] = ()
    answers: list[Any] | None = None  # for an interrupt, the answers before it
    via: Sequence[Sequence[str]] = ()
    outer_verdict: Json | None = None
    own: Json | None = None  # the verdict of a sub-agent's call
    outcome: Json | None = None  # "data" or "error", or a decision that is left for a sub-agent

    @property
    def ticket(self) -> str:
        return ticket_of(self.own, "") if self.own else self.outer_ticket

    @property
    def verdict(self) -> Json | None:
        return self.own or self.outer_verdict


@dataclass
class OldThread:
    """All that is stored of one thread. Each part is in the order in which it was stored."""

    id: str
    tasks: dict[str, OldTask] = field(default_factory=dict)
    writes: dict[str, OldWrite] = field(default_factory=dict)
    waits: list[OldWait] = field(default_factory=list)
    records: list[OldRecord] = field(default_factory=list)
    gauges: Json = field(default_factory=dict)
    has_checkpoint: bool = False

    @property
    def roots(self) -> list[OldTask]:
        """Its tasks, without those of sub-agents."""
        return [task for task in self.tasks.values() if not task.parent]

    def line(self, task: OldTask) -> list[OldTask]:
        """Return the tasks that have delegated to this one, outermost first, and then itself."""
        parent = self.tasks.get(task.parent or "")
        return [*self.line(parent), task] if parent else [task]

    def is_tool_node(self, task: OldTask) -> bool:
        return f"steps:{task.id}" in self.gauges

    def place(self, task: OldTask) -> str | None:
        """Return where a task's agent stands in a larger graph, or None if nothing shows that."""
        return self._places[task.id]

    @cached_property
    def _places(self) -> dict[str, str | None]:
        return {name: self._place(task) for name, task in self.tasks.items()}

    def _place(self, task: OldTask) -> str | None:
        if self.is_tool_node(task):
            return task.opening.partition("[")[0]
        if task.turn and task.start:
            request = [task.start.data["history"] + 1, task.given["request"]]
            starts = (task.opening[:end] for end in range(len(task.opening)))
            return next((each for each in starts if digest([each, *request]) == task.turn), None)
        if task.agent is not None:
            return ""
        return next((w.place for w in self.waits if w.task == task.id and w.place != "*"), None)

    def is_displaced(self, task: OldTask) -> bool:
        """Return whether a later task has been, or may have been, opened at this one's place."""
        later = [each.opening for each in self.roots if each.seq > task.seq]
        path, bracket, branch = (self.place(task) or "").partition("[")
        here = re.compile(rf"(\d+\|)?{re.escape(path)}.*{re.escape(bracket + branch)}")
        return any(map(here.match, later))

    @cached_property
    def mentions(self) -> dict[str, list[OldRecord]]:
        """The records that speak of each call, by its ticket."""
        found = defaultdict[str, list[OldRecord]](list)
        for record in self.records:
            for ticket in self._tickets_in(record):
                found[ticket].append(record)
        return dict(found)

    def _tickets_in(self, record: OldRecord) -> list[str]:
        if record.kind in ("approval", "settle"):
            return [record.data["action"]]
        if record.kind != "call":
            return [action["id"] for action in record.data.get("pending", ())]
        if record.step or record.data["action"]:
            return [record.ticket]
        # A read that was taken up has kept its ticket, and only its wait shows that.
        verdicts = ((w, w.outer_verdict or {}) for w in self.waits if w.task == record.task)
        same = (w for w, verdict in verdicts if verdict.get("fingerprint") == record.fingerprint)
        return [next((wait.outer_ticket for wait in same), record.ticket)]


def ticket_of(verdict: Json, task: str) -> str:
    """Return the ticket of a call that `task` has asked for."""
    named = verdict.get("action") or verdict.get("ticket")
    return named or digest([task, verdict["source"], verdict.get("fingerprint")])


def chunks(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[first : first + BATCH] for first in range(0, len(items), BATCH))


def batches(database: Database) -> Iterator[list[OldThread]]:
    """Yield all threads. A batch has about `BATCH` tasks, unless one thread has more."""
    query = f"SELECT thread FROM rein_old_tasks WHERE thread > ? ORDER BY thread LIMIT {BATCH}"
    after = ""
    while page := database.rows(query, (after,)):
        yield _read(database, (after, page[-1][0]))
        after = page[-1][0]


def _read(database: Database, between: tuple[str, str]) -> list[OldThread]:
    threads: dict[str, OldThread] = {}

    def rows(query: str) -> Iterator[tuple[OldThread, Any]]:
        found = database.rows(query, between)
        return ((threads[name], rest) for name, *rest in found if name in threads)

    for name, *row in database.rows(_TASKS, between):
        own: Any = [*row[: -len(SPENT)], row[-len(SPENT) :]]
        task = OldTask(*own)
        threads.setdefault(name, OldThread(name)).tasks[task.id] = task
    for thread, (args, result, *rest) in rows(_WRITES):
        write = OldWrite(json.loads(args), _loaded(result), *rest)
        thread.writes[write.id] = write
    for thread, (asked, verdict, outcome, *rest) in rows(_WAITS):
        said = json.loads(asked) | {"outer_verdict": _loaded(verdict), "outcome": _loaded(outcome)}
        thread.waits.append(OldWait(*rest, **said))
    for thread, (name, value) in rows(_GAUGES):
        thread.gauges[name] = json.loads(value)
    for thread, _ in rows(_HEADS):
        thread.has_checkpoint = True
    _read_records(database, between, [*threads.values()])
    return [*threads.values()]


def _read_records(database: Database, between: tuple[str, str], threads: list[OldThread]) -> None:
    by_task = {task: thread for thread in threads for task in thread.tasks}
    for some in chunks([seq for (seq,) in database.rows(_NUMBERS, between)]):
        for row in database.rows(_RECORDS.format(marks=marks(some)), some):
            record = _record(*row)
            thread = by_task[record.task]
            record.index = len(thread.records)
            thread.records.append(record)
            thread.tasks[record.task].records.append(record)


def _record(
    seq: int, task: str, step: int, kind: str, at: float, data: str, raw: str | None
) -> OldRecord:
    facts = {name: value for name, value in json.loads(data).items() if name not in _BULKY}
    record = OldRecord(seq, task, step, kind, at, facts, _loaded(raw) or {})
    record.raw.pop("history", None)
    if kind == "call":
        result = record.raw.pop("message")["data"]
        receipt = result.get("response_metadata", {}).get(RECEIPT) or result["artifact"]
        record.fingerprint = receipt.get("fingerprint", "")
        named = {**facts, "ticket": receipt.get("waiting"), "fingerprint": record.fingerprint}
        record.ticket = ticket_of(named, task)
        if facts["error"]:
            record.error = [facts["error"], json.loads(result["content"])["error"]["message"]]
    return record


def _loaded(text: str | None) -> Any:
    return json.loads(text) if text else None
