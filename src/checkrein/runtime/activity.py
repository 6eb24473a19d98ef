"""Lets tracers surround a model's turn or a tool's call while it runs.

The journal records one only when it has ended, which is too late to open a span.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass
class Activity:
    task: str
    kind: Literal["model", "call"]  # of the record that ends it
    tool: str = ""
    facts: dict[str, Any] = field(default_factory=dict)  # what no record holds


# Each is entered around every activity of this process.
surrounders: list[Callable[[Activity], AbstractContextManager[object]]] = []
current: ContextVar[Activity | None] = ContextVar("checkrein_activity", default=None)


def during(
    task: str, kind: Literal["model", "call"], tool: str = ""
) -> AbstractContextManager[None]:
    """Return a context manager that enters each of the `surrounders` for one activity."""
    return _surrounded(Activity(task, kind, tool)) if surrounders else nullcontext()


@contextmanager
def _surrounded(activity: Activity) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(current.reset, current.set(activity))
        for surround in tuple(surrounders):
            stack.enter_context(surround(activity))
        yield
