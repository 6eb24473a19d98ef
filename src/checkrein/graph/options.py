"""A task and its keywords, checked before anything is stored. `Agent.run` explains each."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import BaseMessage, HumanMessage, convert_to_messages

from checkrein.errors import UsageError
from checkrein.graph.config import INSTRUCTIONS, AgentConfig, Instructions, ToolChoice
from checkrein.guard.request import CallOptions, RunRequest, check_keywords, message_id, request_of
from checkrein.runtime.media import is_media
from checkrein.runtime.settings import NONE, check_settings
from checkrein.state.history import HISTORY, OUTSIDE

Task = str | Sequence[str | dict[str, Any]]


class RunOptions(CallOptions, total=False):
    tool_choice: ToolChoice | None
    instructions: Instructions | None
    history: Iterable[Any] | None


@dataclass(frozen=True)
class NewMessage:
    """A user's message, with what is set for its task alone."""

    message: BaseMessage
    history: Sequence[BaseMessage] = ()  # earlier messages, for a new thread
    choice: ToolChoice | None = None
    instructions: Instructions = ""


def checked_task(
    config: AgentConfig, task: Task, options: RunOptions
) -> tuple[RunRequest, NewMessage]:
    check_keywords(options, RunOptions)
    request = request_of(config.guard, options.get("thread_id"), options)
    instructions = options.get("instructions")
    check_settings("A run", {"instructions": instructions}, instructions=INSTRUCTIONS | NONE)
    if request.budget and request.budget.cost is not None:
        config.models.require_prices()
    message, history = _request(task, options), _history(options, bool(config.toolbox.outside))
    return request, NewMessage(message, history, options.get("tool_choice"), instructions or "")


def _request(task: Task, options: Mapping[str, Any]) -> HumanMessage:
    """Return the task as a message. Its attachments are still inline."""
    parts = [*map(_part, task if isinstance(task, list | tuple) else [task])]
    parts = [part for part in parts if isinstance(part, dict) or part.strip()]
    if not parts:
        raise UsageError("The task is empty. Say in words what the agent should do.")
    blocks: Any = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    words = [part for part in parts if isinstance(part, str)]
    return HumanMessage("\n".join(words) if words == parts else blocks, id=message_id(options))


def _part(given: Any) -> str | dict[str, Any]:
    if is_media(given):
        return dict(given)
    text = given.get("text") if isinstance(given, dict) and given.get("type") == "text" else given
    if not isinstance(text, str):
        raise UsageError(
            'The task is no text, and no list of content blocks such as {"type": "text", "text": '
            '"..."} and {"type": "image", "base64": "...", "mime_type": "image/png"}.'
        )
    return text.encode(errors="replace").decode()


def _history(options: Mapping[str, Any], reads_outside: bool) -> list[BaseMessage]:
    """Return copies with new ids, so that none replaces another or passes for the program's.

    If the agent `reads_outside`, a reply that does not say what it rests on counts as such content.
    """
    given = options.get("history") or ()
    try:
        if isinstance(given, str | Mapping):
            raise TypeError("this is a single one")
        messages = convert_to_messages(given)
    except (TypeError, ValueError, NotImplementedError) as error:
        cause = str(error).partition("\n")[0]
        raise UsageError(
            f'history is a list of messages, like [("user", "..."), ("assistant", "...")]: {cause}'
        ) from None
    copies = [each.model_copy(update={"id": secrets.token_hex(12)}) for each in messages]
    for each in copies:
        if each.type == "ai" and reads_outside:
            each.response_metadata = {OUTSIDE: HISTORY} | each.response_metadata
    return copies
