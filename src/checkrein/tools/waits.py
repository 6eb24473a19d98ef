"""A call's wait, from its opening to what is heard of it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from checkrein.errors import IN_DOUBT, ToolError
from checkrein.runtime.digests import digest
from checkrein.state import ledger
from checkrein.state.attachments import with_references
from checkrein.state.budget import Stop, Stopped
from checkrein.state.database import Database
from checkrein.state.history import History, receipt
from checkrein.state.store import TaskStore
from checkrein.state.waits import OPEN, Wait, close_wait, find_waits, move_waits, open_wait
from checkrein.tools.checks import call_hook
from checkrein.tools.declaration.contract import Contract
from checkrein.tools.declaration.later import Interrupted, Later
from checkrein.tools.scope import Scope
from checkrein.tools.values import plain
from checkrein.tools.verdicts import Awaiting, Refused, Verdict, dump, findings, load_verdict

if TYPE_CHECKING:
    from checkrein.tools.toolbox import Toolbox

_NOTICE_SECONDS = 10.0


def waits_by_ticket(store: TaskStore, depth: int = 0) -> dict[str, Wait]:
    """For each call that has waited, so many sub-agents down: an open wait, or else the last."""
    waits = find_waits(store.database, "w.thread = ?", store.thread)
    found = {}
    for wait in sorted(waits, key=lambda wait: wait.status == "open"):
        own = load_verdict(wait.own).ticket("") if wait.own else wait.ticket
        for ticket in [*(ticket for _, ticket in wait.via), own][depth : depth + 1]:
            found[ticket] = wait
    return found


def waiting_twin(store: TaskStore, fingerprint: str, own: str) -> Wait | None:
    where = f"w.thread = ? AND w.fingerprint = ? AND w.id <> ? AND {OPEN}"
    return next(iter(find_waits(store.database, where, store.thread, fingerprint, own)), None)


async def await_decisions(
    verdicts: Sequence[Verdict], contracts: Mapping[str, Contract], scope: Scope
) -> None:
    store = scope.store
    for each in verdicts:
        if isinstance(each, Awaiting):
            contract = contracts.get(each.call.tool)
            approvers = sorted(contract.approvers) if contract else []
            wait = wait_of(each, scope, "approval", each.reason, bool(approvers))
            expires_in = contract.expires_in if contract else None
            opening = (replace(wait, approvers=approvers), store.place, expires_in)
            if await store.run(open_wait, store.database, *opening):
                await _notify(wait.id, scope)


async def _notify(action: str, scope: Scope) -> None:
    if (hook := scope.on_pending) is None:
        return
    store = scope.store
    wait, *_ = await store.run(find_waits, store.database, "w.id = ?", action)
    try:
        await call_hook(hook, wait.action, scope=scope, timeout=_NOTICE_SECONDS)
    except Exception as error:  # the action is in the inbox all the same
        await scope.report("on_pending", error)


def lapsed(verdicts: Sequence[Verdict], waits: Mapping[str, Wait]) -> list[Verdict]:
    """The verdicts, with each whose time for a decision has run out refused."""
    return [
        Refused(**findings(each, gates=each.gates | {"approve": "expired"}), error=loss(wait))
        if isinstance(each, Awaiting)
        and (wait := waits.get(each.action))
        and wait.status == "expired"
        else each
        for each in verdicts
    ]


async def await_result(verdict: Verdict, later: Later, answers: list[Any], scope: Scope) -> Stopped:
    store = scope.store
    wait = wait_of(verdict, scope, "result", plain(later.note), not later.question)
    if isinstance(later, Interrupted):  # each of a tool's questions has an id of its own
        wait = replace(wait, id=digest([wait.id, len(answers)]), answers=answers)
    await store.run(open_wait, store.database, wait, store.place, later.expires_in)
    return still_waiting(wait)


def wait_of(verdict: Verdict, scope: Scope, kind: Any, note: Any, lasting: bool) -> Wait:
    call, ticket, shown = verdict.call, verdict.ticket(scope.store.id), verdict.shown
    outermost = scope.above[0].verdict if scope.above else verdict
    return Wait(
        id=ticket,
        kind=kind,
        tool=call.tool,
        args=shown,
        note=note,
        thread_id=scope.store.thread,
        task_id=scope.root.id,
        principal=scope.principal,
        lasting=lasting,
        fingerprint=verdict.fingerprint or "",
        ticket=outermost.ticket(scope.root.id),
        verdict=dump(outermost),
        via=[[job.call.tool, job.ticket] for job in scope.above],
        own=dump(replace(verdict, call=replace(call, ticket=ticket))) if scope.above else None,
    )


def still_waiting(wait: Wait) -> Stopped:
    if wait.kind == "approval":
        detail = f"{wait.tool} has not been done. It awaits a person's decision."
        return Stopped(Stop.awaiting_approval, detail)
    return Stopped(Stop.awaiting_result, f"The result of {wait.tool} is not there yet.")


def loss(wait: Wait) -> ToolError:
    """What the model is told of a wait that has expired or was withdrawn."""
    if wait.status != "expired":
        what = "was run" if wait.kind == "approval" else "had its answer"
        return ToolError("rejected", f"A new message came before this call {what}.")
    if wait.kind == "approval":
        return ToolError("rejected", "Nobody decided in time, so this expired and was not done.")
    return ToolError("rejected", "No result came in time, so this call has expired.")


def lost_calls(waits: Mapping[str, Wait], history: History) -> list[dict[str, str]]:
    """Those that have expired or were withdrawn, and that the thread still takes to be waiting."""
    standing = {receipt(message)["waiting"] for message in history.waiting.values()}
    unanswered = {call for entry in history.entries for call in entry.open_calls}
    return [
        {"source": wait.verdict["source"], "tool": wait.tool, "fate": wait.status}
        for ticket, wait in waits.items()
        if wait.verdict
        and wait.status in ("expired", "withdrawn")
        and (ticket in standing or wait.verdict["id"] in unanswered)
    ]


def deliver(database: Database, wait: Wait, result: Any, toolbox: "Toolbox") -> None:
    """A write that returned `Later` has stood as `started`, and this is its outcome."""
    failed = isinstance(result, ToolError)
    contract = toolbox.reached(wait.via).get(wait.tool)
    plainly = wait.answers is not None  # an answer to an interrupt goes to its tool as it is
    data = None if failed else plain(result, () if plainly or not contract else contract.fields)
    data = data if plainly else with_references(database, wait.thread_id, data)
    if (action := ledger.get_action(database, wait.id)) and action.unsettled:
        failure: ledger.Status = "unknown" if failed and result.code in IN_DOUBT else "not_done"
        ledger.advance_epoch(database)
        ledger.conclude(database, action, failure if failed else "done", data)
    outcome = {"error": [result.code, result.message]} if failed else {"data": data}
    close_wait(database, wait.id, wait.kind, outcome)


def delivered(wait: Wait) -> Any:
    """Raises the `ToolError` that was delivered in place of a result."""
    assert wait.outcome
    if error := wait.outcome.get("error"):
        raise ToolError(*error)
    return wait.outcome["data"]


def take_up(store: TaskStore, tickets: Sequence[str], first: int) -> list[Verdict]:
    """Calls that an earlier task left waiting, as this task's. Their sources start at `first`."""
    waits, verdicts = waits_by_ticket(store), []
    for number, ticket in enumerate(tickets, first):
        if stored := waits[ticket].verdict:
            move_waits(store.database, store.thread, ticket, store.id)
            old = load_verdict(stored)
            name = digest([store.id, number])[:9]
            call = replace(old.call, id=name, source=f"S{number}", ticket=ticket)
            verdicts.append(replace(old, call=call))
    return verdicts
