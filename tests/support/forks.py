"""Real child processes that inherit an agent, and that can die or freeze at a chosen moment."""

import itertools
import os
import signal
import sqlite3
import time
import traceback
import warnings

import pytest

from checkrein import ThreadBusy


def fork(work):
    """Gives the child's id. It exits with 0 if `work` returns, and never outlives a minute."""
    if not hasattr(os, "fork"):
        pytest.skip("needs fork")
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        if child := os.fork():
            return child
    try:
        signal.alarm(60)
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def exit_code(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def die():
    os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(60)


def doomed(number, work, *args):
    """For `fork`: the child dies before its n-th statement that changes a SQLite file."""
    connect, changes = sqlite3.connect, itertools.count()

    def watch(statement):
        if (
            statement.lstrip().startswith(("INSERT", "UPDATE", "DELETE"))
            and next(changes) == number
        ):
            die()

    def watched(*given, **more):
        connection = connect(*given, **more)
        connection.set_trace_callback(watch)
        return connection

    def child():
        sqlite3.connect = watched
        work(*args)

    return child


def when_free(work):
    """The result of `work`, once the thread's last holder has lost it."""
    give_up = time.monotonic() + 60
    while True:
        try:
            return work()
        except ThreadBusy:
            assert time.monotonic() < give_up, "the thread never became free"
            time.sleep(0.05)
