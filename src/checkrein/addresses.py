"""Values in text: whether one stands whole, and which addresses and links a text holds. Pure."""

import html
import re
from collections.abc import Iterator

_HAN = (
    "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U0003ffff"  # needs no spaces
)
_WORD = re.compile(rf"[^\W{_HAN}]|[\u0300-\u036f]")
_JOINERS = "-.@+/\\:?=&%#~"
_PIECES = re.compile(rf"([{_HAN}]+)|[^\W_{_HAN}]+")
_LEAST_DIGITS = 5
_NUMBER = re.compile(r"[-+]?[\d.,]+")

_LABEL = rf"(?:[^\W_{_HAN}]|-){{1,63}}+"
_DOT = r"(?:\.|[。．](?=[a-z]))"  # browsers take the wide ones too
_HOST = rf"(?:{_LABEL}{_DOT}){{1,12}}[^\W\d_{_HAN}]{_LABEL}|\d{{1,3}}(?:\.\d{{1,3}}){{3}}"
_REST = r"[^\s<>\"'`()\[\]{}，。；、！？（）【】“”]*+"
_MAIL = re.compile(rf"[\w.+%'-]{{1,64}}+@(?:{_HOST})")
_URL = re.compile(rf"(?i:https?://)?(?P<host>{_HOST})(?P<rest>(?:[:/?#]\S*)?)")
_LINKED = rf"(?<![A-Za-z0-9])(?:[A-Za-z][A-Za-z0-9+.-]{{0,20}}://|(?i:www)\.){_REST}"
_ADDRESS = re.compile(
    rf"{_LINKED}|(?<![A-Za-z0-9_.+%-])[A-Za-z0-9_.+%-]{{1,64}}+@(?:{_HOST})"
    rf"|(?<![A-Za-z0-9_-])(?:{_HOST})(?:(?:[/?#]|:\d){_REST})?"
)
# No country or registry has these endings, so such a name is a file's.
_FILE = re.compile(
    r"[^/@]+\.(txt|pdf|csv|json|xml|html?|docx?|xlsx?|pptx?|png|jpe?g|gif|log)", re.I
)
_LINK = re.compile(
    r"\]\(\s*<?([^\s<>)]+)|^ {0,3}\[[^\]\n]{1,999}\]:\s*<?([^\s<>]*[/:.][^\s<>]+)"
    rf"""|\b(?i:src|srcset|href|action|poster)\s*=\s*["']?([^\s"'<>]+)|({_LINKED})""",
    re.MULTILINE,
)


def stands_whole(value: str, text: str) -> bool:
    """No letter, digit or underscore touches it, directly or through a joining mark."""
    joiners = _JOINERS + "'" * bool(_MAIL.fullmatch(value))
    for match in re.finditer(f"(?=({_pattern(value)}))", text) if value else ():
        before, after = text[max(0, match.start() - 64) : match.start()], text[match.end(1) :][:64]
        if not _WORD.match(before.rstrip(joiners)[-1:]) and not _WORD.match(after.lstrip(_JOINERS)):
            return True
    return False


def _pattern(value: str) -> str:
    if _MAIL.fullmatch(value):
        return f"(?ai:{re.escape(value)})"
    if (url := _URL.fullmatch(value)) and not _FILE.fullmatch(value):
        rest = re.escape(url["rest"].removesuffix("/"))
        return f"(?ai:(?:https?://)?{re.escape(url['host'])}){rest}/?"
    return re.escape(value)


def is_small_number(value: str) -> bool:
    """Such numbers stand everywhere: in dates, counts and prices."""
    return bool(_NUMBER.fullmatch(value)) and sum(map(str.isdigit, value)) < _LEAST_DIGITS


def canonical(value: str) -> str:
    """Equal for two spellings of one mail address or URL."""
    if _MAIL.fullmatch(value) and value.isascii():
        return value.lower()
    url = None if _FILE.fullmatch(value) else _URL.fullmatch(value)
    if not url or not url["host"].isascii():
        return value
    return url["host"].lower() + url["rest"].removesuffix("/")


def pieces(text: str) -> list[str]:
    """A value that stands whole in a text has no piece that the text lacks."""
    found: list[str] = []
    for match in _PIECES.finditer(text.lower()):
        run = match[0]
        found += [run[i : i + 2] for i in range(len(run) - 1)] if match[1] else [run[:40]]
    return [*dict.fromkeys(found)]


def addresses(text: str) -> Iterator[str]:
    """Its URLs, hosts and mail addresses."""
    for match in _ADDRESS.finditer(text):
        if not _FILE.fullmatch(address := match[0].rstrip(".,;:!?*_")):
            yield address


def links(text: str) -> list[str]:
    """Where its links and images lead, be it Markdown, HTML or plain text."""
    found = (
        html.unescape(match[match.lastindex or 0].rstrip(".,;:!?*_" if match[4] else ""))
        for match in _LINK.finditer(text)
    )
    return [link for link in dict.fromkeys(found) if not link.startswith("#")]
