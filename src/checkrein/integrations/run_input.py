"""The input of one run of a `create_agent` graph, as the middleware takes it in."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, RemoveMessage, ToolMessage
from langgraph.graph.message import REMOVE_ALL_MESSAGES

from checkrein.errors import NotOwner
from checkrein.graph.position import outermost_checkpoint
from checkrein.guard.context import CallContext
from checkrein.guard.held import read_held
from checkrein.guard.late_results import LateResults, Unfinished
from checkrein.guard.news import is_news, tell_calls_made, tell_ended
from checkrein.guard.opening import NEW_MESSAGE, reconcile_interrupted
from checkrein.guard.request import RunHandle
from checkrein.guard.runner import Runner
from checkrein.guard.verdicts import as_stored, load_call
from checkrein.integrations.guarded_tools import STATE
from checkrein.integrations.host_node import BY_MIDDLEWARE, HostNode
from checkrein.integrations.replies import is_added
from checkrein.integrations.strangers import STRANGER, NewInput
from checkrein.integrations.turns import Notes, turn_key
from checkrein.runtime.concurrency import run_sync
from checkrein.runtime.digests import digest
from checkrein.state import calls, journal, tasks
from checkrein.state.budget import RESUMABLE, WAITING, Stop
from checkrein.state.history import History, receipt, said_before
from checkrein.state.schema import merge_messages
from checkrein.state.store import TaskStore
from checkrein.state.tasks import TaskInfo
from checkrein.state.threads import note_outside


class RunInput:
    """Opens a task for the input, and tells the model what has become of older calls."""

    def __init__(self, runner: Runner, node: HostNode, state: Mapping[str, Any]) -> None:
        self._runner, self._node = runner, node
        self._before: Notes | None = state.get(STATE)
        self._given: Sequence[BaseMessage] = state["messages"]
        self._told: list[ToolMessage] = []
        self._news: list[BaseMessage] = []
        self._is_taken_back = False  # the reply at which the task has paused

    def update(self) -> dict[str, Any]:
        """Return the change to the agent's state. It uses the database."""
        request = self._before["request"].removeprefix(BY_MIDDLEWARE) if self._before else ""
        new = NewInput(self._node, self._given, request)
        try:
            self._read(*new.refused())
            return self._open()
        except NotOwner:
            new.note_refused()
            raise

    def _read(self, refused: Collection[int], is_doubtful: bool) -> None:
        kept = [each for place, each in enumerate(self._given) if place not in refused]
        self._messages = _with_ids(kept, outermost_checkpoint(self._node.settings))
        self._was_refused = bool(refused)
        self._is_edited = bool(refused) or any(m.type == "human" and not m.id for m in kept)
        self._said = [m for m in self._messages if m.type == "human" and not is_added(m)]
        self._request = self._said[-1] if self._said else HumanMessage("(none)")
        self._is_doubtful, self._history = is_doubtful, History()
        self._history.extend(self._messages)

    def _open(self) -> dict[str, Any]:
        node, name, before = self._node, f"{BY_MIDDLEWARE}{self._request.id}", self._before
        owner = digest(node.request(name).principal.key)
        if before and before.get("owner", owner) != owner:  # its thread may have been pruned
            raise NotOwner(f"Thread {node.request(name).thread_id!r} belongs to another principal.")
        if before and self._messages[-1:] != [self._request]:
            name = before["request"]  # the run brings no new words
        notes = before if before and before["request"] == name else self._new_notes(name, owner)
        if node.is_sub_agent and node.callers_task():
            return self._changed(notes)
        if self._history.unheard or any(entry.open_calls for entry in self._history.entries):
            run_sync(self._catch_up(name))
        earlier = len(self._messages) - 1
        more = {"redact": node.guard.redactor(), "said_before": said_before(self._said)}
        node.open(name, self._request, earlier, self._tell, **more)
        return self._changed(notes)

    def _new_notes(self, name: str, owner: str) -> Notes:
        """A larger graph may give the agent several jobs for one request. Their inputs differ."""
        notes = Notes(request=name, turn=0, owner=owner)
        if self._node.outer:
            notes["visit"] = digest([*map(_gist, self._given)])
        return notes

    def _changed(self, notes: Notes) -> dict[str, Any]:
        if self._is_taken_back:
            notes = _previous_turn(notes)
        elif not (self._told or self._news or self._is_edited):
            return {STATE: notes}
        messages = merge_messages(self._messages, [self._told])
        end = len(messages) - (messages[-1:] == [self._request])
        messages[end:end] = self._news
        return {STATE: notes, "messages": [RemoveMessage(REMOVE_ALL_MESSAGES), *messages]}

    async def _catch_up(self, name: str) -> None:
        """Find out about writes in doubt, and carry out approved ones, before the model is told."""
        request, handle = self._node.request(name), RunHandle(self._node.loop)
        database = self._node.guard.database
        found = await database.threads.run(tasks.current, database, request.thread_id)
        if found and found[0].principal.key == request.principal.key:
            await reconcile_interrupted(self._node.guard, request, handle)
            await self._runner.run_owed(request, handle)

    def _tell(self, context: CallContext, before: Sequence[TaskInfo]) -> None:
        """Note the user's words and any outside content, and make the results of older calls."""
        store, is_known = context.store, bool(self._before)
        if store.task.stop in RESUMABLE - WAITING - {Stop.cancelled}:
            tasks.reopen(store.database, store.id)  # the same request is sent again
        if source := self._outside(is_known):
            note_outside(store.database, store.thread, source)
        is_users = not (self._node.is_sub_agent or self._is_doubtful)
        for each in self._said[-1 if is_known else 0 :] if is_users else ():
            context.origins.index.add_words("user", digest([each.id, each.text]), [each.text])
        ours = set[str]()
        if left := self._left_open(context, before):  # a sub-agent's calls may have the same ids
            asked = (call for each in self._messages for call in getattr(each, "tool_calls", ()))
            shown = {(call["id"], call["name"]) for call in asked}
            judged = [
                v for v in LateResults(context).judged(left) if (v.call.id, v.call.tool) in shown
            ]
            left, ours = replace(left, calls=judged), {each.call.id for each in judged}
        # Other middleware closes an open call with words of its own, which may be untrue.
        newest = max((n for n, m in enumerate(self._messages) if m.type == "ai"), default=0)
        kept = [
            each
            for place, each in enumerate(self._messages)
            if place < newest or receipt(each) or getattr(each, "tool_call_id", None) not in ours
        ]
        if len(kept) < len(self._messages):
            self._messages, self._history = kept, History()
            self._history.extend(kept)
        if self._can_pause_again(store):
            self._messages, self._is_taken_back = self._messages[:-1], True
            return
        self._told = LateResults(context, self._request.text).results(
            self._history, left, NEW_MESSAGE
        )
        if is_known or before or self._node.outer:
            self._news = self._read_news(context, before)

    def _read_news(self, context: CallContext, before: Sequence[TaskInfo]) -> list[BaseMessage]:
        but = {task.id for task in before if task.host == "call" and task.unsaved is not None}
        if self._node.outer and not context.store.task.stop:
            but.add(context.store.id)  # another branch may be at work on it
        made = tell_calls_made(context, before, self._history)
        return [*made, *tell_ended(context, self._history, self._told, but)]

    def _left_open(self, context: CallContext, before: Sequence[TaskInfo]) -> Unfinished | None:
        """Return the calls of the task whose reply the messages may leave without results."""
        store = context.store
        names = {call for entry in self._history.entries for call in entry.open_calls.items()}
        # They may be those of another agent, which has handed the conversation over.
        for task in reversed(tasks.current(store.database, store.thread) if names else ()):
            judged = LateResults(context).judged(left := _unfinished(context, task))
            if task.host != "call" and names & {(v.call.id, v.call.tool) for v in judged}:
                return left
        # With no earlier task, open calls are those of this very request, which is sent again.
        talks = [each for each in before if each.host != "call"]
        last = talks[-1] if talks else store.task if names or self._was_refused else None
        return _unfinished(context, last) if last else None

    def _can_pause_again(self, store: TaskStore) -> bool:
        """Return whether the task's pause, which any input ends, can be brought back.

        The journal then gives the reply again. The app's own tools in it would run twice.
        """
        notes, reply = self._before, self._messages[-1] if self._messages else None
        if not notes or store.task.stop not in WAITING or not isinstance(reply, AIMessage):
            return False
        key = turn_key(self._node, _previous_turn(notes))
        return (
            notes.get("reply") == reply.id
            and all(each["name"] in self._node.guard.toolbox.contracts for each in reply.tool_calls)
            and bool(journal.find(store.database, store.id, key))
        )

    def _outside(self, is_known: bool) -> str | None:
        if self._node.is_sub_agent:
            return "another agent's words"
        if self._is_doubtful:
            return STRANGER
        if not is_known and any(is_added(m) and not is_news(m) for m in self._messages):
            return "a summary"
        unread = self._before.get("reads") if self._before else None
        return next(iter(self._history.outside), unread)


