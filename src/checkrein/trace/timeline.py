"""A trace as plain text."""

from collections.abc import Callable, Iterator
from typing import Any

from checkrein.redaction import printable
from checkrein.trace.records import Trace
from checkrein.trace.view import Line, Story, as_text, cut, described, duration

_LENGTH = 160
_MARKS = {"bad": "!", "wait": "?"}
_INDENT = " " * 17


def timeline(trace: Trace, *, full: bool) -> str:
    def shown(value: Any, length: int = _LENGTH) -> str:
        # On one line, so that no result can pass for a line of the timeline.
        text = as_text(value).replace("\n", "\\n")
        return printable(text if full else cut(text, length))

    story = Story(trace)
    opening, ending = story.opening, story.ending
    rows = [f"task     {story.task_id}, thread {shown(opening.get('thread_id'))}, {story.began}"]
    rows.append(f"request  {shown(story.request, 1000)}")
    rows += [f"attached {shown(described(each))}" for each in story.attachments]
    if "model" in (pinned := story.pinned) and not opening.get("direct"):
        model = ", ".join(f"{name} {value}" for name, value in pinned["model"].items())
        rows.append(f"model    {shown(model.removeprefix('name '))}; prompt {pinned['prompt']}")
    rows.append("\nstep       time")
    left_out: list[str] = []
    for step, lines in story.steps.items():
        for index, line in enumerate(lines):
            first, *rest = (
                shown(part, 2 * _LENGTH) for part in _parts(line, left_out, full, shown)
            )
            rows.append(f"{'' if index else step:>4} {line.start:9.3f}s  {first}")
            rows += [f"{_INDENT}  {part}" for part in rest]
            left_out = line.left_out if line.kind == "model" else left_out
    for action in story.actions:
        rows.append(
            f"\naction   {action.id} is {action.status}: {shown(action.tool)} {shown(action.args)}"
        )
        rows += [f"         {when}  {shown(what, 500)}" for when, what in action.changes]
    rows.append(f"\nstop     {story.stop}{' (unverified)' * bool(ending.get('unverified'))}")
    rows += [
        f"{name:<8} {shown(ending[name], 2000)}"
        for name in ("detail", "answer", "summary")
        if ending.get(name)
    ]
    if story.sources:
        cited = (f"{source} {line.name}" if line else source for source, line in story.sources)
        rows.append(f"sources  {shown(', '.join(cited))}")
    spent = (f"{s.name} {s.used}{f' of {s.limit}' if s.limit else ''}" for s in story.budget)
    rows.append(f"budget   {', '.join(spent)}")
    for child in trace.children:
        lines_below = f"{shown(Story(child).delegated)}\n{timeline(child, full=full)}".split("\n")
        rows += ["", *(f"    | {row}".rstrip() for row in lines_below)]
    return "\n".join(rows)


def _parts(
    line: Line, left_out: list[str], full: bool, shown: Callable[[Any], str]
) -> Iterator[str]:
    facts = [duration(line.seconds)] if line.seconds is not None else []
    facts += [*line.tags, *([line.details["tokens"]] if "tokens" in line.details else [])]
    brief = "" if line.brief in (None, "") else shown(line.brief)
    name = shown(line.name) + " -" * bool(brief and not line.source)
    head = (line.source, name, brief, facts and f"({'; '.join(facts)})")
    yield " ".join(str(part) for part in head if part)
    if line.outcome is not None:
        yield f"{_MARKS.get(line.tone, '=')} {shown(line.outcome)}"
    if line.left_out != left_out or full:
        yield from line.left_out
    if not full and "origins" in line.details:
        yield f"origins: {line.details['origins'].replace(chr(10), ' - ')}"
    if full and line.gates:
        yield "gates: " + ", ".join(f"{gate} {verdict}" for gate, verdict in line.gates.items())
    for label, value in line.details.items() if full or line.kind == "stop" else ():
        if label not in ("arguments", "result", "reply", "error", "tokens"):
            yield f"{label}: {as_text(value).replace(chr(10), ' - ')}"
