"""Stored calls as users see them, and the lists that people work from."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from types import EllipsisType
from typing import Any, Literal

from checkrein.errors import UsageError
from checkrein.runtime.digests import digest
from checkrein.state import calls
from checkrein.state.calls import OVERDUE, CallRow
from checkrein.state.database import Database
from checkrein.state.principal import ANONYMOUS, Principal, name_in, tenant_key
from checkrein.state.schema import Origin, Total

Status = Literal[
    "pending",
    "approved",
    "started",
    "done",
    "not_done",
    "unknown",
    "rejected",
    "expired",
    "withdrawn",
    "shadowed",
    "undone",
]
LEDGER: tuple[Status, ...] = ("started", "done", "not_done", "unknown", "shadowed", "undone")
_SHOWN_AS: dict[Any, Status] = {"waiting": "started", "paused": "not_done", "retry": "not_done"}
_IS_ABANDONED = """NOT EXISTS
    (SELECT 1 FROM rein_leases AS l WHERE l.holder = c.holder AND l.expires >= {now})"""
_LAPSED_JOB = f"(c.status = 'waiting' AND c.effect = 'write' AND {OVERDUE})"
_OF_OWNER = "c.thread IN (SELECT thread FROM rein_tasks WHERE owner = ? AND latest = 1)"
_Condition = tuple[str, str]  # a stored status, and what else must hold
UNSETTLED = (("unknown", "true"), ("waiting", _LAPSED_JOB), ("started", _IS_ABANDONED))  # writes


@dataclass(frozen=True)
class Action:
    """One write, or one call about which a person was asked.

    Attributes:
        id: Its id, which is also its idempotency key.
        tool: The tool's name.
        args: The values that the tool gets, including defaults.
        status: `pending`, `approved`, `started`, `done`, `not_done`, `unknown`, `rejected`,
            `expired`, `withdrawn`, `shadowed` or `undone`.
        result: What the tool returned.
        thread_id: The thread's id.
        task_id: The id of the task that asked for it.
        approver: Who approved or rejected it.
        settled_by: Who found out its outcome, or `"reconcile"`.
        reason: Why it has this status: why it needs approval, was approved, or was not done.
        principal: The user who asked for it.
        created: When it was asked for. All times are seconds since the epoch.
        expires: When it can no longer be approved.
        approvers: The roles that may decide it, if it needs a second person.
        decided: When a person last decided or settled it.
        updated: When its status last changed.
        quorum: How many people must approve it.
        votes: Who has approved it so far, if it needs a second person.
        first_args: The arguments as they were asked for, if a person has edited them.
        editors: The ids of the approvers who have edited it, and so cannot approve it.
        revision: It goes up when the action comes back to the inbox, or is tried again.
        origins: For each of its targets, the `argument`, the `value`, and its `origin` or `None`.
        quotas: For each of its quotas by name, what was `used` before it and the `most` allowed.
        undoes: For an undo, the id of the action that it reverses.
        ordered_by: For an undo, who asked for it in the place of its user.
        will_retry: Whether a write that is `not_done` is going to be tried again.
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
    approvers: Sequence[str] = field(default=(), repr=False, compare=False)
    decided: float | None = field(default=None, repr=False, compare=False)
    updated: float | None = field(default=None, repr=False, compare=False)
    will_retry: bool = field(default=False, repr=False, compare=False)
    quorum: int = field(default=1, repr=False, compare=False)
    votes: Sequence[str] = field(default=(), repr=False, compare=False)
    first_args: dict[str, Any] | None = field(default=None, repr=False, compare=False)
    editors: Sequence[str] = field(default=(), repr=False, compare=False)
    revision: int = field(default=0, repr=False, compare=False)
    origins: Sequence[Origin] = field(default=(), repr=False, compare=False)
    quotas: Mapping[str, Total] = field(default_factory=dict, repr=False, compare=False)
    undoes: str | None = field(default=None, repr=False, compare=False)
    ordered_by: str | None = field(default=None, repr=False, compare=False)
    via: Sequence[str] = field(default=(), repr=False, compare=False)  # the sub-agents above it

    @property
    def unsettled(self) -> bool:
        return self.status in ("started", "unknown")


