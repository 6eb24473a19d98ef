"""Finds values by a name that stands beside or above them: in pairs, tables, blocks and markup."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import dropwhile, islice, takewhile
from typing import Any

Span = tuple[int, int, str]  # start, end, kind
KindOf = Callable[[str], str | None]  # what a value of this name is masked as, if at all

_NAME_KEYS = {"name", "key", "field", "label", "header", "column", "attribute", "名称", "字段"}
_TEXT_KEYS = {"content", "text", "内容"}
_VALUE_KEY = re.compile(r"(?:values?|值)$|^(?:val|v|old|new|before|after|\d+)$")
_HEADER_KEYS = {"columns", "cols", "header", "headers", "fields", "列"}
_CANDIDATES = 5  # rows that may be the header, since a title may stand above it

TAG = re.compile(r"<(/?)([^\W\d][\w:.-]{0,80}+)([^<>]{0,2000}+)>")
_ATTRIBUTE = re.compile(r"""(?<![\w-])([\w-]++)\s*+=\s*+(?:"([^"]*+)"|'([^']*+)'|([^\s"']++))""")
_CAPTION = re.compile(
    r"(?:>|\*\*)\s{0,9}([^<>*:：\n]{1,40}+)[:：]?\s{0,9}"
    r"(?:</(?:t[dh]|dt|b|strong|label|span|div|h\d|key|name)>|\*\*)[:：]?"
    r"(?:\s|</?(?!t[hr]\b|dt\b|p\b|li\b)[^<>]{1,200}+>){0,40}+(?=((?:(?!\*\*)[^<\n])++))"
)
_PAIR = re.compile(r"""[(\[]['"]([^'"\n]{1,80}+)['"], ([^\n)\]]{1,200}+)[)\]]""")
_ROW = re.compile(r"(?is)<tr\b(?:(?!</?tr\b).)*+|</table>")
_CELL = re.compile(r"(?is)<t[dh]\b[^<>]{0,200}+>((?:(?!</?t[dh]\b).)*+)")
_DELIMITED = {
    mark: re.compile(rf'[ ]*+((?:"(?:[^"]|""){{0,9999}}+")?[^{mark}\n]*+)(?:[{mark}]|(\n|\Z))')
    for mark in "|│\t,，;"
}
_PADDING = ' "*\r\ufeff'
_RULE = re.compile(r"(?m)^[ |:]{0,9}+[-+=─┼├┤┬┴┌┐└┘]{3}[^\w\n]*+\n")
_LINE = re.compile(r"(?m)^([ \t]*+)(.*)")
_HEADING = re.compile(r"""[-#*【\["' \ufeff]*+([\w. -]{1,80}+)[*】\]"']*+(?:[:：][ |>*+-]*+)?""")
_BRACKET = re.compile(r"""[\[{(]|([\]})])|"(?:[^"\\\n]|\\.){0,9999}+"|\B'[^'\n]{0,999}+'""")


def named(value: Any) -> tuple[list[str], list[Any]]:
    """For `{"name": "pin", "value": 1}` or `["pin", 1]`: the possible names, and the value keys."""
    if not isinstance(value, dict):
        is_pair = isinstance(value, list | tuple) and len(value) == 2 and isinstance(value[0], str)
        return ([value[0]], [1]) if is_pair else ([], [])
    if not (keys := [key for key in value if _holds_value(str(key))]):
        return [], []
    # Beside a `value` any text may be its name. Beside a `content`, most are titles.
    is_prose = all(str(key).lower() in _TEXT_KEYS for key in keys)
    names = (
        item
        for key, item in value.items()
        if (str(key).lower() in _NAME_KEYS if is_prose else not _holds_value(str(key)))
    )
    return [name for name in names if isinstance(name, str) and len(name) <= 200], keys


@lru_cache(maxsize=4096)
def _holds_value(key: str) -> bool:
    return key.lower() in _TEXT_KEYS or _VALUE_KEY.search(key.lower()) is not None


def holds_rows(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) and bool(value)
    return is_list and all(isinstance(row, list | tuple) for row in value)


def headers_in(holder: dict[Any, Any]) -> list[list[str]]:
    """The lists in this object that may be a header for its rows, the likeliest first."""
    parts = (holder, *(part for part in holder.values() if isinstance(part, dict)))
    members = [member for part in parts for member in part.items()]
    members.sort(key=lambda member: str(member[0]).lower() not in _HEADER_KEYS)
    lists = (item for _, item in members if isinstance(item, list | tuple))
    return list(islice(filter(None, map(_names, lists)), _CANDIDATES))


def header_among(rows: Sequence[Any]) -> tuple[int, list[str]]:
    """The place of the row that names the columns, and those names."""
    headers = [_names(row) for row in rows[: min(_CANDIDATES, len(rows) - 1)]]
    return max(enumerate(headers), key=lambda header: len(header[1]), default=(0, []))


def _names(cells: Sequence[Any]) -> list[str]:
    names = []
    for cell in cells:
        if isinstance(cell, dict):
            cell = next((cell[k] for k in ("name", "key", "field", "title") if k in cell), None)
        if not isinstance(cell, str | None):
            return []
        names.append(cell or "")
    return names if any(names) else []


def is_figure(text: str) -> bool:
    """Whether it has a digit. After a name in a sentence, only such text counts as its value."""
    return any(map(str.isdigit, text))


def bracket_end(text: str, start: int) -> int:
    """Where the first bracket from `start` on is closed, or else the end of the text."""
    depth = 0
    for mark in _BRACKET.finditer(text, start):
        depth += -1 if mark[1] else len(mark[0]) == 1
        if mark[1] and depth <= 0:
            return mark.end()
    return len(text)


