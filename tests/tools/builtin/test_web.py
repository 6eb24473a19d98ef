import asyncio
import gzip
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from checkrein.errors import ToolError, UsageError
from checkrein.tools.builtin import http_reader
from checkrein.tools.builtin.formats.html import html_text

HTML = {"Content-Type": "text/html; charset=gb2312"}
PAGES = {
    "/": (200, HTML, "<h1>退货</h1><script>x()</script><p>30天".encode("gbk")),
    "/json": (200, {"Content-Type": "application/json"}, b'{"days": 30}'),
    "/packed": (200, {"Content-Encoding": "gzip"}, gzip.compress(b"30 days")),
    "/pdf": (
        200,
        {"Content-Type": "application/pdf"},
        (Path(__file__).parent / "samples" / "policy.pdf").read_bytes(),
    ),
    "/moved": (302, {"Location": "json"}, b""),
    "/loop": (302, {"Location": "/loop"}, b""),
    "/big": (200, {}, b"x" * 20_000),
    "/unpacks-big": (200, {"Content-Encoding": "gzip"}, gzip.compress(b"x" * 2_000_000)),
    "/cut-short": (200, {"Content-Encoding": "gzip"}, gzip.compress(b"30 days")[:-12]),
    "/long-list": (200, HTML, b"<ol>" + b"<li>x</li>" * 20_000),
    "/unclosed": (200, HTML, b"<p>x</p>" * 100_000 + b"<a " * 100_000),
    "/image": (200, {"Content-Type": "image/png"}, b"\x89PNG"),
    "/gone": (404, {}, b""),
    "/busy": (429, {"Retry-After": "7"}, b""),
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.headers["Host"])
        status, headers, body = PAGES.get(self.path, (200, {}, b""))
        if self.path.startswith("/to/"):
            status, headers = 307, {"Location": self.path[4:]}
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(body)
            while self.path == "/drip" and not self.server.stopped.wait(0.02):
                self.wfile.write(b"x")

    def log_message(self, *args):
        pass


@pytest.fixture
def serve():
    servers = []

    def start():
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.seen, server.stopped = [], threading.Event()
        server.host = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.stopped.set()
        server.shutdown()
        server.server_close()


@pytest.fixture(autouse=True)
def lookups(monkeypatch):
    """Every name resolves to loopback, so that no test can leave the machine."""
    names = []

    def resolve(host, port, *args, **kwargs):
        names.append(host)
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", port))]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    return names


def refusal(reader, url):
    with pytest.raises(ToolError) as caught:
        reader.invoke({"url": url})
    return caught.value


@pytest.mark.parametrize(
    ("path", "final", "content"),
    [
        ("/", "/", {"text": "# 退货\n\n30天"}),
        ("/packed", "/packed", {"text": "30 days"}),
        ("/moved", "/json", {"json": {"days": 30}}),
    ],
)
def test_a_page_comes_back_readable_with_its_final_url(serve, path, final, content):
    host = serve().host
    reader, request = http_reader([host]), {"url": f"http://{host}{path}"}
    expected = {"url": f"http://{host}{final}", **content}
    assert reader.invoke(request) == asyncio.run(reader.ainvoke(request)) == expected


def test_a_pdf_comes_back_as_text(serve):
    page = http_reader("127.0.0.1").invoke({"url": f"http://{serve().host}/pdf"})
    assert "within 45 days" in page["text"]


def test_nothing_is_allowed_by_default(serve):
    server = serve()
    assert refusal(http_reader(), f"http://{server.host}/").code == "forbidden"
    assert server.seen == []


def test_a_redirect_is_checked_like_the_first_url(serve):
    allowed, other = serve(), serve()
    error = refusal(http_reader([allowed.host]), f"http://{allowed.host}/to/http://{other.host}/")
    assert (error.code, other.seen) == ("forbidden", [])


@pytest.mark.parametrize("host", ["shop.test", "myshop.test", "a.shop.test.other.test"])
def test_a_name_that_only_resembles_an_allowed_one_is_not_even_looked_up(serve, lookups, host):
    url = f"http://{host}:{serve().server_port}/"
    assert refusal(http_reader(["*.shop.test"]), url).code == "forbidden"
    assert host not in lookups


def test_a_name_with_a_private_address_needs_its_network_allowed(serve, lookups):
    server = serve()
    url = f"http://Wiki.shop.test:{server.server_port}/json"
    assert refusal(http_reader(["*.shop.test"]), url).code == "forbidden"
    assert server.seen == []
    lookups.clear()
    assert http_reader(["*.shop.test", "127.0.0.0/8"]).invoke({"url": url})["json"]
    assert server.seen == [f"wiki.shop.test:{server.server_port}"]
    assert lookups.count("wiki.shop.test") == 1


def test_localhost_can_be_allowed_by_name(serve):
    assert http_reader(["localhost"]).invoke({"url": f"http://localhost:{serve().server_port}/"})


@pytest.mark.parametrize(
    ("url", "code"),
    [
        ("http://{}/loop", "rejected"),
        ("http://{}/image", "rejected"),
        ("http://{}/big", "too_large"),
        ("http://{}/unpacks-big", "too_large"),
        ("http://{}/cut-short", "unavailable"),
        ("http://{}/gone", "not_found"),
        ("http://{}/busy", "rate_limited"),
        ("ftp://{}/", "invalid_arguments"),
        ("http://user@{}/", "invalid_arguments"),
        ("http://{}x/", "invalid_arguments"),
    ],
)
def test_each_failure_has_its_code(serve, url, code):
    host = serve().host
    assert refusal(http_reader([host], max_bytes=10_000), url.format(host)).code == code


def test_a_page_that_never_ends_times_out(serve):
    host = serve().host
    assert refusal(http_reader([host], timeout=0.2), f"http://{host}/drip").code == "timeout"


@pytest.mark.parametrize("path", ["/long-list", "/unclosed"])
@pytest.mark.slow
def test_the_conversion_of_a_page_stops_when_the_time_is_up(serve, monkeypatch, path):
    stopped = threading.Event()

    def convert(*args):
        try:
            return html_text(*args)
        except TimeoutError:
            stopped.set()
            raise

    monkeypatch.setattr("checkrein.tools.builtin.web.html_text", convert)
    host = serve().host
    assert refusal(http_reader([host], timeout=2), f"http://{host}{path}").code == "timeout"
    assert stopped.wait(60)


@pytest.mark.parametrize("entry", ["https://shop.test", "shop.test/docs", "*", ""])
def test_an_entry_that_is_not_a_host_is_refused_at_once(entry):
    with pytest.raises(UsageError, match="is not a host"):
        http_reader([entry])
