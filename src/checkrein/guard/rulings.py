"""Checks a person's decisions, and stores them. A checked decision is a `Ruling`.

A decision changes the call's row at once, whatever its conversation is doing.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from checkrein.errors import NotApprover, ToolError, UsageError
from checkrein.guard.approval import notify
from checkrein.guard.config import GuardConfig
from checkrein.guard.context import CallContext, check_deps, context_of, open_context, stored_task
from checkrein.guard.decisions import Decision, Decisions, Edit
from checkrein.guard.duplicates import Proposal, find_duplicate
from checkrein.guard.edits import args_for_edit, is_same
from checkrein.guard.gates import explained
from checkrein.guard.hooks import validate_and_check
from checkrein.guard.policies import check_limits, needs_of, read_facts
from checkrein.guard.verdicts import (
    Ready,
    Verdict,
    awaiting,
    dump,
    judged_fields,
    load_verdict,
    refused,
)
from checkrein.guard.waiting import has_expired
from checkrein.state import calls, journal, moves, tasks
from checkrein.state.actions import Action, status_of
from checkrein.state.budget import Stop, Stopped
from checkrein.state.calls import CallRow, State
from checkrein.state.database import Database
from checkrein.state.deciders import DECIDED_BY, EDITED_BY, keys_of
from checkrein.state.journal import Draft
from checkrein.state.moves import Cause
from checkrein.state.principal import Principal, tenant_key
from checkrein.state.records import Decided
from checkrein.state.threads import lock_thread
from checkrein.tools.declaration.contract import Contract


@dataclass(frozen=True)
class Ruling:
    """A decision that has been checked, and is ready to be stored."""

    row: CallRow
    status: State
    cause: Cause
    changes: dict[str, Any]
    record: Draft
    context: CallContext
    vote: list[str] | None  # the key and name of a second person who approves


@dataclass(frozen=True)
class DecisionTerms:
    """The roles that may decide an action, and whether this guard could run it once approved."""

    approvers: Sequence[str]
    can_run: bool


def terms_of(config: GuardConfig, action: Action) -> DecisionTerms:
    """Return what `check_decision` would go by. It reads nothing from the storage."""
    for tool in action.via:
        if not (sub_agent := config.toolbox.sub_agents.get(tool)):
            return DecisionTerms(action.approvers, False)
        config = sub_agent.under(config)
    contract = config.toolbox.contracts.get(action.tool)
    can_run = contract is not None and _may_run(config, contract.effect)
    return DecisionTerms(_approvers(contract, action.approvers), can_run)


def _approvers(contract: Contract | None, stored: Sequence[str]) -> Sequence[str]:
    """Today's roles hold. But an action that was put to a second person always needs one."""
    return sorted(contract.approvers) if contract and contract.approvers else stored


def _may_run(config: GuardConfig, effect: str) -> bool:
    return effect != "write" or config.writes not in ("off", "shadow")


def match_decisions(rows: Sequence[CallRow], given: Decisions) -> list[tuple[CallRow, Decision]]:
    """Pair each decision with its pending action. One bad decision refuses them all."""
    by_id, pairs = {row.id: row for row in rows}, []
    for decision in given.decisions:
        row = by_id.pop(decision.action_id, None)
        if row and (row.overdue or row.status == "expired"):
            raise has_expired(row)
        if not row or row.status != "pending":
            others = [each.id for each in rows if each.status == "pending"]
            raise not_awaiting(decision.action_id, row, others)
        if decision.revision not in (None, row.revision or 0):
            raise UsageError(
                f"Action {row.id} has changed since it was shown, so nothing was changed. "
                "Look at it again."
            )
        pairs.append((row, decision))
    return pairs


def not_awaiting(action: str, row: CallRow | None, others: Sequence[str] = ()) -> UsageError:
    by = DECIDED_BY.format(row.approver) if row and row.approver else "."
    now = f" It is {status_of(row)}{by}" if row else ""
    if not others:
        return UsageError(
            f"Action {action[:64]!r} awaits no decision, so nothing was changed.{now}"
        )
    return UsageError(
        f"Action {action[:64]!r} is not awaiting a decision, or is decided twice, "
        f"so nothing was changed.{now} Pending: {', '.join(others)}."
    )


