"""Messages that tell a `create_agent` model of calls for which its thread has no result to update.

They are marked as LangChain marks a summary, so nothing takes them for the user's words.
"""

from collections.abc import Sequence
from typing import Any

from langchain_core.messages import BaseMessage, HumanMessage

from checkrein.guard.calls_made import calls_made
from checkrein.guard.context import CallContext
from checkrein.runtime.digests import digest
from checkrein.state import calls
from checkrein.state.actions import as_action, is_action
from checkrein.state.calls import CallRow
from checkrein.state.history import History, receipt
from checkrein.state.tasks import TaskInfo
from checkrein.trace.view import as_text, cut

_SHOWN = 1_000  # characters of a value


def read_news(
    context: CallContext, before: Sequence[TaskInfo], history: History, watched: Sequence[str]
) -> tuple[list[BaseMessage], list[str]]:
    """Return the news for a new request, and the actions to watch until the next one.

    `watched` were open at the last request. A summary or a sub-agent may hide their calls.
    """
    database, thread = context.store.database, context.store.thread
    news = [_calls_note(*each) for each in calls_made(before, history, context)]
    in_view = {v for m in history.provisional.values() for v in receipt(m).values() if v in watched}
    rows = calls.get_many(database, [each for each in watched if each not in in_view])
    if ended := [row for row in rows if row.status not in calls.OPEN]:
        name = digest([context.store.id, "news"])[:24]
        news.append(_note("These earlier calls have ended:", [*map(_outcome, ended)], name))
    still = calls.open_in(database, thread) if before or watched else []
    return news, [row.id for row in still if is_action(row)]


def _calls_note(request: BaseMessage, asking: Any, *results: BaseMessage) -> BaseMessage:
    """Return the program's calls as one message, since the app's model is not sent their tools."""
    lines = [
        f"{call['name']} {as_text(call['args'])} gave {result.text}"
        for call, result in zip(asking.tool_calls, results, strict=False)
    ]
    return _note("The program, and not the user, has made these calls:", lines, request.id)


def _outcome(row: CallRow) -> str:
    action = as_action(row)
    said = as_text(action.result) if action.status == "done" else action.reason or ""
    return f"{row.tool} {cut(as_text(row.args), _SHOWN)} is {action.status}. {cut(said, _SHOWN)}"


def _note(heading: str, lines: Sequence[str], name: str | None) -> BaseMessage:
    marks = {"lc_source": "checkrein"}
    return HumanMessage("\n".join([heading, *lines]), id=name, additional_kwargs=marks)
