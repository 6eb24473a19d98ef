"""Follows the threads that have open streams. One loop asks the database about all of them."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from fastapi.concurrency import run_in_threadpool

from checkrein import CheckreinError, Principal
from checkrein.server.conversations import Snapshot, read_snapshot
from checkrein.server.host import Host
from checkrein.server.problems import log

POLL = 0.25  # seconds between two looks at the database, however many streams are open


@dataclass
class Watched:
    """One thread, shared by its streams. It is read once for each change."""

    bells: set[asyncio.Event] = field(default_factory=set)  # one for each stream
    revision: str | None = None
    snapshot: Snapshot | None = None
    is_stale: bool = True
    reading: asyncio.Lock = field(default_factory=asyncio.Lock)


class Watcher:
    """It lives on the server's event loop."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._watched: dict[str, Watched] = {}
        self._polling: asyncio.Task[None] | None = None
        self._relays: set[asyncio.Task[None]] = set()
        self.drafts: dict[str, str] = {}  # the reply that a run of this worker is writing

    @contextmanager
    def watch(self, thread: str) -> Iterator[asyncio.Event]:
        """Give an event that is set whenever the thread or its draft has changed."""
        watched = self._watched.setdefault(thread, Watched())
        watched.bells.add(bell := asyncio.Event())
        watched.is_stale = True  # this reader may have just changed the thread
        if not self._polling or self._polling.done():
            self._polling = asyncio.create_task(self._poll())
        try:
            yield bell
        finally:
            watched.bells.discard(bell)
            if not watched.bells:
                del self._watched[thread]

    async def snapshot(self, thread: str) -> Snapshot | None:
        """Return a watched thread as it stands, or None if it has been erased."""
        watched = self._watched[thread]
        async with watched.reading:
            if watched.is_stale:
                watched.is_stale = False
                try:
                    watched.snapshot = await run_in_threadpool(read_snapshot, self._host, thread)
                except BaseException:
                    watched.is_stale = True
                    raise
        return watched.snapshot

    def ring(self, thread: str, *, is_stale: bool = True) -> None:
        if watched := self._watched.get(thread):
            watched.is_stale |= is_stale
            for bell in watched.bells:
                bell.set()

    async def _poll(self) -> None:
        while asked := dict(self._watched):
            try:
                found = await asyncio.to_thread(self._host.storage.revisions, [*asked])
            except CheckreinError as error:
                log.warning("Open streams get no news until the storage is back: %s", error)
                await asyncio.sleep(10 * POLL)
                continue
            for thread, watched in asked.items():
                if watched.revision != (revision := found.get(thread, "")):
                    watched.revision = revision
                    self.ring(thread)
            await asyncio.sleep(POLL)

    def relay(self, thread: str, owner: Principal) -> None:
        """Pass on, word by word, the replies of a task that this worker has just started."""
        self._relays.add(task := asyncio.create_task(self._relay(thread, owner)))
        task.add_done_callback(self._relays.discard)
        self.ring(thread)

    async def _relay(self, thread: str, owner: Principal) -> None:
        step, text = 0, ""
        try:
            async for event in self._host.agent.aattach(thread, principal=owner):
                if event.type == "text":
                    text = (text if event.step == step and not event.retract else "") + event.text
                    step = event.step
                else:
                    text = ""
                self.drafts[thread] = text
                self.ring(thread, is_stale=event.type != "text")
        except CheckreinError as error:
            log.info("Thread %r is no longer followed word by word: %s", thread, error)
        finally:
            self.drafts.pop(thread, None)
            self.ring(thread)

    def close(self) -> None:
        for task in (*self._relays, self._polling):
            if task:
                task.cancel()
