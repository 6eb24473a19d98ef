"""`tool`: turns a function or a LangChain tool into a `StructuredTool` with a contract."""

import inspect
import reprlib
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Unpack, overload

from langchain_core.tools import BaseTool, StructuredTool
from pydantic import Field

from checkrein.concurrency import Started, on_thread, spare_loop
from checkrein.errors import UsageError
from checkrein.redaction import hidden_in
from checkrein.tools.arguments import Arguments
from checkrein.tools.context import ToolContext
from checkrein.tools.contract import Contract, Effect, Options
from checkrein.tools.faults import Explained
from checkrein.tools.foreign import from_langchain
from checkrein.tools.injection import injected_values, runtime
from checkrein.tools.limits import Service
from checkrein.tools.lint import description_warning
from checkrein.tools.returns import WithArtifact
from checkrein.tools.settings import NONE, TEXT, Kind, check_settings
from checkrein.tools.signatures import Schema, from_function, is_model, refuse_unbound_method

Target = Callable[..., Any] | BaseTool


_SCHEMA = Kind(
    "a pydantic model class or a JSON schema", lambda v: isinstance(v, dict) or is_model(v)
)


_GUARDS = ("roles", "rule", "authorize", "approval", "approvers")


class DeclaredTool(StructuredTool):
    """Invoked directly it validates and runs, with none of the agent's other gates."""

    contract: Any = Field(exclude=True, repr=False)

    def run(self, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
        self._warn_if_ungoverned(kwargs)
        return StructuredTool.run(self._unchecked(), self._named(tool_input), *args, **kwargs)

    async def arun(self, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
        self._warn_if_ungoverned(kwargs)
        given = self._named(tool_input)
        return await StructuredTool.arun(self._unchecked(), given, *args, **kwargs)

    def _warn_if_ungoverned(self, given: dict[str, Any]) -> None:
        """An agent names the call or is a graph's node. A test or a script does neither."""
        if not given.get("tool_call_id") and "langgraph_node" not in (given.get("metadata") or {}):
            return
        if skipped := [name for name in _GUARDS if getattr(self.contract, name)]:
            warnings.warn(
                f"Tool {self.name!r} is being run outside checkrein's gates, so nothing enforces "
                f"its {', '.join(skipped)}. Use checkrein.tool_node(tools) in place of ToolNode, "
                "or checkrein.Agent in place of create_agent.",
                stacklevel=3,
            )

    def _unchecked(self) -> StructuredTool:
        """With a JSON schema, LangChain hands the arguments on as they were given."""
        return self.model_copy(update={"args_schema": self.contract.arguments.schema})

    def _named(self, given: Any) -> Any:
        return dict(zip(self.args, [given], strict=False)) if isinstance(given, str) else given

    def _start(self, given: dict[str, Any]) -> Any:
        runtime.set(None)  # it may be invoked by a tool that has one, for another call
        injected_values(self.name, self.contract.injected)  # raises if one is needed
        values = self.contract.arguments.validate(self.name, given)
        return self.contract.function(values.copy(), ToolContext())

    def _run(self, /, *args: Any, **given: Any) -> Any:
        with _as_langchain_expects():
            result = self._start(given)
            if inspect.iscoroutine(result):
                result = Started(result, spare_loop()).future.result()
        return self._shaped(result)

    async def _arun(self, /, *args: Any, **given: Any) -> Any:
        with _as_langchain_expects():
            start = partial(self._start, given)
            result = start() if self.contract.is_async else await on_thread(start)
            return self._shaped(await result if inspect.iscoroutine(result) else result)

    def _shaped(self, result: Any) -> Any:
        if isinstance(result, WithArtifact):
            return result.content, result.artifact
        return result if self.response_format == "content" else (result, None)


@contextmanager
def _as_langchain_expects() -> Iterator[None]:
    """Outside the gates, a `ToolException` stays one."""
    try:
        yield
    except Explained as error:
        raise error.__cause__ or error from None


@overload
def tool(
    target: Target,
    /,
    *,
    effect: Effect,
    name: str | None = None,
    description: str | None = None,
    args_schema: Schema | None = None,
    **options: Unpack[Options],
) -> StructuredTool: ...
@overload
def tool(
    *,
    effect: Effect,
    name: str | None = None,
    description: str | None = None,
    args_schema: Schema | None = None,
    **options: Unpack[Options],
) -> Callable[[Target], StructuredTool]: ...
def tool(
    target: Target | None = None, /, *, effect: Effect | None = None, **keywords: Any
) -> StructuredTool | Callable[[Target], StructuredTool]:
    """Declare a tool. `effect` says whether it only reads, or changes something."""
    if effect is None:
        raise _MissingEffect('Say what the tool does: tool(effect="read") or tool(effect="write").')
    if target is None:
        return partial(_declare, effect=effect, **keywords)
    return _declare(target, effect=effect, **keywords)


class _MissingEffect(UsageError, TypeError):
    pass


def _declare(
    target: Target,
    name: str | None = None,
    description: str | None = None,
    args_schema: Schema | None = None,
    **options: Any,
) -> StructuredTool:
    if unknown := options.keys() - {"effect", *Options.__annotations__}:
        known = ", ".join(Options.__annotations__)
        raise UsageError(f"tool() has no option {min(unknown)!r}. It has: {known}.")
    check_settings(
        "tool()", locals(), name=TEXT | NONE, description=TEXT | NONE, args_schema=_SCHEMA | NONE
    )
    if isinstance(options.get("service"), str):
        options["service"] = Service(options["service"])
    if options.get("fallback") is not None:
        options["fallback"] = contract_of(options["fallback"])
    base = contract_of(target, args_schema)
    contract = replace(
        base, name=name or base.name, description=description or base.description, **options
    )
    check_name(contract.name)
    if warning := description_warning(contract.name, contract.description):
        warnings.warn(warning, stacklevel=2)
    function = None if isinstance(target, BaseTool) else target
    return DeclaredTool(
        name=contract.name,
        description=contract.description,
        args_schema=args_schema or contract.arguments.schema,
        func=None if contract.is_async else function,
        coroutine=function if contract.is_async else None,
        contract=contract,
        return_direct=contract.return_direct,
        response_format=getattr(target, "response_format", "content"),
    )


def check_name(name: str) -> None:
    if not name.replace("-", "0").isidentifier() or len(name) > 64 or hidden_in(name):
        raise UsageError(
            f"{name!r} cannot be a tool's name. Pass name= with up to 64 letters of any script, "
            "digits, _ or -, starting with a letter."
        )


def contract_of(target: Target, schema: Schema | None = None) -> Contract:
    """A declared tool's contract. Anything else counts as a write."""
    if isinstance(target, DeclaredTool):
        contract: Contract = target.contract
        return replace(contract, arguments=Arguments(schema)) if schema else contract
    if isinstance(target, BaseTool):
        return from_langchain(target, schema)
    if not callable(target):
        raise UsageError(f"A tool is a function or a LangChain tool, not {reprlib.repr(target)}.")
    refuse_unbound_method(target)
    inner = target.func if isinstance(target, partial) else target
    name = getattr(inner, "__name__", type(inner).__name__)
    return from_function(target, name, inspect.getdoc(inner) or "", schema)
