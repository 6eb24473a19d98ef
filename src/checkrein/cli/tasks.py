"""Commands that run an agent."""

import json
import secrets
from typing import TYPE_CHECKING, Annotated, Any

import typer

from checkrein.cli import options as flag
from checkrein.cli.console import note, output_diverted, prompt, say_json
from checkrein.errors import ThreadBusy, UsageError

if TYPE_CHECKING:
    from checkrein.result import Result

ThreadFlag = Annotated[str | None, typer.Option("--thread", help="Start or continue this thread.")]
_CHAT_HELP = "/resume goes on with a stopped task, and /exit leaves."


def run(
    context: typer.Context,
    task: Annotated[str, typer.Argument(metavar="TASK", help="What to do, in words.")],
    docs: flag.Docs = None,
    agent: flag.AgentRef = None,
    model: flag.Model = None,
    thread: ThreadFlag = None,
    storage: flag.Location = None,
    writes: flag.Writes = None,
    mcp: flag.Mcp = None,
    trust_mcp: flag.TrustMcp = False,
    user: flag.User = None,
    tenant: flag.Tenant = None,
    role: flag.Roles = None,
    as_json: flag.AsJson = False,
) -> None:
    """Run one task, and show each step as it happens."""
    if not task.strip():
        raise UsageError("The task is empty. Say in words what the agent should do.")
    from checkrein.cli.agents import build_agent, principal_from
    from checkrein.cli.watcher import Watcher

    thread, principal = thread or secrets.token_hex(6), principal_from(user, tenant, role)
    with output_diverted(as_json):
        built = build_agent(agent, model, storage, writes, docs, mcp, trust_mcp)
        watcher = Watcher(context, built, thread, principal)
        result = watcher.follow(built.stream(task, thread_id=thread, principal=principal))
    _exit_with(result, as_json)


def resume(
    context: typer.Context,
    thread: flag.Thread,
    approve: Annotated[list[str] | None, typer.Option(metavar="ID", help="An action.")] = None,
    reject: Annotated[
        list[str] | None, typer.Option(metavar="ID[=REASON]", help="An action, and why not.")
    ] = None,
    edit: Annotated[
        list[str] | None, typer.Option(metavar="ID=JSON", help="Approve with these arguments.")
    ] = None,
    approver: Annotated[str | None, typer.Option(help="Who decided; by default, you.")] = None,
    docs: flag.Docs = None,
    agent: flag.AgentRef = None,
    model: flag.Model = None,
    storage: flag.Location = None,
    writes: flag.Writes = None,
    mcp: flag.Mcp = None,
    trust_mcp: flag.TrustMcp = False,
    user: flag.User = None,
    tenant: flag.Tenant = None,
    role: flag.Roles = None,
    as_json: flag.AsJson = False,
) -> None:
    """Go on after a pause, a crash or Ctrl-C. Give the flags that the run had."""
    from checkrein.cli.agents import build_agent, check_flags, open_storage, principal_from
    from checkrein.cli.watcher import Watcher, local_user

    if storage:
        open_storage(storage).close()  # a mistyped path must not become a new file
    principal = principal_from(user, tenant, role)
    with output_diverted(as_json):
        built = build_agent(agent, model, storage, writes, docs, mcp, trust_mcp)
        check_flags(built, thread, agent, writes)
        events = built.stream_resume(
            thread,
            approve=approve or (),
            reject={item.partition("=")[0]: item.partition("=")[2] for item in reject or ()},
            edit=dict(map(_edit, edit or ())),
            approver=approver or local_user(),
            principal=principal,
        )
        watcher = Watcher(context, built, thread, principal)
        result = watcher.follow(events)
    _exit_with(result, as_json)


def chat(
    context: typer.Context,
    docs: flag.Docs = None,
    agent: flag.AgentRef = None,
    model: flag.Model = None,
    thread: ThreadFlag = None,
    storage: flag.Location = None,
    writes: flag.Writes = None,
    mcp: flag.Mcp = None,
    trust_mcp: flag.TrustMcp = False,
    user: flag.User = None,
    tenant: flag.Tenant = None,
    role: flag.Roles = None,
) -> None:
    """Hold a conversation. Ctrl-C stops a task; Ctrl-D or /exit ends the chat."""
    from checkrein.cli.agents import build_agent, check_flags, principal_from
    from checkrein.cli.watcher import Watcher

    thread, principal = thread or secrets.token_hex(6), principal_from(user, tenant, role)
    built = build_agent(agent, model, storage, writes, docs, mcp, trust_mcp)
    watcher = Watcher(context, built, thread, principal)
    note(f"Thread {thread}. {_CHAT_HELP}")
    while (line := prompt("> ", "/exit")) != "/exit":
        try:
            if line == "/resume":
                check_flags(built, thread, agent, writes)
                watcher.follow(built.stream_resume(thread, principal=principal))
            elif line[:1] == "/" and line[1:].isalpha():
                note(_CHAT_HELP)
            elif line:
                watcher.follow(built.stream(line, thread_id=thread, principal=principal))
        except (UsageError, ThreadBusy) as error:
            note(f"error: {error}", "red")
        except KeyboardInterrupt:
            continue


def _edit(item: str) -> tuple[str, Any]:
    action, _, args = item.partition("=")
    try:
        return action, json.loads(args)
    except ValueError as error:
        raise UsageError(
            f'--edit takes ID=\'{{"name": "value"}}\'; this is no JSON: {error}.'
        ) from None


def _exit_with(result: "Result[Any]", as_json: bool) -> None:
    from checkrein.cli.watcher import as_json as described

    if as_json:
        say_json(described(result))
    raise typer.Exit(0 if result.stop == "answered" else 1)
