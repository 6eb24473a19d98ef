"""The write that reverses another. It is a tool of its own, which no model is offered."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from checkrein.state.calls import UNDO
from checkrein.tools.arguments import Arguments
from checkrein.tools.declaration.contract import Contract

_INHERITED = ("version", "roles", "approvers", "quorum", "expires_in", "timeout", "attempts")


class _Undone(BaseModel):
    action: str
    args: dict[str, Any]  # for an approver to read
    had_second_person: bool


def undoing(write: Contract) -> Contract:
    """Return the contract of a write's `undo`. Its function takes the action, and not values."""
    function: Callable[..., Any] | None = write.undo
    assert function
    return Contract(
        name=UNDO + write.name,
        description=f"Reverse one {write.name}.",
        effect="write",
        arguments=Arguments(_Undone),
        function=function,
        approval=lambda principal, args: args["had_second_person"],
        once_per=["action"],
        service=write.service,
        sensitive=write.sensitive,
        **{name: getattr(write, name) for name in _INHERITED},
    )


def lifted(undo: Contract, sub_agent: str) -> Contract:
    """Return a sub-agent's undo under the name that it has for the parent."""
    return replace(undo, name=f"{UNDO}{sub_agent}:{undo.name.removeprefix(UNDO)}")