def _gist(message: BaseMessage) -> list[Any]:
    """Return what a message says. Its ids may be new in each attempt."""
    asked = [[each["name"], each["args"]] for each in getattr(message, "tool_calls", ())]
    return [message.type, message.content, asked]


def _previous_turn(notes: Notes) -> Notes:
    return notes | {"turn": notes["turn"] - 1}


def _with_ids(messages: Sequence[BaseMessage], checkpoint: object) -> list[BaseMessage]:
    """Give each user message an id, which names its task. deepagents leaves some with none."""
    return [
        each.model_copy(update={"id": digest([checkpoint, place, each.content])[:24]})
        if each.type == "human" and not each.id
        else each
        for place, each in enumerate(messages)
    ]


def _unfinished(context: CallContext, task: TaskInfo) -> Unfinished:
    """Return the calls at which a task had paused, or was cut off."""
    database = context.store.database
    rows = calls.of_task(database, task.id, task.thread_id)
    rows = [row for row in rows if row.task == task.id and row.verdict and not row.via]
    step = max((row.step for row in rows), default=0)
    if held := read_held(database, task.id, step):
        return Unfinished(task.id, step, held.verdicts)
    verdicts = [as_stored(load_call(r.verdict), r) for r in rows if r.verdict and r.step == step]
    return Unfinished(task.id, step, verdicts)
