"""Starts, resumes and recovers tasks. `Guard` and `Agent` are thin faces on it.

It runs a task that is one call itself. A conversation is handed to `Conversations`, which only an
agent has.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, TypeVar

from langchain_core.messages import BaseMessage

from checkrein.errors import UsageError
from checkrein.guard import direct, leasing, rulings
from checkrein.guard.config import GuardConfig
from checkrein.guard.context import CallContext, check_deps, open_context, stored_task
from checkrein.guard.decisions import Decisions
from checkrein.guard.opening import check_same_request, open_task
from checkrein.guard.ownership import relation
from checkrein.guard.request import REQUEST, RunHandle, RunRequest
from checkrein.guard.waiting import deliver, match_results
from checkrein.result import Result, load_result
from checkrein.state import calls, halts, journal, tasks
from checkrein.state.budget import WAITING, Stop
from checkrein.state.calls import CallRow
from checkrein.state.database import Database
from checkrein.state.records import GAVE_UP, Ended, Ending, Resumed, Started, TaskOverrides
from checkrein.state.tasks import NewTask, TaskInfo
from checkrein.state.threads import check_owner, lock_thread, no_thread

T = TypeVar("T")


@dataclass(frozen=True)
class RunEnd:
    """The task in which a run has ended, and the thread's messages if they are at hand."""

    task: str
    messages: list[BaseMessage] | None = None


class Conversations(Protocol):
    """The tasks that a model works on."""

    output_type: Callable[[Any], Any] | None

    async def go_on(self, task: TaskInfo, request: RunRequest, handle: RunHandle) -> RunEnd:
        """Run a task that has been reopened until it stops."""

    async def open_lost(self, request: RunRequest, handle: RunHandle) -> RunEnd | None:
        """Run a message that the user's own call of the graph stored and never opened."""

    def messages(self, thread: str) -> list[BaseMessage]:
        """Return the thread's messages as they are now. It uses the database."""


