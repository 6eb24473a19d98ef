"""Serving a read: from a fresh result, from one in flight, by asking, or by degrading openly."""

import os
import time
from concurrent.futures import Future
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from cachetools import FIFOCache

from checkrein.errors import RETRYABLE, ToolError
from checkrein.guard.attempt import Attempt, pause_for_retry
from checkrein.guard.context import Job
from checkrein.guard.hooks import ask_hook, validate_and_check
from checkrein.runtime.concurrency import on_thread, wait_done
from checkrein.state.counters import writes_ended
from checkrein.state.halts import check_halt
from checkrein.tools.declaration.later import Later
from checkrein.tools.values.paging import size
from checkrein.tools.values.returns import WithArtifact, parted

CACHE_ENTRIES = 1_000
CACHE_TOKENS = 8_000_000
_DEGRADES = {*RETRYABLE, "circuit_open", "internal"}


class Reads:
    """One agent's recent results and reads in flight. It is touched on the agent loop alone."""

    def __init__(self) -> None:
        # When each was asked for, its tokens and its data. A small one counts as an average one.
        self._kept: FIFOCache[Any, tuple[float, float, Any]] = FIFOCache(
            CACHE_TOKENS, lambda kept: max(kept[1], CACHE_TOKENS / CACHE_ENTRIES)
        )
        self._flying: dict[Any, Future[Any]] = {}

    async def serve(self, job: Job) -> Any:
        contract, outcome, store = job.contract, job.outcome, job.context.store
        key = await _key(job)
        age, data = self._recall(key)
        if age < contract.fresh_for:
            await store.run(check_halt, store.database, store.task.principal, contract.name)
            outcome.notes["cached_seconds"] = round(age)
            return _served(job, data)
        try:
            return _served(job, await self._shared(key, job))
        except ToolError as error:
            if error.code not in _DEGRADES:
                raise
            failure = error
        if other := contract.fallback:
            with suppress(ToolError):
                values = await validate_and_check(other, job.call.args, job.context)
                data = await _ask(replace(job, contract=other, values=values))
                outcome.notes["fallback"] = f"{other.name} answered, since {contract.name} failed"
                outcome.served_by = other
                return data
        age, data = self._recall(key)
        if age >= contract.stale_for:
            raise failure
        outcome.notes |= {"stale_seconds": round(age), "hint": "Old data: say how old it is."}
        return _served(job, data)

    async def _shared(self, key: Any, job: Job) -> Any:
        route = (key, os.getpid())  # what was in flight at a fork never lands in the child
        while flight := self._flying.get(route):
            if not await wait_done(flight, job.context.store.deadline.left()):
                raise ToolError("timeout", "The task's time ran out.")
            # A leader that its own budget or caller stopped says nothing about this call.
            if isinstance(error := flight.exception(), ToolError):
                raise error
            if not error and not isinstance(flight.result(), Later):
                return flight.result()
        self._flying[route], started = Future(), time.monotonic()
        try:
            data = await _ask(job)
            if (artifact := job.outcome.artifact) is not None:
                data = WithArtifact(data, artifact)
            if (job.contract.fresh_for or job.contract.stale_for) and not isinstance(data, Later):
                self._keep(key, started, await on_thread(_size, data), data)
        except BaseException as error:
            self._flying.pop(route).set_exception(error)
            raise
        self._flying.pop(route).set_result(data)
        return data

    def _recall(self, key: Any) -> tuple[float, Any]:
        at, _, data = self._kept.get(key, (float("-inf"), 0, None))
        return time.monotonic() - at, data

    def _keep(self, key: Any, at: float, tokens: float, data: Any) -> None:
        if tokens <= CACHE_TOKENS // 20:
            self._kept[key] = (at, tokens, data)


def _served(job: Job, kept: Any) -> Any:
    data, artifact = parted(kept)
    job.outcome.artifact = deepcopy(artifact)  # the program may change its own
    return data


def _size(kept: Any) -> float:
    return sum(size(part, CACHE_TOKENS // 20) for part in parted(kept) if part is not None)


async def _key(job: Job) -> Any:
    """Calls with equal keys may share a result. Without `fresh_for`, only within one task."""
    contract, context, store = job.contract, job.context, job.context.store
    if not (contract.fresh_for or contract.stale_for):
        return (job.values.fingerprint, store.id)
    version: object = None
    if hook := contract.data_version:
        try:
            version = repr(await ask_hook(hook, context=context, timeout=contract.timeout))
        except Exception as error:
            await context.report(f"The data_version of {contract.name}", error)
            version = object()  # equal to nothing, so nothing is reused
    epoch, deps = await store.run(writes_ended, store.database), _Same(context.request.deps)
    # A config may say whom the call is for, and one thread is for one user.
    thread = store.thread if any(each.kind == "config" for each in contract.injected) else None
    return (
        job.values.fingerprint,
        context.principal,
        deps,
        thread,
        contract.version,
        version,
        epoch,
    )


@dataclass(frozen=True, eq=False)
class _Same:
    """Equal only for one and the same object, which it keeps alive so that its id stays its own."""

    value: object

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


async def _ask(job: Job) -> Any:
    before = job.outcome.attempts
    while True:
        await (attempt := Attempt(job)).start()
        try:
            return await attempt.wait()
        except ToolError as error:
            if not await pause_for_retry(job, error, job.outcome.attempts - before):
                raise
