"""The overview's figures as OpenTelemetry metrics."""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from checkrein.errors import missing_extra
from checkrein.state.budget import RESUMABLE
from checkrein.state.rollup import Change, watchers
from checkrein.state.tables import LATENCIES

if TYPE_CHECKING:
    from opentelemetry.metrics import Meter

_COUNTERS = {  # the unit and description of each
    "tasks": ("{task}", "Tasks that have stopped for the first time"),
    "stops": ("{stop}", "Stops of tasks"),
    "failures": ("{stop}", "Stops that are failures, by their likely layer"),
    "asks": ("{task}", "Tasks in which a person was asked to decide"),
    "violations": ("{task}", "Tasks with a leak or a reported violation"),
    "cost": ("{USD}", "What tasks have cost up to their latest stop"),
}

log = logging.getLogger("checkrein.trace")


def emit_metrics(meter_provider: Any = None) -> Callable[[], None]:
    """Make this process count its tasks in OpenTelemetry metrics. It needs the `otel` extra.

    A second call replaces the first.

    The counters are `checkrein.tasks`, `.stops`, `.failures`, `.asks`, `.violations` and `.cost`,
    and the histogram is `checkrein.task.duration`. Each has the release and the tenant as
    attributes. A task that stops twice counts under both stops.

    Args:
        meter_provider: By default, the global one.

    Returns:
        A function that stops the metrics.
    """
    try:
        from opentelemetry.metrics import get_meter
    except ImportError:
        raise missing_extra("otel", "Emitting OpenTelemetry metrics") from None
    metrics = _Metrics(get_meter("checkrein", meter_provider=meter_provider))
    watchers[:] = [metrics]
    return metrics.close


class _Metrics:
    """A counter cannot take anything back, so a task that stops twice counts under both stops."""

    def __init__(self, meter: "Meter") -> None:
        self._counters = {
            name: meter.create_counter(f"checkrein.{name}", *about)
            for name, about in _COUNTERS.items()
        }
        self._duration = meter.create_histogram(
            "checkrein.task.duration",
            "s",
            "The active time of tasks that are over",
            explicit_bucket_boundaries_advisory=LATENCIES,
        )

    def close(self) -> None:
        with suppress(ValueError):
            watchers.remove(self)

    def __call__(self, change: Change) -> None:
        try:
            self._count(change)
        except Exception:
            log.exception("A metric could not be recorded; the task goes on.")

    def _count(self, change: Change) -> None:
        whose = {"checkrein.release": change.release}
        if (tenant := json.loads(change.tenant)) is not None:
            whose["checkrein.tenant"] = str(tenant)
        difference, now = change.difference, change.after
        for name in ("tasks", "asks", "violations", "cost"):
            if (amount := difference.get(name, 0)) > 0:
                self._counters[name].add(amount, whose)
        if not change.is_stop or not now.stop:
            return
        stopped = whose | {"checkrein.stop": now.stop}
        self._counters["stops"].add(1, stopped)
        if now.layer:
            self._counters["failures"].add(1, whose | {"checkrein.layer": now.layer})
        if now.stop not in RESUMABLE:
            self._duration.record(now.seconds, stopped)
