"""Runs the user's checks of a call: its schema, rule and predicates. None can hang a run."""

import inspect
import math
from asyncio import AbstractEventLoop
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from checkrein.errors import ToolError
from checkrein.guard.context import CallContext
from checkrein.runtime.concurrency import Started, spawn, tool_loop, wait_done
from checkrein.runtime.settings import takes
from checkrein.runtime.timing import Deadline
from checkrein.state.budget import Stopped, exhausted
from checkrein.tools.arguments import Values
from checkrein.tools.declaration.contract import Contract, Judge

_GRACE = 0.25  # seconds past the deadline, so that a reply which came just in time is still judged


class CheckFailed(ToolError):
    """A call is refused because one of its checks raised or hung, and not because it said no."""


async def awaited_hook(
    hook: Callable[[], Any], deadline: Deadline, loop: AbstractEventLoop | None
) -> Future[Any] | None:
    """Run a sync or async callback. Return its finished future, or None after the deadline."""
    if not await wait_done(future := spawn(hook), deadline.left()):
        return None
    if future.exception() or not inspect.iscoroutine(future.result()):
        return future
    work = Started(future.result(), loop or tool_loop())
    try:
        return work.future if await wait_done(work.future, deadline.left()) else None
    finally:
        work.cancel()


async def call_hook(
    hook: Callable[..., Any],
    *args: Any,
    context: CallContext,
    timeout: float,
    grace: float = _GRACE,
) -> Any:
    """Return what a hook returns. Raise what it raises, or `Stopped` if the task's time ends."""
    last = Deadline(context.store.deadline.at + grace)
    deadline = last.within(timeout)
    future = await awaited_hook(partial(hook, *args), deadline, context.handle.loop)
    if future is None and deadline == last:
        raise exhausted(context.budget, "seconds")
    if future is None:
        raise TimeoutError(f"It gave no answer within {timeout:g} s")
    if (raised := future.exception()) and not isinstance(raised, Exception):
        raise RuntimeError("It exited") from raised
    return future.result()


async def ask_hook(
    hook: Callable[..., Any],
    *args: Any,
    context: CallContext,
    timeout: float,
    grace: float = _GRACE,
) -> Any:
    """Do as `call_hook` does, with copies of the values, and a `ToolContext` if it takes one."""

    def call() -> Any:
        given = [each.copy() if isinstance(each, Values) else each for each in args]
        if not takes(hook, len(given)):
            given.append(context.for_tool(context.store.deadline.within(timeout)))
        return hook(*given)

    return await call_hook(call, context=context, timeout=timeout, grace=grace)


async def validate(contract: Contract, args: dict[str, Any], context: CallContext) -> Values:
    hook = contract.arguments.validate
    try:
        if contract.arguments.is_quick(args):
            return hook(contract.name, args)
        values: Values = await call_hook(
            hook, contract.name, args, context=context, timeout=math.inf
        )
    except (ToolError, Stopped):
        raise
    except Exception as error:  # a validator of the user's own
        await context.report(f"Validating the arguments of {contract.name}", error)
        raise CheckFailed("internal", "The arguments could not be checked.") from None
    return values


async def check_rule(contract: Contract, values: Values, context: CallContext) -> None:
    if (rule := contract.rule) is None:
        return
    try:
        problem = await ask_hook(rule, values, context=context, timeout=contract.timeout)
    except (ToolError, Stopped):
        raise
    except Exception as error:
        await context.report(f"The rule of {contract.name}", error)
        raise CheckFailed("internal", "The request could not be checked.") from None
    if problem is False or (problem and problem is not True):
        raise ToolError("invalid_arguments", str(problem or "A business rule refuses this."))


async def authorise(contract: Contract, values: Values, context: CallContext) -> None:
    allowed = contract.open_to(context.principal) and await _predicate_answer(
        contract.authorize or True, contract, values, context
    )
    if not allowed:
        kind = CheckFailed if allowed is None else ToolError
        raise kind("forbidden", "The user is not allowed to make this request.")


async def validate_and_check(
    contract: Contract, args: dict[str, Any], context: CallContext
) -> Values:
    """Check schema, rule and authorisation, for arguments that the gates have not judged."""
    values = await validate(contract, args, context)
    await check_rule(contract, values, context)
    await authorise(contract, values, context)
    return values


async def ask_predicate(
    judge: bool | Judge, contract: Contract, values: Values, context: CallContext, *, safe: bool
) -> bool:
    """Return what a hook such as `approval` or `vouch` says, or `safe` if it gives no answer."""
    verdict = await _predicate_answer(judge, contract, values, context)
    return safe if verdict is None else verdict


async def _predicate_answer(
    judge: bool | Judge, contract: Contract, values: Values, context: CallContext
) -> bool | None:
    """Return a predicate's answer, or None if it raises, hangs or answers in words."""
    if isinstance(judge, bool):
        return judge
    try:
        verdict = await ask_hook(
            judge, context.principal, values, context=context, timeout=contract.timeout
        )
        if verdict and isinstance(verdict, str):  # a rule refuses that way, so it is no yes
            raise TypeError(f"It returned {verdict!r}. Return True or False.")
        return bool(verdict)
    except Stopped:
        raise
    except Exception as error:
        await context.report(f"A check of {contract.name}", error)
        return None
