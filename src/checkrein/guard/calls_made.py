"""Tells a conversation of the calls that the program has made in its thread, with no model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count

from langchain_core.messages import BaseMessage

from checkrein.guard import direct
from checkrein.guard.context import CallContext
from checkrein.guard.held import read_held
from checkrein.guard.late_results import LateResults
from checkrein.guard.verdicts import Judged
from checkrein.state import tasks
from checkrein.state.history import History
from checkrein.state.tasks import TaskInfo


def calls_made(
    before: Sequence[TaskInfo], history: History, context: CallContext
) -> Iterator[list[BaseMessage]]:
    """Yield the request, the calls and the results of each task that the model has not heard of.

    A task is told once the history has a message with its request's id. It uses the database.
    """
    database = context.store.database
    untold = [task for task in before if task.host == "call" and task.unsaved is not None]
    known = {message.id for message in history.messages} if untold else set()
    tasks.mark_saved(database, [task.id for task in untold if task.opening in known])
    number = count(history.calls + 1)
    for task in untold:
        if task.stop and task.opening not in known:
            made, held = direct.stored_calls(database, task.id), read_held(database, task.id)
            judged = held.verdicts if held else [Judged(call=each, gates={}) for each in made]
            made = [replace(each, source=f"S{next(number)}") for each in made]
            yield [
                direct.stored_request(database, task.id, task.opening),
                direct.as_reply(made, task.id[:12]),
                *map(partial(LateResults(context).retold, task.id), judged, made),
            ]
