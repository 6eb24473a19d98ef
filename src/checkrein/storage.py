"""What an operator does with stored threads. It needs no agent, and asks for no principal."""

import os
from datetime import timedelta
from types import EllipsisType
from typing import Any, Self

from checkrein.errors import ThreadBusy, UsageError
from checkrein.redaction import Redactor
from checkrein.runtime.settings import COUNT, NONE, TEXT, check_settings, instance_of
from checkrein.state import gauges, ledger
from checkrein.state.budget import Stop
from checkrein.state.database import open_database
from checkrein.state.journal import Journal
from checkrein.state.lease import SECONDS, Lease
from checkrein.state.ledger import UNSETTLED, Action
from checkrein.state.principal import Principal, tenant_key
from checkrein.state.records import Settled
from checkrein.state.tasks import TaskInfo, find_tasks, latest_tasks
from checkrein.state.upgrade import adopt_old_tasks
from checkrein.state.waits import OPEN, Wait, find_waits
from checkrein.tools.values import plain
from checkrein.trace.records import Trace, announce, load_trace

_PARTS = {  # of a thread, by table, in the order in which they are deleted
    **dict.fromkeys(("trace", "results"), "task IN (SELECT id FROM rein_tasks WHERE thread = ?)"),
    **dict.fromkeys(
        ("actions", "waits", "attachments", "words", "origins", "gauges"), "thread = ?"
    ),
    "threads": "id = ?",
    "tasks": "thread = ?",
}


class Storage:
    """Stored threads, as an operator sees them. Its methods block, and check no principal.

    Args:
        location: A SQLite path, a `postgresql://` address, or `None` for a temporary storage.
        create: Whether to create a storage that does not exist.
    """

    def __init__(self, location: str | os.PathLike[str] | None, *, create: bool = True) -> None:
        self._database = open_database(location, create=create)
        adopt_old_tasks(self._database)

    def threads(
        self,
        *,
        principal: Principal | None = None,
        tenant: str | None = None,
        stop: Stop | str | None = None,
        limit: int | None = None,
        after: str | None = None,
        newest_first: bool = False,
    ) -> list[TaskInfo]:
        """Return the latest task of each thread, in the order in which those tasks began.

        For the next page, pass the `id` of this page's last task as `after`.
        """
        kinds = {"principal": instance_of(Principal) | NONE, "limit": COUNT | NONE}
        check_settings("threads()", locals(), **kinds, after=TEXT | NONE)
        if stop is not None and stop not in [*Stop]:
            raise UsageError(f"stop is one of {', '.join(Stop)}, not {stop!r}.")
        whose = {} if tenant is None else {"tenant": tenant_key(tenant)}
        if principal and whose and whose["tenant"] != tenant_key(principal.tenant):
            return []
        filters = {"owner": principal.key} if principal else whose
        filters |= {"stop": str(stop)} if stop else {}
        return latest_tasks(self._database, filters, limit, after, newest_first)

    def tasks(self, thread_id: str) -> list[TaskInfo]:
        """Return all tasks of a thread.

        Each has `id`, `thread_id`, `principal`, `stop`, `pending`, `waiting`, `usage` and
        `updated`. `stop` is `None` while a task runs, and after its process has died.
        """
        if found := find_tasks(self._database, "thread = ? AND parent IS NULL", thread_id):
            return found
        raise UsageError(f"There is no thread {thread_id!r}. {self._database.name} was searched.")

    def pending(self, *, tenant: str | EllipsisType | None = ...) -> list[Action]:
        """Return the actions that await a decision, oldest first. The list is not paged.

        Without `tenant`, it covers all tenants. `tenant=None` selects principals who have none.
        """
        return [wait.action for wait in self._open("approval", tenant)]

    def waiting(self, *, tenant: str | EllipsisType | None = ...) -> list[Wait]:
        """Return the calls that wait for a result, oldest first."""
        return self._open("result", tenant)

    def _open(self, kind: str, tenant: object) -> list[Wait]:
        where = f"w.kind = ? AND {OPEN}"
        if tenant is ...:
            return find_waits(self._database, where, kind)
        return find_waits(self._database, f"{where} AND w.tenant = ?", kind, tenant_key(tenant))

    def trace(self, task_id: str) -> Trace:
        """Return the trace of a task."""
        if trace := load_trace(self._database, task_id):
            return trace
        raise UsageError(f"There is no task {task_id!r} in this storage.")

    def actions(self, thread_id: str | None = None) -> list[Action]:
        """Return the ledger, or one thread's part of it."""
        if thread_id is None:
            return ledger.find_actions(self._database, "1 = 1")
        return ledger.find_actions(self._database, "thread = ?", thread_id)

    def unsettled(self) -> list[Action]:
        """Return the writes whose outcome is unknown, but not those that are still running."""
        live = (
            "SELECT 1 FROM rein_leases WHERE expires >= {now} "
            "AND name IN (thread, thread || '/' || task, 'action:' || id) UNION ALL "
            f"SELECT 1 FROM rein_waits AS w WHERE w.id = rein_actions.id AND {OPEN}"
        )
        where = f"status = 'unknown' OR (status = 'started' AND NOT EXISTS ({live}))"
        return ledger.find_actions(self._database, where)

    def settle(
        self, action_id: str, *, done: bool, result: Any = None, by: str | None = None
    ) -> None:
        """Record whether an unknown write took effect. If it did not, `resume` runs it."""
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
        """Lift the halt of all work, or of one tool."""

        def lift(halts: Any, _: float) -> tuple[Any, None]:
            (halts := halts or {}).pop(tool or gauges.EVERYTHING, None)
            return halts, None

        gauges.change(self._database, gauges.HALT, lift)

    def halts(self) -> dict[str, str]:
        """Return the reason for each halt, by tool. `*` stands for all work."""
        return gauges.read(self._database, gauges.HALT) or {}

    def delete(self, thread_id: str) -> None:
        """Erase a thread with everything that belongs to it, unless it has an unsettled action."""
        self.tasks(thread_id)
        if not self._delete(thread_id):
            raise UsageError(f"Thread {thread_id!r} has an unsettled action. Settle it first.")
        self._database.scrub()

    def prune(self, older_than: timedelta) -> list[str]:
        """Erase idle threads, except those with a waiting or unsettled call. Return their ids."""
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
            if idle_since and (
                find_tasks(database, "thread = ? AND updated > ?", thread, idle_since)
                or find_waits(database, f"w.thread = ? AND {OPEN}", thread)
            ):
                return False
            # Checkpoints go first, so that an interrupted deletion never leaves a thread that
            # could be resumed without its ledger; its tasks go last, so that it is still found.
            delegated = "SELECT opening FROM rein_tasks WHERE thread = ? AND parent IS NOT NULL"
            for (address,) in [(thread,), *database.rows(delegated, (thread,))]:
                database.saver.delete_thread(address)
            for table, where in _PARTS.items():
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
