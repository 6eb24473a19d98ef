"""`tool_node`: a guard as one node of somebody else's graph.

LangGraph runs the node from the top after every pause or retry. It then finds what has been judged,
decided and done in the storage.
"""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import count
from typing import Any, NoReturn

from langchain_core.messages import ToolMessage
from langchain_core.runnables import Runnable, RunnableConfig, ensure_config
from langgraph.types import interrupt

from checkrein.errors import ToolError, UsageError
from checkrein.guard import approval, direct
from checkrein.guard.api import Guard, Location
from checkrein.guard.config import UNSAID
from checkrein.guard.context import CallContext, check_deps, open_context, stored_task
from checkrein.guard.decisions import question, read_decisions
from checkrein.guard.execution import Execution, Finished, NoConversation, first_stop
from checkrein.guard.gates import judge
from checkrein.guard.held import Held, read_held
from checkrein.guard.rulings import take_answer
from checkrein.guard.verdicts import Awaiting, Verdict, refused
from checkrein.guard.waiting import deliver, match_results
from checkrein.integrations.replies import HostReply, messages_of
from checkrein.runtime.concurrency import KeyedLock, on_agent_loop, on_thread, run_sync
from checkrein.runtime.digests import digest
from checkrein.runtime.langgraph import answering, configured
from checkrein.state import calls, journal, tasks
from checkrein.state.actions import Action, waiting_among
from checkrein.state.attachments import with_bodies
from checkrein.state.budget import WAITING, Budget, Stop, Stopped
from checkrein.state.calls import CallRow
from checkrein.state.history import attached
from checkrein.state.journal import Draft
from checkrein.state.principal import Principal
from checkrein.state.records import CANCELLED, Ended, Ending
from checkrein.tools.declaration.declare import Target
from checkrein.tools.toolbox import Writes

_BRANCHES = KeyedLock()  # those of one task write one at a time


def tool_node(
    tools: Iterable[Target],
    *,
    writes: Writes = UNSAID,
    storage: Location = None,
    principal: Principal | None = None,
    budget: Budget | None = None,
    redact: Callable[[str], str] | None = None,
    unattended: bool = False,
    on_pending: Callable[[Action], object] | None = None,
    name: str = "tools",
    messages_key: str = "messages",
) -> "GuardNode":
    """Return a node to use in place of LangGraph's `ToolNode`. It has a `.guard` and a `.storage`.

    `name` and `messages_key` are as for `ToolNode`, and the others as for `Agent`. Of the budget,
    only `calls`, `attempts`, `repeats` and the `seconds` in this node count.
    """
    if not isinstance(name, str) or not isinstance(messages_key, str):
        raise UsageError("name and messages_key are strings.")
    guard = Guard(
        tools,
        writes=writes,
        storage=storage,
        principal=principal,
        budget=budget,
        redact=redact,
        unattended=unattended,
        on_pending=on_pending,
    )
    return GuardNode(guard, name, messages_key)


class GuardNode(Runnable[Any, Any]):
    def __init__(self, guard: Guard, name: str, messages_key: str) -> None:
        self.name, self.guard, self.storage, self._key = name, guard, guard.storage, messages_key

    def __iter__(self) -> NoReturn:
        raise UsageError(
            "tool_node is a node for a StateGraph, and not a list of tools. In place of "
            "create_agent or create_react_agent, use checkrein.Agent(model, tools).graph."
        )

    def invoke(self, input: Any, config: RunnableConfig | None = None, **_: Any) -> Any:
        return run_sync(self._answer(input, ensure_config(config), None))

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **_: Any) -> Any:
        loop = asyncio.get_running_loop()
        return await on_agent_loop(self._answer(input, ensure_config(config), loop))

    async def _answer(
        self, state: Any, config: RunnableConfig, loop: asyncio.AbstractEventLoop | None
    ) -> Any:
        guard, results = self.guard._runner.config, []
        reply = HostReply(guard, messages_of(state, self._key), config, loop)
        if reply.asks:
            await guard.toolbox.refresh()
            seen = {self._key: state} if isinstance(state, list) else state
            context = await guard.database.threads.run(reply.open)
            results = await _Step(reply, context.seeing(lambda: seen, config), seen).results()
        return results if isinstance(state, list) else {self._key: results}


