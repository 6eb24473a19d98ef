"""What our checkpoint saver adds to LangGraph's: it serves any loop, and trusts no clock.

A checkpoint's id is drawn from its worker's clock, and the stock savers take the greatest id for
the newest. Here the newest is the one that was stored last, and ancestors are found by their links.
"""

import random
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import call
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    CheckpointTuple,
    DeltaChannelHistory,
    get_checkpoint_id,
)

from checkrein.state.database import Database
from checkrein.state.lease import Lease
from checkrein.state.packs import CHANNEL, Packs
from checkrein.state.sealing import Sealing
from checkrein.state.threads import lock_thread

SAVING = "__checkrein_saving"  # the key of a run's `Saving` in its configuration


@dataclass(frozen=True)
class Saving:
    """How the checkpoints of one run are stored."""

    lease: Lease | None  # a run that has lost its thread stores no more
    # With an `address`, the graph's own checkpoints are only collected, for its runner to commit.
    address: str | None = None
    is_new: bool = False  # the address is known to have no checkpoint
    collected: list[Callable[[], object]] = field(default_factory=list)
    checkpoints: list[str] = field(default_factory=list)  # the ids among them


def _own(config: RunnableConfig) -> Saving | None:
    """Return the run's `Saving`, unless this is a graph that one of its tools has invoked."""
    settings = config["configurable"]
    saving: Saving | None = settings.get(SAVING)
    return saving if saving and (saving.address, "") == _address(config) else None


def _address(config: RunnableConfig) -> tuple[str, str]:
    settings = config["configurable"]
    return str(settings["thread_id"]), settings.get("checkpoint_ns", "")


def _in_thread(name: str) -> Callable[..., Any]:
    async def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return await self.database.threads.run(getattr(self, name), *args, **kwargs)

    return method


class Saver(Sealing):
    """Goes first among the bases of each database's saver."""

    database: Database

    adelete_thread = _in_thread("delete_thread")
    aget_delta_channel_history = _in_thread("get_delta_channel_history")

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        query = "SELECT checkpoint FROM rein_heads WHERE thread = ? AND namespace = ?"
        if not get_checkpoint_id(config) and (head := self.database.rows(query, _address(config))):
            thread, namespace = _address(config)
            named = {"thread_id": thread, "checkpoint_ns": namespace, "checkpoint_id": head[0][0]}
            config = {"configurable": named}
        return super().get_tuple(config)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        if (saving := _own(config)) and saving.is_new:
            return None
        return await self.database.threads.run(self.get_tuple, config)

    def put(self, config: RunnableConfig, checkpoint: Any, *args: Any) -> RunnableConfig:
        job = partial(self._put, config, checkpoint, *args)
        (saving.collected.append if (saving := _own(config)) else call)(job)
        if saving:
            saving.checkpoints.append(checkpoint["id"])
        address = {name: config["configurable"][name] for name in ("thread_id", "checkpoint_ns")}
        return {"configurable": address | {"checkpoint_id": checkpoint["id"]}}

    def put_writes(
        self, config: RunnableConfig, writes: Any, task_id: str, task_path: str = ""
    ) -> None:
        job = partial(self._put_writes, config, [*writes], task_id, task_path)
        (saving.collected.append if (saving := _own(config)) else call)(job)

    async def aput(self, config: RunnableConfig, *args: Any) -> RunnableConfig:
        if _own(config):
            return self.put(config, *args)
        return await self.database.threads.run(self.put, config, *args)

    async def aput_writes(
        self, config: RunnableConfig, writes: Any, task_id: str, task_path: str = ""
    ) -> None:
        if _own(config):
            return self.put_writes(config, writes, task_id, task_path)
        return await self.database.threads.run(self.put_writes, config, writes, task_id, task_path)

    def _put(self, config: RunnableConfig, checkpoint: Any, *args: Any) -> None:
        with self.database.transaction():
            self._check_holder(config)
            # Collected checkpoints are committed together, so only the last becomes the head.
            if not (saving := _own(config)) or saving.checkpoints[-1] == checkpoint["id"]:
                self.database.rows(
                    "INSERT INTO rein_heads VALUES (?, ?, ?) ON CONFLICT (thread, namespace) "
                    "DO UPDATE SET checkpoint = excluded.checkpoint",
                    (*_address(config), checkpoint["id"]),
                )
            super().put(config, checkpoint, *args)

    def _put_writes(self, config: RunnableConfig, *args: Any) -> None:
        with self.database.transaction():
            self._check_holder(config)
            super().put_writes(config, *args)

    def _check_holder(self, config: RunnableConfig) -> None:
        saving: Saving | None = config["configurable"].get(SAVING)
        lease = saving.lease if saving and not _own(config) else None  # a runner checks just once
        if lease and lease.database is self.database:
            lock_thread(self.database, lease.name, lease)

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        if [*channels] != [CHANNEL]:
            return BaseCheckpointSaver.get_delta_channel_history(
                self, config=config, channels=channels
            )
        return {CHANNEL: Packs(self.database, self, *_address(config)).history(config)}

    def delete_thread(self, thread_id: str) -> None:
        with self.database.transaction():
            super().delete_thread(thread_id)
            for table in ("rein_heads", "rein_packs"):
                self.database.rows(f"DELETE FROM {table} WHERE thread = ?", (str(thread_id),))

    def get_next_version(self, current: str | None, channel: None) -> str:
        """Return a short version. Each checkpoint holds some twenty of them.

        The random part keeps the versions of two branches of a thread apart.
        """
        number = int(current.partition(".")[0]) + 1 if current else 1
        return f"{number:09}.{random.getrandbits(24):06x}"

    async def alist(self, *args: Any, **kwargs: Any) -> AsyncIterator[CheckpointTuple]:
        for item in await self.database.threads.run(lambda: [*self.list(*args, **kwargs)]):
            yield item
