"""A task's journal: what happened, in order. It is the authority, and the trace is a view of it.

A checkpoint is only a snapshot, and can be lost or rewound after its step has had an effect. So
work that runs again first asks the journal. What may happen only once in a task has a key:

    start                               the task's opening
    order                               who has asked for the undo that the task is
    reply:STEP                          the model's reply
    result:SOURCE:FINGERPRINT:STEP      a call's final result

A second record under a key is refused, whichever process it comes from. That is the rule "one reply
for each step". When a finished task is rewound and asked anew, the old branch gives up its keys
from that step on, and its records stay.
"""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from checkrein.state.database import Database
from checkrein.state.records import Json, Kind


@dataclass(frozen=True)
class Record:
    """One thing that happened in a task.

    `kind` says what it was, and `data` holds the details. `at` is the time when it ended, in
    seconds since the epoch.

    - `start`, `resume`: the request, the principal, and `pinned`, which is the model, the settings,
      and hashes of the prompt and the tools.
    - `model`: the reply, its tokens, repairs and retries, and the `context` that was sent.
    - `call`: the arguments, each gate's verdict, the origins of targets, the result and the
      attempts.
    - `feedback`: why a reply was sent back.
    - `approval`, `settle`, `order`: a person's decision, settlement or order to undo, and their
      name, which is never masked.
    - `stop`: the stop, the answer and the usage.
    """

    task_id: str
    step: int
    kind: Kind
    at: float
    data: dict[str, Any]


Listener = Callable[[Record], None]


@dataclass(frozen=True)
class Draft:
    """A record that is ready to store. Redacting may be slow, so no transaction waits for it."""

    step: int
    kind: Kind
    data: Json | None  # redacted. With None, the record is left out of the trace
    raw: Json | None = None
    key: str | None = None


@dataclass(frozen=True)
class Stored:
    """A record with all that the journal holds of it."""

    number: int  # its place among the records of its thread
    record: Record
    raw: Json
    key: str | None


def append(
    database: Database, task: str, draft: Draft, listener: Listener | None = None
) -> int | None:
    """Store a record, and return its number. Return None if its key has been used."""
    at = time.time()
    data = None if draft.data is None else json.dumps(draft.data)
    raw = draft.raw and json.dumps(draft.raw, default=str)
    stored = database.rows(
        "INSERT INTO rein_journal (task, step, kind, key, at, data, raw) "
        "VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING RETURNING seq",
        (task, draft.step, draft.kind, draft.key, at, data, raw or None),
    )
    if stored and listener and draft.data is not None:
        record = Record(task, draft.step, draft.kind, at, draft.data)
        database.after_commit(partial(listener, record))
    return stored[0][0] if stored else None


def _select(database: Database, task: str, where: str, *values: Any) -> list[Stored]:
    rows = database.rows(
        "SELECT seq, step, kind, at, data, raw, key FROM rein_journal "
        f"WHERE task = ? AND {where} ORDER BY seq",
        (task, *values),
    )
    return [
        Stored(seq, Record(task, step, kind, at, _loaded(data)), _loaded(raw), key)
        for seq, step, kind, at, data, raw, key in rows
    ]


def _loaded(text: str | None) -> Json:
    return json.loads(text) if text else {}


def read(database: Database, task: str, after: int = 0) -> list[Stored]:
    """Return a task's records, from the one behind the number `after`."""
    return _select(database, task, "seq > ?", after)


def read_redacted(database: Database, task: str) -> list[Record]:
    """Return the records that the trace shows."""
    rows = database.rows(
        "SELECT step, kind, at, data FROM rein_journal WHERE task = ? AND data IS NOT NULL "
        "ORDER BY seq",
        (task,),
    )
    return [Record(task, step, kind, at, json.loads(data)) for step, kind, at, data in rows]


def find(database: Database, task: str, key: str) -> Stored | None:
    return next(iter(_select(database, task, "key = ?", key)), None)


def find_result(database: Database, task: str, source: str, fingerprint: str) -> Stored | None:
    """Return a call's final result, where its step is not known."""
    keys = _keys_from(database, task, f"result:{source}:{fingerprint}:")
    return find(database, task, keys[-1]) if keys else None


def _keys_from(database: Database, task: str, start: str) -> list[str]:
    """Return a task's keys that begin with `start`. SQL cannot look into one that is sealed."""
    query = "SELECT key FROM rein_journal WHERE task = ? AND key IS NOT NULL ORDER BY seq"
    return [key for (key,) in database.rows(query, (task,)) if key.startswith(start)]


def of_kind(database: Database, task: str, kind: Kind, step: int | None = None) -> list[Stored]:
    if step is None:
        return _select(database, task, "kind = ?", kind)
    return _select(database, task, "kind = ? AND step = ?", kind, step)


def pinned(database: Database, task: str) -> Json | None:
    """Return the versions under which a task was last started or resumed."""
    rows = database.rows(
        "SELECT data FROM rein_journal WHERE task = ? AND kind IN ('start', 'resume') "
        "ORDER BY seq DESC LIMIT 1",
        (task,),
    )
    return _loaded(rows[0][0]).get("pinned") if rows else None


def last_step(database: Database, task: str) -> int:
    query = "SELECT coalesce(max(step), 0) FROM rein_journal WHERE task = ?"
    return int(database.rows(query, (task,))[0][0])


def leave_branch(database: Database, task: str, step: int) -> None:
    """Free the keys of `step` and all later ones, so that the task can go another way."""
    database.rows("UPDATE rein_journal SET key = NULL WHERE task = ? AND step >= ?", (task, step))


def free_key(database: Database, task: str, key: str) -> None:
    database.rows("UPDATE rein_journal SET key = NULL WHERE task = ? AND key = ?", (task, key))


def free_result(database: Database, task: str, step: int, source: str) -> None:
    """Free the key of a call's result that has turned out to be wrong. Its record stays."""
    query = "UPDATE rein_journal SET key = NULL WHERE task = ? AND step = ? AND key = ?"
    for key in _keys_from(database, task, f"result:{source}:"):
        database.rows(query, (task, step, key))


def reword(database: Database, task: str, change: Callable[[list[Any]], list[Any]]) -> None:
    """Change each record's `[data, raw]`. Only erasing a person may do that."""
    query = "SELECT seq, data, raw FROM rein_journal WHERE task = ?"
    for seq, *stored in database.rows(query, (task,)):
        old = [text and json.loads(text) for text in stored]
        if (new := change(old)) != old:
            texts = [None if each is None else json.dumps(each) for each in new]
            database.rows("UPDATE rein_journal SET data = ?, raw = ? WHERE seq = ?", (*texts, seq))


def reply_key(step: int) -> str:
    return f"reply:{step}"


def result_key(source: str, fingerprint: str | None, step: int) -> str:
    return f"result:{source}:{fingerprint or ''}:{step}"
