"""Walking through JSON values, and checking that they can be stored."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

Place = tuple[Any, Any]  # an object or a list, and a key or an index in it


def members(value: Any) -> Iterable[tuple[Any, Any]]:
    """The keys and values of an object, or the indexes and items of a list. Others have none."""
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, list) else ()


def leaf_places(value: Any) -> Iterator[Place]:
    """Where each string, number, boolean and null stands inside `value`, at any depth."""
    for key, item in members(value):
        if isinstance(item, dict | list):
            yield from leaf_places(item)
        else:
            yield value, key


def leaves(value: Any) -> Iterator[Any]:
    """Each string, number and boolean in `value`, at any depth."""
    return (holder[key] for holder, key in leaf_places([value]) if holder[key] is not None)


def deeper_than(value: Any, limit: int) -> bool:
    return limit < 0 or any(deeper_than(item, limit - 1) for _, item in members(value))


def unique_members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` that refuses a repeated key, where `json` keeps the last value."""
    unique = dict(pairs)
    if len(unique) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the field {name[:60]} is given twice")
    return unique


def sendable(text: str) -> str:
    """Join surrogate pairs and replace lone surrogates, which no database or provider accepts."""
    if text.isascii():
        return str(text)
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
