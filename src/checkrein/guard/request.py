"""One run: what its caller asked for, and the handle by which it is watched and stopped."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypedDict, TypeVar, cast

from langchain_core.runnables import RunnableConfig

from checkrein.errors import StorageError, ThreadBusy, UsageError
from checkrein.events import Event
from checkrein.guard.config import GuardConfig
from checkrein.runtime.digests import digest
from checkrein.runtime.feed import Feed
from checkrein.runtime.settings import NONE, TEXT, ZONE, check_settings, instance_of
from checkrein.state.budget import Budget, Stop, Stopped
from checkrein.state.lease import Lease
from checkrein.state.principal import Principal
from checkrein.state.records import CANCELLED, GAVE_UP
from checkrein.state.store import TaskStore

T = TypeVar("T")

REQUEST = "request:"  # starts the id of a message that came with a `request_id`
_CONFIG = ("callbacks", "tags", "metadata", "run_name", "run_id", "configurable")
_ADDRESS = ("checkpoint_id", "checkpoint_ns", "checkpoint_map")


class CommonOptions(TypedDict, total=False):
    principal: Principal | None
    deps: Any
    config: RunnableConfig | None


class CallOptions(CommonOptions, total=False):
    thread_id: str | None
    request_id: str | None
    budget: Budget | None


class UndoOptions(CommonOptions, total=False):
    by: Principal | None


class ResumeOptions(CommonOptions, total=False):
    approve: Iterable[str]
    reject: Mapping[str, str] | Iterable[str]
    edit: Mapping[str, Mapping[str, Any]]
    approver: str | Principal | None
    results: Mapping[str, Any]


class DecideOptions(TypedDict, total=False):
    approver: str | Principal | None
    reason: str
    edit: Mapping[str, Any] | None
    revision: int | Mapping[str, int] | None
    deps: Any
    deps_for: Callable[[Principal], Any] | None
    config: RunnableConfig | None


class QuotaScope(TypedDict, total=False):
    thread_id: str
    task_id: str
    args: Mapping[str, Any]


@dataclass(frozen=True)
class RunRequest:
    """Who is asking, in which thread, and with what. None of it is stored."""

    principal: Principal
    thread_id: str
    deps: Any = None
    approver: Principal | None = None  # who decides, if the host has authenticated them
    budget: Budget | None = None  # for a task that it opens
    config: RunnableConfig = field(default_factory=RunnableConfig)
    timezone: str | None = None  # the user's, for a task that it opens

    @property
    def is_own_decision(self) -> bool:
        """Whether a decision that it brings is the user's own, and not a second person's."""
        return not self.approver or self.approver.key == self.principal.key


class RunHandle:
    """The live side of a run: its lease, its events and its Stop button. For the agent loop.

    Args:
        loop: The caller's event loop, on which async tools and hooks run.
        feed: Where its events go.
    """

    def __init__(
        self, loop: asyncio.AbstractEventLoop | None = None, feed: Feed | None = None
    ) -> None:
        self._loop: Callable[[], asyncio.AbstractEventLoop | None] = lambda: loop
        self.feed = feed
        self.lease: Lease | None = None  # on its thread
        self.thread_is_new = False  # nothing was stored in its thread before
        self.store: TaskStore | None = None  # of the task that it is working on
        self.opened: Future[None] = Future()  # its task is stored, and so can be recovered
        self.admitted: Future[None] = Future()  # it has left the queue of runs
        self.began = False  # it has opened a task, so its feed holds all of that task's events
        self.stopping = False
        self.has_caller = True  # somebody waits for it, so it is cancelled if they give up
        self.why_stopped = CANCELLED
        self.resting: object | None = None  # set while a graph's stream waits for its reader
        self._root = self
        self._committed = False
        self._driving: asyncio.Task[Any] | None = None

    @property
    def loop(self) -> asyncio.AbstractEventLoop | None:
        return self._root._loop()

    def use_loop(self, loop: asyncio.AbstractEventLoop | None) -> None:
        self._loop = lambda: loop

    def leave_to_recover(self) -> None:
        """Store no stop if the run is cut off. That is for work that no user is waiting for."""
        self.has_caller = False

    def outlive(self, loop: asyncio.AbstractEventLoop | None, lasts: Callable[[], bool]) -> None:
        """Go on with no caller, and use the caller's loop only while it `lasts`."""
        self._loop, self.has_caller = lambda: loop if lasts() else None, False

    def below(self, feed: Feed | None, lease: Lease | None) -> "RunHandle":
        """Return the handle of a sub-agent's run, which stops with this one."""
        child = RunHandle(None, feed)
        child.lease, child._root = lease, self._root
        return child

    def note_lease(self, lease: Lease, *, thread_is_new: bool) -> None:
        self.lease, self.thread_is_new = lease, thread_is_new

    def work_on(self, store: TaskStore, *, began: bool = False) -> None:
        self.store, self.began, self.thread_is_new = store, self.began or began, False
        self.note_opened()

    @contextmanager
    def rest(self) -> Iterator[None]:
        self.resting = object()
        yield
        self.resting = None

    def emit(self, event: Event) -> None:
        if self.feed:
            self.feed.put(event)

    def take_time(self) -> tuple[str, float] | None:
        return self.store.meter.take_time() if self.store else None

    def count_time(self) -> None:
        if self.store:
            self.store.count_time()

    def note_opened(self) -> None:
        if not self.opened.done():
            self.opened.set_result(None)
            if self.stopping:
                self.stop()

    def admit(self) -> None:
        if not self.admitted.done():
            self.admitted.set_result(None)

    def commit(self) -> None:
        """Let the calls that were just decided run, even if a Stop comes first."""
        self._committed = True

    def stop(self) -> None:
        """End the run as `cancelled`, as soon as it has a task to end."""
        self.stopping = True
        self.admit()
        due = self.opened.done() and not self._committed
        if due and self._driving and not self._driving.cancelling():
            self._driving.cancel()

    async def before_step(self, store: TaskStore) -> None:
        """Heed a Stop that was put off, and wait for a slow reader of the events."""
        self._root._committed = False
        if self._root.stopping and not self._root._driving:  # the user's own call of the graph
            raise Stopped(Stop.cancelled, CANCELLED)
        if self._root.stopping:
            self._root.stop()
            await asyncio.sleep(0)  # yield, so that the cancellation is raised here
        if self.feed:
            await self.feed.keep_pace(store.deadline)

    async def drive(self, work: Coroutine[Any, Any, T], cut_off: Callable[[], Awaitable[T]]) -> T:
        """Await work that `stop` can end. `cut_off` then stores where it was, and stands for it."""
        driving = asyncio.create_task(work)
        self._driving = driving
        if self.stopping:
            self.stop()
        try:
            return await driving
        except asyncio.CancelledError:
            this = asyncio.current_task()
            if self.stopping and this and not this.cancelling():
                return await cut_off()
            if self.store and self._root is self:
                if self.has_caller and not self.stopping:
                    self.stopping, self.why_stopped = True, GAVE_UP
                with suppress(StorageError, ThreadBusy):
                    await cut_off()
            raise


