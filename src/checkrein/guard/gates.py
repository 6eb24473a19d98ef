"""The gates that a call passes before it may run. Their order is the guarantee.

parse → offered → schema → rules → authorise → budget → limits → approve
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from checkrein.errors import ToolError
from checkrein.guard.context import CallContext
from checkrein.guard.duplicates import Proposal, find_duplicate
from checkrein.guard.hooks import ask_predicate, authorise, check_rule, validate
from checkrein.guard.order import SKIPPED, may_have_written, waits_for_model
from checkrein.guard.policies import Needs, Planned, check_limits, needs_of, read_facts
from checkrein.guard.risks import injection_risk, outside_source, unknown_before, unseen_before
from checkrein.guard.verdicts import (
    Awaiting,
    Call,
    Intent,
    Ready,
    Refused,
    Verdict,
    as_stored,
    asked_before,
    awaiting,
    refused,
)
from checkrein.redaction import hidden_in
from checkrein.runtime.digests import digest
from checkrein.state import calls, moves
from checkrein.state.budget import Stop, Stopped, exhausted
from checkrein.state.calls import CallRow
from checkrein.state.history import History
from checkrein.state.schema import Facts
from checkrein.state.threads import note_outside
from checkrein.tools.arguments import Values, fingerprint
from checkrein.tools.declaration.contract import Contract

LATER = "later"  # what a gate says that is passed again once the writes before the call have run


async def judge(
    context: CallContext,
    asked: Sequence[Call],
    step: int,
    offered: Collection[str],
    history: History,
    *,
    joins: bool = False,
) -> list[Verdict]:
    """Return a verdict for each call of one reply. `history` ends with that reply.

    With `joins`, a duplicate of a pending or approved write shares its fate, and is not refused.
    """
    store, toolbox = context.store, context.config.toolbox
    source = outside_source(history, toolbox)
    if source and not store.shared.outside:  # the mark outlasts the messages, and binds sub-agents
        await store.run(note_outside, store.database, store.thread, source)
    if context.origins.tracked:
        await store.run(context.origins.note, history.messages)
    stored: dict[str, CallRow] = {}
    if step <= store.last_tried_step:  # a crash or a rewind has brought this reply back
        rows = await store.run(
            calls.of_step, store.database, context.root.id, context.root_step(step)
        )
        stored = {row.request: row for row in rows if row.reply == (store.id, step)}
    gates = Gates(context, step, offered, history, joins)
    return [await gates.judge(call, stored.get(call.request)) for call in asked]


@dataclass(frozen=True)
class _EarlierWrites:
    """What the stored calls say about a write."""

    needs: Needs
    same: CallRow | None = None  # its own row, or that of the write that it repeats
    facts: Facts = field(default_factory=Facts)


class Gates:
    """Judges the calls of one reply, in order."""

    def __init__(
        self,
        context: CallContext,
        step: int,
        offered: Collection[str],
        history: History,
        joins: bool,
    ) -> None:
        self._context, self._step, self._offered = context, step, offered
        self._history, self._joins = history, joins
        # What the task's progress will be if the calls so far succeed.
        before = history.task
        self._planned = replace(before, asked=before.asked.copy(), written=dict(before.written))
        self._taken = Planned()
        self._attempts_left = context.store.meter.left("attempts")
        self._after_write = self._after_refusal = False

    async def judge(self, call: Call, row: CallRow | None) -> Verdict:
        """Return a call's verdict. One that already has a `row` keeps the verdict stored there."""
        if row and row.verdict:
            verdict = as_stored(call, row)
            self._planned.asked[row.fingerprint] += 1
            if verdict.intent:
                self._planned.note_write(row.fingerprint, row.id)
        else:
            verdict = self._within_attempts(await self._pass(call))
        self._after_write |= verdict.intent is not None
        if isinstance(verdict, Refused) and not row:
            self._after_refusal |= may_have_written(self._context.config.toolbox, call.tool)
        return verdict

    async def _pass(self, call: Call) -> Verdict:
        """Take one call through the gates, in their order."""
        context, gates, key, doubt = self._context, dict[str, str](), None, None
        try:
            with _gate("parse", gates):
                if call.problem:
                    raise ToolError("invalid_arguments", call.problem)
                key = fingerprint(call.tool, call.args)
            with _gate("offered", gates):
                contract = self._on_offer(call.tool)
            with _gate("schema", gates):
                values = await validate(contract, call.args, context)
                key = values.fingerprint
            if not call.over_budget:
                doubt = await self._check(contract, values, gates)
        except ToolError as error:
            stop, _ = self._count(call, key)  # a refused request counts too
            refusal = ToolError("budget_exhausted", stop.detail) if stop else error
            return Refused(call=call, gates=gates, fingerprint=key, error=refusal, stop=stop)
        stop, notes = self._count(call, key)
        if stop:
            return _out_of_budget(Ready(call=call, gates=gates, fingerprint=key), stop)
        gates["budget"] = "pass"
        if self._after_refusal and waits_for_model(context.config.toolbox, call.tool):
            gates["approve"] = "skipped"
            return Refused(call=call, gates=gates, fingerprint=key, error=SKIPPED["failure"])
        gates["approve"] = "pass"
        context.validated[call.id, key] = values
        made = None if values.args == call.args else values.args
        ready = Ready(call=call, gates=gates, fingerprint=key, values=made, notes=notes)
        if contract.targets:
            origins = await context.store.run(context.origins.trace, contract, call.args, values)
            ready = replace(ready, origins=origins)
        plan = self._plan_write if contract.effect == "write" else self._plan_read
        verdict = await plan(ready, contract, values)
        if doubt and isinstance(verdict, Awaiting):  # nobody is asked about what is refused now
            when = "This was checked before the earlier writes of this reply ran."
            gates = {name: doubt.code if said == LATER else said for name, said in gates.items()}
            refusal = ToolError(doubt.code, f"{doubt.message} {when}")
            return Refused(call=call, gates=gates, fingerprint=key, error=refusal)
        return verdict

    def _on_offer(self, name: str) -> Contract:
        contracts, offered = self._context.contracts, self._offered
        if name in offered and name in contracts:
            return contracts[name]
        choices = f"Tools on offer: {', '.join(offered)}." if offered else "Use no tool."
        if name in contracts:
            raise ToolError("forbidden", f"{name} is not on offer. {choices}")
        raise ToolError("unknown_tool", f"There is no tool {name[:80]!r}. {choices}")

    async def _check(
        self, contract: Contract, values: Values, gates: dict[str, str]
    ) -> ToolError | None:
        """Run the user's checks. Return a refusal that an earlier write may yet lift."""
        try:
            await pass_user_gates(contract, values, self._context, gates)
        except ToolError as error:
            if not self._after_write or error.code == "internal":
                raise
            gates |= {name: LATER for name in ("rules", "authorise") if gates.get(name) != "pass"}
            return error
        return None

    def _count(self, call: Call, key: str | None) -> tuple[Stopped | None, Any]:
        """Return the stop that this request runs into, and notes that warn the model of one."""
        budget, contract = self._context.budget, self._context.contracts.get(call.tool)
        if call.over_budget:
            return exhausted(budget, "calls"), {}
        if key is None:
            return None, {}
        self._planned.asked[key] += 1
        limit = (contract and contract.repeats) or budget.repeats
        return count_repeat(call.tool, self._planned.asked[key], limit)

    def _within_attempts(self, verdict: Verdict) -> Verdict:
        """Refuse to ask a person about a call for which the budget has no attempt left."""
        toolbox, tool = self._context.config.toolbox, verdict.call.tool
        if isinstance(verdict, Refused) or tool in toolbox.control or tool in toolbox.sub_agents:
            return verdict
        self._attempts_left -= 1
        if isinstance(verdict, Awaiting) and self._attempts_left < 0:
            stop = exhausted(self._context.budget, "attempts")
            gates = {name: said for name, said in verdict.gates.items() if name != "approve"}
            return _out_of_budget(replace(verdict, intent=None, gates=gates), stop)
        return verdict

    async def _plan_read(self, ready: Ready, contract: Contract, values: Values) -> Verdict:
        """Ask a person about a read that may be planted, since its URL can carry data out."""
        ready, risk = await injection_risk(ready, contract, values, self._context, self._history)
        if not risk:
            return ready
        if self._context.config.unattended:
            return _unattended(ready, risk)
        return awaiting(ready, explained([risk], values.shown))

    async def _plan_write(self, ready: Ready, contract: Contract, values: Values) -> Verdict:
        """Name the action that a write stands for, and say whether a person must approve it."""
        context, key = self._context, values.fingerprint
        # Never from the call id, which providers reuse and a replayed reply may change.
        own = digest([context.store.id, self._step, ready.call.source, key])
        intent = Intent(
            action=own,
            mode=context.config.writes,
            shown=values.shown,
            contract=contract.hash,
            again=not contract.repeatable and key in self._planned.written,
        )
        try:
            needs = await needs_of(contract, values, context)
            ready = replace(ready, intent=(intent := replace(intent, once=needs.once)))
            past = await context.store.run(self._look_back, ready, contract, values, needs)
            if past.same:
                return self._as_duplicate(ready, intent, past.same)
            return await self._plan_new(replace(ready, facts=past.facts), contract, values, past)
        except ToolError as error:
            return refused(replace(ready, intent=None), error, approve=error.code)

    def _as_duplicate(self, ready: Ready, intent: Intent, same: CallRow) -> Verdict:
        """Return the verdict of a write that is stored as `same`, or raise if it cannot join it."""
        if same.id == intent.action:
            self._planned.note_write(same.fingerprint, same.id)
            return ready
        is_joined = self._joins and same.status in ("pending", "approved")
        if not is_joined and same.status in ("pending", "approved", "waiting", "paused"):
            raise asked_before(same)
        return replace(ready, intent=replace(intent, action=same.id, repeat=True))

    async def _plan_new(
        self, ready: Ready, contract: Contract, values: Values, past: _EarlierWrites
    ) -> Verdict:
        """Apply the limits to a write that repeats no stored one, and say if it needs approval."""
        context, key, intent = self._context, values.fingerprint, ready.intent
        assert intent
        reason, is_real = None, context.config.writes != "shadow"
        if is_real:
            ready, planted = await injection_risk(ready, contract, values, context, self._history)
            blind = [] if intent.again else [past.facts.get("doubt"), past.facts.get("unseen")]
            if (risk := " ".join(filter(None, [planted, *blind]))) and context.config.unattended:
                return _unattended(replace(ready, intent=None), risk)
            reason = await why_ask(contract, values, context, risk)
        if intent.again and is_real and (past.needs.once or not reason):
            first = self._planned.written[key]
            return replace(ready, intent=replace(intent, action=first, repeat=True), facts={})
        try:
            over = check_limits(contract, past.needs, past.facts, self._taken)
        except ToolError as error:
            gates = {name: said for name, said in ready.gates.items() if name != "approve"}
            return refused(replace(ready, intent=None, gates=gates), error, limits=error.code)
        self._planned.note_write(key, intent.action)
        self._taken.add(past.needs)
        if over and is_real:
            reason = " ".join(filter(None, [*over.values(), reason or explained([], values.shown)]))
            ready = replace(ready, facts=ready.facts | {"over": [*over]})
        if reason and intent.again and key in self._history.task.written:
            reason += " An identical write was already done in this task."
        elif reason and intent.again:
            reason += " An identical write comes before it in the same reply."
        return awaiting(ready, reason) if reason else ready

    def _look_back(
        self, ready: Ready, contract: Contract, values: Values, needs: Needs
    ) -> _EarlierWrites:
        """Read the earlier writes and the totals that bear on this write. It uses the database."""
        assert ready.intent
        context, database = self._context, self._context.store.database
        new, facts = context.new_row(ready, self._step), Facts()
        rows = [] if context.config.writes == "shadow" else calls.alike(database, new)
        if any(row.overdue for row in rows):
            with context.store.event():
                rows = moves.expire(database, calls.alike(database, new))
        proposal = Proposal(
            row=new,
            spellings=[values.args],
            repeatable=contract.repeatable,
            meant_again=ready.intent.again,
            unheard=self._history.unheard.get(new.fingerprint),
            overtaking=calls.overtaking(database, new, rows),
        )
        stored = next((row for row in rows if row.id == new.id), None)
        if same := stored or find_duplicate(proposal, rows):
            if context.view:
                context.view.repeated.add(same.id)
            return _EarlierWrites(needs, same)
        if unseen := unseen_before(new, contract, context):
            facts["unseen"] = unseen
        if doubt := unknown_before(new, rows, context):
            facts["doubt"] = doubt
        facts = context.config.backend.facts(
            ready.call, facts | read_facts(database, needs, new.id)
        )
        return _EarlierWrites(needs, None, facts)


