"""Turns the result of an MCP call into a tool's value."""

import json
from typing import Any
from urllib.parse import unquote

from mcp.types import CallToolResult, ContentBlock

from checkrein.errors import ToolError
from checkrein.tools.values import embedded_json


def value_of(result: CallToolResult, *, write: bool) -> Any:
    """Return the structured content, or else the text and files. Raise a reported error."""
    structured = result.structured_content
    if result.is_error:
        said = " ".join(map(_text, result.content)) or str(structured or "")
        # A server reports any exception in this way, also one that follows the tool's effect.
        raise ToolError("outcome_unknown" if write else "rejected", said[:1_000])
    if structured is None:
        values = [_file(block) or embedded_json(_text(block)) for block in result.content]
        return values[0] if len(values) == 1 else values
    # The SDK wraps any value that is not an object.
    wrapped = isinstance(structured, dict) and structured.keys() == {"result"}
    value = structured["result"] if wrapped else structured
    texts = [block.text for block in result.content if block.type == "text"]
    others = [_text(block) for block in result.content if block.type != "text" and not _file(block)]
    beside = {
        "text": "\n".join([*_new_in(texts, structured), *others]),
        "attachments": [*filter(None, map(_file, result.content))],
    }
    if not (more := {name: part for name, part in beside.items() if part}):
        return value
    if isinstance(value, dict) and value.keys().isdisjoint(more):
        return value | more
    return {"result": value, **more}


def _new_in(texts: list[str], structured: Any) -> list[str]:
    """The texts that add something. Most servers only repeat their structured content as text."""
    texts = [text for text in texts if _parsed(text) != structured]
    said = [texts, [_parsed(text) for text in texts]]
    fields = structured.values() if isinstance(structured, dict) else [structured]
    return [] if any(field in said or [field] in said for field in fields) else texts


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _file(block: ContentBlock) -> dict[str, Any] | None:
    """An image, a sound or a binary file, as LangChain's standard content block."""
    if block.type == "image" or block.type == "audio":
        return {"type": block.type, "base64": block.data, "mime_type": block.mime_type}
    if block.type == "resource" and (blob := getattr(block.resource, "blob", None)):
        mime = block.resource.mime_type or "application/octet-stream"
        name = unquote(str(block.resource.uri).partition("?")[0].rpartition("/")[2])
        return {"type": "file", "base64": blob, "mime_type": mime, "extras": {"filename": name}}
    return None


def _text(block: ContentBlock) -> str:
    if block.type == "text":
        return block.text
    if block.type == "resource_link":
        return f"[A link to {block.name}: {block.uri}]"
    if block.type == "resource":
        return getattr(block.resource, "text", f"[The file {block.resource.uri} was left out.]")
    return f"[The {block.type} ({block.mime_type}) was left out.]"
