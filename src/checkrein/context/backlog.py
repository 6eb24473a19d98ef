"""Keeps track of what has left the window and is in no summary yet, and puts it into words."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, groupby, islice
from typing import Any

from langchain_core.messages import BaseMessage, ToolMessage

from checkrein.context.selection import live
from checkrein.runtime.tokens import estimate_tokens
from checkrein.state.history import Entry, History, attached, is_said_by_user, receipt
from checkrein.state.schema import Backlog, Plan
from checkrein.tools.values import as_data

Line = dict[str, Any]  # one message, or one call with its result

_EXCERPT_ENTRIES = 200
_EXCERPT_LINE = 200  # tokens


def backlog_of(plan: Plan, earlier: Plan | None) -> Backlog | None:
    """Return the earlier plan's backlog, with what has left the window since."""
    backlog = earlier.get("backlog") if earlier else None
    before = earlier["spans"] if earlier else []
    if plan["spans"] == before:
        return backlog.copy() if backlog else None
    kept = {index for index, fate in live(plan["spans"], plan["entries"]) if fate == "keep"}
    left = [i for i, fate in live(before, plan["entries"]) if fate == "keep" and i not in kept]
    backlog = backlog or Backlog(ranges=[], failures=0, due=0, excerpt=0)
    ranges = as_ranges([*positions(backlog), *left])
    return backlog | {"ranges": ranges} if ranges else None


def positions(backlog: Backlog | None) -> Iterator[int]:
    """Yield the positions of the backlog's entries, the oldest first."""
    for first, last in backlog["ranges"] if backlog else ():
        yield from range(first, last + 1)


def as_ranges(indexes: Iterable[int]) -> list[list[int]]:
    runs = groupby(enumerate(sorted({*indexes})), key=lambda pair: pair[1] - pair[0])
    return [[run[0][1], run[-1][1]] for run in ([*pairs] for _, pairs in runs)]


def transcript(entry: Entry) -> list[Line]:
    """Return who said what in an entry, and each call with its arguments and its result."""
    if entry.kind in ("feedback", "orphan"):
        return []
    first, *results = entry.messages
    role = "assistant" if first.type == "ai" else "user" if is_said_by_user(first) else "program"
    said = {"text": first.text, "attachments": [*map(str, attached(first))]}
    lines: list[Line] = []
    if said := {name: part for name, part in said.items() if part}:
        lines.append({"role": role, **said})
    asked = {call["id"]: call["args"] for call in getattr(first, "tool_calls", ())}
    for result in results:
        assert isinstance(result, ToolMessage)
        data = _data(result)
        edited = data.get("edited_by_a_person") if isinstance(data, dict) else None
        call = {"role": "tool", "tool": result.name, **_write(result)}
        lines.append(call | {"arguments": edited or asked.get(result.tool_call_id), "result": data})
    return lines


def excerpt(backlog: Backlog, history: History, room: int) -> list[Line]:
    """Return the backlog's writes and the user's words, as far as they fit in `room` tokens."""
    entries = (history.entries[index] for index in islice(positions(backlog), _EXCERPT_ENTRIES))
    telling = (each for each in entries if each.kind == "user" or any(map(_write, each.messages)))
    found = []
    for line in chain.from_iterable(map(transcript, telling)):
        if line["role"] == "user" or "write" in line:
            line = shortened(line, _EXCERPT_LINE)
            if (size := size_of(line)) <= room:
                found.append(line)
                room -= size
    return found


def size_of(value: Line | list[Line]) -> int:
    """Return the tokens that it takes in a list."""
    return estimate_tokens(as_data(value)) + 1


def shortened(line: Line, room: int) -> Line:
    """Return the line with the middle of its longest parts left out, if it is over `room`."""
    line = line.copy()
    while size_of(line) > room:
        texts = {k: v if isinstance(v, str) else as_data(v) for k, v in line.items()}
        name = max(texts, key=lambda name: len(texts[name]))
        if (end := len(texts[name]) // 3) < 10:
            break
        line[name] = f"{texts[name][:end]}…{texts[name][-end:]}"
    return line


def _write(result: BaseMessage) -> Line:
    facts = receipt(result)
    if "unknown" in facts or "wrote" in facts:
        return {"write": "may have been done"}
    return {"write": "done"} if "action" in facts and "waiting" not in facts else {}


def _data(result: BaseMessage) -> Any:
    """Return our own result as JSON, which is shorter than a string that holds JSON."""
    with suppress(ValueError):
        if receipt(result):
            return json.loads(result.text)
    return result.text
