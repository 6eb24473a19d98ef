"""Repairs a call's arguments where only one meaning is possible. Validation handles the rest."""

import math
import re
from decimal import Decimal
from typing import Any

from checkrein.models.reading.literals import Unreadable, decoded, read_values
from checkrein.models.reading.names import same_name
from checkrein.runtime.members import with_all_members
from checkrein.runtime.schemas import Schema, alternatives, type_of
from checkrein.runtime.sizes import MAX_DEPTH

CUT_OFF = "The arguments were cut off before their end"
_NOT_AN_OBJECT = "The arguments were not one valid JSON object"

_WRAPPERS = ("arguments", "parameters", "params", "args", "input", "kwargs", "properties")
_SURROGATE = re.compile("[\ud800-\udfff]")
_SEPARATED = re.compile(r"[,，、;；\n]|^\s*[\[{［]|^\s*$")
_NEXT_ARGUMENT = re.compile(r"<arg_key>\s*(\w+)|<[｜|\w]{0,12}parameter(?:=| name=\")(\w+)")
_ARGUMENT_TAG = re.compile(r"<(/?)[｜|\w]{0,12}(?:arg_value|arg_key|parameter)\b")
_CALL_TAG = re.compile(r"</?(?:tool_call|function)\b[^<>]{0,80}>|<[｜|]tool[\w▁]{0,30}[｜|]>")


class BadArguments(Exception):
    """A call's arguments cannot be read.

    The message does not quote them, since a small model copies what it is shown.
    """


class Unsendable(BadArguments):
    """No spelling of this value can reach its parameter, so the model must not try again."""


def read_arguments(
    given: Any, name: str, schema: Schema, repairs: list[str]
) -> list[dict[str, Any]]:
    """The arguments of each call in `given`. There is one, unless a server joined several."""
    objects, schema = _objects(given, repairs), with_all_members(schema, schema)
    fitted = []
    for each in objects:
        args = _fit_members(_unwrapped(each, name, schema, repairs), schema, schema, "", repairs)
        _check(args, schema, 0)
        fitted.append(args)
    if len(fitted) > 1:
        _check_separate(fitted, schema)
        repairs.append("calls run together")
    return fitted


def _objects(given: Any, repairs: list[str], depth: int = 0) -> list[dict[str, Any]]:
    if isinstance(given, dict):
        return [given]
    if given is None or (isinstance(given, str) and not given.strip()):
        repairs.append("empty arguments")
        return [{}]
    if depth > 3 or not isinstance(given, str | list):
        raise BadArguments(_NOT_AN_OBJECT)
    try:
        values = read_values(given, repairs) if isinstance(given, str) else given
    except Unreadable as error:
        raise BadArguments(CUT_OFF if error.at >= len(given) else _NOT_AN_OBJECT) from None
    if len(values) == 1 and isinstance(given, str):
        if isinstance(values[0], str | list):
            repairs.append("arguments encoded twice or wrapped")
        return _objects(values[0], repairs, depth + 1)
    # Calls that a server joined arrive as text. A list of several objects comes from the model.
    if len(values) > (64 if isinstance(given, str) else 1) or not all(
        isinstance(value, dict) for value in values
    ):
        raise BadArguments(_NOT_AN_OBJECT)
    distinct = [value for i, value in enumerate(values) if value and value not in values[:i]]
    if len(distinct) < len(values):
        repairs.append("empty or doubled arguments")
    return distinct or [{}]


def _check_separate(calls: list[dict[str, Any]], schema: Schema) -> None:
    """Refuse objects that could also be pieces or drafts of a single call."""
    for i, args in enumerate(calls):
        whole = all(key in args for key in schema.get("required", ()))
        differs = all(any(other.get(k, v) != v for k, v in args.items()) for other in calls[:i])
        if not (whole and differs):
            raise BadArguments(_NOT_AN_OBJECT)


def _check(value: Any, schema: Schema, depth: int) -> None:
    """Refuse values that cannot be stored and sent as JSON, or that hold leftover call markup."""
    if isinstance(value, str):
        if not value.isascii() and _SURROGATE.search(value):
            raise BadArguments("A value held half of a character")
        if "<" in value and _swallowed_markup(value, schema):
            raise BadArguments("A value held call markup")
    elif isinstance(value, dict | list):
        if depth >= MAX_DEPTH:
            raise BadArguments(f"The arguments were nested more than {MAX_DEPTH} deep")
        for each in (*value, *value.values()) if isinstance(value, dict) else value:
            _check(each, schema, depth + 1)
    elif isinstance(value, float) and not math.isfinite(value):
        raise BadArguments("A number was not finite")
    elif isinstance(value, Decimal):
        raise BadArguments("A number had more digits than its parameter can keep")
    elif _is_too_long(value):
        raise BadArguments("A whole number of more than 64 bits must be written as a string")


def _is_too_long(value: Any) -> bool:
    """Return whether this is a whole number that a checkpoint cannot hold."""
    return isinstance(value, int) and not -(2**63) <= value < 2**64


