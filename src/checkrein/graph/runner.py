"""Runs the graph for `Agent`'s own methods, with a checkpoint only where it pauses or stops."""

from collections.abc import Sequence
from contextlib import aclosing
from functools import cached_property, partial
from typing import Any, cast

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.types import StateSnapshot

from checkrein.errors import ThreadBusy, UsageError
from checkrein.graph.config import AgentConfig
from checkrein.graph.entry import INVOCATION, Graph
from checkrein.graph.options import NewMessage
from checkrein.graph.restore import read_unsaved
from checkrein.graph.run import Invocation, Opening, task_overrides, window_for
from checkrein.graph.uploads import detach_uploads
from checkrein.graph.wiring import build_graph
from checkrein.guard import leasing
from checkrein.guard.context import Delegation, check_deps, stored_task
from checkrein.guard.held import read_held
from checkrein.guard.request import RunHandle, RunRequest
from checkrein.guard.runner import RunEnd, Runner
from checkrein.result import Result
from checkrein.runtime.concurrency import on_thread
from checkrein.runtime.langgraph import configured
from checkrein.runtime.media import Bodies
from checkrein.state import tasks
from checkrein.state.attachments import keep_bodies
from checkrein.state.budget import RESUMABLE, SUSPENDED, Stop
from checkrein.state.database import Database
from checkrein.state.history import History, is_said_by_user
from checkrein.state.journal import Draft
from checkrein.state.lease import Lease
from checkrein.state.records import Ended, Ending
from checkrein.state.saver import SAVING, Saving
from checkrein.state.schema import State, merge_messages
from checkrein.state.store import end_task
from checkrein.state.tasks import TaskInfo
from checkrein.state.threads import lock_thread

_TOLD = "The model had been told what became of its calls."
_BEHIND = "Another task of this thread has been held up, and goes first. Resume the thread."


