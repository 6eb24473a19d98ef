"""From flags to an agent."""

import importlib
import importlib.util
import inspect
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any, get_args

from checkrein.agent import Agent
from checkrein.cli.console import note
from checkrein.cli.options import AgentFlags, default_location
from checkrein.errors import CheckreinError, UsageError
from checkrein.guard.recovery import DepsFor
from checkrein.models import default_model
from checkrein.models.absence import without_model
from checkrein.redaction import redact_text
from checkrein.runtime.concurrency import Started, tool_loop
from checkrein.runtime.settings import takes
from checkrein.state.budget import RESUMABLE
from checkrein.state.principal import Principal
from checkrein.tools.toolbox import Writes
from checkrein.trace.records import load_trace

_QUIET_SECONDS = 5  # between two lines of progress


def import_agent(reference: str) -> Agent[Any]:
    """Load `FILE.py:NAME` or `module:NAME`: an agent, or a function that returns one."""
    found = _load(reference, "agent", call=True)
    if not isinstance(found, Agent):
        raise UsageError(f"{reference} is a {type(found).__name__}, not a checkrein Agent.")
    return found


def import_deps(reference: str | None) -> DepsFor | None:
    """Load the function that makes `deps` from a principal. It may be async."""
    if reference is None:
        return None
    if not takes(found := _load(reference, "deps", call=False), 1):
        raise UsageError(f"--deps names a function of the principal, and {reference} is not one.")

    def deps_for(principal: Principal) -> Any:
        try:
            made = found(principal)
            return Started(made, tool_loop()).future.result() if inspect.iscoroutine(made) else made
        except Exception as error:
            raise UsageError(f"--deps {reference} raised {error!r}.") from error

    return deps_for


def _load(reference: str, default: str, *, call: bool) -> Any:
    source, _, name = reference.rpartition(":")
    if not source or not name.isidentifier():
        source, name = reference, default
    try:
        module = _import(source, reuse=not call)
        if not hasattr(module, name):
            raise UsageError(f"{source} defines no {name!r}. Write --{default} {source}:NAME.")
        found = getattr(module, name)
        return found() if call and callable(found) else found
    except CheckreinError:
        raise
    except Exception as error:
        cause = redact_text(f"{type(error).__name__}: {error}")
        raise UsageError(f"{source} failed to load. {cause}") from error


def _import(source: str, reuse: bool) -> Any:
    """With `reuse`, a file that --agent has loaded is not run again, so its objects are shared."""
    if not source.endswith(".py"):
        sys.path.append(str(Path.cwd()))
        return importlib.import_module(source)
    path = Path(source).expanduser().resolve()
    spec = importlib.util.spec_from_file_location(f"checkrein_agent_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UsageError(f"The agent file {source} does not exist. Check the path.")
    if getattr(known := sys.modules.get(spec.name), "__file__", None) == str(path) and reuse:
        return known
    # A file in a package imports its neighbours by their full names, from any working folder.
    root = next((up for up in path.parents if not (up / "__init__.py").exists()), path.parent)
    sys.path[:0] = map(str, dict.fromkeys([path.parent, root, Path.cwd()]))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def build_agent(flags: AgentFlags) -> Agent[Any]:
    """The user's agent with the flags laid over it, or else the built-in one."""
    from checkrein.tools.builtin import calculator, mcp_tools

    # A model that the flag replaces needs no key.
    with without_model() if flags.model else nullcontext():
        own = import_agent(flags.agent) if flags.agent else None
    tools = [_documents(flags.docs, flags.embeddings)] if flags.docs else []
    for server in flags.mcp or ():
        tools += mcp_tools(server, trusted=flags.trust_mcp)
    given = {"model": flags.model, "storage": flags.storage, "writes": flags.writes}
    changes: dict[str, Any] = {name: value for name, value in given.items() if value}
    if not flags.storage and not (own and own._given["storage"]):
        changes["storage"] = default_location()
    if own:
        changes |= {"tools": [*own._given["tools"], *tools]} if tools else {}
        return own.replace(**changes) if changes else own
    settings: dict[str, Any] = {"model": default_model(), "writes": "ask", **changes}
    if flags.docs:
        settings["instructions"] = DOCS_INSTRUCTIONS
    return Agent(tools=[*tools, calculator], **settings)


def check_flags(agent: Agent[Any], thread: str, flags: AgentFlags) -> None:
    """A forgotten flag must neither hand a task to another agent nor loosen its write mode."""
    task = next(task for task in agent.storage.tasks(thread) if task.latest)
    if task.stop and task.stop not in RESUMABLE:
        return
    trace, now = load_trace(agent._config.guard.database, task.id), agent._config.guard.snapshot
    modes = get_args(Writes)  # from the strictest
    for then in [record.data["pinned"] for record in trace if "pinned" in record.data][-1:]:
        if not flags.agent and (missing := sorted(then["tools"].keys() - now["tools"].keys())):
            raise UsageError(
                f"Thread {thread!r} ran with {', '.join(missing[:5])}, which the built-in agent "
                "lacks. Give the --agent, --docs or --mcp that the run had."
            )
        if not flags.writes and modes.index(then["writes"]) < modes.index(now["writes"]):
            raise UsageError(
                f"Thread {thread!r} ran with --writes {then['writes']}. Give that again, "
                f"or --writes {now['writes']} to change it."
            )


DOCS_INSTRUCTIONS = (
    "Answer from the user's documents: search them first. If they do not hold the answer, say so. "
    "Answer briefly, in the language of the question."
)


def _documents(folder: Path, embeddings: str | None) -> Any:
    from checkrein.tools.builtin import document_search, index_documents

    due = time.monotonic() + _QUIET_SECONDS

    def progress(done: int, total: int) -> None:
        nonlocal due
        if time.monotonic() > due:
            note(f"Indexing: {done:,} of {total:,}")
            due = time.monotonic() + _QUIET_SECONDS

    report = index_documents(folder, progress, embeddings=embeddings)
    note(str(report), "yellow" if report.skipped or not report.files else None)
    return document_search(folder, embeddings=embeddings)
