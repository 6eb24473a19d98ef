"""Commands for whoever looks after a storage."""

import json
import os
import shlex
import warnings
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Annotated, Any

import typer

from checkrein.cli import options as flag
from checkrein.cli.console import note, say, say_json, say_table
from checkrein.errors import ThreadBusy, UsageError
from checkrein.redaction import visible
from checkrein.state.principal import Principal

if TYPE_CHECKING:
    from checkrein.state.actions import Action, Wait
    from checkrein.storage import Storage

Tool = Annotated[str | None, typer.Option(help="Only this tool, and not all work.")]
Tenant = Annotated[str | None, typer.Option(help="Only this tenant's.")]


def _where(location: str | None) -> str:
    """An agent may keep its threads elsewhere, and "nothing found" must not pass for "all well"."""
    return "" if location else " in the default storage (name another with --storage)"


def threads(
    storage: flag.Location = None,
    as_json: flag.AsJson = False,
    user: Annotated[str | None, typer.Option(help="Only this principal's, of --tenant.")] = None,
    tenant: Tenant = None,
    stop: Annotated[str | None, typer.Option(help="Only those with this stop.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="The size of a page.")] = None,
    after: Annotated[
        str | None, typer.Option(metavar="TASK", help="The last task of the page before.")
    ] = None,
    newest_first: Annotated[bool, typer.Option("--newest-first", help="Turn the order.")] = False,
) -> None:
    """List threads, each with the stop of its latest task."""
    opened = flag.open_storage(storage)
    tasks = opened.threads(
        principal=None if user is None else Principal(user, tenant),
        tenant=... if tenant is None else tenant,
        stop=stop,
        limit=limit,
        after=after,
        newest_first=newest_first,
    )
    rows: list[dict[str, object]] = [
        {
            "thread": task.thread_id,
            "stop": task.stop or "unfinished",
            "steps": task.usage.steps,
            "updated": _clock(task.updated),
            "pending": [action.id for action in task.pending],
            "user": task.principal.id,
            "tenant": task.principal.tenant,
            **({"task": task.id, "waiting": [w.id for w in task.waiting]} if as_json else {}),
        }
        for task in tasks
    ]
    such = "such " * any(each is not None for each in (user, tenant, stop, after))
    _list(rows, as_json, f"There are no {such}threads{_where(storage)}.")
    if len(tasks) == limit:
        note(f"For the next page, add: --after {tasks[-1].id}")
    for tool, reason in opened.halts().items():
        note(f"halted: {tool.replace('*', 'all work', 1)} {reason}", "yellow")


def pending(
    tenant: Tenant = None, storage: flag.Location = None, as_json: flag.AsJson = False
) -> None:
    """List the calls that await a decision or a result."""
    opened, whose = flag.open_storage(storage), ... if tenant is None else tenant
    # The arguments are unredacted: nobody can approve what they cannot see.
    rows = [
        _waiting(each, "approval", each.approvers, each.reason)
        for each in opened.pending(tenant=whose)
    ]
    rows += [_waiting(each, "result", [], each.note) for each in opened.waiting(tenant=whose)]
    if as_json or not rows:
        _list(rows, as_json, f"Nothing is pending{_where(storage)}.")
        return
    for row in rows:  # too wide for a table
        say(f"{row.pop('id')} needs {'a result' if row.pop('needs') == 'result' else 'approval'}")
        for name, value in row.items():
            if value not in (None, "", []):
                say(visible(f"  {name:<10}{_cell(value)}".replace("\n", "\\n")))


def _waiting(
    call: "Action | Wait", needs: str, approvers: Sequence[str], why: object
) -> dict[str, object]:
    return {
        "id": call.id,
        "needs": needs,
        "thread": call.thread_id,
        "user": call.principal.id,
        "tenant": call.principal.tenant,
        "roles": sorted(call.principal.roles),
        "approvers": [*approvers],
        "created": call.created and _clock(call.created),
        "expires": call.expires and _clock(call.expires),
        "tool": call.tool,
        "args": call.args,
        "note": why,
    }


def cancel(thread: flag.Thread, storage: flag.Location = None) -> None:
    """Stop a thread's running, waiting or stalled tasks. A started write still finishes."""
    from checkrein.guard import leasing
    from checkrein.runtime.concurrency import run_sync

    opened = flag.open_storage(storage)
    before = _latest_stop(opened, thread)
    run_sync(leasing.cancel(opened._database, thread))
    if not (stop := _latest_stop(opened, thread)):
        raise ThreadBusy(f"The run of thread {thread!r} has not stopped yet. Try again.")
    cancelled = stop == "cancelled" and stop != before
    note(f"Cancelled thread {thread}." if cancelled else f"It had already stopped: {stop}.")


def _latest_stop(storage: "Storage", thread: str) -> str | None:
    return next(task.stop for task in storage.tasks(thread) if task.latest)


def _clock(at: float) -> str:
    return datetime.fromtimestamp(at).astimezone().isoformat(" ", "seconds")


def actions(
    thread: Annotated[str | None, typer.Option(help="List this thread's ledger.")] = None,
    storage: flag.Location = None,
    as_json: flag.AsJson = False,
    status: Annotated[list[str] | None, typer.Option(help="List those with this status.")] = None,
    tenant: Tenant = None,
    limit: Annotated[int | None, typer.Option(min=1, help="The size of a page.")] = None,
    after: Annotated[
        str | None, typer.Option(metavar="ACTION", help="The last action of the page before.")
    ] = None,
) -> None:
    """List the writes whose outcome is unknown. An action's id is its idempotency key."""
    opened = flag.open_storage(storage)
    page: Any = {"tenant": ... if tenant is None else tenant, "limit": limit, "after": after}
    if thread:
        opened.tasks(thread)  # a mistyped id is an error, not an empty list
    wanted: Any = status or None
    found = (
        opened.actions(thread, status=wanted, **page)
        if thread or status
        else opened.unsettled(**page)
    )
    rows = [
        {
            "id": action.id,
            "thread": action.thread_id,
            "user": action.principal.id,
            "tenant": action.principal.tenant,
            "status": action.status,
            "tool": action.tool,
            "args": _masked_args(opened, action),
        }
        for action in found
    ]
    _list(rows, as_json, f"There are no such actions{_where(storage)}.")
    if len(found) == limit:
        note(f"For the next page, add: --after {found[-1].id}")
    if not as_json and (doubtful := [action.id for action in found if action.unsettled]):
        name = doubtful[0] if len(doubtful) == 1 else "ID"
        command = f"checkrein settle {name}{_storage_flag(storage)}"
        note(f"Find out, and say --done or --not-done: {command}")


def _masked_args(opened: "Storage", action: "Action") -> object:
    """Return the arguments as the trace has them, redacted by an agent that knew their fields."""
    [story] = [each for each in opened.trace(action.task_id).actions if each.id == action.id]
    return story.args


def _storage_flag(location: str | None) -> str:
    """Return the flag that names this storage again. An address may hold a password."""
    shown = location if location and os.path.exists(location) else "STORAGE"  # noqa: PTH110
    return f" --storage {shlex.quote(shown)}" if location else ""


def _list(rows: list[dict[str, object]], as_json: bool, nothing: str) -> None:
    if as_json:
        say_json(rows)
    elif rows:
        say_table([name.upper() for name in rows[0]], [[*map(_cell, row.values())] for row in rows])
    else:
        note(nothing)


def _cell(value: object) -> object:
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return " ".join(value)
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else value


def settle(
    action: Annotated[str, typer.Argument(metavar="ACTION", help="An id from `actions`.")],
    done: Annotated[
        bool | None,
        typer.Option("--done/--not-done", help="If it was not done, resuming carries it out."),
    ] = None,
    result: Annotated[str | None, typer.Option(help="What the model is told it returned.")] = None,
    by: Annotated[str | None, typer.Option(help="Who found out; by default, you.")] = None,
    storage: flag.Location = None,
    retry: Annotated[
        bool, typer.Option("--retry/--no-retry", help="--no-retry ends it for good, if not done.")
    ] = True,
) -> None:
    """Say whether a write with an unknown outcome took effect, or correct what you said."""
    if done is None:
        raise UsageError("Say what you found: --done or --not-done.")
    opened = flag.open_storage(storage)
    opened.settle(action, done=done, result=result, by=by or flag.local_user(), retry=retry)
    settled = opened.action(action)
    who = f", of {settled.principal.id}" if settled.principal.id else ""
    found = f"Settled as {'done' if done else 'not done'}"
    note(visible(f"{found}: {settled.tool} in thread {settled.thread_id}{who}."))
    what = "To carry it out" if settled.will_retry else "To tell the user"
    has_deps = any(task.has_deps for task in opened.tasks(settled.thread_id))
    flags = f"--agent FILE.py{' --deps FILE.py' * has_deps}{_storage_flag(storage)}"
    note(f"{what}: checkrein recover {flags}")


def halt(
    tool: Tool = None,
    tenant: Tenant = None,
    reason: Annotated[str, typer.Option(help="Shown with each halted run.")] = "",
    storage: flag.Location = None,
) -> None:
    """Stop every run on this storage before its next call."""
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as doubts:
        flag.open_storage(storage).halt(tool, reason=reason, tenant=tenant or ...)
    for doubt in doubts:
        note(visible(str(doubt.message)), "yellow")
    whose = f" of the tenant {tenant}" if tenant else ""
    note(f"Halted {tool or 'all work'}{whose}{_where(storage)}.")


def unhalt(tool: Tool = None, tenant: Tenant = None, storage: flag.Location = None) -> None:
    """Lift a halt. Halted threads go on with `resume`, and approved actions with `recover`."""
    opened = flag.open_storage(storage)
    opened.unhalt(tool, tenant=tenant or ...)
    still = ", ".join(name.replace("*", "all work", 1) for name in opened.halts())
    note(f"Still halted: {still}." if still else f"Nothing is halted{_where(storage)}.")


def delete(thread: flag.Thread, storage: flag.Location = None) -> None:
    """Erase a thread, with its results, traces and actions."""
    flag.open_storage(storage).delete(thread)
    note(f"Deleted thread {thread}.")


def prune(
    days: Annotated[float, typer.Option(min=0, max=36_500, help="Idle for so many days.")],
    storage: flag.Location = None,
) -> None:
    """Erase old threads, except those with an unfinished task or action."""
    note(f"Deleted {len(flag.open_storage(storage).prune(timedelta(days=days)))} thread(s).")
