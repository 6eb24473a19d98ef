"""What a model is asked for one reply, and how any model but SmolLM2 is asked."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage

from checkrein.models.listing import BoundTools
from checkrein.models.local.template import ChatTemplate
from checkrein.models.protocol import (
    CLOSE,
    OPEN,
    TextCall,
    as_chat,
    instructions,
    read_calls,
    text_prompt,
    turns,
)

PROSE = r"/\s*[^<\s](.|\n)*/"  # any reply that does not open like a call
_BETWEEN_CALLS = f"\n{CLOSE}\n{OPEN}\n"  # a JSON string cannot hold this, for its line breaks


@dataclass(frozen=True)
class Prompt:
    chat: list[dict[str, str]]
    tools: Sequence[dict[str, Any]] = ()  # that the reply may call
    prose: str | None = None  # the grammar of a reply in words. Without one, a tool must be called
    lean: float = 0.0  # added to the logit of the token that opens a call
    any_name: bool = False  # whether a call may name a tool that does not exist
    draft: bool = False  # whether its prose is kept from the reader
    native: bool = False  # the template lists the tools, and each call has its own tags

    def calls(self, reply: str) -> list[TextCall]:
        text = reply.strip()
        if self.native and text.startswith(OPEN) and text.endswith(CLOSE):
            listed = text[len(OPEN) : -len(CLOSE)].replace(_BETWEEN_CALLS, ",")
            text = f"{OPEN}[{listed}]{CLOSE}"
        return read_calls(text)


def own_prompt(
    messages: Sequence[BaseMessage], offer: BoundTools, template: ChatTemplate
) -> Prompt:
    """Build the prompt with the template's way to call tools, or else the text protocol's."""
    prose = PROSE if offer.tools and not offer.forced else None
    if not template.teaches_calls(offer.tools):
        return Prompt(text_prompt(messages, offer), offer.tools, prose)
    chat = as_chat(instructions(messages), turns([_with_tags(each) for each in messages]))
    return Prompt(chat, offer.tools, prose, native=True)


def _with_tags(message: BaseMessage) -> BaseMessage:
    if not isinstance(message, AIMessage):
        return message
    calls = [{"name": call["name"], "arguments": call["args"]} for call in message.tool_calls]
    tagged = [f"{OPEN}\n{json.dumps(c, ensure_ascii=False, default=str)}\n{CLOSE}" for c in calls]
    return AIMessage("\n".join([message.text, *tagged]).strip())
