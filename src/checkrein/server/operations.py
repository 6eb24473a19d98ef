"""The operators' routes: what needs attention, figures, halts and personal data."""

from dataclasses import asdict
from datetime import date, datetime, time, timedelta
from typing import TYPE_CHECKING, Annotated, Any, Literal
from zoneinfo import ZoneInfo

from fastapi import BackgroundTasks, Query
from pydantic import BaseModel, Field

from checkrein import Agent, Principal, Stop
from checkrein.server import access
from checkrein.server.problems import Refusal, forbidden, log
from checkrein.server.routing import (
    After,
    Body,
    Hosted,
    Id,
    Limit,
    Name,
    Operator,
    Reason,
    User,
    new_router,
)
from checkrein.server.views import ActionView, Items, encodable, view

if TYPE_CHECKING:
    from checkrein.state.overview import Figures
    from checkrein.state.tasks import TaskInfo

router = new_router("operations")
_SUSPENDED = ("halted", "model_error", "spend_cap")
_RETRIED = (*_SUSPENDED, "outcome_unknown")
_GROUPS = 400  # the most in one overview


class ToolView(BaseModel):
    description: str
    arguments: dict[str, Any] = Field(description="A JSON Schema.")


class Me(BaseModel):
    id: str
    tenant: str | int | None
    is_operator: bool
    runs_installation: bool
    has_chat: bool
    tools: dict[str, ToolView] = Field(description="For approvers and operators.")


class StalledTask(BaseModel):
    id: str
    thread_id: str
    user: str
    tenant: str | int | None
    stop: Stop | None = Field(description="What has suspended it, if anything has.")
    detail: str | None
    updated: float
    can_retry: bool = Field(description="If not, only the application can continue it.")


class FiguresView(BaseModel):
    day: date | None
    tenant: str | int | None
    release: str | None
    tasks: int
    stops: dict[str, int]
    failures: dict[str, int]
    asks: int
    latency_p50: float
    latency_p95: float
    cost: float


class Overview(BaseModel):
    total: FiguresView | None
    groups: list[FiguresView] = Field(description="Of more than 400, those with the most tasks.")
    left_out: int


class Halt(Body):
    halted: bool
    tool: Name | None = Field(None, description="By default, all work.")
    reason: Reason = ""


class HaltView(BaseModel):
    tool: str = Field(description="`*` stands for all work.")
    reason: str
    can_lift: bool


class Person(Body):
    id: Name
    tenant: Name | None = Field(None, description="By default, your own.")


@router.get("/me")
def read_me(host: Hosted, user: User) -> Me:
    """Say who is signed in, and what the console offers them."""
    is_staff = access.is_operator(user) or host.is_approver(user)
    return Me(
        id=user.id,
        tenant=user.tenant,
        is_operator=access.is_operator(user),
        runs_installation=access.runs_installation(user),
        has_chat=isinstance(host.served, Agent),
        tools={
            name: ToolView(description=each.description, arguments=each.schema)
            for name, each in host.tools.items()
            if is_staff
        },
    )


@router.get("/unsettled")
def list_unsettled(
    host: Hosted, user: Operator, limit: Limit = 50, after: After = None
) -> Items[ActionView]:
    """List the writes whose outcome is not known, with those whose process has died."""
    found = host.storage.unsettled(tenant=access.tenants_of(user), limit=limit + 1, after=after)
    items = [view(host, each, user) for each in found[:limit]]
    return Items(items=items, next=items[-1].id if found[limit:] else None)


def _why_suspended(task: "TaskInfo") -> str | None:
    """A failure's own words may name hosts and keys, so they are left to the trace."""
    detail = task.ending.get("detail") or ""
    if task.stop == Stop.halted or (task.stop == Stop.spend_cap and "spend cap of" in detail):
        return str(encodable(detail))
    if task.stop not in _SUSPENDED:
        return None
    what = "model could not be used" if task.stop == Stop.model_error else "caps could not be read"
    return f"The {what}. A developer can find the cause in the trace of task {task.id}."


