"""What a process remembers of long threads, so that a new turn reads only the latest checkpoints.

LangGraph rebuilds the messages from the writes of all of a checkpoint's ancestors, and those never
change. They are remembered as bytes, so that no run shares an object with another.
"""

import pickle
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple, DeltaChannelHistory, PendingWrite

from checkrein.concurrency import at_fork

_BYTES = 64_000_000  # for all threads together
_LONG = 40  # writes, below which reading them all is as quick
_FURTHEST = 100  # checkpoints that are read one by one to catch up


@dataclass(frozen=True)
class _Known:
    checkpoint: str
    history: bytes


class Recent:
    """Threads that were used least lately are forgotten first."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._guard = threading.Lock()
        self._known: OrderedDict[Hashable, _Known] = OrderedDict()
        self._bytes = 0

    def history(
        self,
        key: Hashable,
        config: RunnableConfig,
        channel: str,
        read_one: Callable[[RunnableConfig], CheckpointTuple | None],
        read_all: Callable[[], DeltaChannelHistory],
    ) -> DeltaChannelHistory:
        """The channel's writes before the checkpoint that `config` names."""
        if not (checkpoint := config["configurable"].get("checkpoint_id")):
            return read_all()
        known = self._known.get(key)
        since = known and _writes_since(known.checkpoint, config, channel, read_one)
        if known is None or since is None:
            history = read_all()
        else:
            history = pickle.loads(known.history)
            history["writes"] += since
        if len(history["writes"]) >= _LONG or "seed" in history:
            self._remember(key, _Known(checkpoint, pickle.dumps(history)))
        return history

    def _remember(self, key: Hashable, known: _Known) -> None:
        with self._guard:
            if old := self._known.pop(key, None):
                self._bytes -= len(old.history)
            self._known[key] = known
            self._bytes += len(known.history)
            while self._bytes > _BYTES:
                self._bytes -= len(self._known.popitem(last=False)[1].history)


def _writes_since(
    ancestor: str,
    config: RunnableConfig,
    channel: str,
    read: Callable[[RunnableConfig], CheckpointTuple | None],
) -> list[PendingWrite] | None:
    """None if that is no near ancestor, or if a snapshot stands in between."""
    writes: list[PendingWrite] = []
    found = read(config)
    for _ in range(_FURTHEST):
        if not found or found.checkpoint["id"] < ancestor:
            break
        if found.checkpoint["id"] == ancestor:
            return writes
        found = read(found.parent_config) if found.parent_config else None
        if not found or channel in found.checkpoint["channel_values"]:
            break
        writes[:0] = [write for write in found.pending_writes or () if write[1] == channel]
    return None


recent = Recent()
at_fork(after_in_child=recent.reset)