def _swallowed_markup(value: str, schema: Schema) -> bool:
    """Whether a server's parser read past this value's end. Text may still mention markup."""
    if (tag := _ARGUMENT_TAG.search(value)) and tag[1]:
        return True  # a closing tag with no opening tag
    if (tag := _CALL_TAG.search(value)) and tag.end() == len(value.rstrip()):
        return tag[0].startswith("</") or "end" in tag[0]
    names = schema.get("properties", ())
    return any((glm or xml) in names for glm, xml in _NEXT_ARGUMENT.findall(value))


def _unwrapped(args: dict[str, Any], name: str, schema: Schema, repairs: list[str]) -> Any:
    if len(args) > 2 or "properties" not in schema or schema.get("additionalProperties"):
        return args
    labels = {"name": name, "type": "object"}  # of the call, or copied from the schema
    keys = [key for key in args if key in schema["properties"] or labels.get(key) != args[key]]
    if len(keys) != 1 or keys[0] in schema["properties"] or keys[0] not in (*_WRAPPERS, name):
        return args
    inner = decoded(args[keys[0]]) if isinstance(args[keys[0]], str) else args[keys[0]]
    if not isinstance(inner, dict):
        return args
    repairs.append(f"arguments wrapped in {keys[0]!r}")
    return _unwrapped(inner, name, schema, repairs) if len(repairs) < 8 else inner


def _fit_members(
    members: dict[str, Any], schema: Schema, root: Schema, path: str, repairs: list[str]
) -> dict[str, Any]:
    properties = schema.get("properties", {})
    others = schema.get("additionalProperties") or schema.get("patternProperties")
    fitted = {}
    for key, value in members.items():
        if key not in properties and not others:
            if not key and value in ("", {}, None):
                repairs.append("empty arguments")
                continue
            meant = same_name(key, properties)
            if meant and meant not in members and meant not in fitted:
                repairs.append(f"{path}{meant}: name respelled")
                key = meant
        declared = properties.get(key, schema.get("additionalProperties"))
        choices = alternatives(declared, root)
        optional = key in properties and key not in schema.get("required", ())
        if optional and _stands_for_nothing(value, choices):
            repairs.append(f"{path}{key}: null for an optional argument")
        else:
            fitted[key] = _fit(value, choices, root, f"{path}{key}", repairs)
    return fitted


def _stands_for_nothing(value: Any, choices: list[Schema]) -> bool:
    if value is not None and value not in ("null", "None"):
        return False
    kinds = {choice.get("type") for choice in choices}
    return not kinds & {None, "null", type_of(value)}


def _fit(value: Any, choices: list[Schema], root: Schema, path: str, repairs: list[str]) -> Any:
    kinds = [choice.get("type") for choice in choices]
    if None in kinds or path.count(".") > MAX_DEPTH:
        return value
    if not _allowed(value, kinds):
        converted = _converted(value, kinds)
        if converted is not value:
            repairs.append(f"{path}: {type_of(value)} read as {type_of(converted)}")
            value = converted
    if _is_too_long(value) and "string" not in kinds and _allowed(value, kinds):
        raise Unsendable(f"{path} cannot take a whole number of more than 64 bits")
    if isinstance(value, Decimal):
        return _long_number(value, kinds)
    kind = type_of(value)
    if kinds.count(kind) != 1:
        return value
    schema = choices[kinds.index(kind)]
    if kind == "object":
        return _fit_members(value, with_all_members(schema, root), root, f"{path}.", repairs)
    if kind == "array" and "prefixItems" not in schema:
        items = alternatives(schema.get("items"), root)
        return [_fit(item, items, root, f"{path}.{i}", repairs) for i, item in enumerate(value)]
    return value


def _long_number(value: Decimal, kinds: list[Any]) -> Any:
    """Convert a number that is too long for a float. As text, it keeps every digit."""
    if "integer" in kinds and value.adjusted() < 19 and value == value.to_integral_value():
        return int(value)
    if "number" not in kinds:
        return value
    return str(value) if "string" in kinds else float(value) or value


def _allowed(value: Any, kinds: list[Any]) -> bool:
    kind = type_of(value)
    return kind in kinds or (kind == "integer" and "number" in kinds)


def _converted(value: Any, kinds: list[Any]) -> Any:
    """Convert `value` to one of `kinds` if that loses nothing. Otherwise return the same object."""
    meant = decoded(value) if isinstance(value, str) else value
    if _allowed(meant, kinds):
        return meant
    if isinstance(meant, float) and "integer" in kinds and meant.is_integer() and abs(meant) < 1e15:
        return int(meant)
    if type_of(value) == "integer" and "string" in kinds and abs(value) < 2**64:
        return str(value)
    if "array" in kinds and meant is not None:
        if isinstance(meant, dict):
            return [meant]
        # "a, b" may be one item or two.
        if not (isinstance(value, str) and _SEPARATED.search(value)):
            return [value]
    return value
