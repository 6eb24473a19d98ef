"""Runs a user's checks of a call: its schema, its rule and its judges. None can hang a run."""

import inspect
import math
from collections.abc import Callable
from typing import Any

from checkrein.concurrency import Started, ended, spare_loop, spawn
from checkrein.errors import ToolError
from checkrein.state.budget import Stopped, exhausted
from checkrein.timing import Deadline
from checkrein.tools.arguments import Values
from checkrein.tools.contract import Contract, Judge
from checkrein.tools.scope import Scope

_GRACE = 0.25  # seconds past the deadline, so that a reply which came just in time is still judged


async def call_hook(
    hook: Callable[..., Any], *args: Any, scope: Scope, timeout: float, grace: float = _GRACE
) -> Any:
    """Run a sync or async callback. Raises what it raised, or `Stopped` if the task's time ends."""
    last = Deadline(scope.store.deadline.at + grace)
    deadline, future = last.within(timeout), spawn(hook, *args)
    in_time = await ended(future, deadline.left())
    if in_time and not future.exception() and inspect.iscoroutine(future.result()):
        work = Started(future.result(), scope.loop or spare_loop())
        try:
            future, in_time = work.future, await ended(work.future, deadline.left())
        finally:
            work.cancel()
    if not in_time and deadline == last:
        raise exhausted(scope.budget, "seconds")
    if not in_time:
        raise TimeoutError(f"It gave no answer within {timeout:g} s")
    if (raised := future.exception()) and not isinstance(raised, Exception):
        raise RuntimeError("It exited") from raised
    return future.result()


async def validate(contract: Contract, args: dict[str, Any], scope: Scope) -> Values:
    hook = contract.arguments.validate
    try:
        values: Values = await call_hook(hook, contract.name, args, scope=scope, timeout=math.inf)
    except (ToolError, Stopped):
        raise
    except Exception as error:  # a validator of the user's own
        await scope.report(f"Validating the arguments of {contract.name}", error)
        raise ToolError("internal", "The arguments could not be checked.") from None
    return values


async def check_rule(contract: Contract, values: Values, scope: Scope) -> None:
    if (rule := contract.rule) is None:
        return
    try:
        problem = await call_hook(
            lambda: rule(values.copy()), scope=scope, timeout=contract.timeout
        )
    except (ToolError, Stopped):
        raise
    except Exception as error:
        await scope.report(f"The rule of {contract.name}", error)
        raise ToolError("internal", "The request could not be checked.") from None
    if problem is False or (problem and problem is not True):
        raise ToolError("invalid_arguments", str(problem or "A business rule refuses this."))


async def authorise(contract: Contract, values: Values, scope: Scope) -> None:
    if not contract.open_to(scope.principal) or not await holds(
        contract.authorize or True, contract, values, scope, safe=False
    ):
        raise ToolError("forbidden", "The user is not allowed to make this request.")


async def admit(contract: Contract, args: dict[str, Any], scope: Scope) -> Values:
    """Schema, rule and authorisation, for a request that the model did not make itself."""
    values = await validate(contract, args, scope)
    await check_rule(contract, values, scope)
    await authorise(contract, values, scope)
    return values


async def holds(
    judge: bool | Judge, contract: Contract, values: Values, scope: Scope, *, safe: bool
) -> bool:
    """A judge's verdict, or the `safe` one when it raises, hangs or answers in words."""
    if isinstance(judge, bool):
        return judge
    try:
        verdict = await call_hook(
            lambda: judge(scope.principal, values.copy()), scope=scope, timeout=contract.timeout
        )
        if verdict and isinstance(verdict, str):  # a rule refuses that way, so it is no yes
            raise TypeError(f"It returned {verdict!r}. Return True or False.")
        return bool(verdict)
    except Stopped:
        raise
    except Exception as error:
        await scope.report(f"A check of {contract.name}", error)
        return safe
