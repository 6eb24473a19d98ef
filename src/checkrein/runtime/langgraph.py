"""What a LangChain tool expects of LangGraph: `interrupt()`, `ToolRuntime` and a namespace.

A guard runs such tools again after a pause, and outside any graph. LangGraph has no public way to
make a node's settings, so this file takes them from a small graph of its own, and writes
`checkpoint_ns`. It also tells one run of a graph from the next, and pauses a task with no question.
No other file does so. `tests/tools/test_langchain.py` and `tests/integrations/test_create_agent.py`
fail if that breaks.
"""

import secrets
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import Context
from typing import Any, NoReturn, TypedDict

from cachetools import LRUCache
from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphInterrupt
from langgraph.graph import START, StateGraph
from langgraph.prebuilt import ToolRuntime
from langgraph.runtime import Runtime
from langgraph.store.base import BaseStore
from langgraph.types import Command, interrupt

CALL = "call#"  # starts the level at which a tool's call stands in a checkpoint's namespace

_runs: LRUCache[object, str] = LRUCache(20_000)  # by the control, which each run has for itself
_naming = threading.Lock()


class _Nothing(TypedDict):
    pass


def _node_settings(answers: Sequence[Any]) -> dict[str, Any]:
    """Return the settings of a node that has had these answers, in a graph that is thrown away."""
    found: dict[str, Any] = {}
    asking = True

    def node(state: _Nothing, config: RunnableConfig) -> None:
        found.update(config["configurable"])
        while asking:
            interrupt(None)

    graph = StateGraph(_Nothing).add_node(node).add_edge(START, "node").compile(InMemorySaver())

    def invoke(given: Any) -> Any:
        return Context().run(lambda: graph.invoke(given, {"configurable": {"thread_id": "t"}}))

    state = invoke({})
    for answer in answers:
        state = invoke(Command(resume={state["__interrupt__"][0].id: answer}))
    asking = False
    invoke(None)
    return found


def _for_interrupts(settings: dict[str, Any]) -> dict[str, Any]:
    ours = (Runtime, BaseCheckpointSaver, str, dict)  # the tool keeps its own run's of these
    return {key: value for key, value in settings.items() if value and not isinstance(value, ours)}


def answering(answers: Sequence[Any]) -> dict[str, Any]:
    """Return settings under which `interrupt()` gives these answers in turn, and then pauses."""
    return _for_interrupts(_node_settings(answers))


def outside_graph(thread: str, deps: Any, store: BaseStore | None) -> dict[str, Any]:
    """Return the settings that a tool would have in a node, for a call that no graph makes."""
    found = _node_settings(())
    runtime = {k: Runtime(context=deps, store=store) for k in found if runtime_in({k: found[k]})}
    return _for_interrupts(found) | runtime | {"thread_id": thread, "checkpoint_ns": "call:"}


def runtime_in(settings: Mapping[str, Any]) -> Runtime[Any] | None:
    return next((value for value in settings.values() if isinstance(value, Runtime)), None)


def run_of(settings: Mapping[str, Any]) -> str:
    """Return a name that is the same for all nodes in one run of a graph, or "" outside any."""
    if not (runtime := runtime_in(settings)) or not runtime.control:
        return ""
    with _naming:
        return _runs.setdefault(runtime.control, secrets.token_hex(8))


def has_checkpointer(settings: Mapping[str, Any]) -> bool:
    return any(isinstance(value, BaseCheckpointSaver) for value in settings.values())


def pause_silently() -> NoReturn:
    """Leave this task unfinished with no question of its own, since a task beside it has asked.

    `interrupt()` always adds a question. The exception behind it may carry none.
    """
    raise GraphInterrupt(())


@contextmanager
def configured(config: RunnableConfig | None) -> Iterator[None]:
    """Make `config` the one that runnables inherit. With None, they inherit nothing."""
    outer = var_child_runnable_config.get()
    var_child_runnable_config.set(config)
    try:
        yield
    finally:
        var_child_runnable_config.set(outer)


def set_apart(call: str, changes: dict[str, Any]) -> None:
    """Give a graph that a tool invokes checkpoints of its own, and never another call's."""
    config = var_child_runnable_config.get() or {}
    if place := (settings := config.get("configurable", {}) | changes).get("checkpoint_ns"):
        own = {**settings, "checkpoint_ns": f"{place}|{CALL}{call}:{secrets.token_hex(16)}"}
        var_child_runnable_config.set({**config, "configurable": own})


def tool_runtimes(
    state: Callable[[], Any],
    deps: Any,
    outer: ToolRuntime[Any, Any] | None,
    config: RunnableConfig | None = None,
) -> Callable[[str], ToolRuntime[Any, Any]]:
    """Return a function from a call's id to its `ToolRuntime` in the current node.

    A sub-agent's graph stands alone, and takes what it lacks from the `outer` one of its parent.
    """
    node = runtime_in(ensure_config(config)["configurable"]) or Runtime()
    above = outer or node

    def for_call(call_id: str) -> ToolRuntime[Any, Any]:
        return ToolRuntime(
            state=state(),
            context=above.context if deps is None else deps,
            config=ensure_config(),
            stream_writer=above.stream_writer,
            tool_call_id=call_id,
            store=above.store if node.store is None else node.store,
            execution_info=node.execution_info,
            server_info=above.server_info,
        )

    return for_call
