"""Makes the row of each old call, out of the ledger, its waits, the trace and its verdict.

One rule guards against surprises. A call becomes `approved` or `retry`, which `recover` carries
out, only if resuming its task on the old release would have carried it out too.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

from checkrein.runtime.digests import digest
from checkrein.state.budget import Stop
from checkrein.state.calls import OPEN, RUNNABLE, CallRow, State
from checkrein.state.database import Database
from checkrein.state.migration.old import (
    SUB_AGENT,
    OldRecord,
    OldTask,
    OldThread,
    OldWait,
    OldWrite,
)
from checkrein.state.migration.replies import Reply, earlier_reply
from checkrein.state.principal import Principal
from checkrein.state.records import Json
from checkrein.state.schema import StoredCall

_NOT_IN_TIME = "Nobody decided in time, so this expired and was not done."
_NO_RESULT = "No result came in time, so this call has expired."
_NOT_RUN = "A new message came before this call was run."
_NOT_ANSWERED = "A new message came before this call had its answer."
_FOUND_UNDONE = "It was found that this did not take effect."


@dataclass(frozen=True)
class Decision:
    """What a person has said about a call."""

    given: Json  # as the approver sent it
    approver: str | None
    authenticated: Sequence[Any] | None  # the approver's key and roles
    at: float
    is_recorded: bool = True  # False if it was left for a sub-agent that has not run since

    @property
    def type(self) -> str:
        return str(self.given["type"])


@dataclass
class OldCall:
    """All that the old tables say about one call, and the row that follows from it."""

    thread: OldThread
    ticket: str
    waits: Sequence[OldWait]
    going_on: Sequence[Reply]  # the thread's replies that can go on
    reply: Reply | None  # the one that holds its verdict
    started: int | None = None

    # What is known

    @property
    def write(self) -> OldWrite | None:
        return self.thread.writes.get(self.ticket)

    @property
    def mentions(self) -> Sequence[OldRecord]:
        return self.thread.mentions.get(self.ticket, ())

    @cached_property
    def approval(self) -> OldWait | None:
        return next((wait for wait in self.waits if wait.kind == "approval"), None)

    @cached_property
    def wait(self) -> OldWait | None:
        """Its wait for a result: the open one, or else the last."""
        results = [wait for wait in self.waits if wait.kind == "result"]
        return max(reversed(results), key=lambda wait: wait.status == "open", default=None)

    @cached_property
    def calls(self) -> list[OldRecord]:
        """Its own records of a call, without those of the later calls that duplicated it."""
        found = [record for record in self.mentions if record.kind == "call"]
        first = [(record.task, record.step, record.data["source"]) for record in found[:1]]
        return [
            record
            for record in found
            if (record.task, record.step, record.data["source"]) in first
            or (not record.step and self.thread.tasks[record.task].given.get("taken_up"))
        ]

    @property
    def result(self) -> OldRecord | None:
        return next((record for record in self.calls if record.is_result), None)

    @cached_property
    def stored(self) -> Json | None:
        """Its verdict in its reply."""
        reply = None if self._is_shared else self.reply
        return reply.verdicts[reply.tickets.index(self.ticket)] if reply else None

    @property
    def _is_shared(self) -> bool:
        """Whether a later task of format 1 asks for it too. That did not mark a duplicate."""
        return bool(self.reply and self.reply.task.turn and self.reply.task is not self.own_task)

    @cached_property
    def decision(self) -> Decision | None:
        approval = self.approval
        if approval and approval.status != "closed":
            return None
        if approval and (left := approval.outcome):
            given, at = left["answer"], self.thread.tasks[approval.task].updated
            return Decision(given["decisions"][0], given["approver"], left["by"], at, False)
        for record in reversed(self.mentions):
            if record.kind == "approval":
                name, who = record.data.get("approver"), self.thread.tasks[record.task].principal
                is_checked = approval and approval.approvers  # and so of the requester's tenant
                key = Principal(name, who.tenant).key if name and is_checked else None
                known = [key, record.data.get("roles", [])] if key else None
                return Decision(record.raw, name, known, record.at)
        return None

    @property
    def was_asked(self) -> bool:
        return bool(self.approval or self.decision)

    @property
    def settled_by(self) -> str | None:
        write = self.write
        return write.settled_by if write and write.status != "started" else None

    # Where it stands

    @cached_property
    def own_task(self) -> OldTask:
        """The task of the agent that asked for it."""
        tasks = self.thread.tasks
        if self.waits and not self.waits[0].via:
            return self._root(self.ticket)
        if self.waits:
            address = SUB_AGENT + self.waits[0].via[-1][1]
            return next(task for task in tasks.values() if task.opening == address)
        known = [each.task for each in self.calls or self.mentions if each.kind != "settle"]
        named = [tasks[name] for name in known] + ([self.reply.task] if self.reply else [])
        own = [task for task in named if self._has_started_it(task)]
        return own[0] if own else self._root(self.ticket)

    def _has_started_it(self, task: OldTask) -> bool:
        return bool(task.parent) or not self.write or self.write.task == task.id

    @cached_property
    def via(self) -> list[list[str]]:
        if self.waits:
            return [[*each] for each in self.waits[0].via]
        return [
            [task.start.data["delegated"]["tool"], task.opening.removeprefix(SUB_AGENT)]
            for task in self.thread.line(self.own_task)[1:]
            if task.start
        ]

    @property
    def outer_ticket(self) -> str:
        return self.via[0][1] if self.via else self.ticket

    @cached_property
    def task(self) -> OldTask:
        return self._root(self.outer_ticket) if self.via else self.own_task

    def _root(self, outer: str) -> OldTask:
        """Return the task of an ended write, or else the one that last took the call up."""
        moved = [wait.task for wait in self.thread.waits if wait.outer_ticket == outer]
        if self.write and not (moved and self._is_unended):
            return self.thread.tasks[self.write.task]
        return self.thread.tasks[moved[0]] if moved else self.thread.line(self.own_task)[0]

    @property
    def _is_unended(self) -> bool:
        in_doubt = self.write and self.write.status in ("started", "unknown")
        waits = any(wait.status == "open" for wait in self.waits)
        taken_up = any(self.ticket in reply.tickets for reply in self.going_on)
        return bool(in_doubt or waits or taken_up)

    def _step_in(self, task: OldTask, ticket: str) -> int:
        if self.write and self.write.task == task.id:
            return self.write.step
        for reply in (*self.going_on, *filter(None, [self.reply])):
            if reply.task is task and ticket in reply.tickets:
                return reply.step
        mentions = self.thread.mentions.get(ticket, ())
        return next((each.step for each in mentions if each.task == task.id), task.last_step)

    @cached_property
    def own_step(self) -> int:
        return self._step_in(self.own_task, self.ticket)

    @cached_property
    def can_go_on(self) -> bool:
        """Whether a reply that can go on still lacks a result for it."""
        return any(self._is_open_in(reply) for reply in self.going_on)

    def _is_open_in(self, reply: Reply) -> bool:
        task, step = reply.task, reply.step
        if self.ticket not in reply.tickets:
            if reply.mark or task.last_step < step:
                return False
            step = task.last_step  # a checkpoint may be behind the trace, or not be ours
            is_own = (self.own_task, self.own_step) == (task, step)
            if not is_own and not self._mentions_at(task, step):
                return False
        return not any(record.is_result for record in self._mentions_at(task, step))

    def _mentions_at(self, task: OldTask, step: int) -> list[OldRecord]:
        return [each for each in self.mentions if (each.task, each.step) == (task.id, step)]

    # Its state

    @cached_property
    def status(self) -> State:
        write, wait, approval = self.write, self.wait, self.approval
        status: Any
        if write and write.status == "started" and wait and wait.answers is None:
            status = {"open": "waiting", "closed": "started"}.get(wait.status, "unknown")
        elif write and write.status != "not_done":
            status = write.status
        elif approval and approval.status != "closed":
            status = "pending" if approval.status == "open" else approval.status
        elif wait and not self.settled_by:
            status = self._after_wait(wait)
        elif self.decision and self.decision.type == "reject":
            status = "rejected"
        else:
            status = self._unrun("retry" if write else "approved")
        return cast(State, status)

    def _after_wait(self, wait: OldWait) -> str:
        if wait.status == "open":
            return "waiting" if wait.answers is None else "paused"
        if not wait.outcome:
            return wait.status
        if "error" in wait.outcome:
            return "not_done"
        return "done" if wait.answers is None else self._unrun("retry")

    def _unrun(self, runnable: State) -> State:
        """Return the state of a call that was free to run, and has not taken effect."""
        if self.can_go_on:
            return "pending" if self.approval and not self.decision else runnable
        if self.write or (self.result and self.result.error):
            return "not_done"
        return "done" if self.result and not self._is_write else "withdrawn"

    @property
    def _is_write(self) -> bool:
        verdict = self.stored or (self.waits[0].verdict if self.waits else None)
        return bool(self.write) or not verdict or "action" in verdict

    @property
    def _has_lapsed(self) -> bool:
        waits = filter(None, (self.approval, self.wait))
        return self.status in ("expired", "unknown") and any(w.status == "expired" for w in waits)

    def _error(self) -> list[str] | None:
        """Return what the model is told, if the call has ended without a result."""
        status, outcome = self.status, (self.wait and self.wait.outcome) or {}
        if status == "rejected":
            assert self.decision
            message = self.decision.given["message"] or ""
            return ["rejected", f"A person rejected this. {message}".strip()]
        if status == "expired":
            return ["rejected", _NO_RESULT if self.wait else _NOT_IN_TIME]
        if status == "withdrawn":
            return ["rejected", _NOT_ANSWERED if self.wait else _NOT_RUN]
        if status not in ("not_done", "retry"):
            return None
        if self.settled_by:
            return ["rejected", _FOUND_UNDONE]
        return outcome.get("error") or (self.result.error if self.result else None)

    # Its verdict

    @cached_property
    def verdict(self) -> Json | None:
        """Its verdict as it now stands. None if nothing shows the arguments that were judged."""
        waited = [wait.verdict for wait in (self.wait, self.approval) if wait and wait.verdict]
        known = [*filter(None, [self.stored]), *waited]
        if self.status in ("pending", "expired", "withdrawn") and not self.wait:
            known = [each for each in known if "ask" in each] or known
        if not (verdict := known[0] if known else self._rebuilt()):
            return None
        if "ask" in verdict and self.decision and self.status != "pending":
            verdict = self._decided(verdict, self.decision)
        return verdict if "action" in verdict else verdict | {"ticket": self.ticket}

    def _rebuilt(self) -> Json | None:
        if self.calls:
            record = self.calls[-1]
            named = {name: record.data[name] for name in ("id", "source", "gates")}
            tool = self.write.tool if self.write else record.data["tool"]
            said = {"tool": tool, "args": record.raw["args"], "fingerprint": record.fingerprint}
            return named | said | {"action": self.ticket}
        return _from_pause(self.thread, self.own_task, self.approval) if self.approval else None

    def _decided(self, asked: Json, decision: Decision) -> Json:
        verdict = {name: value for name, value in asked.items() if name != "ask"}
        verdict["gates"] = asked["gates"] | {"approve": decision.type}
        verdict |= {"approver": decision.approver} if decision.approver else {}
        if decision.type == "reject":
            return verdict | {"error": self._error() or ["rejected", "A person rejected this."]}
        return self._edited(verdict, decision) if decision.type == "edit" else verdict

    def _edited(self, verdict: Json, decision: Decision) -> Json:
        """Return a verdict with a person's edit, which no tool is here to validate.

        If validation turns the edit into anything else than `shown`, the person is asked again.
        """
        edit, write = decision.given["edited_action"]["args"], self.write
        kept = {k: v for k, v in verdict.items() if k not in ("values", "origins")}
        return kept | {
            "args": self.calls[-1].raw["args"] if self.calls else _as_given(edit, verdict),
            "fingerprint": write.fingerprint if write else digest([verdict["tool"], edit]),
            "notes": verdict.get("notes", {}) | {"edited_by_a_person": edit},
            **({"shown": write.args if write else edit} if "action" in verdict else {}),
        }

    # Its row

    @cached_property
    def row(self) -> CallRow:
        write, verdict = self.write, self.verdict or {}
        has_begun = write is not None and write.status != "shadowed"
        return CallRow(
            id=self.ticket,
            thread=self.thread.id,
            task=self.task.id,
            step=self._step_in(self.task, self.outer_ticket),
            own_task=self.own_task.id,
            own_step=self.own_step,
            tool=write.tool if write else verdict["tool"],
            effect="write" if self._is_write else "read",
            fingerprint=write.fingerprint if write else verdict.get("fingerprint", ""),
            principal=self.task.principal,
            status=self.status,
            claims=write.claims if write and has_begun else 0,
            started=self.started if has_begun else None,
            settled_by=self.settled_by,
            args=self._args(),
            # A row's verdict would take the place of each task's own.
            verdict=None if self._is_shared else cast(StoredCall | None, self.verdict),
            call_id=self._call_id(),
            request=self._request(),
            via=self.via,
            error=self._error(),
            lapsed=self._has_lapsed or None,
            **self._of_approval(),
            **self._of_wait(),
            **self._times(),
        )

    def _args(self) -> Json:
        if self.write and self.status != "pending":
            return self.write.args
        verdict: Json = self.verdict or {}
        best = next(name for name in ("shown", "values", "args") if name in verdict)
        return dict(verdict[best])

    def _call_id(self) -> str:
        outer = [wait.outer_verdict for wait in self.waits]
        for reply in self.going_on:
            if self.outer_ticket in reply.tickets:
                outer.append(reply.verdicts[reply.tickets.index(self.outer_ticket)])
        outer += [
            r.data for r in self.thread.mentions.get(self.outer_ticket, ()) if r.kind == "call"
        ]
        return next((each["id"] for each in outer if each), "")

    def _request(self) -> str:
        """Return the digest of the call as the model wrote it, and so before any edit."""
        first = (self.waits[0].verdict if self.waits else None) or self.verdict
        return digest([first["source"], first["tool"], first["args"]]) if first else ""

    def _of_approval(self) -> Json:
        approval, decision, error = self.approval, self.decision, self._error()
        if self.status == "pending":
            reason = approval and approval.note
        elif self.status == "rejected":
            reason = decision and decision.given["message"]
        else:
            reason = error and error[1]
        unasked = self.write.approver if self.write and self.status != "pending" else None
        return {
            "asked": self.was_asked,
            "approvers": approval.approvers if approval else (),
            "approver": decision.approver if decision else unasked,
            "approved_as": decision and decision.authenticated,
            "reason": reason or None,
            "remark": decision.given["message"] if decision and decision.type != "reject" else None,
        }

    def _of_wait(self) -> Json:
        result = self.write.result if self.write else None
        if not (wait := self.wait):
            return {"result": result}
        outcome = wait.outcome or {}
        if wait.answers is None:
            result = result if self.write else outcome.get("data")
            later = "result" if wait.lasting else "question"
            return {"later": later, "note": wait.note, "result": result}
        answers = [*wait.answers, *([outcome["data"]] if "data" in outcome else [])]
        return {"later": "interrupt", "note": wait.note, "result": result, "answers": answers}

    def _times(self) -> Json:
        now = {"pending": self.approval, "waiting": self.wait, "paused": self.wait}.get(self.status)
        known = [wait.created for wait in self.waits] + [record.at for record in self.calls]
        known += [self.decision.at] if self.decision else []
        known += [self.write.updated] if self.write else []
        updated = self.write.updated if self.write else max(known, default=self.task.updated)
        return {
            "created": self.waits[0].created if self.waits else min(known, default=updated),
            "decided": self._decided_at(updated),
            "updated": now.created if now else updated,
            "expires": now and now.expires,
        }

    def _decided_at(self, updated: float) -> float | None:
        if self.status in RUNNABLE and self.task.stop == Stop.cancelled:
            return None  # the user's Stop came later, and only `resume` undoes it
        is_answered = self.status == "retry" and self.wait is not None and not self.settled_by
        if is_answered or self.settled_by not in (None, "reconcile"):
            return updated
        return self.decision.at if self.decision and self.status != "pending" else None


def _as_given(edit: Json, verdict: Json) -> Json:
    """Return an edit with each value that it left alone as it was before a validator saw it."""
    given = verdict.get("values") or verdict["args"]
    same = [name for name, value in verdict.get("shown", {}).items() if edit.get(name) == value]
    changed = {name: value for name, value in edit.items() if name not in same}
    return {name: given[name] for name in same if name in given and name in edit} | changed


def calls_of(database: Database, thread: OldThread, replies: Sequence[Reply]) -> list[OldCall]:
    """Return each call of the thread that has a row in today's format."""
    going_on = [reply for reply in replies if reply.goes_on]
    _open_format_1_pauses(thread, going_on)
    waits: dict[str, list[OldWait]] = {}
    for wait in thread.waits:
        waits.setdefault(wait.ticket, []).append(wait)
    judged = _by_ticket(replies)

    def call(ticket: str) -> OldCall:
        return OldCall(thread, ticket, waits.get(ticket, ()), going_on, judged.get(ticket))

    decided = [record.data["action"] for record in thread.records if record.kind == "approval"]
    known = dict.fromkeys([*thread.writes, *waits, *decided])
    found = [
        _with_verdict(database, each)
        for each in map(call, known)
        if each.write or each.waits or each.stored or each.calls
    ]
    # `started` only orders the writes of a thread. Each has a record, so later ones get more.
    for number, each in enumerate(found[: len(thread.writes)], 1):
        each.started = number
    others = [call(ticket) for ticket in judged if ticket not in known]
    return found + [each for each in others if _waits_with_its_reply(each, found)]


