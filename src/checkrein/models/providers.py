"""How each provider's LangChain client is used. It is imported only if it is needed.

The facts that hold for a provider through any client are in `profiles`.
"""

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage

from checkrein.models import dialects
from checkrein.models.dialects import as_tool
from checkrein.models.exchanges import Exchange, ResponsesExchange
from checkrein.models.prices import ListPrice, Price, list_price
from checkrein.models.profiles import Quirk, Quirks, has_open_weights, known_quirks
from checkrein.models.subclasses import from_langchain, integrations, own_names, uncached_copy
from checkrein.models.turns import ReplyOrigin
from checkrein.runtime.definitions import RANGES, Dialect, conservative

Functions = Sequence[dict[str, Any]]

_SYNC, _ASYNC = {"invoke", "stream", "_generate", "_stream"}, {"_agenerate", "_astream"}
_UNSTREAMED = {"invoke", "ainvoke", "_generate", "_agenerate"}  # streaming would skip these
_HOST_OF_CLIENT = {"azure": "azure.com", "deepseek": "deepseek.com"}  # by a word in its name
_MOST_STRICT = Counter(tools=20, optional=24, unions=16)  # in one request to Claude


class Provider:
    """Adapts requests to one provider. This base class uses any chat model as it is."""

    hosted = False  # it calls a server, so tool names may need an alias and replies may stream
    says_why_it_ended = False
    binds_thinking = False
    url: str | None = None  # set if many providers share this wire format
    server = ""  # its host and port
    limit_field = "max_tokens"  # the field that limits a reply
    media: tuple[str, ...] = ("image", "pdf", "audio", "video", "link")  # attachments that it takes
    no_calls: Any = None  # the tool_choice that forbids calls; if None, no tools are sent
    key, address = "which is wrong or missing", "the server's address"  # named in error messages

    def __init__(self, model: Any, timeout: float) -> None:
        self.model, self.timeout = model, timeout
        self.name, self.profile = type_name(model), model.profile or {}
        self.own_tools: Functions = ()
        written = own_names(model)
        # Use the sync methods if the async ones would skip the user's own sync code, or the proxy
        # or certificates of the user's HTTP client.
        self.blocking = bool(written & _SYNC and not written & _ASYNC)
        self.blocking |= getattr(model, "http_client", None) is not None
        self.may_stream = self.hosted and not written & _UNSTREAMED

    def reads(self) -> list[str]:
        """The kinds of attachment to send: all that the model's profile does not rule out."""
        return [kind for kind in self.media if self.profile.get(f"{kind}_inputs") is not False]

    @property
    def endpoint(self) -> str | None:
        """Where its requests go, if that is known."""
        return self.url

    def response_id(self, reply: AIMessage, opening: bytes) -> str | None:
        """The provider's id for a reply. `opening` holds the first bytes of the response."""
        ids = (reply.response_metadata.get("id"), reply.id)
        return next((str(each) for each in ids if each and not str(each).startswith("lc_")), None)

    def quirks(self) -> set[Quirk]:
        """The quirks that are known before the server has refused anything."""
        return {"only streams"} if getattr(self.model, "streaming", None) is True else set()

    def price(self, name: str) -> Price | ListPrice | None:
        """The model's price, if it is known. This may block."""
        if "local" in self.name or ("ollama" in self.name and "cloud" not in name):
            return Price(0, 0)
        # Any other model that answers on this machine may be a paid one behind a gateway.
        if _is_own_machine(self.endpoint) and has_open_weights(name) and "cloud" not in name:
            return Price(0, 0)
        seller = next(iter(integrations(self.model)), "").removeprefix("langchain_")
        return None if self.name == "scripted" else list_price(name, self.url, seller or None)

    def connected(self) -> BaseChatModel:
        """Return the model for this process, with its own retries off. This may block."""
        return self.model  # type: ignore[no-any-return]

    def origin(self, tools: Functions, quirks: Quirks) -> ReplyOrigin:
        return ReplyOrigin(self.name)

    def functions(self, functions: Functions, origin: ReplyOrigin, quirks: Quirks) -> list[Any]:
        return [as_tool(conservative(function)) for function in functions]

    def prepared(
        self, model: Any, origin: ReplyOrigin, limit: int | None, quirks: Quirks
    ) -> tuple[BaseChatModel, dict[str, Any]]:
        """The model and the keywords for one request, whose reply has at most `limit` tokens."""
        return model, {self.limit_field: limit} if limit else {}

    def choosing(self, choice: Any) -> dict[str, Any]:
        """Return the keywords that tell `bind_tools` this choice of tool."""
        return {} if choice == "auto" else {"tool_choice": choice}

    def exchange(self, origin: ReplyOrigin) -> Exchange:
        """Return what keeps, for one request, the things that the client would lose."""
        return Exchange()


