"""Carrying out a write so that it is never silently repeated.

An action is `started` in the ledger before its tool is entered. From then on only three things
let it start again, always under the same key: the tool itself says that nothing was changed,
its `reconcile` or an operator says so, or its service honours the key.
"""

import asyncio
import logging
from concurrent.futures import wait
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from checkrein.errors import IN_DOUBT, StorageError, ThreadBusy, ToolError
from checkrein.runtime.concurrency import WIND_DOWN, on_thread, spawn, wait_done
from checkrein.state import ledger
from checkrein.state.budget import Stop, Stopped
from checkrein.state.database import Database
from checkrein.state.lease import Lease
from checkrein.state.ledger import Action, Status
from checkrein.tools.checks import ask_hook, authorise
from checkrein.tools.declaration.contract import Contract
from checkrein.tools.declaration.later import Later
from checkrein.tools.execution.attempt import Attempt, pause_for_retry
from checkrein.tools.scope import Job, Scope
from checkrein.tools.values import plain

_GRACE = 0.1  # seconds for a tool to heed its cancel signal
_LAST_WAIT = WIND_DOWN - 1  # seconds for which a cancelled run stays to see its write end

log = logging.getLogger("checkrein.tools")


class _Overtaken(Exception):
    """The action changed between reading and claiming it, as when a late outcome arrives."""


class Write:
    def __init__(self, job: Job, proposed: Action) -> None:
        store = self._store = job.scope.store
        assert store.lease, "a write is only carried out by the holder of its thread"
        self._job, self._proposed = job, proposed
        self._lease, self._database = store.lease, store.database

    async def carry_out(self) -> Any:
        """The result, a `ToolError` when it is certainly not done, or `Stopped`."""
        error: ToolError | None = None
        while True:
            if (action := await self._store.run(self._current)).unsettled:
                await reconcile(action, self._job.contract, self._job.scope)
                action = await self._store.run(self._current)
            if action.status == "done":
                return action.result
            if action.status == "shadowed":
                raise ToolError("rejected", "This was recorded in shadow mode, and is never run.")
            if action.unsettled and not self._job.contract.honours_key:
                raise unknown(action, error)
            try:
                if error and not await self._may_retry(error):
                    raise error
                if isinstance(ending := await self._attempt(action), Later):
                    return ending
                error = ending
            except _Overtaken:
                continue
            except (ToolError, Stopped):
                if action.unsettled:
                    raise unknown(action, error) from None
                raise

    async def _may_retry(self, error: ToolError) -> bool:
        if error.code in IN_DOUBT:  # it is safe by now, and a lost response is worth a retry
            error = ToolError("unavailable", retry_after=error.retry_after)
        return await pause_for_retry(self._job, error, self._job.outcome.attempts)

    def _current(self) -> Action:
        return ledger.get_action(self._database, self._proposed.id) or self._proposed

    async def _attempt(self, before: Action) -> ToolError | Later | None:
        """Claim the action, run its tool once, and store what became of it."""
        job, attempt, running = self._job, Attempt(self._job, before.id), ExitStack()

        def commit() -> None:
            if not ledger.claim(
                self._database, replace(self._proposed, claims=before.claims), self._lease
            ):
                raise _Overtaken if self._current() != before else self._lease.lost()
            running.callback(ledger.lock_attempt(self._database, _claimed(before)))

        await attempt.start(partial(authorise, job.contract, job.values, job.scope), commit)
        try:
            result = await attempt.wait()
        except ToolError as error:
            return error
        except asyncio.CancelledError:
            await wait_done(attempt.future, _LAST_WAIT)
            raise
        finally:
            await self._store.run(self._settle, attempt, before, running)
        return result if isinstance(result, Later) else None

    def _settle(self, attempt: Attempt, before: Action, running: ExitStack) -> None:
        if wait([attempt.future], _GRACE).done:
            with running:
                self._record(attempt, before)
            return

        def record_late() -> None:
            try:
                with running:
                    self._record(attempt, before)
            except StorageError as error:
                log.warning("The late outcome of action %s was not stored: %s", before.id, error)

        # The tool goes on without us. Say so to other processes, and record its true outcome.
        try:
            with suppress(ThreadBusy):
                running.callback(Lease(self._database, ledger.running_name(before.id)).release)
            if not attempt.has_time:
                _conclude(self._database, _claimed(before), "unknown")
        finally:
            attempt.future.add_done_callback(lambda _: spawn(record_late))

    def _record(self, attempt: Attempt, before: Action) -> None:
        if attempt.future.exception() is None:
            if not isinstance(result := attempt.future.result(), Later):  # or it is still going on
                _conclude(self._database, _claimed(before), "done", result)
            return
        # A refusal speaks for this attempt alone, not for an earlier one that is in doubt.
        certain = (
            attempt.refused or attempt.interrupted or not attempt.began
        ) and not before.unsettled
        _conclude(self._database, _claimed(before), "not_done" if certain else "unknown")


async def reconcile(action: Action, contract: Contract, scope: Scope) -> None:
    """Ask the tool's service what became of an unsettled action, if it can be asked."""
    store = scope.store
    if not action.unsettled or contract.reconcile is None:
        return
    # Looked at first: "not done" means nothing while an earlier attempt may yet do it.
    running = await store.run(ledger.is_running, store.database, action)
    grace = max(0.0, 1.0 - store.deadline.left())  # worth a second, even if the time is up
    try:
        found = await ask_hook(
            contract.reconcile, action.id, scope=scope, timeout=contract.timeout, grace=grace
        )
    except Exception as error:
        await scope.report(f"Reconciling {contract.name}", error)
        return
    if found is None or found is False:
        if not running:
            await store.run(_conclude, store.database, action, "not_done", None, "reconcile")
    elif (result := await on_thread(plain, found, contract.fields)) not in ([], {}, "", 0):
        await store.run(_conclude, store.database, action, "done", result, "reconcile")


def _conclude(
    database: Database, action: Action, status: Status, result: Any = None, by: str | None = None
) -> None:
    if status != "not_done":
        ledger.advance_epoch(database)
    ledger.conclude(database, action, status, result, by)


def _claimed(action: Action) -> Action:
    return replace(action, claims=action.claims + 1)


def unknown(action: Action, error: ToolError | None = None) -> Stopped:
    cause = f" Its last attempt ended with {str(error)[:500]}" if error else ""
    return Stopped(
        Stop.outcome_unknown,
        f"It is not known whether {action.tool} (action {action.id}) took effect. "
        f"It is not repeated until that is settled.{cause}",
    )
