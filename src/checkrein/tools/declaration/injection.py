"""Finds and fills the parameters that LangChain or LangGraph would inject. The model sets none.

They are known by the names of their markers, so that LangGraph is not imported here.
"""

import inspect
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from types import UnionType
from typing import Annotated, Any, Literal

from langchain_core.runnables import ensure_config

from checkrein.errors import ToolError, UsageError

InjectedKind = Literal["runtime", "state", "store", "call id", "config", "callbacks", "other"]
FROM_GRAPH = frozenset({"runtime", "state", "store"})
EMPTY: Any = inspect.Parameter.empty

_KINDS: dict[str, InjectedKind] = {
    "ToolRuntime": "runtime",
    "InjectedState": "state",
    "InjectedStore": "store",
    "InjectedToolCallId": "call id",
    "RunnableConfig": "config",
    "BaseCallbackManager": "callbacks",
}
_OTHERS = ("InjectedToolArg", "Depends")

# Set where a tool runs behind the gates. It makes LangGraph's `ToolRuntime` for that call.
runtime: ContextVar[Callable[[], Any] | None] = ContextVar("checkrein_runtime", default=None)


@dataclass(frozen=True)
class Injected:
    name: str
    kind: InjectedKind
    required: bool
    key: str | None = None  # of the state, if only that part is wanted

    def value(self, tool: str) -> Any:
        """Return the value to inject, or `EMPTY` if there is none and the parameter is optional."""
        if self.kind in ("config", "callbacks"):
            config = ensure_config()
            return config if self.kind == "config" else config.get("callbacks")
        found = self._from(make()) if (make := runtime.get()) else EMPTY
        if found is not EMPTY or not self.required:
            return found
        if make is None:
            raise UsageError(
                f"Tool {tool!r} expects {self.name!r} to be injected. "
                "Give it to a checkrein Agent or to checkrein.tool_node."
            )
        lacking = (
            "a store: pass store= to the Agent, or to the graph's compile()"
            if self.kind == "store"
            else f"the key {self.key!r} in the graph's state"
        )
        raise ToolError("rejected", f"{tool} was not run. It needs {lacking}.")

    def _from(self, given: Any) -> Any:
        match self.kind:
            case "runtime":
                return given
            case "call id":
                return given.tool_call_id
            case "store":
                return EMPTY if given.store is None else given.store
            case "state" if not self.key:
                return given.state
            case "state" if isinstance(given.state, Mapping):
                return given.state.get(self.key, EMPTY)
            case "state":
                return getattr(given.state, str(self.key), EMPTY)
        return EMPTY


def injected_values(tool: str, parameters: Iterable[Injected]) -> dict[str, Any]:
    return {each.name: value for each in parameters if (value := each.value(tool)) is not EMPTY}


def injected(tool: str, name: str, annotation: Any, default: Any = EMPTY) -> Injected | None:
    """Return how a parameter is injected, or None if the model fills it in.

    Raises `UsageError` for a required parameter that nobody could fill in.
    """
    found = [*_markers(annotation, top=True)]
    known = next((each for each in found if each[0] != "other"), None)
    if any(_markers(default, top=False)) or (found and not known and default is EMPTY):
        raise UsageError(
            f"Tool {tool!r} expects {name!r} to be injected, and checkrein has no value for it. "
            "Take `ctx: ToolContext` and read ctx.deps, or bind the value with functools.partial."
        )
    if known:
        return Injected(name, known[0], default is EMPTY, getattr(known[1], "field", None))
    return Injected(name, "other", False) if found else None


def _markers(annotation: Any, top: bool) -> Iterator[tuple[InjectedKind, Any]]:
    """Yield the markers of injection in an annotation, each with what it asks for.

    One inside a container only hides its parameter from the model, and counts as "other".
    """
    origin = typing.get_origin(annotation) or annotation
    names = [
        each.__name__ for each in (origin if isinstance(origin, type) else type(origin)).__mro__
    ]
    if kind := next((_KINDS[name] for name in names if name in _KINDS), None):
        yield kind if top else "other", annotation
    elif any(name.endswith(_OTHERS) for name in names):
        yield "other", annotation
    for part in typing.get_args(annotation):
        yield from _markers(part, top and origin in (Annotated, typing.Union, UnionType))
