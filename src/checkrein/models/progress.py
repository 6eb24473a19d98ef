"""Follows a reply as it arrives: how long the model has been silent, and what can be shown."""

import asyncio
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator
from contextlib import AsyncExitStack, aclosing, closing
from contextvars import ContextVar
from typing import Any, TypeVar

from langchain_core.messages import AIMessage

from checkrein.errors import CheckreinError
from checkrein.models.chunks import joined
from checkrein.models.exchanges import Exchange
from checkrein.models.faults import BadEnvelope
from checkrein.models.profiles import Quirks
from checkrein.models.reading import Reading
from checkrein.models.reading.endings import blocks_of
from checkrein.models.reading.live import LiveText
from checkrein.models.reading.reply import TOLD_ACTION_LINES
from checkrein.models.request import Listener, Request
from checkrein.models.turns import with_real_names
from checkrein.runtime.concurrency import on_thread, spawn

T = TypeVar("T")

MAX_BYTES = 64 * 2**20  # of one response; a reply of 128,000 tokens streams in about half
_OPENING = 4096
_CHUNK = 100  # an estimate of the bytes that each chunk has besides its text
_LIGHT = 20_000  # bytes; work on more than this goes to a thread


class ResponseProgress:
    """Tracks one attempt's response: its size, its silence, and the text shown so far."""

    message: AIMessage  # set when the stream has ended
    reading: Reading | None = None  # of that message; set only if it is shown

    def __init__(self, on_text: Listener | None, quirks: Quirks) -> None:
        self.on_text, self.quirks = on_text, quirks
        self.exchange = Exchange()
        self.began = False
        self.opening = b""  # the first bytes of the response
        self.closing = AsyncExitStack()  # closes the responses, since some clients do not
        self._heard = time.monotonic()
        self._left = False
        self._received = self._size = 0
        self._commentary: set[Any] = set()

    def silence(self) -> float:
        return time.monotonic() - self._heard

    def receive(self, block: bytes) -> None:
        self.opening += block[: _OPENING - len(self.opening)]
        self.hear(len(block))
        self.exchange.receive(block)

    def hear(self, received: int = 0, parsed: int = 0) -> None:
        """Note that data has arrived. It raises if the response is too large or is not wanted."""
        self._heard = time.monotonic()
        self._received += received
        self._size += parsed
        if self._left:
            raise CheckreinError("The request was abandoned")
        if max(self._received, self._size) > MAX_BYTES:
            raise CheckreinError(f"The response was larger than {MAX_BYTES // 2**20} MB")

    def leave(self) -> None:
        """Make a thread that is still reading the response give it up."""
        self._left = True

    async def follow(
        self, stream: AsyncGenerator[AIMessage, None], request: Request, shown: bool
    ) -> AsyncIterator[str | tuple[AIMessage, Reading]]:
        """Read the stream. If `shown`, yield each piece of text, and then the whole reply."""
        live, chunks = LiveText(request.schemas), []
        async with aclosing(stream):
            async for chunk in stream:
                chunks.append(chunk)
                said = self._note(chunk)
                if shown and (text := await offloaded(len(said), live.feed, said)):
                    yield self._passed_on(text)
                await asyncio.sleep(0)  # a model that never waits must not hold the loop
        if not chunks:
            raise BadEnvelope("The stream was empty")
        self.message = self.completed(await offloaded(self._size, joined, chunks), request)
        if shown:
            reading = self.reading = await offloaded(self._size, request.read, self.message)
            if not reading.feedback and (text := live.finish(reading.text)):
                yield self._passed_on(text)
            yield self.message, reading

    def completed(self, reply: AIMessage, request: Request) -> AIMessage:
        """Return the client's reply with all that is needed to read it and to send it back."""
        if request.teaches_action_lines:
            reply.response_metadata = reply.response_metadata | {TOLD_ACTION_LINES: True}
        return with_real_names(self.exchange.completed(reply), request.schemas)

    def _note(self, chunk: AIMessage) -> str:
        """Count the chunk and return its text. Commentary is left out, as it is not the answer."""
        blocks = blocks_of(chunk)
        self._commentary |= {b.get("index") for b in blocks if b.get("phase") == "commentary"}
        self.hear(parsed=_CHUNK + len(str(chunk.content)))
        return "" if any(b.get("index") in self._commentary for b in blocks) else chunk.text

    def _passed_on(self, text: str) -> str:
        if self.on_text:
            self.on_text(text)
        return text


current: ContextVar[ResponseProgress] = ContextVar("checkrein_progress")


async def offloaded(size: int, function: Callable[..., T], *args: Any) -> T:
    """Call `function`. If `size` is large, call it on a thread, so that the loop stays free."""
    return await on_thread(function, *args) if size > _LIGHT else function(*args)


async def from_thread(stream: Generator[T, None, None]) -> AsyncGenerator[T, None]:
    """Read a blocking stream on one thread, which closes it when the consumer has left."""
    loop, left = asyncio.get_running_loop(), threading.Event()
    inbox: asyncio.Queue[list[T]] = asyncio.Queue(16)

    def pump() -> None:
        with closing(stream):
            for item in stream:
                asyncio.run_coroutine_threadsafe(inbox.put([item]), loop).result()
                if left.is_set():
                    return

    pumped = spawn(pump)
    pumped.add_done_callback(lambda _: asyncio.run_coroutine_threadsafe(inbox.put([]), loop))
    try:
        while items := await inbox.get():
            yield items[0]
        pumped.result()
    finally:
        left.set()
        while not inbox.empty():
            inbox.get_nowait()
