"""Moves the old gauges that are not tied to a task: halts, pins, counters and packs.

Rates are dropped, because their gauges do not say how long a place lasts. So are the requests to
cancel a run, and the count of writes on which the caches of the old processes depended.
"""

import json
from collections.abc import Iterator

from checkrein.runtime.digests import digest
from checkrein.state import counters, halts
from checkrein.state.database import Database
from checkrein.state.migration import old

_PINS = "pins:"
_COPY_PACK = """INSERT INTO rein_packs SELECT thread, ?, ?, ?, value FROM rein_old_gauges
    WHERE name = ? ON CONFLICT DO NOTHING"""


def move_shared(database: Database) -> None:
    """Move the gauges that belong to no thread, and the packs. `rein_heads` must be filled."""
    for name, thread, value in _gauges(database):
        kind = name.partition(":")[0]
        if kind == "pack":
            _move_pack(database, name, thread)
        elif not (stored := json.loads(value)):
            continue
        elif kind == "halt":
            for tool, reason in stored.items():
                halts.halt(database, tool, str(reason).encode(errors="replace").decode())
        elif kind == "spent":  # the total includes the holds, whose processes are gone
            counters.read(database, name).put("settled", stored["total"], stored["ends"])
        elif kind == "breaker":
            breaker = counters.read(database, name)
            breaker.put("failures", stored["failures"])
            breaker.put("open", 1, stored["until"])


def _gauges(database: Database) -> Iterator[tuple[str, str, str]]:
    """Yield the name, thread and value of each. The value of a pack is left in the database."""
    query = (
        "SELECT name, thread, CASE WHEN thread IS NULL THEN value END FROM rein_old_gauges "
        f"WHERE name > ? AND (thread IS NULL OR name LIKE 'pack:%') ORDER BY name LIMIT {old.BATCH}"
    )
    after = ""
    while page := database.rows(query, (after,)):
        yield from page
        after = page[-1][0]


def _move_pack(database: Database, name: str, thread: str) -> None:
    prefix, checkpoint, previous = name.split(" ")
    query = "SELECT namespace FROM rein_heads WHERE thread = ?"
    for (namespace,) in database.rows(query, (thread,)):
        if prefix == f"pack:{digest([thread, namespace])}":
            database.rows(_COPY_PACK, (namespace, checkpoint, previous, name))


def move_pins(database: Database, thread: old.OldThread) -> None:
    found = thread.gauges.items()
    if pins := {name.removeprefix(_PINS): each for name, each in found if name.startswith(_PINS)}:
        query = "UPDATE rein_threads SET pins = ? WHERE id = ?"
        database.rows(query, (json.dumps(pins), thread.id))
