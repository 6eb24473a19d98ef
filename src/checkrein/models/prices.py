"""What a model's tokens cost."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from langchain_core.messages import AIMessage

from checkrein.models.reading.endings import blocks_of, grounding_of, provider_calls
from checkrein.models.turns import sent_texts
from checkrein.runtime.tokens import estimate_tokens

_MOST = 10**9  # a count above this is a server's mistake


@dataclass(frozen=True)
class Bill:
    """What one reply used. The fields have the names that genai-prices expects."""

    input_tokens: int
    output_tokens: int
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cache_write_1h_tokens: int = 0
    output_reasoning_tokens: int = 0
    input_audio_tokens: int = 0
    cache_audio_read_tokens: int = 0
    output_audio_tokens: int = 0
    output_image_tokens: int = 0
    web_searches: int = 0
    storage_searches: int = 0

    @classmethod
    def of(cls, reply: AIMessage, estimated_prompt: int, model: str) -> "Bill":
        usage: Mapping[str, Any] = reply.usage_metadata or {}
        sent = _count(usage, "input_tokens") or estimated_prompt
        written = _count(usage, "output_tokens") or estimate_tokens("".join(sent_texts(reply)))
        if _count(usage, "input_tokens"):  # some providers count reasoning only in the total
            written = max(written, _count(usage, "total_tokens") - sent)
        details = usage.get("input_token_details") or {}
        read = min(sent, _count(details, "cache_read"))
        stored = min(sent - read, _count(details, "cache_creation", "_input_tokens"))
        for_an_hour = min(stored, _count(details, "1h_input_tokens"))
        cached_audio = min(read, _count(details, "cached_sound"))
        new_audio = min(sent - read - stored, max(0, _count(details, "audio") - cached_audio))
        details = usage.get("output_token_details") or {}
        reasoning = min(written, _count(details, "reasoning"))
        audio = min(written - reasoning, _count(details, "audio"))
        return cls(
            *(sent, written, read, stored, for_an_hour, reasoning),
            input_audio_tokens=cached_audio + new_audio,
            cache_audio_read_tokens=cached_audio,
            output_audio_tokens=audio,
            output_image_tokens=min(written - reasoning - audio, _count(details, "image")),
            web_searches=_web_searches(reply, model),
            storage_searches=[b.get("type") for b in blocks_of(reply)].count("file_search_call"),
        )


def _web_searches(reply: AIMessage, model: str) -> int:
    """Count the billed searches. Gemini 2 bills one for a reply, and Gemini 3 each query."""
    if queries := set(filter(None, grounding_of(reply).get("web_search_queries") or ())):
        return 1 if re.search(r"gemini-[12]\b", model) else len(queries)
    names = provider_calls(reply)
    return names.count("web_search") + names.count("google_search_web")


def _count(counts: Mapping[str, Any], *endings: str) -> int:
    """Add the counts whose names end like this. LangChain puts a tier or a lifetime in front."""
    found = (value for key, value in counts.items() if key.endswith(endings))
    return sum(value for value in found if isinstance(value, int) and 0 < value < _MOST)


@dataclass(frozen=True)
class Price:
    """A model's price, in US dollars per million tokens.

    A model with open weights on your own machine is free. Service tiers and the costs of your tools
    are not counted.

    Attributes:
        cached: The price of input that the provider reads from its cache. By default, `input`.
    """

    input: float
    output: float
    cached: float | None = None

    def of(self, input_tokens: int, output_tokens: int) -> float:
        return (input_tokens * self.input + output_tokens * self.output) / 1e6

    def cost(self, bill: Bill) -> float:
        saved = 0.0 if self.cached is None else bill.cache_read_tokens * (self.input - self.cached)
        return self.of(bill.input_tokens, bill.output_tokens) - saved / 1e6


@dataclass(frozen=True)
class ListPrice:
    """The rates in genai-prices, which vary with caching and with the length of the prompt."""

    name: str
    address: str | None = None
    provider: str | None = None

    def of(self, input_tokens: int, output_tokens: int) -> float:
        """The highest possible cost, which is when the whole prompt is written to the cache."""
        return self.cost(Bill(input_tokens, output_tokens, cache_write_tokens=input_tokens))

    def cost(self, bill: Bill) -> float:
        import genai_prices  # slow to import, and its table is bundled: nothing is fetched

        counts = {name: count for name, count in vars(bill).items() if count}
        if bill.input_audio_tokens:  # it must be told how much of the sound was cached, even none
            counts |= {"cache_audio_read_tokens": bill.cache_audio_read_tokens}
            counts |= {"cache_audio_write_tokens": 0}
        usage = genai_prices.Usage(**counts)
        seller: dict[str, Any] = {"provider_id": self.provider, "provider_api_url": self.address}
        return float(genai_prices.calc_price(usage, self.name, **seller).total_price)


@lru_cache(maxsize=64)
def list_price(name: str, address: str | None, provider: str | None) -> ListPrice | None:
    """The list price of the provider that serves the model, or else of the model's maker."""
    name = name.removeprefix("models/")  # Gemini's names may have this prefix
    served = [ListPrice(name, address=address)] if address else []
    for price in (*served, ListPrice(name, provider=provider), ListPrice(name)):
        with suppress(LookupError):
            price.of(1, 1)
            return price
    return None
