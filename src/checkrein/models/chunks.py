"""Joins the chunks of a streamed reply. Arguments that were cut off are never completed."""

import json
from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.messages.ai import add_ai_message_chunks

from checkrein.models.reading.endings import PROVIDER_CALLS, blocks_of
from checkrein.models.reading.reply import RAW_CALLS


class CallDeltas:
    """Joins the pieces of calls. Servers leave `index` out, share one, or change it midway."""

    def __init__(self) -> None:
        self._calls: list[dict[str, Any]] = []
        self._by_index: dict[Any, dict[str, Any]] = {}
        self._open: dict[str, Any] | None = None

    def add(self, index: Any, id_: Any, name: Any, args: Any, extra_content: Any = None) -> None:
        piece = args if isinstance(args, str) else "" if args is None else json.dumps(args)
        call = self._continued(index, id_, name, piece)
        if call is None:
            if not (id_ or name or piece):
                return
            call = {"id": "", "name": "", "args": []}
            self._calls.append(call)
        call["id"] = call["id"] or id_ or ""
        if name and name != call["name"]:
            call["name"] += str(name)
        if piece:
            call["args"].append(piece)
        if extra_content:
            call["extra_content"] = extra_content
        self._open = self._by_index[index] = call

    def calls(self) -> list[dict[str, Any]]:
        return [{**call, "args": "".join(call["args"])} for call in self._calls]

    def _continued(self, index: Any, id_: Any, name: Any, piece: str) -> dict[str, Any] | None:
        """The call that a delta belongs to, or None if it starts one."""
        indexed = self._by_index.get(index) if index is not None else self._open
        call = indexed or self._open
        if id_ and not (call and call["id"] == id_):
            call = next((each for each in reversed(self._calls) if each["id"] == id_), call)
        if call is None:
            return None
        if id_ and call["id"] and id_ != call["id"]:
            # Some servers make up an id for every piece; those pieces have no name.
            return call if not name and indexed and piece and not _whole(call) else None
        if not name:
            return self._open if _whole(call) and not id_ else call
        if not call["name"]:
            return call
        if indexed is None:
            return None
        if name != call["name"]:
            split_name = index is not None and not (id_ or piece or call["args"]) and call["id"]
            return call if split_name else None
        # A server may repeat the name on every piece. Its last piece may be empty, or repeat all
        # the arguments. If more arguments follow an empty piece, `read_arguments` splits the two
        # calls.
        return None if _whole(call) and piece not in ("", "".join(call["args"])) else call


def _whole(call: dict[str, Any]) -> bool:
    if not call["args"] or not call["args"][-1].rstrip().endswith("}"):
        return False
    try:
        json.loads("".join(call["args"]))
    except (ValueError, RecursionError):
        return False
    return True


def joined(chunks: list[AIMessage]) -> AIMessage:
    """The message that `chunks` make up, with its calls' arguments as they were sent."""
    pieces = [chunk for chunk in chunks if isinstance(chunk, AIMessageChunk)]
    if not pieces:
        return chunks[-1]  # a model that cannot stream gives its whole message
    deltas = CallDeltas()
    metadata: dict[str, Any] = {}
    own: set[Any] = set()
    for piece in pieces:
        metadata |= {key: value for key, value in piece.response_metadata.items() if value}
        # Bedrock's client also gives the input of the provider's own tools as pieces of a call.
        own |= {b.get("index") for b in blocks_of(piece) if b.get("type") in PROVIDER_CALLS}
        for delta in piece.tool_call_chunks:
            if delta.get("name") or delta.get("index") not in own:
                deltas.add(
                    delta.get("index"), delta.get("id"), delta.get("name"), delta.get("args")
                )
    bare: dict[str, Any] = {"tool_call_chunks": [], "response_metadata": {}}
    whole = add_ai_message_chunks(*(piece.model_copy(update=bare) for piece in pieces))
    extras = {key: value for key, value in whole.additional_kwargs.items() if key != "tool_calls"}
    if calls := deltas.calls():
        extras.setdefault(RAW_CALLS, calls)
    return AIMessage(
        whole.content,
        id=whole.id,
        additional_kwargs=extras,
        response_metadata=metadata,
        usage_metadata=whole.usage_metadata,
    )
