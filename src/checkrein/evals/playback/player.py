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
from checkrein.evals.playback.recording import Call, Leg, Task
from checkrein.facade.driver import Driver
from checkrein.models.request import Answered, ModelFailure
from checkrein.runs.opening import call_request, delegated_request, news_request
from checkrein.runs.run import Caller
from checkrein.runs.setup import Setup
from checkrein.runtime.concurrency import run_sync
from checkrein.state import ledger
from checkrein.state.budget import RESUMABLE, WAITING, Stop, Stopped, Usage, exhausted
from checkrein.state.caps import SpendCap
from checkrein.state.ledger import Action, Status
from checkrein.state.origins import OriginIndex
from checkrein.state.principal import Principal
from checkrein.state.records import Brief
from checkrein.state.tasks import TaskInfo, check_owner, note_outside
from checkrein.state.waits import close_wait, find_waits, open_wait
from checkrein.storage import Storage
from checkrein.tools.approval import read_decisions
from checkrein.tools.declaration.later import Interrupted, Later
from checkrein.tools.execution.writes import unknown
from checkrein.tools.origins import USER
from checkrein.tools.scope import Job
from checkrein.tools.values import plain
from checkrein.tools.verdicts import Judged, load
from checkrein.tools.waits import wait_of
from checkrein.trace.records import PASSED

THREAD = "replay"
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


