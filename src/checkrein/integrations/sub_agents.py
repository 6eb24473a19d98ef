"""Binds what runs below one of the app's own tools, such as deepagents' `task`.

A sub-agent there has no middleware of ours. A callback reaches it all the same, and so makes it pay
for its steps and end with its caller's task.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tracers.context import register_configure_hook

from checkrein.integrations.host_node import HostNode
from checkrein.state import journal
from checkrein.state.budget import RESUMABLE, Stop, Stopped, Usage
from checkrein.state.records import Ended, Ending
from checkrein.tools.declaration.declare import guarded_above

_MODEL = "model"  # the node in which `create_agent` asks its model


class TaskEnded(Exception):
    """Ends a sub-agent, because the task of its caller is over."""


class _StepCounter(BaseCallbackHandler):
    raise_error = True

    def __init__(self, node: HostNode, request: str) -> None:
        self._node, self._request = node, request

    def on_chat_model_start(
        self, *_: Any, metadata: Mapping[str, Any] | None = None, **__: Any
    ) -> None:
        in_agent = (metadata or {}).get("langgraph_node") == _MODEL
        if not in_agent or not (task := self._node.find(self._request)):
            return
        if task.stop not in (None, Stop.answered, *RESUMABLE):
            raise TaskEnded(task.ending.get("detail"))
        store = self._node.join(task).store
        try:
            with store.event():
                store.meter.reserve(Usage(steps=1))
        except Stopped as stopped:
            step = journal.last_step(store.database, store.id)
            store.stop(Ended(step, stopped.stop, Ending(stopped.detail)))
            raise TaskEnded(stopped.detail) from None


_counter: ContextVar[_StepCounter | None] = ContextVar("checkrein_step_counter", default=None)
register_configure_hook(_counter, inheritable=False)


@contextmanager
def below(node: HostNode, request: str | None) -> Iterator[None]:
    """Run one of the app's own tools for the task of `request`.

    Meanwhile the guard's tools do not run without their gates, and each step of an agent counts.
    """
    names = guarded_above.get().union(node.guard.toolbox.contracts)
    counter = _StepCounter(node, request) if request and not node.is_sub_agent else _counter.get()
    with _setting(guarded_above, names), _setting(_counter, counter):
        yield


@contextmanager
def already_paid() -> Iterator[None]:
    """Ask a model whose step the middleware has counted itself."""
    with _setting(_counter, None):
        yield


@contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
