"""Tasks: how each is known, who may go on with it, and how it stopped."""

import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import takewhile
from typing import Any, Literal

from checkrein.errors import UsageError
from checkrein.state import calls, counters, lease, moves, rollup
from checkrein.state.actions import Action, Wait, pending_among, waiting_among
from checkrein.state.budget import RESUMABLE, SUSPENDED, Stop, Usage
from checkrein.state.calls import CallRow
from checkrein.state.database import Database, marks
from checkrein.state.principal import ANONYMOUS, Principal
from checkrein.state.records import Ending, TaskOverrides
from checkrein.state.requests import MARKED, RequestErased, mark_of
from checkrein.state.tables import IS_SUSPENDED, SHOULD_GO_ON

SPENT = tuple(each.name for each in fields(Usage))
_AT_ONCE = 500  # values in one statement
_LAST_RECORD = "(SELECT coalesce(max(seq), 0) FROM rein_journal WHERE task = rein_tasks.id)"
_IS_SUSPENDED = f"stop IN {tuple(sorted(map(str, SUSPENDED)))}"
# These are about a table `c`. `IS_STALLED` narrows `SHOULD_GO_ON`, and takes the idle seconds.
THREAD_IS_HELD = "EXISTS (SELECT 1 FROM rein_leases WHERE name = c.thread AND expires >= {now})"
IS_STALLED = f"({IS_SUSPENDED} OR updated <= {{now}} - ? AND NOT {THREAD_IS_HELD})"
# The tasks whose graph is to be continued. A graph clears a task's stop long before it has ended.
HANDED_BACK = "handed back"

# Who goes on with a task: an agent's runner, a guard with no model, or the user's own graph.
Host = Literal["agent", "call", "graph"]


def checkpoint_of(sender: str) -> str:
    """Return the checkpoint from which the outermost graph has sent a task, if any."""
    return sender.partition("/")[0]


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

    opening: str = field(default="", repr=False)
    place: str = field(default="", repr=False)
    sender: str = field(default="", repr=False)
    sent: str = field(default="", repr=False)
    parent: str | None = field(default=None, repr=False)
    host: Host = field(default="agent", repr=False)
    agent: str = field(default="", repr=False)
    has_deps: bool = field(default=False, repr=False)
    latest: bool = field(default=True, repr=False)  # its thread last opened or continued this one
    due: bool = field(default=True, repr=False)  # nothing holds it up, so `recover` goes on with it
    # The checkpoint lacks its records after this number. For a `call`: the model has not heard.
    unsaved: int | None = field(default=None, repr=False)
    overrides: TaskOverrides = field(default=TaskOverrides(), repr=False)
    _open: Sequence[CallRow] = field(default=(), repr=False)

    @property
    def pending(self) -> list[Action]:
        return pending_among(self._open)

    @property
    def waiting(self) -> list[Wait]:
        return waiting_among(self._open)

    @property
    def is_finished(self) -> bool:
        return self.stop is not None and self.stop not in RESUMABLE

    @property
    def checkpoint(self) -> str:
        return checkpoint_of(self.sender)

    @property
    def attempt(self) -> str:
        return self.sender.partition(" ")[0]

    @property
    def node(self) -> str:
        """Its place, without the branch of a fan-out."""
        return self.place.partition("[")[0]

    def follows(self, earlier: "TaskInfo") -> bool:
        """Return whether this takes an earlier task's place, and does not run beside it."""
        if self.place == earlier.place:
            return not self.attempt or self.attempt != earlier.attempt
        return self.node == earlier.node and self.checkpoint != earlier.checkpoint

    def hears_of(self, other: "TaskInfo") -> bool:
        """Return whether its model is to be told of another task's calls that no answer covers.

        Another node keeps its calls to itself, unless its task had stopped before an answer.
        """
        is_beside = self.checkpoint and self.checkpoint == other.checkpoint
        is_shared = other.node == self.node or other.host == "call" or other.stop
        return self.agent == other.agent and not is_beside and bool(is_shared)

    def is_copy_of(self, other: "TaskInfo") -> bool:
        """Return whether one fan-out has sent the same named request to both."""
        return bool(self.sent) and self.sent == other.sent and self.place != other.place


