"""The events of one run. They are added on the agent loop, and read from anywhere."""

import math
import time
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import replace

from checkrein.events import CallEvent, Event, ResultEvent, TextEvent
from checkrein.runtime.concurrency import wait_done
from checkrein.runtime.timing import Deadline


class Feed:
    """A `paced` run starts no step while events lie unread, so one whose reader has left rests."""

    def __init__(self, *, paced: bool = False) -> None:
        self.events: list[Event] = []
        self.closed = False
        self.resting_since = math.inf
        self._paced, self._read = paced, 0
        self._changed, self._reading = Future[None](), Future[None]()

    def put(self, event: Event) -> None:
        if not (isinstance(event, TextEvent) and event.retract) or self.shown(event.step):
            self.events.append(event)
            self._tell()

    def close(self, _: object = None) -> None:
        self.closed = True
        self._tell()

    def _tell(self) -> None:
        changed, self._changed = self._changed, Future()
        changed.set_result(None)

    def beyond(self, count: int) -> Future[None]:
        """It ends once there are more than the `count` events that were read, or no more come."""
        changed, self._read = self._changed, max(count, self._read)
        if not self._reading.done():
            with suppress(InvalidStateError):
                self._reading.set_result(None)
        if len(self.events) > count or self.closed:
            changed = Future()
            changed.set_result(None)
        return changed

    def shown(self, step: int) -> str:
        """The text of this step that stands, if nothing has come after it."""
        pieces = []
        for event in reversed(self.events):
            if not isinstance(event, TextEvent) or event.step != step or event.retract:
                break
            pieces.append(event.text)
        return "".join(reversed(pieces))

    async def keep_pace(self, deadline: Deadline) -> None:
        while self._paced and deadline.left() > 0:
            self._reading = Future() if self._reading.done() else self._reading
            if self._read >= len(self.events):
                break
            self.resting_since = time.monotonic()
            await wait_done(self._reading, deadline.left())
        self.resting_since = math.inf


class SubFeed(Feed):
    """A sub-agent's calls and results, shown under its parent's call. Its text is not shown."""

    def __init__(self, above: Feed, step: int, call: str) -> None:
        super().__init__()
        self._above, self._step, self._call = above, step, call

    def put(self, event: Event) -> None:
        if isinstance(event, CallEvent | ResultEvent):
            self._above.put(replace(event, step=self._step, parent=event.parent or self._call))

    async def keep_pace(self, deadline: Deadline) -> None:
        await self._above.keep_pace(deadline)
