"""A reply's text as prose, calls, or a reason to ask again."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

from checkrein.models.reading.cues import ACTS
from checkrein.models.reading.formats.action import LABEL
from checkrein.models.reading.names import known_name
from checkrein.models.reading.scanning import START, Span, scan
from checkrein.models.reading.schemas import Schemas
from checkrein.models.reading.stance import Stance, stance

_NO_ACTION = re.compile(rf"^{LABEL} ?(?i:none|null|n/a|无)[.。]?[ \t\r]*$\n?", re.M)
_THOUGHT_LINE = re.compile(r"^(?:Thought|思考|Action Input) ?[:：].*\n?", re.M)
_FINAL = re.compile(r"^(?:Final Answer|最终答案) ?[:：]", re.M)
_SEPARATOR = re.compile(r"[\s,;]*")


@dataclass(frozen=True)
class Text:
    prose: str
    spans: list[Span] = field(default_factory=list)  # the calls that the model makes
    doubt: Stance | None = None  # why none of them can be trusted


def read_text(text: str, schemas: Schemas, writes: Collection[str]) -> Text:
    read = _read(text, schemas)
    called = {known_name(call.name, schemas) for span in read.spans for call in span.calls}
    if read.prose and not read.doubt and not called.isdisjoint(writes):
        return Text(read.prose, read.spans, "unsure")
    return read


def _read(text: str, schemas: Schemas) -> Text:
    if not START.search(text):
        return Text(_without_react(text))
    parts = scan(text, schemas)
    prose = [part for part in parts if isinstance(part, str)]
    spans = [part for part in parts if isinstance(part, Span)]
    kept = [prose[0]]
    made: list[Span] = []
    doubt: Stance | None = None
    verdict: Stance | None = None
    for first, last in _runs(prose):
        run = spans[first:last]
        judged = next((span for span in run if not span.calls), run[0])
        verdict = stance(prose[first], judged, prose[last], last == len(spans), verdict)
        if verdict == "shown" and made:
            # Calls that nothing announced were part of the same explanation.
            if not ACTS.search(prose[0]):
                return Text("".join(p if isinstance(p, str) else p.text for p in parts).strip())
            doubt = "unsure"
            break
        if verdict == "shown":
            for i in range(first, last):
                kept += [spans[i].text, prose[i + 1]]
            continue
        made += run
        if verdict != "made" or not judged.calls:
            # What follows is the rest of a broken call, or a result that no tool gave.
            doubt = verdict
            break
        if last < len(spans):  # prose after the last call was written without its result
            kept.append(prose[last])
    if made and _THOUGHT_LINE.match(kept[0].lstrip()):
        return Text("", made, doubt)
    return Text(_without_react("".join(kept)), made, doubt)


def _runs(prose: list[str]) -> list[tuple[int, int]]:
    """Ranges of spans that no prose separates: they stand or fall together."""
    count = len(prose) - 1
    starts = [i for i in range(count) if i == 0 or not _SEPARATOR.fullmatch(prose[i])]
    return list(zip(starts, [*starts[1:], count], strict=False))


def _without_react(prose: str) -> str:
    """Drop the scaffolding of a ReAct reply, but only from a reply that opens as one."""
    prose = prose.strip()
    if _THOUGHT_LINE.match(prose) or _NO_ACTION.match(prose):
        if final := _FINAL.search(prose):
            return prose[final.end() :].strip()
        if _NO_ACTION.search(prose):
            return _THOUGHT_LINE.sub("", _NO_ACTION.sub("", prose)).strip()
    return prose
