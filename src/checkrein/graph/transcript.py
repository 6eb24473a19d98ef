"""A thread as a person should see it: as messages, or as the events that made them."""

from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage

from checkrein.events import CallEvent, Event, ResultEvent, TextEvent
from checkrein.graph.begin import stopped_reply
from checkrein.guard.config import GuardConfig
from checkrein.guard.risks import outside_source
from checkrein.runtime.media import references
from checkrein.state import calls, tasks
from checkrein.state.attachments import with_bodies
from checkrein.state.budget import Stop
from checkrein.state.calls import CallRow
from checkrein.state.database import Database
from checkrein.state.history import (
    GIVEN,
    OUT_OF_TIME,
    OUTSIDE,
    STOPPED_HERE,
    History,
    is_request,
    is_said_by_user,
    receipt,
    without_notices,
)
from checkrein.state.schema import State
from checkrein.state.threads import lock_thread
from checkrein.tools.declaration.control import FINAL_ANSWER
from checkrein.trace.view import as_text

Questions = dict[str, list[CallRow]]


def conversation(state: State, config: GuardConfig, thread: str) -> list[BaseMessage]:
    """What the user and the model said to each other, without the replies that were refused."""
    database, history = config.database, History()
    history.extend(state["messages"])
    source = outside_source(history, config.toolbox) or lock_thread(database, thread).outside or ""
    stored = {
        name: each for each in tasks.of_thread(database, thread) for name in (each.opening, each.id)
    }
    questions = _questions(database, thread)
    messages, said = without_notices(state["messages"]), list[BaseMessage]()
    if reply := stopped_reply(state, database):  # it joins the messages with the next request
        messages.append(reply)
    task = None
    for message, after in pairwise([*messages, None]):
        assert message
        if is_request(message):
            task = stored.get(_continued(message).get("task", str(message.id)))
        failed = bool(task and task.stop == Stop.invalid_reply)
        for each in _visible(message, after, failed, questions, config.toolbox.outside):
            each.response_metadata["task_id"] = task and task.id
            each.response_metadata |= {OUTSIDE: source} if each.type == "ai" else {}
            each.content = with_bodies(database, thread, each.content)
            said.append(each)
    return said


def _questions(database: Database, thread: str) -> Questions:
    """Return the thread's questions by call id. A call to a sub-agent can have several."""
    questions = Questions()
    for row in calls.of_thread(database, thread):
        if row.later == "question" and isinstance(row.note, str):
            questions.setdefault(row.call_id, []).append(row)
    return questions


def _continued(request: BaseMessage) -> dict[str, Any]:
    """Return the task and step with which a request goes on, if the program wrote it for that."""
    given = request.additional_kwargs.get(GIVEN)
    return given if isinstance(given, dict) else {}


def _visible(
    message: BaseMessage,
    after: BaseMessage | None,
    failed: bool,
    questions: Questions,
    outside: Collection[str],
) -> Iterator[BaseMessage]:
    if is_said_by_user(message):
        yield HumanMessage(message.content, id=message.id)
    if not isinstance(message, AIMessage) or _was_sent_back(after):
        return
    if (text := _said(message, after)) and (message.tool_calls or not failed):
        yield AIMessage(text, id=message.id)
    for call in message.tool_calls:
        for row in questions.get(str(call["id"]), ()):
            if not text.rstrip().endswith(row.note.strip()):  # a model may write it out as well
                yield AIMessage(row.note, id=f"{row.id}:question")
            if row.status == "done":
                answer = HumanMessage(_as_content(row.result), id=f"{row.id}:answer")
                answer.additional_kwargs = {GIVEN: {}} if row.tool in outside else {}
                yield answer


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
    return reply.text.removesuffix(STOPPED_HERE).removesuffix(OUT_OF_TIME)


def task_events(messages: Sequence[BaseMessage]) -> Iterator[Event]:
    """Yield the events of the newest task. Each reply's text comes as one piece."""
    first = max((i for i, message in enumerate(messages) if is_request(message)), default=0)
    step = _continued(messages[first]).get("step", 0) if messages else 0
    for before, message in pairwise(without_notices(messages[first:])):
        if isinstance(message, AIMessage):
            step += not (message.id or "").endswith(":given")
            if message.text:
                yield TextEvent(step, message.text)
            for call in message.tool_calls:
                yield CallEvent(step, str(call["id"]), call["name"], call["args"])
        elif isinstance(message, ToolMessage):
            if "waiting" not in (facts := receipt(message)) or facts.get("error") != "pending":
                named = (message.tool_call_id, message.name or "")
                yield ResultEvent(step, *named, message.text, facts.get("error"))
        elif isinstance(before, AIMessage):
            yield TextEvent(step, "", retract=True)
        else:
            step += 1  # a reply that could not be read is not among the messages
