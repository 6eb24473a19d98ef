"""The routes of conversations, which only an agent has."""

import base64
import binascii
from typing import Annotated, Any

import filetype  # type: ignore[import-untyped]
from fastapi import Header, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field
from sse_starlette import EventSourceResponse

from checkrein import Stop, ToolError
from checkrein.server import access, events
from checkrein.server.conversations import ThreadView, attachment, read_snapshot
from checkrein.server.problems import Refusal, forbidden, not_found
from checkrein.server.routing import After, Body, Hosted, Id, Limit, Name, Reason, User, new_router
from checkrein.server.views import Items, encodable, view

router = new_router("threads")
LONGEST_TEXT = 20_000  # characters
LARGEST_MESSAGE = 28_000_000  # bytes: the 20 MB of attachments that a task takes, in base64


class Attachment(Body):
    base64: str = Field(min_length=1)
    mime_type: Name
    filename: Name | None = None


class Message(Body):
    text: str = Field("", max_length=LONGEST_TEXT)
    request_id: Name | None = Field(None, description="Send it again when you retry.")
    attachments: list[Attachment] = Field([], max_length=20)
    timezone: Name | None = None


class Delivery(Body):
    id: Name = Field(description="The id of the call that waits.")
    result: Any = None
    error: Reason | None = Field(None, description="Why it failed, with nothing changed.")


class Accepted(BaseModel):
    thread_id: str


class ThreadSummary(BaseModel):
    id: str
    title: str
    stop: Stop | None
    updated: float


def _block(file: Attachment) -> dict[str, Any]:
    if file.mime_type.startswith("image/"):
        try:
            is_image = filetype.is_image(base64.b64decode(file.base64[:8192]))
        except (binascii.Error, ValueError):
            raise Refusal(400, "invalid", "An attachment's data is not base64.") from None
        if not is_image:
            raise Refusal(400, "not_an_image", f"{file.filename or 'This file'} is not an image.")
    return {"type": "file", **file.model_dump(exclude_none=True)}


@router.get("/threads")
def list_threads(
    host: Hosted, user: User, limit: Limit = 20, after: After = None
) -> Items[ThreadSummary]:
    """List your own threads, newest first."""
    tasks = host.storage.threads(principal=user, newest_first=True, limit=limit + 1, after=after)
    items = []
    for task in tasks[:limit]:
        first = host.agent.history(task.thread_id, principal=user)[:1]
        title = encodable(first[0].text[:80] if first else "")
        items.append(
            ThreadSummary(id=task.thread_id, title=title, stop=task.stop, updated=task.updated)
        )
    return Items(items=items, next=tasks[limit - 1].id if tasks[limit:] else None)


@router.get("/threads/{thread_id}")
def read_thread(
    host: Hosted, user: User, thread_id: Id, limit: Limit = 200, after: After = None
) -> ThreadView:
    """Give a thread's stop, its newest messages, and its actions in every state."""
    host.tasks(thread_id, user)
    snapshot = read_snapshot(host, thread_id)
    if not snapshot or not access.may_read_thread(user, snapshot.owner):
        raise not_found("thread")
    ids = [each.id for each in snapshot.messages]
    if after and after not in ids:
        raise not_found("message")
    earlier = snapshot.messages[: ids.index(after)] if after else snapshot.messages
    return ThreadView(
        **dict(snapshot.standing),
        id=thread_id,
        user=snapshot.owner.id,
        messages=earlier[-limit:],
        next=earlier[-limit].id if len(earlier) > limit else None,
        actions=[view(host, each, user) for each in snapshot.actions],
    )


@router.post("/threads/{thread_id}/messages", status_code=202, max_body_size=LARGEST_MESSAGE)
async def send_message(
    host: Hosted, user: User, thread_id: Id, body: Message, request: Request
) -> Accepted:
    """Store a message, and answer it in the background. A new id starts a thread."""
    await host.agent.astart(
        [body.text, *map(_block, body.attachments)],
        thread_id=thread_id,
        request_id=body.request_id,
        timezone=body.timezone,
        principal=user,
        deps=await host.deps(user),
    )
    request.app.state.watcher.relay(thread_id, user)
    return Accepted(thread_id=thread_id)


@router.get(
    "/threads/{thread_id}/events",
    response_class=Response,
    responses={200: {"content": {"text/event-stream": {}}}},
)
async def read_events(
    host: Hosted,
    user: User,
    thread_id: Id,
    request: Request,
    follow: Annotated[bool, Query(description="Stay open after the thread has stopped.")] = False,
    last_event_id: Annotated[str, Header(max_length=200)] = "",
) -> Response:
    """Stream a thread. Any worker resumes the stream from `Last-Event-ID`.

    - `message` and `action` each add one, or replace the one with that `id`.
    - `state` has `stop`, `tasks`, `waiting` and a tool's `progress`.
    - `reset` means that all messages are about to be sent again.
    - `text` is the reply that is being written. It is added to what came before if `append` is
      true, and replaces that otherwise. Only the worker that took the message sends it.
    """
    await run_in_threadpool(host.tasks, thread_id, user)
    watcher, cursor = request.app.state.watcher, events.Cursor(last_event_id)
    told = events.stream(host, watcher, thread_id, user, cursor, follow=follow)
    return EventSourceResponse(told, send_timeout=60)


@router.get("/threads/{thread_id}/attachments/{number}", response_class=Response)
def read_attachment(host: Hosted, user: User, thread_id: Id, number: int) -> Response:
    owner = host.tasks(thread_id, user)[0].principal
    return attachment(host.agent.history(thread_id, principal=owner), number)


@router.post("/threads/{thread_id}/stop", status_code=204)
async def stop(host: Hosted, user: User, thread_id: Id) -> None:
    """Stop the thread's tasks, on any worker. A started write still finishes."""
    tasks = await run_in_threadpool(host.tasks, thread_id, user)
    await host.agent.acancel(thread_id, principal=tasks[0].principal)


@router.post("/threads/{thread_id}/results", status_code=202)
async def deliver(host: Hosted, user: User, thread_id: Id, body: Delivery) -> Accepted:
    """Deliver a late result. A user answers questions, and only an operator reports on a job."""
    tasks = await run_in_threadpool(host.tasks, thread_id, user)
    waits = [wait for task in tasks for wait in task.waiting if wait.id == body.id]
    owner = waits[0].principal if waits else tasks[-1].principal
    if not access.operates(user, owner) and (not waits or waits[0].is_job):
        raise forbidden("You can only answer a question that is waiting for you.")
    result = body.result if body.error is None else ToolError("rejected", body.error)
    await host.agent.astart_resume(
        thread_id, results={body.id: result}, principal=owner, deps=await host.deps(owner)
    )
    return Accepted(thread_id=thread_id)
