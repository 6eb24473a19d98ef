"""Erases one person: their threads, and their name where they decided for others."""

from dataclasses import dataclass

from checkrein.errors import StorageError, UsageError
from checkrein.state import calls, counters, tasks
from checkrein.state.actions import is_action
from checkrein.state.database import Database
from checkrein.state.deciders import find_decisions, remove_name
from checkrein.state.lease import check_free
from checkrein.state.principal import Principal
from checkrein.state.threads import erase_thread, lock_if_stored, owned_by

_MARKS = (
    "A digest of each of {} request(s), for good, so that none of them can write a second time."
)
_LIMITS = (
    "Totals of quotas and spend caps until their periods end, and once_per marks for good. "
    "Each is stored under a digest."
)
_DECISIONS = (
    "Their decisions in {} thread(s) of other people, without their name. The reason for a "
    "rejection stays in that conversation. An action that is still open keeps a digest of them, "
    "so that they cannot approve it again."
)
_OLD_PAGES = (
    "Old copies in unused parts of the files, because another program is using them or the disk "
    "is full. Erase again when that is over."
)


@dataclass(frozen=True)
class Receipt:
    """What `Storage.erase` has removed and kept. It names nobody, so you can file it.

    Attributes:
        threads: How many of the person's threads were removed.
        tasks: The tasks in them.
        actions: The actions in them.
        decisions: How many decisions and settlements in other people's threads lost their name.
        kept: What is still stored, why, and for how long, in sentences.
    """

    threads: int
    tasks: int
    actions: int
    decisions: int
    kept: tuple[str, ...]


def erase_person(database: Database, person: Principal) -> Receipt:
    """Erase all or nothing."""
    if not person.id:
        raise UsageError(
            "An empty id stands for every caller who gave none, so nothing was erased. "
            "Name a person, or delete such threads one by one."
        )
    decided = find_decisions(database, person)  # it reads much, so no transaction waits for it
    with database.transaction(durable=True):
        owned = owned_by(database, person)
        # One order avoids deadlocks.
        stored = {name for name in sorted({*owned, *decided}) if lock_if_stored(database, name)}
        for thread in stored:
            check_free(database, thread)
        own, others = stored.intersection(owned), stored.difference(owned)
        rows = [row for thread in own for row in calls.of_thread(database, thread)]
        if doubtful := [row for row in rows if row.in_doubt]:
            raise UsageError(
                f"This person has {len(doubtful)} write(s) whose outcome is not known, such as "
                f"action {doubtful[0].id} ({doubtful[0].tool}), so nothing was erased. "
                "Settle them first."
            )
        task_count = sum(len(tasks.of_thread(database, thread)) for thread in own)
        marks = sum(erase_thread(database, thread) for thread in own)
        for thread in others:
            remove_name(database, thread, person, decided[thread])
    kept = [
        *([_MARKS.format(marks)] if marks else []),
        *([_LIMITS] if own else []),
        *([_DECISIONS.format(len(others))] if others else []),
        *([] if _tidy(database) else [_OLD_PAGES]),
    ]
    actions = sum(map(is_action, rows))
    decisions = sum(len(decided[thread]) for thread in others)
    return Receipt(len(own), task_count, actions, decisions, (*kept,))


def _tidy(database: Database) -> bool:
    """Return whether no old copy is left. The erasure has been committed, and needs its receipt."""
    try:
        counters.remove_expired(database)
        return database.scrub(rebuild=True)
    except StorageError:
        return False
