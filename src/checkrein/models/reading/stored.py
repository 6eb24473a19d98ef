"""How a reply is stored: as we read it, with the provider's original turn beside it."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.messages import AIMessage, ToolCall

from checkrein.models.reading.endings import blocks_of
from checkrein.models.reading.reply import ProposedCall, Reading
from checkrein.runtime.jsondata import sendable

THINKING_CHUNK = "thinking_chunk"  # reasoning that came inside the content, and goes back there
REASONING_FIELDS = (
    *("reasoning_content", "reasoning", "reasoning_details", "reasoning_text"),
    *("reasoning_opaque", "thinking_blocks", "encrypted_content", THINKING_CHUNK),
)
GIVEN_IDS = "given_ids"  # the provider's id for each call that is stored under another one
EXTRA_CONTENT = "extra_content"  # by call id
ORIGIN = "origin"  # in a reply's metadata: its provider, and a digest of the request
TURN = "turn"  # in a stored message: its origin, and its blocks in their order
CALL_BLOCKS = ("tool_use", "tool_call", "function_call")

_NOTHING = "(no reply)"  # providers refuse an assistant message with neither text nor calls
_METADATA = ("model_provider", "output_version", "container")  # a client looks for these


def stored_message(raw: AIMessage, reading: Reading, ids: Sequence[str]) -> AIMessage:
    """The message to store for `raw`. Its calls get the given `ids`."""
    calls = list(zip(ids, reading.calls, strict=True))
    notes = raw.additional_kwargs.items()
    kept = {key: note for key, note in notes if key in REASONING_FIELDS or _is_by_id(key, note)}
    kept = renamed_notes(kept, {call.id: id_ for id_, call in reversed(calls) if call.id})
    origin = raw.response_metadata.get(ORIGIN)
    if origin and (given := {id_: call.id for id_, call in calls if call.id not in ("", id_)}):
        kept[GIVEN_IDS] = given
    if extras := {id_: call.extra_content for id_, call in calls if call.extra_content}:
        kept[EXTRA_CONTENT] = extras
    blocks = None if reading.repairs else _blocks(raw, calls)
    if origin and (kept or blocks):
        metadata = {
            key: raw.response_metadata[key] for key in raw.response_metadata.keys() & _METADATA
        }
        kept[TURN] = origin | ({"content": blocks, "metadata": metadata} if blocks else {})
    usage = raw.usage_metadata
    return AIMessage(
        reading.text or reading.refusal or ("" if calls else _NOTHING),
        additional_kwargs=_storable(kept),
        usage_metadata=usage if _storable(usage) == usage else None,
        tool_calls=[ToolCall(name=call.name, args=call.args, id=id_) for id_, call in calls],
    )


def renamed_notes(notes: Mapping[str, Any], ids: Mapping[str, str]) -> dict[str, Any]:
    """Return a message's `additional_kwargs` with new `ids` for the calls that they refer to."""
    renamed = dict(notes)
    for key, note in notes.items():
        if _is_by_id(key, note) or (key == EXTRA_CONTENT and isinstance(note, dict)):
            renamed[key] = {ids.get(id_, id_): each for id_, each in note.items()}
        elif key in REASONING_FIELDS and isinstance(note, list):
            renamed[key] = [
                block | {"id": ids[block["id"]]}
                if isinstance(block, dict)
                and isinstance(block.get("id"), str)
                and block["id"] in ids
                else block
                for block in note
            ]
    return renamed


def _is_by_id(key: str, note: Any) -> bool:
    """Return whether this is one of an integration's notes, which it keeps by call id."""
    return key.startswith("__") and isinstance(note, dict)


def _blocks(raw: AIMessage, calls: list[tuple[str, ProposedCall]]) -> list[Any] | None:
    """The turn's blocks. It is None if the turn is plain text, or its calls were read otherwise."""
    native = [block for block in blocks_of(raw) if block.get("type") in CALL_BLOCKS]
    if isinstance(raw.content, str) or len(native) not in (0, len(calls)):
        return None
    mended = {
        id(block): _call_block(block, *call) for block, call in zip(native, calls, strict=False)
    }
    return [mended.get(id(block), block) for block in raw.content]


def _call_block(block: dict[str, Any], id_: str, call: ProposedCall) -> dict[str, Any]:
    """Repair a call's block. Providers refuse incomplete arguments, and an id that is reused."""
    if block["type"] == "function_call":
        whole = not (call.problem or call.repairs) and block.get("arguments")
        arguments = whole or json.dumps(call.args, ensure_ascii=False)
        return block | {"call_id": id_, "arguments": arguments}
    rest = {key: value for key, value in block.items() if key != "partial_json"}
    return rest | {"id": id_, "input" if block["type"] == "tool_use" else "args": call.args}


def _storable(value: Any, depth: int = 0) -> Any:
    """Fit a value to what checkpoints hold: valid text, 64-bit integers and limited nesting."""
    if isinstance(value, dict | list) and depth > 48:
        return None
    if isinstance(value, dict):
        return {sendable(str(key)): _storable(each, depth + 1) for key, each in value.items()}
    if isinstance(value, list):
        return [_storable(each, depth + 1) for each in value]
    if isinstance(value, int) and value.bit_length() > 63:
        return str(value)
    return sendable(value) if isinstance(value, str) else value
