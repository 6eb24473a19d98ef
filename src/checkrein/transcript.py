"""A thread as a person should see it: as messages, or as the events that made them."""

import json
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage

from checkrein.events import CallEvent, Event, ResultEvent, TextEvent
from checkrein.state.budget import Stop
from checkrein.state.database import Database
from checkrein.state.history import STOPPED_HERE, is_request, is_said_by_user, receipt
from checkrein.tools.control import FINAL_ANSWER


def conversation(
    messages: Sequence[BaseMessage], database: Database, thread: str
) -> list[BaseMessage]:
    """What the user and the model said to each other, without the replies that were refused."""
    query = "SELECT opening FROM rein_tasks WHERE thread = ? AND stop = ?"
    failed = [name for (name,) in database.rows(query, (thread, Stop.invalid_reply.value))]
    return [*_visible(messages, failed)]


def _visible(messages: Sequence[BaseMessage], failed: Collection[str]) -> Iterator[BaseMessage]:
    request = None
    for message, after in pairwise([*messages, None]):
        if message and is_request(message):
            request = message.id
            if is_said_by_user(message):
                yield HumanMessage(message.content, id=message.id)
        elif isinstance(message, AIMessage) and not _was_sent_back(after):
            refused = request in failed and not message.tool_calls
            if not refused and (text := _said(message, after)):
                yield AIMessage(text, id=message.id)


def _was_sent_back(after: BaseMessage | None) -> bool:
    return isinstance(after, HumanMessage) and not is_request(after)


def _said(reply: AIMessage, after: BaseMessage | None) -> str:
    if isinstance(after, ToolMessage) and (after.name, after.status) == (FINAL_ANSWER, "success"):
        return json.dumps(reply.tool_calls[0]["args"], ensure_ascii=False)
    return reply.text.removesuffix(STOPPED_HERE)


def task_events(messages: Sequence[BaseMessage]) -> Iterator[Event]:
    """Of the newest task. Each reply's text comes as one piece."""
    first = max((i for i, message in enumerate(messages) if is_request(message)), default=0)
    step = 0
    for before, message in pairwise(messages[first:]):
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
