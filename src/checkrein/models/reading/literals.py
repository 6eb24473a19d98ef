"""Reads JSON and Python literals as models write them. Slips are forgiven, but gaps are not.

Repair libraries close whatever is open, which turns `{"amount": 12` into a payment of 12.
"""

import json
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

from checkrein.runtime.jsondata import unique_members
from checkrein.runtime.sizes import MAX_DEPTH

_BLANK = re.compile(r"(?:\s+|\\[nt]|//[^\n]{0,200}\n|/\*[^*]{0,200}\*/|[\ufeff\u200b])*+")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE][-+]?[0-9]{1,9})?(?![\w.])")
_WORD = re.compile(r"[^\W\d][\w-]*")
_WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_STRINGS = {
    left: re.compile(rf"{left}((?:[^{right}\\]++|\\.)*+){right}", re.S)
    for left, right in ('""', "''", "“”", "‘’")
}
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|.)", re.S)
_ESCAPED = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_WIDE = dict(zip("｛｝［］（），：＝", "{}[](),:=", strict=True))


class Unreadable(Exception):
    """The text cannot be read at position `at`. If that is its end, it was cut off."""

    def __init__(self, at: int) -> None:
        self.at = at


class Cursor:
    """A position in a text that only moves forward, and the repairs that were made so far."""

    def __init__(self, text: str, at: int = 0) -> None:
        self.text = text
        self.at = at
        self.repairs: list[str] = []
        self.loose: list[str] = []  # tools named in a form that may be a report and not a call
        self.terse: list[str] = []  # and those for which that is so unless the form was taught

    def peek(self) -> str:
        """The next character that is not blank, or "" at the end."""
        blank = _BLANK.match(self.text, self.at)
        assert blank
        self.at = blank.end()
        return self.text[self.at : self.at + 1]

    def take(self, pattern: str) -> re.Match[str] | None:
        """Step over `pattern` if it comes next, ignoring blanks before it."""
        before = self.at
        self.peek()
        match = re.compile(pattern).match(self.text, self.at)
        self.at = match.end() if match else before
        return match

    def need(self, pattern: str) -> re.Match[str]:
        if match := self.take(pattern):
            return match
        self.peek()
        raise Unreadable(self.at)

    def until(self, pattern: str) -> str:
        """The text up to `pattern`, which is stepped over."""
        match = re.compile(pattern).search(self.text, self.at)
        if not match:
            raise Unreadable(len(self.text))
        text, self.at = self.text[self.at : match.start()], match.end()
        return text

    def mark(self, mark: str) -> bool:
        """Step over one punctuation mark, in its ASCII or its full-width form."""
        found = self.peek()
        if _WIDE.get(found, found) != mark:
            return False
        if found != mark:
            self.repairs.append("full-width punctuation")
        self.at += 1
        return True

    def value(self, depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            raise Unreadable(self.at)
        if self.peek() in _STRINGS:
            return self._string()
        if self.mark("{"):
            return self._object(depth + 1)
        for left, right in ("[]", "()"):
            if self.mark(left):
                return [self.value(depth + 1) for _ in self.items(right)]
        if match := _NUMBER.match(self.text, self.at):
            self.at = match.end()
            return _number(match[0]) if match[1] or match[2] else int(match[0])
        if (match := _WORD.match(self.text, self.at)) and match[0] in _WORDS:
            if match[0][0].isupper():
                self.repairs.append("Python literal")
            self.at = match.end()
            return _WORDS[match[0]]
        raise Unreadable(self.at)

    def items(self, closer: str) -> Iterator[None]:
        """Yield once for each item of a comma-separated run, then step over `closer`."""
        while not self.mark(closer):
            yield
            ended = self.at
            if self.mark(","):
                if self.peek() == closer:
                    self.repairs.append("trailing comma")
            elif closer == "}" and self.peek() == '"' and self.at > ended:
                self.repairs.append("missing comma")
            elif _WIDE.get(self.peek(), self.peek()) != closer:
                raise Unreadable(self.at)

    def put(self, members: dict[str, Any], key: str, value: Any) -> None:
        """Add a member. Two different values for one key are refused, since either may be meant."""
        if members.setdefault(key, value) != value:
            raise Unreadable(self.at)

    def _object(self, depth: int) -> dict[str, Any]:
        if self.mark("{"):
            doubled = self._object(depth + 1) if depth < MAX_DEPTH else None
            if doubled is None or not self.mark("}"):
                raise Unreadable(self.at)
            self.repairs.append("doubled braces")
            return doubled
        members: dict[str, Any] = {}
        for _ in self.items("}"):
            if self.peek() in _STRINGS:
                key = self._string()
            else:
                key = self.need(_WORD.pattern)[0]
                self.repairs.append("unquoted key")
            if not self.mark(":"):
                raise Unreadable(self.at)
            self.put(members, key, self.value(depth))
        return members

    def _string(self) -> str:
        quote = self.text[self.at]
        match = _STRINGS[quote].match(self.text, self.at)
        if not match:
            raise Unreadable(len(self.text))
        self.at = match.end()
        if quote != '"':
            self.repairs.append("other quotes")
        if "\n" in match[1]:
            self.repairs.append("raw line break")
        return self._unescaped(match[1]) if "\\" in match[1] else match[1]

    def _unescaped(self, body: str) -> str:
        escapes = set(_ESCAPE.findall(body))
        unknown = {escape for escape in escapes if len(escape) == 1} - _ESCAPED.keys()
        if unknown:
            # In "C:\data\new" the second backslash may or may not start a line break.
            if escapes - unknown or unknown & set("uUx0"):
                raise Unreadable(self.at)
            self.repairs.append("lone backslash")
            return body
        text = _ESCAPE.sub(lambda m: _ESCAPED.get(m[1]) or chr(int(m[1][1:], 16)), body)
        try:
            return text.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeError:
            raise Unreadable(self.at) from None


def _number(text: str) -> float | Decimal:
    """Return a float if that keeps every digit. Otherwise the parameter's type decides later."""
    exact = Decimal(text)
    return float(text) if Decimal(repr(float(text))) == exact else exact


STRICT_JSON = json.JSONDecoder(object_pairs_hook=unique_members, parse_float=_number)
_FENCE = r"```(?:json|python)?"
_LEFTOVER = r"(?:[\s}\]]|\"\"|```|</[\w:｜|]+>|<[|｜][\w▁]+[|｜]>){1,64}+\Z"


def read_values(text: str, repairs: list[str]) -> list[Any]:
    """Read a text that holds only values. Raises `Unreadable` if it holds anything else."""
    try:
        return [STRICT_JSON.decode(text)]
    except (ValueError, ArithmeticError, RecursionError):
        cursor = Cursor(text)
    if re.match(r'\{\s?\\"', text):  # encoded twice, and the outer quotes are gone
        with suppress(ValueError):
            return [json.loads(f'"{text}"')]
    if cursor.take(_FENCE):
        cursor.repairs.append("code fence")
    values = []
    while cursor.peek():
        values.append(cursor.value())
        if cursor.take(_LEFTOVER):
            cursor.repairs.append("leftover closing marks")
        elif cursor.mark(",") and not cursor.peek():
            raise Unreadable(len(text))
    repairs += cursor.repairs or ["loose JSON"] * (len(values) == 1)
    return values


def decoded(text: str) -> Any:
    """The one value that `text` spells, or else `text` itself."""
    cursor = Cursor(unicodedata.normalize("NFKC", text) if text.isdecimal() else text)
    try:
        value = cursor.value()
    except Unreadable:
        return text
    return text if cursor.text[cursor.at :].strip() else value
