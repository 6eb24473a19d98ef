"""One attempt to get a reply from one model. It remembers what the server has refused."""

import asyncio
import os
import warnings
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from langchain_core.globals import get_llm_cache
from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import AIMessage
from langchain_core.runnables import Runnable

from checkrein.errors import CheckreinError
from checkrein.models.attachments import forms, of_task, unreadable
from checkrein.models.call_ids import with_expected_ids
from checkrein.models.dialects import alias, as_tool
from checkrein.models.faults import BadEnvelope, Fault, diagnose
from checkrein.models.limits import Ceiling
from checkrein.models.names import describe_model, resolve_model, wrapped
from checkrein.models.profiles import Quirk, Quirks
from checkrein.models.progress import ResponseProgress, current, from_thread, offloaded
from checkrein.models.providers import Hosted, provider_of
from checkrein.models.reading.endings import ending_of
from checkrein.models.reading.reply import REJECTED
from checkrein.models.reading.stored import ORIGIN
from checkrein.models.relay import Relay
from checkrein.models.request import USUAL_REPLY_LIMIT, Listener, ModelFailure, Request
from checkrein.models.turns import Prefix, ReplyOrigin, for_a_server, outgoing
from checkrein.runtime import activity
from checkrein.runtime.callbacks import listeners
from checkrein.runtime.concurrency import Started, on_thread, wait_done
from checkrein.runtime.definitions import conservative
from checkrein.runtime.timing import Deadline

Bound = Runnable[LanguageModelInput, AIMessage]

_MOST_LOWERINGS = 8  # of the reply's limit, for one request


