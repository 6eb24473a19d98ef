"""The overview's figures as OpenTelemetry metrics."""

from langchain_core.messages import AIMessage
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from pytest import approx
from support.traffic import PRICES, shop

from checkrein import Agent, Principal
from checkrein.testing import ScriptedModel
from checkrein.trace import emit_metrics


def points(reader):
    [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
    return {
        (metric.name.removeprefix("checkrein."), *point.attributes.values()): (
            point.value if hasattr(point, "value") else point.count
        )
        for metric in scope.metrics
        for point in metric.data.data_points
    }


def test_each_figure_is_counted_by_release_and_tenant_until_the_metrics_are_stopped():
    reader, ann = InMemoryMetricReader(), Principal("ann", "north")
    provider = MeterProvider([reader])
    emit_metrics(provider)
    stop = emit_metrics(provider)
    tokens = {"input_tokens": 1000, "output_tokens": 0, "total_tokens": 1000}
    model = ScriptedModel([AIMessage("Hi.", usage_metadata=tokens)])
    with shop(":memory:", release="v2") as agent:
        try:
            asked = agent.run("pay", thread_id="t", principal=ann)
            agent.resume("t", approve=[asked.pending[0].id], principal=ann)
            agent.run("garble", principal=ann)
            agent.storage.report_violation(asked.task_id)
            Agent(model, prices=PRICES, release="v3").run("Hello.")
        finally:
            stop()
        agent.run("hello", principal=ann)
    assert points(reader) == {
        ("tasks", "v2", "north"): 2,
        ("asks", "v2", "north"): 1,
        ("violations", "v2", "north"): 1,
        ("stops", "v2", "north", "awaiting_approval"): 1,
        ("stops", "v2", "north", "answered"): 1,
        ("stops", "v2", "north", "max_steps"): 1,
        ("failures", "v2", "north", "arguments"): 1,
        ("task.duration", "v2", "north", "answered"): 1,
        ("task.duration", "v2", "north", "max_steps"): 1,
        ("tasks", "v3"): 1,
        ("stops", "v3", "answered"): 1,
        ("task.duration", "v3", "answered"): 1,
        ("cost", "v3"): approx(0.002),
    }
