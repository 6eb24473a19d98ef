"""Messages that tell a `create_agent` model of calls for which its thread has no result to update.

They are marked as LangChain marks a summary, so nothing takes them for the user's words.
"""

from collections.abc import Sequence
from typing import Any

from langchain_core.messages import BaseMessage, HumanMessage, ToolMessage

from checkrein.guard.calls_made import calls_made
from checkrein.guard.context import CallContext
from checkrein.runtime.digests import digest
from checkrein.state import calls
from checkrein.state.actions import as_action
from checkrein.state.calls import CallRow
from checkrein.state.history import History, receipt
from checkrein.state.tasks import TaskInfo
from checkrein.state.threads import note_outside
from checkrein.trace.view import as_text, cut

_SHOWN = 1_000  # characters of a value
_SOURCE = "checkrein"


def read_news(
    context: CallContext,
    before: Sequence[TaskInfo],
    history: History,
    told: Sequence[ToolMessage],
    *,
    is_nested: bool,
) -> list[BaseMessage]:
    """Return what has happened since the last request, and is in no result of `history` or `told`.

    A summary, a sub-agent or a larger graph may have hidden the calls.
    """
    store = context.store
    news = [_calls_note(*each) for each in calls_made(before, history, context)]
    elsewhere = {task.id for task in before if task.host == "call" and task.unsaved is not None}
    if is_nested and not store.task.stop:
        elsewhere.add(store.id)  # another branch may be at work on it
    results = history.results | {(receipt(each).get("task"), each.tool_call_id) for each in told}
    ended = [
        row
        for row in calls.unheard(store.database, store.thread, store.id)
        if row.task not in elsewhere
        if row.id not in history.actions and (row.task, row.call_id) not in results
    ]
    for row in ended:
        if row.result is not None and row.tool in context.config.toolbox.outside:
            note_outside(store.database, store.thread, row.tool)
    if ended:
        name = digest([store.id, [row.moved for row in ended]])[:24]
        news.append(_note("These earlier calls have ended:", [*map(_outcome, ended)], name))
    return news


def is_news(message: BaseMessage) -> bool:
    return message.additional_kwargs.get("lc_source") == _SOURCE


def _calls_note(request: BaseMessage, asking: Any, *results: BaseMessage) -> BaseMessage:
    """Return the program's calls as one message, since the app's model is not sent their tools."""
    lines = [
        f"{call['name']} {as_text(call['args'])} gave {result.text}"
        for call, result in zip(asking.tool_calls, results, strict=False)
    ]
    return _note("The program, and not the user, has made these calls:", lines, request.id)


def _outcome(row: CallRow) -> str:
    action = as_action(row)
    said = action.reason or "" if action.result is None else as_text(action.result)
    return f"{row.tool} {cut(as_text(row.args), _SHOWN)} is {action.status}. {cut(said, _SHOWN)}"


def _note(heading: str, lines: Sequence[str], name: str | None) -> BaseMessage:
    marks = {"lc_source": _SOURCE}
    return HumanMessage("\n".join([heading, *lines]), id=name, additional_kwargs=marks)
