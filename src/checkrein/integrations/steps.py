"""Judges, pauses and runs one reply inside somebody else's graph.

LangGraph runs a node from the top after every pause or retry. It then finds what has been judged,
decided and done in the storage.
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import count
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.runnables import ensure_config
from langgraph.types import interrupt

from checkrein.errors import ToolError, UsageError
from checkrein.guard import approval, direct
from checkrein.guard.context import CallContext, check_deps, open_context, stored_task
from checkrein.guard.conversation import NoConversation
from checkrein.guard.decisions import question, read_decisions
from checkrein.guard.execution import Execution
from checkrein.guard.gates import judge
from checkrein.guard.held import HeldReply
from checkrein.guard.loops import stuck
from checkrein.guard.order import Finished, first_stop, waits_for_model
from checkrein.guard.rulings import take_answer
from checkrein.guard.verdicts import Awaiting, Call, Verdict, refused
from checkrein.guard.waiting import deliver, match_results
from checkrein.integrations import resume_values
from checkrein.integrations.replies import HostReply
from checkrein.runtime.concurrency import KeyedLock, on_thread
from checkrein.runtime.digests import digest
from checkrein.runtime.langgraph import answering, configured
from checkrein.state import calls, journal, tasks
from checkrein.state.actions import waiting_among
from checkrein.state.attachments import with_bodies
from checkrein.state.budget import WAITING, Stop, Stopped
from checkrein.state.calls import CallRow
from checkrein.state.history import attached
from checkrein.state.journal import Draft
from checkrein.state.records import CANCELLED, Ended, Ending

_BRANCHES = KeyedLock()  # those of one task write one at a time


class HostStep:
    """Takes the calls of one reply to their results, and interrupts the graph while they wait."""

    def __init__(self, reply: HostReply, context: CallContext, state: Any) -> None:
        self._reply, self._context, self._store, self._state = reply, context, context.store, state
        self._has_waited = False
        self._is_cancelled = self._store.task.stop == Stop.cancelled

    async def results(self) -> list[ToolMessage]:
        finished = await self._work()
        results = self._reply.answers(each.message for each in finished)
        return [await self._with_files(each) for each in results]

    async def _work(self) -> list[Finished]:
        """Judge the calls, interrupt until none waits for a person or a result, and run them."""
        store, step = self._store, self._reply.step
        verdicts, asked, detail = await self._judged(), count(), None
        is_stored = self._has_waited  # the pause that it stands in, if any
        is_new = (
            step > store.last_tried_step
            and not self._is_cancelled
            and all(map(_needs_no_row, verdicts))
        )
        while True:
            now = (
                approval.ReplyStatus([*verdicts], [], [])
                if is_new
                else await self._read_status(verdicts)
            )
            if not needs_decision(now, store.id):
                finished = await self._execute(now.verdicts)
                if not (stopped := first_stop(finished)) or stopped.stop not in WAITING:
                    return finished
                now, is_stored = await self._read_status(verdicts), False
            if not is_stored:
                now = await self._pause(now)
            verdicts, is_new, is_stored, self._has_waited = now.verdicts, False, True, True
            while True:  # LangGraph gives every earlier answer again
                answer = interrupt(_question(now, detail))
                key = f"answer:{self._answer_key}:{digest([next(asked), answer])}"
                if not await store.run(journal.find, store.database, store.id, key):
                    break
            detail = await self._store_answer(answer, await self._read_status(verdicts))
            await store.run(self._note, Draft(step, "host", None, key=key))
            is_stored = detail is not None

    @property
    def _answer_key(self) -> str:
        return self._reply.mark

    async def _read_status(self, verdicts: Sequence[Verdict]) -> approval.ReplyStatus:
        if self._is_cancelled:  # a call that has a row gets its verdict back from `read_status`
            verdicts = [*map(_cancelled, verdicts)]
        return await self._store.run(
            approval.read_status, self._context, verdicts, self._reply.step
        )

    async def _judged(self) -> Sequence[Verdict]:
        held = await self._store.run(self._reply.held, self._store)
        self._has_waited = held is not None
        return held.verdicts if held else await self._judge(self._reply.calls)

    async def _judge(self, asked: Sequence[Call]) -> list[Verdict]:
        reply, context = self._reply, self._context
        offered = context.config.toolbox.permitted(context.principal)
        verdicts = await judge(context, asked, reply.step, offered, reply.history, joins=True)
        for each in verdicts:
            if "hint" in each.notes:  # the gates' own says that the task would end
                each.notes["hint"] = "You have asked this before. Do not ask again."
        return verdicts

    async def _execute(self, verdicts: Sequence[Verdict]) -> list[Finished]:
        if (self._has_waited or self._store.task.stop) and not self._is_cancelled:
            await self._store.run(self._store.reopen)
        finished = await self._run(self._execution(), verdicts)
        await self._conclude(finished)
        return finished

    def _execution(self) -> Execution:
        reply = self._reply
        more: Any = {"join": self._join, "sign": reply.sign, "progress": reply.history.task}
        return Execution(self._context, reply.step, NoConversation(), **more)

    async def _run(self, execution: Execution, verdicts: Sequence[Verdict]) -> list[Finished]:
        config, toolbox = ensure_config(), self._context.config.toolbox
        if self._has_waited:  # a tool's own `interrupt()` must not get the answers that were ours
            config["configurable"] = config["configurable"] | await on_thread(answering, ())
        writes = any(waits_for_model(toolbox, each.call.tool) for each in verdicts)
        async with _BRANCHES.turn(self._store.id) if writes else nullcontext():
            with configured(config):
                return await execution.run(verdicts)

    async def _conclude(self, finished: Sequence[Finished]) -> None:
        """Store the stop that these results of the reply bring about, if any."""
        store, results = self._store, [each.message for each in finished]
        stopped = first_stop(finished) or stuck(results, self._reply.history.task, self._context)
        if stopped and stopped.stop not in WAITING:
            await store.run(
                store.stop, Ended(self._reply.step, stopped.stop, Ending(stopped.detail))
            )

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
                await direct.run_owed_reply(own, owed, lambda: self._state)
        return await store.run(calls.get, store.database, row.id) or row

    async def _pause(self, now: approval.ReplyStatus) -> approval.ReplyStatus:
        """Store the pause: the held calls, any pending actions, and the task's stop."""
        held = HeldReply(self._reply.step, now.verdicts, host={"mark": self._reply.mark})
        if now.pending:
            await approval.pause(self._context, held, now.pending)
        elif not self._is_cancelled:
            ended = Ended(held.step, Stop.awaiting_result, Ending("A result is not there yet."))
            await self._store.run(self._store.stop, ended, held.draft())
        return now

    async def _store_answer(self, answer: Any, now: approval.ReplyStatus) -> str | None:
        """Store an answer to the pause. Return why it was refused, if it was."""
        store, request = self._store, self._context.request
        if not await store.run(resume_values.is_new, store.database, request, answer):
            return resume_values.REPEATED
        try:
            check_deps(store.task, request)
            if isinstance(answer, Mapping) and isinstance(answer.get("results"), Mapping):
                await store.run(self._deliver, answer["results"], now.rows)
            elif not now.pending:
                raise UsageError('Nothing was changed. Send {"results": {"<id>": <the result>}}.')
            else:
                await take_answer(self._context, now.rows, read_decisions(answer))
        except UsageError as error:
            return str(error)
        await store.run(resume_values.spend, store.database, store.thread, answer)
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


def _needs_no_row(verdict: Verdict) -> bool:
    """Return whether a call asks nobody, and does not stand for an earlier write."""
    return not isinstance(verdict, Awaiting) and not verdict.is_duplicate


def _cancelled(verdict: Verdict) -> Verdict:
    """Refuse a call of a task that its user has stopped. The node cannot end the graph."""
    error = ToolError("rejected", "The user has stopped this task. Call no more tools.")
    return replace(refused(verdict, error), stop=Stopped(Stop.cancelled, CANCELLED))


def needs_decision(now: approval.ReplyStatus, task: str) -> bool:
    """Return whether one of the reply's own calls awaits a person, or duplicates one that does."""
    pending = {action["id"] for action in now.pending}
    return any(isinstance(each, Awaiting) or each.ticket(task) in pending for each in now.verdicts)


def _question(now: approval.ReplyStatus, detail: str | None) -> dict[str, Any]:
    waiting = [
        {"id": wait.id, "tool": wait.tool, "args": wait.args, "note": wait.note}
        for wait in waiting_among(now.rows)
    ]
    asked = question(now.pending, now.revisions, detail)
    return asked | ({"waiting": waiting} if waiting else {})
