"""The conditional edges. Each says why it goes where it goes, and `wiring` says where that is."""

from typing import TypedDict

from checkrein.state.budget import Stop
from checkrein.state.schema import StoredCall, Task


class RouteState(TypedDict):
    """All that an edge reads. Leaving the messages out saves copying them at every edge."""

    stop: str | None
    calls: list[StoredCall]
    task: Task


def after_begin(state: RouteState) -> str:
    if state["stop"]:
        return "already_ended"
    return "held_calls" if state["calls"] else "request"


def after_assembly(state: RouteState) -> str:
    return "stopped" if state["stop"] else "planned"


def after_model(state: RouteState) -> str:
    """Exit at `max_steps`, which `Meter.reserve` raises when the next step does not fit."""
    if state["stop"] == Stop.max_steps:
        return "max_steps"
    if state["stop"]:
        return "stopped"
    return "unfinished" if state["task"].get("unfinished") else "reply"


def after_validation(state: RouteState) -> str:
    """Exit on a final answer, which `Answers.check_text` has let pass."""
    if state["stop"] == Stop.answered:
        return "answered"
    if state["stop"] == Stop.awaiting_approval:
        return "awaiting_approval"
    if state["stop"]:
        return "stopped"
    return "calls" if state["calls"] else "corrected"


def after_approval(state: RouteState) -> str:
    return "awaiting_approval" if state["stop"] else "decided"


def after_tools(state: RouteState) -> str:
    """Exit on a repeated hash of tool and arguments, which `gates.count_repeat` finds."""
    if state["stop"] == Stop.answered:  # by a call of `final_answer`
        return "typed_answer"
    if state["stop"] == Stop.repeated_call:
        return "repeated_call"
    if state["stop"] == Stop.awaiting_approval:
        return "sub_agent_asks"
    return "stopped" if state["stop"] else "results"
