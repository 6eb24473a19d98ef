"""The same agent with a guard. It refunds an order once, and asks a person above 100 euros."""

from typing import Any

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langgraph.types import Checkpointer

from checkrein import Guard, tool
from examples.database import state_file
from examples.refunds.shop import find_order, refund

TOOLS = [
    tool(find_order, effect="read", outside=False),
    tool(refund, effect="write", once_per=["order"], approval=lambda _, args: args["euros"] > 100),
]


def build(model: BaseChatModel, checkpointer: Checkpointer) -> Any:
    guard = Guard(TOOLS, writes="allow", storage=state_file("refunds-guard"))
    return create_agent(
        model, guard.tools, middleware=[guard.middleware()], checkpointer=checkpointer
    )
