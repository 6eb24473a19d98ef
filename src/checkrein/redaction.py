"""Masks secrets and personal data in whatever is logged, exported or shown."""

import json
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import chain
from typing import Any

from checkrein.leaks import ASSIGNED, Span, find_leaks, lower, secret_kind

MAX_DEPTH = 100
MAX_LEARNED = 100_000

_MASK = re.compile(r"(\[redacted:[a-z_]+\])")
_UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069"
    "\ud800-\udfff\U000e0000-\U000e007f]"
)


def redact_text(text: str) -> str:
    """`text` with each key, token, password and personal number replaced by `[redacted:KIND]`."""
    return _mask(text, find_leaks, set())


def printable(text: str) -> str:
    """`text` with terminal controls and direction overrides spelled out, as in `\\x1b`."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def hidden_in(value: Any) -> list[str]:
    """The invisible characters anywhere in a JSON value, each spelled out once."""
    text = json.dumps(value, ensure_ascii=False)
    return list(dict.fromkeys(map(printable, _UNPRINTABLE.findall(text))))


class Redactor:
    """Redacts JSON values: by pattern, by the name of a field, and by the user's `hook`.

    Field names match whatever their case and separators. `hook` is given each string value.
    One redactor may be used from several threads.
    """

    def __init__(
        self, fields: Iterable[str] = (), hook: Callable[[str], str] | None = None
    ) -> None:
        names = [fields] if isinstance(fields, str) else list(fields)
        self._fields = frozenset(map(_plain, names)) - {""}
        self._hook = hook
        spelled = "|".join("[_ -]?".join(map(re.escape, name)) for name in self._fields)
        self._assignment = re.compile(
            rf"(?<![a-z0-9_])(?:{spelled})" + ASSIGNED % r"(?:[^\n,;&}，；。]|,(?=\d))++"
        )
        self._learned: dict[str, None] = {}
        self._lengths: dict[str, frozenset[int]] = {}  # of learned values, by their first two
        self._lock = threading.Lock()

    def __call__(self, value: Any) -> Any:
        """A redacted copy of `value`."""
        return self._walk(value, "", set(), 0)

    def page(self, path: str, value: Any) -> Any:
        """A redacted copy of `value`, which was read from the JSON pointer `path` of a result."""
        for step in path.split("/"):
            name, kind, _ = _key(step.replace("~1", "/").replace("~0", "~"))
            if kind := "field" if name in self._fields else kind:
                return _masked(kind, set())
        return self(value)

    def found(self, value: Any) -> list[str]:
        """The kinds of leak in `value`. Masks are not leaks."""
        kinds: set[str] = set()
        self._walk(value, "", kinds, 0)
        return sorted(kinds)

    def learn(self, value: Any) -> None:
        """Remember what stands under sensitive fields, to mask it in free text from now on."""
        pending = [(value, False)]
        while pending:
            item, sensitive = pending.pop()
            if isinstance(item, dict):
                for key, child in item.items():
                    name, secret = _key(str(key))[:2]
                    secret = secret if isinstance(child, str) and len(child) >= 6 else None
                    pending.append((child, sensitive or bool(secret) or name in self._fields))
            elif isinstance(item, list | tuple):
                pending.extend((child, sensitive) for child in item)
            elif isinstance(item, str) and (inner := _embedded(item)) is not None:
                pending.append((inner, sensitive))
            elif sensitive and not _is_blank(item):
                self.remember(item)

    def learned_in(self, text: str) -> set[str]:
        """The remembered values that stand in `text`."""
        text = lower(text)
        return {text[start:end] for start, end, _ in self._recalled(text)}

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
            while len(self._learned) > MAX_LEARNED:
                del self._learned[next(iter(self._learned))]

    def _walk(self, value: Any, label: str, kinds: set[str], depth: int) -> Any:
        if value is None or isinstance(value, bool):
            return value
        if depth > MAX_DEPTH:
            return _masked("too_deep", kinds)
        if isinstance(value, dict):
            return self._mapping(value, kinds, depth + 1)
        if isinstance(value, list | tuple):
            return [self._walk(item, label, kinds, depth + 1) for item in value]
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

    def _mapping(self, value: dict[Any, Any], kinds: set[str], depth: int) -> dict[Any, Any]:
        copy: dict[Any, Any] = {}
        for key, item in value.items():
            name, kind, leaky = _key(str(key))
            kind = "field" if name in self._fields else kind
            shown = key
            if leaky or lower(str(key)) in self._learned:
                shown = _mask(str(key), lambda text: self._spans(text, ""), kinds)
            while shown in copy:
                shown = f"{shown}#{len(copy)}"
            if kind and not _is_blank(item):
                copy[shown] = _masked(kind, kinds)
            else:
                copy[shown] = self._walk(item, str(key), kinds, depth)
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
        return chain(spans, self._own(lower(text))) if self._fields or self._learned else spans

    def _own(self, text: str) -> Iterator[Span]:
        """Spans of this redactor's fields and learned values."""
        for match in self._assignment.finditer(text) if self._fields else ():
            if match["sign"] and match[group := match.lastgroup or 0].strip(" \"'\\"):
                yield (*match.span(group), "field")
        yield from self._recalled(text)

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
def _key(key: str) -> tuple[str, str | None, bool]:
    """A key's plain name, the secret that it announces, and whether it is itself a leak."""
    return _plain(key), secret_kind(key), any(find_leaks(key))


def _plain(name: str) -> str:
    return re.sub(r"[_ -]", "", lower(name))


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
    if not text.startswith(("{", "[")):
        return None
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError):
        return None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        raise ValueError("a repeated key would hide its first value")
    return mapping