def is_decisive(row: CallRow, decision: Decision) -> bool:
    """Return whether this decision ends the action's wait, as far as its row tells."""
    if decision.type == "reject" or not row.approvers:
        return True
    return decision.type == "approve" and len(row.votes) + 1 >= (row.quorum or 1)


async def check_decision(
    root: CallContext, row: CallRow, decision: Decision, name: str | None, *, detached: bool = False
) -> Ruling:
    """Check one decision, and store nothing. `root` is the context of the action's root task."""
    assert row.verdict
    context = await root.store.run(context_of, root, row) if row.via else root
    contract = context.contracts.get(row.tool) if context else None
    approver, verdict = root.request.approver, load_verdict(row.verdict)
    name, rejects = approver.id if approver else name, decision.type == "reject"
    roles = _approvers(contract, row.approvers)
    is_requester = approver and approver.key == row.principal.key and not row.ordered_by
    withdraws = bool(rejects and roles and is_requester)
    if not withdraws and (problem := approver_problem(roles, row.principal, approver)):
        raise NotApprover(
            f"Action {row.id} needs a second person with the role {' or '.join(sorted(roles))}, "
            f"so nothing was changed. {problem}."
        )
    if not rejects:
        context, contract = _able_to_run(row, context, contract)
        check_deps(root.store.task, root.request)
        if decision.type == "edit":
            if changed := await _edited(verdict, row, decision.edited_action, contract, context):
                verdict = changed
            else:  # a form sends its values back even if nobody has touched them
                decision = decision.model_copy(update={"type": "approve", "edited_action": None})
    status: State = "withdrawn" if withdraws else "rejected" if rejects else "approved"
    if roles and approver and decision.type == "edit":  # nobody approves values of their own
        status, why = "pending", EDITED_BY.format(name)
        reasons = [contract.label, why] if contract and contract.label else [why]
        verdict = awaiting(verdict, explained(reasons, verdict.shown))
        changes: dict[str, Any] = {"reason": verdict.reason, "votes": ()}
        changes |= {"editors": [*row.editors, approver.key], "revision": (row.revision or 0) + 1}
    else:
        verdict, changes = _decided(verdict, decision, name, withdraws)
        changes["approved_as"] = approver and [approver.key, sorted(approver.roles)]
    if decision.type == "edit" and row.first_args is None:
        changes["first_args"] = row.args
    changes |= {"verdict": dump(verdict), "args": verdict.shown, "approvers": roles}
    changes |= {"fingerprint": verdict.fingerprint or "", "once": dump(verdict).get("once")}
    said = decision.model_dump(mode="json", exclude={"revision"})
    entry = Decided(row.own_step, said, name, approver, detached, withdraws)

    def redacted() -> tuple[Draft, Cause]:
        root.store.redact.learn([row.args, verdict.shown])  # the reason may quote them
        record, edited = root.store.draft(entry), decision.type == "edit"
        what = f"It was edited{' and approved' * (not roles)}." if edited else f"It was {status}."
        said = f"{what} {(record.data or {}).get('reason', '')}".strip()
        return record, Cause(said, name, root.store.redact(verdict.shown) if edited else None)

    record, cause = await root.store.run(redacted)
    vote = [approver.key, approver.id] if roles and approver and status == "approved" else None
    return Ruling(row, status, cause, changes, record, context or root, vote)


def _able_to_run(
    row: CallRow, context: CallContext | None, contract: Contract | None
) -> tuple[CallContext, Contract]:
    if not (context and contract):
        raise UsageError(
            f"This agent has no tool {row.tool}, so nothing was changed. "
            "Decide with the agent that paused, or reject the action."
        )
    if not _may_run(context.config, row.effect):
        raise UsageError(
            "This agent's writes are off or shadowed, so nothing was changed. "
            "Decide with one that may write, or reject the action."
        )
    return context, contract


