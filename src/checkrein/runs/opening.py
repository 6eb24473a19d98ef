"""The opening of a task: its row, its first record, and what it takes over from the one before."""

import json
import secrets
from collections.abc import Sequence
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, RemoveMessage, ToolCall

from checkrein.context.prompt import today
from checkrein.events import CallEvent
from checkrein.runs.run import Caller, Run
from checkrein.runtime.digests import digest
from checkrein.runtime.media import Bodies, detached
from checkrein.state import gauges, tasks
from checkrein.state.attachments import keep_bodies
from checkrein.state.database import FORMAT, Database
from checkrein.state.history import ATTACHMENT, GIVEN, STOPPED_HERE, History
from checkrein.state.records import Brief, Started
from checkrein.state.schema import State, Task
from checkrein.state.store import TaskStore
from checkrein.state.waits import withdraw_waits
from checkrein.tools.verdicts import Call, Verdict
from checkrein.tools.waits import lost_calls, take_up, waits_by_ticket

_NEWS = "A call that was waiting goes on now. When you have its result, tell the user of it."


def call_request(tool: str, args: dict[str, Any], name: str) -> HumanMessage:
    """Opens a task that is this one call."""
    text = f"Call {tool} with {json.dumps(args, ensure_ascii=False, sort_keys=True)}."
    given = {"call": {"tool": tool, "args": args}}
    return HumanMessage(text, id=name, additional_kwargs={GIVEN: given})


def delegated_request(task: str, name: str) -> HumanMessage:
    """A parent's words, which must not pass for the user's."""
    return HumanMessage(task, id=name, additional_kwargs={GIVEN: {}})


def news_request(tickets: Sequence[str]) -> HumanMessage:
    """Opens a task that goes on with calls which earlier tasks left waiting."""
    given = {"tickets": [*tickets]}
    return HumanMessage(_NEWS, id=secrets.token_hex(12), additional_kwargs={GIVEN: given})


def _given(request: BaseMessage, store: TaskStore | Caller) -> dict[str, Any]:
    """Only the facade, which holds a lease, is believed. A server's client can send anything."""
    return request.additional_kwargs.get(GIVEN, {}) if store.lease else {}


def open_task(state: State, request: BaseMessage, caller: Caller) -> Task:
    setup, place = caller.setup, caller.place
    messages, earlier = state["messages"], state.get("task")
    outermost = digest(place.nodes[0])[:16] if place.nodes else secrets.token_hex(8)
    thread = caller.thread_id or (earlier["thread"] if earlier else outermost)
    tasks.check_owner(setup.database, thread, caller.principal, claim=True)
    opening = tasks.Opening(
        thread=thread,
        name=place.opening(messages, earlier["id"] if earlier else None),
        principal=caller.principal,
        attempt=place.attempt,
        invocation=place.invocation,
        agent=setup.name if caller.lease else None,
        parent=caller.parent.scope.store.id if caller.parent else None,
    )
    task = Task(
        format=FORMAT,
        id=tasks.open_task(setup.database, opening),
        thread=thread,
        owner=caller.principal.key,
        request=str(request.id),
        step=0,
        choice=setup.checked_choice(caller.choice),
        corrections=0,
        scale=earlier["scale"] if earlier else 1.0,
        today=today(setup.context.timezone),
    )
    if caller.brief != Brief():
        task["briefed"] = True
    if "call" in _given(request, caller):
        task["direct"] = True
    return task


def record_start(
    state: State, task: Task, request: BaseMessage, caller: Caller, store: TaskStore
) -> None:
    """A user's message withdraws what only waited for that user."""
    given, job = _given(request, store), caller.parent
    if not given and not job:
        withdraw_waits(store.database, store.thread, store.place, store.id)
    history = caller.history(state["messages"])
    inline = Bodies()
    stored = [detached(message, inline) for message in state["messages"]]
    keep_bodies(store.database, store.thread, inline)
    if ATTACHMENT in history.outside:
        tasks.note_outside(store.database, store.thread, ATTACHMENT)
    waits, brief = {} if job else waits_by_ticket(store), caller.brief or Brief()
    sources = {ticket: wait.verdict["source"] for ticket, wait in waits.items() if wait.verdict}
    started = Started(
        0,
        thread=task["thread"],
        request=history.request,
        earlier=len(state["messages"]) - 1,
        given=() if state.get("task") else stored[:-1],
        principal=caller.principal,
        choice=task["choice"],
        agent=caller.agent,
        pinned=caller.setup.pinned,
        instructions=caller.instructed(brief),
        brief=brief,
        delegated={"task": job.scope.store.id, "tool": job.call.tool, "source": job.call.source}
        if job
        else None,
        outside=tasks.outside_tool(store.database, store.thread),
        expired=[sources[each] for each in sources if waits[each].status == "expired"],
        taken_up=[sources[each] for each in given.get("tickets", ()) if each in sources],
        lost=lost_calls(waits, history),
    )
    store.journal.start(started)


async def given_calls(
    request: BaseMessage, history: History, run: Run
) -> tuple[list[BaseMessage], Sequence[Call | Verdict]]:
    """The calls that no model has asked for, and the message that stands for the asking."""
    store, number = run.store, history.calls + 1
    given, found = _given(request, store), list[Call | Verdict]()
    if call := given.get("call"):
        found += [Call(digest([store.id, number])[:9], call["tool"], call["args"], f"S{number}")]
    if tickets := given.get("tickets"):
        found += await store.run(take_up, store, tickets, number)
    calls = [each if isinstance(each, Call) else each.call for each in found]
    for each in calls:
        run.emit(CallEvent(0, each.id, each.tool, each.args))
    asked = [ToolCall(name=each.tool, args=each.args, id=each.id) for each in calls]
    return [AIMessage("", tool_calls=asked, id=f"{store.id[:12]}:given")] if found else [], found


def note_shown(database: Database, task: Task, text: str) -> None:
    """Keep what the user has read of a reply that was stopped."""
    gauges.change(database, _shown(task), lambda *_: (text, None), task["thread"])


def stopped_reply(state: State, database: Database) -> AIMessage | None:
    if not (task := state.get("task")) or state["stop"]:
        return None
    text = gauges.read(database, _shown(task))
    return AIMessage(text + STOPPED_HERE, id=f"{task['id'][:12]}:stopped") if text else None


async def with_stopped_reply(state: State, request: BaseMessage, run: Run) -> list[BaseMessage]:
    """The change to the messages that puts such a reply before the new request."""
    if not state.get("task") or state["stop"]:
        return []
    reply = await run.store.run(stopped_reply, state, run.store.database)
    return [RemoveMessage(str(request.id)), reply, request] if reply else []


def _shown(task: Task) -> str:
    return f"shown:{task['id']}:{task['step']}"
