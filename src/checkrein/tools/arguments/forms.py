"""The two JSON forms of typed values: the one that people are shown, and the one that is hashed."""

import base64
import dataclasses
import math
import re
from collections import deque
from collections.abc import Callable, Iterator
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from functools import lru_cache
from typing import Any

from pydantic import AliasChoices, BaseModel, RootModel, Secret, SecretBytes, SecretStr
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

EMPTY = (list, dict, set, tuple)  # default factories that always make the same
_EXACT = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_JSON = {str, int, float, bool, type(None), dict, list}
_SECRETS = (Secret, SecretStr, SecretBytes)


def fields_of(value: Any) -> dict[str, FieldInfo]:
    """The fields of a model or a dataclass. Any other value has none."""
    if isinstance(value, BaseModel):
        return type(value).model_fields
    if isinstance(value, type) or not dataclasses.is_dataclass(value):
        return {}
    kind: type = type(value)
    return _dataclass_fields(kind)


@lru_cache(maxsize=1024)
def _dataclass_fields(kind: Any) -> dict[str, FieldInfo]:
    return getattr(kind, "__pydantic_fields__", None) or {
        field.name: FieldInfo.from_annotated_attribute(object, field)
        for field in dataclasses.fields(kind)
    }


def spellings(name: str, field: FieldInfo | None) -> list[str]:
    """The keys that may stand for a field in JSON. The schema lists the first."""
    alias = field and field.validation_alias
    choices = alias.choices if isinstance(alias, AliasChoices) else [alias]
    return [*(choice for choice in choices if isinstance(choice, str)), name]


def unwrapped(value: Any) -> Any:
    if isinstance(value, RootModel):
        return unwrapped(value.root)
    return unwrapped(value.get_secret_value()) if isinstance(value, _SECRETS) else value


def opened(value: Any) -> Any:
    """Return a container's contents as a dict or a list. Return any other value as it is."""
    if type(value) in _JSON:
        return value
    value = unwrapped(value)
    if isinstance(value, BaseModel):
        return keyed(value, stated(value) if _is_patch(value) else dict(value))
    if fields := fields_of(value):
        return {spellings(name, f)[0]: getattr(value, name, None) for name, f in fields.items()}
    if isinstance(value, set | frozenset):
        return sorted(value, key=lambda member: repr(shown(member)))
    return list(value) if isinstance(value, tuple | deque) else value


def keyed(model: BaseModel, items: dict[str, Any]) -> dict[str, Any]:
    """Return a model's `items` under their JSON keys.

    A secret that is a default belongs to the host, so it stays masked.
    """
    fields, given = type(model).model_fields, model.model_fields_set
    return {
        spellings(name, fields.get(name))[0]: item if name in given else masked(item)
        for name, item in items.items()
    }


def masked(value: Any) -> Any:
    holds_secret = any(isinstance(node, _SECRETS) for _, node in nodes(value))
    return "**********" if holds_secret else value


def nodes(
    value: Any, open_: Callable[[Any], Any] = opened, path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Any]]:
    """The value and everything in it, each with its path."""
    yield path, value
    inner = open_(value)
    if isinstance(inner, dict | list):
        for key, item in inner.items() if isinstance(inner, dict) else enumerate(inner):
            yield from nodes(item, open_, (*path, str(key)))


def is_opaque(value: Any) -> bool:
    """Return whether a value has no JSON form, like a sentinel or a database connection."""
    if type(value := opened(value)) in _JSON or isinstance(value, bytes | dict | list):
        return False
    try:
        to_jsonable_python(value)
    except (ValueError, TypeError):
        return True
    return False


def is_endless(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _printed(opaque: Any) -> str:
    return _ADDRESS.sub("", str(opaque))  # which differs in the process that resumes


def shown(value: Any, fallback: Callable[[Any], str] | None = _printed) -> Any:
    """Return a value as the JSON that a model would write for it.

    The user's serializers are not used, so they can neither hide nor alter a value.
    """
    value = opened(value)
    if isinstance(value, dict):
        items = {key: shown(item, fallback) for key, item in value.items()}
        return to_jsonable_python(items, fallback=fallback)  # for the keys
    if isinstance(value, list):
        return [shown(item, fallback) for item in value]
    if is_endless(value):
        return str(Decimal(value))
    try:
        return to_jsonable_python(value, fallback=fallback)
    except UnicodeDecodeError:
        return base64.b64encode(value).decode()


def as_json(value: Any) -> Any:
    """Convert typed values that a program gives to JSON. Raise `ValueError` if that fails."""
    return shown(value, fallback=None)


def normal(value: Any) -> Any:
    """Return the form that is hashed: without defaults, and with one spelling for each number.

    Stored writes hold hashes of this form, so it must not change.
    """
    if isinstance(value, BaseModel):
        value = stated(value)
    if isinstance(value, dict):
        return {str(key): normal(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [normal(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(normal, value), key=repr)
    if isinstance(value, _SECRETS):
        return normal(value.get_secret_value())
    if isinstance(value, float):
        return int(value) if value.is_integer() else value
    if isinstance(value, Decimal):
        return str(value.normalize(_EXACT))
    if isinstance(value, bytes):
        return to_jsonable_python(value, bytes_mode="base64")
    return shown(value)


def stated(model: BaseModel, whole: bool = True) -> dict[str, Any]:
    """Return the fields that were not left at their defaults.

    `whole` says that the tool gets the model itself, and so can see which fields were set.
    """
    fields, patch = type(model).model_fields, whole and _is_patch(model)
    return {
        name: item
        for name, item in model
        if name in model.model_fields_set and (patch or not _is_default(fields.get(name), item))
    }


def filled(value: Any) -> Any:
    """Return what `shown` does, without the fields that were left at their defaults."""
    value = unwrapped(value)
    value = keyed(value, stated(value, False)) if isinstance(value, BaseModel) else opened(value)
    if isinstance(value, dict):
        return shown({key: filled(item) for key, item in value.items()})
    return [*map(filled, value)] if isinstance(value, list) else shown(value)


def _is_patch(model: BaseModel) -> bool:
    """Return whether every field defaults to None, as in a partial update.

    There, a null clears a field, and leaving the field out keeps its value.
    """
    return all(field.default is None for field in type(model).model_fields.values())


def _is_default(field: Any, value: Any) -> bool:
    if field is None or field.is_required():
        return False
    if field.default_factory in EMPTY:
        return bool(value == field.default_factory())
    return bool(value == field.default)
