"""Who holds each thread: taking it for a run, and asking the run that has it to stop."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from checkrein.errors import StorageError, ThreadBusy, UsageError
from checkrein.facade.capacity import queued
from checkrein.redaction import Redactor
from checkrein.runs.run import Caller
from checkrein.runtime.concurrency import WIND_DOWN, agent_loop, at_fork, wait_done
from checkrein.state import gauges, lease
from checkrein.state.budget import Stop
from checkrein.state.database import Database
from checkrein.state.journal import Journal
from checkrein.state.lease import Lease, holder_of
from checkrein.state.records import CANCELLED, Ended
from checkrein.state.tasks import LATEST, check_owner, find_tasks
from checkrein.trace.records import announce

POLL = 0.1  # seconds between two looks at what another process does
_ABANDONED = 0.5  # seconds with events unread, after which a stream gives way to a new run


@dataclass(frozen=True)
class Holder:
    caller: Caller
    task: asyncio.Task[object] | None
    gone: Future[None] = field(default_factory=Future)

    @property
    def is_leaving(self) -> bool:
        return self.caller.stopping or bool(self.task and self.task.cancelling())


_holders: dict[tuple[Database, str], Holder] = {}
at_fork(after_in_child=_holders.clear)


def local_holder(caller: Caller) -> Holder | None:
    return _holders.get((caller.setup.database, str(caller.thread_id)))


def check_thread(caller: Caller, *, claim: bool = False) -> None:
    if not check_owner(caller.setup.database, str(caller.thread_id), caller.principal, claim=claim):
        raise no_thread(caller)


def no_thread(caller: Caller) -> UsageError:
    return UsageError(f"There is no thread {caller.thread_id!r} in this storage. Check its id.")


@asynccontextmanager
async def holding(caller: Caller, *, claim: bool) -> AsyncIterator[None]:
    """A run holds its thread while it waits for a place, so that it can be found and stopped."""
    with queued(caller):
        async with leased(caller, claim=claim):
            if caller.turn:
                await wait_done(caller.turn)
            yield


@asynccontextmanager
async def leased(caller: Caller, *, claim: bool) -> AsyncIterator[None]:
    database, thread, home = caller.setup.database, str(caller.thread_id), agent_loop()

    def take() -> Lease:
        check_thread(caller, claim=claim)
        return Lease(database, thread, beat)

    def beat() -> None:
        caller.count_time()
        if caller.lease and gauges.read(database, f"cancel:{thread}") == caller.lease.holder:
            home.call_soon_threadsafe(caller.stop)

    def give_back(held: Lease, failed: bool) -> None:
        with suppress(StorageError, ThreadBusy):
            if failed:
                held.backlog.then(caller.count_time)
        held.release()

    await _make_way(caller)
    caller.lease, failed = await database.threads.run(take), True
    _holders[database, thread] = mine = Holder(caller, asyncio.current_task())
    try:
        yield
        failed = False
    finally:
        await database.threads.run(give_back, caller.lease, failed)
        if _holders.get((database, thread)) is mine:
            del _holders[database, thread]
        mine.gone.set_result(None)


async def _make_way(caller: Caller) -> None:
    if not (holder := local_holder(caller)) or holder.caller.principal.key != caller.principal.key:
        return
    if (feed := holder.caller.feed) and time.monotonic() - feed.resting_since > _ABANDONED:
        holder.caller.stop()
    if holder.is_leaving:
        await wait_done(holder.gone, WIND_DOWN)


async def cancel(caller: Caller) -> None:
    """Returns once the thread's run has stopped, in whichever process it was."""
    database, thread = caller.setup.database, str(caller.thread_id)
    await database.threads.run(check_thread, caller)
    if holder := local_holder(caller):
        holder.caller.stop()
        await wait_done(holder.gone, WIND_DOWN)
        return
    await cancel_elsewhere(database, thread)


async def cancel_elsewhere(database: Database, thread: str) -> None:
    """Stops a run of another process. It asks for no principal."""
    run = database.threads.run
    if token := await run(holder_of, database, thread):
        await run(gauges.change, database, f"cancel:{thread}", lambda *_: (token, None), thread)
        give_up = time.monotonic() + lease.SECONDS + WIND_DOWN
        while await run(holder_of, database, thread) == token and time.monotonic() < give_up:
            await asyncio.sleep(POLL)
    await run(_cancel_interrupted, database, thread)


def _cancel_interrupted(database: Database, thread: str) -> None:
    """A task whose process has died must not be recovered after its user has stopped it."""
    for (stopped,) in database.rows(
        f"UPDATE rein_tasks SET stop = ?, ending = ? WHERE thread = ? AND stop IS NULL "
        f"AND {LATEST} AND NOT EXISTS "
        "(SELECT 1 FROM rein_leases WHERE name = thread AND expires >= {now}) RETURNING id",
        (Stop.cancelled.value, json.dumps(vars(CANCELLED)), thread),
    ):
        [task] = find_tasks(database, "id = ?", stopped)
        journal = Journal(database, stopped, thread, Redactor(), announce)
        journal.add(Ended(journal.last_step(), Stop.cancelled, CANCELLED, task.usage))
