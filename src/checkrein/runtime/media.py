"""Images and files: from the content blocks that bring them, to the references that are stored."""

import base64
import hashlib
import json
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, Literal

import filetype  # type: ignore[import-untyped]
from langchain_core.messages import BaseMessage
from pydantic import BaseModel, Field, ValidationError

from checkrein.runtime.textfiles import decode_text
from checkrein.runtime.tokens import estimate_tokens

MAX_BYTES = 10_000_000  # of one attachment
MAX_TOTAL, MAX_COUNT = 20_000_000, 20  # of a task, and of a request to the model
IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")

MediaKind = Literal["image", "pdf", "audio", "video", "text", "other"]
Block = dict[str, Any]
Bodies = dict[str, str]  # base64, by id

_TYPES = ("image", "file", "audio", "video", "text-plain", "image_url", "document")
_NESTS = ("extras", "metadata", "image_url", "file", "source")
_DATA = ("base64", "data", "url", "image_url", "file_data")
_MIMES = ("mime_type", "mimeType", "media_type")
_NAMES = ("filename", "name", "title")
_CARRIERS = (*_DATA, *_NESTS, "source_type")
_MIME = r"^[a-z0-9.+-]{1,30}/[a-z0-9.+_-]{1,100}$"
_SAME = {"image/jpg": "image/jpeg", "image/apng": "image/png", "audio/x-wav": "audio/wav"}
_DATA_URL = re.compile(r"data:([^;,]*)[^,]{0,200};base64,")
_TEXT = re.compile(r"text/.*|.*[/+-](json|jsonl|ndjson|xml|yaml|toml|csv|sql)")
_PAGE = re.compile(rb"/Type\s{0,9}/Page\b")
_PACKED = re.compile(rb"/ObjStm\b.{0,300}?stream\r?\n", re.DOTALL)
_LABEL = 30  # tokens of the words that introduce one
# An id has no digits, so that redaction never takes a part of it for a phone or card number.
_LETTERS = str.maketrans("0123456789", "ghijklmnop")


class Attachment(BaseModel, frozen=True, strict=True):
    """A reference to a file, in messages, results and the journal. It is a stored format."""

    type: Literal["attachment"] = "attachment"
    id: str = Field(pattern=r"^[a-p]{32}$")  # a digest of the bytes
    mime_type: str = Field(pattern=_MIME)
    size: int = Field(gt=0)
    tokens: int = Field(gt=0)
    filename: str | None = None

    @property
    def kind(self) -> MediaKind:
        return _kind(self.mime_type)

    def __str__(self) -> str:
        return f"{self.filename or 'an attachment'} ({self.mime_type})"

    def dump(self) -> Block:
        return self.model_dump(exclude_none=True)

    def block(self, body: str) -> Block:
        """Return the file as LangChain's standard content block."""
        kind = self.kind if self.kind in ("image", "audio", "video") else "file"
        named = {"extras": {"filename": self.filename}} if self.filename else {}
        return {"type": kind, "base64": body, "mime_type": self.mime_type, **named}


# Each node of a bare graph reads the thread's blocks anew, on the loop that all runs share.
_seen: dict[tuple[int, int, str], Attachment] = {}


class AttachmentTooLarge(ValueError):
    pass


def reference(block: object) -> Attachment | None:
    if isinstance(block, dict) and block.get("type") == "attachment":
        with suppress(ValidationError):
            return Attachment.model_validate(block)
    return None


def is_media(block: object) -> bool:
    """Return whether `block` stands for a file: inline, by a link or by a provider's id."""
    return isinstance(block, dict) and block.get("type") in _TYPES


def is_link(block: Any) -> bool:
    return is_media(block) and _first(_flat(block), _DATA).lstrip().lower().startswith("http")


def read_block(block: Any, bodies: Bodies | None = None) -> Attachment | None:
    """The reference for a block with inline data, whose body is added to `bodies`.

    Raises `ValueError` with the reason if that data cannot be taken.
    """
    if not is_media(block) or (inline := _inline(_flat(block))) is None:
        return None
    encoded, declared = inline
    key = (hash(encoded), len(encoded), declared)
    if bodies is not None or (found := _seen.get(key)) is None:
        if len(_seen) >= 1_000:
            _seen.clear()
        found = _seen[key] = _read(encoded, declared, bodies)
    return found.model_copy(update={"filename": filename_of(block)})


