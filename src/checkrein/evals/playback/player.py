"""Runs today's graph on a scratch storage, with a recording in place of the model and the tools."""

import secrets
import threading
from collections import deque
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any

from langchain_core.messages import AIMessage, HumanMessage, messages_from_dict

from checkrein.errors import ToolError
from checkrein.evals.playback.recording import Call, Decision, Leg, Task, load_recording
from checkrein.graph.config import AgentConfig
from checkrein.graph.options import NewMessage
from checkrein.graph.runner import GraphRunner
from checkrein.guard import action_commands, rulings, verdicts, writes
from checkrein.guard.context import Job
from checkrein.guard.decisions import Decisions, read_decisions
from checkrein.guard.origins import USER
from checkrein.guard.policies import Needs, needs_of
from checkrein.guard.request import RunHandle, RunRequest
from checkrein.guard.verdicts import unknown
from checkrein.guard.waiting import deliver, match_results
from checkrein.models.request import Answered, ModelFailure
from checkrein.runtime.concurrency import run_sync
from checkrein.state import calls, journal, moves, tasks
from checkrein.state.actions import as_wait
from checkrein.state.budget import RESUMABLE, Stop, Stopped, Usage, exhausted
from checkrein.state.calls import UNDO, CallRow
from checkrein.state.caps import SpendCap
from checkrein.state.history import GIVEN
from checkrein.state.moves import Cause
from checkrein.state.origins import OriginIndex
from checkrein.state.principal import Principal
from checkrein.state.schema import Facts
from checkrein.state.store import TaskStore
from checkrein.state.threads import check_owner, note_outside
from checkrein.storage import Storage
from checkrein.tools.declaration.later import Interrupted, Later
from checkrein.tools.values import plain
from checkrein.trace.records import PASSED

THREAD = "replay"
NOT_RECORDED = "The recording holds no result for this."
_AS_RECORDED = Cause("As recorded.")
_LIMITS = {
    Stop.deadline: "seconds",
    Stop.max_steps: "steps",
    Stop.max_attempts: "attempts",
    Stop.max_tokens: "tokens",
    Stop.max_cost: "cost",
}


class _PastTheEnd(BaseException):
    """The run goes on past the recording, and is left without a stop, as by a crash."""


