"""Tool definitions as a model is sent them, in the part of JSON Schema that providers accept.

What is left out here is still enforced, since calls are validated against the full schema.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from checkrein.runtime.members import CHOICES, with_all_members, with_all_objects_whole
from checkrein.runtime.schemas import inlined, type_of
from checkrein.runtime.tokens import estimate_tokens

NULL = {"type": "null"}
_IN_WORDS = {
    "format": "format {}",
    "minimum": "at least {}",
    "maximum": "at most {}",
    "exclusiveMinimum": "above {}",
    "exclusiveMaximum": "below {}",
    "multipleOf": "a multiple of {}",
    "pattern": "matching {}",
    "minLength": "at least {} characters",
    "maxLength": "at most {} characters",
    "minItems": "at least {} items",
    "maxItems": "at most {} items",
    "default": "default {}",
}
RANGES = frozenset({"minimum", "maximum", "minItems", "maxItems"})


@dataclass(frozen=True)
class Dialect:
    keywords: frozenset[str] = RANGES | {"default", "pattern", "minLength", "maxLength"}
    only_text_enums: bool = False
    one_object: bool = False  # a union may hold only one object, so its objects are merged


_USUAL = Dialect()


def written_out(function: Mapping[str, Any]) -> dict[str, Any]:
    """Return a function's parameters with no references, and each object with all its members."""
    return inlined(with_all_objects_whole(function.get("parameters") or {}))


def conservative(function: Mapping[str, Any], dialect: Dialect = _USUAL) -> dict[str, Any]:
    """Simplify a function's schema. Keywords outside `dialect` move into the descriptions."""
    parameters = _plain(full := written_out(function), dialect)
    parameters.pop("description", None)
    description = _noted(function.get("description", ""), _choices(full))
    return {"name": function["name"], "description": description, "parameters": parameters}


def definition_tokens(spec: Mapping[str, Any]) -> int:
    """Estimate the tokens of a tool's definition. What is never sent is not counted."""
    sent = {"type": "function", "function": conservative(spec.get("function", spec))}
    return estimate_tokens(json.dumps(sent, ensure_ascii=False, separators=(",", ":"), default=str))


def _plain(schema: dict[str, Any], dialect: Dialect, optional: bool = False) -> dict[str, Any]:
    plain = _keywords(schema, dialect)
    if isinstance(kinds := schema.get("type"), list):
        choices = [{**schema, "type": kind} if kind != "null" else NULL for kind in kinds]
        return _choice(choices, {}, dialect, optional and schema.get("default") is None)
    if "properties" in schema:
        plain.setdefault("type", "object")
    if schema.get("anyOf") and plain.get("type") != "object" and "enum" not in plain:
        # Some providers refuse a type beside a union, so each branch gets it.
        shared = {key: schema[key] for key in ("type", "items", "prefixItems") if key in schema}
        plain.pop("type", None)
        choices = [shared | each for each in schema["anyOf"]]
        return _choice(choices, plain, dialect, optional and schema.get("default") is None)
    if plain.get("type") == "object":
        required = schema.get("required") or []
        members = dict(schema.get("properties") or {})
        members |= {name: {} for name in required if name not in members}
        plain["properties"] = {
            name: _plain(each, dialect, name not in required) for name, each in members.items()
        }
        plain |= {"required": required} if required else {}
        if (others := schema.get("additionalProperties", False)) is not False:
            plain["additionalProperties"] = others is True or _plain(others, dialect) or True
        if schema.get("patternProperties"):
            plain["additionalProperties"] = True
    if plain.get("type") == "array":
        items = schema.get("prefixItems") or schema.get("items") or {}
        items = {"anyOf": items} if isinstance(items, list) else items
        plain["items"] = _plain(items, dialect, optional=dialect.one_object)  # so no null is added
    return plain


def _keywords(schema: dict[str, Any], dialect: Dialect) -> dict[str, Any]:
    given = {key: value for key, value in schema.items() if value is not None}
    plain = {key: given[key] for key in given if key in {"type", "description", *dialect.keywords}}
    notes = [say.format(given[k]) for k, say in _IN_WORDS.items() if k in given and k not in plain]
    if values := [schema["const"]] if "const" in schema else schema.get("enum"):
        kinds = set(map(type_of, values))
        if dialect.only_text_enums and kinds != {"string"}:
            notes.append(f"one of {json.dumps(values, ensure_ascii=False)}")
        else:
            plain["enum"] = values
        if len(kinds) == 1:
            plain.setdefault("type", kinds.pop())
    if notes := notes + _choices(schema):
        plain["description"] = _noted(plain.get("description", ""), notes)
    return plain


def _choices(schema: dict[str, Any]) -> list[str]:
    """Say in words what an object's `properties` cannot."""
    patterns = schema.get("patternProperties") or ()
    notes = [f"give {choice}" for choice in schema.get(CHOICES, ())]
    return notes + [f"also takes keys matching {pattern}" for pattern in patterns]


def _noted(description: str, notes: list[str]) -> str:
    return f"{description} ({', '.join(notes)})".strip() if notes else description


def _choice(
    choices: list[dict[str, Any]], plain: dict[str, Any], dialect: Dialect, omitted_is_null: bool
) -> dict[str, Any]:
    objects = [each for each in choices if "properties" in each]
    if dialect.one_object and len(objects) > 1:
        merged = dict(with_all_members({"type": "object", "anyOf": objects}, {}))
        choices = [merged, *(each for each in choices if each not in objects)]
    options = [_plain(each, dialect) for each in choices if not (omitted_is_null and each == NULL)]
    options = [each for i, each in enumerate(options) if each not in options[:i]] or [{}]
    if all("enum" in each and each | {"enum": []} == options[0] | {"enum": []} for each in options):
        options = [options[0] | {"enum": [value for each in options for value in each["enum"]]}]
    if len(options) > 1:
        return plain | {"anyOf": options}
    if "description" in plain and (notes := _choices(choices[0])):
        plain = plain | {"description": _noted(plain["description"], notes)}
    return options[0] | plain
