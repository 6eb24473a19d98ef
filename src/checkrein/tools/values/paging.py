"""Shows a large value in pages. Each page is valid JSON and says what it covers."""

import math
from itertools import islice
from typing import Any

from checkrein.errors import ToolError
from checkrein.runtime.tokens import estimate_tokens
from checkrein.tools.values import as_data, coverage, embedded_json

SMALL_PAGE, _LARGE_PAGE = 4_000, 50_000
_FRAME = 70  # tokens that the statement of coverage takes


def page_for(window: int) -> int:
    """Return how many tokens of a result are shown at once, unless its tool says otherwise."""
    return min(max(SMALL_PAGE, (window - 24_000) // 2), _LARGE_PAGE)


def size(value: Any, limit: int) -> float:
    """Estimate the tokens of `value`. Return infinity as soon as it is plainly over `limit`."""
    left, waiting = limit * 4, [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, str | list | dict) and (left := left - len(item)) < 0:
            return math.inf
        if isinstance(item, list | dict):
            waiting += item.values() if isinstance(item, dict) else item
    return estimate_tokens(as_data(value))


def page(whole: Any, source: str, limit: int, path: str = "", offset: int = 0) -> dict[str, Any]:
    """Return one page of the part of `whole` at `path`, a JSON pointer, starting at `offset`."""
    value = _follow(whole, path)
    if not offset and size(value, limit) <= limit:
        return {"data": value}
    value = embedded_json(value)
    if not offset and (key := _bulk(value, limit)) is not None:
        room = limit - int(size({**value, key: None}, limit))
        inner = page(whole, source, room, _child(path, key))
        return {**inner, "data": {**value, key: inner["data"]}}
    if not isinstance(value, str | list | dict):
        return {"data": value}
    if offset >= len(value):
        raise ToolError("invalid_arguments", f"offset: must be below {len(value)}.")
    room = max(limit - _FRAME, 40)
    data = _text(value, offset, room) if isinstance(value, str) else None
    data = data or _members(value, offset, room, source, path)
    end, where = offset + len(data), {"path": path} if path else {}
    more = {"read_result": {"source": source, **where, "offset": end}} if end < len(value) else None
    unit = {str: "characters", list: "items", dict: "fields"}[type(value)]
    return {"data": data, "page": {**where, **coverage(unit, offset, len(data), len(value), more)}}


def _bulk(value: Any, limit: int) -> str | None:
    """Return the name of the one field that makes an object large, such as its rows."""
    if not isinstance(value, dict) or not 0 < len(value) <= 100:
        return None
    key: str = max(value, key=lambda name: size(value[name], limit))
    return key if size({**value, key: None}, limit) <= limit / 2 else None


def _text(text: str, offset: int, room: int) -> str:
    part = text[offset : offset + room * 4]
    while (tokens := estimate_tokens(as_data(part))) > room:
        part = part[: int(len(part) * room / tokens * 0.95)]
    line = part.rfind("\n") + 1
    return part[:line] if line > len(part) / 2 and offset + len(part) < len(text) else part


def _members(value: Any, offset: int, room: int, source: str, path: str) -> Any:
    taken: dict[Any, Any] = {}
    left: float = room
    for key, item in islice(
        value.items() if isinstance(value, dict) else enumerate(value), offset, None
    ):
        if size(item, room) > room:
            item = {"too_large": {"read_result": {"source": source, "path": _child(path, key)}}}
        left -= 1 + size({key: item} if isinstance(value, dict) else item, room)
        if left < 0 and taken:
            break
        taken[key] = item
    return taken if isinstance(value, dict) else list(taken.values())


def _child(path: str, key: object) -> str:
    return f"{path}/{str(key).replace('~', '~0').replace('/', '~1')}"


def _follow(value: Any, path: str) -> Any:
    for step in path.removeprefix("/").split("/") if path else ():
        value, key = embedded_json(value), step.replace("~1", "/").replace("~0", "~")
        try:
            value = value[int(key)] if isinstance(value, list) else value[key]
        except (LookupError, TypeError, ValueError):
            raise ToolError("invalid_arguments", f"path: there is no {key[:60]!r}.") from None
    return value
