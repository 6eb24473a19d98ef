"""Carries out a write so that it is never silently repeated or lost.

A write is `started` in the table of calls before its tool is entered. From then on only three
things let it start again, always under the same key: the tool itself says that nothing was changed,
its `reconcile` or an operator says so, or its service honours the key.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from checkrein.errors import IN_DOUBT, RETRYABLE, StorageError, ToolError
from checkrein.guard.attempt import Attempt, pause_for_retry
from checkrein.guard.context import CallContext, Job
from checkrein.guard.duplicates import Proposal, find_duplicate
from checkrein.guard.hooks import ask_hook, authorise
from checkrein.guard.policies import Needs, check_limits, needs_of, read_facts
from checkrein.guard.risks import approved_too_early, replaced_since, unseen_before
from checkrein.guard.verdicts import unknown
from checkrein.guard.waiting import begin_wait
from checkrein.runtime import shutdown
from checkrein.runtime.concurrency import WIND_DOWN, on_thread, spawn, wait_done
from checkrein.runtime.timing import Deadline
from checkrein.state import calls, moves, quotas
from checkrein.state.actions import status_of
from checkrein.state.budget import Stopped, Usage
from checkrein.state.calls import CallRow, State
from checkrein.state.halts import check_halt
from checkrein.state.lease import Lease, living
from checkrein.state.moves import Cause
from checkrein.state.schema import Facts
from checkrein.state.store import TaskStore
from checkrein.tools.declaration.contract import Contract
from checkrein.tools.declaration.later import Later
from checkrein.tools.faults import classify, failure_in
from checkrein.tools.values import plain

_GRACE = 0.1  # seconds for a tool to heed its cancel signal
_LAST_WAIT = WIND_DOWN - 1  # seconds for which a cancelled run stays to see its write end
_POLL = 0.05  # seconds between two looks at another process's attempt
_SILENT_WAIT = 1.0  # seconds for a process that is alive but lost its lease to store an outcome
_OUTAGE = 3600.0  # seconds for which an outcome is kept in memory while the storage is down

log = logging.getLogger("checkrein.tools")


class Overtaken(Exception):
    """The write was not claimed. `row` is what it has become, or the write that it repeats."""

    def __init__(self, row: CallRow) -> None:
        super().__init__(row.id)
        self.row = row


class NeedsApproval(Exception):
    """The write was not claimed, because of what other writes have done since it was judged."""

    def __init__(self, row: CallRow, reason: str, facts: Facts) -> None:
        super().__init__(reason)
        self.row, self.reason, self.facts = row, reason, facts


async def carry_out(job: Job, row: CallRow) -> Any:
    """Return the write's result. Raise `ToolError` if it is certainly not done, or `Stopped`."""
    store, error = job.context.store, None
    while True:
        if row.status == "unknown":
            await reconcile(row, job.contract, job.context)
            [row] = await store.run(calls.get_many, store.database, [row.id])
        if row.status == "done":
            return row.result
        if row.status == "unknown" and not job.contract.honours_key:
            raise unknown(row, error)
        if row.status not in (None, "approved", "retry", "unknown"):
            raise error if error and row.status == "not_done" else Overtaken(row)
        try:
            if error and not await _may_retry(job, error):
                raise error
            row, ending = await _attempt(job, row)
        except (ToolError, Stopped):
            if row.status == "unknown":
                raise unknown(row, error) from None
            raise
        if isinstance(ending, Later):
            return ending
        error = ending


async def _may_retry(job: Job, error: ToolError) -> bool:
    if error.code in IN_DOUBT:  # it is safe by now, and a lost response is worth a retry
        error = ToolError("unavailable", retry_after=error.retry_after)
    return await pause_for_retry(job, error, job.outcome.attempts)


async def _attempt(job: Job, before: CallRow) -> tuple[CallRow, ToolError | Later | None]:
    """Claim the write, run its tool once, and store what became of it."""
    store, attempt, running, claimed = (
        job.context.store,
        Attempt(job, before.id),
        ExitStack(),
        before,
    )

    needs = await needs_of(job.contract, job.values, job.context)

    def begin() -> None:
        nonlocal claimed
        with ExitStack() as unless_claimed:
            unless_claimed.callback(shutdown.begin_write(store.database, job.contract.timeout))
            claimed = claim(job, before, needs, partial(_check_and_pay, job, needs))
            unless_claimed.callback(calls.lock_attempt(store.database, claimed))
            running.push(unless_claimed.pop_all())

    await attempt.start(partial(authorise, job.contract, job.values, job.context), begin)
    ending: Any = None
    try:
        ending = await attempt.wait()
    except ToolError as error:
        ending = error
    except asyncio.CancelledError:
        await wait_done(attempt.future, _LAST_WAIT)
        raise
    finally:
        record = partial(_record, store, attempt, claimed, before.status == "unknown")
        after = await store.run(_end_attempt, store, attempt, claimed, record, running)
    return after, ending if isinstance(ending, ToolError | Later) else None


