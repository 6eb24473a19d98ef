"""One lasting session with an MCP server, reopened when it breaks. It runs on the tool loop."""

import asyncio
import itertools
import logging
import os
import tempfile
import weakref
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future, wait
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from typing import Any, TextIO

from mcp import Client, ConnectionClosedError, MCPError, types
from mcp.types import CallToolResult, InputRequiredResult, Tool

from checkrein.errors import CheckreinError, ToolError
from checkrein.redaction import printable, redact_text
from checkrein.runtime import shutdown
from checkrein.runtime.concurrency import Started, tool_loop, wait_done
from checkrein.runtime.timing import Deadline
from checkrein.tools.builtin.mcp_config import Server
from checkrein.tools.builtin.mcp_errors import TURNED_AWAY, explained, is_refusal
from checkrein.tools.builtin.mcp_transports import Exchange, exchange, transport

START_SECONDS = 60  # npx and uvx download a server on its first start
MAX_PAGES = 1_000
STALE_SECONDS = 60  # for which a read may rest on a listing that has expired
_CLOSE_SECONDS = 6
_ASKS = "The MCP server asked for more input, which this client cannot give."

# Without a handler, Python would print the SDK's tracebacks for faults that are reported anyway.
logging.getLogger("mcp").addHandler(logging.NullHandler())


@dataclass(frozen=True)
class Listing:
    """A server's tools, by its own names for them."""

    tools: Mapping[str, Tool]
    expires: Deadline  # until then, the server has said that it need not be asked again


