"""Records as OpenTelemetry spans, in the conventions for generative AI."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from checkrein.errors import missing_extra
from checkrein.models.reading.endings import FINISH_KEYS
from checkrein.runtime import activity
from checkrein.runtime.activity import Activity
from checkrein.trace.export import json_text
from checkrein.trace.records import Record, observers

MAX_OPEN = 10_000  # an interrupted run never ends its span, so past this the oldest is ended
_AGENT = "checkrein"
_PLANNED = (
    *("answered", "awaiting_approval", "awaiting_result", "handoff", "refused"),
    *("halted", "cancelled", "spend_cap", "superseded"),
)
_SAMPLING = ("temperature", "top_p", "top_k", "seed", "max_tokens")
_OPERATIONS = {"model": "chat", "call": "execute_tool"}
_FINISH = (*FINISH_KEYS, "normalized_finish_reason")
# The conventions' name for a provider, by a word in the name of its LangChain integration.
_PROVIDERS = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "vertex": "gcp.vertex_ai",
    "google": "gcp.gemini",
    "mistral": "mistral_ai",
    "xai": "x_ai",
    **{name: name for name in ("anthropic", "cohere", "deepseek", "groq", "ollama", "openai")},
}


def emit_spans(tracer_provider: Any = None, *, content: bool = False) -> Callable[[], None]:
    """Make every run in this process emit OpenTelemetry spans. It needs the `otel` extra.

    A second call replaces the first.

    Args:
        tracer_provider: By default, the global one.
        content: Include the redacted requests, replies, arguments and results.

    Returns:
        A function that stops the spans.
    """
    try:
        from opentelemetry import trace
    except ImportError:
        raise missing_extra("otel", "Emitting OpenTelemetry spans") from None
    for earlier in [each for each in observers if isinstance(each, _Spans)]:
        earlier.close()
    spans = _Spans(trace, trace.get_tracer("checkrein", tracer_provider=tracer_provider), content)
    observers.append(spans)
    activity.surrounders.append(spans.surround)
    return spans.close


class _Spans:
    """One `invoke_agent` span from each start or resume to its stop, with the work under it."""

    def __init__(self, api: Any, tracer: Any, content: bool) -> None:
        self._api, self._tracer, self._content = api, tracer, content
        self._open: dict[str, _Root] = {}
        self._lock = threading.Lock()

    def close(self) -> None:
        with self._lock:
            if self in observers:
                observers.remove(self)
                activity.surrounders.remove(self.surround)
            while self._open:
                self._open.popitem()[1].abandon()

    @contextmanager
    def surround(self, work: Activity) -> Iterator[None]:
        """Make a span current while the work runs. The work's record fills the span in later."""
        if (root := self._open.get(work.task)) is None:  # as in a replay
            yield
            return
        span = work.facts["span"] = self._start(root, work.kind, work.tool)
        try:
            with self._api.use_span(span, record_exception=False, set_status_on_exception=False):
                yield
        finally:
            if work.facts.pop("span", None):  # it was cut off, and has no record
                span.set_attribute("checkrein.stop", "unfinished")
                span.end()

    def __call__(self, record: Record) -> None:
        is_apart = (
            record.kind in ("settle", "approval", "stop") and record.task_id not in self._open
        )
        if is_apart:  # a person's act, outside any run
            return
        root, data = self._root(record), record.data
        work = activity.current.get()
        live = (
            work.facts if work and (work.task, work.kind) == (record.task_id, record.kind) else {}
        )
        if record.kind == "model":
            facts = self._turn(root, data) | _set(_exchange(live))
            self._child(root, record, facts, data.get("failure"), live.pop("span", None))
        elif record.kind == "call":
            error = None if data["error"] == "pending" else data["error"]
            self._child(root, record, self._call(data), error, live.pop("span", None))
            if data.get("detached"):  # no run is open around it, and so no stop follows
                with self._lock:
                    self._open.pop(record.task_id, None)
                self._end(root.span, record.at, None)
        elif record.kind in ("approval", "feedback"):
            facts = {f"checkrein.{key}": data.get(key) for key in ("action", "decision")}
            root.span.add_event(f"checkrein.{record.kind}", _set(facts), _nanoseconds(record.at))
        elif record.kind == "stop":
            usage = {f"checkrein.usage.{name}": value for name, value in data["usage"].items()}
            answer = self._messages("output", "assistant", data.get("answer"))
            root.span.set_attributes({"checkrein.stop": data["stop"], **usage, **answer})
            with self._lock:
                self._open.pop(record.task_id, None)
            self._end(root.span, record.at, None if data["stop"] in _PLANNED else data["stop"])

    def _root(self, record: Record) -> "_Root":
        with self._lock:
            if record.kind == "resume" and record.task_id in self._open:
                self._open.pop(record.task_id).abandon()
            if record.task_id not in self._open:
                if len(self._open) >= MAX_OPEN:
                    self._open.pop(next(iter(self._open))).abandon()
                self._open[record.task_id] = self._begin(record)
            root = self._open[record.task_id]
            root.last = record.at
            return root

    def _begin(self, record: Record) -> "_Root":
        data = record.data
        model, agent = data.get("pinned", {}).get("model", {}), data.get("agent", _AGENT)
        shared = {
            "gen_ai.provider.name": _provider(model.get("provider")),
            "gen_ai.request.model": model.get("name"),
            "gen_ai.conversation.id": data.get("thread_id"),
        }
        attributes = {
            **shared,
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": agent,
            "checkrein.task.id": record.task_id,
            "checkrein.prompt.hash": data.get("pinned", {}).get("prompt"),
            "checkrein.direct": data.get("direct"),
            **self._messages("input", "user", data.get("request")),
        }
        began = record.at - data.get("seconds", 0)
        span = self._tracer.start_span(
            f"invoke_agent {agent}", attributes=_set(attributes), start_time=_nanoseconds(began)
        )
        sampling = {f"gen_ai.request.{name}": model.get(name) for name in _SAMPLING}
        return _Root(span, shared | sampling)

    def _turn(self, root: "_Root", data: dict[str, Any]) -> dict[str, Any]:
        return {
            **root.request,
            "gen_ai.response.model": data.get("model"),
            "gen_ai.usage.input_tokens": data.get("input_tokens"),
            "gen_ai.usage.output_tokens": data.get("output_tokens"),
            "gen_ai.usage.cache_read.input_tokens": data.get("cached_tokens") or None,
            "gen_ai.usage.reasoning.output_tokens": data.get("reasoning_tokens") or None,
            "checkrein.purpose": data["purpose"],
            "checkrein.retries": len(data.get("retries", ())),
            **self._messages("output", "assistant", data.get("text"), data.get("calls", ())),
        }

    def _call(self, data: dict[str, Any]) -> dict[str, Any]:
        said = {
            "gen_ai.tool.call.arguments": json_text(data["args"]),
            "gen_ai.tool.call.result": data["result"],
        }
        return {
            "gen_ai.tool.name": data["tool"],
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": data["id"],
            "checkrein.tool.version": data["version"],
            "checkrein.waiting": data["error"] == "pending" or None,
            **{
                f"checkrein.{name}": data[name] for name in ("source", "action", "attempts", "size")
            },
            **{f"checkrein.gate.{gate}": verdict for gate, verdict in data["gates"].items()},
            **(said if self._content else {}),
        }

    def _messages(self, way: str, role: str, text: str | None, calls: Any = ()) -> dict[str, str]:
        if not self._content or not (text or calls):
            return {}
        parts = [{"type": "text", "content": text}] if text else []
        parts += [{"type": "tool_call", "name": c["tool"], "arguments": c["args"]} for c in calls]
        ending = {"finish_reason": "tool_call" if calls else "stop"} if way == "output" else {}
        return {f"gen_ai.{way}.messages": json_text([{"role": role, "parts": parts, **ending}])}

    def _start(self, root: "_Root", kind: str, subject: str, at: float | None = None) -> Any:
        kinds = self._api.SpanKind
        return self._tracer.start_span(
            _name(kind, subject),
            context=self._api.set_span_in_context(root.span),
            kind=kinds.CLIENT if kind == "model" else kinds.INTERNAL,
            attributes={"gen_ai.operation.name": _OPERATIONS[kind]},
            start_time=at and _nanoseconds(at),
        )

    def _child(
        self, root: "_Root", record: Record, facts: dict[str, Any], error: Any, span: Any
    ) -> None:
        subject = facts.get("gen_ai.tool.name") or facts.get("gen_ai.request.model") or ""
        span = span or self._start(root, record.kind, subject, record.at - record.data["seconds"])
        span.update_name(_name(record.kind, subject))
        span.set_attributes(_set({**facts, "checkrein.step": record.step}))
        self._end(span, record.at, error)

    def _end(self, span: Any, at: float, error: str | None) -> None:
        if error:
            span.set_attribute("error.type", error)
            span.set_status(self._api.StatusCode.ERROR, error)
        span.end(_nanoseconds(at))


