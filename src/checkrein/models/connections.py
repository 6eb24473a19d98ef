"""The HTTP clients of the hosted models. The async one is used only on the home loop."""

import functools
import os
from collections.abc import AsyncIterator
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any

import httpx
import httpx2

from checkrein.models.progress import Progress, current


class _Heard(httpx.AsyncByteStream, httpx2.AsyncByteStream):
    """Clients hide the pings and comments by which a server shows that it is alive."""

    def __init__(self, stream: Any, progress: Progress) -> None:
        self._stream, self._progress = stream, progress

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for block in self._stream:
            self._progress.hear(len(block))
            yield block

    async def aclose(self) -> None:
        await self._stream.aclose()


async def _follow(response: Any) -> None:
    if progress := current.get(None):
        progress.began = response.is_success
        progress.closing.push_async_callback(response.aclose)
        response.stream = _Heard(response.stream, progress)


def followed() -> dict[str, Any]:
    """The argument that makes an async client of httpx or httpx2 report to the current attempt."""
    return {"event_hooks": {"response": [_follow]}}


def shared_client(blocking: bool = False) -> Any:
    """One for each process: after a fork, a shared socket would give a worker another's reply."""
    return _client(os.getpid(), blocking)


@functools.cache  # which also keeps a child from closing what its parent still uses
def _client(process: int, blocking: bool) -> httpx2.Client | httpx2.AsyncClient:
    settings: dict[str, Any] = {
        "limits": httpx2.Limits(max_connections=None, max_keepalive_connections=100),
        "cookies": CookieJar(DefaultCookiePolicy(allowed_domains=[])),  # it serves every key
        "follow_redirects": True,
    }
    return httpx2.Client(**settings) if blocking else httpx2.AsyncClient(**settings, **followed())
