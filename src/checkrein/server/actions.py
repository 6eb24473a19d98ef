"""The routes of actions: find, decide, settle, withdraw and undo."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from fastapi import BackgroundTasks, Query, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse, StreamingResponse
from pydantic import BaseModel, Field

from checkrein import Action, Agent, CheckreinError, Principal
from checkrein.server import access, search
from checkrein.server.conversations import MessageView, attachment, message_views
from checkrein.server.host import Host
from checkrein.server.problems import Refusal, forbidden
from checkrein.server.routing import Body, Hosted, Id, Name, Operator, Reason, User, new_router
from checkrein.server.views import STATUSES, ActionView, Items, encodable, full_views, view

router = new_router("actions")
_CONVERSATION = 200  # newest messages that an approver is shown
_TRACE_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; sandbox"

Revision = Annotated[int, Field(description="The one that was shown. Any other is refused.")]


class Decision(Body):
    approve: bool
    reason: Reason = ""
    revision: Revision = 0
    edit: dict[str, Any] | None = Field(None, description="The arguments to change.")


class Decisions(Body):
    approve: bool
    reason: Reason = ""
    revisions: dict[Name, int] = Field(
        min_length=1, max_length=200, description="The revision that was shown, by action id."
    )


class Settlement(Body):
    done: bool
    revision: Revision = 0
    result: Any = Field(None, description="What the model is told that the tool returned.")
    retry: bool = Field(True, description="Whether a write that was not done is carried out.")


class Withdrawal(Body):
    reason: Reason = ""


class Change(BaseModel):
    at: float
    status: str
    what: str
    by: str | None = None


class Story(BaseModel):
    changes: list[Change]
    task_actions: list[ActionView] = Field(description="All that the same task asked for.")


@router.get("/actions")
async def list_actions(
    host: Hosted, user: User, page: Annotated[search.PageOf, Query()]
) -> Items[ActionView]:
    """List the actions that you asked for, may decide, or look after as an operator."""
    found, after = await run_in_threadpool(search.find, host, user, page, page.limit, page.after)
    return Items(items=await full_views(host, found, user), next=after)


@router.get("/actions.csv", response_class=Response, responses={200: {"content": {"text/csv": {}}}})
def export_actions(host: Hosted, user: User, wanted: Annotated[search.Filter, Query()]) -> Response:
    """Export the same list. A cell that a spreadsheet would run begins with an apostrophe."""
    host.storage.ping()  # once the rows have begun, it is too late for an error's status
    name = {"Content-Disposition": 'attachment; filename="actions.csv"'}
    return StreamingResponse(search.as_csv(host, user, wanted), headers=name, media_type="text/csv")


@router.get("/actions/{action_id}")
async def read_action(host: Hosted, user: User, action_id: Id) -> ActionView:
    action = await run_in_threadpool(host.action, action_id, user)
    return (await full_views(host, [action], user, alone=True))[0]


@router.get("/actions/{action_id}/story")
def read_story(host: Hosted, user: User, action_id: Id) -> Story:
    """Give each change of an action, for its approvers and operators."""
    if not access.oversees(user, action := host.action(action_id, user)):
        raise forbidden("Only an approver or an operator can read an action's story.")
    stories = host.storage.trace(action.task_id).actions
    records = [record for each in stories if each.id == action.id for record in each.records]
    others = host.actions(action.thread_id, status=STATUSES)
    changes = [Change(**encodable({**record.data, "at": record.at})) for record in records]
    if action.ordered_by is not None and changes:
        changes[0].what = f"This undo was ordered. {changes[0].what}"
        changes[0].by = encodable(action.ordered_by)
    return Story(
        changes=changes,
        task_actions=[
            view(host, each, user)
            for each in others
            if each.task_id == action.task_id and access.may_see(user, each)
        ],
    )


@router.get("/actions/{action_id}/trace", response_class=HTMLResponse)
def read_trace(host: Hosted, user: Operator, action_id: Id) -> Response:
    """Give the redacted trace of the action's task, as a page."""
    page = host.storage.trace(host.action(action_id, user).task_id).to_html()
    return HTMLResponse(page, headers={"Content-Security-Policy": _TRACE_POLICY})


def _history(host: Host, action_id: str, user: Principal) -> list[Any]:
    if not access.may_read_conversation(user, action := host.action(action_id, user)):
        raise forbidden("An approver can read the conversation only while the action is pending.")
    if not isinstance(host.served, Agent):
        return []
    return host.served.history(action.thread_id, principal=action.principal)


