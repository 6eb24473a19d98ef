"""Turns a tool's exception into a stable code. Its text does not go to the model."""

import errno
from collections.abc import Iterator
from contextlib import suppress

from checkrein.errors import Code, ToolError
from checkrein.runtime.timing import retry_after

_STATUSES: dict[int, Code] = {
    400: "invalid_arguments",
    401: "forbidden",
    403: "forbidden",
    404: "not_found",
    408: "timeout",
    410: "not_found",
    413: "too_large",
    422: "invalid_arguments",
    429: "rate_limited",
    501: "internal",
    504: "timeout",
}
# Matched by name, so that requests, httpx, aiohttp, urllib, redis and the like need no import.
_CLASSES: tuple[tuple[tuple[str, ...], Code, str], ...] = (
    (("Timeout",), "timeout", "The service did not answer in time."),
    (
        ("Connect", "NetworkError", "RemoteProtocolError", "Disconnected", "IncompleteRead"),
        "unavailable",
        "The service could not be reached.",
    ),
    (("gaierror",), "unavailable", "The service's address could not be found."),
    (("PermissionError",), "forbidden", "Access was denied."),
    (("FileNotFoundError",), "not_found", "No such file."),
)
_UNREACHABLE = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH)


class Explained(Exception):
    """A failure whose text is meant for the model. It does not say that nothing was changed."""


class FailedResponse(Exception):
    """Stands for an HTTP response with an error status that a tool has returned, and not raised."""

    def __init__(self, response: object) -> None:
        super().__init__("The tool returned an HTTP response with an error status.")
        self.response = response


def failure_in(result: object) -> BaseException | None:
    """Return the error that a result is: an exception, or an HTTP client's failed response."""
    if isinstance(result, BaseException):
        return result
    if hasattr(type(result), "headers") or hasattr(type(result), "raise_for_status"):
        return FailedResponse(result) if _from_status(FailedResponse(result)) else None
    return None


def classify(error: BaseException) -> ToolError:
    known = _classified(error)
    if isinstance(error, Explained):
        return ToolError(known.code, str(error), known.retry_after)
    return known


def _classified(error: BaseException) -> ToolError:
    with suppress(Exception):  # its attributes are a client's code, and its headers a server's text
        if known := _known(error):
            return known
    return ToolError("internal", "The tool failed unexpectedly.")


def _known(error: BaseException) -> ToolError | None:
    for cause in _causes(error):
        if isinstance(cause, ToolError):
            return cause
        if from_status := _from_status(cause):
            return from_status
        if isinstance(cause, OSError) and cause.errno in _UNREACHABLE:
            return ToolError("unavailable", "The service could not be reached.")
        names = " ".join(kind.__name__ for kind in type(cause).__mro__)
        for words, code, message in _CLASSES:
            if any(word in names for word in words):
                return ToolError(code, message)
    return None


def _causes(error: BaseException) -> Iterator[BaseException]:
    cause: object = error
    for _ in range(5):
        if not isinstance(cause, BaseException):
            return
        yield cause
        inner = cause.exceptions[0] if isinstance(cause, BaseExceptionGroup) else None
        cause = inner or cause.__cause__ or getattr(cause, "reason", None)


def _from_status(error: BaseException) -> ToolError | None:
    for holder in (getattr(error, "response", None), error):
        status = getattr(holder, "status_code", None) or getattr(holder, "status", None)
        if isinstance(status, int) and 400 <= status < 600:
            code = _STATUSES.get(status, "unavailable" if status >= 500 else "rejected")
            headers = getattr(holder, "headers", None)
            wait = retry_after(headers.get("Retry-After")) if headers else None
            return ToolError(code, f"The service answered HTTP {status}.", wait)
    return None
