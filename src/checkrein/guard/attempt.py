"""One real execution of a tool, and the rule for trying again."""

import asyncio
import inspect
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Awaitable,
    Callable,
    Generator,
    Iterable,
    Iterator,
)
from concurrent.futures import Future
from contextlib import aclosing, closing, nullcontext
from functools import partial
from typing import Any

from checkrein.errors import IN_DOUBT, RETRYABLE, ToolError
from checkrein.guard.context import Job
from checkrein.guard.limits import (
    POOL,
    RatePermit,
    SharedPlace,
    Slot,
    enclosing,
    pass_breaker,
    report_health,
    thread_limits,
)
from checkrein.guard.progress import Reporter
from checkrein.runtime.concurrency import (
    Started,
    agent_loop,
    run_sync,
    spawn,
    threads,
    tool_loop,
    wait_done,
)
from checkrein.runtime.langgraph import answering, set_apart
from checkrein.runtime.timing import backoff
from checkrein.state.budget import Usage
from checkrein.state.halts import check_halt
from checkrein.tools.declaration.injection import runtime
from checkrein.tools.declaration.later import Later, interruption
from checkrein.tools.faults import classify
from checkrein.tools.refusals import is_refusal, refusal
from checkrein.tools.values import LARGEST_RESULT, TOO_LARGE, dumps, given_up, plain
from checkrein.tools.values.returns import parted, storable
from checkrein.tools.values.shapes import with_names

_LEAST_USEFUL = 0.25  # seconds; a retry that would have less is not started