class Runner:
    """Starts and continues the tasks of one guard. Its coroutines run on the agent loop."""

    def __init__(self, config: GuardConfig, conversations: Conversations | None = None) -> None:
        self.config, self._conversations = config, conversations

    async def _run(self, function: Callable[..., T], *args: Any) -> T:
        return await self.config.database.threads.run(function, *args)

    # Starting

    async def call(
        self, request: RunRequest, handle: RunHandle, call: Mapping[str, Any], name: str
    ) -> Result[Any]:
        """Run a task that is one call. `name` is what it is known by in its thread."""
        async with leasing.leased_and_queued(self.config, request, handle, create=True):
            if task := await self.seen_before(request, handle, direct.call_request(call, name)):
                return await self.redeliver(task, request, handle)
            return await self.open_call(request, handle, call, name)

    async def open_call(
        self,
        request: RunRequest,
        handle: RunHandle,
        call: Mapping[str, Any],
        name: str,
        *records: journal.Draft,
    ) -> Result[Any]:
        """Do as `call` does, in a thread that the run holds. `records` join its opening."""
        config, message = self.config, direct.call_request(call, name)
        overrides, redact = TaskOverrides(budget=request.budget), config.redactor()
        redact.learn([call["args"], call.get("calls")])
        whose: Any = {"principal": request.principal, "agent": config.name, "overrides": overrides}
        thread, has_deps = request.thread_id, request.deps is not None
        new = NewTask(thread=thread, opening=name, host="call", has_deps=has_deps, **whose)
        started = Started(
            0, thread=thread, request=message, pinned=config.snapshot, call={**call}, **whose
        )
        opening = partial(open_task, redact=redact, is_message=False, records=records)
        context, _ = await self._run(opening, config, request, handle, new, started)
        handle.work_on(context.store, began=True)
        return await self.finish(await self._run_call(context), handle)

    async def seen_before(
        self, request: RunRequest, handle: RunHandle, message: BaseMessage
    ) -> TaskInfo | None:
        """Return the task that an earlier delivery of this request has opened."""
        database = self.config.database
        if handle.thread_is_new or not str(message.id).startswith(REQUEST):
            return None
        task = await self._run(tasks.opened_by, database, request.thread_id, message.id)
        if task and not await self._run(relation, self.config, task):
            raise UsageError(
                "Another agent has used this request id, so nothing was done. Put each agent's "
                "name into its request ids, and give agents that share a storage different names."
            )
        if task:
            await self._run(check_same_request, database, task, message.content)
        return task

    async def redeliver(
        self, task: TaskInfo, request: RunRequest, handle: RunHandle
    ) -> Result[Any]:
        """Go on with the task of a request that came again. Only `resume` undoes a user's Stop."""
        is_stopped = task.stop == Stop.cancelled and task.ending["detail"] != GAVE_UP
        goes_on = not is_stopped and (task.latest or task.due)
        return await self.go_on(request, handle, [task] if goes_on else [], task.id)

    async def _run_call(self, context: CallContext) -> RunEnd:
        store, handle = context.store, context.handle

        async def cut_off() -> None:
            if handle.stopping and not (await self._run(stored_task, self.config, store.id)).stop:
                await self._run(store.stop, Ended(0, Stop.cancelled, Ending(handle.why_stopped)))

        await handle.drive(direct.run_call(context), cut_off)
        return RunEnd(store.id)

    # Going on

    async def resume(self, request: RunRequest, handle: RunHandle) -> Result[Any]:
        """Go on with the thread's latest task, and with each that is due."""
        async with leasing.leased_and_queued(self.config, request, handle):
            if self._conversations and (
                lost := await self._conversations.open_lost(request, handle)
            ):
                return await self.finish(lost, handle)
            found = await self._run(self._current, request.thread_id)
            if not (latest := next((task for task in found if task.latest), None)):
                raise no_thread(request.thread_id)
            due = await self._run(lambda: [t for t in found if t != latest and self._is_resumed(t)])
            return await self.go_on(request, handle, [latest, *due], latest.id)

    async def resume_task(self, task: str, request: RunRequest, handle: RunHandle) -> Result[Any]:
        """Go on with one task, whether or not it still waits."""
        async with leasing.leased_and_queued(self.config, request, handle):
            found = await self._run(stored_task, self.config, task)
            return await self.go_on(request, handle, [replace(found, due=True)], task)

    async def resume_with(
        self, request: RunRequest, handle: RunHandle, given: Decisions
    ) -> Result[Any]:
        """Store decisions, and go on with the tasks that asked."""
        handle.commit()
        async with leasing.leased_and_queued(self.config, request, handle):
            rows = await self._run(calls.of_thread, self.config.database, request.thread_id)
            pairs = rulings.match_decisions(rows, given)
            contexts = await self.contexts(request, handle, [row for row, _ in pairs])
            decided = {row.id for row, each in pairs if rulings.is_decisive(row, each)}
            undecided = {r.task for r in rows if r.status == "pending" and r.id not in decided}
            going = [
                task
                for task in (context.store.task for context in contexts.values())
                if (task.latest or task.id not in undecided)
                and (request.is_own_decision or task.stop != Stop.cancelled)
            ]
            going = await self._run(lambda: [*filter(self.can_go_on, going)])
            stays = contexts.keys() - {task.id for task in going}
            ruled = [
                await rulings.check_decision(
                    contexts[row.task], row, each, given.approver, detached=row.task in stays
                )
                for row, each in pairs
            ]
            change = partial(rulings.store_rulings, ruled)
            result = await self.go_on(request, handle, going, pairs[0][0].task, change)
            await rulings.notify_of_edits(ruled)
            return result

    async def deliver(
        self, request: RunRequest, handle: RunHandle, results: Mapping[str, Any]
    ) -> Result[Any]:
        """Store results, and go on with the tasks that waited for them."""
        config, database = self.config, self.config.database
        handle.commit()
        async with leasing.leased_and_queued(config, request, handle):
            rows = await self._run(calls.of_thread, database, request.thread_id)
            fresh, before = await self._run(match_results, rows, results, config.toolbox)
            names = dict.fromkeys(row.task for row in (*(each.row for each in fresh), *before))
            found = [await self._run(stored_task, config, name) for name in names]
            going = [task for task in found if task.stop != Stop.cancelled and (fresh or task.due)]
            change = partial(deliver, database, fresh) if fresh else None
            return await self.go_on(request, handle, going, found[0].id, change)

    async def go_on(
        self,
        request: RunRequest,
        handle: RunHandle,
        going: Sequence[TaskInfo],
        otherwise: str,
        change: Callable[[], object] | None = None,
    ) -> Result[Any]:
        """Store `change` and reopen tasks as one event. Then run them, and the calls that are owed.

        The result is that of the last task that went on, or of `otherwise` if none did.
        """
        going = await self._run(self._reopen, request, handle, going, change)
        end = RunEnd(otherwise)
        for task in going:
            end = await self._continue(task, request, handle)
        if await self.run_owed(request, handle):
            # A write that an operator has sent back to be tried again may have set its task free.
            due = [task for task in await self._run(self._due, request.thread_id) if task.stop]
            for task in await self._run(self._reopen, request, handle, due, None):
                end = await self._continue(task, request, handle)
        return await self.finish(end, handle)

    def _reopen(
        self,
        request: RunRequest,
        handle: RunHandle,
        going: Sequence[TaskInfo],
        change: Callable[[], object] | None,
    ) -> list[TaskInfo]:
        """Reopen the tasks that can go on, and store `change`, as one event. Return those tasks."""
        config, database = self.config, self.config.database
        going = [
            task
            for task in tasks.with_calls(database, going)
            if self.can_go_on(task) and (change or not _still_waits(task))
        ]
        if not going and not change:
            return []
        for task in going:
            check_deps(task, request)
        entry = Resumed(0, thread=request.thread_id, agent=config.name, pinned=config.snapshot)
        data = entry.data(config.redactor())
        with database.transaction(durable=change is not None):
            lock_thread(database, request.thread_id, handle.lease)
            for task in going:
                draft = journal.Draft(journal.last_step(database, task.id), "resume", data)
                journal.append(database, task.id, draft, config.listener)
                tasks.reopen(database, task.id)
                tasks.adopt(database, task, config.name, has_deps=request.deps is not None)
            if change:
                change()
        return going

    async def _continue(self, task: TaskInfo, request: RunRequest, handle: RunHandle) -> RunEnd:
        if (task := await self._run(stored_task, self.config, task.id)).stop:
            return RunEnd(task.id)  # it had to go first, and has
        if task.host != "call":
            assert self._conversations
            return await self._conversations.go_on(task, request, handle)
        context = await self._run(open_context, self.config, request, handle, task)
        handle.work_on(context.store)
        return await self._run_call(context)

    def _current(self, thread: str) -> list[TaskInfo]:
        direct.open_rows(self.config.database, thread)
        return tasks.current(self.config.database, thread)

    def _due(self, thread: str) -> list[TaskInfo]:
        due = [task for task in self._current(thread) if task.due and self.is_mine(task)]
        return [task for task in due if not is_still_halted(self.config.database, task)]

    def is_mine(self, task: TaskInfo) -> bool:
        """Return whether this runner recovers a task. It uses the database."""
        hosts = ("call", "agent") if self._conversations else ("call",)
        return task.host in hosts and bool(relation(self.config, task))

    def _is_resumed(self, task: TaskInfo) -> bool:
        """Return whether `resume` takes up an earlier task. `agent.graph` may have begun it."""
        return task.due and bool(relation(self.config, task) if task.stop else self.is_mine(task))

    def can_go_on(self, task: TaskInfo) -> bool:
        """Return whether a task is unfinished, and its checkpoints, if it needs any, are ours."""
        if task.is_finished or task.host == "call":
            return not task.is_finished
        if not self._conversations or task.place:
            return False
        thread: Any = {"configurable": {"thread_id": task.thread_id}}
        return task.host == "agent" or bool(self.config.database.saver.get_tuple(thread))

    async def contexts(
        self, request: RunRequest, handle: RunHandle, rows: Sequence[CallRow]
    ) -> dict[str, CallContext]:
        """Return the context of each task that these calls belong to, by the task's id."""

        def open_all() -> dict[str, CallContext]:
            found = (stored_task(self.config, name) for name in dict.fromkeys(r.task for r in rows))
            return {task.id: open_context(self.config, request, handle, task) for task in found}

        return await self._run(open_all)

    async def finish(self, end: RunEnd, handle: RunHandle) -> Result[Any]:
        """Return a run's result, and free its thread."""

        def load() -> Result[Any]:
            result = self.result(end)
            if handle.lease:
                handle.lease.release()
            return result

        return await self._run(load)

    def result(self, end: RunEnd) -> Result[Any]:
        """Read the result of a task that has stopped. It uses the database."""
        database, conversations = self.config.database, self._conversations
        task, messages = stored_task(self.config, end.task), end.messages
        if not task.stop:
            raise UsageError(
                f"The task in thread {task.thread_id!r} belongs to another graph or agent. "
                "Resume it there."
            )
        if messages is None:
            messages = conversations.messages(task.thread_id) if conversations else []
        if task.host == "call" and all(message.id != task.opening for message in messages):
            messages = [*messages, *direct.call_messages(database, task.id, task.opening)]
        return load_result(database, task, messages, conversations and conversations.output_type)

    # Calls that need no model

    async def run_owed(
        self,
        request: RunRequest,
        handle: RunHandle,
        reply: tuple[str, int] | None = None,
        *,
        task: str | None = None,
    ) -> bool:
        """Run the thread's owed calls, or those of one reply or task. Say if any got through."""
        database = self.config.database
        rows = await self._run(direct.open_rows, database, request.thread_id)
        ran = False
        for owed in await self._run(direct.owed_replies, database, rows) if rows else ():
            if reply not in (None, owed[0].reply) or task not in (None, owed[0].task):
                continue
            own = for_requester(request, owed[0])
            [context] = (await self.contexts(own, handle, owed)).values()
            asker = context.store.task
            lacks_deps = asker.has_deps and request.deps is None
            is_stopped = asker.stop == Stop.cancelled and not any(row.decided for row in owed)
            is_mine = bool(reply) or bool(await self._run(relation, self.config, asker))
            if lacks_deps or is_stopped or not is_mine:
                continue
            ran |= await direct.run_owed_reply(context, owed, self._state_for(asker))
        return ran

    def _state_for(self, task: TaskInfo) -> Callable[[], Any] | None:
        """Return what gives a tool its graph's state, unless only the user's own graph has that."""
        if task.host == "call":
            return lambda: {"messages": []}
        if task.host == "agent" and (conversations := self._conversations):
            return lambda: {"messages": conversations.messages(task.thread_id)}
        return None

    async def cancel(self, request: RunRequest) -> None:
        database = self.config.database
        await self._run(
            partial(check_owner, create=False), database, request.thread_id, request.principal
        )
        await leasing.cancel(database, request.thread_id)

    # Recovering

    async def recover(self, request: RunRequest, handle: RunHandle) -> list[Result[Any]]:
        """Go on with each due task of one thread, under the roles with which it began."""
        results, tried = [], set[str]()
        async with leasing.leased_and_queued(self.config, request, handle):
            for _ in range(3):  # a task or a write that goes on can make other tasks due
                due = [
                    t for t in await self._run(self._due, request.thread_id) if t.id not in tried
                ]
                tried.update(task.id for task in due)
                for task in sorted(due, key=lambda each: not each.latest):
                    own = replace(request, principal=task.principal)
                    await self._run(self._keep_to_its_tools, task)
                    for going in await self._run(self._reopen, own, handle, [task], None):
                        end = await self._continue(going, own, handle)
                        results.append(await self._run(self.result, end))
                if await self.run_owed(request, handle):
                    tried.clear()
                elif not due:
                    break
        return results

    def _keep_to_its_tools(self, task: TaskInfo) -> None:
        """Offer a task no tool that it did not have, since it may be another agent's."""
        database = self.config.database
        if task.overrides.tools is None and relation(self.config, task) == "earlier release":
            had = sorted((journal.pinned(database, task.id) or {})["tools"])
            tasks.set_overrides(database, task.id, replace(task.overrides, tools=had))


def is_still_halted(database: Database, task: TaskInfo) -> bool:
    detail = task.ending.get("detail") or ""
    return task.stop == Stop.halted and not halts.is_lifted(
        halts.halts(database), task.principal, detail
    )


def _still_waits(task: TaskInfo) -> bool:
    return task.stop in WAITING and not task.due and bool(task.pending or task.waiting)


def for_requester(given: RunRequest, row: CallRow) -> RunRequest:
    """Return the request under which an action runs: as the user who asked, in their thread."""
    return replace(given, principal=row.principal, thread_id=row.thread)
