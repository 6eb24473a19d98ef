"""Rows of a spreadsheet, each with its column names, since it is found and read by itself."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise, zip_longest

from checkrein.runtime.tables import Row, read_rows
from checkrein.tools.builtin.passages import Passage, pack

_VALUE = re.compile(r"[-+($¥￥€£ ]*\d[\d.,:/ -]*[%)元€]?|[^@ ]+@[^@ .]+\.[^@ ]+|https?://.+")
_PERIOD = re.compile(r"(19|20)\d\d([-/.]\d\d?){0,2}")


def csv_passages(text: str) -> Iterator[Passage]:
    return record_passages(
        (f"row {number}", cells)
        for number, (_, cells) in enumerate(read_rows(text, _regularity), 1)
        if not (number == 1 and "".join(cells).startswith("sep="))
    )


def _regularity(sample: list[Row]) -> tuple[int, int]:
    """How many rows share one width over 1, and that width."""
    widths = Counter(len(row.cells) for row in sample)
    return max(((rows, width) for width, rows in widths.items() if width > 1), default=(0, 0))


def record_passages(table: Iterable[tuple[str, list[str]]]) -> Iterator[Passage]:
    """`table` gives each row's section and cells."""
    rows = [(at, [" ".join(c.split()) for c in row]) for at, row in table if "".join(row).strip()]
    header, names = _header([cells for _, cells in rows[:50]])
    for at, (section, cells) in enumerate(rows):
        if at not in header:
            pairs = zip_longest(names if at > header.start else [], cells, fillvalue="")
            line = "; ".join(f"{name}: {cell}" if name else cell for name, cell in pairs if cell)
            yield from (Passage(section, part) for part in pack([line]))
    # The name of an empty column stands in no row, and it may be a value that looked like a name.
    filled = {at for _, cells in rows[header.stop :] for at, cell in enumerate(cells) if cell}
    if unused := [name for at, name in enumerate(names) if name and at not in filled]:
        yield from (Passage(rows[header.start][0], part) for part in pack(["; ".join(unused)]))


def _header(rows: list[list[str]]) -> tuple[range, list[str]]:
    """Which rows name the columns, if any do, and those names."""
    # Titles and notes above the header fill fewer cells than it does. Its corner may be blank.
    filled = [1 + sum(map(bool, row[1:])) for row in rows]
    start = next((at for at, count in enumerate(filled) if count >= 0.7 * max(filled)), 0)
    first, *rest = rows[start:] or [[]]
    if not rest or _is_data(first, rest[0]):
        return range(0), []
    # A name that covers several columns, such as a year, has finer ones under it.
    is_divided = any(left == right != "" for left, right in pairwise(first))
    if not is_divided or len(rest) < 2 or _is_data(rest[0], rest[1]):
        return range(start, start + 1), first
    columns = zip_longest(first, rest[0], fillvalue="")
    return range(start, start + 2), [" ".join(dict.fromkeys(pair)).strip() for pair in columns]


def _is_data(row: list[str], below: list[str]) -> bool:
    """A header has no numbers, addresses or codes, unless it names years or months."""
    values = [cell for cell in row if _VALUE.fullmatch(cell)]
    if len(values) > 1 and all(map(_PERIOD.fullmatch, values)):
        return sum(bool(_PERIOD.fullmatch(cell)) for cell in below) >= len(values)
    return bool(values or _codes(row) & _codes(below))


def _codes(row: list[str]) -> set[tuple[int, str]]:
    """The form of each cell such as SKU-17, with its column."""
    return {
        (at, re.sub(r"\d+", "9", cell)) for at, cell in enumerate(row) if re.search(r"\d", cell)
    }
