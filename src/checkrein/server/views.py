"""Actions as the routes give them out, cut down to what each person may see."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any, Generic, Literal, TypeVar, get_args

from pydantic import BaseModel, Field

from checkrein import Action, Agent, Principal
from checkrein.server import access
from checkrein.server.host import Host, called
from checkrein.server.problems import log

T = TypeVar("T")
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
STATUSES: tuple[Status, ...] = get_args(Status)
_TOLD_WHY = ("not_done", "rejected", "expired", "withdrawn")  # the model hears these reasons too


class Items(BaseModel, Generic[T]):
    """One page. Pass `next` as `after` until it is null, even if a page is short or empty."""

    items: list[T]
    next: str | None = None


class Argument(BaseModel):
    """One argument in words. A browser would round a long number, so `text` is exact."""

    name: str
    text: str
    origins: list[dict[str, str | None]] = Field(description="Each `value` and its `origin`.")


class QuotaView(BaseModel):
    name: str
    used: str
    most: str
    left: str


class ActionView(BaseModel):
    """An action. Its requester is not shown the fields from `result` on."""

    id: str = Field(description="It is also the idempotency key.")
    tool: str
    args: dict[str, Any]
    arguments: list[Argument]
    status: Status
    reason: str | None
    revision: int
    thread_id: str
    task_id: str
    user: str
    tenant: str | int | None
    created: float | None
    updated: float | None
    expires: float | None
    will_retry: bool
    undoes: str | None
    can: list[Literal["decide", "withdraw", "settle", "undo", "trace", "read"]]
    result: Any = None
    approver: str | None = None
    settled_by: str | None = None
    approvers: list[str] = []
    quorum: int = 1
    votes: list[str] = []
    quotas: list[QuotaView] = Field([], description="As they stand now, while it is pending.")
    facts: dict[str, str] | None = Field({}, description="Null if they could not be read.")


def encodable(value: Any) -> Any:
    """Return JSON data without half surrogates, which a model can write and UTF-8 cannot hold."""
    return json.loads(json.dumps(value, ensure_ascii=False, default=str).encode(errors="replace"))


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _can(host: Host, action: Action, user: Principal) -> list[str]:
    tool, operates = host.tools.get(action.tool), access.operates(user, action.principal)
    by_hand = action.settled_by not in (None, "reconcile") and action.status in ("done", "not_done")
    allowed = {
        "decide": action.status == "pending" and access.may_decide(user, action),
        "withdraw": action.status in ("pending", "approved")
        and access.is_same(user, action.principal),
        "settle": operates and (action.unsettled or by_hand),
        "undo": operates and action.status == "done" and tool and tool.has_undo,
        "trace": operates,
        "read": isinstance(host.served, Agent) and access.may_read_conversation(user, action),
    }
    return [name for name, may in allowed.items() if may]


def view(host: Host, action: Action, user: Principal) -> ActionView:
    oversees = access.oversees(user, action)
    is_asked = action.status == "pending" and access.may_decide(user, action)
    origins = action.origins if oversees or is_asked else ()
    # An undo's own arguments only point at the write that it reverses.
    shown = action.args.get("args", {}) if action.undoes else action.args
    names = ["id", "tool", "args", "status", "revision", "thread_id", "task_id", "created"]
    names += ["updated", "expires", "will_retry", "undoes"]
    if oversees:
        names += ["result", "approver", "settled_by", "approvers", "quorum", "votes"]
    fields = {name: getattr(action, name) for name in names} | {
        "arguments": [
            {
                "name": name,
                "text": as_text(value),
                "origins": [
                    {"value": each["value"], "origin": each["origin"]}
                    for each in origins
                    if each["argument"].partition(".")[0] == name
                ],
            }
            for name, value in shown.items()
        ],
        "reason": action.reason if oversees or is_asked or action.status in _TOLD_WHY else None,
        "user": action.principal.id,
        "tenant": action.principal.tenant,
        "can": _can(host, action, user),
    }
    return ActionView(**encodable(fields))


async def full_views(
    host: Host, actions: Sequence[Action], user: Principal, *, with_facts: bool = False
) -> list[ActionView]:
    """Return views in which each pending action has what its approver needs to decide it."""
    views = []
    for action in actions:
        views.append(made := view(host, action, user))
        is_pending = action.status == "pending"
        if is_pending and action.quotas and access.oversees(user, action):
            made.quotas = await _quotas(host, action)
        if (is_pending or with_facts) and access.oversees(user, action):
            made.facts = await _facts(host, action)
    return views


async def _quotas(host: Host, action: Action) -> list[QuotaView]:
    totals = {name: (Decimal(t["used"]), Decimal(t["most"])) for name, t in action.quotas.items()}
    try:
        now = await host.served.aquotas(
            action.principal, thread_id=action.thread_id, task_id=action.task_id, args=action.args
        )
        totals |= {name: (now[name].used, now[name].most) for name in totals.keys() & now.keys()}
    except Exception:  # one odd action must not take the whole inbox down
        log.exception("The quotas of action %s could not be read.", action.id)
    return [
        QuotaView(
            name=name, used=f"{used:f}", most=f"{most:f}", left=f"{max(most - used, Decimal(0)):f}"
        )
        for name, (used, most) in totals.items()
    ]


async def _facts(host: Host, action: Action) -> dict[str, str] | None:
    if not host.facts:
        return {}
    if action.undoes:
        action = replace(action, tool=action.tool.rpartition(":")[2], args=action.args["args"])
    try:
        found: Mapping[str, Any] = await called(host.facts, action) or {}
        return dict(encodable({str(name): str(value) for name, value in found.items()}))
    except Exception as error:
        log.warning("facts failed for action %s: %r", action.id, error)
        return None
