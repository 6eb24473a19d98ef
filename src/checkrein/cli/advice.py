"""What to type next, as commands that can be pasted."""

import os
import shlex
from typing import Any

import typer

from checkrein.agent import Agent
from checkrein.redaction import redact_text
from checkrein.result import Result
from checkrein.state.budget import Stop

_AGAIN = (
    *("agent", "docs", "embeddings", "model", "storage", "writes", "mcp"),
    *("deps", "user", "tenant", "role"),
)


class Advice:
    """Repeats the flags of the running command, since `resume` needs the same agent."""

    def __init__(self, context: typer.Context, agent: Agent[Any], thread: str) -> None:
        typed = {
            name: value
            for name, value in context.params.items()
            if getattr(context.get_parameter_source(name), "name", None) == "COMMANDLINE"
        }
        flags = [word for name in _AGAIN for word in _flag(name, typed.get(name))]
        flags += ["--trust-mcp"] * ("trust_mcp" in typed)
        self.resume = shlex.join(["checkrein", "resume", thread, *flags])
        # An operator's commands take no agent, so they must be told where it keeps its threads.
        location = agent._given["storage"]
        self._storage = shlex.join(_flag("storage", location) or ["--storage", "STORAGE"])

    def after(self, result: Result[Any]) -> list[str]:
        then = f"Then: {self.resume}"
        match result.stop:
            case Stop.awaiting_approval if result.pending:
                action = result.pending[0].id if len(result.pending) == 1 else "ID"
                decide = f"{self.resume} --approve {action}"
                if role := min(
                    (role for each in result.pending for role in each.approvers), default=None
                ):
                    second = shlex.join(["--approver", "NAME", "--approver-role", role])
                    return [
                        f"A second person decides, with --approve or --reject: {decide} {second}"
                    ]
                return [f"Decide with --approve or --reject: {decide}"]
            case Stop.awaiting_result if result.waiting:
                call = result.waiting[0].id if len(result.waiting) == 1 else "ID"
                return [f"Give the result or the answer: {self.resume} --result {call}=TEXT"]
            case Stop.spend_cap:
                return [f"Once the cap has reset or is raised: {self.resume}"]
            case Stop.cancelled | Stop.awaiting_approval | Stop.awaiting_result:
                return [f"Go on with: {self.resume}"]
            case Stop.outcome_unknown:
                settle = "Find out, and say --done or --not-done: checkrein settle"
                unsettled = [action.id for action in result.actions if action.unsettled]
                return [*(f"{settle} {action} {self._storage}" for action in unsettled), then]
            case Stop.halted:
                return [
                    f"Lift it (add --tool for one tool): checkrein unhalt {self._storage}",
                    then,
                ]
            case Stop.model_error:
                return [f"Once that is mended: {self.resume}"]
        return []


def _flag(name: str, given: object) -> list[str]:
    values = given if isinstance(given, list | tuple) else [given]
    texts = [str(value) for value in values if isinstance(value, str | os.PathLike)]
    if name in ("storage", "mcp"):  # an address or a command may hold a password; a path does not
        texts = [text if os.path.exists(text) else redact_text(text) for text in texts]  # noqa: PTH110
    return [word for text in texts for word in (f"--{name}", text)]