class _Root:
    def __init__(self, span: Any, request: dict[str, Any]) -> None:
        self.span = span
        self.request = request  # attributes that each of its model turns has
        self.last = 0.0

    def abandon(self) -> None:
        self.span.set_attribute("checkrein.stop", "unfinished")
        self.span.end(_nanoseconds(self.last))


def _exchange(live: dict[str, Any]) -> dict[str, Any]:
    """Attributes of the step's last request to a model, which may have been a fallback."""
    said, url = live.get("metadata", {}), urlsplit(live.get("url") or "")
    return {
        "gen_ai.provider.name": _provider(live.get("provider")),
        "gen_ai.request.model": live.get("name"),
        "gen_ai.response.model": said.get("model_name"),
        "gen_ai.response.id": live.get("id"),
        "gen_ai.response.finish_reasons": next(([said[k]] for k in _FINISH if said.get(k)), None),
        "server.address": url.hostname,
        "server.port": url.port or {"https": 443, "http": 80}.get(url.scheme),
    }


def _provider(integration: str | None) -> str | None:
    known = (name for word, name in _PROVIDERS.items() if word in (integration or "").lower())
    return next(known, integration)


def _name(kind: str, subject: str) -> str:
    return f"{_OPERATIONS[kind]} {subject[:64]}".strip()


def _set(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)
