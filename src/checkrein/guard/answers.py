"""The user's own check of an answer, against what the task has really done."""

from collections.abc import Callable, Mapping
from typing import Any

from checkrein.errors import ToolError
from checkrein.guard.context import CallContext
from checkrein.guard.hooks import ask_hook
from checkrein.guard.news import unheard
from checkrein.runtime.settings import NONE, hook_of
from checkrein.state import calls
from checkrein.state.actions import Action, as_action, is_action
from checkrein.state.budget import Stopped
from checkrein.tools.declaration.context import ToolContext

AnswerCheck = Callable[[Any, list[Action]], Any] | Callable[[Any, list[Action], ToolContext], Any]
ANSWER_CHECK = hook_of("answer", "actions") | NONE
_SECONDS = 60.0  # for one check, which may itself ask a model
_NOT_SHOWN = "Your answer was not shown to the user."


def question_in(tool: str, args: Mapping[str, Any]) -> str | None:
    """Return the model's words in a call of `ask_user`. They are shown as an answer is."""
    return str(args["question"]) if tool == "ask_user" and "question" in args else None


def _actions(context: CallContext) -> list[Action]:
    """Return the task's actions, after those of earlier tasks that it is the first to report."""
    database, thread, task = context.store.database, context.store.thread, context.root.id
    late = [row for row in unheard(context, but=task) if row.task != task]
    own = [row for row in calls.of_task(database, task, thread) if row.task == task]
    return [as_action(row) for row in (*late, *own) if is_action(row)]


async def check_answer(check: AnswerCheck, answer: Any, context: CallContext) -> None:
    """Raise `ToolError` with what the model is to be told, unless the answer passes."""
    actions = await context.store.run(_actions, context)
    try:
        problem = await ask_hook(check, answer, actions, context=context, timeout=_SECONDS)
    except Stopped:
        raise
    except Exception as error:
        await context.report("check_answer", error)
        problem = "It could not be checked."
    if problem is False or (problem and problem is not True):
        raise ToolError("invalid_arguments", f"{_NOT_SHOWN} {problem or 'Give another.'}")
