"""Converts whatever a tool returns to plain JSON values, and those to text for the model."""

import json
import re
import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from checkrein.redaction.fields import named
from checkrein.tools.values.shapes import key_text, simpler, with_names

LARGEST_RESULT = 32_000_000  # characters, written as JSON
TOO_LARGE = f"The result is over {LARGEST_RESULT:,} characters. Ask for less."
_MAX_DEPTH = 100
_MESSAGE = 2_000  # characters; a longer text is data, and no message in place of the records
_CUT_OFF = "(the rest was not read)"
_WITHHELD = "(withheld: `fields` needs records whose values have names)"
# Markup, a printed record, two names with their values, or two lines of a table.
_RECORDS_AS_TEXT = re.compile(
    r"""<[/\w]|\{\s*['"]?\w+['"]?:|\w\(\w+=|\[\(|\w=.+\w=|\w[:：].+[,，;；] ?\w+[:：]"""
    r"|(?:[,\t|│:=：]|  ).*\n.*(?:[,\t|│:=：]|  )"
)

# Set where a tool runs, so that nothing goes on reading a result that nobody waits for.
given_up: ContextVar[threading.Event | None] = ContextVar("given_up", default=None)


@dataclass(frozen=True)
class Page:
    """Part of a larger result, returned by a tool that pages by itself.

    `next` holds the arguments that fetch the following page, and is None on the last.
    """

    items: Sequence[Any]
    total: int | None
    offset: int = 0
    next: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        # Here, so that a cursor is read, and a mistake is raised, inside the tool.
        conversion = _Conversion()
        given = with_names(self.items)
        lazy = isinstance(given, Iterator)
        items = map(conversion.spend, conversion.taken(given)) if lazy else given
        object.__setattr__(self, "items", list(items))
        object.__setattr__(self, "offset", int(self.offset))


def coverage(unit: str, offset: int, count: int, total: int | None, more: Any) -> dict[str, Any]:
    covers = f"{unit} {offset + 1}-{offset + count}" if count else f"no {unit}"
    return {"covers": covers, "total": total, "next": more}


def plain(value: Any, fields: Collection[str] = ()) -> Any:
    """Convert any value to JSON values. It never fails, since a write's result must be reported.

    Of each record it keeps the `fields`, if any are named. `a.b` names a key inside `a`.
    """
    return _Conversion().plain(value, fields, ())


class _Conversion:
    """Converts one result, and stops at the size limit however long the result is."""

    def __init__(self) -> None:
        self._left = LARGEST_RESULT
        self._given_up = given_up.get() or threading.Event()

    def taken(self, items: Iterable[Any]) -> Iterator[Any]:
        lazy = isinstance(items, Iterator)  # what a late write has already made is still kept
        for item in items:
            if self._left < 0 or (lazy and self._given_up.is_set()):
                yield _CUT_OFF
                return
            yield item

    def spend(self, value: Any) -> Any:
        self._left -= len(str(value)) + 1
        return value

    def plain(self, value: Any, fields: Collection[str], inside: tuple[int, ...]) -> Any:
        if len(inside) > _MAX_DEPTH or id(value) in inside:
            return self.spend("(nested too deeply)")
        try:
            if isinstance(value, Page):
                total, more = plain(value.total), plain(value.next)
                page = coverage("items", value.offset, len(value.items), total, more)
                return {"items": self.plain(value.items, fields, inside), "page": page}
            simple = simpler(value, [name.partition(".")[0] for name in fields])
            if fields and _has_no_names(simple := embedded_json(simple)):
                simple, fields = _WITHHELD, ()
            if simple is None or isinstance(simple, str | int | float):
                return self.spend(simple)
            self._left -= 2
            convert = self._record if isinstance(simple, dict) else self._list
            return convert(simple, fields, (*inside, id(value)))
        except Exception:
            return self.spend(f"(a {type(value).__name__} that JSON cannot hold)")

    def _record(self, value: Any, fields: Collection[str], inside: tuple[int, ...]) -> Any:
        kept = {}
        for key in self.taken(value):
            name = self.spend(key_text(key))
            inner = [each[len(name) + 1 :] for each in fields if each.startswith(f"{name}.")]
            if not fields or name in fields or inner or key is _CUT_OFF:
                kept[name] = self.plain(value.get(key), () if name in fields else inner, inside)
        return kept

    def _list(self, value: Any, fields: Collection[str], inside: tuple[int, ...]) -> Any:
        kept = []
        for item in self.taken(value):
            wanted = fields
            names, keys = named(item) if fields else ([], [])
            if listed := [name for name in names if name in fields]:
                own = [k for k in item if item[k] in listed] if isinstance(item, dict) else []
                wanted = own and [*fields, *own, *keys]
            elif fields and type(item) is list:  # a list in a list is a row
                item = tuple(item)
            elif fields and isinstance(embedded_json(item), str | int | float):  # a cell or a line
                item = item if item is _CUT_OFF else _WITHHELD
            kept.append(self.plain(item, wanted, inside))
        return kept


def _has_no_names(value: Any) -> bool:
    """Return whether a value holds records that `fields` cannot be applied to."""
    if isinstance(value, tuple):
        return any(isinstance(simpler(cell, ["id"]), str | int | float) for cell in value)
    return isinstance(value, str) and bool(len(value) > _MESSAGE or _RECORDS_AS_TEXT.search(value))


def embedded_json(value: Any) -> Any:
    """Parse a string that holds a JSON object or list. Return any other value as it is.

    Many tools return JSON as a string, and paging that as text would cut through records.
    """
    if isinstance(value, str) and value[:100].lstrip().startswith(("[", "{")):
        with suppress(ValueError, TypeError):
            return from_json(value, cache_strings=False)  # it refuses what is nested too deeply
    return value


def is_empty(data: Any) -> bool:
    """Return whether a result is empty, or is an object whose first field is an empty list."""
    if isinstance(data, dict) and data:
        return bool(next(iter(data.values())) == [])
    return data is None or data in ("", [], {})


_encoder = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))
_ANGLE = re.compile(r"<(?=[|｜/<A-Za-z])")
_BRACKET = re.compile(r"\[(?=/?[A-Z_]{3,}\]|gMASK\])")


def dumps(value: Any) -> str:
    try:
        return _encoder.encode(value)
    except ValueError:  # JSON has no NaN or Infinity, so they go as text
        return _encoder.encode(json.loads(json.dumps(value), parse_constant=str))


def as_data(value: Any) -> str:
    """Write JSON in which no string can end the object around it or pass for a role token.

    The escapes are JSON's own, so the value that it stands for is unchanged.
    """
    text = _BRACKET.sub(r"\\u005b", _ANGLE.sub(r"\\u003c", dumps(value)))
    return text.encode(errors="backslashreplace").decode()  # half a surrogate pair is no UTF-8
