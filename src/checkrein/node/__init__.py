"""`tool_node`: the gates, the ledger and approval, as one node of somebody else's graph."""

import asyncio
import os
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from langchain_core.language_models import GenericFakeChatModel
from langchain_core.runnables import Runnable, RunnableConfig, ensure_config

from checkrein.agent import Agent
from checkrein.errors import UsageError
from checkrein.node.reply import Reply, messages_of
from checkrein.node.turn import Turn
from checkrein.runtime.concurrency import on_agent_loop, run_sync
from checkrein.state.budget import Budget
from checkrein.state.ledger import Action
from checkrein.state.principal import Principal
from checkrein.storage import Storage
from checkrein.tools.declaration.declare import Target
from checkrein.tools.gates import Writes


class GovernedTools(Runnable[Any, Any]):
    def __init__(self, agent: Agent[Any], name: str, messages_key: str) -> None:
        self.name, self.storage = name, agent.storage
        self._setup, self._key = agent._setup, messages_key

    def __iter__(self) -> NoReturn:
        raise UsageError(
            "tool_node is a node for a StateGraph, and not a list of tools. In place of "
            "create_agent or create_react_agent, use checkrein.Agent(model, tools).graph."
        )

    def invoke(self, input: Any, config: RunnableConfig | None = None, **_: Any) -> Any:
        return run_sync(self._answer(input, ensure_config(config), None))

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **_: Any) -> Any:
        return await on_agent_loop(
            self._answer(input, ensure_config(config), asyncio.get_running_loop())
        )

    async def _answer(
        self, state: Any, config: RunnableConfig, loop: asyncio.AbstractEventLoop | None
    ) -> Any:
        reply = Reply(self._setup, messages_of(state, self._key), config, loop)
        seen = {self._key: state} if isinstance(state, list) else state
        results = await Turn(reply, seen, config).results() if reply.asks else []
        return results if isinstance(state, list) else {self._key: results}


def tool_node(
    tools: Iterable[Target],
    *,
    writes: Writes = "off",
    storage: str | os.PathLike[str] | Storage | None = None,
    principal: Principal | None = None,
    budget: Budget | None = None,
    redact: Callable[[str], str] | None = None,
    unattended: bool = False,
    on_pending: Callable[[Action], object] | None = None,
    name: str = "tools",
    messages_key: str = "messages",
) -> GovernedTools:
    """Return a node to use in place of LangGraph's `ToolNode`. Its `.storage` is its `Storage`.

    `name` and `messages_key` are as for `ToolNode`, and the others as for `Agent`. Of the budget,
    only `calls`, `attempts`, `repeats` and the `seconds` in this node count.
    """
    if not isinstance(name, str) or not isinstance(messages_key, str):
        raise UsageError("name and messages_key are strings.")
    agent: Agent[Any] = Agent(
        GenericFakeChatModel(messages=iter(())),  # never asked: the graph has its own model
        tools,
        writes=writes,
        storage=storage,
        principal=principal,
        budget=budget,
        redact=redact,
        unattended=unattended,
        on_pending=on_pending,
    )
    return GovernedTools(agent, name, messages_key)
