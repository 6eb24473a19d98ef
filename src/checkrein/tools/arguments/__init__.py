"""A tool's arguments: their schema, their validation, and when two sets of them are the same."""

import json
from collections.abc import Iterable, Iterator, Mapping
from copy import copy, deepcopy
from dataclasses import dataclass
from decimal import DecimalException
from itertools import islice
from typing import Any

from pydantic import BaseModel, PydanticUserError, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import SchemaValidator, to_json

from checkrein.errors import ToolError, UsageError
from checkrein.runtime.digests import digest
from checkrein.runtime.schemas import dereferenced
from checkrein.runtime.sizes import MAX_CHARACTERS, MAX_DEPTH
from checkrein.tools.arguments import forms, schemas
from checkrein.tools.arguments.coercions import pairs, problems
from checkrein.tools.arguments.variants import Variants

_PROBLEMS_SHOWN = 5


@dataclass(frozen=True)
class Values:
    """One call's validated arguments, which the gates, the approver and the tool all share."""

    fingerprint: str  # of the request: the tool's name and the typed values
    args: dict[str, Any]  # JSON to store: validating it again gives the same values
    shown: dict[str, Any]  # JSON of what the tool gets, with the defaults that we apply
    _keywords: dict[str, Any]
    _request: dict[str, Any]
    _as_given: bool = False  # the tool applies its defaults itself

    @property
    def assumed(self) -> dict[str, Any]:
        """`shown`, with any defaults that are left to the tool. Limits count these."""
        return self._keywords if self._as_given else self.shown

    def filled(self) -> dict[str, Any]:
        """Return `shown` without the defaults, whichever alias the model used for an argument."""
        return dict(forms.filled(self._request))

    def copy(self) -> dict[str, Any]:
        """Return a copy of the keywords with their defaults, which a rule may change."""
        # A sentinel must stay itself, and a connection cannot be copied.
        shared = {id(v): v for _, v in forms.nodes(self._keywords) if forms.is_opaque(v)}
        return deepcopy(self._keywords, shared)

    def for_tool(self) -> dict[str, Any]:
        """Return a copy of the keywords with which the tool's function is called."""
        return deepcopy(self.args) if self._as_given else self.copy()


def _runs_no_code(part: dict[str, Any]) -> bool:
    """Return whether a part of pydantic's core schema leaves all the work to pydantic itself."""
    hooks = ("function", "default_factory", "post_init", "custom_init", "discriminator", "missing")
    return not any(part.get(name) for name in hooks)


