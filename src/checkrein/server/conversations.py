"""A thread as the routes give it out: its messages, their attachments, its tasks and actions."""

import base64
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from fastapi import Response
from langchain_core.messages import BaseMessage
from pydantic import BaseModel, Field

from checkrein import Action, Principal, Stop
from checkrein.server.host import Host
from checkrein.server.problems import not_found
from checkrein.server.views import STATUSES, ActionView, as_text, encodable

IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")  # none of them can hold a script


class AttachmentView(BaseModel):
    number: int = Field(description="Its file is at `attachments/{number}`.")
    mime_type: str
    filename: str | None


class MessageView(BaseModel):
    id: str
    role: Literal["user", "assistant"]
    text: str
    task_id: str | None
    attachments: list[AttachmentView]


class TaskView(BaseModel):
    id: str
    stop: Stop | None


class WaitView(BaseModel):
    id: str
    tool: str
    note: str


class ProgressView(BaseModel):
    tool: str
    text: str


class Standing(BaseModel):
    """How a thread stands."""

    stop: Stop | None = Field(description="That of its latest task. Null while it is at work.")
    tasks: list[TaskView]
    waiting: list[WaitView]
    progress: ProgressView | None


class ThreadView(Standing):
    id: str
    user: str
    messages: list[MessageView]
    next: str | None = Field(description="Pass it as `after` for the messages before these.")
    actions: list[ActionView]


@dataclass(frozen=True)
class Snapshot:
    """A thread as it was read, before it is cut down for one person."""

    owner: Principal
    standing: Standing
    messages: list[MessageView]
    actions: list[Action]
    is_due: bool  # a task is about to go on


def read_snapshot(host: Host, thread_id: str) -> Snapshot | None:
    """Read the tasks first, so that a stop is never seen without its answer. It blocks."""
    if not (tasks := host.find_tasks(thread_id)):
        return None
    latest = next((task for task in tasks if task.latest), tasks[-1])
    history = host.agent.history(thread_id, principal=latest.principal)
    actions = host.actions(thread_id, status=STATUSES)
    is_busy = not latest.stop or any(each.status == "started" for each in actions)
    said = host.storage.progress(thread_id) if is_busy else None
    waits = [wait for task in tasks for wait in task.waiting]
    standing = {
        "stop": latest.stop,
        "tasks": [{"id": task.id, "stop": task.stop} for task in tasks],
        "waiting": [{"id": w.id, "tool": w.tool, "note": as_text(w.note)} for w in waits],
        "progress": said and vars(said),
    }
    return Snapshot(
        latest.principal,
        Standing(**encodable(standing)),
        message_views(history),
        actions,
        is_due=latest.due,
    )


def _files(message: BaseMessage) -> Iterator[dict[str, Any]]:
    blocks = message.content if isinstance(message.content, list) else ()
    return (block for block in blocks if isinstance(block, dict) and "base64" in block)


def message_views(history: Sequence[BaseMessage]) -> list[MessageView]:
    views, count = [], 0
    for place, message in enumerate(history):
        files = [
            {
                "number": number,
                "mime_type": block.get("mime_type", ""),
                "filename": block.get("extras", {}).get("filename"),
            }
            for number, block in enumerate(_files(message), count)
        ]
        count += len(files)
        fields = {
            "id": message.id or str(place),
            "role": "user" if message.type == "human" else "assistant",
            "text": message.text,
            "task_id": message.response_metadata.get("task_id"),
            "attachments": files,
        }
        views.append(MessageView(**encodable(fields)))
    return views


def attachment(history: Sequence[BaseMessage], number: int) -> Response:
    """Return one file. A browser shows a plain image, and can only download anything else."""
    files = [block for message in history for block in _files(message)]
    if not 0 <= number < len(files):
        raise not_found("attachment")
    data, kind = base64.b64decode(files[number]["base64"]), files[number].get("mime_type")
    if kind in IMAGES:
        return Response(data, media_type=kind)
    download = {"Content-Disposition": "attachment"}
    return Response(data, headers=download, media_type="application/octet-stream")
