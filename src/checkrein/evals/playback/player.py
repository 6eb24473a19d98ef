"""Runs today's graph on a scratch storage, with a recording in place of the model and the tools."""

import secrets
import threading
from collections import Counter, deque
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any

from langchain_core.messages import AIMessage, HumanMessage, messages_from_dict

from checkrein.errors import ToolError
from checkrein.evals.playback import inferring
from checkrein.evals.playback.moving import (
    AS_RECORDED,
    THREAD,
    foreign_write,
    make_move,
    row_of,
    store_done,
)
from checkrein.evals.playback.reading import load_played
from checkrein.evals.playback.recording import Call, Decision, Leg, Task
from checkrein.graph.config import AgentConfig
from checkrein.graph.options import NewMessage
from checkrein.graph.runner import GraphRunner
from checkrein.guard import action_commands, direct, verdicts, writes
from checkrein.guard.context import Job, stored_task
from checkrein.guard.decisions import Decisions, read_decisions
from checkrein.guard.origins import USER
from checkrein.guard.policies import Needs, needs_of
from checkrein.guard.request import RunHandle, RunRequest
from checkrein.guard.verdicts import unknown
from checkrein.guard.waiting import deliver, match_results
from checkrein.models.request import Answered, ModelFailure
from checkrein.runtime.concurrency import run_sync
from checkrein.state import calls, journal, moves, tasks
from checkrein.state.budget import RESUMABLE, Stop, Stopped, Usage, exhausted
from checkrein.state.calls import UNDO, CallRow
from checkrein.state.caps import SpendCap
from checkrein.state.history import GIVEN
from checkrein.state.journal import Record
from checkrein.state.origins import OriginIndex
from checkrein.state.principal import Principal
from checkrein.state.records import CANCELLED
from checkrein.state.schema import Facts
from checkrein.state.store import end_task
from checkrein.state.threads import check_owner, note_outside
from checkrein.storage import Storage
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


class _PastTheEnd(BaseException):
    """The run goes on past the recording, and is left without a stop, as by a crash."""


def _later(kind: str) -> Later:
    return (Interrupted if kind == "interrupt" else Later)(question=kind != "result")


