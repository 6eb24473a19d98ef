"""Asks a person about calls, checks their decisions, and stores them.

A decision changes the call's row at once, whatever its conversation is doing. No call of a reply
runs until all of that reply's actions are decided.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from checkrein.errors import NotApprover, ToolError, UsageError
from checkrein.guard.config import GuardConfig
from checkrein.guard.context import CallContext, check_deps, context_of, open_context, stored_task
from checkrein.guard.decisions import Decision, Decisions, Edit
from checkrein.guard.duplicates import Proposal, find_duplicate
from checkrein.guard.edits import meant
from checkrein.guard.held import Held
from checkrein.guard.hooks import admit, call_hook
from checkrein.guard.verdicts import (
    Awaiting,
    Ready,
    Verdict,
    as_stored,
    dump,
    findings,
    load_verdict,
    refused,
)
from checkrein.guard.waiting import has_expired
from checkrein.state import calls, journal, tasks
from checkrein.state.actions import as_action, status_of
from checkrein.state.budget import Stop, Stopped
from checkrein.state.calls import CallRow, Cause, State
from checkrein.state.database import Database
from checkrein.state.journal import Draft
from checkrein.state.principal import Principal, tenant_key
from checkrein.state.records import Decided, Ended, Ending
from checkrein.state.schema import Update
from checkrein.state.threads import lock_thread
from checkrein.tools.declaration.contract import Contract

_NOTICE_SECONDS = 10.0

# Asking


@dataclass(frozen=True)
class Standing:
    """How the calls of one reply stand now."""

    verdicts: list[Verdict]
    rows: list[CallRow]  # their own, those that they duplicate, and those of their sub-agents
    pending: list[
        dict[str, Any]
    ]  # the `id`, `tool`, `args` and `reason` of each that needs a person


def standing(context: CallContext, verdicts: Sequence[Verdict], step: int) -> Standing:
    """Bring verdicts up to date with the table of calls. It uses the database."""
    store, depth = context.store, len(context.above)
    tickets = [each.ticket(store.id) for each in verdicts]

    def read() -> list[CallRow]:
        found = calls.of_step(store.database, context.root.id, context.root_step(step))
        rows = [r for r in found if (r.via[depth][1] if r.via[depth:] else r.id) in tickets]
        others = {v.intent.action for v in verdicts if v.intent} - {row.id for row in rows}
        return rows + calls.named(store.database, sorted(others))

    rows = read()
    if any(row.overdue for row in rows):
        with store.event():
            rows = calls.expire(store.database, read())
    by_id = {row.id: row for row in rows}
    now = [updated(each, by_id.get(name)) for each, name in zip(verdicts, tickets, strict=True)]
    pending: list[dict[str, Any]] = [
        {"id": name, "tool": each.call.tool, "args": each.shown, "reason": each.reason}
        for each, name in zip(now, tickets, strict=True)
        if isinstance(each, Awaiting)
    ]
    own = {action["id"] for action in pending}
    pending += [
        {"id": r.id, "tool": r.tool, "args": r.args, "reason": r.reason, "delegated": True}
        for r in rows
        if r.status == "pending" and r.id not in own
    ]
    return Standing(now, rows, pending)


def updated(verdict: Verdict, row: CallRow | None) -> Verdict:
    """Return a verdict as its call's row has it. A duplicate has no row of its own."""
    is_duplicate = verdict.intent and verdict.intent.repeat
    return as_stored(verdict.call, row) if row and row.verdict and not is_duplicate else verdict


async def pause(
    context: CallContext,
    held: Held,
    pending: Sequence[dict[str, Any]],
    update: Update | None = None,
) -> str:
    """Put a reply's actions into the inbox and stop its task, as one event. Return the detail.

    The reply's other writes are stored as approved, so that they are not made a second time, or
    lost, while they wait with it.
    """
    store = context.store
    context.config.warn_of_pause()
    counted = "1 action needs" if len(pending) == 1 else f"{len(pending)} actions need"
    ending = Ending(f"{counted} a person's decision.", pending=pending)
    update = update and update | {"stop": Stop.awaiting_approval.value, "detail": ending.detail}
    stored = [
        each
        for each in held.verdicts
        if isinstance(each, Awaiting)
        or (isinstance(each, Ready) and each.intent and not each.intent.repeat)
    ]

    def stop() -> list[CallRow]:
        draft = store.draft(Ended(held.step, Stop.awaiting_approval, ending, update=update))
        rows = [context.new_row(each, held.step) for each in stored]
        masked = [store.redact(row.args) for row in rows]
        with store.event(durable=True):
            known = {row.id for row in calls.named(store.database, [row.id for row in rows])}
            new = [
                _store_unrun(context, row, each, args)
                for row, each, args in zip(rows, stored, masked, strict=True)
                if row.id not in known
            ]
            store.append(held.draft())
            store.append_stop(draft, Stop.awaiting_approval, ending)
        return new

    context.validated.clear()  # what runs after a pause is checked again
    for row in await store.run(stop):
        await _notify(context, row)
    return str(ending.detail)


