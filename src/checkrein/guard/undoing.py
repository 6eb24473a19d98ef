"""What it takes to reverse a task's writes.

The reversals are the calls of one reply, newest write first. So they run in order, each once, and
none runs after one that has failed or is in doubt.
"""

import inspect
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import replace
from itertools import count, takewhile
from typing import Any

from checkrein.errors import ToolError
from checkrein.guard.config import GuardConfig
from checkrein.runtime.settings import takes
from checkrein.state import calls, tasks
from checkrein.state.actions import Action, as_action, status_of
from checkrein.state.budget import Budget, Stop
from checkrein.state.calls import COUNTED, UNDO, CallRow
from checkrein.state.database import Database
from checkrein.state.journal import Draft
from checkrein.state.principal import Principal
from checkrein.state.tasks import TaskInfo
from checkrein.tools.declaration.context import ToolContext
from checkrein.tools.declaration.contract import Contract


def for_action(undo: Contract, config: GuardConfig) -> Contract:
    """Return an undo's contract with a function that hands the stored action to the user's."""

    def function(values: dict[str, Any], context: ToolContext) -> Any:
        [row] = calls.get_many(config.database, [values["action"]])
        given: list[Any] = [replace(as_action(row), args=_typed_args(row, config)), context]
        result = undo.function(*given[: 1 if takes(undo.function, 1) else 2])
        return awaited(result) if inspect.isawaitable(result) else _unless_false(result)

    async def awaited(result: Awaitable[Any]) -> Any:
        return _unless_false(await result)

    return replace(undo, function=function)


def _typed_args(row: CallRow, config: GuardConfig) -> dict[str, Any]:
    """Return a write's values as its tool got them, or as JSON if it would now get others."""
    given = row.verdict and (row.verdict.get("values") or row.verdict["args"])
    with suppress(ToolError):
        if contract := config.toolbox.contracts_via(row.via).get(row.tool):
            values = contract.arguments.validate(row.tool, given or row.args)
            if values.shown == row.args:
                return values.for_tool()
    return row.args


def _unless_false(result: Any) -> Any:
    """No model reads an undo's result, so nothing else would notice that it has said no."""
    if result is False:
        raise ToolError("rejected", "The undo returned False.")
    return result


def order(task: TaskInfo, by: Principal | None) -> list[Draft]:
    """Return the record of who asks for a task's undo, unless that is its own user."""
    if not by or by.key == task.principal.key:
        return []
    data = {"decision": "undo", "task": task.id, "by": by.id, "tenant": by.tenant}
    return [Draft(0, "order", data, key="order")]


def next_task(database: Database, task: TaskInfo) -> tuple[str, TaskInfo | None]:
    """Return the name of the task that undoes this one, and that task if it is under way."""
    for number in count():
        found = tasks.opened_by(database, task.thread_id, name := f"{UNDO}{task.id}:{number}")
        if not found or not found.is_finished:
            break
    return name, found


def plan(config: GuardConfig, task: TaskInfo) -> tuple[dict[str, Any], Budget] | None:
    """Return the calls that reverse the task's done writes, as far as the first in doubt."""
    contracts = config.toolbox.contracts
    certain = takewhile(lambda row: not row.in_doubt, _writes(config.database, task))
    rows = [row for row in certain if row.status == "done" and _tool(row) in contracts]
    if not rows:
        return None
    made = [
        {
            "tool": _tool(row),
            "args": {"action": row.id, "args": row.args, "had_second_person": _had_second(row)},
        }
        for row in rows
    ]
    tools = [contracts[_tool(row)] for row in rows]
    budget = Budget(
        calls=len(rows),
        attempts=sum(2 * each.attempts for each in tools),  # with room for a settlement
        seconds=config.budget.seconds + sum(each.timeout for each in tools),
    )
    return {"tool": "undo", "args": {"task": task.id}, "calls": made}, budget


def report(config: GuardConfig, task: TaskInfo) -> list[Action]:
    """Return the task's writes, newest first. One that is still `done` says why."""
    rows, actions = calls.of_thread(config.database, task.thread_id), []
    undos = {row.undoes: row for row in rows}
    for row in _writes(config.database, task):
        if row.status != "done":
            actions.append(as_action(row))
            continue
        if undo := undos.get(row.id):
            why = f"Its undo, action {undo.id}, is {status_of(undo)}. {undo.reason or ''}".strip()
        elif _tool(row) not in config.toolbox.contracts:
            why = f"{row.tool} has no undo."
        else:
            why = _why_not_begun(config.database, task)
        actions.append(replace(as_action(row), reason=why))
    return actions


def _why_not_begun(database: Database, task: TaskInfo) -> str:
    own = f"{UNDO}{task.id}:"
    tried = [
        each for each in tasks.of_thread(database, task.thread_id) if each.opening.startswith(own)
    ]
    if tried and tried[-1].stop == Stop.halted:
        return "Its undo waits, and runs when the halt is lifted."
    detail = tried[-1].ending.get("detail") if tried else None
    return f"Its undo has not run. {detail or 'A later write is in doubt.'}"


def _writes(database: Database, task: TaskInfo) -> list[CallRow]:
    rows = calls.of_task(database, task.id, task.thread_id)
    own = [r for r in rows if r.task == task.id and r.effect == "write" and r.status in COUNTED]
    return sorted(own, key=lambda row: row.started or 0, reverse=True)


def _tool(row: CallRow) -> str:
    return UNDO + ":".join([*(tool for tool, _ in row.via), row.tool])


def _had_second(row: CallRow) -> bool:
    return bool(row.asked and row.approvers)
