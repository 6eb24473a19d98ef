"""Marks of the requests whose tasks have been erased, so that none of them writes a second time.

A mark is a digest of the owner, the thread and the request's id. It is kept for good.
"""

from checkrein.errors import UsageError
from checkrein.runtime.digests import digest
from checkrein.state import counters
from checkrein.state.database import Database
from checkrein.state.schema import UNNAMED

_COUNTER = "erased"
MARKED = "SELECT 1 FROM rein_counters WHERE name = ? AND item = ?"  # for the values of `mark_of`


class RequestErased(UsageError):
    """A request has come again after its thread was erased."""

    def __init__(self, *_: object) -> None:
        super().__init__(
            "This request was handled before, and its thread has since been erased, so nothing "
            "was done. If it is a new request, give it a new request id or message id."
        )


def mark_of(owner: str, thread: str, opening: str) -> tuple[str, str]:
    return _COUNTER, digest([owner, thread, opening])


def mark_all(database: Database, thread: str) -> int:
    """Mark the requests of a thread, and return how many there are.

    A message with no id is known only by its words. Said in a new thread, they are a new request.
    """
    query = "SELECT owner, opening FROM rein_tasks WHERE thread = ? AND parent IS NULL"
    named = [row for row in database.rows(query, (thread,)) if not row[1].startswith(UNNAMED)]
    for owner, opening in named:
        counters.add_item(database, *mark_of(owner, thread, opening))
    return len(named)


def check_not_erased(database: Database, owner: str, thread: str, opening: str) -> None:
    if database.rows(MARKED, mark_of(owner, thread, opening)):
        raise RequestErased
