"""Runs the judged calls of one reply in order, and gives each exactly one result.

A call may have been decided, begun or finished since its verdict, by this run or by another. So the
journal and the table of calls come first.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any, cast

from langchain_core.messages import ToolMessage

from checkrein.events import ResultEvent
from checkrein.guard.approval import updated
from checkrein.guard.context import CallContext, Outcome, check_deps
from checkrein.guard.conversation import Conversation
from checkrein.guard.loops import note_gist
from checkrein.guard.one_call import OneCall
from checkrein.guard.order import EarlierCalls, Finished
from checkrein.guard.results import recorded_result, result_message
from checkrein.guard.verdicts import Verdict
from checkrein.state import calls, journal, moves
from checkrein.state.calls import RUNNABLE, CallRow
from checkrein.state.history import TaskProgress, receipt
from checkrein.state.journal import Draft
from checkrein.state.lease import Lease
from checkrein.state.moves import Cause
from checkrein.state.records import Called, dump_message
from checkrein.state.threads import note_outside
from checkrein.tools.arguments import Values
from checkrein.tools.observers import observed


@dataclass
class Execution:
    """One pass over the calls of a reply."""

    context: CallContext
    step: int
    conversation: Conversation
    detached: bool = False  # the calls run for a decision alone, while their task waits
    # With it, a duplicate waits for a pending write's decision. It carries out an approved one.
    join: Callable[[CallRow], Awaitable[CallRow]] | None = None
    sign: Callable[[ToolMessage], ToolMessage] | None = None  # a result, before anyone sees it
    progress: TaskProgress = field(default_factory=TaskProgress)  # before this reply
    earlier: EarlierCalls = field(default_factory=EarlierCalls)

    async def run(self, verdicts: Sequence[Verdict]) -> list[Finished]:
        """Return one result for each call, in order. No call runs after one that is held."""
        context, store = self.context, self.context.store
        check_deps(context.root.task, context.request)
        if not context.lease and any(map(self.may_write, verdicts)):
            lease = await store.run(
                Lease(store.database, take_time=context.root.meter.take_time).take
            )
            try:
                return await replace(self, context=replace(context, lease=lease)).run(verdicts)
            finally:
                await store.run(lease.release)
        finished: list[Finished] = []
        for batch in self._batches(verdicts):
            store.meter.sharers = len(batch)
            finished += (ended := await _together([*map(self._finish, batch)]))
            self.earlier.follow(context.config.toolbox, ended)
        return finished

    def may_write(self, verdict: Verdict) -> bool:
        return bool(verdict.intent) or verdict.call.tool in self.context.config.toolbox.sub_agents

    def _batches(self, verdicts: Sequence[Verdict]) -> Iterator[list[Verdict]]:
        """Group neighbouring reads to run together, and so sub-agents and independent writes."""

        def batch_key(each: Verdict) -> object:
            contract = self.context.contracts.get(each.call.tool)
            if each.intent is None:
                return "sub-agents" if self.may_write(each) else "reads"
            return (
                "writes" if contract and contract.independent and not each.intent.repeat else each
            )

        return ([*batch] for _, batch in groupby(verdicts, batch_key))

    async def _finish(self, verdict: Verdict) -> Finished:
        """Return a call's result: the one in the journal, or else that of running it now."""
        context, store = self.context, self.context.store
        values, row = context.validated.pop((verdict.call.id, verdict.fingerprint), None), None
        if not values or self.step <= store.last_tried_step or verdict.is_duplicate:
            verdict, row, message = await store.run(self._look_up, verdict)
            if message:
                return Finished(message)
        contract = context.contracts.get(verdict.call.tool)
        work = partial(self._perform, verdict, row, None if row and row.asked else values)
        return await observed(store.id, verdict.call, contract, work)

    def _look_up(self, verdict: Verdict) -> tuple[Verdict, CallRow | None, ToolMessage | None]:
        """Return a call's verdict as it now stands, its row, and its result if it has had one."""
        store = self.context.store
        with store.event():
            rows = calls.get_many(store.database, [verdict.ticket(store.id)])
            row = next(iter(moves.expire(store.database, rows)), None)
            verdict = updated(verdict, row)
            recorded = journal.find(store.database, store.id, self._key(verdict))
            if not recorded or (row and row.is_owed):
                return verdict, row, None
            message = recorded_result(recorded, verdict.call)
            if store.task.host == "agent" and not self.detached:  # its checkpoint may be lost
                store.append(Draft(self.step, "call", None, {"message": dump_message(message)}))
        return verdict, row, message

    def _key(self, verdict: Verdict) -> str:
        return journal.result_key(verdict.call.source, verdict.fingerprint, self.step)

    async def _perform(
        self, verdict: Verdict, row: CallRow | None, values: Values | None
    ) -> Finished:
        """Bring one call to its outcome, and record it. `values` are those that this run judged."""
        context, started = self.context, time.monotonic()
        one = OneCall(context, self.step, self.conversation, self.earlier, self.join)
        verdict, row, outcome = await one.outcome(verdict, row, values)
        may_be_open = row is not None or bool(verdict.intent and outcome.error)
        seconds, call = time.monotonic() - started, verdict.call
        message = await context.store.run(self._record, verdict, outcome, seconds, may_be_open)
        if not outcome.waiting:
            error_code = receipt(message).get("error")
            context.handle.emit(
                ResultEvent(self.step, call.id, call.tool, message.text, error_code)
            )
        return Finished(message, outcome.stopped)

    def _record(
        self, verdict: Verdict, outcome: Outcome, seconds: float, may_be_open: bool
    ) -> ToolMessage:
        """Store a call's result, and end its row if the call is over."""
        context, store, call = self.context, self.context.store, verdict.call
        contract, limit, page = (
            context.contracts.get(call.tool),
            self.conversation.limit,
            self.conversation.page,
        )
        most = page and ((contract and contract.page_tokens) or page)
        note_gist(verdict, outcome, self.progress, context)
        message = result_message(verdict, outcome, store, limit, most or limit)
        message = self.sign(message) if self.sign else message
        if context.config.toolbox.sensitive:
            store.redact.learn([call.args, outcome.data])  # all, and not only the page shown
        entry = Called(
            self.step,
            result=message,
            args=call.args,
            repairs=call.repairs,
            gates=verdict.gates,
            origins=verdict.origins,
            facts=verdict.facts,
            version=outcome.served_by.version if outcome.served_by else None,
            action=verdict.intent.action if verdict.intent else None,
            seconds=seconds,
            attempts=outcome.attempts,
            later=outcome.later,
            stop=outcome.stopped.stop if outcome.stopped else None,
            detached=self.detached,
        )
        draft = store.draft(entry, None if outcome.stopped else self._key(verdict))
        if context.origins.tracked and outcome.served_by and not outcome.error:
            context.origins.note_result(outcome.served_by, call.source, outcome.data)
        with store.event():
            if receipt(message).get("outside"):
                note_outside(store.database, store.thread, call.tool)
            if may_be_open and not Finished(message, outcome.stopped).is_held:
                self._end_row(verdict, outcome)
            if not store.lease:  # no heartbeat counts this run's time
                store.meter.add()
            usage = vars(store.meter.usage)
            if store.append(draft, usage=usage):
                return message
            first = journal.find(store.database, store.id, self._key(verdict))
            if verdict.intent and outcome.attempts:  # a real attempt is never left out of the trace
                store.append(replace(draft, key=None), usage=usage)
                return message
        assert first
        return recorded_result(first, call)

    def _end_row(self, verdict: Verdict, outcome: Outcome) -> None:
        """End a row that was to run, now that its call has a final result."""
        store, error = self.context.store, outcome.error
        row = calls.get(store.database, verdict.ticket(store.id))
        is_own = not verdict.is_duplicate or outcome.attempts
        if not row or row.status not in RUNNABLE or not is_own:
            return
        if error:
            cause = Cause(f"It was not carried out: {error.code}.")
            moves.refuse(store.database, row, "not_done", cause, error.message, error.code)
        elif row.effect == "read":
            moves.move(store.database, row, "done", Cause("Its tool returned."))


async def _together(work: Sequence[Coroutine[Any, Any, Finished]]) -> list[Finished]:
    """Await all. If one fails or all are cancelled, each still records where it stopped."""
    if len(work) == 1:
        return [await work[0]]
    results = await asyncio.gather(*work, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return cast(list[Finished], results)