class Client:
    """Makes single attempts to get a reply from one model, and remembers the server's quirks."""

    def __init__(self, spec: str | BaseChatModel, timeout: float) -> None:
        self.model = resolve_model(spec)
        self.described = describe_model(self.model)
        self.name = self.described["name"]
        self.provider = provider_of(inner := wrapped(self.model))(inner, timeout)
        self._as_text = inner is not self.model  # its tools are written into the prompt
        self.native = self.provider.hosted and not self._as_text  # a server is sent the tools
        self.reads = [] if self._as_text else self.provider.reads()
        self._spec, self._timeout, self._home = spec, timeout, os.getpid()
        self._quirks: Quirks = frozenset(self.provider.quirks())
        self._ceiling = Ceiling()
        self._connected: dict[int, BaseChatModel] = {}  # by process
        self._offers: dict[tuple[Any, ...], tuple[list[Any], object]] = {}
        self._warned = False

    def connect(self) -> BaseChatModel:
        """Return the model object that this process uses. The first call may block."""
        if (process := os.getpid()) not in self._connected:
            inherited = process != self._home and type(self.provider) is Hosted
            model = wrapped(resolve_model(self._spec)) if inherited else self.provider.connected()
            self._connected[process] = model
        return self._connected[process]

    async def attempt(
        self, request: Request, deadline: Deadline, on_text: Listener | None
    ) -> AIMessage | Fault:
        """Try once to get a reply.

        If the provider refuses an attachment, the request is sent again with fewer of them.
        Otherwise one bad file would break every later request of the thread.
        """
        if why := unreadable(self.name, self.reads, own := of_task(request)):
            return Fault("permanent", why)
        if lost := [each for each in own if each.id not in request.attachments]:
            return Fault("permanent", f"This thread does not hold {lost[0]}. Send its data.")
        for form in forms(request, self.reads):
            outcome = await self._adapted(form, deadline, on_text)
            if isinstance(outcome, Fault) and outcome.kind == "bad_call":
                return AIMessage(outcome.generated, additional_kwargs={REJECTED: outcome.message})
            if not (isinstance(outcome, Fault) and outcome.of_content):
                return outcome
            fault = outcome
        if any(each.kind != "text" for each in own):
            advice = " If it cannot read an attachment, send the task again without that."
            return replace(fault, message=fault.message + advice)
        return fault

    async def _adapted(
        self, request: Request, deadline: Deadline, on_text: Listener | None
    ) -> AIMessage | Fault:
        """If the server refuses a detail, change it and send again. Remember what works."""
        quirks, ceiling, lowerings = self._quirks, self._ceiling, 0
        prompt, wanted = request.estimated_tokens, self._limit(request)
        while True:
            limit = wanted and int(min(wanted, ceiling.room(prompt)))
            limited = replace(request, max_tokens=limit)
            outcome = await self._once(limited, quirks, deadline, on_text)
            if not isinstance(outcome, Fault):
                break
            untried = [q for q in outcome.quirks if q not in quirks and self._helps(q, request)]
            overflow = outcome.kind in ("overflow", "oversized")
            if untried:
                quirks |= {untried[0]}
            elif limit and (lower := ceiling.lowered(outcome.said, limit, prompt, overflow)):
                if (lowerings := lowerings + 1) > _MOST_LOWERINGS:
                    return outcome
                ceiling = lower
            else:
                return outcome
        self._quirks |= quirks - {"no turns"}  # that quirk belongs to one thread
        if lowerings:
            self._ceiling = ceiling.lasting()
        return outcome

    def _helps(self, quirk: Quirk, request: Request) -> bool:
        if quirk == "no responses":
            origin = partial(self.provider.origin, request.tools)
            return origin(self._quirks) != origin(self._quirks | {quirk})
        return {
            "no forced choice": request.tool_choice not in ("auto", "none"),
            "no choice of none": request.tool_choice == "none",
            "no turns": any(message.type == "ai" for message in request.messages),
        }.get(quirk, True)

    async def _once(
        self, request: Request, quirks: Quirks, deadline: Deadline, on_text: Listener | None
    ) -> AIMessage | Fault:
        if deadline.left() <= 0:
            raise ModelFailure("deadline", f"The task's time ran out before {self.name} replied.")
        progress = ResponseProgress(on_text, quirks)
        work = Started(self._reply(request, quirks, progress), asyncio.get_running_loop())
        try:
            while (patience := self._timeout - progress.silence()) > 0:
                if await wait_done(work.future, min(patience, deadline.left())):
                    break
                if deadline.left() <= 0:
                    late = f"The task's time ran out while waiting for {self.name}."
                    raise ModelFailure("deadline", late)
            else:
                return Fault("transient", f"It timed out after {self._timeout:g} s of silence.")
        finally:
            progress.on_text = None
            work.cancel()
            # Not sooner: the cancel would cut into the closing that this begins, and leak a socket.
            work.future.add_done_callback(lambda _: progress.leave())
        error = work.future.exception()
        if error is None or isinstance(error, KeyboardInterrupt):
            return work.future.result()
        settings = {"key": self.provider.key, "address": self.provider.address}
        return diagnose(error, self._secrets(), settings, progress.began)

    async def _reply(
        self, request: Request, quirks: Quirks, progress: ResponseProgress
    ) -> AIMessage:
        current.set(progress)
        provider = self.provider
        model = self._connected.get(os.getpid()) or await on_thread(self.connect)
        origin = provider.origin(request.tools if self.native else (), quirks)
        model, keywords = provider.prepared(model, origin, request.max_tokens, quirks)
        bound, tools = self._with_tools(model, request, origin, quirks)
        prefix = Prefix(tools) if provider.binds_thinking else None
        messages = list(map(for_a_server, request.messages)) if self.native else request.messages
        own = None if "no turns" in quirks or self._as_text else origin
        messages = outgoing(messages, own, prefix)
        if self.native:
            messages = with_expected_ids(messages, quirks)
        progress.exchange = provider.exchange(origin)
        messages = progress.exchange.sending(messages, keywords)
        if turn := activity.current.get():
            turn.facts |= {"name": self.name, "provider": provider.name, "url": provider.endpoint}
        async with progress.closing:
            relay = (
                Relay(manager, request.internal or request.held)
                if (manager := listeners())
                else None
            )
            if relay:
                progress.closing.push_async_exit(relay.close)
            reply = await self._send(bound, messages, keywords, request, origin, relay)
            if provider.says_why_it_ended and not ending_of(reply):
                raise BadEnvelope("The response ended before the reply did")
            if turn:
                turn.facts["id"] = provider.response_id(reply, progress.opening)
                turn.facts["metadata"] = reply.response_metadata
            if relay:
                size = len(str(reply.content))
                reading = progress.reading or await offloaded(size, request.read, reply)
                reply = await relay.end(reply, reading)
        if own and (isinstance(reply.content, list) or reply.additional_kwargs):
            made = asdict(origin) | ({"prefix": str(prefix)} if prefix else {})
            reply.response_metadata = reply.response_metadata | {ORIGIN: made}
        return reply

    async def _send(
        self,
        bound: Bound,
        messages: LanguageModelInput,
        keywords: dict[str, Any],
        request: Request,
        origin: ReplyOrigin,
        relay: Relay | None,
    ) -> AIMessage:
        provider, progress = self.provider, current.get()
        config, quirks = relay.config if relay else None, progress.quirks
        shown = bool(progress.on_text or (relay and relay.wants_stream))
        # With "only streams", `invoke` would stream by itself and complete cut-off arguments.
        if not (shown or "only streams" in quirks or self._streams_underneath(origin, quirks)):
            if provider.blocking:
                reply = await on_thread(partial(bound.invoke, messages, config, **keywords))
            else:
                reply = await bound.ainvoke(messages, config, **keywords)
            return progress.completed(reply, request)
        start = bound.stream if provider.blocking else bound.astream
        stream: Any = start(messages, config, **keywords)
        stream = from_thread(stream) if provider.blocking else stream
        pieces = progress.follow(stream, request, shown or bool(relay))
        if relay:
            await relay.show(pieces)
        async for _ in pieces:
            pass
        return progress.message

    def _streams_underneath(self, origin: ReplyOrigin, quirks: Quirks) -> bool:
        """Whether to stream with no listener, so that the timeout measures only silence.

        Chat Completions does not need this, because `Wire` always streams.
        """
        cache = self.provider.model.cache
        cached = get_llm_cache() is not None if cache is None else cache is not False
        return self.provider.may_stream and origin.format != "chat" and not cached

    def _with_tools(
        self, model: BaseChatModel, request: Request, origin: ReplyOrigin, quirks: Quirks
    ) -> tuple[Bound, list[Any]]:
        """Bind the tools. If `tool_choice` cannot be sent, the graph still enforces it."""
        if "no stream" in quirks:
            model = model.model_copy(update={"disable_streaming": True})
        if self._as_text:
            model = self.model.model_copy(update={"model": model})
        choice: Any = {"required": "any"}.get(request.tool_choice, request.tool_choice)
        if choice == "none":
            choice = self.native and "no choice of none" not in quirks and self.provider.no_calls
        elif "no forced choice" in quirks:
            choice = "auto"
        elif self.native:
            choice = alias(choice)
        own = [] if request.internal else self.provider.own_tools
        if not choice or not (tools := [*self._offer(request, origin, quirks), *own]):
            return model, []
        try:
            return model.bind_tools(tools, **self.provider.choosing(choice)), tools
        except NotImplementedError:
            raise CheckreinError(
                "It has no tool calling. Wrap it in checkrein.models.protocol.TextProtocol"
            ) from None

    def _offer(self, request: Request, origin: ReplyOrigin, quirks: Quirks) -> list[Any]:
        key = (origin, quirks, *map(id, request.tools))
        if key not in self._offers:
            if len(self._offers) >= 256:
                self._offers.clear()
            functions = request.functions
            if self.native:
                sent = self.provider.functions(list(map(_aliased, functions)), origin, quirks)
            else:
                sent = list(map(as_tool, map(conservative, functions)))
            self._offers[key] = sent, tuple(request.tools)  # kept, so their ids are not reused
        return self._offers[key][0]

    def _limit(self, request: Request) -> int | None:
        """The limit to send for the reply. It is None if the model's own limit is enough."""
        model, field, wanted = self.provider.model, self.provider.limit_field, request.max_tokens
        if wanted is None or field not in type(model).model_fields:
            return None
        own = self.reply_limit
        return None if own and wanted >= own else max(1, min(wanted, own or USUAL_REPLY_LIMIT))

    @property
    def reply_limit(self) -> int | None:
        """The model's own limit on the tokens of a reply, if that is known."""
        given = getattr(self.provider.model, self.provider.limit_field, None)
        return max(given or 0, 0) or self.provider.profile.get("max_output_tokens")

    def _secrets(self) -> list[str]:
        values = vars(self.provider.model).values()
        keys = [each.get_secret_value() for each in values if hasattr(each, "get_secret_value")]
        return [key for key in keys if len(key) >= 6]

    def notice_truncation(self, request: Request, reply: AIMessage) -> None:
        """Warn once if the server seems to have silently dropped part of a long prompt."""
        read = reply.usage_metadata["input_tokens"] if reply.usage_metadata else 0
        sent = request.estimated_tokens
        known = not request.attachments  # their tokens are only a rough guess
        if known and not self._warned and 0 < read < sent / 2 and sent - read > 1000:
            self._warned = True
            warnings.warn(
                f"{self.name} read {read} prompt tokens of about {sent} sent, so the server may "
                "have truncated the prompt. Raise its context length (for Ollama, "
                "OLLAMA_CONTEXT_LENGTH) or set a smaller window=.",
                stacklevel=2,
            )


def _aliased(function: dict[str, Any]) -> dict[str, Any]:
    if alias(name := function["name"]) == name:
        return function
    return function | {"name": alias(name), "description": f"{name}: {function['description']}"}
