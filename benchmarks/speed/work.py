"""The work that every contender does: a scripted model, and a tool that returns 1 KB."""

import asyncio
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult

_WORDS = "order refund kettle shop parcel paid within days of the delivery 2031 49.90 EUR,".split()  # noqa: SIM905
_TEXT = " ".join(random.Random(0).choices(_WORDS, k=40_000))


def read_page(page: int) -> str:
    """Read one page of the sales report."""
    start = page * 37 % 100_000
    return f"{page} {_TEXT[start : start + 1024]}"[:1024]


@dataclass(frozen=True)
class Work:
    rounds: int
    model_seconds: float = 0
    async_tool: bool = False

    @property
    def tool(self) -> Callable[[int], Any]:
        @wraps(read_page)
        async def awaitable(page: int) -> str:
            return read_page(page)

        return awaitable if self.async_tool else read_page

    def next_page(self, last_result: str | None) -> int | None:
        """The page to ask for after this result, or None when it is time to answer."""
        text = last_result or "0 "
        done = int(text.partition('"data":"')[2].partition(" ")[0] or text.partition(" ")[0])
        return done + 1 if done < self.rounds else None


class Model(BaseChatModel):
    """Looks only at the last message, so that it costs the same at any length."""

    work: Work

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools: Sequence[Any], **_: Any) -> "Model":
        return self

    def _reply(self, messages: list[BaseMessage]) -> ChatResult:
        page = self.work.next_page(messages[-1].text if messages[-1].type == "tool" else None)
        calls = [{"name": "read_page", "args": {"page": page}, "id": f"c{page}"}] if page else []
        reply = AIMessage("" if page else "done", tool_calls=calls)
        return ChatResult(generations=[ChatGeneration(message=reply)])

    def _generate(self, messages: list[BaseMessage], *_: Any, **__: Any) -> ChatResult:
        if self.work.model_seconds:
            time.sleep(self.work.model_seconds)
        return self._reply(messages)

    async def _agenerate(self, messages: list[BaseMessage], *_: Any, **__: Any) -> ChatResult:
        await asyncio.sleep(self.work.model_seconds)
        return self._reply(messages)
