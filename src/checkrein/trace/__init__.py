"""Traces: what happened in a task, and how to export it."""

from checkrein.trace.metrics import emit_metrics
from checkrein.trace.records import ActionStory, Record, Trace
from checkrein.trace.spans import emit_spans

__all__ = ["ActionStory", "Record", "Trace", "emit_metrics", "emit_spans"]
