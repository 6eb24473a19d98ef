"""Celery jobs. Any worker can run any of them, and each can be delivered any number of times."""

import logging
import os
import threading
import time
from functools import cache
from typing import Any

from celery import Celery
from celery.signals import worker_ready

from checkrein import Agent, Overloaded, Principal, Result, StorageError, ThreadBusy

REDIS = os.environ["REDIS_URL"]
REDELIVER_SECONDS = int(os.getenv("REDELIVER_SECONDS", "60"))
# Stands for your directory. A job names its user, and gets the roles that they have when it runs.
STAFF = {"ann": Principal("ann", tenant="north", roles={"support", "sender"})}

app = Celery("tickets", broker=REDIS, backend=REDIS)
app.conf.update(
    # A job leaves the queue only when it has ended, so one whose worker died is delivered again.
    task_acks_late=True,
    task_reject_on_worker_lost=True,
    broker_transport_options={
        # This may be shorter than a task: a second delivery finds the thread busy, and waits.
        "visibility_timeout": REDELIVER_SECONDS,
        "unacked_restore_interval": 2,
        "unacked_restore_throttle": 1,
        # A worker that dies with this lock stops all redelivery, by default for five minutes.
        "unacked_mutex_expire": 10,
    },
    worker_pool="threads",  # a task mostly waits for its model
    worker_prefetch_multiplier=1,
)
job = app.task(
    autoretry_for=(ThreadBusy, Overloaded, StorageError),
    max_retries=None,
    retry_backoff=True,
    retry_backoff_max=10,
)


@cache
def agent() -> Agent[Any]:
    """Built by the first job, so that a worker can start while the database is down."""
    from examples.tickets.agent import agent as tickets

    return tickets.replace(storage=os.environ["CHECKREIN_STORAGE"], name="tickets")


def submit(request_id: str, user: str, task: str) -> str:
    """For your web service. Once this has returned a thread's id, the task cannot be lost."""
    thread = agent().accept(task, request_id=request_id, principal=STAFF[user])
    start.delay(request_id, user, task)
    return thread


@worker_ready.connect
def sweep_in_background(**_: object) -> None:
    """Celery can drop a job whose worker dies as it fetches it. Its task is then run from here."""

    def sweep() -> None:
        while True:
            time.sleep(REDELIVER_SECONDS)
            try:
                agent().recover(idle_for=2 * REDELIVER_SECONDS)
            except StorageError as error:
                logging.getLogger(__name__).warning("Nothing was recovered: %s", error)

    threading.Thread(target=sweep, daemon=True).start()


@job
def start(request_id: str, user: str, task: str) -> dict[str, Any]:
    """Run a task to its stop. The same request id continues that task, and starts no other."""
    return report(agent().run(task, request_id=request_id, principal=STAFF[user]))


@job
def decide(thread: str, user: str, action: str, approve: bool, approver: str) -> dict[str, Any]:
    """Approve or reject one action of the user's thread, and run the task on to its next stop."""
    # An earlier delivery may have stored the decision. Then all that is left is to go on.
    result = agent().resume(thread, principal=STAFF[user])
    if action in (pending.id for pending in result.pending):
        result = agent().resume(
            thread,
            approve=[action] if approve else [],
            reject=[] if approve else [action],
            approver=approver,
            principal=STAFF[user],
        )
    return report(result)


def report(result: Result[Any]) -> dict[str, Any]:
    return {
        "thread": result.thread_id,
        "stop": result.stop.value,
        "detail": result.detail,
        "output": result.output and result.output.model_dump(mode="json"),
        "pending": [{"id": a.id, "tool": a.tool, "args": a.args} for a in result.pending],
        "actions": {action.id: action.status for action in result.actions},
    }
