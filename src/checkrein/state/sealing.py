"""Keeps LangGraph's savers from storing anything readable, when the storage has a key.

`EncryptedSerializer` covers what a saver serialises. A saver also stores the thread's id and the
metadata as it gets them, so here it gets them sealed.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple, get_checkpoint_metadata
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from checkrein.errors import UsageError
from checkrein.state.cipher import Cipher

if TYPE_CHECKING:
    from checkrein.state.database import Database

_PLACE = ("checkpoint_ns", "checkpoint_id")
_METADATA = "sealed"


@dataclass(frozen=True)
class BlobTable:
    """A stock saver's table with serialised values. It also has `thread_id`, `channel`, `type`."""

    name: str
    column: str
    key: tuple[str, ...] = (*_PLACE, "task_id", "idx")  # within one thread

    def rewrite(
        self,
        database: "Database",
        thread: str,
        change: Callable[[str, str, bytes], tuple[str, str, bytes] | None],
    ) -> None:
        """Give `change` each row's channel, type and value. It returns thread, type and value."""
        columns = ", ".join(["channel", "type", self.column, *self.key])
        where = " AND ".join(f"{name} = ?" for name in ("thread_id", *self.key))
        update = f"UPDATE {self.name} SET thread_id = ?, type = ?, {self.column} = ? WHERE {where}"
        query = f"SELECT {columns} FROM {self.name} WHERE thread_id = ? AND type <> ?"
        for channel, kind, value, *key in database.raw_rows(query, (thread, "empty")):
            if new := change(channel, kind, value):
                database.raw_rows(update, (*new, thread, *key))


class Sealing(BaseCheckpointSaver[str]):
    """Goes just before a stock saver among the bases. With no cipher, it passes all calls on."""

    cipher: Cipher | None = None
    blob_tables: tuple[BlobTable, ...]  # that of the nodes' writes is the first

    def use(self, cipher: Cipher) -> None:
        self.cipher, self.serde = cipher, EncryptedSerializer(cipher, self.serde)

    def stored_name(self, thread: object) -> str:
        return self.cipher.seal(str(thread)) if self.cipher else str(thread)

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        found = super().get_tuple(self._sealed(config))
        return found and self._opened(found)

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        if not self.cipher:
            return super().list(config, filter=filter, before=before, limit=limit)
        config, most = config and self._sealed(config), None if filter else limit
        found = [*map(self._opened, super().list(config, before=before, limit=most))]
        return islice((each for each in found if _holds(each.metadata, filter or {})), limit)

    def put(
        self, config: RunnableConfig, checkpoint: Any, metadata: Any, new_versions: Any
    ) -> RunnableConfig:
        if self.cipher:
            text = json.dumps(get_checkpoint_metadata(config, metadata))
            metadata = {_METADATA: self.cipher.seal(text)}
        stored = super().put(self._sealed(config), checkpoint, metadata, new_versions)
        return self._opened_config(stored)

    def put_writes(
        self, config: RunnableConfig, writes: Any, task_id: str, task_path: str = ""
    ) -> None:
        super().put_writes(self._sealed(config), writes, task_id, task_path)

    def delete_thread(self, thread_id: str) -> None:
        super().delete_thread(self.stored_name(thread_id))

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        if self.cipher:  # a saver reads the metadata to see which checkpoints it must keep
            raise UsageError("With a key, the checkpointer cannot prune. Use storage.prune.")
        super().prune(thread_ids, strategy=strategy)

    def _sealed(self, config: RunnableConfig) -> RunnableConfig:
        """Return the address alone, since a saver adds the rest of a config to the metadata."""
        if not self.cipher:
            return config
        settings = config["configurable"]
        place = {name: settings[name] for name in _PLACE if name in settings}
        if "thread_id" in settings:
            place["thread_id"] = self.stored_name(settings["thread_id"])
        return {"configurable": place}

    def _opened_config(self, config: RunnableConfig) -> RunnableConfig:
        if not self.cipher:
            return config
        settings = config["configurable"]
        return {"configurable": settings | {"thread_id": self.cipher.open(settings["thread_id"])}}

    def _opened(self, found: CheckpointTuple) -> CheckpointTuple:
        if not self.cipher:
            return found
        stored: Any = found.metadata
        return found._replace(
            config=self._opened_config(found.config),
            metadata=json.loads(self.cipher.open(stored[_METADATA])),
            parent_config=found.parent_config and self._opened_config(found.parent_config),
        )


def _holds(found: Any, wanted: Any) -> bool:
    if isinstance(found, Mapping) and isinstance(wanted, Mapping):
        return all(_holds(found.get(name), value) for name, value in wanted.items())
    return bool(found == wanted)


def checkpoints_of(saver: Sealing, thread: str) -> list[CheckpointTuple]:
    return [*saver.list({"configurable": {"thread_id": thread}})]


def put_again(saver: Sealing, saved: CheckpointTuple, new_versions: Mapping[str, Any]) -> None:
    """Store a checkpoint that has been read. Which is its thread's newest does not change."""
    own = saved.config["configurable"]
    first: Any = {"configurable": {name: own[name] for name in ("thread_id", "checkpoint_ns")}}
    Sealing.put(saver, saved.parent_config or first, saved.checkpoint, saved.metadata, new_versions)


def put_all(saver: Sealing, checkpoints: list[CheckpointTuple]) -> None:
    """Store a thread's checkpoints in a saver that has none of them, without their writes."""
    stored: set[tuple[str, str, Any]] = set()
    for saved in checkpoints:
        place = saved.config["configurable"]["checkpoint_ns"]
        versions = saved.checkpoint["channel_versions"]
        unseen = {k: v for k, v in versions.items() if (place, k, v) not in stored}
        put_again(saver, saved, unseen)
        stored.update((place, k, v) for k, v in unseen.items())
