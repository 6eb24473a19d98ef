"""`tool`: turns a function or a LangChain tool into a `StructuredTool` with a contract."""

import dis
import inspect
import reprlib
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Unpack, overload

from langchain_core.tools import BaseTool, StructuredTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import BaseModel, Field

from checkrein.concurrency import Started, on_thread, spare_loop
from checkrein.errors import UsageError
from checkrein.redaction import hidden_in
from checkrein.tools.arguments import Arguments
from checkrein.tools.context import ToolContext
from checkrein.tools.contract import Contract, Effect, Options
from checkrein.tools.limits import Service
from checkrein.tools.lint import description_warning
from checkrein.tools.observers import as_this_run
from checkrein.tools.settings import NONE, TEXT, Kind, check_settings
from checkrein.tools.signatures import (
    check_callable_with,
    from_signature,
    hints,
    is_context,
    not_injected,
    refuse_unbound_method,
)

Schema = type[BaseModel] | dict[str, Any]
Target = Callable[..., Any] | BaseTool


def _is_model(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, BaseModel)


_SCHEMA = Kind(
    "a pydantic model class or a JSON schema", lambda v: isinstance(v, dict) or _is_model(v)
)


class DeclaredTool(StructuredTool):
    """Invoked directly it validates and runs, with none of the agent's other gates."""

    contract: Any = Field(exclude=True, repr=False)

    def run(self, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
        return StructuredTool.run(self._unchecked(), self._named(tool_input), *args, **kwargs)

    async def arun(self, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
        given = self._named(tool_input)
        return await StructuredTool.arun(self._unchecked(), given, *args, **kwargs)

    def _unchecked(self) -> StructuredTool:
        """With a JSON schema, LangChain hands the arguments on as they were given."""
        return self.model_copy(update={"args_schema": self.contract.arguments.schema})

    def _named(self, given: Any) -> Any:
        return dict(zip(self.args, [given], strict=False)) if isinstance(given, str) else given

    def _start(self, given: dict[str, Any]) -> Any:
        values = self.contract.arguments.validate(self.name, given)
        return self.contract.function(values.copy(), ToolContext())

    def _run(self, /, *args: Any, **given: Any) -> Any:
        result = self._start(given)
        return (
            Started(result, spare_loop()).future.result() if inspect.iscoroutine(result) else result
        )

    async def _arun(self, /, *args: Any, **given: Any) -> Any:
        result = (
            self._start(given) if self.contract.is_async else await on_thread(self._start, given)
        )
        return await result if inspect.iscoroutine(result) else result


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
        return _foreign(target, schema)
    if not callable(target):
        raise UsageError(f"A tool is a function or a LangChain tool, not {reprlib.repr(target)}.")
    refuse_unbound_method(target)
    inner = target.func if isinstance(target, partial) else target
    name = getattr(inner, "__name__", type(inner).__name__)
    return _from_function(target, name, inspect.getdoc(inner) or "", schema)


def _from_function(
    function: Callable[..., Any], name: str, description: str, schema: Schema | None
) -> Contract:
    parameters = hints(function, strict=schema is None)
    injected = [parameter.name for parameter in parameters if is_context(parameter)]
    arguments = from_signature(name, parameters) if schema is None else Arguments(schema)
    if schema is not None:
        check_callable_with(name, function, arguments, injected)
    return Contract(
        name=name,
        description=description,
        effect="write",
        arguments=arguments,
        function=lambda values, context: function(**values | dict.fromkeys(injected, context)),
        is_async=any(map(inspect.iscoroutinefunction, (function, type(function).__call__))),
    )


def _foreign(foreign: BaseTool, schema: Schema | None) -> Contract:
    own: Any = foreign.args_schema
    function = getattr(foreign, "func", None) or getattr(foreign, "coroutine", None)
    if function and any(map(is_context, hints(function, strict=False))):
        return _from_function(function, foreign.name, foreign.description, schema)
    for name, field in getattr(own, "model_fields", {}).items():
        if field.is_required() and not {name, field.alias} & foreign.args.keys():
            raise not_injected(foreign.name, name)
    if (
        function
        and (isinstance(own, dict) or hasattr(own, "model_fields"))
        and foreign.response_format == "content"
    ):
        names = set(own.get("properties", ()) if isinstance(own, dict) else own.model_fields)
        if names == set(inspect.signature(function).parameters) == set(foreign.args):
            # LangChain injects nothing here, so going round it loses nothing and keeps every name.
            return _from_function(function, foreign.name, foreign.description, schema or own)
    return _through_langchain(foreign, schema)


def _through_langchain(foreign: BaseTool, schema: Schema | None) -> Contract:
    # With its own handler on, a tool would return its exception's text as a result.
    changes: dict[str, Any] = {"handle_tool_error": False, "handle_validation_error": False}
    offered = convert_to_openai_tool(foreign)["function"]["parameters"]
    own: Any = foreign.args_schema
    if not schema and _is_model(own) and own.model_fields.keys() == foreign.args.keys():
        # Nothing is injected, so its model validates here, and not again behind the gates.
        schema, changes["args_schema"] = own, offered
    bare = foreign.model_copy(update=changes)
    is_async = _is_only_async(foreign)
    invoke = bare.ainvoke if is_async else bare.invoke
    arguments = Arguments(schema or offered)
    if (
        "args_schema" in changes
        and arguments.schema.get("properties", {}).keys() == foreign.args.keys()
    ):
        arguments.schema = {"type": "object", "properties": {}, **offered}
    return Contract(
        name=foreign.name,
        description=foreign.description,
        effect="write",
        arguments=arguments,
        function=lambda values, _: invoke(values, as_this_run()),
        is_async=is_async,
        tags=foreign.tags or (),
        metadata=foreign.metadata or {},
    )


def _is_only_async(foreign: BaseTool) -> bool:
    """A subclass must define the sync hook, so one that is only async can only raise there."""
    if getattr(foreign, "coroutine", None):
        return not getattr(foreign, "func", None)
    steps = dis.get_instructions(inspect.unwrap(type(foreign)._run))
    return not any(step.opname.startswith("RETURN") for step in steps)
