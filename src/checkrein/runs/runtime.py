"""What the surrounding graph can inject into a tool, as LangGraph's `ToolRuntime`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from langchain_core.runnables import RunnableConfig, ensure_config
from langgraph.prebuilt import ToolRuntime
from langgraph.runtime import Runtime

from checkrein.tools.executor import Executor


def runtime_in(settings: dict[str, Any]) -> Runtime[Any] | None:
    return next((value for value in settings.values() if isinstance(value, Runtime)), None)


def injecting(
    executor: Executor, state: Callable[[], Any], config: RunnableConfig | None = None
) -> Executor:
    """The executor, for calls that see this state and the runtime of the current node."""
    if not executor.toolbox.injects:
        return executor
    scope = executor.scope
    node = runtime_in(ensure_config(config)["configurable"]) or Runtime()
    # A sub-agent's graph stands alone, and takes what it lacks from its parent's call.
    parent = scope.above[-1].scope.runtime if scope.above else None
    outer = parent("") if parent else node
    context = outer.context if scope.deps is None else scope.deps

    def for_call(call_id: str) -> ToolRuntime[Any, Any]:
        return ToolRuntime(
            state=state(),
            context=context,
            config=ensure_config(),
            stream_writer=outer.stream_writer,
            tool_call_id=call_id,
            store=outer.store if node.store is None else node.store,
            execution_info=node.execution_info,
            server_info=outer.server_info,
        )

    return replace(executor, scope=replace(scope, runtime=for_call))
