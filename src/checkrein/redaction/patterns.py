"""Finds secrets and personal numbers in a text.

The patterns use ASCII look-arounds, because `\\b` sees no boundary between Chinese text and a
digit. Each starts only at the start of a run and has bounded backtracking, so the time is linear.
"""

import re
from collections.abc import Iterator
from itertools import chain

from checkrein.redaction.fields import Span, bracket_end, in_markup, in_pairs, in_tables
from checkrein.redaction.names import NOUN, SAME, kind_with, secret_kind

_QUOTE = r"""\\{0,3}["']"""
# What follows a name: `="a b"`, `: 'a'`, `\": \"a\"`, `=a`, `：a`, ` is a1`, `是a1`.
ASSIGNED = (
    rf"(?:{_QUOTE})?[ \t]{{0,8}}"
    r"(?:(?P<sign>=>|】[:：]?|[:=：])|(?<= )is:?(?= )"
    r"|(?:已?(?:改|修改|重置|设置?))?[是为][:：]?)[ \t]{0,8}"
    r"""(?:\\{1,3}"(?P<escaped>[^"\\\n]*+)|"(?P<double>(?:[^"\\\n]|\\.)*+)"""
    r"""|'(?P<single>[^'\n]*+)|[“「](?P<curly>[^”」\n]*+)|(?:bearer |basic )?(?!</)(?P<bare>%s))"""
)
_NAME = re.compile(rf"(?:{NOUN.pattern})[a-z0-9_-]{{0,40}}+(?: ?(?:{SAME}))?")
_WORD_BEFORE = re.compile(r"[A-Za-z]++[_ -]?\Z")
# The name may itself be a value, as in `name: DB_PASSWORD, value: a`, or be `user[password]`.
_ASSIGNMENT = re.compile(
    rf"(?:(?:{_QUOTE})?[,;\s]{{1,40}}+(?:{_QUOTE})?[a-z_]{{0,12}}value|\]?(?:\[\d{{0,4}}\])?)"
    + ASSIGNED % r"""(?:(?![&;,] |[&;,][\w-]{1,40}=|[,;]$)[!#-&(-~])++"""
)
_YAML_ITEM = re.compile(r"(?m):?[ \t\r]*+\n(?:[ \t]*+- |[ \t]++[\w.-]++: )(\S++)(?=[ \t\r]*+$)")
_GOES_ON = re.compile(r" [a-z]++(?![=:_])")
_COUNTS = re.compile(r"""\{(?:[\s,{}]|[\w"'\\]++: ?(?:\d{1,9}+(?!\w)|(?=\{)))*+""")
_NOT_A_VALUE = re.compile(
    r"(?:none|null|true|false|required|missing|field|input|invalid|expired|str|string|the|\*+"
    r"|bearer|basic)[.,)}]?|[{\[]"
)
_NOT_WORDS = re.compile(r"(?![A-Za-z_.-]*+[.)]?$)[!-~]{4,}")
_NAME_HINTS = (
    *("pass", "pwd", "cvv", "key", "secret", "credential", "token", "authorization", "cookie"),
    *("密", "口令", "钥", "令牌"),
)

# Each row has a kind, hints of which one must be in the text, and a pattern. If the pattern has a
# group, only that is masked.
_SHAPES = [
    (kind, hints.split(), re.compile(pattern, re.ASCII))
    for kind, hints, pattern in [
        ("key", "PRIVATE", r"(?s)-----BEGIN [A-Z ]{0,20}PRIVATE KEY.*?(?:-----END [A-Z ]+-+|\Z)"),
        ("key", "sk- xai-", r"(?<![\w-])(?:sk|xai)-(?:[\w-]{20,}|(?=[\w-]{0,20}\d)[\w-]{6,})"),
        ("key", "k_live_ k_test_", r"(?<!\w)[sr]k_(?:live|test)_\w{8,}"),
        ("key", "AKI ASIA LTAI", r"(?<!\w)(?:A[KS]IA[A-Z0-9]{16}|(?:LTAI|AKID)\w{12,})"),
        ("key", "AIza", r"(?<![\w-])AIza[\w-]{30,}"),
        ("key", "key= sig= ature=", r"[?&](?:key|sig|[\w-]{0,9}[Ss]ignature)=([\w%-]{16,})"),
        ("token", "hf_ gsk_ npm_", r"(?<!\w)(?:hf|gsk|npm)_[A-Za-z0-9]{30,}"),
        ("token", "ghp_ gho_ ghu_ ghs_", r"(?<!\w)gh[pous]_\w{20,}"),
        ("token", "github_pat_ lsv2_", r"(?<!\w)(?:github_pat|lsv2)_\w{20,}"),
        ("token", "xox glpat-", r"(?<![\w-])(?:xox[abeprs]|glpat)-[\w-]{10,}"),
        ("token", "eyJ", r"(?<![\w-])eyJ[\w-]{8,}+\.[\w-]++\.[\w-]*"),
        ("token", "earer", r"[Bb]earer +((?=[\w.~+/-]{0,40}[\d_]|\w{20})[\w.~+/=-]{6,})"),
        ("password", "@", r"://[^\s:/@]{0,99}:(?!\d+[/?#\"',])([^\s@\"]{1,256}(?:@[^\s/@\"]{1,99})*)@"),
        ("password", "@tcp(", r":([^\s:]{1,256})@tcp\("),
        (
            "email",
            "@ %40",
            r"(?<![\w.+À-ɏ-])[\w.+À-ɏ-]++(?:@|%40)(?!\dx\.)(?:[\wÀ-ɏ-]{1,63}+\.){1,8}[A-Za-z]{2,}",
        ),
    ]
]  # fmt: skip

