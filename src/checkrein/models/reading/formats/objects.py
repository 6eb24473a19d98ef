"""Calls as JSON objects: `{"name": ..., "arguments": ...}` and its many spellings."""

import re
from typing import Any

from checkrein.models.reading.formats.base import Format, Written, unnamed
from checkrein.models.reading.literals import Cursor, Unreadable
from checkrein.models.reading.names import known_name
from checkrein.models.reading.schemas import Schemas

_NAMES = ("name", "tool", "tool_name", "function", "function_name", "action", "recipient_name")
_ARGUMENTS = re.compile(r"(?:tool_|function_|action_)?(?:arguments|parameters|params|args|input)")
_ENVELOPES = ("tool_calls", "tool_call", "function_call", "function", "tool_uses", "calls")
_ASIDES = {"id", "type", "index", "tool_call_id", "call_id", "thought", "reason", "reasoning"}
_NAMED = re.compile(rf"(?:{'|'.join(_NAMES)})[\"'”]?\s*[:：]\s*[\"'“]([\w.\-]+)")
_SAYS_CALL = re.compile(rf"(?:tool|function)(?:_name|_calls?|_uses)?|calls|{_ARGUMENTS.pattern}")
_OPENS_A_CALL = re.compile(rf"\W+(?:{'|'.join((*_NAMES, *_ENVELOPES))})\b")


def calls_in(value: Any, schemas: Schemas, depth: int = 0) -> list[Written]:
    """The calls that a JSON value consists of. There are none if any part is not a call."""
    if isinstance(value, list) and depth < 4:
        found = [calls_in(item, schemas, depth + 1) for item in value]
        return [call for calls in found for call in calls] if all(found) else []
    if not isinstance(value, dict) or depth >= 4:
        return []
    for key in _ENVELOPES:
        rest = value.keys() - _ASIDES - {key, "role", "content"}
        if isinstance(value.get(key), dict | list) and not rest:
            return calls_in(value[key], schemas, depth + 1)
    label = next((key for key in _NAMES if isinstance(value.get(key), str)), None)
    if label is None:
        if len(value) == 1 and isinstance(inner := next(iter(value.values())), dict):
            return _flat(next(iter(value)), inner, schemas) if inner else []
        return []
    name = value[label]
    members = {key: each for key, each in value.items() if key != label}
    keys = members.keys() - _ASIDES
    if len(keys) != 1 or not _ARGUMENTS.fullmatch(key := keys.pop()):
        return _flat(name, members, schemas)
    given = members[key]
    if isinstance(given, dict) and given.get("type") == "object" and "properties" in given:
        return []  # a tool's definition
    if key != "arguments" and isinstance(given, str) and given.strip()[:1] not in ("{", ""):
        return [unnamed(name, given, schemas)]
    return [Written(name, given)]


def _flat(name: str, members: dict[str, Any], schemas: Schemas) -> list[Written]:
    """Read a call whose arguments stand beside its name, if they fit the tool's schema."""
    known = known_name(name, schemas)
    if known is None:
        return []
    properties = schemas[known].get("properties", {})
    args = {key: each for key, each in members.items() if key in properties or key not in _ASIDES}
    if not args.keys() <= properties.keys():
        return []
    return [Written(name, args or None)]


def _means_a_tool(call: Written, value: Any, schemas: Schemas) -> bool:
    """Whether the name means a tool, real or invented, and is not just a field of some data."""
    if known_name(call.name, schemas):
        return isinstance(call.arguments, dict | str | None) and " " not in call.name
    if not (isinstance(call.arguments, dict) and re.fullmatch(r"[a-z]+_\w+", call.name)):
        return False
    words = {word for name in schemas for word in name.lower().split("_")}
    usual = isinstance(value, dict) and value.keys() == {"name", "arguments"}
    return usual or not words.isdisjoint(call.name.split("_"))


def _is_typed_answer(record: Any, schemas: Schemas) -> bool:
    output = schemas.get("final_answer", {})
    models = (output, *output.get("$defs", {}).values(), output.get("items", {}))
    return isinstance(record, dict) and any(
        record.keys() <= model.get("properties", {}).keys() for model in models
    )


def _says_call(record: Any) -> bool:
    """Whether the keys mark a call. A tool with a reason and no arguments is only advice."""
    says = _ARGUMENTS if {"reason", "reasoning"} & set(map(str, record)) else _SAYS_CALL
    return any(map(says.fullmatch, map(str, record)))


def _read(cursor: Cursor, schemas: Schemas) -> list[Written]:
    start = cursor.at
    try:
        value = cursor.value()
    except Unreadable as error:
        head = cursor.text[start : min(error.at + 80, start + 400)]
        named = _NAMED.search(head)
        unfinished = error.at == len(cursor.text) and _OPENS_A_CALL.match(head)
        if unfinished or (named and known_name(named[1], schemas)):
            raise
        cursor.at = error.at
        return []
    calls = calls_in(value, schemas)
    if not any(_means_a_tool(call, value, schemas) for call in calls):
        return []
    records = value if isinstance(value, list) else [value]
    if all(_is_typed_answer(record, schemas) for record in records):
        return []
    if not all(map(_says_call, records)):
        cursor.loose += [known_name(call.name, schemas) or "" for call in calls]
    if isinstance(value, list) and all(call.arguments is None for call in calls):
        return []  # a list of tools' names
    if isinstance(value, dict) and value.keys() <= set(_NAMES) and calls[0].arguments is None:
        raise Unreadable(cursor.at)  # a name alone may as well be the answer to "which tool?"
    cursor.take("</tool_call>")  # whose opening tag was part of the prompt
    return calls


JSON = Format("JSON", "data", r"(?:\[\s{0,40})?[{｛]\s{0,40}(?:[\"'“]|\w{1,20}\s?:)", _read)
