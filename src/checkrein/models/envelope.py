"""The body of a chat completion, plain or streamed, as OpenAI-compatible servers really send it."""

import json
from collections.abc import Iterator
from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.messages.ai import UsageMetadata
from langchain_core.messages.tool import invalid_tool_call, tool_call, tool_call_chunk

from checkrein.models.chunks import CallDeltas
from checkrein.models.faults import BadEnvelope
from checkrein.models.reading.reply import RAW_CALLS
from checkrein.models.reading.stored import REASONING_FIELDS, THINKING_CHUNK

_TEXT_OF_BLOCK = {"reasoning.text": "text", "reasoning.summary": "summary", "thinking": "thinking"}
_FAILED = ("error", "network_error", "insufficient_system_resource", "abort")
# For each of LangChain's counts, the places in which servers give it.
_DETAILS: dict[str, dict[str, tuple[str, ...]]] = {
    "input_token_details": {
        "cache_read": (
            "prompt_tokens_details.cached_tokens",
            "prompt_cache_hit_tokens",
            "cached_tokens",
            "cache_read_input_tokens",
        ),
        "cache_creation": (
            "prompt_tokens_details.cache_write_tokens",
            "prompt_tokens_details.cache_creation_input_tokens",
            "cache_creation_input_tokens",
        ),
        "audio": ("prompt_tokens_details.audio_tokens",),
    },
    "output_token_details": {
        "audio": ("completion_tokens_details.audio_tokens",),
        "image": ("completion_tokens_details.image_tokens",),
    },
}


class Completion:
    """Collects one response, streamed or not. Call `feed` with its bytes, and then `message`."""

    def __init__(self) -> None:
        self.done = False
        self._events = Events()
        self._deltas = CallDeltas()
        self._whole_calls: list[dict[str, Any]] = []
        self._texts: list[str] = []
        self._extras: dict[str, list[Any]] = {}
        self._usage: UsageMetadata | None = None
        self._finish = self._model = self._id = None

    def feed(self, block: bytes | None) -> list[str]:
        """Return the pieces of text that `block` completes.

        Pass None at the end of the response.
        """
        before = len(self._texts)
        for event in self._events.feed(block):
            self.done = self.done or event == b"[DONE]"
            if not self.done:
                self._read(_object(event))
        return self._texts[before:]

    def _read(self, body: dict[str, Any]) -> None:
        choice = _choice(body)
        # Some servers repeat a running total on every chunk.
        self._usage = _usage(body) or _usage(choice) or _usage(body.get("x_groq")) or self._usage
        self._finish = choice.get("finish_reason") or self._finish
        self._model = body.get("model") or self._model
        self._id = body.get("id") or self._id
        if not isinstance(delta := choice.get("delta") or choice.get("message"), dict):
            return
        self._texts.append(_content(delta.get("content")))
        if thought := _thinking(delta.get("content")):
            self._extras.setdefault(THINKING_CHUNK, []).append(thought)
        for key in (*REASONING_FIELDS, "refusal"):
            if isinstance(delta.get(key), str | list):
                self._extras.setdefault(key, []).append(delta[key])
        for index, id_, name, args, extra in _calls(delta):
            if self._events.streamed:
                self._deltas.add(index, id_, name, args, extra)
            elif id_ or name or args not in (None, "", "{}", {}):
                call = {"id": id_, "name": name, "args": _as_text(args), "extra_content": extra}
                self._whole_calls.append(call)

    def message(self) -> AIMessage:
        if not self._events.streamed and not self._texts:
            raise BadEnvelope("The server's response held no reply")
        if self._events.streamed and not (self._finish or (self._texts and self.done)):
            raise BadEnvelope("The stream ended before the reply did")
        calls = self._whole_calls or self._deltas.calls()
        valid, invalid = [], []
        for call in calls:
            named = {"name": call["name"], "id": call["id"]}
            if (args := _strictly(call["args"])) is None:
                invalid.append(invalid_tool_call(args=call["args"], **named))
            else:
                valid.append(tool_call(args=args, **named))
        extras = {key: _together(pieces) for key, pieces in self._extras.items()}
        for key, blocks in extras.items():
            if isinstance(blocks, list) and self._events.streamed:
                extras[key] = _whole_blocks(blocks)
        return AIMessage(
            "".join(self._texts),
            additional_kwargs=extras | ({RAW_CALLS: calls} if calls else {}),
            tool_calls=valid,
            invalid_tool_calls=invalid,
            usage_metadata=self._usage,
            response_metadata=_metadata(self._model, self._finish, self._id),
        )

    def last_chunk(self) -> AIMessageChunk:
        """Everything except the text. Calls are sent last, when they are known to be complete."""
        whole = self.message()
        return AIMessageChunk(
            content="",
            additional_kwargs=whole.additional_kwargs,
            tool_call_chunks=[  # LangChain would complete the invalid ones
                tool_call_chunk(name=c["name"], args=json.dumps(c["args"]), id=c["id"], index=i)
                for i, c in enumerate(whole.tool_calls)
            ],
            usage_metadata=whole.usage_metadata,
            response_metadata=whole.response_metadata,
            chunk_position="last",
        )