@dataclass(frozen=True, kw_only=True)
class NewTask:
    """What a task is known by, and whose it is."""

    thread: str
    opening: str  # equal for two runs that are one task
    principal: Principal
    host: Host
    agent: str
    has_deps: bool
    place: str = ""  # where its agent stands in a larger graph
    sender: str = ""  # which of that graph's runs has sent it
    sent: str = ""  # what a fan-out's branch has sent under an id, whichever branch that is
    is_nested: bool = False  # a larger graph has sent it, and may do so from another checkpoint
    parent: str | None = None  # the task that delegated it
    overrides: TaskOverrides = field(default_factory=TaskOverrides)
    release: str = ""


_POSITION = ("opening", "place", "sender", "sent")
_PLAIN = (*_POSITION, "parent", "host", "agent", "has_deps", "latest", "due")
_SELECT = (
    "SELECT id, thread, stop, ending, updated, owner, roles, overrides, unsaved, "
    f"{', '.join((*SPENT, *_PLAIN))} FROM rein_tasks AS c"
)


def _select(database: Database, where: str, *values: Any, order: str = "seq") -> list[TaskInfo]:
    rows = database.rows(f"{_SELECT} WHERE {where} ORDER BY {order}", values)
    return [
        TaskInfo(
            task,
            thread,
            stop and Stop(stop),
            json.loads(ending) if ending else {},
            updated,
            Usage(*rest[: len(SPENT)]),
            Principal.stored(owner, roles),
            overrides=TaskOverrides.load(json.loads(overrides)) if overrides else TaskOverrides(),
            unsaved=unsaved,
            **dict(zip(_PLAIN, rest[len(SPENT) :], strict=True)),
        )
        for task, thread, stop, ending, updated, owner, roles, overrides, unsaved, *rest in rows
    ]


def get(database: Database, task: str) -> TaskInfo | None:
    return next(iter(_select(database, "id = ?", task)), None)


def opened_by(database: Database, thread: str, opening: str) -> TaskInfo | None:
    return next(iter(_select(database, "thread = ? AND opening = ?", thread, opening)), None)


def successors(database: Database, task: TaskInfo) -> list[TaskInfo]:
    """Return the later requests that have taken the task's place."""
    newest_first = reversed(of_thread(database, task.thread_id))
    later = takewhile(lambda each: each.id != task.id, newest_first)
    return [each for each in later if each.host != "call" and each.follows(task)]


def opened_after_stop(database: Database, task: TaskInfo) -> TaskInfo | None:
    """Return the first task of its thread that was opened after this one's newest stop."""
    stop = "SELECT max(seq) FROM rein_journal WHERE task = ? AND kind = ?"
    first = f"""SELECT j.task FROM rein_tasks AS t JOIN rein_journal AS j ON j.task = t.id
        WHERE t.thread = ? AND j.key = 'start' AND j.seq > ({stop}) ORDER BY j.seq LIMIT 1"""
    return next(iter(_select(database, f"id = ({first})", task.thread_id, task.id, "stop")), None)


def sent_as(database: Database, thread: str, sent: str) -> list[TaskInfo]:
    return _select(database, "thread = ? AND sent = ?", thread, sent) if sent else []


def of_thread(database: Database, thread: str) -> list[TaskInfo]:
    """Return a thread's tasks, but not those of sub-agents."""
    return _select(database, "thread = ? AND parent IS NULL", thread)


def children(database: Database, task: str) -> list[TaskInfo]:
    return _select(database, "parent = ?", task)


def current(database: Database, thread: str) -> list[TaskInfo]:
    """Return the thread's latest task, and all that are not over or that its checkpoint lacks."""
    waits = (Stop.awaiting_approval, Stop.awaiting_result, Stop.outcome_unknown)
    return _select(
        database,
        "thread = ? AND parent IS NULL AND (latest = 1 OR due = 1 OR unsaved IS NOT NULL "
        f"OR stop IN ({marks(waits)}) OR id IN "
        f"(SELECT task FROM rein_calls WHERE thread = ? AND status IN {calls.OPEN}))",
        *(thread, *map(str, waits), thread),
    )


