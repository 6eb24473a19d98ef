"""Saves a recording as a redacted file whose calls can still pass the gates, and reads it back.

A plain mask would fail a schema that wants an address, and would make two addresses equal. So each
email address and phone number gets a numbered mask, which is read back as a made-up value.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from langchain_core.messages import AIMessage, messages_from_dict
from pydantic import ValidationError

from checkrein.errors import UsageError
from checkrein.evals.playback.recording import Recording
from checkrein.redaction import Redactor
from checkrein.redaction.patterns import find_leaks
from checkrein.runtime.jsondata import Place, members
from checkrein.state.history import RECEIPT
from checkrein.trace.export import json_text

FORMAT = 2
_MADE_UP = {"email": "person{}@example.com", "phone": "138{:08}"}
_NUMBERED = re.compile(r"\[redacted:(email|phone)_([a-j]{1,8})\]")
_LETTERS, _DIGITS = "abcdefghij", "0123456789"  # a mask holds no digits
# These fields of a message hold only structure, so they are not redacted.
_FRAME = ("type", "id", "tool_call_id", "status", "artifact", "usage_metadata", RECEIPT)
_SAID = (
    *("request", "instructions", "answer", "id", "tenant"),
    *("tool", "args", "data", "result", "message", "value"),
)


def to_text(recording: Recording, redact: Redactor | None) -> str:
    body = recording.model_dump(mode="json", exclude_defaults=True)
    if redact:
        said = [place for task in body["tasks"] for place in _said(task)]
        numbers: dict[str, int] = {}
        for part, name in said:
            part[name] = _numbered(part[name], numbers)
            redact.learn(part[name])
        for part, name in said:
            part[name] = redact(part[name])
    head = {"format": FORMAT, "redacted": recording.redacted or redact is not None}
    return json_text(head | {"tasks": body["tasks"]}, indent=1) + "\n"


def _said(task: dict[str, Any]) -> Iterator[Place]:
    """Each place that holds text from a user, a model or a tool. Only these are redacted."""
    parts = [task, task.get("principal", {}), task.get("call", {}), *task.get("open_writes", ())]
    parts += task.get("others", ())
    yield from ((each, "filename") for each in task.get("attachments", ()) if "filename" in each)
    for leg in task["legs"]:
        parts += [*leg.get("decisions", ()), *leg.get("calls", ()), *leg.get("moves", ())]
        yield from _in_message([turn.get("message") for turn in leg.get("turns", ())])
        parts += [each for call in leg.get("calls", ()) for each in call.get("origins", ())]
    yield from _in_message(task.get("history", []))
    for child in task.get("children", ()):
        yield from _said(child)
    yield from ((part, name) for part in parts for name in _SAID if name in part)


def _in_message(part: Any) -> Iterator[Place]:
    for key, item in members(part):
        if key == "artifact" and RECEIPT in part.get("response_metadata", ()):
            yield part, key  # a tool's own
        if key in _FRAME:
            continue
        if isinstance(item, str) or key in ("args", "arguments", "input"):
            yield part, key
        else:
            yield from _in_message(item)


def _numbered(value: Any, numbers: dict[str, int]) -> Any:
    if isinstance(value, dict):
        return {key: _numbered(item, numbers) for key, item in value.items()}
    if isinstance(value, list):
        return [_numbered(item, numbers) for item in value]
    if not isinstance(value, str):
        return value
    spans = sorted(find_leaks(value))
    pieces, done = [], 0
    for index, (start, end, kind) in enumerate(spans):
        # One that touches another leak is left to the redactor, which masks the two as one.
        alone = all(e <= start for _, e, _ in spans[max(0, index - 8) : index]) and all(
            s >= end for s, _, _ in spans[index + 1 : index + 2]
        )
        if kind in _MADE_UP and alone:
            number = numbers.setdefault(value[start:end], len(numbers))
            letters = str(number).translate(str.maketrans(_DIGITS, _LETTERS))
            pieces += [value[done:start], f"[redacted:{kind}_{letters}]"]
            done = end
    return "".join([*pieces, value[done:]])


def from_text(text: str, name: object) -> Recording:
    def made_up(mask: re.Match[str]) -> str:
        return _MADE_UP[mask[1]].format(int(mask[2].translate(str.maketrans(_LETTERS, _DIGITS))))

    again = "Save it again with: checkrein replay THREAD --save FILE"
    try:
        body = json.loads(_NUMBERED.sub(made_up, text))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{name} is not JSON: {error}. {again}") from None
    if not isinstance(body, dict) or not isinstance(body.get("format"), int):
        raise UsageError(f"{name} is not a saved run: it has no format number. {again}")
    if body["format"] > FORMAT:
        raise UsageError(
            f"{name} is in format {body['format']}, and this checkrein reads up to {FORMAT}. "
            "Upgrade checkrein."
        )
    try:
        recording = Recording.model_validate(body)
        for task in recording.tasks:
            messages_from_dict(task.history)
            for turn in (turn for leg in task.legs for turn in leg.turns if turn.message):
                AIMessage(**turn.message or {})
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise UsageError(f"{name} is damaged at {where}: {first['msg']}. {again}") from None
    except (LookupError, TypeError, ValueError, AttributeError):
        raise UsageError(f"{name} holds a damaged message. {again}") from None
    return recording