@router.get("/actions/{action_id}/conversation")
def read_conversation(host: Hosted, user: User, action_id: Id) -> list[MessageView]:
    """Give the newest 200 messages of the action's thread."""
    return message_views(_history(host, action_id, user))[-_CONVERSATION:]


@router.get("/actions/{action_id}/attachments/{number}", response_class=Response)
def read_action_attachment(host: Hosted, user: User, action_id: Id, number: int) -> Response:
    return attachment(_history(host, action_id, user), number)


def _go_on(host: Host, later: BackgroundTasks, actions: Iterable[Action]) -> None:
    """Let the model hear of these outcomes once the response has been sent."""
    for thread in dict.fromkeys(each.thread_id for each in actions if each.status != "pending"):
        later.add_task(host.recover, thread_id=thread)


def _check_unchanged(action: Action, shown: int) -> None:
    if shown != action.revision:
        raise Refusal(409, "changed", f"Action {action.id} has changed since it was shown.")


def _decidable(host: Host, user: Principal, shown: Mapping[str, int]) -> list[Action]:
    actions = [host.action(name, user) for name in shown]
    for action in actions:
        if not access.may_decide(user, action):
            raise forbidden(f"Action {action.id} is not yours to decide.")
        if action.status != "pending":
            raise Refusal(409, "decided", f"Action {action.id} is {action.status} already.")
        _check_unchanged(action, shown[action.id])
    return actions


async def _decide(
    host: Host,
    user: Principal,
    shown: Mapping[str, int],
    body: Decision | Decisions,
    edit: dict[str, Any] | None = None,
) -> list[Action]:
    actions = await run_in_threadpool(_decidable, host, user, shown)
    try:
        return await host.served.adecide(
            [*shown],
            approve=body.approve,
            approver=user,
            reason=body.reason,
            revision=shown,
            edit=None if edit is None else actions[0].args | edit,
            deps_for=host.deps_for,
        )
    except CheckreinError as error:
        if isinstance(error, ValueError):  # if another person was quicker, say that
            await run_in_threadpool(_decidable, host, user, shown)
        raise


@router.post("/actions/{action_id}/decision")
async def decide(
    host: Hosted, user: User, action_id: Id, body: Decision, later: BackgroundTasks
) -> ActionView:
    """Approve, edit or reject an action. The answer comes once an approved write has run."""
    decided = await _decide(host, user, {action_id: body.revision}, body, body.edit)
    _go_on(host, later, decided)
    return (await full_views(host, decided, user, alone=True))[0]


@router.post("/decisions")
async def decide_many(
    host: Hosted, user: User, body: Decisions, later: BackgroundTasks
) -> list[ActionView]:
    """Decide up to 200 actions. If one cannot be decided, none is."""
    decided = await _decide(host, user, body.revisions, body)
    _go_on(host, later, decided)
    return await full_views(host, decided, user)


@router.post("/actions/{action_id}/settlement")
def settle(
    host: Hosted, user: Operator, action_id: Id, body: Settlement, later: BackgroundTasks
) -> ActionView:
    """Record whether a write took effect, and carry its task on. Send it again to correct it."""
    _check_unchanged(host.action(action_id, user), body.revision)
    host.storage.settle(action_id, **dict(body), by=user)
    _go_on(host, later, [action := host.action(action_id, user)])
    return view(host, action, user)


@router.post("/actions/{action_id}/withdrawal")
async def withdraw(
    host: Hosted, user: User, action_id: Id, later: BackgroundTasks, body: Withdrawal | None = None
) -> ActionView:
    """Take back an action that you asked for, and that has not started."""
    action = await run_in_threadpool(host.action, action_id, user)
    if not access.may_withdraw(user, action):
        raise forbidden(
            "Only the user who asked for an action can withdraw it."
            if action.ordered_by is None
            else "An operator has ordered this undo, so it cannot be withdrawn. "
            "Whoever may decide it can reject it."
        )
    action = await host.served.awithdraw(
        action_id, principal=user, reason=body.reason if body else ""
    )
    _go_on(host, later, [action])
    return view(host, action, user)


@router.post("/actions/{action_id}/undo")
async def undo(host: Hosted, user: Operator, action_id: Id) -> list[ActionView]:
    """Reverse every done write of this action's task, newest first, and give those writes."""
    action = await run_in_threadpool(host.action, action_id, user)
    deps = await host.deps(action.principal)
    writes = await host.served.aundo(action.task_id, principal=action.principal, deps=deps, by=user)
    return [view(host, each, user) for each in writes]
