"""`tool_node`: a guard as one node of somebody else's graph."""

import asyncio
from collections.abc import Callable, Collection, Iterable
from typing import Any, NoReturn

from langchain_core.runnables import Runnable, RunnableConfig, ensure_config

from checkrein.errors import UsageError
from checkrein.guard.api import Location
from checkrein.guard.config import UNSAID
from checkrein.integrations.guard import Guard
from checkrein.integrations.host_node import HostNode
from checkrein.integrations.replies import HostReply, messages_of
from checkrein.integrations.resume_values import spend_if_not_owner
from checkrein.integrations.steps import HostStep
from checkrein.runtime.concurrency import on_agent_loop, run_sync
from checkrein.runtime.settings import NAMES, check_settings
from checkrein.state.actions import Action
from checkrein.state.budget import Budget
from checkrein.state.principal import Principal, as_names
from checkrein.tools.declaration.declare import Target
from checkrein.tools.toolbox import Writes


def tool_node(
    tools: Iterable[Target],
    *,
    writes: Writes = UNSAID,
    storage: Location = None,
    principal: Principal | None = None,
    budget: Budget | None = None,
    redact: Callable[[str], str] | None = None,
    unattended: bool = False,
    on_pending: Callable[[Action], object] | None = None,
    name: str = "tools",
    messages_key: str = "messages",
    trusted: Collection[str] = (),
) -> "GuardNode":
    """Return a node to use in place of LangGraph's `ToolNode`. It has a `.guard` and a `.storage`.

    `name` and `messages_key` are as for `ToolNode`, and the others as for `Agent`. Of the budget,
    only `calls`, `attempts`, `repeats` and the `seconds` in this node count.
    """
    if not isinstance(name, str) or not isinstance(messages_key, str):
        raise UsageError("name and messages_key are strings.")
    check_settings("tool_node", locals(), trusted=NAMES)
    guard = Guard(
        tools,
        writes=writes,
        storage=storage,
        principal=principal,
        budget=budget,
        redact=redact,
        unattended=unattended,
        on_pending=on_pending,
    )
    guard._runner.config.trusted.update(as_names(trusted))
    return GuardNode(guard, name, messages_key)


class GuardNode(Runnable[Any, Any]):
    def __init__(self, guard: Guard, name: str, messages_key: str) -> None:
        self.name, self.guard, self.storage, self._key = name, guard, guard.storage, messages_key

    def __iter__(self) -> NoReturn:
        raise UsageError(
            "tool_node is a node for a StateGraph, and not a list of tools. For create_agent, "
            "pass guard.tools and guard.middleware() of a checkrein.Guard."
        )

    def invoke(self, input: Any, config: RunnableConfig | None = None, **_: Any) -> Any:
        return run_sync(self._answer(input, ensure_config(config), None))

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **_: Any) -> Any:
        loop = asyncio.get_running_loop()
        return await on_agent_loop(self._answer(input, ensure_config(config), loop))

    async def _answer(
        self, state: Any, config: RunnableConfig, loop: asyncio.AbstractEventLoop | None
    ) -> Any:
        guard, results = self.guard._runner.config, []
        reply = HostReply(HostNode(guard, config, loop), messages_of(state, self._key))
        if reply.asks:
            await guard.toolbox.refresh()
            reply.mark_outside()
            seen = {self._key: state} if isinstance(state, list) else state
            context = await guard.database.threads.run(spend_if_not_owner(reply.node)(reply.open))
            results = await HostStep(reply, context.seeing(lambda: seen, config), seen).results()
        return results if isinstance(state, list) else {self._key: results}
