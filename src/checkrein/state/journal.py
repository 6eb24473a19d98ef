"""A task's journal: what happened, in order. Recovery reads it, and the trace is a view of it.

A checkpoint can be lost or rewound after its step has had an effect. What the journal holds of
that step is then used again: the model's reply, and each result.
"""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import AIMessage, ToolMessage, message_to_dict

from checkrein.redaction import Redactor
from checkrein.runtime.digests import digest
from checkrein.state import gauges
from checkrein.state.budget import RESUMABLE
from checkrein.state.database import Database
from checkrein.state.ledger import acted_since
from checkrein.state.records import Brief, Decided, Entry, Json, Kind, Started
from checkrein.state.tasks import find_tasks


@dataclass(frozen=True)
class Record:
    """One thing that happened in a task.

    `kind` says what it was, and `data` holds the details. `at` is the time when it ended, in
    seconds since the epoch.
    """

    task_id: str
    step: int
    kind: Kind
    at: float
    data: dict[str, Any]


Listener = Callable[[Record], None]


def read_journal(database: Database, task: str, *, raw: bool = True) -> list[tuple[Record, Any]]:
    """Every record of a task, each with its unredacted part if that is asked for."""
    columns = f"step, kind, at, data, {'raw' if raw else 'NULL'}"
    rows = database.rows(f"SELECT {columns} FROM rein_trace WHERE task = ? ORDER BY seq", (task,))
    return [
        (Record(task, step, kind, at, json.loads(data)), said and json.loads(said))
        for step, kind, at, data, said in rows
    ]


@dataclass(frozen=True)
class Journal:
    database: Database
    task: str
    thread: str
    redact: Redactor
    listener: Listener

    def add(self, entry: Entry) -> None:
        record = Record(self.task, entry.step, entry.kind, time.time(), entry.data(self.redact))
        raw = entry.raw()
        self.database.rows(
            "INSERT INTO rein_trace (task, step, kind, at, data, raw) VALUES (?, ?, ?, ?, ?, ?)",
            (
                *(self.task, entry.step, entry.kind, record.at),
                *(json.dumps(record.data), raw and json.dumps(raw, default=str)),
            ),
        )
        self.listener(record)

    def start(self, entry: Started) -> None:
        """A task is opened again after a crash, which may have come before or after this."""
        if not self._raw("start", 0):
            self.add(entry)

    def brief(self) -> Brief | None:
        return next((Brief.load(r["brief"]) for r in self._raw("start", 0) if "brief" in r), None)

    def results(self, step: int) -> list[ToolMessage]:
        """The results of the step's calls that stand, however often the step is run."""
        calls = self._raw("call", step)
        return [ToolMessage(**raw["message"]["data"]) for raw in calls if raw["final"]]

    def last_step(self) -> int:
        query = "SELECT coalesce(max(step), 0) FROM rein_trace WHERE task = ?"
        return int(self.database.rows(query, (self.task,))[0][0])

    def token_details(self) -> dict[str, int]:
        query = """WITH RECURSIVE tree (id) AS (SELECT CAST(? AS TEXT) UNION ALL
            SELECT t.id FROM rein_tasks AS t JOIN tree ON t.parent = tree.id)
            SELECT data FROM rein_trace WHERE task IN (SELECT id FROM tree) AND kind = 'model'"""
        replies = [json.loads(data) for (data,) in self.database.rows(query, (self.task,))]
        names = ("cached_tokens", "reasoning_tokens")
        return {name: sum(reply.get(name, 0) for reply in replies) for name in names}

    # A step has one reply, however often and by however many processes it is asked for. A second
    # one could word the same write differently, and the ledger would take it for a new write.

    def agreed(self, step: int) -> tuple[str | None, AIMessage | None]:
        """The mark of the step's reply, if it has had one, and that reply if it still binds.

        A finished task may be rewound and asked anew, but not to before one of its writes.
        """
        if not (mark := agreed_mark(self.database, self.task, step)):
            return None, None
        [task] = find_tasks(self.database, "id = ?", self.task)
        binds = task.stop in (None, *RESUMABLE) or acted_since(self.database, self.task, step)
        return mark, self._reply(step, mark) if binds else None

    def agree(self, step: int, reply: AIMessage, earlier: str | None) -> AIMessage:
        """Put `reply` in the place of the `earlier` mark. If a rival came first, theirs stands."""
        mine = reply_mark(message_to_dict(reply)["data"])

        def settle(now: Any, _: float) -> tuple[str, str]:
            return (mine, mine) if now == earlier else (now, now)

        first = gauges.change(self.database, _reply_name(self.task, step), settle, self.thread)
        if earlier and first == mine:
            self._release_replies(step + 1)
        return reply if first == mine else self._reply(step, first)

    def decide(self, entry: Decided) -> None:
        """A rewound pause may be decided otherwise, which outdates the replies after it."""
        given = entry.decision
        same = [
            r for r in self._raw("approval", entry.step) if r["action_id"] == given["action_id"]
        ]
        if same and same[-1] != given:
            self._release_replies(entry.step + 1)
        self.add(entry)

    def _release_replies(self, step: int) -> None:
        query = "DELETE FROM rein_gauges WHERE name = ? RETURNING 1"
        if not acted_since(self.database, self.task, step):
            while self.database.rows(query, (_reply_name(self.task, step),)):
                step += 1

    def _reply(self, step: int, mark: str) -> AIMessage:
        replies = (raw["message"]["data"] for raw in self._raw("model", step) if "message" in raw)
        return AIMessage(**next(reply for reply in replies if reply_mark(reply) == mark))

    def _raw(self, kind: Kind, step: int) -> list[Json]:
        query = "SELECT raw FROM rein_trace WHERE task = ? AND step = ? AND kind = ? ORDER BY seq"
        return [json.loads(raw) for (raw,) in self.database.rows(query, (self.task, step, kind))]


def agreed_mark(database: Database, task: str, step: int) -> str | None:
    mark: str | None = gauges.read(database, _reply_name(task, step))
    return mark


def _reply_name(task: str, step: int) -> str:
    return f"reply:{task}:{step}"


def reply_mark(reply: Json) -> str:
    parts = ("content", "tool_calls", "invalid_tool_calls", "additional_kwargs")
    return digest([reply.get(part) or None for part in parts])
