"""The tools of MCP servers, declared like any others so that they pass the same gates."""

import os
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from langchain_core.tools import StructuredTool

from checkrein.errors import CheckreinError, UsageError, missing_extra
from checkrein.runtime.concurrency import Started, tool_loop
from checkrein.runtime.settings import NONE, check_settings, instance_of
from checkrein.state.principal import Principal

if TYPE_CHECKING:
    from httpx2 import Auth

    from checkrein.tools.builtin.mcp_catalog import Catalog

Strings = Mapping[str, str]
Personal = Callable[[Principal], Strings | Awaitable[Strings | None] | None]
Token: TypeAlias = "Callable[[], str | Awaitable[str]]"
PersonalAuth: TypeAlias = "Callable[[Principal], str | Auth | Awaitable[str | Auth | None] | None]"

_NOBODY = "If it lists its tools only to a known user, pass list_as=Principal(...)."


def mcp_tools(
    server: str | os.PathLike[str] | Sequence[str] | Mapping[str, Any],
    *,
    trusted: bool = False,
    env: Strings | Personal | None = None,
    headers: Strings | Personal | None = None,
    auth: "Auth | Token | PersonalAuth | None" = None,
    list_as: Principal | None = None,
    timeout: float = 30,
    targets: Mapping[str, Collection[str]] | None = None,
) -> list[StructuredTool]:
    """Connect to an MCP server and return its tools. It needs the `mcp` extra.

    The connection stays open while any of the tools is in use. An agent that has them follows the
    server's list when it changes.

    `env`, `headers` and `auth` may each be a function of the principal, sync or async. Every
    principal then has a session of their own. If the function raises or returns nothing, the call
    is refused.

    The 100 sessions that were used last stay open, and a broken one is opened again. A server has
    60 seconds to start, and a message may have 16 MB. A URL uses streamable HTTP, or SSE if its
    path ends in `/sse`. The server gets only the arguments that were asked for, but hooks, quotas
    and `once_per` also see the defaults of the schema. A task waits 2 seconds for a new list of
    tools, and then goes on with the old one. A new tool is offered only if the agent has all of the
    server's tools, and none was declared again. A result is the server's structured content, or
    else its text. Images and files become attachments.

    A configuration file is JSON with comments, TOML or YAML. Its servers stand at the top level, or
    under `mcpServers`, `mcp_servers`, `servers`, `context_servers` or `mcp`. If there are several,
    each tool's name starts with its server's. Where a name cannot hold that, as with Chinese, the
    description and the reason for an approval name the server. These keys are read:

    - For a command: `command`, `args`, `cwd`, `env`, `environment`, `envFile`, `env_vars`.
    - For a URL: `url`, `serverUrl`, `httpUrl`, `baseUrl`, `type`, `transport`, `headers`,
      `http_headers`, `env_http_headers`, `bearer_token_env_var`.
    - To choose tools: `includeTools`, `enabled_tools`, `tools`, `excludeTools`, `disabledTools`,
      `disabled_tools`.
    - To leave the server out: `disabled`, `enabled`.

    `${NAME}`, `${env:NAME}`, `{env:NAME}`, `${NAME:-default}`, `{file:path}`, `${workspaceFolder}`,
    `${CLAUDE_PLUGIN_ROOT}`, `${userHome}` and a leading `~/` are filled in. `${input:api-key}`
    reads the variable `API_KEY`.

    Args:
        server: A command line, a URL, the path of a configuration file, or such a file's content.
        trusted: Believe the server when it marks a tool read-only. All other tools are writes.
        env: Environment variables for a command. It gets these and a few basic ones, and not your
            whole environment.
        headers: HTTP headers for a URL.
        auth: A function that returns the current token, or an object of `mcp.client.oauth`. A
            function of the principal may return either a token or such an object. It needs HTTPS,
            except on loopback. The function is called before each request, so it should cache the
            token.
        list_as: The principal whose credentials read the list of tools. By default, nobody's do.
            Its `env` and `headers` are asked for only once.
        timeout: Seconds for each attempt of a call.
        targets: By tool name, the arguments whose values must have an origin.

    Raises:
        CheckreinError: The server cannot be started or reached.
    """
    try:
        from checkrein.tools.builtin.mcp_catalog import Catalog
        from checkrein.tools.builtin.mcp_credentials import Credentials, Sessions
        from checkrein.tools.builtin.mcp_files import servers_of
        from checkrein.tools.builtin.mcp_session import Session
    except ImportError as error:
        raise missing_extra("mcp", "Using an MCP server") from error
    check_settings("mcp_tools()", locals(), list_as=instance_of(Principal) | NONE)
    servers, credentials = servers_of(server), Credentials(env, headers, auth)
    credentials.check(servers)
    listing = [Started(credentials.applied(each, list_as), tool_loop()) for each in servers]
    sessions = [*map(Session, [each.future.result() for each in listing])]
    openings = [Started(session.open(), tool_loop()) for session in sessions]
    tools = []
    try:
        for each, session, opening in zip(servers, sessions, openings, strict=True):
            if failure := opening.future.exception():
                if list_as is None and credentials.functions(each):
                    raise CheckreinError(f"{failure} {_NOBODY}")
                raise failure
            prefix = f"{each.name}_" if len(servers) > 1 else ""
            catalog = Catalog(Sessions(each, credentials, session), prefix, trusted, timeout)
            tools += [(catalog, made) for made in catalog.declare()]
        return _with_targets(tools, targets or {})
    except BaseException:
        for session in sessions:
            session.close()
        raise


def _with_targets(
    tools: list[tuple["Catalog", StructuredTool]], targets: Mapping[str, Collection[str]]
) -> list[StructuredTool]:
    names = [each.name for _, each in tools]
    if not isinstance(targets, Mapping):
        raise UsageError('targets is a dict from tools to their arguments: {"send": ["to"]}.')
    if strange := [name for name in targets if name not in names]:
        raise UsageError(f"targets names {strange[0]!r}, but the tools are: {', '.join(names)}.")
    return [
        catalog.with_targets(each, targets[each.name]) if each.name in targets else each
        for catalog, each in tools
    ]
