"""One lasting session with an MCP server, reopened when it breaks. It runs on the tool loop."""

import asyncio
import logging
import os
import tempfile
import threading
import weakref
from concurrent.futures import Future, wait
from contextlib import AsyncExitStack
from typing import Any, TextIO

import httpx2
from mcp import Client, ConnectionClosedError, MCPError, RequestTimeoutError
from mcp.client.oauth import OAuthError, OAuthUnavailableError
from mcp.types import INVALID_PARAMS, METHOD_NOT_FOUND, CallToolResult, Tool

from checkrein.errors import CheckreinError, Code, ToolError
from checkrein.redaction import printable, redact_text
from checkrein.runtime.concurrency import Started, tool_loop, wait_done
from checkrein.runtime.timing import Deadline
from checkrein.tools.builtin.mcp_config import Server
from checkrein.tools.builtin.mcp_transports import Exchange, TooLarge, exchange, transport
from checkrein.tools.faults import classify

START_SECONDS = 60  # npx and uvx download a server on its first start
MAX_PAGES = 100
_CLOSE_SECONDS = 6
_REFUSALS: dict[int, Code] = {INVALID_PARAMS: "invalid_arguments", METHOD_NOT_FOUND: "not_found"}
_TURNED_AWAY: tuple[Code, ...] = ("forbidden", "rate_limited")  # by HTTP, before the server acts
_NOT_BEGUN = {*_REFUSALS.values(), *_TURNED_AWAY}
_UNAUTHORIZED = "Authorization failed: the credentials are missing, wrong or expired"
_NOT_RENEWED = "The MCP server refused the credentials (HTTP 401), and time ran out after that."
_SILENT = "The MCP server gave no answer in time."

# Without a handler, Python would print the SDK's tracebacks for faults that are reported anyway.
logging.getLogger("mcp").addHandler(logging.NullHandler())


class _Connection:
    """The SDK's client must be entered and left by one task, so a task holds it."""

    def __init__(self, server: Server) -> None:
        self._process, self._closed = os.getpid(), False
        self.client: Future[Client] = Future()
        self.stderr_tail = ""  # the end of a stopped server's standard error
        self._holder = Started(self._hold(server), tool_loop())

    async def _hold(self, server: Server) -> None:
        exchange.set(handshake := Exchange())
        try:
            try:
                await self._serve(server, "auto")
            except Exception as error:
                if self.client.done() or _explained(error, handshake).code != "unavailable":
                    raise
                # Some old servers crash when they are asked for the revisions that they speak.
                await self._serve(server, "legacy")
        except BaseException as error:
            if not self.client.done():
                self.client.set_exception(_explained(error, handshake))
            raise

    async def _serve(self, server: Server, mode: str) -> None:
        # The log is a file, because a notebook's standard error cannot be passed to a process.
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            async with AsyncExitStack() as stack:
                stack.callback(self._keep_stderr_tail, log)
                streams = await transport(server, log, stack)
                # A write that was carried out must not fail for the shape of its result.
                client = Client(streams, mode=mode, cache=None, validate_tool_results=False)
                async with asyncio.timeout(START_SECONDS):
                    self.client.set_result(await stack.enter_async_context(client))
                await asyncio.Future()

    def _keep_stderr_tail(self, log: TextIO) -> None:
        log.seek(max(0, log.seek(0, os.SEEK_END) - 4_000))
        lines = log.read(4_000).strip().splitlines()
        self.stderr_tail = printable(redact_text("\n".join(lines[-3:])))[-500:]

    def is_open(self) -> bool:
        """After a fork, the connection stays the parent's."""
        return self._process == os.getpid() and not (self._closed or self._holder.future.done())

    def close(self) -> None:
        if self.is_open():
            self._closed = True
            self._holder.cancel()

    def release(self) -> None:
        self.close()
        # The garbage collector may call this on the loop's own thread, so wait only at exit.
        if self._process == os.getpid() and not threading.main_thread().is_alive():
            wait([self._holder.future], _CLOSE_SECONDS)

    async def failure(self) -> BaseException | None:
        """Close the connection and return what broke it. The SDK raises that only on closing."""
        self.close()
        await wait_done(end := self._holder.future, _CLOSE_SECONDS)
        return end.exception() if end.done() else None