def due_for(database: Database, agent: str, idle_for: float) -> list[TaskInfo]:
    """Return the tasks that an agent should go on with. Some may still be running."""
    where = "due = 1 AND agent = ? AND parent IS NULL AND host <> 'graph' AND updated <= {now} - ?"
    return _select(database, where, agent, idle_for)


def due_in_graphs(database: Database, agent: str, idle_for: float) -> list[TaskInfo]:
    """Return the tasks that have stopped in the user's own graph, and that nothing holds up now."""
    where = "due = 1 AND agent = ? AND parent IS NULL AND host = 'graph' AND stop IS NOT NULL"
    return _select(database, where + " AND updated <= {now} - ?", agent, idle_for)


def died_in_graphs(database: Database, agent: str) -> list[CallRow]:
    """Return the writes in which a user's own graph has died, unless a new run has begun."""
    idle = "t.host = 'graph' AND t.stop IS NULL AND t.agent = ? AND t.updated <= {now} - ?"
    alive = "SELECT 1 FROM rein_leases WHERE holder = c.holder AND expires >= {now}"
    where = f"c.status = 'started' AND {idle} AND NOT EXISTS ({alive})"
    return calls.select(database, where, agent, lease.SECONDS / 2)


def note_death(database: Database, row: CallRow) -> CallRow:
    """Do as `moves.note_crash` does. If a user's graph has died, `recover` is to continue that."""
    now = moves.note_crash(database, row)
    if now is not row and (task := get(database, row.task)) and task.host == "graph":
        with counters.locked(database, HANDED_BACK, row.thread) as begun:
            begun.put(task.id, 1)
    return now


def owing(database: Database, agent: str, idle_for: float) -> list[TaskInfo]:
    """Return an agent's tasks that have calls to carry out, or to let expire."""
    owed = "c.status = 'approved' OR (c.status = 'retry' AND c.decided IS NOT NULL)"
    # A reply in which an action still awaits its decision has nothing to run.
    asked = """SELECT 1 FROM rein_calls AS p WHERE p.task = c.task AND p.step = c.step
        AND p.own_task = c.own_task AND p.status = 'pending'"""
    some = f"""SELECT task FROM rein_calls AS c WHERE ({owed}) AND NOT EXISTS ({asked})
        UNION SELECT task FROM rein_calls AS c WHERE {calls.OVERDUE}"""
    where = f"id IN ({some}) AND agent = ? AND updated <= {{now}} - ?"
    return _select(database, where, agent, idle_for)


def latest_of_threads(
    database: Database, equal: dict[str, str], limit: int | None, after: str | None, back: bool
) -> list[TaskInfo]:
    """Return a page of those whose columns have the `equal` values, which start an index."""
    columns, values = [*equal], list[Any](equal.values())
    # The first is given as a list and sorted by, so that only its own index will do. Otherwise
    # PostgreSQL may walk through everyone's tasks, in the hope of finding a page of them soon.
    where = [f"{c} IN (?, ?)" for c in columns[:1]] + [f"{c} = ?" for c in columns[1:]]
    values, order = values[:1] + values, [*columns[:1], "seq"]
    if after:
        where.append("seq < ?" if back else "seq > ?")
        values.append(_number(database, after))
    by = ", ".join(f"{column} DESC" if back else column for column in order)
    by += f" LIMIT {limit}" if limit else ""
    return _select(database, " AND ".join([*where, "latest = 1"]), *values, order=by)


def stalled(
    database: Database, tenant: str | None, idle_for: float, limit: int | None, after: str | None
) -> list[TaskInfo]:
    """Return a page of the tasks that nobody is at work on. `tenant` is a key, or None for all."""
    where = f"{SHOULD_GO_ON} AND {IS_STALLED} AND tenant = coalesce(?, tenant) AND seq > ?"
    values = (idle_for, tenant, _number(database, after) if after else 0)
    return _select(database, where, *values, order=f"seq LIMIT {limit}" if limit else "seq")


