"""Masks secrets and personal data in whatever is logged, exported or shown."""

import json
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

import regex

from checkrein.redaction import fields as labels
from checkrein.redaction.fields import TAG, Span
from checkrein.redaction.names import kind_with, secret_kind
from checkrein.redaction.patterns import ASSIGNED, find_leaks, labelled_secrets, lower
from checkrein.runtime.jsondata import unique_members

MAX_DEPTH = 100
MAX_LEARNED = 100_000
_LONG = 100  # characters; a longer value may be read in several pages

_MASK = re.compile(r"(\[redacted:[a-z_]+\])")
_UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069"
    "\ud800-\udfff\U000e0000-\U000e007f]"
)
_INVISIBLE = regex.compile(
    r"""[\p{Other}\p{Separator}\p{Default_Ignorable_Code_Point}\u2800]
    (?<! [ \t\n\u3000]  # and the two that shape an emoji:
       | \p{ExtPict}\ufe0f
       | [\p{ExtPict}\p{Emoji_Modifier}]\ufe0f?\u200d(?=\p{ExtPict}))""",
    regex.VERBOSE,
)
# A value with no quotes goes on past a comma, unless the next name follows.
_BARE = r"""(?:[^\n,;&}，；。]|[,，](?! ?(?:["'{]|[\w ]{1,30}[:=：]|\n|$)))++"""
_OPENS = re.compile(r"[\w.]{0,80}[\[{(]")
_JSON = re.compile(r'[\[{]\s{0,40}["\[{]')
# What separates the parts of a printed value: names, brackets, quotes, commas, bullets and gaps.
_JOINTS = re.compile(r"""\b\w{1,40}+["']?[:=：(]|[\[\]{}()"'，\n]|,(?!\d)|^- |\s\s""")
_Child = tuple[Any, Any, str | None, Sequence[str]]  # key, value, its mask, its columns


def redact_text(text: str) -> str:
    """Mask secrets and personal data in a text, as traces do.

    Keys, tokens, passwords, email addresses, and phone, card and Chinese ID numbers become
    `[redacted:KIND]`.
    """
    return _mask(text, find_leaks, set())