def _together(pieces: list[Any]) -> str | list[Any]:
    if listed := [each for piece in pieces if isinstance(piece, list) for each in piece]:
        return listed
    return "".join(piece for piece in pieces if isinstance(piece, str))


def _whole_blocks(pieces: list[Any]) -> list[Any]:
    """Join the streamed pieces of each block of reasoning. A signature covers a whole block."""
    blocks: list[Any] = []
    texts: dict[int, list[str]] = {}  # the pieces of text of each block, by its place
    latest: dict[str, int] = {}  # the place of the last block with each index
    for piece in pieces:
        index = str(piece.get("index")) if isinstance(piece, dict) else ""
        key = _TEXT_OF_BLOCK.get(str(piece.get("type"))) if index else None
        at = latest.get(index)
        if key and at is not None and _continues(blocks[at], piece, key):
            blocks[at] |= {name: value for name, value in piece.items() if value}
        else:
            at = latest[index] = len(blocks)
            blocks.append(dict(piece) if key else piece)
        if key and isinstance(piece.get(key), str):
            texts.setdefault(at, []).append(piece[key])
    for at, text in texts.items():
        blocks[at][_TEXT_OF_BLOCK[blocks[at]["type"]]] = "".join(text)
    return blocks


def _continues(block: Any, piece: dict[str, Any], key: str) -> bool:
    if not isinstance(block, dict) or block.get("type") != piece["type"]:
        return False
    signature = block.get("signature")
    if signature and piece.get(key) and piece.get("signature") != signature:
        return False  # a signature ends its block, and some servers give all blocks one index
    marks = ((block.get(name), piece.get(name)) for name in ("id", "signature"))
    return all(ours == theirs for ours, theirs in marks if ours and theirs)


def _strictly(arguments: str) -> dict[str, Any] | None:
    try:
        args = json.loads(arguments or "{}")
        json.dumps(args, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return None
    return args if isinstance(args, dict) else None


class Events:
    """Yields the data of each server-sent event, or the whole body if it was not streamed."""

    def __init__(self) -> None:
        self.streamed = False
        self._partial: list[bytes] = []
        self._held: list[bytes] = []
        self._other: list[bytes] = []

    def feed(self, block: bytes | None) -> Iterator[bytes]:
        # Split before decoding. Text has line breaks that the protocol does not have, like U+2028.
        *ended, rest = (b"\n\n" if block is None else block).split(b"\n")
        for end in ended:
            line, self._partial = b"".join([*self._partial, end]), []
            yield from self._line(line.removeprefix(b"\xef\xbb\xbf").rstrip(b"\r"))
        self._partial.append(rest)
        if block is None and not self.streamed:
            yield b"\n".join(self._other)

    def _line(self, line: bytes) -> Iterator[bytes]:
        data = line[5:].strip() if line.startswith(b"data:") else None
        unparted = data and data.startswith((b'{"', b"[DONE]")) and self._held[-1:]
        if not line or (unparted and self._held[-1].endswith(b"}")):
            if event := b"\n".join(self._held).strip():
                yield event
            self._held = []
        if data is not None:
            self.streamed = True
            self._held.append(data)
        elif line.startswith(b"error:"):
            yield b'{"error": %s}' % line[6:]
        elif line and not line.startswith((b":", b"event:", b"id:", b"retry:")):
            self._other.append(line)


def _object(data: bytes) -> dict[str, Any]:
    try:
        body = json.loads(data.decode("utf-8-sig", "replace"), strict=False)
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict):
        raise BadEnvelope("The server's response was not a JSON object. Is the base URL right?")
    return body