def _decided(
    asked: Verdict, decision: Decision, name: str | None, withdraws: bool
) -> tuple[Verdict, dict[str, Any]]:
    """Return the verdict after a decision that ends the wait, and what else its row gets."""
    intent = asked.intent and replace(asked.intent, approver=name)
    ready = Ready(
        **judged_fields(asked, intent=intent, gates=asked.gates | {"approve": decision.type})
    )
    if decision.type != "reject":
        return ready, {"approver": name, "remark": decision.message or None}
    who = "The user withdrew this." if withdraws else "A person rejected this."
    error = ToolError("rejected", f"{who} {decision.message or ''}".strip())
    why = {"reason": decision.message or None, "error": [error.code, error.message]}
    return refused(ready, error), {"approver": name, **why}


def approver_problem(
    roles: Collection[str], requester: Principal, approver: Principal | None
) -> str | None:
    """Return why this person may not decide an action that needs one of `roles`, or None."""
    if not roles:
        return None
    if approver is None:
        return "Pass approver=Principal(...)"
    if approver.key == requester.key:
        return "The requester cannot decide it"
    if tenant_key(approver.tenant) != tenant_key(requester.tenant):
        return "The approver is of another tenant"
    return (
        None if any(role in roles for role in approver.roles) else "The approver has no such role"
    )


async def _edited(
    asked: Verdict, row: CallRow, edit: Edit | None, contract: Contract, context: CallContext
) -> Verdict | None:
    """Return the verdict with an edit's arguments, or None if they are those that it has.

    Raise `UsageError` if they are refused.
    """
    if edit is None or edit.name not in (None, contract.name):
        raise UsageError(f"An edit gives new arguments for {contract.name}, and no other tool.")
    if is_same(edit.args, row.args):
        return None
    if contract.is_undo:
        raise UsageError("An undo cannot be edited, so nothing was changed. Approve or reject it.")
    store = context.store
    try:
        args = await args_for_edit(edit.args, asked.values or asked.call.args, contract, context)
        values = await validate_and_check(contract, args, context)
        if is_same(values.shown, row.args) and values.fingerprint == row.fingerprint:
            return None  # they were only written in another way
        needs = await needs_of(contract, values, context)
        facts = await store.run(read_facts, store.database, needs, row.id)
        facts = asked.facts | context.config.backend.facts(asked.call, facts)
        check_limits(contract, needs, facts)
    except (ToolError, Stopped) as error:
        raise UsageError(f"The edit is refused, so nothing was changed: {error}") from None
    new = replace(row, args=values.shown, fingerprint=values.fingerprint)
    same = find_duplicate(Proposal(row=new), await store.run(calls.alike, store.database, new))
    if same and same.in_doubt:
        raise UsageError(f"The edit would repeat action {same.id}, whose outcome is unknown.")
    return replace(
        asked,
        call=replace(asked.call, args=args, ticket=row.id),
        fingerprint=values.fingerprint,
        values=values.args,
        origins=[],
        notes=asked.notes | {"edited_by_a_person": edit.args},
        facts=facts,
        intent=asked.intent
        and replace(asked.intent, shown=values.shown, contract=contract.hash, once=needs.once),
    )


async def take_answer(context: CallContext, rows: Sequence[CallRow], given: Decisions) -> None:
    """Store the decisions that answer a graph's interrupt, and reopen its task, as one event."""
    store, rulings = context.store, []
    for row, decision in match_decisions(rows, given):
        root = context
        if row.task != store.id:  # the reply has asked again for the action of an earlier task
            task = await store.run(stored_task, context.config, row.task)
            root = await store.run(
                open_context, context.config, context.request, context.handle, task
            )
        rulings.append(await check_decision(root, row, decision, given.approver))

    # Only its own user undoes a Stop. The decided calls run all the same.
    if stays_stopped := store.task.stop == Stop.cancelled and not context.request.is_own_decision:
        context.handle.stop()

    def keep() -> None:
        with store.event(durable=True):
            if not stays_stopped:
                tasks.reopen(store.database, store.id)
            store_rulings(rulings)

    await store.run(keep)
    await notify_of_edits(rulings)


