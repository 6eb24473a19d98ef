"""Stores what a tool says with `ctx.progress`, without making the tool wait."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from checkrein.errors import StorageError
from checkrein.guard.context import Job
from checkrein.runtime.concurrency import agent_loop
from checkrein.state.watching import Progress, note_progress

LONGEST = 200  # characters
_PAUSE = 0.5  # seconds between two notes that are stored


class Reporter:
    """Keeps the newest note of one attempt. It is called from the tool's thread or loop."""

    def __init__(self, job: Job, is_over: Callable[[], bool]) -> None:
        self._job, self._is_over = job, is_over
        self._text: str | None = None
        self._storing: asyncio.Task[None] | None = None

    def __call__(self, text: str) -> None:
        agent_loop().call_soon_threadsafe(self._take, str(text)[:LONGEST])

    def _take(self, text: str) -> None:
        self._text = text
        if not self._storing or self._storing.done():
            self._storing = asyncio.create_task(self._store())

    async def _store(self) -> None:
        job, root = self._job, self._job.context.root
        where = (root.database, root.thread, root.id, job.context.root_step(job.step))
        while self._text is not None and not self._is_over():
            said, self._text = Progress(job.contract.name, self._text), None
            with suppress(StorageError):  # a lost note must not fail its tool
                await root.run(note_progress, *where, said)
            await asyncio.sleep(_PAUSE)
