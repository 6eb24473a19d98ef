"""Stock chat clients, such as Agent Chat UI: what they are shown, and what their clicks mean.

They show a thread's messages and its interrupt, and no other part of the state.
"""

import json
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

from langchain_core.messages import AIMessage, BaseMessage, RemoveMessage, ToolMessage
from langgraph.graph import END
from langgraph.types import Command

from checkrein.errors import UsageError
from checkrein.graph.position import GraphPosition
from checkrein.graph.run import Invocation, Run
from checkrein.guard.approval import read_status
from checkrein.guard.verdicts import load_verdict
from checkrein.state import calls, tasks
from checkrein.state.actions import waiting_among
from checkrein.state.budget import RESUMABLE, Stop
from checkrein.state.history import FEEDBACK, HIDDEN, NOTICE, is_request, receipt
from checkrein.state.schema import State, Task, Update, call_ids

_DISMISSED = {"dismissed": True}
_MARKDOWN = re.compile(r"[\\`*\[\]<$]")


async def for_client(
    node: Callable[[State, Invocation], Awaitable[Update]], state: State, invocation: Invocation
) -> Update:
    """Run a node for the user's own call of the graph, whose messages a client may have sent."""
    void = await _replaced(state, invocation) if invocation.position.edit else []
    if void := void or _made_up_results(state):
        state = {**state, "messages": [m for m in state["messages"] if m not in void]}
    update = await node(state, invocation)
    if invocation.run and invocation.chat_ui:
        update = await presented(update, state, invocation.run)
    return removing(void, update)


def _made_up_results(state: State) -> list[BaseMessage]:
    """Return the results that a client has sent for open calls. They are never believed."""
    open_ids, found = {call["id"] for call in state.get("calls") or ()}, list[BaseMessage]()
    ended = state.get("stop") not in (None, *RESUMABLE)
    for message in reversed(state["messages"]) if open_ids else ():
        if isinstance(message, AIMessage) and open_ids.intersection(call_ids(message)):
            break
        if isinstance(message, ToolMessage) and message.tool_call_id in open_ids:
            # Until its task has ended, the program's own stand-in for a result is an error.
            own = receipt(message) and (ended or message.status == "error")
            found += [] if own else [message]
    return found


def removing(messages: Sequence[BaseMessage], update: Update) -> Update:
    removals = [RemoveMessage(str(message.id)) for message in messages]
    return update | {"messages": [*removals, *update.get("messages", ())]} if removals else update


# What a client is shown


async def presented(update: Update, state: State, run: Run) -> Update:
    """A node's update, with our corrections hidden and its stop put into words.

    The words come from the node that stopped, so that Regenerate runs that node again.
    """
    task, stop = update.get("task", state.get("task")), update.get("stop")
    name = partial(_notice_id, run.store.id, task["step"] if task else 0)
    added, last = [*update.get("messages", ())], state["messages"][-1]
    corrected = any(str(message.id).startswith(FEEDBACK) for message in added)
    gone = [last] if last.id == name("decision") and "calls" in update else []
    if corrected or stop == Stop.invalid_reply:
        gone += [last] if _is_answer(last) else []
        added = [each if each.type == "tool" else _hidden(each) for each in (*gone, *added)]
    if stop == Stop.answered:
        is_from_call = added and not _is_answer(added[-1])
        added += [AIMessage(update["answer"], id=name(stop))] if is_from_call else []
    elif stop and stop != Stop.awaiting_approval:
        added += [AIMessage(await _stop_text(Stop(stop), update["detail"], run), id=name(stop))]
    elif update.keys() == {"detail"}:  # a decision was refused
        added += [AIMessage(_literal(update["detail"]), id=name("decision"))]
    update = update | await _pause_noted(cast(State, {**state, **update}), run)
    return removing(gone, update | {"messages": added} if added else update)


async def _pause_noted(state: State, run: Run) -> Update:
    """Ties a sub-agent's pending actions to the checkpoint, which a click names."""
    if state.get("stop") != Stop.awaiting_approval or "task" not in state:
        return {}
    verdicts = [*map(load_verdict, state["calls"])]
    now = await run.store.run(read_status, run.context, verdicts, state["task"]["step"])
    asked = _delegated(now.pending)
    return {"task": state["task"] | {"asked": asked}} if asked else {}


def summary_notice(task: Task, text: str) -> AIMessage:
    return AIMessage(text, id=_notice_id(task["id"], task["step"], "summary"))


def _notice_id(task: str, step: int, about: str) -> str:
    return f"{NOTICE}{task[:12]}:{step}:{about}"


def _is_answer(message: BaseMessage) -> bool:
    own = str(message.id).startswith(NOTICE)
    return isinstance(message, AIMessage) and not own and not call_ids(message)


def _hidden(message: BaseMessage) -> BaseMessage:
    return message.model_copy(update={"id": f"{HIDDEN}{message.id}"})


