"""Keeps each request to the model within its principal's spend caps."""

import asyncio
import logging
import math
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from zoneinfo import ZoneInfo

from checkrein.errors import CheckreinError, UsageError
from checkrein.models.fallbacks import FallbackChain
from checkrein.models.request import LEAST_REPLY, USUAL_REPLY_LIMIT, Request
from checkrein.runtime.timing import Deadline
from checkrein.runtime.tokens import estimate_tokens
from checkrein.state.budget import Budget, Stop, Stopped, Usage, exhausted
from checkrein.state.caps import SpendCap, SpendCounter, Spending, stop_at_cap
from checkrein.state.database import Database
from checkrein.state.lease import Lease
from checkrein.state.principal import Principal
from checkrein.state.store import TaskStore

_SHARE = 0.1  # the share of a cap's remainder that a long reply may reserve
_POLL = 0.1

log = logging.getLogger("checkrein")


def checked_caps(caps: object, prices: FallbackChain) -> Sequence[SpendCap]:
    if not isinstance(caps, list | tuple) or not all(isinstance(c, SpendCap) for c in caps):
        raise UsageError(
            f"caps is a list of SpendCap, or a function of the principal that gives one, "
            f"not {caps!r}."
        )
    if any(cap.unit == "cost" for cap in caps):
        prices.require_prices("A SpendCap")
    return caps


@dataclass
class Hold:
    """What one request reserves under the caps. The sender notes here what was really used."""

    request: Request
    prompt: int  # its tokens, by our estimate
    sent: bool = False  # if so, the provider may charge for it, even with no reply
    shown: list[str] = field(default_factory=list)
    used: Usage | None = None


@dataclass(frozen=True)
class SpendLimiter:
    caps: Callable[[Deadline], Awaitable[object]]
    principal: Principal
    prices: FallbackChain
    database: Database
    timezone: str | None

    async def spending(self) -> list[Spending]:
        counters = await self._counters(Deadline.after(Budget().seconds))
        return [await self.database.threads.run(counter.read) for counter in counters]

    @asynccontextmanager
    async def held(
        self, request: Request, prompt: int, store: TaskStore, budget: Budget
    ) -> AsyncIterator[Hold]:
        """Reserve the prompt and the longest allowed reply while the request is under way."""
        hold = Hold(request, prompt)
        if not (counters := await self._binding(store)):
            yield hold
            return
        lease = await store.run(Lease(self.database).take)
        try:
            while not await store.run(self._take, counters, hold, lease.holder):
                if store.deadline.left() <= 0:
                    raise exhausted(budget, "seconds")
                await asyncio.sleep(_POLL * random.uniform(0.5, 1.5))
            yield hold
        finally:
            await self.database.threads.run(self._end, counters, hold, lease)

    async def _counters(self, deadline: Deadline) -> list[SpendCounter]:
        zone = ZoneInfo(self.timezone) if self.timezone else None
        caps = checked_caps(await self.caps(deadline), self.prices)
        return [SpendCounter(self.database, cap, self.principal, zone) for cap in caps]

    async def _binding(self, store: TaskStore) -> list[SpendCounter]:
        """The lowest cap of each counter. If the caps cannot be found, the task stops."""
        try:
            counters = await self._counters(store.deadline)
        except Exception as error:
            log.exception("The caps of thread %r could not be found.", store.thread)
            why = (
                error if isinstance(error, CheckreinError) else f"It raised {type(error).__name__}."
            )
            raise Stopped(Stop.spend_cap, f"The caps function failed. {why}") from None
        return [*{t.name: t for t in sorted(counters, key=lambda t: -t.cap.limit)}.values()]

    def _take(self, counters: Sequence[SpendCounter], hold: Hold, name: str) -> bool:
        """Reserve under all caps or under none, so that two requests cannot block each other."""
        longest = min(hold.request.max_tokens or math.inf, self.prices.longest_reply)
        for counter in counters:
            if not (longest := self._take_one(counter, hold.prompt, longest, name)):
                self._settle(counters, name, Usage())
                self._stop_if_spent(counters, hold.prompt)
                return False
        hold.request = replace(hold.request, max_tokens=int(longest))
        return True

    def _take_one(self, counter: SpendCounter, prompt: int, longest: float, name: str) -> int:
        """Reserve under one cap, and return the tokens that the reply may have, or 0.

        The reply gets less than usual only if there is no other reservation to wait for.
        """
        usual = min(longest, USUAL_REPLY_LIMIT)

        def wanted(left: float, alone: bool) -> tuple[float | None, int]:
            fits = self._fits(counter.cap, prompt, left)
            reply = int(min(longest, fits, max(usual, _SHARE * fits)))
            if reply < usual and not (alone and reply >= LEAST_REPLY):
                return None, 0
            return self._amount(counter.cap, prompt, reply), reply

        return counter.hold(name, wanted)

    def _stop_if_spent(self, counters: Sequence[SpendCounter], prompt: int) -> None:
        found = [counter.read() for counter in counters]
        if spent := [s for s in found if self._fits(s.cap, prompt, s.left) < LEAST_REPLY]:
            raise stop_at_cap(max(spent, key=lambda each: each.resets))

    def _fits(self, cap: SpendCap, prompt: int, left: float) -> float:
        """How many reply tokens `left` pays for, after the prompt."""
        if (left := left - self._amount(cap, prompt, 0)) < 0:
            return 0
        return left if cap.unit == "tokens" else self.prices.affordable(prompt, left)

    def _amount(self, cap: SpendCap, prompt: int, reply: int) -> float:
        return prompt + reply if cap.unit == "tokens" else self.prices.most_cost(prompt, reply)

    def _end(self, counters: Sequence[SpendCounter], hold: Hold, lease: Lease) -> None:
        used = hold.used or Usage()
        if hold.sent and not hold.used:
            shown = estimate_tokens("".join(hold.shown))
            cost = self.prices.most_cost(hold.prompt, shown)
            used = Usage(input_tokens=hold.prompt, output_tokens=shown, cost=cost)
        try:
            self._settle(counters, lease.holder, used)
        finally:
            lease.release()

    def _settle(self, counters: Sequence[SpendCounter], name: str, used: Usage) -> None:
        for counter in counters:
            counter.settle(name, getattr(used, counter.cap.unit))
