"""What LangGraph's "messages" stream, and so Studio, sees of a reply: the text as it was read."""

import json
from collections.abc import AsyncIterator
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.language_models import BaseChatModel
from langchain_core.language_models.chat_models import agenerate_from_stream
from langchain_core.messages import AIMessageChunk
from langchain_core.messages.tool import tool_call_chunk
from langchain_core.outputs import ChatGenerationChunk, ChatResult
from langchain_core.runnables import ensure_config

from checkrein.models.reading import Reading

UNWATCHED = "nostream"  # the tag by which LangGraph leaves a model's own tokens out


def watchers() -> list[BaseCallbackHandler]:
    """The callback handlers that tap streams, for whose sake LangChain streams under `invoke`."""
    callbacks = ensure_config().get("callbacks")
    handlers = callbacks.handlers if isinstance(callbacks, BaseCallbackManager) else callbacks or ()
    return [handler for handler in handlers if hasattr(handler, "tap_output_aiter")]


async def relay(
    pieces: AsyncIterator[str | Reading], watching: list[BaseCallbackHandler]
) -> str | None:
    """Use up `pieces` in view of LangGraph, if it looks. Gives the message id that it saw."""
    if handlers := [each for each in watching if type(each).__module__.startswith("langgraph")]:
        return (await _Relay(pieces=pieces, cache=False).ainvoke([], {"callbacks": handlers})).id
    async for _ in pieces:
        pass
    return None


class _Relay(BaseChatModel):
    """A chat model, since only those are listened to, that repeats what it is given."""

    pieces: Any

    @property
    def _llm_type(self) -> str:
        return "relay"

    def _generate(self, *args: Any, **kwargs: Any) -> ChatResult:
        raise NotImplementedError

    async def _agenerate(self, *args: Any, **kwargs: Any) -> ChatResult:
        return await agenerate_from_stream(self._astream())

    async def _astream(self, *args: Any, **kwargs: Any) -> AsyncIterator[ChatGenerationChunk]:
        async for piece in self.pieces:
            if isinstance(piece, str):
                yield ChatGenerationChunk(message=AIMessageChunk(content=piece))
                continue
            calls = [
                tool_call_chunk(name=call.name, args=json.dumps(call.args), id=call.id, index=i)
                for i, call in enumerate(piece.calls)
            ]
            last = AIMessageChunk(content="", tool_call_chunks=calls, chunk_position="last")
            yield ChatGenerationChunk(message=last)