@dataclass(frozen=True, kw_only=True)
class Wait:
    """A call that waits for its result. `created` and `expires` are seconds since the epoch."""

    id: str
    tool: str
    args: dict[str, Any]
    note: Any  # the question, or what is waited for
    thread_id: str
    task_id: str
    principal: Principal
    created: float = 0.0
    expires: float | None = None
    is_question: bool = field(default=False, repr=False)  # its note is for the user
    is_job: bool = field(default=False, repr=False)  # a new message leaves it waiting


def status_of(row: CallRow) -> Status:
    if row.overdue:
        return "unknown" if row.in_doubt else "expired"
    status: Any = row.status
    return _SHOWN_AS.get(status, status)


def is_action(row: CallRow) -> bool:
    return row.effect == "write" or row.asked


def in_ledger(row: CallRow) -> bool:
    return row.effect == "write" and status_of(row) in LEDGER


def as_action(row: CallRow) -> Action:
    same = ("step", "fingerprint", "approver", "settled_by", "claims", "principal", "approvers")
    return Action(
        row.id,
        row.tool,
        row.args,
        status_of(row),
        row.result,
        row.thread,
        row.task,
        reason="Its time ran out." if row.overdue else row.reason or row.remark,
        will_retry=row.status in ("retry", "paused") and not row.overdue,
        quorum=row.quorum or 1,
        votes=[name for _, name in row.votes],
        first_args=row.first_args,
        editors=[] if row.undoes else [*map(name_in, row.editors)],
        revision=row.revision or 0,
        origins=row.verdict.get("origins", ()) if row.verdict else (),
        quotas=row.verdict.get("facts", {}).get("totals", {}) if row.verdict else {},
        undoes=row.undoes,
        ordered_by=row.ordered_by,
        via=[tool for tool, _ in row.via],
        **{
            name: getattr(row, name) for name in (*same, "created", "decided", "updated", "expires")
        },
    )


def wait_id(row: CallRow, question: int) -> str:
    """Return the id under which a result is delivered. Each of a tool's interrupts has its own."""
    return digest([row.id, question]) if row.later == "interrupt" else row.id


def as_wait(row: CallRow) -> Wait:
    return Wait(
        id=wait_id(row, len(row.answers)),
        tool=row.tool,
        args=row.args,
        note=row.note,
        thread_id=row.thread,
        task_id=row.task,
        principal=row.principal,
        created=row.updated,
        expires=row.expires,
        is_job=row.later == "result",
        is_question=row.later == "question" and isinstance(row.note, str),
    )


def pending_among(rows: Sequence[CallRow]) -> list[Action]:
    return [as_action(row) for row in rows if row.status == "pending" and not row.overdue]


def waiting_among(rows: Sequence[CallRow]) -> list[Wait]:
    return [as_wait(r) for r in rows if r.status in ("waiting", "paused") and not r.overdue]


@dataclass(frozen=True, kw_only=True)
class Listing:
    """Which part of a list is wanted. A `tenant` of None stands for principals who have none."""

    thread: str | None = None
    tenant: str | EllipsisType | None = ...
    tool: str | None = None
    limit: int | None = None
    after: str | None = None  # the id of the last call on the page before
    principal: Principal | None = None
    since: float | None = None
    until: float | None = None
    newest_first: bool = False


def list_actions(
    database: Database, page: Listing, wanted: Collection[Status] | None
) -> list[Action]:
    """Return the actions that have one of the `wanted` statuses, or else the ledger."""
    kind = "c.effect = 'write'" if wanted is None else "(c.effect = 'write' OR c.asked = 1)"
    conditions = [each for status in wanted or LEDGER for each in _conditions(status)]
    return [*map(as_action, _listed(database, page, kind, conditions))]


def list_unsettled(database: Database, page: Listing) -> list[Action]:
    return [*map(as_action, _listed(database, page, "c.effect = 'write'", UNSETTLED))]


