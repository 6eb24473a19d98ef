"""Lets an agent be built without a usable model. Replay needs this, and never asks the model."""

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
    # The keys are set in the environment, so that they also reach a model that the user builds.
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
