"""Whether a call takes its values from the conversation.

A small model that has no fitting tool calls one anyway, and makes up what that tool needs.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

from checkrein.models.listing import SchemaDict, parameters
from checkrein.models.protocol import TextCall

CHINESE = re.compile(r"[\u4e00-\u9fff]")
_PIECES = re.compile(rf"\d+(?:\.\d+)?|{CHINESE.pattern}|[^\W\d_\u4e00-\u9fff]+")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}\b)")
_AFTERNOON = re.compile(r"(?<!\d)(\d\d?)(?::\d\d)? ?p\.?m\b|(?:下午|晚上) ?(\d\d?)", re.IGNORECASE)
_ENGLISH_DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
_SPELT = {
    **{word: str(digit) for digit, word in enumerate(_ENGLISH_DIGITS)},
    **{word: str(digit) for digit, word in enumerate("零一二三四五六七八九")},
    **{"ten": "1", "十": "1", "两": "2"},
}
_STEM = 4  # letters by which two forms of a word are matched


def grounded(calls: Sequence[TextCall], tools: Sequence[dict[str, Any]], said: str) -> bool:
    """Whether most of the required values that can be checked stand in `said`."""
    hours = [str(int("".join(hour)) + 12) for hour in _AFTERNOON.findall(said)]
    known = set(_pieces(" ".join([said, *hours])))
    schemas = {tool["name"]: parameters(tool) for tool in tools}
    # A name may have been translated, which cannot be checked.
    translated = bool(CHINESE.search(said))
    verdicts = []
    for name, arguments in calls:
        for value in _values(arguments, schemas.get(name, {})):
            pieces = list(_pieces(value))
            found = 2 * sum(piece in known for piece in pieces) >= len(pieces)
            english = all(piece.isascii() and piece.isalpha() for piece in pieces)
            if pieces and (found or not (translated and english)):
                verdicts.append(found)
    return not verdicts or 2 * sum(verdicts) > len(verdicts)


def _values(value: Any, schema: SchemaDict) -> Iterator[str]:
    """Yield the required values that the model wrote freely, and did not choose from a list."""
    if any("enum" in each or "const" in each for each in [schema, *schema.get("anyOf", ())]):
        return
    if isinstance(value, dict):
        fields = schema.get("properties", {})
        for name, inner in value.items():
            if name not in fields or name in schema.get("required", ()):
                yield from _values(inner, fields.get(name, {}))
    elif isinstance(value, list):
        for inner in value:
            yield from _values(inner, schema.get("items", {}))
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def _pieces(text: str) -> Iterator[str]:
    """Split a text into stems, Chinese characters and numbers, for comparing.

    Numbers lose their scale, so that 5% matches 0.05.
    """
    text = _THOUSANDS.sub("", unicodedata.normalize("NFKC", text).casefold())
    for piece in _PIECES.findall(text):
        if piece[0].isdigit():
            yield piece.replace(".", "").strip("0") or "0"
        else:
            yield _SPELT.get(piece) or piece.removesuffix("s")[:_STEM] or piece
