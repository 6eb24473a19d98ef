"""Text files as people save them: with a byte order mark, in UTF-16, or in a legacy encoding."""

import re
from collections.abc import Iterator
from contextlib import suppress
from os import PathLike
from pathlib import Path

from checkrein.errors import UsageError

MAX_BYTES = 50_000_000

_CONTROL = re.compile("[\x00-\x08\x0e-\x19\x1c-\x1f]")
# Such lines say nothing about an encoding, and many of them would drown the few that do.
_PLAIN_LINE = re.compile(rb"^(?![ -~]*charset)[\t\r\x1b -~]*\n", re.M)


def read_text(path: str | PathLike[str]) -> str:
    """The text of a file, with `\\n` for line ends. Raises `UsageError` naming file and cause."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES // 10**6} MB; split it")
        return decode_text(data)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise UsageError(f"Cannot read {path}: {reason}.") from error


def decode_text(data: bytes, declared: str | None = None) -> str:
    """`data` as text, whatever its encoding. Raises `ValueError` if it is not text."""
    for encoding in _encodings(data, declared):
        with suppress(LookupError, ValueError):  # a server may declare any name
            text = data.decode(encoding, "replace").lstrip("\ufeff").rstrip("\x1a\x00")
            if _is_sound(text):
                return text.replace("\r\n", "\n").replace("\r", "\n")
    raise ValueError("it is not text in a known encoding; save it as UTF-8")


def _encodings(data: bytes, declared: str | None) -> Iterator[str]:
    yield "utf-8"
    if declared and declared.lower() not in ("iso-8859-1", "latin1"):  # from servers that guess
        yield declared
    import chardet

    yield chardet.detect(_PLAIN_LINE.sub(b"", data), prefer_superset=True)["encoding"] or ""


def _is_sound(text: str) -> bool:
    """A stray or cut-off byte does not spoil a file."""
    wide = len(text) - len(text.encode("ascii", "ignore"))
    return text.count("\ufffd") * 10 <= wide and _CONTROL.subn("", text)[1] <= 1 + len(text) / 50
