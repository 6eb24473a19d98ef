"""Cuts a document into passages that are short enough to quote and can be read alone."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from checkrein.tools.search.terms import CJK

# In UTF-8 bytes, which follow tokens in Chinese and English alike: at most about 200 tokens.
SIZE = 600

_HEADING = re.compile(r" {0,3}(#{1,6})(?:[ \t]+|(?=[^\x00-\x7f]))(.+)")
_UNDERLINE = re.compile(r"={3,}|-{3,}")
_TABLE_RULE = re.compile(r"\|? ?:?-[-:| ]*\|[-:| ]*")
_WRAPPED = re.compile(rf"(?<=[{CJK}，、])\n(?=[{CJK}])")
_FINER = [
    re.compile(r"(?<=[。！？；])|(?<=[.!?] )|(?<=[.!?:]\n)|(?<=\n)(?=[-*+•] |\d{1,3}[.)、])"),
    re.compile(r"(?<=\n)"),
    re.compile(r"(?<=[ ，、])"),
    re.compile(rf"(?s)(.{{{SIZE // 4}}})"),
]


class Passage(NamedTuple):
    section: str  # the headings above it, a page, a sheet or a row
    text: str


class Hit(NamedTuple):
    score: float
    file: str
    passage: Passage


class Unread(NamedTuple):
    what: str  # in a document of which the rest was read


def from_markdown(text: str) -> Iterator[Passage]:
    """Passages of Markdown or plain text. None crosses a heading."""
    trail: dict[int, str] = {}
    blocks: list[str] = []
    for level, block in [*_blocks(text), (1, "")]:
        if not level:
            blocks.append(block)
            continue
        section = " > ".join(trail.values())
        if not blocks and trail and level <= max(trail):  # a heading may be all there is to say
            blocks = [trail[max(trail)]]
        yield from (Passage(section[-200:], part) for part in pack(blocks))
        trail = {depth: title for depth, title in trail.items() if depth < level} | {level: block}
        blocks = []


def pack(blocks: Iterable[str]) -> Iterator[str]:
    """Small blocks joined and large ones divided, up to `SIZE`."""
    pieces = (piece + "\n" for block in blocks for piece in _divide(block))
    return filter(None, (part.strip() for part in _join(pieces)))


def _blocks(text: str) -> Iterator[tuple[int, str]]:
    """Headings with their level, and paragraphs with level 0."""
    lines: list[str] = []
    fenced = False
    for raw in [*text.split("\n"), None]:
        line = (raw or "").rstrip() if fenced else " ".join((raw or "").split())
        if line.lstrip().startswith(("```", "~~~")) and line.count("```") < 2:
            fenced = not fenced
        heading = None if fenced or len(line) > 200 else _HEADING.fullmatch(line)
        if not fenced and len(lines) == 1 and len(lines[0]) <= 200 and _UNDERLINE.fullmatch(line):
            yield (1 if line[0] == "=" else 2), lines.pop()
        elif line and not heading:
            lines.append(line)
        elif lines:
            yield 0, _WRAPPED.sub("", "\n".join(lines))
            lines = []
        if heading:
            yield len(heading[1]), heading[2].rstrip("# ") or heading[2]


def _divide(block: str) -> Iterator[str]:
    lines = block.split("\n")
    if len(lines) > 2 and _TABLE_RULE.fullmatch(lines[1]) and _size(lines[0]) < SIZE / 2:
        # Each part of a table repeats its header, without which the cells mean nothing.
        rows = (piece for line in lines[2:] for piece in _pieces(line + "\n"))
        return (f"{lines[0]}\n{part.strip()}" for part in _join(rows, SIZE - _size(lines[0])))
    return (part.strip() for part in _join(_pieces(block)))


def _pieces(text: str, level: int = 0) -> Iterator[str]:
    if _size(text) <= SIZE:
        yield text
    else:
        for piece in _FINER[level].split(text):
            yield from _pieces(piece, level + 1)


def _join(pieces: Iterable[str], size: int = SIZE) -> Iterator[str]:
    part, used = "", 0
    for piece in pieces:
        if part and used + _size(piece) > size:
            yield part
            part, used = "", 0
        part, used = part + piece, used + _size(piece)
    yield part


def _size(text: str) -> int:
    return len(text.encode())
