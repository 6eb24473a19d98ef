"""What a provider's error means: try again, shrink the request, or stop."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from langchain_core.exceptions import ContextOverflowError, ModelError

from checkrein.errors import CheckreinError
from checkrein.runtime.timing import retry_after

_OVERFLOW = re.compile(
    r"context[_ ]?(?:length|window|size|limit)[_ ]?(?:exceed|is only)|exceed_context_size"
    r"|maximum (?:context|prompt|model) length|range of input length|'code': '?1261\b"
    r"|(?:exceed|longer than|too (?:long|large) for)[^.]{0,60}"
    r"(?:context|model token limit|max_seq_len|max_model_len)"
    r"|(?:prompt|input|messages?)(?: tokens?| length| token count)?(?: \(?\d+\)?)?(?: is| are)? "
    r"(?:too long|exceeds?|exceeded)|reduce the length of the (?:messages|prompt)"
    r"|too many (?:input )?tokens|(?:prompt|输入|上下文)[^，。]{0,12}(?:超长|过长|超过|超出)"
    r"|超[过出][^，。]{0,12}(?:上下文|最大输入)",
    re.I,
)
# "Quota" and "billing" appear in errors about credit and in errors about rates. So they count only
# if no clearer word is found.
_NO_CREDIT = re.compile(
    r"balance(?!r)|arrear|overdue|(?:out of|no|insufficient|enough|more) "
    r"(?:\w+ )?(?:credit|fund)|credits? (?:\w+ ){0,3}(?:exhausted|depleted|used up|too low)"
    r"|spend(?:ing)? (?:limit|cap)|hard[_ ]limit|payment required|exceeded_current_quota"
    r"|free (?:allocated quota|tier of)|saldo|solde|guthaben|crédit|баланс|средств|残高|잔액"
    r"|余额|餘額|欠费|欠費|资源包|크레딧|クレジット|'code': '?1113\b",
    re.I,
)
_SLOW_DOWN = re.compile(
    r"rate[_ -]?limit|throttl|per[_ -]?(?:min|sec)|\b[rt]pm\b|\bqp[sm]\b|retrydelay"
    r"|(?:again|retry) (?:in|after)|too many requests|concurren|allocated quota|token-limit"
    r"|slow down|频率|频繁|并发|限流|每分钟|每秒|速率|稍后",
    re.I,
)
_QUOTA_GONE = re.compile(
    r"insufficient[_ ](?:\w+_)?quota|billing|current quota|recharge|top[ -]up"
    r"|(?:额度|配额)[^，。]{0,4}(?:不足|用[尽完]|耗尽)|充值",
    re.I,
)
_ASKED_WAIT = re.compile(r"(?:again|retry) (?:in|after) (\d+(?:\.\d+)?) ?(ms|s)", re.I)
# A quirk is something that a server demands or refuses, and to which we can adapt a request.
# `_QUIRKS` has the words by which a server's error shows each one.
Quirk = Literal[
    "only streams",
    "no stream",
    "no stream_options",
    "no forced choice",
    "no choice of none",
    "no strict",
    "no cache_control",
    "max_completion_tokens",
    "responses",
    "no responses",
    "reasoning on every turn",
    "signed calls",
    "no turns",
]
Quirks = frozenset[Quirk]
_QUIRKS: dict[Quirk, str] = {
    "only streams": r"only supports? stream|for non-streaming calls|support http call",
    "no stream_options": r"stream_options",
    "no stream": r"verified to stream|'param': 'stream'|stream(?:ing)?\W+(?:\w+ ){0,3}not support"
    r"|not support\w* stream|with stream\b",
    "responses": r"(?:use|only supported in) /?v1/responses",
    "no forced choice": r"tool_choice",
    "no choice of none": r"tool_choice",
    "no strict": r"\bstrict\b|invalid schema|too complex|grammar",
    "no cache_control": r"cache_control",
    "max_completion_tokens": r"use\W+max_completion_tokens",
    "reasoning on every turn": r"reasoning_content\W.*(?:must be passed|missing)"
    r"|missing\W+reasoning_content",
    "signed calls": r"missing a thought_signature",
    "no turns": r"signature|`thinking`|encrypted|'reasoning' item|item\W+(?:with id\W+)?rs_"
    r"|tool_use\W+(?:ids?|block|with)|messages\.\d+\.content|(?:input|contents)\[\d",
}
_PERMANENT = re.compile(
    r"invalid[_ ]?(?:request|api|param|prompt|arg)|authenticat|permission|data_?inspection", re.I
)
_MEDIA = re.compile(r"image|vision|multi-?modal|pdf|audio|图片|图像", re.I)
_SECRET = re.compile(r"\bsk-[\w*.-]{6,}|(?<=Bearer )\S+|(?<=://)[^/\s@]+@|(?<=key=)[^&\s]+")
_ADVICE = {
    401: "Check the API key, {key}.",
    403: "Check that this key may use this model.",
    404: "Check the model's name and {address}.",
}


class BadEnvelope(ModelError):
    """A response with status 200 that holds an error, or no reply."""

    def __init__(self, message: str, body: Any = None) -> None:
        super().__init__(message)
        self.body = body


@dataclass(frozen=True)
class Fault:
    kind: Literal["transient", "permanent", "overflow"]
    message: str
    wait: float | None = None  # the shortest wait that the provider asks for, in seconds
    quirks: tuple[Quirk, ...] = ()  # quirks that may be the cause
    of_content: bool = False  # an attachment may be the cause


def diagnose(
    error: BaseException, secrets: Sequence[str], settings: Mapping[str, str], began: bool
) -> Fault:
    """Classify an error and word it for the user, without any of the `secrets`.

    `settings` names where the `key` and the `address` are set. `began` says whether the server had
    already answered with HTTP 200.
    """
    body = getattr(error, "body", None)
    if isinstance(body, dict) and isinstance(body.get("error"), dict):
        body = body["error"]
    status = _status(error, body)
    in_envelope = isinstance(error, BadEnvelope) or (
        began and not isinstance(error, CheckreinError)
    )
    said = _said(error, body)
    evidence = f"{said} {body or ''}"[:4000]
    for secret in secrets:
        said = said.replace(secret, "***")
    said = " ".join(_SECRET.sub("***", said[:2000]).split())[:300].rstrip(".")
    cause = f"HTTP {status}: {said}" if status else said
    if _out_of_credit(status, evidence, in_envelope):
        return Fault("permanent", f"The account is out of credit ({cause}). Top it up.")
    too_long = status == 413 or (status != 429 and _OVERFLOW.search(evidence))
    if too_long or isinstance(error, ContextOverflowError):
        message = f"The request is too long ({cause}). Set a smaller window=."
        return Fault("overflow", message, of_content=status == 413)
    if _unreachable(error):
        return Fault("transient", f"{cause}. Check that the server is running and can be reached.")
    if status:
        transient = status in (408, 409, 425, 429) or (status >= 500 and status != 501)
    elif in_envelope:
        transient = not _PERMANENT.search(evidence)
    else:
        transient = isinstance(error, ModelError) and error.is_retryable
    if transient:
        of_content = status == 500 and bool(_MEDIA.search(evidence))  # as local servers do
        return Fault("transient", f"{cause}.", _wait(error, evidence), of_content=of_content)
    advice = _advice(status, evidence).format_map(settings)
    of_content = status in (None, 400, 415, 422) or bool(_MEDIA.search(evidence))
    message = f"{cause}. {advice}".strip()
    return Fault("permanent", message, quirks=_quirks(status, evidence), of_content=of_content)


def _quirks(status: int | None, evidence: str) -> tuple[Quirk, ...]:
    signs = _QUIRKS.items() if status in (400, 404, 422) else ()
    found = [quirk for quirk, sign in signs if re.search(sign, evidence, re.I)]
    return (*found, "no responses") if status in (404, 405, 501) else tuple(found)


def _advice(status: int | None, evidence: str) -> str:
    if re.search(r"not support\w* (?:tools|function)|enable-auto-tool-choice|--jinja", evidence):
        return 'Put "text:" before the model to send tools as text.'
    if "reasoning" in evidence and re.search(r"(?i)unsupported|not permitted|unknown", evidence):
        return "Set CHECKREIN_REPLAY_REASONING=0 to stop sending reasoning back."
    return _ADVICE.get(status or 0, "")


def _status(error: BaseException, body: Any) -> int | None:
    """The HTTP status, or the one that an error inside a 200 gives as its code."""
    inner = body if isinstance(body, dict) else {}
    response = getattr(error, "response", None)
    codes = (getattr(each, "status_code", None) for each in (error, response))
    google = (getattr(each, "code", None) for each in (error, error.__cause__))
    for code in (*codes, *google, inner.get("code"), inner.get("status"), inner.get("status_code")):
        if re.fullmatch(r"[45]\d\d", str(code)):
            return int(str(code))
    return None


def _said(error: BaseException, body: Any) -> str:
    if isinstance(body, dict) and (message := body.get("message") or body.get("msg")):
        return str(message)
    if _unreachable(error) and (url := _address(error)):
        return f"The connection to {url} failed ({error.__cause__ or error})"
    if isinstance(error, ModelError | CheckreinError) or body:
        return str(error)
    return f"{type(error).__name__}: {error}"


def _address(error: BaseException) -> str | None:
    try:
        return str(error.request.url).partition("?")[0]  # type: ignore[attr-defined]
    except (AttributeError, RuntimeError):
        return None


def _unreachable(error: BaseException) -> bool:
    # By name, since each provider's SDK has its own classes and may bring its own httpx.
    names = {kind.__name__ for kind in type(error).__mro__}
    return bool(names & {"ConnectionError", "TimeoutError", "TransportError", "APIConnectionError"})


def _out_of_credit(status: int | None, evidence: str, in_envelope: bool) -> bool:
    if status == 402:
        return True
    if status not in (400, 403, 429) and not in_envelope:
        return False
    if status == 400:
        return bool(re.search(r"(?i)arrear|credit balance|余额不足|欠费", evidence))
    # Some providers file every 429 under the type "rate_limit_error", so the type says nothing.
    evidence = re.sub(r"'type': 'rate_limit\w*'", "", evidence)
    gone = _QUOTA_GONE.search(evidence) and not _SLOW_DOWN.search(evidence)
    return bool(gone or _NO_CREDIT.search(evidence))


def _wait(error: BaseException, evidence: str) -> float | None:
    headers = getattr(getattr(error, "response", None), "headers", None) or {}
    waits = [retry_after(headers.get("retry-after"))]
    if milliseconds := retry_after(headers.get("retry-after-ms")):
        waits.append(milliseconds / 1000)
    if waits == [None] and (asked := _ASKED_WAIT.search(evidence)):
        waits.append(float(asked[1]) / (1000 if asked[2] == "ms" else 1))
    return max((wait for wait in waits if wait is not None), default=None)
