"""Stands in for the model and the tools, and gives what one leg of a recording holds."""

import secrets
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

from langchain_core.messages import AIMessage

from checkrein.errors import ToolError
from checkrein.evals.playback.moving import (
    AS_RECORDED,
    THREAD,
    foreign_write,
    store_done,
)
from checkrein.evals.playback.others import with_others
from checkrein.evals.playback.recording import Call, Leg, Task
from checkrein.graph.config import AgentConfig
from checkrein.guard import verdicts, writes
from checkrein.guard.answers import AnswerCheck, question_in
from checkrein.guard.context import Job
from checkrein.guard.policies import Needs, needs_of
from checkrein.guard.request import RunHandle
from checkrein.guard.verdicts import unknown
from checkrein.models.request import Answered, ModelFailure
from checkrein.runtime.settings import takes
from checkrein.state import calls, moves
from checkrein.state.actions import Action
from checkrein.state.budget import RESUMABLE, Stop, Stopped, Usage, exhausted
from checkrein.state.calls import CallRow
from checkrein.state.caps import SpendCap
from checkrein.state.principal import Principal
from checkrein.state.schema import Facts
from checkrein.storage import Storage
from checkrein.tools.declaration.context import ToolContext
from checkrein.tools.declaration.later import Interrupted, Later
from checkrein.tools.values import plain
from checkrein.trace.records import PASSED

NOT_RECORDED = "The recording holds no result for this."
_LIMITS = {
    Stop.deadline: "seconds",
    Stop.max_steps: "steps",
    Stop.max_attempts: "attempts",
    Stop.max_tokens: "tokens",
    Stop.max_cost: "cost",
}


class PastTheEnd(BaseException):
    """The run goes on past the recording, and is left without a stop, as by a crash."""


def _later(kind: str) -> Later:
    return (Interrupted if kind == "interrupt" else Later)(question=kind != "result")