class _Connection:
    """The SDK's client must be entered and left by one task, so a task holds it."""

    def __init__(self, server: Server) -> None:
        self._process, self._closed = os.getpid(), False
        self.client: Future[Client] = Future()
        self.stderr_tail = ""  # the end of a stopped server's standard error
        self.notices = 0  # how often there has been reason to think that the tools have changed
        self.used = asyncio.Event()
        self._holder = Started(self._hold(server), tool_loop())
        _connections.add(self)
        self._holder.future.add_done_callback(lambda _: _connections.discard(self))

    async def _hold(self, server: Server) -> None:
        exchange.set(handshake := Exchange())
        try:
            try:
                await self._serve(server, "auto")
            except Exception as error:
                if self.client.done() or explained(error, handshake).code != "unavailable":
                    raise
                # Some old servers crash when they are asked for the revisions that they speak.
                await self._serve(server, "legacy")
        except BaseException as error:
            if not self.client.done():
                self.client.set_exception(explained(error, handshake))
            raise

    async def _serve(self, server: Server, mode: str) -> None:
        # The log is a file, because a notebook's standard error cannot be passed to a process.
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            async with AsyncExitStack() as stack:
                stack.callback(self._keep_stderr_tail, log)
                streams = await transport(server, log, stack)
                # A write that was carried out must not fail for the shape of its result.
                client = Client(
                    streams,
                    mode=mode,
                    cache=None,
                    validate_tool_results=False,
                    message_handler=self._hear,
                )
                async with asyncio.timeout(START_SECONDS):
                    self.client.set_result(await stack.enter_async_context(client))
                await self._subscribe(client)
                await asyncio.Future()

    async def _hear(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self.notices += 1

    async def _subscribe(self, client: Client) -> None:
        """Ask for notices of changes. Since revision 2026-07-28, none is sent unasked."""
        able = client.server_capabilities.tools
        while client.session.discover_result and able and able.list_changed:
            with suppress(Exception):  # the list is still read before each write
                async with client.listen(tools_list_changed=True) as changes:
                    self.notices += 1  # for what has changed while nobody listened
                    async for _ in changes:
                        self.notices += 1
                self.notices += 1
            self.used.clear()
            await self.used.wait()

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

    def wait_closed(self, deadline: Deadline) -> None:
        if self._process == os.getpid():
            wait([self._holder.future], max(0.0, deadline.left()))

    async def failure(self) -> BaseException | None:
        """Close the connection and return what broke it. The SDK raises that only on closing."""
        self.close()
        await wait_done(end := self._holder.future, _CLOSE_SECONDS)
        return end.exception() if end.done() else None


_connections: set[_Connection] = set()  # those that have not ended


def _close_all() -> None:
    connections, deadline = list(_connections), Deadline.after(_CLOSE_SECONDS)
    for each in connections:
        each.close()
    for each in connections:
        each.wait_closed(deadline)


shutdown.at_exit(_close_all)


class Session:
    """A server's connection. It closes when nothing refers to it, or Python exits."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self.listing = Listing({}, Deadline.after(0))
        self._requests, self._newest = itertools.count(), -1  # of listings, which may overlap
        self._connect()

    def _connect(self) -> None:
        self._connection = _Connection(self.server)
        self._heard: int | None = None  # the notices that the listing covers; None when in doubt
        self._finalizer = weakref.finalize(self, self._connection.close)
        self._finalizer.atexit = False  # a started write may still need the connection

    def close(self) -> None:
        self._connection.close()

    @property
    def has_news(self) -> bool:
        """Whether the server has announced a change since its tools were listed."""
        return self._heard is not None and self._heard != self._connection.notices

    async def open(self) -> None:
        """Read the first listing, or raise an error that tells the developer what to check."""
        exchange.set(current := Exchange(Deadline.after(START_SECONDS)))
        try:
            async with asyncio.timeout(START_SECONDS):
                await self._list()
        except Exception as error:
            await self._connection.failure()
            words = self._connection.stderr_tail
            raise CheckreinError(
                f"Cannot connect to the MCP server {self.server.name!r}. "
                f"{redact_text(explained(error, current).message)} "
                f"Check its {'URL, headers and auth' if self.server.url else 'command'}."
                + (f" It said: {words}" if words else "")
            ) from None

    async def relist(self, deadline: Deadline) -> Client:
        """Read the listing again, over a new connection if the old one has broken."""
        exchange.set(current := Exchange(deadline))
        used = self._connection
        try:
            async with asyncio.timeout(deadline.left()):
                if used.is_open():
                    try:
                        return await self._list()
                    except MCPError as error:
                        if not self._is_lost(explained(error, current)):
                            raise  # closing would only break the calls that are under way
                if used is self._connection:
                    self._finalizer.detach()
                    self.close()
                    self._connect()
                return await self._list()
        except Exception as error:
            self._heard, cause = None, explained(error, current)
            code = cause.code if cause.code in TURNED_AWAY else "unavailable"
            raise ToolError(code, cause.message, cause.retry_after) from None

    def _is_lost(self, error: ToolError) -> bool:
        """Over HTTP, servers say in many ways that they have lost a session."""
        if self.server.command:
            return error.code == "unavailable"
        return error.code not in ("timeout", *TURNED_AWAY)

    async def _list(self) -> Client:
        used = self._connection
        await wait_done(used.client)
        client, number, heard = used.client.result(), next(self._requests), used.notices
        used.used.set()
        listing = await _read_listing(client)
        if number > self._newest:
            self.listing, self._newest = listing, number
            self._heard = heard if used is self._connection else None
        return client

    async def call(
        self,
        name: str,
        arguments: dict[str, Any],
        write: bool,
        deadline: Deadline,
        check: Callable[[Deadline], Awaitable[None]],
    ) -> CallToolResult:
        """Call a tool, unless `check` refuses it once the listing is up to date.

        A write always follows a new listing. That also shows that the session is alive, since a
        write that is sent to a dead one would have an unknown outcome.
        """
        # Time out before the attempt does, since that would mark an unsent write as unknown.
        early, used = Deadline.after(0.8 * deadline.left()), self._connection
        is_old = self.listing.expires.left() < -STALE_SECONDS
        if write or is_old or self._heard != used.notices or not used.is_open():
            client = await self.relist(early)
        else:
            client = used.client.result()
        await check(early)
        exchange.set(current := Exchange(deadline))
        used, begun = self._connection, False
        try:
            async with asyncio.timeout(deadline.left()):
                # The client's own method would send the call again to a tool that has changed.
                reply = await client.session.call_tool(name, arguments, allow_input_required=True)
                if not isinstance(reply, InputRequiredResult):
                    return reply
                begun = True
                if reply.input_requests:
                    raise ToolError("rejected", _ASKS)
                return await client.call_tool(name, arguments, request_state=reply.request_state)
        except Exception as error:
            self._heard, cause = None, explained(error, current)
            if self.server.command and isinstance(error, ConnectionClosedError):
                cause = explained(await used.failure() or error, current)
            if write and (begun or not is_refusal(error, current)):
                raise ToolError("outcome_unknown", cause.message) from None
            raise cause from None


async def _read_listing(client: Client) -> Listing:
    tools: dict[str, Tool] = {}
    cursor: str | None = None
    asked: set[str | None] = set()
    lifetimes = []
    # Any cursor is valid, even an empty one. Some servers send that one with their last page all
    # the same, and answer it with the first page or an error.
    while cursor not in asked:
        if len(asked) == MAX_PAGES:
            raise ToolError("too_large", f"Its list of tools has over {MAX_PAGES:,} pages.")
        asked.add(cursor)
        try:
            page = await client.list_tools(cursor=cursor)
        except MCPError as error:
            if cursor == "" and error.code in (types.INVALID_PARAMS, types.INTERNAL_ERROR):
                break
            if error.code == types.METHOD_NOT_FOUND and not client.server_capabilities.tools:
                break  # it has only resources or prompts
            raise
        for each in page.tools:
            tools.setdefault(each.name, each)
        lifetimes.append(page.ttl_ms / 1_000)
        cursor = page.next_cursor
    return Listing(tools, Deadline.after(min(lifetimes, default=0)))
