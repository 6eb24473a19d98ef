"""An agent's model and its fallbacks: asking them in order, and pricing their replies."""

import math
from asyncio import sleep
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage

from checkrein.errors import UsageError
from checkrein.models.attachments import unreadable
from checkrein.models.client import Client
from checkrein.models.names import default_window
from checkrein.models.prices import Bill, ListPrice, Price
from checkrein.models.request import USUAL_REPLY_LIMIT, Answered, Listener, ModelFailure, Request
from checkrein.runtime.media import Attachment
from checkrein.runtime.timing import Deadline, backoff
from checkrein.state.budget import Usage

ATTEMPTS = 3  # for each model
_PATIENCE = 5.0  # the longest wait, in seconds, to retry a model that has a fallback


class FallbackChain:
    """Asks the first model, then each fallback. `timeout` is the longest silence allowed."""

    def __init__(
        self,
        specs: Sequence[str | BaseChatModel],
        *,
        timeout: float,
        prices: Mapping[str, Price],
        provider_tools: Sequence[dict[str, Any]] = (),
    ) -> None:
        if isinstance(provider_tools, dict) or not all(isinstance(t, dict) for t in provider_tools):
            raise UsageError('provider_tools is a list of dicts, like [{"type": "web_search"}].')
        self._clients = [Client(spec, timeout) for spec in specs]
        self.described = [client.described for client in self._clients]
        self.window = min(default_window(client.model) for client in self._clients)
        self._given_prices = prices
        first = self._clients[0].provider
        for client in self._clients:
            same = (type(client.provider), client.provider.server) == (type(first), first.server)
            if same and client.native:  # another provider would refuse these tools
                client.provider.own_tools = list(provider_tools)

    def load(self) -> None:
        """Do the slow, blocking preparation. The embedded model may take minutes to download."""
        if load := getattr(self._clients[0].model, "load", None):
            load()
        self._clients[0].connect()
        _ = self._prices

    @cached_property
    def _prices(self) -> dict[str, Price | ListPrice]:
        """The known prices, by model name. If two models have one name, the first counts."""
        known: dict[str, Price | ListPrice] = {}
        for client in self._clients:
            if price := self._given_prices.get(client.name) or client.provider.price(client.name):
                known.setdefault(client.name, price)
        return known

    @cached_property
    def caches_prefix(self) -> bool:
        """Whether changing the start of a request would lose a paid cache or stored reasoning."""
        paid = {name for name, price in self._prices.items() if price.of(1, 0)}
        return any(
            client.native and (client.provider.binds_thinking or client.name in paid)
            for client in self._clients
        )

    async def ask(
        self,
        request: Request,
        deadline: Deadline,
        on_text: Listener | None = None,
        on_retry: Listener | None = None,
    ) -> Answered:
        """Implements `ModelBackend.ask`, with retries and then the fallbacks."""
        causes: list[str] = []
        oversized = False  # if so, and no fallback replies, a smaller request may still pass
        for client in self._clients:
            last = client is self._clients[-1]
            for attempt in range(1, ATTEMPTS + 1):
                outcome = await client.attempt(request, deadline, on_text)
                if isinstance(outcome, AIMessage):
                    client.notice_truncation(request, outcome)
                    return Answered(outcome, client.name)
                cause = f"{client.name}: {outcome.message}"
                if outcome.kind == "overflow" or outcome.kind == "filtered":
                    raise ModelFailure(outcome.kind, cause)
                oversized |= outcome.kind == "oversized"
                wait = backoff(attempt, outcome.wait)
                if outcome.kind == "transient" and outcome.wait and wait >= deadline.left():
                    cause += f" It asks for a wait of {outcome.wait:.0f} s (Retry-After), "
                    cause += "longer than the time left. Try again later."
                again = outcome.kind == "transient" and attempt < ATTEMPTS
                again = again and wait < deadline.left() and (last or wait <= _PATIENCE)
                if on_retry and (again or not last):
                    on_retry(cause)
                if not again:
                    causes.append(cause + (f" Tried {attempt} times." if attempt > 1 else ""))
                    break
                await sleep(wait)
        raise ModelFailure("overflow" if oversized else "failed", " ".join(causes))

    @property
    def priced(self) -> bool:
        """Whether the first model's price is known."""
        return self._clients[0].name in self._prices

    @property
    def longest_reply(self) -> int:
        """The most tokens that a reply can have, if its request sets a limit."""
        return max(client.reply_limit or USUAL_REPLY_LIMIT for client in self._clients)

    def check_reads(self, files: Sequence[Attachment]) -> None:
        if why := unreadable(self._clients[0].name, self._clients[0].reads, files):
            raise UsageError(why)

    def require_prices(self, by: str = "The budget") -> None:
        for client in self._clients:
            if (name := client.name) not in self._prices:
                raise UsageError(
                    f"{by} caps cost, but the price of {name!r} is not known. Pass "
                    f"prices={{{name!r}: Price(input=..., output=...)}}, "
                    "in dollars per million tokens."
                )

    def most_cost(self, prompt_tokens: int, reply_tokens: int) -> float:
        """The cost of such a request on the most expensive model."""
        return max((p.of(prompt_tokens, reply_tokens) for p in self._prices.values()), default=0.0)

    def affordable(self, prompt_tokens: int, dollars: float) -> float:
        """The reply tokens that `dollars` buy, after a prompt that is already paid for."""
        rates = [
            (price.of(prompt_tokens, 1000) - price.of(prompt_tokens, 0)) / 1000
            for price in self._prices.values()
        ]
        return min((dollars / rate for rate in rates if rate), default=math.inf)

    def used(self, answered: Answered, estimated_prompt: int) -> Usage:
        """The usage that the provider reports, or an estimate if it reports none."""
        bill = Bill.of(answered.message, estimated_prompt, answered.model)
        names = [client.name for client in self._clients]  # a replay may name another model
        price = self._prices.get(answered.model if answered.model in names else names[0])
        return Usage(
            steps=1,
            input_tokens=bill.input_tokens,
            output_tokens=bill.output_tokens,
            cost=price.cost(bill) if price else 0.0,
            cached_tokens=bill.cache_read_tokens,
            reasoning_tokens=bill.output_reasoning_tokens,
        )
