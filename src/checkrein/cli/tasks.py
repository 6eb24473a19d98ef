"""Commands that run an agent."""

import base64
import json
import mimetypes
import secrets
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from checkrein.cli import options as flag
from checkrein.cli.console import errors_logged, note, output_diverted, say_json, say_table
from checkrein.cli.keyboard import message
from checkrein.errors import ThreadBusy, ToolError, UsageError
from checkrein.state.principal import Principal

if TYPE_CHECKING:
    from checkrein.cli.watcher import Watcher
    from checkrein.result import Result

ThreadFlag = Annotated[str | None, typer.Option("--thread", help="Start or continue this thread.")]
AttachFlag = Annotated[
    list[Path] | None, typer.Option(metavar="FILE", help="Send an image, a PDF or a text file too.")
]
Instructions = Annotated[str | None, typer.Option(help="Added to the agent's, for each new task.")]
_CHAT_HELP = "/resume goes on with a stopped task, and /exit leaves."


@flag.with_flags
def run(
    context: typer.Context,
    flags: flag.TaskFlags,
    task: Annotated[str, typer.Argument(metavar="TASK", help="What to do, in words.")],
    thread: ThreadFlag = None,
    attach: AttachFlag = None,
    as_json: flag.AsJson = False,
    instructions: Instructions = None,
) -> None:
    """Run one task, and show each step as it happens."""
    if not task.strip():
        raise UsageError("The task is empty. Say in words what the agent should do.")
    files = [*map(_attachment, attach or ())]
    with output_diverted(as_json):
        result = _watcher(context, flags, thread).run([task, *files], instructions)
    _exit_with(result, as_json)


@flag.with_flags
def resume(
    context: typer.Context,
    flags: flag.TaskFlags,
    thread: flag.Thread,
    approve: Annotated[list[str] | None, typer.Option(metavar="ID", help="An action.")] = None,
    reject: Annotated[
        list[str] | None, typer.Option(metavar="ID[=REASON]", help="An action, and why not.")
    ] = None,
    edit: Annotated[
        list[str] | None, typer.Option(metavar="ID=JSON", help="Approve with these arguments.")
    ] = None,
    approver: Annotated[str | None, typer.Option(help="Who decided; by default, you.")] = None,
    as_json: flag.AsJson = False,
    approver_role: Annotated[
        list[str] | None, typer.Option(help="A role of the approver, who is of --tenant.")
    ] = None,
    result: Annotated[
        list[str] | None, typer.Option(metavar="ID=TEXT", help="A waiting call's result or answer.")
    ] = None,
    result_json: Annotated[
        list[str] | None, typer.Option(metavar="ID=JSON", help="The same, as a JSON value.")
    ] = None,
    failed: Annotated[
        list[str] | None,
        typer.Option(metavar="ID=REASON", help="A waiting call failed, and changed nothing."),
    ] = None,
) -> None:
    """Go on after a pause, a crash or Ctrl-C. Give the flags that the run had."""
    flag.require_storage(flags.storage)
    results: dict[str, Any] = {
        **dict(_pair("--result", item) for item in result or ()),
        **dict(_json_pair("--result-json", item) for item in result_json or ()),
        **{
            call: ToolError("rejected", why)
            for call, why in map(partial(_pair, "--failed"), failed or ())
        },
    }
    name = approver or flag.local_user()
    with output_diverted(as_json):
        ended = _watcher(context, flags, thread).resume(
            approve=approve or (),
            reject={item.partition("=")[0]: item.partition("=")[2] for item in reject or ()},
            edit=dict(_json_pair("--edit", item) for item in edit or ()),
            approver=Principal(name or "", flags.tenant, approver_role) if approver_role else name,
            **({"results": results} if results else {}),
        )
    _exit_with(ended, as_json)


