"""One model: a single attempt at a reply, and what its server has turned out to refuse."""

import asyncio
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import AIMessage
from langchain_core.runnables import Runnable

from checkrein.concurrency import Started, ended, on_thread
from checkrein.errors import CheckreinError
from checkrein.models.faults import Fault, Quirk, diagnose
from checkrein.models.offering import conservative
from checkrein.models.progress import Progress, from_thread
from checkrein.models.relay import UNWATCHED, relay, watchers
from checkrein.models.request import Listener, ModelFailure, Request
from checkrein.models.resolve import describe_model, speaks_openai, wrapped
from checkrein.timing import Deadline

_USUAL_REPLY_LIMIT = 8192  # providers refuse a `max_tokens` above their own limit

_Bound = tuple[Runnable[LanguageModelInput, AIMessage], dict[str, Any]]


class Client:
    """One model, and what is worked out once for it."""

    def __init__(self, model: BaseChatModel, timeout: float) -> None:
        self.model = model
        self.name = describe_model(model)["name"]
        self._timeout = timeout
        self._bound: dict[tuple[Any, ...], tuple[_Bound, object]] = {}
        streams = getattr(wrapped(model), "streaming", None) is True
        self._quirks: frozenset[Quirk] = frozenset(["only streams"] if streams else [])
        self._warned = False

    async def attempt(
        self, request: Request, deadline: Deadline, on_text: Listener | None
    ) -> AIMessage | Fault:
        if deadline.left() <= 0:
            raise ModelFailure("deadline", f"The task's time ran out before {self.name} replied.")
        progress, quirks = Progress(on_text), self._quirks
        work = Started(self._reply(request, quirks, progress), asyncio.get_running_loop())
        try:
            while not await ended(
                work.future, min(deadline.left(), self._timeout - progress.silence())
            ):
                if deadline.left() <= 0:
                    late = f"The task's time ran out while waiting for {self.name}."
                    raise ModelFailure("deadline", late)
                if progress.silence() >= self._timeout:
                    return Fault("passing", f"It timed out after {self._timeout:g} s of silence.")
        finally:
            progress.on_text = None
            work.cancel()
        error = work.future.exception()
        if error is None or isinstance(error, KeyboardInterrupt):
            return work.future.result()
        fault = diagnose(error, self._secrets())
        if fault.quirk and fault.quirk not in quirks:
            self._quirks = self._quirks | {fault.quirk}
            return await self.attempt(request, deadline, on_text)
        return fault

    def notice_truncation(self, request: Request, reply: AIMessage) -> None:
        """Warn once of a server that drops the start of a long prompt and says nothing."""
        read = reply.usage_metadata["input_tokens"] if reply.usage_metadata else 0
        sent = request.estimated_tokens
        if not self._warned and 0 < read < sent / 2 and sent - read > 1000:
            self._warned = True
            warnings.warn(
                f"{self.name} read {read} prompt tokens of about {sent} sent, so the server may "
                "have truncated the prompt. Raise its context length (for Ollama, "
                "OLLAMA_CONTEXT_LENGTH) or set a smaller window=.",
                stacklevel=2,
            )

    async def _reply(
        self, request: Request, quirks: frozenset[Quirk], progress: Progress
    ) -> AIMessage:
        if "no tool_choice" in quirks:  # the graph still holds the model to the choice
            tools = () if request.tool_choice == "none" else request.tools
            request = replace(request, tools=tools, tool_choice="auto")
        runnable, settings = self._bind(request)
        if limit := self._reply_limit(request.max_tokens):
            settings = {**settings, "max_tokens": limit}
        # `invoke` would stream too for these, and then complete cut-off arguments.
        if not (progress.on_text or "only streams" in quirks or watchers()):
            return await on_thread(partial(runnable.invoke, request.messages, **settings))
        if "no stream_options" in quirks:
            settings = {**settings, "stream_usage": False}
        stream = runnable.stream(request.messages, {"tags": [UNWATCHED]}, **settings)
        functions = [tool.get("function", tool) for tool in request.tools]
        schemas = {each["name"]: each.get("parameters", {}) for each in functions}
        pieces = progress.follow(from_thread(stream), schemas, bool(progress.on_text or watchers()))
        seen_as = await relay(pieces, [] if request.internal else watchers())
        progress.message.id = seen_as or progress.message.id
        return progress.message

    def _bind(self, request: Request) -> _Bound:
        key = (request.tool_choice, *map(id, request.tools))
        if known := self._bound.get(key):
            return known[0]
        runnable = self._with_tools(request.tools, request.tool_choice)
        # The SDK's own timeout ends the thread of an attempt that was walked away from.
        timed = speaks_openai(wrapped(self.model))
        bound = runnable, {"timeout": self._timeout + 1} if timed else {}
        if len(self._bound) >= 256:
            self._bound.clear()
        # Holding the tools keeps their ids from being reused.
        self._bound[key] = bound, tuple(request.tools)
        return bound

    def _with_tools(
        self, tools: Sequence[dict[str, Any]], choice: str
    ) -> Runnable[LanguageModelInput, AIMessage]:
        # Other integrations take "none" for a tool's name, and call "required" "any".
        if not tools or (choice == "none" and not speaks_openai(self.model)):
            return self.model
        chosen = (
            {} if choice == "auto" else {"tool_choice": {"required": "any"}.get(choice, choice)}
        )
        try:
            return self.model.bind_tools([conservative(tool) for tool in tools], **chosen)
        except NotImplementedError:
            raise CheckreinError(
                "It has no tool calling. Wrap it in checkrein.models.protocol.TextProtocol"
            ) from None

    def _reply_limit(self, wanted: int | None) -> int | None:
        """`wanted`, if the model takes a limit and would otherwise go past this one."""
        model = wrapped(self.model)
        if wanted is None or "max_tokens" not in type(model).model_fields:
            return None
        own = getattr(model, "max_tokens", None) or (model.profile or {}).get("max_output_tokens")
        return max(1, wanted) if wanted < (own or _USUAL_REPLY_LIMIT) else None

    def _secrets(self) -> tuple[str, ...]:
        values = vars(wrapped(self.model)).values()
        keys = [each.get_secret_value() for each in values if hasattr(each, "get_secret_value")]
        return tuple(key for key in keys if len(key) >= 6)
