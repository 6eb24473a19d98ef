"""The desk's routes. A run belongs to the server, and a page only listens to it."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from fastapi import FastAPI, HTTPException, Request
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.staticfiles import StaticFiles
from langchain_core.messages import BaseMessage
from pydantic import BaseModel

from checkrein import Action, CheckreinError, NotOwner, Principal, StorageError, ThreadBusy
from examples.desk.agent import agent, shop_of
from examples.desk.signin import Supervisor, User, directory

REFUSALS = {
    NotOwner: (404, "There is no such conversation."),
    ThreadBusy: (409, "The assistant is still answering. Try again in a moment."),
    StorageError: (503, "The desk is unavailable. Try again later."),
}
SHOWN = ("type", "step", "text", "retract", "tool")  # of an event; a tool's data stays here


class Photo(BaseModel):
    base64: str
    mime_type: str


class Message(BaseModel):
    id: str  # the page sends it again when it retries, so no message is taken twice
    text: str
    photo: Photo | None = None


class Decision(BaseModel):
    approve: bool
    reason: str = ""


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    recovering = asyncio.create_task(agent.arecover(deps_for=shop_of))
    yield
    recovering.cancel()


app = FastAPI(lifespan=lifespan, openapi_url=None)
app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])


@app.exception_handler(CheckreinError)
def refused(request: Request, error: CheckreinError) -> JSONResponse:
    status, detail = REFUSALS.get(type(error), (400, str(error)))
    return JSONResponse({"detail": detail}, status)


@app.get("/api/overview")
def overview(user: User) -> dict[str, Any]:
    tasks = agent.storage.threads(principal=user, newest_first=True, limit=30)
    pending = agent.storage.pending(tenant=user.tenant)
    return {
        "threads": [
            {
                "id": task.thread_id,
                "title": title(task.thread_id, user),
                "task": task.id,
                "stop": task.stop,
                "updated": task.updated,
            }
            for task in tasks
        ],
        "orders": shop_of(user).orders(user.id),
        "pending": [card(action) for action in pending if action.principal == user],
    }


@app.get("/api/threads/{thread}")
async def conversation(thread: str, user: User) -> list[dict[str, Any]]:
    return [bubble(message) for message in await agent.ahistory(thread, principal=user)]


@app.post("/api/threads/{thread}", status_code=202)
async def send(thread: str, message: Message, user: User) -> None:
    photos = [{"type": "image", **message.photo.model_dump()}] if message.photo else []
    await agent.astart(
        [message.text, *photos],
        thread_id=thread,
        request_id=message.id,
        principal=user,
        deps=shop_of(user),
    )


@app.get("/api/threads/{thread}/events")
async def listen(thread: str, user: User) -> StreamingResponse:
    events = agent.aattach(thread, principal=user)
    first = await anext(events)  # a refusal comes before it, and so can still set the status

    async def lines() -> AsyncIterator[str]:
        yield line(first)
        async for event in events:
            yield line(event)

    return StreamingResponse(lines(), media_type="application/jsonl")


@app.post("/api/threads/{thread}/stop")
async def stop(thread: str, user: User) -> None:
    await agent.acancel(thread, principal=user)


@app.get("/api/inbox")
def inbox(boss: Supervisor) -> dict[str, Any]:
    [today] = agent.spending(boss)
    return {
        "pending": [card(action) for action in agent.storage.pending(tenant=boss.tenant)],
        "tokens": {"spent": today.spent, "cap": today.cap.tokens},
    }


@app.get("/api/inbox/{action_id}")
async def background(action_id: str, boss: Supervisor) -> list[dict[str, Any]]:
    action = await asyncio.to_thread(find, action_id, boss)
    return await conversation(action.thread_id, action.principal)


@app.post("/api/inbox/{action_id}")
async def decide(action_id: str, decision: Decision, boss: Supervisor) -> dict[str, str]:
    action = await asyncio.to_thread(find, action_id, boss)
    result = await agent.aresume(
        action.thread_id,
        approve=[action.id] if decision.approve else [],
        reject={} if decision.approve else {action.id: decision.reason},
        approver=boss,
        principal=action.principal,
        deps=shop_of(boss),
    )
    return {"status": next((a.status for a in result.actions if a.id == action.id), "not_done")}


def find(action_id: str, boss: Principal) -> Action:
    for action in agent.storage.pending(tenant=boss.tenant):
        if action.id == action_id:
            return action
    raise HTTPException(404, "This request has been decided, or has expired.")


@lru_cache(maxsize=1000)
def title(thread: str, user: Principal) -> str:
    return agent.history(thread, principal=user)[0].text[:80]


def card(action: Action) -> dict[str, Any]:
    customer = action.principal
    return {
        "id": action.id,
        "thread": action.thread_id,
        "customer": customer.id,
        "order": shop_of(customer).orders(customer.id)[action.args["order"]],
        "reason": action.args["reason"],
        "created": action.created,
        "expires": action.expires,
    }


def bubble(message: BaseMessage) -> dict[str, Any]:
    photos = [block for block in message.content_blocks if block["type"] == "image"]
    task = message.response_metadata["task_id"]
    return {"from": message.type, "task": task, "text": message.text, "photos": photos}


def line(event: object) -> str:
    return json.dumps({name: getattr(event, name, None) for name in SHOWN}) + "\n"


app.add_api_route("/api/directory", directory)
app.mount("/", StaticFiles(directory=Path(__file__).with_name("pages"), html=True))
