"""Values whose name stands beside them or above them: in pairs, tables and markup."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

Span = tuple[int, int, str]  # start, end, kind
KindOf = Callable[[str], str | None]  # what a value of this name is masked as, if at all

_NAME_KEYS = {"name", "key", "field", "label", "header", "column", "attribute", "名称", "字段"}
_VALUE_KEYS = {"value", "values", "val", "content", "text", "值", "内容"}
_HEADER_KEYS = {"columns", "cols", "header", "headers", "fields", "列"}

TAG = re.compile(r"<(/?)([^\W\d][\w:.-]{0,80}+)([^<>]{0,2000}+)>")
_ATTRIBUTE = re.compile(r"""(?<![\w-])([\w-]++)\s*+=\s*+(?:"([^"]*+)"|'([^']*+)'|([^\s"']++))""")
_CAPTION = re.compile(
    r"(?:>|\*\*)\s{0,9}([^<>*:：\n]{1,40}+)[:：]?\s{0,9}"
    r"(?:</(?:t[dh]|dt|b|strong|label|span|key|name)>|\*\*)[:：]?"
    r"(?:\s|</?(?!t[hr]\b|dt\b|p\b|li\b)[^<>]{1,200}+>){0,40}+(?=((?:(?!\*\*)[^<\n])++))"
)
_ROW = re.compile(r"(?is)<tr\b(?:(?!</?tr\b).)*+|</table>")
_CELL = re.compile(r"(?is)<t[dh]\b[^<>]{0,200}+>((?:(?!</?t[dh]\b).)*+)")
_DELIMITED = {
    mark: re.compile(rf'[ ]*+((?:"(?:[^"]|""){{0,9999}}+")?[^{mark}\n]*+)(?:[{mark}]|(\n|\Z))')
    for mark in "|\t,;"
}


def named(value: Any) -> tuple[str, list[Any]] | None:
    """For `{"name": "pin", "value": 1}` or `["pin", 1]`: the name, and the keys that it names."""
    if isinstance(value, dict):
        keys = [key for key in value if str(key).lower() in _VALUE_KEYS]
        names = (item for key, item in value.items() if keys and str(key).lower() in _NAME_KEYS)
        return next(((name, keys) for name in names if isinstance(name, str)), None)
    is_pair = isinstance(value, list | tuple) and len(value) == 2 and isinstance(value[0], str)
    return (value[0], [1]) if is_pair else None


def header_of(value: Any) -> list[str]:
    """The names of the columns: an object's list of them, or the first of several rows."""
    if isinstance(value, dict):
        rows = [item for key, item in value.items() if str(key).lower() in _HEADER_KEYS]
    else:
        rows = value[:1] if len(value) > 1 else []
    if not rows or not isinstance(rows[0], list | tuple):
        return []
    names = [cell.get("name") if isinstance(cell, dict) else cell for cell in rows[0]]
    return names if all(isinstance(name, str) for name in names) else []  # type: ignore[return-value]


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
        yield from ((*attributes[key], kind) for key in attributes.keys() & _VALUE_KEYS)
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
    for mark, cell in _DELIMITED.items() if "\n" in text else ():
        if mark in text:
            yield from _columns(text, _rows(text, cell), lambda name: kind_of(name.strip(' "*\r')))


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
    """A table is a run of rows of one width. Its first names the columns, or each names itself."""
    kinds: list[str | None] = []
    for row in rows:
        cells = [(start, end) for start, end in row if end > start]
        if len(row) != len(kinds):
            is_header = len(cells) > 1 and all(end - start <= 80 for start, end in cells)
            kinds = [kind_of(text[start:end]) if is_header else None for start, end in row]
        else:
            marked = ((*cell, kind) for cell, kind in zip(row, kinds, strict=True) if kind)
            yield from (span for span in marked if text[span[0] : span[1]].strip("-: "))
            if len(cells) == 2 and (kind := kind_of(text[slice(*cells[0])][:80])):
                yield (*cells[1], kind)