def _number(database: Database, task: str) -> int:
    if rows := database.rows("SELECT seq FROM rein_tasks WHERE id = ?", (task,)):
        return int(rows[0][0])
    raise UsageError(f"There is no task {task!r} in this storage. Start from page one.")


def with_calls(database: Database, tasks: Sequence[TaskInfo]) -> list[TaskInfo]:
    """Return the tasks with their `pending` and `waiting` filled in."""
    threads = [*{task.thread_id for task in tasks if not task.is_finished}]
    by_task: dict[str, list[CallRow]] = {}
    for first in range(0, len(threads), _AT_ONCE):
        for row in calls.open_in(database, *threads[first : first + _AT_ONCE]):
            by_task.setdefault(row.task, []).append(row)
    return [replace(task, _open=by_task.get(task.id, ())) for task in tasks]


def idle_threads(database: Database, seconds: float, thread: str | None = None) -> list[str]:
    """Return the threads in which nothing has happened for so long, and nothing is unfinished."""
    one = [] if thread is None else [thread]
    rows = database.rows(
        f"SELECT thread FROM rein_tasks AS t {'WHERE thread = ?' if one else ''} GROUP BY thread "
        "HAVING max(updated) <= {now} - ? AND max(CASE WHEN parent IS NULL AND due = 1 "
        f"AND (host <> 'graph' OR stop IS NOT NULL) OR latest = 1 AND {_IS_SUSPENDED} "
        "THEN 1 ELSE 0 END) = 0 "
        "AND NOT EXISTS (SELECT 1 FROM rein_calls AS c WHERE c.thread = t.thread "
        f"AND c.status IN {calls.OPEN} AND (c.status <> 'retry' OR c.decided IS NOT NULL) "
        f"AND (NOT {calls.OVERDUE} OR c.status = 'waiting' AND c.effect = 'write'))",
        (*one, seconds),
    )
    return [found for (found,) in rows]


def create(
    database: Database, new: NewTask, task_id: str | None = None, *, is_first: bool = False
) -> TaskInfo:
    """Store a task that is due to run. It becomes its thread's latest. An erased one is refused."""
    task_id, latest = task_id or secrets.token_hex(16), new.parent is None
    # Only our own runner leaves checkpoints out.
    unsaved = None if new.host == "graph" else 0
    plain = {name: getattr(new, name) for name in (*_POSITION, "parent", "host")}
    plain |= {"agent": new.agent, "has_deps": int(new.has_deps), "latest": int(latest), "due": 1}
    values = plain | dict(zip(("owner", "tenant", "roles"), new.principal.columns, strict=True))
    values |= {"id": task_id, "thread": new.thread, "unsaved": unsaved, "release": new.release}
    if new.overrides != TaskOverrides():
        values["overrides"] = json.dumps(new.overrides.dump())
    if latest and not is_first:
        _clear_latest(database, new.thread, by_message=new.host != "call")
    stored = database.rows(
        f"INSERT INTO rein_tasks ({', '.join(values)}, created, updated) "
        f"SELECT {marks([*values])}, {{now}}, {{now}} WHERE NOT EXISTS ({MARKED}) "
        "RETURNING updated",
        [*values.values(), *mark_of(values["owner"], new.thread, new.opening)],
    )
    if not stored:
        raise RequestErased
    [(updated,)] = stored
    begun = (task_id, new.thread, None, dict[str, Any](), updated, Usage(), new.principal)
    return TaskInfo(*begun, overrides=new.overrides, unsaved=unsaved, **plain)


