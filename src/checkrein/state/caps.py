"""Spend caps: what a principal or a tenant may spend in a period, over all tasks and processes.

A tally is one gauge. A request adds the most that it can cost before it is sent, as a hold, and
takes back the unused part afterwards. So whatever is never taken back stays spent.
"""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta
from typing import Any, Literal, TypeVar
from zoneinfo import ZoneInfo

from checkrein.errors import UsageError
from checkrein.runtime.digests import digest
from checkrein.state import gauges
from checkrein.state.budget import Stop, Stopped
from checkrein.state.database import Database
from checkrein.state.principal import Principal, tenant_key

T = TypeVar("T")

HOLD = "hold:"  # starts the name of a hold, and of its lease
_CALENDAR = ("hour", "day", "month")
_LONGEST = 10**9  # seconds of a period


@dataclass(frozen=True, kw_only=True)
class SpendCap:
    """The most that each principal or tenant may spend on the model in a period.

    Caps with the same unit, `per` and `period` share one total, also across agents. Spending is
    counted only while such a cap is set.

    A request reserves its prompt and the limit of its reply. That limit is a tenth of what is left,
    or 8,000 tokens if that is more. A failed request counts nothing. A cancelled one counts its
    prompt and what was streamed. If its process dies, the whole reservation counts.

    Attributes:
        cost: The cap in US dollars.
        tokens: The cap in input and output tokens. Give either this or `cost`.
        per: `"principal"` or `"tenant"`. Principals with no tenant count as one tenant.
        period: `"hour"`, `"day"` or `"month"` in `ContextPolicy.timezone`, or a number of seconds.
    """

    cost: float | None = None
    tokens: int | None = None
    per: Literal["principal", "tenant"] = "principal"
    period: Literal["hour", "day", "month"] | float = "day"

    def __post_init__(self) -> None:
        if (self.cost is None) == (self.tokens is None):
            raise UsageError("A SpendCap has either cost or tokens. For both, give two caps.")
        if not _is_number(limit := getattr(self, self.unit)) or not limit >= 0:
            raise UsageError(f"SpendCap.{self.unit} is a number of 0 or more, not {limit!r}.")
        if self.per not in ("principal", "tenant"):
            raise UsageError(f'SpendCap.per is "principal" or "tenant", not {self.per!r}.')
        period: Any = self.period
        if period not in _CALENDAR and not (_is_number(period) and 1 <= period <= _LONGEST):
            raise UsageError(
                f'SpendCap.period is "hour", "day", "month" or a number of seconds from 1 to '
                f"{_LONGEST:,}, not {period!r}."
            )

    @property
    def unit(self) -> Literal["cost", "tokens"]:
        return "tokens" if self.cost is None else "cost"

    @property
    def limit(self) -> float:
        return float(getattr(self, self.unit))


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
class Count:
    """A tally's value. Each hold is named after a lease that its process keeps alive."""

    ends: float
    total: float  # the holds included
    holds: dict[str, float]


@dataclass(frozen=True)
class SpendCounter:
    """What one principal or tenant has spent under a cap."""

    database: Database
    cap: SpendCap
    principal: Principal
    zone: ZoneInfo | None

    @property
    def name(self) -> str:
        """It leaves the limit out, so that what was spent still counts when a cap is changed."""
        cap, who = self.cap, self.principal
        whose = who.key if cap.per == "principal" else tenant_key(who.tenant)
        period = cap.period if isinstance(cap.period, str) else float(cap.period)
        return f"spent:{cap.unit}:{period}:{cap.per}:{digest(whose)}"

    def hold(self, name: str, wanted: Callable[[float, bool], tuple[float | None, T]]) -> T:
        """`wanted` is told what is left, and whether no living process holds anything. It gives
        the amount to hold, or None, and a verdict."""
        dead = self._dead()

        def decide(stored: Any, now: float) -> tuple[Any, T]:
            count = self._count(stored, now)
            amount, verdict = wanted(self.cap.limit - count.total, count.holds.keys() <= dead)
            if amount is None:
                return stored, verdict
            holds = count.holds | {name: amount}
            return vars(Count(count.ends, count.total + amount, holds)), verdict

        return gauges.change(self.database, self.name, decide)

    def settle(self, name: str, used: float) -> None:
        """A request belongs to the period in which it was sent, so a later one ignores it."""

        def decide(stored: Any, now: float) -> tuple[Any, None]:
            count = self._count(stored, now)
            if name not in (holds := dict(count.holds)):
                return stored, None
            total = round(count.total - holds.pop(name) + used, 12)
            return vars(Count(count.ends, total, holds)), None

        gauges.change(self.database, self.name, decide)

    def read(self) -> Spending:
        dead, count = self._dead(), self._read()
        held = sum(amount for name, amount in count.holds.items() if name not in dead)
        resets = datetime.fromtimestamp(count.ends, UTC).astimezone(self.zone)
        return Spending(self.cap, round(count.total - held, 12), resets)

    def _dead(self) -> set[str]:
        """Ask this before reading the count: a hold that is settled also loses its lease."""
        if not (names := self._read().holds.keys()):
            return set()
        query = f"SELECT name FROM rein_leases WHERE name LIKE '{HOLD}%' AND expires >= {{now}}"
        return names - {name for (name,) in self.database.rows(query)}

    def _read(self) -> Count:
        return gauges.change(
            self.database, self.name, lambda old, now: (old, self._count(old, now))
        )

    def _count(self, stored: Any, now: float) -> Count:
        if stored and now < stored["ends"]:
            return Count(**stored)
        return Count(period_end(self.cap.period, now, self.zone), 0.0, {})


def reached(spending: Spending) -> Stopped:
    cap = spending.cap
    period = cap.period if isinstance(cap.period, str) else f"{cap.period:g} seconds"
    limit = f"${cap.limit:g}" if cap.unit == "cost" else f"{cap.limit:.0f} tokens"
    return Stopped(
        Stop.spend_cap,
        f"The {cap.per}'s spend cap of {limit} per {period} has too little left for the next "
        f"request. It resets at {spending.resets.isoformat(' ', 'seconds')}.",
    )
