"""What a function's signature says about a tool's arguments."""

import inspect
import typing
from collections.abc import Callable, Iterable
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Annotated, Any

from pydantic import Field, PydanticUserError, create_model
from pydantic_core import SchemaError

from checkrein.errors import UsageError
from checkrein.tools.arguments import Arguments, not_json
from checkrein.tools.context import ToolContext

_INJECTED = ("InjectedToolArg", "RunnableConfig", "Depends")


def hints(function: Callable[..., Any], strict: bool) -> list[inspect.Parameter]:
    """The parameters that are left to fill. If `strict`, the type of each must be found."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:
        raise UsageError(f"{function!r} has no signature. Wrap it in a function.") from None
    bound = function.keywords if isinstance(function, partial) else ()  # not the model's to set
    return [_resolved(p, function, strict) for name, p in parameters.items() if name not in bound]


def _resolved(parameter: inspect.Parameter, function: Any, strict: bool) -> inspect.Parameter:
    """One by one, since the return type and bound values are often imported only for checkers."""
    while isinstance(function := inspect.unwrap(function), partial):
        function = function.func
    module = inspect.getmodule(function)
    names = getattr(function, "__globals__", None) or (vars(module) if module else {})
    holder = SimpleNamespace(__annotations__={"it": parameter.annotation})
    try:
        found = typing.get_type_hints(holder, {"ToolContext": ToolContext, **names}, None, True)
    except (NameError, AttributeError, SyntaxError) as error:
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


def _is_injected(annotation: Any) -> bool:
    """Whether LangChain, LangGraph or FastAPI would fill it in. By name, to import none."""
    kind = typing.get_origin(annotation) or annotation
    classes = (kind if isinstance(kind, type) else type(kind)).__mro__
    return any(each.__name__.endswith(_INJECTED) for each in classes) or any(
        map(_is_injected, typing.get_args(annotation))
    )


def not_injected(tool: str, parameter: str) -> UsageError:
    return UsageError(
        f"Tool {tool!r} expects {parameter!r} to be injected, and checkrein injects only "
        "ToolContext. Take `ctx: ToolContext`, or bind the value with functools.partial."
    )


def refuse_unbound_method(function: Callable[..., Any]) -> None:
    *outer, name = getattr(function, "__qualname__", "").split(".")
    in_class = inspect.isfunction(function) and outer and outer[-1] != "<locals>"
    if in_class and next(iter(inspect.signature(function).parameters), None) in ("self", "cls"):
        raise UsageError(
            f"{outer[-1]}.{name} is a method. Declare it on an instance: "
            f"tool(instance.{name}, effect=...)."
        )


def from_signature(name: str, parameters: Iterable[inspect.Parameter]) -> Arguments:
    """Fields get made-up names and the real ones as aliases, so any name works."""
    fields: dict[str, Any] = {}
    keywords = {}
    for index, parameter in enumerate(p for p in parameters if not is_context(p)):
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise UsageError(
                f"Tool {name!r} takes `{parameter}`, which a model cannot name. "
                "Use named parameters, or pass args_schema."
            )
        if _is_injected(parameter.default):
            raise not_injected(name, parameter.name)
        if _is_injected(parameter.annotation):  # its author meant it not to be the model's
            if parameter.default is parameter.empty:
                raise not_injected(name, parameter.name)
            continue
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
    if type(parameter.default).__module__ == "pydantic.v1.fields":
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
    """Found only at a call, a mismatch would make a write's outcome unknown."""
    signature, model = inspect.signature(function), arguments.model
    fields = model.model_fields if model else arguments.schema["properties"]
    try:
        signature.bind_partial(**dict.fromkeys(fields))
        if model:  # a JSON schema may name further arguments elsewhere than under `properties`
            signature.bind(**dict.fromkeys([*fields, *context]))
    except TypeError as error:
        raise UsageError(
            f"Tool {name!r} is called with each field of its args_schema as a keyword, "
            f"and its function does not fit: {error}."
        ) from None
