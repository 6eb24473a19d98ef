"""Tables with merged cells, as plain rows in which each value stands in its own column."""

from typing import NamedTuple

_REPEATED = 100  # characters: a label is repeated in each place that it covers, a paragraph is not
_MAX_GROWTH = 100  # times the size of the cells themselves


class Cell(NamedTuple):
    text: str
    rows: int = 1
    columns: int = 1


def unmerged(rows: list[list[Cell]]) -> list[list[str]]:
    """`rows` hold a merged cell once, where it starts, as in HTML."""
    room = _MAX_GROWTH * (100 + sum(len(cell.text) + 1 for row in rows for cell in row))
    grid: list[dict[int, str]] = [{} for _ in rows]
    for top, row in enumerate(rows):
        left = 0
        is_title = not grid[top] and sum(bool(cell.text) for cell in row) == 1
        for text, height, width in row:
            while left in grid[top]:
                left += 1
            covered = grid[top : top + height]
            copy = "" if len(text) > _REPEATED or (is_title and height == 1) else text
            if (room := room - len(covered) * width * (len(copy) + 1)) < 0:
                raise ValueError("its merged cells are too large; unmerge them")
            for line in covered:
                line.update(dict.fromkeys(range(left, left + width), copy))
            grid[top][left] = text
    return [[line.get(at, "") for at in range(max(line, default=-1) + 1)] for line in grid]
