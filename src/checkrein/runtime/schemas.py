"""Walks through JSON schemas. Only `dereferenced` follows a `$ref`, and it fetches nothing."""

import itertools
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

Schema = Mapping[str, Any]

_MAX_DEPTH, _MAX_PARTS = 12, 10_000  # of one schema; what lies beyond allows anything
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
    """Return the name that JSON Schema has for the value's type, or "" if it has none."""
    return _TYPES.get(type(value), "")


def dereferenced(schema: Schema, root: Schema, followed: set[str]) -> dict[str, Any]:
    """Return `schema` merged with what its `$ref` points to. Inner schemas stay as they are.

    Each reference is added to `followed`. One that is already there gives only its target's type,
    because a schema that holds itself has no end.
    """
    flat = dict(schema)
    for _ in range(_MAX_DEPTH):
        if not isinstance(reference := flat.pop("$ref", None), str):
            return flat
        target = _target(reference, root)
        if reference in followed:
            target = {"type": target.get("type", "object")}
        followed.add(reference)
        flat = _merged(target, flat)
    return {}


def _target(reference: str, root: Schema) -> dict[str, Any]:
    """Return what a reference points to within `root`, or else the empty schema."""
    target: Any = root if reference.startswith("#") else {}
    for step in reference.split("/")[1:]:
        step = step.replace("~1", "/").replace("~0", "~")
        try:
            target = target[int(step) if isinstance(target, list) else step]
        except (LookupError, TypeError, ValueError):
            return {}
    return dict(target) if isinstance(target, Mapping) else {}


def _merged(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    merged = first | second
    if "properties" in first and "properties" in second:
        merged["properties"] = first["properties"] | second["properties"]
    if "required" in first and "required" in second:
        merged["required"] = list(dict.fromkeys([*first["required"], *second["required"]]))
    return merged


def inlined(root: Schema, most_depth: int = _MAX_DEPTH) -> dict[str, Any]:
    """Return `root` with its references written out, `allOf` merged, and `oneOf` as `anyOf`."""
    count = itertools.count()

    def inline(schema: Any, outer: set[str], depth: int) -> Any:
        if isinstance(schema, list):
            return [inline(each, outer, depth) for each in schema]
        if not isinstance(schema, Mapping) or depth > most_depth or next(count) > _MAX_PARTS:
            return {}
        flat = dereferenced(schema, root, inside := set(outer))
        flat = {key: value for key, value in flat.items() if key not in ("$defs", "definitions")}
        if "oneOf" in flat:
            flat["anyOf"] = flat.pop("oneOf")
        parts = inline(flat.pop("allOf", []), inside, depth + 1)
        for key in flat.keys() & {"anyOf", "items", "prefixItems", "additionalProperties"}:
            if key == "items" or not isinstance(flat[key], bool):
                flat[key] = inline(flat[key], inside, depth + 1)
        if fields := flat.get("properties"):
            flat["properties"] = {k: inline(each, inside, depth + 1) for k, each in fields.items()}
        for part in parts:
            flat = _merged(part, flat)
        return flat

    return {**inline(root, set(), 0), "type": "object"}


def alternatives(schema: Any, root: Schema, depth: int = 0) -> list[Schema]:
    """Flatten `schema` into its alternatives. Each of them has one type, or none."""
    if not isinstance(schema, Mapping) or depth > 8:
        return [{}]
    if "$ref" in schema:
        return alternatives(dereferenced(schema, root, set()), root, depth + 1)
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


def branches(schema: Any, root: Schema, followed: set[str]) -> Iterator[Schema]:
    """Yield `schema`, and every schema that may apply to the same value or to its items."""
    if not isinstance(schema, Mapping):
        return
    if schema.get("$ref") in followed:  # its target has been yielded already
        schema = {key: value for key, value in schema.items() if key != "$ref"}
    yield (flat := dereferenced(schema, root, followed))
    lists = (flat.get(word, ()) for word in ("anyOf", "oneOf", "allOf", "prefixItems"))
    for each in (flat.get("items"), *itertools.chain(*lists)):
        yield from branches(each, root, followed)
