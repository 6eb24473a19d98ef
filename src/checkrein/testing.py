"""A scripted chat model, for testing an agent without a real model."""

import json
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, ToolCall
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import Field, PrivateAttr

__all__ = ["ScriptedModel", "call"]

Reply = str | ToolCall | Sequence[ToolCall] | AIMessage | Exception
Script = Sequence[Reply] | Callable[[list[BaseMessage]], Reply]


def call(tool: str, /, **args: Any) -> ToolCall:
    """Make one tool call for the script of a `ScriptedModel`."""
    return ToolCall(name=tool, args=args, id="", type="tool_call")


class ScriptedModel(BaseChatModel):
    """A chat model that gives the replies of a script.

    A reply is an answer as text, a `call(...)`, a list of calls, an `AIMessage`, or an exception
    to raise.

    Attributes:
        script: A list of replies, or a function from a request's messages to a reply.
        requests: The `messages`, `tools` (their names) and `tool_choice` of each request.
        keep_requests: If false, `requests` stays empty.
    """

    script: Any
    requests: list[dict[str, Any]] = Field(default_factory=list, repr=False)
    keep_requests: bool = True
    _turns: int = PrivateAttr(0)
    _lock: threading.Lock = PrivateAttr(default_factory=threading.Lock)

    def __init__(self, script: Script, **keywords: Any) -> None:
        super().__init__(script=script, **keywords)  # type: ignore[call-arg]

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(
        self, tools: Sequence[Any], *, tool_choice: str | None = None, **keywords: Any
    ) -> Runnable[Any, AIMessage]:
        names = [convert_to_openai_tool(tool)["function"]["name"] for tool in tools]
        return self.bind(tools=names, tool_choice=tool_choice, **keywords)

    def _reply(self, messages: list[BaseMessage], bound: dict[str, Any]) -> AIMessage:
        with self._lock:
            turn, self._turns = self._turns, self._turns + 1
            if self.keep_requests:
                offer = {"tools": bound.get("tools", []), "tool_choice": bound.get("tool_choice")}
                self.requests.append({"messages": list(messages), **offer})
        if not callable(self.script) and turn >= len(self.script):
            raise ValueError(f"The script has no reply left after {len(self.script)}.")
        reply = self.script(messages) if callable(self.script) else self.script[turn]
        if isinstance(reply, Exception):
            raise reply
        if isinstance(reply, AIMessage):
            return reply.model_copy()
        if isinstance(reply, str):
            return AIMessage(reply)
        calls = [reply] if isinstance(reply, dict) else reply
        named = [{**c, "id": c.get("id") or f"call_{turn}_{i}"} for i, c in enumerate(calls)]
        return AIMessage("", tool_calls=named)

    def _generate(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **bound: Any
    ) -> ChatResult:
        return ChatResult(generations=[ChatGeneration(message=self._reply(messages, bound))])

    def _stream(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **bound: Any
    ) -> Iterator[ChatGenerationChunk]:
        reply = self._reply(messages, bound)
        for word in re.findall(r"\s*\S+|\s+", reply.text):
            yield ChatGenerationChunk(message=AIMessageChunk(content=word))
        calls = [{**c, "args": json.dumps(c["args"])} for c in reply.tool_calls]
        pieces: list[Any] = [
            {"name": c["name"], "args": c["args"], "id": c["id"], "index": index}
            for index, c in enumerate([*calls, *reply.invalid_tool_calls])
        ]
        rest = ("usage_metadata", "response_metadata", "additional_kwargs")
        last = AIMessageChunk(
            content="", tool_call_chunks=pieces, **{k: getattr(reply, k) for k in rest}
        )
        yield ChatGenerationChunk(message=last)
