"""What a provider's error means: try again, shrink the request, correct the model, or stop.

Each provider's own wordings are in `profiles`.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from langchain_core.exceptions import ContextOverflowError, ModelError

from checkrein.errors import CheckreinError
from checkrein.models.profiles import Quirk, means, shown_quirks, status_named
from checkrein.runtime.timing import retry_after

# "Quota" and "billing" appear in errors about credit and in errors about rates. So they count only
# if no clearer word is found.
_NO_CREDIT = re.compile(
    r"balance(?!r)|overdue|(?:out of|no|insufficient|enough|more) "
    r"(?:\w+ )?(?:credit|fund)|credits? (?:\w+ ){0,3}(?:exhausted|depleted|used up|too low)"
    r"|spend(?:ing)? (?:limit|cap)|payment required"
    r"|saldo|solde|guthaben|crédit|баланс|средств|残高|잔액"
    r"|余额|餘額|欠费|欠費|资源包|크레딧|クレジット",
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
_ASKED_WAIT = re.compile(
    r"(?:(?:again|retry) (?:in|after)|retryDelay\W+|wait) ?"
    r"((?:\d+(?:\.\d+)? ?(?:ms|[hs]|m(?!illi)))+)",
    re.I,
)
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_PASSING = (408, 409, 425, 429, 498, 499)  # and the server's own errors
_ECHOES = ("failed_generation", "input")  # fields of an error that quote the model or the request
_PERMANENT = re.compile(
    r"invalid[_ ]?(?:request|api|param|prompt|arg)|authenticat|permission", re.I
)
_MEDIA = re.compile(r"image|vision|multi-?modal|pdf|audio|图片|图像", re.I)
_SECRET = re.compile(r"\bsk-[\w*.-]{6,}|(?<=Bearer )\S+|(?<=://)[^/\s@]+@|(?<=key=)[^&\s]+")
_UNREACHABLE = {
    *("ConnectionError", "TimeoutError", "TransportError", "APIConnectionError"),
    *("HTTPClientError", "ProtocolError", "ClientConnectionError"),  # botocore, urllib3, aiohttp
}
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
    """Why an attempt gave no reply. An "oversized" request is too large only for this account."""

    kind: Literal["transient", "permanent", "overflow", "oversized", "filtered", "bad_call"]
    message: str
    wait: float | None = None  # the shortest wait that the provider asks for, in seconds
    quirks: tuple[Quirk, ...] = ()  # quirks that may be the cause
    of_content: bool = False  # an attachment may be the cause
    said: str = ""  # the server's own words, if the request itself may be the cause
    generated: str = ""  # the reply that the server rejected, if it shows that


def diagnose(
    error: BaseException, secrets: Sequence[str], settings: Mapping[str, str], began: bool
) -> Fault:
    """Classify an error and word it for the user, without any of the `secrets`.

    `settings` names where the `key` and the `address` are set. `began` says whether the server had
    already answered with HTTP 200.
    """
    body = _body(error)
    status = _status(error, body)
    in_envelope = isinstance(error, BadEnvelope) or (
        began and not isinstance(error, CheckreinError)
    )
    said = _said(error, body)
    evidence = f"{said} {_without_echoes(body) or ''}"[:4000]
    for secret in secrets:
        said = said.replace(secret, "***")
    said = " ".join(_SECRET.sub("***", said[:2000]).split())
    cause = (f"HTTP {status}: " if status else "") + said[:300].rstrip(".")
    if means("bad_call", evidence):
        generated = body.get("failed_generation") if isinstance(body, dict) else None
        return Fault("bad_call", said[:600].rstrip("."), generated=str(generated or ""))
    if means("filtered", evidence):
        message = f"The provider's content filter blocked the request ({cause})."
        return Fault("filtered", message, of_content=True)
    too_long = f"The request is too long ({cause}). Set a smaller window=."
    if means("oversized", evidence):
        return Fault("oversized", too_long, said=said)
    if _out_of_credit(status, evidence, in_envelope):
        return Fault("permanent", f"The account is out of credit ({cause}). Top it up.")
    throttled = status == 429 or (status != 413 and means("throttled", evidence))
    overflow = means("overflow", evidence) or isinstance(error, ContextOverflowError)
    if status == 413 or (overflow and not throttled):
        return Fault("overflow", too_long, of_content=status == 413, said=said)
    if _unreachable(error):
        return Fault("transient", f"{cause}. Check that the server is running and can be reached.")
    if throttled:
        transient = True
    elif status:
        transient = status in _PASSING or (status >= 500 and status != 501)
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
    return Fault("permanent", message, None, _quirks(status, evidence), of_content, said)


def _quirks(status: int | None, evidence: str) -> tuple[Quirk, ...]:
    found = shown_quirks(evidence) if status in (400, 404, 422) else ()
    return (*found, "no responses") if status in (404, 405, 501) else found


def _advice(status: int | None, evidence: str) -> str:
    if re.search(r"not support\w* (?:tools|function)|enable-auto-tool-choice|--jinja", evidence):
        return 'Put "text:" before the model to send tools as text.'
    if "reasoning" in evidence and re.search(r"(?i)unsupported|not permitted|unknown", evidence):
        return "Set CHECKREIN_REPLAY_REASONING=0 to stop sending reasoning back."
    return _ADVICE.get(status or 0, "")


def _body(error: BaseException) -> Any:
    """The error as the server sent it. botocore keeps it in a dict under `response`."""
    if isinstance(response := getattr(error, "response", None), dict):
        given = response.get("Error") or {}
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        return {"code": given.get("Code"), "message": given.get("Message"), "status": status}
    body = getattr(error, "body", None)
    body = body[0] if isinstance(body, list) and len(body) == 1 else body  # as Google wraps it
    return body["error"] if isinstance(body, dict) and isinstance(body.get("error"), dict) else body


def _without_echoes(body: Any, depth: int = 0) -> Any:
    """Leave out what an error quotes, since the words of a prompt say nothing of the cause."""
    if isinstance(body, dict) and depth < 4:
        return {k: _without_echoes(v, depth + 1) for k, v in body.items() if k not in _ECHOES}
    if isinstance(body, list) and depth < 4:
        return [_without_echoes(each, depth + 1) for each in body]
    return body


def _status(error: BaseException, body: Any) -> int | None:
    """The HTTP status, or the one that an error inside a 200 gives as its code or its name."""
    inner = body if isinstance(body, dict) else {}
    if named := status_named(str(inner.get("code"))):
        return named
    holders = (error, getattr(error, "response", None), error.__cause__)
    codes = [
        getattr(each, key, None) for key in ("status_code", "code", "status") for each in holders
    ]
    for code in (*codes, inner.get("code"), inner.get("status"), inner.get("status_code")):
        if re.fullmatch(r"[45]\d\d", str(code)):
            return int(str(code))
    return None


def _said(error: BaseException, body: Any) -> str:
    if isinstance(body, dict) and (message := body.get("message") or body.get("msg")):
        return str(message)
    if isinstance(body, dict) and body.get("detail"):
        return str(_without_echoes(body["detail"]))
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
    return not names.isdisjoint(_UNREACHABLE)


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
    return bool(gone or _NO_CREDIT.search(evidence)) or means("no_credit", evidence)


def _wait(error: BaseException, evidence: str) -> float | None:
    response = getattr(error, "response", None)
    headers = getattr(response, "headers", None) or getattr(error, "headers", None) or {}
    if isinstance(response, dict):
        headers = response.get("ResponseMetadata", {}).get("HTTPHeaders", {})
    waits = [retry_after(headers.get("retry-after"))]
    if milliseconds := retry_after(headers.get("retry-after-ms")):
        waits.append(milliseconds / 1000)
    if waits == [None] and (asked := _ASKED_WAIT.search(evidence)):
        parts = re.findall(r"([\d.]+) ?(ms|[hms])", asked[1].lower())
        waits.append(sum(float(amount) * _SECONDS[unit] for amount, unit in parts))
    return max((wait for wait in waits if wait is not None), default=None)
