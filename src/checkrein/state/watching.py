"""What lets one process follow many threads that run in others: revisions, and tools' progress."""

from collections.abc import Sequence
from dataclasses import dataclass

from checkrein.runtime.digests import digest
from checkrein.state import journal
from checkrein.state.database import Database, marks
from checkrein.state.threads import lock_if_stored

_AT_ONCE = 1_000  # threads in one statement


@dataclass(frozen=True)
class Progress:
    """What a running tool last said with `ctx.progress`."""

    tool: str
    text: str


def revisions(database: Database, threads: Sequence[str]) -> dict[str, str]:
    """Return a value for each stored thread, which changes when a task or a call of it does."""
    found = {}
    for first in range(0, len(threads), _AT_ONCE):
        some = threads[first : first + _AT_ONCE]
        for thread, *figures in database.rows(
            "SELECT thread, count(*), count(stop), max(updated), sum(steps + calls + attempts), "
            "(SELECT max(moved) FROM rein_calls AS c WHERE c.thread = t.thread) "
            f"FROM rein_tasks AS t WHERE thread IN ({marks(some)}) GROUP BY thread",
            some,
        ):
            found[thread] = digest([*map(str, figures)])[:16]
    return found


def note_progress(database: Database, thread: str, task: str, step: int, said: Progress) -> None:
    with database.transaction():
        touch = "UPDATE rein_tasks SET updated = {now} WHERE id = ? RETURNING 1"
        if lock_if_stored(database, thread) and database.rows(touch, (task,)):
            journal.append(database, task, journal.Draft(step, "progress", None, vars(said)))


def progress(database: Database, thread: str) -> Progress | None:
    """Return the progress of the thread's busiest task, unless anything has happened since."""
    rows = database.rows(
        "SELECT task, seq, kind FROM rein_journal WHERE task = "
        "(SELECT id FROM rein_tasks WHERE thread = ? AND parent IS NULL "
        "ORDER BY updated DESC LIMIT 1) ORDER BY seq + 0 DESC LIMIT 1",
        (thread,),
    )
    if not rows or rows[0][2] != "progress":
        return None
    records = journal.read(database, rows[0][0], rows[0][1] - 1)
    return Progress(**records[0].raw) if records else None
