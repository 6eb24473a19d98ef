"""Keeps what langchain-google-genai loses between Gemini's SDK and LangChain's messages.

It sends no call's id back, drops the parts of Gemini's own tools, and does not say which tokens
were images or sound. It has no option for these, so the model's public `client` field gets a client
that passes each call on to the real one. That sees only the SDK's public types, after any override
in the user's subclass has run. `tests/models/test_round_trips.py` checks what this assumes.
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, closing
from typing import Any

from google.genai import types
from langchain_core.messages import AIMessage, BaseMessage

from checkrein.models.exchanges import Exchange
from checkrein.models.progress import current
from checkrein.models.reading.endings import blocks_of

_CALL_IDS = (
    "__gemini_call_ids__"  # by stored id; some endpoints refuse an id that they did not give
)
_PART = "gemini_part"  # in a block: the part as Gemini sent it
_OWN_PARTS = {  # for each type of LangChain's blocks, the field of the part that it is made from
    "server_tool_call": "tool_call",
    "server_tool_result": "tool_response",
    "executable_code": "executable_code",
    "code_execution_result": "code_execution_result",
}


class GeminiExchange(Exchange):
    """Notes the ids and parts that Gemini sends, and puts them back into a later request."""

    def __init__(self) -> None:
        self._turns: list[AIMessage] = []
        self._parts: list[types.Part] = []
        self._usage: types.GenerateContentResponseUsageMetadata | None = None
        self._fetched = False

    def sending(self, messages: list[BaseMessage], keywords: dict[str, Any]) -> list[BaseMessage]:
        self._turns = [message for message in messages if isinstance(message, AIMessage)]
        return [_without_own_parts(message) for message in messages]

    def restore(self, contents: list[types.Content]) -> None:
        """Add the ids and parts to the contents that the client has made of the messages."""
        places = [at for at, content in enumerate(contents) if content.role == "model"]
        for at, turn in zip(reversed(places), reversed(self._turns), strict=False):
            parts = contents[at].parts or []
            calls = [part.function_call for part in parts if part.function_call]
            if [call.name for call in calls] != [call["name"] for call in turn.tool_calls]:
                return  # the user's subclass has changed the conversation from here back
            following = [part for each in contents[at + 1 : at + 2] for part in each.parts or ()]
            results = [part.function_response for part in following if part.function_response]
            ids = turn.additional_kwargs.get(_CALL_IDS, {})
            for stored, call, result in zip(turn.tool_calls, calls, results, strict=False):
                call.id = result.id = ids.get(stored["id"])
            for place, block in enumerate(_sent_blocks(turn)):
                if isinstance(block, dict) and _PART in block:
                    parts.insert(place, types.Part.model_validate_json(block[_PART]))

    def note(self, response: types.GenerateContentResponse) -> types.GenerateContentResponse:
        """Remember a response, or one piece of a stream, and return it."""
        self._usage = response.usage_metadata or self._usage
        for candidate in (response.candidates or [])[:1]:
            self._parts += (candidate.content and candidate.content.parts) or []
            self._fetched |= bool(candidate.url_context_metadata)
        return response

    def completed(self, reply: AIMessage) -> AIMessage:
        ids = (part.function_call.id for part in self._parts if part.function_call)
        if given := {each: each for each in ids if each}:
            reply.additional_kwargs[_CALL_IDS] = given
        for kind, field in _OWN_PARTS.items():
            blocks = [block for block in blocks_of(reply) if block.get("type") == kind]
            parts = [part for part in self._parts if getattr(part, field)]
            for block, part in zip(blocks, parts, strict=True) if len(blocks) == len(parts) else ():
                if _may_go_back(part):
                    for key in block.keys() - {"type", "name"}:
                        del block[key]
                    block[_PART] = part.model_dump_json(exclude_none=True)
        if self._fetched:
            reply.response_metadata["fetched_urls"] = True
        if self._usage and (usage := reply.usage_metadata):
            sent = _by_kind(self._usage.prompt_tokens_details)
            cached = _by_kind(self._usage.cache_tokens_details)
            written = _by_kind(self._usage.candidates_tokens_details)
            audio: Any = {"audio": sent.get("AUDIO"), "cached_sound": cached.get("AUDIO")}
            media: Any = {"audio": written.get("AUDIO"), "image": written.get("IMAGE")}
            usage["input_token_details"] = usage.get("input_token_details", {}) | _given(audio)
            usage["output_token_details"] = usage.get("output_token_details", {}) | _given(media)
            # The client adds up a stream's totals wrongly if the count of the prompt goes down.
            usage["total_tokens"] = usage["input_tokens"] + usage["output_tokens"]
        return reply


def _given(counts: dict[str, int | None]) -> Any:
    return {key: count for key, count in counts.items() if count}


def _by_kind(counts: list[types.ModalityTokenCount] | None) -> dict[str, int | None]:
    return {each.modality.value: each.token_count for each in counts or () if each.modality}


def _may_go_back(part: types.Part) -> bool:
    """Gemini refuses the steps in which it has looked at a video. They may have no type."""
    step = part.tool_call or part.tool_response
    return not step or bool(step.tool_type and "MEDIA_PROCESSING" not in step.tool_type.value)


def _is_sent(block: str | dict[str, Any]) -> bool:
    """Return whether a block becomes a part of the request."""
    if isinstance(block, str):
        return bool(block)
    if block.get("type") in ("text", "thinking"):
        return any(block.get(key) for key in ("text", "thinking", "signature", "extras"))
    return _PART in block or block.get("type") not in ("server_tool_call", "server_tool_result")


def _sent_blocks(message: BaseMessage) -> list[str | dict[str, Any]]:
    return [*filter(_is_sent, message.content)] if isinstance(message.content, list) else []


def _without_own_parts(message: BaseMessage) -> BaseMessage:
    if not any(_PART in block for block in blocks_of(message)):
        return message
    sent = _sent_blocks(message)
    content = [block for block in sent if isinstance(block, str) or _PART not in block]
    return message.model_copy(update={"content": content})


class _Forwarding:
    """Has every attribute of `real`, except those that it is given."""

    def __init__(self, real: Any, **own: Any) -> None:
        vars(self).update(own, real=real)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("real"), name)


def _restoring(request: dict[str, Any]) -> GeminiExchange:
    exchange = current.get().exchange
    assert isinstance(exchange, GeminiExchange)
    contents = request["contents"]  # a user's subclass may make requests of its own, in any form
    if isinstance(contents, list) and all(isinstance(each, types.Content) for each in contents):
        exchange.restore(contents)
    return exchange


class _Models(_Forwarding):
    def generate_content(self, **request: Any) -> types.GenerateContentResponse:
        return _restoring(request).note(self.real.generate_content(**request))

    def generate_content_stream(self, **request: Any) -> Iterator[types.GenerateContentResponse]:
        exchange = _restoring(request)
        with closing(self.real.generate_content_stream(**request)) as stream:
            yield from map(exchange.note, stream)


class _AsyncModels(_Forwarding):
    async def generate_content(self, **request: Any) -> types.GenerateContentResponse:
        return _restoring(request).note(await self.real.generate_content(**request))

    async def generate_content_stream(self, **request: Any) -> AsyncIterator[Any]:
        exchange = _restoring(request)
        stream = await self.real.generate_content_stream(**request)

        async def noted() -> AsyncIterator[types.GenerateContentResponse]:
            async with aclosing(stream):
                async for response in stream:
                    yield exchange.note(response)

        return noted()


def reporting(client: Any) -> Any:
    """Return a client that shows each request and response to the current `GeminiExchange`."""
    aio = _Forwarding(client.aio, models=_AsyncModels(client.aio.models))
    return _Forwarding(client, models=_Models(client.models), aio=aio)
