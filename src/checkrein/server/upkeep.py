"""The work that nobody asks for: recovery and alerts on a timer, and draining at shutdown."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

from checkrein.server.host import Host
from checkrein.server.problems import log
from checkrein.server.watcher import Watcher

if TYPE_CHECKING:
    from checkrein.alerts import Alerts

_ROUNDS = 4  # of recovery at once, so that one slow task does not hold up the next round
_IDLE = 5  # seconds. A task whose worker lives is touched more often, and so is left alone


class Upkeep:
    def __init__(self, host: Host, watcher: Watcher, alerts: "Alerts | None", every: float) -> None:
        self._host, self._watcher, self._alerts, self._every = host, watcher, alerts, every
        self._timers: set[asyncio.Task[None]] = set()
        self._rounds: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def lifespan(self, _: object) -> AsyncIterator[None]:
        _spawn(self._rounds, self._host.recover(also=["halted"]))
        self.start_if_mounted()
        try:
            yield
        finally:
            for task in (*self._timers, *self._rounds):
                task.cancel()
            self._watcher.close()
            await asyncio.to_thread(self._host.storage.drain)

    def start_if_mounted(self) -> None:
        """Start the timers unless they run. A mounted app may never be given its lifespan."""
        if not self._timers:
            _spawn(self._timers, self._recover())
            if self._alerts:
                _spawn(self._timers, self._alert(self._alerts))

    async def _recover(self) -> None:
        while True:
            await asyncio.sleep(self._every)
            if len(self._rounds) < _ROUNDS:
                _spawn(self._rounds, self._host.recover(idle_for=_IDLE, also=["halted"]))

    async def _alert(self, alerts: "Alerts") -> None:
        while True:
            await asyncio.sleep(self._every)
            try:
                await asyncio.to_thread(alerts.deliver, self._host.storage)
            except Exception:
                log.exception("Alerts could not be delivered, and are tried again.")


def _spawn(tasks: set[asyncio.Task[None]], work: Coroutine[Any, Any, None]) -> None:
    tasks.add(task := asyncio.create_task(work))
    task.add_done_callback(tasks.discard)
