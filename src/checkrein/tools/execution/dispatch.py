"""One judged call, from its verdict to its outcome.

Time has passed since the verdict: a pause, a deployment, or an earlier write of the same reply.
So what the verdict rested on is looked at again here.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

from checkrein.errors import IN_DOUBT, Code, ToolError
from checkrein.runtime.digests import digest
from checkrein.state import ledger
from checkrein.state.budget import WAITING, Stop, Stopped
from checkrein.state.ledger import Action, Status
from checkrein.state.waits import Wait
from checkrein.tools import waits
from checkrein.tools.arguments import Values
from checkrein.tools.checks import authorise, check_rule, holds, validate
from checkrein.tools.declaration.later import Later
from checkrein.tools.execution.world import World
from checkrein.tools.execution.writes import unknown
from checkrein.tools.gates import LATER, Writes, check_in_turn
from checkrein.tools.scope import Job, Outcome, Scope
from checkrein.tools.toolbox import Toolbox
from checkrein.tools.verdicts import Intent, Refused, Verdict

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

    def page(self, tool: str) -> int:
        """How many of them may be text."""

    def control(self, tool: str, values: dict[str, Any]) -> Outcome:
        """Run one of the program's own tools. It may use the database."""

    def advise(self, tool: str, outcome: Outcome) -> None:
        """Add what the model should know about the outcome of a read."""


