"""Handles what a LangChain tool may return beside a plain result: artifacts and commands."""

import json
import typing
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.messages.tool import ToolOutputMixin
from pydantic_core import to_jsonable_python

from checkrein.errors import UsageError
from checkrein.tools.faults import Explained, failure_in
from checkrein.tools.values import dumps, plain

_COMMAND = (
    "a Command, by which it would change the graph's state or route past the gates. "
    "Return a value, and act on it in a node of your own graph."
)
_DIGITS = 18  # of a whole number that a checkpoint can always hold


@dataclass(frozen=True)
class WithArtifact:
    """A result in two parts: content for the model, and an artifact for the program alone."""

    content: Any
    artifact: Any


def parted(result: Any) -> tuple[Any, Any]:
    """Split a result into its content, and its artifact or None. Raise if it is an error."""
    if isinstance(result, WithArtifact):
        return parted(result.content)[0], result.artifact
    if failure := failure_in(result):
        raise failure
    if isinstance(result, ToolMessage):
        if result.status == "error":
            raise Explained(result.text)
        return result.content, result.artifact
    first = result[0] if type(result) is list and result else result
    if isinstance(first, ToolOutputMixin) and any(map(_is_command, _listed(result))):
        raise Explained(f"The tool returned {_COMMAND}")
    return result, None


def _listed(result: Any) -> list[Any]:
    return result if isinstance(result, list) else [result]


def _is_command(value: Any) -> bool:
    kind = value if isinstance(value, type) else type(value)
    return issubclass(kind, ToolOutputMixin) and not issubclass(kind, ToolMessage)


def refuse_commands(tool: str, annotation: Any) -> None:
    if _is_command(typing.get_origin(annotation) or annotation):
        raise UsageError(f"Tool {tool!r} returns {_COMMAND}")
    for part in typing.get_args(annotation):
        refuse_commands(tool, part)


def storable(artifact: Any) -> Any:
    """Convert an artifact to JSON values that read the same from a checkpoint after a restart."""
    with suppress(Exception):  # as when it holds itself; `plain` never fails
        artifact = to_jsonable_python(artifact, bytes_mode="base64", fallback=plain)
    text = dumps(plain(artifact)).encode(errors="replace")
    return json.loads(text, parse_int=lambda it: int(it) if len(it) <= _DIGITS else it)
