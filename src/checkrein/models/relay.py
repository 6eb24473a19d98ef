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
from langchain_core.messages import AIMessage, AIMessageChunk, ToolCall
from langchain_core.messages.tool import tool_call_chunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, LLMResult
from langchain_core.runnables import RunnableConfig
from langchain_core.utils.uuid import uuid7
from langsmith import get_tracing_context, tracing_context

from checkrein.models.reading import Reading
from checkrein.runtime.callbacks import child_callbacks, only, suppress_callbacks, unavoidable

Piece = str | tuple[AIMessage, Reading]  # some of the text, or at last the whole reply


class Relay(AsyncCallbackHandler):
    """Reports one request to its listeners. Create it in the request's own asyncio task.

    Listeners get the start event from the model, with its prompt and settings. They get the tokens
    and the end event from this class. Listeners that show a stream to a person get nothing from an
    `internal` request.
    """

    run_inline = raise_error = True

    def __init__(self, manager: AsyncCallbackManager, internal: bool) -> None:
        self._tracing = get_tracing_context()["enabled"]
        self._undo, run_id = suppress_callbacks(), uuid7()
        direct = unavoidable(manager)
        others = [each for each in manager.handlers if each not in direct]
        streams = [each for each in others if hasattr(each, "tap_output_aiter")]
        self._manager = only([h for h in others if not (internal and h in streams)], manager)
        self._streams = AsyncCallbackManagerForLLMRun(
            run_id=run_id,
            handlers=streams,
            inheritable_handlers=[],
            parent_run_id=manager.parent_run_id,
        )
        self._internal, self.wants_stream = internal, bool(streams) and not internal
        self._run_id, self.message_id = run_id, f"lc_run--{run_id}"
        self._run: AsyncCallbackManagerForLLMRun | None = None
        self._output: dict[str, Any] | None = None
        self.config = RunnableConfig(callbacks=only([self, *direct], manager), run_id=run_id)
        # If this model calls another model, that inner run is kept from the listeners too.
        self._undo.enter_context(child_callbacks(only(direct, manager)))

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

    async def show(self, pieces: AsyncIterator[Piece]) -> None:
        """Read `pieces` to the end, and pass each one to the listeners."""
        blocks = _BlockEvents(self.message_id)
        async for piece in pieces:
            if self._internal or not self._run:
                continue
            for message in _chunks(piece):
                message.id = self.message_id
                chunk = ChatGenerationChunk(message=message)
                await self._run.on_llm_new_token(chunk.text, chunk=chunk)
            for event in blocks.of(piece) if self.wants_stream else ():
                await self._streams.on_stream_event(event)

    async def end(self, raw: AIMessage, reading: Reading) -> AIMessage:
        """Report the end of the run. Return `raw` with the id that the listeners were given."""
        message = AIMessage(
            "" if reading.feedback else reading.text or reading.refusal or "",
            id=self.message_id,
            tool_calls=_calls(reading),
            usage_metadata=raw.usage_metadata,
            response_metadata=raw.response_metadata,
        )
        run, self._run = self._run, None
        if run:
            generations: list[Any] = [[ChatGeneration(message=message)]]
            await run.on_llm_end(LLMResult(generations=generations, llm_output=self._output))
        return raw.model_copy(update={"id": self.message_id})

    async def close(self, _: object, error: BaseException | None, __: object) -> None:
        self._undo.close()
        if self._run and error:
            await self._run.on_llm_error(error, response=LLMResult(generations=[]))


def _calls(reading: Reading) -> list[ToolCall]:
    return [ToolCall(type="tool_call", name=c.name, args=c.args, id=c.id) for c in reading.calls]


def _chunks(piece: Piece) -> Iterator[AIMessageChunk]:
    """Yield a piece as the chunks of `on_llm_new_token`.

    A call takes two chunks, since AG-UI reads only a name or arguments from each. For those who
    read `tool_calls` and join nothing, the first chunk has the whole call and the second has none.
    """
    if isinstance(piece, str):
        yield AIMessageChunk(content=piece)
        return
    raw, reading = piece
    for index, call in enumerate(_calls(reading)):
        opening = tool_call_chunk(name=call["name"], args="", id=call["id"], index=index)
        rest = tool_call_chunk(args=json.dumps(call["args"]), index=index)
        for part, whole in ((opening, [call]), (rest, [])):
            chunk = AIMessageChunk(content="")
            chunk.tool_call_chunks, chunk.tool_calls = [part], whole
            yield chunk
    yield AIMessageChunk(content="", usage_metadata=raw.usage_metadata, chunk_position="last")


class _BlockEvents:
    """Turns the pieces of one reply into the events that `stream_events(version="v3")` shows.

    LangGraph 1.3 deprecates that stream, and 1.4 is to remove it.
    """

    def __init__(self, message_id: str) -> None:
        self._message_id = message_id
        self._texts: list[str] = []

    def of(self, piece: Piece) -> Iterator[Any]:
        if not self._texts:
            yield {"event": "message-start", "role": "ai", "id": self._message_id}
        if isinstance(piece, str):
            if not self._texts:
                yield _block("start", 0, content={"type": "text", "text": ""})
            self._texts.append(piece)
            yield _block("delta", 0, delta={"type": "text-delta", "text": piece})
            return
        raw, reading = piece
        text = [{"type": "text", "text": "".join(self._texts)}] if self._texts else []
        calls = _calls(reading)
        for index, call in enumerate(calls, len(text)):
            yield _block("start", index, content={**call, "args": {}})
        for index, whole in enumerate([*text, *calls]):
            yield _block("finish", index, content=whole)
        usage = {"usage": raw.usage_metadata} if raw.usage_metadata else {}
        yield {"event": "message-finish", **usage}


def _block(stage: str, index: int, **fields: Any) -> dict[str, Any]:
    return {"event": f"content-block-{stage}", "index": index, **fields}
