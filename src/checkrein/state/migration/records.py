"""Makes a thread's journal: the old records with their keys, and those that open work needs."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace

from checkrein.runtime.digests import digest
from checkrein.state import journal
from checkrein.state.budget import Stop
from checkrein.state.calls import OPEN
from checkrein.state.database import Database
from checkrein.state.migration.old import OldRecord, OldTask, OldThread, ticket_of
from checkrein.state.migration.replies import Reply
from checkrein.state.migration.rows import OldCall
from checkrein.state.migration.stories import NewRecord, story_of
from checkrein.state.records import Json
from checkrein.state.tables import FORMAT

_TOKENS = 500  # that a result shows, if its call is run while its conversation waits


def journal_of(
    database: Database, thread: OldThread, replies: Sequence[Reply], calls: Sequence[OldCall]
) -> list[NewRecord]:
    """Return the thread's records in order."""
    keys: dict[int, str] = {}
    for task in thread.tasks.values():
        keys |= _keys(database, thread, task)
    records = [
        NewRecord(r.index, r.task, r.step, r.kind, r.at, keys.get(r.seq), None, None, r.seq, True)
        for r in thread.records
    ]
    records += [record for call in calls for record in (*story_of(call), *_left_decision(call))]
    added = [
        *_held(thread, replies, calls),
        *_of_tool_nodes(thread, replies, calls),
        *_taken_up_results(thread, {*keys.values()}),
        *_shown(thread),
        *(_begun_again(reply) for reply in replies if is_before_its_calls(reply)),
    ]
    return sorted(records, key=lambda record: record.place) + added


def _hidden(task: OldTask, step: int, kind: str, raw: Json | None, key: str = "") -> NewRecord:
    """Return a record that the trace leaves out, for the end of the journal."""
    return NewRecord(0, task.id, step, kind, task.updated, key or None, raw=raw)


# Keys


def _keys(database: Database, thread: OldThread, task: OldTask) -> dict[int, str]:
    """Return the keys of a task's records, by their old numbers. A left branch has none."""
    asked: dict[int, list[OldRecord]] = {}
    for record in task.records:
        if record.is_reply:
            asked.setdefault(record.step, []).append(record)
    followed = _followed(database, thread, task, asked)
    named = {journal.reply_key(step): record.seq for step, record in followed.items()}
    named |= {"start": task.start.seq} if task.start else {}
    for record in task.records:
        reply = followed.get(record.step)
        if record.is_result and (reply.seq < record.seq if reply else record.step not in asked):
            key = journal.result_key(record.data["source"], record.fingerprint, record.step)
            named.setdefault(key, record.seq)
    return {seq: key for key, seq in named.items()}


def _followed(
    database: Database, thread: OldThread, task: OldTask, asked: dict[int, list[OldRecord]]
) -> dict[int, OldRecord]:
    """Return the reply of each step. A gauge names it, if the agent could write."""
    agreed = {step: thread.gauges.get(f"reply:{task.id}:{step}", "") for step in asked}
    has_gauges, followed, after = any(agreed.values()), {}, 0
    for step, replies in sorted(asked.items()):
        if not agreed[step]:
            # A rewind took the gauge away, unless the process died just before it was set.
            candidates = task.records[-1:] if has_gauges else replies
            replies = [each for each in replies if each.seq > after and each in candidates]
        if len(replies) > 1:
            marks = [_mark(database, each) for each in replies]
            wanted = agreed[step] if agreed[step] in marks else marks[-1]
            replies = replies[marks.index(wanted) :]
        if replies:
            followed[step], after = replies[0], replies[0].seq
    return followed


def _mark(database: Database, reply: OldRecord) -> str:
    [(raw,)] = database.rows("SELECT raw FROM rein_old_trace WHERE seq = ?", (reply.seq,))
    message = json.loads(raw)["message"]["data"]
    parts = ("content", "tool_calls", "invalid_tool_calls", "additional_kwargs")
    return digest([message.get(part) or None for part in parts])


# What an agent's open work needs


def _held(
    thread: OldThread, replies: Sequence[Reply], calls: Sequence[OldCall]
) -> Iterator[NewRecord]:
    """Yield the calls of each agent's task that can go on, or that has open calls."""
    found = {reply.task.id: reply for reply in replies if reply.goes_on and reply.verdicts}
    for task, step, verdicts in _left_open(thread, calls):
        found.setdefault(task.id, Reply(task, step, False, verdicts))
    for reply in found.values():
        if not thread.is_tool_node(task := reply.task):
            limit = None if task.given.get("call") else _TOKENS
            host = {"task": reply.state.get("task") or _task_state(thread, task, reply.step)}
            yield _held_record(reply, limit, host)


def _held_record(reply: Reply, limit: int | None, host: Json) -> NewRecord:
    raw = {"calls": reply.verdicts, "host": host, "limit": limit, "page": limit}
    return _hidden(reply.task, reply.step, "held", raw)


