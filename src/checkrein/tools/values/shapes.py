"""Converts each kind of result to a JSON scalar, a dict or something to iterate."""

import json
from collections import deque
from collections.abc import Collection, Iterable, Iterator, MappingView, Set, Sized
from decimal import Decimal
from types import SimpleNamespace
from typing import Any
from xml.etree.ElementTree import Element, tostring

from pydantic import RootModel
from pydantic_core import to_json

from checkrein.tools.arguments.forms import fields_of, is_endless, is_opaque

_COLLECTIONS = (dict, list, tuple, deque, range, Set, MappingView, Iterator)
_MISSING = ("NaTType", "NAType")  # of pandas


def simpler(value: Any, wanted: Collection[str] = ()) -> Any:
    """Convert the outer level of a value. `wanted` names the attributes to read from an object."""
    kind = type(value)
    if is_endless(value):
        return str(Decimal(value))
    if value is None or kind in (str, int, float, bool, dict, list):
        return value
    if kind.__name__ in _MISSING:
        return None
    if hasattr(kind, "_asdict"):  # a named tuple, or a row like one
        return value._asdict()
    if isinstance(value := with_names(value), _COLLECTIONS):
        return value
    if fields_of(value):
        return _model(value)
    if isinstance(value, Element):
        return tostring(value, encoding="unicode")
    if hasattr(kind, "columns") and hasattr(kind, "shape"):
        return _frame(value)
    if _is_column(value):
        return _frame(value.to_frame())
    if hasattr(kind, "keys") and hasattr(kind, "__getitem__"):  # a database row, a series
        by_key = ((key, value[key]) for key in value.keys())  # noqa: SIM118
        return _record(value.items() if hasattr(kind, "items") else by_key)
    if hasattr(kind, "tolist") or hasattr(kind, "to_list"):
        return _array(value)
    return _object(value, wanted) if is_opaque(value) else json.loads(to_json(value, fallback=str))


def with_names(value: Any) -> Any:
    """Return a database cursor's rows as records. Return any other value as it is."""
    if not (hasattr(type(value), "fetchone") and getattr(value, "description", None)):
        return value
    names = [column[0] for column in value.description]
    return (_record(zip(names, row, strict=True)) if type(row) is tuple else row for row in value)


def _object(value: Any, wanted: Collection[str]) -> Any:
    """Convert an object that has no JSON form.

    Its attributes may hold a client's keys, so only those that it would print, or that are
    `wanted`, are read.
    """
    kind: Any = type(value)
    if hasattr(kind, "raise_for_status") and hasattr(value, "status_code"):  # requests, httpx
        return value.text if value.status_code < 400 else f"(HTTP {value.status_code})"
    if hasattr(kind, "__fields__") and hasattr(kind, "dict"):  # pydantic 1
        return {name: getattr(value, name) for name in kind.__fields__}
    if isinstance(value, SimpleNamespace):
        return vars(value)
    is_list = isinstance(value, Iterable) and isinstance(value, Sized) and _lacks(value, "__str__")
    if (is_list or _is_paginator(value)) and not any(hasattr(value, name) for name in wanted):
        return iter(value)
    if wanted:
        return {name: getattr(value, name) for name in wanted if hasattr(value, name)}
    if attributes := getattr(kind, "__attrs_attrs__", None):
        return {each.name: getattr(value, each.name) for each in attributes if each.repr}
    if _lacks(value, "__str__", "__repr__"):
        return f"(a {kind.__name__} object: the tool must return a dict, or declare `fields`)"
    return str(value)


def _is_paginator(value: Any) -> bool:
    return isinstance(value, Iterable) and _lacks(value, "__str__", "__repr__")


def _lacks(value: Any, *methods: str) -> bool:
    return all(getattr(type(value), name) is getattr(object, name) for name in methods)


def key_text(key: Any) -> str:
    try:
        return key if type(key) is str else next(iter(json.loads(to_json({key: None}))))
    except ValueError:
        return str(key)


def _model(model: Any) -> Any:
    """Convert a model or a dataclass with its own serializers.

    Fields that those would read without end, or strip of their names, are left for later.
    """
    fields = fields_of(model)
    odd = {name for name in fields if _is_odd(getattr(model, name, None))}
    if odd and isinstance(model, RootModel):
        return simpler(model.root)
    data = json.loads(to_json(model, exclude=odd or None, fallback=simpler))
    for name in (name for name in fields if name in odd and not fields[name].exclude):
        data[fields[name].serialization_alias or name] = getattr(model, name)
    return data


def _is_odd(value: Any) -> bool:
    if value is None or isinstance(value, str | int | float):
        return False
    if isinstance(value, Iterator) or _is_paginator(value) or hasattr(type(value), "_asdict"):
        return True
    if isinstance(value, dict | list | tuple):
        return any(map(_is_odd, value.values() if isinstance(value, dict) else value))
    return any(_is_odd(getattr(value, name, None)) for name in fields_of(value))


def _is_column(value: Any) -> bool:
    """Return whether a value is a series that stands for a column of a frame.

    A series may also be one row. Then its index holds the columns' names.
    """
    if not (hasattr(type(value), "to_frame") and isinstance(getattr(value, "name", None), str)):
        return False
    index = getattr(value, "index", None)
    return index is None or index.dtype.kind != "O" or any(index.names)


def _frame(frame: Any) -> Any:
    """Return a data frame's rows as records, so that pages, `fields` and masks work on them."""
    if hasattr(type(frame), "iter_rows"):  # polars
        return frame.iter_rows(named=True)
    if hasattr(type(frame), "to_pylist"):  # pyarrow
        return frame.to_pylist()
    if list(frame.index.names) != [None] or frame.index.dtype.kind != "i":  # more than row numbers
        frame = frame.reset_index(allow_duplicates=True)
    rows = frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None)
    levels = (name if isinstance(name, tuple) else (name,) for name in frame.columns)
    names = [".".join(key_text(step) for step in name if step != "") for name in levels]
    return (_record(zip(names, row, strict=True)) for row in rows)


def _array(array: Any) -> Any:
    if getattr(getattr(array, "dtype", None), "kind", "") in ("M", "m"):  # or it gives nanoseconds
        array = array.astype(str)
    items = array.tolist() if hasattr(array, "tolist") else array.to_list()
    if not (names := getattr(getattr(array, "dtype", None), "names", None)):
        return simpler(items)
    return list(array) if isinstance(items, list) else dict(zip(names, items, strict=True))


def _record(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """Build a record, and number any repeated name, since a join can give two columns one name."""
    record: dict[str, Any] = {}
    for key, item in pairs:
        name = key_text(key)
        record[f"{name}#{len(record)}" if name in record else name] = item
    return record