class Attempt:
    """One execution of a tool, under its limits and its timeout. A write gives its `key`."""

    future: Future[Any]  # of the result as plain JSON values; it ends only when the tool has

    def __init__(self, job: Job, key: str = "") -> None:
        self._job, self._key, self._store = job, key, job.context.store
        service = job.contract.service
        scope = job.context.config.scope
        limits = {name + scope: limit for name, limit in job.context.limits.items()}
        limits |= {f"service:{service.name}": service} if service else {}
        limits |= {} if job.contract.is_async else thread_limits(job.contract.name)
        self._slot, self._permit = Slot(limits), RatePermit(self._store, limits)
        self._place = SharedPlace(self._store, service)
        self._coroutine: Started[Any] | None = None
        self._settings: dict[str, Any] = {}  # LangChain's, where they differ from the run's
        self._artifact: Any = None
        self.began = False  # whether the tool's function was entered

    async def start(
        self,
        check: Callable[[], Awaitable[None]] | None = None,
        claim: Callable[[], None] | None = None,
    ) -> None:
        """Wait for every limit, spend from the budget and start the tool.

        `check` and then `claim` run last; if either raises, the tool does not run. `claim` is a
        write's own transaction, and must heed a halt and pay for the attempt.
        """
        store, contract = self._store, self._job.contract

        def pay_alone() -> None:
            with store.event():
                check_halt(store.database, store.task.principal, contract.name)
                store.meter.reserve(Usage(attempts=1))

        try:
            if answers := self._job.outcome.answers:
                self._settings = await threads.run(answering, answers)
            await self._slot.take(store.deadline, contract.timeout)
            if contract.service:
                await store.run(pass_breaker, store.database, contract.service, contract.timeout)
            await self._place.take(contract.timeout)
            await self._permit.take(store.deadline)
            if check:
                await check()
            await asyncio.sleep(0)  # yield, so that a pending cancellation is raised here
            await store.run(claim or pay_alone)
            self._launch()
        except BaseException:
            self._slot.release()
            await store.run(self._place.leave)
            await self._permit.end(used=False)
            raise

    def _launch(self) -> None:
        job, store, task = self._job, self._store, asyncio.current_task()
        job.outcome.attempts += 1
        self._deadline = store.deadline.within(job.contract.timeout)
        self._slot.due = self._deadline.at
        self._context = job.context.for_tool(
            self._deadline,
            attempt=job.outcome.attempts,
            idempotency_key=self._key,
            wait_id=job.ticket,
            progress=Reporter(job, lambda: self.future.done() or not self.has_time),
        )
        if task and task.cancelling():  # since the claim began
            self._context.cancelled.set()
        self.future = self._await(self._run_async()) if job.contract.is_async else spawn(self._run)
        release = partial(agent_loop().call_soon_threadsafe, self._slot.release)
        self.future.add_done_callback(lambda _: self._place.leave_soon(release))

    def _await(self, coroutine: Any) -> Future[Any]:
        self._coroutine = Started(coroutine, self._job.context.handle.loop or tool_loop())
        return self._coroutine.future

    def _enter(self) -> Any:
        if self._context.cancelled.is_set():
            raise asyncio.CancelledError
        enclosing.set(self._slot)
        given_up.set(self._context.cancelled)
        make = self._job.context.runtime
        runtime.set(partial(make, self._job.call.id) if make else None)
        set_apart(self._job.ticket, self._settings)
        values = self._job.values.for_tool()
        self.began = True
        return self._job.contract.function(values, self._context)

    def _run(self) -> Any:
        if self._permit.is_stale:
            run_sync(self._permit.take(self._deadline))
        if lease := self._job.context.lease:
            lease.check()  # the last thing before the tool: a holder that froze stops here
        result = self._enter()
        if inspect.iscoroutine(result) or _is_stream(result):
            return self._await(self._finish_async(result)).result()
        return self._finish(result)

    async def _run_async(self) -> Any:
        if self._permit.is_stale:
            await self._permit.take(self._deadline)
        if lease := self._job.context.lease:
            await lease.confirm()
        return await self._finish_async(self._enter())

    def _finish(self, result: Any) -> Any:
        result, artifact = parted(result)
        self._artifact = None if artifact is None else storable(artifact)
        if isinstance(result, Later):
            return result
        if isinstance(result, Iterator):
            with closing(result) if isinstance(result, Generator) else nullcontext():
                return [*map(self._counter(), with_names(result))]
        return plain(result, self._job.contract.fields)

    async def _finish_async(self, result: Any) -> Any:
        if inspect.isawaitable(result):
            result = await result
        if _is_stream(result):
            count = self._counter()
            async with aclosing(result) if isinstance(result, AsyncGenerator) else nullcontext():
                return [count(item) async for item in result]
        return await threads.run(self._finish, result)  # a late cancel must not lose the result

    def _counter(self) -> Callable[[Any], Any]:
        """Return a converter for a generator's items. It raises once they are late or too many."""
        size = 0

        def count(item: Any) -> Any:
            nonlocal size
            [item] = plain([item], self._job.contract.fields)  # once: it may hold a generator
            size += 1 + len(dumps(item))
            if self._context.cancelled.is_set() or self._deadline.left() <= 0:
                raise self._timeout()
            if size > LARGEST_RESULT:
                raise ToolError("outcome_unknown" if self._key else "too_large", TOO_LARGE)
            return item

        return count

    def _timeout(self) -> ToolError:
        return ToolError("timeout", f"No result within {self._job.contract.timeout:g} s.")

    async def wait(self) -> Any:
        """Return the tool's result, or raise `ToolError` if it fails or runs out of time."""
        in_time = False
        try:
            await self._stamp_permit()
            in_time = await wait_done(self.future, self._deadline.left())
        finally:
            if not in_time and self._key and self.began and self.has_time:
                # The run was cancelled. A write that is cut off would leave its outcome unknown.
                agent_loop().call_later(self._deadline.left(), self._give_up)
            elif not in_time:
                self._give_up()
        if in_time and (question := self.interrupted):
            return question
        error = await self._failure() if in_time else self._timeout()
        if service := self._job.contract.service:
            healthy = not (error and error.code in ("timeout", "unavailable"))
            # Running out of the task's own time says nothing about the service.
            if healthy or self._store.deadline.left() > 0:
                await self._store.run(report_health, self._store.database, service, healthy)
        if error:
            raise error
        self._job.outcome.artifact = self._artifact
        return self.future.result()

    @property
    def has_time(self) -> bool:
        return self._deadline.left() > 0

    @property
    def interrupted(self) -> Later | None:
        return interruption(raised) if (raised := self.future.exception()) else None

    @property
    def refused(self) -> bool:
        """Whether the way in which it ended states that nothing was changed."""
        if isinstance(raised := self.future.exception(), ToolError):
            return raised.code not in IN_DOUBT
        return bool(raised and self._job.contract.trust_refusals and is_refusal(raised))

    def _give_up(self) -> None:
        if not self.future.done():
            self._slot.leave(POOL)
            self._context.cancelled.set()
            if self._coroutine:
                self._coroutine.cancel()

    async def _failure(self) -> ToolError | None:
        if (raised := self.future.exception()) is None:
            return None
        if not self.began:
            raise raised
        if not isinstance(raised, ToolError):
            await self._job.context.report(f"Tool {self._job.contract.name}", raised)
            if self.refused:
                redact = self._store.redact
                told = spawn(refusal, raised, self._job.call.args, redact)
                if await wait_done(told, self._deadline.left()):
                    return told.result()
        return classify(raised)

    async def _stamp_permit(self) -> None:
        """Start the rates' windows, once the request has had time to reach its service."""
        began, over, travel = False, False, self._permit.travel
        try:
            while travel and not (began or over) and self._deadline.left() > 0:
                began = self.began  # read first, so that a whole wait follows the start
                over = await wait_done(self.future, self._deadline.within(travel).left())
        finally:
            await self._permit.end(used=True)


def _is_stream(result: Any) -> bool:
    return isinstance(result, AsyncIterable) and not isinstance(result, Iterable)


async def pause_for_retry(job: Job, error: ToolError, attempts: int) -> bool:
    """Return whether to try the tool again, and back off first if so. All retries ask here."""
    if error.code not in RETRYABLE or not 0 < attempts < job.contract.attempts:
        return False
    wait = backoff(attempts, error.retry_after)
    if wait + _LEAST_USEFUL > job.context.store.deadline.left():
        return False
    await asyncio.sleep(wait)
    return True
