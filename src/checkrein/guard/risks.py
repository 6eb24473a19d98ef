"""Reasons to ask a person that no tool has to declare.

Outside content may have planted a call, or the model may not know of a write that was made before.
"""

from collections.abc import Sequence
from dataclasses import replace

from checkrein.guard.context import CallContext, stored_task
from checkrein.guard.duplicates import (
    Proposal,
    are_parallel,
    find_forgotten,
    find_replacement,
    find_unseen,
    hidden_from_sub_agent,
    share_node,
    warning_of,
)
from checkrein.guard.hooks import ask_predicate
from checkrein.guard.origins import SENSITIVE, urls_in
from checkrein.guard.verdicts import Ready
from checkrein.state import calls, journal, moves, tasks
from checkrein.state.actions import status_of
from checkrein.state.calls import CallRow
from checkrein.state.history import History
from checkrein.state.records import Kind
from checkrein.tools.arguments import Values
from checkrein.tools.declaration.contract import Contract
from checkrein.tools.toolbox import Toolbox


def outside_source(history: History, toolbox: Toolbox) -> str | None:
    """Return the first tool through which these messages have got outside content."""
    declared = (tool for tool in history.read_from if tool in toolbox.outside)
    return next(iter(history.outside), None) or next(declared, None)


async def injection_risk(
    ready: Ready, contract: Contract, values: Values, context: CallContext, history: History
) -> tuple[Ready, str | None]:
    """Return the call with the origins of its values, and why it may have been planted."""
    store, origins, toolbox = context.store, context.origins, context.config.toolbox
    is_plain_read = contract.effect == "read" and not contract.targets
    has_urls = is_plain_read and bool(urls_in(values))
    # A sub-agent's own calls are judged, and the program's tools send nothing anywhere.
    stays_inside = contract.sub_agent or contract.name in toolbox.control
    if (
        stays_inside
        or contract.is_undo
        or (is_plain_read and not has_urls and not origins.sensitive)
    ):
        return ready, None
    if not (source := outside_source(history, toolbox)):
        marked = await store.run(store.read_outside)
        facts = context.config.backend.facts(ready.call, {"outside": marked} if marked else {})
        if not (source := facts.get("outside")):
            return ready, None
        ready = replace(ready, facts=ready.facts | {"outside": source})
    if has_urls:
        echoing = [name for name, each in context.contracts.items() if each.echoes]
        ready = replace(
            ready, origins=await store.run(origins.trace_urls, values, history, echoing)
        )
    doubts = []
    if contract.targets or is_plain_read:
        doubts = await store.run(origins.doubts, ready.origins, values, history)
        if contract.targets and not any(each["target"] for each in ready.origins):
            doubts.append("It fills none of its targets.")
        if not doubts:
            return ready, None
    if SENSITIVE not in doubts and await ask_predicate(
        contract.vouch, contract, values, context, safe=False
    ):
        return ready, None
    general = f"This thread has read outside content (through {source}), which may have planted"
    return ready, " ".join([f"{general} the request.", *doubts, *_advice(source, context)])


def _advice(source: str, context: CallContext) -> list[str]:
    root = context.above[0].context if context.above else context
    reader = root.config.toolbox.with_sub_agents.get(source)
    if not reader or reader.outside is not None:
        return []
    return [f"If outsiders cannot write what {source} returns, declare it with outside=False."]


def unknown_before(new: CallRow, alike: Sequence[CallRow], context: CallContext) -> str | None:
    """Return a warning if an earlier write may have done what `new` is to do. It uses the database.

    The branches of one fan-out are meant together, so a doubt in one holds up no other.
    """
    if context.root.task.host == "call":  # the program knows what it does
        return None
    for row in alike:
        is_doubt = row.tool == new.tool and status_of(row) == "unknown" and row.reply != new.reply
        if is_doubt and not (are_parallel(row, new) or _is_copy(row, context)):
            return f"It is not known whether an earlier {row.tool} took effect. This may repeat it."
    return None


