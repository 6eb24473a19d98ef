"""Compares the JSON that was given with the typed values, to find where pydantic has guessed.

Its strict mode is no help: it too reads "20300102" as seconds since 1970, and it refuses what a
user's own validator has already converted.
"""

import math
import re
from collections.abc import Iterator
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any

from checkrein.tools.arguments.forms import fields_of, nodes, normal, opened, spellings, unwrapped

Pair = tuple[tuple[Any, ...], Any, Any]  # a path, the JSON there, and the value that it became

_NUMBER = re.compile(r"[-+]?[\d_.]+(?:e[-+]?\d+)?")
# In seconds or milliseconds, and no date without its separators.
_TIMESTAMP = re.compile(r"(?!19\d\d[01]\d[0-3])1\d{9}(?:\d{3}|\.\d+)?")
_FLOAT_DIGITS = 15


def problems(given: Any, parsed: Any, open_ended: bool) -> Iterator[tuple[Any, str]]:
    """Yield the path and the reason for each value that pydantic may have misread.

    If `open_ended`, pydantic was not told to refuse undeclared keys, so they are found here.
    """
    for path, part, value in pairs(given, parsed):
        if problem := _bent(part, value):
            yield path, problem
        fields = fields_of(value) if open_ended and isinstance(part, dict) else {}
        if fields and getattr(value, "model_extra", None) is None:
            known = {key for name, field in fields.items() for key in spellings(name, field)}
            yield from (((*path, key), "no such argument") for key in part if key not in known)
    # It passes every comparison, so it is refused even where a validator has moved it.
    if any(isinstance(value, float) and math.isnan(value) for _, value in nodes(normal(parsed))):
        yield (), "NaN is not a number"


def pairs(given: Any, value: Any, path: tuple[Any, ...] = ()) -> Iterator[Pair]:
    """Yield each part of the JSON with the value that it became, and their path.

    It goes as deep as the two have the same shape, which only a user's validator can change.
    """
    yield path, given, (value := unwrapped(value))
    for key, part, item in _children(given, value) if isinstance(given, dict | list) else ():
        yield from pairs(part, item, (*path, key))


def _children(given: Any, value: Any) -> Iterator[tuple[Any, Any, Any]]:
    if isinstance(given, list):
        inner = opened(value)
        if not isinstance(inner, list) or not inner:
            return
        if isinstance(value, set | frozenset) or len(inner) != len(given):
            by_type = {type(unwrapped(item)): item for item in inner}  # places say nothing here
            inner = [by_type.get(type(part), inner[0]) for part in given]
        yield from zip(range(len(given)), given, inner, strict=True)
    elif isinstance(value, dict) and not all(isinstance(key, str) for key in value):
        for (key, part), (typed_key, item) in zip(given.items(), value.items(), strict=False):
            yield from ((key, key, typed_key), (key, part, item))
    else:
        fields = fields_of(value) or dict.fromkeys(getattr(value, "_fields", ()))  # a named tuple
        names = {key: name for name, field in fields.items() for key in spellings(name, field)}
        for key, part in given.items():
            if key in names:
                yield key, part, getattr(value, names[key], None)
            elif isinstance(value, dict) and key in value:
                yield key, part, value[key]


def _bent(given: Any, value: Any) -> str | None:
    """Return why `value` may not be what `given` meant, or None if it is."""
    if isinstance(given, dict) and isinstance(value, dict) and len(value) < len(given):
        return None if all(isinstance(key, str) for key in value) else "two keys mean the same"
    if not isinstance(given, str | int | float):
        return None
    value = value.value if isinstance(value, Enum) else value
    if isinstance(value, date | time):
        return _bent_time(str(given).strip().lower(), value)
    if isinstance(value, timedelta) and re.match(r"(?i)\W*P[^T]*M", str(given)):
        return "a month has no fixed length: write days as P30D, and minutes as PT30M"
    if isinstance(value, PurePath) and given == "":
        return "the path is empty"
    if isinstance(value, int | float | complex | Decimal) and not isinstance(value, bool):
        return _bent_number(given, value)
    return None


def _bent_time(text: str, value: date | time) -> str | None:
    digits = re.sub(r"\D", "", value.isoformat())
    as_written = len(text) > 1 and text in digits[: len(text) + 2]  # by the user's own validator
    timestamp = isinstance(value, date) and _TIMESTAMP.fullmatch(text)
    if _NUMBER.fullmatch(text) and not (as_written or timestamp):
        return "write it as in 2030-01-02T15:04:05, with the separators"
    return None


def _bent_number(given: str | float, value: complex | Decimal) -> str | None:
    if isinstance(given, bool):
        return "true or false is not a number"
    if isinstance(value, Decimal):
        if not value.is_finite() or abs(value.adjusted()) > 308:
            return "the number is out of range"
        digits = len(Decimal(str(given)).normalize().as_tuple()[1]) if type(given) is float else 0
        return "send so many digits as a string" if digits > _FLOAT_DIGITS else None
    if isinstance(given, str):
        if re.match(r"\s*[-+]?0\d", given) and _NUMBER.fullmatch(given.strip()):
            return "a number has no leading zeros"
        endless = re.fullmatch(r"(?i)\s*[-+]?(?:nan|inf|infinity)\s*", given)
        return "the number must be finite" if endless or value - value != 0 else None
    if isinstance(given, float):
        rounded = isinstance(value, int) and abs(given) >= 2**53
    else:
        rounded = isinstance(value, float) and float(Decimal(given)) != given
    return "so large a number would be rounded" if rounded else None
