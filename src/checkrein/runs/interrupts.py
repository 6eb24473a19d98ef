"""Lets a tool that called LangGraph's `interrupt()` run again, and get its answers."""

from collections.abc import Sequence
from contextvars import Context
from typing import Any, TypedDict

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.runtime import Runtime
from langgraph.types import Command, interrupt


class _Nothing(TypedDict):
    pass


def answering(answers: Sequence[Any]) -> dict[str, Any]:
    """Settings under which `interrupt()` gives these answers in turn, and then pauses again.

    They are those of a node that has had the same answers, in a graph that is thrown away.
    """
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
    ours = (Runtime, BaseCheckpointSaver, str, dict)  # the tool keeps its own run's of these
    return {key: value for key, value in found.items() if value and not isinstance(value, ours)}
