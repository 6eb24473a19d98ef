"""What a host can read of its tools, such as to draw a form for an edit."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from checkrein.tools.toolbox import Toolbox


@dataclass(frozen=True)
class ToolInfo:
    """One tool as it was declared. `schema` is the JSON Schema of its arguments."""

    name: str
    description: str
    effect: str
    schema: dict[str, Any]
    approvers: Sequence[str]
    quorum: int
    has_undo: bool


def describe_tools(toolbox: Toolbox) -> dict[str, ToolInfo]:
    return {
        name: ToolInfo(
            name,
            each.description,
            each.effect,
            deepcopy(each.arguments.schema),
            sorted(each.approvers),
            each.quorum,
            each.undo is not None,
        )
        for name, each in toolbox.with_sub_agents.items()
        if name not in toolbox.control and not each.is_undo
    }
