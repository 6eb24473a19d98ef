"""Runs the judged calls of one reply in order, and gives each exactly one result.

A call may have been decided, begun or finished since its verdict, by this run or by another. So the
journal and the table of calls come first.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any, Protocol, cast

from langchain_core.messages import ToolMessage

from checkrein.errors import Code, ToolError
from checkrein.events import ResultEvent
from checkrein.guard import recheck
from checkrein.guard.approval import updated
from checkrein.guard.context import CallContext, Job, Outcome, check_deps
from checkrein.guard.gates import LATER, check_in_turn
from checkrein.guard.hooks import CheckFailed, authorise, check_rule, validate
from checkrein.guard.loops import note_gist
from checkrein.guard.order import SKIPPED, Upset, upset_by, waits_for_model
from checkrein.guard.results import recorded_result, shape
from checkrein.guard.undoing import for_action
from checkrein.guard.verdicts import Refused, Verdict, still_waiting, unknown
from checkrein.guard.waiting import begin_wait
from checkrein.guard.writes import NeedsApproval, Overtaken, await_rival
from checkrein.runtime.digests import digest
from checkrein.state import calls, journal
from checkrein.state.budget import RESUMABLE, WAITING, Stop, Stopped
from checkrein.state.calls import RUNNABLE, CallRow, Cause, State
from checkrein.state.history import TaskProgress, receipt
from checkrein.state.journal import Draft
from checkrein.state.lease import Lease
from checkrein.state.records import Called, dump_message
from checkrein.state.threads import note_outside
from checkrein.tools.arguments import Values
from checkrein.tools.declaration.later import Later
from checkrein.tools.observers import observed
from checkrein.tools.values import LARGEST_RESULT

_CODES: dict[Stop, Code] = {
    Stop.outcome_unknown: "outcome_unknown",
    **dict.fromkeys((Stop.halted, Stop.model_error, Stop.cancelled), "unavailable"),
    Stop.deadline: "timeout",
    **dict.fromkeys(WAITING, "pending"),
}


class Conversation(Protocol):
    """What calls need from the conversation in which they were asked for."""

    @property
    def limit(self) -> int:
        """The tokens that one result may show."""

    @property
    def page(self) -> int | None:
        """How many of them may be text, unless the tool says otherwise. None means all."""

    def control(self, tool: str, values: dict[str, Any]) -> Outcome:
        """Run one of the program's own tools. It may use the database."""

    def advise(self, tool: str, outcome: Outcome) -> None:
        """Add what the model should know about the outcome of a read."""


@dataclass(frozen=True)
class NoConversation:
    """Stands in where no model of ours is waiting. By default, results are shown whole."""

    limit: int = 2 * LARGEST_RESULT
    page: int | None = None

    def control(self, tool: str, values: dict[str, Any]) -> Outcome:
        raise ToolError("unknown_tool")

    def advise(self, tool: str, outcome: Outcome) -> None:
        pass


@dataclass(frozen=True)
class Finished:
    message: ToolMessage
    stopped: Stopped | None = None

    @property
    def held(self) -> bool:
        """A held call keeps its place, and gets its real result when the task is resumed."""
        return self.stopped is not None and self.stopped.stop in RESUMABLE


