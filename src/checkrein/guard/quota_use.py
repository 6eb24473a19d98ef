"""What a host can read of its quotas."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from functools import partial
from typing import Any

from checkrein.errors import UsageError
from checkrein.guard.config import GuardConfig
from checkrein.guard.hooks import awaited_hook
from checkrein.guard.policies import moment, most_of, share_of
from checkrein.guard.request import RunHandle
from checkrein.runtime.timing import Deadline
from checkrein.state import quotas
from checkrein.state.principal import Principal
from checkrein.tools.declaration.quotas import Quota


@dataclass(frozen=True)
class QuotaUse:
    """How much of a quota is used in its present period. `resets` is `None` if it has none."""

    quota: Quota
    most: Decimal
    used: Decimal
    resets: datetime | None

    @property
    def left(self) -> Decimal:
        return max(quotas.EXACT.subtract(self.most, self.used), Decimal(0))


async def read_quotas(
    config: GuardConfig,
    principal: Principal,
    thread: str | None,
    task: str | None,
    args: Mapping[str, Any],
    handle: RunHandle,
) -> dict[str, QuotaUse]:
    """Return each quota whose total the given thread, task and arguments are enough to name."""

    async def ask(hook: Any, *given: Any) -> Any:
        deadline = Deadline.after(config.budget.seconds)
        if future := await awaited_hook(partial(hook, *given), deadline, handle.loop):
            return future.result()
        raise UsageError("The limit of a quota was not returned within the budget of seconds.")

    found, database = dict[str, QuotaUse](), config.database
    tools = config.toolbox.with_sub_agents.values()
    for contract, quota in ((tool, each) for tool in tools for each in tool.quotas):
        has_scope = {"thread": thread, "task": task}.get(quota.per, principal) is not None
        if has_scope and all(path.partition(".")[0] in args for path in quota.by):
            share = share_of(quota, contract, args, principal, thread, task, config)
            used, ends = await database.threads.run(quotas.used, database, share)
            most, resets = await most_of(quota, principal, ask), None
            if ends:
                resets = moment(ends, config.timezone)
            found[quota.name] = QuotaUse(quota, most, used, resets)
    return found
