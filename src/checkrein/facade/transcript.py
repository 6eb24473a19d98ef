"""A thread as a person should see it: as messages, or as the events that made them."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage

from checkrein.events import CallEvent, Event, ResultEvent, TextEvent
from checkrein.runs.opening import stopped_reply
from checkrein.runtime.media import references
from checkrein.state.attachments import with_bodies
from checkrein.state.budget import Stop
from checkrein.state.database import Database
from checkrein.state.history import (
    STOPPED_HERE,
    is_request,
    is_said_by_user,
    receipt,
    without_notices,
)
from checkrein.state.schema import State
from checkrein.state.waits import Wait, find_waits
from checkrein.tools.declaration.control import FINAL_ANSWER
from checkrein.trace.view import as_text

Questions = dict[str, list[Wait]]


def conversation(state: State, database: Database, thread: str) -> list[BaseMessage]:
    """What the user and the model said to each other, without the replies that were refused."""
    query = "SELECT opening, id, stop FROM rein_tasks WHERE thread = ?"
    tasks = {opening: rest for opening, *rest in database.rows(query, (thread,))}
    questions = _questions(database, thread)
    messages, said = without_notices(state["messages"]), list[BaseMessage]()
    if reply := stopped_reply(state, database):  # it joins the messages with the next request
        newest = messages[-1]
        has_come = is_request(newest) and newest.id != state["task"]["request"]
        messages.insert(-1 if has_come else len(messages), reply)
    task = stop = None
    for message, after in pairwise([*messages, None]):
        assert message
        if is_request(message):
            task, stop = tasks.get(message.id, (None, None))
        for each in _visible(message, after, stop == Stop.invalid_reply, questions):
            each.response_metadata["task_id"] = task
            each.content = with_bodies(database, thread, each.content)
            said.append(each)
    return said


def _questions(database: Database, thread: str) -> Questions:
    """By call id. A call to a sub-agent can have several."""
    questions = Questions()
    for wait in find_waits(database, "w.thread = ? AND w.kind = 'result'", thread):
        if wait.verdict and wait.is_question:
            questions.setdefault(wait.verdict["id"], []).append(wait)
    return questions


def _visible(
    message: BaseMessage, after: BaseMessage | None, failed: bool, questions: Questions
) -> Iterator[BaseMessage]:
    if is_said_by_user(message):
        yield HumanMessage(message.content, id=message.id)
    if not isinstance(message, AIMessage) or _was_sent_back(after):
        return
    if (message.tool_calls or not failed) and (text := _said(message, after)):
        yield AIMessage(text, id=message.id)
    for call in message.tool_calls:
        for wait in questions.get(str(call["id"]), ()):
            yield AIMessage(wait.note, id=f"{wait.id}:question")
            if wait.outcome and "data" in wait.outcome:
                yield HumanMessage(_as_content(wait.outcome["data"]), id=f"{wait.id}:answer")


def _as_content(answer: Any) -> Any:
    if not references(answer):
        return as_text(answer)
    parts = answer if isinstance(answer, list) else [answer]
    return [p if isinstance(p, dict) and "type" in p else as_text(p) for p in parts]


def _was_sent_back(after: BaseMessage | None) -> bool:
    return isinstance(after, HumanMessage) and not is_request(after)


def _said(reply: AIMessage, after: BaseMessage | None) -> str:
    if isinstance(after, ToolMessage) and (after.name, after.status) == (FINAL_ANSWER, "success"):
        return as_text(reply.tool_calls[0]["args"])
    return reply.text.removesuffix(STOPPED_HERE)


def task_events(messages: Sequence[BaseMessage]) -> Iterator[Event]:
    """Of the newest task. Each reply's text comes as one piece."""
    first = max((i for i, message in enumerate(messages) if is_request(message)), default=0)
    step = 0
    for before, message in pairwise(without_notices(messages[first:])):
        if isinstance(message, AIMessage):
            step += not (message.id or "").endswith(":given")
            if message.text:
                yield TextEvent(step, message.text)
            for call in message.tool_calls:
                yield CallEvent(step, str(call["id"]), call["name"], call["args"])
        elif isinstance(message, ToolMessage):
            if "waiting" not in (facts := receipt(message)):
                named = (message.tool_call_id, message.name or "")
                yield ResultEvent(step, *named, message.text, facts.get("error"))
        elif isinstance(before, AIMessage):
            yield TextEvent(step, "", retract=True)
        else:
            step += 1  # a reply that could not be read is not among the messages