def store_rulings(rulings: Sequence[Ruling]) -> None:
    """Store decisions in the open transaction. If another was quicker with one, none is stored."""
    for each in rulings:
        config = each.context.config
        row = calls.get(config.database, each.row.id)
        if not row or row.overdue or (row.status, row.verdict) != ("pending", each.row.verdict):
            raise not_awaiting(each.row.id, row)
        each = _counted(each, row, each.vote) if each.vote else each
        stays = {"stays": True} if each.status == "pending" else {}
        record = replace(each.record, data=(each.record.data or {}) | stays)
        journal.append(config.database, row.own_task, record, config.listener)
        moves.move(config.database, row, each.status, each.cause, decision=True, **each.changes)
        if each.status == "withdrawn":
            _withdraw_rest(config.database, row)


def _counted(ruling: Ruling, row: CallRow, vote: list[str]) -> Ruling:
    """Add a vote to those that `row` has now. Until there are enough, the action stays pending."""
    own = keys_of(row.id, vote[0])
    if any(key in own for key in row.editors):
        what = "ordered" if row.undoes else "edited"
        raise NotApprover(
            f"This approver has {what} action {row.id}, so nothing was changed. "
            "Another person must approve it."
        )
    if any(key in own for key, _ in row.votes):
        raise UsageError(
            f"This approver has already approved action {row.id}, so nothing was changed. "
            "It needs another person."
        )
    votes, quorum = [*row.votes, vote], row.quorum or 1
    if len(votes) >= quorum:
        return replace(ruling, changes=ruling.changes | {"votes": votes})
    cause = replace(ruling.cause, what=f"{ruling.cause.what} That is {len(votes)} of {quorum}.")
    kept = {"votes": votes, "reason": row.reason, "approvers": ruling.changes["approvers"]}
    return replace(ruling, status="pending", cause=cause, changes=kept)


async def notify_of_edits(rulings: Sequence[Ruling]) -> None:
    """Tell the approvers of each action that an edit has sent back to them."""
    for each in rulings:
        if each.status == "pending":
            await notify(each.context, replace(each.row, **each.changes))


def withdraw(config: GuardConfig, asked: CallRow, reason: str) -> None:
    """Store that the user who asked for an action takes it back. It may have been approved."""
    database, user, redact = config.database, asked.principal, config.redactor()
    redact.learn(asked.args)  # the reason may quote them
    decision = Decision(type="reject", action_id=asked.id, message=reason or None)
    entry = Decided(asked.own_step, decision.model_dump(mode="json"), user.id, user, True, True)
    record = Draft(entry.step, entry.kind, data := entry.data(redact), entry.raw())
    with database.transaction(durable=True):
        lock_thread(database, asked.thread)
        [row] = calls.get_many(database, [asked.id])
        if row.overdue or row.status not in ("pending", "approved"):
            raise UsageError(
                f"Action {row.id} is {status_of(row)}, so nothing was changed. "
                "Only one that is pending or approved can be withdrawn."
            )
        journal.append(database, row.own_task, record, config.listener)
        cause = Cause(f"It was withdrawn. {data.get('reason', '')}".strip(), user.id)
        error = ["rejected", f"The user withdrew this. {reason}".strip()]
        why = reason or error[1]
        moves.move(database, row, "withdrawn", cause, decision=True, reason=why, error=error)
        _withdraw_rest(database, row)


def _withdraw_rest(database: Database, withdrawn: CallRow) -> None:
    """Withdraw the writes that only waited for this one, so that no half of its reply runs."""
    rest = [r for r in calls.open_in(database, withdrawn.thread) if r.reply == withdrawn.reply]
    if not any(row.asked for row in rest):
        why = "The user withdrew the action for which this was waiting."
        for row in rest:
            if row.status == "approved":
                moves.refuse(database, row, "withdrawn", Cause(why), why)
