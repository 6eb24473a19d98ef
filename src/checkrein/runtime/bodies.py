"""Watches the body of an HTTP response that an SDK reads, to limit its size and its time."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing
from typing import Any

import httpx
import httpx2


def watch_body(response: Any, on_block: Callable[[bytes], None]) -> None:
    """Pass each block of the body to `on_block` before its reader gets it. `on_block` may raise.

    The blocks are decompressed, so that a limit applies to the real size. Call this in a response
    hook of httpx or httpx2.
    """
    packing = {"Content-Encoding": response.headers.pop("Content-Encoding", "identity")}
    packed = type(response)(200, headers=packing, stream=response.stream)
    response.stream = _WatchedBody(packed, on_block)


class _WatchedBody(
    httpx.SyncByteStream, httpx.AsyncByteStream, httpx2.SyncByteStream, httpx2.AsyncByteStream
):
    def __init__(self, packed: Any, on_block: Callable[[bytes], None]) -> None:
        self._packed, self._on_block = packed, on_block

    def __iter__(self) -> Iterator[bytes]:
        for block in self._packed.iter_bytes():
            self._on_block(block)
            yield block

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async with aclosing(self._packed.aiter_bytes()) as blocks:
            async for block in blocks:
                self._on_block(block)
                yield block
                await asyncio.sleep(0)  # decompressing alone never lets other tasks run

    def close(self) -> None:
        self._packed.close()

    async def aclose(self) -> None:
        await self._packed.aclose()
