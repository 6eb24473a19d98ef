"""The HTTP reader: GET from allowed hosts, within a size and a time, as readable text."""

import asyncio
import json
import socket
import ssl
import threading
import zlib
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Any

import httpx
from langchain_core.tools import StructuredTool

from checkrein.errors import CheckreinError, ToolError
from checkrein.runtime.concurrency import on_thread
from checkrein.runtime.textfiles import decode_text
from checkrein.tools.builtin.formats.html import LATIN_1, html_text
from checkrein.tools.builtin.formats.pdf import pdf_pages
from checkrein.tools.builtin.hosts import AllowList, port_of
from checkrein.tools.declaration.declare import tool
from checkrein.tools.faults import classify

MAX_REDIRECTS = 5

_HEADERS = {"User-Agent": "checkrein", "Accept-Encoding": "gzip"}
_READABLE = ("text/", "json", "xml", "yaml", "pdf")


def http_reader(
    allowed_hosts: Iterable[str] = (),
    *,
    max_bytes: int = 2_000_000,
    timeout: float = 20,
    targets: Collection[str] = (),
) -> StructuredTool:
    """The tool `read_url`. It fetches from `allowed_hosts` alone, redirects included.

    With `targets=["url"]`, a URL that has no origin needs approval after outside content.

    `example.com` allows any port, and `*.example.com` does not include `example.com`. It follows up
    to five redirects, and uses no proxy, cookies or credentials. `SSL_CERT_FILE` names your own
    certificate authority.
    """
    hosts = AllowList(allowed_hosts)
    tls = httpx.create_ssl_context()

    async def read_url(url: str) -> dict[str, Any]:
        try:
            async with asyncio.timeout(timeout):
                target = httpx.URL(url.strip() if "://" in url else f"https://{url.strip()}")
                return await _read(target, hosts, tls, max_bytes)
        except (httpx.InvalidURL, UnicodeError):
            raise ToolError("invalid_arguments", "That is not a valid URL.") from None
        except (httpx.HTTPError, OSError) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):  # no retry will mend it
                raise ToolError("rejected", "The site's certificate is not trusted.") from error
            raise classify(error) from error

    allowed = ", ".join(hosts.shown[:20]) or "none"
    description = (
        f"Fetch a web page or JSON document and return its text. Allowed hosts: {allowed}."
    )
    return tool(
        read_url,
        effect="read",
        description=description,
        outside=True,
        timeout=timeout,
        targets=targets,
    )


async def _read(
    url: httpx.URL, hosts: AllowList, tls: ssl.SSLContext, limit: int
) -> dict[str, Any]:
    for _ in range(MAX_REDIRECTS + 1):
        hosts.check(url)
        # A bare transport has no proxy, cookies or .netrc, and follows nothing by itself.
        async with httpx.AsyncHTTPTransport(verify=tls) as transport:
            response = await _get(transport, url, hosts)
            if response.has_redirect_location:
                url = url.join(response.headers["Location"])
                continue
            response.raise_for_status()
            kind = response.headers.get("Content-Type", "text/plain").partition(";")[0].lower()
            if not any(word in kind for word in _READABLE):
                raise ToolError("rejected", f"The page is {kind[:60]}, which is not text.")
            body = await _body(response, limit)
        content = await _converted(body, kind, response.charset_encoding)
        return {"url": str(url), **content}
    raise ToolError("rejected", f"The page redirects more than {MAX_REDIRECTS} times.")


async def _get(
    transport: httpx.AsyncHTTPTransport, url: httpx.URL, hosts: AllowList
) -> httpx.Response:
    """Connects to the very address that was checked, so a second look-up cannot change it."""
    name = url.raw_host.decode()
    found = await on_thread(socket.getaddrinfo, name, port_of(url), 0, socket.SOCK_STREAM)
    *others, last = hosts.usable(url, list(dict.fromkeys(str(entry[4][0]) for entry in found)))

    async def send(address: str, patience: float | None) -> httpx.Response:
        request = httpx.Request(
            "GET",
            url.copy_with(host=address),
            headers={**_HEADERS, "Host": url.netloc.decode()},
            extensions={"sni_hostname": name, "timeout": {"connect": patience}},
        )
        response = await transport.handle_async_request(request)
        response.request = request
        return response

    for address in others:
        with suppress(httpx.ConnectError, httpx.ConnectTimeout):
            return await send(address, 3.0)
    return await send(last, None)


async def _body(response: httpx.Response, limit: int) -> bytes:
    """Unpacked here, because httpx unpacks each chunk whole, however large it turns out."""
    packed = "gzip" in response.headers.get("Content-Encoding", "").lower()
    body = bytearray()
    async for chunk in response.aiter_raw():
        body += chunk
        if len(body) > limit:
            break
    if packed and len(body) <= limit:
        unpacker = zlib.decompressobj(wbits=31)
        with suppress(zlib.error):
            body = bytearray(unpacker.decompress(body, limit + 1))
        if len(body) <= limit and not unpacker.eof:
            raise ToolError("unavailable", "The page arrived damaged.")
    if len(body) > limit:
        raise ToolError("too_large", f"The page is over {limit:,} bytes.")
    return bytes(body)


async def _converted(body: bytes, kind: str, charset: str | None) -> dict[str, Any]:
    """A small page can keep a parser busy for hours, so it stops when nobody waits for it."""
    given_up = threading.Event()

    def check() -> None:
        if given_up.is_set():
            raise TimeoutError

    try:
        return await on_thread(_content, body, kind, charset, check)
    finally:
        given_up.set()


def _content(
    body: bytes, kind: str, charset: str | None, check: Callable[[], None]
) -> dict[str, Any]:
    from bs4 import UnicodeDammit

    try:
        if "pdf" in kind:
            pages, unread = pdf_pages(body, check)
            skipped = {"skipped": [part.what for part in unread]} if unread else {}
            return {"text": "\n\n".join(pages), **skipped}
        if "html" in kind:
            return {"text": html_text(body, check, charset)}
        if charset:
            text = UnicodeDammit(body, [charset], exclude_encodings=LATIN_1).unicode_markup or ""
        else:
            text = decode_text(body)
    except (ValueError, CheckreinError) as error:
        raise ToolError("rejected", f"The page cannot be read: {error}") from None
    if "json" in kind:
        with suppress(ValueError, RecursionError):
            return {"json": json.loads(text)}
    return {"text": text}
