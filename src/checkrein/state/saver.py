"""Lets a synchronous checkpoint saver serve `ainvoke` too, from any event loop."""

import random
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple, DeltaChannelHistory

from checkrein.state.database import Database
from checkrein.state.packs import CHANNEL, Packs, delete_packs

LEASE = "__checkrein_lease"  # the key under which a run's configuration holds its lease


def _in_thread(name: str) -> Callable[..., Any]:
    async def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return await self.database.threads.run(getattr(self, name), *args, **kwargs)

    return method


class AnyLoopSaver(BaseCheckpointSaver[str]):
    """Goes first among the bases. LangGraph's own async savers are tied to one loop."""

    database: Database

    aget_tuple = _in_thread("get_tuple")
    adelete_thread = _in_thread("delete_thread")
    aget_delta_channel_history = _in_thread("get_delta_channel_history")

    async def aput(self, config: RunnableConfig, checkpoint: Any, *args: Any) -> RunnableConfig:
        await self._store(config, partial(self.put, config, checkpoint, *args))
        address = {name: config["configurable"][name] for name in ("thread_id", "checkpoint_ns")}
        return {"configurable": address | {"checkpoint_id": checkpoint["id"]}}

    async def aput_writes(
        self, config: RunnableConfig, writes: Any, task_id: str, task_path: str = ""
    ) -> None:
        await self._store(config, partial(self.put_writes, config, [*writes], task_id, task_path))

    async def _store(self, config: RunnableConfig, job: Callable[[], object]) -> None:
        """The facade's own checkpoints can wait. Those of a graph that a tool invokes cannot."""
        settings = config["configurable"]
        lease = settings.get(LEASE)
        if lease and (lease.name, "") == (settings["thread_id"], settings["checkpoint_ns"]):
            lease.backlog.add(job)
        else:
            await self.database.threads.run(job)

    def put(self, config: RunnableConfig, *args: Any, **kwargs: Any) -> RunnableConfig:
        """The newest id is a thread's head, so a holder that was overtaken must store no more.

        The id was drawn before this check, so one that passes is older than any successor's.
        """
        if lease := config["configurable"].get(LEASE):
            lease.check()
        return super().put(config, *args, **kwargs)

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        stock = partial(super().get_delta_channel_history, config=config, channels=channels)
        if [*channels] != [CHANNEL]:
            return stock()
        return {CHANNEL: Packs(self.database, self, config).history(lambda: stock()[CHANNEL])}

    def delete_thread(self, thread_id: str) -> None:
        super().delete_thread(thread_id)
        delete_packs(self.database, str(thread_id))

    def get_next_version(self, current: str | None, channel: None) -> str:
        """Each checkpoint holds some twenty of these, and the stock ones are three times as long.

        The random part keeps the versions of two branches of a thread apart.
        """
        number = int(current.partition(".")[0]) + 1 if current else 1
        return f"{number:09}.{random.getrandbits(24):06x}"

    async def alist(self, *args: Any, **kwargs: Any) -> AsyncIterator[CheckpointTuple]:
        for item in await self.database.threads.run(lambda: [*self.list(*args, **kwargs)]):
            yield item