class RecordedBackend:
    """Both the model's and the tools' backend. It waits for nothing."""

    def __init__(self, today: AgentConfig, scratch: Storage) -> None:
        self._contracts, self._usual_budget = today.toolbox.contracts, today.guard.budget
        self._storage, self.database = scratch, scratch._database
        self._lent: list[str] = []  # rows that stand for the open writes of other agents

    def load(self, task: Task, leg: Leg, handle: RunHandle, others: Collection[str]) -> None:
        """Serve this leg from now on. `others` are the scratch tasks that it is not about."""
        self._leg, self.turns, self._facts = leg, deque(leg.turns), task.facts
        self._handle, self._others, self._is_alone = handle, others, not task.lane
        goes_on = any(each.has_run for each in task.legs if each.order > leg.order)
        self._outlasts_message = goes_on or not task.superseded
        self.begun = {move.source: move for move in leg.moves if move.begins}
        self._calls = {call.source: call for call in leg.calls}
        self._budget = task.budget or self._usual_budget
        self._recorded_budget = vars(task.budget) if task.budget else task.pinned.get("budget", {})
        past = [each for each in task.legs if each.order < leg.order]
        known = [t.others for p in past for t in p.turns] + [
            c.others for p in past for c in p.calls
        ]
        self._states, self._known = task.others, max(known, default=0)
        self._storage.unhalt()
        self._halt_if_due()

    def informed(self, check: AnswerCheck | None) -> AnswerCheck | None:
        """Return a check that also gets what other agents had done by this point."""
        given: Any = check

        def ask(answer: Any, own: list[Action], context: ToolContext) -> Any:
            actions = with_others(own, self._states[: self._known])
            return given(answer, actions) if takes(given, 2) else given(answer, actions, context)

        return check and ask

    def note_results(self, step: int) -> None:
        """Go on to the point of the recording at which this step's calls had their results."""
        self._known = max([self._known, *(c.others for c in self._leg.calls if c.step == step)])

    def facts(self, call: verdicts.Call, found: Facts) -> Facts:
        if (then := self._facts.get(call.source)) is None:
            return found
        totals = found.get("totals", {}) | then.get("totals", {})
        facts = then | {"totals": totals} if totals else then.copy()
        if self._is_alone:  # today's declarations say what is outside content
            facts.pop("outside", None)
        return facts | {"outside": found["outside"]} if "outside" in found else facts

    async def ask(self, *_: Any) -> Answered:
        return await self.database.threads.run(self._reply)

    async def read(self, job: Job) -> Any:
        self._check_turn(job.context.root.id)
        return await self.database.threads.run(self._result, job)

    async def write(self, job: Job, row: CallRow) -> Any:
        self._check_turn(job.context.root.id)
        needs = await needs_of(job.contract, job.values, job.context)
        return await self.database.threads.run(self._write, job, row, needs)

    async def reconcile(self, *_: Any) -> None:
        """Do nothing. What reconciling found is recorded in `open_writes`."""

    async def caps(self, _: Principal) -> list[SpendCap]:
        """Reach a spend cap where the recording did. Replay does not see what other tasks spent."""
        return [SpendCap(tokens=0)] if self._leg.stop == Stop.spend_cap and not self.turns else []

    def _check_turn(self, task: str) -> None:
        """Stop a run that goes on to another task's work. That has a leg of its own."""
        if task in self._others:
            raise PastTheEnd

    def _halt_if_due(self) -> None:
        if self._leg.stop == Stop.halted and not self.turns:
            self._storage.halt()

    def _reply(self) -> Answered:
        assert self._handle.store
        self._check_turn(self._handle.store.id)
        if not self.turns:
            self._end_as_recorded(self._leg.stop)
            raise PastTheEnd
        turn, meter = self.turns.popleft(), self._handle.store.meter
        self._known = turn.others
        self._halt_if_due()
        self.recall_writes(self._handle.store.id, turn.step)
        if turn.seconds > self._budget.seconds and self._compared("seconds") < 0:
            raise exhausted(self._budget, "seconds")
        if turn.steps > meter.usage.steps:
            meter.add(Usage(steps=turn.steps - meter.usage.steps))
        if turn.attempts > meter.usage.attempts:
            meter.add(Usage(attempts=turn.attempts - meter.usage.attempts))
        if turn.failure == "deadline" and self._compared("seconds") > 0:
            raise PastTheEnd
        if turn.message is None:
            raise ModelFailure(turn.failure or "failed", "The model failed, as recorded.")
        return Answered(AIMessage(**turn.message), turn.model or "")

    def _result(self, job: Job) -> Any:
        call, contract, outcome = self._calls.get(job.call.source), job.contract, job.outcome
        if call is None and (move := self.begun.pop(job.call.source, None)) and move.later:
            return _later(move.later)
        if call is None and self._leg.stop is None:
            raise PastTheEnd
        if call is None or call.tool != contract.name or "shadow" in call.notes:
            raise ToolError("unavailable", NOT_RECORDED)
        if not call.asked and not (call.error and PASSED.issuperset(call.gates.values())):
            raise ToolError("unavailable", NOT_RECORDED)
        if (
            not call.asked
            and call.error == "invalid_arguments"
            and question_in(call.tool, call.args)
        ):
            raise ToolError("unavailable", NOT_RECORDED)  # a check had kept it from the user
        allowed = contract.attempts + (contract.fallback.attempts if contract.fallback else 0)
        for _ in range(min(call.attempts, allowed)):
            job.context.store.meter.reserve(Usage(attempts=1))
            outcome.attempts += 1
        if call.attempts > allowed or ("fallback" in call.notes and not contract.fallback):
            raise ToolError("unavailable", "It had not yet succeeded by its last allowed attempt.")
        if contract.sub_agent:
            self._delegated(job, call)
        if call.later:
            return _later(call.later)
        if call.stop in (Stop.halted, Stop.outcome_unknown):
            raise Stopped(call.stop, call.message)
        if call.stop:
            self._end_as_recorded(call.stop)
            raise ToolError("unavailable", NOT_RECORDED)
        if call.error:
            raise ToolError(call.error, call.message)
        outcome.notes |= call.notes
        if "fallback" in call.notes and contract.fallback:
            contract = outcome.served_by = contract.fallback
        if isinstance(call.data, dict) and call.data.keys() == {"items", "page"}:
            return {**call.data, "items": plain(call.data["items"], contract.fields)}
        return plain(call.data, contract.fields)

    def _delegated(self, job: Job, call: Call) -> None:
        """Give the parent the recorded outcome of a sub-agent, which is replayed separately."""
        store, meter, outcome = job.context.store, job.context.store.meter, job.outcome
        outcome.served_by, outcome.wrote = replace(job.contract, outside=call.outside), call.wrote
        with store.event():  # sub-agents that ran in parallel are replayed in parallel
            asked, steps = call.calls - meter.usage.calls, call.steps - meter.usage.steps
            meter.add(Usage(calls=max(0, asked), steps=max(0, steps)))
            if call.wrote:
                self._recall_following(store.id, job.step)
            for row in calls.open_in(self.database, THREAD):
                if row.via and row.via[0][1] == job.ticket:
                    moves.move(self.database, row, "withdrawn", AS_RECORDED)
            if call.stop in RESUMABLE:  # one row stands for the sub-agent's, so that its task waits
                row = job.context.new_row(job.verdict, job.step)
                row = replace(
                    row, id=secrets.token_hex(8), via=[[call.tool, job.ticket]], verdict=None
                )
                approvers = ["anyone"] if self._outlasts_message else []
                moves.move(self.database, row, "pending", AS_RECORDED, approvers=approvers)
                raise Stopped(call.stop, call.message)

    def _write(self, job: Job, row: CallRow, needs: Needs) -> Any:
        """Give a write's recorded result, and move its row as the real run did."""
        store, call = job.context.store, self._calls.get(job.call.source)
        if not call and self._leg.is_cut:
            if job.call.source in self.begun:  # the leg's moves say what became of it
                writes.claim(job, row, needs, lambda _: store.meter.add(Usage(attempts=1)))
            raise PastTheEnd
        if call and call.stop == Stop.halted and not call.attempts:  # it was never claimed
            return self._result(job)
        if call and call.stop == Stop.awaiting_approval and not call.attempts:
            raise writes.NeedsApproval(row, AS_RECORDED.what, {})  # for what other threads did
        claimed = writes.claim(job, row, needs, lambda _: None)
        try:
            result = self._result(job)
        except (ToolError, Stopped) as ended:
            in_doubt = isinstance(ended, Stopped) and ended.stop == Stop.outcome_unknown
            writes.conclude(store, claimed, "unknown" if in_doubt else "retry", AS_RECORDED)
            raise (unknown(row) if in_doubt else ended) from None
        if isinstance(result, Later):
            writes.note_later(store, claimed, result)
        else:
            writes.conclude(store, claimed, "done", AS_RECORDED, result=result)
        return result

    def _end_as_recorded(self, stop: Stop | None) -> None:
        """Stop at the limit that the recorded run reached, unless today's limit is higher.

        Replay cannot reach it by itself, since it spends no time and skips work that a crash lost.
        """
        if stop is None:
            raise PastTheEnd
        if stop in _LIMITS and self._compared(_LIMITS[stop]) <= 0:
            raise exhausted(self._budget, _LIMITS[stop])

    def _compared(self, limit: str) -> float:
        """Below 0 if today's limit is tighter than the recorded one, and above if it is wider."""
        then = self._recorded_budget.get(limit)
        return self._budget.limit(limit) - then if isinstance(then, int | float) else -1

    def recall_writes(self, task: str, step: int) -> None:
        """Restore the writes of other agents that this step's calls turned out to repeat."""
        contracts = self._contracts
        self.take_back_lent()
        self._recall_following(task, step)
        for call in self._leg.calls:
            if call.step != step or not call.borrowed or call.tool not in contracts:
                continue
            with suppress(ToolError), self.database.transaction():  # the gates will refuse it
                values = contracts[call.tool].arguments.validate(call.tool, call.args)
                row = foreign_write(task, call.tool, values.shown, values.fingerprint)
                if call.error == "pending":
                    self._lent.append(moves.move(self.database, row, "paused", AS_RECORDED).id)
                    continue
                store_done(self.database, row, call.data)
                if call.error:  # a different write had come after the one that it repeats
                    store_done(self.database, foreign_write(task, call.tool, {}, ""))

    def _recall_following(self, task: str, step: int) -> None:
        """Restore another agent's write, for which a repeat in this step was refused."""
        for call in self._leg.calls:
            if call.step == step and call.followed:
                store_done(self.database, foreign_write(task, call.tool, {}, ""))

    def take_back_lent(self) -> None:
        for row in calls.get_many(self.database, self._lent):
            if row.status == "paused":
                moves.move(self.database, row, "withdrawn", AS_RECORDED)
        self._lent = []