def printable(text: str) -> str:
    """`text` with terminal controls and direction overrides spelled out, as in `\\x1b`."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def visible(text: str) -> str:
    """`text` with every invisible character spelled out. Use it for what people must approve."""
    return _INVISIBLE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def hidden_in(value: Any) -> list[str]:
    """The invisible characters anywhere in a JSON value, each spelled out once."""
    if isinstance(value, dict | list | tuple):
        parts = chain(*value.items()) if isinstance(value, dict) else value
        return list(dict.fromkeys(chain.from_iterable(map(hidden_in, parts))))
    found = _INVISIBLE.findall(value.replace("\r\n", "\n")) if isinstance(value, str) else ()
    return list(map(visible, dict.fromkeys(found)))


class Redactor:
    """Redacts JSON values: by pattern, by the name of a field, and by the user's `hook`.

    Field names match whatever their case and separators. `hook` is given each string value.
    One redactor may be used from several threads.
    """

    def __init__(
        self, fields: Iterable[str] = (), hook: Callable[[str], str] | None = None
    ) -> None:
        names = [fields] if isinstance(fields, str) else list(fields)
        self._fields = frozenset(_plain(name).rpartition(".")[2] for name in names) - {""}
        self._hook = hook
        spelled = "|".join("[_ -]?".join(map(re.escape, name)) for name in self._fields)
        self._names = re.compile(spelled)
        self._assignment = re.compile(rf"(?<![a-z0-9_])(?:{spelled})" + ASSIGNED % _BARE)
        self._learned: dict[str, None] = {}
        self._lengths: dict[str, frozenset[int]] = {}  # of learned values, by first two characters
        self._long: dict[str, None] = {}
        self._lock = threading.Lock()

    def __call__(self, value: Any) -> Any:
        """A redacted copy of `value`."""
        return self._walk(value, "", set(), 0)

    def page(self, path: str, value: Any) -> Any:
        """A redacted copy of `value`, which was read from the JSON pointer `path` of a result.

        Learn the whole result first: the name of a value may stand on another page.
        """
        for step in path.split("/"):
            if kind := kind_with(self._kind(step.replace("~1", "/").replace("~0", "~")), value):
                return _masked(kind, set())
        part = lower(value).strip() if isinstance(value, str) else ""
        if part and any(part in whole for whole in list(self._long)):
            return _masked("field", set())
        return self(value)

    def found(self, value: Any) -> list[str]:
        """The kinds of leak in `value`. Masks are not leaks."""
        kinds: set[str] = set()
        self._walk(value, "", kinds, 0)
        return sorted(kinds)

    def learn(self, value: Any) -> None:
        """Remember what stands under sensitive fields, to mask it in free text from now on."""
        for item in self._values(value):
            self.remember(item)

    def _values(self, value: Any) -> Iterator[Any]:
        pending: list[tuple[Any, str | None, Sequence[str]]] = [(value, None, ())]
        while pending:
            item, kind, columns = pending.pop()
            if isinstance(item, dict | list | tuple):
                above = kind if kind == "field" or not isinstance(item, dict) else None
                children = self._children(item, columns)
                pending.extend((child, above or own, header) for _, child, own, header in children)
            elif isinstance(item, str) and (inner := _embedded(item)) is not None:
                pending.append((inner, kind, ()))
            elif kind == "field" or (kind and isinstance(item, str) and len(item) >= 6):
                if not _is_blank(item):
                    yield item
            elif isinstance(item, str) and len(item) > 4:
                yield from self._values_in_text(item)

    def _values_in_text(self, text: str) -> Iterator[Any]:
        for start, end, kind in chain(self._in_fields(text), labelled_secrets(text)):
            value = text[start:end].removeprefix("<![CDATA[").removesuffix("]]>")
            for part in TAG.sub("\0", value).strip('"').split("\0"):
                if not _is_blank(part) and (kind == "field" or len(part) >= 6):
                    yield part
                    yield from _JOINTS.split(part) if kind == "field" and len(part) < 300 else ()
        for inner in _json_in(text) if self._fields else ():
            for item in self._values(inner):
                yield from (item, json.dumps(str(item))[1:-1])  # as `json.dumps` escapes Chinese

    def learned_in(self, text: str) -> set[str]:
        """The remembered values that stand in `text`."""
        text = lower(text)
        return {text[start:end] for start, end, _ in self._recalled(text)}

    def remembered(self) -> list[str]:
        return [*self._learned]

    def remember(self, value: object) -> None:
        """Mask this value wherever it stands from now on."""
        forms = {lower(str(value).strip())}
        if isinstance(value, int | float):
            forms |= {f"{value:,}", f"{value:.2f}", f"{value:,.2f}"}
            forms |= {form.removesuffix(".0") for form in forms}
        with self._lock:
            for form in forms:
                # Anything shorter would mask ordinary words and counts.
                if len(form) >= (2 if not form.isascii() else 3 if form.isalpha() else 4):
                    self._learned.pop(form, None)
                    self._learned[form] = None
                    self._lengths[form[:2]] = self._lengths.get(form[:2], frozenset()) | {len(form)}
                if len(form) > _LONG:
                    self._long[form] = None
            while len(self._learned) > MAX_LEARNED:
                del self._learned[oldest := next(iter(self._learned))]
                self._long.pop(oldest, None)

    def _kind(self, name: str) -> str | None:
        steps, secret, _ = _key(name)
        return secret if self._fields.isdisjoint(steps) else "field"

    def _children(self, value: Any, columns: Sequence[str]) -> Iterator[_Child]:
        """Yield each child and its mask. `columns` is the header of this row or of these rows."""
        names, keys = labels.named(value)
        kind = next(filter(None, map(self._kind, names)), None)
        beside = dict.fromkeys(keys, kind) if kind else {}
        if isinstance(value, dict):
            tables = {key: item[0] for key, item in value.items() if labels.holds_rows(item)}
            headers = labels.headers_in(value) if tables else []
            for key, item in value.items():
                fitting = (h for h in headers if key in tables and len(h) >= len(tables[key]))
                kind = self._kind(str(key)) or beside.get(key)
                yield key, item, kind_with(kind, item), next(fitting, ())
        elif labels.holds_rows(value):
            place, header = labels.header_among(value)
            for index, row in enumerate(value):
                yield index, row, None, columns or (header if index > place else ())
        else:
            for index, item in enumerate(value):
                kind = self._kind(columns[index]) if index < len(columns) else None
                yield index, item, kind_with(kind or beside.get(index), item), ()

    def _walk(
        self, value: Any, label: str, kinds: set[str], depth: int, columns: Sequence[str] = ()
    ) -> Any:
        if value is None or isinstance(value, bool):
            return value
        if depth > MAX_DEPTH:
            return _masked("too_deep", kinds)
        if isinstance(value, dict | list | tuple):
            is_dict = isinstance(value, dict)
            items = [
                _masked(kind, kinds)
                if kind and not _is_blank(item)
                else self._walk(item, str(key) if is_dict else label, kinds, depth + 1, header)
                for key, item, kind, header in self._children(value, columns)
            ]
            return self._mapping(value, items, kinds) if is_dict else items
        if isinstance(value, int | float):
            if not 1e6 <= value < 1e20 or value != int(value):
                return value
            digits = str(int(value))
            masked = _mask(digits, lambda text: self._spans(text, label), kinds)
            return value if masked == digits else masked
        text = str(value)
        # Tool results are JSON inside a string, and must still be JSON afterwards.
        if (inner := _embedded(text)) is not None:
            redacted = self._walk(inner, label, kinds, depth + 1)
            return text if redacted == inner else json.dumps(redacted, ensure_ascii=False)
        return _mask(self._hooked(text, kinds), lambda part: self._spans(part, label), kinds)

    def _mapping(self, keys: Iterable[Any], items: list[Any], kinds: set[str]) -> dict[Any, Any]:
        copy: dict[Any, Any] = {}
        for key, item in zip(keys, items, strict=True):
            if _key(str(key))[2] or lower(str(key)) in self._learned:
                key = _mask(str(key), lambda text: self._spans(text, ""), kinds)
            while key in copy:
                key = f"{key}#{len(copy)}"
            copy[key] = item
        return copy

    def _hooked(self, text: str, kinds: set[str]) -> str:
        if self._hook is None or _MASK.fullmatch(text):
            return text
        try:
            changed: object = self._hook(text)
        except Exception:  # not logged: its message may quote the text
            changed = None
        if not isinstance(changed, str):
            return _masked("hook_failed", kinds)
        if changed != text:
            kinds.add("hook")
        return changed

    def _spans(self, text: str, label: str) -> Iterable[Span]:
        spans = _short_leaks(text, label) if len(text) <= 64 else find_leaks(text, label)
        return (
            chain(spans, self._in_fields(text), self._recalled(lower(text)))
            if self._fields or self._learned
            else spans
        )

    def _in_fields(self, text: str) -> Iterator[Span]:
        """Spans of the values that stand under this redactor's fields."""
        if not self._fields or not self._names.search(lowered := lower(text)):
            return
        done = 0
        while match := self._assignment.search(lowered, done):
            start, end = match.span(group := match.lastgroup or 0)
            if group == "bare" and _OPENS.match(lowered, start):
                end = max(end, labels.bracket_end(lowered, start))
            done = max(end, match.end())
            if match[group].strip(" \"'\\") if match["sign"] else labels.is_figure(match[group]):
                yield start, end, "field"

        def kind_of(name: str) -> str | None:
            return None if self._fields.isdisjoint(_plain(name).split(".")) else "field"

        finders = (labels.in_markup, labels.in_tables, labels.in_blocks, labels.in_pairs)
        spans = (span for find in finders for span in find(text, kind_of))
        yield from (span for span in spans if text[span[0] : span[1]].strip())

    def _recalled(self, text: str) -> Iterator[Span]:
        for start in range(len(text) - 1) if self._learned else ():
            for length in self._lengths.get(text[start : start + 2], ()):
                end = start + length
                whole = end <= len(text) and not (_joined(text, start) or _joined(text, end))
                if whole and text[start:end] in self._learned:
                    yield start, end, "field"