def _check_and_pay(job: Job, needs: Needs, row: CallRow) -> None:
    """Check what only the claim's transaction can know for certain, and pay for the attempt."""
    database, intent = job.context.store.database, job.verdict.intent
    check_halt(database, job.context.store.task.principal, job.contract.name)
    if row.status != "unknown":  # or else it has been counted, and may have happened
        if needs.once:
            database.serialise(needs.once)
        quotas.lock(database, needs.shares)
        facts = read_facts(database, needs, row.id, begun=True)
        waived = job.verdict.facts.get("over", []) if row.asked else []
        if over := check_limits(job.contract, needs, facts, waived=waived):
            raise NeedsApproval(row, " ".join(over.values()), facts | {"over": [*waived, *over]})
        if row.undoes and (old := calls.get(database, row.undoes)) and old.status != "done":
            raise ToolError("rejected", f"Action {old.id} is {status_of(old)} by now.")
    is_unreviewed = intent and not (row.asked or row.claims or intent.repeat)
    if is_unreviewed and (unseen := unseen_before(row, job.contract, job.context)):
        raise NeedsApproval(row, unseen, {"unseen": unseen})
    if news := replaced_since(row, job.contract, job.context) or approved_too_early(
        row, job.context
    ):
        raise NeedsApproval(row, news, {"unseen": news})
    job.context.store.meter.reserve(Usage(attempts=1))


def claim(job: Job, before: CallRow, needs: Needs, admit: Callable[[CallRow], None]) -> CallRow:
    """Store the write as `started` with its `needs`, if `admit` lets it. No other code starts one.

    Raise `Overtaken` if its row has changed since `before`, or if it repeats another write.
    """
    context, store, intent = job.context, job.context.store, job.verdict.intent
    assert intent and context.lease
    new = replace(before, args=job.values.shown) if before.status is None else before
    proposal = Proposal(
        row=new,
        repeatable=job.contract.repeatable,
        meant_again=intent.again and before.asked,
    )
    cause = Cause("It was started.", args=store.redact(new.args) if new.status is None else None)
    changes: dict[str, Any] = {"holder": context.lease.holder, "settled_by": None}
    if before.status != "unknown":
        changes |= {"once": needs.once, "shares": needs.shares or ()}
    with store.event(durable=True):
        rows = calls.alike(store.database, new)
        stored = next((row for row in rows if row.id == new.id), None)
        if stored and not stored.is_unchanged(before):
            raise Overtaken(stored)
        if not stored:
            context.root.check_not_superseded()
        proposal = replace(proposal, overtaking=calls.overtaking(store.database, new, rows))
        if not (duplicate := None if before.claims else find_duplicate(proposal, rows)):
            admit(stored or new)
            return moves.move(store.database, stored or new, "started", cause, **changes)
        if stored:
            why = f"It is the same write as action {duplicate.id}."
            moves.refuse(store.database, stored, "not_done", Cause(why), why)
    raise Overtaken(duplicate)


def _end_attempt(
    store: TaskStore,
    attempt: Attempt,
    claimed: CallRow,
    record: Callable[[], CallRow],
    running: ExitStack,
) -> CallRow:
    """Store an attempt's outcome. If it cannot be stored yet, that goes on in the background."""

    def record_late() -> None:
        give_up = Deadline.after(_OUTAGE)
        with running:
            while True:
                try:
                    record()
                    return
                except StorageError as error:
                    if give_up.left() <= 0 or store.database.closed:
                        log.warning(
                            "The outcome of action %s was not stored: %s", claimed.id, error
                        )
                        return
                    time.sleep(_SILENT_WAIT / 4)

    stored = False
    try:
        if wait([attempt.future], _GRACE).done:
            row, stored = record(), True
            running.close()
            return row
        if not attempt.has_time:
            return conclude(store, claimed, "unknown", Cause("Its tool did not answer in time."))
        # The run was cancelled, and the tool goes on without it. Show that it is alive.
        running.callback((lease := Lease(store.database).take()).release)
        calls.hand_over(store.database, claimed, lease.holder)
        return claimed
    finally:
        if not stored:
            attempt.future.add_done_callback(lambda _: spawn(record_late))