def first_stop(finished: Sequence[Finished]) -> Stopped | None:
    """Return the reply's stop: for a decision, or a write in doubt, or else any other."""
    ranks = ({Stop.awaiting_approval}, {Stop.outcome_unknown}, RESUMABLE)
    stops = [each.stopped for each in finished if each.stopped]
    return min(stops, key=lambda each: [each.stop not in rank for rank in ranks], default=None)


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
    _after_write: bool = False  # an earlier call of this reply was a write
    _held_by: Stopped | None = None  # an earlier call of this reply must be resumed first
    _upsets: set[Upset | None] = field(default_factory=set)  # by earlier results of this reply

    async def run(self, verdicts: Sequence[Verdict]) -> list[Finished]:
        """Return one result for each call, in order. A call that is held holds those after it."""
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
            self.follow(ended)
        return finished

    def follow(self, earlier: Sequence[Finished]) -> None:
        """Take in the results of calls that come before the ones that are still to run."""
        toolbox = self.context.config.toolbox
        for each in earlier:
            self._held_by = self._held_by or (each.stopped if each.held else None)
            self._after_write |= each.message.name in toolbox.changing
            self._upsets.add(None if each.held else upset_by(toolbox, each.message))

    def follow_absent_write(self) -> None:
        """Take in that an earlier write of the reply has been kept from its tool by the host."""
        self._upsets.add("failure")

    def may_write(self, verdict: Verdict) -> bool:
        return bool(verdict.intent) or verdict.call.tool in self.context.config.toolbox.sub_agents

    def _batches(self, verdicts: Sequence[Verdict]) -> Iterator[list[Verdict]]:
        """Group neighbouring reads to run together, and so sub-agents and independent writes."""

        def company(each: Verdict) -> object:
            contract = self.context.contracts.get(each.call.tool)
            if each.intent is None:
                return "sub-agents" if self.may_write(each) else "reads"
            return (
                "writes" if contract and contract.independent and not each.intent.repeat else each
            )

        return ([*batch] for _, batch in groupby(verdicts, company))

    async def _finish(self, verdict: Verdict) -> Finished:
        context, store = self.context, self.context.store
        values, row = context.validated.pop(verdict.call.id, None), None
        if not values or self.step <= store.reached or (verdict.intent and verdict.intent.repeat):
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
            rows = calls.named(store.database, [verdict.ticket(store.id)])
            row = next(iter(calls.expire(store.database, rows)), None)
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
        context, started, outcome = self.context, time.monotonic(), Outcome()
        try:
            async with self._turn(verdict):
                while True:
                    try:
                        outcome = await self._advance(verdict, row, values, outcome)
                        break
                    except Overtaken as overtaken:
                        row = overtaken.row
                        verdict = _standing_for(verdict, row)
                    except CheckFailed:
                        if not (row and row.asked and verdict.intent and not verdict.intent.repeat):
                            raise
                        row = await recheck.return_unchecked(context, row, verdict)
                        verdict = updated(verdict, row)
        except ToolError as error:
            outcome.error = error
        except Stopped as stopped:
            if stopped.stop in WAITING:
                outcome = Outcome(
                    waiting=verdict.ticket(context.store.id),
                    notes=outcome.notes if outcome.wrote else {},  # a sub-agent's writes so far
                    attempts=outcome.attempts,
                    later=outcome.later,
                )
            outcome.stopped = stopped
            outcome.error = ToolError(_CODES.get(stopped.stop, "budget_exhausted"), stopped.detail)
        if isinstance(verdict, Refused) and verdict.stop:
            outcome.stopped = verdict.stop
        if outcome.served_by and not verdict.intent and not outcome.stopped:
            self.conversation.advise(verdict.call.tool, outcome)
        if row and row.is_owed and outcome.stopped and not outcome.attempts:
            outcome.owed = row.id
        may_be_open = row is not None or bool(verdict.intent and outcome.error)
        seconds, call = time.monotonic() - started, verdict.call
        message = await context.store.run(self._record, verdict, outcome, seconds, may_be_open)
        if not outcome.waiting:
            error_code = receipt(message).get("error")
            context.handle.emit(
                ResultEvent(self.step, call.id, call.tool, message.text, error_code)
            )
        return Finished(message, outcome.stopped)

    def _turn(self, verdict: Verdict) -> Any:
        """Let agents that share a task write in turn, so that each sees the others' writes."""
        contract, writing = self.context.contracts.get(verdict.call.tool), self.context.writing
        if not (writing and verdict.intent and contract):
            return nullcontext()
        return writing.turn(verdict.fingerprint if contract.independent else None)

    async def _advance(
        self, verdict: Verdict, row: CallRow | None, values: Values | None, outcome: Outcome
    ) -> Outcome:
        """Take the call on from the state of its row, if it has one."""
        context, contract = self.context, self.context.contracts.get(verdict.call.tool)
        if isinstance(verdict, Refused):
            raise verdict.error
        is_duplicate = verdict.intent and verdict.intent.repeat
        if row and row.status == "approved" and is_duplicate and self.join and not self._held_by:
            row = await self.join(row)
        if row and row.status == "started":
            row = await await_rival(context, row, contract.timeout if contract else 0)
            verdict = updated(verdict, row)
        if row and await self._has_result(verdict, row, outcome):
            return outcome
        if not (row and row.claims):
            self._check_still_wanted(verdict.call.tool, is_approved=bool(row and row.asked))
        if verdict.intent:
            outcome.data = await self._write(verdict, row, values, outcome)
        else:
            outcome = await self._read(await self._job(verdict, values, outcome), row)
        if isinstance(later := outcome.data, Later):
            context.config.warn_of_pause()
            outcome.later = later.kind
            raise Stopped(
                Stop.awaiting_result, f"The result of {verdict.call.tool} is not there yet."
            )
        return outcome

    def _check_still_wanted(self, tool: str, *, is_approved: bool) -> None:
        """A person who approves one write of a reply and rejects another means both."""
        if waits_for_model(self.context.config.toolbox, tool):
            for upset, error in SKIPPED.items():
                if upset in self._upsets and not (is_approved and upset == "rejection"):
                    raise ToolError(error.code, error.message)

    async def _has_result(self, verdict: Verdict, row: CallRow, outcome: Outcome) -> bool:
        """Return whether the row gives the result, or raise the error or stop that it gives."""
        context, is_duplicate = self.context, bool(verdict.intent and verdict.intent.repeat)
        outcome.answers = [*row.answers]
        outcome.was_question = row.later in ("question", "interrupt") and not is_duplicate
        outcome.settled = row.id if row.settled_by else ""
        if row.lapsed:
            outcome.notes["expired"] = True
        match row.status:
            case "pending" | "waiting" | "paused" | "approved" if is_duplicate:
                if self.join and row.status == "pending":
                    raise still_waiting(row)
                raise ToolError(
                    "pending", f"The same was asked before. {still_waiting(row).detail}"
                )
            case "pending" | "waiting" | "paused":
                raise still_waiting(row)
            case "started":
                raise unknown(row)
            case "shadowed" if context.config.writes != "shadow":
                raise ToolError("rejected", "This was recorded in shadow mode, and is never run.")
            case "not_done" | "rejected" | "expired" | "withdrawn" | "undone":
                outcome.served_by = context.contracts.get(row.tool) if row.later else None
                raise row.failure
            case "done" if row.later in ("result", "question") and not is_duplicate:
                outcome.served_by, outcome.data = context.contracts.get(row.tool), row.result
                if row.later == "question" and row.tool not in context.config.toolbox.outside:
                    await context.store.run(context.origins.note_answer, row.result)
                return True
            case "done" if row.effect == "write":
                outcome.served_by = context.contracts.get(row.tool)
                outcome.data = await self._done_before(verdict, row, outcome)
                return True
        return False

    async def _job(self, verdict: Verdict, values: Values | None, outcome: Outcome) -> Job:
        context, call = self.context, verdict.call
        if self._held_by:
            outcome.stopped = self._held_by
            raise ToolError("unavailable", "This was not run, since an earlier call is held up.")
        if (contract := context.contracts.get(call.tool)) is None:
            raise ToolError("unknown_tool", f"{call.tool} no longer exists.")
        if (contract.effect == "write") != bool(verdict.intent):
            raise ToolError("forbidden", f"{call.tool} has changed. Request it again.")
        values = values or await validate(contract, verdict.values or call.args, context)
        if contract.sensitive:  # an edit or a validator may have made what no message holds
            context.store.redact.learn(values.shown)
        if LATER in verdict.gates.values():
            await check_in_turn(contract, values, context, verdict.gates)
        elif self._after_write:
            await check_rule(contract, values, context)
        if contract.is_undo:
            contract = for_action(contract, context.store.database)
        return Job(verdict, self.step, contract, values, context, outcome)

    async def _read(self, job: Job, row: CallRow | None) -> Outcome:
        context, store = self.context, self.context.store
        if job.contract.name in context.config.toolbox.control:
            return await store.run(self.conversation.control, job.contract.name, job.values.copy())
        await authorise(job.contract, job.values, context)
        job.outcome.served_by = job.contract
        job.outcome.data = later = await context.config.backend.read(job)

        def wait() -> None:
            with store.event(durable=True):
                now = calls.get(store.database, job.ticket)
                if not now or now.status in RUNNABLE:
                    begin_wait(
                        store.database, now or context.new_row(job.verdict, self.step), later
                    )

        if isinstance(later, Later):
            await store.run(wait)
        return job.outcome

    async def _write(
        self, verdict: Verdict, row: CallRow | None, values: Values | None, outcome: Outcome
    ) -> Any:
        context = self.context
        row = row or context.new_row(verdict, self.step)
        try:
            job = await self._job(verdict, values, outcome)
            if row.claims:
                job = await recheck.as_begun(job, row)
            await recheck.check_again(
                job, row, resumed=values is None, after_write=self._after_write
            )
        except (ToolError, Stopped):
            if row.in_doubt:
                raise unknown(row) from None
            raise
        outcome.served_by = job.contract
        if context.config.writes == "shadow":
            if row.in_doubt:
                raise unknown(row)
            await self._note(row, "shadowed", "Recorded, but not carried out.")
            outcome.notes["shadow"] = "Recorded, but not carried out."
            return {"would_call": job.call.tool, "with": job.call.args}
        try:
            result = await context.config.backend.write(job, row)
        except NeedsApproval as needed:
            raise Overtaken(await recheck.send_to_inbox(job, needed)) from None
        return (
            result
            if outcome.attempts
            else await self._done_before(verdict, replace(row, result=result), outcome)
        )

    async def _done_before(self, verdict: Verdict, first: CallRow, outcome: Outcome) -> Any:
        """Return the first result, unless that would make a write that never ran look done."""
        store, intent = self.context.store, verdict.intent
        if intent and intent.repeat and await store.run(calls.was_followed, store.database, first):
            why = (
                "This was not done. The same write was made earlier, and another came after it. "
                "It is made twice in one task only if its tool is declared repeatable."
            )
            name = digest([store.id, self.step, verdict.call.source, first.id])
            row = replace(self.context.new_row(verdict, self.step), id=name, verdict=None)
            await self._note(row, "not_done", why)
            raise ToolError("rejected", why)
        outcome.notes["already_done"] = "This was done before, and was not done again."
        return first.result

    async def _note(self, row: CallRow, status: State, why: str) -> None:
        """Store a write that never starts, unless it has ended before."""
        store = self.context.store

        def note() -> None:
            cause = Cause(why, args=store.redact(row.args))
            with store.event(durable=True):
                now = calls.get(store.database, row.id) or row
                if now.status is None or now.status in RUNNABLE:
                    calls.move(store.database, now, status, cause, reason=why)

        await store.run(note)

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
        message = shape(verdict, outcome, store, limit, most or limit)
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
            if may_be_open and not Finished(message, outcome.stopped).held:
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
        is_own = not (verdict.intent and verdict.intent.repeat) or outcome.attempts
        if not row or row.status not in RUNNABLE or not is_own:
            return
        if error:
            cause = Cause(f"It was not carried out: {error.code}.")
            calls.refuse(store.database, row, "not_done", cause, error.message, error.code)
        elif row.effect == "read":
            calls.move(store.database, row, "done", Cause("Its tool returned."))


def _standing_for(verdict: Verdict, row: CallRow) -> Verdict:
    """Return the verdict of a write that has been overtaken by `row`: its own, or its duplicate."""
    assert verdict.intent
    if row.id == verdict.intent.action:
        return updated(verdict, row)
    return replace(verdict, intent=replace(verdict.intent, action=row.id, repeat=True))


async def _together(work: Sequence[Coroutine[Any, Any, Finished]]) -> list[Finished]:
    """Await all. If one fails or all are cancelled, each still records where it stopped."""
    if len(work) == 1:
        return [await work[0]]
    results = await asyncio.gather(*work, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return cast(list[Finished], results)
