"""Threads: who owns each, which run holds it, and what holds for all of its tasks."""

import json
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from checkrein.errors import NotOwner, StorageError, UsageError
from checkrein.state import calls, counters, requests
from checkrein.state.database import Database, check_readable
from checkrein.state.lease import Lease
from checkrein.state.principal import Principal

Pins = list[dict[str, str]]
_PARTS = {  # of a thread, by table
    "alerts": "task IN (SELECT id FROM rein_tasks WHERE thread = ?)",
    **dict.fromkeys(("journal", "results"), "task IN (SELECT id FROM rein_tasks WHERE thread = ?)"),
    **dict.fromkeys(
        ("calls", "attachments", "words", "origins", "counters", "tasks"), "thread = ?"
    ),
    "leases": "name = ?",
    "threads": "id = ?",
}


@dataclass(frozen=True)
class Thread:
    """What every task of a thread shares."""

    outside: str | None = None  # the tool through which it first read outside content
    pins: dict[str, Pins] = field(default_factory=dict)  # by the address of each agent in it
    roles: frozenset[str] | None = None  # its owner's, as they were last seen


def lock_thread(database: Database, thread: str, lease: Lease | None = None) -> Thread:
    """Make the open transaction the only one in its thread. With `lease`, the run must hold it."""
    query = "SELECT holder, outside, pins, roles FROM rein_threads WHERE id = ? {for_update}"
    if not (rows := database.rows(query, (thread,))):
        check_readable(database)
        raise StorageError(f"Thread {thread!r} was deleted while it was in use.")
    [(holder, outside, pins, roles)] = rows
    if lease and holder != lease.holder:
        raise lease.lost()
    return Thread(outside, json.loads(pins) if pins else {}, roles and frozenset(json.loads(roles)))


def lock_if_stored(database: Database, thread: str) -> bool:
    return bool(database.rows("SELECT 1 FROM rein_threads WHERE id = ? {for_update}", (thread,)))


def _create(database: Database, thread: str, principal: Principal, holder: str | None) -> bool:
    """Create a thread, unless it exists or the storage has been encrypted since it was opened.

    A process with no key would then see none of the threads, and so do their writes again.
    """
    statement = """INSERT INTO rein_threads (id, owner, holder, roles) SELECT ?, ?, ?, ?
        WHERE (SELECT count(*) FROM rein_key) = ? ON CONFLICT DO NOTHING RETURNING 1"""
    values = (thread, principal.key, holder, principal.columns[2], int(bool(database.cipher)))
    return bool(database.rows(statement, values))


def owned_by(database: Database, principal: Principal) -> list[str]:
    rows = database.rows("SELECT id FROM rein_threads WHERE owner = ?", (principal.key,))
    return sorted(thread for (thread,) in rows)


def check_owner(database: Database, thread: str, principal: Principal, *, create: bool) -> bool:
    """Return whether the thread existed. With `create`, a new one becomes the principal's."""
    if create and _create(database, thread, principal, None):
        return False
    if not (rows := database.rows("SELECT owner FROM rein_threads WHERE id = ?", (thread,))):
        check_readable(database)
        raise no_thread(thread)
    if rows[0][0] != principal.key:
        raise NotOwner(
            f"Thread {thread!r} belongs to another principal. "
            "Pass the principal that started it, or use a new thread id. "
            "A second person who decides an action is passed as approver."
        )
    return True


def no_thread(thread: str) -> UsageError:
    return UsageError(f"There is no thread {thread!r} in this storage. Check its id.")


def take_thread(database: Database, lease: Lease, principal: Principal, *, create: bool) -> bool:
    """Take the principal's thread that `lease` names, or raise. Return whether it existed.

    Its last holder can do no more.
    """
    thread, holder = lease.name, lease.holder
    with database.transaction():
        if existed := not (create and _create(database, thread, principal, holder)):
            check_owner(database, thread, principal, create=False)
            database.rows("UPDATE rein_threads SET holder = ? WHERE id = ?", (holder, thread))
        lease.take()
    return existed


def note_outside(database: Database, thread: str, tool: str) -> None:
    """Mark that the thread has read outside content. A host may trim the messages that show it."""
    query = "UPDATE rein_threads SET outside = ? WHERE id = ? AND outside IS NULL"
    database.rows(query, (tool, thread))


def note_roles(database: Database, thread: str, roles: Collection[str]) -> None:
    query = "UPDATE rein_threads SET roles = ? WHERE id = ?"
    database.rows(query, (json.dumps(sorted(roles)), thread))


def change_pins(
    database: Database, thread: str, address: str, change: Callable[[Pins], Pins]
) -> None:
    with database.transaction():
        pins: Any = lock_thread(database, thread).pins
        pins[address] = change(pins.get(address, []))
        database.rows("UPDATE rein_threads SET pins = ? WHERE id = ?", (json.dumps(pins), thread))


def addresses_of(database: Database, thread: str) -> list[str]:
    """Return the ids under which a thread and its sub-agents have checkpoints."""
    delegated = "SELECT opening FROM rein_tasks WHERE thread = ? AND parent IS NOT NULL"
    return [thread, *(address for (address,) in database.rows(delegated, (thread,)))]


def erase_thread(database: Database, thread: str) -> int:
    """Delete a thread with all that belongs to it, in the open transaction.

    If a write in it has taken effect, all of its requests are marked, since any of them may have
    been answered with "that is already done". Return the number of those marks.
    """
    rows = calls.of_thread(database, thread)
    for row in rows:
        if row.once and row.status != "done":  # only what has happened stays taken
            counters.remove_item(database, row.once, row.id)
    has_effect = any(row.effect == "write" and row.status in calls.COUNTED for row in rows)
    marked = requests.mark_all(database, thread) if has_effect else 0
    for address in addresses_of(database, thread):
        database.saver.delete_thread(address)
    for table, where in _PARTS.items():
        database.rows(f"DELETE FROM rein_{table} WHERE {where}", (thread,))
    return marked


@contextmanager
def dropped_if_erased(database: Database, thread: str) -> Iterator[None]:
    """Leave no empty thread with its owner's id behind, if the block refuses an erased request."""
    try:
        yield
    except requests.RequestErased:
        query = "SELECT 1 FROM rein_tasks WHERE thread = ? LIMIT 1"
        with database.transaction():
            if lock_if_stored(database, thread) and not database.rows(query, (thread,)):
                erase_thread(database, thread)
        database.after_commit(database.scrub)
        raise