def in_blocks(text: str, kind_of: KindOf) -> Iterator[Span]:
    """The lines under a heading, a YAML key, or a header whose columns are set with spaces.

    Nothing says where such a column ends, so its rows are taken whole.
    """
    done = 0
    for line in _LINE.finditer(text):
        if line.start() < done or not (words := line[2].rstrip()):
            continue
        first, *others = words.split()
        heading = _HEADING.fullmatch(words)
        kind = kind_of(heading[1]) if heading else None
        if not kind and ("  " in words or line[1]):
            if (own := kind_of(first)) and is_figure(rest := words[len(first) :].lstrip()):
                yield line.start(2) + len(words) - len(rest), line.end(), own
            elif re.fullmatch(r"[\w. ]+", words):
                kind = own or next(filter(None, map(kind_of, others)), None)
        if kind:
            for row in _block(text, line):
                yield (*row.span(2), kind)
                done = row.end()


def _block(text: str, head: re.Match[str]) -> Iterator[re.Match[str]]:
    """The lines that are indented under a key, or else those up to a blank line."""
    lines = dropwhile(lambda line: not line[2].strip(), _LINE.finditer(text, head.end()))
    for first in islice(lines, 1):
        yield first
        if ":" in head[2] and len(first[1]) > len(head[1]):
            filled = (line for line in lines if line[2].strip())
            yield from takewhile(lambda line: len(line[1]) > len(head[1]), filled)
        else:
            yield from takewhile(lambda line: line[2].strip(), lines)


def in_pairs(text: str, kind_of: KindOf) -> Iterator[Span]:
    """The values of pairs as Python prints them, such as `('pin', 1234)`."""
    for pair in _PAIR.finditer(text):
        if kind := kind_of(pair[1]):
            yield (*pair.span(2), kind)


def in_markup(text: str, kind_of: KindOf) -> Iterator[Span]:
    if "<" not in text and "**" not in text:
        return
    yield from _elements(text, kind_of)
    for caption in _CAPTION.finditer(text):
        if kind := kind_of(caption[1].strip()):
            yield (*caption.span(2), kind)
    rows = ([c.span(1) for c in _CELL.finditer(text, *row.span())] for row in _ROW.finditer(text))
    yield from _columns(text, rows, lambda cell: kind_of(TAG.sub("", cell).strip()))


def _elements(text: str, kind_of: KindOf) -> Iterator[Span]:
    # A page of a document may begin or end inside an element. In prose, `<token>` opens nothing.
    is_document = "</" in text or text.startswith("<")
    done, unclosed = 0, set()
    for tag in TAG.finditer(text):
        own = kind_of(tag[2].rpartition(":")[2])
        if tag.start() < done:
            continue
        if tag[1]:
            yield from [(0, tag.start(), own)] if own and not done else ()
            done = tag.end() if own else done
            continue
        attributes = {
            a[1].lower(): a.span(a.lastindex or 0) for a in _ATTRIBUTE.finditer(text, *tag.span(3))
        }
        names = (attributes[key] for key in attributes if key in {*_NAME_KEYS, "id", "class"})
        if not (kind := own or next(filter(None, (kind_of(text[a:b]) for a, b in names)), None)):
            continue
        yield from ((*attributes[key], kind) for key in attributes if _holds_value(key))
        if tag[3].endswith("/"):
            continue
        end = -1 if tag[2] in unclosed else text.find(f"</{tag[2]}>", tag.end())
        if end >= 0 or (own and is_document):
            yield tag.end(), end if end >= 0 else len(text), kind
            done = end + 1 if end >= 0 else len(text)
        else:
            unclosed.add(tag[2])


def in_tables(text: str, kind_of: KindOf) -> Iterator[Span]:
    """CSV, tab-separated and Markdown tables."""
    text = _RULE.sub(lambda rule: " " * len(rule[0]), text)
    for mark, cell in _DELIMITED.items() if "\n" in text else ():
        if mark in text:
            yield from _columns(text, _rows(text, cell), lambda name: kind_of(name.strip(_PADDING)))


def _rows(text: str, pattern: re.Pattern[str]) -> Iterator[list[tuple[int, int]]]:
    row = []
    for cell in pattern.finditer(text):
        row.append((cell.start(1), cell.start(1) + len(cell[1].rstrip())))
        if cell[2] is not None:
            yield row
            row = []


def _columns(
    text: str, rows: Iterable[Sequence[tuple[int, int]]], kind_of: KindOf
) -> Iterator[Span]:
    """A table is a run of rows of equal width. Names stand in its first row or first column."""
    kinds: list[str | None] = []
    for row in rows:
        cells = [(start, end) for start, end in row if end > start]
        is_first = len(row) != len(kinds)
        if is_first or (len(cells) > 2 and not any(kinds)):  # what came before may be a title
            is_header = len(cells) > 1 and all(end - start <= 80 for start, end in cells)
            kinds = [kind_of(text[start:end]) if is_header else None for start, end in row]
        else:
            marked = ((*cell, kind) for cell, kind in zip(row, kinds, strict=True) if kind)
            yield from (span for span in marked if text[span[0] : span[1]].strip("-: "))
        is_pair = len(cells) == 2 and (not is_first or is_figure(text[slice(*cells[1])]))
        if is_pair and (kind := kind_of(text[slice(*cells[0])][:80])):
            yield (*cells[1], kind)
