"""Deadlines, and how long to wait before trying again."""

import random
import time
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz


@dataclass(frozen=True, order=True)
class Deadline:
    """A moment on the monotonic clock."""

    at: float

    @classmethod
    def after(cls, seconds: float) -> "Deadline":
        return cls(time.monotonic() + seconds)

    def left(self) -> float:
        return self.at - time.monotonic()

    def within(self, seconds: float) -> "Deadline":
        return min(self, Deadline.after(seconds))


def backoff(failures: int, least: float | None = None) -> float:
    """Seconds before the next attempt: exponential with jitter, never under `least`."""
    return max(least or 0.0, min(8.0, 0.25 * 2.0 ** min(failures, 8)) * random.uniform(0.5, 1.0))


def retry_after(header: str | None) -> float | None:
    """Seconds asked for by a `Retry-After` header: a number, or any of HTTP's date forms."""
    if not header:
        return None
    try:
        return max(0.0, float(header))
    except ValueError:
        date = parsedate_tz(header)
        return max(0.0, mktime_tz((*date[:9], date[9] or 0)) - time.time()) if date else None
