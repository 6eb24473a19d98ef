"""The tools of MCP servers, declared like any others so that they pass the same gates."""

import asyncio
import hashlib
import json
import os
import re
import threading
import warnings
import weakref
from collections.abc import Coroutine, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from typing import Any

from langchain_core.tools import StructuredTool

from checkrein.concurrency import spare_loop
from checkrein.errors import CheckreinError, ToolError, UsageError, missing_extra
from checkrein.redaction import printable, redact_text
from checkrein.tools.builtin.mcp_config import Server, servers_of
from checkrein.tools.declare import tool
from checkrein.tools.faults import classify

START_SECONDS = 60  # npx and uvx download a server on its first start
_CLOSE_SECONDS = 6


def mcp_tools(
    server: str | os.PathLike[str] | Sequence[str],
    *,
    trusted: bool = False,
    env: Mapping[str, str] | None = None,
    headers: Mapping[str, str] | None = None,
    timeout: float = 30,
) -> list[StructuredTool]:
    """The tools of `server`: a command line, a URL, or the path of an `mcpServers` JSON file.

    Every tool counts as a write, unless the server is `trusted` and marks it read-only.
    A server stays connected for as long as any of its tools is in use.
    """
    servers = servers_of(server)
    links = [
        _Link(replace(s, env={**s.env, **(env or {})}, headers={**s.headers, **(headers or {})}))
        for s in servers
    ]
    listings = [_start(link.session.list_tools()) for link in links]
    tools = []
    try:
        for link, listing in zip(links, listings, strict=True):
            prefix = f"{link.name}_" if len(links) > 1 else ""
            for spec in link.listed(listing):
                try:
                    tools.append(_declare(link, spec, prefix, trusted, timeout))
                except UsageError as error:
                    message = f"Left out {spec['name']!r} of MCP server {link.name!r}: {error}"
                    warnings.warn(printable(message), stacklevel=2)
    except BaseException:
        for link in links:
            link.close()
        raise
    return tools


class _Link:
    """What a server's tools hold on to. When the last lets go, or Python exits, it closes."""

    def __init__(self, server: Server) -> None:
        try:
            from checkrein.tools.builtin.mcp_session import Session
        except ImportError as error:
            raise missing_extra("mcp", "Using an MCP server") from error
        self.name = server.name
        self.session = Session(server)
        self.service = f"mcp:{server.name}:{_digest(str([server.url, server.command]))}"
        weakref.finalize(self, _close, self.session, spare_loop(), os.getpid())

    def close(self) -> None:
        wait([_start(self.session.close())], _CLOSE_SECONDS)

    def listed(self, listing: Future[list[dict[str, Any]]]) -> list[dict[str, Any]]:
        try:
            return listing.result(START_SECONDS)
        except Exception as error:
            cause = _cause(error) if listing.done() else f"no answer within {START_SECONDS} s"
        self.close()
        said = f" It said: {self.session.last_words}" if self.session.last_words else ""
        what = "URL and headers" if self.session.server.url else "command"
        raise CheckreinError(
            f"Cannot connect to the MCP server {self.name!r}: {cause}. Check its {what}.{said}"
        )


def _start(work: Coroutine[Any, Any, Any]) -> Future[Any]:
    return asyncio.run_coroutine_threadsafe(work, spare_loop())


def _close(session: Any, loop: asyncio.AbstractEventLoop, owner: int) -> None:
    if os.getpid() == owner:
        closed = asyncio.run_coroutine_threadsafe(session.close(), loop)
        # The collector may run on any thread, the loop's too; only an exit has to wait.
        if not threading.main_thread().is_alive():
            wait([closed], _CLOSE_SECONDS)


def _cause(error: Exception) -> str:
    if isinstance(error, FileNotFoundError | PermissionError):
        return f"{error.filename} cannot be run ({error.strerror})"
    if (known := classify(error)).code != "internal":
        return known.message[0].lower() + known.message[1:].rstrip(".")
    return printable(redact_text(str(error)))[:300] or "it closed the connection"


def _declare(
    link: _Link, spec: dict[str, Any], prefix: str, trusted: bool, timeout: float
) -> StructuredTool:
    read = trusted and (spec.get("annotations") or {}).get("readOnlyHint") is True

    async def call(**arguments: Any) -> Any:
        request = link.session.call(spec["name"], arguments, write=not read)
        result = await asyncio.wrap_future(_start(request))
        if not result.get("isError"):
            return _value(result)
        message = redact_text(" ".join(map(_text, result["content"])))[:1_000]
        if read:
            raise ToolError("rejected", message)
        # An error code would state that nothing was changed, which MCP does not promise.
        return {"failed": True, "message": message}

    return tool(
        call,
        effect="read" if read else "write",
        name=_safe_name(prefix + spec["name"]),
        description=spec.get("description") or spec.get("title"),
        args_schema={"properties": {}, **spec["inputSchema"]},
        outside=True,
        timeout=timeout,
        service=link.service,
    )


def _safe_name(name: str) -> str:
    """A name that providers accept. Where more than punctuation is lost, a hash keeps it apart."""
    safe = re.sub(r"^(?=[\d-])|[^A-Za-z0-9_-]", "_", name)
    if safe and len(safe) <= 64 and name.isascii():
        return safe
    return f"{safe[:55].strip('_0123456789-') or 'tool'}_{_digest(name)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def _value(result: dict[str, Any]) -> Any:
    if (structured := result.get("structuredContent")) is not None:
        # The SDK wraps any value that is not an object.
        wrapped = isinstance(structured, dict) and structured.keys() == {"result"}
        return structured["result"] if wrapped else structured
    values = [_parsed(_text(block)) for block in result["content"]]
    return values[0] if len(values) == 1 else values


def _text(block: dict[str, Any]) -> str:
    inner = block.get("resource") or block
    if inner.get("text") is not None:
        return str(inner["text"])
    return f"[{inner.get('uri') or inner.get('mimeType') or block['type']}: not shown]"


def _parsed(text: str) -> Any:
    if text.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    return text
