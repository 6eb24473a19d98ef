"""Drives the graph for the facade: holds the thread, starts or resumes a task, gives its result."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Future
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any

from langchain_core.messages import BaseMessage, HumanMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.types import Command, StateSnapshot

from checkrein.concurrency import WIND_DOWN, ended
from checkrein.errors import StorageError, ThreadBusy, UsageError
from checkrein.graph.entry import CALLER
from checkrein.graph.wiring import build_graph
from checkrein.result import Result, load_result
from checkrein.run import Caller
from checkrein.setup import Setup
from checkrein.state.budget import RESUMABLE, Stop
from checkrein.state.history import History, is_request
from checkrein.state.lease import Lease
from checkrein.state.records import Resumed
from checkrein.state.saver import LEASE
from checkrein.state.tasks import check_owner, find_tasks, set_stop
from checkrein.tools.approval import Decisions, pending
from checkrein.tools.verdicts import load_verdict


class Driver:
    """Its coroutines run on the home loop."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self._database = setup, setup.database
        self.server_graph = build_graph(setup)
        self.graph = self.server_graph.copy({"checkpointer": setup.database.saver})
        self._holders: dict[str, tuple[asyncio.Task[Any] | None, Future[None]]] = {}  # by thread

    async def start(
        self, caller: Caller, text: str, request_id: str | None, history: Sequence[BaseMessage] = ()
    ) -> Result[Any]:
        message_id = f"request:{request_id}" if request_id else secrets.token_hex(12)
        message, alone = HumanMessage(text, id=message_id), History()
        alone.extend([message])
        caller.window(self.setup.checked_choice(caller.choice), "").check_fits(alone)
        async with self._holding(caller, claim=True):
            if request_id and (result := await self._redelivered(caller, message)):
                return result
            return await self._drive(caller, {"messages": [*history, message]})

    async def resume(self, caller: Caller, decisions: Decisions | None) -> Result[Any]:
        async with self._holding(caller, claim=False):
            found = await self._database.threads.run(self.snapshot, caller)
            return await self._go_on(caller, found, decisions)

    def snapshot(self, caller: Caller) -> StateSnapshot:
        check_owner(self._database, str(caller.thread_id), caller.principal, claim=False)
        found = self.graph.get_state(_config(caller))
        if not found.values and not found.tasks:
            raise _no_thread(caller)
        return found

    @asynccontextmanager
    async def _holding(self, caller: Caller, *, claim: bool) -> AsyncIterator[None]:
        database, thread = self._database, str(caller.thread_id)
        var_child_runnable_config.set(None)  # called from a tool or a node, it is still no subgraph

        def take() -> Lease:
            if not check_owner(database, thread, caller.principal, claim=claim):
                raise _no_thread(caller)
            return Lease(database, thread, caller.count_time)

        def give_back(lease: Lease, failed: bool) -> None:
            with suppress(StorageError, ThreadBusy):
                if failed:
                    lease.backlog.then(caller.count_time)
            lease.release()

        holder, gone = self._holders.get(thread, (None, None))
        if holder and gone and holder.cancelling():
            await ended(gone, WIND_DOWN)
        caller.lease, failed = await database.threads.run(take), True
        self._holders[thread] = mine = (asyncio.current_task(), Future[None]())
        try:
            yield
            failed = False
        finally:
            await database.threads.run(give_back, caller.lease, failed)
            if self._holders.get(thread) is mine:
                del self._holders[thread]
            mine[1].set_result(None)

    async def _redelivered(self, caller: Caller, message: BaseMessage) -> Result[Any] | None:
        """The task that this request has started before, finished if it was not."""
        database, found = self._database, await self.graph.aget_state(_config(caller))
        messages = found.values.get("messages", [])
        if (first := next((m for m in messages if m.id == message.id), None)) is None:
            return None
        if first.content != message.content:
            raise UsageError("This request id has been used for a different task. Use a new one.")
        if message.id == next(m.id for m in reversed(messages) if is_request(m)):
            return await self._go_on(caller, found, None)
        opened = ("thread = ? AND opening = ?", caller.thread_id, first.id)
        for task in await database.threads.run(find_tasks, database, *opened):
            if task.stop and task.stop not in RESUMABLE:
                return await self._result(task.id, messages)
        raise UsageError("This request was left unfinished, and its thread has since moved on.")

    async def _go_on(
        self, caller: Caller, found: StateSnapshot, given: Decisions | None
    ) -> Result[Any]:
        values = found.values
        task, stop = values.get("task", {}), values.get("stop")
        # A task that `begin` has not yet opened leaves the previous one's values in the state.
        opened = task and not any(next_.name in ("__start__", "begin") for next_ in found.tasks)
        # A node whose result was stored, but not its checkpoint, still lists its old interrupt.
        paused = any(node.interrupts and node.name in found.next for node in found.tasks)
        if given and not (opened and stop == Stop.awaiting_approval):
            raise UsageError(
                f"Thread {caller.thread_id!r} awaits no decision, so nothing was changed."
            )
        if opened and not given and paused:
            await self._database.threads.run(self._restore_pause, values, caller.lease)
            return await self._result(task["id"], values["messages"])
        if opened and not found.tasks and stop not in RESUMABLE:
            return await self._result(task["id"], values["messages"])
        if opened:
            run = await caller.enter(task)
            if given:  # refuses a bad decision before anything is stored
                await run.executor.decide([*map(load_verdict, values["calls"])], given)
            pinned = self.setup.pinned
            await run.store.record(Resumed(task["step"], thread=task["thread"], pinned=pinned))
            if not stop:
                await run.store.reopen()
        if not given:
            return await self._drive(caller, None if found.tasks else {"messages": []})
        if not paused:
            await self._drive(caller, None)  # the process died on its way to the pause
        return await self._drive(caller, Command(resume=given.model_dump(mode="json")))

    def _restore_pause(self, values: dict[str, Any], lease: Lease | None) -> None:
        """A crash may have lost the checkpoint of a decision that the tasks table already shows."""
        [task] = find_tasks(self._database, "id = ?", values["task"]["id"])
        actions = pending([*map(load_verdict, values["calls"])])
        if task.ending.get("pending") != actions:
            ending = {**task.ending, "detail": values["detail"], "pending": actions}
            set_stop(self._database, task.id, Stop.awaiting_approval, lease, **ending)

    async def _drive(self, caller: Caller, given: Any) -> Result[Any]:
        config, values = _config(caller), {}
        stream: Any = self.graph.astream(
            given, config, stream_mode="values", output_keys=["messages", "task"], durability="sync"
        )
        async with aclosing(stream):
            async for latest in stream:
                values = latest
        await caller.storing(lambda: None)
        if not values.get("task"):
            values = (await self.graph.aget_state(config)).values
        return await self._result(values["task"]["id"], values["messages"])

    async def _result(self, task: str, messages: list[BaseMessage]) -> Result[Any]:
        typed = self.setup.toolbox.final_answer
        parse = typed.arguments.instance if typed else None
        return await self._database.threads.run(load_result, self._database, task, messages, parse)


def _config(caller: Caller) -> RunnableConfig:
    return {"configurable": {"thread_id": caller.thread_id, CALLER: caller, LEASE: caller.lease}}


def _no_thread(caller: Caller) -> UsageError:
    return UsageError(f"There is no thread {caller.thread_id!r} in this storage. Check its id.")
