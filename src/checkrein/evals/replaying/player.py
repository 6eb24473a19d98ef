"""Runs today's graph on a scratch storage, with a recording in place of the model and the tools."""

from collections import deque
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, messages_from_dict

from checkrein import driver
from checkrein.agent import Agent
from checkrein.errors import ToolError
from checkrein.evals.replaying.recording import Call, Leg, Task
from checkrein.graph.pausing import read_decisions
from checkrein.graph.run import Run
from checkrein.models.request import Answered, ModelFailure
from checkrein.state import ledger
from checkrein.state.budget import Stop, Stopped, Usage, exhausted
from checkrein.state.ledger import Action, Status
from checkrein.state.principal import Principal
from checkrein.tools.contract import Contract
from checkrein.tools.reads import Reads
from checkrein.tools.scope import Outcome, Scope
from checkrein.tools.values import plain
from checkrein.tools.writes import Write, unknown
from checkrein.trace.records import PASSED
from checkrein.waiting import Cancelled

THREAD = "replay"
NOT_RECORDED = "The recording holds no result for this."
_LIMITS = {
    Stop.deadline: "seconds",
    Stop.max_steps: "steps",
    Stop.max_attempts: "attempts",
    Stop.max_tokens: "tokens",
    Stop.max_cost: "cost",
}


class Player:
    """Plays a thread's legs in order. Time passes as it was recorded, and nothing is waited for."""

    def __init__(self, agent: Agent[Any]) -> None:
        today = agent._setup
        self._budget = today.budget
        models = [
            _NoModel(name=facts["name"], provider=facts["provider"], profile=model.profile)
            for model, facts in zip(today.models, today.lineup.described, strict=True)
        ]
        self.agent = agent.replace(
            model=models[0],
            fallback_models=models[1:],
            window=today.window,
            budget=replace(today.budget, seconds=1e9),
            storage=None,
        )
        setup = self.agent._setup
        setup.asker, setup.reads = _Replies(self), _Results(self)
        setup.write = lambda *parts: _Write(self, *parts)
        contracts = setup.toolbox.contracts
        for name in contracts.keys() - setup.toolbox.control:
            contracts[name] = replace(contracts[name], function=_never)

    def play(self, task: Task, leg: Leg) -> None:
        """Raises `UsageError` if today's code refuses the request or a person's decision."""
        self._pinned, self._leg, self._turns = task.pinned, leg, deque(leg.turns)
        self._calls: dict[Any, Call] = {call.source: call for call in leg.calls}
        setup, graph = self.agent._setup, self.agent._graph
        self._run = Run(setup, Principal(**vars(task.principal)), THREAD, choice=task.choice)
        self.agent.storage.unhalt()
        self._halt_if_due()
        with suppress(Cancelled):
            if leg is task.legs[0]:
                self._settle(task)
                history = messages_from_dict(task.history)
                driver.start(graph, self._run, task.request, None, history)
            else:
                driver.resume(graph, self._run, self._decisions(leg))

    def _decisions(self, leg: Leg) -> Any:
        pending = self.agent.storage.tasks(THREAD)[-1].pending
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
        """Bring the ledger to where operators and late outcomes had brought it by then."""
        for action in self.agent.storage.unsettled():
            same = [w for w in task.open_writes if (w.tool, w.args) == (action.tool, action.args)]
            status: Status = same[-1].status if same else "not_done"
            result = same[-1].result if same else None
            ledger.conclude(self.agent._setup.database, action, status, result)

    def _halt_if_due(self) -> None:
        if self._leg.stop == Stop.halted and not self._turns:
            self.agent.storage.halt()

    def reply(self) -> Answered:
        if not self._turns:
            self._end_as_recorded(self._leg.stop)
            raise Cancelled  # it goes on past the recording, and is left without a stop
        turn, meter = self._turns.popleft(), self._run.scope.meter
        self._halt_if_due()
        if turn.seconds > self._budget.seconds and self._compared("seconds") < 0:
            raise exhausted(self._budget, "seconds")
        if turn.steps > meter.usage.steps:
            meter.add(Usage(steps=turn.steps - meter.usage.steps))
        if turn.failure == "deadline" and self._compared("seconds") > 0:
            raise Cancelled
        if turn.message is None:
            raise ModelFailure(turn.failure or "failed", "The model failed, as recorded.")
        return Answered(AIMessage(**turn.message), turn.model or "")

    def result(self, call: Call | None, contract: Contract, scope: Scope, outcome: Outcome) -> Any:
        if call is None and self._leg.stop is None:
            raise Cancelled
        if call is None or call.tool != contract.name or "shadow" in call.notes:
            raise ToolError("unavailable", NOT_RECORDED)
        if not call.asked and not (call.error and _passed(call)):
            raise ToolError("unavailable", NOT_RECORDED)
        allowed = contract.attempts + (contract.fallback.attempts if contract.fallback else 0)
        for _ in range(min(call.attempts, allowed)):
            scope.meter.reserve(Usage(attempts=1))
            outcome.attempts += 1
        if call.attempts > allowed or ("fallback" in call.notes and not contract.fallback):
            raise ToolError("unavailable", "It had not yet succeeded by its last allowed attempt.")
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

    def read(self, source: str) -> Call | None:
        return self._calls.get(source)

    def write(self, action: Action) -> Call | None:
        """A write knows its arguments but not its source. Equal ones take theirs in turn."""
        for source, call in [*self._calls.items()]:
            same = (call.tool, call.args) == (action.tool, action.args) and call.step == action.step
            if same and _passed(call):
                return self._calls.pop(source, call)
        return None

    def _end_as_recorded(self, stop: Stop | None) -> None:
        """Time, and work lost in a crash, spent a budget that replay cannot spend again."""
        if stop is None:
            raise Cancelled
        if stop in _LIMITS and self._compared(_LIMITS[stop]) <= 0:
            raise exhausted(self._budget, _LIMITS[stop])

    def _compared(self, limit: str) -> float:
        """Below 0 if today's limit is tighter than the recorded one, and above if it is wider."""
        then = self._pinned.get("budget", {}).get(limit)
        return self._budget.limit(limit) - then if isinstance(then, int | float) else -1


