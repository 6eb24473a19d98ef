"""The outside world: a loopback service that counts every effect, and outlives every crash."""

import json
import socket
import socketserver
import threading
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Effect:
    order: str
    key: str
    at: float


class Service(socketserver.TCPServer):
    """Serves one request at a time, in order of arrival: a look-up never overtakes a write."""

    request_queue_size = 256

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port = self.server_address[1]
        self.effects: dict[str, list[Effect]] = defaultdict(list)  # by book
        self.notes: dict[str, list[str]] = defaultdict(list)

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def send(self, book: str, order: str, key: str, honour_key: bool) -> str:
        if not (honour_key and self.find(book, key)):
            self.effects[book].append(Effect(order, key, time.time()))
        return f"sent {order}"

    def find(self, book: str, key: str) -> str | None:
        return next((f"sent {e.order}" for e in self.effects[book] if e.key == key), None)

    def has_sent(self, book: str, order: str) -> bool:
        return any(effect.order == order for effect in self.effects[book])

    def note(self, book: str, text: str) -> None:
        self.notes[book].append(text)


class _Handler(socketserver.StreamRequestHandler):
    server: Service

    def handle(self) -> None:
        try:
            if (line := self.rfile.readline()).endswith(b"\n"):
                verb, *args = json.loads(line)
                verbs: dict[str, Any] = {v: getattr(self.server, v) for v in _VERBS}
                self.wfile.write(json.dumps(verbs[verb](*args)).encode() + b"\n")
        except OSError:
            pass  # the caller was killed; what it asked for stands


_VERBS = ("send", "find", "has_sent", "note")


@dataclass(frozen=True)
class Client:
    """`book` keeps one trial's effects apart from another's."""

    port: int
    book: str

    def ask(self, verb: str, *args: Any) -> Any:
        with socket.create_connection(("127.0.0.1", self.port), timeout=30) as connection:
            connection.sendall(json.dumps([verb, self.book, *args]).encode() + b"\n")
            return json.loads(connection.makefile().readline())