def _is_copy(row: CallRow, context: CallContext) -> bool:
    other = context.root.task.sent and tasks.get(context.store.database, row.task)
    return bool(other and other.is_copy_of(context.root.task))


def _companions(new: CallRow, begun: Sequence[CallRow], context: CallContext) -> list[str]:
    """Return the tasks that the same try of a node has sent, or that are copies of this one."""
    own = context.root.task
    return [
        row.task
        for row in begun
        if (share_node(row, new) and stored_task(context.config, row.task).attempt == own.attempt)
        or _is_copy(row, context)
    ]


def replaced_since(old: CallRow, contract: Contract, context: CallContext) -> str | None:
    """Return a warning if a write was made anew while `old` was held up. It uses the database."""
    if old.status not in calls.RUNNABLE or context.root.task.host == "call":
        return None
    database = context.store.database
    begun = calls.get_many(database, calls.begun_lately(database, old))
    # One of these records is the first of a reply.
    kinds: Sequence[Kind] = ("model", "host") if begun else ()
    records = (r for k in kinds for r in journal.of_kind(database, old.own_task, k, old.own_step))
    replied = min((each.number for each in records), default=old.queued or old.started or 0)
    proposal = Proposal(row=old, companions=_companions(old, begun, context))
    if not (row := find_replacement(proposal, replied, begun, contract.targets)):
        return None
    return _may_repeat(f"While this was held up, {row.tool} was called again in this thread", row)


def approved_too_early(row: CallRow, context: CallContext) -> str | None:
    """Return a new warning if the write that `row`'s approver was warned of had not yet ended.

    They could not see what would become of it. This runs in the transaction of the claim.
    """
    database, warning = context.store.database, warning_of(row)
    if row.status != "approved" or not warning:
        return None
    named = [name for name in calls.begun_lately(database, row) if name in warning]
    for other in (moves.note_crash(database, each) for each in calls.get_many(database, named)):
        has_ended_since = f"{other.id}, started" in warning and status_of(other) != "started"
        if other.status == "started" or has_ended_since:
            return _may_repeat(f"An earlier {other.tool} was under way when you were asked", other)
    return None


def _may_repeat(what: str, row: CallRow) -> str:
    return f"{what} (action {row.id}, {status_of(row)}). This may repeat it."


def unseen_before(new: CallRow, contract: Contract, context: CallContext) -> str | None:
    """Return a warning if the model cannot see an earlier write. It uses the database."""
    if row := _lost_by_host(new, contract, context) or _forgotten(new, contract, context):
        what = f"The model cannot see that {row.tool} was called before in this thread"
        return _may_repeat(what, row)
    return None


def _forgotten(new: CallRow, contract: Contract, context: CallContext) -> CallRow | None:
    if not (dropped := {*context.dropped_actions()}) and not context.above:
        return None
    database = context.store.database
    begun = calls.get_many(database, calls.begun_lately(database, new))
    proposal = Proposal(row=new, repeatable=contract.repeatable)
    if context.above:
        can_ask = not context.config.unattended
        dropped |= hidden_from_sub_agent(proposal, begun, contract.targets, can_ask)
    return find_forgotten(proposal, begun, dropped, contract.targets)


def _lost_by_host(new: CallRow, contract: Contract, context: CallContext) -> CallRow | None:
    if not (view := context.view) or not new.occasion:
        return None
    history, database = view.history(), context.store.database
    begun = calls.begun_lately(database, new)
    if history.actions.issuperset(begun) and not history.unheard:
        return None  # the usual case, in which no row needs to be read

    def is_shown(row: CallRow) -> bool:
        if row.status == "done" and row.id in history.unheard.values():
            return row.id in view.repeated  # or else its result still says that nobody knows
        if row.via:
            return any((key, row.call_id) in history.results for key in (row.task, row.via[0][0]))
        is_known = row.id in history.actions or row.id in view.repeated
        return is_known or (row.tool, row.call_id) in history.results

    rows = calls.get_many(database, begun)
    along = _companions(new, rows, context)
    proposal = Proposal(row=new, repeatable=contract.repeatable, companions=along)
    return find_unseen(proposal, rows, is_shown, contract.targets)
