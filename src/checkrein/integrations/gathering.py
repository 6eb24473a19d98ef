"""Brings together the calls of one reply, which `create_agent` sends as separate, parallel tasks.

The app's middleware may change a call on its way, or keep it back. So each call runs only in its
own task, with the arguments with which it has arrived. It is all touched on the agent loop alone.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from checkrein.guard.context import CallContext
from checkrein.guard.order import Finished
from checkrein.guard.verdicts import Call, Verdict
from checkrein.integrations.replies import HostReply

PATIENCE = 3.0  # seconds in which nothing happens, after which a missing call is taken as kept back


@dataclass
class Gathering:
    """What the parallel calls of one reply share in one run of the graph, by their ids."""

    reply: HostReply
    context: CallContext
    given_ids: dict[str, str | None]  # as the model wrote them, which may be the same for several
    misspelt: list[Call]  # they name no tool, and may be writes that later ones count on
    held: dict[str, Verdict] = field(default_factory=dict)  # by an earlier run, at a pause
    begun: dict[str, Call] = field(default_factory=dict)  # as an earlier run has stored them
    stopped: dict[str, Finished] = field(default_factory=dict)  # in an earlier run, with its task
    ran: dict[str, Finished] = field(default_factory=dict)  # in this run; some may have to wait
    ended: dict[str, Finished] = field(default_factory=dict)
    arrived: dict[str, Call] = field(default_factory=dict)
    absent: set[str] = field(default_factory=set)
    verdicts: list[Verdict] = field(default_factory=list)
    judged: list[Call] = field(default_factory=list)  # what those verdicts were made from
    judging: asyncio.Lock = field(default_factory=asyncio.Lock)
    is_reopened: bool = False
    is_paused: bool = False  # one call asks for all, and the others are to leave
    error: BaseException | None = None  # it has ended one call, and ends those that wait for it
    _changed: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def calls(self) -> list[Call]:
        """The reply's calls, as far as they are known to be going to run."""
        present = (each for each in self.reply.calls if each.id not in self.absent)
        return [self.begun.get(c.id) or self.arrived.get(c.id) or c for c in present]

    @property
    def results(self) -> dict[str, Finished]:
        """Those of the calls that have ended, or that had stopped the task and do not come again.

        After a crash, LangGraph runs only the calls whose results it had not yet stored.
        """
        return {name: self.stopped[name] for name in self.absent & self.stopped.keys()} | self.ended

    def arrive(self, given_id: str | None, tool: str, args: dict[str, Any]) -> Call:
        """Note that a task has come with these arguments, and return the call that it is for."""
        asked = min(
            (each for each in self.reply.calls if self.given_ids[each.id] == given_id),
            key=lambda each: ((each.tool, each.args) != (tool, args), each.id in self.arrived),
        )
        call = replace(asked, tool=tool, args=args, problem=None)
        self.arrived[call.id], self.error = call, None
        self.absent.discard(call.id)
        self.notify_change()
        return call

    def before(self, call: Call) -> list[Call]:
        ids = [each.id for each in self.reply.calls]
        return self.reply.calls[: ids.index(call.id)] if call.id in ids else []

    def notify_change(self) -> None:
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()

    async def wait_for_ends(self, calls: Sequence[Call]) -> None:
        """Wait until these calls have their results, or the reply pauses."""
        await self._wait(calls, lambda name: name in self.ended or self.is_paused)
        if self.error:
            raise self.error

    async def wait_for_arrivals(self, calls: Sequence[Call]) -> None:
        await self._wait(calls, lambda name: name in self.arrived or name in self.ended)

    async def _wait(self, calls: Sequence[Call], is_there: Callable[[str], bool]) -> None:
        while not self.error and (
            left := {each.id for each in calls if not is_there(each.id)} - self.absent
        ):
            changed, is_coming = self._changed, left & self.arrived.keys()
            with suppress(TimeoutError):
                async with asyncio.timeout(None if is_coming else PATIENCE):
                    await changed.wait()
            if not changed.is_set():
                self.absent |= left
                self.notify_change()
