"""Keeps another user's message from counting in a `create_agent` thread.

LangGraph stores a run's input before any middleware can refuse it. So the refusal is remembered,
and the owner's next run takes the message out.
"""

from collections.abc import Sequence
from itertools import takewhile

from langchain_core.messages import BaseMessage

from checkrein.graph.position import outermost_checkpoint
from checkrein.integrations.host_node import HostNode
from checkrein.runtime.digests import digest
from checkrein.state import counters

STRANGER = "a message that another user has sent"  # as a source of outside content
_COUNTER = "refused"
_MOST = 500  # values in one statement


class NewInput:
    """The user messages at the end of a thread that no task has been opened for.

    `request` is the id of the last one that has a task. The methods use the database.
    """

    def __init__(self, node: HostNode, messages: Sequence[BaseMessage], request: str) -> None:
        self._database, self._last = node.guard.database, len(messages) - 1
        thread = node.settings.get("thread_id")
        self._run = digest([str(thread), outermost_checkpoint(node.settings)])
        newest = takewhile(
            lambda each: each.type == "human" and each.id != request, messages[::-1][:_MOST]
        )
        self._marks = {
            place: digest([str(thread), each.id or place, each.content])
            for place, each in zip(
                range(self._last, -1, -1), newest if thread else (), strict=False
            )
        }

    def note_refused(self) -> None:
        with self._database.transaction():
            for mark in [*self._marks.values(), self._run] if self._marks else ():
                counters.add_item(self._database, _COUNTER, mark)

    def refused(self) -> tuple[set[int], bool]:
        """Return the places of the messages to take out, and whether one that stays is in doubt.

        The last message stays unless this is the refused run itself. Its owner may have sent it
        again, after a run that was given the wrong principal.
        """
        marks = [*self._marks.values(), self._run]
        found = counters.find_items(self._database, _COUNTER, marks) if self._marks else set()
        places = {place for place, mark in self._marks.items() if mark in found}
        if self._run in found:
            return places, False
        return places - {self._last}, self._last in places
