"""One loaded engine per model and process, and the replies that take turns on it."""

import os
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from jinja2 import TemplateError

from checkrein.errors import CheckreinError
from checkrein.models.local.process import EngineError, Process, WorkerEvent
from checkrein.models.local.template import ChatTemplate
from checkrein.models.local.weights import prepare
from checkrein.runtime.concurrency import spawn

Ask = Callable[..., WorkerEvent]
EngineWork = Callable[[ChatTemplate, Ask, Callable[[Any], None]], None]

# On a CPU the engine keeps every prompt that it has read, in blocks of 100 MB, and never drops
# one. Starting it anew is the only way to have the memory back.
_BLOCK_TOKENS = 512
_BLOCKS = 12
_PROMPTS = 3  # kept however long they are, since reading one again takes minutes

_engines: dict[str, "Engine"] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_engines.clear)


def engine_for(name: str) -> "Engine":
    return _engines.setdefault(name, Engine(name))


class Engine:
    template: ChatTemplate  # once it is loaded

    def __init__(self, name: str) -> None:
        self.name = name
        self._turn = threading.Lock()
        self._loading = threading.Lock()
        self._process: Process | None = None
        self._kept: list[int] = []

    def load(self) -> Process:
        """The live worker, started anew if the last one was stopped or died."""
        with self._loading:
            if self._process is None or not self._process.alive:
                self._process, self._kept = self._start(), []
            return self._process

    @contextmanager
    def turn(self) -> Iterator[Process]:
        """Hold the worker for one caller, and stop it afterwards if it keeps too many prompts."""
        with self._turn:
            process = self.load()
            try:
                yield process
            finally:
                full = sum(self._kept) >= _BLOCKS and len(self._kept) >= _PROMPTS
                if full or not process.alive:
                    process.close()

    def ask(self, process: Process, *action: Any, **arguments: Any) -> WorkerEvent:
        ending = process.ask(*action, **arguments)
        tokens = ending["input_tokens"] + ending["output_tokens"]
        self._kept.append(tokens // _BLOCK_TOKENS + 1)
        return ending

    def _start(self) -> Process:
        folder = prepare(self.name)
        try:
            self.template = ChatTemplate(folder)
        except TemplateError as error:
            raise CheckreinError(f"Cannot chat with {self.name}: {error}.") from error
        process = Process()
        try:
            process.ask("load", folder=str(folder), template=self.template.source)
        except BaseException as error:
            process.close()
            if not isinstance(error, EngineError):
                raise
            raise CheckreinError(
                f"Cannot load {self.name}: {error}. If memory is not short, "
                f"delete {folder}, and the next start converts the model again."
            ) from error
        return process


class EngineJob:
    """Work that holds the engine on a thread of its own, so a slow reader holds up nobody.

    `work` is given the chat template, a way to ask the worker, and a way to report to the reader.
    """

    def __init__(self, engine: Engine, work: EngineWork) -> None:
        self.reports: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._guard = threading.Lock()
        self._cancelled = False
        self._busy: Process | None = None
        self.outcome = spawn(self._run, engine, work)
        self.outcome.add_done_callback(lambda _: self.reports.put(None))

    def cancel(self) -> None:
        """Stop now. The engine cannot leave a prompt half read, so its process is ended."""
        with self._guard:
            self._cancelled = True
            if self._busy:
                self._busy.kill()

    def _run(self, engine: Engine, work: EngineWork) -> None:
        with engine.turn() as process:
            with self._guard:
                if self._cancelled:
                    return
                self._busy = process
            try:
                work(engine.template, partial(engine.ask, process), self.reports.put)
            finally:
                with self._guard:
                    self._busy = None