def _by_ticket(replies: Sequence[Reply]) -> dict[str, Reply]:
    """Return the reply that holds each call's own verdict. One that can go on counts most."""
    return {
        ticket: reply
        for reply in sorted(replies, key=lambda reply: reply.goes_on)
        for ticket, verdict in zip(reply.tickets, reply.verdicts, strict=True)
        if not verdict.get("repeat")
    }


def _with_verdict(database: Database, call: OldCall) -> OldCall:
    """Look for the verdict of a write that was cut off, so that it can be tried again."""
    if call.status in OPEN and not call.verdict and not call.reply:
        return replace(call, reply=earlier_reply(database, call.thread, call.ticket))
    return call


def _waits_with_its_reply(call: OldCall, others: Sequence[OldCall]) -> bool:
    """Return whether this is a write that needs no approval, in a reply that paused for one."""
    reply, verdict = call.reply, call.stored
    assert reply and verdict
    if "action" not in verdict or verdict.keys() & {"ask", "error"} or call.status != "approved":
        return False
    return any(
        other.was_asked and other.status != "expired"
        for other in others
        if {other.ticket, *(ticket for _, ticket in other.via)} & {*reply.tickets}
    )


def _open_format_1_pauses(thread: OldThread, going_on: Sequence[Reply]) -> None:
    """Add a wait for each action of format 1 that stands only in its task's ending."""
    known = {wait.id for wait in thread.waits}
    for task in thread.roots:
        if not task.turn or task.stop != Stop.awaiting_approval:
            continue
        status = "open" if any(reply.task is task for reply in going_on) else "withdrawn"
        for action in task.ending["pending"]:
            if (name := action["id"]) not in known:
                asked = {"tool": action["tool"], "args": action["args"], "note": action["reason"]}
                thread.waits.append(
                    OldWait(name, "approval", task.id, name, status, task.updated, **asked)
                )


def _from_pause(thread: OldThread, task: OldTask, wait: OldWait) -> Json:
    """Return a verdict for a pause of format 1 whose checkpoint is not at hand.

    Its arguments are exact. Its source is counted from the replies in the trace.
    """
    place, before, own = thread.place(task), 0, list[Json]()
    replies = {(r.task, r.step): r for r in thread.records if r.is_reply}
    for (name, _), reply in replies.items():
        other = thread.tasks[name]
        if other.seq <= task.seq and thread.place(other) == place:
            before, own = before + len(own), reply.data.get("calls", [])
    asked = {"tool": wait.tool, "args": wait.args}
    tools = [each["tool"] for each in own]
    at = own.index(asked) if asked in own else tools.index(wait.tool) if wait.tool in tools else 0
    passed = dict.fromkeys(("parse", "offered", "schema", "rules", "authorise", "budget"), "pass")
    return asked | {
        "id": wait.id[:9],
        "source": f"S{before + at + 1}",
        "gates": passed | {"approve": "ask"},
        "fingerprint": digest([wait.tool, wait.args]),
        "action": wait.id,
        "ask": wait.note,
    }
