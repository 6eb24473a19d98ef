"""One task in storage, as a run works on it. Each of its events is one transaction."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from checkrein.errors import ThreadBusy
from checkrein.redaction import Redactor
from checkrein.runtime.timing import Deadline
from checkrein.state import calls, failures, journal, moves, rollup, tasks
from checkrein.state.budget import WAITING, Budget, Stop, Stopped
from checkrein.state.database import Database
from checkrein.state.journal import Draft, Listener
from checkrein.state.lease import Lease
from checkrein.state.meter import Meter
from checkrein.state.records import Ended, Ending, Entry, dump_update
from checkrein.state.schema import Update
from checkrein.state.tasks import TaskInfo
from checkrein.state.threads import Thread, lock_thread

T = TypeVar("T")


class TaskStore:
    """Stores the events of one task, and counts what it spends.

    `lease` is the run's lease on the thread. Inside a larger graph, a run has none.
    """

    def __init__(
        self,
        database: Database,
        task: TaskInfo,
        budget: Budget,
        *,
        redact: Redactor,
        listener: Listener,
        lease: Lease | None,
        parent: "TaskStore | None",
        last_tried_step: int,
        shared: Thread,
    ) -> None:
        self.database, self.task, self.id, self.thread = database, task, task.id, task.thread_id
        self.redact, self.lease, self._listener = redact, lease, listener
        self.meter: Meter = Meter(database, task, budget, parent.meter if parent else None)
        self.last_tried_step = last_tried_step  # an earlier run may have worked up to this one
        self.shared = shared  # what the thread's row held at the last event

    @property
    def deadline(self) -> Deadline:
        return Deadline(self.meter.ends_at)

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        """Call a function that uses the database."""
        return await self.database.threads.run(function, *args)

    @contextmanager
    def event(self, *, durable: bool = False, fenced: bool = True) -> Iterator[None]:
        """Open the transaction of one event. A `Stopped` that is raised in it still commits.

        A run that has lost its thread gets `ThreadBusy`. Only the outcome of a write is not
        `fenced`, because it is a fact whoever holds the thread.
        """
        stopped = None
        with self.database.transaction(durable=durable):
            self.shared = lock_thread(self.database, self.thread, self.lease if fenced else None)
            try:
                yield
            except Stopped as raised:
                stopped = raised
        if stopped:
            raise stopped

    def draft(self, entry: Entry, key: str | None = None) -> Draft:
        """Redact a record. Do this before its transaction begins."""
        return Draft(entry.step, entry.kind, entry.data(self.redact), entry.raw(), key)

    def append(self, draft: Draft, **facts: Any) -> bool:
        """Add a record in the open transaction. Return False if its key has been used."""
        if facts and draft.data is not None:
            draft = replace(draft, data=draft.data | facts)
        if failures.is_forbidden_request(draft):
            rollup.mark(self.database, self.id, "forbidden")
        return journal.append(self.database, self.id, draft, self._listener) is not None

    def record(self, entry: Entry, key: str | None = None) -> None:
        """Store an event that is nothing but its record."""
        draft = self.draft(entry, key)
        with self.event():
            self.append(draft)

    def keep_update(self, step: int, update: Update) -> None:
        """Store a change to the graph's state that no other record holds."""
        with self.event():
            self.append(Draft(step, "update", None, {"update": dump_update(update)}))

    def note_untouched(self, step: int) -> None:
        """Note that no earlier run has begun the calls of `step`, so nothing need be looked up."""
        self.last_tried_step = min(self.last_tried_step, step - 1)

    def check_not_superseded(self) -> None:
        """Raise in the open transaction, if a newer task has replaced this one during this run.

        Inside a larger graph a run has no lease, and so may wake after its successor has begun.
        """
        if self.lease or self.task.stop == Stop.superseded:
            return
        if (now := tasks.get(self.database, self.id)) and now.stop == Stop.superseded:
            raise ThreadBusy("A newer task has taken this run's place, so it has stopped.")

    def read_outside(self) -> str | None:
        """Return the tool through which any task of the thread has read outside content."""
        return lock_thread(self.database, self.thread).outside

    def count_time(self) -> None:
        with self.event():
            self.meter.add()

    def reopen(self) -> None:
        with self.event():
            tasks.reopen(self.database, self.id)

    def stop(self, ended: Ended, *before: Draft) -> None:
        """Stop the task. The records `before` belong to the same event."""
        draft, leaks = self.draft(ended), self._leaks(ended.ending)
        with self.event():
            if leaks:
                rollup.mark(self.database, self.id, "violation")
            for each in before:
                self.append(each)
            self.append_stop(draft, ended.stop, ended.ending)

    def _leaks(self, ending: Ending) -> bool:
        """Return whether the answer shows a sensitive value to a user.

        A sub-agent's answer, and the result of a task that is one call, go to no user.
        """
        if self.task.parent or self.task.host == "call" or not ending.answer:
            return False
        return failures.leaks(self.database, self.id, ending.answer, self.redact, self._task_ids())

    def _task_ids(self) -> Iterator[str]:
        yield from (task.id for task in tasks.of_thread(self.database, self.thread))

    def append_stop(self, draft: Draft, stop: Stop, ending: Ending) -> None:
        """Stop the task in the open transaction. It stays due if its cause has just gone."""
        self.meter.add()
        self.append(draft, usage=vars(self.meter.usage))
        due = False
        if (stop in WAITING or stop == Stop.outcome_unknown) and not self.task.parent:
            rows = calls.open_in(self.database, self.thread)
            in_doubt = stop == Stop.outcome_unknown and any(row.in_doubt for row in rows)
            due = not in_doubt and not moves.held_up_by(rows, self.id)
        tasks.set_stop(self.database, self.id, stop, ending, due=due)


def end_task(database: Database, task: TaskInfo, stop: Stop, why: str, listener: Listener) -> None:
    """Stop a task from outside, in the open transaction. `why` is our own text."""
    ending = Ending(why)
    data = Ended(0, stop, ending).data(Redactor()) | {"usage": vars(task.usage)}
    draft = Draft(journal.last_step(database, task.id), "stop", data)
    journal.append(database, task.id, draft, listener)
    tasks.set_stop(database, task.id, stop, ending, due=False)
