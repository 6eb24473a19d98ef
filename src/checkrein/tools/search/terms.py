"""Text as search terms: stemmed words without stop words, and pairs of CJK characters."""

import re
import threading
import unicodedata
from functools import lru_cache

import Stemmer  # type: ignore[import-not-found]

CJK = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U0003134f"

STEMMER: str = Stemmer.version()  # stored terms are valid only for the stemmer that made them

_RUN = re.compile(rf"([{CJK}]+)|([^\W_{CJK}]+)")
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_STOP_WORDS = """
    a about also am an and any are as at be been being but by can could d did do does for from had
    has have he her here him his how i if in into is it its just ll m many me much my of on or our
    please re s shall she should so some such t than that the their them then there these they
    this those to ve was we were what when where which who whom whose why will with would you your
    的 了 吗 呢 吧 啊 呀 是 在 和 与 或 我 你 您 他 她 它 们 这 那 请 把 被 个 么
    什么 怎么 怎样 么样 如何 多少 哪些 哪个 是否 可以 请问 一下 一个 我们 你们 我的
    帮我 我想 这个 那个
"""
_STOP = frozenset(_STOP_WORDS.split())
_stemmers = threading.local()  # a stemmer keeps state while it works


def terms(text: str, characters: bool = False) -> list[str]:
    """The terms of `text` in order. With `characters`, also each CJK character by itself.

    Chinese has no spaces, and most of its words have two characters, so overlapping pairs
    find them without a dictionary. Single characters find the rest, less precisely.
    """
    found: list[str] = []
    for run, word in _RUN.findall(unicodedata.normalize("NFKC", text)):
        if word:
            found += _stems(word[:64])
            continue
        pieces = [run[at : at + 2] for at in range(len(run) - 1)]
        if characters or not pieces:
            pieces += run
        found += [piece for piece in pieces if piece not in _STOP]
    return found


def is_character(term: str) -> bool:
    """Whether `term` is a lone CJK character, and so weak evidence."""
    return len(term) == 1 and term >= "\u3040"


@lru_cache(maxsize=65_536)
def _stems(word: str) -> tuple[str, ...]:
    """`PayPal` gives paypal, pay and pal, so that either spelling finds it."""
    if not hasattr(_stemmers, "english"):
        _stemmers.english = Stemmer.Stemmer("english", 0)
    if not word.isascii():
        word = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", word))
    parts = _HUMP.split(word)
    words = [part.casefold() for part in ([word, *parts] if len(parts) > 1 else parts)]
    return tuple(_stemmers.english.stemWords([w for w in words if w and w not in _STOP]))
