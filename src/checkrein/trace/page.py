"""Traces as HTML: a whole page, or a fragment whose style does not affect the page around it."""

import secrets
from collections.abc import Sequence
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from checkrein.redaction import printable
from checkrein.trace.records import PASSED, Trace
from checkrein.trace.view import Line, Story, as_text, cut, described, duration

MAX_CHARACTERS = 20_000  # of one value; the JSON Lines export has it whole
_MAX_LANES = 12


def page(traces: Sequence[Trace], *, standalone: bool) -> str:
    # A notebook may show one trace twice, and links must stay inside their own copy.
    prefix = "t" if standalone else f"t{secrets.token_hex(4)}-"
    stories = [Story(each) for trace in traces for each in trace.tree()]
    return _template().render(
        stories=stories,
        tasks=[trace.task_id for trace in traces],
        standalone=standalone,
        prefix=prefix,
    )


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader("checkrein.trace", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda v: printable(v) if isinstance(v, str) and not isinstance(v, Markup) else v,
    )
    environment.filters |= {
        "brief": lambda value: "" if value is None else cut(as_text(value), 300),
        "whole": lambda value: cut(as_text(value, indent=2), MAX_CHARACTERS),
        "duration": duration,
        "described": described,
    }
    environment.globals |= {"bar": _bar, "lanes": _lanes, "passed": PASSED}
    return environment.get_template("page.html")


def _bar(line: Line, lines: Sequence[Line], seconds: float | None = None) -> str:
    """The CSS position of a line's bar: on its step's time axis, or on one of `seconds`."""
    first = 0.0 if seconds else min(each.start for each in lines)
    length = seconds or (max(each.end for each in lines) - first) or 1.0
    left, width = (line.start - first) / length, (line.end - line.start) / length
    return f"left:{100 * left:.2f}%;width:{100 * width:.2f}%"


def _lanes(story: Story) -> list[list[tuple[int, Line]]]:
    """The model's turns in the first lane, and each call of a step in a lane of its own."""
    lanes: list[Any] = [[]]
    for step, lines in story.steps.items():
        lanes[0] += [(step, line) for line in lines if line.kind == "model"]
        for index, line in enumerate(line for line in lines if line.kind == "call"):
            lane = 1 + index % _MAX_LANES
            lanes += [[]] * (lane == len(lanes))
            lanes[lane].append((step, line))
    return lanes
