"""A stored reply on its way back to a provider."""

import json

from langchain_core.messages import AIMessage, BaseMessage

from checkrein.models.reading.stored import REASONING_FIELDS


def sent_texts(message: BaseMessage) -> list[str]:
    """Every text of a stored message that goes back on the wire."""
    texts: list[str] = [message.text]
    if isinstance(message, AIMessage):
        texts += [str(message.additional_kwargs.get(key) or "") for key in REASONING_FIELDS]
        texts += [json.dumps(call, ensure_ascii=False) for call in message.tool_calls]
    return [text for text in texts if text]
