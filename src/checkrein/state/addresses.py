"""Finds values, addresses and links in a text."""

import html
import re
from collections.abc import Iterator

_HAN = (
    # Scripts without spaces between words.
    "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U0003ffff"
)
_WORD = re.compile(rf"[^\W{_HAN}]|[\u0300-\u036f]")
_JOINERS = "-.@+/\\:?=&%#~"
_PIECES = re.compile(rf"([{_HAN}]+)|[^\W_{_HAN}]+")
_LEAST_DIGITS = 5
_NUMBER = re.compile(r"[-+]?[\d.,]+")

_LETTER = rf"(?:[^\W{_HAN}]|-)"
_DOT = r"(?:\.|[。．｡](?=[a-z]))"  # browsers also accept full-width dots
_HOST = (
    rf"(?:{_LETTER}++{_DOT}){{1,12}}[^\W\d_{_HAN}](?:[^\W_{_HAN}]|-)++"
    r"|\d{1,3}(?:\.\d{1,3}){3}"
)
_REST = r"[^\s<>\"'`()\[\]{}，。；、！？（）【】“”]*+"
_MAIL = re.compile(rf"[\w.+%'-]{{1,64}}+@(?:{_HOST})")
_URL = re.compile(rf"(?i:https?://)?(?P<host>{_HOST})(?P<rest>(?:[:/?#]\S*)?)")
_SCHEME = "[A-Za-z][A-Za-z0-9+.-]{0,20}:"
_LOGIN = "(?:[!-.0-;=?A-~]{0,256}+@)?"  # what looks like the host may be a user name before it
_LINKED = rf"(?<![A-Za-z0-9])(?:{_SCHEME}//|(?i:www)\.){_LOGIN}{_REST}"
_ADDRESS = re.compile(
    rf"{_LINKED}|(?<![A-Za-z0-9_.+%-])[A-Za-z0-9_.+%-]{{1,64}}+@(?:{_HOST})"
    rf"|(?<!{_LETTER})(?:{_HOST})(?:(?:[/?#]|:\d){_REST})?"
)
# These endings are not top-level domains, so such a name is a file's name.
_FILE = re.compile(
    r"(?:[^/@?#:.]++\.){1,8}(?:txt|pdf|[ct]sv|jsonl?|xml|html?|docx?|xlsx?|pptx?|rtf|wps|ofd|eml"
    r"|ics|png|jpe?g|gif|svg|webp|mp[34]|wav|log|ya?ml|toml|ini|sql|[jt]s|css|gz|tar|rar)",
    re.IGNORECASE,
)
_PAST_HOST = re.compile(r"[/\\?#:].")
_AWAY = re.compile(rf"[/\\]{{2}}|{_SCHEME}")
_LINK = re.compile(
    r"\]\(\s*+(?:<(?P<angled>[^<>\n]++)|(?P<inline>[^\s<>)]++))"
    rf"|\]:\s*+<?(?P<defined>(?:{_AWAY.pattern})[^\s<>]++)"
    r"|\b(?i:src|href|action|poster|background|(?P<set>srcset))\s*+=\s*+"
    r"""(?:"(?P<double>[^"]++)"|'(?P<single>[^']++)'|["']?(?P<bare>[^\s<>]++))"""
    rf"|(?P<plain>{_LINKED})"
)
_ENTITY = re.compile(r"&(?:#\w{1,32};?|\w{1,32};)")  # with no `;`, `&region=` is no entity
_TRAILING = ".,;:!?*_"
MAX_LENGTH = 4_000  # of a value that is looked for in a text


def stands_whole(value: str, text: str) -> bool:
    """Whether `text` holds `value` with no word attached, directly or through a joining mark."""
    leading = _JOINERS + "'" * bool(_MAIL.fullmatch(value))
    for match in re.finditer(f"(?<!{_WORD.pattern})(?=({_pattern(value)}))", text) if value else ():
        start, end = match.span(1)
        before, after = text[max(0, start - 64) : start], text[end : end + 64]
        if not _WORD.match(before.rstrip(leading)[-1:]) and not _WORD.match(after.lstrip(_JOINERS)):
            return True
    return False


def is_part_of(value: str, text: str) -> bool:
    """Whether a tool could cut `value` out of `text`, as it might cut `x` out of `name:X`."""
    if is_small_number(value):  # it does not count as part of a date or a time
        return stands_whole(value, text)
    return bool(re.search(rf"{re.escape(canonical(value).lower())}(?![a-z0-9])", text.lower()))


def _pattern(value: str) -> str:
    if _MAIL.fullmatch(value):
        return f"(?ai:{re.escape(value)})"
    if (url := _URL.fullmatch(value)) and not _FILE.fullmatch(value):
        rest = re.escape(url["rest"].removesuffix("/"))
        return f"(?ai:(?:https?://)?{re.escape(url['host'])}){rest}/?"
    return re.escape(value)


def is_small_number(value: str) -> bool:
    """Whether it is a short number. Those appear by chance in dates, counts and prices."""
    return bool(_NUMBER.fullmatch(value.strip())) and sum(map(str.isdigit, value)) < _LEAST_DIGITS


def canonical(value: str) -> str:
    """A form that is the same for all spellings of one mail address or URL."""
    if _MAIL.fullmatch(value) and value.isascii():
        return value.lower()
    url = None if _FILE.fullmatch(value) else _URL.fullmatch(value)
    if not url or not url["host"].isascii():
        return value
    return url["host"].lower() + url["rest"].removesuffix("/")


def pieces(text: str) -> list[str]:
    """Split a text into keys for an index. A text that holds a value has all of its pieces."""
    found: list[str] = []
    for match in _PIECES.finditer(text.lower()):
        run = match[0]
        found += [run[i : i + 2] for i in range(len(run) - 1)] if match[1] else [run[:40]]
    return [*dict.fromkeys(found)]


def addresses(text: str) -> Iterator[str]:
    """The URLs, hosts and mail addresses in `text`."""
    for match in _ADDRESS.finditer(text):
        if not _FILE.fullmatch(address := match[0].rstrip(_TRAILING).lstrip("_-")):
            yield address
    yield from filter(_AWAY.match, links(text))


def urls(text: str) -> list[str]:
    """The addresses in `text` that a tool could fetch. A bare host inside a text is only a name."""
    return [
        each
        for each in dict.fromkeys(addresses(text))
        if not _MAIL.fullmatch(each.removeprefix("mailto:"))
        if each == text.strip() or each.lower().startswith("www.") or _PAST_HOST.search(each)
    ]


def links(text: str) -> list[str]:
    """The targets of the links and images in `text`, which is Markdown, HTML or plain text."""
    found: list[str] = []
    for match in _LINK.finditer(text):
        link = _ENTITY.sub(lambda entity: html.unescape(entity[0]), match[match.lastgroup or 0])
        if match["set"]:
            found += [image.strip().partition(" ")[0] for image in link.split(",")]
        else:
            found.append(link.rstrip(_TRAILING) if match["plain"] else link.strip())
    return [link for link in dict.fromkeys(found) if _leads_somewhere(link)]


def _leads_somewhere(link: str) -> bool:
    return not link.startswith("#") and any(mark in link for mark in "/\\:.")
