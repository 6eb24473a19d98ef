"""How MCP servers are named: a URL, a command line, or an `mcpServers` file."""

import io
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import httpx2
import rapidjson
from dotenv import dotenv_values
from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, ValidationError

from checkrein.errors import UsageError
from checkrein.runtime.textfiles import read_text

_VARIABLE = re.compile(
    r"\$\{(?:(env|input|config|command):)?((?(1)\w[\w.-]*|(?:\w+|/)))(?::-([^}]*))?\}"
)


@dataclass(frozen=True)
class Server:
    """One MCP server. Show only its `name`, because arguments, URLs and headers may hold keys."""

    name: str
    command: Sequence[str] = field(default=(), repr=False)
    url: str = field(default="", repr=False)
    env: dict[str, str] = field(default_factory=dict, repr=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    cwd: str | None = None
    sse: bool = False
    only: Sequence[str] | None = None  # the names of the tools to take, if not all
    without: Sequence[str] = ()
    auth: httpx2.Auth | Callable[[], object] | None = field(default=None, repr=False)

    def given(self, env: Mapping[str, str], headers: Mapping[str, str], auth: object) -> "Server":
        if not (auth is None or callable(auth) or isinstance(auth, httpx2.Auth)):
            raise UsageError(
                "auth= is a function that gives a token, or an object of mcp.client.oauth. "
                "A token that never changes goes in headers=."
            )
        sent = {name: value.strip() for name, value in {**self.headers, **headers}.items()}
        for name, value in sent.items():
            if odd := re.search(r"[^\t -~]", value):
                raise UsageError(
                    f"The header {name!r} of MCP server {self.name!r} holds U+{ord(odd[0]):04X}, "
                    "which HTTP cannot carry. Use printable ASCII."
                )
        return replace(self, env={**self.env, **env}, headers=sent, auth=auth)

    def offers(self, tool: str) -> bool:
        return tool not in self.without and (self.only is None or tool in self.only)


_Text = Annotated[str, BeforeValidator(lambda v: str(v).lower() if isinstance(v, bool) else v)]


class _Entry(BaseModel, coerce_numbers_to_str=True):
    command: str = ""
    args: list[str] = Field(default_factory=list)
    url: str = Field("", validation_alias=AliasChoices("url", "serverUrl", "httpUrl"))
    env: dict[str, _Text | None] = Field(default_factory=dict)
    env_file: str = Field("", alias="envFile")
    headers: dict[str, str] = Field(default_factory=dict)
    cwd: str | None = None
    type: str = ""
    only: list[str] | None = Field(None, alias="includeTools")
    without: list[str] = Field([], validation_alias=AliasChoices("disabledTools", "excludeTools"))
    disabled: bool = False
    enabled: bool = True


def servers_of(source: str | os.PathLike[str] | Sequence[str]) -> list[Server]:
    if not isinstance(source, str | os.PathLike):
        return [_command([str(word) for word in source])]
    text = os.fspath(source).strip()
    if text.lower().startswith(("http://", "https://")):
        try:
            parts = urlsplit(text)
        except ValueError as error:
            raise UsageError(f"The URL of the MCP server is not valid: {error}.") from None
        return [Server(parts.netloc.rpartition("@")[2], url=text, sse=parts.path.endswith("/sse"))]
    if text.lower().endswith((".json", ".jsonc")):
        path = os.path.expanduser(text)  # noqa: PTH111
        # With a space, it may be a command line whose last argument is such a file.
        if " " not in text or os.path.isfile(path):  # noqa: PTH113  it accepts any length
            return _from_file(Path(path))
    try:
        words = shlex.split(text.replace("\\", "\\\\") if os.name == "nt" else text)
    except ValueError as error:
        raise UsageError(f"The command line of the MCP server is not valid: {error}.") from None
    return [_command(words)]


def _command(words: list[str]) -> Server:
    if not words:
        raise UsageError("No MCP server is named. Give a command line, a URL or a JSON file.")
    # The name includes the first word that is not an option, as in `npx -y some-server`.
    rest = words[1:]
    subject = rest[1:2] if rest[:1] in (["-m"], ["-y"]) else rest[:1]
    shown = [Path(word).name for word in [words[0], *subject] if not re.search("^-|[:=]", word)]
    return Server(" ".join(shown) or Path(words[0]).name, command=words)


def _from_file(path: Path) -> list[Server]:
    if (entries := _entries(_document(path))) is None:
        raise UsageError(f'{path} names no server. Expected {{"mcpServers": {{"NAME": ...}}}}.')
    servers = []
    for name, raw in entries.items():
        try:
            entry = _Entry.model_validate(raw)
            if entry.enabled and not entry.disabled:
                servers.append(_from_entry(name, entry, _workspace(path)))
        except ValidationError as error:
            problem = error.errors()[0]
            place = ".".join(map(str, problem["loc"])) or "its entry"
            raise UsageError(f"{path}, server {name!r}: {place}: {problem['msg']}.") from None
        except UsageError as error:
            raise UsageError(f"{path}, server {name!r}: {error}") from None
    return servers


def _entries(document: object) -> dict[str, object] | None:
    """Find the servers in a document. An editor's settings file may hold them under "mcp"."""
    if not isinstance(document, dict):
        return None
    found = (document.get(key) for key in ("mcpServers", "servers", "context_servers"))
    lists = [each for each in found if isinstance(each, dict)]
    return max(lists, key=bool) if lists else _entries(document.get("mcp"))


def _document(path: Path) -> object:
    text = read_text(path)
    try:
        return rapidjson.loads(
            text, parse_mode=rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS
        )
    except (ValueError, RecursionError) as error:
        place, _, problem = str(error).partition(": ")
        offset = int(place.rpartition(" ")[2])
        line = text.encode()[:offset].count(b"\n") + 1
        raise UsageError(f"{path} is not valid JSON, at line {line}: {problem}") from None


def _workspace(file: Path) -> Path:
    """Editors keep the file in the project's folder, or in a hidden one such as `.vscode`."""
    folder = file.absolute().parent
    return folder.parent if folder.name.startswith(".") else folder


def _from_entry(name: str, entry: _Entry, workspace: Path) -> Server:
    if bool(entry.command) == bool(entry.url):
        raise UsageError('give either "command" or "url".')
    fill = partial(_VARIABLE.sub, partial(_value_of, workspace))
    env: dict[str, str | None] = {}
    if entry.env_file:
        env = dotenv_values(stream=io.StringIO(read_text(workspace / fill(entry.env_file))))
    env |= {key: value and fill(value) for key, value in entry.env.items()}
    url = fill(entry.url)
    return Server(
        name,
        command=[fill(word) for word in [entry.command, *entry.args]] if entry.command else (),
        url=url,
        env={key: value for key, value in env.items() if value is not None},
        headers={key: fill(value) for key, value in entry.headers.items()},
        cwd=entry.cwd and fill(entry.cwd),
        sse=entry.type == "sse" or (not entry.type and url.partition("?")[0].endswith("/sse")),
        only=entry.only,
        without=entry.without,
    )


def _value_of(workspace: Path, variable: re.Match[str]) -> str:
    kind, name, default = variable.groups()
    if kind in ("config", "command"):
        raise UsageError(f"only an editor knows {variable[0]}. Write its value, or ${{VARIABLE}}.")
    if kind == "input":  # an editor would ask for it
        name = re.sub(r"\W", "_", name).upper()
    predefined = {
        "workspaceFolder": str(workspace),
        "workspaceFolderBasename": workspace.name,
        "userHome": str(Path.home()),
        "pathSeparator": os.sep,
        "/": os.sep,
    }
    if (value := os.environ.get(name, predefined.get(name, default))) is None:
        raise UsageError(f"{variable[0]} needs the environment variable {name}. Set it.")
    return value
