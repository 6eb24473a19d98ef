"""What an operator does with stored threads. It needs no agent, and asks for no principal."""

import math
import os
import textwrap
import warnings
from collections.abc import Collection
from datetime import timedelta
from types import EllipsisType
from typing import Any, Self, get_args
from zoneinfo import ZoneInfo

from checkrein.errors import ThreadBusy, UsageError, suggestion
from checkrein.runtime import shutdown
from checkrein.runtime.settings import (
    COUNT,
    FLAG,
    NAMES,
    NONE,
    SECONDS,
    TEXT,
    ZONE,
    Kind,
    check_settings,
    instance_of,
)
from checkrein.state import actions, calls, counters, halts, tasks
from checkrein.state.actions import Action, Listing, Status, Wait
from checkrein.state.budget import Stop
from checkrein.state.database import Database, check_readable, open_database
from checkrein.state.erasure import Receipt, erase_person
from checkrein.state.export import export_person
from checkrein.state.lease import check_free, release_all
from checkrein.state.overview import GROUPS, Figures, read_figures, report_violation
from checkrein.state.principal import Principal, as_names, tenant_key
from checkrein.state.settlement import settle
from checkrein.state.tasks import TaskInfo
from checkrein.state.threads import erase_thread, lock_if_stored
from checkrein.state.watching import Progress, progress, revisions
from checkrein.tools.values import plain
from checkrein.trace.records import Trace, announce, load_trace

Tenant = str | EllipsisType | None
_TENANT = Kind("a principal's tenant", lambda value: not isinstance(value, Principal))
_TIME = Kind("a time in seconds since the epoch", SECONDS.fits)
_GROUPS = Kind(f"some of {GROUPS}", lambda by: NAMES.fits(by) and as_names(by) <= {*GROUPS})


