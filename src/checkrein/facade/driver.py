"""Drives the graph for the facade: starts or resumes a task, and gives its result."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any, cast

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.types import Command, StateSnapshot

from checkrein.errors import StorageError, ThreadBusy, UsageError
from checkrein.facade.holders import check_thread, holding, leased, no_thread
from checkrein.graph.entry import CALLER
from checkrein.graph.wiring import build_graph
from checkrein.result import Result, load_result
from checkrein.runs.opening import news_request, note_shown
from checkrein.runs.run import Caller
from checkrein.runs.setup import Setup
from checkrein.runs.uploads import admit
from checkrein.runtime.concurrency import on_thread
from checkrein.runtime.media import Bodies
from checkrein.state.attachments import keep_bodies
from checkrein.state.budget import RESUMABLE, Stop
from checkrein.state.history import History, is_request, is_said_by_user
from checkrein.state.records import CANCELLED, Resumed
from checkrein.state.saver import LEASE
from checkrein.state.schema import State
from checkrein.state.tasks import LATEST, TaskInfo, find_tasks
from checkrein.state.waits import Wait, find_waits
from checkrein.tools.approval import NO_DECISION, Decisions, check_in_time, pending
from checkrein.tools.verdicts import load_verdict
from checkrein.tools.waits import deliver

REQUEST = "request:"  # starts the id of a message that came with a `request_id`


class Driver:
    """Its coroutines run on the agent loop."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self._database = setup, setup.database
        self.server_graph = build_graph(setup)
        self.graph = self.server_graph.copy(
            {"checkpointer": setup.database.saver, "store": setup.store}
        )

    async def start(
        self,
        caller: Caller,
        request: BaseMessage,
        history: Sequence[BaseMessage] = (),
        *,
        first: bool = False,
    ) -> Result[Any]:
        """With `first`, the thread must be new."""
        messages, files = await self._checked(caller, request, history)
        async with holding(caller, claim=True):
            if found := await self._seen_before(caller, messages[-1], first):
                return await self._redelivered(caller, found, request)
            return await self._drive(caller, await self._input(caller, messages, files))

    async def accept(
        self, caller: Caller, request: BaseMessage, history: Sequence[BaseMessage]
    ) -> str:
        """Stores the task, and leaves it as a crash just after its opening would."""
        messages, files = await self._checked(caller, request, history)
        async with leased(caller, claim=True):
            if found := await self._seen_before(caller, messages[-1], bool(history)):
                if not _is_opened(found):
                    await self._run_graph(caller, None, until=["begin"])
            elif (latest := await self._latest(caller)) and not latest.stop:
                raise ThreadBusy(
                    f"Thread {caller.thread_id!r} has a task that has not stopped, and a new one "
                    "would take its place. Try again when it has stopped, or cancel it."
                )
            else:
                given = await self._input(caller, messages, files)
                await self._run_graph(caller, given, until=["begin"])
        return str(caller.thread_id)

    async def _checked(
        self, caller: Caller, request: BaseMessage, history: Sequence[BaseMessage]
    ) -> tuple[Sequence[BaseMessage], Bodies]:
        """The messages as they are to be stored, and their files."""
        brief, alone = await caller.prepare(), History()
        messages, files = [*history, request], Bodies()
        if any(isinstance(each.content, list) for each in messages):
            messages, files = await on_thread(admit, messages, self.setup.lineup)
        if is_said_by_user(request):
            alone.extend(messages[-1:])
            caller.window(self.setup.checked_choice(caller.choice), brief).check_fits(alone)
        return messages, files

    async def _seen_before(
        self, caller: Caller, request: BaseMessage, first: bool
    ) -> StateSnapshot | None:
        """The thread's state, if it holds this request."""
        if not first and not str(request.id).startswith(REQUEST):
            return None
        found = await self.graph.aget_state(_config(caller))
        same = next((m for m in found.values.get("messages", ()) if m.id == request.id), None)
        if same and same.content != request.content:
            raise UsageError("This request id has been used for a different task. Use a new one.")
        if not same and found.values and first:
            raise UsageError(
                f"history is for a new thread, and thread {caller.thread_id!r} has its own "
                "messages. Leave it out, or use a new thread id."
            )
        return found if same else None

    async def _input(
        self, caller: Caller, messages: Sequence[BaseMessage], files: Bodies
    ) -> dict[str, Any]:
        if files:
            await caller.storing(keep_bodies, self._database, str(caller.thread_id), files)
        return {"messages": [*messages]}

    async def _latest(self, caller: Caller) -> TaskInfo | None:
        where = (f"thread = ? AND {LATEST}", caller.thread_id)
        return next(iter(await caller.storing(find_tasks, self._database, *where)), None)

    async def resume(self, caller: Caller, decisions: Decisions | None) -> Result[Any]:
        caller.committed = decisions is not None
        async with holding(caller, claim=False):
            found = await caller.storing(self.snapshot, caller)
            named = [each.action_id for each in decisions.decisions] if decisions else []
            waits = await self._waits(caller, "approval", named) if named else []
            waits = [wait for wait in waits if wait.status == "open" and wait.verdict]
            paused = found.values.get("stop") == Stop.awaiting_approval
            if decisions and any(not paused or not _is_current(wait, found) for wait in waits):
                run = await caller.enter(found.values["task"])
                await run.approvals.check(waits, decisions)  # before anything is stored
                found = await self._take_up(caller, found, waits)
            return await self._go_on(caller, found, decisions)

    async def delegated(self, caller: Caller, request: BaseMessage) -> Result[Any]:
        """A sub-agent's one task, from wherever it had got to. The parent holds the thread."""
        found = await self.graph.aget_state(_config(caller))
        if not found.values and not found.tasks:
            return await self._drive(caller, {"messages": [request]})
        result = None
        while found.values.get("stop") == Stop.awaiting_approval:
            run, calls = await caller.enter(found.values["task"]), found.values["calls"]
            given, approver = await run.approvals.handed_down([*map(load_verdict, calls)])
            if not given:
                break
            result = await self._go_on(replace(caller, approver=approver), found, given)
            found = await self.graph.aget_state(_config(caller))
        return result or await self._go_on(replace(caller), found, None)

    async def deliver(self, caller: Caller, results: Mapping[str, Any]) -> Result[Any]:
        caller.committed = True
        async with holding(caller, claim=False):
            found = await caller.storing(self.snapshot, caller)
            waits = await self._waits(caller, "result", [*results])
            if strange := results.keys() - {w.id for w in waits if w.status != "withdrawn"}:
                raise UsageError(
                    f"No call of thread {caller.thread_id!r} waits for a result under the id "
                    f"{min(strange)[:64]!r}, so nothing was changed."
                )
            if not (fresh := [wait for wait in waits if wait.status == "open"]):
                return await self._delivered_before(caller, found, waits[0])
            if not all(_is_current(wait, found) for wait in fresh):
                found = await self._take_up(caller, found, fresh)
            await (await caller.enter(found.values["task"])).store.reopen()  # or a crash loses it
            for wait in fresh:
                given = (wait, results[wait.id], self.setup.toolbox)
                await caller.storing(deliver, self._database, *given)
            return await self._go_on(caller, found, None)

    async def recover(self, caller: Caller, task: str) -> Result[Any] | None:
        """None if another worker has been quicker, or a new message has come."""
        async with holding(caller, claim=False):
            still = (f"id = ? AND stop IS NULL AND {LATEST}", task)
            if not await caller.storing(find_tasks, self._database, *still):
                return None
            return await self._go_on(caller, await caller.storing(self.snapshot, caller), None)

    def snapshot(self, caller: Caller) -> StateSnapshot:
        check_thread(caller)
        found = self.graph.get_state(_config(caller))
        if not found.values and not found.tasks:
            raise no_thread(caller)
        return found

    async def _waits(self, caller: Caller, kind: str, named: Sequence[str]) -> list[Wait]:
        where = ("w.thread = ? AND w.kind = ?", caller.thread_id, kind)
        waits = [
            w for w in await caller.storing(find_waits, self._database, *where) if w.id in named
        ]
        for wait in waits:
            check_in_time(wait)
        return waits

    async def _take_up(
        self, caller: Caller, found: StateSnapshot, waits: Sequence[Wait]
    ) -> StateSnapshot:
        """The thread has moved on since these calls began to wait, so a new task holds them."""
        journal = (await caller.enter(found.values["task"])).store.journal
        caller.brief = await caller.storing(replace(journal, task=waits[0].task_id).brief)
        caller.choice, tickets = "auto", dict.fromkeys(wait.ticket for wait in waits)
        await self._drive(caller, {"messages": [news_request([*tickets])]})
        return await self.graph.aget_state(_config(caller))

    async def _delivered_before(
        self, caller: Caller, found: StateSnapshot, wait: Wait
    ) -> Result[Any]:
        [task] = await caller.storing(find_tasks, self._database, "id = ?", wait.task_id)
        if task.stop:
            return await self.result(task.id, found.values["messages"])
        if _is_current(wait, found):
            return await self._go_on(caller, found, None)
        raise UsageError(f"The result {wait.id} was delivered before, so nothing was changed.")

    async def _redelivered(
        self, caller: Caller, found: StateSnapshot, message: BaseMessage
    ) -> Result[Any]:
        """The task that this request has started before, finished if it was not."""
        messages = found.values["messages"]
        opened = ("thread = ? AND opening = ?", caller.thread_id, message.id)
        tasks = await caller.storing(find_tasks, self._database, *opened)
        is_newest = message.id == next(m.id for m in reversed(messages) if is_request(m))
        for task in tasks:
            # A queue's delivery must not undo the user's Stop. Only `resume` does.
            final = task.stop and task.stop not in RESUMABLE
            if task.stop == Stop.cancelled or (final and not is_newest):
                return await self.result(task.id, messages)
        if is_newest:
            return await self._go_on(caller, found, None)
        raise UsageError("This request was left unfinished, and its thread has since moved on.")

    async def _go_on(
        self, caller: Caller, found: StateSnapshot, given: Decisions | None
    ) -> Result[Any]:
        state, stop = cast(State, found.values), found.values.get("stop")
        # A node whose result was stored, but not its checkpoint, still lists its old interrupt.
        paused = any(node.interrupts and node.name in found.next for node in found.tasks)
        if given and not (_is_opened(found) and stop == Stop.awaiting_approval):
            raise UsageError(
                f"Thread {caller.thread_id!r} awaits no decision, so nothing was changed."
            )
        if not _is_opened(found):
            return await self._drive(caller, None if found.tasks else {"messages": []})
        if not found.tasks and stop not in RESUMABLE:
            return await self.result(state["task"]["id"], state["messages"])
        task, run = state["task"], await caller.enter(state["task"])
        verdicts = [*map(load_verdict, state["calls"])] if given or paused else []
        if given:  # refuses a bad decision before anything is stored
            await run.approvals.decide(verdicts, given)
        elif pending(verdicts) and verdicts == await run.approvals.expire(verdicts):
            await run.approvals.restore(verdicts, state["detail"])
            return await self.result(task["id"], state["messages"])
        await run.store.record(
            Resumed(
                task["step"], thread=task["thread"], agent=caller.agent, pinned=self.setup.pinned
            )
        )
        if not stop:
            await run.store.reopen()
        caller.note_opened()
        if not given and not paused:
            return await self._drive(caller, None if found.tasks else {"messages": []})
        if not paused:
            await self._drive(caller, None)  # the process died on its way to the pause
        answer = given.model_dump(mode="json") if given else NO_DECISION
        return await self._drive(caller, Command(resume=answer))

    async def _drive(self, caller: Caller, given: Any) -> Result[Any]:
        caller.driving = asyncio.create_task(self._run_graph(caller, given))
        if caller.stopping:
            caller.stop()
        try:
            values = await caller.driving
        except asyncio.CancelledError:
            this = asyncio.current_task()
            if caller.stopping and this and not this.cancelling():
                values = await self._cut_off(caller)
            else:
                with suppress(StorageError, ThreadBusy):
                    if caller.feed and caller.run and not caller.parent:
                        await self._cut_off(caller)
                raise
        return await self.result(values["task"]["id"], values["messages"])

    async def _run_graph(
        self, caller: Caller, given: Any, until: Sequence[str] = ()
    ) -> dict[str, Any]:
        var_child_runnable_config.set(None)  # called from a tool or a node, it is still no subgraph
        config, values = _config(caller), {}
        stream: Any = self.graph.astream(
            given,
            config,
            stream_mode="values",
            output_keys=["messages", "task"],
            durability="sync",
            interrupt_after=until,
        )
        async with aclosing(stream):
            async for latest in stream:
                values = latest
        await caller.storing(lambda: None)  # the last checkpoints
        return values if values.get("task") else (await self.graph.aget_state(config)).values

    async def _cut_off(self, caller: Caller) -> dict[str, Any]:
        """Keep what the user has read, and the stop if one was asked for."""
        assert caller.run
        store, values = caller.run.store, (await caller.storing(self.snapshot, caller)).values
        task = values["task"] if values.get("task", {}).get("id") == store.id else None
        if task and caller.feed and (text := caller.feed.shown(task["step"] + 1)):
            await store.run(note_shown, self._database, task, text)
        [stored] = await store.run(find_tasks, self._database, "id = ?", store.id)
        if caller.stopping and not stored.stop:
            await store.stop(task["step"] if task else 0, Stop.cancelled, CANCELLED)
        return {"task": {"id": store.id}, "messages": values["messages"]}

    async def result(self, task: str, messages: list[Any]) -> Result[Any]:
        typed = self.setup.toolbox.final_answer
        parse = typed.arguments.instance if typed else None
        return await self._database.threads.run(load_result, self._database, task, messages, parse)


def _is_opened(found: StateSnapshot) -> bool:
    """A task that `begin` has not yet opened leaves the previous one's values in the state."""
    return "task" in found.values and not any(t.name in ("__start__", "begin") for t in found.tasks)


def _is_current(wait: Wait, found: StateSnapshot) -> bool:
    return _is_opened(found) and wait.task_id == found.values["task"]["id"]


def _config(caller: Caller) -> RunnableConfig:
    own = {"thread_id": caller.address, CALLER: caller, LEASE: caller.lease}
    return {**caller.config, "configurable": caller.config.get("configurable", {}) | own}
