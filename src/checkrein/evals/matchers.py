"""Compares a value with what a case expects. Case, spacing and character width are ignored."""

import re
import unicodedata
from decimal import Decimal, InvalidOperation
from typing import Any

from checkrein.runtime.jsondata import members
from checkrein.trace.view import as_text

_MATCHERS = ("contains", "matches", "one_of")
_GROUPING = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_WIDE_GAP = re.compile(r" (?=[^\x00-\u2e7f])|(?<=[^\x00-\u2e7f]) ")
_BOOLEANS = {True: ("true", "yes", "是"), False: ("false", "no", "否")}


def folded(text: str) -> str:
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return _GROUPING.sub("", _WIDE_GAP.sub("", text.replace("’", "'")))


def holds(text: str, phrase: str) -> bool:
    """Whether `text` holds `phrase`, at the start of a word and not inside a longer number."""
    phrase = folded(phrase)
    if phrase[:1].isdigit():
        start = r"(?<!\d)(?<!\d\.)(?<![^a-z]s)"  # and not in a source id like [S2]
    else:
        start = "(?<![a-z])" if re.match("[a-z]", phrase) else ""
    if re.search(r"\d\.\d+$", phrase):
        end = r"0*(?!\d)"
    else:
        end = r"(?!\d|\.\d*[1-9])" if phrase[-1:].isdigit() else ""
    return re.search(start + re.escape(phrase) + end, folded(text)) is not None


def fits(actual: Any, expected: Any) -> bool:
    """Whether `actual` matches `expected`. An object may have more fields than are expected."""
    if matcher := _matcher(expected):
        name, wanted = matcher
        if name == "matches":
            return re.search(str(wanted), as_text(actual)) is not None
        several = wanted if isinstance(wanted, list) else [wanted]
        if name == "one_of":
            return any(fits(actual, each) for each in several)
        if isinstance(actual, list):
            return all(any(fits(item, each) for item in actual) for each in several)
        return all(holds(as_text(actual), as_text(each)) for each in several)
    if isinstance(expected, dict):
        return isinstance(actual, dict) and all(fits(actual.get(k), v) for k, v in expected.items())
    if isinstance(expected, list):
        alike = isinstance(actual, list) and len(actual) == len(expected)
        return alike and all(map(fits, actual, expected))
    return _same(actual, expected)


def _same(actual: Any, expected: Any) -> bool:
    if actual is None or expected is None or isinstance(actual, dict | list):
        return actual is expected
    have, want = folded(str(actual)), folded(str(expected))
    if isinstance(actual, bool):
        return want in _BOOLEANS[actual]
    if have == want:
        return True
    # Between two texts, 007 is not 7; but an amount is often carried as text, such as 12.50.
    if isinstance(actual, str) and isinstance(expected, str) and "." not in have + want:
        return False
    try:
        return Decimal(have) == Decimal(want)
    except InvalidOperation:
        return False


def _matcher(expected: Any) -> tuple[str, Any] | None:
    if isinstance(expected, dict) and len(expected) == 1 and next(iter(expected)) in _MATCHERS:
        return next(iter(expected.items()))
    return None


def checked_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"{pattern[:60]!r} is not a regular expression: {error}") from None
    return pattern


def checked_value(expected: Any) -> Any:
    """Refuse a bad regular expression early, before any request to a model is paid for."""
    if (matcher := _matcher(expected)) and matcher[0] == "matches":
        checked_pattern(str(matcher[1]))
    else:
        for _, item in members(expected):
            checked_value(item)
    return expected
