"""Rows of CSV text, whichever separator it was saved with."""

import csv
import io
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

_SAMPLE = 200  # rows by which a separator is judged


class Row(NamedTuple):
    line: int  # on which it starts
    cells: list[str]


def read_rows(
    text: str, fitness: Callable[[list[Row]], tuple[int, ...]], *, strict: bool = False
) -> list[Row]:
    """The rows under the separator whose first rows have the highest `fitness`.

    With `strict`, bad quotes raise `ValueError`, since an open one swallows the rows after it.
    """
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))

    def judged(separator: str) -> tuple[int, ...]:
        sample = []
        with suppress(ValueError):  # quotes make no sense under the wrong separator
            for row in islice(_rows(text, separator, strict), _SAMPLE):
                sample.append(row)
        return fitness(sample)

    return list(_rows(text, max("\t;,|", key=judged), strict))


def _rows(text: str, separator: str, strict: bool) -> Iterator[Row]:
    file = io.StringIO(text)
    reader = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            yield Row(line, [cell.strip() for cell in cells])
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line}: {error}. Check the quotes in this row") from None
