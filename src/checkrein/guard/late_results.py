"""Tells a conversation what has become of the calls that it has no final result for.

The conversation hears of a call, and does not own it. So each result here is read from the journal
and the table of calls, whichever process or person has moved the call on.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from langchain_core.messages import ToolMessage

from checkrein.errors import ToolError
from checkrein.guard.context import CallContext, Outcome
from checkrein.guard.order import upset_by
from checkrein.guard.results import recorded_result, result_message
from checkrein.guard.verdicts import (
    Awaiting,
    Call,
    Intent,
    Judged,
    Refused,
    Verdict,
    as_stored,
    still_waiting,
    unknown,
)
from checkrein.state import calls, journal
from checkrein.state.calls import CallRow
from checkrein.state.database import Database
from checkrein.state.history import History, receipt
from checkrein.state.records import load_tool_message
from checkrein.state.results import whole_result

_TOKENS = 500  # of a late result, shown at once
_WRITES = 20  # listed beside a sub-agent that did not finish
_CUT_OFF = ToolError("unavailable", "The run was interrupted before this call gave a result.")
_ANSWER_FOLLOWS = "The user replied with their next message."
_ENDED_EARLY = "The sub-agent was ended before it had answered."
_WITH_ITS_REPLY = "This has not been run. It waits with the other calls of its reply."


@dataclass(frozen=True)
class Unfinished:
    """The calls of one reply that have no final result."""

    task: str
    step: int
    calls: Sequence[Call | Judged]


@dataclass
class LateResults:
    """Makes results for calls from what is stored of them now. Its methods use the database."""

    context: CallContext
    reply: str = _ANSWER_FOLLOWS  # what the user has just said, which answers an open question

    @property
    def _database(self) -> Database:
        return self.context.store.database

    @cached_property
    def _open(self) -> list[CallRow]:
        return calls.open_in(self._database, self.context.store.thread)

    def results(
        self, history: History, left: Unfinished | None, why: str, *, older: bool = True
    ) -> list[ToolMessage]:
        """Return a result for each call that lacks one, or whose provisional one is out of date.

        `why` is told to each call of `left` that never got its turn. Without `older`, the results
        of other replies stay as they are.
        """
        task = left.task if left else self.context.store.id
        judged = {each.call.id: each for each in self.judged(left)} if left else {}
        waited = left and any(isinstance(each, Awaiting) for each in left.calls)  # so none has run
        told: dict[str, ToolMessage] = {}
        for entry in history.entries:
            for name, tool in entry.open_calls.items():
                each = Judged(call=Call(name, tool, {}, "S0"), gates={})
                if name in judged:
                    otherwise = ToolError("rejected", why) if waited else _CUT_OFF
                    told[name] = self.result(task, judged[name], otherwise)
                elif tool in self.context.contracts:
                    told[name] = self.result(task, each, _CUT_OFF)
                else:  # the host's own tool, of which nothing is known
                    told[name] = self._message(task, each, Outcome(error=_CUT_OFF))
        for old in history.provisional.values():
            if old.tool_call_id not in told and (older or old.tool_call_id in judged):
                new = self.result(
                    receipt(old)["task"], self._call_behind(old), ToolError("rejected", why)
                )
                judged.pop(old.tool_call_id, None)
                if _comparable(new) != _comparable(old):
                    told[old.tool_call_id] = new.model_copy(update={"id": old.id})
        for name, each in judged.items():  # these were held up with an error, as by a halt
            if name not in told and name in history.call_ids and (found := self._known(task, each)):
                told[name] = found
        return [*told.values()]

    def judged(self, left: Unfinished) -> list[Judged]:
        """Return the calls with their verdicts. A lost checkpoint may have left them unjudged."""
        if all(isinstance(each, Judged) for each in left.calls):
            return [each for each in left.calls if isinstance(each, Judged)]
        rows = {
            r.request: r for r in calls.of_step(self._database, left.task, left.step) if not r.via
        }
        results = {
            stored.record.data.get("source"): load_tool_message(stored.raw)
            for stored in journal.of_kind(self._database, left.task, "call", left.step)
        }

        def judge(call: Call) -> Judged:
            if (row := rows.get(call.request)) and row.verdict:
                return as_stored(call, row)
            if call.problem:
                return Refused(
                    call=call, gates={}, error=ToolError("invalid_arguments", call.problem)
                )
            known = receipt(results[call.source]) if call.source in results else {}
            return Judged(call=call, gates={}, fingerprint=known.get("fingerprint"))

        return [each if isinstance(each, Judged) else judge(each) for each in left.calls]

    def still_needed(self, task: str, verdicts: Sequence[Verdict]) -> list[Verdict]:
        """Return the calls that may yet get another result, and earlier ones that upset them."""
        needed: list[Verdict] = []
        for each in reversed(verdicts):
            found = self._known(task, each)
            is_upset = needed and found and upset_by(self.context.config.toolbox, found)
            if found and (_stands_in(found) or is_upset):
                needed.insert(0, each)
        return needed

    def result(self, task: str, each: Judged, otherwise: ToolError) -> ToolMessage:
        """Return the result that a call has now, or `otherwise` if nothing is known of it."""
        if known := self._known(task, each):
            return known
        return self._message(task, each, Outcome(error=self._cut_short(task, each) or otherwise))

    def _cut_short(self, task: str, each: Judged) -> ToolError | None:
        """Return what to say of a sub-agent that had begun, and so cannot be said never to have."""
        if each.call.tool not in self.context.config.toolbox.sub_agents:
            return None
        rows = calls.of_task(self._database, task, self.context.store.thread)
        if not (below := [row for row in rows if row.via and row.via[0][1] == each.ticket(task)]):
            return None
        if (last := below[-1]).later == "question" and last.status == "withdrawn":
            asked = f"It asked the user: {last.note} {_ANSWER_FOLLOWS}"
            return ToolError("rejected", f"{_ENDED_EARLY} {asked} Pass that on in a new task.")
        return ToolError("rejected", _ENDED_EARLY)

    def _known(self, task: str, each: Judged) -> ToolMessage | None:
        """Return the result that the journal or the table of calls gives, or None."""
        call, ticket = each.call, each.ticket(task)
        row = calls.get(self._database, ticket)
        fingerprint = row.fingerprint if row else each.fingerprint
        recorded = journal.find_result(self._database, task, call.source, fingerprint or "")
        if recorded and not (row and row.settled_by):
            return recorded_result(recorded, call)
        if isinstance(each, Refused):
            return self._message(task, each, Outcome(error=each.error))
        outcome = self._of_row(each, row) if row else self._of_reply(task, each, ticket)
        return self._message(task, each, outcome) if outcome else None

    def _of_row(self, each: Judged, row: CallRow) -> Outcome | None:
        settled = row.id if row.settled_by else ""
        if row.status in ("started", "unknown"):
            return Outcome(error=ToolError("outcome_unknown", unknown(row).detail))
        if row.status in calls.OPEN:
            return Outcome(error=ToolError("pending", still_waiting(row).detail), waiting=row.id)
        if (row.status, row.later) == ("withdrawn", "question"):
            return Outcome(self.reply, was_question=True)
        if row.status != "done":
            return Outcome(error=row.failure, settled=settled)
        stale = each.is_duplicate and calls.was_followed(self._database, row)
        if stale or (row.effect == "read" and row.later not in ("result", "question")):
            return None
        return Outcome(row.result, served_by=self.context.contracts.get(row.tool), settled=settled)

    def _of_reply(self, task: str, each: Judged, ticket: str) -> Outcome | None:
        """Return the stand-in for a call that has no row, if it waits for calls that have one."""
        below = [row for row in self._open if row.via and row.via[0][1] == ticket]
        if below and below[0].status not in ("started", "unknown"):
            told = still_waiting(below[0]).detail
        elif any(r.task == task and r.status in ("pending", "approved") for r in self._open):
            told = _WITH_ITS_REPLY
        else:
            return None
        return Outcome(error=ToolError("pending", told), waiting=ticket)

    def _message(self, task: str, each: Judged, outcome: Outcome) -> ToolMessage:
        store, call = self.context.store, each.call
        if call.tool in self.context.config.toolbox.sub_agents and not isinstance(each, Refused):
            outcome.notes = writes_so_far(self._database, store.thread, task, each.ticket(task))
        return result_message(each, outcome, store, _TOKENS, _TOKENS, task)

    def _call_behind(self, stand_in: ToolMessage) -> Judged:
        """Return the call for which this result stands in."""
        facts = receipt(stand_in)
        ticket = facts.get("unknown") or facts.get("waiting") or facts["settled"]
        call = Call(stand_in.tool_call_id, stand_in.name or "", {}, facts["source"], ticket=ticket)
        row = calls.get(self._database, ticket)
        writes = row and row.effect == "write"
        intent = Intent(action=ticket, mode=None, shown=None, contract=None) if writes else None
        notes = row.verdict.get("notes", {}) if row and row.verdict else {}
        return Judged(
            call=call, gates={}, fingerprint=facts.get("fingerprint"), intent=intent, notes=notes
        )

    def retold(self, task: str, each: Judged, call: Call) -> ToolMessage:
        """Return the result of a task that was one call, as the answer to `call` in this task."""
        ticket, own = each.ticket(task), self.context.store.id
        told = replace(each, call=replace(call, ticket=ticket))
        message = self.result(task, each, _CUT_OFF)
        body, facts = json.loads(message.text), receipt(message)
        if error := body.get("error"):
            failure = ToolError(error["code"], error["message"])
            outcome = Outcome(error=failure, waiting=facts.get("waiting", ""))
        else:
            contract = self.context.contracts.get(call.tool)
            outcome = Outcome(whole_result(self._database, message), served_by=contract)
            outcome.notes |= {"shadow": body["shadow"]} if "shadow" in body else {}
        return result_message(told, outcome, self.context.store, _TOKENS, _TOKENS, own)


def _comparable(result: ToolMessage) -> tuple[Any, ...]:
    """Return what must change in a provisional result for the model to be told again."""
    return _stands_in(result), receipt(result).get("error"), json.loads(result.text).get("data")


def _stands_in(result: ToolMessage) -> bool:
    return bool(receipt(result).keys() & {"waiting", "unknown"})


def writes_so_far(database: Database, thread: str, task: str, ticket: str = "") -> dict[str, Any]:
    """List a task's writes beside a sub-agent that did not finish, so none is taken for undone."""
    writes = [
        {"tool": row.tool, "args": row.args, "status": "unknown" if row.in_doubt else "done"}
        for row in calls.of_thread(database, thread)
        if row.effect == "write" and (row.in_doubt or row.status == "done")
        if row.task == task or (row.via and row.via[0][1] == ticket)
    ]
    return {"writes_so_far": writes[-_WRITES:]} if writes else {}
