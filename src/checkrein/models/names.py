"""Builds a chat model from a name such as "openai:NAME", and describes a chat model."""

import os
import warnings
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from langchain_core.language_models import BaseChatModel
from pydantic import SecretStr, ValidationError

from checkrein.errors import CheckreinError, UsageError
from checkrein.models.absence import NO_KEY, unneeded
from checkrein.models.protocol import TextProtocol
from checkrein.models.providers import Hosted, OpenAI, Provider, provider_of, type_name

_FORMS = (
    '"openai:NAME", another of LangChain\'s providers like "anthropic:NAME", "local", '
    '"local:NAME_OR_FOLDER", "text:" before one of these'
)
_OPENAI = {"openai": None, "openai_chat": False, "openai_responses": True}  # use Responses?
_SAMPLING = ("temperature", "top_p", "top_k", "seed", "max_tokens", "reasoning_effort")
_UNKNOWN_WINDOW = 32_000


def resolve_model(spec: str | BaseChatModel) -> BaseChatModel:
    if isinstance(spec, BaseChatModel):
        _warn_of_retries(wrapped(spec))
        return spec
    if not isinstance(spec, str):
        raise UsageError(
            f"A {type(spec).__name__} is not a model. Pass {_FORMS}, or a LangChain chat model "
            "itself, without bind_tools() or with_retry()."
        )
    kind, _, name = (part.strip() for part in spec.partition(":"))
    kind = kind.replace("-", "_")
    if kind in _OPENAI and name:
        return _endpoint(name, _OPENAI[kind])
    if kind == "local":
        from checkrein.models.local import LocalModel

        return LocalModel(name=name) if name else LocalModel()
    if kind == "text" and name:
        return TextProtocol(resolve_model(name))
    if kind and name and (model := _from_langchain(kind, name)):
        return model
    raise UsageError(f"{spec!r} is not a model's name. Use {_FORMS}, or a LangChain chat model.")


def _from_langchain(kind: str, name: str) -> BaseChatModel | None:
    from langchain.chat_models import init_chat_model

    build = partial(init_chat_model, name, model_provider=kind)
    try:
        model: BaseChatModel = build(**_gemini_options() if kind == "google_genai" else {})
        if provider_of(model) is Hosted and getattr(model, "max_retries", 0) != 0:
            model = build(max_retries=0)
    except Exception as error:  # each provider's package has its own error classes
        if str(error).startswith("Unsupported provider"):
            return None
        # Pydantic's own text would quote the settings, and with them the key.
        cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error)
        cause = " ".join(cause.removeprefix("Value error, ").split())
        raise CheckreinError(f"The model {kind}:{name} cannot be used. {cause}") from None
    keys = (getattr(model, key, None) for key in ("anthropic_api_key", "anthropic_auth_token"))
    if kind == "anthropic" and not any(keys) and not unneeded.get():
        raise CheckreinError(f"The model {kind}:{name} needs a key. Set ANTHROPIC_API_KEY.")
    return model


def _gemini_options() -> dict[str, Any]:
    """Gemini's client can be given a hook only as it is built."""
    from checkrein.models.connections import OwnTransport, followed

    return {"client_args": followed() | {"transport": OwnTransport()}}


def _endpoint(name: str, responses: bool | None) -> BaseChatModel:
    url = (os.getenv("OPENAI_BASE_URL") or os.getenv("OPENAI_API_BASE") or "").strip()
    key = os.getenv("OPENAI_API_KEY", "").strip()
    if url and not _is_http(url):
        raise CheckreinError(
            "OPENAI_BASE_URL is not an HTTP address. Write it like http://localhost:11434/v1."
        )
    if not key and (not url or urlsplit(url).hostname == "api.openai.com"):
        raise CheckreinError(
            f"The model openai:{name} needs a key, and OPENAI_API_KEY is not set. Set it, set "
            'OPENAI_BASE_URL to a server that needs none, or use the model "local".'
        )
    if not (key.isascii() and key.isprintable()):
        raise CheckreinError(
            "OPENAI_API_KEY holds characters that are not valid in a key. Copy it again."
        )
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(
        model=name,
        base_url=url.rstrip("/").removesuffix("/chat/completions") or "https://api.openai.com/v1",
        api_key=SecretStr(key or NO_KEY),
    )
    # If `responses` is None, `OpenAI.origin` chooses the API for each request.
    return model.model_copy(update={"use_responses_api": responses})


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def wrapped(model: BaseChatModel) -> BaseChatModel:
    """The model inside a text protocol, or else `model` itself."""
    return model.model if isinstance(model, TextProtocol) else model


def _warn_of_retries(model: BaseChatModel) -> None:
    retries = getattr(model, "max_retries", None)
    if provider_of(model) in (Provider, Hosted) and isinstance(retries, int) and retries > 0:
        warnings.warn(
            f"{type(model).__name__} retries by itself (max_retries={retries}). checkrein retries "
            "within the task's deadline, so the two multiply. Build the model with max_retries=0.",
            stacklevel=4,
        )


def describe_model(model: BaseChatModel) -> dict[str, Any]:
    """The model's name, provider and sampling settings, as JSON that holds no secret."""
    if (inner := wrapped(model)) is not model:
        return {**describe_model(inner), "protocol": "text"}
    names = (getattr(model, key, None) for key in ("model_name", "model", "model_id", "name"))
    name = next((each for each in names if each and isinstance(each, str)), type(model).__name__)
    settings = {key: getattr(model, key, None) for key in _SAMPLING}
    return {
        "name": name,
        "provider": "openai" if provider_of(model) is OpenAI else type_name(model),
        **{key: value for key, value in settings.items() if isinstance(value, str | int | float)},
    }


def default_window(model: BaseChatModel) -> int:
    """The tokens that one request may hold, with room left for the reply."""
    inner, profile = wrapped(model), model.profile or {}
    context = getattr(inner, "num_ctx", None) or profile.get("max_input_tokens")
    if not context:
        return _UNKNOWN_WINDOW
    reply = getattr(inner, "max_tokens", None) or profile.get("max_output_tokens") or context
    return context - min(reply, context // 4)
