"""What is known of each provider, whichever client reaches it. This file is only data.

A gateway passes on the errors of the providers behind it, so the wordings of all profiles are tried
on every error. The other facts hold only for a profile's own `hosts` or `models`.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

# A quirk is something that a server demands or refuses, and to which we can adapt a request.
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
    "numbered ids",
    "short ids",
    "no turns",
]
Quirks = frozenset[Quirk]
Meaning = Literal["overflow", "oversized", "filtered", "bad_call", "throttled", "no_credit"]


@dataclass(frozen=True)
class Profile:
    """One provider. Each text but the name is a regular expression that ignores case."""

    name: str
    hosts: str = ""  # the `quirks` hold on these servers
    models: str = ""  # and for these models, whoever serves them
    quirks: tuple[Quirk, ...] = ()
    open_models: str = ""  # the names of its models that people can run for themselves
    # How its errors are worded:
    overflow: str = ""  # the prompt does not fit in the model
    oversized: str = ""  # this one request is larger than the account's rate allows
    filtered: str = ""  # its content filter blocked the prompt or the reply
    bad_call: str = ""  # it checked the model's call itself, and rejected it
    throttled: str = ""  # it asks us to slow down, with a status other than 429
    no_credit: str = ""
    refusals: Mapping[Quirk, str] = field(default_factory=dict)  # each shows a quirk
    statuses: Mapping[str, int] = field(default_factory=dict)  # what the name of an error means


def _code(*codes: int) -> str:
    return rf"""['"]code['"]: ['"]?(?:{"|".join(map(str, codes))})\b"""


PROFILES = (
    Profile(
        "any server",
        open_models=r"(?<![a-z\d])(?:\d+x)?[ae]?\d+(?:\.\d+)?b\b|gguf|awq|gptq|mlx|:latest$|^[/.]",
        overflow=r"context[_ ]?(?:length|window|size|limit)[_ ]?(?:exceed|is only|overflow)"
        r"|maximum (?:allowed )?(?:context|prompt|model|input|sequence) (?:length|tokens)"
        r"|(?:exceed|(?:longer|greater|larger|more) than|too (?:long|large) for)[^.]{0,60}"
        r"(?:context|max_seq_len|max_model_len|(?:input|prompt) (?:token )?(?:limit|length))"
        r"|(?<!image )(?<!file )(?:prompt|input|messages?|conversation)"
        r"(?: tokens?| length| token count)?(?: of)?"
        r"(?: \(?[\d,]+(?: tokens)?\)?)?(?: is| are| was)? (?:too (?:long|large)|exceed)"
        r"|too many (?:total )?(?:input |prompt )?tokens|(?<!ly )token limit exceeded"
        r"|(?:prompt|输入|上下文)[^，。]{0,12}(?:超长|过长|超过|超出|超限)"
        r"|超[过出][^，。]{0,12}(?:上下文|最大输入)",
        filtered=r"content[_ ]?filter(?:ed)?['\"]|content[_ ]?policy[_ ]?violation"
        r"|(?:blocked|flagged|rejected|filtered|refused)\b[^.]{0,60}"
        r"(?:content (?:\w+ )?(?:filter|polic)|moderation|guardrail"
        r"|safety (?:system|filter|polic|reason))"
        r"|violat\w+ [^.]{0,40}(?:content|usage|safety) (?:\w+ )?(?:polic|guideline)"
        r"|(?:contains?|detected) (?:\w+ ){0,3}(?:sensitive|inappropriate|prohibited|unsafe) "
        r"(?:content|information|words)|sensitive_words|censorship|敏感(?:词|内容|信息)"
        r"|内容[^，。]{0,6}(?:违规|不合规)|(?:未通过|不通过)[^，。]{0,4}审核|审核[不未]通过",
        throttled=r"rate[_ -]?limit(?:ed|[_ ]exceeded|[_ ]reached)|too many requests|throttl",
        refusals={
            "no stream_options": r"stream_options",
            "no stream": r"'param': 'stream'|stream(?:ing)?\W+(?:\w+ ){0,3}not support"
            r"|not support\w* stream|with stream\b",
            "no forced choice": r"tool_?choice",
            "no choice of none": r"tool_choice",
            "no strict": r"\bstrict\b|invalid schema|too complex|grammar",
            "no cache_control": r"cache_control",
            "no responses": r"responses api[^.]{0,40}not (?:support|available|enabled)"
            r"|not support\w* (?:the )?responses api",
            "no turns": r"signature|encrypted|tool_calls\W{1,2}\d+\W{1,2}id\b",
        },
    ),
    Profile(
        "OpenAI",
        hosts=r"openai\.com$",
        quirks=("max_completion_tokens",),
        open_models=r"gpt-oss",
        overflow=r"reduce the length of the (?:messages|prompt)",
        oversized=r"request too large for|tokens must be reduced",
        filtered=r"moderation_blocked|\b(?:cyber|bio)_policy|limited access to this content",
        no_credit=r"hard[_ ]limit",
        refusals={
            "no stream": r"verified to stream",
            "responses": r"(?:use|only supported in) /?v1/responses",
            "max_completion_tokens": r"use\W+max_completion_tokens",
            "no turns": r"'reasoning' item|item\W+(?:with id\W+)?rs_|input\[\d",
        },
    ),
    Profile(
        "Azure",
        hosts=r"azure\.com$",
        quirks=("max_completion_tokens",),
        open_models=r"\bphi-?\d",
        filtered=r"ResponsibleAIPolicyViolation|content management policy",
        refusals={"no responses": r"responses api is (?:enabled only|only enabled)"},
    ),
    Profile(
        "Anthropic",
        refusals={"no turns": r"`thinking`|tool_use\W+(?:ids?|block|with)|messages\.\d+\.content"},
    ),
    Profile(
        "Google",
        open_models=r"gemma",
        filtered=r"PROHIBITED_CONTENT|prompt (?:was|is) blocked",
        refusals={"signed calls": r"missing a thought_signature", "no turns": r"contents\[\d"},
    ),
    Profile(
        "Bedrock",
        bad_call=r"invalid sequence as part of ToolUse",
        # An error inside a stream has only a name, and some throttles come with status 400.
        statuses={
            "ThrottlingException": 429,
            "ServiceQuotaExceededException": 429,
            "ModelNotReadyException": 429,
            "ModelTimeoutException": 408,
            "InternalServerException": 500,
            "ModelStreamErrorException": 502,
            "ServiceUnavailableException": 503,
            "ValidationException": 400,
        },
    ),
    Profile(
        "DeepSeek",
        hosts=r"deepseek",
        quirks=("reasoning on every turn",),
        open_models=r"deepseek-(?:r1|v[23]|coder)",
        filtered=r"content exists risk",
        refusals={
            "reasoning on every turn": r"reasoning_content\W.*(?:must be passed|missing)"
            r"|missing\W+reasoning_content"
        },
    ),
    Profile(
        "Qwen",
        open_models=r"\bqw(?:en|q)(?!.*(?:max|plus|turbo|flash|long))",
        overflow=r"range of input length",
        filtered=r"data_?inspection_?failed|ip_?infringement_?suspect",
        no_credit=r"arrear|free (?:allocated quota|tier of)",
        refusals={
            "only streams": r"only supports? stream|for non-streaming calls|support http call"
        },
    ),
    Profile(
        "Kimi",
        models=r"kimi",
        quirks=("numbered ids",),
        open_models=r"kimi-k2",
        overflow=r"exceeded model token limit",
        filtered=r"considered high risk",
        no_credit=r"exceeded_current_quota",
    ),
    Profile(
        "GLM",
        open_models=r"glm-\d",
        overflow=_code(1261),
        filtered=_code(1301),
        throttled=_code(1302, 1303, 1305),
        no_credit=_code(1113),
    ),
    Profile(
        "Doubao",
        overflow=r"exceeds? max message tokens",
        filtered=r"SensitiveContentDetected|(?:Text|Image)RiskDetection",
    ),
    Profile(
        "MiniMax",
        open_models=r"minimax-m\d",
        filtered=rf"new_sensitive|{_code(1026, 1027)}",
    ),
    Profile(
        "Mistral",
        hosts=r"mistral\.ai$",
        quirks=("short ids",),
        open_models=r"(?:mi[sx]|dev|magi|mini)s?tral(?!.*(?:large|medium|latest))",
        refusals={"short ids": r"tool call ids?\b.*(?:length of 9|length 9)"},
    ),
    Profile("Meta", open_models=r"llama"),
    Profile("xAI", filtered=r"SAFETY_CHECK_TYPE"),
    Profile(
        "Groq",
        bad_call=r"tool_use_failed|output_parse_failed|failed to call a function",
        throttled=r"capacity_exceeded",
    ),
    Profile("Cerebras", bad_call=r"failed to generate (?:a )?tool[_ ]call"),
    Profile("OpenRouter", filtered=r"requires moderation|flagged_input"),
    Profile("Together", overflow=r"`inputs` (?:tokens \+|must have less than)"),
    Profile("llama.cpp", overflow=r"exceed_context_size"),
    Profile("LM Studio", overflow=r"context (?:the )?overflows|tokens to keep from the initial"),
    Profile("Ollama", bad_call=r"error parsing tool call"),
)


def _matches(pattern: str, text: str) -> bool:
    return bool(pattern and re.search(pattern, text, re.IGNORECASE))


def known_quirks(host: str, model: str) -> set[Quirk]:
    """Return the quirks that are declared for this server or this model."""
    own = (p for p in PROFILES if _matches(p.hosts, host) or _matches(p.models, model))
    return {quirk for profile in own for quirk in profile.quirks}


def has_open_weights(model: str) -> bool:
    """Return whether the name is that of a model which people can run for themselves."""
    return any(_matches(profile.open_models, model) for profile in PROFILES)


def means(meaning: Meaning, error: str) -> bool:
    """Return whether any provider words an error of this meaning so."""
    return any(_matches(getattr(profile, meaning), error) for profile in PROFILES)


def shown_quirks(error: str) -> tuple[Quirk, ...]:
    """Return the quirks that an error may show. The one that loses the reasoning comes last."""
    shown = (q for p in PROFILES for q, sign in p.refusals.items() if _matches(sign, error))
    return tuple(sorted(dict.fromkeys(shown), key=lambda quirk: quirk == "no turns"))


def status_named(name: str) -> int | None:
    """Return the HTTP status that the name of an error stands for."""
    statuses = {key.lower(): status for p in PROFILES for key, status in p.statuses.items()}
    return statuses.get(name.lower())
