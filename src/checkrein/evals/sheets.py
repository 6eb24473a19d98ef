"""Cases in a table, as spreadsheets save it: one row each, under a row of field names."""

import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from checkrein.errors import UsageError, suggestion
from checkrein.evals.cases import Case, Expect
from checkrein.evals.files import Entry, Place, read_yaml
from checkrein.runtime.tables import Row, read_rows

_HEADER_WITHIN = 30  # rows; a title and notes may stand above the header
_SHORT = {name: f"expect.{name}" for name in Expect.model_fields} | {
    "principal": "principal.id",
    "user": "principal.id",
    "tenant": "principal.tenant",
    "roles": "principal.roles",
    "编号": "id",
    "任务": "task",
    "备注": "note",
}
_REMARKS = re.compile(r"#.*|notes|remarks?|comments?|description|说明|", re.IGNORECASE | re.DOTALL)
_PROSE = ("id", "task", "note", "matches")  # never read as a list, whatever they start with
# 1,000 is a thousand in some countries and one in others, so it stays and is refused.
_DECIMAL_COMMA = re.compile(r"(?<=^0),|,(?!\d{3}$)")
_ONE_A_LINE = ("contains", "excludes", "secrets", "before")


def read_sheet(path: Path, text: str) -> Iterator[Entry]:
    (line, header), *rows = _rows_from_header(path, text)
    columns = _columns(Entry(path, lines={(): line}), header)
    for line, row in rows:
        if not any(row) or row == header:
            continue
        entry = Entry(path, {}, {(): line})
        for index, cell in enumerate(row):
            if cell and (index >= len(header) or not (header[index] or cell.isdigit())):
                raise entry.error(
                    f"cell {index + 1} ({cell[:30]!r}) has no column name. "
                    "Name its column, or put quotes around text that holds the separator"
                )
            if cell and (place := columns[index]):
                _put(entry, place, _value(entry, place, cell))
        if entry.value:
            yield entry


def _rows_from_header(path: Path, text: str) -> list[Row]:
    try:
        rows = read_rows(text, _header, strict=True)
    except ValueError as error:
        raise UsageError(f"{path}, {error}.") from None
    if not (header := _header(rows)):
        raise UsageError(f"{path}, line 1, field task: no row names this column. Add a header.")
    return rows[-header[0] :]


def _header(rows: list[Row]) -> tuple[int, ...]:
    """How early, and then how wide, the first row with a cell of `task` is."""
    for index, (_, cells) in enumerate(rows[:_HEADER_WITHIN]):
        if ("task",) in map(_place, cells):
            return -index, len(cells)
    return ()


def _place(title: str) -> Place:
    first, *rest = (part.strip() for part in unicodedata.normalize("NFKC", title).split("."))
    first = re.sub(r"[\s-]+", "_", first.lower())
    if first != "principal" or not rest:
        first = _SHORT.get(first, first)
    parts = [*first.split("."), *rest]
    # The names of an output's fields are the user's, and keep their case.
    own = parts.index("output") if "output" in parts else len(parts)
    return (*(re.sub(r"[\s-]+", "_", part.lower()) for part in parts[:own]), *parts[own:])


def _columns(header: Entry, titles: list[str]) -> list[Place]:
    """Each column's field. An unknown column may be meant as a check, so it is refused."""
    places = [() if _REMARKS.fullmatch(title) else _place(title) for title in titles]
    for index, place in enumerate(places):
        if place and place[0] not in Case.model_fields:
            hint = suggestion(titles[index], [*Case.model_fields, *filter(str.isascii, _SHORT)])
            problem = f"there is no such field; start the name with # to skip the column. {hint}"
            raise header.error(problem, (titles[index],))
        if any(_overlap(place, other) for other in places[:index]):
            raise header.error("two columns give it", place)
    return places


def _overlap(one: Place, other: Place) -> bool:
    shared = min(len(one), len(other))
    return shared > 0 and one[:shared] == other[:shared]


def _value(entry: Entry, place: Place, cell: str) -> Any:
    if place[-1] in _PROSE and "output" not in place:
        return cell
    if cell[0] + cell[-1] in ("[]", "{}"):
        try:
            return read_yaml(entry.path, cell)[0].value
        except UsageError:
            raise entry.error(f"{cell[:40]!r} is neither JSON nor YAML", place) from None
    if "within" in place[:2]:
        return _DECIMAL_COMMA.sub(".", unicodedata.normalize("NFKC", cell).removeprefix("$"))
    if place[-1] in _ONE_A_LINE and "output" not in place:
        return [line for line in cell.split("\n") if line.strip()]
    return cell


def _put(entry: Entry, place: Place, value: Any) -> None:
    holder = entry.value
    for name in place[:-1]:
        holder = holder.setdefault(name, {})
    holder[place[-1]] = value
