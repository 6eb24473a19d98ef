"""Turns a thread's changes into server-sent events.

Events tell what is stored, so any worker can resume a stream. An event's id says how many messages,
actions and states the client has had, each with a digest. If a digest still fits, they are skipped.
"""

import asyncio
import hashlib
import json
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate

from pydantic import BaseModel

from checkrein import CheckreinError, Principal
from checkrein.server import access
from checkrein.server.conversations import Snapshot
from checkrein.server.host import Host
from checkrein.server.problems import log
from checkrein.server.views import encodable, view
from checkrein.server.watcher import Watcher

LONGEST = 600  # seconds, after which a stream ends, so that its user must sign in again
Event = dict[str, str]
_KINDS = ("message", "action", "state")
_NOTHING = "0"


def _marks(items: Sequence[str]) -> list[str]:
    """Return a mark for each beginning of a list, from the empty one to the whole."""

    def longer(mark: str, item: str) -> str:
        digest = hashlib.sha256((mark + item).encode()).hexdigest()[:12]
        return f"{int(mark.partition('-')[0]) + 1}-{digest}"

    return [*accumulate(items, longer, initial=_NOTHING)]


class Cursor:
    """What one client has been told."""

    def __init__(self, last_event_id: str) -> None:
        marks = last_event_id.split(".")
        fits = len(marks) == len(_KINDS) and last_event_id.isprintable()
        self._marks = dict(zip(_KINDS, marks if fits else [_NOTHING] * len(_KINDS), strict=True))
        self._actions: set[str] = set()  # as they were last sent on this connection

    def news(self, parts: dict[str, Sequence[BaseModel]]) -> Iterator[Event]:
        for kind in _KINDS:
            items = [each.model_dump_json() for each in parts[kind]]
            marks = _marks(items)
            if self._marks[kind] not in marks:
                self._marks[kind] = _NOTHING
                if kind == "message":  # a reply has been taken back
                    yield self._event("reset", "{}")
            for place in range(marks.index(self._marks[kind]), len(items)):
                self._marks[kind] = marks[place + 1]
                if kind != "action" or items[place] not in self._actions:
                    yield self._event(kind, items[place])
            if kind == "action":
                self._actions = {*items}

    def _event(self, name: str, data: str) -> Event:
        return {"event": name, "data": data, "id": ".".join(self._marks.values())}


def _parts(host: Host, snapshot: Snapshot, user: Principal) -> dict[str, Sequence[BaseModel]]:
    actions = sorted(snapshot.actions, key=lambda each: each.updated or 0)
    return {
        "message": snapshot.messages,
        "action": [view(host, each, user) for each in actions],
        "state": [snapshot.standing],
    }


def _text_event(before: str, now: str) -> Event:
    appends = bool(before) and now.startswith(before)
    data = {"text": now.removeprefix(before) if appends else now, "append": appends}
    return {"event": "text", "data": json.dumps(encodable(data))}


async def stream(
    host: Host, watcher: Watcher, thread: str, user: Principal, cursor: Cursor, *, follow: bool
) -> AsyncIterator[Event]:
    """Yield a thread's events until it has stopped, or with `follow` until the time is up."""
    ends, told, draft = time.monotonic() + LONGEST, None, ""
    with watcher.watch(thread) as bell:
        while (left := ends - time.monotonic()) > 0:
            bell.clear()
            try:
                snapshot = await watcher.snapshot(thread)
            except CheckreinError as error:
                log.warning("The stream of thread %r has ended: %s", thread, error)
                return
            if not snapshot or not access.may_read_thread(user, snapshot.owner):
                return
            if snapshot is not told:
                for event in cursor.news(_parts(host, told := snapshot, user)):
                    yield event
            now = "" if snapshot.standing.stop else watcher.drafts.get(thread, "")
            if now != draft:
                yield _text_event(draft, draft := now)
            if snapshot.standing.stop and not snapshot.is_due and not follow:
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(bell.wait(), left)
