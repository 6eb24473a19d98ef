"""Gives each call in a request the id that the provider expects.

A thread needs ids that are short and unique, so a stored call may have another id than its provider
gave it. That provider gets its own id back, since it may have filed a signature under it.
"""

import re
from collections.abc import Sequence
from itertools import count

from langchain_core.messages import AIMessage, BaseMessage, ToolCall, ToolMessage

from checkrein.models.profiles import Quirks
from checkrein.models.reading.stored import CALL_BLOCKS, GIVEN_IDS, renamed_notes
from checkrein.runtime.digests import digest

_NUMBERED = re.compile(r"functions\.[\w-]+:\d+")  # Kimi goes wrong if its history has other ids
_SHORT = re.compile(r"[A-Za-z0-9]{9}")  # Mistral refuses any other


def with_expected_ids(messages: Sequence[BaseMessage], quirks: Quirks) -> list[BaseMessage]:
    """Return the messages with the ids to send. An id depends only on the messages before it."""
    sent: list[BaseMessage] = []
    ids: dict[str, str] = {}
    used: set[str] = set()
    for message in messages:
        if isinstance(message, AIMessage) and message.tool_calls:
            ids, given = {}, message.additional_kwargs.get(GIVEN_IDS, {})
            for call in message.tool_calls:
                expected = _expected(call, given.get(call["id"]), used, quirks)
                used.add(expected)
                if expected != call["id"]:
                    ids[call["id"] or ""] = expected
            message = _renamed(message, ids) if ids else message
        elif isinstance(message, ToolMessage) and message.tool_call_id in ids:
            message = message.model_copy(update={"tool_call_id": ids[message.tool_call_id]})
        sent.append(message)
    return sent


def _expected(call: ToolCall, given: str | None, used: set[str], quirks: Quirks) -> str:
    stored = call["id"] or ""
    wanted = given or stored
    if "short ids" in quirks:
        ids = [each for each in (wanted, stored) if _SHORT.fullmatch(each)]
    elif "numbered ids" in quirks or _NUMBERED.fullmatch(wanted):
        if _NUMBERED.fullmatch(wanted) and wanted not in used:
            return wanted
        numbered = (f"functions.{call['name']}:{number}" for number in count(len(used)))
        return next(each for each in numbered if each not in used)
    else:
        ids = [wanted, stored]
    return next((each for each in ids if each not in used), None) or digest([stored, len(used)])[:9]


def _renamed(message: AIMessage, ids: dict[str, str]) -> AIMessage:
    content = message.content
    if isinstance(content, list):
        content = [*content]
        for at, block in enumerate(content):
            if isinstance(block, dict) and block.get("type") in CALL_BLOCKS:
                key = "call_id" if "call_id" in block else "id"
                content[at] = block | {key: ids.get(block[key], block[key])}
    calls = [call | {"id": ids.get(call["id"] or "", call["id"])} for call in message.tool_calls]
    notes = renamed_notes(message.additional_kwargs, ids)
    changes = {"content": content, "tool_calls": calls, "additional_kwargs": notes}
    return message.model_copy(update=changes)
