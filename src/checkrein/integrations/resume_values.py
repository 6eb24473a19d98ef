"""Keeps an answer to an interrupt from counting twice, or for somebody who never gave it.

LangGraph stores a resume value before any node sees it, and offers it again whenever the thread is
continued at that step. A node cannot tell that from a person who sends the same value anew.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from langgraph.errors import GraphInterrupt
from langgraph.types import interrupt

from checkrein.errors import NotOwner
from checkrein.guard.request import RunRequest
from checkrein.integrations.host_node import HostNode
from checkrein.runtime.digests import digest
from checkrein.runtime.langgraph import configured
from checkrein.state import counters
from checkrein.state.database import Database

REPEATED = (
    "This very answer was given before, so nothing was changed. LangGraph repeats the last answer "
    'when a thread is continued. To give it anew, add an "id" with a value that is new.'
)


def is_new(database: Database, request: RunRequest, answer: Any) -> bool:
    """Note who gives an answer, and return whether it may count.

    Only its first giver may try it again, and only until it is spent.
    """
    giver = digest([each and each.key for each in (request.principal, request.approver)])
    return not _note(database, request.thread_id, answer, giver) - {giver}


def spend(database: Database, thread: str, answer: Any) -> None:
    """Mark an answer as used, so that it never counts again."""
    _note(database, thread, answer, "spent")


def _note(database: Database, thread: str, answer: Any, item: str) -> set[str]:
    with counters.locked(database, f"answer:{digest([thread, answer])}", thread) as marks:
        marks.put(item, 1)
        return {*marks.items}


@contextmanager
def spend_if_not_owner(node: HostNode) -> Iterator[None]:
    """If the thread is another's, spend the answers of this run, which its owner would inherit."""
    try:
        yield
    except NotOwner:
        with configured(node.config), suppress(GraphInterrupt):
            while True:
                spend(node.guard.database, str(node.settings["thread_id"]), interrupt(None))
        raise
