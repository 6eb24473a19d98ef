"""A loopback HTTP service that counts its requests and fails on demand."""

import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from checkrein import tool

CLIENT = httpx.Client(trust_env=False)


class Downstream:
    """Answers with each status in turn, and the last one for ever."""

    def __init__(self, *statuses, headers=None, delay=0):
        self.statuses, self.times, self.most_at_once, self._active = (
            list(statuses or [200]),
            [],
            0,
            0,
        )
        lock, service = threading.Lock(), self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                with lock:
                    service.times.append(time.monotonic())
                    service._active += 1
                    service.most_at_once = max(service.most_at_once, service._active)
                    queue = service.statuses
                    status = queue.pop(0) if len(queue) > 1 else queue[0]
                time.sleep(delay)
                with lock:
                    service._active -= 1
                self.send_response(status)
                for name, value in (headers or {}).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(b"fine")

            def log_message(self, *args):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 128

        self._server = Server(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    @property
    def requests(self):
        return len(self.times)

    def tool(self, name="fetch", **options):
        def fetch(key: str) -> str:
            return CLIENT.get(f"{self.url}/{key}").raise_for_status().text

        description = f"Ask the {name} service for the record under a key."
        return tool(
            fetch, effect="read", name=name, description=description, **{"outside": False} | options
        )

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
