"""`Quota`: a limit on what a tool's writes may add up to."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from decimal import Decimal
from typing import Any, Literal

from checkrein.runtime.schemas import alternatives
from checkrein.runtime.settings import NAMES, NONE, TEXT, Kind, check_settings, function_of
from checkrein.state.caps import PERIODS, Period
from checkrein.state.principal import Principal, as_names

Number = int | float | Decimal
AMOUNT = Kind(
    "a number of 0 or more",
    lambda v: isinstance(v, Number) and not isinstance(v, bool) and v == v and v >= 0,
)


def _one_of(*values: str) -> Kind:
    return Kind(" or ".join(f'"{each}"' for each in values), lambda value: value in values)


@dataclass(frozen=True)
class Quota:
    """The most that writes may add up to, over all tasks and processes of a storage.

    Writes count from the moment when they start. One that is certainly not done gives its share
    back, and one that is undone does not. Tools that name one quota share it.

    Amounts are exact decimals below 10**30, rounded up to 30 places. A total goes by its name,
    period and scope, so a change of `most` keeps what was used. An `Agent` counts days in the
    `timezone` of its `ContextPolicy`.

    Attributes:
        name: What the model, the approver and `quotas` call it.
        most: The limit, or a function of the principal that returns it. It may be async.
        of: The numeric argument that is added up. A negative value counts as 0. Without `of`,
            each write counts as 1.
        per: Each `"task"`, `"thread"`, `"principal"` or `"tenant"` has a total of its own.
        by: So has each value of these arguments, such as an order's id.
        period: `"hour"`, `"day"`, `"month"` or a number of seconds. By default it never resets.
        over: Whether to `"refuse"` a write that would pass the limit, or to `"ask"` a person.
    """

    name: str
    _: KW_ONLY
    most: Number | Callable[[Principal], Number | Awaitable[Number]]
    of: str | None = None
    per: Literal["task", "thread", "principal", "tenant"] = "tenant"
    by: Collection[str] = ()
    period: Period | None = None
    over: Literal["refuse", "ask"] = "refuse"

    def __post_init__(self) -> None:
        check_settings(
            f"Quota {self.name!r}",
            vars(self),
            name=TEXT,
            most=AMOUNT | function_of("principal"),
            of=TEXT | NONE,
            per=_one_of("task", "thread", "principal", "tenant"),
            by=NAMES,
            period=PERIODS | NONE,
            over=_one_of("refuse", "ask"),
        )
        object.__setattr__(self, "by", tuple(sorted(as_names(self.by))))

    @property
    def total(self) -> tuple[object, ...]:
        """What two declarations must agree on in order to share one total."""
        return self.per, self.period, len(self.by), self.of is None


def schemas_at(schema: Mapping[str, Any], path: Sequence[str]) -> list[Mapping[str, Any]]:
    """Return each alternative that a tool's schema allows for the value at this path."""
    found = [schema]
    for name in path:
        fields = (each.get("properties", {}).get(name) for each in found)
        found = [
            plain for each in fields if each is not None for plain in alternatives(each, schema)
        ]
    return found


def argument_problem(schema: Mapping[str, Any], path: str, *, numeric: bool = False) -> str | None:
    """Return why the argument `a`, or its key `a.b`, cannot be counted or compared."""
    found = schemas_at(schema, path.split("."))
    types = {each.get("type") for each in found} - {"null"}
    if not found:
        return f"{path!r} is none of its arguments ({', '.join(schema.get('properties', {}))})"
    if numeric and not types & {"number", "integer"}:
        return f"{path!r} is not a number"
    # The same things in another grouping would look like a different value.
    return f"{path!r} is a list, and not one value" if "array" in types else None