def _mask(text: str, find: Callable[[str], Iterable[Span]], kinds: set[str]) -> str:
    pieces = []
    for index, part in enumerate(_MASK.split(text) if "[redacted:" in text else [text]):
        done = 0
        for start, end, kind in () if index % 2 else sorted(find(part), key=lambda span: span[0]):
            if start >= done:
                pieces += [part[done:start], _masked(kind, kinds)]
            done = max(done, end)
        pieces.append(part[done:])
    return "".join(pieces)


def _masked(kind: str, kinds: set[str]) -> str:
    kinds.add(kind)
    return f"[redacted:{kind}]"


@lru_cache(maxsize=4096)
def _short_leaks(text: str, label: str) -> tuple[Span, ...]:
    return tuple(find_leaks(text, label))


@lru_cache(maxsize=4096)
def _key(key: str) -> tuple[list[str], str | None, bool]:
    """A key's normalised parts, the kind of secret that it names, and whether it is a leak."""
    return _plain(key).split("."), secret_kind(key), any(find_leaks(key))


def _plain(name: str) -> str:
    return re.sub(r"[_ -]|#\d+$", "", lower(name))


def _is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value or _MASK.fullmatch(value) is not None
    return value is None or isinstance(value, bool)


def _joined(text: str, at: int) -> bool:
    """Whether `at` is inside a Latin word or a number."""
    pair = text[at - 1 : at + 1] if at else ""
    return len(pair) == 2 and pair.isascii() and (pair.isalpha() or pair.isdigit())


def _embedded(text: str) -> Any:
    """The object or array that `text` spells, or None."""
    if not text[:100].lstrip().startswith(("{", "[")):
        return None
    try:
        # A repeated key would hide its first value, so such a text is masked as plain text.
        return json.loads(text, object_pairs_hook=unique_members)
    except (ValueError, RecursionError):
        return None


def _json_in(text: str) -> Iterator[Any]:
    """The JSON objects and arrays that appear inside other text."""
    done = 0
    while opening := _JSON.search(text, done):
        done = labels.bracket_end(text, opening.start())
        yield _embedded(text[opening.start() : done])
