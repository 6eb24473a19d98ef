"""A call as LangChain's callbacks see it: one tool run, which ends with what the model is told."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from copy import deepcopy
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from langchain_core.callbacks import AsyncCallbackManager, BaseCallbackHandler
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config

from checkrein.runtime.activity import during
from checkrein.runtime.callbacks import listeners, only, suppress_callbacks, unavoidable
from checkrein.tools.declaration.contract import Contract

if TYPE_CHECKING:
    from checkrein.guard.verdicts import Call


class Answered(Protocol):
    @property
    def message(self) -> ToolMessage: ...


T = TypeVar("T", bound=Answered)


async def observed(
    task: str, call: "Call", contract: Contract | None, work: Callable[[], Awaitable[T]]
) -> T:
    """Whatever `work` starts nests under the call, among runs and among spans."""
    with during(task, "call", call.tool):
        if (manager := listeners()) is None:
            return await work()
        if contract:
            manager.add_tags([*contract.tags], inherit=False)
            manager.add_metadata({**contract.metadata}, inherit=False)
        run = await manager.on_tool_start(
            {"name": call.tool, "description": contract.description if contract else ""},
            str(call.args),
            name=call.tool,
            inputs=deepcopy(call.args),
            tool_call_id=call.id,
        )
        config = var_child_runnable_config.get() or {}
        outer = var_child_runnable_config.set({**config, "callbacks": run.get_child()})
        try:
            answered = await work()
        except BaseException as error:
            await run.on_tool_error(error, tool_call_id=call.id)
            raise
        finally:
            var_child_runnable_config.reset(outer)
        await run.on_tool_end(answered.message.model_copy(deep=True), name=call.tool)
        return answered


def as_this_run() -> RunnableConfig:
    """For invoking a LangChain tool, so that it reports no second run inside its call's.

    The run that it starts has the call's id and no listeners, and hands them on to its children.
    """
    if (manager := listeners()) is None or manager.parent_run_id is None:
        return {}
    hushed = suppress_callbacks()
    if unavoidable(manager):
        hushed.close()
        return {}
    quiet: AsyncCallbackManager = only([_Unhush(hushed)], manager)
    quiet.inheritable_handlers = manager.inheritable_handlers
    return {"callbacks": quiet, "run_id": manager.parent_run_id}


class _Unhush(BaseCallbackHandler):
    run_inline = True

    def __init__(self, hushed: ExitStack) -> None:
        self._hushed = hushed

    def on_tool_start(self, *args: Any, **keywords: Any) -> None:
        self._hushed.close()