def _read(encoded: str | bytes, declared: str, bodies: Bodies | None) -> Attachment:
    data = _decoded(encoded) if len(encoded) < 2 * MAX_BYTES else b""
    if (size := len(data) or len(encoded) * 3 // 4) > MAX_BYTES:
        raise AttachmentTooLarge(f"it has {size:,} bytes, and the limit is {MAX_BYTES // 10**6} MB")
    if not data:
        raise ValueError("it is empty")
    mime = _mime(data, declared.partition(";")[0].strip().lower())
    found = Attachment(
        id=hashlib.sha256(data).hexdigest()[:32].translate(_LETTERS),
        mime_type=mime,
        size=size,
        tokens=_LABEL + _tokens(data, _kind(mime)),
    )
    if bodies is not None:
        bodies[found.id] = base64.b64encode(data).decode()
    return found


def filename_of(block: Block) -> str | None:
    return "".join(filter(str.isprintable, _first(_flat(block), _NAMES)[:200])) or None


def text_of(body: str) -> str:
    return decode_text(base64.b64decode(body))


def detached(message: BaseMessage, bodies: Bodies | None = None) -> BaseMessage:
    """Return the message with a reference for each inline file, or a note if one is unusable."""

    def stored(block: Any) -> Any:
        try:
            return found.dump() if (found := read_block(block, bodies)) else block
        except ValueError as error:
            return {"type": "text", "text": f"\n(An attachment was left out: {error}.)"}

    if message.type == "ai" or isinstance(message.content, str):
        return message
    return message.model_copy(update={"content": [*map(stored, message.content)]})


def detached_result(data: Any, bodies: Bodies) -> Any:
    """Return a tool's result with a reference in place of each inline file.

    A text file becomes text, which can be paged.
    """

    def stored(block: Block) -> Block | None:
        if not is_media(block) or block.keys().isdisjoint(_CARRIERS):
            return None
        rest = {k: v for k, v in block.items() if k not in (*_CARRIERS, *_MIMES)}
        try:
            found = read_block(block, read := Bodies())
        except AttachmentTooLarge as error:
            return rest | {"left_out": f"This attachment is too large: {error}."}
        except ValueError:
            return None  # it only looked like a block
        if found and found.kind == "text":
            named = {"filename": found.filename} if found.filename else {}
            text = {"mime_type": found.mime_type, **named, "text": text_of(read[found.id])}
            return rest | {"type": "text-plain", **text}
        bodies.update(read)
        return rest | found.dump() if found else None

    return _replaced(data, stored)


def restored(value: Any, bodies: Mapping[str, str]) -> Any:
    """Return `value` with the whole block in place of each reference whose body is known."""

    def whole(block: Block) -> Block | None:
        if not (found := reference(block)) or found.id not in bodies:
            return None
        rest = {key: item for key, item in block.items() if key not in Attachment.model_fields}
        return rest | found.block(bodies[found.id])

    return _replaced(value, whole)


def references(value: Any) -> list[Attachment]:
    return [found for block in _blocks(value) if (found := reference(block))]


def holds_files(result: Any) -> bool:
    return any(block["type"] == "text-plain" or reference(block) for block in _blocks(result))


def _blocks(value: Any) -> Iterator[Block]:
    if isinstance(value, dict) and "type" in value:
        yield value
    for item in value.values() if isinstance(value, dict) else value if type(value) is list else ():
        if isinstance(item, dict | list):
            yield from _blocks(item)


def _replaced(value: Any, replacement: Callable[[Block], Block | None]) -> Any:
    """Return a copy of `value` with its blocks replaced. Threads share a cached original."""
    if isinstance(value, list):
        return [_replaced(item, replacement) for item in value]
    if not isinstance(value, dict):
        return value
    return replacement(value) or {key: _replaced(item, replacement) for key, item in value.items()}


def _flat(block: Block) -> Block:
    """Return a block's fields in one dict, however its client or provider has nested them."""
    nests = [nest for key in _NESTS if isinstance(nest := block.get(key), dict)]
    return {key: value for part in (*nests, block) for key, value in part.items()}


def _first(fields: Block, keys: tuple[str, ...]) -> str:
    return next((value for key in keys if isinstance(value := fields.get(key), str) and value), "")


def _inline(fields: Block) -> tuple[str | bytes, str] | None:
    """Return a block's base64 and its declared type, or None if it has no inline data."""
    mime, given = _first(fields, _MIMES), _first(fields, _DATA)
    if url := _DATA_URL.match(given):
        return given[url.end() :], url[1] or mime
    if isinstance(encoded := fields.get("base64"), str | bytes):
        return encoded, mime
    if fields["type"] == "text-plain" or fields.get("source_type") == "text":
        text = _first(fields, ("text",)).encode(errors="replace")
        return (base64.b64encode(text), mime or "text/plain") if text else None
    # A business record may well have the type "file", a `mime_type` and some `data`.
    is_block = fields["type"] != "file" or "mimeType" in fields or "source_type" in fields
    if is_block and mime and isinstance(encoded := fields.get("data"), str | bytes):
        return encoded, mime
    return None


def _decoded(encoded: str | bytes) -> bytes:
    """Decode base64, allowing line breaks, the URL-safe alphabet and missing padding."""
    try:
        raw = encoded.encode("ascii") if isinstance(encoded, str) else encoded
        raw = raw.translate(bytes.maketrans(b"-_", b"+/"), b"\r\n")
        return base64.b64decode(raw + b"=" * (-len(raw) % 4), validate=True)
    except ValueError:
        raise ValueError("its data is not base64") from None


def _mime(data: bytes, declared: str) -> str:
    """Return the file's type. Its bytes outweigh its label, as providers refuse a wrong one."""
    declared = _SAME.get(declared, declared) if re.fullmatch(_MIME, declared) else ""
    if _kind(declared) == "text" and _is_text(data):
        return declared
    found = filetype.guess_mime(data)
    # Words such as "BMW" and "GIFT" start like a format, whose header would hold a zero byte.
    if found and (found == "application/pdf" or b"\0" in data[:4096]):
        return _SAME.get(found, str(found))
    # Sound may have no header, and a PDF's may follow other bytes.
    if _kind(declared) in ("audio", "video") or (_kind(declared) == "pdf" and b"%PDF-" in data):
        return declared
    if _is_text(data):
        return "text/plain"
    return declared if declared and _kind(declared) != "text" else "application/octet-stream"


def _is_text(data: bytes) -> bool:
    with suppress(ValueError):
        return bool(decode_text(data))
    return False


def _kind(mime: str) -> MediaKind:
    if mime in IMAGES:
        return "image"
    if mime == "application/pdf":
        return "pdf"
    if mime.startswith(("audio/", "video/")):
        return "audio" if mime.startswith("audio/") else "video"
    return "text" if _TEXT.fullmatch(mime) else "other"


def _tokens(data: bytes, kind: MediaKind) -> int:
    """Estimate a file's tokens.

    Providers scale an image down to a fixed size, and read a page both as text and as an image.
    """
    match kind:
        case "image":
            return 1_600
        case "pdf":
            return 2_000 * (_pages(data) or 1 + len(data) // 50_000)
        case "audio" | "video":
            return len(data) // 500
        case "text":
            return estimate_tokens(json.dumps(decode_text(data), ensure_ascii=False))
    return 0


def _pages(pdf: bytes) -> int:
    """Count a PDF's pages, also inside compressed streams. Encryption hides those."""
    count = len(_PAGE.findall(pdf))
    for stream in islice(_PACKED.finditer(pdf), 200):
        packed = pdf[stream.end() : stream.end() + 100_000]
        with suppress(zlib.error):
            count += len(_PAGE.findall(zlib.decompressobj().decompress(packed, 500_000)))
    return count
