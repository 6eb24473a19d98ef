"""Lets a synchronous checkpoint saver serve `ainvoke` too, from any event loop."""

import random
from collections.abc import AsyncIterator, Callable
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple

from checkrein.concurrency import Pool

LEASE = "__checkrein_lease"  # the key under which a run's configuration holds its lease


def _in_thread(name: str) -> Callable[..., Any]:
    async def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return await self.threads.run(getattr(self, name), *args, **kwargs)

    return method


class AnyLoopSaver(BaseCheckpointSaver[str]):
    """Goes first among the bases. LangGraph's own async savers are tied to one loop."""

    threads: Pool

    aget_tuple = _in_thread("get_tuple")
    aput = _in_thread("put")
    aput_writes = _in_thread("put_writes")
    adelete_thread = _in_thread("delete_thread")
    aget_delta_channel_history = _in_thread("get_delta_channel_history")

    def put(self, config: RunnableConfig, *args: Any, **kwargs: Any) -> RunnableConfig:
        """The newest id is a thread's head, so a holder that was overtaken must store no more.

        The id was drawn before this check, so one that passes is older than any successor's.
        """
        if lease := config["configurable"].get(LEASE):
            lease.check()
        return super().put(config, *args, **kwargs)

    def get_next_version(self, current: str | None, channel: None) -> str:
        """Each checkpoint holds some twenty of these, and the stock ones are three times as long.

        The random part keeps the versions of two branches of a thread apart.
        """
        number = int(current.partition(".")[0]) + 1 if current else 1
        return f"{number:09}.{random.getrandbits(24):06x}"

    async def alist(self, *args: Any, **kwargs: Any) -> AsyncIterator[CheckpointTuple]:
        for item in await self.threads.run(lambda: [*self.list(*args, **kwargs)]):
            yield item