class GraphRunner:
    """The `Conversations` of one agent. Its coroutines run on the agent loop."""

    def __init__(self, config: AgentConfig) -> None:
        self.config, self._database = config, config.guard.database
        self.runner = Runner(config.guard, self)
        typed = config.toolbox.final_answer
        self.output_type = typed.arguments.instance if typed else None
        self.bare = build_graph()

    @cached_property
    def _graph(self) -> Graph:
        return self.bare.copy(
            {"checkpointer": self._database.saver, "store": self.config.guard.store}
        )

    # A new message

    async def start(self, request: RunRequest, handle: RunHandle, new: NewMessage) -> Result[Any]:
        opening, files = await self._checked(request, handle, new)
        async with leasing.leased_and_queued(self.config.guard, request, handle, create=True):
            if task := await self._seen_before(request, handle, opening, new):
                await self._database.threads.run(self.catch_up, request.thread_id, handle.lease)
                return await self.runner.redeliver(task, request, handle)
            return await self.runner.finish(
                await self._open(request, handle, opening, files), handle
            )

    async def accept(self, request: RunRequest, handle: RunHandle, new: NewMessage) -> str:
        """Store a task, and leave it due, as a crash just after its opening would."""
        opening, files = await self._checked(request, handle, new)
        async with leasing.leased(self.config.guard, request, handle, create=True):
            if not await self._seen_before(request, handle, opening, new):
                found = await self._database.threads.run(
                    tasks.current, self._database, request.thread_id
                )
                if any(not task.stop and task.host == "agent" for task in found):
                    raise ThreadBusy(
                        f"Thread {request.thread_id!r} has a task that has not stopped, and a new "
                        "one would take its place. Try again when it has stopped, or cancel it."
                    )
                await self._open(request, handle, opening, files, until=["begin"])
        return request.thread_id

    async def _checked(
        self, request: RunRequest, handle: RunHandle, new: NewMessage
    ) -> tuple[Opening, Bodies]:
        """Refuse a task that could never be sent. Return it as it is stored, and its files."""
        config, alone = self.config, History()
        overrides = await task_overrides(config, request, handle, new.instructions)
        messages, files = [*new.history, new.message], Bodies()
        if any(isinstance(each.content, list) for each in messages):
            messages, files = await on_thread(detach_uploads, messages, config.models)
        if is_said_by_user(new.message):
            alone.extend(messages[-1:])
            choice = config.checked_choice(new.choice)
            window_for(config, request.principal, choice, overrides).check_fits(alone)
        return Opening(messages=messages, choice=new.choice, overrides=overrides), files

    async def _seen_before(
        self, request: RunRequest, handle: RunHandle, opening: Opening, new: NewMessage
    ) -> TaskInfo | None:
        task = await self.runner.seen_before(request, handle, opening.messages[-1])
        needs_new_thread = new.history and not task and not handle.thread_is_new
        if needs_new_thread and await self._database.threads.run(self.messages, request.thread_id):
            raise UsageError(
                f"history is for a new thread, and thread {request.thread_id!r} has its own "
                "messages. Leave it out, or use a new thread id."
            )
        return task

    async def _open(
        self,
        request: RunRequest,
        handle: RunHandle,
        opening: Opening,
        files: Bodies,
        until: Sequence[str] = (),
    ) -> RunEnd:
        thread, run = request.thread_id, self._database.threads.run
        if not handle.thread_is_new:
            await run(self.catch_up, thread, handle.lease)
        if files:
            await run(keep_bodies, self._database, thread, files)
        invocation = Invocation(self.config, request, handle, thread, opening=opening)
        return await self.invoke(
            invocation, {"messages": [*opening.messages]}, handle.thread_is_new, until
        )

    # Going on

    async def go_on(
        self,
        task: TaskInfo,
        request: RunRequest,
        handle: RunHandle,
        above: tuple[Delegation, ...] = (),
    ) -> RunEnd:
        database, address = self._database, task.opening if above else request.thread_id

        def prepare() -> tuple[StateSnapshot, TaskInfo | None]:
            """Return the state, and the task to run in it now."""
            self.catch_up(address, handle.lease, [task] if above else None)
            found = self._state(address)
            there = tasks.get(database, found.values.get("task", {}).get("id", task.id))
            first = there if there and not there.stop and there.host == "agent" else task
            returns = first.id == task.id and _is_opened(found)
            left = there if returns and there and there.id != task.id else None
            if left and (ending := _cannot_return(database, task, left)):
                with database.transaction():
                    lock_thread(database, request.thread_id, handle.lease)
                    end_task(database, task, *ending, self.config.guard.listener)
                return found, None
            if first.agent != task.agent:
                raise ThreadBusy(
                    f"Thread {address!r} has a task of another agent, which goes first."
                )
            check_deps(first, request)
            with database.transaction():
                lock_thread(database, request.thread_id, handle.lease)
                tasks.mark_unsaved(database, first.id)
                if not first.latest and not above:
                    tasks.make_latest(database, first)
            return found, first

        found, first = await database.threads.run(prepare)
        if not first:
            return RunEnd(task.id)
        invocation = Invocation(self.config, request, handle, address, continues=first, above=above)
        end = await self.invoke(invocation, _input_for(found, first.id))
        return (
            end
            if first.id == task.id or handle.stopping
            else await self.go_on(task, request, handle)
        )

    async def open_lost(self, request: RunRequest, handle: RunHandle) -> RunEnd | None:
        def state() -> StateSnapshot:
            self.catch_up(request.thread_id, handle.lease)
            return self._state(request.thread_id)

        found = await self._database.threads.run(state)
        if not (found.values or found.tasks) or _is_opened(found):
            return None
        invocation = Invocation(self.config, request, handle, request.thread_id)
        return await self.invoke(invocation, _input_for(found, None))

    # Running the graph

    async def invoke(
        self, invocation: Invocation, given: Any, is_new: bool = False, until: Sequence[str] = ()
    ) -> RunEnd:
        """Run the graph until it stops, and store its checkpoint. `is_new`: it has none yet."""
        saving = Saving(invocation.handle.lease, invocation.address, is_new)
        work = self._stream(invocation, given, saving, until)
        return await invocation.handle.drive(work, partial(self._cut_off, invocation))

    async def _stream(
        self, invocation: Invocation, given: Any, saving: Saving, until: Sequence[str]
    ) -> RunEnd:
        asked, values = invocation.request.config, dict[str, Any]()
        own = {"thread_id": invocation.address, INVOCATION: invocation, SAVING: saving}
        config: RunnableConfig = {**asked, "configurable": asked.get("configurable", {}) | own}
        with configured(None):  # called from a tool or a node, it is still no subgraph
            stream: Any = self._graph.astream(
                given,
                config,
                stream_mode="values",
                output_keys=["messages", "task"],
                durability="exit",
                interrupt_after=until,
            )
            async with aclosing(stream):
                async for latest in stream:
                    values = latest if latest.get("task") else values
        if not values:
            values = (await self._database.threads.run(self._state, invocation.address)).values
        task = values["task"]["id"]
        await self._database.threads.run(self._save, invocation.request.thread_id, saving, task)
        return RunEnd(task, values["messages"])

    def _save(self, thread: str, saving: Saving, task: str) -> None:
        """Commit the checkpoints that `saving` has collected, and mark the task as saved."""
        with self._database.transaction():
            lock_thread(self._database, thread, saving.lease)
            for store in saving.collected:
                store()
            tasks.mark_saved(self._database, [task])

    async def _cut_off(self, invocation: Invocation) -> RunEnd:
        """Keep what the user has read, and the stop if one was asked for."""
        handle, thread = invocation.handle, invocation.request.thread_id
        task = invocation.run.store.task if invocation.run else invocation.continues
        assert task

        def keep() -> RunEnd:
            self.catch_up(thread, handle.lease)
            state = self._state(thread).values
            step = state["task"]["step"] if state["task"]["id"] == task.id else 0
            store, now = (
                invocation.run and invocation.run.store,
                stored_task(self.config.guard, task.id),
            )
            if store and handle.feed and (text := handle.feed.shown(step + 1)):
                with store.event():
                    store.append(Draft(step, "shown", None, {"text": text}))
            if handle.stopping and not now.stop and store:
                store.stop(Ended(step, Stop.cancelled, Ending(handle.why_stopped)))
            elif handle.stopping and not now.stop:
                listener = self.config.guard.listener
                end_task(self._database, now, Stop.cancelled, handle.why_stopped, listener)
            return RunEnd(task.id, state["messages"])

        return await self._database.threads.run(keep)

    # The state

    def catch_up(
        self, address: str, lease: Lease | None, among: Sequence[TaskInfo] | None = None
    ) -> None:
        """Store the checkpoint that a run left out when it was cut off. It uses the database."""
        for task in self._unsaved(address, among):
            unsaved = read_unsaved(self._database, task)
            saving = Saving(lease, address)
            if unsaved.node:
                config: RunnableConfig = {"configurable": {"thread_id": address, SAVING: saving}}
                values = unsaved.update | {"messages": unsaved.messages}
                with configured(None):
                    self._graph.update_state(config, values, as_node=unsaved.node)
            self._save(task.thread_id, saving, task.id)

    def _unsaved(self, address: str, among: Sequence[TaskInfo] | None = None) -> list[TaskInfo]:
        found = tasks.current(self._database, address) if among is None else among
        return [task for task in found if task.unsaved is not None and task.host == "agent"]

    def _state(self, address: str) -> StateSnapshot:
        with configured(None):
            return self._graph.get_state({"configurable": {"thread_id": address}})

    def view(self, thread: str) -> State:
        """Return the thread's state with all that a running task has done. It stores nothing."""
        unsaved = [read_unsaved(self._database, task) for task in self._unsaved(thread)]
        state = {"messages": [], "stop": None, **self._state(thread).values}
        for each in unsaved:
            added = [*each.messages, *each.finished_results]
            state |= each.update | {"messages": merge_messages(state["messages"], [added])}
        return cast(State, state)

    def messages(self, thread: str) -> list[BaseMessage]:
        return [*self.view(thread)["messages"]]


def _cannot_return(database: Database, task: TaskInfo, there: TaskInfo) -> tuple[Stop, str] | None:
    """Return how an earlier task stops, if the conversation cannot turn to it from `there`."""
    if not (held := read_held(database, task.id)) or not held.verdicts:
        return Stop.superseded, _TOLD
    if there.stop and there.stop in SUSPENDED:
        return there.stop, _BEHIND
    return None


def _input_for(found: StateSnapshot, task: str | None) -> dict[str, Any] | None:
    """Return None to go on where the graph was cut off, or else an input that starts at `begin`.

    An input would take the place of a message that is stored, but not yet among the messages.
    """
    values = found.values
    is_under_way = not _is_opened(found) or (
        values["task"]["id"] == task and values["stop"] not in RESUMABLE
    )
    return None if found.tasks and is_under_way else {"messages": []}


def _is_opened(found: StateSnapshot) -> bool:
    """Return whether the state's task is that of its newest message, which `begin` has opened."""
    return "task" in found.values and not any(t.name in ("__start__", "begin") for t in found.tasks)
