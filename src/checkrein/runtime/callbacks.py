"""Who listens through LangChain's callbacks, and how a run is kept from them.

A model or a LangChain tool reports its own run, with what it gave before we had read it. So we
report that run ourselves, and keep theirs quiet.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from contextvars import ContextVar, copy_context
from typing import Any

from langchain_core.callbacks import AsyncCallbackManager, BaseCallbackHandler, BaseCallbackManager
from langchain_core.runnables.config import var_child_runnable_config
from langsmith import tracing_context


def listeners() -> AsyncCallbackManager | None:
    """The manager of a run that starts here. It is cheap to find that there is none."""
    config = var_child_runnable_config.get() or {}
    given = config.get("callbacks")
    if not (given.handlers if isinstance(given, BaseCallbackManager) else given) and not _hooks():
        return None
    return AsyncCallbackManager.configure(
        given, inheritable_tags=config.get("tags"), inheritable_metadata=config.get("metadata")
    )


def _hooks() -> dict[ContextVar[Any], BaseCallbackHandler]:
    """Blocks such as `with collect_runs()` leave a handler in a variable, for each run to find."""
    return {var: it for var, it in copy_context().items() if isinstance(it, BaseCallbackHandler)}


def suppress_callbacks() -> ExitStack:
    """Until the stack is closed, neither such a handler nor LangSmith joins a run by itself."""
    undo = ExitStack()
    for variable, handler in _hooks().items():
        variable.set(None)
        undo.callback(variable.set, handler)
    undo.enter_context(tracing_context(enabled=False))
    return undo


def unavoidable(manager: BaseCallbackManager) -> list[BaseCallbackHandler]:
    """Return the handlers that `suppress_callbacks` cannot keep out, such as instrumentation."""
    kinds = {type(handler) for handler in AsyncCallbackManager.configure().handlers}
    return [handler for handler in manager.handlers if type(handler) in kinds]


def only(
    handlers: Sequence[BaseCallbackHandler], manager: AsyncCallbackManager
) -> AsyncCallbackManager:
    """A manager for the same place in the run tree."""
    narrowed = manager.copy()
    narrowed.handlers, narrowed.inheritable_handlers = list(handlers), list(handlers)
    return narrowed
