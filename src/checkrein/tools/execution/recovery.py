"""Results for calls whose run was cut off. Each says what really happened, where that is known."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from langchain_core.messages import ToolMessage

from checkrein.errors import ToolError
from checkrein.state.history import History, receipt
from checkrein.state.ledger import Action, find_actions, get_action, was_followed
from checkrein.state.schema import Task
from checkrein.state.store import TaskStore
from checkrein.state.waits import Wait
from checkrein.tools.execution.results import result_id, shape
from checkrein.tools.execution.writes import unknown
from checkrein.tools.scope import Outcome
from checkrein.tools.toolbox import Toolbox
from checkrein.tools.verdicts import Awaiting, Call, Intent, Judged, Refused, Verdict, load_verdict
from checkrein.tools.waits import delivered, loss, still_waiting, waits_by_ticket

_TOKENS = 500  # of a late result, shown at once
_WRITES = 20  # listed beside a sub-agent that did not finish
_CUT_OFF = "The run was interrupted before this call gave a result."


def recorded_result(verdict: Judged, recorded: Sequence[ToolMessage]) -> ToolMessage | None:
    """The result that this call got in a run whose checkpoint was then lost or rewound."""
    wanted = (verdict.call.id, verdict.fingerprint)
    same = (m for m in recorded if (m.tool_call_id, receipt(m).get("fingerprint")) == wanted)
    return next(same, None)


def late_results(
    history: History,
    calls: Sequence[Call | Verdict],
    task: Task | None,
    why: str,
    toolbox: Toolbox,
    store: TaskStore,
) -> list[ToolMessage]:
    """`calls` are those of the newest reply, and `why` is told to each that never got its turn."""

    def result(judged: Judged, error: ToolError) -> ToolMessage:
        wait = waits.get(judged.ticket(task["id"] if task else ""))
        outcome = Outcome(error=judged.error if isinstance(judged, Refused) else error)
        if wait and not isinstance(judged, Refused):
            outcome = _of_wait(wait, toolbox) or outcome
        if judged.call.tool in toolbox.sub_agents and not isinstance(judged, Refused):
            outcome.notes = writes_so_far(store, [task["id"] if task else "", *owners])
        action = get_action(store.database, judged.intent.action) if judged.intent else None
        if action and action.unsettled and not outcome.waiting:
            outcome.error = ToolError("outcome_unknown", unknown(action).detail)
        elif action and action.status == "done" and not _is_stale(judged, action, store):
            outcome = Outcome(action.result, served_by=toolbox.contracts.get(judged.call.tool))
        return shape(judged, outcome, _TOKENS, store, _TOKENS)

    waits = waits_by_ticket(store) if calls or history.waiting else {}
    owners = [receipt(old)["task"] for old in history.waiting.values()]
    known = {each.call.id: each for each in map(_as_judged, calls)}
    recorded = replace(store.journal, task=task["id"]).results(task["step"]) if task else []
    waited = any(isinstance(each, Awaiting | Call) for each in calls)
    closed = []
    for entry in history.entries:
        for call_id, tool in entry.open_calls.items():
            judged = known.get(call_id) or _as_judged(Call(call_id, tool, {}, "S0"))
            never_ran = waited and call_id in known
            error = ToolError("rejected", why) if never_ran else ToolError("unavailable", _CUT_OFF)
            closed.append(recorded_result(judged, recorded) or result(judged, error))
    answered = known.keys() - history.waiting.keys() - {each.tool_call_id for each in closed}
    for judged in (known[call_id] for call_id in sorted(answered)):
        # It was held up for another reason, and has gone back to the inbox.
        if task and "waiting" in receipt(told := result(judged, ToolError("rejected", why))):
            closed.append(told.model_copy(update={"id": result_id(task["id"], judged.call.id)}))
    for old in history.unknown.values():
        settled = result(
            _of(old), ToolError("rejected", "It was found that this did not take effect.")
        )
        if "unknown" not in receipt(settled):
            closed.append(settled.model_copy(update={"id": old.id}))
    for old in history.waiting.values():
        wait = waits.get(receipt(old)["waiting"])
        if wait and wait.verdict and _is_news(wait, old):
            first = load_verdict(wait.verdict)
            source = receipt(old)["source"]
            call = replace(first.call, id=old.tool_call_id, source=source, ticket=wait.ticket)
            told = result(replace(first, call=call), loss(wait))
            closed.append(told.model_copy(update={"id": old.id}))
    return closed


def writes_so_far(store: TaskStore, tasks: Sequence[str]) -> dict[str, Any]:
    """Told beside a sub-agent that did not finish, or the model would take nothing for done."""
    begun = "thread = ? AND status IN ('done', 'started', 'unknown')"
    writes = [
        {"tool": each.tool, "args": each.args, "status": "unknown" if each.unsettled else "done"}
        for each in find_actions(store.database, begun, store.thread)
        if each.task_id in tasks
    ]
    return {"writes_so_far": writes[-_WRITES:]} if writes else {}


def _is_news(wait: Wait, stand_in: ToolMessage) -> bool:
    """A wait that a later task has taken up and closed has its outcome there."""
    unheard = wait.outcome is not None and wait.task_id == receipt(stand_in)["task"]
    return wait.status in ("expired", "withdrawn") or unheard


def _of_wait(wait: Wait, toolbox: Toolbox) -> Outcome | None:
    if wait.status == "open":
        return Outcome(error=ToolError("pending", still_waiting(wait).detail), waiting=wait.ticket)
    if wait.status != "closed":
        return Outcome(error=loss(wait))
    if wait.outcome is None or wait.answers is not None or wait.via:
        return None
    try:
        return Outcome(delivered(wait), served_by=toolbox.contracts.get(wait.tool))
    except ToolError as error:
        return Outcome(error=error)


def _is_stale(judged: Judged, action: Action, store: TaskStore) -> bool:
    return bool(judged.intent and judged.intent.repeat and was_followed(store.database, action))


def _as_judged(each: Call | Verdict) -> Judged:
    if not isinstance(each, Call):
        return each
    if each.problem:
        return Refused(call=each, gates={}, error=ToolError("invalid_arguments", each.problem))
    return Judged(call=each, gates={})


def _of(result: ToolMessage) -> Judged:
    """The write whose outcome this result did not know."""
    facts = receipt(result)
    return Judged(
        call=Call(result.tool_call_id, result.name or "", {}, facts["source"]),
        gates={},
        fingerprint=facts["fingerprint"],
        intent=Intent(action=facts["unknown"], mode=None, shown=None, contract=None),
    )