class Hosted(Provider):
    hosted = True


class OpenAI(Hosted):
    """OpenAI or a compatible server. It uses Chat Completions unless the model needs Responses."""

    no_calls = "none"
    media = ("image", "pdf", "audio", "link")
    key, address = "OPENAI_API_KEY", "the base URL (OPENAI_BASE_URL), which usually ends in /v1"
    _ONLY_RESPONSES = re.compile(r"(gpt-|o\d|codex).*(codex|-pro)|codex")
    _TOOLS_NEED_RESPONSES = re.compile(r"gpt-(5\.[6-9]|[6-9])")

    def __init__(self, model: Any, timeout: float) -> None:
        super().__init__(model, timeout)
        self._name = model.model_name or ""
        url = model.root_async_client.base_url
        self.url, self.server = str(url), f"{url.host}:{url.port or ''}"
        # Some clients speak only to their own provider, whatever its address is.
        hosts = (host for word, host in _HOST_OF_CLIENT.items() if word in self.name)
        self._host = next(hosts, url.host)
        self._official = self._host.endswith(("openai.com", "azure.com"))
        self.blocking |= bool(model.root_client and model.root_client.base_url != url)
        if (key := next(iter(model.lc_secrets.values()), Provider.key)) != "OPENAI_API_KEY":
            self.key, self.address = key, Provider.address

    def quirks(self) -> set[Quirk]:
        unstreamed = "streaming" in self.model.model_fields_set and not self.model.streaming
        known: dict[Quirk, Any] = {
            "no stream": unstreamed or self.model.disable_streaming,
            "no stream_options": self.model.stream_usage is False,
        }
        declared = known_quirks(self._host, self._name)
        return super().quirks() | declared | {quirk for quirk, holds in known.items() if holds}

    def connected(self) -> BaseChatModel:
        from checkrein.models.connections import http_client
        from checkrein.models.endpoint import with_wire

        model, prefix = self.model, "" if self.blocking else "async_"
        own = model.http_client if self.blocking else model.http_async_client
        root = getattr(model, f"root_{prefix}client").with_options(
            max_retries=0,
            timeout=self.timeout + 1 if self.blocking else None,  # so an abandoned thread ends
            http_client=http_client(own, self.blocking),
        )
        _ = with_wire(model), root.responses  # their first use is slow, so do it now
        clients = {f"root_{prefix}client": root, f"{prefix}client": root.chat.completions}
        return _copy(model, **clients, stream_chunk_timeout=None, require_finish_signal=False)

    def origin(self, tools: Functions, quirks: Quirks) -> ReplyOrigin:
        responses = self.model.use_responses_api
        if responses is None and "no responses" not in quirks:
            responses = self.own_tools or "responses" in quirks
            responses = responses or self._ONLY_RESPONSES.match(self._name)
            responses = responses or (tools and self._TOOLS_NEED_RESPONSES.match(self._name))
        return ReplyOrigin("responses" if responses else "chat", self.server, self._name)

    def functions(self, functions: Functions, origin: ReplyOrigin, quirks: Quirks) -> list[Any]:
        enforced = self._official or origin.format == "responses"
        if "no strict" in quirks or not (enforced and self.profile.get("structured_output")):
            return super().functions(functions, origin, quirks)
        dialect = Dialect(RANGES)
        return [
            as_tool(dialects.strict_with_nulls(function, dialect) or conservative(function))
            for function in functions
        ]

    def prepared(
        self, model: Any, origin: ReplyOrigin, limit: int | None, quirks: Quirks
    ) -> tuple[BaseChatModel, dict[str, Any]]:
        from checkrein.models.endpoint import with_wire

        if origin.format == "chat":
            return with_wire(_copy(model, max_tokens=limit or model.max_tokens)), {}
        # OpenAI is asked to store nothing, as with Chat Completions. So the reasoning must come
        # back encrypted, to be sent with the next request.
        store = model.store or model.use_previous_response_id
        include = set(model.include or ())
        if self.profile.get("reasoning_output") or self._TOOLS_NEED_RESPONSES.match(self._name):
            include.add("reasoning.encrypted_content")
        most = max(16, limit) if limit else model.max_tokens  # OpenAI refuses a limit under 16
        changes = {"store": store, "include": sorted(include) or None, "max_tokens": most}
        return _copy(model, use_responses_api=True, **changes, require_finish_signal=True), {}

    def exchange(self, origin: ReplyOrigin) -> Exchange:
        return ResponsesExchange(self.model) if origin.format == "responses" else Exchange()


