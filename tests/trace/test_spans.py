import asyncio
import json
import sys

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.trace import SpanKind, StatusCode
from support.agents import lookup_tool, scripted
from support.endpoint import Endpoint, calls
from support.traced import ticket

from checkrein import Agent, CheckreinError, SpendCap, tool
from checkrein.evals import replay
from checkrein.testing import call
from checkrein.tools.builtin import ask_user
from checkrein.trace import emit_spans


@pytest.fixture
def provider():
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    provider.spans = exporter.get_finished_spans
    emit_spans(provider)
    yield provider
    emit_spans(provider)()


def test_a_run_is_a_span_under_the_callers_with_its_turns_and_calls(provider):
    with Endpoint(calls(("lookup", {"key": "私事"})), "Done.") as server:
        agent = Agent(server.model(temperature=0.2), [lookup_tool()])
        with provider.get_tracer("shop").start_as_current_span("request"):
            result = agent.run("Go.", thread_id="t")
    first, tool, second, run, request = provider.spans()
    assert [span.name for span in (first, tool, run)] == [
        "chat test-model",
        "execute_tool lookup",
        "invoke_agent checkrein",
    ]
    assert run.parent.span_id == request.context.span_id
    for child in (first, tool, second):
        assert child.parent.span_id == run.context.span_id
        assert run.start_time <= child.start_time <= child.end_time <= run.end_time
    assert first.kind == SpanKind.CLIENT and first.attributes["gen_ai.provider.name"] == "openai"
    assert first.attributes["gen_ai.request.temperature"] == 0.2
    tokens = sum(span.attributes["gen_ai.usage.input_tokens"] for span in (first, second))
    assert tokens == result.usage.input_tokens
    assert run.attributes["gen_ai.conversation.id"] == "t"
    assert run.attributes["checkrein.stop"] == "answered"
    assert "私事" not in str([dict(span.attributes) for span in provider.spans()])


def test_content_is_opt_in_and_every_name_is_in_the_conventions(provider):
    emit_spans(provider, content=True)
    agent, _ = ticket()
    assert replay(agent, "t")
    spans = provider.spans()
    used = {name for span in spans for name in span.attributes if name.startswith("gen_ai.")}
    assert used <= {v for v in vars(gen_ai_attributes).values() if isinstance(v, str)}
    paused, resumed = [span for span in spans if span.name.startswith("invoke_agent")]
    [message] = json.loads(paused.attributes["gen_ai.input.messages"])
    assert "处理工单" in message["parts"][0]["content"]
    assert paused.status.status_code == StatusCode.UNSET
    assert resumed.attributes["checkrein.task.id"] == paused.attributes["checkrein.task.id"]
    assert resumed.events[0].attributes["checkrein.decision"] == "approve"
    failed = [span for span in spans if span.status.status_code == StatusCode.ERROR]
    assert [span.attributes["error.type"] for span in failed] == ["forbidden"]


def test_concurrent_runs_keep_their_spans_apart(provider):
    agent, _ = scripted(
        lambda m: call("lookup", key="a") if len(m) == 2 else "Done.", lookup_tool()
    )

    async def many():
        await asyncio.gather(*(agent.arun("Go.") for _ in range(5)))

    asyncio.run(many())
    traces = [span.context.trace_id for span in provider.spans()]
    assert [traces.count(each) for each in set(traces)] == [4] * 5


def test_an_interrupted_run_and_a_failed_one_end_their_spans(provider):
    def script(messages):
        raise errors.pop()

    errors = [ValueError("down"), KeyboardInterrupt()]
    agent, _ = scripted(script)
    with pytest.raises(KeyboardInterrupt):
        agent.run("Go.", thread_id="t")
    agent.resume("t")
    cut_off, interrupted, turn, failed = (span.attributes for span in provider.spans())
    assert cut_off["checkrein.stop"] == interrupted["checkrein.stop"] == "unfinished"
    assert (turn["error.type"], failed["error.type"]) == ("failed", "model_error")


@pytest.mark.parametrize("is_async", [False, True])
def test_a_tools_own_spans_nest_under_its_call(provider, is_async):
    def fetch(key: str) -> str:
        """Fetch the value that is stored under a key."""
        with provider.get_tracer("shop").start_as_current_span(key):
            return key

    async def afetch(key: str) -> str:
        """Fetch the value that is stored under a key."""
        return fetch(key)

    declared = tool(afetch if is_async else fetch, effect="read", outside=False, name="fetch")
    asked = [{**call("fetch", key=key), "id": key} for key in "ab"]
    scripted([asked, "Done."], declared)[0].run("Go.")
    spans = {span.context.span_id: span for span in provider.spans()}
    own = [span for span in spans.values() if span.name in ("a", "b")]
    parents = {s.name: spans[s.parent.span_id].attributes["gen_ai.tool.call.id"] for s in own}
    assert parents == {"a": "a", "b": "b"}


def test_a_sub_agents_spans_nest_under_its_call(provider):
    child, _ = scripted([call("lookup", key="a"), "Found."], lookup_tool())
    clerk = child.as_tool(name="clerk", description="Look things up for a customer.")
    scripted([call("clerk", task="Find a."), "Done."], clerk, name="desk")[0].run("Go.")
    names = {span.context.span_id: span.name for span in provider.spans()}
    parents = {s.name: names[s.parent.span_id] for s in provider.spans() if s.parent}
    assert parents["execute_tool lookup"] == "invoke_agent clerk"
    assert parents["invoke_agent clerk"] == "execute_tool clerk"
    assert parents["execute_tool clerk"] == "invoke_agent desk"


def test_a_turn_names_the_server_and_the_response_that_answered(provider):
    with Endpoint("Done.") as server:
        agent, _ = scripted([ValueError("down")], fallback_models=[server.model()])
        agent.run("Go.")
    turn = provider.spans()[0]
    facts = turn.attributes
    assert (turn.name, facts["gen_ai.provider.name"]) == ("chat test-model", "openai")
    assert facts["gen_ai.response.finish_reasons"] == ("stop",) and facts["gen_ai.response.id"]
    assert facts["server.address"] == "127.0.0.1" and facts["server.port"]


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    with pytest.raises(CheckreinError, match="'otel' extra"):
        emit_spans()


def test_waiting_and_a_spend_cap_are_no_errors(provider):
    agent, _ = scripted([], ask_user, caps=[SpendCap(tokens=0)])
    agent.call("ask_user", {"question": "Which?"})
    agent.run("Hi.")
    asked, direct, capped = (span.attributes for span in provider.spans())
    assert asked["checkrein.waiting"] and direct["checkrein.direct"]
    assert (direct["checkrein.stop"], capped["checkrein.stop"]) == ("awaiting_result", "spend_cap")
    assert all(span.status.status_code != StatusCode.ERROR for span in provider.spans())
