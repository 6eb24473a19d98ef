"""Tells apart values that have the same normal form, such as two members of a union."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from checkrein.tools.arguments.forms import (
    fields_of,
    is_opaque,
    nodes,
    normal,
    opened,
    shown,
    stated,
)

_KINDS = {"str": str, "decimal": Decimal, "dict": dict, "typed-dict": dict, "dataclass": dict}


class Variants:
    """Finds the marks that are added to a request's hash, to say which types its values have.

    Only a value that could be mistaken for another is marked, so other hashes stay as stored.
    """

    def __init__(self, parts: list[dict[str, Any]]) -> None:
        """Collect the unions among `parts`, which are the parts of a model's core schema."""
        self._named = {part["ref"]: part for part in parts if isinstance(part.get("ref"), str)}
        self._declared = [part.get("cls") for part in parts]
        unions = (part for part in parts if part.get("type") in ("union", "tagged-union"))
        self._unions = [list(self._members(union, set())) for union in unions]

    def marks(self, request: dict[str, Any], given: dict[str, Any]) -> list[Any]:
        found = sorted(nodes(request, _without_defaults), key=lambda node: node[0])
        marks: list[Any] = [
            [path, type(value).__qualname__, shown(_literals(fields_of(value)))]
            for path, value in found
            if self._is_ambiguous(value)
        ]
        # An opaque value is known only by what it was made from, unless it prints as just that.
        printed = {str(value) for _, value in found if is_opaque(value)}
        if printed and printed - {value for _, value in nodes(given) if isinstance(value, str)}:
            marks.append(normal(given))
        return marks

    def _is_ambiguous(self, value: Any) -> bool:
        kind = type(value)
        unions = [union for union in self._unions if kind in union]
        if kind is Decimal:  # the string "5" is a str there, and the number 5 a Decimal
            return any(str in union[: union.index(kind)] for union in unions)
        if not (isinstance(value, BaseModel) or fields_of(value)):
            return False
        if kind not in self._declared:  # a validator has chosen it
            return True
        if not isinstance(value, BaseModel):  # a dataclass's form holds all of its fields
            return False
        return any(_could_be(other, value) for u in unions for other in u if other is not kind)

    def _members(self, schema: Any, seen: set[str]) -> Iterator[type]:
        if isinstance(schema, list | tuple):
            for each in schema:
                yield from self._members(each, seen)
        elif not isinstance(schema, dict):
            return
        elif (kind := str(schema.get("type"))) == "model":
            yield schema["cls"]
        elif kind == "definition-ref":
            if schema["schema_ref"] not in seen:
                seen.add(schema["schema_ref"])
                yield from self._members(self._named[schema["schema_ref"]], seen)
        else:
            yield from [_KINDS[kind]] if kind in _KINDS else ()
            yield from self._members(list(schema.values()), seen)


def _without_defaults(value: Any) -> Any:
    return stated(value) if isinstance(value, BaseModel) else opened(value)


def _could_be(other: type, value: BaseModel) -> bool:
    """Whether an `other` could state the same fields as `value`."""
    if not issubclass(other, BaseModel):
        return other is dict
    fields, said = other.model_fields, stated(value)
    return (
        all(name in said for name, field in fields.items() if field.is_required())
        and (said.keys() <= fields.keys() or other.model_config.get("extra") == "allow")
        and all(said[name] in only for name, only in _literals(fields).items() if name in said)
    )


def _literals(fields: dict[str, Any]) -> dict[str, tuple[Any, ...]]:
    kinds = {name: field.annotation for name, field in fields.items()}
    return {name: get_args(kind) for name, kind in kinds.items() if get_origin(kind) is Literal}
