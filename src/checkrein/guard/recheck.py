"""Looks again at what a write's verdict rested on, just before the write runs.

Time may have passed: a pause, a crash, a deployment, or an earlier write of the same reply. A write
that is no longer allowed is refused. One that only needs a new look goes to the inbox.
"""

from dataclasses import replace

from checkrein.errors import ToolError
from checkrein.guard.approval import ask_again
from checkrein.guard.context import CallContext, Job
from checkrein.guard.gates import explained, nobody_there, why_ask
from checkrein.guard.hooks import authorise, check_rule, validate
from checkrein.guard.rulings import approver_problem
from checkrein.guard.verdicts import Verdict, awaiting
from checkrein.guard.writes import NeedsApproval, Overtaken
from checkrein.state.calls import CallRow
from checkrein.state.principal import Principal
from checkrein.tools.declaration.contract import Contract


async def as_begun(job: Job, row: CallRow) -> Job:
    """Give the job the defaults of the first try, since one key has one set of values."""
    defaults = {
        name: value
        for name, value in row.args.items()
        if name not in job.call.args and job.values.shown.get(name) != value
    }
    if not defaults:
        return job
    values = await validate(job.contract, job.values.args | defaults, job.context)
    return replace(job, values=values)


async def check_again(job: Job, row: CallRow, *, resumed: bool, after_write: bool) -> None:
    """Refuse a write whose verdict no longer holds, or send it to the inbox."""
    context, contract, intent = job.context, job.contract, job.verdict.intent
    assert intent
    writes = context.config.writes
    if writes == "off":
        raise ToolError("forbidden", "Writes are off.")
    if row.in_doubt or writes == "shadow":
        return
    if not row.asked and not row.claims and intent.mode not in (None, writes):
        raise ToolError("rejected", "The write mode has changed since. Request it again.")
    shared = context.writing is not None and not row.claims  # others write meanwhile
    if shared or resumed:
        await check_rule(contract, job.values, context)
    reason = _what_changed(job, row)
    why = reason or "By the time that it was to run, it needed approval."
    if not (reason or row.asked) and (resumed or shared or after_write):
        reason = await why_ask(contract, job.values, context)
    if reason:
        await authorise(contract, job.values, context)  # nobody is asked about what is refused
        now = replace(intent, shown=job.values.shown, contract=contract.hash, repeat=False)
        verdict = replace(job.verdict, intent=now, fingerprint=job.values.fingerprint)
        asked = awaiting(
            verdict, explained([reason], job.values.shown) if reason == why else reason
        )
        raise Overtaken(await ask_again(context, row, asked, why))


async def send_to_inbox(job: Job, needed: NeedsApproval) -> CallRow:
    """Ask a person about a write that its claim has held back, or refuse it if nobody is there."""
    if job.context.config.unattended and "unseen" in needed.facts:
        raise nobody_there(needed.reason)
    verdict = replace(job.verdict, facts=job.verdict.facts | needed.facts)
    asked = awaiting(verdict, explained([needed.reason], job.values.shown))
    return await ask_again(job.context, needed.row, asked, "It needs a person's decision by now.")


async def return_unchecked(context: CallContext, row: CallRow, verdict: Verdict) -> CallRow:
    """Return an approved write to the inbox, so that a passing fault of a hook does not end it."""
    why = f"It was approved, but a check of {row.tool} failed with an error, so it has not run."
    return await ask_again(context, row, awaiting(verdict, why), why)


def _what_changed(job: Job, row: CallRow) -> str | None:
    """Return why a verdict or an approval does not cover the write as it would now run."""
    contract, intent = job.contract, job.verdict.intent
    assert intent
    was_judged = row.asked or contract.rule or contract.approval or contract.vouch
    shown = row.args if row.claims else intent.shown
    if (
        was_judged
        and intent.contract
        and (intent.contract, shown) != (contract.hash, job.values.shown)
    ):
        return (
            f"{contract.name} has changed since this was {'approved' if row.asked else 'checked'}."
        )
    if row.asked and contract.quorum > max(len(row.votes), 1):
        return f"{contract.name} now needs {contract.quorum} approvers."
    if row.asked and _needs_other_approver(contract, row):
        return f"{contract.name} now needs a second person with another role."
    return None


def _needs_other_approver(contract: Contract, row: CallRow) -> bool:
    """Return whether the tool's `approvers` have changed, and no longer cover who approved."""
    if sorted(contract.approvers) == [*row.approvers]:
        return False
    approver = Principal.of(*row.approved_as) if row.approved_as else None
    return bool(approver_problem(contract.approvers, row.principal, approver))