async def _stop_text(stop: Stop, detail: str | None, run: Run) -> str:
    store = run.store
    if stop == Stop.awaiting_result:
        rows = await store.run(calls.open_in, store.database, store.thread)
        waits = waiting_among([row for row in rows if row.task == store.id])
        asked = [wait.note for wait in waits if wait.is_question]
        return _literal("\n\n".join(asked) or detail or "")
    if stop == Stop.invalid_reply:  # its detail quotes a correction
        detail = "The model gave no usable reply."
    return f"Stopped ({stop}). {_literal(detail or '')}".strip()


def _literal(text: str) -> str:
    """Escape Markdown, which clients render. The text may quote a tool or a provider."""
    return _MARKDOWN.sub(r"\\\g<0>", text)


# What its clicks mean


def as_resume(given: Any) -> Any:
    """Turn a click on "Mark as Resolved" into a rejection. Its jump to the end decides nothing."""
    dismissed = isinstance(given, Command) and given.goto in (END, [END]) and not given.resume
    return Command(resume=_DISMISSED) if dismissed else given


def is_edit(given: Any, place: GraphPosition) -> bool:
    """Return whether the input is an edited message, the only kind that a client gives no id."""
    sent = given.get("messages") if place.addressed and isinstance(given, dict) else None
    return isinstance(sent, list) and [isinstance(m, dict) and "id" not in m for m in sent] == [
        True
    ]


async def _replaced(state: State, invocation: Invocation) -> list[BaseMessage]:
    """Return the messages of the task that a client's edit replaces.

    The client loads few checkpoints, so its edit may branch inside that task.
    """
    messages, task = state["messages"], state.get("task")
    requests = [index for index, message in enumerate(messages) if is_request(message)]
    if len(requests) < 2:
        return []
    old, new = requests[-2:]
    current = task["request"] if task else None
    if current == messages[new].id or (current == messages[old].id and state["stop"]):
        return []
    # A task that was cut off for good has no stop either, and stays.
    database, thread = invocation.config.guard.database, invocation.request.thread_id
    replaced = await database.threads.run(tasks.opened_by, database, thread, messages[old].id)
    return [*messages[old:new]] if replaced and replaced.stop else []


async def with_action_ids(
    answer: Any, requests: Sequence[dict[str, Any]], task: Task, run: Run
) -> Any:
    """Add the action's id to each decision given by position. Other answers stay as they are."""
    if answer == _DISMISSED:
        answer = {"decisions": [{"type": "reject"} for _ in requests]}
    clicks = answer.get("decisions") if isinstance(answer, dict) else None
    if not isinstance(clicks, list) or not clicks or not all(map(_is_click, clicks)):
        return answer
    if (delegated := _delegated(requests)) and delegated != task.get("asked"):
        raise UsageError("That decision was for an earlier pause, so nothing was changed.")
    if len(clicks) != len(requests):
        raise UsageError("Send one decision for each action. Nothing was changed.")
    store = run.store
    rows = await store.run(calls.of_task, store.database, store.id, store.thread)
    asked = {row.id: row for row in rows if row.asked and row.task == store.id}
    reserved = {action: row.approvers for action, row in asked.items() if row.approvers}
    decisions = [
        _with_values(click, request["args"]) | {"action_id": request["id"]}
        for click, request in zip(clicks, requests, strict=True)
        if request["id"] not in reserved
    ]
    if not decisions:
        roles = " or ".join(reserved[requests[0]["id"]])
        raise UsageError(f"A second person must decide this, with the role {roles}.")
    if not run.invocation.position.addressed and asked.keys() - {
        request["id"] for request in requests
    }:
        raise UsageError(
            "This decision may be meant for an earlier pause, so nothing was changed. "
            "Send it with the checkpoint of this pause, or with its action_id."
        )
    return answer | {"decisions": decisions}


def _delegated(actions: Sequence[dict[str, Any]]) -> list[str]:
    """Return the ids of sub-agents' actions. They come from a table, and not the checkpoint."""
    return [action["id"] for action in actions if action.get("delegated")]


def _is_click(decision: Any) -> bool:
    return isinstance(decision, dict) and "action_id" not in decision


def _with_values(click: dict[str, Any], shown: dict[str, Any]) -> dict[str, Any]:
    edit = click.get("edited_action")
    if not isinstance(edit, dict) or not isinstance(edit.get("args"), dict):
        return click
    args = {name: _value(value, shown.get(name)) for name, value in edit["args"].items()}
    return click | {"edited_action": edit | {"args": args}}


def _value(edited: Any, shown: Any) -> Any:
    """Undo what a form does to a value: it makes an edited one text, and rounds the others."""
    if isinstance(edited, str) and not isinstance(shown, str):
        with suppress(ValueError, RecursionError):
            if isinstance(parsed := json.loads(edited), list | dict | None):
                return parsed
    old, new = (json.loads(json.dumps(v, default=str), parse_int=float) for v in (shown, edited))
    return shown if old == new else edited
