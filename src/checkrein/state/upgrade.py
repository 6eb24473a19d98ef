"""Fills in what tasks of storage format 1 lack. If it is interrupted, the next opening goes on."""

import json
import time
from typing import Any

from checkrein.errors import ThreadBusy
from checkrein.runtime.digests import digest
from checkrein.state.budget import Stop
from checkrein.state.database import Database
from checkrein.state.lease import Lease
from checkrein.state.principal import ANONYMOUS, Principal
from checkrein.state.tasks import LATEST
from checkrein.state.waits import ANY_PLACE, Wait, find_waits, open_wait

BATCH = 500  # tasks
_LEASE = "\tupgrade"  # which no thread's id can be
_START = "rein_trace WHERE task = rein_tasks.id AND step = 0 AND kind = 'start'"
_OLD = f"""
    SELECT id, thread, turn, updated, CASE WHEN {LATEST} THEN 1 ELSE 0 END,
        CASE WHEN stop = '{Stop.awaiting_approval}' THEN ending END,
        (SELECT owner FROM rein_threads WHERE rein_threads.id = rein_tasks.thread),
        (SELECT max(raw) FROM {_START}), (SELECT max(data) FROM {_START})
    FROM rein_tasks WHERE owner IS NULL ORDER BY seq LIMIT ?"""


def adopt_old_tasks(database: Database) -> None:
    """One process does it, and the others wait, so that none works with half of the inbox."""
    while database.rows("SELECT 1 FROM rein_tasks WHERE owner IS NULL ORDER BY seq LIMIT 1"):
        try:
            lease = Lease(database, _LEASE)
        except ThreadBusy:
            time.sleep(0.2)
            continue
        try:
            while rows := database.rows(_OLD, (BATCH,)):
                _store(database, [_adopted(database, *row) for row in rows])
        finally:
            lease.release()


def _adopted(
    database: Database,
    task: str,
    thread: str,
    turn: str,
    updated: float,
    latest: int,
    pause: str | None,
    owner: str | None,
    start: str | None,
    facts: str | None,
) -> tuple[Any, ...]:
    """The task's new columns. Its pause goes into the inbox first."""
    roles = json.loads(start)["principal"]["roles"] if start else []
    principal = Principal.of(owner or ANONYMOUS.key, roles)
    # `turn` was a digest of the agent's place in a larger graph, and of the request.
    alone = (
        start
        and facts
        and turn == digest(["", json.loads(facts)["history"] + 1, json.loads(start)["request"]])
    )
    for action in json.loads(pause).get("pending", ()) if pause and latest else ():
        wait = Wait(
            id=action["id"],
            kind="approval",
            tool=action["tool"],
            args=action["args"],
            note=action["reason"],
            thread_id=thread,
            task_id=task,
            principal=principal,
        )
        if not find_waits(database, "w.id = ?", wait.id):  # or one that was decided would reopen
            open_wait(database, wait, "" if alone else ANY_PLACE)
        database.rows("UPDATE rein_waits SET created = ? WHERE id = ?", (updated, wait.id))
    return task, *principal.columns, "" if alone else None, latest


def _store(database: Database, tasks: list[tuple[Any, ...]]) -> None:
    rows = ", ".join(["(?, ?, ?, ?, ?, CAST(? AS BIGINT))"] * len(tasks))
    database.rows(
        f"WITH found (id, owner, tenant, roles, agent, latest) AS (VALUES {rows}) "
        "UPDATE rein_tasks SET owner = found.owner, tenant = found.tenant, roles = found.roles, "
        "agent = found.agent, latest = found.latest FROM found WHERE rein_tasks.id = found.id",
        [value for task in tasks for value in task],
    )
