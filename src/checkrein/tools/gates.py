"""The gates that a call passes before it may run. Their order is the guarantee."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from checkrein.errors import ToolError
from checkrein.redaction import hidden_in
from checkrein.runtime.digests import digest
from checkrein.state import ledger
from checkrein.state.budget import Stop, Stopped, exhausted
from checkrein.state.history import History
from checkrein.state.tasks import outside_tool
from checkrein.state.waits import Wait
from checkrein.tools.arguments import Values, fingerprint
from checkrein.tools.checks import authorise, check_rule, holds, validate
from checkrein.tools.declaration.contract import Contract
from checkrein.tools.origins import SENSITIVE
from checkrein.tools.scope import Scope
from checkrein.tools.verdicts import Awaiting, Call, Intent, Ready, Refused, Verdict, findings
from checkrein.tools.waits import still_waiting, waiting_twin

Writes = Literal["off", "shadow", "ask", "allow"]
LATER = "later"  # what a gate says that is passed again once the writes before the call have run


@dataclass(frozen=True)
class Situation:
    """Where in its task a reply stands."""

    step: int
    offered: Collection[str]
    history: History  # it counts this reply's calls, but none of their results
    calls: float  # how many the task may make
    outside: Collection[str] = ()  # tools that have brought outside content


@dataclass
class Gates:
    """Judges the calls of one reply, in order."""

    scope: Scope
    contracts: Mapping[str, Contract]
    writes: Writes
    situation: Situation
    values: dict[str, Values] = field(default_factory=dict)  # of the calls that passed, by id

    def __post_init__(self) -> None:
        before = self.situation.history.task
        # What the task's progress will be if the calls so far succeed.
        self._planned = replace(before, asked=before.asked.copy(), written=dict(before.written))
        self._after_write = False

    async def judge(self, call: Call, number: int) -> Verdict:
        """`number` counts the task's calls from 1."""
        scope, gates, key, doubt = self.scope, dict[str, str](), None, None
        try:
            with _gate("parse", gates):
                if call.problem:
                    raise ToolError("invalid_arguments", call.problem)
                key = fingerprint(call.tool, call.args)
            with _gate("offered", gates):
                contract = self._offered(call.tool)
            with _gate("schema", gates):
                values = await validate(contract, call.args, scope)
                key = values.fingerprint
            if number <= self.situation.calls:  # nobody is asked about a call that cannot run
                doubt = await self._check(contract, values, gates)
        except ToolError as error:
            stop, _ = self._count(call.tool, key, number)  # a refused request counts too
            refusal = ToolError("budget_exhausted", stop.detail) if stop else error
            return Refused(call=call, gates=gates, fingerprint=key, error=refusal, stop=stop)
        stop, notes = self._count(call.tool, key, number)
        if stop:
            refusal = ToolError("budget_exhausted", stop.detail)
            gates["budget"] = refusal.code
            return Refused(call=call, gates=gates, fingerprint=key, error=refusal, stop=stop)
        gates |= {"budget": "pass", "approve": "pass"}
        self.values[call.id] = values
        made = None if values.args == call.args else values.args
        ready = Ready(call=call, gates=gates, fingerprint=key, values=made, notes=notes)
        if contract.targets:
            origins = await scope.store.run(scope.origins.trace, contract, call.args, values)
            ready = replace(ready, origins=origins)
        verdict = await (self._plan if contract.effect == "write" else self._read)(
            ready, contract, values
        )
        if doubt and isinstance(verdict, Awaiting):  # nobody is asked about what is refused now
            when = "This was checked before the earlier writes of this reply ran."
            gates = {name: doubt.code if said == LATER else said for name, said in gates.items()}
            refusal = ToolError(doubt.code, f"{doubt.message} {when}")
            return Refused(call=call, gates=gates, fingerprint=key, error=refusal)
        self._after_write |= verdict.intent is not None
        return verdict

    async def _check(
        self, contract: Contract, values: Values, gates: dict[str, str]
    ) -> ToolError | None:
        """A refusal that an earlier write of this reply may yet lift is only given back."""
        try:
            await check_in_turn(contract, values, self.scope, gates)
        except ToolError as error:
            if not self._after_write or error.code == "internal":
                raise
            gates |= {name: LATER for name in ("rules", "authorise") if gates.get(name) != "pass"}
            return error
        return None

    def _offered(self, name: str) -> Contract:
        offered = self.situation.offered
        if name in offered and name in self.contracts:
            return self.contracts[name]
        choices = f"Tools on offer: {', '.join(offered)}." if offered else "Use no tool."
        if name in self.contracts:
            raise ToolError("forbidden", f"{name} is not on offer. {choices}")
        raise ToolError("unknown_tool", f"There is no tool {name[:80]!r}. {choices}")

    def _count(self, tool: str, key: str | None, number: int) -> tuple[Stopped | None, Any]:
        """The stop that this request runs into, and notes that warn the model of one."""
        budget, contract = self.scope.budget, self.contracts.get(tool)
        if number > self.situation.calls:
            return exhausted(budget, "calls"), {}
        if key is None:
            return None, {}
        self._planned.asked[key] += 1
        times, limit = self._planned.asked[key], (contract and contract.repeats) or budget.repeats
        if times > limit:
            detail = (
                f"{tool} was requested {times} times with the same arguments. "
                "If it is meant to be polled, declare it with tool(..., repeats=N)."
            )
            return Stopped(Stop.repeated_call, detail), {}
        hint = {"hint": "You have asked this before. Asking again ends the task."}
        return None, hint if times == limit > 1 else {}

    async def _read(self, ready: Ready, contract: Contract, values: Values) -> Verdict:
        """A read can carry data out too, as in the URL that it fetches."""
        if not contract.targets or not (planted := await self._planted(ready, contract, values)):
            return ready
        if self.scope.unattended:
            return _unattended(ready, planted)
        call = replace(ready.call, ticket=ready.ticket(self.scope.store.id))
        gates = ready.gates | {"approve": "ask"}
        return Awaiting(
            **findings(ready, call=call, gates=gates), reason=_reason([planted], values)
        )

    async def _plan(self, ready: Ready, contract: Contract, values: Values) -> Verdict:
        """Name the action that a write stands for, and say whether a person must approve it."""
        store, key = self.scope.store, values.fingerprint
        # Never from the call id, which providers reuse and a replayed reply may change.
        own = digest([store.id, self.situation.step, ready.call.source, key])
        first = None if contract.repeatable else self._planned.written.get(key)
        action, reason = await store.run(self._begun, own, contract, values), None
        if isinstance(action, Wait):
            waiting = ToolError(
                "pending", f"The same was asked before. {still_waiting(action).detail}"
            )
            return Refused(
                **findings(ready, gates=ready.gates | {"approve": "pending"}), error=waiting
            )
        if not action and not first and self.scope.writing and not contract.repeatable:
            # This model has not heard that it was done, so it cannot mean a second one.
            done = await store.run(ledger.done_twin, store.database, self.scope.root.id, key)
            action = done.id if done else None
        if not action:
            planted = await self._planted(ready, contract, values)
            if planted and self.scope.unattended:
                return _unattended(ready, planted)
            reason = await self._why_ask(contract, values, planted)
            action = own if reason else first or own
        if action == own:
            self._planned.note_write(key, own)
        intent = Intent(
            action=action,
            mode=self.writes,
            shown=values.shown,
            contract=contract.hash,
            repeat=action != own,
            again=bool(first),
        )
        if not reason:
            return replace(ready, intent=intent)
        if first and key in self.situation.history.task.written:
            reason += " An identical write was already done in this task."
        gates = ready.gates | {"approve": "ask"}
        return Awaiting(**findings(ready, intent=intent, gates=gates), reason=reason)

    def _begun(self, own: str, contract: Contract, values: Values) -> str | Wait | None:
        """An action that needs no more thought: this one, or its twin that waits or is in doubt."""
        store, tool = self.scope.store, contract.name
        if self.writes == "shadow" or ledger.get_action(store.database, own):
            return own
        wait = waiting_twin(store, values.fingerprint, own)
        if wait and not (contract.repeatable and wait.kind == "approval"):
            return wait
        twin = ledger.unsettled_twin(
            store.database, store.thread, tool, values.fingerprint, values.args, values.shown
        )
        if not twin and (doubted := self.situation.history.doubted.get(values.fingerprint)):
            settled = ledger.get_action(store.database, doubted)  # and the model has not heard so
            if settled and (settled.status, settled.thread_id) == ("done", store.thread):
                twin = settled
        return twin.id if twin else None

    async def _planted(self, ready: Ready, contract: Contract, values: Values) -> str | None:
        """Why outside content may be behind this call, if it may."""
        scope, store = self.scope, self.scope.store
        source = next(iter(self.situation.outside), None) or await store.run(
            outside_tool, store.database, store.thread
        )
        if not source:
            return None
        doubts, asked = [], (ready.origins, values, self.situation.history)
        if contract.targets and not (doubts := await store.run(scope.origins.doubts, *asked)):
            return None
        vouched = await holds(contract.vouch, contract, values, scope, safe=False)
        if vouched and SENSITIVE not in doubts:
            return None
        general = f"This thread has read outside content (through {source}), which may have planted"
        return " ".join([f"{general} the request.", *doubts])

    async def _why_ask(self, contract: Contract, values: Values, planted: str | None) -> str | None:
        reasons = []
        if self.writes == "ask":
            reasons.append("Every write needs approval.")
        elif await holds(contract.approval, contract, values, self.scope, safe=True):
            reasons.append(f"{contract.name} demands approval for these arguments.")
        reasons += [planted] if planted else []
        return _reason(reasons, values) if reasons else None