def list_waiting(database: Database, page: Listing) -> list[Wait]:
    conditions = [("waiting", "true"), ("paused", "true")]
    return [*map(as_wait, _listed(database, page, f"NOT {OVERDUE}", conditions))]


def _conditions(status: Status) -> list[_Condition]:
    """Return the ways in which a row can have this status. Each can be read from an index."""
    stored = [status, *(name for name, shown in _SHOWN_AS.items() if shown == status)]
    found = [(name, f"NOT {OVERDUE}") for name in stored]
    if status == "expired":
        lapsed = f"{OVERDUE} AND NOT {_LAPSED_JOB}"
        found += [(name, lapsed) for name in ("pending", "waiting", "paused")]
    return [*found, ("waiting", _LAPSED_JOB)] if status == "unknown" else found


def _listed(
    database: Database, page: Listing, kind: str, conditions: Sequence[_Condition]
) -> list[CallRow]:
    """Take a page for each condition, and merge them. So no page costs more with more rows."""
    bounds, way = _bounds(database, page), " DESC" if page.newest_first else ""
    filters: dict[str, Any] = {"thread": page.thread}
    filters |= {"tenant": None if page.tenant is ... else tenant_key(page.tenant)}
    filters = {column: value for column, value in filters.items() if value is not None}
    # The first column of the right index is given as a list and sorted by, as for threads.
    first = next(iter(filters), "status")
    order = f"c.{first}{way}, c.seq{way}"
    if page.principal:  # their threads are the way in
        first, order = "thread", f"c.seq + 0{way}"
        bounds[_OF_OWNER] = page.principal.key
    cut = f" ORDER BY {order} LIMIT {page.limit}" if page.limit else ""
    parts, values = [], list[Any]()
    for status, condition in conditions:
        equal = filters | {"status": status} | ({} if page.tool is None else {"tool": page.tool})
        where = [f"c.{c} IN (?, ?)" if c == first else _equals(c, first) for c in equal]
        where += [*bounds, kind, condition]
        values += [*([equal[first]] if first in equal else []), *equal.values(), *bounds.values()]
        query = f"SELECT c.seq FROM rein_calls AS c WHERE {' AND '.join(where)}{cut}"
        parts.append(f"SELECT seq FROM ({query}) AS page")
    pages = " UNION ALL ".join(parts)
    if page.newest_first and page.limit:
        pages = f"SELECT seq FROM ({pages}) AS pages ORDER BY seq DESC LIMIT {page.limit}"
    rows = calls.select(database, f"c.seq IN ({pages})", *values, limit=page.limit)
    return rows[::-1] if page.newest_first else rows


def _bounds(database: Database, page: Listing) -> dict[str, Any]:
    """Return the conditions on a call's number and time, each with its value."""
    bounds: dict[str, Any] = {}
    if page.after:
        bounds["c.seq < ?" if page.newest_first else "c.seq > ?"] = _number(database, page.after)
    # A time is turned into a number, by which the indexes are sorted. Workers that commit at the
    # same moment may have their times and numbers in different orders, hence the margin.
    edge = (
        "SELECT {}(seq) FROM "
        "(SELECT seq FROM rein_calls WHERE created {} ? ORDER BY created {} LIMIT 100) AS near"
    )
    if page.since is not None:
        [(first,)] = database.rows(edge.format("min", ">=", "ASC"), (page.since,))
        bounds |= {"c.created + 0 >= ?": page.since, "c.seq >= ?": first or 2**62}
    if page.until is not None:
        [(last,)] = database.rows(edge.format("max", "<", "DESC"), (page.until,))
        bounds |= {"c.created + 0 < ?": page.until, "c.seq <= ?": last or 0}
    return bounds


def _equals(column: str, first: str) -> str:
    # Within one thread, the concatenation keeps the planner off the indexes of all threads.
    return f"c.{column} || '' = ?" if first == "thread" or column == "tool" else f"c.{column} = ?"


def _number(database: Database, call_id: str) -> int:
    if rows := database.rows("SELECT seq FROM rein_calls WHERE id = ?", (call_id,)):
        return int(rows[0][0])
    raise UsageError(f"There is no action {call_id!r} in this storage. Start from page one.")
