"""The table of calls. A call has a row if it is a write, or if it has to wait.

Its state changes only in `moves.py`.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypedDict

from checkrein.errors import ToolError
from checkrein.state import counters
from checkrein.state.database import Database, marks
from checkrein.state.principal import ANONYMOUS, Principal, tenant_key
from checkrein.state.quotas import Share
from checkrein.state.schema import StoredCall

State = Literal[
    "pending",  # it awaits a person's decision
    "approved",  # a person or the policy has let it pass, and it has not run yet
    "started",  # a write whose tool has been, or is about to be, entered
    "waiting",  # its tool has returned `Later`
    "paused",  # its tool has called `interrupt()`, and has done nothing yet
    "unknown",  # a write that may or may not have taken effect
    "retry",  # certainly not done, and to be tried again under the same key
    "done",
    "not_done",
    "rejected",
    "expired",
    "withdrawn",
    "shadowed",
    "undone",  # it was done, and another write has reversed it
]
_LATELY = 50  # earlier writes of one tool, with which a new one is compared

RUNNABLE = ("approved", "retry")
IN_DOUBT = ("started", "unknown", "waiting")  # of a write
COUNTED = ("done", "undone", *IN_DOUBT)  # against its quotas
UNDO = "undo:"  # starts the name of a tool that reverses the action in its argument `action`
OPEN = ("pending", "paused", *RUNNABLE, *IN_DOUBT)


class Occasion(TypedDict):
    """Where in the user's own graph a write was asked for. `HostView` explains the rest."""

    words: str  # a digest of what the user had said
    line: Sequence[Sequence[str]]
    reply: str
    name: str


@dataclass(frozen=True, kw_only=True)
class CallRow:
    """One stored call. Times are seconds since the epoch, by the database's clock."""

    id: str
    thread: str
    task: str  # the task that the host started, and its step
    step: int
    own_task: str  # the same, unless a sub-agent asked for the call
    own_step: int
    tool: str
    effect: str
    fingerprint: str
    principal: Principal = ANONYMOUS
    status: State | None = None  # None until it is stored
    asked: bool = False  # a person has been asked about it
    claims: int = 0  # how often it was started
    holder: str | None = None  # the lease of whoever started it last
    started: int | None = None  # the journal's number for its first start
    moved: int | None = None  # for its last move
    queued: int | None = None  # and for when it began to wait for a person
    approver: str | None = None
    settled_by: str | None = None
    created: float = 0.0
    decided: float | None = None  # when a person last said what is to become of it
    updated: float = 0.0
    expires: float | None = None
    overdue: bool = False  # its time to wait has run out, and `expire` has not yet stored that

    # These are stored together, in `body`.
    args: dict[str, Any]  # the values that the tool gets
    verdict: StoredCall | None = None  # what the gates, and then a person, made of it
    call_id: str = ""  # of the call in the thread's messages: this one, or one to its sub-agent
    request: str = ""  # a digest of the call as the model wrote it
    via: Sequence[Sequence[str]] = ()  # the tool and ticket of each sub-agent on the way down
    occasion: Occasion | None = None
    reason: str | None = None  # why it is in its present state
    remark: str | None = None  # what the person who approved it gave as their reason
    approvers: Sequence[str] = ()  # the roles that may decide it
    approved_as: Sequence[Any] | None = None  # the key and roles of an authenticated approver
    quorum: int | None = None  # how many of them must approve it, if more than one
    votes: Sequence[Sequence[str]] = ()  # the key and name of each who has, as it now stands
    editors: Sequence[str] = ()  # the keys of those who have chosen its values, or ordered it
    first_args: dict[str, Any] | None = None  # `args` before any edit
    ordered_by: str | None = None  # who has asked for this undo, if its own user has not
    revision: int | None = None  # how often it has come back to the inbox, or been tried again
    once: str | None = None  # the business action that it is, under `once_per`
    shares: Sequence[Share] = ()
    later: Literal["result", "question", "interrupt"] | None = None  # how it has waited
    note: Any = None  # what it has waited for
    lapsed: bool | None = None  # its wait ended because its time ran out
    answers: Sequence[Any] = ()  # to its tool's interrupts so far
    result: Any = None
    error: Sequence[str] | None = None  # the code and message of its failure

    @property
    def in_doubt(self) -> bool:
        return self.effect == "write" and self.status in IN_DOUBT

    @property
    def is_owed(self) -> bool:
        """Whether it must be carried out, even if its task never goes on."""
        return self.status == "approved" or (self.status == "retry" and self.decided is not None)

    @property
    def undoes(self) -> str | None:
        return self.args["action"] if self.tool.startswith(UNDO) else None

    @property
    def reply(self) -> tuple[str, int]:
        """A value that is equal for the calls of one reply."""
        return self.own_task, self.own_step

    @property
    def failure(self) -> ToolError:
        code: Any = self.error[0] if self.error else "rejected"
        return ToolError(code, self.error[1] if self.error else self.reason or "This was not done.")

    def is_unchanged(self, other: "CallRow") -> bool:
        return (self.status, self.claims) == (other.status, other.claims)


