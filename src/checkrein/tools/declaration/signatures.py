"""Builds a tool's contract from the signature of a function."""

import inspect
import re
import sys
import typing
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Annotated, Any

from pydantic import BaseModel, Field, PydanticUserError, create_model
from pydantic_core import SchemaError

from checkrein.errors import UsageError
from checkrein.runtime.signatures import signature
from checkrein.tools.arguments import Arguments, not_json
from checkrein.tools.declaration.context import ToolContext
from checkrein.tools.declaration.contract import Contract
from checkrein.tools.declaration.injection import Injected, injected, injected_values
from checkrein.tools.values.returns import refuse_commands

ArgsSchema = type[BaseModel] | dict[str, Any]
_CONTEXT = re.compile(r"(checkrein\.)?ToolContext\[")


def is_model(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, BaseModel)


def from_function(
    function: Callable[..., Any], name: str, description: str, schema: ArgsSchema | None
) -> Contract:
    parameters = hints(function, strict=schema is None)
    refuse_commands(name, returned(function))
    contexts = [parameter.name for parameter in parameters if is_context(parameter)]
    others = [parameter for parameter in parameters if parameter.name not in contexts]
    if schema is None:
        filled = _injected(name, others)
        hidden = {each.name for each in filled}
        arguments = from_signature(name, (each for each in others if each.name not in hidden))
    else:
        arguments = Arguments(schema)
        fields = {*arguments.schema.get("properties", ()), *getattr(schema, "model_fields", ())}
        # A default such as `Depends()` stands for nothing once the schema names the parameter.
        named = {p.name: p.replace(default=None) for p in others if p.default is not p.empty}
        filled = _injected(name, [named.get(p.name, p) if p.name in fields else p for p in others])
        hidden = {each.name for each in filled}
        if offered := fields & hidden:
            raise UsageError(
                f"Tool {name!r} expects {min(offered)!r} to be injected, and its args_schema "
                "offers it to the model. Take it out of the schema."
            )
        check_callable_with(name, function, arguments, [*contexts, *hidden])

    def call(values: dict[str, Any], context: ToolContext) -> Any:
        if filled:  # an open schema lets any name through
            values = {key: value for key, value in values.items() if key not in hidden}
            values |= injected_values(name, filled)
        return function(**values | dict.fromkeys(contexts, context))

    return Contract(
        name=name,
        description=description,
        effect="write",
        arguments=arguments,
        function=call,
        is_async=any(map(inspect.iscoroutinefunction, (function, type(function).__call__))),
        injected=filled,
    )


def _injected(tool: str, parameters: Iterable[inspect.Parameter]) -> list[Injected]:
    found = (injected(tool, each.name, each.annotation, each.default) for each in parameters)
    return [each for each in found if each]


def returned(function: Callable[..., Any]) -> Any:
    """Return a function's return annotation, resolved as far as that is possible."""
    kind = signature(function).return_annotation
    result = inspect.Parameter("it", inspect.Parameter.KEYWORD_ONLY, annotation=kind)
    with suppress(TypeError):  # a return annotation may be anything
        return _resolved(result, function, strict=False).annotation
    return None


def hints(function: Callable[..., Any], strict: bool) -> list[inspect.Parameter]:
    """Return the parameters that are not bound yet, with their annotations resolved.

    If `strict`, an annotation that cannot be resolved raises `UsageError`.
    """
    try:
        parameters = signature(function).parameters
    except ValueError:
        raise UsageError(f"{function!r} has no signature. Wrap it in a function.") from None
    bound = function.keywords if isinstance(function, partial) else ()  # not the model's to set
    return [_resolved(p, function, strict) for name, p in parameters.items() if name not in bound]


