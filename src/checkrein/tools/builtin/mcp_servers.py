"""The tools of MCP servers, declared like any others so that they pass the same gates."""

import hashlib
import json
import os
import re
import warnings
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from langchain_core.tools import StructuredTool

from checkrein.errors import ToolError, UsageError, missing_extra
from checkrein.redaction import printable
from checkrein.runtime.concurrency import Started, tool_loop, wait_done
from checkrein.runtime.timing import Deadline
from checkrein.tools.declaration.context import ToolContext
from checkrein.tools.declaration.declare import tool
from checkrein.tools.values import embedded_json

if TYPE_CHECKING:
    from httpx2 import Auth
    from mcp.types import CallToolResult, ContentBlock, Tool

    from checkrein.tools.builtin.mcp_session import Session


def mcp_tools(
    server: str | os.PathLike[str] | Sequence[str],
    *,
    trusted: bool = False,
    env: Mapping[str, str] | None = None,
    headers: Mapping[str, str] | None = None,
    auth: "Auth | Callable[[], str | Awaitable[str]] | None" = None,
    timeout: float = 30,
    targets: Mapping[str, Collection[str]] | None = None,
) -> list[StructuredTool]:
    """Connect to an MCP server and return its tools. It needs the `mcp` extra.

    The connection stays open while any of the tools is in use.

    Args:
        server: A command line, a URL, or the path of an `mcpServers` JSON file.
        trusted: Believe the server when it marks a tool read-only. All other tools are writes.
        env: Environment variables for a command.
        headers: HTTP headers for a URL.
        auth: A function that returns the current token, or an object of `mcp.client.oauth`.
        timeout: Seconds for each attempt of a call.
        targets: By tool name, the arguments whose values must have an origin.

    Raises:
        CheckreinError: The server cannot be started or reached.
    """
    try:
        from checkrein.tools.builtin.mcp_config import servers_of
        from checkrein.tools.builtin.mcp_session import Session
    except ImportError as error:
        raise missing_extra("mcp", "Using an MCP server") from error
    servers = [each.given(env or {}, headers or {}, auth) for each in servers_of(server)]
    if auth is not None and sum(bool(each.url) for each in servers) != 1:
        raise UsageError("auth= holds the credentials for one URL. Name exactly one such server.")
    sessions = [Session(each) for each in servers]
    listings = [Started(session.list_tools(), tool_loop()) for session in sessions]
    tools = []
    try:
        for session, listing in zip(sessions, listings, strict=True):
            name = session.server.name
            prefix = f"{name}_" if len(sessions) > 1 else ""
            for spec in listing.future.result():
                if not session.server.offers(spec.name):
                    continue
                try:
                    tools.append(_declare(session, spec, prefix, trusted, timeout))
                except UsageError as error:
                    message = f"Left out {spec.name!r} of MCP server {name!r}: {error}"
                    warnings.warn(printable(message), stacklevel=2)
        return _with_targets(tools, targets or {})
    except BaseException:
        for session in sessions:
            session.close()
        raise


def _with_targets(tools: list[Any], targets: Mapping[str, Collection[str]]) -> list[StructuredTool]:
    names = [each.name for each in tools]
    if not isinstance(targets, Mapping):
        raise UsageError('targets is a dict from tools to their arguments: {"send": ["to"]}.')
    if strange := [name for name in targets if name not in names]:
        raise UsageError(f"targets names {strange[0]!r}, but the tools are: {', '.join(names)}.")
    return [
        tool(each, effect=each.contract.effect, targets=targets[each.name])
        if each.name in targets
        else each
        for each in tools
    ]


def _declare(
    session: "Session", spec: "Tool", prefix: str, trusted: bool, timeout: float
) -> StructuredTool:
    read = trusted and spec.annotations and spec.annotations.read_only_hint

    async def call(checkrein_context: ToolContext, **arguments: Any) -> Any:
        write, deadline = not read, Deadline.after(timeout)
        if checkrein_context.task_id:  # the agent may hold the tool under another contract
            write = bool(checkrein_context.idempotency_key)
            deadline = Deadline(checkrein_context.deadline)
        work = Started(session.call(spec.name, arguments, write, deadline), tool_loop())
        try:
            await wait_done(work.future)
        finally:
            work.cancel()
        return _value(work.future.result())

    server = session.server
    return tool(
        call,
        effect="read" if read else "write",
        name=_safe_name(prefix + spec.name),
        description=spec.description or spec.title,
        args_schema={"properties": {}, **spec.input_schema},
        outside=True,
        timeout=timeout,
        service=f"mcp:{server.name}:{_digest(str([server.url, server.command]))}",
    )


def _safe_name(name: str) -> str:
    """A name that providers accept. If more than punctuation is lost, a hash keeps it unique."""
    safe = re.sub(r"^(?=[\d-])|[^A-Za-z0-9_-]", "_", name)
    if safe and len(safe) <= 64 and name.isascii():
        return safe
    return f"{safe[:55].strip('_0123456789-') or 'tool'}_{_digest(name)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def _value(result: "CallToolResult") -> Any:
    structured = result.structured_content
    if result.is_error:
        # MCP does not promise that a failed write changed nothing. But its error is outside
        # content, so the model cannot repeat the write unless a person approves that.
        said = " ".join(map(_text, result.content)) or str(structured or "")
        raise ToolError("rejected", said[:1_000])
    if structured is None:
        values = [_file(block) or embedded_json(_text(block)) for block in result.content]
        return values[0] if len(values) == 1 else values
    # The SDK wraps any value that is not an object.
    wrapped = isinstance(structured, dict) and structured.keys() == {"result"}
    value = structured["result"] if wrapped else structured
    texts = [block.text for block in result.content if block.type == "text"]
    others = [_text(block) for block in result.content if block.type != "text" and not _file(block)]
    beside = {
        "text": "\n".join([*_new_in(texts, structured), *others]),
        "attachments": [*filter(None, map(_file, result.content))],
    }
    if not (more := {name: part for name, part in beside.items() if part}):
        return value
    if isinstance(value, dict) and value.keys().isdisjoint(more):
        return value | more
    return {"result": value, **more}


def _new_in(texts: list[str], structured: Any) -> list[str]:
    """The texts that add something. Most servers only repeat their structured content as text."""
    texts = [text for text in texts if _parsed(text) != structured]
    said = [texts, [_parsed(text) for text in texts]]
    fields = structured.values() if isinstance(structured, dict) else [structured]
    return [] if any(field in said or [field] in said for field in fields) else texts


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _file(block: "ContentBlock") -> dict[str, Any] | None:
    """An image, a sound or a binary file, as LangChain's standard content block."""
    if block.type == "image" or block.type == "audio":
        return {"type": block.type, "base64": block.data, "mime_type": block.mime_type}
    if block.type == "resource" and (blob := getattr(block.resource, "blob", None)):
        mime = block.resource.mime_type or "application/octet-stream"
        name = unquote(str(block.resource.uri).partition("?")[0].rpartition("/")[2])
        return {"type": "file", "base64": blob, "mime_type": mime, "extras": {"filename": name}}
    return None


def _text(block: "ContentBlock") -> str:
    if block.type == "text":
        return block.text
    if block.type == "resource_link":
        return f"[A link to {block.name}: {block.uri}]"
    if block.type == "resource":
        return getattr(block.resource, "text", f"[The file {block.resource.uri} was left out.]")
    return f"[The {block.type} ({block.mime_type}) was left out.]"