def _record(store: TaskStore, attempt: Attempt, claimed: CallRow, was_unknown: bool) -> CallRow:
    """Store how an attempt has ended."""
    raised = attempt.future.exception()
    if raised is None and not isinstance(result := attempt.future.result(), Later):
        return conclude(store, claimed, "done", Cause("Its tool returned."), result=result)
    if later := result if raised is None else None if was_unknown else attempt.interrupted:
        return note_later(store, claimed, later)
    assert raised
    error = classify(raised)
    what = f"Its tool failed: {error.code}." if attempt.began else "Its tool was not entered."
    # A refusal speaks for this attempt alone, and not for an earlier one that is in doubt.
    if was_unknown or (attempt.began and not attempt.refused):
        return conclude(store, claimed, "unknown", Cause(f"{what} It may have taken effect."))
    final = attempt.began and error.code not in RETRYABLE
    status: State = "not_done" if final else "retry"
    return conclude(store, claimed, status, Cause(what), error=[error.code, error.message])


def note_later(store: TaskStore, claimed: CallRow, later: Later) -> CallRow:
    """Store that a write's tool has returned `Later`, or has called `interrupt()`."""
    with store.event(durable=True, fenced=False):
        row = calls.get(store.database, claimed.id) or claimed
        return begin_wait(store.database, row, later) if row.is_unchanged(claimed) else row


def conclude(
    store: TaskStore, claimed: CallRow, status: State, cause: Cause, **changes: Any
) -> CallRow:
    """Store an outcome. `done` is a fact, whenever it arrives; the rest speak of one claim only."""
    with store.event(durable=True, fenced=False):
        row = calls.get(store.database, claimed.id) or claimed
        is_open = row.status in ("started", "unknown") and row.claims == claimed.claims
        if status not in moves.MOVES.get(row.status, ()) or not (is_open or status == "done"):
            return row
        said = changes["error"][1] if "error" in changes else cause.what
        changes = {"reason": None if status == "done" else said, "settled_by": cause.by} | changes
        return moves.move(store.database, row, status, cause, **changes)


async def await_rival(context: CallContext, row: CallRow, timeout: float) -> CallRow:
    """Return a started write once another run's attempt at it is over, or cannot be waited for.

    If that run's process has gone, the write is marked as unknown.
    """
    store, database = context.store, context.store.database
    give_up, silent = store.deadline.within(timeout), Deadline.after(_SILENT_WAIT)

    def look() -> tuple[CallRow, bool]:
        now = calls.get(database, row.id) or row
        if now.status != "started":
            return now, False
        if living(database, [now.holder or ""]):
            return now, give_up.left() > 0
        if silent.left() > 0 and calls.is_running(database, now):
            return now, True
        with store.event(durable=True):
            return moves.note_crash(database, calls.get(database, row.id) or row), False

    while (found := await store.run(look))[1]:
        await asyncio.sleep(_POLL)
    return found[0]


async def reconcile(row: CallRow, contract: Contract, context: CallContext) -> None:
    """Ask the tool's service what became of an unknown write, if it can be asked."""
    store = context.store
    if row.status != "unknown" or contract.reconcile is None:
        return
    # Looked at first: "not done" means nothing while an earlier attempt may yet do it.
    running = await store.run(calls.is_running, store.database, row)
    grace = max(0.0, 1.0 - store.deadline.left())  # worth a second, even if the time is up
    try:
        found = await ask_hook(
            contract.reconcile, row.id, context=context, timeout=contract.timeout, grace=grace
        )
    except Exception as error:
        await context.report(f"Reconciling {contract.name}", error)
        return
    if found is None or found is False:
        if not running:
            cause = Cause("It was found that this did not take effect.", "reconcile")
            await store.run(conclude, store, row, "retry", cause)
    elif failure_in(found):
        await context.report(f"Reconciling {contract.name}", RuntimeError("It returned an error."))
    elif (result := await on_thread(plain, found, contract.fields)) not in ([], {}, "", 0):
        cause = Cause("It was found that this took effect.", "reconcile")
        await store.run(partial(conclude, store, row, "done", cause, result=result))
