"""Flags that several commands share, and what they stand for."""

import functools
import getpass
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from checkrein.errors import StorageError
from checkrein.state.principal import Principal

if TYPE_CHECKING:
    from checkrein.storage import Storage

Thread = Annotated[str, Argument(metavar="THREAD", help="A thread id.")]
Docs = Annotated[Path | None, Option("--docs", metavar="DIR", help="A folder to search.")]
Embeddings = Annotated[
    str | None,
    Option(
        "--embeddings",
        envvar="CHECKREIN_EMBEDDINGS",
        metavar="MODEL",
        help="Search --docs by meaning too: local or PROVIDER:NAME.",
    ),
]
Location = Annotated[
    str | None,
    Option("--storage", envvar="CHECKREIN_STORAGE", help="A SQLite file or PostgreSQL address."),
]
Deps = Annotated[
    str | None,
    Option("--deps", metavar="FILE.py:NAME", help="A function that makes deps from the principal."),
]
AsJson = Annotated[bool, Option("--json", help="Print only JSON on standard output.")]


@dataclass(frozen=True)
class AgentFlags:
    docs: Docs = None
    embeddings: Embeddings = None
    agent: Annotated[
        str | None, Option("--agent", metavar="FILE.py:NAME", help="An Agent in a file or module.")
    ] = None
    deps: Deps = None
    model: Annotated[
        str | None,
        Option(envvar="CHECKREIN_MODEL", help="PROVIDER:NAME, local, or text: before one."),
    ] = None
    storage: Location = None
    writes: Annotated[str | None, Option(help="off, shadow, ask or allow.")] = None
    mcp: Annotated[
        list[str] | None,
        Option(metavar="SERVER", help="An MCP server: a command, a URL or a JSON file."),
    ] = None
    trust_mcp: Annotated[
        bool, Option("--trust-mcp", help="Believe the servers' read-only hints.")
    ] = False


@dataclass(frozen=True)
class TaskFlags(AgentFlags):
    user: Annotated[str | None, Option(help="The principal's id.")] = None
    tenant: Annotated[str | None, Option(help="The principal's tenant.")] = None
    role: Annotated[list[str] | None, Option(help="One of the principal's roles.")] = None

    @property
    def principal(self) -> Principal | None:
        named = self.user or self.tenant or self.role
        return Principal(self.user or "", self.tenant, self.role or ()) if named else None


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Typer reads only a signature, so the fields of the parameter `flags` are put into it."""
    own = dict(inspect.signature(command).parameters)
    group = own.pop("flags").annotation
    shared = inspect.signature(group).parameters

    @functools.wraps(command)
    def run(**given: Any) -> None:
        command(flags=group(**{name: given.pop(name) for name in shared}), **given)

    run.__signature__ = inspect.Signature([*own.values(), *shared.values()])  # type: ignore[attr-defined]
    return run


def default_location() -> Path:
    home = Path(os.getenv("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "checkrein"
    try:
        home.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(f"{home} cannot be created: {error.strerror}. Pass --storage.") from None
    return home / "threads.db"


def open_storage(location: str | None) -> "Storage":
    """For commands that look at what is stored, and so must not create a file."""
    from checkrein.storage import Storage

    return Storage(location, create=False) if location else Storage(default_location())


def require_storage(location: str | None) -> None:
    """For commands that build an agent: a mistyped path must not become a new file."""
    if location:
        open_storage(location).close()


def local_user() -> str | None:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return None
