"""Builds the contract of a LangChain tool."""

import dis
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any, get_args

from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, ToolException
from langchain_core.tools.base import get_all_basemodel_annotations
from langchain_core.utils.function_calling import convert_to_openai_tool
from langchain_core.utils.pydantic import get_fields
from pydantic import BaseModel, create_model

from checkrein.runtime.signatures import signature
from checkrein.tools.arguments import Arguments
from checkrein.tools.declaration.context import ToolContext
from checkrein.tools.declaration.contract import Contract
from checkrein.tools.declaration.injection import EMPTY, Injected, injected, injected_values
from checkrein.tools.declaration.later import Later
from checkrein.tools.declaration.signatures import (
    ArgsSchema,
    from_function,
    hints,
    is_context,
    is_model,
    returned,
)
from checkrein.tools.faults import Explained
from checkrein.tools.observers import as_this_run
from checkrein.tools.values.returns import WithArtifact, refuse_commands


def from_langchain(foreign: BaseTool, schema: ArgsSchema | None) -> Contract:
    own: Any = foreign.args_schema
    function = getattr(foreign, "func", None) or getattr(foreign, "coroutine", None)
    if function and any(map(is_context, hints(function, strict=False))):
        contract = from_function(function, foreign.name, foreign.description, schema)
    elif function and (hidden := _with_optional_config(foreign, function)):
        model = schema or _model_before_the_gates(foreign, hidden)
        contract = from_function(function, foreign.name, foreign.description, model)
    elif function and _is_plain(foreign, function):
        contract = from_function(function, foreign.name, foreign.description, schema or own)
    else:
        contract = _through_langchain(foreign, function or type(foreign)._run, schema)
    return replace(
        contract,
        function=_as_it_asks(foreign, contract.function),
        return_direct=foreign.return_direct,
        tags=foreign.tags or (),
        metadata=foreign.metadata or {},
    )


def _with_optional_config(foreign: BaseTool, function: Callable[..., Any]) -> set[str]:
    """Return the injected parameters, if one of them is a `RunnableConfig | None`.

    LangChain leaves such a parameter empty, so we call the function ourselves.
    """
    loose = any(
        RunnableConfig in get_args(each.annotation) for each in hints(function, strict=False)
    )
    return {each.name for each in _injected(foreign, function)} if loose else set()


def _is_plain(foreign: BaseTool, function: Callable[..., Any]) -> bool:
    """Return whether the function can be called without LangChain, and nothing is lost.

    A direct call is preferred, because it keeps every name of an argument.
    """
    own: Any = foreign.args_schema
    if not (isinstance(own, dict) or is_model(own)) or foreign.callbacks or foreign.verbose:
        return False
    names = set(own.get("properties", ()) if isinstance(own, dict) else own.model_fields)
    same = names == set(signature(function).parameters) == set(foreign.args)
    return same and foreign.response_format == "content" and not _injected(foreign, function)


def _injected(foreign: BaseTool, function: Callable[..., Any]) -> list[Injected]:
    """Return the parameters that the tool's schema or its function marks as injected."""
    marks = [(each.name, each.annotation, each.default) for each in hints(function, strict=False)]
    if isinstance(own := foreign.args_schema, type):
        fields: dict[str, Any] = get_fields(own)
        for name, annotation in get_all_basemodel_annotations(own).items():
            field = fields[name]
            required = field.is_required() if is_model(own) else field.required
            marks.append((name, annotation, EMPTY if required else None))
    found = (injected(foreign.name, *mark) for mark in marks if mark[0] != "run_manager")
    return [*{each.name: each for each in found if each}.values()]


