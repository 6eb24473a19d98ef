"""One task in storage: its meter, its journal and its stop."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

from checkrein.runtime.timing import Deadline
from checkrein.state.budget import Stop
from checkrein.state.database import Database
from checkrein.state.journal import Journal
from checkrein.state.lease import Lease
from checkrein.state.meter import Meter
from checkrein.state.records import Ended, Ending, Entry
from checkrein.state.tasks import find_tasks, set_stop

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class TaskStore:
    database: Database
    id: str
    thread: str
    meter: Meter
    journal: Journal
    learn: Callable[[Any], None]  # shows the journal's redactor values that it must mask later
    lease: Lease | None  # the facade holds one for the whole run, and a bare graph only to write
    lease_name: str
    address: str  # of its checkpoints and pins: its thread, unless it is a sub-agent's
    place: str  # where its agent stands in a larger graph
    reached: int  # the last step that the journal held when this process took the task up

    @property
    def deadline(self) -> Deadline:
        return Deadline(self.meter.ends_at)

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        """Call a function that uses the database."""
        if self.lease:
            return await self.database.threads.run(self.lease.backlog.then, function, *args)
        return await self.database.threads.run(function, *args)

    async def soon(self, function: Callable[[], object]) -> None:
        """Call it before this task next uses the database, and so before its next effect."""
        if self.lease:
            self.lease.backlog.add(function)
        else:
            await self.run(function)

    async def record(self, entry: Entry) -> None:
        await self.run(self.journal.add, entry)

    async def stop(self, step: int, stop: Stop, ending: Ending) -> None:
        def store() -> None:
            self.meter.add()
            tokens = self.journal.token_details()
            self.journal.add(Ended(step, stop, ending, replace(self.meter.usage, **tokens)))
            set_stop(self.database, self.id, stop, self.lease, **vars(ending), tokens=tokens)

        await self.run(store)

    async def restore(self, stop: Stop, ending: Ending) -> None:
        """A stop that the journal already holds."""

        def store() -> None:
            [task] = find_tasks(self.database, "id = ?", self.id)
            if (task.stop, task.ending.get("pending")) != (stop, ending.pending):
                tokens = self.journal.token_details()
                set_stop(self.database, self.id, stop, self.lease, **vars(ending), tokens=tokens)

        await self.run(store)

    async def reopen(self) -> None:
        await self.run(set_stop, self.database, self.id, None, self.lease)

    @asynccontextmanager
    async def held(self) -> AsyncIterator[Self]:
        """This store with a lease, which writes need."""
        if self.lease:
            yield self
            return
        lease = await self.run(Lease, self.database, self.lease_name, self.meter.add)
        try:
            yield replace(self, lease=lease)
            await lease.confirm()
        finally:
            await self.run(lease.backlog.then, lease.release)
