"""What an operator does with stored threads. It needs no agent, and asks for no principal."""

import os
from datetime import timedelta
from typing import Any, Self

from checkrein.errors import ThreadBusy, UsageError
from checkrein.redaction import Redactor
from checkrein.state import gauges, ledger
from checkrein.state.budget import Stop
from checkrein.state.database import open_database
from checkrein.state.journal import Journal
from checkrein.state.lease import SECONDS, Lease
from checkrein.state.ledger import UNSETTLED, Action
from checkrein.state.records import Settled
from checkrein.state.tasks import TaskInfo, find_tasks
from checkrein.tools.values import plain
from checkrein.trace.records import Trace, announce, load_trace


class Storage:
    """`location` is None, a SQLite path or a PostgreSQL address."""

    def __init__(self, location: str | os.PathLike[str] | None, *, create: bool = True) -> None:
        self._database = open_database(location, create=create)

    def threads(self) -> list[TaskInfo]:
        """The latest task of each thread, oldest first."""
        return find_tasks(
            self._database, "seq IN (SELECT max(seq) FROM rein_tasks GROUP BY thread)"
        )

    def tasks(self, thread_id: str) -> list[TaskInfo]:
        if found := find_tasks(self._database, "thread = ?", thread_id):
            return found
        raise UsageError(f"There is no thread {thread_id!r} in this storage.")

    def trace(self, task_id: str) -> Trace:
        if trace := load_trace(self._database, task_id):
            return trace
        raise UsageError(f"There is no task {task_id!r} in this storage.")

    def actions(self, thread_id: str | None = None) -> list[Action]:
        if thread_id is None:
            return ledger.find_actions(self._database, "1 = 1")
        return ledger.find_actions(self._database, "thread = ?", thread_id)

    def unsettled(self) -> list[Action]:
        """Writes whose outcome is unknown. Those that a live run is carrying out are left out."""
        live = (
            "SELECT 1 FROM rein_leases WHERE expires >= {now} "
            "AND name IN (thread, thread || '/' || task)"
        )
        where = f"status = 'unknown' OR (status = 'started' AND NOT EXISTS ({live}))"
        return ledger.find_actions(self._database, where)

    def settle(
        self, action_id: str, *, done: bool, result: Any = None, by: str | None = None
    ) -> None:
        """Say what became of an unknown write. If it was not done, resuming carries it out."""
        if not isinstance(done, bool):
            raise UsageError(f"done is True or False, not {done!r}.")
        database = self._database
        action = next((action for action in self.unsettled() if action.id == action_id), None)
        if action is None:
            known = ledger.get_action(database, action_id)
            why = f"is {known.status}" if known else "is not in this storage"
            raise UsageError(f"Action {action_id!r} {why}, so there is nothing to settle.")
        if not done and ledger.is_running(database, action):
            raise ThreadBusy(
                f"The tool of action {action_id} is still running, and may yet do it. "
                f"If its process has ended, try again in {SECONDS:g} seconds."
            )
        status: ledger.Status = "done" if done else "not_done"
        ledger.advance_epoch(database)
        if not ledger.conclude(database, action, status, plain(result), by or "operator"):
            raise UsageError(f"Action {action_id!r} has just changed. Look at it again.")
        journal = Journal(database, action.task_id, action.thread_id, Redactor(), announce)
        journal.add(Settled(action.step, action_id, status, by))

    def halt(self, tool: str | None = None, *, reason: str = "") -> None:
        """Stop all work, or one tool, in every process on this storage before its next call."""
        entry = {tool or gauges.EVERYTHING: reason}
        gauges.change(self._database, gauges.HALT, lambda old, _: ((old or {}) | entry, None))

    def unhalt(self, tool: str | None = None) -> None:
        def lift(halts: Any, now: float) -> tuple[Any, None]:
            return {
                k: v for k, v in (halts or {}).items() if k != (tool or gauges.EVERYTHING)
            }, None

        gauges.change(self._database, gauges.HALT, lift)

    def halts(self) -> dict[str, str]:
        """The reason for each halt, by tool. `*` stands for all work."""
        return gauges.read(self._database, gauges.HALT) or {}

    def delete(self, thread_id: str) -> None:
        """Erase a thread: its checkpoints, results, traces and actions."""
        self.tasks(thread_id)
        if not self._delete(thread_id):
            raise UsageError(f"Thread {thread_id!r} has an unsettled action. Settle it first.")
        self._database.scrub()

    def prune(self, older_than: timedelta) -> list[str]:
        """Erase threads that have been idle so long, but none that awaits a person."""
        idle = self._database.rows(
            "SELECT thread, max(updated) FROM rein_tasks GROUP BY thread "
            "HAVING max(updated) <= {now} - ?",
            (older_than.total_seconds(),),
        )
        erased = []
        for thread, updated in idle:
            try:
                if self._delete(thread, idle_since=updated):
                    erased.append(thread)
            except ThreadBusy:
                continue
        if erased:
            self._database.scrub()
        return erased

    def _delete(self, thread: str, idle_since: float | None = None) -> bool:
        database = self._database
        lease = Lease(database, thread)
        try:
            if ledger.find_actions(database, f"thread = ? AND {UNSETTLED}", thread):
                return False
            for last in find_tasks(database, "thread = ?", thread)[-1:] if idle_since else ():
                if last.stop == Stop.awaiting_approval or last.updated > (idle_since or 0):
                    return False
            # Checkpoints go first, so that an interrupted deletion never leaves a thread that
            # could be resumed without its ledger; its tasks go last, so that it is still found.
            database.saver.delete_thread(thread)
            of_thread = "task IN (SELECT id FROM rein_tasks WHERE thread = ?)"
            for table, where in (
                *(("trace", of_thread), ("results", of_thread), ("actions", "thread = ?")),
                *(("gauges", "thread = ?"), ("threads", "id = ?"), ("tasks", "thread = ?")),
            ):
                database.rows(f"DELETE FROM rein_{table} WHERE {where}", (thread,))
            return True
        finally:
            lease.release()

    def close(self) -> None:
        self._database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
