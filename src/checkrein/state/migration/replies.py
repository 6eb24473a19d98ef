"""Finds the reply at which each old task stands, and whether the task can go on from there.

An agent's verdicts are in its checkpoint, and those of a `tool_node` in a gauge. If the user's own
checkpointer holds them, only the step is known.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from langgraph.checkpoint.base import CheckpointTuple

from checkrein.errors import StorageError
from checkrein.runtime.digests import digest
from checkrein.state.budget import RESUMABLE, WAITING
from checkrein.state.database import Database
from checkrein.state.history import GIVEN
from checkrein.state.migration.old import SUB_AGENT, OldTask, OldThread, ticket_of
from checkrein.state.records import Json

log = logging.getLogger("checkrein")


@dataclass(frozen=True)
class Reply:
    """The calls of one step that had no final result when they were stored."""

    task: OldTask
    step: int
    goes_on: bool  # the release would have run these calls, if the task had been resumed
    verdicts: Sequence[Json] = ()
    state: Json = field(default_factory=dict)  # the values of the checkpoint, for an agent
    mark: str = ""  # for a `tool_node`
    heard: Sequence[str] = ()  # the answers on which that node has acted

    @property
    def tickets(self) -> list[str]:
        return [ticket_of(verdict, self.task.id) for verdict in self.verdicts]


def find_replies(database: Database, thread: OldThread) -> list[Reply]:
    """Return each reply of a `tool_node`, and the newest of each task that is not over."""
    found = [reply for task in thread.roots for reply in _of_tool_node(thread, task)]
    agents = [t for t in thread.tasks.values() if not t.is_finished and not thread.is_tool_node(t)]
    if not agents:
        return found
    head = _reply_in(thread, _head(database, thread.id), goes_on=True)
    for task in agents:
        if head and head.task is task:
            found.append(_newest(database, thread, head))
        elif task.parent:
            goes_on = _is_still_called(thread, task, found)
            own = _reply_in(thread, _head(database, task.opening), goes_on=goes_on)
            found += [own] if own else []
        elif not thread.is_displaced(task):
            found.append(Reply(task, task.last_step, goes_on=True))
    return found


def _newest(database: Database, thread: OldThread, head: Reply) -> Reply:
    """Return the reply of the task that the thread's checkpoint holds."""
    if "branch:to:begin" in head.state and thread.is_displaced(head.task):
        return replace(head, goes_on=False)  # a later task was opened just before a crash
    if head.task.given.get("call") and not head.verdicts:
        # Its result may be in. Judged anew, the call would get another id, and could run again.
        own = takewhile(lambda reply: reply.task is head.task, _stored_replies(database, thread))
        return next((replace(reply, goes_on=True) for reply in own if reply.verdicts), head)
    return head


def earlier_reply(database: Database, thread: OldThread, ticket: str) -> Reply | None:
    """Return the reply that asked for a call, from the checkpoints before later messages."""
    return next(
        (each for each in _stored_replies(database, thread) if ticket in each.tickets), None
    )


def _stored_replies(database: Database, thread: OldThread) -> Iterator[Reply]:
    """Yield the reply in each of the thread's checkpoints, newest first."""
    for saved in _ancestors(database, thread.id):
        if reply := _reply_in(thread, saved, goes_on=False):
            yield reply


def _is_still_called(thread: OldThread, task: OldTask, above: Sequence[Reply]) -> bool:
    """Return whether a sub-agent's parent would come back to it."""
    ticket = task.opening.removeprefix(SUB_AGENT)
    waited_for = {each[1] for wait in thread.waits if wait.status == "open" for each in wait.via}
    return ticket in waited_for or any(
        ticket in reply.tickets if reply.verdicts else reply.task.id == task.parent
        for reply in above
        if reply.goes_on and (reply.verdicts or not reply.state)
    )


def _reply_in(thread: OldThread, saved: CheckpointTuple | None, *, goes_on: bool) -> Reply | None:
    if not saved:
        return None
    # A node's writes count, even if the process died before they became a checkpoint.
    written = {channel: value for _, channel, value in saved.pending_writes or ()}
    state = saved.checkpoint["channel_values"] | written
    named = state.get("task")
    if not isinstance(named, dict) or not (task := thread.tasks.get(str(named.get("id")))):
        return None
    verdicts = [call for call in state["calls"] if "gates" in call]
    goes_on = goes_on and state.get("stop") in (None, *RESUMABLE)
    return Reply(task, named["step"], goes_on, verdicts, state)


