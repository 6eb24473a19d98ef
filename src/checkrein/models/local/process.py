"""The parent's end of the engine's process.

The engine logs to the terminal, cannot be interrupted and aborts when memory runs out. In a
process of its own it is silent, a kill stops it at once, and its death is an ordinary error.
"""

import atexit
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

WorkerEvent = dict[str, Any]


def _settings() -> dict[str, str]:
    """Return the environment variables for the engine's process.

    By default its threads spin while they wait for each other, which is slow on a busy machine.
    """
    settings = {"CANDLE_BARRIER_POOL_SPIN_LIMIT": "0", "NO_COLOR": "1"}
    cores = os.cpu_count() or 1
    if hasattr(os, "getloadavg") and os.getloadavg()[0] > 1.5 * cores:
        settings["RAYON_NUM_THREADS"] = str(max(1, cores // 2))
    return settings


class EngineError(Exception):
    """The engine refused a request, or died."""


class Process:
    """One worker, serving one request at a time."""

    def __init__(self) -> None:
        self._owner = os.getpid()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._child = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**_settings(), **os.environ},
        )
        atexit.register(self.kill)

    @property
    def alive(self) -> bool:
        return self._owner == os.getpid() and self._child.poll() is None

    def ask(
        self, action: str, on_event: Callable[[WorkerEvent], object] = id, **arguments: Any
    ) -> WorkerEvent:
        """Run one action of `worker.Worker`, passing on its events, and give its result."""
        assert self._child.stdin and self._child.stdout
        with suppress(BrokenPipeError):
            self._child.stdin.write(json.dumps([action, arguments]).encode() + b"\n")
            self._child.stdin.flush()
        for line in self._child.stdout:
            if not line.endswith(b"\n"):
                break
            event = json.loads(line)
            if "error" in event:
                raise EngineError(event["error"])
            if "done" in event:
                return dict(event["done"])
            on_event(event)
        raise EngineError(self._last_words())

    def kill(self) -> None:
        """Stop the worker now. Safe from any thread, also while `ask` is waiting."""
        if self.alive:
            self._child.kill()
            self._child.wait()

    def close(self) -> None:
        self.kill()
        atexit.unregister(self.kill)
        for file in (self._child.stdin, self._child.stdout, self._log):
            with suppress(OSError):
                assert file
                file.close()

    def _last_words(self) -> str:
        status = self._child.wait()
        if status == -9:
            return "the engine was killed, most likely for lack of memory"
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return f"the engine ended with status {status}: {''.join(lines[-1:])[:300]}"
