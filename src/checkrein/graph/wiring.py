"""Joins the nodes."""

from collections.abc import Callable, Hashable

from langgraph.graph import END, START, StateGraph

from checkrein.graph import routes
from checkrein.graph.adapters import Edge, Node, in_task
from checkrein.graph.approve import approve
from checkrein.graph.assemble_context import assemble_context
from checkrein.graph.begin import begin
from checkrein.graph.entry import Graph, guarded
from checkrein.graph.execute_tools import execute_tools
from checkrein.graph.finish import finish
from checkrein.graph.model import model
from checkrein.graph.validate_tools import validate_tools
from checkrein.runs.setup import Setup
from checkrein.state.schema import Input, Output, State


def build_graph(setup: Setup) -> Graph:
    """The graph, with no checkpointer."""
    graph = StateGraph(State, input_schema=Input, output_schema=Output)
    graph.add_node("begin", Node(begin, setup))
    for node in (assemble_context, model, validate_tools, approve, execute_tools, finish):
        graph.add_node(node.__name__, Node(in_task(node), setup))

    def branch(source: str, route: Callable[[routes.Progress], str], **targets: str) -> None:
        graph.add_conditional_edges(source, Edge(route), dict[Hashable, str](targets.items()))

    graph.add_edge(START, "begin")
    branch(
        "begin",
        routes.after_begin,
        request="assemble_context",
        held_calls="validate_tools",
        already_ended=END,
    )
    branch(
        "assemble_context",
        routes.after_assembly,
        planned="model",
        given_calls="validate_tools",
        stopped="finish",
    )
    branch(
        "model",
        routes.after_model,
        reply="validate_tools",
        unfinished="assemble_context",
        max_steps="finish",
        stopped="finish",
    )
    branch(
        "validate_tools",
        routes.after_validation,
        calls="execute_tools",
        awaiting_approval="approve",
        corrected="assemble_context",
        answered="finish",
        stopped="finish",
    )
    branch("approve", routes.after_approval, decided="execute_tools", awaiting_approval="approve")
    branch(
        "execute_tools",
        routes.after_tools,
        results="assemble_context",
        sub_agent_asks="approve",
        repeated_call="finish",  # a drawing labels the edge with the alphabet's first of these
        typed_answer="finish",
        stopped="finish",
    )
    graph.add_edge("finish", END)
    # The budget ends a run, with a reason. LangGraph's own limit would only raise.
    return guarded(graph.compile(name="checkrein").with_config(recursion_limit=10**9), setup)
