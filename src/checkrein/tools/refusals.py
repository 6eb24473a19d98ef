"""A write that its service plainly refused, for a tool with `trust_refusals`.

The errors of httpx and requests have the same shape, so neither is imported.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from checkrein.errors import ToolError
from checkrein.tools.faults import classify

_STATUSES = (400, 401, 403, 404, 422)
_CHANGING = ("POST", "PUT", "PATCH", "DELETE")
_READ = 20_000  # characters of a body; a longer one is no plain reason
_SHOWN = 500
_PUBLIC = ("accept", "content-", "connection", "host", "user-agent")
_SHORTEST_SECRET = 6


def is_refusal(error: BaseException) -> bool:
    """Not if something else may have taken effect first: the write before a read that failed,
    a request that was then redirected, or one whose failure the tool was handling."""
    with suppress(AttributeError, RuntimeError, TypeError):
        response = error.response  # type: ignore[attr-defined]
        return (
            response.status_code in _STATUSES
            and response.request.method in _CHANGING
            and all(earlier.status_code in (307, 308, 401) for earlier in response.history)
            and error.__context__ is None
        )
    return False


def refusal(error: Any, args: Any, redact: Callable[[Any], Any]) -> ToolError:
    """What the model is told. It may block, since the body may still have to be read."""
    known, reason = classify(error), ""
    with suppress(Exception):  # a streamed body may be gone, and the status is enough
        reason = _reason(error.response, json.dumps(args, ensure_ascii=False), redact)
    quoted = f" Its reason, as data: {reason}" if reason else ""
    return ToolError(known.code, f"{known.message} Nothing was changed.{quoted}")


def _reason(response: Any, args: str, redact: Callable[[Any], Any]) -> str:
    text = response.text.strip()
    if len(text) > _READ or text[:9].lower().startswith(("<!doctype", "<html")):
        return ""
    with suppress(ValueError):  # JSON may spell any character as an escape
        text = json.dumps(json.loads(response.content), ensure_ascii=False)
    for secret in sorted(_carried(response.request), key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET and secret not in args:
            text = text.replace(secret, "[redacted:request]")
    text = " ".join(redact(text).split())
    return text if len(text) <= _SHOWN else text[:_SHOWN] + "…"


def _carried(request: Any) -> set[str]:
    """The values of its headers and query, since a service may quote the key that it refuses."""
    headers = [v for name, v in request.headers.items() if not name.lower().startswith(_PUBLIC)]
    query = [value for _, value in parse_qsl(urlsplit(str(request.url)).query)]
    words = (word for value in headers for word in value.replace(";", " ").split())
    return {*query, *(part for word in words for part in (word, word.partition("=")[2]))}