_COLUMNS = (
    *("id", "thread", "task", "step", "own_task", "own_step", "tool", "effect", "fingerprint"),
    *("status", "asked", "claims", "holder", "started", "moved", "queued"),
    *("approver", "settled_by"),
)
_TIMES = ("created", "decided", "updated", "expires")
_BODY = (
    *("args", "verdict", "call_id", "request", "via", "reason", "approvers", "approved_as"),
    *("remark", "later", "note", "lapsed", "answers", "result", "error", "occasion"),
    *("quorum", "votes", "editors", "first_args", "ordered_by", "revision", "once", "shares"),
)
OVERDUE = "(c.status IN ('pending', 'waiting', 'paused') AND coalesce(c.expires <= {now}, false))"
_SELECT = (
    f"SELECT t.owner, t.roles, {OVERDUE}, c.body, c.{', c.'.join((*_COLUMNS, *_TIMES))} "
    "FROM rein_calls AS c JOIN rein_tasks AS t ON t.id = c.task"
)
_IS_OPEN = f"c.status IN {OPEN}"


def select(database: Database, where: str, *values: Any, limit: int | None = None) -> list[CallRow]:
    """Return rows, oldest first. Only `state` calls this: `where` is SQL about the table `c`."""
    page = f" LIMIT {limit}" if limit else ""
    return [
        CallRow(
            principal=Principal.stored(owner, roles),
            overdue=bool(overdue),
            **json.loads(body),
            **dict(zip((*_COLUMNS, *_TIMES), columns, strict=True)),
        )
        for owner, roles, overdue, body, *columns in database.rows(
            f"{_SELECT} WHERE {where} ORDER BY c.seq{page}", values
        )
    ]


def get(database: Database, call_id: str) -> CallRow | None:
    return next(iter(select(database, "c.id = ?", call_id)), None)


def get_many(database: Database, ids: Sequence[str]) -> list[CallRow]:
    return select(database, f"c.id IN ({marks(ids)})", *ids) if ids else []


def of_step(database: Database, task: str, step: int) -> list[CallRow]:
    """Return the calls of one step, with those of the sub-agents that it called."""
    return select(database, "c.task = ? AND c.step = ?", task, step)


def of_task(database: Database, task: str, thread: str) -> list[CallRow]:
    """Return a task's calls, and the writes of its thread that are in doubt."""
    doubtful = f"c.thread = ? AND c.status IN {IN_DOUBT} AND c.effect = 'write'"
    return select(database, f"c.task = ? OR ({doubtful})", task, thread)


def of_thread(database: Database, thread: str) -> list[CallRow]:
    return select(database, "c.thread = ?", thread)


def open_in(database: Database, *threads: str) -> list[CallRow]:
    """Return the calls of these threads that have not ended."""
    return select(database, f"c.thread IN ({marks(threads)}) AND {_IS_OPEN}", *threads)


def alike(database: Database, row: CallRow) -> list[CallRow]:
    """Return `row` as it is stored, and every call that may be the same write."""
    unended = f"c.thread = ? AND {_IS_OPEN} AND c.tool = ?"
    where = f"c.id = ? OR (c.thread = ? AND c.fingerprint = ?) OR ({unended})"
    return select(database, where, row.id, row.thread, row.fingerprint, row.thread, row.tool)


def begun_lately(database: Database, row: CallRow) -> list[str]:
    """Name the thread's newest or identical writes of `row`'s tool that may have taken effect."""
    begun = f"thread = ? AND status IN {('done', *IN_DOUBT)} AND tool = ? AND effect = 'write'"
    query = f"SELECT id FROM rein_calls WHERE {begun} {{}} ORDER BY seq DESC LIMIT {_LATELY}"
    found = database.rows(query.format(""), (row.thread, row.tool))
    if len(found) == _LATELY:
        identical = query.format("AND fingerprint = ?")
        found += database.rows(identical, (row.thread, row.tool, row.fingerprint))
    return [*dict.fromkeys(name for (name,) in found)]


def overtaking(database: Database, row: CallRow, others: Sequence[CallRow]) -> list[str]:
    """Return those of `others` that were done for other tasks after `row`'s task had opened.

    Two tasks that are each one call are two requests of the program, and neither counts for the
    other. A model, though, may be trying again what it saw held up.
    """
    query = """SELECT 1 FROM rein_journal AS j JOIN rein_tasks AS own ON own.id = j.task
        JOIN rein_tasks AS other ON other.id = ? WHERE j.task = ? AND j.key = 'start' AND j.seq < ?
        AND (own.host = 'agent' OR own.host = 'call' AND other.host <> 'call')"""
    return [
        each.id
        for each in others
        if each.status == "done" and each.task != row.task
        if database.rows(query, (each.task, row.task, each.moved or 0))
    ]


