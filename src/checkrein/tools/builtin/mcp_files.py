"""Reads MCP servers from the configuration that editors, plug-ins and other agents use."""

import io
import os
import re
import shutil
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import rapidjson
import yaml
from dotenv import dotenv_values
from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    model_validator,
)

from checkrein.errors import UsageError
from checkrein.runtime.textfiles import read_text
from checkrein.tools.builtin.mcp_config import Server, from_command, from_url, is_sse, words_of

_ENDINGS = (".json", ".jsonc", ".code-workspace", ".toml", ".yaml", ".yml")
# The keys under which servers are listed, and those under which such a key may stand.
_LISTS = ("mcpServers", "mcp_servers", "servers", "context_servers")
_SECTIONS = ("mcp", "settings", "customizations", "vscode")
_URLS = ("url", "serverUrl", "httpUrl", "baseUrl")
_TRANSPORTS = ("", "stdio", "local", "remote", "http", "streamablehttp", "sse")
_VARIABLE = re.compile(
    r"\$\{(?:(env|input|config|command):)?((?(1)\w[\w.-]*|(?:\w+|/)))(?::-([^}]*))?\}"
    r"|\{env:(\w+)\}|\{file:([^}]+)\}"
)
# Without braces it must be the whole value, since a password may hold a dollar sign too.
_BARE_VARIABLE = re.compile(r"(Bearer )?\$([A-Z_][A-Z0-9_]*)")

_Text = Annotated[str, BeforeValidator(lambda v: str(v).lower() if isinstance(v, bool) else v)]


def _under(*names: str, default: Any) -> Any:
    return Field(default, validation_alias=AliasChoices(*names))


class _Entry(BaseModel, coerce_numbers_to_str=True):
    command: str | list[str] = ""
    args: list[_Text] = []
    url: str = _under(*_URLS, default="")
    type: str = _under("type", "transport", "transportType", default="")
    cwd: str | None = None
    env: dict[str, _Text | None] = _under("env", "environment", default={})
    env_file: str = _under("envFile", default="")
    env_vars: list[str] = []  # passed on from our own environment
    headers: dict[str, _Text] = _under("headers", "http_headers", default={})
    env_http_headers: dict[str, str] = {}
    bearer_token_env_var: str = ""
    only: list[str] | None = _under("includeTools", "enabled_tools", "tools", default=None)
    excludeTools: list[str] = []
    without: list[str] = _under("disabledTools", "disabled_tools", default=[])

    @model_validator(mode="before")
    @classmethod
    def _flattened(cls, raw: Any) -> Any:
        if not isinstance(raw, Mapping):
            return raw
        entry = {key: value for key, value in raw.items() if value is not None}
        if isinstance(entry.get("transport"), Mapping):
            entry |= entry.pop("transport")
        if isinstance(command := entry.get("command"), Mapping):
            entry |= {**command, "command": command.get("path", "")}
        if isinstance(entry.get("tools"), Mapping):  # settings for each tool, and no choice
            del entry["tools"]
        return entry


class _AsWritten(yaml.SafeLoader):
    """Keeps values as text. YAML would read the key 0123 as 83, and the country NO as false."""


for _kind in ("bool", "int", "float", "timestamp"):
    _AsWritten.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda _, node: node.value)


def servers_of(source: str | os.PathLike[str] | Sequence[str] | Mapping[str, Any]) -> list[Server]:
    """Return the servers that a URL, a command line, a file or a file's content names."""
    if isinstance(source, Mapping):
        return _servers(source, "The MCP configuration", Path.cwd())
    if not isinstance(source, str | os.PathLike):
        return [from_command([str(word) for word in source])]
    text = os.fspath(source).strip()
    if text.lower().startswith(("http://", "https://")):
        return [from_url(text)]
    if text.lower().endswith(_ENDINGS):
        path = os.path.expanduser(text)  # noqa: PTH111
        # With a space, it may be a command line whose last argument is such a file.
        if " " not in text or os.path.isfile(path):  # noqa: PTH113  it accepts any length
            return _servers(_document(Path(path)), path, _workspace(Path(path)))
    return [from_command(words_of(text))]