def count_repeat(tool: str, times: int, limit: int) -> tuple[Stopped | None, dict[str, str]]:
    """Apply the rule for `repeated_call`: one hash of tool and arguments has come `times` times."""
    if times > limit:
        detail = (
            f"{tool} was requested {times} times with the same arguments. "
            "If it is meant to be polled, declare it with tool(..., repeats=N)."
        )
        return Stopped(Stop.repeated_call, detail), {}
    hint = {"hint": "You have asked this before. Asking again ends the task."}
    return None, hint if times == limit > 1 else {}


async def why_ask(
    contract: Contract, values: Values, context: CallContext, risk: str | None = None
) -> str | None:
    """Return why a person must approve a write, or None if nobody must."""
    reasons = []
    if context.config.writes == "ask" and not contract.is_undo:
        reasons.append("Every write needs approval.")
    elif await ask_predicate(contract.approval, contract, values, context, safe=True):
        reasons.append(f"{contract.name} demands approval for these arguments.")
    reasons += [risk] if risk else []
    return explained(reasons, values.shown) if reasons else None


def explained(reasons: list[str], shown: dict[str, Any]) -> str:
    """Join the reasons for an approver, with a warning of what they cannot see."""
    if hidden := hidden_in(shown):
        reasons = [*reasons, f"The arguments hold invisible characters: {' '.join(hidden[:10])}."]
    return " ".join(reasons)


def _out_of_budget(verdict: Verdict, stop: Stopped) -> Refused:
    error = ToolError("budget_exhausted", stop.detail)
    return replace(refused(verdict, error, budget=error.code), stop=stop)


def nobody_there(risk: str) -> ToolError:
    return ToolError("forbidden", f"Nobody is there to approve this. Go on without it. {risk}")


def _unattended(ready: Ready, risk: str) -> Refused:
    return refused(ready, nobody_there(risk), approve="forbidden")


async def pass_user_gates(
    contract: Contract, values: Values, context: CallContext, gates: dict[str, str]
) -> None:
    """Check the tool's rule and then its authorisation, and note both in `gates`."""
    with _gate("rules", gates):
        await check_rule(contract, values, context)
    with _gate("authorise", gates):
        await authorise(contract, values, context)


@contextmanager
def _gate(name: str, gates: dict[str, str]) -> Iterator[None]:
    """Note what the gate says."""
    try:
        yield
    except ToolError as error:
        gates[name] = error.code
        raise
    gates[name] = "pass"