class Arguments:
    """Validates against a pydantic model or a JSON schema. Undeclared arguments are refused."""

    def __init__(
        self, schema: type[BaseModel] | dict[str, Any], keywords: Mapping[str, str] | None = None
    ) -> None:
        """Prepare the validator. `keywords` maps a field to its parameter, if they differ."""
        self.model = None if isinstance(schema, dict) else schema
        self._keywords = keywords or {}
        self._checker: schemas.JsonSchema | None
        self._is_plain = self._as_given = False
        if isinstance(schema, dict):
            self.schema = schemas.finite({"type": "object", "properties": {}, **schema})
            self._checker = schemas.JsonSchema(self.schema)
        else:
            self.schema = schemas.finite(_schema_of(schema))
            core = [v for _, v in forms.nodes(schema.__pydantic_core_schema__) if type(v) is dict]
            _check_choices(core)
            self._variants = Variants(core)
            self._open = any(part.get("extra_fields_behavior") == "allow" for part in core)
            self._checker = schemas.pattern_checker(self.schema, core)
            self._is_plain = not self._checker and all(map(_runs_no_code, core))

    def as_given(self) -> "Arguments":
        """Return a validator for a tool that applies the defaults of its JSON schema itself.

        The tool gets only what was asked for, and an approver sees just that. Hooks still get the
        defaults, since a rule must judge what the tool will assume.
        """
        other = copy(self)
        other._as_given = True
        return other

    def validate(self, tool: str, args: Mapping[str, Any]) -> Values:
        """Return the validated values of one call.

        Raises `invalid_arguments` naming each field, or what a user's validator raises.
        """
        given = self._given(args)
        if self.model is None:
            return self._by_schema(tool, given)
        parsed = self._by_model(given)
        request = forms.stated(parsed, whole=False)
        marks = self._variants.marks(request, given)
        key = fingerprint(tool, [request, *marks] if marks else request)
        shown = forms.shown(forms.keyed(parsed, dict(parsed)))
        keywords = {self._keywords.get(name, name): item for name, item in parsed}
        return Values(key, _pinned(given, parsed), shown, keywords, forms.keyed(parsed, request))

    def is_quick(self, args: Mapping[str, Any]) -> bool:
        """Return whether validating `args` runs none of the user's code, and cannot take long."""
        flat = all(
            type(v) in (int, float, bool) or (type(v) is str and len(v) < 1_000)
            for v in args.values()
        )
        return self._is_plain and flat and len(args) < 30

    def instance(self, args: Mapping[str, Any]) -> BaseModel:
        return self._by_model(self._given(args))

    def _given(self, args: Mapping[str, Any]) -> dict[str, Any]:
        given: dict[str, Any] = json.loads(_encode(args))
        # For `name: str = None`, null means the default, though it would not pass.
        for name, field in self.model.model_fields.items() if self.model else ():
            key = forms.spellings(name, field)[0]
            rules = self.schema.get("properties", {}).get(key, {})
            if field.default is given.get(key, ...) is None and rules.keys() & {"type", "$ref"}:
                del given[key]
        return given

    def _by_schema(self, tool: str, given: dict[str, Any]) -> Values:
        assert self._checker
        errors = self._checker.errors(given)
        _refuse(self._problem(e.absolute_path, schemas.describe(e)) for e in errors)
        values = schemas.with_defaults(given, self.schema)
        if values != given and self._checker.errors(values):  # its defaults break its own rules
            values = given
        request = schemas.without_defaults(given, self.schema)
        key = fingerprint(tool, request)
        shown = deepcopy(given if self._as_given else values)
        return Values(key, given, shown, deepcopy(values), request, self._as_given)

    def _by_model(self, given: dict[str, Any]) -> BaseModel:
        assert self.model
        for error in self._checker.errors(given) if self._checker else ():
            _refuse(
                self._problem(e.absolute_path, schemas.describe(e))
                for e in (error, *error.context)
                if e.validator == "pattern"
            )
        extra: Any = None if self._open else "forbid"  # pydantic applies it at every depth
        try:
            parsed = self.model.model_validate_json(json.dumps(given), extra=extra)
            _read_iterables(parsed)
        except DecimalException:  # from pydantic's own check of the digits
            raise ToolError("invalid_arguments", "A number is out of range.") from None
        except ValidationError as error:
            _refuse(
                self._problem(e["loc"], "no such argument" if "extra" in e["type"] else e["msg"])
                for e in error.errors()
            )
            raise
        _refuse(self._problem(*problem) for problem in problems(given, parsed, self._open))
        return parsed

    def _problem(self, path: Iterable[Any], message: str) -> str:
        parts = [str(part)[:60] for part in path]
        properties = self.schema.get("properties", {})
        if not parts or parts[0] not in properties:
            expected = f" (the arguments are: {', '.join(properties) or 'none'})"
        elif len(parts) == 1 and isinstance(properties[parts[0]], dict):
            rules = {k: v for k, v in properties[parts[0]].items() if k != "description"}
            expected = f" (expected {json.dumps(rules, ensure_ascii=False)[:200]})"
        else:
            expected = ""
        return f"{'.'.join(parts) or 'arguments'}: {message[:200]}{expected}"


def fingerprint(tool: str, arguments: Any) -> str:
    """Hash a request. Key order, the spelling of numbers and defaults make no difference."""
    return digest([tool, forms.normal(arguments)])