async def ask_again(context: CallContext, row: CallRow, verdict: Awaiting, why: str) -> CallRow:
    """Send a write to the inbox when it is about to run, because its tool or policy has changed."""
    store = context.store

    def send() -> CallRow:
        args = store.redact(verdict.shown)
        with store.event(durable=True):
            if (now := calls.get(store.database, row.id)) and not now.is_unchanged(row):
                return now
            shown = replace(row, args=verdict.shown, fingerprint=verdict.fingerprint or "")
            return _store_unrun(context, replace(shown, verdict=dump(verdict)), verdict, args, why)

    await _notify(context, sent := await store.run(send))
    return sent


def _store_unrun(
    context: CallContext, row: CallRow, verdict: Verdict, args: Any, why: str = ""
) -> CallRow:
    database, contract = context.store.database, context.contracts.get(row.tool)
    if not isinstance(verdict, Awaiting):
        cause = Cause("It needs no approval, and waits for the rest of its reply.", args=args)
        return calls.move(database, row, "approved", cause)
    return calls.move(
        database,
        row,
        "pending",
        Cause(why or "It needs a person's decision.", args=args),
        expires_in=contract.expires_in if contract else None,
        asked=True,
        reason=verdict.reason,
        approvers=sorted(contract.approvers) if contract else (),
        approver=None,
        approved_as=None,
        remark=None,
    )


async def _notify(context: CallContext, row: CallRow) -> None:
    for hook in context.config.on_pending if row.status == "pending" else ():
        try:
            await call_hook(hook, as_action(row), context=context, timeout=_NOTICE_SECONDS)
        except Exception as error:  # the action is in the inbox all the same
            await context.report("on_pending", error)


# Deciding


@dataclass(frozen=True)
class Ruling:
    """A decision that has been checked, and is ready to be stored."""

    row: CallRow
    status: State
    cause: Cause
    changes: dict[str, Any]
    record: Draft
    context: CallContext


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
        pairs.append((row, decision))
    return pairs


def not_awaiting(action: str, row: CallRow | None, others: Sequence[str] = ()) -> UsageError:
    by = f", and was decided by {row.approver}" if row and row.approver else ""
    now = f" It is {status_of(row)}{by}." if row else ""
    if not others:
        return UsageError(
            f"Action {action[:64]!r} awaits no decision, so nothing was changed.{now}"
        )
    return UsageError(
        f"Action {action[:64]!r} is not awaiting a decision, or is decided twice, "
        f"so nothing was changed.{now} Pending: {', '.join(others)}."
    )