class Anthropic(Hosted):
    says_why_it_ended = True
    media = ("image", "pdf", "link")
    key, address = "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL"

    def __init__(self, model: Any, timeout: float) -> None:
        super().__init__(model, timeout)
        self.blocking |= model.client is not None
        self.no_calls = {"type": "none"}
        # A model with a thinking budget does not tie its thinking to the start of the request, and
        # it requires that thinking to be sent back.
        self._thinking_budget = (model.thinking or {}).get("budget_tokens")
        self.binds_thinking = not self._thinking_budget

    @property
    def endpoint(self) -> str | None:
        return self.model.anthropic_api_url or "https://api.anthropic.com"

    def response_id(self, reply: AIMessage, opening: bytes) -> str | None:
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            first = opening.partition(b"data:")[2].splitlines()[0]
            return str(json.loads(first)["message"]["id"])  # its client loses the id in a stream
        return super().response_id(reply, opening)

    def connected(self) -> BaseChatModel:
        from checkrein.models.connections import http_client

        model = self.model
        changes: dict[str, Any] = {
            "max_retries": 0,
            "stream_chunk_timeout": None,
            "stream_usage": True,
        }
        for name in ("client", "async_client"):
            if own := getattr(model, name):
                changes[name] = own.with_options(max_retries=0)
        field = "http_client" if self.blocking else "http_async_client"
        changes[field] = http_client(getattr(model, field), self.blocking, model.anthropic_proxy)
        if self.blocking:
            changes["default_request_timeout"] = self.timeout + 1  # so an abandoned thread ends
        return uncached_copy(model, **changes)  # type: ignore[no-any-return]

    def functions(self, functions: Functions, origin: ReplyOrigin, quirks: Quirks) -> list[Any]:
        enforced = self.profile.get("structured_output") and "no strict" not in quirks
        sent, used = [], Counter[str]()
        for function in functions:
            strict = enforced and dialects.strict(function, Dialect(frozenset({"default"})))
            if strict and (total := used + _complexity(strict["parameters"])) <= _MOST_STRICT:
                tool, used = strict, total
            else:
                tool = conservative(function)
            tool["input_schema"] = tool.pop("parameters")
            sent.append(tool)
        return sent

    def prepared(
        self, model: Any, origin: ReplyOrigin, limit: int | None, quirks: Quirks
    ) -> tuple[BaseChatModel, dict[str, Any]]:
        model, keywords = super().prepared(model, origin, limit, quirks)
        budget = self._thinking_budget
        if budget and ("no turns" in quirks or (limit and limit <= budget)):
            model = _copy(model, thinking=None)
        if "no cache_control" not in quirks and "cache_control" not in model.model_kwargs:
            keywords["cache_control"] = {"type": "ephemeral"}
        return model, keywords


