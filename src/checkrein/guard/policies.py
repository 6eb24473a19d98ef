"""The limits that look at more than one call: quotas, and `once_per`.

The gates check them, so that the model and the approver hear early. The transaction that claims a
write checks them again, and only that one binds.
"""

import unicodedata
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import ROUND_UP, Decimal, InvalidOperation
from functools import partial
from typing import Any
from zoneinfo import ZoneInfo

from checkrein.errors import ToolError
from checkrein.guard.config import GuardConfig
from checkrein.guard.context import CallContext
from checkrein.guard.hooks import CheckFailed, call_hook
from checkrein.runtime.digests import digest
from checkrein.state import calls, quotas
from checkrein.state.actions import status_of
from checkrein.state.budget import Stopped
from checkrein.state.calls import CallRow
from checkrein.state.database import Database
from checkrein.state.principal import Principal, tenant_key
from checkrein.state.quotas import EXACT, Share
from checkrein.state.schema import Facts, Total
from checkrein.tools.arguments import Values
from checkrein.tools.declaration.contract import Contract
from checkrein.tools.declaration.quotas import AMOUNT, Quota, schemas_at

_FINEST, _LARGEST = Decimal("1e-30"), Decimal("1e30")  # of an amount
_FIRST = {
    "done": ("rejected", "has already been done"),
    "in doubt": ("rejected", "has been started, and may have taken effect"),
    "pending": ("pending", "has already been asked for, and is waiting"),
}


@dataclass(frozen=True)
class Demand:
    """What one write would take from one quota."""

    quota: Quota
    share: Share
    most: Decimal


@dataclass(frozen=True)
class Needs:
    """What one write would take."""

    demands: Sequence[Demand] = ()
    once: str | None = None

    @property
    def shares(self) -> list[Share]:
        return [each.share for each in self.demands]


@dataclass
class Planned:
    """What the earlier writes of a reply are going to take."""

    amounts: dict[str, Decimal] = field(default_factory=dict)  # by counter
    once: Counter[str | None] = field(default_factory=Counter)

    def add(self, needs: Needs) -> None:
        self.once[needs.once] += 1
        for share in needs.shares:
            before = self.amounts.get(share["counter"], Decimal(0))
            self.amounts[share["counter"]] = EXACT.add(before, Decimal(share["amount"]))


async def needs_of(contract: Contract, values: Values, context: CallContext) -> Needs:
    """Return what a write would take, or raise `ToolError` if that cannot be told."""
    whose = (context.principal, context.store.thread, context.root.id)
    ask = partial(call_hook, context=context, timeout=contract.timeout)
    demands = []
    for quota in contract.quotas:
        share = share_of(quota, contract, values.assumed, *whose, context.config)
        share["amount"] = _amount(quota, values.assumed)
        try:
            demands.append(Demand(quota, share, await most_of(quota, context.principal, ask)))
        except Stopped:
            raise
        except Exception as error:
            await context.report(f"The limit of the quota {quota.name}", error)
            raise CheckFailed("internal", "The request could not be checked.") from None
    if not contract.once_per:
        return Needs(demands)
    named = _identities(contract, values.assumed, sorted(contract.once_per))
    once = digest([tenant_key(whose[0].tenant), contract.name, named])
    return Needs(demands, f"once:{once}{context.config.scope}")


def short_of_quota(config: GuardConfig, rows: Sequence[CallRow]) -> set[str]:
    """Return the ids of those writes that together need more of a quota than it has left.

    It is an estimate from their stored values and asks no hook. It uses the database.
    """
    wanted: dict[str, list[tuple[str, Demand]]] = {}
    for row in rows:
        if not (contract := config.toolbox.contracts_via(row.via).get(row.tool)):
            continue
        totals = row.verdict.get("facts", {}).get("totals", {}) if row.verdict else {}
        for quota in contract.quotas:
            share = share_of(quota, contract, row.args, row.principal, row.thread, row.task, config)
            with suppress(ToolError):  # its claim will refuse it
                share["amount"] = _amount(quota, row.args)
            last_seen = totals[quota.name]["most"] if quota.name in totals else 0
            most = Decimal(str(last_seen if callable(quota.most) else quota.most))
            wanted.setdefault(share["counter"], []).append((row.id, Demand(quota, share, most)))
    short = set[str]()
    for rivals in (each for each in wanted.values() if len(each) > 1):
        used, _ = quotas.used(config.database, rivals[0][1].share)
        total = sum((Decimal(each.share["amount"]) for _, each in rivals), used)
        if any(total > each.most for _, each in rivals):
            short.update(action for action, _ in rivals)
    return short


async def most_of(
    quota: Quota, principal: Principal, ask: Callable[..., Awaitable[Any]]
) -> Decimal:
    most = await ask(quota.most, principal) if callable(quota.most) else quota.most
    if not AMOUNT.fits(most):
        raise TypeError(f"The limit of the quota {quota.name!r} is {AMOUNT.wanted}, not {most!r}.")
    return Decimal(str(most))


