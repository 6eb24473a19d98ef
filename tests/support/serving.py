"""An ASGI app on loopback, in a thread of this process."""

import socket
import threading
import time
from contextlib import contextmanager

import uvicorn


def until(condition):
    for _ in range(6000):
        if found := condition():
            return found
        time.sleep(0.01)
    raise AssertionError("It never happened.")


@contextmanager
def serving(app, port=0):
    """Run the app with its lifespan, and give its address."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=0.3))
    with socket.create_server(("127.0.0.1", port)) as listener:
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        try:
            until(lambda: server.started)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