async def check_decision(
    root: CallContext, row: CallRow, decision: Decision, name: str | None, *, detached: bool = False
) -> Ruling:
    """Check one decision, and store nothing. `root` is the context of the action's root task."""
    assert row.verdict
    context = await root.store.run(context_of, root, row) if row.via else root
    contract = context.contracts.get(row.tool) if context else None
    approver, verdict = root.request.approver, load_verdict(row.verdict)
    name, rejects = approver.id if approver else name, decision.type == "reject"
    roles = (contract and contract.approvers) or row.approvers
    withdraws = bool(rejects and roles and approver and approver.key == row.principal.key)
    if not withdraws and (problem := approver_problem(roles, row.principal, approver)):
        raise NotApprover(
            f"Action {row.id} needs a second person with the role {' or '.join(sorted(roles))}, "
            f"so nothing was changed. {problem}."
        )
    if not rejects:
        if not (context and contract):
            raise UsageError(
                f"This agent has no tool {row.tool}, so nothing was changed. "
                "Decide with the agent that paused, or reject the action."
            )
        if row.effect == "write" and context.config.writes == "off":
            raise UsageError(
                "This agent's writes are off, so nothing was changed. "
                "Decide with one that may write, or reject the action."
            )
        check_deps(root.store.task, root.request)
        if decision.type == "edit":
            verdict = await _edited(verdict, row, decision.edited_action, contract, context)
    intent = verdict.intent and replace(verdict.intent, approver=name)
    verdict = Ready(
        **findings(verdict, intent=intent, gates=verdict.gates | {"approve": decision.type})
    )
    changes: dict[str, Any] = {
        "approver": name,
        "reason" if rejects else "remark": decision.message or None,
    }
    status: State = "withdrawn" if withdraws else "rejected" if rejects else "approved"
    if rejects:
        who = "The user withdrew this." if withdraws else "A person rejected this."
        error = ToolError("rejected", f"{who} {decision.message or ''}".strip())
        verdict, changes["error"] = refused(verdict, error), [error.code, error.message]
    changes |= {"verdict": dump(verdict), "args": verdict.shown}
    changes |= {"fingerprint": verdict.fingerprint or ""}
    changes |= {"approved_as": approver and [approver.key, sorted(approver.roles)]}
    entry = Decided(
        row.own_step, decision.model_dump(mode="json"), name, approver, detached, withdraws
    )

    def redacted() -> tuple[Draft, Cause]:
        root.store.redact.learn([row.args, verdict.shown])  # the reason may quote them
        record, edited = root.store.draft(entry), decision.type == "edit"
        what = "It was edited and approved." if edited else f"It was {status}."
        said = f"{what} {(record.data or {}).get('reason', '')}".strip()
        return record, Cause(said, name, root.store.redact(verdict.shown) if edited else None)

    record, cause = await root.store.run(redacted)
    return Ruling(row, status, cause, changes, record, root)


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
) -> Verdict:
    if edit is None or edit.name not in (None, contract.name):
        raise UsageError(f"An edit gives new arguments for {contract.name}, and no other tool.")
    store = context.store
    try:
        args = await meant(edit.args, asked.values or asked.call.args, contract, context)
        values = await admit(contract, args, context)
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
        intent=asked.intent and replace(asked.intent, shown=values.shown, contract=contract.hash),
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


def store_rulings(rulings: Sequence[Ruling]) -> None:
    """Store decisions in the open transaction. If another was quicker with one, none is stored."""
    for each in rulings:
        config = each.context.config
        row = calls.get(config.database, each.row.id)
        if not row or row.overdue or (row.status, row.verdict) != ("pending", each.row.verdict):
            raise not_awaiting(each.row.id, row)
        journal.append(config.database, row.own_task, each.record, config.listener)
        calls.move(config.database, row, each.status, each.cause, decision=True, **each.changes)
        if each.status == "withdrawn":
            _withdraw_rest(config.database, row)


def withdraw(config: GuardConfig, asked: CallRow, reason: str) -> None:
    """Store that the user who asked for an action takes it back. It may have been approved."""
    database, user, redact = config.database, asked.principal, config.redactor()
    redact.learn(asked.args)  # the reason may quote them
    decision = Decision(type="reject", action_id=asked.id, message=reason or None)
    entry = Decided(asked.own_step, decision.model_dump(mode="json"), user.id, user, True, True)
    record = Draft(entry.step, entry.kind, data := entry.data(redact), entry.raw())
    with database.transaction(durable=True):
        lock_thread(database, asked.thread)
        [row] = calls.named(database, [asked.id])
        if row.overdue or row.status not in ("pending", "approved"):
            raise UsageError(
                f"Action {row.id} is {status_of(row)}, so nothing was changed. "
                "Only one that is pending or approved can be withdrawn."
            )
        journal.append(database, row.own_task, record, config.listener)
        cause = Cause(f"It was withdrawn. {data.get('reason', '')}".strip(), user.id)
        error = ["rejected", f"The user withdrew this. {reason}".strip()]
        why = reason or error[1]
        calls.move(database, row, "withdrawn", cause, decision=True, reason=why, error=error)
        _withdraw_rest(database, row)


def _withdraw_rest(database: Database, withdrawn: CallRow) -> None:
    """Withdraw the writes that only waited for this one, so that no half of its reply runs."""
    rest = [r for r in calls.open_in(database, withdrawn.thread) if r.reply == withdrawn.reply]
    if not any(row.asked for row in rest):
        why = "The user withdrew the action for which this was waiting."
        for row in rest:
            if row.status == "approved":
                calls.refuse(database, row, "withdrawn", Cause(why), why)
