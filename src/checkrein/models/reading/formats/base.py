"""What every reader of calls written as text has in common."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from checkrein.models.reading.literals import Cursor, Unreadable
from checkrein.models.reading.names import known_name
from checkrein.models.reading.schemas import Schemas, sole_parameter
from checkrein.runtime.schemas import Schema

NAME = r"[A-Za-z_][\w.\-]{0,127}+"


@dataclass(frozen=True)
class Written:
    """A call as the model wrote it, before any repair."""

    name: str
    arguments: Any


@dataclass(frozen=True)
class Format:
    """One way of writing calls.

    `read` gets a cursor at a match of `start` and moves it past what it read. It gives the calls,
    or none if the text is something else, and raises `Unreadable` for a call that is broken.
    """

    name: str
    # What it can be mistaken for: nothing ("markup"), a label in prose, data, or program code.
    kind: Literal["markup", "line", "data", "code"]
    start: str
    read: Callable[[Cursor, Schemas], list[Written]]


def close(cursor: Cursor, tag: str) -> None:
    """Step over a closing tag. It may be missing if the server stopped on it, but not cut off."""
    if not cursor.take(tag) and cursor.take(r"[<\[][^>\]\n]{0,40}\Z"):
        raise Unreadable(cursor.at)


def schema_of(written: str, schemas: Schemas) -> Schema:
    """The schema of the tool that a written name means. It is empty for an unknown name."""
    return schemas.get(known_name(written, schemas) or "", {})


def unnamed(name: str, value: Any, schemas: Schemas) -> Written:
    """A call with one unnamed value. It is valid only if exactly one parameter can take it."""
    parameter = sole_parameter(schema_of(name, schemas))
    return Written(name, {parameter: value} if parameter else [value])
