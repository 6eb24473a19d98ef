"""Reading a file of cases."""

from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any

from checkrein.errors import UsageError, suggestion
from checkrein.evals.cases import Case
from checkrein.evals.files import Entry, check_version, read_json_lines, read_yaml
from checkrein.evals.sheets import read_sheet
from checkrein.runtime.textfiles import read_text

YAML = (".yaml", ".yml", ".json")
JSON_LINES = (".jsonl", ".ndjson")
SHEETS = (".csv", ".tsv", ".txt")
_TOP = ("version", "defaults", "cases")


def read_cases(path: str | PathLike[str]) -> list[Case]:
    """Read the cases of a YAML, JSON, JSON Lines or CSV file. An error names its line and field.

    In YAML, a case's own field replaces the one in `defaults`. Values such as `no` and `007` stay
    text, and a list of one item needs no brackets.

    In CSV or TSV, each column is a field, with dots for depth, as in `output.category`. You may
    leave out `expect.`. The columns `user`, `tenant` and `roles` make the principal. Separate names
    with commas, and phrases with line breaks. A cell in `[...]` or `{...}` is JSON or YAML. Title
    rows, columns for remarks, and those that start with `#` are skipped.

    A file may have 50 MB and 32 levels, and YAML 2 million characters and 100,000 values.
    """
    path = Path(path).expanduser()
    if path.suffix.lower() not in (*YAML, *JSON_LINES, *SHEETS):
        raise UsageError(f"{path} is not a file of cases. Save it as .yaml, .jsonl or .csv.")
    if not (cases := parse_cases(path, read_text(path))):
        raise UsageError(f"{path} holds no case. A case needs at least a task.")
    return cases


def parse_cases(path: Path, text: str) -> list[Case]:
    entries: Iterable[Entry]
    one_array = path.suffix.lower() in JSON_LINES and text.lstrip().startswith("[")
    if path.suffix.lower() in YAML or one_array:
        entries = (entry for document in read_yaml(path, text) for entry in _listed(document))
    else:
        entries = (read_sheet if path.suffix.lower() in SHEETS else read_json_lines)(path, text)
    return with_ids(map(_case, entries))


def with_ids(cases: Iterable[Case]) -> list[Case]:
    named: dict[str, Case] = {}
    for number, case in enumerate(cases, 1):
        case = case if case.id else case.model_copy(update={"id": f"case-{number}"})
        if case.id in named:
            raise case.error(f"an earlier case is also called {case.id!r}", ("id",))
        named[case.id] = case
    return list(named.values())


def _case(entry: Entry) -> Case:
    if isinstance(entry.value, dict):
        check_version(entry)
    case = entry.parse(Case)
    case._entry = entry
    return case


def _listed(document: Entry) -> Iterator[Entry]:
    """A document is a list of cases, one case, or `cases` with their `defaults`."""
    defaults: dict[str, Any] = {}
    if isinstance(top := document.value, dict) and top.keys() & {"cases", "defaults"}:
        check_version(document)
        for name in top.keys() - _TOP:
            raise document.error(f"there is no such field. {suggestion(name, _TOP)}", (name,))
        if defaults := top.get("defaults") or {}:
            shared = document.part("defaults")
            if isinstance(defaults, dict):
                shared.value = {"task": "any", **defaults}
            shared.parse(Case)
        if not top.get("cases"):
            return
        document = document.part("cases")
    many = isinstance(document.value, list)
    for entry in map(document.part, range(len(document.value))) if many else [document]:
        if isinstance(entry.value, dict):
            entry.value = _over(defaults, entry.value)
        yield entry


def _over(defaults: dict[str, Any], case: dict[str, Any]) -> dict[str, Any]:
    """Apply the defaults. A case's own field replaces one, and so does each field of `expect`."""
    merged = defaults | case
    if isinstance(shared := defaults.get("expect"), dict):
        own = case.get("expect") or {}
        merged["expect"] = shared | own if isinstance(own, dict) else own
    return merged
