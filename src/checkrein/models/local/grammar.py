"""The grammar of a reply: free prose, or calls whose names and arguments fit the tools."""

import json
from collections.abc import Mapping
from typing import Any

from checkrein.models.listing import SchemaDict, parameters
from checkrein.models.local.prompt import Prompt
from checkrein.models.protocol import CLOSE, OPEN

MAX_CALLS = 8  # in one reply; a small model that goes past this is looping
# What follows a name that no tool has. The model shows by such a name that none fits.
INVENTED = '"arguments": null}'

# Free whitespace lets a stuck model write spaces until its tokens run out.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def grammar(prompt: Prompt, tokens: Mapping[str, int]) -> str:
    """A Lark grammar of calls, of prose, or of either. With both, the first token decides.

    `tokens` are those that were added to the model's vocabulary. A grammar names them by number.
    """
    choices, rules = [], []
    if prompt.prose is not None:
        choices.append("PROSE")
        rules.append(f"PROSE: {prompt.prose}")
    if prompt.tools:
        calls = [_call(tool) for tool in prompt.tools]
        calls += [_closed({"type": "string"}, {"type": "null"})] if prompt.any_name else []
        start, end = (
            f"<[{tokens[tag]}]>" if tag in tokens else f'"{tag}"' for tag in (OPEN, CLOSE)
        )
        body: SchemaDict = {"anyOf": calls}
        if prompt.native:
            choices.append(rf'call ("\n" call){{0,{MAX_CALLS - 1}}}')
            rules.append(rf'call: {start} "\n" body "\n" {end}')
        else:
            choices.append(f"{start} body {end}")
            body = {"type": "array", "items": body, "minItems": 1, "maxItems": MAX_CALLS}
        rules.append(f"body: %json {json.dumps({'x-guidance': _SPACING, **body})}")
    return "\n".join([f"start: {' | '.join(choices)}", *rules])


def _call(tool: dict[str, Any]) -> SchemaDict:
    schema = parameters(tool)
    arguments = {"additionalProperties": bool(schema.get("additionalProperties")), **_shape(schema)}
    return _closed({"const": tool["name"]}, arguments)


def _closed(name: SchemaDict, arguments: SchemaDict) -> SchemaDict:
    fields = {"name": name, "arguments": arguments}
    closed = {"required": list(fields), "additionalProperties": False}
    return {"type": "object", "properties": fields, **closed}


def _shape(schema: SchemaDict) -> SchemaDict:
    """Reduce a schema to its names and types.

    Enforcing `maximum: 100` would turn the model's 500 into 50. So bounds, lengths and patterns are
    left to validation, which can say what is wrong.
    """
    shape: SchemaDict = {key: schema[key] for key in ("type", "enum", "const") if key in schema}
    if "anyOf" in schema and "properties" not in schema:
        shape["anyOf"] = [_shape(each) for each in schema["anyOf"]]
    if "items" in schema:
        shape["items"] = _shape(schema["items"])
    if fields := schema.get("properties"):
        shape["properties"] = {name: _shape(each) for name, each in fields.items()}
        shape["required"] = [name for name in schema.get("required", ()) if name in fields]
        shape["additionalProperties"] = bool(schema.get("additionalProperties"))
    return shape
