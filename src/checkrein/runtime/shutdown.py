"""Lets started writes finish when a storage is closed, the process exits, or SIGTERM comes.

A write that is cut off leaves its outcome unknown, and needs an operator. From the first sign of a
shutdown no new write starts, so its task is left to `recover`.
"""

import atexit
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from weakref import WeakSet

from checkrein.errors import StorageError
from checkrein.runtime.concurrency import at_fork

SECONDS = 25.0  # under the 30 that Kubernetes and gunicorn allow before they kill
_TO_STORE = 1.0  # seconds past a tool's timeout, for its outcome to be stored


@dataclass(frozen=True, eq=False)
class _Write:
    storage: object
    due: float


class _Process:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.writes: set[_Write] = set()
        self.closing: WeakSet[object] = WeakSet()
        self.is_ending = False


_process = _Process()
_closers: list[Callable[[], None]] = []
at_fork(after_in_child=lambda: _Process.__init__(_process))


def begin_write(storage: object, timeout: float) -> Callable[[], None]:
    """Hold a shutdown up until the returned function is called, or raise if one has begun."""
    write = _Write(storage, time.monotonic() + timeout + _TO_STORE)
    with _process.changed:
        if has_begun(storage):
            raise StorageError("The write was not started, because this worker is shutting down.")
        _process.writes.add(write)
    return partial(_end, write)


def _end(write: _Write) -> None:
    with _process.changed:
        _process.writes.discard(write)
        _process.changed.notify_all()


def drain(storage: object = None) -> None:
    """Wait for the started writes of one storage, or of all. One that has timed out is left."""
    give_up = time.monotonic() + SECONDS
    with _process.changed:
        if storage is None:
            _process.is_ending = True
        else:
            _process.closing.add(storage)
        while True:
            dues = [each.due for each in _process.writes if storage in (None, each.storage)]
            if (left := min(give_up, max(dues, default=0)) - time.monotonic()) <= 0:
                return
            _process.changed.wait(left)


def pause(storage: object) -> None:
    """Drain one storage, and then let it take writes again."""
    with _process.changed:
        was_closing = storage in _process.closing
        drain(storage)
        if not was_closing:
            _process.closing.discard(storage)


def has_begun(storage: object) -> bool:
    """Return whether this storage has been told to close, or the process to end."""
    with _process.changed:
        return _process.is_ending or storage in _process.closing


def at_exit(close: Callable[[], None]) -> None:
    """Close something at exit that a started write may need, once the writes have finished.

    With `atexit` or `weakref.finalize` it would be closed first, since the newest handler leads.
    """
    _closers.append(close)


@atexit.register
def _exit() -> None:
    try:
        drain()
    finally:
        for close in _closers:
            close()


def catch_sigterm() -> None:
    """Drain before SIGTERM ends the process, unless the program handles that signal itself."""
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _on_sigterm)


def _on_sigterm(number: int, _: object) -> None:
    def end() -> None:
        drain()
        signal.raise_signal(number)

    signal.signal(number, signal.SIG_DFL)
    _process.is_ending = True
    if _process.writes:  # an async tool may need this very thread in order to finish
        threading.Thread(target=end).start()
    else:
        signal.raise_signal(number)
