"""The SDK's transports, with a limit on what a server may send through them."""

import inspect
from collections.abc import Callable
from contextlib import AsyncExitStack
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, TextIO

import httpx2
from mcp import StdioServerParameters, stdio_client
from mcp.client import Transport
from mcp.client.oauth import AuthorizationRequiredError, BearerAuth
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from checkrein.runtime.bodies import watch_body
from checkrein.runtime.concurrency import on_thread
from checkrein.runtime.timing import Deadline
from checkrein.tools.builtin.mcp_config import Server
from checkrein.tools.builtin.mcp_lines import checked_utf8

MAX_BYTES = 16_000_000


class TooLarge(httpx2.RequestError):
    def __init__(self) -> None:
        super().__init__(f"The MCP server sent a message of over {MAX_BYTES:,} bytes.")


@dataclass
class Exchange:
    """The HTTP side of a call, which the SDK carries out in the caller's context."""

    deadline: Deadline | None = None
    response: httpx2.Response | None = None


exchange: ContextVar[Exchange] = ContextVar("exchange")


async def transport(server: Server, log: TextIO, stack: AsyncExitStack) -> Transport:
    if server.command:
        program, *args = server.command
        encoding = checked_utf8(_check_size)
        launch = StdioServerParameters(
            command=program, args=args, env=server.env, cwd=server.cwd, encoding=encoding
        )
        return stdio_client(launch, errlog=log)
    auth = BearerAuth(partial(result_of, server.auth)) if callable(server.auth) else server.auth
    http = httpx2.AsyncClient(
        headers=server.headers,
        auth=auth,
        timeout=httpx2.Timeout(30, read=300),
        event_hooks={"response": [_watch] if auth else [_watch, _require_authorization]},
    )
    if server.sse:
        return sse_client(
            server.url, httpx_client_factory=lambda *_, **__: http, max_sse_event_size=MAX_BYTES
        )
    return streamable_http_client(
        server.url,
        http_client=await stack.enter_async_context(http),
        max_sse_event_size=MAX_BYTES,
        keep_open_on_network_error=True,
    )


async def result_of(function: Callable[[], Any]) -> Any:
    """Call a user's function, which may block or be async."""
    result = await on_thread(function)
    return await result if inspect.isawaitable(result) else result


async def _watch(response: httpx2.Response) -> None:
    """Keep the response, since the SDK's errors omit its status, and limit the body's size."""
    current = exchange.get()
    if response.request.method == "POST":
        current.response = response
    # The session's own event stream is meant to last. The SDK limits each of its events.
    events = response.headers.get("Content-Type", "").startswith("text/event-stream")
    if current.deadline or not (events and response.request.method == "GET"):
        _limit_body(response, current.deadline)


async def _require_authorization(response: httpx2.Response) -> None:
    """Raise on HTTP 401. Over SSE, the SDK would only log it and leave the call waiting."""
    if response.status_code == 401:
        raise AuthorizationRequiredError("HTTP 401")


def _limit_body(response: httpx2.Response, deadline: Deadline | None) -> None:
    size = 0

    def check(block: bytes) -> None:
        nonlocal size
        size += len(block)
        _check_size(size)
        if deadline and deadline.left() < 0:
            raise httpx2.ReadTimeout("Nobody waits for this reply any more.")

    watch_body(response, check)


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise TooLarge
