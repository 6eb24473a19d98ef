"""Refuses a setting of the wrong kind where it is written, not in the middle of a run."""

import inspect
import reprlib
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from checkrein.errors import UsageError
from checkrein.runtime.signatures import signature


@dataclass(frozen=True)
class Kind:
    """What a setting may be: a test, and the words for it in an error. Join two with `|`."""

    wanted: str
    fits: Callable[[Any], bool]

    def __or__(self, other: "Kind") -> "Kind":
        return Kind(f"{self.wanted}, or {other.wanted}", lambda v: self.fits(v) or other.fits(v))


def check_settings(owner: str, settings: Mapping[str, Any], /, **kinds: Kind) -> None:
    """Raise `UsageError` for the first of the named settings that is not of its kind."""
    for name, kind in kinds.items():
        if not kind.fits(value := settings[name]):
            raise UsageError(f"{owner}: {name} is {kind.wanted}, not {_shown(value)}.")


def _shown(value: Any) -> str:
    if inspect.isfunction(value):
        return f"a function of ({', '.join(signature(value).parameters)})"
    return reprlib.repr(value)


def instance_of(kind: type) -> Kind:
    return Kind(f"a {kind.__name__}", lambda value: isinstance(value, kind))


def takes(function: Any, count: int) -> bool:
    """Return whether `function` can be called with `count` positional arguments."""
    try:
        signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # a built-in that does not tell
        pass
    return True


def function_of(*parameters: str) -> Kind:
    return Kind(f"a function of ({', '.join(parameters)})", lambda v: takes(v, len(parameters)))


def hook_of(*parameters: str) -> Kind:
    """Return the kind of a function with these parameters, and perhaps a `ToolContext` too."""
    plain = function_of(*parameters)
    return Kind(plain.wanted, lambda v: plain.fits(v) or takes(v, len(parameters) + 1))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_zone(name: Any) -> bool:
    with suppress(ZoneInfoNotFoundError, ValueError, TypeError, OSError):
        return bool(ZoneInfo(name))
    return False


ZONE = Kind("a time zone such as 'Asia/Shanghai'", _is_zone)
NONE = Kind("None", lambda value: value is None)
TEXT = Kind("a string", lambda value: isinstance(value, str))
FLAG = Kind("True or False", lambda value: isinstance(value, bool))
COUNT = Kind("a whole number from 1", lambda v: _is_number(v) and isinstance(v, int) and v >= 1)
SECONDS = Kind("a number of seconds from 0", lambda value: _is_number(value) and value >= 0)
PERIOD = Kind("a number of seconds above 0", lambda value: _is_number(value) and value > 0)
NAMES = Kind("a list of names", lambda v: isinstance(v, Collection) and all(map(TEXT.fits, v)))
