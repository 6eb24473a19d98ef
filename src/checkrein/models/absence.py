"""Lets an agent be built without a usable model. Replay needs this, and never asks the model.

This is the only file that writes to the environment. An agent's module may build `ChatOpenAI()`
itself as it is imported, and that raises unless it finds a key. No argument of ours reaches that
call, so a placeholder stands in the environment until the block ends.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

NO_KEY = "no-key-is-set"
_KEYS = ("OPENAI_API_KEY", "GEMINI_API_KEY", "DEEPSEEK_API_KEY")  # their clients need a key
unneeded: ContextVar[bool] = ContextVar("checkrein_model_unneeded", default=False)


@contextmanager
def without_model() -> Iterator[None]:
    """Inside this block, an agent can be built with no API key and without the `local` extra.

    Use it in tests that only replay.
    """
    unset = {name: os.getenv(name) for name in _KEYS if not os.getenv(name)}
    token = unneeded.set(True)
    os.environ.update(dict.fromkeys(unset, NO_KEY))
    try:
        yield
    finally:
        unneeded.reset(token)
        for name, empty in unset.items():
            if empty is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = empty
