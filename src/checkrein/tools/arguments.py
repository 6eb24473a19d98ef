"""A tool's arguments: their schema, their validation, and when two sets of them are the same."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from pydantic import BaseModel, Secret, SecretStr, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python

from checkrein.errors import ToolError, UsageError

MAX_DEPTH = 32
MAX_CHARACTERS = 1_000_000
_PROBLEMS_SHOWN = 5


@dataclass(frozen=True)
class Values:
    """One call's validated arguments, which the gates, the approver and the tool all share."""

    fingerprint: str  # of the request: the tool's name and the typed values
    args: dict[str, Any]  # JSON to store: validating it again gives the same values
    shown: dict[str, Any]  # JSON of what the tool gets, defaults included
    _keywords: dict[str, Any]

    def copy(self) -> dict[str, Any]:
        """The function's keywords, for one rule, judge or attempt to do with as it likes."""
        return deepcopy(self._keywords)


class Arguments:
    """Validates against a pydantic model or a JSON schema. Undeclared arguments are refused."""

    def __init__(self, schema: type[BaseModel] | dict[str, Any], by_alias: bool = False) -> None:
        self.model = None if isinstance(schema, dict) else schema
        self._by_alias = by_alias
        if isinstance(schema, dict):
            self.schema = {"type": "object", "properties": {}, **schema}
            self._validator = _json_validator(self.schema)
        else:
            self.schema = schema.model_json_schema(schema_generator=_Untitled)
            self.schema.pop("title", None)

    def validate(self, tool: str, args: Mapping[str, Any]) -> Values:
        """Raises `invalid_arguments` naming each field, or what a user's validator raises."""
        keywords, request = self.check(args)
        shown = to_jsonable_python(keywords, fallback=str)
        fields = self.model.model_fields if self.model else {}
        made = {f.alias or name for name, f in fields.items() if f.default_factory}
        stored = {name: shown[name] for name in made & shown.keys()} | dict(args)
        return Values(fingerprint(tool, request), stored, shown, keywords)

    def parse(self, args: Mapping[str, Any]) -> dict[str, Any]:
        """The values that the tool's function gets, or `invalid_arguments` naming each field."""
        return self.check(args)[0]

    def check(self, args: Mapping[str, Any]) -> tuple[dict[str, Any], Any]:
        """The function's values, and the arguments without those left at their defaults."""
        if self.model is None:
            _encode(args)
            errors = self._validator.iter_errors(args)
            _refuse(self._problem(e.absolute_path, _schema_message(e)) for e in errors)
            return dict(args), _without_defaults(args, self.schema)
        parsed = self.instance(args)
        fields = self.model.model_fields
        values = {(fields[k].alias or k) if self._by_alias else k: v for k, v in parsed}
        return values, parsed

    def instance(self, args: Mapping[str, Any]) -> BaseModel:
        assert self.model is not None
        properties = self.schema.get("properties", {})
        _refuse(  # pydantic would take true for 1
            self._problem([name], "true or false is not a number")
            for name, value in args.items()
            if isinstance(value, bool)
            and properties.get(name, {}).get("type") in ("integer", "number")
        )
        open_ended = self.model.model_config.get("extra") == "allow"
        try:
            return self.model.model_validate_json(
                _encode(args), extra=None if open_ended else "forbid"
            )
        except ValidationError as error:
            _refuse(
                self._problem(e["loc"], "no such argument" if "extra" in e["type"] else e["msg"])
                for e in error.errors()
            )
            raise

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
    """Equal for equal requests, whatever their key order, spelling of numbers or defaults."""
    return digest([tool, _normal(arguments)])


def digest(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _normal(value: Any) -> Any:
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        value = {
            name: item
            for name, item in value
            if name in value.model_fields_set and not _is_default(fields.get(name), item)
        }
    if isinstance(value, dict):
        return {str(key): _normal(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_normal(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(_normal, value), key=repr)
    if isinstance(value, Secret | SecretStr):
        return _normal(value.get_secret_value())
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, Decimal):
        return str(value.normalize())
    return to_jsonable_python(value, fallback=str, bytes_mode="base64")


def _is_default(field: Any, value: Any) -> bool:
    if field is None or field.is_required():
        return False
    if field.default_factory in (list, dict, set, tuple):
        return bool(value == field.default_factory())
    return bool(value == field.default)


def _without_defaults(value: Any, schema: Any) -> Any:
    if not isinstance(schema, dict):
        return value
    if isinstance(value, list):
        return [_without_defaults(item, schema.get("items")) for item in value]
    if not isinstance(value, dict):
        return value
    rules = {k: v for k, v in schema.get("properties", {}).items() if isinstance(v, dict)}
    return {
        name: _without_defaults(item, rules.get(name))
        for name, item in value.items()
        if item != rules.get(name, {}).get("default", ...)
    }


def _encode(args: Mapping[str, Any]) -> str:
    level: list[Any] = [args]
    for _ in range(MAX_DEPTH):
        nested = (v.values() if isinstance(v, dict) else v for v in level)
        if not (level := [v for items in nested for v in items if isinstance(v, dict | list)]):
            break
    else:
        _refuse([f"arguments are nested more than {MAX_DEPTH} deep"])
    try:
        text = json.dumps(args, ensure_ascii=False, allow_nan=False, default=to_jsonable_python)
    except ValueError:
        raise ToolError("invalid_arguments", "Arguments hold only finite JSON values.") from None
    if len(text) > MAX_CHARACTERS:
        raise ToolError("too_large", f"Arguments hold at most {MAX_CHARACTERS:,} characters.")
    return text


def _refuse(problems: Iterable[str]) -> None:
    if shown := [problem for problem, _ in zip(problems, range(_PROBLEMS_SHOWN), strict=False)]:
        raise ToolError("invalid_arguments", "; ".join(shown))


def _schema_message(error: Any) -> str:
    if error.validator in ("required", "additionalProperties"):
        return str(error.message)
    return f"must satisfy {error.validator} {json.dumps(error.validator_value, ensure_ascii=False)}"


def _json_validator(schema: dict[str, Any]) -> Any:
    import jsonschema
    import referencing

    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    try:
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise UsageError(f"args_schema is no valid JSON schema: {error.message}") from None
    # The empty registry keeps a `$ref` from being fetched over the network.
    return kind(
        _closed(schema, top=True),
        registry=referencing.Registry(),
        format_checker=jsonschema.FormatChecker(["date"]),
    )


def _closed(schema: Any, top: bool = False) -> Any:
    """The schema with undeclared keys refused, wherever it lists an object's keys in one place."""
    if not isinstance(schema, dict) or schema.keys() & {"allOf", "anyOf", "oneOf", "$ref", "if"}:
        return schema
    closed = dict(schema)
    if schema.get("properties") or top:
        closed["properties"] = {name: _closed(s) for name, s in schema["properties"].items()}
        closed.setdefault("additionalProperties", False)
    if "items" in schema:
        closed["items"] = _closed(schema["items"])
    return closed


class _Untitled(GenerateJsonSchema):
    """Pydantic's titles only repeat the names, and cost tokens at every step."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False
