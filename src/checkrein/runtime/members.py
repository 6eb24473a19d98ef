"""Finds all members of an object, also those that its schema declares only in a branch."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from checkrein.runtime.schemas import Schema, dereferenced

CHOICES = "checkrein:choices"
_UNIONS = ("oneOf", "anyOf")
_CONDITIONS = ("then", "else")
_DEPENDENCIES = ("dependentSchemas", "dependencies")
_BRANCHING = frozenset({*_UNIONS, *_CONDITIONS, *_DEPENDENCIES, "allOf", "$ref"})
_MAX_DEPTH, _MAX_BRANCHES, _MAX_PARTS = 32, 1000, 10_000


@dataclass
class Members:
    """What the branches of one object's schema say together."""

    properties: dict[str, list[Any]] = field(default_factory=dict)  # each one's possible schemas
    required: list[str] = field(default_factory=list)  # in every case
    choices: list[str] = field(default_factory=list)  # the unions, in words
    is_open: bool = False  # a branch takes members of other names
    references: set[str] = field(default_factory=set)  # those that led to the members

    def add(self, other: "Members") -> None:
        """Take over the members of a branch, without requiring them."""
        self.is_open |= other.is_open
        self.references |= other.references
        for name, schemas in other.properties.items():
            known = self.properties.setdefault(name, [])
            known += [each for each in schemas if each not in known]
        for name in other.required:
            self.properties.setdefault(name, [])


def with_all_members(schema: Schema, root: Schema, followed: set[str] | None = None) -> Schema:
    """Return an object's schema with the members of all its branches under `properties`.

    It allows more than `schema` does. Under `CHOICES` it says in words which members go together.
    The references in `followed` are not followed again, and those that are followed are added.
    """
    if _BRANCHING.isdisjoint(schema):
        return schema
    members = _members(schema, root, followed or set(), itertools.count(), 0)
    if followed is not None:
        followed |= members.references
    properties = {name: _either(schemas) for name, schemas in members.properties.items()}
    others = dereferenced(schema, root, set()).get("additionalProperties") or True
    more = {"additionalProperties": others} if members.is_open else {}
    found = {"properties": properties, "required": members.required, CHOICES: members.choices}
    return {**more, **schema, **found}


def with_all_objects_whole(root: Schema) -> Schema:
    """Return a tool's schema in which each object has all of its members under `properties`.

    The branches stay where they are, because a reference may point into one.
    """
    count = itertools.count()

    def whole(schema: Any, outer: set[str], depth: int) -> Any:
        if isinstance(schema, list):
            return [whole(each, outer, depth) for each in schema]
        if not isinstance(schema, Mapping) or depth > _MAX_DEPTH or next(count) > _MAX_PARTS:
            return schema
        is_object = not depth or any(map(_is_object, [schema, *_listed(schema, "allOf")]))
        followed = set(outer)
        made = dict(with_all_members(schema, root, followed) if is_object else schema)
        for key in ("properties", "$defs", "definitions"):
            if isinstance(named := made.get(key), Mapping):
                inside = followed if key == "properties" else set()
                made[key] = {name: whole(each, inside, depth + 1) for name, each in named.items()}
        inner = ("items", "prefixItems", "additionalProperties", *(() if is_object else _UNIONS))
        return made | {key: whole(made[key], followed, depth + 1) for key in inner if key in made}

    return whole(root, set(), 0)  # type: ignore[no-any-return]


def _is_object(schema: Any) -> bool:
    if not isinstance(schema, Mapping):
        return False
    kinds = schema.get("type")
    return "properties" in schema or "object" in (kinds if isinstance(kinds, list) else [kinds])


def _listed(schema: Schema, key: str) -> list[Any]:
    return given if isinstance(given := schema.get(key), list) else []


def _members(
    schema: Any, root: Schema, outer: set[str], count: Iterator[int], depth: int
) -> Members:
    if not isinstance(schema, Mapping) or depth > _MAX_DEPTH or next(count) > _MAX_BRANCHES:
        return Members()
    flat = dereferenced(schema, root, followed := set(outer))

    def of(branches: Any) -> list[Members]:
        return [_members(each, root, followed, count, depth + 1) for each in branches]

    own = {name: [each] for name, each in (flat.get("properties") or {}).items()}
    is_open = flat.get("additionalProperties") or flat.get("patternProperties")
    members = Members(own, [*_listed(flat, "required")], [], bool(is_open), set(followed))
    branches = Members()
    for part in of(_listed(flat, "allOf")):
        members.properties = part.properties | {n: s for n, s in members.properties.items() if s}
        members.references |= part.references
        members.required += part.required
        members.choices += part.choices
        members.is_open |= part.is_open
    for options in filter(None, (of(_listed(flat, key)) for key in _UNIONS)):
        common = [name for name in options[0].required if all(name in o.required for o in options)]
        members.required += common
        members.choices.append(" or ".join(dict.fromkeys(map(_in_words, options))))
        for option in options:
            branches.add(option)
    dependent = (each for key in _DEPENDENCIES for each in (flat.get(key) or {}).values())
    for option in of([*(flat.get(key) for key in _CONDITIONS), *dependent]):
        branches.add(option)
    # A branch can only narrow a member that the object itself declares.
    for name, schemas in branches.properties.items():
        if members.properties.get(name) in (None, [], [{}], [True]):
            members.properties[name] = schemas
    members.required = [*dict.fromkeys(members.required)]
    members.is_open |= branches.is_open
    members.references |= branches.references
    return members


def _in_words(option: Members) -> str:
    """Name the members of one branch, such as `{kind="card", number, expiry?}`."""
    words = []
    for name in dict.fromkeys([*option.properties, *option.required]):
        schema = _either(option.properties.get(name, []))
        given = schema if isinstance(schema, Mapping) else {}
        values = [given["const"]] if "const" in given else given.get("enum", ())
        fixed = f"={values[0]!r}" if len(values) == 1 else ""
        words.append(name + (fixed or ("" if name in option.required else "?")))
    return f"{{{', '.join(words)}}}"


def _either(schemas: list[Any]) -> Any:
    allowed = [each for each in schemas if each is not False] or [{}]
    return allowed[0] if len(allowed) == 1 else {"anyOf": allowed}
