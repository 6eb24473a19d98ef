"""Makes up, during one request, for what a provider's LangChain client would lose."""

import json
from contextlib import suppress
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage

from checkrein.models.envelope import Events
from checkrein.models.reading.endings import blocks_of


class Exchange:
    """Sees one request and its response. This base class changes nothing."""

    def sending(self, messages: list[BaseMessage], keywords: dict[str, Any]) -> list[BaseMessage]:
        """Return the messages to give to the client. It may add to the client's `keywords`."""
        return messages

    def receive(self, block: bytes) -> None:
        """Note the next bytes of the response."""

    def completed(self, reply: AIMessage) -> AIMessage:
        """Return the client's reply, with what the client left out."""
        return reply


class ResponsesExchange(Exchange):
    """Keeps reasoning that comes as plain text over the Responses API, as DeepSeek's does.

    langchain-openai skips it in a stream, and sends none back to a server that stores nothing.
    """

    def __init__(self, model: Any) -> None:
        self._model, self._events = model, Events()
        self._reasoning: dict[Any, list[Any]] = {}  # the content of each item, by its id

    def sending(self, messages: list[BaseMessage], keywords: dict[str, Any]) -> list[BaseMessage]:
        blocks = (block for message in messages for block in blocks_of(message))
        stores = self._model.store or self._model.use_previous_response_id
        if stores or not any(map(_is_plain_reasoning, blocks)):
            return messages
        # The client drops that reasoning if it sees `store=False`, so only the server is told.
        extra_body = {"store": False, **(self._model.extra_body or {})}
        keywords |= {"store": None, "extra_body": extra_body}
        return [_without_stored_items(message) for message in messages]

    def receive(self, block: bytes) -> None:
        for data in self._events.feed(block):
            if b'"reasoning_text"' in data:
                with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
                    event = json.loads(data)
                    items = event["response"]["output"] if "response" in event else [event["item"]]
                    plain = filter(_is_plain_reasoning, items)
                    self._reasoning |= {item.get("id"): item["content"] for item in plain}

    def completed(self, reply: AIMessage) -> AIMessage:
        for block in blocks_of(reply):
            if block.get("type") == "reasoning" and block.get("id") in self._reasoning:
                block["content"] = self._reasoning[block.get("id")]
        return reply


def _is_plain_reasoning(block: dict[str, Any]) -> bool:
    is_plain = block.get("content") and not block.get("encrypted_content")
    return block.get("type") == "reasoning" and bool(is_plain)


def _without_stored_items(message: BaseMessage) -> BaseMessage:
    """Leave out the references that only a server which stores its responses could follow."""
    if not isinstance(message, AIMessage) or isinstance(message.content, str):
        return message
    content = [
        block | {"id": None} if block.get("type") == "text" else block
        for block in blocks_of(message)
        if block.get("type") != "reasoning"
        or block.get("content")
        or block.get("encrypted_content")
    ]
    return message.model_copy(update={"content": content})
