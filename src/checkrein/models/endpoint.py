"""langchain-openai's chat model, changed so that we read Chat Completions replies ourselves.

langchain-openai still builds the request, and the SDK still sends it. But its own reader completes
cut-off arguments, loses calls that have no `index`, and drops fields that providers need back in
the next request.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, closing, suppress
from typing import Any

import httpx2
import langchain_openai
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_openai.chat_models.base import BaseChatOpenAI

from checkrein.models.envelope import Completion
from checkrein.models.profiles import Quirks
from checkrein.models.progress import current, offloaded
from checkrein.models.reading.stored import EXTRA_CONTENT, REASONING_FIELDS, THINKING_CHUNK
from checkrein.models.subclasses import copy_with_base

_OPTIONS = {"extra_headers": "headers", "extra_query": "params", "timeout": "timeout"}
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}
_LINGER = 0.25  # seconds to wait for the response to end, so that its connection can be reused


class Wire(BaseChatOpenAI):
    """Sends the request that langchain-openai builds, and reads the reply with `Completion`.

    List it after the model's class among the bases, so that the overrides of that class still run.
    """

    def _generate(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> ChatResult:
        completion = Completion()
        for _ in self._texts(self._request(messages, stop, kwargs), completion):
            pass
        return ChatResult(generations=[ChatGeneration(message=completion.message())])

    async def _agenerate(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> ChatResult:
        completion = Completion()
        async for _ in self._atexts(self._request(messages, stop, kwargs), completion):
            pass
        return ChatResult(generations=[ChatGeneration(message=completion.message())])

    def _stream(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> Iterator[ChatGenerationChunk]:
        completion = Completion()
        for text in self._texts(self._request(messages, stop, kwargs), completion):
            yield ChatGenerationChunk(message=AIMessageChunk(content=text))
        yield ChatGenerationChunk(message=completion.last_chunk())

    async def _astream(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> AsyncIterator[ChatGenerationChunk]:
        completion = Completion()
        async for text in self._atexts(self._request(messages, stop, kwargs), completion):
            yield ChatGenerationChunk(message=AIMessageChunk(content=text))
        yield ChatGenerationChunk(message=completion.last_chunk())

    def _texts(self, request: dict[str, Any], completion: Completion) -> Iterator[str]:
        with closing(self.root_client.post(**request)) as response:
            for block in response.iter_bytes():
                yield from filter(None, completion.feed(block))
                if completion.done:
                    return
        yield from filter(None, completion.feed(None))

    async def _atexts(self, request: dict[str, Any], completion: Completion) -> AsyncIterator[str]:
        async with aclosing(await self.root_async_client.post(**request)) as response:
            blocks = response.aiter_bytes()
            while not completion.done:
                block = await anext(blocks, None)
                size = response.num_bytes_downloaded if block is None else len(block)
                for text in filter(None, await offloaded(size, completion.feed, block)):
                    yield text
                if block is None:
                    return
            with suppress(TimeoutError, httpx2.HTTPError):
                await asyncio.wait_for(anext(blocks, None), _LINGER)

    def _request(self, messages: list[BaseMessage], stop: Any, kwargs: Any) -> dict[str, Any]:
        # No public method gives the body. So pyproject.toml pins langchain-openai's minor version.
        body = self._get_request_payload(messages, stop=stop, **kwargs)
        quirks = current.get().quirks
        _add_reasoning(body["messages"], messages, quirks)
        options = {option: body.pop(key) for key, option in _OPTIONS.items() if key in body}
        # Most servers ignore the newer name, and then nothing limits the reply.
        if limit := body.pop("max_completion_tokens", None) or body.pop("max_tokens", None):
            name = "max_completion_tokens" if "max_completion_tokens" in quirks else "max_tokens"
            body[name] = limit
        body |= body.pop("extra_body", None) or {}
        body["stream"] = "no stream" not in quirks
        if body["stream"] and "no stream_options" not in quirks:
            body.setdefault("stream_options", {"include_usage": True})
        sending = {"path": "/chat/completions", "cast_to": httpx2.Response, "stream": True}
        return sending | {"body": body, "options": options}


# These keep the names of their bases, which tracers show and which the keys of a cache contain.
class ChatOpenAI(langchain_openai.ChatOpenAI, Wire):
    pass


class AzureChatOpenAI(langchain_openai.AzureChatOpenAI, Wire):
    pass


_DECLARED: dict[type, type[Wire]] = {
    langchain_openai.ChatOpenAI: ChatOpenAI,
    langchain_openai.AzureChatOpenAI: AzureChatOpenAI,
}


def _add_reasoning(
    sending: list[dict[str, Any]], messages: list[BaseMessage], quirks: Quirks
) -> None:
    fields = REASONING_FIELDS if os.getenv("CHECKREIN_REPLAY_REASONING") != "0" else ()
    turns = [sent for sent in sending if sent["role"] == "assistant"]
    stored = [message.additional_kwargs for message in messages if message.type == "ai"]
    for sent, kept in zip(turns, stored, strict=False):
        sent.update({key: kept[key] for key in fields if key in kept})
        if thought := sent.pop(THINKING_CHUNK, None):
            said = [{"type": "text", "text": sent["content"]}] if sent["content"] else []
            thinking = {"type": "thinking", "thinking": [{"type": "text", "text": thought}]}
            sent["content"] = [thinking, *said]
        if "reasoning on every turn" in quirks:
            sent.setdefault("reasoning_content", " ")  # an empty one counts as missing
        for call in sent.get("tool_calls", ()):
            if extra := kept.get(EXTRA_CONTENT, {}).get(call["id"]):
                call[EXTRA_CONTENT] = extra
        if "signed calls" in quirks and sent.get("tool_calls"):
            sent["tool_calls"][0].setdefault(EXTRA_CONTENT, _UNSIGNED)


def with_wire(model: BaseChatModel) -> Wire:
    """Return a copy of a langchain-openai model, of whatever subclass, that is also a `Wire`."""
    model = model.model_copy(update={"use_responses_api": False})
    if declared := _DECLARED.get(type(model)):
        values = dict(model) | (model.__pydantic_private__ or {})
        return declared.model_construct(model.model_fields_set, **values)
    return copy_with_base(model, Wire)