def _document(path: Path) -> object:
    """Parse a file. An error gives the line and does not quote it, since it may hold a key."""
    text, ending = read_text(path), path.suffix.lower()
    try:
        if ending == ".toml":
            return tomllib.loads(text)
        if ending in (".yaml", ".yml"):
            return yaml.load(text, _AsWritten)
        return rapidjson.loads(
            text, parse_mode=rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS
        )
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f", at line {mark.line + 1}" if mark else ""
        raise UsageError(
            f"{path} is not valid YAML{where}. Check its indentation and quotes."
        ) from None
    except (ValueError, RecursionError) as error:
        if not (found := re.match(r"Parse error at offset (\d+): (.*)", str(error))):
            raise UsageError(f"{path} is not valid {ending[1:].upper()}: {error}.") from None
        line = text.encode()[: int(found[1])].count(b"\n") + 1
        raise UsageError(f"{path} is not valid JSON, at line {line}: {found[2]}") from None


def _workspace(file: Path) -> Path:
    """Editors keep the file in the project's folder, or in a hidden one such as `.vscode`."""
    folder = file.absolute().parent
    return folder.parent if folder.name.startswith(".") else folder


def _servers(document: object, place: str, workspace: Path) -> list[Server]:
    if not (lists := [*_lists(document)] or [*_bare_list(document)]):
        raise UsageError(f'{place} names no server. Expected {{"mcpServers": {{"NAME": ...}}}}.')
    servers = []
    for name, raw in {name: raw for each in lists for name, raw in each.items()}.items():
        try:
            if not _is_switched_off(raw):
                servers.append(_server(str(name), _Entry.model_validate(raw), workspace))
        except ValidationError as error:
            problem = error.errors()[0]
            field = ".".join(map(str, problem["loc"])) or "its entry"
            raise UsageError(f"{place}, server {name!r}: {field}: {problem['msg']}.") from None
        except UsageError as error:
            raise UsageError(f"{place}, server {name!r}: {error}") from None
    return servers


def _lists(document: object) -> Iterator[Mapping[str, object]]:
    """Yield each list of servers that stands under a known key. Settings may join keys by dots."""
    if not isinstance(document, Mapping):
        return
    for key, value in document.items():
        if key in (*_LISTS, "mcp.servers") or str(key).endswith(".mcpServers"):
            yield from _by_name(value)
        elif key in _SECTIONS:
            yield from [*_lists(value)] or (_bare_list(value) if key == "mcp" else ())
    # One file for all projects has a part for each, under its folder.
    if isinstance(projects := document.get("projects"), Mapping):
        yield from _lists(projects.get(str(Path.cwd())))


def _by_name(servers: object) -> Iterator[Mapping[str, object]]:
    if isinstance(servers, Mapping):
        yield servers
    elif isinstance(servers, list):
        names = [each.get("name") if isinstance(each, Mapping) else None for each in servers]
        yield {str(name or f"server{at + 1}"): servers[at] for at, name in enumerate(names)}


def _bare_list(document: object) -> Iterator[Mapping[str, object]]:
    """Yield the servers of a document that has no key around them, or that is one server."""
    if not isinstance(document, Mapping):
        return
    if _is_entry(document):
        yield from _by_name([document])
    elif any(map(_is_entry, document.values())):
        yield {name: each for name, each in document.items() if isinstance(each, Mapping)}


def _is_entry(value: object) -> bool:
    """Other JSON files have a "url" too, so a URL counts only if it could be a server's."""
    if not isinstance(value, Mapping):
        return False
    urls = [url for key in _URLS if isinstance(url := value.get(key), str)]
    is_other = isinstance(kind := value.get("type"), str) and _plain(kind) not in _TRANSPORTS
    return not is_other and bool(urls or isinstance(value.get("command"), str | list))


