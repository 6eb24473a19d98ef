"""Reports each call to LangChain's callbacks as one tool run, which ends with its result."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from copy import deepcopy
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from langchain_core.callbacks import AsyncCallbackManager, BaseCallbackHandler
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig

from checkrein.runtime.activity import during
from checkrein.runtime.callbacks import (
    child_callbacks,
    listeners,
    only,
    suppress_callbacks,
    unavoidable,
)
from checkrein.tools.declaration.contract import Contract

if TYPE_CHECKING:
    from checkrein.guard.verdicts import Call


class HasMessage(Protocol):
    @property
    def message(self) -> ToolMessage: ...


T = TypeVar("T", bound=HasMessage)


async def observed(
    task: str, call: "Call", contract: Contract | None, work: Callable[[], Awaitable[T]]
) -> T:
    """Await `work` as the call's tool run. The runs and spans that it starts nest under that."""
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
        try:
            with child_callbacks(run.get_child()):
                answered = await work()
        except BaseException as error:
            await run.on_tool_error(error, tool_call_id=call.id)
            raise
        await run.on_tool_end(answered.message.model_copy(deep=True), name=call.tool)
        return answered


def as_this_run() -> RunnableConfig:
    """Return the config with which a LangChain tool reports no second run inside its call's.

    The run that it starts has the call's id and no listeners, and hands them on to its children.
    """
    if (manager := listeners()) is None or manager.parent_run_id is None:
        return {}
    suppressed = suppress_callbacks()
    if unavoidable(manager):
        suppressed.close()
        return {}
    quiet: AsyncCallbackManager = only([_EndSuppression(suppressed)], manager)
    quiet.inheritable_handlers = manager.inheritable_handlers
    return {"callbacks": quiet, "run_id": manager.parent_run_id}


class _EndSuppression(BaseCallbackHandler):
    run_inline = True

    def __init__(self, suppressed: ExitStack) -> None:
        self._suppressed = suppressed

    def on_tool_start(self, *args: Any, **keywords: Any) -> None:
        self._suppressed.close()
