"""Explains a failed exchange with an MCP server, and says whether its tool may have run."""

import asyncio

import httpx2
from mcp import ConnectionClosedError, MCPError, RequestTimeoutError, types
from mcp.client.oauth import OAuthError, OAuthUnavailableError

from checkrein.errors import Code, ToolError
from checkrein.redaction import printable, redact_text
from checkrein.tools.builtin.mcp_transports import Exchange, TooLarge
from checkrein.tools.faults import classify

TURNED_AWAY: tuple[Code, ...] = ("forbidden", "rate_limited")  # by HTTP, before the server acts
# What the protocol's errors mean. JSON-RPC's own two for a malformed message are not among them,
# because the SDK also uses those for a reply that it cannot read.
_MEANINGS: dict[int, tuple[Code, str]] = {
    types.INVALID_PARAMS: ("invalid_arguments", ""),
    types.METHOD_NOT_FOUND: ("not_found", ""),
    types.HEADER_MISMATCH: ("unavailable", ""),
    types.UNSUPPORTED_PROTOCOL_VERSION: ("unavailable", ""),
    types.MISSING_REQUIRED_CLIENT_CAPABILITY: (
        "rejected",
        "The tool needs a feature of MCP that this client does not have. ",
    ),
    types.URL_ELICITATION_REQUIRED: (
        "forbidden",
        "The user must first complete a step on the server's own site, such as signing in. ",
    ),
}
# By these, MCP lets a server say that a call must be made again once something is in place.
_NOT_YET = (types.MISSING_REQUIRED_CLIENT_CAPABILITY, types.URL_ELICITATION_REQUIRED)
_UNAUTHORIZED = "Authorization failed: the credentials are missing, wrong or expired"
_NOT_RENEWED = "The MCP server refused the credentials (HTTP 401), and time ran out after that."
_SILENT = "The MCP server gave no answer in time."


def is_refusal(error: BaseException, current: Exchange) -> bool:
    """Return whether it is certain that a call was turned down before its tool began.

    A general JSON-RPC error does not show that. A tool can raise one after its change, or pass one
    on from another server, and the SDKs then choose HTTP 400 or 404 by its code.
    """
    if isinstance(error, MCPError) and error.code in _NOT_YET:
        return True
    response = current.response
    if response is not None and not response.is_error:  # it was accepted, whatever failed since
        return False
    if isinstance(error, MCPError) and not isinstance(error, ConnectionClosedError):
        return response is not None and classify(_status_error(response)).code in TURNED_AWAY
    return explained(error, current).code in TURNED_AWAY


def explained(error: BaseException, current: Exchange) -> ToolError:
    """Return the error for the model, as it would be for a read."""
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
    meant, meaning = _MEANINGS.get(error.code, (None, ""))
    if response is None or not response.is_error:
        return ToolError(meant or "internal", meaning + _shown(error))
    status = response.status_code
    known = classify(_status_error(response))
    # Servers say in many ways that they have lost a session, and a retry opens a new one.
    code = known.code if known.code in TURNED_AWAY else meant or "unavailable"
    what = _UNAUTHORIZED if status == 401 else "The MCP server did not serve the request"
    said = _masked(error) if code == "forbidden" else _shown(error)
    return ToolError(code, f"{meaning}{what} (HTTP {status}: {said}).", known.retry_after)


def _status_error(response: httpx2.Response) -> httpx2.HTTPStatusError:
    return httpx2.HTTPStatusError("", request=response.request, response=response)


def _reason(error: BaseException) -> str:
    """Describe an error. Most are named only by type, since their text may quote a key."""
    return _shown(error) if isinstance(error, httpx2.ConnectError) else type(error).__name__


def _shown(said: object) -> str:
    return printable(str(said)[:1_000])


def _masked(said: object) -> str:
    """Redact the text of a failed sign-in, which may quote the credentials that we sent."""
    return _shown(redact_text(str(said)[:4_000]))
