"""The conditional edges. Each says why it goes where it goes, and `wiring` says where that is."""

from typing import TypedDict

from checkrein.state.budget import Stop
from checkrein.state.schema import StoredCall, Task


class Progress(TypedDict):
    """All that an edge reads. Leaving the messages out saves copying them at every edge."""

    stop: str | None
    calls: list[StoredCall]
    task: Task


def after_begin(state: Progress) -> str:
    if state["stop"]:
        return "already_ended"
    return "held_calls" if state["calls"] and state["task"]["step"] else "request"


def after_assembly(state: Progress) -> str:
    if state["stop"]:
        return "stopped"
    return "given_calls" if state["calls"] else "planned"


def after_model(state: Progress) -> str:
    if state["stop"] == Stop.max_steps:
        return "max_steps"
    if state["stop"]:
        return "stopped"
    return "unfinished" if state["task"].get("unfinished") else "reply"


def after_validation(state: Progress) -> str:
    if state["stop"] == Stop.answered:
        return "answered"
    if state["stop"] == Stop.awaiting_approval:
        return "awaiting_approval"
    if state["stop"]:
        return "stopped"
    return "calls" if state["calls"] else "corrected"


def after_approval(state: Progress) -> str:
    return "awaiting_approval" if state["stop"] else "decided"


def after_tools(state: Progress) -> str:
    if state["stop"] == Stop.answered:  # by a call of `final_answer`
        return "typed_answer"
    if state["stop"] == Stop.repeated_call:  # one hash of tool and arguments came too often
        return "repeated_call"
    if state["stop"] == Stop.awaiting_approval:
        return "sub_agent_asks"
    return "stopped" if state["stop"] else "results"