_DIGITS = re.compile(r"[0-9][0-9 ().-]{7}[0-9 ().Xx+-]*")
_NUMBER = re.compile(
    r"""(?<![0-9A-Za-z])(?<!\d\.)(?:
      (?P<id_number>(?:1[1-5]|2[1-3]|3[1-7]|4[1-6]|5[0-4]|6[1-5]|71|8[1-3])\d{4}[ -]?
        (?:19|20)\d\d(?:0[1-9]|1[0-2])(?:[0-2]\d|3[01])[ -]?\d{3}[\dXx])
    | (?P<card>[2-69]\d{14,18} | [2-69]\d{3}(?P<gap>[ -])
        (?:\d{6}(?P=gap)\d{5} | \d{4}(?P=gap)\d{4}(?P=gap)\d{4}(?:(?P=gap)\d{3})?))
    | (?P<phone>(?:(?:\+|00)?86[ -]?)?1[3-9]\d[ -]?\d{4}[ -]?\d{4}
        | \+[1-9]\d{0,2}(?:[ .-]?\(\d{1,4}\))?(?:[ -]?\d){7,12}
        | (?<!-)(?:0(?:10|2\d|[3-9]\d\d)[ -]|\(0\d{2,3}\)\ ?)[2-8]\d{2,3}[ -]?\d{4}
        | (?<!-)(?:1-)?(?:\([2-9]\d\d\)\ ?|[2-9]\d\d[.-])\d{3}[.-]\d{4}(?!-\d))
    )(?![0-9A-Za-z]|\.\d|\ ?[元円])""",
    re.ASCII | re.VERBOSE,
)
_LABEL_END = r"(?:[_ ]?(?:id|no|number)|编?号码?)?[\s\"'\\:：=#.是为-]{0,6}$"
_OTHER_NUMBER = re.compile(
    r"(?:(?<![a-z])ord|order|invoice|tracking|sku|amount|total|turnover|revenue|cents|bytes"
    rf"|订单|单号|流水|金额|成交额){_LABEL_END}|[$¥￥€£] ?$"
)
_CARD_LABEL = re.compile(rf"(?:card|卡){_LABEL_END}")
_ISSUED = re.compile(r"3[47]\d{13}|(?:4\d|5[1-5]|2[2-7]|35|6[05]|9[45])\d{14}(?:\d{3})?|62\d+")
_LABELLED_PHONE = re.compile(
    r"(?:phone|mobile|(?<![a-z])tel|电话|手机)(?:[_ ]?(?:no|number)|号码?)?[\s\"'\\:：=.是为]{0,6}"
    r"(?!\d{4}-\d\d-)(\(?\d(?:[ ()-]{0,2}\d){6,14})(?!\d)"
)
_WIDE = re.compile("[０-９Ａ-Ｚａ-ｚ＠＝\u00a0\u2011\u2013]")
_NARROW = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F) if chr(code) not in "，；！？（）"}
_NARROW |= {0xA0: 0x20, 0x3000: 0x20, 0x2011: 0x2D, 0x2013: 0x2D}


def lower(text: str) -> str:
    """Lower-case a text without changing its length. Only İ would become two characters."""
    return text.replace("İ", "i").lower()


