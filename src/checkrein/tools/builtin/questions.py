"""Lets the model ask the user something in the middle of a task."""

from checkrein.tools.declaration.declare import tool
from checkrein.tools.declaration.later import Later


@tool(effect="read", outside=False)
def ask_user(question: str) -> Later:
    """Ask the user for something that only they know, and wait for their answer."""
    return Later(question, question=True)
