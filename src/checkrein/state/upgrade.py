"""Fills in what tasks of storage format 1 lack. If it is interrupted, the next opening goes on."""

import json

from checkrein.state.budget import Stop
from checkrein.state.database import Database
from checkrein.state.principal import ANONYMOUS, Principal
from checkrein.state.tasks import LATEST
from checkrein.state.waits import Wait, open_wait

_OLD = f"""
    SELECT id, thread, turn, ending, stop = '{Stop.awaiting_approval}' AND {LATEST},
        (SELECT owner FROM rein_threads WHERE rein_threads.id = rein_tasks.thread),
        (SELECT max(raw) FROM rein_trace WHERE task = rein_tasks.id AND step = 0 AND kind = 'start')
    FROM rein_tasks WHERE owner IS NULL LIMIT 200"""


def adopt_old_tasks(database: Database) -> None:
    while rows := database.rows(_OLD):
        for task, thread, turn, ending, paused, owner, start in rows:
            roles = json.loads(start)["principal"]["roles"] if start else []
            principal = Principal.of(owner or ANONYMOUS.key, roles)
            for action in json.loads(ending).get("pending", ()) if paused else ():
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
                open_wait(database, wait)
            database.rows(
                "UPDATE rein_tasks SET owner = ?, tenant = ?, roles = ?, agent = ? WHERE id = ?",
                (*principal.columns, None if turn else "", task),
            )