class Player:
    """Plays a thread's legs in order. Time passes as it was recorded, and nothing is waited for.

    It is both the `ModelBackend` and the `World` of its own copy of the agent's setup.
    """

    def __init__(self, today: Setup, scratch: Storage, deps: Any) -> None:
        self._deps = deps
        self._usual_budget, self._storage, self.database = today.budget, scratch, scratch._database
        setup = replace(
            today,
            budget=replace(today.budget, seconds=1e9),
            open_database=lambda: self.database,
            caps=self._caps,
            asker=self,
            world=self,
            on_pending=None,
            listener=lambda _: None,  # these records must not pass for real work in logs and spans
            loaded=threading.Event(),
        )
        setup.loaded.set()
        self._driver = Driver(setup)

    def play(self, task: Task, leg: Leg) -> None:
        """Raises `UsageError` if today's code refuses the request or a person's decision."""
        self._leg, self._turns = leg, deque(leg.turns)
        self._calls = {call.source: call for call in leg.calls}
        self._budget = task.budget or self._usual_budget
        self._recorded_budget = vars(task.budget) if task.budget else task.pinned.get("budget", {})
        principal = Principal(**vars(task.principal))
        caller = self._caller = Caller(
            self._driver.setup, principal, THREAD, task.choice, self._deps
        )
        self._storage.unhalt()
        self._halt_if_due()
        with suppress(_PastTheEnd):
            run_sync(self._open(task, caller) if leg is task.legs[0] else self._go_on(caller))

    def _open(self, task: Task, caller: Caller) -> Coroutine[Any, Any, object]:
        waits = find_waits(self.database, "w.thread = ?", THREAD)
        tickets = {wait.verdict["source"]: wait.ticket for wait in waits if wait.verdict}
        for source in tickets.keys() & task.expired:
            self._expire(tickets[source])
        self._settle(task)
        if task.outside:
            check_owner(self.database, THREAD, caller.principal, claim=True)
            note_outside(self.database, THREAD, task.outside)
        caller.brief = Brief(task.instructions, task.budget and replace(task.budget, seconds=1e9))
        blocks: Any = [task.request, *(each.dump() for each in task.attachments)]
        content = blocks if task.attachments else task.request
        request = HumanMessage(content, id=secrets.token_hex(12))
        self._recall_origins(task)
        if task.tool:
            request = delegated_request(task.request, str(request.id))
        elif task.call:
            request = call_request(task.call["tool"], task.call["args"], str(request.id))
        elif task.taken_up:
            request = news_request([tickets[each] for each in task.taken_up if each in tickets])
        return self._driver.start(caller, request, messages_from_dict(task.history))

    def _recall_origins(self, task: Task) -> None:
        """Restore the origins that other agents had seen, since each agent is replayed alone."""
        index = OriginIndex(self.database, THREAD)
        for each in (o for leg in task.legs for call in leg.calls for o in call.origins):
            if each["origin"] == USER and task.tool:
                index.add_words("user", each["value"], [each["value"]])
            elif each["origin"] not in (None, USER) and (task.tool or task.children):
                index.add_fields([(each["value"], each["argument"], str(each["origin"]))])

    def _go_on(self, caller: Caller) -> Coroutine[Any, Any, object]:
        """Resume the task.

        Each waiting call gets the decision, result or expiry that was recorded.
        """
        task, results = self._storage.tasks(THREAD)[-1], {}
        decisions, waiting = self._decisions(task, caller), {w.ticket: w for w in task.waiting}
        held = map(load, self._driver.snapshot(caller).values.get("calls", ()))
        for verdict in (each for each in held if isinstance(each, Judged)):
            ticket, call = verdict.ticket(task.id), self._calls.get(verdict.call.source)
            if call and (call.notes.get("expired") or call.gates["approve"] == "expired"):
                self._expire(ticket)
            elif call and ticket in waiting and (call.error != "pending" or call.later):
                failed = call.error and waiting[ticket].answers is None
                error = ToolError(call.error or "internal", call.message)
                results[waiting[ticket].id] = error if failed else call.data
        if results:
            return self._driver.deliver(caller, results)
        return self._driver.resume(caller, decisions)

    def _expire(self, ticket: str) -> None:
        self.database.rows("UPDATE rein_waits SET expires = 0 WHERE ticket = ?", (ticket,))

    async def ask(self, *_: Any) -> Answered:
        return await self.database.threads.run(self._reply)

    async def read(self, job: Job) -> Any:
        return await self.database.threads.run(self._result, job)

    async def write(self, job: Job, action: Action) -> Any:
        return await self.database.threads.run(self._write, job, action)

    async def reconcile(self, *_: Any) -> None:
        """Do nothing. What reconciling found is recorded in `open_writes`."""

    def _decisions(self, task: TaskInfo, caller: Caller) -> Any:
        leg, pending, who = self._leg, task.pending, caller.principal
        roles = [role for decision in leg.decisions for role in decision.roles]
        caller.approver = Principal(f"not {who.id}", who.tenant, roles)
        decisions = [
            {
                "type": decision.type,
                "action_id": pending[decision.position].id,
                "message": decision.message,
                "edited_action": None if decision.args is None else {"args": decision.args},
            }
            for decision in leg.decisions
            if decision.position < len(pending)
        ]
        return read_decisions({"decisions": decisions}) if decisions else None

    def _settle(self, task: Task) -> None:
        """Settle unsettled writes as they had been settled when the recorded task began."""
        for action in self._storage.unsettled():
            # Storage format 1 may hold a write's arguments without their defaults.
            same = [
                each
                for each in task.open_writes
                if each.tool == action.tool and action.args | each.args == action.args
            ]
            status: Status = same[-1].status if same else "not_done"
            result = same[-1].result if same else None
            ledger.conclude(self.database, action, status, result)

    async def _caps(self, _: Principal) -> list[SpendCap]:
        """Reach a spend cap where the recording did. Replay does not see what other tasks spent."""
        return [SpendCap(tokens=0)] if self._leg.stop == Stop.spend_cap and not self._turns else []

    def _halt_if_due(self) -> None:
        if self._leg.stop == Stop.halted and not self._turns:
            self._storage.halt()

    def _reply(self) -> Answered:
        if not self._turns:
            self._end_as_recorded(self._leg.stop)
            raise _PastTheEnd
        assert self._caller.run
        turn, meter = self._turns.popleft(), self._caller.run.store.meter
        self._halt_if_due()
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
            job.scope.store.meter.reserve(Usage(attempts=1))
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
        meter, outcome = job.scope.store.meter, job.outcome
        with meter.lock:  # sub-agents that ran in parallel are replayed in parallel
            calls, steps = call.calls - meter.usage.calls, call.steps - meter.usage.steps
            meter.add(Usage(calls=max(0, calls), steps=max(0, steps)))
        outcome.served_by, outcome.wrote = replace(job.contract, outside=call.outside), call.wrote
        close_wait(self.database, job.ticket, "approval")
        if call.stop in WAITING:  # so that a later task can take it up
            wait = wait_of(job.verdict, job.scope, "approval", "", lasting=True)
            open_wait(self.database, replace(wait, via=[[call.tool, job.ticket]]))
        if call.stop in RESUMABLE:
            raise Stopped(call.stop, call.message)

    def _write(self, job: Job, action: Action) -> Any:
        """Give a write's recorded result, and update the scratch ledger as the real run did."""
        known, lease = ledger.get_action(self.database, action.id) or action, job.scope.store.lease
        assert lease
        ledger.claim(self.database, replace(action, claims=known.claims), lease)
        claimed = replace(action, claims=known.claims + 1)
        try:
            result = self._result(job)
        except (ToolError, Stopped) as ended:
            in_doubt = isinstance(ended, Stopped) and ended.stop == Stop.outcome_unknown
            ledger.conclude(self.database, claimed, "unknown" if in_doubt else "not_done")
            raise (unknown(action) if in_doubt else ended) from None
        if isinstance(result, Interrupted):
            ledger.conclude(self.database, claimed, "not_done")
        elif not isinstance(result, Later):
            ledger.conclude(self.database, claimed, "done", result)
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
