"""How to reach an MCP server, and how a URL or a command line names one."""

import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import urlsplit

import httpx2

from checkrein.errors import UsageError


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
        for option, values in {"env": env, "headers": headers}.items():
            if not isinstance(values, Mapping) or not all(
                isinstance(each, str) for pair in values.items() for each in pair
            ):
                raise UsageError(f"{option}= is a dict of strings, or a function that gives one.")
        # HTTP ignores the case of a name, and a server must not be sent two keys.
        replaced = {name.lower() for name in headers}
        kept = {name: value for name, value in self.headers.items() if name.lower() not in replaced}
        sent = {name: value.strip() for name, value in {**kept, **headers}.items()}
        for name, value in sent.items():
            if odd := re.search(r"[^\t -~]", value):
                raise UsageError(
                    f"The header {name!r} of MCP server {self.name!r} holds U+{ord(odd[0]):04X}, "
                    "which HTTP cannot carry. Use printable ASCII."
                )
        return replace(self, env={**self.env, **env}, headers=sent, auth=auth)

    def offers(self, tool: str) -> bool:
        return tool not in self.without and (self.only is None or tool in self.only)


def from_url(url: str) -> Server:
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise UsageError(f"The URL of the MCP server is not valid: {error}.") from None
    return Server(parts.netloc.rpartition("@")[2], url=url, sse=is_sse(url))


def is_sse(url: str) -> bool:
    return url.partition("?")[0].rstrip("/").endswith("/sse")


def words_of(line: str) -> list[str]:
    try:
        return shlex.split(line.replace("\\", "\\\\") if os.name == "nt" else line)
    except ValueError as error:
        raise UsageError(f"The command line of the MCP server is not valid: {error}.") from None


def from_command(words: list[str]) -> Server:
    if not words:
        raise UsageError("No MCP server is named. Give a command line, a URL or a file.")
    # The name includes the first word that is not an option, as in `npx -y some-server`.
    rest = words[1:]
    subject = rest[1:2] if rest[:1] in (["-m"], ["-y"]) else rest[:1]
    shown = [Path(word).name for word in [words[0], *subject] if not re.search("^-|[:=]", word)]
    return Server(" ".join(shown) or Path(words[0]).name, command=words)