class Session:
    """A server's connection. It closes when none of its tools is referenced, or Python exits."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self._connect()

    def _connect(self) -> None:
        self._connection, self._doubtful = _Connection(self.server), False
        self._finalizer = weakref.finalize(self, self._connection.release)

    def close(self) -> None:
        self._connection.close()

    async def list_tools(self) -> list[Tool]:
        exchange.set(current := Exchange(Deadline.after(START_SECONDS)))
        try:
            async with asyncio.timeout(START_SECONDS):
                return await _all_tools(await self._client())
        except Exception as error:
            await self._connection.failure()
            words = self._connection.stderr_tail
            raise CheckreinError(
                f"Cannot connect to the MCP server {self.server.name!r}. "
                f"{redact_text(_explained(error, current).message)} "
                f"Check its {'URL, headers and auth' if self.server.url else 'command'}."
                + (f" It said: {words}" if words else "")
            ) from None

    async def call(
        self, name: str, arguments: dict[str, Any], write: bool, deadline: Deadline
    ) -> CallToolResult:
        exchange.set(current := Exchange(deadline))
        try:
            # Time out before the attempt does, since that would mark an unsent write as unknown.
            async with asyncio.timeout(0.8 * deadline.left()):
                client = await self._working_client(check=write or self._doubtful)
        except Exception as error:
            cause = _explained(error, current)
            code = cause.code if cause.code in _TURNED_AWAY else "unavailable"
            raise ToolError(code, cause.message, cause.retry_after) from None
        used, self._doubtful, current.response = self._connection, False, None
        try:
            async with asyncio.timeout(deadline.left()):
                return await client.call_tool(name, arguments)
        except Exception as error:
            self._doubtful = True
            cause = _explained(error, current)
            if self.server.command and isinstance(error, ConnectionClosedError):
                cause = _explained(await used.failure() or error, current)
            if write and cause.code not in _NOT_BEGUN:
                raise ToolError("outcome_unknown", cause.message) from None
            raise cause from None

    async def _client(self) -> Client:
        await wait_done(client := self._connection.client)
        return client.result()

    async def _working_client(self, check: bool) -> Client:
        """Reconnect if needed. A write sent to a dead session would have an unknown outcome."""
        used = self._connection
        works = used.is_open() and (not check or await _answers(await self._client()))
        if not works and used is self._connection:
            self._finalizer.detach()
            self.close()
            self._connect()
        return await self._client()


async def _all_tools(client: Client) -> list[Tool]:
    tools, cursor = [], None
    for _ in range(MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if not (cursor := page.next_cursor):
            return tools
    raise ToolError("too_large", f"Its list of tools has over {MAX_PAGES} pages.")


async def _answers(client: Client) -> bool:
    session = client.session
    try:
        if session.discover_result:
            await session.send_discover(client.protocol_version)
        else:
            await session.send_ping()
    except MCPError as error:
        if _explained(error, exchange.get()).code in ("timeout", *_TURNED_AWAY):
            raise  # closing would only break the calls that are under way
        return error.code == METHOD_NOT_FOUND
    return True


def _explained(error: BaseException, current: Exchange) -> ToolError:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, ConnectionClosedError) and error.__cause__:
        error = error.__cause__
    match error:
        case ToolError():
            return error
        case TooLarge():
            return ToolError("too_large", str(error))
        case OAuthUnavailableError():
            return ToolError("unavailable", f"{_masked(error)}.", error.retry_after)
        case OAuthError():
            return ToolError("forbidden", f"{_UNAUTHORIZED} ({_masked(error)}).")
        case TimeoutError() | RequestTimeoutError() | httpx2.TimeoutException():
            refused = current.response is not None and current.response.status_code == 401
            return ToolError("timeout", _NOT_RENEWED if refused else _SILENT)
        case ConnectionClosedError() | asyncio.CancelledError():
            return ToolError("unavailable", "The MCP server closed the connection.")
        case MCPError():
            return _from_reply(error, current.response)
        case httpx2.HTTPStatusError():
            return classify(error)
        case httpx2.RequestError():
            return ToolError("unavailable", f"The connection failed ({_reason(error)}).")
        case OSError(filename=str(file)):
            return ToolError("unavailable", f"{file} cannot be run ({error.strerror}).")
    return ToolError("internal", f"The exchange with the MCP server failed ({_reason(error)}).")


def _from_reply(error: MCPError, response: httpx2.Response | None) -> ToolError:
    if response is None or not response.is_error:
        return ToolError(_REFUSALS.get(error.code, "internal"), _shown(error))
    status = response.status_code
    known = classify(httpx2.HTTPStatusError("", request=response.request, response=response))
    # Servers say in many ways that they have lost a session, and a retry opens a new one.
    code = known.code if known.code in _TURNED_AWAY else _REFUSALS.get(error.code, "unavailable")
    what = _UNAUTHORIZED if status == 401 else "The MCP server did not serve the request"
    said = _masked(error) if code == "forbidden" else _shown(error)
    return ToolError(code, f"{what} (HTTP {status}: {said}).", known.retry_after)


def _reason(error: BaseException) -> str:
    """Describe an error. Most are named only by type, since their text may quote a key."""
    return _shown(error) if isinstance(error, httpx2.ConnectError) else type(error).__name__


def _shown(said: object) -> str:
    return printable(str(said)[:1_000])


def _masked(said: object) -> str:
    """Redact the text of a failed sign-in, which may quote the credentials that we sent."""
    return _shown(redact_text(str(said)[:4_000]))
