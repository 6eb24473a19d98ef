"""Governs one task's calls: judges them, runs them, and closes what is left open.

It knows a principal, a budget and a database, and no graph.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any, cast

from langchain_core.messages import ToolMessage

from checkrein.events import Event, ResultEvent
from checkrein.state.budget import RESUMABLE, Stop, Stopped, Usage
from checkrein.state.history import History, receipt
from checkrein.state.records import Called
from checkrein.state.schema import Task
from checkrein.state.tasks import note_outside
from checkrein.state.waits import ask_again, in_doubt
from checkrein.tools.arguments import Values
from checkrein.tools.execution.dispatch import Conversation, Dispatch
from checkrein.tools.execution.recovery import late_results, recorded_result
from checkrein.tools.execution.results import shape
from checkrein.tools.execution.world import World
from checkrein.tools.gates import Gates, Situation, Writes, twin_of
from checkrein.tools.observers import observed
from checkrein.tools.scope import Outcome, Scope
from checkrein.tools.toolbox import Toolbox
from checkrein.tools.verdicts import Call, Judged, Verdict
from checkrein.tools.waits import waits_by_ticket


@dataclass(frozen=True)
class Finished:
    message: ToolMessage
    stopped: Stopped | None = None

    @property
    def held(self) -> bool:
        """A held call keeps its place, and gets its real result when the task is resumed."""
        return self.stopped is not None and self.stopped.stop in RESUMABLE


def first_stop(finished: Sequence[Finished]) -> Stopped | None:
    """A person's decision comes first, since only a task that is paused for it can take one.

    Then comes a write in doubt, and then whatever can be resumed.
    """
    ranks = ({Stop.awaiting_approval}, {Stop.outcome_unknown}, RESUMABLE)
    stops = [each.stopped for each in finished if each.stopped]
    return min(stops, key=lambda each: [each.stop not in rank for rank in ranks], default=None)


@dataclass(frozen=True)
class Executor:
    toolbox: Toolbox
    writes: Writes
    world: World
    scope: Scope
    emit: Callable[[Event], None] | None = None
    sign: Callable[[ToolMessage], ToolMessage] | None = None  # a result, before anyone sees it
    _values: dict[str, Values] = field(default_factory=dict)  # from judging to running, by call id

    async def judge(
        self, calls: Sequence[Call], step: int, offered: Collection[str], history: History
    ) -> list[Verdict]:
        """`history` ends with the reply that asks for `calls`."""
        store, asked = self.scope.store, history.task.calls
        resent = (tool for tool in history.foreign if tool in self.toolbox.outside)
        outside, allowed = [*history.outside, *resent], self.scope.budget.calls
        if shared := self.scope.writing is not None:
            allowed = await store.run(store.meter.share_calls, asked)
            for tool in outside[:1]:  # a sub-agent knows the thread's mark, and not its messages
                await store.run(note_outside, store.database, store.thread, tool)
        if self.scope.origins.tracked:
            await store.run(self.scope.origins.note, history.messages)
        situation = Situation(step, offered, history, allowed, outside)
        gates = Gates(self.scope, self.toolbox.contracts, self.writes, situation, self._values)
        numbered = enumerate(calls, asked - len(calls) + 1)
        verdicts = [await gates.judge(call, number) for number, call in numbered]
        # The messages are the count, so judging a reply again after a crash spends nothing twice.
        count, meter = min(asked, allowed), store.meter
        if not shared:
            await store.soon(lambda: meter.add(Usage(calls=max(0, count - meter.usage.calls))))
        return verdicts

    async def run(
        self, verdicts: Sequence[Verdict], step: int, conversation: Conversation
    ) -> list[Finished]:
        """One result for each call, in order. A call that is held also holds those after it."""
        store = self.scope.store
        if not store.lease and any(map(self.may_write, verdicts)):
            async with store.held() as held:
                holder = replace(self, scope=replace(self.scope, store=held))
                return await holder.run(verdicts, step, conversation)
        again = step <= store.reached
        recorded = await store.run(store.journal.results, step) if again else []
        waited = await store.run(waits_by_ticket, store, len(self.scope.above)) if again else {}
        dispatch = Dispatch(
            self.toolbox, self.writes, self.world, self.scope, step, conversation, waited
        )
        finished: list[Finished] = []
        for batch in self._batches(verdicts):
            store.meter.sharers = len(batch)
            finished += await _together([self._finish(each, dispatch, recorded) for each in batch])
            dispatch.held_by = next((each.stopped for each in finished if each.held), None)
            dispatch.after_write |= any(map(self.may_write, batch))
        return finished

    def may_write(self, verdict: Judged) -> bool:
        return verdict.intent is not None or verdict.call.tool in self.toolbox.sub_agents

    def _batches(self, verdicts: Sequence[Verdict]) -> Iterator[list[Verdict]]:
        """Neighbouring reads run together, as do sub-agents and independent writes."""

        def company(each: Verdict) -> object:
            contract = self.toolbox.contracts.get(each.call.tool)
            if each.intent is None:
                return "sub-agents" if self.may_write(each) else "reads"
            return (
                "writes" if contract and contract.independent and not each.intent.repeat else each
            )

        return ([*batch] for _, batch in groupby(verdicts, company))

    async def _finish(
        self, verdict: Verdict, dispatch: Dispatch, recorded: Sequence[ToolMessage]
    ) -> Finished:
        if message := recorded_result(verdict, recorded):
            return Finished(message)
        contract = self.toolbox.contracts.get(verdict.call.tool)
        work = partial(self._perform, verdict, dispatch)
        return await observed(self.scope.store.id, verdict.call, contract, work)

    async def _perform(self, verdict: Verdict, dispatch: Dispatch) -> Finished:
        call, started = verdict.call, time.monotonic()
        values = self._values.pop(call.id, None)
        async with self._in_turn(verdict) as verdict:
            edited = verdict.gates.get("approve") == "edit"
            outcome = await dispatch.perform(verdict, None if edited else values)
        seconds = time.monotonic() - started
        message = await self.scope.store.run(self._store, verdict, outcome, dispatch, seconds)
        if self.emit and not outcome.waiting:
            error = receipt(message).get("error")
            self.emit(ResultEvent(dispatch.step, call.id, call.tool, message.text, error))
        return Finished(message, outcome.stopped)

    @asynccontextmanager
    async def _in_turn(self, verdict: Verdict) -> AsyncIterator[Verdict]:
        """Agents that share a task write one at a time, so that each sees what the others did."""
        store, intent = self.scope.store, verdict.intent
        contract = self.toolbox.contracts.get(verdict.call.tool)
        if not (self.scope.writing and intent and contract):
            yield verdict
            return
        async with self.scope.writing.turn(verdict.fingerprint if contract.independent else None):
            if twin := await store.run(twin_of, verdict, contract, self.scope):
                verdict = replace(verdict, intent=replace(intent, action=twin.id, repeat=True))
            yield verdict

    def _store(
        self, verdict: Verdict, outcome: Outcome, dispatch: Dispatch, seconds: float
    ) -> ToolMessage:
        store, call = self.scope.store, verdict.call
        conversation = dispatch.conversation
        message = shape(verdict, outcome, conversation.limit, store, conversation.page(call.tool))
        message = self.sign(message) if self.sign else message
        if self.toolbox.sensitive:
            store.learn(outcome.data)  # all of it, and not only the page shown
        if self.scope.origins.tracked and outcome.served_by and not outcome.error:
            self.scope.origins.note_result(outcome.served_by, call.source, outcome.data)
        if receipt(message).get("outside"):
            note_outside(store.database, store.thread, call.tool)
        entry = Called(
            dispatch.step,
            result=message,
            args=call.args,
            repairs=call.repairs,
            gates=verdict.gates,
            origins=verdict.origins,
            version=outcome.served_by.version if outcome.served_by else None,
            action=verdict.intent.action if verdict.intent else None,
            seconds=seconds,
            attempts=outcome.attempts,
            later=outcome.later,
            stop=outcome.stopped.stop if outcome.stopped else None,
            usage=store.meter.usage,
        )
        store.journal.add(entry)
        return message

    async def tidy(self, left: Sequence[Call | Verdict]) -> None:
        """Before a new task displaces these calls, whose run was cut off.

        A write in doubt is asked after. One that a second person approved, and that was never
        made, goes back to the inbox.
        """
        store = self.scope.store
        if not (writes := [v for v in left if isinstance(v, Judged) and self.may_write(v)]):
            return
        for action in await store.run(in_doubt, store.database, store.thread):
            for contract in self.toolbox.anywhere(action.tool):
                await self.world.reconcile(action, contract, self.scope)
        for each in writes:
            if each.intent and each.gates["approve"] in ("approve", "edit"):
                await store.run(ask_again, store.database, each.intent.action)

    async def close(
        self, history: History, left: Sequence[Call | Verdict], task: Task | None, why: str
    ) -> list[ToolMessage]:
        """A result for every call that has none, and for each unknown write that is now settled.

        `left` are the calls that `task` had not finished, which may be an earlier task.
        """
        store = self.scope.store
        return await store.run(late_results, history, left, task, why, self.toolbox, store)


async def _together(work: Sequence[Coroutine[Any, Any, Finished]]) -> list[Finished]:
    """If one fails or all are cancelled, each still records where it stopped."""
    if len(work) == 1:
        return [await work[0]]
    results = await asyncio.gather(*work, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return cast(list[Finished], results)