def _resolved(parameter: inspect.Parameter, function: Any, strict: bool) -> inspect.Parameter:
    """Resolve the annotation of one parameter.

    Resolving all at once would fail on a type that is imported only for type checkers.
    """
    while isinstance(function := inspect.unwrap(function), partial):
        function = function.func
    module = inspect.getmodule(function)
    names = getattr(function, "__globals__", None) or (vars(module) if module else {})
    holder = SimpleNamespace(__annotations__={"it": parameter.annotation})
    try:
        found = typing.get_type_hints(holder, {"ToolContext": ToolContext, **names}, None, True)
    except (NameError, AttributeError, SyntaxError) as error:
        written = getattr(parameter.annotation, "__forward_arg__", parameter.annotation)
        if is_context(parameter) or (isinstance(written, str) and _CONTEXT.match(written)):
            return parameter.replace(annotation=ToolContext)  # the type of its deps is not needed
        if not strict:
            return parameter
        raise UsageError(
            f"The type of {parameter.name!r} in {function!r} cannot be found ({error}). "
            "Define or import it at the top level of its module."
        ) from None
    return parameter.replace(annotation=found["it"])


def is_context(parameter: inspect.Parameter) -> bool:
    kinds = (parameter.annotation, *typing.get_args(parameter.annotation))
    return any((typing.get_origin(kind) or kind) is ToolContext for kind in kinds)


def refuse_unbound_method(function: Callable[..., Any]) -> None:
    *outer, name = getattr(function, "__qualname__", "").split(".")
    in_class = inspect.isfunction(function) and outer and outer[-1] != "<locals>"
    if in_class and next(iter(signature(function).parameters), None) in ("self", "cls"):
        raise UsageError(
            f"{outer[-1]}.{name} is a method. Declare it on an instance: "
            f"tool(instance.{name}, effect=...)."
        )


def from_signature(name: str, parameters: Iterable[inspect.Parameter]) -> Arguments:
    """Build the validator for these parameters.

    Fields get made-up names, and the real ones as aliases, so that any name works.
    """
    fields: dict[str, Any] = {}
    keywords = {}
    for index, parameter in enumerate(parameters):
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise UsageError(
                f"Tool {name!r} takes `{parameter}`, which a model cannot name. "
                "Use named parameters, or pass args_schema."
            )
        fields[f"f{index}"] = _field(name, parameter)
        keywords[f"f{index}"] = parameter.name
    try:
        return Arguments(create_model(name, **fields), keywords)
    except PydanticUserError as error:
        raise not_json(name, error) from None
    except SchemaError as error:
        raise UsageError(
            f"Tool {name!r} has a bad constraint ({str(error).splitlines()[-1]}). "
            "For a pattern that looks ahead or behind, pass re.compile(pattern)."
        ) from None


def _field(tool: str, parameter: inspect.Parameter) -> Any:
    kind = Any if parameter.annotation is parameter.empty else parameter.annotation
    if isinstance(kind, list | tuple | dict | set | ModuleType):
        raise UsageError(
            f"Tool {tool!r}: the annotation of {parameter.name!r} is a {type(kind).__name__}. "
            "Write a type, such as list[str] or datetime.date."
        )
    v1 = sys.modules.get("pydantic.v1.fields")  # not imported here, since that is slow
    if v1 and isinstance(parameter.default, v1.FieldInfo):
        raise UsageError(
            f"Tool {tool!r}: the Field of {parameter.name!r} is from pydantic.v1. "
            "Import it from pydantic."
        )
    described = [Field(description=note) for note in _notes(kind)]
    field: Any = Annotated[kind, *described, Field(alias=parameter.name)]
    return field if parameter.default is parameter.empty else (field, parameter.default)


def _notes(kind: Any) -> list[str]:
    """The strings in `Annotated[int, "..."]`, also where `| None` follows it."""
    members = typing.get_args(kind) if typing.get_origin(kind) is typing.Union else (kind,)
    notes = (note for each in members for note in getattr(each, "__metadata__", ()))
    return [note for note in notes if isinstance(note, str)]


def check_callable_with(
    name: str, function: Callable[..., Any], arguments: Arguments, context: Iterable[str]
) -> None:
    """Raise `UsageError` if the function does not take the fields of its schema.

    If this were found only at a call, a write's outcome would be unknown.
    """
    taken, model = signature(function), arguments.model
    fields = model.model_fields if model else arguments.schema["properties"]
    try:
        taken.bind_partial(**dict.fromkeys(fields))
        if model:  # a JSON schema may name further arguments elsewhere than under `properties`
            taken.bind(**dict.fromkeys([*fields, *context]))
    except TypeError as error:
        raise UsageError(
            f"Tool {name!r} is called with each field of its args_schema as a keyword, "
            f"and its function does not fit: {error}."
        ) from None
