"""Threads and their owners; tasks, and how they ended."""

import json
import secrets
from dataclasses import dataclass
from typing import Any

from checkrein.digests import digest
from checkrein.errors import NotOwner
from checkrein.state import gauges
from checkrein.state.budget import Stop, Usage
from checkrein.state.database import Database
from checkrein.state.lease import Lease
from checkrein.state.ledger import Action
from checkrein.state.principal import Principal

SPENT = ("steps", "calls", "attempts", "seconds", "input_tokens", "output_tokens", "cost")


@dataclass(frozen=True)
class TaskInfo:
    """A stored task. `stop` is None while it runs, and after its process died."""

    id: str
    thread_id: str
    stop: Stop | None
    ending: dict[str, Any]
    updated: float
    usage: Usage

    @property
    def pending(self) -> list[Action]:
        actions = self.ending.get("pending", ())
        return [Action(**a, thread_id=self.thread_id, task_id=self.id) for a in actions]


def find_tasks(database: Database, where: str, *values: Any) -> list[TaskInfo]:
    """Oldest first. `where` is our own SQL, never a caller's text."""
    rows = database.rows(
        f"SELECT id, thread, stop, ending, updated, {', '.join(SPENT)} FROM rein_tasks "
        f"WHERE {where} ORDER BY seq",
        values,
    )
    tasks = []
    for task, thread, stop, stored, updated, *spent in rows:
        ending = json.loads(stored or "{}")
        usage = Usage(*spent, **ending.get("tokens", {}))
        tasks.append(TaskInfo(task, thread, stop and Stop(stop), ending, updated, usage))
    return tasks


def check_owner(database: Database, thread: str, principal: Principal, *, claim: bool) -> bool:
    """Whether the thread exists. With `claim`, a new one becomes the principal's."""
    rows = database.rows("SELECT owner FROM rein_threads WHERE id = ?", (thread,))
    if not rows and claim:
        rows = database.rows(
            "INSERT INTO rein_threads (id, owner) VALUES (?, ?) "
            "ON CONFLICT (id) DO UPDATE SET id = excluded.id RETURNING owner",
            (thread, principal.key),
        )
    if rows and rows[0][0] != principal.key:
        raise NotOwner(
            f"Thread {thread!r} belongs to another principal. "
            "Pass the principal that started it, or use a new thread id."
        )
    return bool(rows)


def note_outside(database: Database, thread: str, tool: str) -> None:
    """Kept beside the messages, since a parent graph can trim those but keep what they said."""
    query = "UPDATE rein_threads SET outside = ? WHERE id = ? AND outside IS NULL"
    database.rows(query, (tool, thread))


def outside_tool(database: Database, thread: str) -> str | None:
    rows = database.rows("SELECT outside FROM rein_threads WHERE id = ?", (thread,))
    return rows[0][0] if rows else None


def open_task(
    database: Database, thread: str, opening: str, attempt: str = "", invocation: str = ""
) -> str:
    """The id of the task that `opening` names in this thread, which is made if there is none.

    A crash can lose the checkpoint that named the task, and its budget and actions must still
    count. A larger graph may send one opening several times in an `attempt` at its work, and
    LangGraph names each `invocation` anew in the next. So the n-th stands for the n-th task.
    """

    def number(earlier: Any, _: float) -> tuple[list[str], int]:
        invocations = [*dict.fromkeys([*(earlier or ()), invocation])]
        return invocations, invocations.index(invocation)

    gauge = f"sent:{digest([thread, opening, attempt])}"
    if invocation and (index := gauges.change(database, gauge, number, thread)):
        opening = f"{index}|{opening}"
    [(task,)] = database.rows(
        "INSERT INTO rein_tasks (id, thread, opening, turn, updated) VALUES (?, ?, ?, '', {now}) "
        "ON CONFLICT (thread, opening) DO UPDATE SET turn = excluded.turn RETURNING id",
        (secrets.token_hex(16), thread, opening),
    )
    return str(task)


def set_stop(
    database: Database, task: str, stop: Stop | None, lease: Lease | None, **ending: Any
) -> None:
    """A holder that has lost its `lease` cannot overwrite what its successor stored."""
    held = " AND EXISTS (SELECT 1 FROM rein_leases WHERE name = ? AND holder = ?)" if lease else ""
    stored = database.rows(
        f"UPDATE rein_tasks SET stop = ?, ending = ?, updated = {{now}} WHERE id = ?{held} "
        "RETURNING 1",
        (
            *(stop and stop.value, json.dumps(ending), task),
            *((lease.name, lease.holder) if lease else ()),
        ),
    )
    if lease and not stored:
        raise lease.lost()
