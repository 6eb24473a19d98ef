"""Prepares stored replies to be sent again.

The provider that made a reply gets its whole turn back. Any other gets only the text and calls.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

from checkrein.models.dialects import alias
from checkrein.models.reading.reply import RAW_CALLS
from checkrein.models.reading.stored import (
    CALL_BLOCKS,
    EXTRA_CONTENT,
    GIVEN_IDS,
    REASONING_FIELDS,
    TURN,
)

_THINKING = ("thinking", "redacted_thinking", "reasoning")


@dataclass(frozen=True)
class ReplyOrigin:
    """Names the format, server and model that a request goes to and its reply comes from."""

    format: str
    server: str = ""
    model: str = ""

    def made(self, turn: Mapping[str, Any]) -> bool:
        same = self.server == turn.get("server") or self.model == turn.get("model")
        return self.format == turn.get("format") and same


class Prefix:
    """A digest of all that has been put into a request so far."""

    def __init__(self, tools: Sequence[dict[str, Any]]) -> None:
        self._hash = hashlib.sha256(_text(tools).encode(errors="replace"))

    def add(self, message: BaseMessage) -> None:
        facts = [getattr(message, key, None) for key in ("tool_calls", "tool_call_id", "status")]
        self._hash.update(_text([message.type, message.content, facts]).encode(errors="replace"))

    def __str__(self) -> str:
        return self._hash.hexdigest()[:16]


def outgoing(
    messages: Sequence[BaseMessage], origin: ReplyOrigin | None, prefix: Prefix | None
) -> list[BaseMessage]:
    """Return the messages to send, each reply either whole or as plain text and calls.

    With `prefix`, thinking is kept only if all before it is unchanged.
    """
    sent = []
    for message in messages:
        if isinstance(message, AIMessage) and TURN in message.additional_kwargs:
            turn = message.additional_kwargs[TURN]
            own = origin and isinstance(turn, dict) and origin.made(turn)
            if not own and message is messages[-1]:
                break  # this provider cannot continue another provider's paused turn
            message = _whole(message, turn, prefix) if own else _plain(message, {})
        sent.append(message)
        if prefix:
            prefix.add(message)
    return sent


def _whole(message: AIMessage, turn: dict[str, Any], prefix: Prefix | None) -> AIMessage:
    blocks = turn.get("content") or []
    if prefix and turn.get("prefix") != str(prefix):
        blocks = [block for block in blocks if _kind(block) not in _THINKING]
    kept = {key: value for key, value in message.additional_kwargs.items() if key != TURN}
    whole = {"content": blocks or message.content, "response_metadata": turn.get("metadata", {})}
    return message.model_copy(update=whole | {"additional_kwargs": kept})


def _plain(message: AIMessage, kept: dict[str, Any]) -> AIMessage:
    plain = {"content": str(message.text), "additional_kwargs": kept, "response_metadata": {}}
    return message.model_copy(update=plain)


def for_a_server(message: BaseMessage) -> BaseMessage:
    """Return the message with its tools' aliases, and with a reply's content as plain text.

    Version 0.1.0 stored signed thinking as blocks in `content`, with no `TURN` that names their
    provider. Any other provider refuses them, so they are dropped.
    """
    if isinstance(message, ToolMessage) and message.name and alias(message.name) != message.name:
        return message.model_copy(update={"name": alias(message.name)})
    if not isinstance(message, AIMessage):
        return message
    if isinstance(message.content, list):
        message = _plain(message, message.additional_kwargs)
    calls = [call | {"name": alias(call["name"])} for call in message.tool_calls]
    content = message.content or []  # some clients would send an empty text as a message
    return message.model_copy(update={"tool_calls": calls, "content": content})


def with_real_names(reply: AIMessage, names: Iterable[str]) -> AIMessage:
    real = {alias(name): name for name in names}
    raw = reply.additional_kwargs.get(RAW_CALLS, ())
    calls: list[Any] = [*reply.tool_calls, *reply.invalid_tool_calls, *raw]
    for call in calls:
        call["name"] = real.get(call["name"], call["name"])
    return reply


def sent_texts(message: BaseMessage) -> list[str]:
    """Every text of a stored message that goes back on the wire."""
    if not isinstance(message, AIMessage):
        return [text for text in [message.text] if text]
    kept = message.additional_kwargs
    turn = kept[TURN] if isinstance(kept.get(TURN), dict) else {}
    blocks = turn.get("content") or (message.content if isinstance(message.content, list) else ())
    own = [block for block in blocks if _kind(block) not in (None, "text", *CALL_BLOCKS)]
    fields = (*REASONING_FIELDS, EXTRA_CONTENT, GIVEN_IDS)
    own += [value for key, value in kept.items() if key in fields or key.startswith("__")]
    calls = message.tool_calls or kept.get(RAW_CALLS, ())
    return [_text(each) for each in (message.text, *own, *calls) if each]


def _kind(block: Any) -> Any:
    return block.get("type") if isinstance(block, dict) else None


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, sort_keys=True, default=str)
