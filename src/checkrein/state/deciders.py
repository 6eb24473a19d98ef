"""Where a person has decided or settled other people's actions, and how their name is taken out.

Only fields that checkrein itself fills are changed. Arguments, results and messages belong to the
thread's owner, and a pending action must still run with the values that were approved.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from langgraph.types import Interrupt

from checkrein.runtime.digests import digest
from checkrein.state import calls, journal
from checkrein.state.database import Database
from checkrein.state.principal import ERASED, Principal, tenant_key
from checkrein.state.sealing import checkpoints_of, put_again
from checkrein.state.threads import addresses_of

_PAGE = 1000
_NAMES = ("approver", "by", "settled_by", "ordered_by")
_NESTED = ("verdict", "calls", "update", "pending", "decisions", "action_requests")
_TEXTS = ("reason", "remark", "message", "what", "ask", "detail", "description")
# The only sentences of checkrein's own that name a person, so that erasing can find the name.
EDITED_BY = "{} has edited this, so another person must approve it."
DECIDED_BY = ", and was decided by {}."
_IN_STORY = r"^(It was [a-z ]+\. ){}(?=( That is \d+ of \d+\.)?$)"
_RECORDS = f"""SELECT j.seq, t.thread, t.tenant, j.kind, j.at, j.data, j.raw FROM rein_journal AS j
    JOIN rein_tasks AS t ON t.id = j.task WHERE j.kind IN (?, ?, ?) AND j.seq > ?
    ORDER BY j.seq LIMIT {_PAGE}"""
_CALLS = "SELECT DISTINCT thread, tenant FROM rein_calls WHERE approver = ? OR settled_by = ?"


@dataclass(frozen=True)
class Decision:
    """One thing that a person has said about an action."""

    action: str  # for an order to undo, the task
    decision: str  # approve, edit, reject or undo, or what a settlement found: done or not_done
    at: float
    reasons: tuple[str, ...]  # as it was given and, if that differs, as the trace shows it


def keys_of(action: str, key: str) -> tuple[str, str]:
    """Return what stands for a person in votes and editors, before and after their erasure."""
    return key, f"erased:{digest([action, key])}"


def find_decisions(database: Database, person: Principal) -> dict[str, list[Decision]]:
    """Return a person's decisions by thread. Records hold a name, and no tenant.

    So a name counts in the person's own tenant. For a person with no tenant, such as an operator,
    it also counts in other tenants' threads, unless one of their own people has signed in with it.
    """
    found: dict[str, list[Decision]] = {}
    namesakes, own = set[str](), tenant_key(person.tenant)

    def counts(tenant: str) -> bool:
        return bool(person.id) and (tenant == own or person.tenant is None)

    for thread, tenant, kind, at, data, raw in _records(database):
        if counts(tenant) and person.id in (data.get("approver"), data.get("by")):
            said = filter(None, dict.fromkeys([raw.get("message"), data.get("reason")]))
            what = data["status" if kind == "settle" else "decision"]
            about = data["task" if kind == "order" else "action"]
            found.setdefault(thread, []).append(Decision(about, what, at, (*said,)))
            if tenant != own and "roles" in data:
                namesakes.add(thread)
    for thread, tenant in database.rows(_CALLS, (person.id, person.id)):
        if counts(tenant):
            found.setdefault(thread, [])
    return {thread: made for thread, made in found.items() if thread not in namesakes}


def _records(database: Database) -> Iterator[tuple[str, str, str, float, Any, Any]]:
    after = 0
    while page := database.rows(_RECORDS, ("approval", "settle", "order", after)):
        for _, thread, tenant, kind, at, data, raw in page:
            yield thread, tenant, kind, at, json.loads(data or "{}"), json.loads(raw or "{}")
        after = page[-1][0]


def remove_name(
    database: Database, thread: str, person: Principal, made: Sequence[Decision]
) -> None:
    """Take a person's name and remarks out of a thread that the open transaction has locked.

    The reason for a rejection stays, since it was said to the thread's owner.
    """
    remarks = {text for each in made if each.decision != "reject" for text in each.reasons}
    eraser = _Eraser(person, frozenset(remarks))
    for row in calls.of_thread(database, thread):
        if (new := eraser.from_call(row)) != row:
            calls.reword(database, new)
    for task, ending in database.rows(
        "SELECT id, ending FROM rein_tasks WHERE thread = ?", [thread]
    ):
        journal.reword(database, task, eraser.from_record)
        if ending and (new_ending := json.dumps(eraser.from_json(json.loads(ending)))) != ending:
            database.rows("UPDATE rein_tasks SET ending = ? WHERE id = ?", (new_ending, task))
    for address in addresses_of(database, thread):
        _from_checkpoints(database, address, eraser)


@dataclass(frozen=True)
class _Eraser:
    person: Principal
    remarks: frozenset[str]

    def from_json(self, value: Any) -> Any:
        if isinstance(value, Interrupt):
            return replace(value, value=self.from_json(value.value))
        if type(value) in (list, tuple):
            return type(value)(map(self.from_json, value))
        if isinstance(value, dict):
            return {name: self.from_field(name, each) for name, each in value.items()}
        return value

    def from_field(self, name: str, value: Any) -> Any:
        if name in _NAMES and value == self.person.id:
            return ERASED
        if name in _TEXTS and isinstance(value, str):
            return self._from_text(value)
        return self.from_json(value) if name in _NESTED else value

    def from_channel(self, name: str, value: Any) -> Any:
        """LangGraph's own channels hold the question of a pause, and its answer."""
        return self.from_json(value) if name.startswith("__") else self.from_field(name, value)

    def _from_text(self, text: str) -> str:
        for phrase in (EDITED_BY, DECIDED_BY):
            text = text.replace(phrase.format(self.person.id), phrase.format(ERASED))
        for remark in self.remarks:  # alone, or in an action's story
            told = _IN_STORY.format(re.escape(remark.rstrip()))
            text = ERASED if text == remark else re.sub(told, rf"\1{ERASED}", text)
        return text

    def from_record(self, parts: list[Any]) -> Any:
        """Another person may have made the same remark, and their record keeps it."""
        names = {(parts[0] or {}).get(name) for name in _NAMES}
        return self.from_json(parts) if names <= {None, self.person.id} else parts

    def from_call(self, row: calls.CallRow) -> calls.CallRow:
        key, fields = self.person.key, ["approver", "settled_by", "ordered_by", "verdict", "reason"]
        fields += ["remark"] if row.approver == self.person.id else []
        changes = {name: self.from_field(name, getattr(row, name)) for name in fields}
        # While the action can be voted on again, the person must still be recognised.
        may_reopen = row.status in calls.OPEN or row.settled_by
        stand_in = keys_of(row.id, key)[1] if may_reopen else ERASED
        if any(each == key for each, _ in row.votes):
            changes["votes"] = [[stand_in, ERASED] if v[0] == key else v for v in row.votes]
        if key in row.editors:
            changes["editors"] = [stand_in if each == key else each for each in row.editors]
        if row.approved_as and row.approved_as[0] == key:
            changes["approved_as"] = [replace(self.person, id=ERASED).key, row.approved_as[1]]
        return replace(row, **changes)

    def from_metadata(self, metadata: Mapping[str, Any]) -> Any:
        """A run's config goes into its checkpoints' metadata, and may name who has resumed it."""
        return {
            name: ERASED if value == self.person.id and name != "source" else value
            for name, value in metadata.items()
        }


def _from_checkpoints(database: Database, address: str, eraser: _Eraser) -> None:
    saver = database.saver
    stored_name = saver.stored_name(address)

    def without(channel: str, kind: str, stored: bytes) -> tuple[str, str, bytes] | None:
        new = eraser.from_channel(channel, old := saver.serde.loads_typed((kind, stored)))
        return None if new is old or new == old else (stored_name, *saver.serde.dumps_typed(new))

    for saved in checkpoints_of(saver, address):
        old: Any = saved.checkpoint
        values = {k: eraser.from_channel(k, v) for k, v in old["channel_values"].items()}
        metadata = eraser.from_metadata(saved.metadata)
        if (values, metadata) != (old["channel_values"], saved.metadata):
            new = saved._replace(checkpoint=old | {"channel_values": values}, metadata=metadata)
            put_again(saver, new, {})
    for table in saver.blob_tables:
        table.rewrite(database, stored_name, without)
