"""One process's attempt at a task, and the harness's handle on it."""

import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.crash.faults import Fault
from benchmarks.crash.hosts import HOSTS, Host, StillRunning
from benchmarks.crash.scenario import Job
from checkrein import CheckreinError, StorageError, ThreadBusy
from checkrein.state import lease

PATIENCE = 20.0  # seconds after which a thread that is not answered counts as stuck

_reaping = threading.Lock()  # starting one process reaps the others, and that is not thread-safe
_forks = multiprocessing.get_context("forkserver")


def preload(*modules: str) -> None:
    """Have these imported once for all children. Call it before the first child starts."""
    # Each child imports the parent's main script again, which under pytest is pytest.
    main = {"pytest"} & sys.modules.keys()
    _forks.set_forkserver_preload([*modules, "benchmarks.crash.warm", *main])


preload()


@dataclass(frozen=True)
class Ending:
    # answered, killed, storage (a StorageError), held (by a write that is still running) or stuck
    how: str
    detail: str = ""
    seconds: float = 0.0
    boundaries: tuple[str, ...] = ()
    busy: int = 0  # how often it was told that the thread was held


class Process:
    """Runs `main(job, pipe)`."""

    def __init__(self, main: Callable[[Job, Connection], None], job: Job) -> None:
        self.pipe, theirs = _forks.Pipe()
        self._process = _forks.Process(target=main, args=(job, theirs), daemon=True)
        with _reaping:
            self._process.start()
        theirs.close()

    def send_signal(self, number: int) -> None:
        with _reaping:
            if self._process.pid and self._process.is_alive():
                os.kill(self._process.pid, number)

    def reap(self) -> int | None:
        with _reaping:
            self._process.kill()
            self._process.join()
        return self._process.exitcode


class Child:
    """Has its agent at once, and starts on `go`. `process` is a `Process` or a master's fork."""

    def __init__(self, process: Any) -> None:
        self._process, self._pipe = process, process.pipe
        self._said: Ending | None = None
        self._pipe.recv()

    def go(self, fault: Fault | None = None) -> "Child":
        self._pipe.send(fault or Fault())
        return self

    def kill_after(self, seconds: float) -> None:
        if not self._pipe.poll(seconds):
            self._process.send_signal(signal.SIGKILL)

    def await_freeze(self) -> bool:
        """False if it ended without reaching its boundary."""
        self._said = hear(self._pipe)
        return self._said is None

    def thaw(self, wake: bool) -> None:
        self._process.send_signal(signal.SIGCONT if wake else signal.SIGKILL)

    def end(self) -> Ending:
        ending = self._said or hear(self._pipe)
        code = self._process.reap()
        self._pipe.close()
        assert ending
        if ending.how == "killed" and code != -signal.SIGKILL:
            return Ending("stuck", f"It exited with {code}.")
        return ending


def fresh(job: Job) -> Child:
    """A child that builds its own agent."""
    return Child(Process(_main, job))


def hear(pipe: Connection) -> Any:
    try:
        return pipe.recv() if pipe.poll(2 * PATIENCE) else Ending("stuck", "It hangs.")
    except (EOFError, ConnectionResetError):
        return Ending("killed")


def build(job: Job) -> Host:
    lease.SECONDS = job.lease or lease.SECONDS
    return HOSTS[job.scenario.host](job)


def _main(job: Job, pipe: Connection) -> None:
    attempt(build(job), pipe)


def attempt(host: Host, pipe: Connection) -> None:
    pipe.send("ready")
    fault = pipe.recv()
    host.boundaries.arm(fault, on_freeze=lambda: pipe.send(None))
    started, busy, how, detail = time.monotonic(), 0, "stuck", "It is never answered."
    while how == "stuck" and time.monotonic() < started + PATIENCE:
        try:
            if host.advance():
                how = "answered"
        except StorageError as error:
            how, detail = "storage", str(error)
        except StillRunning as error:
            how, detail = "held", str(error)
        except CheckreinError as error:  # the thread is held, or a rival has decided first
            busy, detail = busy + isinstance(error, ThreadBusy), str(error)
            time.sleep(lease.SECONDS / 10)
        except Exception:
            detail = traceback.format_exc()
            break
    passed = tuple(host.boundaries.passed)
    pipe.send(Ending(how, detail, time.monotonic() - started, passed, busy))
