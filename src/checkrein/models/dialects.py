"""Tool definitions in the forms that only some providers take: aliased names and strict schemas."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from checkrein.runtime.definitions import NULL, Dialect, conservative, written_out
from checkrein.runtime.members import CHOICES
from checkrein.runtime.schemas import alternatives


def alias(name: str) -> str:
    """Return a name that providers accept for this tool. It is the same in every process."""
    if re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
        return name
    return f"tool_{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:10]}"


def as_tool(function: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": function}


def parts(schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A conservative schema, and every schema inside it."""
    yield schema
    inner = [*schema.get("properties", {}).values(), *schema.get("anyOf", ())]
    for each in [*inner, schema["items"]] if "items" in schema else inner:
        yield from parts(each)


def optional_names(schema: dict[str, Any]) -> list[str]:
    return [name for name in schema.get("properties", ()) if name not in schema.get("required", ())]


def strict(function: Mapping[str, Any], dialect: Dialect) -> dict[str, Any] | None:
    """Return the function in the form that a provider enforces, or None if that loses something.

    It does if a value is untyped, or if only some of an object's members may be given together.
    """
    if _has_choices(written_out(function)):
        return None
    sent = conservative(function, dialect)
    for part in parts(sent["parameters"]):
        free = part.get("properties") == {} and part is not sent["parameters"]
        if free or "additionalProperties" in part or not part.keys() & {"type", "anyOf"}:
            return None
        if "properties" in part:
            part["additionalProperties"] = False
    return sent | {"strict": True}


def _has_choices(schema: dict[str, Any]) -> bool:
    inner = [*(schema.get("properties") or {}).values(), *schema.get("anyOf", ())]
    inner += [items] if isinstance(items := schema.get("items"), dict) else []
    return bool(schema.get(CHOICES)) or any(map(_has_choices, inner))


def strict_with_nulls(function: Mapping[str, Any], dialect: Dialect) -> dict[str, Any] | None:
    """OpenAI's strict form, in which every argument is required and null means "left out".

    It is None if the tool could treat null and "left out" differently, as in a partial update.
    """
    if not (sent := strict(function, dialect)):
        return None
    root, *inner = parts(sent["parameters"])
    full = written_out(function)
    for name in optional_names(root):
        field = full["properties"][name]
        nullable = any(each.get("type") == "null" for each in alternatives(field, full))
        if nullable and field.get("default", ...) is not None:
            return None
        root["properties"][name] = {"anyOf": [root["properties"][name], NULL]}
    root["required"] = list(root["properties"])
    return None if any(map(optional_names, inner)) else sent