class Gemini(Hosted):
    """Google's Gemini. Its SDK keeps connections for each event loop, so a fork needs no care."""

    says_why_it_ended = True
    limit_field = "max_output_tokens"
    media = ("image", "pdf", "audio", "video")  # its client would fetch a link in this process
    no_calls = "none"
    key = "GOOGLE_API_KEY"

    @property
    def endpoint(self) -> str | None:
        return given if isinstance(given := getattr(self.model, "base_url", None), str) else None

    def connected(self) -> BaseChatModel:
        from checkrein.models.gemini import reporting

        # While it thinks, it sends only summaries of its thoughts. Without them it would time out.
        thinks = self.model.include_thoughts is None and self.profile.get("reasoning_output")
        shown = {"include_thoughts": True} if thinks and self.model.thinking_budget != 0 else {}
        client = reporting(self.model.client)
        return _copy(self.model, client=client, max_retries=1, **shown)  # 1 means a single attempt

    def exchange(self, origin: ReplyOrigin) -> Exchange:
        from checkrein.models.gemini import GeminiExchange

        return GeminiExchange()

    def functions(self, functions: Functions, origin: ReplyOrigin, quirks: Quirks) -> list[Any]:
        dialect = Dialect(frozenset(), only_text_enums=True, one_object=True)
        sent = [conservative(function, dialect) for function in functions]
        for function in sent:
            for part in dialects.parts(function["parameters"]):
                for name in dialects.optional_names(part):
                    part["properties"][name]["default"] = None  # or its client makes it required
        return list(map(as_tool, sent))

    def choosing(self, choice: Any) -> dict[str, Any]:
        if not self.own_tools:
            return super().choosing(choice)
        # Its own tools need this flag beside functions, and a tool_choice would drop it.
        config: dict[str, Any] = {"include_server_side_tool_invocations": True}
        if choice == "none":
            config["function_calling_config"] = {"mode": "NONE"}
        return {"tool_config": config}


class Ollama(Hosted):
    says_why_it_ended = True
    limit_field = "num_predict"
    media = ("image",)
    address = "OLLAMA_HOST"

    @property
    def endpoint(self) -> str | None:
        return self.model.base_url or None

    def connected(self) -> BaseChatModel:
        from checkrein.models.connections import followed

        model = self.model
        if not from_langchain(type(model)):
            return super().connected()
        given = {name: getattr(model, name) for name in model.model_fields_set}
        given["async_client_kwargs"] = followed() | (model.async_client_kwargs or {})
        return type(model)(**given)  # type: ignore[no-any-return]

    def prepared(
        self, model: Any, origin: ReplyOrigin, limit: int | None, quirks: Quirks
    ) -> tuple[BaseChatModel, dict[str, Any]]:
        return _copy(model, num_predict=limit or model.num_predict), {}


_BY_PACKAGE = {
    "langchain_openai": OpenAI,
    "langchain_anthropic": Anthropic,
    "langchain_google_genai": Gemini,
    "langchain_ollama": Ollama,
}


def provider_of(model: BaseChatModel) -> type[Provider]:
    packages = integrations(model)
    known = (_BY_PACKAGE[package] for package in packages if package in _BY_PACKAGE)
    return next(known, Hosted if packages else Provider)


def type_name(model: BaseChatModel) -> str:
    """What the integration calls itself, such as "anthropic-chat"."""
    return str(model.asdict()["_type"])


def _is_own_machine(url: str | None) -> bool:
    try:
        host = urlsplit(url or "").hostname or ""
        if host.rpartition(".")[2] == "localhost" or host == "host.docker.internal":
            return True
        return ip_address(host).is_loopback or ip_address(host).is_unspecified
    except ValueError:
        return False


def _complexity(schema: dict[str, Any]) -> Counter[str]:
    parts = list(dialects.parts(schema))
    optional = sum(len(dialects.optional_names(part)) for part in parts)
    return Counter(tools=1, optional=optional, unions=sum("anyOf" in part for part in parts))


def _copy(model: Any, **changes: Any) -> BaseChatModel:
    return model.model_copy(update=changes)  # type: ignore[no-any-return]
