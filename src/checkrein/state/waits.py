"""Calls that wait: for a person's decision, or for a result that comes later.

The checkpoint says how a thread goes on. This table says what may still happen to each call,
since that must be found by tenant, and can outlast the call's task.
"""

import json
from dataclasses import dataclass, field
from typing import Any, Literal

from checkrein.state.database import Database
from checkrein.state.ledger import UNSETTLED, Action, find_actions
from checkrein.state.principal import Principal, tenant_key
from checkrein.state.schema import StoredCall

OPEN = "w.status = 'open' AND (w.expires IS NULL OR w.expires > {now})"
ANY_PLACE = "*"  # of a wait from storage format 1, which did not record it
_NOT_MADE = """NOT EXISTS (SELECT 1 FROM rein_actions AS a
    WHERE a.id = rein_waits.id AND a.status <> 'not_done')"""
_ASKED = ("tool", "args", "note", "approvers", "answers", "via", "own")


@dataclass(frozen=True, kw_only=True)
class Wait:
    """A call that waits. `created` and `expires` are seconds since the epoch."""

    id: str
    tool: str
    args: dict[str, Any]
    note: Any  # the question, what is waited for, or why it needs approval
    thread_id: str
    task_id: str
    principal: Principal
    created: float = 0.0
    expires: float | None = None

    kind: Literal["approval", "result"] = field(repr=False)
    status: Literal["open", "closed", "expired", "withdrawn"] = field(default="open", repr=False)
    lasting: bool = field(default=False, repr=False)  # a new message leaves it open
    approvers: list[str] = field(default_factory=list, repr=False)
    fingerprint: str = field(default="", repr=False)
    # The call of the thread's own agent that is held up: this one, or one to a sub-agent.
    ticket: str = field(default="", repr=False)
    verdict: StoredCall | None = field(default=None, repr=False)
    # For a sub-agent's call: each tool and ticket on the way down to it, and its own verdict.
    via: list[list[str]] = field(default_factory=list, repr=False)
    own: StoredCall | None = field(default=None, repr=False)
    answers: list[Any] | None = field(default=None, repr=False)  # to a tool's earlier interrupts
    outcome: dict[str, Any] | None = field(default=None, repr=False)  # "data", or "error"

    @property
    def is_question(self) -> bool:
        """Its note is for the user. What a tool passes to `interrupt()` may not be."""
        asks = self.kind == "result" and not self.lasting and self.answers is None
        return asks and isinstance(self.note, str)

    @property
    def action(self) -> Action:
        return Action(
            self.id,
            self.tool,
            self.args,
            thread_id=self.thread_id,
            task_id=self.task_id,
            reason=self.note,
            principal=self.principal,
            created=self.created,
            expires=self.expires,
        )


def find_waits(database: Database, where: str, *values: Any) -> list[Wait]:
    """Oldest first. `where` is our own SQL about the table `w`, never a caller's text."""
    names = ("id", "kind", "ticket", "fingerprint", "created", "expires")
    rows = database.rows(
        f"SELECT CASE WHEN w.status <> 'open' OR {OPEN} THEN w.status ELSE 'expired' END, "
        "w.thread, w.task, t.owner, t.roles, w.lasting, w.asked, w.verdict, w.outcome, "
        f"w.{', w.'.join(names)} FROM rein_waits AS w JOIN rein_tasks AS t ON t.id = w.task "
        f"WHERE {where} ORDER BY w.seq",
        values,
    )
    return [
        Wait(
            status=status,
            thread_id=thread,
            task_id=task,
            principal=Principal.stored(owner, roles),
            lasting=bool(lasting),
            verdict=json.loads(verdict or "null"),
            outcome=json.loads(outcome or "null"),
            **json.loads(asked),
            **dict(zip(names, rest, strict=True)),
        )
        for status, thread, task, owner, roles, lasting, asked, verdict, outcome, *rest in rows
    ]


def open_wait(
    database: Database, wait: Wait, place: str = "", expires_in: float | None = None
) -> bool:
    """Whether it is new. After a crash, an approval opens again unless its write has begun."""
    asked = json.dumps({name: getattr(wait, name) for name in _ASKED})
    expires = "{now} + CAST(? AS DOUBLE PRECISION)"
    if database.rows(
        "INSERT INTO rein_waits (id, kind, thread, task, tenant, place, ticket, fingerprint, "
        "lasting, status, asked, verdict, created, expires) "
        f"VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, 'open', ?, ?, {{now}}, {expires}) "
        "ON CONFLICT DO NOTHING RETURNING 1",
        (
            *(wait.id, wait.kind, wait.thread_id, wait.task_id, tenant_key(wait.principal.tenant)),
            *(place, wait.ticket or wait.id, wait.fingerprint, int(wait.lasting), asked),
            *(wait.verdict and json.dumps(wait.verdict), expires_in),
        ),
        durable=True,
    ):
        return True
    database.rows(
        "UPDATE rein_waits SET status = 'open', outcome = NULL, asked = ?, "
        f"expires = CASE WHEN kind = 'approval' THEN expires ELSE {expires} END "
        f"WHERE id = ? AND kind = ? AND (kind <> 'approval' OR {_NOT_MADE})",
        (asked, expires_in, wait.id, wait.kind),
    )
    return False


def ask_again(database: Database, action: str) -> None:
    database.rows(
        "UPDATE rein_waits SET status = 'open' "
        f"WHERE id = ? AND kind = 'approval' AND lasting = 1 AND {_NOT_MADE}",
        (action,),
    )


def in_doubt(database: Database, thread: str) -> list[Action]:
    """The thread's unsettled actions, but for jobs whose result is still to come."""
    awaited = f"SELECT 1 FROM rein_waits AS w WHERE w.id = rein_actions.id AND {OPEN}"
    return find_actions(database, f"thread = ? AND {UNSETTLED} AND NOT EXISTS ({awaited})", thread)


def close_wait(database: Database, wait_id: str, kind: str, outcome: Any = None) -> None:
    query = "UPDATE rein_waits SET status = 'closed', outcome = ? WHERE id = ? AND kind = ?"
    database.rows(query, (json.dumps(outcome), wait_id, kind), durable=outcome is not None)


def withdraw_waits(database: Database, thread: str, place: str, by: str) -> None:
    """The task `by` has displaced those before it at this place of the thread."""
    database.rows(
        f"UPDATE rein_waits AS w SET status = 'withdrawn' WHERE {OPEN} "
        "AND thread = ? AND place IN (?, ?) AND task <> ? AND lasting = 0",
        (thread, place, ANY_PLACE, by),
    )


def move_waits(database: Database, thread: str, ticket: str, task: str) -> None:
    query = "UPDATE rein_waits SET task = ? WHERE thread = ? AND ticket = ?"
    database.rows(query, (task, thread, ticket))
