"""The limits that a user can declare for tools and the services behind them."""

from dataclasses import KW_ONLY, dataclass

from checkrein.runtime.settings import COUNT, NONE, PERIOD, SECONDS, TEXT, check_settings


@dataclass(frozen=True, kw_only=True)
class Limit:
    """At most `concurrency` attempts at once, and at most `rate` started in any `per` seconds.

    A tool that has timed out keeps its place until it really ends. A tool that waits for another
    agent lends its place to that agent's tools. A thread that it starts must copy its context
    variables.
    """

    concurrency: int | None = None
    rate: int | None = None
    per: float = 1.0

    def __post_init__(self) -> None:
        cap = COUNT | NONE
        check_settings(type(self).__name__, vars(self), concurrency=cap, rate=cap, per=PERIOD)


@dataclass(frozen=True)
class Service(Limit):
    """A system that several tools call, with a shared `Limit` and a circuit breaker.

    After `failures` attempts in a row end in `timeout` or `unavailable`, its tools fail with
    `circuit_open` for `recovery` seconds. Then one attempt tests it.
    """

    name: str
    _: KW_ONLY
    failures: int = 5
    recovery: float = 30.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_settings("Service", vars(self), name=TEXT, failures=COUNT, recovery=SECONDS)
