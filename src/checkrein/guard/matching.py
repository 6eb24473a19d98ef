"""Says which stored task a request stands for, and which earlier tasks a new one displaces.

That is plain for an agent's own runs. A larger graph may retry, rewind or plan its work anew.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from checkrein.guard.config import GuardConfig
from checkrein.runtime.digests import digest
from checkrein.state import journal, tasks
from checkrein.state.budget import SUSPENDED, Stop
from checkrein.state.database import Database
from checkrein.state.records import Json, Started
from checkrein.state.store import end_task
from checkrein.state.tasks import NewTask, TaskInfo, checkpoint_of

SUPERSEDED = "A new message took its place. The model was told what became of its calls."


def find_task(
    config: GuardConfig, new: NewTask, started: Started
) -> tuple[NewTask, TaskInfo | None]:
    """Return the task that `new` stands for, if it is stored, and the name that it has.

    A crash can lose the checkpoint that named a task, and its budget and actions must still count.
    A larger graph may send one opening several times in one attempt at its work, and LangGraph
    names each invocation anew in the next. So the n-th of an attempt stands for the n-th task.
    """
    database, (attempt, _, invocation) = config.database, new.sender.partition(" ")
    first = tasks.opened_by(database, new.thread, new.opening) if new.is_nested else None
    if first and _is_taken_back(database, first, new):
        end_task(database, first, Stop.superseded, SUPERSEDED, config.listener)
    elif first and invocation and _is_another_job(database, first, new, started):
        new = replace(new, opening=f"{new.opening}#{digest(_words(started.raw()))}")
    for index in count():
        named = replace(new, opening=f"{index}|{new.opening}") if index else new
        task = tasks.opened_by(database, new.thread, named.opening) or _moved(database, new)
        if task and _was_displaced_by_companion(database, task, new):
            tasks.free_name(database, task)
            return named, None
        if not task or not new.is_nested or task.sender == new.sender:
            break
        if task.attempt != attempt:
            return named, tasks.take_over(database, task, named)
    return named, task


def _was_displaced_by_companion(database: Database, task: TaskInfo, new: NewTask) -> bool:
    """Return whether a fan-out that is planned anew has sent a new request before this old one."""
    if not new.is_nested or task.stop != Stop.superseded:
        return False
    other = tasks.opened_after_stop(database, task)
    return bool(other and other.checkpoint == checkpoint_of(new.sender))


def _is_another_job(database: Database, task: TaskInfo, new: NewTask, started: Started) -> bool:
    """Return whether a larger graph, at another checkpoint, gives the same id with other words.

    Words that are only missing make no other job, since a crash may have lost earlier messages.
    """
    is_later = task.checkpoint != checkpoint_of(new.sender) and task.stop != Stop.superseded
    start = is_later and journal.find(database, task.id, "start")
    if not start or len(start.raw.get("history", ())) < start.record.data["history"]:
        return False
    then = iter(_words(start.raw))
    return not all(each in then for each in _words(started.raw()))


def _words(start: Json) -> list[Any]:
    return [*(each["data"]["content"] for each in start.get("history", ())), start["request"]]


def _moved(database: Database, new: NewTask) -> TaskInfo | None:
    """Return the task that another branch was given for this request, from another checkpoint.

    A fan-out that is planned anew may put its requests in another order, or leave some out.
    """
    checkpoint = checkpoint_of(new.sender)
    same = tasks.sent_as(database, new.thread, new.sent)
    return next((task for task in same if task.checkpoint != checkpoint), None)


def _is_taken_back(database: Database, task: TaskInfo, new: NewTask) -> bool:
    """Return whether a request that failed or was cut off comes again after a newer one.

    That may have said no. The branches of a fan-out have no order, so this is not said of them.
    """
    is_left = task.stop in SUSPENDED or not (task.stop or task.due)
    if not is_left or task.place != task.node:
        return False
    later = tasks.successors(database, task)
    return any(each.checkpoint != checkpoint_of(new.sender) for each in later)


def earlier_tasks(database: Database, task: TaskInfo, said_before: Sequence[Any]) -> list[TaskInfo]:
    """Return the open tasks whose place this one takes, or whose conversation it goes on with."""

    def is_rerouted(other: TaskInfo) -> bool:
        is_later = other.place and other.agent == task.agent and other.checkpoint != task.checkpoint
        start = task.place and is_later and journal.find(database, other.id, "start")
        return bool(start and start.raw["request"] in said_before)

    others = [each for each in tasks.current(database, task.thread_id) if each.id != task.id]
    return [each for each in others if task.follows(each) or is_rerouted(each)]
