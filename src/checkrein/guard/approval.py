"""Asks a person about calls. No call of a reply runs until all of its actions are decided."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from checkrein.guard.context import CallContext
from checkrein.guard.held import HeldReply
from checkrein.guard.hooks import call_hook
from checkrein.guard.verdicts import (
    Awaiting,
    Ready,
    Verdict,
    as_stored,
    dump,
)
from checkrein.state import calls, moves
from checkrein.state.actions import as_action
from checkrein.state.budget import Stop
from checkrein.state.calls import CallRow
from checkrein.state.moves import Cause
from checkrein.state.records import Ended, Ending
from checkrein.state.schema import Update

_NOTICE_SECONDS = 10.0


@dataclass(frozen=True)
class ReplyStatus:
    """The verdicts, rows and pending actions of one reply, as the table of calls now has them."""

    verdicts: list[Verdict]
    rows: list[CallRow]  # their own, those that they duplicate, and those of their sub-agents
    pending: list[dict[str, Any]]  # the `id`, `tool`, `args` and `reason` of each that is asked

    @property
    def revisions(self) -> dict[str, int]:
        return {row.id: row.revision or 0 for row in self.rows}


def read_status(context: CallContext, verdicts: Sequence[Verdict], step: int) -> ReplyStatus:
    """Bring verdicts up to date with the table of calls. It uses the database."""
    store, depth = context.store, len(context.above)
    tickets = [each.ticket(store.id) for each in verdicts]

    def read() -> list[CallRow]:
        found = calls.of_step(store.database, context.root.id, context.root_step(step))
        rows = [r for r in found if (r.via[depth][1] if r.via[depth:] else r.id) in tickets]
        others = {v.intent.action for v in verdicts if v.intent} - {row.id for row in rows}
        return rows + calls.get_many(store.database, sorted(others))

    rows = read()
    if any(row.overdue for row in rows):
        with store.event():
            rows = moves.expire(store.database, read())
    by_id = {row.id: row for row in rows}
    now = [updated(each, by_id.get(name)) for each, name in zip(verdicts, tickets, strict=True)]
    pending: list[dict[str, Any]] = [
        {"id": name, "tool": each.call.tool, "args": each.shown, "reason": _reason(context, each)}
        for each, name in zip(now, tickets, strict=True)
        if isinstance(each, Awaiting)
    ]
    own = {action["id"] for action in pending}
    pending += [
        {"id": r.id, "tool": r.tool, "args": r.args, "reason": r.reason, "delegated": True}
        for r in rows
        if r.status == "pending" and r.id not in own
    ]
    return ReplyStatus(now, rows, pending)


def _reason(context: CallContext, verdict: Awaiting) -> str:
    """Return why a person is asked, and whose tool it is if its name does not say."""
    label = contract.label if (contract := context.contracts.get(verdict.call.tool)) else ""
    return verdict.reason if verdict.reason.startswith(label) else f"{label} {verdict.reason}"


def updated(verdict: Verdict, row: CallRow | None) -> Verdict:
    """Return a verdict as its call's row has it. A duplicate has no row of its own."""
    if row and row.verdict and not verdict.is_duplicate:
        return as_stored(verdict.call, row)
    return verdict


async def pause(
    context: CallContext,
    held: HeldReply,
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
            known = {row.id for row in calls.get_many(store.database, [row.id for row in rows])}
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
        await notify(context, row)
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

    await notify(context, sent := await store.run(send))
    return sent


def _store_unrun(
    context: CallContext, row: CallRow, verdict: Verdict, args: Any, why: str = ""
) -> CallRow:
    """Store a call as `pending` if it awaits a person, and otherwise as `approved`."""
    database, contract = context.store.database, context.contracts.get(row.tool)
    if not isinstance(verdict, Awaiting):
        cause = Cause("It needs no approval, and waits for the rest of its reply.", args=args)
        return moves.move(database, row, "approved", cause)
    return moves.move(
        database,
        row,
        "pending",
        Cause(why or "It needs a person's decision.", args=args),
        expires_in=contract.expires_in if contract else None,
        asked=True,
        reason=_reason(context, verdict),
        approvers=sorted(contract.approvers) if contract else (),
        quorum=contract.quorum if contract and contract.quorum > 1 else None,
        votes=(),
        revision=(row.revision or 0) + 1 if row.asked else None,
        approver=None,
        approved_as=None,
        remark=None,
    )


async def notify(context: CallContext, row: CallRow) -> None:
    """Call the `on_pending` hooks, if the action is pending."""
    for hook in context.config.on_pending if row.status == "pending" else ():
        try:
            await call_hook(hook, as_action(row), context=context, timeout=_NOTICE_SECONDS)
        except Exception as error:  # the action is in the inbox all the same
            await context.report("on_pending", error)
