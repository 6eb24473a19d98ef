"""Packs of message writes, so that opening a long thread reads only its newest checkpoints.

The messages are rebuilt by visiting every ancestor of a checkpoint. Their writes never change, so
a pack keeps those of a stretch of ancestors in one row, and names the pack before it. Packs are
only copies: without them, a thread reads the same and takes longer.
"""

import json
from base64 import b64decode, b64encode
from contextlib import suppress
from dataclasses import dataclass

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, DeltaChannelHistory

from checkrein.errors import StorageError
from checkrein.state.database import Database, marks

CHANNEL = "messages"
_STRETCH = 8  # checkpoints after the last pack, from which another is made
_HERE = "thread = ? AND namespace = ?"


@dataclass(frozen=True)
class Packs:
    """The packs of one graph in one thread."""

    database: Database
    saver: BaseCheckpointSaver[str]
    thread: str
    namespace: str

    def history(self, config: RunnableConfig) -> DeltaChannelHistory:
        """Return the writes to the messages before the checkpoint of `config`, oldest first."""
        query = f"SELECT checkpoint, previous FROM rein_packs WHERE {_HERE}"
        packs = dict(self.database.rows(query, (self.thread, self.namespace)))
        newest, visited, found = DeltaChannelHistory(writes=[]), 0, self.saver.get_tuple(config)
        target = found.checkpoint["id"] if found else ""
        while found and found.checkpoint["id"] not in packs:
            found = self.saver.get_tuple(found.parent_config) if found.parent_config else None
            if found:
                visited += 1
                newest["writes"][:0] = [w for w in found.pending_writes or () if w[1] == CHANNEL]
                if CHANNEL in found.checkpoint["channel_values"]:  # a snapshot holds all before it
                    newest["seed"], found = found.checkpoint["channel_values"][CHANNEL], None
        last_pack = found.checkpoint["id"] if found else ""
        if visited >= _STRETCH:
            self._add(target, last_pack, newest)
        return self._joined(last_pack, packs, newest)

    def _joined(
        self, pack: str, packs: dict[str, str], newest: DeltaChannelHistory
    ) -> DeltaChannelHistory:
        names = []
        while pack:
            names.append(pack)
            pack = packs[pack]
        if not names:
            return newest
        stored = dict(
            self.database.rows(
                f"SELECT checkpoint, body FROM rein_packs WHERE {_HERE} "
                f"AND checkpoint IN ({marks(names)})",
                (self.thread, self.namespace, *names),
            )
        )
        if len(stored) < len(names):
            raise StorageError(f"Thread {self.thread!r} was deleted while it was being read.")
        history, *later = (self._load(stored[name]) for name in reversed(names))
        history["writes"] += [write for part in (*later, newest) for write in part["writes"]]
        return history

    def _load(self, value: str) -> DeltaChannelHistory:
        kind, body = json.loads(value)
        history: DeltaChannelHistory = self.saver.serde.loads_typed((kind, b64decode(body)))
        return history

    def _add(self, checkpoint: str, previous: str, history: DeltaChannelHistory) -> None:
        """Store a pack, unless its thread has just been deleted or the storage is read-only."""
        kind, body = self.saver.serde.dumps_typed(history)
        packed = json.dumps([kind, b64encode(body).decode()])
        with suppress(StorageError):
            self.database.rows(
                "INSERT INTO rein_packs SELECT thread, namespace, ?, ?, ? FROM rein_heads "
                f"WHERE {_HERE} {{for_update}} ON CONFLICT DO NOTHING",
                (checkpoint, previous, packed, self.thread, self.namespace),
            )
