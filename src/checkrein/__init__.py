"""A LangGraph tool-calling agent that can be trusted with real tools."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from checkrein.agent import Agent
    from checkrein.context.policy import ContextPolicy, TaskContract
    from checkrein.errors import (
        CheckreinError,
        NotOwner,
        Overloaded,
        StorageError,
        ThreadBusy,
        ToolError,
    )
    from checkrein.integrations.guard import Guard
    from checkrein.integrations.tool_node import tool_node
    from checkrein.models.prices import Price
    from checkrein.result import Result
    from checkrein.state.actions import Action
    from checkrein.state.budget import Budget, Stop, Usage
    from checkrein.state.caps import SpendCap
    from checkrein.state.overview import Figures
    from checkrein.state.principal import Principal
    from checkrein.storage import Storage
    from checkrein.tools.declaration.context import ToolContext
    from checkrein.tools.declaration.declare import tool
    from checkrein.tools.declaration.later import Later
    from checkrein.tools.declaration.quotas import Quota
    from checkrein.tools.limits import Limit, Service
    from checkrein.tools.values import Page

__all__ = [
    "Action",
    "Agent",
    "Budget",
    "CheckreinError",
    "ContextPolicy",
    "Figures",
    "Guard",
    "Later",
    "Limit",
    "NotOwner",
    "Overloaded",
    "Page",
    "Price",
    "Principal",
    "Quota",
    "Result",
    "Service",
    "SpendCap",
    "Stop",
    "Storage",
    "StorageError",
    "TaskContract",
    "ThreadBusy",
    "ToolContext",
    "ToolError",
    "Usage",
    "tool",
    "tool_node",
]

# Names load on first use: importing LangGraph takes a second, and `checkrein --help` needs none.
_HOMES = {
    "agent": "Agent",
    "errors": "CheckreinError NotOwner Overloaded StorageError ThreadBusy ToolError",
    "context.policy": "ContextPolicy TaskContract",
    "models.prices": "Price",
    "integrations.guard": "Guard",
    "integrations.tool_node": "tool_node",
    "result": "Result",
    "state.budget": "Budget Stop Usage",
    "state.caps": "SpendCap",
    "state.actions": "Action",
    "state.overview": "Figures",
    "state.principal": "Principal",
    "storage": "Storage",
    "tools.declaration.context": "ToolContext",
    "tools.declaration.declare": "tool",
    "tools.declaration.later": "Later",
    "tools.declaration.quotas": "Quota",
    "tools.limits": "Limit Service",
    "tools.values": "Page",
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names.split():
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
