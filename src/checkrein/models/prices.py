"""What a model's tokens cost."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from langchain_core.messages import AIMessage

from checkrein.models.reading.endings import provider_calls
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
    web_searches: int = 0

    @classmethod
    def of(cls, reply: AIMessage, estimated_prompt: int) -> "Bill":
        usage: Mapping[str, Any] = reply.usage_metadata or {}
        sent = _count(usage, "input_tokens") or estimated_prompt
        written = _count(usage, "output_tokens") or estimate_tokens("".join(sent_texts(reply)))
        details = usage.get("input_token_details") or {}
        read = min(sent, _count(details, "cache_read"))
        stored = min(sent - read, _count(details, "cache_creation", "_input_tokens"))
        for_an_hour = min(stored, _count(details, "1h_input_tokens"))
        reasoning = min(written, _count(usage.get("output_token_details") or {}, "reasoning"))
        searches = provider_calls(reply).count("web_search")
        return cls(sent, written, read, stored, for_an_hour, reasoning, searches)


def _count(counts: Mapping[str, Any], *endings: str) -> int:
    """Add the counts whose names end like this. LangChain puts a tier or a lifetime in front."""
    found = (value for key, value in counts.items() if key.endswith(endings))
    return sum(value for value in found if isinstance(value, int) and 0 < value < _MOST)


@dataclass(frozen=True)
class Price:
    """A model's price, in US dollars per million tokens.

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

        usage = genai_prices.Usage(**{name: count for name, count in vars(bill).items() if count})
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
