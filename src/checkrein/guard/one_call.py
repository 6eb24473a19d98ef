"""Takes one call from its verdict and the state of its row to its outcome."""

from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from checkrein.errors import Code, ToolError
from checkrein.guard import recheck
from checkrein.guard.approval import updated
from checkrein.guard.context import CallContext, Job, Outcome
from checkrein.guard.conversation import Conversation
from checkrein.guard.gates import LATER, pass_user_gates
from checkrein.guard.hooks import CheckFailed, authorise, check_rule, validate
from checkrein.guard.order import SKIPPED, EarlierCalls, waits_for_model
from checkrein.guard.undoing import for_action
from checkrein.guard.verdicts import Refused, Verdict, asked_before, still_waiting, unknown
from checkrein.guard.waiting import begin_wait
from checkrein.guard.writes import NeedsApproval, Overtaken, await_rival
from checkrein.runtime.digests import digest
from checkrein.state import calls, moves
from checkrein.state.budget import WAITING, Stop, Stopped
from checkrein.state.calls import RUNNABLE, CallRow, State
from checkrein.state.moves import Cause
from checkrein.tools.arguments import Values
from checkrein.tools.declaration.later import Later

_CODES: dict[Stop, Code] = {
    Stop.outcome_unknown: "outcome_unknown",
    **dict.fromkeys((Stop.halted, Stop.model_error, Stop.cancelled), "unavailable"),
    Stop.deadline: "timeout",
    **dict.fromkeys(WAITING, "pending"),
}


@dataclass(frozen=True)
class OneCall:
    """Works out one call's outcome for an `Execution`, whose fields it shares."""

    context: CallContext
    step: int
    conversation: Conversation
    earlier: EarlierCalls
    join: Callable[[CallRow], Awaitable[CallRow]] | None

    async def outcome(
        self, verdict: Verdict, row: CallRow | None, values: Values | None
    ) -> tuple[Verdict, CallRow | None, Outcome]:
        """Return the outcome, with the verdict and the row on which it came to rest."""
        context, outcome = self.context, Outcome()
        try:
            async with self._turn(verdict):
                while True:
                    try:
                        outcome = await self._advance(verdict, row, values, outcome)
                        break
                    except Overtaken as overtaken:
                        row = overtaken.row
                        verdict = _overtaken_verdict(verdict, row)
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
        return verdict, row, outcome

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
        if (
            row
            and row.status == "approved"
            and verdict.is_duplicate
            and self.join
            and not self.earlier.held_by
        ):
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
        """Raise `skipped` if an earlier call of the reply has upset the model's plan.

        A person who approves one write of a reply and rejects another means both.
        """
        if waits_for_model(self.context.config.toolbox, tool):
            for upset, error in SKIPPED.items():
                if upset in self.earlier.upsets and not (is_approved and upset == "rejection"):
                    raise ToolError(error.code, error.message)

    async def _has_result(self, verdict: Verdict, row: CallRow, outcome: Outcome) -> bool:
        """Return whether the row gives the result, or raise the error or stop that it gives."""
        context, is_duplicate = self.context, verdict.is_duplicate
        outcome.answers = [*row.answers]
        outcome.was_question = row.later in ("question", "interrupt") and not is_duplicate
        outcome.settled = row.id if row.settled_by else ""
        if row.lapsed:
            outcome.notes["expired"] = True
        match row.status:
            case "pending" | "waiting" | "paused" | "approved" if is_duplicate:
                if self.join and row.status == "pending":
                    raise still_waiting(row)
                raise asked_before(row)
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
        """Return the job for a call, after the checks that had to wait for the earlier calls."""
        context, call = self.context, verdict.call
        if self.earlier.held_by:
            outcome.stopped = self.earlier.held_by
            raise ToolError("unavailable", "This was not run, since an earlier call is held up.")
        if (contract := context.contracts.get(call.tool)) is None:
            raise ToolError("unknown_tool", f"{call.tool} no longer exists.")
        if (contract.effect == "write") != bool(verdict.intent):
            raise ToolError("forbidden", f"{call.tool} has changed. Request it again.")
        values = values or await validate(contract, verdict.values or call.args, context)
        if contract.sensitive:  # an edit or a validator may have made what no message holds
            context.store.redact.learn(values.shown)
        if LATER in verdict.gates.values():
            await pass_user_gates(contract, values, context, verdict.gates)
        elif self.earlier.has_write:
            await check_rule(contract, values, context)
        if contract.is_undo:
            contract = for_action(contract, context.config)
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
        """Check a write again, and then run it or shadow it. Return its result."""
        context = self.context
        row = row or context.new_row(verdict, self.step)
        contract = context.contracts.get(verdict.call.tool)
        if contract and contract.source and row.asked and not row.claims and values is None:
            await context.config.toolbox.refresh(if_expired=True)  # it may have changed meanwhile
        try:
            job = await self._job(verdict, values, outcome)
            if row.claims:
                job = await recheck.as_begun(job, row)
            await recheck.check_again(
                job, row, resumed=values is None, after_write=self.earlier.has_write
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
        store = self.context.store
        if verdict.is_duplicate and await store.run(calls.was_followed, store.database, first):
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
                    moves.move(store.database, now, status, cause, reason=why)

        await store.run(note)


def _overtaken_verdict(verdict: Verdict, row: CallRow) -> Verdict:
    """Return the verdict of a write that has been overtaken by `row`: its own, or its duplicate."""
    assert verdict.intent
    if row.id == verdict.intent.action:
        return updated(verdict, row)
    return replace(verdict, intent=replace(verdict.intent, action=row.id, repeat=True))
