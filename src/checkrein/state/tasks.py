"""Threads and their owners; tasks, and how they ended."""

import json
import secrets
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from checkrein.errors import NotOwner, UsageError
from checkrein.runtime.digests import digest
from checkrein.state import gauges
from checkrein.state.budget import RESUMABLE, Stop, Usage
from checkrein.state.database import Database
from checkrein.state.lease import Lease
from checkrein.state.ledger import Action
from checkrein.state.principal import ANONYMOUS, Principal
from checkrein.state.waits import OPEN, Wait, find_waits

SPENT = ("steps", "calls", "attempts", "seconds", "input_tokens", "output_tokens", "cost")
_AT_ONCE = 500  # values in one statement

# Of a row of `rein_tasks`: it is no sub-agent's, and its thread has no newer one. The column
# `latest` only keeps older tasks out of the indexes, since a crash can leave it set.
LATEST = """latest = 1 AND parent IS NULL AND NOT EXISTS (SELECT 1 FROM rein_tasks AS later WHERE
    later.thread = rein_tasks.thread AND later.seq > rein_tasks.seq AND later.parent IS NULL)"""


@dataclass(frozen=True)
class TaskInfo:
    """A stored task. `stop` is None while it runs, and after its process died."""

    id: str
    thread_id: str
    stop: Stop | None
    ending: dict[str, Any]
    updated: float
    usage: Usage
    principal: Principal = ANONYMOUS
    _waits: Sequence[Wait] = field(default=(), repr=False)

    @property
    def pending(self) -> list[Action]:
        return [wait.action for wait in self._waits if wait.kind == "approval"]

    @property
    def waiting(self) -> list[Wait]:
        return [wait for wait in self._waits if wait.kind == "result"]


def find_tasks(
    database: Database, where: str, *values: Any, order: str = "ORDER BY seq"
) -> list[TaskInfo]:
    """Oldest first. `where` and `order` are our own SQL, never a caller's text."""
    rows = database.rows(
        f"SELECT id, thread, stop, ending, updated, owner, roles, {', '.join(SPENT)} "
        f"FROM rein_tasks WHERE {where} {order}",
        values,
    )
    tasks, waits = [], _open_waits_of(database, [row[:2] for row in rows if row[2] in RESUMABLE])
    for task, thread, stop, stored, updated, owner, roles, *spent in rows:
        ending = json.loads(stored or "{}")
        usage = Usage(*spent, **ending.get("tokens", {}))
        who = Principal.stored(owner, roles)
        tasks.append(
            TaskInfo(task, thread, stop and Stop(stop), ending, updated, usage, who, waits[task])
        )
    return tasks


def latest_tasks(
    database: Database, equal: dict[str, str], limit: int | None, after: str | None, back: bool
) -> list[TaskInfo]:
    """A page of those whose columns have the `equal` values, which start one of the indexes."""
    columns, values = [*equal], list[Any](equal.values())
    # The first is given as a list and sorted by, so that only its own index will do. Otherwise
    # PostgreSQL may walk through everyone's tasks, in the hope of finding a page of them soon.
    where = [f"{c} IN (?, ?)" for c in columns[:1]] + [f"{c} = ?" for c in columns[1:]] + [LATEST]
    values, order = values[:1] + values, [*columns[:1], "seq"]
    if after:
        if not (rows := database.rows("SELECT seq FROM rein_tasks WHERE id = ?", (after,))):
            raise UsageError(f"There is no task {after!r} in this storage. Start from page one.")
        where.append("seq < ?" if back else "seq > ?")
        values.append(rows[0][0])
    by = ", ".join(column + " DESC" * back for column in order)
    page = f"ORDER BY {by}" + (f" LIMIT {limit}" if limit else "")
    return find_tasks(database, " AND ".join(where), *values, order=page)


def _open_waits_of(database: Database, tasks: Sequence[Sequence[str]]) -> dict[str, list[Wait]]:
    """By task. `tasks` are pairs of an id and a thread."""
    found: dict[str, list[Wait]] = defaultdict(list)
    for first in range(0, len(tasks), _AT_ONCE):
        ids, threads = zip(*tasks[first : first + _AT_ONCE], strict=True)
        # The status is checked here, or the query might go through every tenant's inbox.
        where = f"w.thread IN ({', '.join('?' * len(threads))})"
        for wait in find_waits(database, where, *threads):
            if wait.status == "open" and wait.task_id in ids:
                found[wait.task_id].append(wait)
    return found


def open_waits(database: Database, thread: str, task: str) -> list[Wait]:
    return find_waits(database, f"w.thread = ? AND w.task = ? AND {OPEN}", thread, task)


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
            "Pass the principal that started it, or use a new thread id. "
            "A second person who decides an action is passed as approver."
        )
    return bool(rows)


def note_outside(database: Database, thread: str, tool: str) -> None:
    """Kept beside the messages, since a parent graph can trim those but keep what they said."""
    query = "UPDATE rein_threads SET outside = ? WHERE id = ? AND outside IS NULL"
    database.rows(query, (tool, thread))


def outside_tool(database: Database, thread: str) -> str | None:
    rows = database.rows("SELECT outside FROM rein_threads WHERE id = ?", (thread,))
    return rows[0][0] if rows else None


@dataclass(frozen=True, kw_only=True)
class Opening:
    """What a task is known by, and whose it is."""

    thread: str
    name: str
    principal: Principal
    attempt: str = ""
    invocation: str = ""
    agent: str | None = None  # the name of the agent that may recover it
    parent: str | None = None  # the task that delegated it


def open_task(database: Database, opening: Opening) -> str:
    """The id of the task that `opening` names in its thread, which is made if there is none.

    A crash can lose the checkpoint that named the task, and its budget and actions must still
    count. A larger graph may send one opening several times in an `attempt` at its work, and
    LangGraph names each `invocation` anew in the next. So the n-th stands for the n-th task.
    """
    thread, name, invocation = opening.thread, opening.name, opening.invocation
    gauge = f"sent:{digest([thread, name, opening.attempt])}"
    if invocation and (index := gauges.position(database, gauge, invocation, thread)):
        name = f"{index}|{name}"
    whose = (*opening.principal.columns, opening.agent, opening.parent)
    [(task, seq)] = database.rows(
        "INSERT INTO rein_tasks (id, thread, opening, turn, owner, tenant, roles, agent, parent, "
        "updated) VALUES (?, ?, ?, '', ?, ?, ?, ?, ?, {now}) "
        "ON CONFLICT (thread, opening) DO UPDATE SET turn = excluded.turn RETURNING id, seq",
        (secrets.token_hex(16), thread, name, *whose),
    )
    if not opening.parent:
        older = "thread = ? AND seq < ? AND latest = 1"
        database.rows(f"UPDATE rein_tasks SET latest = 0 WHERE {older}", (thread, seq))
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