def share_of(
    quota: Quota,
    contract: Contract,
    args: Mapping[str, Any],
    principal: Principal,
    thread: str | None,
    task: str | None,
    config: GuardConfig,
) -> Share:
    """Return a share of 1. The total's name leaves the limit out, so that it may change."""
    whose = {"task": task, "thread": thread, "principal": principal.key, "tenant": None}[quota.per]
    period = float(quota.period) if isinstance(quota.period, int) else quota.period
    group = [tenant_key(principal.tenant), quota.per, whose, _identities(contract, args, quota.by)]
    name = f"quota:{digest([quota.name, period, quota.of is None, group])}{config.scope}"
    return Share(counter=name, amount="1", period=period, zone=config.timezone)


def _at(args: Any, path: str) -> Any:
    for name in path.split("."):
        args = args.get(name) if isinstance(args, Mapping) else None
    return args


def _identities(contract: Contract, args: Mapping[str, Any], paths: Iterable[str]) -> list[str]:
    return [_identity(_at(args, p), contract.arguments.schema, p.split(".")) for p in paths]


def _identity(value: Any, schema: Mapping[str, Any], path: list[str]) -> str:
    """Return a value in a form that no other spelling of it can get round."""
    if isinstance(value, dict):
        return digest({key: _identity(item, schema, [*path, key]) for key, item in value.items()})
    visible = (each for each in str(value) if unicodedata.category(each) != "Cf")
    text = unicodedata.normalize("NFKC", "".join(visible)).strip()
    declared = schemas_at(schema, path)  # as JSON, a decimal and a time are only strings
    with suppress(ArithmeticError, ValueError):
        if isinstance(value, float) or any(each.get("type") == "number" for each in declared):
            number = EXACT.plus(Decimal(text)).normalize(EXACT)
            text = f"{number:f}" if abs(number.adjusted()) < 1_000 else str(number)
        elif any(each.get("format") == "date-time" for each in declared):
            at = datetime.fromisoformat(text.upper())
            text = (at.astimezone(UTC) if at.tzinfo else at).isoformat()
    return text.casefold()


def _amount(quota: Quota, args: Mapping[str, Any]) -> str:
    try:
        amount = max(Decimal(str(_at(args, quota.of))), Decimal(0)) if quota.of else Decimal(1)
        if amount < _LARGEST:
            return _text(amount.quantize(_FINEST, ROUND_UP, EXACT))
    except InvalidOperation:
        pass
    raise ToolError("invalid_arguments", f"{quota.of} must be given, as an ordinary number.")


def _text(amount: Decimal) -> str:
    return f"{amount.normalize(EXACT):f}"


def read_facts(database: Database, needs: Needs, action: str, *, begun: bool = False) -> Facts:
    """Return how the totals and the business action stand. With `begun`, a waiting one is free."""
    facts, totals = Facts(), {}
    for each in needs.demands:
        used, resets = quotas.used(database, each.share)
        totals[each.quota.name] = Total(used=_text(used), most=_text(each.most), resets=resets)
    if totals:
        facts["totals"] = totals
    rows = calls.same_business(database, needs.once, action) if needs.once else []
    states = {status_of(row) if row else "done" for row in rows}
    if "done" in states:
        facts["first"] = "done"
    elif states & {"started", "unknown"}:
        facts["first"] = "in doubt"
    elif not begun and any(row and row.status in calls.OPEN and not row.overdue for row in rows):
        facts["first"] = "pending"
    return facts


def check_limits(
    contract: Contract,
    needs: Needs,
    facts: Facts,
    planned: Planned | None = None,
    waived: Collection[str] = (),
) -> dict[str, str]:
    """Raise `ToolError` if a limit refuses the write. Return why to ask a person, by quota."""
    planned, asks = planned or Planned(), {}
    is_planned = needs.once and planned.once[needs.once]
    if first := facts.get("first") or ("pending" if is_planned else None):
        code: Any = _FIRST[first][0]
        what = f"{contract.name} for this {' and '.join(sorted(contract.once_per))}"
        raise ToolError(code, f"This was not done. {what} {_FIRST[first][1]}.")
    for each in needs.demands:
        total, amount = facts["totals"][each.quota.name], Decimal(each.share["amount"])
        used = EXACT.add(Decimal(total["used"]), planned.amounts.get(each.share["counter"], 0))
        left = max(EXACT.subtract(each.most, used), Decimal(0))
        if amount <= left or (each.quota.over == "ask" and each.quota.name in waived):
            continue
        why = (
            f"This needs {_text(amount)} of the quota {each.quota.name}, which has {_text(left)} "
            f"of {_text(each.most)} left. {_resets(total['resets'], each.share['zone'])}"
        )
        if each.quota.over == "refuse":
            raise ToolError("forbidden", why)
        asks[each.quota.name] = why
    return asks


def moment(at: float, zone: str | None) -> datetime:
    return datetime.fromtimestamp(at, UTC).astimezone(ZoneInfo(zone) if zone else None)


def _resets(at: float | None, zone: str | None) -> str:
    return (
        f"It resets at {moment(at, zone).isoformat(' ', 'seconds')}." if at else "It never resets."
    )
