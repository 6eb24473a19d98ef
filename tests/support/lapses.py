"""Ways to make time pass, or go wrong, without waiting for it."""

import time
from contextlib import contextmanager
from unittest.mock import patch


def expire_calls(storage):
    """End the time of each call that waits with an `expires_in`."""
    storage._database.rows("UPDATE rein_calls SET expires = 0 WHERE expires IS NOT NULL")


def lapse_leases(storage):
    """End every lease, as the silence of its holder would."""
    storage._database.rows("UPDATE rein_leases SET expires = 0")


@contextmanager
def wrong_clock(seconds):
    """Be a worker whose clock is ahead by so many seconds. The database's clock stays right."""
    now, now_ns = time.time, time.time_ns
    with (
        patch("time.time", lambda: now() + seconds),
        patch("time.time_ns", lambda: now_ns() + seconds * 10**9),
        # LangGraph keeps the ids of one process in order, which would hide the wrong clock.
        patch("langgraph.checkpoint.base.id._last_v6_timestamp", None),
    ):
        yield
