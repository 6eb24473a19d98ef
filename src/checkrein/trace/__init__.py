"""Traces: what happened in a task, and how to export it."""

from checkrein.trace.records import Record, Trace
from checkrein.trace.spans import emit_spans

__all__ = ["Record", "Trace", "emit_spans"]
