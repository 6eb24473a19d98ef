"""The bodies of a thread's attachments. Each is stored once, and only its thread can reach it."""

from collections.abc import Iterable, Mapping
from typing import Any

from checkrein.runtime.media import Attachment, Bodies, detached_result, references, restored
from checkrein.state.database import Database


def keep_bodies(database: Database, thread: str, bodies: Mapping[str, str]) -> None:
    query = "SELECT id FROM rein_attachments WHERE thread = ?"
    known = {name for (name,) in database.rows(query, (thread,))} if bodies else set()
    for name in bodies.keys() - known:
        database.rows(
            "INSERT INTO rein_attachments VALUES (?, ?, ?) ON CONFLICT DO NOTHING",
            (thread, name, bodies[name]),
        )


def read_bodies(database: Database, thread: str, wanted: Iterable[Attachment]) -> Bodies:
    """Return the bodies of those wanted attachments that are stored."""
    query = "SELECT id, body FROM rein_attachments WHERE thread = ? AND id = ?"
    names = {each.id for each in wanted}
    return dict(row for name in names for row in database.rows(query, (thread, name)))


def with_references(database: Database, thread: str, result: Any) -> Any:
    """Store the files that a tool's plain result holds, and give it back without them."""
    result = detached_result(result, bodies := Bodies())
    keep_bodies(database, thread, bodies)
    return result


def with_bodies(database: Database, thread: str, value: Any) -> Any:
    return restored(value, read_bodies(database, thread, references(value)))
