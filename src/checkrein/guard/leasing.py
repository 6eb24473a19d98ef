"""Takes a thread's lease for a run, queues the run, and asks a run to stop."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakKeyDictionary

from checkrein.errors import Overloaded, StorageError, ThreadBusy
from checkrein.guard.config import GuardConfig
from checkrein.guard.limits import enclosing
from checkrein.guard.request import RunHandle, RunRequest
from checkrein.runtime.concurrency import WIND_DOWN, agent_loop, at_fork, wait_done
from checkrein.state import journal, lease, tasks
from checkrein.state.budget import SUSPENDED, WAITING, Stop
from checkrein.state.database import Database
from checkrein.state.lease import Lease, ask_to_stop, holder_of
from checkrein.state.principal import Principal
from checkrein.state.records import CANCELLED
from checkrein.state.store import end_task
from checkrein.state.threads import lock_thread, take_thread
from checkrein.trace.records import announce

POLL = 0.1  # seconds between two looks at what another process does
_ABANDONED = 0.5  # seconds with events unread, after which a stream gives way to a new run
_WAITING = 10  # runs that may wait, for each that may go on


@dataclass(frozen=True)
class LocalHolder:
    """The run of this process that holds a thread."""

    principal: Principal
    handle: RunHandle
    lease: Lease
    task: asyncio.Task[object] | None
    gone: Future[None] = field(default_factory=Future)

    @property
    def is_leaving(self) -> bool:
        return self.handle.stopping or bool(self.task and self.task.cancelling())


class _Queue:
    """Lets `capacity` runs go on at once. The rest wait, before their budgets start."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._going: set[RunHandle] = set()
        self._waiting: dict[RunHandle, None] = {}  # in the order of arrival

    @contextmanager
    def place(self, handle: RunHandle) -> Iterator[None]:
        if len(self._waiting) >= (most := self._capacity * _WAITING):
            raise Overloaded(
                f"This agent has {self._capacity:,} run(s) going and {most:,} waiting, "
                "so it has not started another. Try again later, or add workers."
            )
        self._waiting[handle] = None
        try:
            self._admit()
            yield
        finally:
            self._going.discard(handle)
            self._waiting.pop(handle, None)
            self._admit()

    def _admit(self) -> None:
        while self._waiting and len(self._going) < self._capacity:
            del self._waiting[handle := next(iter(self._waiting))]
            self._going.add(handle)
            handle.admit()


_holders: dict[tuple[Database, str], LocalHolder] = {}
_queues: WeakKeyDictionary[GuardConfig, _Queue] = WeakKeyDictionary()  # for the agent loop
at_fork(after_in_child=_holders.clear)
at_fork(after_in_child=_queues.clear)


def local_holder(database: Database, thread: str) -> LocalHolder | None:
    return _holders.get((database, thread))


@asynccontextmanager
async def leased_and_queued(
    config: GuardConfig, request: RunRequest, handle: RunHandle, *, create: bool = False
) -> AsyncIterator[None]:
    """Hold the thread for a run, and wait for its place in the queue.

    The thread is held during that wait too, so that the run can be found and stopped.
    """
    if enclosing.get():  # a tool has started this run, and must not wait for its own run's place
        handle.admit()
        async with leased(config, request, handle, create=create):
            yield
        return
    with _queues.setdefault(config, _Queue(config.capacity)).place(handle):
        async with leased(config, request, handle, create=create):
            await wait_done(handle.admitted)
            yield


@asynccontextmanager
async def leased(
    config: GuardConfig, request: RunRequest, handle: RunHandle, *, create: bool = False
) -> AsyncIterator[None]:
    """Hold the thread, or raise `ThreadBusy`. With `create`, a new one becomes the principal's."""
    threads = config.database.threads
    await config.toolbox.refresh()
    await make_way(config.database, request)
    holder = await threads.run(take, config, request, handle, create, asyncio.current_task())
    try:
        yield
    finally:
        if holder.lease.released:
            give_back(holder)
        else:
            await threads.run(give_back, holder)


def take(
    config: GuardConfig,
    request: RunRequest,
    handle: RunHandle,
    create: bool,
    task: asyncio.Task[object] | None = None,
) -> LocalHolder:
    """Check the thread's owner and take its lease, as one event. `give_back` must follow."""
    database, stop = config.database, partial(agent_loop().call_soon_threadsafe, handle.stop)
    taken = Lease(database, request.thread_id, on_cancel=stop, take_time=handle.take_time)
    existed = take_thread(database, taken, request.principal, create=create)
    handle.note_lease(taken, thread_is_new=not existed)
    holder = _holders[database, taken.name] = LocalHolder(request.principal, handle, taken, task)
    return holder


def give_back(holder: LocalHolder) -> None:
    """Free a thread. It uses the database, unless the lease has been released."""
    taken = holder.lease
    if not taken.released:
        with suppress(StorageError, ThreadBusy):
            holder.handle.count_time()
        taken.release()
    if _holders.get((taken.database, taken.name)) is holder:
        _holders.pop((taken.database, taken.name), None)
    with suppress(InvalidStateError):
        holder.gone.set_result(None)


async def make_way(database: Database, request: RunRequest) -> None:
    """Wait for a run of this process that is ending, or whose reader has walked away."""
    holder = local_holder(database, request.thread_id)
    if not holder or holder.principal.key != request.principal.key:
        return
    handle = holder.handle
    if handle.feed and time.monotonic() - handle.feed.resting_since > _ABANDONED:
        handle.stop()
    if holder.is_leaving:
        await wait_done(holder.gone, WIND_DOWN)
    elif rest := handle.resting:
        await wait_done(holder.gone, _ABANDONED)
        if handle.resting is rest:
            await database.threads.run(give_back, holder)


async def cancel(database: Database, thread: str) -> None:
    """Stop the thread's run, in whichever process it is, and its tasks that wait."""
    run = database.threads.run
    if holder := local_holder(database, thread):
        holder.handle.stop()
        await wait_done(holder.gone, WIND_DOWN)
    elif asked := await run(ask_to_stop, database, thread):
        give_up = time.monotonic() + lease.SECONDS + WIND_DOWN
        while await run(holder_of, database, thread) == asked and time.monotonic() < give_up:
            await asyncio.sleep(POLL)
    await run(_cancel_stored, database, thread)


def _cancel_stored(database: Database, thread: str) -> None:
    """Stop the tasks that a result, a decision, `recover` or an operator would take up."""
    with database.transaction():
        lock_thread(database, thread)
        is_running = holder_of(database, thread)
        for task in tasks.current(database, thread):
            is_suspended = task.stop in SUSPENDED
            if is_suspended and journal.find(database, task.id, "order"):
                continue  # an undo that another person has ordered is not the user's to end
            is_open = task.due or task.stop in WAITING or (is_suspended and task.latest)
            if is_open and (task.stop or not is_running):
                end_task(database, task, Stop.cancelled, CANCELLED, announce)
