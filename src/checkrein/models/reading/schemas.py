"""Describes a tool's JSON schema to a model, in few words."""

import json
from collections.abc import Mapping
from typing import Any

from checkrein.runtime.members import with_all_members
from checkrein.runtime.schemas import Schema, alternatives

Schemas = Mapping[str, Schema]


def sole_parameter(schema: Schema) -> str | None:
    """The parameter that a value with no name must belong to, if there is just one."""
    candidates = schema.get("required") or list(schema.get("properties", ()))
    return candidates[0] if len(candidates) == 1 else None


def expected_shape(schema: Schema) -> str:
    """The arguments in one line, such as `{"city": string, "days": integer (optional)}`."""
    whole = with_all_members(schema, schema)
    members = {key: whole[key] for key in ("properties", "required") if key in whole}
    return _shape(members, schema, 0) if members.get("properties") else "{}"


def _shape(schema: Any, root: Schema, depth: int, optional: bool = False) -> str:
    choices = [each for each in alternatives(schema, root) if each.get("type") != "null"] or [{}]
    first = choices[0]
    suffix = " (optional)" if optional else ""
    if len(choices) == 1 and depth < 4:
        if first.get("properties"):
            required = first.get("required", ())
            members = (
                f'"{key}": {_shape(each, root, depth + 1, key not in required)}'
                for key, each in first["properties"].items()
            )
            return f"{{{', '.join(members)}}}{suffix}"
        if first.get("type") == "array":
            return f"[{_shape(first.get('items'), root, depth + 1)}, ...]{suffix}"
    words = " or ".join(dict.fromkeys(map(_word, choices)))
    return words + suffix


def _word(schema: Schema) -> str:
    if schema.get("enum") or "const" in schema:
        return type_in_words(schema, most_values=12)
    if "minimum" in schema and "maximum" in schema:
        return f"{schema.get('type', 'number')} {schema['minimum']} to {schema['maximum']}"
    return str(schema.get("format") or schema.get("type") or "any value")


def type_in_words(schema: Schema, most_values: int | None = None) -> str:
    """Name what a schema with no references allows, such as `"S" | "L"` or `array of string`."""
    if values := [schema["const"]] if "const" in schema else schema.get("enum"):
        shown = [json.dumps(value, ensure_ascii=False) for value in values[:most_values]]
        return " | ".join(shown if len(shown) == len(values) else [*shown, "..."])
    if "anyOf" in schema and "type" not in schema:
        return " | ".join(map(type_in_words, schema["anyOf"]))
    kind = schema.get("type", "any")
    if kind == "array" and schema.get("items"):
        return f"array of {type_in_words(schema['items'])}"
    return kind if isinstance(kind, str) else " | ".join(kind)
