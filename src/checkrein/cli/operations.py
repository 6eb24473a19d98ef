"""Commands for whoever looks after a storage."""

import json
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Annotated

import typer

from checkrein.cli import options as flag
from checkrein.cli.console import note, say_json, say_table
from checkrein.errors import UsageError

if TYPE_CHECKING:
    from checkrein.storage import Storage

Tool = Annotated[str | None, typer.Option(help="Only this tool, and not all work.")]


def _where(location: str | None) -> str:
    """An agent may keep its threads elsewhere, and "nothing found" must not pass for "all well"."""
    return "" if location else " in the default storage (name another with --storage)"


def threads(storage: flag.Location = None, as_json: flag.AsJson = False) -> None:
    """List threads, each with the stop of its latest task."""
    opened = flag.open_storage(storage)
    rows: list[dict[str, object]] = [
        {
            "thread": task.thread_id,
            "stop": task.stop or "unfinished",
            "steps": task.usage.steps,
            "updated": datetime.fromtimestamp(task.updated).astimezone().isoformat(" ", "seconds"),
            "pending": [action.id for action in task.pending],
        }
        for task in opened.threads()
    ]
    _list(rows, as_json, f"There are no threads{_where(storage)}.")
    for tool, reason in opened.halts().items():
        note(f"halted: {'all work' if tool == '*' else tool} {reason}", "yellow")


def actions(
    thread: Annotated[str | None, typer.Option(help="List every write of this thread.")] = None,
    storage: flag.Location = None,
    as_json: flag.AsJson = False,
) -> None:
    """List the writes whose outcome is unknown. An action's id is its idempotency key."""
    opened = flag.open_storage(storage)
    if thread:
        opened.tasks(thread)  # a mistyped id is an error, not an empty list
    rows = [
        {
            "id": action.id,
            "thread": action.thread_id,
            "status": action.status,
            "tool": action.tool,
            "args": _recorded_args(opened, action.task_id, action.step, action.id, action.tool),
        }
        for action in (opened.actions(thread) if thread else opened.unsettled())
    ]
    _list(rows, as_json, f"There are no such actions{_where(storage)}.")


def _recorded_args(opened: "Storage", task: str, step: int, action: str, tool: str) -> object:
    """From the trace, which was redacted by an agent that knew its sensitive fields."""
    records = [record for record in opened.trace(task) if record.step == step]
    for record in reversed(records):
        if record.data.get("action") == action and "args" in record.data:
            return record.data["args"]
    # The process died during the call, so only the request is on record.
    replies = [record.data["calls"] for record in records if "calls" in record.data]
    asked = [call["args"] for calls in replies[-1:] for call in calls if call["tool"] == tool]
    return asked[0] if len(asked) == 1 else {"one_of": asked}


def _list(rows: list[dict[str, object]], as_json: bool, nothing: str) -> None:
    if as_json:
        say_json(rows)
    elif rows:
        say_table([name.upper() for name in rows[0]], [[*map(_cell, row.values())] for row in rows])
    else:
        note(nothing)


def _cell(value: object) -> object:
    if isinstance(value, list):
        return " ".join(value)
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else value


def settle(
    action: Annotated[str, typer.Argument(metavar="ACTION", help="An id from `actions`.")],
    done: Annotated[
        bool | None,
        typer.Option("--done/--not-done", help="If it was not done, resuming carries it out."),
    ] = None,
    result: Annotated[str | None, typer.Option(help="What the model is told it returned.")] = None,
    by: Annotated[str | None, typer.Option(help="Who found out; by default, you.")] = None,
    storage: flag.Location = None,
) -> None:
    """Say whether a write with an unknown outcome took effect."""
    if done is None:
        raise UsageError("Say what you found: --done or --not-done.")
    flag.open_storage(storage).settle(action, done=done, result=result, by=by or flag.local_user())
    note(f"Settled as {'done' if done else 'not done'}. Its thread can now be resumed.")


def halt(
    tool: Tool = None,
    reason: Annotated[str, typer.Option(help="Shown with each halted run.")] = "",
    storage: flag.Location = None,
) -> None:
    """Stop every run on this storage before its next call."""
    flag.open_storage(storage).halt(tool, reason=reason)
    note(f"Halted {tool or 'all work'}{_where(storage)}.")


def unhalt(tool: Tool = None, storage: flag.Location = None) -> None:
    """Lift a halt. Halted threads go on when they are resumed."""
    opened = flag.open_storage(storage)
    opened.unhalt(tool)
    still = ", ".join("all work" if name == "*" else name for name in opened.halts())
    note(f"Still halted: {still}." if still else f"Nothing is halted{_where(storage)}.")


def delete(thread: flag.Thread, storage: flag.Location = None) -> None:
    """Erase a thread, with its results, traces and actions."""
    flag.open_storage(storage).delete(thread)
    note(f"Deleted thread {thread}.")


def prune(
    days: Annotated[float, typer.Option(min=0, max=36_500, help="Idle for so many days.")],
    storage: flag.Location = None,
) -> None:
    """Erase old threads, except those with a pending or unsettled action."""
    note(f"Deleted {len(flag.open_storage(storage).prune(timedelta(days=days)))} thread(s).")
