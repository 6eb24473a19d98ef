"""Reads the text of a reply as prose, as calls, or as a reason to ask again."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Literal

from checkrein.models.reading.cues import ACTS, THINKS
from checkrein.models.reading.formats.action import LABEL
from checkrein.models.reading.names import known_name
from checkrein.models.reading.schemas import Schemas
from checkrein.models.reading.spans import SEPARATOR, CallSpan, scan
from checkrein.models.reading.stance import FIELD, Stance, stance

_NO_ACTION = re.compile(rf"^{LABEL} ?(?i:none|null|n/a|无)[.。]?[ \t\r]*$\n?", re.M)
_THOUGHT_LINE = re.compile(r"^(?:Thought|思考|Action Input) ?[:：].*\n?", re.M)
_FINAL = re.compile(r"^(?:Final Answer|最终答案) ?[:：]", re.M)
_OPENING = re.compile(rf"\s*+(?:{LABEL}\s*)?")
# What may follow the last call: a stray tag, or a label such as "Observation:", at which the server
# stopped the model before it could invent a result.
_LEFTOVER = re.compile(r"[\s,;.。]*+(?:(?i:observation)[:：]?|观察[:：]?|</?\w+>)?\s*")
_CALL_SYNTAX = re.compile(
    r"^调用|[A-Za-z0-9](?:\(|\[\s*(?:\{|\w+\s*=))|(?i:action[ _]input)|[动作]输入"
)


@dataclass(frozen=True)
class TextReading:
    prose: str
    spans: list[CallSpan] = field(default_factory=list)  # the calls that the model makes
    doubt: Stance | Literal["untaught"] | None = None  # why none of them can be trusted


def read_text(text: str, schemas: Schemas, writes: Collection[str], told: bool) -> TextReading:
    """Split a reply's text into prose and the calls that the model makes.

    A write counts only if the reply holds nothing but calls. A read may stand beside prose.
    `told` is whether the model was told to write calls as `Action: name[input]`.
    """
    parts = scan(text, schemas)
    prose = [part for part in parts if isinstance(part, str)]
    spans = [part for part in parts if isinstance(part, CallSpan)]
    if spans and spans[-1].calls and _LEFTOVER.fullmatch(prose[-1]):
        prose[-1] = ""
    read = _judged(prose, spans)
    alone = _OPENING.fullmatch(prose[0]) and all(map(SEPARATOR.fullmatch, prose[1:]))
    # `Action: Refund (pending)` and `{"action": "refund"}` are also how a decision is reported.
    untaught = [s for s in read.spans if not told and any(name in writes for name in s.terse)]
    reported = [s for s in read.spans if s in untaught or any(name in writes for name in s.loose)]
    if len(reported) == len(read.spans) and not any(_is_meant(span, prose) for span in reported):
        return TextReading(
            _without_react("".join(p if isinstance(p, str) else p.text for p in parts))
        )
    if read.doubt or (alone and not reported) or not _may_write(read.spans, schemas, writes):
        return read
    return replace(read, doubt="untaught" if untaught else "unsure")


def _may_write(spans: list[CallSpan], schemas: Schemas, writes: Collection[str]) -> bool:
    """Whether any call is a write, or a "parallel" wrapper that may hold one."""
    names = (call.name for span in spans for call in span.calls)
    return bool(writes) and any(known_name(n, schemas) in writes or "parallel" in n for n in names)


def _is_meant(span: CallSpan, prose: list[str]) -> bool:
    """Whether a span that could be a report or a call was more likely meant as a call."""
    return bool(THINKS.match(prose[0]) or _CALL_SYNTAX.search(span.text))


def _judged(prose: list[str], spans: list[CallSpan]) -> TextReading:
    kept = [prose[0]]
    made: list[CallSpan] = []
    doubt: Stance | None = None
    verdict: Stance | None = None
    for first, last in _runs(prose):
        run = spans[first:last]
        judged = next((span for span in run if not span.calls), run[0])
        verdict = stance(prose[first], judged, prose[last], last == len(spans), verdict)
        if verdict == "shown" and made:
            # If no prose announced the earlier calls, they were examples too.
            if not ACTS.search(prose[0]):
                return TextReading("")
            doubt = "unsure"
            break
        if verdict == "shown":
            kept += [spans[i].text + prose[i + 1] for i in range(first, last)]
            continue
        made += run
        if verdict != "made" or not judged.calls:
            # What follows is the rest of a broken call, or a result that no tool gave.
            doubt = verdict
            break
        if last < len(spans):  # prose after the last call was written without its result
            kept.append(prose[last])
    thinking = _THOUGHT_LINE.match(kept[0].lstrip())
    return TextReading("" if thinking else _without_react("".join(kept)), made, doubt)


def _runs(prose: list[str]) -> list[tuple[int, int]]:
    """Ranges of spans with no prose between them. Each range is judged as one."""
    count = len(prose) - 1
    starts = [i for i in range(count) if i == 0 or not SEPARATOR.fullmatch(prose[i])]
    return list(zip(starts, [*starts[1:], count], strict=False))


def _without_react(prose: str) -> str:
    """Remove ReAct labels such as "Thought:", but only from a reply that starts with one."""
    prose = prose.strip()
    if _THOUGHT_LINE.match(prose) or _NO_ACTION.match(prose):
        if final := _FINAL.search(prose):
            return prose[final.end() :].strip()
        rest = _THOUGHT_LINE.sub("", _NO_ACTION.sub("", prose)).strip()
        if _NO_ACTION.search(prose) and not FIELD.match(rest):
            return rest
    return prose
