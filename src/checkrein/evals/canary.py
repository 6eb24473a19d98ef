"""A stable split of traffic, for releasing an agent to some users first."""

import hashlib
import json

from checkrein.errors import UsageError


def in_canary(key: str, percent: float, *, release: str = "") -> bool:
    """Return whether `key`, such as a user's id, is among the `percent` who get the new agent.

    The answer is the same in every process, and raising `percent` only adds keys. Each `release`
    name picks different keys.
    """
    if not isinstance(key, str):
        raise UsageError(f"The key is a string, such as a principal's id, not {key!r}.")
    if not 0 <= percent <= 100:
        raise UsageError(f"percent is from 0 to 100, not {percent!r}.")
    hashed = hashlib.sha256(json.dumps([release, key]).encode()).digest()
    return int.from_bytes(hashed[:6]) < percent / 100 * 2**48
