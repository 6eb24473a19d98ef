"""The agent as a team may have it today. It pays whatever its model asks for."""

from typing import Any

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langgraph.types import Checkpointer

from examples.refunds.shop import find_order, refund


def build(model: BaseChatModel, checkpointer: Checkpointer) -> Any:
    return create_agent(model, [find_order, refund], checkpointer=checkpointer)
