"""Reads YAML, JSON and JSON Lines, so that an error can name its line and field.

Every YAML scalar except null stays text, so `no`, `007` and `12:30` keep their spelling. A value
gets its type later, from what it is compared with.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from checkrein.errors import UsageError
from checkrein.runtime.jsondata import deeper_than, sendable, unique_members

FORMAT = 1
MAX_DEPTH = 32
MAX_VALUES = 100_000
MAX_YAML_CHARACTERS = 2_000_000
_QUOTES = "Indent with spaces, and put quotes around text that holds `: ` or starts with a sign."
_WRONG_COLON = "A name is followed by a full-width colon or a special space. Type `: ` there."

Place = tuple[str | int, ...]
Model = TypeVar("Model", bound=BaseModel)


@dataclass
class Entry:
    """A value from a file, with the line on which each of its parts starts."""

    path: Path
    value: Any = None
    lines: dict[Place, int] = field(default_factory=dict)
    at: Place = ()

    def part(self, key: str | int) -> "Entry":
        return Entry(self.path, self.value[key], self.lines, (*self.at, key))

    def line(self, place: Place = ()) -> int:
        known = self.at
        for key in place:  # a short form has fewer levels than what it stands for
            known = (*known, key) if (*known, key) in self.lines else known
        return self.lines.get(known, 1)

    def error(self, problem: str, place: Place = ()) -> UsageError:
        name = "".join(f"[{key}]" if isinstance(key, int) else f".{key[:60]}" for key in place)
        where = f"{self.path}, line {self.line(place)}" + (f", field {name[1:]}" if name else "")
        return UsageError(f"{where}: {problem.rstrip('.')}.")

    def parse(self, model: type[Model]) -> Model:
        try:
            return model.model_validate(self.value)
        except ValidationError as invalid:
            # A misspelt field is the cause of a missing one.
            first = min(invalid.errors(), key=lambda error: error["type"] == "missing")
            raise self.error(_in_words(first), first["loc"]) from None


class FieldError(ValueError):
    """Raised by a validator to name the field that is wrong, inside the value that it checks."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(problem)
        self.name = name


def _in_words(error: Any) -> str:
    if isinstance(cause := error.get("ctx", {}).get("error"), FieldError):
        error["loc"] += (cause.name,)
    if error["type"] == "missing":
        return "it is missing"
    if error["type"] == "model_type":
        return f"write fields here, as `name: value`, not {error['input']!r:.60}"
    if error["type"] == "string_too_short":
        return "it is empty"
    if cause:
        return str(cause)
    wanted = error["msg"].replace("Input should", "it should").partition(", unable to")[0]
    return f"{wanted}, not {error['input']!r:.60}"


def check_version(entry: Entry) -> None:
    """Remove the optional `version` from a mapping, and refuse one that we cannot read."""
    if (version := str(entry.value.pop("version", FORMAT))) != str(FORMAT):
        problem = f"this checkrein reads version {FORMAT}, not {version[:20]}. Upgrade it"
        raise entry.error(problem, ("version",))


def read_yaml(path: Path, text: str) -> list[Entry]:
    """One entry for each document that is not empty."""
    if len(text) > MAX_YAML_CHARACTERS:
        raise UsageError(f"{path} is over {MAX_YAML_CHARACTERS:,} characters. Use JSON Lines.")
    if path.suffix.lower() in (".json", ".jsonl"):
        text = text.replace("\t", " ")  # JSON may be indented with tabs, and YAML may not
    entries = []
    try:
        for node in yaml.compose_all(text, yaml.SafeLoader):
            entries.append(entry := Entry(path))
            entry.value = _value(node, (), entry)
    except yaml.MarkedYAMLError as error:
        marks = [mark.line + 1 for mark in (error.context_mark, error.problem_mark) if mark]
        begun = f" ({error.context} from line {marks[0]})" if marks[0] != marks[-1] else ""
        advice = (
            _WRONG_COLON if re.search(r"(?m)^[ -]*[a-z_]+(：|:[\xa0\u3000])", text) else _QUOTES
        )
        raise UsageError(f"{path}, line {marks[-1]}: {error.problem}{begun}. {advice}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UsageError(f"{path}, line {line}: remove the control character.") from None
    except RecursionError:
        raise UsageError(f"{path} is nested more than {MAX_DEPTH} deep.") from None
    return [entry for entry in entries if entry.value is not None]


def _value(node: yaml.Node, place: Place, entry: Entry) -> Any:
    entry.lines.setdefault(place, node.start_mark.line + 1)
    if len(place) > MAX_DEPTH or len(entry.lines) > MAX_VALUES:
        problem = f"a file holds at most {MAX_VALUES:,} values, nested at most {MAX_DEPTH} deep"
        raise UsageError(f"{entry.path}, line {entry.lines[place]}: {problem}.")
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, (*place, index), entry) for index, item in enumerate(node.value)]
    if isinstance(node, yaml.ScalarNode):
        # JSON writes an emoji as two escapes, which YAML leaves as two halves.
        return None if node.tag.endswith(":null") else sendable(node.value)
    mapping = {}
    for name, (line, item) in _fields(node, entry).items():
        entry.lines[(*place, name)] = line
        mapping[name] = _value(item, (*place, name), entry)
    return mapping


def _fields(node: yaml.Node, entry: Entry) -> dict[str, tuple[int, yaml.Node]]:
    own: dict[str, tuple[int, yaml.Node]] = {}
    merged: dict[str, tuple[int, yaml.Node]] | None = None
    for key, item in node.value:
        line = key.start_mark.line + 1
        if key.tag.endswith(":merge") and isinstance(item, yaml.MappingNode) and merged is None:
            # Only one merge key, or a small file could expand without end.
            merged = _fields(item, entry)
        elif not isinstance(key, yaml.ScalarNode):
            raise UsageError(f"{entry.path}, line {line}: put quotes around text with braces.")
        elif key.value in own:
            raise UsageError(f"{entry.path}, line {line}, field {key.value}: it is given twice.")
        else:
            own[sendable(key.value)] = line, item
    return (merged or {}) | own


def read_json_lines(path: Path, text: str) -> Iterator[Entry]:
    for number, line in enumerate(text.split("\n"), 1):
        if not (line := line.strip().lstrip("\ufeff")) or line.startswith(("#", "//")):
            continue
        entry = Entry(path, lines={(): number})
        try:
            entry.value = json.loads(line, object_pairs_hook=unique_members)
            too_deep = deeper_than(entry.value, MAX_DEPTH)
        except json.JSONDecodeError as error:
            problem = f"{error.msg} at column {error.colno}. Each line holds one JSON object"
            raise entry.error(problem) from None
        except ValueError as error:
            raise entry.error(str(error)) from None
        except RecursionError:
            too_deep = True
        if too_deep:
            raise entry.error(f"it is nested more than {MAX_DEPTH} deep")
        yield entry