def _left_open(
    thread: OldThread, calls: Sequence[OldCall]
) -> Iterator[tuple[OldTask, int, list[Json]]]:
    """Yield each task's open calls. The model was told that the rest of their reply was not run."""
    found: dict[tuple[str, int], dict[str, Json]] = {}
    for call in calls:
        row, verdicts = call.row, [call.verdict]
        if call.via:
            verdicts = [
                w.outer_verdict for w in thread.waits if w.outer_ticket == call.outer_ticket
            ]
        # A later task that asked for the same write carries a retry out. Its first task is over.
        is_over = row.status == "retry" and not call.task.given.get("call")
        if row.status in OPEN and not is_over and verdicts and verdicts[0]:
            verdict = verdicts[0] | {"ticket": call.outer_ticket}
            found.setdefault((row.task, row.step), {})[call.outer_ticket] = verdict
        if row.status in OPEN and call.via and call.verdict:
            found.setdefault(row.reply, {})[row.id] = call.verdict
    for (task, step), held in sorted(found.items(), reverse=True):
        yield thread.tasks[task], step, sorted(held.values(), key=lambda v: int(v["source"][1:]))


def _task_state(thread: OldThread, task: OldTask, step: int) -> Json:
    """Return what the graph's state held of a task that later messages have overtaken."""
    return {
        "format": FORMAT,
        "id": task.id,
        "thread": thread.id,
        "owner": task.principal.key,
        "request": task.opening,
        "step": step,
        "choice": task.start.data["choice"] if task.start else "auto",
        "corrections": 0,
        "scale": 1.0,
    }


def _left_decision(call: OldCall) -> Iterator[NewRecord]:
    """Yield the record of a decision that was left for a sub-agent. The trace gets no words."""
    if (decision := call.decision) and not decision.is_recorded:
        data: Json = {"action": call.ticket, "decision": decision.type}
        data |= {"approver": decision.approver} if decision.approver else {}
        data |= {"roles": decision.authenticated[1]} if decision.authenticated else {}
        record = _hidden(call.own_task, call.own_step, "approval", decision.given)
        yield replace(record, place=len(call.thread.records), at=decision.at, data=data)


def _taken_up_results(thread: OldThread, keys: set[str]) -> Iterator[NewRecord]:
    """Give a task the result that a later one got for its read, or for its call to a sub-agent.

    Its stand-in is still in the messages, and no row holds that result.
    """
    moved = {wait.outer_ticket: wait for wait in thread.waits if wait.outer_verdict}
    for ticket, wait in moved.items():
        verdict, mentions = wait.outer_verdict or {}, thread.mentions.get(ticket, ())
        result = next((each for each in mentions if each.is_result and not each.step), None)
        if not result or "action" in verdict:
            continue
        for task in thread.roots:
            if task.id != result.task and ticket_of(verdict | {"ticket": ""}, task.id) == ticket:
                key = journal.result_key(verdict["source"], result.fingerprint, task.last_step)
                record = _hidden(task, task.last_step, "call", None, key)
                yield from [replace(record, copies=result.seq)] * (key not in keys)


def _shown(thread: OldThread) -> Iterator[NewRecord]:
    for name, text in thread.gauges.items():
        kind, *parts = name.split(":")
        if kind == "shown" and (task := thread.tasks.get(parts[0])):
            yield _hidden(task, int(parts[1]), "shown", {"text": text})


def is_before_its_calls(reply: Reply) -> bool:
    """Return whether a task that took calls up was cut off on an edge that the graph has lost."""
    is_at_start = "branch:to:assemble_context" in reply.state and not reply.step
    return reply.goes_on and is_at_start and bool(reply.verdicts) and not reply.task.stop


def _begun_again(reply: Reply) -> NewRecord:
    """Return a change to the state after which the graph chooses its way from `begin` anew."""
    return _hidden(reply.task, 0, "update", {"update": {"node": "begin", "messages": []}})


# What a `tool_node` must remember


def _of_tool_nodes(
    thread: OldThread, replies: Sequence[Reply], calls: Sequence[OldCall]
) -> Iterator[NewRecord]:
    for task in thread.roots:
        for step, position in enumerate(thread.gauges.get(f"steps:{task.id}", ()), 1):
            yield _hidden(task, step, "host", None, f"position:{position}")
    waited = {call.ticket for call in calls if call.waits}
    # Of several replies at one step, the last one's calls are found.
    for reply in sorted(replies, key=lambda reply: (reply.goes_on, reply.step)):
        if reply.mark:
            yield from _of_reply(reply, waited)


def _of_reply(reply: Reply, waited: set[str]) -> Iterator[NewRecord]:
    task, step, mark = reply.task, reply.step, reply.mark
    allowed = sum(each.get("stop", [""])[0] != Stop.max_calls for each in reply.verdicts)
    yield _hidden(task, step, "host", {"allowed": allowed}, f"calls:{mark}")
    for answer in dict.fromkeys(reply.heard):
        yield _hidden(task, step, "host", None, f"answer:{mark}:{answer}")
    # A reply that was cut off on its way into the inbox is judged anew, and so gets there.
    asked = {ticket_of(each, task.id) for each in reply.verdicts if "ask" in each}
    if waited & {*reply.tickets} and asked <= waited:
        yield _held_record(reply, None, {"mark": mark})
