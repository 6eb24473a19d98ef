"""A scriptable OpenAI-compatible server on loopback, which records what it is sent.

    with Endpoint(calls(("get_weather", {"city": "Oslo"})), "It is sunny.") as server:
        agent = Agent(server.model(), tools=[...])     # or server.env() with "openai:any"
        ...
        server.requests[1]["messages"]

A script item is a text, a `Reply`, a `Raw` response, or a function from the request's body to one
of these. Each is used once, except that the last one repeats. A `Reply` streams if asked to.
"""

import json
import threading
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

USAGE = {"prompt_tokens": 50, "completion_tokens": 10, "total_tokens": 60}


@dataclass
class Reply:
    message: dict
    finish_reason: str | None = "stop"
    usage: dict | None = field(default_factory=lambda: dict(USAGE))
    delay: float = 0
    piece: int = 3  # characters in each streamed chunk


@dataclass
class Raw:
    """Any response. A list is sent as server-sent events, text and bytes as they are.

    A generator's bytes are sent as they come, and it is closed when the client hangs up.
    """

    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)
    delay: float = 0
    drop: bool = False  # close the connection before the promised end


def says(text, finish_reason="stop", **settings):
    return Reply({"role": "assistant", "content": text}, finish_reason, **settings)


def calls(*wanted, text=None, **settings):
    """Each call is (name, arguments) or (name, arguments, id); text arguments go out untouched."""
    sent = [
        {
            "id": id_[0] if id_ else f"call_{i}",
            "type": "function",
            "function": {"name": name, "arguments": a if isinstance(a, str) else json.dumps(a)},
        }
        for i, (name, a, *id_) in enumerate(wanted)
    ]
    settings.setdefault("finish_reason", "tool_calls")
    return Reply({"role": "assistant", "content": text, "tool_calls": sent}, **settings)


def error(status, message, code=None, headers=None):
    return Raw({"error": {"message": message, "code": code}}, status, headers or {})


def chunk(finish_reason=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def _pieces(text, size):
    return [text[i : i + size] for i in range(0, len(text), size)]


def _streamed(reply, request):
    events = [chunk(role="assistant")]
    for key, value in reply.message.items():
        if key not in ("role", "tool_calls") and value is not None:
            parts = _pieces(value, reply.piece) if value and isinstance(value, str) else [value]
            events += [chunk(**{key: part}) for part in parts]
    for index, call in enumerate(reply.message.get("tool_calls") or ()):
        arguments = call["function"].get("arguments")
        parts = _pieces(arguments, reply.piece) if isinstance(arguments, str) else [arguments]
        head = {**call, "index": index, "function": {**call["function"], "arguments": ""}}
        events.append(chunk(tool_calls=[head]))
        events += [
            chunk(tool_calls=[{"index": index, "function": {"arguments": p}}]) for p in parts
        ]
    events.append(chunk(reply.finish_reason))
    if request.get("stream_options", {}).get("include_usage"):
        events.append({"choices": [], "usage": reply.usage})
    return [*({"id": "chatcmpl-1", "model": request["model"], **each} for each in events), "[DONE]"]


def response(item, request):
    item = item(request) if callable(item) else item
    item = says(item) if isinstance(item, str) else item
    if isinstance(item, Raw):
        return item
    if request.get("stream"):
        return Raw(_streamed(item, request), delay=item.delay)
    choice = {"index": 0, "message": item.message, "finish_reason": item.finish_reason}
    body = {"id": "chatcmpl-1", "model": request["model"], "choices": [choice], "usage": item.usage}
    return Raw(body, delay=item.delay)


def event(data):
    name = f"event: {data['type']}\n" if isinstance(data, dict) and "type" in data else ""
    return f"{name}data: {data if isinstance(data, str) else json.dumps(data)}\n\n".encode()


def _encoded(body):
    if isinstance(body, list):
        return "text/event-stream", b"".join(map(event, body))
    if isinstance(body, str | bytes):
        return "text/plain", body.encode() if isinstance(body, str) else body
    return "application/json", json.dumps(body).encode()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        endpoint = self.server.endpoint
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        raw = response(endpoint._next(request, self.headers, self.path), request)
        endpoint._closed.wait(raw.delay)
        if isinstance(raw.body, Generator):
            return self._dribble(raw)
        kind, data = _encoded(raw.body)
        headers = {"Content-Type": kind, "Content-Length": len(data) + raw.drop, **raw.headers}
        self.close_connection = raw.drop
        try:
            self.send_response(raw.status)
            for name, value in headers.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(data)
        except OSError:
            self.close_connection = True

    def _dribble(self, raw):
        self.close_connection = True
        self.send_response(raw.status)
        self.send_header("Content-Type", "text/event-stream")
        for name, value in raw.headers.items():
            self.send_header(name, value)
        self.end_headers()
        with closing(raw.body) as blocks, suppress(OSError):
            for block in blocks:
                self.wfile.write(block)

    def log_message(self, *args):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 512
    block_on_close = False


class Endpoint:
    has_responses = False

    def __init__(self, *script):
        self.requests = []
        self.headers = []
        self.paths = []
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self.play(*script)
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.endpoint = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def play(self, *script):
        """Start over with another script."""
        self.script = list(script) or ["Done."]
        self.requests.clear()
        self.headers.clear()
        self.paths.clear()

    def env(self):
        return {"OPENAI_BASE_URL": self.url, "OPENAI_API_KEY": "sk-test-0123456789"}

    def model(self, name="test-model", **settings):
        """The model that "openai:NAME" gives, without touching the environment."""
        from langchain_openai import ChatOpenAI

        key = self.env()["OPENAI_API_KEY"]
        return ChatOpenAI(model=name, base_url=self.url, api_key=key, **settings)

    def close(self):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    def _next(self, request, headers, path):
        if path.endswith("/responses") and not self.has_responses:
            return error(404, "Not found")
        with self._lock:
            self.requests.append(request)
            self.headers.append(headers)
            self.paths.append(path)
            return self.script.pop(0) if len(self.script) > 1 else self.script[0]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()
