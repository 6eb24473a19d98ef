"""The HTTP clients of the hosted models. The async ones are used only on the agent loop."""

import functools
import os
from copy import copy
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any
from weakref import WeakKeyDictionary

import httpx
import httpx2

from checkrein.models.progress import current
from checkrein.runtime.bodies import watch_body
from checkrein.runtime.concurrency import run_sync

_last_process: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # by the user's own client


def _follow(response: Any) -> None:
    """Report each block of the response to the current attempt.

    The SDKs hide a server's pings, which must reset the timeout, and they do not limit the size.
    """
    if progress := current.get(None):
        progress.began = response.is_success
        watch_body(response, progress.receive)


async def _afollow(response: Any) -> None:
    _follow(response)
    if progress := current.get(None):
        progress.closing.push_async_callback(response.aclose)


def followed() -> dict[str, Any]:
    """The argument that makes an async client of httpx or httpx2 report to the current attempt."""
    return {"event_hooks": {"response": [_afollow]}}


class OwnTransport(httpx.AsyncBaseTransport):
    """A transport for Gemini's SDK, which otherwise may use aiohttp and skip our hooks.

    It sends through a client, because a plain transport ignores the environment's proxies.
    """

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        return await _plain_client(os.getpid()).send(request, stream=True)


@functools.cache
def _plain_client(process: int) -> httpx.AsyncClient:
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=100)
    return httpx.AsyncClient(
        limits=limits, cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[]))
    )


def http_client(own: Any, blocking: bool, proxy: str | None = None) -> Any:
    """Copy the user's `own` client, or a shared one, and make it report to the current attempt.

    The copy holds no connection of another process. With a shared socket, one worker could get the
    reply that was meant for another.
    """
    process = os.getpid()
    if own and _last_process.get(own, process) != process:
        # Closing a copy empties the connection pool that both use, and the original stays open.
        if blocking:
            copy(own).close()
        else:
            run_sync(copy(own).aclose())
    if own:
        _last_process[own] = process
    client = copy(own or _shared(process, blocking, proxy))
    hooks = [_follow if blocking else _afollow, *client.event_hooks["response"]]
    client.event_hooks = client.event_hooks | {"response": hooks}
    return client


@functools.cache  # it also keeps a forked child from closing its parent's connections
def _shared(process: int, blocking: bool, proxy: str | None) -> httpx2.Client | httpx2.AsyncClient:
    return (httpx2.Client if blocking else httpx2.AsyncClient)(
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=100),
        cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),  # no cookies: all keys share it
        follow_redirects=True,
        proxy=proxy,
    )