def _is_switched_off(raw: object) -> bool:
    switch = _Switch.model_validate(raw)
    return bool(switch.disabled) or switch.enabled is False


class _Switch(BaseModel):
    """It is read first, so that a fault in a server which is switched off stops nothing."""

    disabled: bool | None = None
    enabled: bool | None = None


def _plain(transport: str) -> str:
    return re.sub("[-_]", "", transport.lower())


def _server(name: str, entry: _Entry, workspace: Path) -> Server:
    if bool(entry.command) == bool(entry.url):
        raise UsageError('give either "command" or "url".')
    fill = partial(_VARIABLE.sub, partial(_value_of, workspace))
    url, transport = fill(entry.url).strip(), _plain(entry.type)
    if url and not url.lower().startswith(("http://", "https://")):
        raise UsageError("its URL must start with http:// or https://.")
    env: dict[str, str | None] = {key: os.environ.get(key) for key in entry.env_vars}
    if entry.env_file:
        env |= dotenv_values(stream=io.StringIO(read_text(workspace / _home(fill(entry.env_file)))))
    env |= {key: value and fill(_braced(value)) for key, value in entry.env.items()}
    headers = {key: fill(_braced(value)) for key, value in entry.headers.items()}
    headers |= {key: _from_environment(each) for key, each in entry.env_http_headers.items()}
    if entry.bearer_token_env_var:
        headers["Authorization"] = f"Bearer {_from_environment(entry.bearer_token_env_var)}"
    return Server(
        name,
        command=_command(entry, fill),
        url=url,
        env={key: value for key, value in env.items() if value is not None},
        headers=headers,
        cwd=_home(fill(entry.cwd)) if entry.cwd else None,
        sse=transport == "sse" or (transport in ("", "remote") and is_sse(url)),
        only=None if entry.only is None or "*" in entry.only else entry.only,
        without=[*entry.without, *entry.excludeTools],
    )


def _command(entry: _Entry, fill: Callable[[str], str]) -> list[str]:
    words = entry.command
    if isinstance(words, str):  # a program, whose path may have spaces, or else a whole line
        is_line = not entry.args and not shutil.which(_home(fill(words)))
        words = words_of(words) if is_line or not words else [words]
    return [_home(fill(word)) for word in [*words, *entry.args]] if words else []


def _home(word: str) -> str:
    """Fill in a leading `~/`, since no shell does."""
    return os.path.expanduser(word) if word.startswith("~/") else word  # noqa: PTH111


def _braced(value: str) -> str:
    bare = _BARE_VARIABLE.fullmatch(value)
    return f"{bare[1] or ''}${{{bare[2]}}}" if bare and bare[2] in os.environ else value


def _value_of(workspace: Path, variable: re.Match[str]) -> str:
    kind, name, default, other_name, file = variable.groups()
    if file:
        return read_text(workspace / _home(file)).strip()
    if kind in ("config", "command"):
        raise UsageError(f"only an editor knows {variable[0]}. Write its value, or ${{VARIABLE}}.")
    if kind == "input":  # an editor would ask for it
        name = re.sub(r"\W", "_", name).upper()
    folders = ("workspaceFolder", "workspaceRoot", "workspacePath", "extensionPath")
    predefined = {
        **dict.fromkeys((*folders, "CLAUDE_PLUGIN_ROOT", "CLAUDE_PROJECT_DIR"), str(workspace)),
        "workspaceFolderBasename": workspace.name,
        "userHome": str(Path.home()),
        "pathSeparator": os.sep,
        "/": os.sep,
    }
    return _from_environment(name or other_name, predefined.get(name, default))


def _from_environment(name: str, default: str | None = None) -> str:
    if (value := os.environ.get(name) or default) is None and name not in os.environ:
        raise UsageError(f"it needs the environment variable {name}. Set it.")
    return value or ""