def _choice(body: dict[str, Any]) -> dict[str, Any]:
    """Return the first choice, or an empty dict. Raise if the body holds an error."""
    choices = body.get("choices")
    first = choices[0] if choices and isinstance(choices, list) else None
    choice = first if isinstance(first, dict) else {}
    error = body.get("error") or choice.get("error")
    if not error and not choice and ("message" in body or "msg" in body):
        error = body
    status = body.get("base_resp")
    if not error and isinstance(status, dict) and status.get("status_code"):
        error = {"message": status.get("status_msg"), "code": status["status_code"]}
    if error:
        raise BadEnvelope(f"The server reported an error: {error}", error)
    if choice.get("finish_reason") in _FAILED:
        raise BadEnvelope(f"The server gave up on the reply ({choice['finish_reason']})")
    return choice


def _calls(message: dict[str, Any]) -> Iterator[tuple[Any, str, str, Any, Any]]:
    """Yield the index, id, name, arguments and extra content of each call or piece of a call."""
    sent = message.get("tool_calls") or message.get("function_call") or []
    for call in sent if isinstance(sent, list) else [sent]:
        if isinstance(call, dict):
            function = call["function"] if isinstance(call.get("function"), dict) else call
            index = call.get("index")
            yield (
                index if isinstance(index, int) else None,
                str(call.get("id") or ""),
                str(function.get("name") or ""),
                function.get("arguments"),
                call.get("extra_content"),
            )


def _as_text(arguments: Any) -> str:
    if arguments is None or isinstance(arguments, str):
        return arguments or ""
    return json.dumps(arguments, ensure_ascii=False)


def _thinking(content: Any) -> str:
    """The reasoning that stands among the parts of the content, as Mistral's does."""
    parts = content if isinstance(content, list) else ()
    chunks = (part.get("thinking") for part in parts if isinstance(part, dict))
    return "".join(_content(chunk) for chunk in chunks if isinstance(chunk, list))


def _content(content: Any) -> str:
    if not isinstance(content, list):
        return _as_text(content)
    parts = [part for part in content if isinstance(part, dict) and part.get("type") == "text"]
    return "".join(str(part.get("text") or "") for part in parts)


def _metadata(model: Any, finish: Any, id_: Any) -> dict[str, Any]:
    known = {"model_provider": "openai", "model_name": model, "finish_reason": finish, "id": id_}
    return {key: str(value) for key, value in known.items() if value}


def _usage(body: Any) -> UsageMetadata | None:
    """The token counts, or None if they are missing. No request is free, so 0 means missing."""
    usage = body.get("usage") if isinstance(body, dict) else None

    def count(*places: str) -> int:
        return next(filter(None, (_count(usage, *place.split(".")) for place in places)), 0)

    sent, written = (
        count("prompt_tokens", "input_tokens"),
        count("completion_tokens", "output_tokens"),
    )
    if not (sent or written):
        return None
    # Some servers count reasoning beside the completion, or only in the total.
    reasoning = count("completion_tokens_details.reasoning_tokens", "reasoning_tokens")
    written += reasoning if reasoning > written else 0
    if sent and (unnamed := count("total_tokens") - sent - written) > 0:
        written, reasoning = written + unnamed, reasoning or unnamed
    counts = UsageMetadata(input_tokens=sent, output_tokens=written, total_tokens=sent + written)
    for side, details in _DETAILS.items():
        found = {name: count(*places) for name, places in details.items()}
        found |= {"reasoning": reasoning} if side == "output_token_details" else {}
        if given := {name: tokens for name, tokens in found.items() if tokens}:
            counts[side] = given  # type: ignore[literal-required]
    return counts


def _count(value: Any, *path: str) -> int:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return int(value) if str(value).isdecimal() else 0
