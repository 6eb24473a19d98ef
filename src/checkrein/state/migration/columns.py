"""The columns of each task and call. Their `seq` is the old one, by which they are put in order."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import Any

from checkrein.state.budget import WAITING, Stop
from checkrein.state.calls import CallRow
from checkrein.state.migration.old import SPENT, OldTask, OldThread
from checkrein.state.migration.records import is_before_its_calls
from checkrein.state.migration.replies import Reply, sender_of
from checkrein.state.migration.rows import OldCall
from checkrein.state.moves import held_up_by
from checkrein.state.principal import tenant_key
from checkrein.state.tasks import Host

_TOKEN_DETAILS = ("cached_tokens", "reasoning_tokens")
_CALL_COLUMNS = (
    *("id", "thread", "task", "step", "own_task", "own_step", "tool", "effect", "fingerprint"),
    *("status", "asked", "claims", "holder", "started", "moved", "approver", "settled_by"),
    *("queued", "created", "decided", "updated", "expires"),
)
_CALL_BODY = [
    each.name
    for each in fields(CallRow)
    if each.name not in (*_CALL_COLUMNS, "principal", "overdue")
]


def call_columns(call: OldCall, moved: int) -> dict[str, Any]:
    row = replace(call.row, moved=moved)
    body = {name: value for name in _CALL_BODY if (value := getattr(row, name)) not in (None, ())}
    return {name: getattr(row, name) for name in _CALL_COLUMNS} | {
        "seq": call.write.seq if call.write else None,
        "asked": int(row.asked),
        "tenant": tenant_key(row.principal.tenant),
        "body": json.dumps(body),
    }


def task_columns(
    thread: OldThread, replies: Sequence[Reply], rows: Sequence[CallRow]
) -> Iterator[dict[str, Any]]:
    latest, tokens = next(reversed(thread.roots), None), _token_details(thread)
    rerouted = {reply.task.id for reply in replies if is_before_its_calls(reply)}
    for task in thread.tasks.values():
        ending = {k: v for k, v in task.ending.items() if k not in ("tokens", "direct")}
        overrides = task.given.get("brief", {})
        named = task.start.data.get("agent", "") if task.start else ""
        yield {
            **{name: getattr(task, name) for name in ("seq", "id", "opening", "parent", "stop")},
            **dict(zip(("owner", "tenant", "roles"), task.principal.columns, strict=True)),
            **dict(zip(SPENT, task.spent, strict=True)),
            **{name: tokens[task.id, name] for name in _TOKEN_DETAILS},
            "thread": thread.id,
            "place": thread.place(task) or "",
            "sender": sender_of(thread, task),
            "host": _host(thread, task),
            "agent": named if task.agent is None else task.agent,
            "overrides": json.dumps(overrides) if any(overrides.values()) else None,
            "has_deps": 0,
            "latest": int(task is latest),
            "due": int(task is latest and _is_due(task, rows)),
            "unsaved": 0 if task.is_unheard or task.id in rerouted else None,
            "ending": json.dumps(ending) if task.stop else None,
            "updated": task.updated,
        }


def _host(thread: OldThread, task: OldTask) -> Host:
    if task.given.get("call"):
        return "call"
    # Format 1 did not say who had run a task. If its checkpoints are ours, an agent can go on.
    is_agents = thread.place(task) == "" if task.turn else task.agent is not None
    return "agent" if is_agents and thread.has_checkpoint else "graph"


def _is_due(task: OldTask, rows: Sequence[CallRow]) -> bool:
    """Return whether `recover` is to go on with a thread's latest task.

    A pause that has only run out of time may have been abandoned long ago, and is left to `resume`.
    """
    if task.stop not in (*WAITING, Stop.outcome_unknown):
        return task.stop is None
    if task.stop == Stop.outcome_unknown and any(row.in_doubt for row in rows):
        return False
    last = [row for row in rows if (row.task, row.step) == (task.id, task.last_step)]
    is_abandoned = any(row.lapsed for row in last) and not any(row.is_owed for row in last)
    return not is_abandoned and not held_up_by(rows, task.id)


def _token_details(thread: OldThread) -> Counter[tuple[str, str]]:
    """Return the tokens of each task's replies, with those of its sub-agents."""
    tokens = Counter[tuple[str, str]]()
    for task in thread.tasks.values():
        for name in _TOKEN_DETAILS:
            own = sum(record.data.get(name, 0) for record in task.records)
            tokens.update({(each.id, name): own for each in thread.line(task)})
    return tokens
