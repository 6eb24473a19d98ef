"""When a write must wait for the model, because its reply did not go as it was planned.

The model wrote all calls of a reply before it had any result. After a write has failed, or a person
has answered a question, the later writes may no longer be wanted.
"""

from typing import Literal

from langchain_core.messages import ToolMessage

from checkrein.errors import ToolError
from checkrein.state.history import receipt
from checkrein.tools.toolbox import Toolbox

Upset = Literal["failure", "answer", "rejection"]

_AGAIN = "Ask for it again if it is still wanted."
SKIPPED: dict[Upset, ToolError] = {
    "failure": ToolError("skipped", f"This was not run, since an earlier write failed. {_AGAIN}"),
    "answer": ToolError("skipped", f"This was not run, since an earlier answer is new. {_AGAIN}"),
    "rejection": ToolError(
        "skipped", f"This was not run, since an earlier write was not approved. {_AGAIN}"
    ),
}


def may_have_written(toolbox: Toolbox, tool: str) -> bool:
    """Return whether a call to this name was meant to change something. A misspelt one may be."""
    return tool in toolbox.changing or tool not in toolbox.contracts


def waits_for_model(toolbox: Toolbox, tool: str) -> bool:
    return tool in toolbox.changing and not toolbox.contracts[tool].independent


def upset_by(toolbox: Toolbox, result: ToolMessage) -> Upset | None:
    """Return how a call's final result upsets the plan of its reply, if it does."""
    facts = receipt(result)
    if facts.get("question"):
        return "answer"
    if facts.get("error") in (None, "skipped") or not may_have_written(toolbox, result.name or ""):
        return None
    return "rejection" if facts.get("refused") == "person" else "failure"