@router.get("/stalled")
def list_stalled(
    host: Hosted, user: Operator, limit: Limit = 50, after: After = None
) -> Items[StalledTask]:
    """List the tasks that have failed, or that nobody is working on."""
    found = host.storage.stalled(tenant=access.tenants_of(user), limit=limit + 1, after=after)
    items = [
        StalledTask(
            id=task.id,
            thread_id=task.thread_id,
            user=task.principal.id,
            tenant=task.principal.tenant,
            # Any other stop is out of date: the decision or the outcome has come since.
            stop=task.stop if task.stop in _SUSPENDED else None,
            detail=_why_suspended(task),
            updated=task.updated,
            can_retry=host.can_continue(task),
        )
        for task in found[:limit]
    ]
    return Items(items=items, next=items[-1].id if found[limit:] else None)


@router.post("/threads/{thread_id}/resume", status_code=202)
def resume(host: Hosted, user: User, thread_id: Id, later: BackgroundTasks) -> None:
    """Try a failed or stalled task again. Only its own user can undo a Stop."""
    is_own = access.is_same(user, host.tasks(thread_id, user)[0].principal)
    later.add_task(host.recover, thread_id=thread_id, also=[*_RETRIED, *["cancelled"] * is_own])


@router.get("/overview")
def read_overview(
    host: Hosted,
    user: Operator,
    days: Annotated[int, Query(ge=1, le=366, description="Today is the last of them.")] = 7,
    by: Literal["day", "tenant", "release"] = "day",
    timezone: Annotated[str, Query(max_length=64)] = "UTC",
) -> Overview:
    """Give stops, failures by layer, asks, latency in seconds and cost in US dollars."""
    try:
        zone = ZoneInfo(timezone)
    except (KeyError, ValueError, OSError):
        raise Refusal(400, "invalid", "timezone is a name such as Asia/Shanghai.") from None
    since = datetime.combine(datetime.now(zone) - timedelta(days - 1), time(), zone).timestamp()

    def figures(*groups: str) -> list["Figures"]:
        tenant = access.tenants_of(user)
        return host.storage.overview(since=since, tenant=tenant, by=groups, timezone=timezone)

    total, groups = figures(), figures(by)
    shown = sorted(groups, key=lambda g: -g.tasks)[:_GROUPS] if groups[_GROUPS:] else groups
    return Overview(
        total=FiguresView(**vars(total[0])) if total else None,
        groups=[FiguresView(**vars(each)) for each in shown],
        left_out=len(groups) - len(shown),
    )


@router.get("/halts")
def list_halts(host: Hosted, user: Operator) -> list[HaltView]:
    """List the halts that hold for your tenant, or all of them if you have none."""
    own = host.storage.halts(tenant=access.tenants_of(user))
    shared = {} if access.runs_installation(user) else host.storage.halts()
    return [
        *(
            HaltView(tool=tool, reason=why, can_lift=False)
            for tool, why in shared.items()
            if tool in ("*", *host.tools)
        ),
        *(HaltView(tool=tool, reason=why, can_lift=True) for tool, why in own.items()),
    ]


@router.post("/halts")
def set_halt(host: Hosted, user: Operator, body: Halt, later: BackgroundTasks) -> list[HaltView]:
    """Set or lift a halt. It holds for your tenant, or for every tenant if you have none."""
    tenant = access.tenants_of(user)
    if body.halted and body.tool not in (None, "*", *host.tools):
        raise Refusal(400, "invalid", f"There is no tool {body.tool}.")
    log.warning("Operator %r set halted=%s for %r.", user.id, body.halted, body.tool or "all work")
    if body.halted:
        host.storage.halt(
            None if body.tool == "*" else body.tool, reason=body.reason, tenant=tenant
        )
    else:
        host.storage.unhalt(body.tool, tenant=tenant)
        later.add_task(host.recover, also=["halted"])
    return list_halts(host, user)


def _principal(person: Person, user: Principal) -> Principal:
    named = Principal(person.id, user.tenant if person.tenant is None else person.tenant)
    if not access.operates(user, named):
        raise forbidden("That person is of another tenant.")
    return named


@router.post("/people/export")
def export_person(host: Hosted, user: Operator, body: Person) -> dict[str, Any]:
    """Give all that is stored about a person, with nothing redacted."""
    return dict(encodable(host.storage.export(_principal(body, user))))


@router.post("/people/erasure")
def erase_person(host: Hosted, user: Operator, body: Person) -> dict[str, Any]:
    """Erase a person for good, and give the receipt. It refuses while a write is in doubt."""
    receipt = host.storage.erase(_principal(body, user))
    if not receipt.threads and not receipt.decisions:
        raise Refusal(404, "no_person", "Nothing of this person was found. Check id and tenant.")
    return dict(encodable(asdict(receipt)))
