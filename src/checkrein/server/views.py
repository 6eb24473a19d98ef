"""Actions as the routes give them out, cut down to what each person may see."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any, Generic, Literal, TypeVar, get_args

from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field

from checkrein import Action, Agent, Principal
from checkrein.server import access
from checkrein.server.host import Host, called
from checkrein.server.problems import log
from checkrein.server.undos import find_undos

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
_EXPONENT = re.compile(r"-?\d(\.\d+)?E[+-]\d{1,3}")  # as a Decimal is stored


class Items(BaseModel, Generic[T]):
    """One page. Pass `next` as `after` until it is null, even if a page is short or empty."""

    items: list[T]
    next: str | None = None


class Argument(BaseModel):
    """One argument in words. A browser would round a long number, so `text` is exact."""

    name: str
    text: str
    origins: list[dict[str, str | None]] = Field(description="Each `value` and its `origin`.")
    before: str | None = Field(None, description="What was asked for, if an edit has changed it.")


class QuotaView(BaseModel):
    name: str
    used: str
    most: str
    left: str


class UndoView(BaseModel):
    id: str
    status: Status
    reason: str | None
    created: float | None
    will_retry: bool
    ordered_by: str | None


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
    undos: list[UndoView] = Field([], description="Only when one action is read.")
    undo_is_halted: bool = Field(False, description="Whether an undo waits for a halt to end.")
    can: list[Literal["decide", "approve", "withdraw", "settle", "undo", "trace", "read"]] = Field(
        description="`decide` without `approve` allows a rejection, and an edit if the tool "
        "can run. `undo` is given only when one action is read."
    )
    result: Any = None
    approver: str | None = None
    settled_by: str | None = None
    ordered_by: str | None = Field(None, description="Who asked for an undo, if not its user.")
    approvers: list[str] = []
    quorum: int = 1
    votes: list[str] = []
    quotas: list[QuotaView] = Field([], description="As they stand now, while it is pending.")
    facts: dict[str, str] | None = Field({}, description="Null if they could not be read.")


def encodable(value: Any) -> Any:
    """Return JSON data without half surrogates, which a model can write and UTF-8 cannot hold."""
    return json.loads(json.dumps(value, ensure_ascii=False, default=str).encode(errors="replace"))


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else _as_json(value)


def _as_json(value: Any) -> str:
    """Write JSON whose numbers have no exponent, which a reader could overlook."""
    match value:
        case float():
            return f"{Decimal(repr(value)):f}"
        case list():
            return f"[{', '.join(map(_as_json, value))}]"
        case dict():
            pairs = (f"{_as_json(str(name))}: {_as_json(each)}" for name, each in value.items())
            return f"{{{', '.join(pairs)}}}"
    return json.dumps(value, ensure_ascii=False)


def _written(action: Action) -> Action:
    """Return the write that an undo reverses, since its own arguments only point at that."""
    if not action.undoes:
        return action
    return replace(action, tool=action.tool.rpartition(":")[2], args=action.args.get("args", {}))


def _arguments(host: Host, action: Action) -> list[dict[str, Any]]:
    tool = host.tools.get(action.tool)
    schemas = tool.schema.get("properties", {}) if tool else {}

    def text(name: str, value: Any) -> str:
        is_decimal = isinstance(value, str) and _EXPONENT.fullmatch(value)
        if is_decimal and '"type": "number"' in json.dumps(schemas.get(name)):
            return f"{Decimal(value):f}"
        return as_text(value)

    def before(name: str) -> str | None:
        first = action.args if action.first_args is None else action.first_args
        return None if first.get(name) == action.args[name] else text(name, first.get(name, ""))

    return [
        {
            "name": name,
            "text": text(name, value),
            "origins": [
                {"value": each["value"], "origin": each["origin"]}
                for each in action.origins
                if each["argument"].partition(".")[0] == name
            ],
            "before": before(name),
        }
        for name, value in action.args.items()
    ]


def _can(host: Host, action: Action, user: Principal) -> list[str]:
    operates = access.operates(user, action.principal)
    by_hand = action.settled_by not in (None, "reconcile") and action.status in ("done", "not_done")
    can_run = action.status == "pending" and host.served.decision_terms(action).can_run
    allowed = {
        "decide": action.status == "pending" and access.may_decide(user, action),
        "approve": can_run and access.may_approve(user, action),
        "withdraw": action.status in ("pending", "approved") and access.may_withdraw(user, action),
        "settle": operates and (action.unsettled or by_hand),
        "trace": operates,
        "read": isinstance(host.served, Agent) and access.may_read_conversation(user, action),
    }
    return [name for name, may in allowed.items() if may]


def view(host: Host, action: Action, user: Principal) -> ActionView:
    oversees = access.oversees(user, action)
    is_asked = action.status == "pending" and access.may_decide(user, action)
    shown = _written(action if oversees or is_asked else replace(action, origins=()))
    shown = shown if oversees else replace(shown, first_args=None)
    names = ["id", "tool", "args", "status", "revision", "thread_id", "task_id", "created"]
    names += ["updated", "expires", "will_retry", "undoes"]
    if oversees:
        names += ["result", "approver", "settled_by", "approvers", "quorum", "votes"]
        names += ["ordered_by"]
    fields = {name: getattr(action, name) for name in names} | {
        "arguments": _arguments(host, shown),
        "reason": action.reason if oversees or is_asked or action.status in _TOLD_WHY else None,
        "user": action.principal.id,
        "tenant": action.principal.tenant,
        "can": _can(host, action, user),
    }
    return ActionView(**encodable(fields))


def _page_view(host: Host, action: Action, user: Principal) -> ActionView:
    """Return a view with the action's undos. It blocks."""
    made = view(host, action, user)
    if action.undoes or action.status not in ("done", "undone"):
        return made
    in_thread = host.actions(action.thread_id, status=STATUSES)
    undos, tool = find_undos(host.storage, action, in_thread), host.tools.get(action.tool)
    seen = (view(host, each, user) for each in undos.actions if access.may_see(user, each))
    made.undos = [UndoView(**dict(each)) for each in seen]
    if tool and tool.has_undo and action.status == "done":
        made.undo_is_halted = undos.is_halted
        if access.operates(user, action.principal) and not undos.is_open:
            made.can.append("undo")
    return made


async def full_views(
    host: Host, actions: Sequence[Action], user: Principal, *, alone: bool = False
) -> list[ActionView]:
    """Return views in which each pending action has what its approver needs to decide it.

    An action that is read `alone` also has its facts and undos after its decision.
    """
    views = []
    for action in actions:
        if alone:
            made = await run_in_threadpool(_page_view, host, action, user)
        else:
            made = view(host, action, user)
        is_pending = action.status == "pending"
        if is_pending and action.quotas and access.oversees(user, action):
            made.quotas = await _quotas(host, action)
        if (is_pending or alone) and access.oversees(user, action):
            made.facts = await _facts(host, action)
        views.append(made)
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


def _fact(value: object) -> str:
    return f"{Decimal(str(value)):f}" if isinstance(value, float | Decimal) else str(value)


async def _facts(host: Host, action: Action) -> dict[str, str] | None:
    if not host.facts:
        return {}
    try:
        found: Mapping[str, Any] = await called(host.facts, _written(action)) or {}
        return dict(encodable({str(name): _fact(value) for name, value in found.items()}))
    except Exception as error:
        log.warning("facts failed for action %s: %r", action.id, error)
        return None
