"""Finds who listens through LangChain's callbacks, and keeps a run from them.

A model or a LangChain tool reports its own run, with its output as it was before we read it. So we
report that run ourselves, and suppress theirs. This file leans on LangChain in two ways, which
`tests/trace/test_observers.py` checks:

- A block such as `with collect_runs()` leaves its handler in a context variable, from which every
  run takes it. No option turns that off, and the list of those variables is private. So we search
  the context for them.
- `child_callbacks` sets `var_child_runnable_config`. The public `set_config_context` sets it only
  in a copy of the context, which would need a second asyncio task around each call of a tool.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar, copy_context
from typing import Any

from langchain_core.callbacks import (
    AsyncCallbackManager,
    BaseCallbackHandler,
    BaseCallbackManager,
    Callbacks,
)
from langchain_core.runnables import ensure_config
from langchain_core.runnables.config import var_child_runnable_config
from langsmith import tracing_context


def listeners() -> AsyncCallbackManager | None:
    """Return the manager for a run that starts here, or None if nobody listens."""
    config = ensure_config()
    given = config.get("callbacks")
    if not (given.handlers if isinstance(given, BaseCallbackManager) else given) and not _hooks():
        return None
    return AsyncCallbackManager.configure(
        given, inheritable_tags=config.get("tags"), inheritable_metadata=config.get("metadata")
    )


@contextmanager
def child_callbacks(manager: BaseCallbackManager) -> Iterator[None]:
    """Make the runs that start inside this block report to `manager`."""
    token = var_child_runnable_config.set({**ensure_config(), "callbacks": manager})
    try:
        yield
    finally:
        var_child_runnable_config.reset(token)


def _hooks() -> dict[ContextVar[Any], BaseCallbackHandler]:
    """Return the context variables from which LangChain adds a handler to every run."""
    held = {var: it for var, it in copy_context().items() if isinstance(it, BaseCallbackHandler)}
    added = _added_to_every_run() if held else set()
    return {var: handler for var, handler in held.items() if type(handler) in added}


def _added_to_every_run() -> set[type]:
    return {type(handler) for handler in AsyncCallbackManager.configure().handlers}


def suppress_callbacks() -> ExitStack:
    """Keep LangSmith and the context's handlers out of new runs, until the stack is closed."""
    undo = ExitStack()
    for variable, handler in _hooks().items():
        variable.set(None)
        undo.callback(variable.set, handler)
    undo.enter_context(tracing_context(enabled=False))
    return undo


def unavoidable(manager: BaseCallbackManager) -> list[BaseCallbackHandler]:
    """Return the handlers that `suppress_callbacks` cannot keep out, such as instrumentation."""
    kinds = _added_to_every_run()
    return [handler for handler in manager.handlers if type(handler) in kinds]


def only(
    handlers: Sequence[BaseCallbackHandler], manager: AsyncCallbackManager
) -> AsyncCallbackManager:
    """Return a copy of `manager` that has only these handlers."""
    narrowed = manager.copy()
    narrowed.handlers, narrowed.inheritable_handlers = list(handlers), list(handlers)
    return narrowed


def without_streams(callbacks: Callbacks) -> Callbacks:
    """Return callbacks that still trace, but feed neither `astream_events` nor a graph's stream."""
    if not isinstance(callbacks, BaseCallbackManager):
        return callbacks
    quiet = callbacks.copy()
    for handler in (each for each in callbacks.handlers if hasattr(each, "tap_output_aiter")):
        quiet.remove_handler(handler)
    return quiet
