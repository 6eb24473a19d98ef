"""Validates arguments against a JSON schema. A server may have written it, so checks are timed."""

import json
import re
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cache, partial
from itertools import islice
from typing import Any

import jsonschema
import referencing
import regex
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from checkrein.errors import ToolError, UsageError
from checkrein.runtime.schemas import branches
from checkrein.tools.arguments.forms import is_endless, nodes, normal

_MATCH_SECONDS = 0.5
_LEAST_SECONDS = 1.0  # for all checks of one call, which get more for longer arguments
_CHARACTERS_PER_SECOND = 20_000
_ends: ContextVar[float] = ContextVar("ends")  # in the thread's processor time


class JsonSchema:
    def __init__(self, schema: dict[str, Any], closed: bool = True) -> None:
        """Check the schema itself. If `closed`, keys that it does not declare are refused."""
        kind: Any = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        formats = jsonschema.FormatChecker([])
        formats.checks("regex", regex.error)(lambda text: bool(regex.compile(str(text))))
        try:
            kind.check_schema(schema, format_checker=formats)
        except jsonschema.SchemaError as error:
            raise UsageError(f"args_schema is no valid JSON schema: {error.message}") from None
        self._kind = _timed(kind)
        self._text = json.dumps(_closed(schema, top=True) if closed else schema, default=str)

    def errors(self, args: dict[str, Any]) -> list[Any]:
        _ends.set(time.thread_time() + _LEAST_SECONDS + len(str(args)) / _CHARACTERS_PER_SECOND)
        try:
            # The empty registry keeps a `$ref` from being fetched over the network.
            validator = self._kind(
                json.loads(self._text, object_hook=partial(_kept_timed, args)),
                registry=referencing.Registry(),
                format_checker=jsonschema.FormatChecker(["date"]),
            )
            return list(islice(validator.iter_errors(args), 20))
        except TimeoutError:
            message = "The arguments took too long to check. A value may not fit its pattern."
            raise ToolError("invalid_arguments", message) from None


def pattern_checker(schema: dict[str, Any], core: list[dict[str, Any]]) -> JsonSchema | None:
    """Return a timed checker for a model's patterns, if pydantic would run them with `re`.

    `re` has no time limit, so it should see only text that is known to match.
    """
    compiled = [part["pattern"] for part in core if isinstance(part.get("pattern"), re.Pattern)]
    if not compiled and all(part.get("regex_engine") != "python-re" for part in core):
        return None
    text = json.dumps(schema)
    for each in compiled:  # the JSON schema has lost their flags
        if flags := "".join(flag for flag in "aimsx" if each.flags & re.RegexFlag[flag.upper()]):
            text = text.replace(json.dumps(each.pattern), json.dumps(f"(?{flags}){each.pattern}"))
    return JsonSchema(json.loads(text), closed=False)


def finite(schema: Any) -> Any:
    """Return the schema without any infinite default or bound, which JSON cannot hold."""
    if isinstance(schema, list):
        return [finite(item) for item in schema if not is_endless(item)]
    if isinstance(schema, dict):
        return {key: finite(item) for key, item in schema.items() if not is_endless(item)}
    return schema


def with_defaults(value: Any, schema: Any) -> Any:
    if isinstance(value, list) and isinstance(schema, dict):
        return [with_defaults(item, schema.get("items")) for item in value]
    if not isinstance(value, dict):
        return value
    rules = _properties(schema)
    defaults = {
        name: rule["default"]
        for name, rule in rules.items()
        # Null as the default of what cannot be null means: leave it out.
        if "default" in rule and (rule["default"] is not None or "'null'" in str(rule))
    }
    return {name: with_defaults(item, rules.get(name)) for name, item in (defaults | value).items()}


def without_defaults(value: Any, schema: Any) -> Any:
    if isinstance(value, list) and isinstance(schema, dict):
        return [without_defaults(item, schema.get("items")) for item in value]
    if not isinstance(value, dict):
        return value
    rules = _properties(schema)
    return {
        name: without_defaults(item, rules.get(name))
        for name, item in value.items()
        if item != rules.get(name, {}).get("default", ...)
    }