class Player:
    """Plays a thread's legs in order. Time passes as it was recorded, and nothing is waited for.

    It is both the model's and the tools' backend in its own copy of the agent's settings.
    """

    def __init__(self, today: AgentConfig, scratch: Storage, deps: Any) -> None:
        self._deps, self._usual_budget = deps, today.guard.budget
        self._storage, self.database = scratch, scratch._database
        self._tasks: dict[int, str] = {}  # the scratch task for each recorded one
        config = today.with_guard(
            budget=replace(today.guard.budget, seconds=1e9),
            open_database=lambda: self.database,
            caps=self._caps,
            backend=self,
            on_pending=(),
            is_temporary=False,
            listener=lambda _: None,  # these records must not pass for real work in logs and spans
        )
        config = replace(
            config, backend=self, instructions=today.fixed_instructions, loaded=threading.Event()
        )
        config.loaded.set()
        self._graph = GraphRunner(config)

    def play(self, number: int, task: Task, leg: Leg) -> Task:
        """Play one leg of the thread's task `number`, and return that task as it has now run.

        Raises `UsageError` if today's code refuses the request or a person's decision.
        """
        self._leg, self._turns, self._facts = leg, deque(leg.turns), task.facts
        self._is_shared = bool(task.tool or task.children)  # other agents work on the same task
        self._outlasts_message = not (task.superseded and leg is task.legs[-1])
        self._calls = {call.source: call for call in leg.calls}
        self._budget = task.budget or self._usual_budget
        self._recorded_budget = vars(task.budget) if task.budget else task.pinned.get("budget", {})
        budget = task.budget and replace(task.budget, seconds=1e9)
        request = RunRequest(Principal(**vars(task.principal)), THREAD, self._deps, budget=budget)
        self._handle, self._task = RunHandle(), self._tasks.get(number)
        self._storage.unhalt()
        self._halt_if_due()
        with suppress(_PastTheEnd):
            run_sync(self._go_on(self._task, request) if self._task else self._open(task, request))
        played = self._tasks.setdefault(number, tasks.of_thread(self.database, THREAD)[-1].id)
        return load_recording(self.database, THREAD, played).tasks[0]

    def _open(self, task: Task, request: RunRequest) -> Coroutine[Any, Any, object]:
        for row in calls.open_in(self.database, THREAD):
            if row.verdict and row.verdict["source"] in task.expired:
                calls.run_out(self.database, row.id)
        self._settle(task)
        if task.outside:
            check_owner(self.database, THREAD, request.principal, create=True)
            note_outside(self.database, THREAD, task.outside)
        self._recall_origins(task)
        name = secrets.token_hex(12)
        if task.call:
            name = UNDO + name if "calls" in task.call else name
            return self._graph.runner.call(request, self._handle, task.call, name)
        if task.history or task.is_afresh:  # the host keeps the conversation, and sends all of it
            self._graph.catch_up(THREAD, None)
            self.database.saver.delete_thread(THREAD)
        blocks: Any = [task.request, *(each.dump() for each in task.attachments)]
        given: Any = {GIVEN: {}} if task.tool else {}
        message = HumanMessage(
            blocks if task.attachments else task.request, id=name, additional_kwargs=given
        )
        new = NewMessage(message, messages_from_dict(task.history), task.choice, task.instructions)
        return self._graph.start(request, self._handle, new)

    def _recall_origins(self, task: Task) -> None:
        """Restore the origins that other agents had seen, since each agent is replayed alone."""
        index = OriginIndex(self.database, THREAD)
        for each in (o for leg in task.legs for call in leg.calls for o in call.origins):
            if each["origin"] == USER and task.tool:
                index.add_words("user", each["value"], [each["value"]])
            elif each["origin"] not in (None, USER) and (task.tool or task.children):
                index.add_fields([(each["value"], each["argument"], str(each["origin"]))])

    def _recall_writes(self, store: TaskStore, step: int) -> None:
        """Restore the writes of other agents that this step's calls turned out to repeat."""
        contracts = self._graph.config.toolbox.contracts
        for call in self._leg.calls if self._is_shared else ():
            if call.step != step or not call.borrowed or call.tool not in contracts:
                continue
            with suppress(ToolError), store.event():  # the gates will refuse it, and say why
                values = contracts[call.tool].arguments.validate(call.tool, call.args)
                place: Any = {"task": store.id, "own_task": store.id, "step": 0, "own_step": 0}
                place |= {"id": secrets.token_hex(8), "thread": THREAD, "tool": call.tool}
                row = CallRow(
                    effect="write", args=values.shown, fingerprint=values.fingerprint, **place
                )
                # If it was refused, a different write had come after the one that it repeats.
                other = replace(row, id=secrets.token_hex(8), args={}, fingerprint="")
                for each in (row, other) if call.error else (row,):
                    begun = moves.move(self.database, each, "started", _AS_RECORDED)
                    moves.move(self.database, begun, "done", _AS_RECORDED, result=call.data)

    def _go_on(self, task: str, request: RunRequest) -> Coroutine[Any, Any, object]:
        """Resume a task. Each waiting call gets its recorded decision, result or expiry."""
        results, called = dict[str, Any](), {call.tool for call in self._leg.calls}
        for row in calls.open_in(self.database, THREAD):
            call = (
                self._calls.get(row.verdict["source"]) if row.verdict and row.task == task else None
            )
            if call and (call.notes.get("expired") or call.gates["approve"] == "expired"):
                calls.run_out(self.database, row.id)
            elif (
                call
                and row.status in ("waiting", "paused")
                and (call.error != "pending" or call.later)
            ):
                failed = call.error and row.status == "waiting"
                error = ToolError(call.error or "internal", call.message)
                results[as_wait(row).id] = error if failed else call.data
            elif call and call.withdrawn and row.status in calls.RUNNABLE:
                rulings.withdraw(self._graph.runner.config, row, "")
            elif call and self._leg.detached and row.status == "unknown":
                moves.move(self.database, row, "retry", _AS_RECORDED, decision=True)
            elif self._leg.detached and row.task == task and row.via and row.via[0][0] in called:
                moves.move(self.database, row, "withdrawn", _AS_RECORDED)  # its sub-agent went on
        return self._continue(task, request, results)

    async def _continue(self, task: str, request: RunRequest, results: dict[str, Any]) -> None:
        """Store the leg's decisions and run its calls, each only as far as the recorded run did."""
        runner, handle, leg = self._graph.runner, self._handle, self._leg
        *earlier, (given, asker) = self._decisions(task, request) or [(None, request)]
        for votes, voter in earlier:
            assert votes
            await action_commands.store_decisions(
                runner, votes, voter, handle, detached=leg.detached
            )
        if given and leg.decisions[-1].withdrawn and leg.detached:
            [row] = calls.get_many(self.database, [given.decisions[0].action_id])
            rulings.withdraw(runner.config, row, given.decisions[0].message or "")
        elif given and leg.detached:
            await action_commands.store_decisions(runner, given, asker, handle)
        if leg.detached:
            rows = calls.of_thread(self.database, THREAD)
            deliver(self.database, match_results(rows, results, runner.config.toolbox)[0])
            if leg.calls:
                await runner.run_owed(request, handle, task=task)
        elif results:
            await runner.deliver(request, handle, results)
        elif given:
            await runner.resume_with(asker, handle, given)
        else:
            await runner.resume_task(task, request, handle)

    def facts(self, call: verdicts.Call, found: Facts) -> Facts:
        if (then := self._facts.get(call.source)) is None:
            return found
        totals = found.get("totals", {}) | then.get("totals", {})
        return then | {"totals": totals} if totals else then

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

    def _check_turn(self, task: str) -> None:
        """Stop a run that goes on to another task's work. That has a leg of its own."""
        if task != self._task and task in self._tasks.values():
            raise _PastTheEnd

    def _decisions(
        self, task: str, request: RunRequest
    ) -> list[tuple[Decisions | None, RunRequest]]:
        """Return the leg's decisions in rounds, each with someone who may make it.

        An action has several if it needed more than one person.
        """
        who, rounds = request.principal, list[list[Decision]]()
        stops = [stored.record.data for stored in journal.of_kind(self.database, task, "stop")]
        asked: Any = next((stop["pending"] for stop in reversed(stops) if "pending" in stop), [])
        pending = [action["id"] for action in asked if "delegated" not in action]
        for each in (made for made in self._leg.decisions if made.position < len(pending)):
            if not rounds or any(old.position == each.position for old in rounds[-1]):
                rounds.append([])
            rounds[-1].append(each)

        def given(made: list[Decision]) -> tuple[Decisions | None, RunRequest]:
            decisions = [
                {
                    "type": each.type,
                    "action_id": pending[each.position],
                    "message": each.message,
                    "edited_action": None if each.args is None else {"args": each.args},
                }
                for each in made
            ]
            other = Principal(secrets.token_hex(8), who.tenant, [r for d in made for r in d.roles])
            approver = who if any(each.withdrawn for each in made) else other
            return read_decisions({"decisions": decisions}), replace(request, approver=approver)

        return [*map(given, rounds)]

    def _settle(self, task: Task) -> None:
        """Settle the writes in doubt as they had been settled when the recorded task began."""
        for row in calls.open_in(self.database, THREAD):
            same = [
                w for w in task.open_writes if (w.tool, row.args | w.args) == (row.tool, row.args)
            ]
            if same and same[-1].status == "unknown" and row.status in calls.RUNNABLE:
                row = moves.move(self.database, row, "started", _AS_RECORDED)  # and then a crash
            if (row := moves.note_crash(self.database, row)).status != "unknown":
                continue
            status: Any
            status, result = (same[-1].status, same[-1].result) if same else ("not_done", None)
            if status != "unknown":
                moves.move(self.database, row, status, _AS_RECORDED, decision=True, result=result)

    async def _caps(self, _: Principal) -> list[SpendCap]:
        """Reach a spend cap where the recording did. Replay does not see what other tasks spent."""
        return [SpendCap(tokens=0)] if self._leg.stop == Stop.spend_cap and not self._turns else []

    def _halt_if_due(self) -> None:
        if self._leg.stop == Stop.halted and not self._turns:
            self._storage.halt()

    def _reply(self) -> Answered:
        assert self._handle.store
        self._check_turn(self._handle.store.id)
        if not self._turns:
            self._end_as_recorded(self._leg.stop)
            raise _PastTheEnd
        turn, meter = self._turns.popleft(), self._handle.store.meter
        self._halt_if_due()
        self._recall_writes(self._handle.store, turn.step)
        if turn.seconds > self._budget.seconds and self._compared("seconds") < 0:
            raise exhausted(self._budget, "seconds")
        if turn.steps > meter.usage.steps:
            meter.add(Usage(steps=turn.steps - meter.usage.steps))
        if turn.failure == "deadline" and self._compared("seconds") > 0:
            raise _PastTheEnd
        if turn.message is None:
            raise ModelFailure(turn.failure or "failed", "The model failed, as recorded.")
        return Answered(AIMessage(**turn.message), turn.model or "")

    def _result(self, job: Job) -> Any:
        call, contract, outcome = self._calls.get(job.call.source), job.contract, job.outcome
        if call is None and self._leg.stop is None:
            raise _PastTheEnd
        if call is None or call.tool != contract.name or "shadow" in call.notes:
            raise ToolError("unavailable", NOT_RECORDED)
        if not call.asked and not (call.error and PASSED.issuperset(call.gates.values())):
            raise ToolError("unavailable", NOT_RECORDED)
        allowed = contract.attempts + (contract.fallback.attempts if contract.fallback else 0)
        for _ in range(min(call.attempts, allowed)):
            job.context.store.meter.reserve(Usage(attempts=1))
            outcome.attempts += 1
        if call.attempts > allowed or ("fallback" in call.notes and not contract.fallback):
            raise ToolError("unavailable", "It had not yet succeeded by its last allowed attempt.")
        if contract.sub_agent:
            self._delegated(job, call)
        if call.later:
            kind = Interrupted if call.later == "interrupt" else Later
            return kind(question=call.later != "result")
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
            for row in calls.open_in(self.database, THREAD):
                if row.via and row.via[0][1] == job.ticket:
                    moves.move(self.database, row, "withdrawn", _AS_RECORDED)
            if call.stop in RESUMABLE:  # one row stands for the sub-agent's, so that its task waits
                row = job.context.new_row(job.verdict, job.step)
                row = replace(
                    row, id=secrets.token_hex(8), via=[[call.tool, job.ticket]], verdict=None
                )
                approvers = ["anyone"] if self._outlasts_message else []
                moves.move(self.database, row, "pending", _AS_RECORDED, approvers=approvers)
                raise Stopped(call.stop, call.message)

    def _write(self, job: Job, row: CallRow, needs: Needs) -> Any:
        """Give a write's recorded result, and move its row as the real run did."""
        store, call = job.context.store, self._calls.get(job.call.source)
        if not call and self._leg.died_idle:
            raise _PastTheEnd
        if call and call.stop == Stop.halted and not call.attempts:  # it was never claimed
            return self._result(job)
        if call and call.stop == Stop.awaiting_approval and not call.attempts:
            raise writes.NeedsApproval(row, _AS_RECORDED.what, {})  # for what other threads did
        claimed = writes.claim(job, row, needs, lambda _: None)
        try:
            result = self._result(job)
        except (ToolError, Stopped) as ended:
            in_doubt = isinstance(ended, Stopped) and ended.stop == Stop.outcome_unknown
            writes.conclude(store, claimed, "unknown" if in_doubt else "retry", _AS_RECORDED)
            raise (unknown(row) if in_doubt else ended) from None
        if isinstance(result, Later):
            writes.note_later(store, claimed, result)
        else:
            writes.conclude(store, claimed, "done", _AS_RECORDED, result=result)
        return result

    def _end_as_recorded(self, stop: Stop | None) -> None:
        """Stop at the limit that the recorded run reached, unless today's limit is higher.

        Replay cannot reach it by itself, since it spends no time and skips work that a crash lost.
        """
        if stop is None:
            raise _PastTheEnd
        if stop in _LIMITS and self._compared(_LIMITS[stop]) <= 0:
            raise exhausted(self._budget, _LIMITS[stop])

    def _compared(self, limit: str) -> float:
        """Below 0 if today's limit is tighter than the recorded one, and above if it is wider."""
        then = self._recorded_budget.get(limit)
        return self._budget.limit(limit) - then if isinstance(then, int | float) else -1
