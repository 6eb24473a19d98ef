"""What needs a person, and which addresses have been told of it.

An alert is derived from the row of its call or task, so it is as durable as its event, and is gone
once somebody has acted. `rein_alerts` only records the attempts to send it.
"""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Literal

from checkrein.state import calls
from checkrein.state.actions import UNSETTLED
from checkrein.state.database import Database, marks
from checkrein.state.tables import SHOULD_GO_ON
from checkrein.state.tasks import IS_STALLED, THREAD_IS_HELD

Kind = Literal["pending", "unknown", "stalled"]

CLAIM_SECONDS = 60  # after which another worker takes over an alert that was being sent
IDLE_SECONDS = 120  # for which `recover` may take up a task, before people hear of it
NEWS_SECONDS = 7 * 86_400  # for which a stalled task is worth an alert
_RECONCILE_SECONDS = 60  # for which a run that is still at work may find an outcome out itself
_AT_ONCE = 500


@dataclass(frozen=True)
class Alert:
    """One reason to tell people. `subject` is the id of an action or of a task."""

    kind: Kind
    subject: str
    version: str  # with another one, the same subject is news again
    tenant: str | None = field(compare=False)
    thread: str = field(compare=False)
    task: str = field(compare=False)
    tool: str = field(compare=False)
    is_ripe: bool = field(compare=False)  # if not, it may yet pass without anybody's help

    @property
    def key(self) -> tuple[str, str, str]:
        return self.kind, self.subject, self.version


@dataclass(frozen=True)
class Outlook:
    """The alerts that are ripe, oldest first, and the keys and addresses that need no attempt."""

    alerts: list[Alert]
    not_due: Collection[tuple[str, ...]]

    def is_due(self, alert: Alert, address: str) -> bool:
        return (*alert.key, address) not in self.not_due


def _pending(database: Database, only: str, *values: str) -> Iterator[Alert]:
    where = f"c.status = 'pending' AND NOT {calls.OVERDUE}{only}"
    # Only an action that a person has touched can have a revision, which is in its body.
    touched = calls.select(database, f"{where} AND c.decided IS NOT NULL", *values)
    revisions = {row.id: row.revision or 0 for row in touched}
    for action, decided, tenant, thread, task, tool in database.rows(
        "SELECT c.id, c.decided, c.tenant, c.thread, c.task, c.tool FROM rein_calls AS c "
        f"WHERE {where} ORDER BY c.seq",
        values,
    ):
        is_read = decided is None or action in revisions  # or else it was touched just now
        version = str(revisions.get(action, 0))
        yield Alert("pending", action, version, json.loads(tenant), thread, task, tool, is_read)


def _unknown(database: Database, only: str, *values: str) -> Iterator[Alert]:
    # Its claims stay the same from a dead process or a lapsed job to the stored `unknown`.
    unsettled = " OR ".join(f"c.status = '{status}' AND {more}" for status, more in UNSETTLED)
    for action, claims, tenant, *rest in database.rows(
        f"SELECT c.id, c.claims, c.tenant, c.thread, c.task, c.tool, ({unsettled}) AND "
        f"(c.updated <= {{now}} - {_RECONCILE_SECONDS} OR NOT {THREAD_IS_HELD}) "
        f"FROM rein_calls AS c WHERE c.status IN {calls.IN_DOUBT} AND c.effect = 'write'{only} "
        "ORDER BY c.seq",
        values,
    ):
        yield Alert("unknown", action, str(claims), json.loads(tenant), *rest)


def _stalled(database: Database, only: str, *values: str) -> Iterator[Alert]:
    for task, stop, tenant, thread, is_ripe in database.rows(
        f"SELECT id, stop, tenant, thread, {IS_STALLED} AND updated > {{now}} - {NEWS_SECONDS} "
        f"FROM rein_tasks AS c WHERE {SHOULD_GO_ON}{only} ORDER BY seq",
        (IDLE_SECONDS, *values),
    ):
        yield Alert("stalled", task, stop or "", json.loads(tenant), thread, task, "", is_ripe)


_FINDERS = {"unknown": _unknown, "pending": _pending, "stalled": _stalled}


def look(database: Database) -> Outlook:
    """Return what there is to tell, and forget the attempts for what has been dealt with.

    A subject is remembered while it is not ripe, so a task that is resumed and fails in the same
    way again is no news.
    """
    # Read first, so that no attempt is forgotten whose subject is newer than the list below.
    tried = database.rows(
        "SELECT kind, subject, version, address, coalesce(due > {now}, true) FROM rein_alerts"
    )
    found = [alert for find in _FINDERS.values() for alert in find(database, "")]
    subjects = {(alert.kind, alert.subject) for alert in found}
    # A newer version may have been claimed since, so each row is named in full.
    gone = sorted({row[:3] for row in tried if row[:2] not in subjects})
    for first in range(0, len(gone), _AT_ONCE):
        some = gone[first : first + _AT_ONCE]
        database.rows(
            "DELETE FROM rein_alerts WHERE (kind, subject, version) IN "
            f"(VALUES {', '.join(f'({marks(key)})' for key in some)})",
            [value for key in some for value in key],
        )
    return Outlook([each for each in found if each.is_ripe], {r[:4] for r in tried if r[4]})


def claim(database: Database, alert: Alert, address: str) -> int | None:
    """Take the next attempt to send an alert, and return its number.

    Return None if it is not due, if another worker has it, or if it is out of date.
    """
    rows = database.rows(
        "INSERT INTO rein_alerts (kind, subject, version, address, task, attempts, due) "
        "VALUES (?, ?, ?, ?, ?, 1, {now} + ?) ON CONFLICT (kind, subject, version, address) "
        "DO UPDATE SET attempts = rein_alerts.attempts + 1, due = excluded.due "
        "WHERE rein_alerts.due <= {now} RETURNING attempts",
        (*alert.key, address, alert.task, CLAIM_SECONDS),
    )
    if not rows:
        return None
    now = _FINDERS[alert.kind](database, " AND c.id = ?", alert.subject)
    return int(rows[0][0]) if any(each == alert and each.is_ripe for each in now) else None


def record(database: Database, alert: Alert, address: str, retry_in: float | None) -> None:
    """End an attempt. With no `retry_in`, the alert has arrived, and is never due again."""
    database.rows(
        "UPDATE rein_alerts SET due = {now} + CAST(? AS DOUBLE PRECISION) "
        "WHERE kind = ? AND subject = ? AND version = ? AND address = ? AND due IS NOT NULL",
        (retry_in, *alert.key, address),
    )