def dangling_reference(schema: dict[str, Any]) -> str | None:
    """Return a `$ref` that leads to no part of the schema. Nothing is fetched to resolve one."""
    resource = DRAFT202012.create_resource(schema)
    resolver = referencing.Registry[Any]().resolver_with_root(resource)
    for _, part in nodes(schema):
        if isinstance(part, dict) and isinstance(reference := part.get("$ref"), str):
            try:
                resolver.lookup(reference)
            except (Unresolvable, ValueError):
                return reference
    return None


def key_names(schema: Any) -> set[str]:
    """Return the keys that a schema declares, at any depth."""
    return {name for _, part in nodes(schema) for name in _properties(part)}


def declares(schema: dict[str, Any], path: str) -> bool:
    """Return whether a schema has the argument `a`, or the key `a.b` in its object or objects."""
    first, *rest = path.split(".")
    found = [schema["properties"][first]] if first in schema.get("properties", {}) else []
    for name in rest:
        objects = [each for rule in found for each in branches(rule, schema, set())]
        if any(each.get("type") == "object" and "properties" not in each for each in objects):
            return True  # its keys are free
        found = [_properties(each)[name] for each in objects if name in _properties(each)]
    return bool(found)


def describe(error: Any) -> str:
    if error.validator in ("required", "additionalProperties"):
        return re.sub(r"(?s)any of the regexes.*", "a pattern for keys", error.message)
    return f"must satisfy {error.validator} {json.dumps(error.validator_value, ensure_ascii=False)}"


def _properties(schema: Any) -> dict[str, dict[str, Any]]:
    listed = schema.get("properties", {}) if isinstance(schema, dict) else {}
    pairs = listed.items() if isinstance(listed, dict) else ()
    return {name: rule for name, rule in pairs if isinstance(rule, dict)}


def _closed(schema: Any, top: bool = False) -> Any:
    """The schema with undeclared keys refused, wherever it lists an object's keys in one place."""
    if not isinstance(schema, dict) or schema.keys() & {"allOf", "anyOf", "oneOf", "$ref", "if"}:
        return schema
    closed = dict(schema)
    if schema.get("properties") or top:
        closed["properties"] = {name: _closed(s) for name, s in schema["properties"].items()}
        closed.setdefault("additionalProperties", False)
    if "items" in schema:
        closed["items"] = _closed(schema["items"])
    return closed


@cache
def _timed(kind: Any) -> Any:
    """The validator class, with a look at the clock before each keyword."""

    def timed(check: Callable[..., Any], *arguments: Any) -> Any:
        _seconds_left()
        return check(*arguments)

    checks = {**kind.VALIDATORS, "pattern": _pattern, "uniqueItems": _unique}
    extend: Callable[..., Any] = jsonschema.validators.extend
    return extend(kind, {name: partial(timed, check) for name, check in checks.items()})


def _seconds_left() -> float:
    if (left := _ends.get() - time.thread_time()) <= 0:
        raise TimeoutError
    return left


def _matches(pattern: str, text: str) -> bool:
    # `re` can backtrack for years, and no other thread runs meanwhile.
    seconds = min(_seconds_left(), _MATCH_SECONDS)
    return bool(regex.search(pattern, text, concurrent=True, timeout=seconds))


def _pattern(_: Any, pattern: str, value: Any, schema: Any) -> Iterator[Exception]:
    if isinstance(value, str) and not _matches(pattern, value):
        yield jsonschema.ValidationError("no match")


def _unique(_: Any, unique: bool, value: Any, schema: Any) -> Iterator[Exception]:
    """Check `uniqueItems` in linear time. jsonschema compares each object with every other."""
    items = value if unique and isinstance(value, list) else ()
    if len({json.dumps(normal(item), sort_keys=True) for item in items}) < len(items):
        yield jsonschema.ValidationError("not unique")


def _kept_timed(args: Any, part: dict[str, Any]) -> dict[str, Any]:
    """Rewrite one object of a schema, so that none of its checks escapes the time limit."""
    if isinstance(part.get("$schema"), str):  # it brings back the plain validator
        del part["$schema"]
    if isinstance(rules := part.get("patternProperties"), dict):  # three keywords give it to `re`
        keys = {key for _, node in nodes(args) if isinstance(node, dict) for key in node}
        part["patternProperties"] = {}
        for number, (pattern, rule) in enumerate(rules.items()):
            matched = "|".join(re.escape(key) for key in keys if _matches(pattern, key)) or "(?!)"
            part["patternProperties"][rf"(?#{number})\A(?:{matched})\Z"] = rule
    return part