@dataclass
class Dispatch:
    toolbox: Toolbox
    writes: Writes
    world: World
    scope: Scope
    step: int
    conversation: Conversation
    waited: Mapping[str, Wait]  # by ticket
    after_write: bool = False  # an earlier call of this reply was a write
    held_by: Stopped | None = None  # an earlier call of this reply must be resumed first

    async def perform(self, verdict: Verdict, values: Values | None) -> Outcome:
        """`values` are the ones that the gates saw, if that was in this run."""
        outcome, ticket = Outcome(), verdict.ticket(self.scope.store.id)
        try:
            if (wait := self.waited.get(ticket)) and self._hear(wait, verdict, outcome):
                if not wait.lasting and self.scope.origins.tracked:
                    await self.scope.store.run(self.scope.origins.note_answer, outcome.data)
            elif verdict.intent:
                outcome.data = await self._write(verdict, verdict.intent, values, outcome)
            else:
                outcome = await self._read(await self._job(verdict, values, outcome))
            if isinstance(later := outcome.data, Later):
                outcome.later = later.kind
                raise await waits.await_result(verdict, later, outcome.answers, self.scope)
        except ToolError as error:
            outcome.error = error
        except Stopped as stopped:
            if stopped.stop in WAITING:
                notes = outcome.notes if outcome.wrote else {}  # what a sub-agent has done so far
                outcome = Outcome(
                    waiting=ticket, notes=notes, attempts=outcome.attempts, later=outcome.later
                )
            outcome.stopped = stopped
            outcome.error = ToolError(_CODES.get(stopped.stop, "budget_exhausted"), stopped.detail)
        if isinstance(verdict, Refused) and verdict.stop:
            outcome.stopped = verdict.stop
        if outcome.served_by and not verdict.intent and not outcome.stopped:
            self.conversation.advise(verdict.call.tool, outcome)
        return outcome

    def _hear(self, wait: Wait, verdict: Verdict, outcome: Outcome) -> bool:
        """Whether the wait has given the call its result, so that the tool is not asked."""
        below = len(wait.via) > len(self.scope.above)  # the sub-agent hears it
        if wait.kind != "result" or below or (verdict.intent and verdict.intent.repeat):
            return False
        if wait.status == "open":
            raise waits.still_waiting(wait)
        in_doubt = wait.outcome is None or wait.outcome.get("error", [""])[0] in IN_DOUBT
        if wait.outcome is None:
            outcome.notes["expired"] = True
        if verdict.intent and wait.answers is None and in_doubt:
            return False  # it was started, and the ledger says what may happen now
        if wait.outcome is None:
            raise waits.loss(wait)
        outcome.served_by = self.toolbox.contracts.get(verdict.call.tool)
        if wait.answers is None:
            outcome.data = waits.delivered(wait)
        else:
            outcome.answers = [*wait.answers, waits.delivered(wait)]
        return wait.answers is None

    async def _job(self, verdict: Verdict, values: Values | None, outcome: Outcome) -> Job:
        call = verdict.call
        if isinstance(verdict, Refused):
            raise verdict.error
        if self.held_by:
            outcome.stopped = self.held_by
            raise ToolError("unavailable", "This was not run, since an earlier call is held up.")
        if (contract := self.toolbox.contracts.get(call.tool)) is None:
            raise ToolError("unknown_tool", f"{call.tool} no longer exists.")
        if (contract.effect == "write") != bool(verdict.intent):
            raise ToolError("forbidden", f"{call.tool} has changed. Request it again.")
        values = values or await validate(contract, verdict.values or call.args, self.scope)
        if contract.sensitive:  # an edit or a validator may have made what no message holds
            self.scope.store.learn(values.shown)
        if LATER in verdict.gates.values():
            await check_in_turn(contract, values, self.scope, verdict.gates)
        elif self.after_write:
            await check_rule(contract, values, self.scope)
        return Job(verdict, self.step, contract, values, self.scope, outcome)

    async def _read(self, job: Job) -> Outcome:
        if job.contract.name in self.toolbox.control:
            control = self.conversation.control
            return await self.scope.store.run(control, job.contract.name, job.values.copy())
        await authorise(job.contract, job.values, self.scope)
        job.outcome.served_by = job.contract
        job.outcome.data = await self.world.read(job)
        return job.outcome

    async def _write(
        self, verdict: Verdict, intent: Intent, values: Values | None, outcome: Outcome
    ) -> Any:
        """What the ledger knows comes first, whatever the verdict says."""
        store = self.scope.store
        known = await store.run(ledger.get_action, store.database, intent.action)
        if known and known.status == "done":
            outcome.served_by = self.toolbox.contracts.get(verdict.call.tool)
            return await self._done_before(verdict, intent, known, outcome)
        try:
            job = await self._job(verdict, values, outcome)
            await self._check_unchanged(verdict, intent, job, known, resumed=values is None)
            if known and (intent.repeat or known.fingerprint == verdict.fingerprint):
                job = await self._as_begun(job, known)
        except (ToolError, Stopped):
            if known and known.unsettled:
                raise unknown(known) from None
            raise
        action = self._action(verdict, intent, job.values.shown)
        outcome.served_by = job.contract
        if self.writes == "shadow":
            await self._note(action, "shadowed")
            outcome.notes["shadow"] = "Recorded, but not carried out."
            return {"would_call": job.call.tool, "with": job.call.args}
        result = await self.world.write(job, action)
        if outcome.attempts:
            return result
        return await self._done_before(verdict, intent, replace(action, result=result), outcome)

    async def _check_unchanged(
        self, verdict: Verdict, intent: Intent, job: Job, known: Action | None, *, resumed: bool
    ) -> None:
        contract, unasked = job.contract, verdict.gates["approve"] == "pass"
        if self.writes == "off":
            raise ToolError("forbidden", "Writes are off.")
        if known and known.unsettled and not intent.repeat:
            if known.fingerprint != verdict.fingerprint:  # a rewound pause was edited otherwise
                raise unknown(known)
            return
        if self.writes == "shadow":
            return
        if unasked and not known and intent.mode not in (None, self.writes):
            raise ToolError("rejected", "The write mode has changed since. Request it again.")
        judged = not unasked or contract.rule or contract.approval or contract.vouch
        now = (contract.hash, job.values.shown)
        if judged and intent.contract and (intent.contract, intent.shown) != now:
            raise ToolError(
                "rejected",
                f"{contract.name} has changed since this was approved, so it was not run. "
                "Request it again.",
            )
        shared = self.scope.writing is not None and not known  # others write meanwhile
        if shared or (resumed and not (known and known.unsettled)):
            await check_rule(contract, job.values, self.scope)
        recheck = unasked and not known and (self.after_write or shared)
        if recheck and await holds(contract.approval, contract, job.values, job.scope, safe=True):
            raise ToolError(
                "rejected", "After the last write, this needs approval. Request it again."
            )

    async def _as_begun(self, job: Job, known: Action) -> Job:
        """One key has one set of values, so the defaults stay those of the action's first try."""
        defaults = {
            name: value
            for name, value in known.args.items()
            if name not in job.call.args and job.values.shown.get(name) != value
        }
        if not defaults:
            return job
        values = await validate(job.contract, job.values.args | defaults, self.scope)
        return replace(job, values=values)

    async def _done_before(
        self, verdict: Verdict, intent: Intent, first: Action, outcome: Outcome
    ) -> Any:
        """The first result, unless giving it would make a write that never ran look done."""
        store = self.scope.store
        if not intent.repeat and first.fingerprint != verdict.fingerprint:
            raise ToolError("rejected", "This action was already done, with other arguments.")
        if intent.repeat and await store.run(ledger.was_followed, store.database, first):
            refused = digest([store.id, self.step, verdict.call.source, first.id])
            await self._note(
                replace(self._action(verdict, intent, first.args), id=refused), "not_done"
            )
            raise ToolError(
                "rejected",
                "This was not done. The same write was made earlier, and another came after it. "
                "It is made twice in one task only if its tool is declared repeatable.",
            )
        outcome.notes["already_done"] = "This was done before, and was not done again."
        return first.result

    def _action(self, verdict: Verdict, intent: Intent, args: dict[str, Any]) -> Action:
        return Action(
            intent.action,
            verdict.call.tool,
            args,
            thread_id=self.scope.store.thread,
            task_id=self.scope.root.id,
            step=self.scope.above[0].step if self.scope.above else self.step,
            fingerprint=verdict.fingerprint or "",
            approver=intent.approver,
        )

    async def _note(self, action: Action, status: Status) -> None:
        """Put an action that never starts into the ledger, unless it is there."""
        store = self.scope.store
        assert store.lease
        await store.run(ledger.claim, store.database, action, store.lease, status)