class _Step:
    """The node's work on one reply."""

    def __init__(self, reply: HostReply, context: CallContext, state: Any) -> None:
        self._reply, self._context, self._store, self._state = reply, context, context.store, state
        self._has_waited = False
        self._is_cancelled = self._store.task.stop == Stop.cancelled

    async def results(self) -> list[ToolMessage]:
        store, step = self._store, self._reply.step
        verdicts, asked, detail = await self._judged(), count(), None
        if self._is_cancelled:  # a call that has a row gets its verdict back from `standing`
            verdicts = [*map(_cancelled, verdicts)]
        is_stored = self._has_waited  # the pause that it stands in, if any
        while True:
            now = await store.run(approval.standing, self._context, verdicts, step)
            if not _needs_decision(now, store.id):
                finished = await self._execute(now)
                if not (stopped := first_stop(finished)) or stopped.stop not in WAITING:
                    answers = self._reply.answers(each.message for each in finished)
                    return [await self._with_files(each) for each in answers]
                now, is_stored = (
                    await store.run(approval.standing, self._context, verdicts, step),
                    False,
                )
            if not is_stored:
                await self._pause(now)
            verdicts, is_stored, self._has_waited = now.verdicts, True, True
            while True:  # LangGraph gives every earlier answer again
                answer = interrupt(_question(now, detail))
                key = f"answer:{self._reply.mark}:{digest([next(asked), answer])}"
                if not await store.run(journal.find, store.database, store.id, key):
                    break
            now = await store.run(approval.standing, self._context, verdicts, step)
            detail = await self._hear(answer, now)
            await store.run(self._note, Draft(step, "host", None, key=key))
            is_stored = detail is not None

    async def _judged(self) -> Sequence[Verdict]:
        reply, context, store = self._reply, self._context, self._store
        held = await store.run(read_held, store.database, store.id, reply.step)
        if held and held.host.get("mark") == reply.mark:
            self._has_waited = True
            return held.verdicts
        offered = context.config.toolbox.permitted(context.principal)
        verdicts = await judge(context, reply.calls, reply.step, offered, reply.history, joins=True)
        for each in verdicts:
            if "hint" in each.notes:  # the gates' own says that the task would end
                each.notes["hint"] = "You have asked this before. Do not ask again."
        return verdicts

    async def _execute(self, now: approval.Standing) -> list[Finished]:
        store, step, config = self._store, self._reply.step, ensure_config()
        if self._has_waited:  # a tool's own `interrupt()` must not get the answers that were ours
            config["configurable"] = config["configurable"] | await on_thread(answering, ())
        if (self._has_waited or store.task.stop) and not self._is_cancelled:
            await store.run(store.reopen)
        execution = Execution(
            self._context, step, NoConversation(), join=self._join, sign=self._reply.sign
        )
        writes = any(map(execution.may_write, now.verdicts))
        async with _BRANCHES.turn(store.id) if writes else nullcontext():
            with configured(config):
                finished = await execution.run(now.verdicts)
        if (stopped := first_stop(finished)) and stopped.stop not in WAITING:
            await store.run(store.stop, Ended(step, stopped.stop, Ending(stopped.detail)))
        else:
            await store.run(store.count_time)
        return finished

    async def _join(self, row: CallRow) -> CallRow:
        """Run the earlier reply whose approved action this one asks for again. Return its row."""
        context, store = self._context, self._store
        still = await store.run(calls.open_in, store.database, store.thread)
        for owed in await store.run(direct.owed_replies, store.database, still):
            if owed[0].reply == row.reply:
                task = await store.run(stored_task, context.config, row.task)
                own = await store.run(
                    open_context, context.config, context.request, context.handle, task
                )
                await direct.carry_out(own, owed, lambda: self._state)
        return await store.run(calls.get, store.database, row.id) or row

    async def _pause(self, now: approval.Standing) -> None:
        held = Held(self._reply.step, now.verdicts, host={"mark": self._reply.mark})
        if now.pending:
            await approval.pause(self._context, held, now.pending)
        elif not self._is_cancelled:
            ended = Ended(held.step, Stop.awaiting_result, Ending("A result is not there yet."))
            await self._store.run(self._store.stop, ended, held.draft())

    async def _hear(self, answer: Any, now: approval.Standing) -> str | None:
        """Store an answer to the pause. Return why it was refused, if it was."""
        store = self._store
        try:
            check_deps(store.task, self._context.request)
            if isinstance(answer, Mapping) and isinstance(answer.get("results"), Mapping):
                await store.run(self._deliver, answer["results"], now.rows)
            elif not now.pending:
                raise UsageError('Nothing was changed. Send {"results": {"<id>": <the result>}}.')
            else:
                await take_answer(self._context, now.rows, read_decisions(answer))
        except UsageError as error:
            return str(error)
        return None

    def _deliver(self, results: Mapping[str, Any], rows: Sequence[CallRow]) -> None:
        store = self._store
        fresh, _ = match_results(rows, results, self._context.config.toolbox)
        with store.event(durable=True):
            if not self._is_cancelled:
                tasks.reopen(store.database, store.id)
            deliver(store.database, fresh)

    def _note(self, draft: Draft) -> None:
        with self._store.event():
            self._store.append(draft)

    async def _with_files(self, result: ToolMessage) -> ToolMessage:
        """Put a result's files into it, since the graph's own model gets it as it stands."""
        store = self._store
        if not (files := [each.dump() for each in attached(result) if each.kind != "other"]):
            return result
        blocks = await store.run(with_bodies, store.database, store.thread, files)
        text = {"type": "text", "text": result.content}
        return result.model_copy(update={"content": [text, *blocks]})


def _cancelled(verdict: Verdict) -> Verdict:
    """Refuse a call of a task that its user has stopped. The node cannot end the graph."""
    error = ToolError("rejected", "The user has stopped this task. Call no more tools.")
    return replace(refused(verdict, error), stop=Stopped(Stop.cancelled, CANCELLED))


def _needs_decision(now: approval.Standing, task: str) -> bool:
    """Return whether one of the reply's own calls awaits a person, or duplicates one that does."""
    pending = {action["id"] for action in now.pending}
    return any(isinstance(each, Awaiting) or each.ticket(task) in pending for each in now.verdicts)


def _question(now: approval.Standing, detail: str | None) -> dict[str, Any]:
    waiting = [
        {"id": wait.id, "tool": wait.tool, "args": wait.args, "note": wait.note}
        for wait in waiting_among(now.rows)
    ]
    return question(now.pending, detail) | ({"waiting": waiting} if waiting else {})
