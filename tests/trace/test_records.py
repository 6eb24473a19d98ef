"""What a trace holds, and that no way out of it leaks."""

import json
import logging
import re
import stat
from datetime import timedelta

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from support.agents import lookup_tool, scripted
from support.endpoint import Endpoint
from support.traced import HOSTILE, echoing, ticket

from checkrein import Agent, Principal, ToolError, tool
from checkrein.testing import call
from checkrein.trace import emit_spans, records

SECRETS = [
    "sk-abcdefghijklmnopqrstuvwx123456",
    "hunter2secret",
    "zhang.san@corp.cn",
    "13912345678",
    "4111111111111111",
    "11010519491231002X",
    "VIP-7788",
]
LEAKY = "密钥{}库postgres://app:{}@db/x邮箱{}电话{}卡号{}身份证{}会员{}。".format(*SECRETS)


def test_a_trace_holds_each_turn_call_approval_and_stop_in_order():
    _, result = ticket()
    trace = result.trace
    assert [record.kind for record in trace] == [
        *("start", "model", "call", "call", "call", "call"),
        *("model", "stop", "resume", "approval", "call", "model", "stop"),
    ]
    calls = {record.data["source"]: record.data for record in trace.of("call")}
    assert (calls["S3"]["attempts"], calls["S3"]["version"], calls["S3"]["error"]) == (2, "1", None)
    assert calls["S4"]["gates"]["authorise"] == calls["S4"]["error"] == "forbidden"
    assert calls["S5"]["gates"]["approve"] == "approve" and calls["S5"]["usage"]["attempts"] == 5
    assert trace.of("approval")[0].data["approver"] == "王经理"
    assert len(trace.task_id) == 32


def test_a_trace_pins_the_model_its_sampling_the_prompt_and_the_contracts():
    def pinned(**options):
        with Endpoint("Hello.") as server:
            agent = Agent(server.model(temperature=0.2, seed=7), **options)
            return agent.run("Hi.").trace.of("start")[0].data["pinned"]

    one = pinned(tools=[lookup_tool()])
    two = pinned(tools=[lookup_tool(version="2")], instructions="Be brief.")
    assert one["model"] == {
        "name": "test-model",
        "provider": "openai",
        "temperature": 0.2,
        "seed": 7,
    }
    assert one["prompt"] != two["prompt"] and one["tools"]["lookup"] != two["tools"]["lookup"]


def test_json_lines_give_back_every_record_one_to_a_line():
    _, result = echoing([HOSTILE, "甲\u2028乙\x85丙\n"])
    text = result.trace.to_jsonl()
    lines = [json.loads(line) for line in text.splitlines()]
    assert lines == [{"format": 1, **vars(record)} for record in result.trace]
    assert "甲" in text and text.replace("\n", "").isprintable()


def test_a_failing_observer_does_not_fail_the_task(monkeypatch, caplog):
    monkeypatch.setattr(records, "observers", [lambda record: 1 / 0])
    assert echoing(["a"])[1].stop == "answered"
    assert "observer failed" in caplog.text


def leaky_run(**options):
    """Secrets in every place where a user, a model, a tool or an operator can put words."""

    @tool(effect="read", outside=False, sensitive=["salary", "text"])
    def person(note: str, salary: int) -> dict:
        """Fetch one person's record from the payroll."""
        return {"note": LEAKY, "salary": 64321, "rows": [LEAKY] * 300}

    @tool(effect="read", outside=False)
    def broken(how: str) -> str:
        """Ask a service that fails in one way or another."""
        raise ToolError("not_found", LEAKY) if how == "politely" else RuntimeError(LEAKY)

    @tool(effect="write")
    def send(body: str) -> str:
        """Send a notice to the customer."""
        raise ConnectionResetError(body)

    script = [
        [call("person", note=LEAKY, salary=58765), call(SECRETS[2]), call("person", salary=LEAKY)],
        [call("broken", how="politely"), call("broken", how="rudely")],
        ValueError(LEAKY),
        [call("send", body=LEAKY), call("send", body=f"58765 {LEAKY}")],
        f"工资从58765涨到64,321。{LEAKY}",
    ]
    agent, _ = scripted(
        script,
        *(person, broken, send),
        writes="ask",
        instructions=LEAKY,
        principal=Principal(SECRETS[2]),
        redact=lambda text: text.replace("VIP-7788", "VIP-****"),
        **options,
    )
    agent.run(LEAKY, thread_id="t")
    one, two = agent.resume("t").pending
    edit = {one.id: {"body": f"{LEAKY}!"}}
    agent.resume("t", edit=edit, reject={two.id: LEAKY}, approver="ann")
    agent.storage.settle(one.id, done=True, result=LEAKY, by="ann")
    return agent, agent.resume("t")


def test_nothing_that_is_logged_exported_or_shown_holds_a_secret(caplog):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    stop = emit_spans(provider, content=True)
    with caplog.at_level(logging.DEBUG, "checkrein"):
        _, result = leaky_run()
    stop()
    assert result.stop == "answered" and LEAKY in result.answer
    spans = exporter.get_finished_spans()
    ways_out = {
        "log": caplog.text + str([getattr(entry, "record", "") for entry in caplog.records]),
        "lines": result.trace.to_jsonl(),
        "page": result.trace.to_html(),
        "notebook": result._repr_html_(),
        "timeline": result.trace.to_text(full=True),
        "spans": str([(span.name, dict(span.attributes), span.to_json()) for span in spans]),
    }
    for way, text in ways_out.items():
        text = text.replace("\\", "")
        assert not [s for s in (*SECRETS, "64,321") if s in text], way
        assert not re.search(r"(?<![\w.])(58765|64321)(?!\w)|从58765", text), way
        assert "工资从[redacted:field]" in text and "VIP-****" in text, way


@pytest.mark.parametrize("erase", ["delete", "prune"])
def test_storage_files_are_private_and_keep_nothing_of_an_erased_thread(tmp_path, erase):
    def stored():
        return b"".join(path.read_bytes() for path in tmp_path.iterdir())

    agent, _ = leaky_run(storage=tmp_path / "runs.db")
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o600}
    assert SECRETS[0].encode() in stored()
    if erase == "delete":
        agent.storage.delete("t")
    else:
        assert agent.storage.prune(timedelta(0)) == ["t"]
    assert not [secret for secret in SECRETS if secret.encode() in stored()]
