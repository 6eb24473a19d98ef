"""Answers questions from a folder of made-up shop policies."""

from pathlib import Path

from checkrein import Agent
from checkrein.models import default_model
from checkrein.tools.builtin import calculator, document_search

agent = Agent(
    default_model(),
    tools=[document_search(Path(__file__).parent / "policies"), calculator],
    instructions="Answer briefly from the shop's documents. If they hold no answer, say so.",
    tool_choice="required",
)
graph = agent.server_graph