class Player:
    """Plays a thread's legs in order. Time passes as it was recorded, and nothing is waited for.

    It is both the model's and the tools' backend in its own copy of the agent's settings.
    """

    def __init__(self, today: AgentConfig, scratch: Storage, deps: Any) -> None:
        self._deps, self._usual_budget = deps, today.guard.budget
        self._storage, self.database = scratch, scratch._database
        self._tasks: dict[int, str] = {}  # the scratch task for each recorded one
        self._old: set[str] = set()  # those whose recording has no moves
        self._breaks: list[int] = []  # the journal's number for the end of each leg
        self._lent: list[str] = []  # rows that stand for the open writes of other agents
        config = today.with_guard(
            budget=replace(today.guard.budget, seconds=1e9),
            open_database=lambda: self.database,
            caps=self._caps,
            backend=self,
            on_pending=(),
            is_temporary=False,
            listener=self._heard,  # these records must not pass for real work in logs and spans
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
        goes_on = any(each.has_run for each in task.legs if each.order > leg.order)
        self._outlasts_message = goes_on or not task.superseded
        self._begun = {move.source: move for move in leg.moves if move.begins}
        self._awaited: Counter[str] | None = Counter(
            ["model"] * len(leg.turns)
            + ["feedback" for turn in leg.turns if turn.corrected]
            + ["approval"] * len(leg.decisions)
            + [call.source for call in leg.calls]
        )
        self._calls = {call.source: call for call in leg.calls}
        self._budget = task.budget or self._usual_budget
        self._recorded_budget = vars(task.budget) if task.budget else task.pinned.get("budget", {})
        budget = task.budget and replace(task.budget, seconds=1e9)
        request = RunRequest(Principal(**vars(task.principal)), THREAD, self._deps, budget=budget)
        self._handle, self._task = RunHandle(), self._tasks.get(number)
        self._storage.unhalt()
        self._halt_if_due()
        with suppress(_PastTheEnd):
            if not self._task:
                run_sync(self._open(task, request))
            elif leg.has_run:
                run_sync(self._go_on(self._task, request))
        self._awaited, config = None, self._graph.runner.config
        played = self._task or tasks.of_thread(self.database, THREAD)[-1].id
        self._tasks[number] = played
        self._old |= {played} if task.is_old else set()
        self._take_back_lent()
        for move in leg.moves:
            make_move(config, played, move)
        if leg.then and not (now := stored_task(config, played)).is_finished:
            if leg.then == "cancelled":
                end_task(self.database, now, Stop.cancelled, CANCELLED, self._heard)
            else:
                tasks.reopen(self.database, played)
        found = load_played(self.database, stored_task(config, played), self._breaks)
        self._breaks.append(journal.read(self.database, played)[-1].number)
        return found

    def _heard(self, record: Record) -> None:
        """End the run once it has stored all that the leg holds, if it would go on from there."""
        is_earlier_tasks = record.kind == "stop" and record.data["stop"] == Stop.superseded
        if self._awaited is None or record.kind == "resume" or is_earlier_tasks:
            return
        if record.kind == "stop" and any(r.is_owed for r in calls.open_in(self.database, THREAD)):
            raise _PastTheEnd  # the calls that are owed have legs of their own
        self._awaited[record.data["source"] if record.kind == "call" else record.kind] -= 1
        if self._leg.is_cut and not +self._awaited and not self._begun:
            raise _PastTheEnd

    def _open(self, task: Task, request: RunRequest) -> Coroutine[Any, Any, object]:
        inferring.before_task(self.database, task, self._old)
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

    def _recall_writes(self, task: str, step: int) -> None:
        """Restore the writes of other agents that this step's calls turned out to repeat."""
        contracts = self._graph.config.toolbox.contracts
        self._take_back_lent()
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

    def _take_back_lent(self) -> None:
        for row in calls.get_many(self.database, self._lent):
            if row.status == "paused":
                moves.move(self.database, row, "withdrawn", AS_RECORDED)
        self._lent = []

    def _go_on(self, task: str, request: RunRequest) -> Coroutine[Any, Any, object]:
        """Resume a task."""
        results = inferring.before_leg(self.database, task, self._leg) if task in self._old else {}
        called = {call.tool for call in self._leg.calls} if self._leg.detached else set()
        for row in calls.open_in(self.database, THREAD):
            if row.task == task and row.via and row.via[0][0] in called:
                moves.move(self.database, row, "withdrawn", AS_RECORDED)  # its sub-agent went on
        if self._leg.calls and (step := self._leg.calls[0].step) < min(
            [turn.step for turn in self._turns], default=step + 1
        ):
            self._recall_writes(task, step)  # the reply came in an earlier leg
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
        if given and leg.detached:
            await action_commands.store_decisions(runner, given, asker, handle)
        if leg.detached:
            rows = calls.of_thread(self.database, THREAD)
            deliver(self.database, match_results(rows, results, runner.config.toolbox)[0])
            if leg.calls or self._begun:
                await runner.run_owed(request, handle, task=task)
                await self._run_overtaken(task, request)
        elif results:
            await runner.deliver(request, handle, results)
        elif given:
            await runner.resume_with(asker, handle, given)
        else:
            await runner.resume_task(task, request, handle)

    async def _run_overtaken(self, task: str, request: RunRequest) -> None:
        """Give their results to the calls that were owed when their run began, and are no more."""
        runner, awaited = self._graph.runner, +(self._awaited or Counter())
        found = filter(None, (row_of(runner.config, task, source) for source in awaited))
        if rows := [row for row in found if row.status != "pending"]:
            [context] = (await runner.contexts(request, self._handle, rows)).values()
            await direct.run_owed_reply(context, rows, dict)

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
        actions: dict[str | int, str] = dict(enumerate(pending))
        for source in filter(None, (made.source for made in self._leg.decisions)):
            if row := row_of(self._graph.runner.config, task, source):
                actions[source] = row.id
        for each in (made for made in self._leg.decisions if made.subject in actions):
            if not rounds or any(old.subject == each.subject for old in rounds[-1]):
                rounds.append([])
            rounds[-1].append(each)

        def given(made: list[Decision]) -> tuple[Decisions | None, RunRequest]:
            decisions = [
                {
                    "type": each.type,
                    "action_id": actions[each.subject],
                    "message": each.message,
                    "edited_action": None if each.args is None else {"args": each.args},
                }
                for each in made
            ]
            other = Principal(secrets.token_hex(8), who.tenant, [r for d in made for r in d.roles])
            approver = who if any(each.withdrawn for each in made) else other
            return read_decisions({"decisions": decisions}), replace(request, approver=approver)

        return [*map(given, rounds)]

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
        self._recall_writes(self._handle.store.id, turn.step)
        if turn.seconds > self._budget.seconds and self._compared("seconds") < 0:
            raise exhausted(self._budget, "seconds")
        if turn.steps > meter.usage.steps:
            meter.add(Usage(steps=turn.steps - meter.usage.steps))
        if turn.attempts > meter.usage.attempts:
            meter.add(Usage(attempts=turn.attempts - meter.usage.attempts))
        if turn.failure == "deadline" and self._compared("seconds") > 0:
            raise _PastTheEnd
        if turn.message is None:
            raise ModelFailure(turn.failure or "failed", "The model failed, as recorded.")
        return Answered(AIMessage(**turn.message), turn.model or "")

    def _result(self, job: Job) -> Any:
        call, contract, outcome = self._calls.get(job.call.source), job.contract, job.outcome
        if call is None and (move := self._begun.pop(job.call.source, None)) and move.later:
            return _later(move.later)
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
            if job.call.source in self._begun:  # the leg's moves say what became of it
                writes.claim(job, row, needs, lambda _: store.meter.add(Usage(attempts=1)))
            raise _PastTheEnd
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
            raise _PastTheEnd
        if stop in _LIMITS and self._compared(_LIMITS[stop]) <= 0:
            raise exhausted(self._budget, _LIMITS[stop])

    def _compared(self, limit: str) -> float:
        """Below 0 if today's limit is tighter than the recorded one, and above if it is wider."""
        then = self._recorded_budget.get(limit)
        return self._budget.limit(limit) - then if isinstance(then, int | float) else -1