@flag.with_flags
def decide(
    flags: flag.AgentFlags,
    action: Annotated[str, typer.Argument(metavar="ACTION", help="An id from `pending`.")],
    approve: Annotated[
        bool | None, typer.Option("--approve/--reject", help="If approved, it is carried out.")
    ] = None,
    reason: Annotated[str, typer.Option(help="It is stored with the action.")] = "",
    approver: Annotated[str | None, typer.Option(help="Who decided; by default, you.")] = None,
    approver_role: Annotated[
        list[str] | None, typer.Option(help="A role of the approver, in the action's tenant.")
    ] = None,
    as_json: flag.AsJson = False,
) -> None:
    """Approve or reject one action, with no model. The thread may be busy."""
    from checkrein.cli.agents import build_agent, check_flags, import_deps

    if approve is None:
        raise UsageError("Say what you have decided: --approve or --reject.")
    flag.require_storage(flags.storage)
    with output_diverted(as_json):
        agent, name = build_agent(flags), approver or flag.local_user()
        asked, deps_for = agent.storage.action(action), import_deps(flags.deps)
        check_flags(agent, asked.thread_id, flags)
        who = (
            Principal(name or "", asked.principal.tenant, approver_role) if approver_role else name
        )
        roles = agent.decision_terms(asked).approvers
        if asked.status == "pending" and roles and not approver_role:
            raise UsageError(
                f"Action {asked.id} needs a second person, so nothing was changed. "
                f"Add: --approver NAME --approver-role {min(roles)}"
            )
        deps = deps_for and deps_for(asked.principal)
        now = agent.decide(action, approve=approve, approver=who, reason=reason, deps=deps)
    if as_json:
        say_json(
            {name: getattr(now, name) for name in ("id", "tool", "status", "reason", "result")}
        )
    else:
        note(f"Action {now.id} is {now.status}. {now.reason or ''}".strip())
    raise typer.Exit(0 if now.status in ("done", "rejected", "approved", "started") else 1)


@flag.with_flags
def recover(flags: flag.AgentFlags, as_json: flag.AsJson = False) -> None:
    """Carry out an agent's approved actions, and go on with each task that nothing holds up."""
    from checkrein.cli.agents import build_agent, check_flags, import_deps
    from checkrein.cli.watcher import as_json as described
    from checkrein.guard.recovery import unfinished

    if not flags.agent:
        raise UsageError("Name the agent whose tasks are to go on: --agent FILE.py:NAME.")
    flag.require_storage(flags.storage)
    with output_diverted(as_json):
        agent = build_agent(flags)
        for task in unfinished(agent._runner):
            check_flags(agent, task.thread_id, flags)
        with errors_logged() as failures:
            results = agent.recover(deps_for=import_deps(flags.deps))
    if as_json:
        say_json([*map(described, results)])
    elif results:
        say_table(["THREAD", "STOP"], [[each.thread_id, each.stop] for each in results])
    else:
        note("No task was recovered.")
    stalled = agent.storage.stalled(idle_for=0, limit=1000)
    if left := [task for task in stalled if task.agent != agent._config.guard.name]:
        whose = f"the agent {left[0].agent!r}" if left[0].agent else "an agent with no name"
        note(
            f"Other agents' tasks were left, such as that of {whose} in {left[0].thread_id!r}. "
            "If this agent was renamed, go on with each such thread by `checkrein resume`."
        )
    raise typer.Exit(1 if failures or any(each.stop != "answered" for each in results) else 0)


@flag.with_flags
def chat(
    context: typer.Context,
    flags: flag.TaskFlags,
    thread: ThreadFlag = None,
    instructions: Instructions = None,
) -> None:
    """Hold a conversation. Ctrl-C stops a task; Ctrl-D or /exit ends the chat."""
    watcher = _watcher(context, flags, thread)
    note(f"Thread {watcher.thread}. {_CHAT_HELP}")
    while (line := message("> ", "/exit")) != "/exit":
        try:
            if line == "/resume":
                watcher.resume()
            elif line[:1] == "/" and line[1:].isalpha():
                note(_CHAT_HELP)
            elif line:
                watcher.run(line, instructions)
        except (UsageError, ThreadBusy) as error:
            note(f"error: {error}", "red")
        except KeyboardInterrupt:
            continue


def _watcher(context: typer.Context, flags: flag.TaskFlags, thread: str | None) -> "Watcher":
    from checkrein.cli.watcher import Watcher

    return Watcher(context, flags, thread or secrets.token_hex(6))


def _attachment(path: Path) -> dict[str, Any]:
    from checkrein.runtime.media import MAX_BYTES

    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"Cannot take {path}: it is over {MAX_BYTES // 10**6} MB.")
    # A name can only say that it is text. Any other type is told by the bytes.
    named = mimetypes.guess_type(path.name)[0] or ""
    mime = named if named.startswith("text/") else ""
    encoded = base64.b64encode(data).decode()
    return {"type": "file", "base64": encoded, "mime_type": mime, "filename": path.name}


def _pair(option: str, item: str) -> tuple[str, str]:
    name, sign, value = item.partition("=")
    if not sign:
        raise UsageError(f"{option} takes an id, then =, then the value.")
    return name, value


def _json_pair(option: str, item: str) -> tuple[str, Any]:
    name, value = _pair(option, item)
    try:
        return name, json.loads(value)
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f'{option} takes ID=\'{{"name": "value"}}\'; this is no JSON: {error}.'
        ) from None


def _exit_with(result: "Result[Any]", as_json: bool) -> None:
    from checkrein.cli.watcher import as_json as described

    if as_json:
        say_json(described(result))
    raise typer.Exit(0 if result.stop == "answered" else 1)