def check_keywords(options: Mapping[str, Any], known: Any) -> None:
    if strange := options.keys() - known.__annotations__.keys():
        names = ", ".join(known.__annotations__)
        raise TypeError(f"Unexpected keyword argument {min(strange)!r}. There are: {names}.")


def request_of(default: GuardConfig, thread_id: object, options: Mapping[str, Any]) -> RunRequest:
    """Check a run's keywords. With no `thread_id`, the thread is new or follows `request_id`."""
    principal, request_id = options.get("principal"), options.get("request_id")
    if not isinstance(principal, Principal | None):
        raise UsageError(f"principal is a checkrein.Principal, not {principal!r}.")
    if request_id is not None and not (isinstance(request_id, str) and _is_name(request_id)):
        raise UsageError("A request id is a string of 1 to 256 printable characters.")
    default.check_request_id(request_id)
    budget, approver = options.get("budget"), options.get("approver")
    zone, given = options.get("timezone"), {"budget": budget, "timezone": options.get("timezone")}
    check_settings("A run", given, budget=instance_of(Budget) | NONE, timezone=ZONE | NONE)
    principal, config = principal or default.principal, checked_config(options.get("config") or {})
    named = config.get("configurable", {}).get("thread_id", thread_id)
    if thread_id is not None and str(named) != str(thread_id):
        raise UsageError(f"config names the thread {named!r}, but thread_id is {thread_id!r}.")
    if named is None:
        named = digest([principal.key, request_id])[:24] if request_id else secrets.token_hex(8)
    if not _is_name(str(named)):
        raise UsageError("A thread id is 1 to 256 printable characters.")
    check_settings("A decision", locals(), approver=instance_of(Principal) | TEXT | NONE)
    approver, deps = approver if isinstance(approver, Principal) else None, options.get("deps")
    deps = default.deps if deps is None else deps
    return RunRequest(principal, str(named), deps, approver, budget, config, zone)


def message_id(options: Mapping[str, Any]) -> str:
    request_id = options.get("request_id")
    return REQUEST + request_id if request_id else secrets.token_hex(12)


def _is_name(text: str) -> bool:
    return 0 < len(text) <= 256 and text.isprintable()


def checked_config(given: Any) -> RunnableConfig:
    if not isinstance(given, Mapping):
        raise UsageError(f"config is a dict such as {{'tags': [...]}}, not {given!r}.")
    address = given.get("configurable", {}).keys() & _ADDRESS
    if strange := (given.keys() - {*_CONFIG, "recursion_limit"}) | address:
        raise UsageError(f"config cannot set {min(strange)!r}. It takes: {', '.join(_CONFIG)}.")
    return cast(RunnableConfig, {name: given[name] for name in given.keys() & _CONFIG})
