"""Reads a JSON schema: what it allows, and how to show that to a model."""

import json
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

Schema = Mapping[str, Any]
Schemas = Mapping[str, Schema]


def alternatives(schema: Any, root: Schema, depth: int = 0) -> list[Schema]:
    """Flatten `schema` into its alternatives. Each of them has one type, or none."""
    if not isinstance(schema, Mapping) or depth > 8:
        return [{}]
    if "$ref" in schema:
        return alternatives(referred(schema["$ref"], root), root, depth + 1)
    kind = schema.get("type")
    if isinstance(kind, list):
        return [{**schema, "type": each} for each in kind]
    if kind:
        return [schema]
    if "properties" in schema:
        return [{**schema, "type": "object"}]
    choices = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf", [])[:1]
    if choices:
        return [plain for choice in choices for plain in alternatives(choice, root, depth + 1)]
    kinds = dict.fromkeys(type_of(value) for value in schema.get("enum", ()))
    return [{**schema, "type": each} for each in kinds] or [schema]


def referred(reference: str, root: Schema) -> Schema:
    """The target of a `$ref` within `root`. Any other reference gives the empty schema."""
    target: Any = root if reference.startswith("#") else {}
    for step in reference.split("/")[1:]:
        step = step.replace("~1", "/").replace("~0", "~")
        target = target.get(step, {}) if isinstance(target, Mapping) else {}
    return target if isinstance(target, Mapping) else {}


_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    Decimal: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "")


def sole_parameter(schema: Schema) -> str | None:
    """The parameter that a value with no name must belong to, if there is just one."""
    candidates = schema.get("required") or list(schema.get("properties", ()))
    return candidates[0] if len(candidates) == 1 else None


def expected_shape(schema: Schema) -> str:
    """The arguments in one line, such as `{"city": string, "days": integer (optional)}`."""
    return _shape(schema, schema, 0) if schema.get("properties") else "{}"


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
    if values := schema.get("enum"):
        shown = [json.dumps(value, ensure_ascii=False) for value in values[:12]]
        return " | ".join(shown + ["..."] * (len(values) > 12))
    if "minimum" in schema and "maximum" in schema:
        return f"{schema.get('type', 'number')} {schema['minimum']} to {schema['maximum']}"
    return str(schema.get("format") or schema.get("type") or "any value")