def find_leaks(text: str, label: str = "") -> Iterator[Span]:
    """Yield the leaks in no order; they may overlap. `label` is the name of the text's field."""
    if not text.isascii() and _WIDE.search(text):
        text = text.translate(_NARROW)
    yield from _shapes(text)
    lowered = lower(text)
    if any(hint in lowered for hint in _NAME_HINTS):
        yield from _assignments(text, lowered)
        yield from labelled_secrets(text)
    yield from _numbers(lowered, label.lower())


def _shapes(text: str) -> Iterator[Span]:
    ends = set()
    for kind, hints, pattern in _SHAPES:
        for hint in hints:
            if hint in text:
                for match in pattern.finditer(text):
                    # In a URL, `password@host` is no email address.
                    if kind != "email" or match.start() + match[0].find("@") not in ends:
                        ends.add(match.end(match.lastindex or 0))
                        yield (*match.span(match.lastindex or 0), kind)
                break


def _assignments(text: str, lowered: str) -> Iterator[Span]:
    done = 0
    for name in _NAME.finditer(lowered):
        if name.start() < done:
            continue
        whole = text[(at := name.start()) : name.end()]
        if name["token"] and (before := _WORD_BEFORE.search(text, max(0, at - 16), at)):
            whole = before[0] + whole  # it says what kind of token this is
        if not (kind := secret_kind(whole)):
            continue
        for begin, done in _values(lowered, name):
            if found := begin < done and kind_with(kind, text[begin:done]):
                yield begin, done, found


def _values(text: str, name: re.Match[str]) -> Iterator[tuple[int, int]]:
    """Yield the places of the values that are given to a name. What is no secret is left empty."""
    is_plural = name[0].endswith("s") and not name[0].endswith(("pass", "credentials"))
    if not (match := _ASSIGNMENT.match(text, name.end())):
        end = name.end()
        while is_plural and (item := _YAML_ITEM.match(text, end)):
            end = item.end()
            yield item.span(1)
        return
    start, end = match.span(group := match.lastgroup or 0)
    value = match[group]
    if group == "bare" and value.startswith(("[", "{") if is_plural else "["):
        end = bracket_end(text, start)
        start = end if name["token"] and _COUNTS.fullmatch(text, start, end) else start
    elif group == "bare":
        # In prose ("the password is wrong") only what is not a plain word is taken for a secret.
        is_prose = not match["sign"] or (is_plural and bool(_GOES_ON.match(text, end)))
        is_word = value.rstrip(".,!?)").replace("-", "").isalpha()
        start = end if (is_prose and is_word) or _NOT_A_VALUE.fullmatch(value) else start
    yield start, end


def labelled_secrets(text: str) -> Iterator[Span]:
    """The secrets in markup, in pairs and in tables."""
    if not NOUN.search(lower(text)):
        return
    # Two lines of prose or code may look like a table, and a glossary may be one.
    cells = (span for span in in_tables(text, secret_kind) if _NOT_WORDS.fullmatch(text, *span[:2]))
    pairs = (span for span in in_pairs(text, secret_kind) if text[span[0]] in "'\"0123456789")
    for start, end, kind in chain(in_markup(text, secret_kind), pairs, cells):
        if found := text[start:end].strip() and kind_with(kind, text[start:end]):
            yield start, end, found


def _numbers(text: str, label: str) -> Iterator[Span]:
    for run in _DIGITS.finditer(text):
        for match in _NUMBER.finditer(text, max(0, run.start() - 1), run.end() + 2):
            before = text[max(0, match.start() - 24) : match.start()] or label
            kind = match.lastgroup or ""
            if kind != "id_number" and _OTHER_NUMBER.search(before):
                continue
            if kind != "card" or _is_card(match[0]) or _CARD_LABEL.search(before):
                yield (*match.span(), kind)
    if any(hint in text for hint in ("phone", "mobile", "tel", "电话", "手机")):
        yield from ((*match.span(1), "phone") for match in _LABELLED_PHONE.finditer(text))
    if label and 6 < len(text) < 24 and text[-1].isdigit() and _is_phone(label, text):
        yield 0, len(text), "phone"


def _is_phone(label: str, text: str) -> bool:
    match = _LABELLED_PHONE.search(f"{label}:{text}")
    return match is not None and match[1] == text


def _is_card(number: str) -> bool:
    digits = number.replace(" ", "").replace("-", "")
    if digits.startswith("62") and len(digits) in (16, 19):  # some UnionPay cards fail Luhn's check
        return True
    luhn = sum(sum(divmod(int(d) * (1 + i % 2), 10)) for i, d in enumerate(reversed(digits)))
    return luhn % 10 == 0 and _ISSUED.fullmatch(digits) is not None
