"""Opens a task for a new message, or takes up the one that had stopped."""

import secrets

from langchain_core.messages import BaseMessage

from checkrein.context.prompt import today
from checkrein.context.window import still_holds
from checkrein.digests import digest
from checkrein.errors import UsageError
from checkrein.run import Caller
from checkrein.state.budget import RESUMABLE
from checkrein.state.database import FORMAT
from checkrein.state.history import is_request
from checkrein.state.records import Started
from checkrein.state.schema import State, Task, Update
from checkrein.state.tasks import check_owner, open_task
from checkrein.tools.verdicts import load


async def begin(state: State, caller: Caller) -> Update:
    earlier, messages = state.get("task"), state["messages"]
    await caller.storing(caller.check_owner, earlier)
    request = next((message for message in reversed(messages) if is_request(message)), None)
    if request is None or not request.content or str(request.content).isspace():
        raise UsageError("The task is empty. Send a user message that says what to do.")
    if earlier and earlier["request"] == request.id:
        return await _take_up(state, caller)
    task = await caller.storing(_open, state, request, caller)
    run, history = await caller.enter(task), caller.history(messages)
    await run.store.run(run.store.journal.start, _started(state, task, request, caller))
    left = [*map(load, state.get("calls") or ())]
    why = "A new message came before this call was run."
    return {
        "messages": await run.executor.close(history, left, earlier, why),
        "task": task,
        "calls": [],
        "context": state["context"] if still_holds(state.get("context"), history) else None,
        **dict.fromkeys(("stop", "detail", "answer", "output")),
    }


async def _take_up(state: State, caller: Caller) -> Update:
    if state["stop"] and state["stop"] not in RESUMABLE:
        return {}
    await (await caller.enter(state["task"])).store.reopen()
    return {"stop": None, "detail": None}


def _open(state: State, request: BaseMessage, caller: Caller) -> Task:
    setup, place, messages, earlier = (
        caller.setup,
        caller.place,
        state["messages"],
        state.get("task"),
    )
    outermost = digest(place.nodes[0])[:16] if place.nodes else secrets.token_hex(8)
    thread = caller.thread_id or (earlier["thread"] if earlier else outermost)
    check_owner(setup.database, thread, caller.principal, claim=True)
    opening = place.opening(messages, earlier["id"] if earlier else None)
    return Task(
        format=FORMAT,
        id=open_task(setup.database, thread, opening, place.attempt, place.invocation),
        thread=thread,
        owner=caller.principal.key,
        request=str(request.id),
        step=0,
        choice=setup.checked_choice(caller.choice),
        corrections=0,
        scale=earlier["scale"] if earlier else 1.0,
        today=today(setup.context.timezone),
    )


def _started(state: State, task: Task, request: BaseMessage, caller: Caller) -> Started:
    return Started(
        0,
        thread=task["thread"],
        request=request,
        earlier=len(state["messages"]) - 1,
        given=() if state.get("task") else state["messages"][:-1],
        principal=caller.principal,
        choice=task["choice"],
        pinned=caller.setup.pinned,
        instructions=caller.setup.instructions,
    )
