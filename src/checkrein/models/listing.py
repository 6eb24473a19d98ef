"""The tools that are offered for one reply, and a compact list of them for a prompt."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.utils.function_calling import convert_to_openai_tool

from checkrein.errors import UsageError
from checkrein.models.dialects import as_tool
from checkrein.models.reading.schemas import type_in_words
from checkrein.runtime.schemas import inlined

SchemaDict = dict[str, Any]

MAX_DEPTH = 8  # of nested arguments that are spelt out; anything deeper is just "any"
_LIMITS = {
    "format": "{}",
    "minimum": "at least {}",
    "maximum": "at most {}",
    "exclusiveMinimum": "over {}",
    "exclusiveMaximum": "under {}",
    "pattern": "matching {}",
}


@dataclass(frozen=True)
class BoundTools:
    """The functions (name, description, parameters) that may be called, and whether one must."""

    tools: Sequence[dict[str, Any]] = ()
    forced: bool = False

    @classmethod
    def of(cls, tools: Sequence[Any], choice: Any) -> "BoundTools":
        """Read the tools and the choice from the arguments of `bind_tools`."""
        functions = [convert_to_openai_tool(tool)["function"] for tool in tools]
        if isinstance(choice, dict):
            choice = choice.get("function", choice).get("name", "")
        if choice == "none":
            return cls()
        if choice in (None, False, "auto"):
            return cls(functions)
        chosen = [each for each in functions if choice in (True, "required", "any", each["name"])]
        if not chosen:
            names = ", ".join(each["name"] for each in functions) or "none"
            raise UsageError(f"tool_choice={choice!r} matches no tool. The tools are: {names}.")
        return cls(chosen, forced=True)

    @classmethod
    def take(cls, kwargs: dict[str, Any]) -> "BoundTools":
        """Remove from a model call's `kwargs` what `as_kwargs` put there."""
        return cls.of(kwargs.pop("tools", ()), kwargs.pop("tool_choice", None))

    def as_kwargs(self) -> dict[str, Any]:
        tools = list(map(as_tool, self.tools))
        return {"tools": tools, "tool_choice": "required" if self.forced else "auto"}


def parameters(tool: dict[str, Any]) -> SchemaDict:
    """A tool's schema with its references written out, and `oneOf` as `anyOf`."""
    return inlined(tool.get("parameters") or {"properties": {}}, MAX_DEPTH)


def list_tools(tools: Sequence[dict[str, Any]]) -> str:
    """Write a line for each tool and each argument. That takes far fewer tokens than JSON."""
    lines = []
    for tool in tools:
        lines.append(_line(tool["name"], tool))
        lines.extend(_arguments(parameters(tool), "  "))
    return "\n".join(lines)


def _arguments(schema: SchemaDict, indent: str) -> Iterator[str]:
    for name, field in schema.get("properties", {}).items():
        limits = (say.format(field[key]) for key, say in _LIMITS.items() if key in field)
        notes = [type_in_words(field), *limits]
        if name not in schema.get("required", ()):
            notes.append("optional")
        yield _line(f"{indent}- {name} ({', '.join(notes)})", field)
        yield from _arguments(field, indent + "  ")
    for inner in filter(None, [schema.get("items"), *schema.get("anyOf", ())]):
        yield from _arguments(inner, indent)


def _line(head: str, described: dict[str, Any]) -> str:
    description = " ".join(str(described.get("description") or "").split())
    return f"{head}: {description}" if description else head
