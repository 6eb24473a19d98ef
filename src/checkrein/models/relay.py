"""Shows a reply to callbacks, tracers and LangGraph's streams, in the form that we read it."""

import json
from collections.abc import AsyncIterator, Iterator
from typing import Any
from uuid import UUID

from langchain_core.callbacks import (
    AsyncCallbackHandler,
    AsyncCallbackManager,
    AsyncCallbackManagerForLLMRun,
)
from langchain_core.language_models import BaseChatModel
from langchain_core.language_models.chat_models import agenerate_from_stream
from langchain_core.messages import AIMessage, AIMessageChunk, ToolCall
from langchain_core.messages.tool import tool_call_chunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult, LLMResult
from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.utils.uuid import uuid7
from langsmith import get_tracing_context, tracing_context

from checkrein.models.reading import Reading
from checkrein.runtime.callbacks import only, suppress_callbacks, unavoidable

Pieces = AsyncIterator[str | tuple[AIMessage, Reading]]  # the text, and then the whole reply


class Relay(AsyncCallbackHandler):
    """Stands between one request and its listeners. Create it in the request's own asyncio task.

    Listeners get the start event from the model, with its prompt and settings. They get the tokens
    and the end event from this class. Listeners that show a stream to a person get nothing from an
    `internal` request.
    """

    run_inline = raise_error = True

    def __init__(self, manager: AsyncCallbackManager, internal: bool) -> None:
        self._tracing = get_tracing_context()["enabled"]
        self._hushed, run_id = suppress_callbacks(), uuid7()
        direct = unavoidable(manager)
        others = [each for each in manager.handlers if each not in direct]
        taps = [each for each in others if hasattr(each, "tap_output_aiter")]
        self._graphs = [each for each in taps if type(each).__module__.startswith("langgraph")]
        left_out = taps if internal else self._graphs
        self._manager = only([each for each in others if each not in left_out], manager)
        self._internal, self.wants_stream = internal, bool(taps) and not internal
        self._run_id, self.message_id = run_id, f"lc_run--{run_id}"
        self._run: AsyncCallbackManagerForLLMRun | None = None
        self._output: dict[str, Any] | None = None
        self.config = RunnableConfig(callbacks=only([self, *direct], manager), run_id=run_id)
        # If this model calls another model, that inner run is kept from the listeners too.
        var_child_runnable_config.set({**ensure_config(), "callbacks": only(direct, manager)})

    async def on_chat_model_start(
        self, serialized: Any, messages: Any, *, run_id: UUID, **given: Any
    ) -> None:
        if run_id == self._run_id:
            self._manager.add_tags(given.pop("tags") or [], inherit=False)
            self._manager.add_metadata(given.pop("metadata") or {}, inherit=False)
            del given["parent_run_id"]
            # Tracing is put back as it was before `suppress_callbacks`.
            with tracing_context(enabled=self._tracing is None or self._tracing):
                [self._run] = await self._manager.on_chat_model_start(
                    serialized, messages, run_id, **given
                )

    async def on_llm_end(self, response: LLMResult, **_: Any) -> None:
        self._output = response.llm_output

    async def show(self, pieces: Pieces) -> None:
        """Read `pieces` to the end, and pass each one to the listeners."""
        chunks = self._tokens(pieces)
        if self._graphs and not self._internal:
            config = RunnableConfig(callbacks=self._graphs, run_id=self._run_id)
            await _Repeater(chunks=chunks, cache=False).ainvoke([], config)
        async for _ in chunks:
            pass

    async def _tokens(self, pieces: Pieces) -> AsyncIterator[ChatGenerationChunk]:
        async for piece in pieces:
            whole = AIMessageChunk(content=piece) if isinstance(piece, str) else _ending(*piece)
            for part in _as_providers_send(whole) if not self._internal else ():
                part.id = self.message_id
                if self._run:
                    chunk = ChatGenerationChunk(message=part)
                    await self._run.on_llm_new_token(chunk.text, chunk=chunk)
            yield ChatGenerationChunk(message=whole.model_copy(update={"id": self.message_id}))

    async def end(self, raw: AIMessage, reading: Reading) -> AIMessage:
        """Report the end of the run. Return `raw` with the id that the listeners were given."""
        message = AIMessage(
            "" if reading.feedback else reading.text or reading.refusal or "",
            id=self.message_id,
            tool_calls=[ToolCall(name=c.name, args=c.args, id=c.id) for c in reading.calls],
            usage_metadata=raw.usage_metadata,
            response_metadata=raw.response_metadata,
        )
        run, self._run = self._run, None
        if run:
            generations: list[Any] = [[ChatGeneration(message=message)]]
            await run.on_llm_end(LLMResult(generations=generations, llm_output=self._output))
        return raw.model_copy(update={"id": self.message_id})

    async def close(self, _: object, error: BaseException | None, __: object) -> None:
        self._hushed.close()
        if self._run and error:
            await self._run.on_llm_error(error, response=LLMResult(generations=[]))


def _ending(raw: AIMessage, reading: Reading) -> AIMessageChunk:
    calls = [
        tool_call_chunk(name=call.name, args=json.dumps(call.args), id=call.id, index=index)
        for index, call in enumerate(reading.calls)
    ]
    return AIMessageChunk(
        content="", tool_call_chunks=calls, usage_metadata=raw.usage_metadata, chunk_position="last"
    )


def _as_providers_send(whole: AIMessageChunk) -> Iterator[AIMessageChunk]:
    """Split each call in two chunks, since AG-UI reads only a name or arguments from each."""
    for call in whole.tool_call_chunks:
        opening = tool_call_chunk(name=call["name"], args="", id=call["id"], index=call["index"])
        rest = tool_call_chunk(args=call["args"], index=call["index"])
        yield from (AIMessageChunk(content="", tool_call_chunks=[it]) for it in (opening, rest))
    yield whole.model_copy(update={"tool_call_chunks": [], "tool_calls": []})


class _Repeater(BaseChatModel):
    """A chat model that repeats our chunks. Only a chat model can feed all LangGraph's streams."""

    chunks: Any

    @property
    def _llm_type(self) -> str:
        return "relay"

    def _generate(self, *args: Any, **kwargs: Any) -> ChatResult:
        raise NotImplementedError

    async def _agenerate(self, *args: Any, **kwargs: Any) -> ChatResult:
        return await agenerate_from_stream(self._astream())

    async def _astream(self, *args: Any, **kwargs: Any) -> AsyncIterator[ChatGenerationChunk]:
        async for chunk in self.chunks:
            yield chunk
