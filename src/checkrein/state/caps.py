"""Spend caps: what a principal or a tenant may spend in a period, over all tasks and processes.

Each cap has one counter. A request adds the most that it can cost before it is sent, as a hold,
and takes back the unused part afterwards. So whatever is never taken back stays spent.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta
from decimal import Decimal
from typing import Literal, TypeVar
from zoneinfo import ZoneInfo

from checkrein.errors import UsageError
from checkrein.runtime.digests import digest
from checkrein.runtime.settings import Kind
from checkrein.state import counters
from checkrein.state.budget import Stop, Stopped
from checkrein.state.database import Database
from checkrein.state.lease import living
from checkrein.state.principal import Principal, tenant_key

T = TypeVar("T")

_SETTLED = "settled"  # the item for requests that have ended; each other is named for a lease
_LONGEST = 10**9  # seconds of a period
Period = Literal["hour", "day", "month"] | float
PERIODS = Kind(
    f'"hour", "day", "month" or a number of seconds from 1 to {_LONGEST:,}',
    lambda v: v in ("hour", "day", "month") or (_is_number(v) and 1 <= v <= _LONGEST),
)


@dataclass(frozen=True, kw_only=True)
class SpendCap:
    """The most that each principal or tenant may spend on the model in a period.

    Caps with the same unit, `per` and `period` share one total, also across agents. Spending is
    counted only while such a cap is set.

    A request reserves its prompt and the limit of its reply. That limit is a tenth of what is left,
    or 8,000 tokens if that is more. A failed request counts nothing. A cancelled one counts its
    prompt and what was streamed. If its process dies, the whole reservation counts.

    A cap can be passed if a prompt is larger than estimated, or by a provider's fees for its own
    tools. If a `caps` function fails, the task stops with `spend_cap`.

    Attributes:
        cost: The cap in US dollars.
        tokens: The cap in input and output tokens. Give either this or `cost`.
        per: `"principal"` or `"tenant"`. Principals with no tenant count as one tenant.
        period: `"hour"`, `"day"` or `"month"` in `ContextPolicy.timezone`, or a number of seconds.
    """

    cost: float | None = None
    tokens: int | None = None
    per: Literal["principal", "tenant"] = "principal"
    period: Period = "day"

    def __post_init__(self) -> None:
        if (self.cost is None) == (self.tokens is None):
            raise UsageError("A SpendCap has either cost or tokens. For both, give two caps.")
        if not _is_number(limit := getattr(self, self.unit)) or not limit >= 0:
            raise UsageError(f"SpendCap.{self.unit} is a number of 0 or more, not {limit!r}.")
        if self.per not in ("principal", "tenant"):
            raise UsageError(f'SpendCap.per is "principal" or "tenant", not {self.per!r}.')
        if not PERIODS.fits(self.period):
            raise UsageError(f"SpendCap.period is {PERIODS.wanted}, not {self.period!r}.")

    @property
    def unit(self) -> Literal["cost", "tokens"]:
        return "tokens" if self.cost is None else "cost"

    @property
    def limit(self) -> float:
        return float(getattr(self, self.unit))


Caps = (
    Sequence[SpendCap] | Callable[[Principal], Sequence[SpendCap] | Awaitable[Sequence[SpendCap]]]
)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


@dataclass(frozen=True)
class Spending:
    """A cap's present period, in the cap's own unit. Requests that are under way are left out."""

    cap: SpendCap
    spent: float
    resets: datetime

    @property
    def left(self) -> float:
        return max(0.0, self.cap.limit - self.spent)


def period_end(period: str | float, now: float, zone: ZoneInfo | None) -> float:
    if not isinstance(period, str):
        return (now // period + 1) * period
    moment = datetime.fromtimestamp(now, zone)
    if period == "hour":
        return moment.replace(minute=0, second=0, microsecond=0).timestamp() + 3600
    day = moment.date() + timedelta(days=1)
    if period == "month":
        day = (moment.date().replace(day=1) + timedelta(days=31)).replace(day=1)
    return datetime.combine(day, time(), zone).timestamp()


@dataclass(frozen=True)
class SpendCounter:
    """What one principal or tenant has spent under a cap."""

    database: Database
    cap: SpendCap
    principal: Principal
    zone: ZoneInfo | None

    @property
    def name(self) -> str:
        """The counter's name. It leaves the limit out, so spending counts on if that changes."""
        cap, who = self.cap, self.principal
        whose = who.key if cap.per == "principal" else tenant_key(who.tenant)
        period = cap.period if isinstance(cap.period, str) else float(cap.period)
        return f"spent:{cap.unit}:{period}:{cap.per}:{digest(whose)}"

    def hold(self, holder: str, wanted: Callable[[float, bool], tuple[float | None, T]]) -> T:
        """Reserve an amount for a request, and return the verdict of `wanted`.

        `wanted` is told what is left, and whether no living process holds anything. It gives
        the amount to hold, or None, and a verdict.
        """
        with counters.locked(self.database, self.name) as counter:
            total = float(sum(item.amount for item in counter.items.values()))
            alone = not living(self.database, [*counter.items])
            amount, verdict = wanted(self.cap.limit - total, alone)
            if amount is not None:
                counter.put(holder, amount, self._ends(counter))
        return verdict

    def settle(self, holder: str, used: float) -> None:
        """Replace a hold by what was used. A request counts in the period in which it was sent."""
        with counters.locked(self.database, self.name) as counter:
            if held := counter.items.get(holder):
                counter.remove(holder)
                counter.put(_SETTLED, counter.amount(_SETTLED) + Decimal(str(used)), held.expires)

    def read(self) -> Spending:
        with counters.locked(self.database, self.name) as counter:
            under_way = living(self.database, [*counter.items])
        spent = sum(item.amount for name, item in counter.items.items() if name not in under_way)
        resets = datetime.fromtimestamp(self._ends(counter), UTC).astimezone(self.zone)
        return Spending(self.cap, round(float(spent), 12), resets)

    def _ends(self, counter: counters.Counter) -> float:
        begun = next((item.expires for item in counter.items.values()), None)
        return begun or period_end(self.cap.period, counter.now, self.zone)


def stop_at_cap(spending: Spending) -> Stopped:
    cap = spending.cap
    period = cap.period if isinstance(cap.period, str) else f"{cap.period:g} seconds"
    limit = f"${cap.limit:g}" if cap.unit == "cost" else f"{cap.limit:.0f} tokens"
    return Stopped(
        Stop.spend_cap,
        f"The {cap.per}'s spend cap of {limit} per {period} has too little left for the next "
        f"request. It resets at {spending.resets.isoformat(' ', 'seconds')}.",
    )