class Storage:
    """Stored threads, as an operator sees them. Its methods block, and check no principal.

    SQLite must be 3.35 or newer. A new file can be read only by its owner. To share it with a
    group, run `chmod 640`.

    Args:
        location: A SQLite path, a `postgresql://` address, or `None` for a temporary storage.
        create: Whether to create a storage that does not exist.
        key: The secret that encrypts it, of at least 16 characters. By default it is read from
            `CHECKREIN_KEY`. A storage that has data in clear needs `checkrein encrypt` first.
    """

    def __init__(
        self,
        location: str | os.PathLike[str] | None,
        *,
        create: bool = True,
        key: str | bytes | None = None,
    ) -> None:
        self._database = open_database(location, create=create, key=key)

    def threads(
        self,
        *,
        principal: Principal | None = None,
        tenant: Tenant = ...,
        stop: Stop | str | None = None,
        limit: int | None = None,
        after: str | None = None,
        newest_first: bool = False,
    ) -> list[TaskInfo]:
        """Return the latest task of each thread, in the order in which those tasks began.

        A `tenant` of `None` selects principals who have none.
        A task that went on after later messages counts as the latest again. For the next page,
        pass the `id` of this page's last task as `after`.
        """
        kinds = {"principal": instance_of(Principal) | NONE, "limit": COUNT | NONE}
        check_settings("threads()", locals(), **kinds, after=TEXT | NONE, tenant=_TENANT)
        if stop is not None and stop not in [*Stop]:
            raise UsageError(f"stop is one of {', '.join(Stop)}, not {stop!r}.")
        whose = {} if tenant is ... else {"tenant": tenant_key(tenant)}
        if principal and whose and whose["tenant"] != tenant_key(principal.tenant):
            return []
        filters = {"owner": principal.key} if principal else whose
        filters |= {"stop": str(stop)} if stop else {}
        found = tasks.latest_of_threads(self._readable(), filters, limit, after, newest_first)
        return tasks.with_calls(self._database, found)

    def tasks(self, thread_id: str) -> list[TaskInfo]:
        """Return all tasks of a thread.

        Each has `id`, `thread_id`, `principal`, `stop`, `pending`, `waiting`, `usage` and
        `updated`. `stop` is `None` while a task runs, and after its process has died.
        """
        if found := tasks.of_thread(self._readable(), thread_id):
            return tasks.with_calls(self._database, found)
        raise UsageError(f"There is no thread {thread_id!r}. {self._database.name} was searched.")

    def action(self, action_id: str) -> Action:
        """Return one action, whatever its status, with who asked and decided, when and why."""
        row = calls.get(self._readable(), str(action_id))
        if not row or not actions.is_action(row):
            raise UsageError(f"There is no action {str(action_id)[:64]!r} in this storage.")
        return actions.as_action(row)

    def actions(
        self,
        thread_id: str | None = None,
        *,
        status: Collection[Status] | Status | None = None,
        tenant: Tenant = ...,
        tool: str | None = None,
        limit: int | None = None,
        after: str | None = None,
        principal: Principal | None = None,
        since: float | None = None,
        until: float | None = None,
        newest_first: bool = False,
    ) -> list[Action]:
        """Return actions, oldest first.

        Args:
            thread_id: Only those of one thread.
            status: One status or several. By default it is the ledger: the writes that are
                `started`, `done`, `not_done`, `unknown` or `shadowed`.
            tenant: Only those of one tenant. `None` selects principals who have none.
            tool: Only those of one tool.
            limit: The size of a page.
            after: The `id` of the last action on the page before.
            principal: Only those that one user asked for.
            since: Only those asked for at or after this time, in seconds since the epoch.
            until: Only those asked for before this time.
            newest_first: Turn the order round.
        """
        wanted: Any = [status] if isinstance(status, str) else status
        if wanted is not None and (
            not isinstance(wanted, Collection) or {*wanted} - {*get_args(Status)}
        ):
            raise UsageError(f"status is a list of {', '.join(get_args(Status))}, not {status!r}.")
        which = {"thread": thread_id, "tenant": tenant, "tool": tool, "principal": principal}
        part = {"limit": limit, "after": after, "since": since, "until": until}
        page = _listing("actions()", **which, **part, newest_first=newest_first)
        return (
            []
            if wanted is not None and not wanted
            else actions.list_actions(self._readable(), page, wanted)
        )

    def pending(
        self, *, tenant: Tenant = ..., limit: int | None = None, after: str | None = None
    ) -> list[Action]:
        """Return the actions that await a decision. The keywords are as for `actions`."""
        return self.actions(status="pending", tenant=tenant, limit=limit, after=after)

    def waiting(self, *, tenant: Tenant = ...) -> list[Wait]:
        """Return the calls that wait for a result, oldest first."""
        return actions.list_waiting(self._readable(), _listing("waiting()", tenant=tenant))

    def unsettled(
        self, *, tenant: Tenant = ..., limit: int | None = None, after: str | None = None
    ) -> list[Action]:
        """Return the writes whose outcome is unknown, but not those that are still running."""
        page = _listing("unsettled()", tenant=tenant, limit=limit, after=after)
        return actions.list_unsettled(self._readable(), page)

    def stalled(
        self,
        *,
        tenant: Tenant = ...,
        idle_for: float = 120,
        limit: int | None = None,
        after: str | None = None,
    ) -> list[TaskInfo]:
        """Return the tasks that need `recover` or `resume`, oldest first.

        They have stopped with `model_error`, `halted` or `spend_cap`, or they should go on and
        nobody has been at work on them for `idle_for` seconds. The rest is as for `threads`.
        """
        _listing("stalled()", tenant=tenant, limit=limit, after=after)
        check_settings("stalled()", locals(), idle_for=SECONDS)
        whose = None if tenant is ... else tenant_key(tenant)
        found = tasks.stalled(self._readable(), whose, idle_for, limit, after)
        return tasks.with_calls(self._database, found)

    def overview(
        self,
        since: float = 0,
        until: float | None = None,
        *,
        tenant: Tenant = ...,
        by: Collection[str] = GROUPS,
        timezone: str | None = None,
    ) -> list[Figures]:
        """Return how the tasks went that began in some period, even if they were deleted since.

        Args:
            since: Its start in seconds since the epoch, rounded down to a quarter of an hour.
            until: Its end, rounded up in the same way. By default it has none.
            tenant: Only the tasks of one tenant. `None` selects principals who have none.
            by: Which of `day`, `tenant` and `release` to group by. Empty groups are left out.
            timezone: The one in which days begin. By default it is this machine's.
        """
        kinds = {"since": _TIME, "until": _TIME | NONE, "tenant": _TENANT, "by": _GROUPS}
        check_settings("overview()", locals(), **kinds, timezone=ZONE | NONE)
        end, zone = math.inf if until is None else until, ZoneInfo(timezone) if timezone else None
        whose = None if tenant is ... else tenant_key(tenant)
        return read_figures(self._readable(), since, end, whose, as_names(by), zone)

    def report_violation(self, task_id: str) -> None:
        """Record that a task made an unauthorised write or leaked data. It counts only once."""
        check_settings("report_violation()", locals(), task_id=TEXT)
        report_violation(self._readable(), task_id)

    def revisions(self, thread_ids: Collection[str]) -> dict[str, str]:
        """Return a value for each of these threads that exists. It changes when the thread does.

        One statement covers 1,000 threads, so one loop can watch every page that is open.
        """
        check_settings("revisions()", locals(), thread_ids=NAMES)
        return revisions(self._readable(), sorted(as_names(thread_ids)))

    def progress(self, thread_id: str) -> Progress | None:
        """Return the `tool` and `text` of the last `ctx.progress`, if nothing has followed it."""
        return progress(self._readable(), str(thread_id))

    def trace(self, task_id: str) -> Trace:
        """Return the trace of a task."""
        if trace := load_trace(self._readable(), task_id):
            return trace
        raise UsageError(f"There is no task {task_id!r} in this storage.")

    def settle(
        self,
        action_id: str,
        *,
        done: bool,
        result: Any = None,
        by: str | Principal | None = None,
        retry: bool = True,
        revision: int | None = None,
    ) -> None:
        """Record whether a write took effect, when that is unknown or its job never reported.

        To correct a mistaken settlement, settle the action again.

        Args:
            action_id: The action's id.
            done: Whether it took effect.
            result: What the model is told that it returned.
            by: Who found out.
            retry: Whether `resume` or `recover` is to carry out a write that was not done.
                `False` ends it for good.
            revision: The `revision` that the operator was shown. If the write has been tried again
                since, it raises.
        """
        check_settings(
            "settle()", locals(), action_id=TEXT, by=TEXT | instance_of(Principal) | NONE
        )
        check_settings("settle()", locals(), done=FLAG, retry=FLAG)
        status: calls.State = "done" if done else "retry" if retry else "not_done"
        name = by.id if isinstance(by, Principal) else by
        settle(self._readable(), action_id, status, plain(result), name, revision, announce)

    def ping(self) -> None:
        """Raise `StorageError` if the storage cannot be read, as when it has since got a key."""
        self._readable()

    def halt(self, tool: str | None = None, *, reason: str = "", tenant: Tenant = ...) -> None:
        """Stop all work, or one tool, in every process on this storage before its next call.

        With a `tenant`, the others go on. The writes of a halted tool can still be undone.
        """
        check_settings("halt()", locals(), tool=TEXT | NONE, reason=TEXT, tenant=_TENANT)
        halts.halt(self._readable(), halts.name_of(tool, tenant), reason)
        if tool and tool not in (known := halts.known_tools(self._database, tool)):
            _warn_of_unknown(f"tool {tool!r}", suggestion(tool, sorted(known)))
        if tenant is not ...:
            key = tenant_key(tenant)
            if key not in (known := halts.known_tenants(self._database, key)):
                _warn_of_unknown(f"tenant {key}", suggestion(key, sorted(known)))

    def unhalt(self, tool: str | None = None, *, tenant: Tenant = ...) -> None:
        """Lift the halt that has this tool and tenant, or this name in `halts`."""
        check_settings("unhalt()", locals(), tool=TEXT | NONE, tenant=_TENANT)
        halts.unhalt(self._readable(), halts.name_of(tool, tenant))

    def halts(self, *, tenant: Tenant = ...) -> dict[str, str]:
        """Return the reason for each halt, by tool. `*` stands for all work.

        A halt of one tenant has a name like `refund in tenant "north"`. With a `tenant`, only its
        own halts are returned, by tool.
        """
        check_settings("halts()", locals(), tenant=_TENANT)
        found = halts.halts(self._readable())
        return found if tenant is ... else halts.of_tenant(found, tenant)

    def delete(self, thread_id: str) -> None:
        """Erase a thread with everything that belongs to it, unless it has an unsettled action."""
        self.tasks(thread_id)
        if not self._delete(thread_id):
            raise UsageError(f"Thread {thread_id!r} has an unsettled action. Settle it first.")
        counters.remove_expired(self._database)
        self._database.scrub()

    def prune(self, older_than: timedelta) -> list[str]:
        """Erase idle threads, except those with an unfinished task or action. Return their ids."""
        check_settings("prune()", locals(), older_than=instance_of(timedelta))
        seconds, erased = older_than.total_seconds(), []
        for thread in tasks.idle_threads(self._readable(), seconds):
            try:
                if self._delete(thread, idle_for=seconds):
                    erased.append(thread)
            except ThreadBusy:
                continue
        counters.remove_expired(self._database)
        if erased:
            self._database.scrub()
        return erased

    def erase(self, principal: Principal) -> Receipt:
        """Erase a person's threads, and their name wherever they have decided or settled.

        It changes nothing and raises a `CheckreinError` while they have a write whose outcome is
        not known, or while a run holds one of those threads.

        The reason for a rejection stays, because the requester was told it, and so does the result
        given in a settlement. Only a person with no tenant is looked for in all tenants. On SQLite
        the file is then rewritten, and other writers wait.
        """
        check_settings("erase()", locals(), principal=instance_of(Principal))
        return erase_person(self._readable(), principal)

    def export(self, principal: Principal) -> dict[str, Any]:
        """Return a person's `threads` and `decisions` as JSON values, with nothing redacted."""
        check_settings("export()", locals(), principal=instance_of(Principal))
        return export_person(self._readable(), principal)

    def _readable(self) -> Database:
        """Return the database, for the first statement of a public method."""
        check_readable(self._database)
        return self._database

    def _delete(self, thread: str, idle_for: float | None = None) -> bool:
        database = self._database
        with database.transaction():
            if not lock_if_stored(database, thread):
                return False
            if idle_for is not None and not tasks.idle_threads(database, idle_for, thread):
                return False
            check_free(database, thread)
            if any(row.in_doubt for row in calls.open_in(database, thread)):
                return False
            erase_thread(database, thread)
        return True

    def drain(self) -> None:
        """Wait up to 25 seconds for this process's started writes. No other starts meanwhile."""
        shutdown.pause(self._database)

    def close(self) -> None:
        """Let started writes finish, for up to 25 seconds, and leave their tasks to `recover`."""
        shutdown.drain(self._database)
        release_all(self._database)
        self._database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _warn_of_unknown(halted: str, advice: str) -> None:
    warnings.warn(
        f"No task in this storage has had a {halted}, so halting it may stop nothing. "
        f"{textwrap.shorten(advice, 500)}",
        stacklevel=3,
    )


def _listing(owner: str, **given: Any) -> Listing:
    page = Listing(**given)
    kinds = {"tenant": _TENANT, "tool": TEXT | NONE, "limit": COUNT | NONE, "after": TEXT | NONE}
    kinds |= {"principal": instance_of(Principal) | NONE, "newest_first": FLAG}
    kinds |= dict.fromkeys(("since", "until"), SECONDS | NONE)
    check_settings(owner, vars(page), **kinds)
    return page