def _passed(call: Call) -> bool:
    return PASSED.issuperset(call.gates.values())


def _never(*_: Any) -> NoReturn:
    raise AssertionError("a replay calls neither a model nor a tool")


class _NoModel(BaseChatModel):
    """Has the name of today's model, by which it is priced."""

    provider: str

    @property
    def _llm_type(self) -> str:
        return self.provider

    def _generate(self, *args: Any, **kwargs: Any) -> NoReturn:
        _never()


class _Replies:
    def __init__(self, player: Player) -> None:
        self._player = player

    async def ask(self, *args: Any, **kwargs: Any) -> Answered:
        return self._player.reply()


class _Results(Reads):
    def __init__(self, player: Player) -> None:
        self._player = player

    def serve(
        self, call: Any, contract: Contract, values: Any, scope: Scope, outcome: Outcome
    ) -> Any:
        return self._player.result(self._player.read(call["source"]), contract, scope, outcome)


class _Write(Write):
    """Keeps the scratch ledger as the real one was kept, since the gates consult it."""

    def __init__(self, player: Player, *parts: Any) -> None:
        super().__init__(*parts)
        self._player = player

    def carry_out(self) -> Any:
        call, action = self._player.write(self._proposed), self._current()
        if action.status == "done":
            return action.result
        ledger.claim(self._database, action, self._lease)
        claimed = self._current()
        try:
            result = self._player.result(call, self._contract, self._scope, self._outcome)
        except (ToolError, Stopped) as ended:
            if isinstance(ended, Stopped) and ended.stop == Stop.outcome_unknown:
                self._conclude(claimed, "unknown")
                raise unknown(action) from None
            self._conclude(claimed, "not_done")
            raise
        self._conclude(claimed, "done", result)
        return result
