"""Gives each principal a session of their own, if a server's credentials depend on who asks."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import httpx2
from cachetools import LRUCache

from checkrein.errors import CheckreinError, ToolError, UsageError
from checkrein.runtime.settings import takes
from checkrein.runtime.timing import Deadline
from checkrein.state.principal import Principal
from checkrein.tools.builtin.mcp_config import Server
from checkrein.tools.builtin.mcp_session import Session
from checkrein.tools.builtin.mcp_transports import result_of

MAX_SESSIONS = 100  # of one server; the one that was used longest ago is closed when its calls end

log = logging.getLogger("checkrein.tools")


@dataclass(frozen=True, repr=False)
class Credentials:
    """The options of `mcp_tools` that say who calls. Each may be a function of the principal."""

    env: Any
    headers: Any
    auth: Any

    def check(self, servers: list[Server]) -> None:
        """Refuse credentials that would go to no server, or to several."""
        for name, value in vars(self).items():
            if callable(value) and not takes(value, 1) and not (name == "auth" and takes(value, 0)):
                raise UsageError(f"A function in {name}= takes one argument, the principal.")
            kind = "command" if name == "env" else "URL"
            is_for_one = callable(value) or (name == "auth" and value is not None)
            if is_for_one and sum(bool(each.command) == (name == "env") for each in servers) != 1:
                raise UsageError(
                    f"{name}= holds the credentials for one {kind}. Name exactly one such server."
                )

    def functions(self, server: Server) -> dict[str, Callable[[Principal], Any]]:
        """Return those for this server that are functions of the principal."""
        if server.command:
            return {"env": self.env} if callable(self.env) else {}
        found = {"headers": self.headers} if callable(self.headers) else {}
        is_personal = callable(self.auth) and not takes(self.auth, 0)
        return found | ({"auth": self.auth} if is_personal else {})

    async def applied(self, server: Server, principal: Principal | None) -> Server:
        """Return the server with a principal's credentials, or with only the shared ones."""
        values: dict[str, Any] = {"env": self.env, "headers": {}, "auth": None}
        if server.url:
            values = {"env": {}, "headers": self.headers, "auth": self.auth}
        for name, function in self.functions(server).items():
            values[name] = None
            if principal is not None:
                ask = partial(_asked, name, function, principal)
                values[name] = await ask()
                if name == "auth" and not isinstance(values[name], httpx2.Auth):
                    values[name] = ask  # a token is asked for before each request
        return server.given(values["env"] or {}, values["headers"] or {}, values["auth"])


class _NoCredentials(CheckreinError):
    pass


async def _asked(name: str, function: Callable[[Principal], Any], principal: Principal) -> Any:
    try:
        found = await result_of(partial(function, principal))
    except Exception as error:  # named only by type, since its text may quote a key
        raise _NoCredentials(
            f"The function in {name}= raised {type(error).__name__} for {principal.id!r}."
        ) from None
    if not found:
        raise _NoCredentials(f"The function in {name}= has no credentials for {principal.id!r}.")
    return found


class Sessions:
    """The sessions of one server. They are used on the tool loop."""

    def __init__(self, server: Server, credentials: Credentials, first: Session) -> None:
        """`first` lists the tools. It also serves the calls, if all share their credentials."""
        self.first, self._server, self._credentials = first, server, credentials
        self._own: LRUCache[Principal, Session] = LRUCache(MAX_SESSIONS)

    async def of(self, principal: Principal, deadline: Deadline) -> Session:
        """Return a principal's session. One who has no credentials never gets another's."""
        if not self._credentials.functions(self._server):
            return self.first
        try:
            async with asyncio.timeout(deadline.left()):
                server = await self._credentials.applied(self._server, principal)
        except TimeoutError:
            raise ToolError("unavailable", "The user's credentials did not come in time.") from None
        except CheckreinError as error:
            log.warning("The MCP server %r was not called. %s", self._server.name, error)
            self.forget(principal)
            raise ToolError("forbidden", "The user has no credentials for this tool.") from None
        session = self._own.get(principal)
        if not session or replace(server, auth=session.server.auth) != session.server:
            session = self._own[principal] = Session(server)
        return session

    def forget(self, principal: Principal) -> None:
        """Let the principal's next call open a new session, with the credentials of that time."""
        self._own.pop(principal, None)