def unheard(database: Database, thread: str, but: str = "") -> list[CallRow]:
    """Return the calls that have ended since the thread's last request, and that no answer covers.

    The request of the task `but` does not count as the last.
    """
    request = """SELECT j.seq FROM rein_tasks AS t JOIN rein_journal AS j ON j.task = t.id
        WHERE t.thread = ? AND t.id <> ? AND t.host <> 'call' AND t.parent IS NULL
        AND j.key = 'start' ORDER BY t.seq DESC LIMIT 1"""
    answer = """SELECT 1 FROM rein_journal WHERE task = c.task AND kind = ? AND seq > c.moved
        AND t.stop = 'answered'"""
    where = f"c.thread = ? AND NOT {_IS_OPEN} AND c.moved > coalesce(({request}), 0)"
    return select(database, f"{where} AND NOT EXISTS ({answer})", thread, thread, but, "model")


def was_followed(database: Database, row: CallRow) -> bool:
    """Return whether a different write of the thread has, or may have, taken effect after this."""
    return bool(
        database.rows(
            "SELECT 1 FROM rein_calls WHERE thread = ? AND fingerprint <> ? "
            f"AND status IN {('done', *IN_DOUBT)} AND started > ? LIMIT 1",
            (row.thread, row.fingerprint, row.started),
        )
    )


def acted_since(database: Database, task: str, step: int) -> bool:
    """Return whether the task has a stored call from this step or a later one."""
    query = "SELECT 1 FROM rein_calls WHERE task = ? AND step >= ? LIMIT 1"
    return bool(database.rows(query, (task, step)))


def same_business(database: Database, once: str, action: str) -> list[CallRow | None]:
    """Return the other actions that have been this business action. An erased one is None."""
    others = [name for name in counters.read(database, once).items if name != action]
    found = {row.id: row for row in get_many(database, others)}
    return [*map(found.get, others)]


def save(
    database: Database, row: CallRow, old: State | None, decision: bool, expires_in: float | None
) -> CallRow:
    """Store a row that `moves.move` has changed from the state `old`. Return it with its times."""
    values = {name: getattr(row, name) for name in _COLUMNS}
    values |= {"asked": int(row.asked), "body": _body(row)}
    times = {"updated": "{now}", "expires": "{now} + CAST(? AS DOUBLE PRECISION)"}
    times |= {"decided": "{now}"} if decision else {}
    if old == row.status:  # a vote or an edit buys no time
        times["expires"] = f"coalesce(expires, {times['expires']})"
    if old is None:
        values["tenant"], times["created"] = tenant_key(row.principal.tenant), "{now}"
        names, given = (
            ", ".join([*values, *times]),
            ", ".join([*"?" * len(values), *times.values()]),
        )
        statement, whose = f"INSERT INTO rein_calls ({names}) VALUES ({given})", []
    else:
        del values["id"]
        settings = [*(f"{name} = ?" for name in values), *map(" = ".join, times.items())]
        statement, whose = f"UPDATE rein_calls SET {', '.join(settings)} WHERE id = ?", [row.id]
    [stored] = database.rows(
        f"{statement} RETURNING {', '.join(_TIMES)}", [*values.values(), expires_in, *whose]
    )
    return replace(row, **dict(zip(_TIMES, stored, strict=True)))


def _body(row: CallRow) -> str:
    body = {name: value for name in _BODY if (value := getattr(row, name)) not in (None, ())}
    return json.dumps(body)


def reword(database: Database, row: CallRow) -> None:
    """Store a row from which a person's name has been erased. Its state stays as it is."""
    query = "UPDATE rein_calls SET approver = ?, settled_by = ?, body = ? WHERE id = ?"
    database.rows(query, (row.approver, row.settled_by, _body(row), row.id))


def run_out(database: Database, call_id: str) -> None:
    """Make a call's time to wait end now. Replay does this, since it waits for nothing."""
    database.rows("UPDATE rein_calls SET expires = 0 WHERE id = ?", (call_id,))


def hand_over(database: Database, row: CallRow, holder: str) -> None:
    """Name another lease as the sign that the present attempt of a write is alive."""
    query = "UPDATE rein_calls SET holder = ? WHERE id = ? AND claims = ?"
    database.rows(query, (holder, row.id, row.claims))


def lock_attempt(database: Database, row: CallRow) -> Callable[[], object]:
    """Mark the attempt that has just claimed `row`. Unlike a lease, this outlasts a freeze."""
    return database.lock(f"{row.id}-{row.claims}")


def is_running(database: Database, row: CallRow) -> bool:
    """Return whether some attempt may yet carry the write out."""
    return any(database.is_locked(f"{row.id}-{claim}") for claim in range(1, row.claims + 1))