def _reason(reasons: list[str], values: Values) -> str:
    if hidden := hidden_in(values.shown):
        reasons = [*reasons, f"The arguments hold invisible characters: {' '.join(hidden[:10])}."]
    return " ".join(reasons)


def _unattended(ready: Ready, planted: str) -> Refused:
    error = ToolError("forbidden", f"Nobody is there to approve this. Go on without it. {planted}")
    return Refused(**findings(ready, gates=ready.gates | {"approve": error.code}), error=error)


def twin_of(verdict: Verdict, contract: Contract, scope: Scope) -> ledger.Action | None:
    """The same write, if another agent of the task has begun it since this one was judged."""
    database, key, intent = scope.store.database, verdict.fingerprint or "", verdict.intent
    if not intent:
        return None
    if (own := ledger.get_action(database, intent.action)) and own.status != "not_done":
        return None
    meant_again = contract.repeatable or (intent.again and verdict.gates["approve"] != "pass")
    done = None if meant_again else ledger.done_twin(database, scope.root.id, key)
    return ledger.unsettled_twin(database, scope.store.thread, contract.name, key) or done


async def check_in_turn(
    contract: Contract, values: Values, scope: Scope, gates: dict[str, str]
) -> None:
    with _gate("rules", gates):
        await check_rule(contract, values, scope)
    with _gate("authorise", gates):
        await authorise(contract, values, scope)


@contextmanager
def _gate(name: str, gates: dict[str, str]) -> Iterator[None]:
    """Notes what the gate says."""
    try:
        yield
    except ToolError as error:
        gates[name] = error.code
        raise
    gates[name] = "pass"
