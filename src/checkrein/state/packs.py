"""Packs of message writes, so that opening a long thread reads only its newest checkpoints.

LangGraph rebuilds the messages by visiting every ancestor of a checkpoint. Their writes never
change, so a pack keeps those of a stretch of ancestors in one row, and names the pack before it.
Packs are only copies: without them, a thread reads the same and takes longer.
"""

import json
from base64 import b64decode, b64encode
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, DeltaChannelHistory, get_checkpoint_id

from checkrein.errors import StorageError
from checkrein.runtime.digests import digest
from checkrein.state.database import Database

CHANNEL = "messages"
_LONG = 40  # writes, below which a thread needs no pack
_STRETCH = 12  # checkpoints after the last pack, from which another is made


@dataclass(frozen=True)
class Packs:
    """Those that can lie before the checkpoint which `config` names."""

    database: Database
    saver: BaseCheckpointSaver[str]
    config: RunnableConfig

    def history(self, read_all: Callable[[], DeltaChannelHistory]) -> DeltaChannelHistory:
        """The writes to the messages before the checkpoint, oldest first."""
        if not get_checkpoint_id(self.config):
            return read_all()
        if not (earlier := self._listed()):
            history = read_all()
            if len(history["writes"]) >= _LONG:
                self._add(history, "")
            return history
        newest, pack, visited = self._walk_back(earlier)
        if visited >= _STRETCH:
            self._add(newest, pack)
        return self._joined(pack, earlier, newest)

    @property
    def _thread(self) -> str:
        return str(self.config["configurable"]["thread_id"])

    @cached_property
    def _prefix(self) -> str:
        namespace = self.config["configurable"].get("checkpoint_ns", "")
        return f"pack:{digest([self._thread, namespace])}"

    def _listed(self) -> dict[str, str]:
        """For each checkpoint that ends a pack, the one that ends the pack before it, or ""."""
        query = "SELECT name FROM rein_gauges WHERE thread = ? AND name LIKE ?"
        rows = self.database.rows(query, (self._thread, f"{self._prefix}%"))
        return dict(name.split(" ")[1:] for (name,) in rows)

    def _walk_back(self, packs: dict[str, str]) -> tuple[DeltaChannelHistory, str, int]:
        """What no pack holds yet, the pack before that, and how many checkpoints were read."""
        history, visited = DeltaChannelHistory(writes=[]), 0
        found = self.saver.get_tuple(self.config)
        while found and found.checkpoint["id"] not in packs:
            found = self.saver.get_tuple(found.parent_config) if found.parent_config else None
            if found:
                visited += 1
                history["writes"][:0] = [w for w in found.pending_writes or () if w[1] == CHANNEL]
                if CHANNEL in found.checkpoint["channel_values"]:  # a snapshot holds all before it
                    history["seed"] = found.checkpoint["channel_values"][CHANNEL]
                    return history, "", visited
        return history, found.checkpoint["id"] if found else "", visited

    def _joined(
        self, pack: str, earlier: dict[str, str], newest: DeltaChannelHistory
    ) -> DeltaChannelHistory:
        names = []
        while pack:
            names.append(f"{self._prefix} {pack} {earlier[pack]}")
            pack = earlier[pack]
        if not names:
            return newest
        marks = ", ".join("?" * len(names))
        query = f"SELECT name, value FROM rein_gauges WHERE name IN ({marks})"
        stored = dict(self.database.rows(query, names))
        if len(stored) < len(names):
            raise StorageError(f"Thread {self._thread!r} was deleted while it was being read.")
        history, *later = (self._load(stored[name]) for name in reversed(names))
        history["writes"] += [write for part in (*later, newest) for write in part["writes"]]
        return history

    def _load(self, value: str) -> DeltaChannelHistory:
        kind, body = json.loads(value)
        history: DeltaChannelHistory = self.saver.serde.loads_typed((kind, b64decode(body)))
        return history

    def _add(self, history: DeltaChannelHistory, previous: str) -> None:
        kind, body = self.saver.serde.dumps_typed(history)
        name = f"{self._prefix} {get_checkpoint_id(self.config)} {previous}"
        with suppress(StorageError):  # the storage may be read-only
            self.database.rows(
                "INSERT INTO rein_gauges VALUES (?, ?, ?, 1) ON CONFLICT DO NOTHING",
                (name, self._thread, json.dumps([kind, b64encode(body).decode()])),
            )
            if not self.saver.get_tuple(self.config):  # it was deleted meanwhile
                delete_packs(self.database, self._thread)


def delete_packs(database: Database, thread: str) -> None:
    database.rows("DELETE FROM rein_gauges WHERE thread = ? AND name LIKE 'pack:%'", (thread,))
