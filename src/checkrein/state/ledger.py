"""The action ledger: a write's intent is stored before its effect, and its outcome after."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from checkrein.state.attachments import with_references
from checkrein.state.database import Database
from checkrein.state.lease import Lease, holder_of
from checkrein.state.principal import ANONYMOUS, Principal

Status = Literal["pending", "started", "done", "not_done", "unknown", "shadowed"]
UNSETTLED = "status IN ('started', 'unknown')"
_COLUMNS = "id, tool, args, status, result, thread, task, step, fingerprint, approver, settled_by"


@dataclass(frozen=True)
class Action:
    """One write, or one call that awaits a decision.

    Attributes:
        id: Its id, which is also its idempotency key.
        tool: The tool's name.
        args: The values that the tool gets, including defaults.
        status: `pending`, `started`, `done`, `not_done`, `unknown` or `shadowed`.
        result: What the tool returned.
        thread_id: The thread's id.
        task_id: The task's id.
        approver: Who approved it.
        settled_by: Who found out its outcome, or `"reconcile"`.
        reason: Why it needs approval, while it is pending.
        principal: The user who asked for it.
        created: When it became pending, in seconds since the epoch.
        expires: When it can no longer be approved.
    """

    id: str
    tool: str
    args: dict[str, Any]
    status: Status = "pending"
    result: Any = None
    thread_id: str = ""
    task_id: str = ""
    step: int = field(default=0, repr=False)
    fingerprint: str = field(default="", repr=False)
    approver: str | None = None
    settled_by: str | None = None
    claims: int = field(default=0, repr=False)  # how often it was started
    reason: str | None = None
    principal: Principal = field(default=ANONYMOUS, repr=False, compare=False)
    created: float | None = field(default=None, repr=False, compare=False)
    expires: float | None = field(default=None, repr=False, compare=False)

    @property
    def unsettled(self) -> bool:
        return self.status in ("started", "unknown")


def find_actions(database: Database, where: str, *values: Any) -> list[Action]:
    """Oldest first. `where` is our own SQL, never a caller's text."""
    whose = ", ".join(f"(SELECT {c} FROM rein_tasks WHERE id = task)" for c in ("owner", "roles"))
    query = f"SELECT {_COLUMNS}, claims, {whose} FROM rein_actions WHERE {where} ORDER BY seq"
    found = []
    for id, tool, args, status, result, *rest, owner, roles in database.rows(query, values):
        action = Action(id, tool, json.loads(args), status, json.loads(result or "null"), *rest)
        found.append(replace(action, principal=Principal.stored(owner, roles)))
    return found


def get_action(database: Database, action_id: str) -> Action | None:
    return next(iter(find_actions(database, "id = ?", action_id)), None)


def unsettled_twin(
    database: Database, thread: str, tool: str, fingerprint: str, *spellings: dict[str, Any]
) -> Action | None:
    """The same write, in doubt. Equal arguments count too, since a tool's code may have changed."""
    doubtful = find_actions(database, f"thread = ? AND tool = ? AND {UNSETTLED}", thread, tool)
    return next((a for a in doubtful if a.fingerprint == fingerprint or a.args in spellings), None)


def done_twin(database: Database, task: str, fingerprint: str) -> Action | None:
    """The same write, done by any agent of the task."""
    where = "task = ? AND fingerprint = ? AND status = 'done'"
    return next(iter(find_actions(database, where, task, fingerprint)), None)


def was_followed(database: Database, action: Action) -> bool:
    """Whether a different write of the thread has, or may have, taken effect after this one."""
    return bool(
        database.rows(
            "SELECT 1 FROM rein_actions WHERE thread = ? AND fingerprint <> ? "
            "AND status IN ('done', 'started', 'unknown') "
            "AND seq > (SELECT seq FROM rein_actions WHERE id = ?) LIMIT 1",
            (action.thread_id, action.fingerprint, action.id),
        )
    )


def acted_since(database: Database, task: str, step: int) -> bool:
    query = "SELECT 1 FROM rein_actions WHERE task = ? AND step >= ? LIMIT 1"
    return bool(database.rows(query, (task, step)))


def claim(database: Database, action: Action, lease: Lease, status: Status = "started") -> bool:
    """Store the intent, unless the action has moved on since it was read or the lease is lost."""
    return bool(
        database.rows(
            f"INSERT INTO rein_actions ({_COLUMNS}, claims, updated) "
            "SELECT ?, ?, ?, ?, NULL, ?, ?, ?, ?, ?, NULL, 1, {now} FROM rein_leases "
            "WHERE name = ? AND holder = ? ON CONFLICT (id) DO UPDATE "
            "SET status = excluded.status, claims = rein_actions.claims + 1, updated = {now}, "
            "args = excluded.args, fingerprint = excluded.fingerprint "
            "WHERE rein_actions.claims = ? AND rein_actions.status <> 'done' RETURNING 1",
            (
                *(action.id, action.tool, json.dumps(action.args), status, action.thread_id),
                *(action.task_id, action.step, action.fingerprint, action.approver),
                *(lease.name, lease.holder, action.claims),
            ),
            durable=True,
        )
    )


def conclude(
    database: Database, action: Action, status: Status, result: Any = None, by: str | None = None
) -> bool:
    """Store an outcome. `done` is a fact, whenever it arrives; the rest speak of one claim only."""
    result = with_references(database, action.thread_id, result)
    still_open = "status <> 'done'" if status == "done" else f"{UNSETTLED} AND claims = ?"
    return bool(
        database.rows(
            "UPDATE rein_actions SET status = ?, result = ?, settled_by = ?, updated = {now} "
            f"WHERE id = ? AND {still_open} RETURNING 1",
            (status, json.dumps(result), by, action.id, *[action.claims] * (status != "done")),
            durable=True,
        )
    )


def data_epoch(database: Database) -> tuple[Any, ...]:
    """A value that changes whenever any process ends a write."""
    return tuple(database.rows("SELECT version FROM rein_gauges WHERE name = 'writes'"))


def advance_epoch(database: Database) -> None:
    database.rows(
        "INSERT INTO rein_gauges VALUES ('writes', NULL, 'null', 1) "
        "ON CONFLICT (name) DO UPDATE SET version = rein_gauges.version + 1"
    )


def running_name(action_id: str) -> str:
    """The lease that a write holds while it goes on after its run has given up on it."""
    return f"action:{action_id}"


def lock_attempt(database: Database, action: Action) -> Callable[[], object]:
    """Marks the attempt that has just claimed `action`. A lease would lapse if it were frozen."""
    return database.lock(f"{action.id}-{action.claims}")


def is_running(database: Database, action: Action) -> bool:
    """Whether some attempt may yet carry the action out."""
    locks = (f"{action.id}-{claim}" for claim in range(1, action.claims + 1))
    return bool(holder_of(database, running_name(action.id))) or any(map(database.is_locked, locks))
