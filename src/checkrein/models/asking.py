"""Ask a model: one timeout, one retry layer and the fallbacks, all inside the task's deadline."""

import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import AIMessage
from langchain_core.runnables import Runnable

from checkrein.errors import CheckreinError
from checkrein.models.chunks import joined
from checkrein.models.faults import BadEnvelope, Fault, Quirk, diagnose
from checkrein.models.offering import conservative
from checkrein.models.reading import Reading, read_reply
from checkrein.models.reading.live import LiveText
from checkrein.models.relay import UNWATCHED, relay, watchers
from checkrein.models.request import Answered, Listener, ModelFailure, Request
from checkrein.models.resolve import describe_model, speaks_openai, wrapped
from checkrein.waiting import Cancelled, Deadline, backoff, spawn

ATTEMPTS = 3  # for each model
_PATIENCE = 5.0  # seconds worth waiting for a model while another could answer
_USUAL_REPLY_LIMIT = 8192  # providers refuse a `max_tokens` above their own limit

_Bound = tuple[Runnable[LanguageModelInput, AIMessage], dict[str, Any]]


class Asker:
    """Asks the first of `models`, then each fallback. `timeout` is the longest silence allowed."""

    def __init__(self, models: Sequence[BaseChatModel], timeout: float) -> None:
        self._lines = [_Line(model, timeout) for model in models]

    def ask(
        self,
        request: Request,
        deadline: Deadline,
        on_text: Listener | None = None,
        on_retry: Listener | None = None,
    ) -> Answered:
        """Raises only `ModelFailure` and `Cancelled`. `on_retry` voids the text passed so far."""
        causes: list[str] = []
        for line in self._lines:
            last = line is self._lines[-1]
            for attempt in range(1, ATTEMPTS + 1):
                outcome = line.attempt(request, deadline, on_text)
                if isinstance(outcome, AIMessage):
                    line.notice_truncation(request, outcome)
                    return Answered(outcome, line.name)
                cause = f"{line.name}: {outcome.message}"
                if outcome.kind == "overflow":
                    raise ModelFailure("overflow", cause)
                wait = backoff(attempt, outcome.wait)
                if outcome.kind == "passing" and outcome.wait and wait >= deadline.left():
                    cause += f" It asks for a wait of {outcome.wait:.0f} s (Retry-After), "
                    cause += "longer than the time left. Try again later."
                again = outcome.kind == "passing" and attempt < ATTEMPTS
                again = again and wait < deadline.left() and (last or wait <= _PATIENCE)
                if on_retry and (again or not last):
                    on_retry(cause)
                if not again:
                    causes.append(cause + (f" Tried {attempt} times." if attempt > 1 else ""))
                    break
                deadline.sleep(wait)
        raise ModelFailure("failed", " ".join(causes))


class _Line:
    """One model, and what is worked out once for it."""

    def __init__(self, model: BaseChatModel, timeout: float) -> None:
        self.model = model
        self.name = describe_model(model)["name"]
        self._timeout = timeout
        self._bound: dict[tuple[Any, ...], tuple[_Bound, object]] = {}
        streams = getattr(wrapped(model), "streaming", None) is True
        self._quirks: frozenset[Quirk] = frozenset(["only streams"] if streams else [])
        self._warned = False

    def attempt(
        self, request: Request, deadline: Deadline, on_text: Listener | None
    ) -> AIMessage | Fault:
        deadline.check()
        if deadline.left() <= 0:
            raise ModelFailure("deadline", f"The task's time ran out before {self.name} replied.")
        progress, quirks = _Progress(on_text), self._quirks
        future = spawn(self._reply, request, quirks, progress)
        try:
            while not deadline.within(self._timeout - progress.silence()).wait(future):
                if deadline.left() <= 0:
                    late = f"The task's time ran out while waiting for {self.name}."
                    raise ModelFailure("deadline", late)
                if progress.silence() >= self._timeout:
                    return Fault("passing", f"It timed out after {self._timeout:g} s of silence.")
        finally:
            progress.abandoned = True
        error = future.exception()
        if isinstance(error, Cancelled | KeyboardInterrupt):
            raise error
        if error is None:
            return future.result()
        fault = diagnose(error, self._secrets())
        if fault.quirk and fault.quirk not in quirks:
            self._quirks = self._quirks | {fault.quirk}
            return self.attempt(request, deadline, on_text)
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

    def _reply(
        self, request: Request, quirks: frozenset[Quirk], progress: "_Progress"
    ) -> AIMessage:
        if "no tool_choice" in quirks:  # the graph still holds the model to the choice
            tools = () if request.tool_choice == "none" else request.tools
            request = replace(request, tools=tools, tool_choice="auto")
        runnable, settings = self._bind(request)
        if limit := self._reply_limit(request.max_tokens):
            settings = {**settings, "max_tokens": limit}
        # `invoke` would stream too for these, and then complete cut-off arguments.
        if not (progress.on_text or "only streams" in quirks or watchers()):
            return runnable.invoke(request.messages, **settings)
        if "no stream_options" in quirks:
            settings = {**settings, "stream_usage": False}
        stream = runnable.stream(request.messages, {"tags": [UNWATCHED]}, **settings)
        seen_as = relay(progress.follow(stream, request.tools))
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


class _Progress:
    """What an attempt's thread and the one waiting for it know of each other."""

    message: AIMessage  # once a stream has been followed to its end

    def __init__(self, on_text: Listener | None) -> None:
        self.on_text = on_text
        self.abandoned = False
        self._heard = time.monotonic()

    def silence(self) -> float:
        return time.monotonic() - self._heard

    def follow(
        self, stream: Iterator[AIMessage], tools: Sequence[dict[str, Any]]
    ) -> Iterator[str | Reading]:
        """The text that may be shown, piece by piece, and then the reading of the whole."""
        functions = [tool.get("function", tool) for tool in tools]
        schemas = {each["name"]: each.get("parameters", {}) for each in functions}
        live, chunks = LiveText(schemas), []
        for chunk in stream:
            self._heard = time.monotonic()
            chunks.append(chunk)
            yield from self._pass_on(live.feed(chunk.text))
        if not chunks:
            raise BadEnvelope("The stream was empty")
        self.message = joined(chunks)
        reading = read_reply(self.message, schemas)
        if not reading.feedback:
            yield from self._pass_on(live.finish(reading.text))
        yield reading

    def _pass_on(self, text: str) -> Iterator[str]:
        if self.abandoned:
            raise Cancelled  # closes the stream, so that the model stops writing
        if text:
            if self.on_text:
                self.on_text(text)
            yield text