def _head(database: Database, address: str) -> CheckpointTuple | None:
    return next(_ancestors(database, address), None)


def _ancestors(database: Database, address: str) -> Iterator[CheckpointTuple]:
    """Yield a graph's checkpoints, newest first. A damaged one must not hold up other threads."""
    config: Any = {"configurable": {"thread_id": address, "checkpoint_ns": ""}}
    while config:
        try:
            saved = database.saver.get_tuple(config)
        except StorageError:
            raise
        except (ValueError, TypeError, LookupError, NotImplementedError):
            log.warning("A checkpoint of %r cannot be read. It is upgraded without.", address)
            return
        if not saved:
            return
        yield saved
        config = saved.parent_config


def forget_unjudged_call(database: Database, thread: OldThread) -> None:
    """Take a call with no model out of the messages, if its process died before it was judged.

    Such a call now has no checkpoint, and the graph would take its request for one to the model.
    """
    task = next(reversed(thread.roots), None)
    if not task or task.is_finished or (task.start and not task.given.get("call")):
        return
    if task.id in {w.task for w in thread.waits} | {w.task for w in thread.writes.values()}:
        return
    for saved in _ancestors(database, thread.id):
        reply = _reply_in(thread, saved, goes_on=False)
        if reply and reply.task is task and reply.verdicts:
            return
        given = saved.checkpoint["channel_values"].get("__start__")
        if isinstance(given, dict) and (sent := given.get("messages")):
            if "call" in getattr(sent[-1], "additional_kwargs", {}).get(GIVEN, ()):
                _go_back_before(database, thread, task, saved)
            return


def _go_back_before(
    database: Database, thread: OldThread, task: OldTask, saved: CheckpointTuple
) -> None:
    if saved.parent_config:
        database.rows(
            "UPDATE rein_heads SET checkpoint = ? WHERE thread = ? AND namespace = ''",
            (saved.parent_config["configurable"]["checkpoint_id"], thread.id),
        )
    else:
        database.saver.delete_thread(thread.id)
    task.is_unheard = True
    if not task.start:  # nothing says what the call was, and its caller was never told of it
        del thread.tasks[task.id]


def _of_tool_node(thread: OldThread, task: OldTask) -> Iterator[Reply]:
    marks = thread.gauges.get(f"asked:{task.id}", ())
    is_current = bool(marks) and sender_of(thread, task) != ""
    for mark in marks:
        if judged := thread.gauges.get(f"judged:{mark}"):
            verdicts = judged["verdicts"]
            step = _step_of(thread, task, mark, verdicts)
            goes_on = is_current and not _was_answered(task, step, verdicts)
            yield Reply(task, step, goes_on, verdicts, mark=mark, heard=judged["heard"])


def sender_of(thread: OldThread, task: OldTask) -> str:
    """Return the host's checkpoint that sent a `tool_node` its request, unless a newer one came."""
    if not thread.is_tool_node(task):
        return ""
    requests = thread.gauges.get(f"requests:{digest([thread.id, thread.place(task)])}", {})
    return str(requests.get(task.opening, ""))


def _step_of(thread: OldThread, task: OldTask, mark: str, verdicts: Sequence[Json]) -> int:
    """Return a reply's step. Its mark is a digest of that, and of its calls before any edit."""
    unedited = {wait.ticket: wait.verdict for wait in reversed(thread.waits)}
    asked = [_unjudged(unedited.get(ticket_of(each, task.id)) or each) for each in verdicts]
    positions = enumerate(thread.gauges[f"steps:{task.id}"], 1)
    steps = [step for step, position in positions if position.endswith(verdicts[0]["source"])]
    return next((step for step in steps if digest([task.id, step, asked]) == mark), steps[0])


def _unjudged(verdict: Json) -> Json:
    unreadable = verdict["gates"].get("parse") != "pass"
    names = ("id", "tool", "args", "source", *["error"] * unreadable)
    return {name: verdict[name] for name in names}


def _was_answered(task: OldTask, step: int, verdicts: Sequence[Json]) -> bool:
    """Return whether a `tool_node` has given its results to the graph. It pauses only to wait."""
    calls = [record for record in task.records if (record.kind, record.step) == ("call", step)]
    stops = {(call.data["source"], call.fingerprint): call.data["stop"] for call in calls}
    wanted = [(each["source"], each.get("fingerprint", "")) for each in verdicts]
    return all(each in stops and stops[each] not in WAITING for each in wanted)
