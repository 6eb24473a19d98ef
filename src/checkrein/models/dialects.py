"""Tool definitions in the part of JSON Schema that a provider accepts.

What is left out here is still enforced, since calls are validated against the full schema.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from checkrein.runtime.schemas import alternatives, inlined, type_of

_NULL = {"type": "null"}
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


_USUAL = Dialect()


def alias(name: str) -> str:
    """Return a name that providers accept for this tool. It is the same in every process."""
    if re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
        return name
    return f"tool_{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:10]}"


def as_tool(function: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": function}


def conservative(function: Mapping[str, Any], dialect: Dialect = _USUAL) -> dict[str, Any]:
    """Simplify a function's schema. Keywords outside `dialect` move into the descriptions."""
    parameters = _plain(inlined(function.get("parameters") or {}), dialect)
    parameters.pop("description", None)
    description = function.get("description", "")
    return {"name": function["name"], "description": description, "parameters": parameters}


def _plain(schema: dict[str, Any], dialect: Dialect, optional: bool = False) -> dict[str, Any]:
    plain = _keywords(schema, dialect)
    if isinstance(kinds := schema.get("type"), list):
        choices = [{**schema, "type": kind} if kind != "null" else _NULL for kind in kinds]
        return _choice(choices, {}, dialect, optional and schema.get("default") is None)
    if schema.get("anyOf") and not kinds:
        return _choice(schema["anyOf"], plain, dialect, optional and schema.get("default") is None)
    if "properties" in schema:
        plain.setdefault("type", "object")
    if plain.get("type") == "object":
        required = schema.get("required") or []
        plain["properties"] = {
            name: _plain(each, dialect, name not in required)
            for name, each in (schema.get("properties") or {}).items()
        }
        plain |= {"required": required} if required else {}
        if (others := schema.get("additionalProperties", False)) is not False:
            plain["additionalProperties"] = others is True or _plain(others, dialect) or True
    if plain.get("type") == "array":
        items = schema.get("prefixItems") or schema.get("items") or {}
        plain["items"] = _plain({"anyOf": items} if isinstance(items, list) else items, dialect)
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
    if notes:
        plain["description"] = f"{plain.get('description', '')} ({', '.join(notes)})".strip()
    return plain


def _choice(
    choices: list[dict[str, Any]], plain: dict[str, Any], dialect: Dialect, omitted_is_null: bool
) -> dict[str, Any]:
    options = [_plain(each, dialect) for each in choices if not (omitted_is_null and each == _NULL)]
    options = [each for i, each in enumerate(options) if each not in options[:i]] or [{}]
    return options[0] | plain if len(options) == 1 else plain | {"anyOf": options}


def parts(schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A conservative schema, and every schema inside it."""
    yield schema
    inner = [*schema.get("properties", {}).values(), *schema.get("anyOf", ())]
    for each in [*inner, schema["items"]] if "items" in schema else inner:
        yield from parts(each)


def optional_names(schema: dict[str, Any]) -> list[str]:
    return [name for name in schema.get("properties", ()) if name not in schema.get("required", ())]


def strict(function: Mapping[str, Any], dialect: Dialect) -> dict[str, Any] | None:
    """Return the function in the form that a provider enforces, or None if a value is untyped."""
    sent = conservative(function, dialect)
    for part in parts(sent["parameters"]):
        free = part.get("properties") == {} and part is not sent["parameters"]
        if free or "additionalProperties" in part or not part.keys() & {"type", "anyOf"}:
            return None
        if "properties" in part:
            part["additionalProperties"] = False
    return sent | {"strict": True}


def strict_with_nulls(function: Mapping[str, Any], dialect: Dialect) -> dict[str, Any] | None:
    """OpenAI's strict form, in which every argument is required and null means "left out".

    It is None if the tool could treat null and "left out" differently, as in a partial update.
    """
    if not (sent := strict(function, dialect)):
        return None
    root, *inner = parts(sent["parameters"])
    full = inlined(function.get("parameters") or {})
    for name in optional_names(root):
        field = full["properties"][name]
        nullable = any(each.get("type") == "null" for each in alternatives(field, full))
        if nullable and field.get("default", ...) is not None:
            return None
        root["properties"][name] = {"anyOf": [root["properties"][name], _NULL]}
    root["required"] = list(root["properties"])
    return None if any(map(optional_names, inner)) else sent