def _read_iterables(parsed: BaseModel) -> None:
    """Replace each iterator in `parsed` with a list.

    Pydantic validates an `Iterable` only as it is read, and it can be read only once.
    """
    for _, value in forms.nodes(parsed):
        holder: Any = vars(value) if isinstance(value, BaseModel) else value
        if isinstance(holder, dict | list):
            items: Any = holder.items() if isinstance(holder, dict) else enumerate(holder)
            for key, item in items:
                if isinstance(item, Iterator):
                    holder[key] = list(item)


def _pinned(given: dict[str, Any], parsed: BaseModel) -> dict[str, Any]:
    """Add to `given` what default factories have made, since they would not make it again."""
    for _, part, value in list(pairs(given, parsed)):
        for name, field in forms.fields_of(value).items() if isinstance(part, dict) else ():
            keys = forms.spellings(name, field)
            if field.default_factory not in (None, *forms.EMPTY) and part.keys().isdisjoint(keys):
                made = getattr(value, name)
                if made is not None and not _is_hosts(made):
                    part[keys[0]] = forms.shown(made)
    return given


def _is_hosts(default: Any) -> bool:
    """Return whether a default must stay in this process: it is secret, or is not JSON."""
    opaque = any(forms.is_opaque(node) for _, node in forms.nodes(default))
    return opaque or forms.masked(default) is not default


def _encode(args: Mapping[str, Any]) -> str:
    level: list[Any] = [args]
    for _ in range(MAX_DEPTH):
        nested = (v.values() if isinstance(v, dict) else v for v in level)
        if not (level := [v for items in nested for v in items if isinstance(v, dict | list)]):
            break
    else:
        _refuse([f"arguments are nested more than {MAX_DEPTH} deep"])
    try:
        text = json.dumps(args, ensure_ascii=False, allow_nan=False, default=forms.as_json)
    except (ValueError, TypeError):
        raise ToolError("invalid_arguments", "Arguments hold only finite JSON values.") from None
    if len(text) > MAX_CHARACTERS:
        raise ToolError("too_large", f"Arguments hold at most {MAX_CHARACTERS:,} characters.")
    return text


def _refuse(problems: Iterable[str]) -> None:
    if shown := list(islice(problems, _PROBLEMS_SHOWN)):
        raise ToolError("invalid_arguments", "; ".join(shown))


def _schema_of(model: type[BaseModel]) -> dict[str, Any]:
    try:
        schema = model.model_json_schema(schema_generator=_Untitled)
    except PydanticUserError as error:
        raise not_json(model.__name__, error) from None
    schema.pop("title", None)
    if dereferenced(schema, schema, set()).get("type") != "object":
        raise UsageError(
            f"{model.__name__} is no JSON object, and a model can fill in only an object. "
            "Use a BaseModel with one field of that type."
        )
    return schema


def _check_choices(core: list[dict[str, Any]]) -> None:
    """Refuse an enum or a literal with a choice that has no JSON form.

    Pydantic would offer that choice to the model, and then accept no JSON for it.
    """
    if any(part.get("type") in ("function-before", "function-wrap") for part in core):
        return  # the user's own validator may convert it
    for part in (part for part in core if part.get("type") in ("enum", "literal")):
        for choice in part.get("members") or part["expected"]:
            try:
                SchemaValidator(part).validate_json(to_json(choice))
            except ValidationError:
                raise UsageError(
                    f"A model cannot choose {choice!r}, since JSON has no such value. "
                    "Give the choices strings or numbers as their values."
                ) from None


def not_json(name: str, error: Exception) -> UsageError:
    cause = str(error).partition(". ")[0].partition("\n")[0]
    if getattr(error, "code", None) == "typed-dict-version":
        return UsageError(f"{name!r}: {cause}")
    return UsageError(
        f"{name!r} has an argument that JSON cannot carry ({cause}). "
        "Use a plainer type, or bind the value with functools.partial."
    )


class _Untitled(GenerateJsonSchema):
    """Generates schemas without titles, which only repeat the names and cost tokens."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False
