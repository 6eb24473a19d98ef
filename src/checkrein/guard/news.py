"""Messages that tell a model in the user's own graph of calls that it has no result for.

They are marked as feedback, and as LangChain marks a summary, so nothing takes them for the user's.
"""

from collections.abc import Collection, Sequence
from typing import Any

from langchain_core.messages import BaseMessage, HumanMessage, ToolMessage

from checkrein.guard.calls_made import calls_made
from checkrein.guard.context import CallContext, stored_task
from checkrein.runtime.digests import digest
from checkrein.state import calls
from checkrein.state.actions import as_action
from checkrein.state.calls import CallRow
from checkrein.state.history import FEEDBACK, History, receipt
from checkrein.state.tasks import TaskInfo
from checkrein.state.threads import note_outside
from checkrein.trace.view import as_text, cut

_SHOWN = 1_000  # characters of a value
_SOURCE = "checkrein"


def tell_calls_made(
    context: CallContext, before: Sequence[TaskInfo], history: History
) -> list[BaseMessage]:
    """Return the calls that the program has made in the thread. It uses the database."""
    return [_calls_note(*each) for each in calls_made(before, history, context)]


def tell_ended(
    context: CallContext, history: History, told: Sequence[BaseMessage], but: Collection[str]
) -> list[BaseMessage]:
    """Return what has ended since the last request, and is in no result of `history` or `told`.

    A summary, a sub-agent or a larger graph may have hidden the calls. Those of the tasks in `but`
    are told in another way. It uses the database.
    """
    store, rows = context.store, [row for row in unheard(context) if row.task not in but]
    results = {
        (receipt(each).get("task"), each.tool_call_id, each.name)
        for each in (*history.messages, *told)
        if rows and isinstance(each, ToolMessage)
    }
    ended = [
        row
        for row in rows
        if row.id not in history.actions
        and (row.task, row.call_id, row.via[0][0] if row.via else row.tool) not in results
    ]
    for row in ended:
        if row.result is not None and row.tool in context.config.toolbox.outside:
            note_outside(store.database, store.thread, row.tool)
    name = FEEDBACK + digest([store.id, [row.moved for row in ended]])[:24]
    return (
        [_note("These earlier calls have ended:", [*map(_outcome, ended)], name)] if ended else []
    )


def unheard(context: CallContext, but: str = "") -> list[CallRow]:
    """Return those of `calls.unheard` that this task's model may hear of."""
    own, rows = context.root.task, calls.unheard(context.store.database, context.store.thread, but)
    others = (stored_task(context.config, name) for name in {row.task for row in rows} - {own.id})
    apart = {each.id for each in others if not own.hears_of(each)}
    return [row for row in rows if row.task not in apart]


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
