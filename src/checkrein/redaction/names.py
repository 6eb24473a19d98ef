"""Tells from a field's name whether it holds a secret."""

import re

_NOUNS = {
    "password": r"pass_?(?:word|wd|phrase|code)|pwd|db[_-]?pass(?![a-z])|cvv|密码|密碼|口令",
    "key": r"(?:api|access|private|secret|app|account|signing|encryption)[_ -]?key|secret"
    r"|credential|密钥|秘钥|私钥",
    "token": r"token|authorization|cookie|令牌",
}
NOUN = re.compile("|".join(f"(?P<{kind}>{nouns})" for kind, nouns in _NOUNS.items()))
# The kind of a field such as `tokens`, which holds a secret unless it holds a count.
_TOKENS_OR_COUNT = "tokens"

# Words after the noun that still name the secret itself.
SAME = (
    "confirmation|confirmed|confirm|repeat|again|verify|old|new|current|previous|value|list|hash|"
    "plaintext|plain|raw|text|string|str|base64|b64|hex|pem|json|encrypted|header|jar|"
    "production|prod|staging|dev|test|live|primary|secondary|backup|确认|確認|列表|明文|值"
)
_STILL_SECRET = re.compile(rf"s?(?:[_ .(-]{{0,2}}(?:(?:{SAME})s?|v?\d)\)?)*+")
# Words after the noun that name a fact about the secret.
_FACTS = """
    id name label title type kind format count total number num length len size min max limit quota
    at on by date time timestamp age day hour minute second ttl timeout lifetime expiry expire
    expired expiration created updated changed change modified last used usage rotation version
    status state valid invalid enabled disabled required present set exist missing attempt failure
    policy rule requirement strength score pattern regex hint question prompt placeholder message
    error help description note detail info setting config option mode method scope permission role
    owner user username email provider source store manager algorithm prefix suffix last4 field
    url uri endpoint link path file dir location ref arn env var reset page
"""
_IS_FACT = frozenset(_FACTS.split())
_HARMLESS_TOKEN = re.compile(
    r"(?:page|next|continuation|first|(?<![a-z])per|max|eos|bos|stop|unexpected)[_ -]?tokens?$"
    r"|(?:input|output|prompt|completion|total|cached|reasoning|special|design)[_ -]?tokens$"
)
_LOGIN_TOKEN = re.compile(r"(?:access|auth|api|refresh|bearer|session|bot|secret)[_-]?token")
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z]{2})(?=[A-Z][a-z]{2})")
_COUNT = re.compile(r"(?:[\s\[\]()/~<>,._-]|\d{1,9}+(?!\d)[kKmM]?)*+")


def secret_kind(name: str) -> str | None:
    """Return the kind of secret that a field of this name holds, if any.

    Pass it through `kind_with` once the value is known.
    """
    if not NOUN.search(name[-80:].lower()):
        return None
    name = _HUMP.sub("_", name[-80:]).lower()
    *_, noun = (None, *NOUN.finditer(name))
    if not noun:
        return None
    rest = name[noun.end() :]
    is_plural = rest[:1] == "s" and not rest[1:2].isalpha()
    if _HARMLESS_TOKEN.search(name[: noun.end() + is_plural]):
        return None
    # Programmers add any word, as in API_KEY_STRIPE. But a bare "token" has many meanings.
    is_open = " " not in name and (noun.lastgroup != "token" or _LOGIN_TOKEN.search(name))
    if not _STILL_SECRET.fullmatch(rest) and not (is_open and _names_no_fact(rest)):
        return None
    return _TOKENS_OR_COUNT if noun.lastgroup == "token" and is_plural else noun.lastgroup


def _names_no_fact(rest: str) -> bool:
    if not re.fullmatch(r"s?(?:[_-]+[a-z0-9]+){1,3}", rest):
        return False
    words = re.split("[_-]+", rest)[1:]
    return _IS_FACT.isdisjoint([*words, *(word.removesuffix("s") for word in words)])


def kind_with(kind: str | None, value: object) -> str | None:
    """Return what a value is masked as, in a field of this kind."""
    if kind != _TOKENS_OR_COUNT:
        return kind
    return None if _is_count(value, 0) else "token"


def _is_count(value: object, depth: int) -> bool:
    if isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return depth < 4 and all(_is_count(part, depth + 1) for part in parts)
    return not isinstance(value, str) or _COUNT.fullmatch(value) is not None