def _through_langchain(
    foreign: BaseTool, function: Callable[..., Any], schema: ArgsSchema | None
) -> Contract:
    refuse_commands(foreign.name, returned(function))
    filled = _injected(foreign, function)
    hidden = {each.name for each in filled}
    offered = _without(hidden, convert_to_openai_tool(foreign)["function"]["parameters"])
    # What it raises and returns is handled by `_as_it_asks`, which knows an error from a result.
    changes: dict[str, Any] = {"handle_tool_error": False, "handle_validation_error": False}
    changes["response_format"] = "content"
    if not schema and (model := _model_before_the_gates(foreign, hidden)):
        schema, changes["args_schema"] = model, offered
    arguments = Arguments(
        _without(hidden, schema) if isinstance(schema, dict) else schema or offered
    )
    named = arguments.schema.get("properties", {}).keys()
    if "args_schema" in changes and named == foreign.args.keys() - hidden:
        arguments.schema = {"type": "object", "properties": {}, **offered}
    bare, is_async = foreign.model_copy(update=changes), _is_only_async(foreign)
    handed = [each for each in filled if each.kind not in ("config", "callbacks")]  # or LangChain's
    # A schema that validates behind the gates takes the call's id only from a whole call.
    as_call = "args_schema" not in changes and any(each.kind == "call id" for each in filled)
    if as_call:
        bare.response_format = foreign.response_format

    def invoke(values: dict[str, Any], _: ToolContext) -> Any:
        given = {name: value for name, value in values.items() if name not in hidden}
        given |= injected_values(foreign.name, handed)
        if as_call:
            call_id = next(given.get(each.name) for each in filled if each.kind == "call id")
            given = {"type": "tool_call", "name": foreign.name, "args": given, "id": call_id}
        return (bare.ainvoke if is_async else bare.invoke)(given, as_this_run())

    return Contract(
        name=foreign.name,
        description=foreign.description,
        effect="write",
        arguments=arguments,
        function=invoke,
        is_async=is_async,
        injected=filled,
    )


def _without(names: set[str], schema: dict[str, Any]) -> dict[str, Any]:
    if names.isdisjoint(properties := schema.get("properties", {})):
        return schema
    return schema | {
        "properties": {name: rules for name, rules in properties.items() if name not in names},
        "required": [name for name in schema.get("required", ()) if name not in names],
    }


def _model_before_the_gates(foreign: BaseTool, hidden: set[str]) -> type[BaseModel] | None:
    """Return the tool's pydantic model without its injected fields.

    Return None if its validators or defaults may need those fields.
    """
    own: Any = foreign.args_schema
    if not is_model(own) or own.model_fields.keys() - hidden != foreign.args.keys() - hidden:
        return None
    if hidden.isdisjoint(own.model_fields):
        return own  # type: ignore[no-any-return]
    fields, checks = own.model_fields, own.__pydantic_decorators__
    filled = [fields[name] for name in hidden & fields.keys()]
    defaults = any(not each.is_required() and each.default is not None for each in filled)
    if checks.field_validators or checks.model_validators or checks.validators or defaults:
        return None
    kept: Any = {name: (it.annotation, it) for name, it in fields.items() if name not in hidden}
    return create_model(own.__name__, __config__=own.model_config, **kept)


def _is_only_async(foreign: BaseTool) -> bool:
    """Return whether the tool can only be awaited.

    A subclass must define `_run`, so one that is only async has a `_run` that never returns.
    """
    if getattr(foreign, "coroutine", None):
        return not getattr(foreign, "func", None)
    steps = dis.get_instructions(inspect.unwrap(type(foreign)._run))
    return not any(step.opname.startswith("RETURN") for step in steps)


Function = Callable[[dict[str, Any], ToolContext], Any]


def _as_it_asks(foreign: BaseTool, function: Function) -> Function:
    """Wrap `function` so that it follows `handle_tool_error` and `response_format`."""
    handler, paired = foreign.handle_tool_error, foreign.response_format != "content"
    if not handler and not paired:
        return function

    def handled(error: ToolException) -> Exception:
        if not handler:
            return error
        said: Any = handler(error) if callable(handler) else handler
        said = (error.args[0] if error.args else "The tool failed.") if said is True else said
        told = Explained(ToolMessage(said, tool_call_id="").text)
        told.__cause__ = error
        return told

    def read(result: Any) -> Any:
        if not paired or isinstance(result, ToolMessage | Later):
            return result
        if not isinstance(result, tuple) or len(result) != 2:
            raise Explained("The tool returned no pair of content and artifact, as it declares.")
        return WithArtifact(*result)

    async def finish(result: Any) -> Any:
        try:
            return read(await result)
        except ToolException as error:
            raise handled(error)  # noqa: B904

    def call(values: dict[str, Any], context: ToolContext) -> Any:
        try:
            result = function(values, context)
        except ToolException as error:
            raise handled(error)  # noqa: B904
        return finish(result) if inspect.iscoroutine(result) else read(result)

    return call