def _clear_latest(database: Database, thread: str, *, by_message: bool = False) -> None:
    """Only its thread's latest task is listed and resumed, so a suspended one becomes due.

    That is not so for a conversation in which the user has written again.
    """
    is_wanted = _IS_SUSPENDED + (" AND host = 'call'" if by_message else "")
    database.rows(
        f"UPDATE rein_tasks SET latest = 0, due = CASE WHEN {is_wanted} THEN 1 ELSE due END "
        "WHERE thread = ? AND latest + 0 = 1",  # the sum keeps the planner on the thread's index
        (thread,),
    )


def make_latest(database: Database, task: TaskInfo) -> None:
    _clear_latest(database, task.thread_id)
    database.rows("UPDATE rein_tasks SET latest = 1 WHERE id = ?", (task.id,))


def take_over(database: Database, task: TaskInfo, new: NewTask) -> TaskInfo:
    """Note that a later attempt of the larger graph has sent this task, as `new` says."""
    position = {name: getattr(new, name) for name in _POSITION}
    query = f"UPDATE rein_tasks SET {', '.join(f'{name} = ?' for name in position)} WHERE id = ?"
    database.rows(query, [*position.values(), task.id])
    return replace(task, **position)


def free_name(database: Database, task: TaskInfo) -> None:
    """Let the request of a task that is over open a new one."""
    query = "UPDATE rein_tasks SET opening = ?, sent = '' WHERE id = ?"
    database.rows(query, (f"{task.id}|{task.opening}", task.id))


def set_overrides(database: Database, task: str, overrides: TaskOverrides) -> None:
    query = "UPDATE rein_tasks SET overrides = ? WHERE id = ?"
    database.rows(query, (json.dumps(overrides.dump()), task))


def reopen(database: Database, task: str) -> None:
    """Clear the stop of a task that goes on. From now until its next stop, it is due."""
    hosts = database.rows(
        "UPDATE rein_tasks SET stop = NULL, ending = NULL, due = 1, updated = {now} WHERE id = ? "
        "RETURNING host",
        (task,),
    )
    if hosts == [("graph",)]:  # it may never stop again, and must not count as waiting for ever
        rollup.recount(database, task)


def adopt(database: Database, task: TaskInfo, agent: str, *, has_deps: bool) -> None:
    """Make a task this agent's to recover, whoever began it."""
    database.rows(
        "UPDATE rein_tasks SET host = ?, agent = ?, has_deps = ? WHERE id = ?",
        ("call" if task.host == "call" else "agent", agent, int(has_deps), task.id),
    )


def mark_unsaved(database: Database, task: str) -> None:
    """Note that the task's records from here on are in no checkpoint, until `mark_saved`."""
    database.rows(f"UPDATE rein_tasks SET unsaved = {_LAST_RECORD} WHERE id = ?", (task,))


def mark_saved(database: Database, tasks: Sequence[str]) -> None:
    if tasks:
        database.rows(f"UPDATE rein_tasks SET unsaved = NULL WHERE id IN ({marks(tasks)})", tasks)


def set_stop(database: Database, task: str, stop: Stop, ending: Ending, *, due: bool) -> None:
    """Store a task's stop. One that is suspended stays due, unless it is its thread's latest."""
    stays_due = "1 - latest" if stop in SUSPENDED else int(due)
    database.rows(
        f"UPDATE rein_tasks SET stop = ?, ending = ?, due = {stays_due}, updated = {{now}}, "
        "counted = ? WHERE id = ?",
        (str(stop), json.dumps(vars(ending)), rollup.count_stop(database, task, str(stop)), task),
    )


def set_due(database: Database, task: str, due: bool) -> None:
    database.rows("UPDATE rein_tasks SET due = ? WHERE id = ?", (int(due), task))


def spend(database: Database, task: str, amounts: dict[str, float]) -> Usage | None:
    """Add to what a task has spent, and return the new total. Return None if it is gone."""
    rows = database.rows(_SPEND, (*map(amounts.get, SPENT), task))
    return Usage(*rows[0]) if rows else None


_SPEND = (
    f"UPDATE rein_tasks SET {', '.join(f'{name} = {name} + ?' for name in SPENT)}, "
    f"updated = {{now}} WHERE id = ? RETURNING {', '.join(SPENT)}"
)
