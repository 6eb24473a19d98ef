"""Text files as people save them: with a byte order mark, in UTF-16, or in a legacy encoding."""

import re
from os import PathLike
from pathlib import Path

from checkrein.errors import UsageError

MAX_BYTES = 50_000_000
_LEAST_CONFIDENCE = 0.005  # chardet gives less to damaged text, which it would read as nonsense
# Such lines say nothing about an encoding, and rows of numbers would drown a table's header.
_PLAIN_LINE = re.compile(rb"^[\t\r -~]*\n", re.MULTILINE)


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


def decode_text(data: bytes) -> str:
    """`data` as text, whatever its encoding. Raises `ValueError` if it is not text."""
    import chardet

    data = re.sub(rb"\x1b\[[\d;]*m", b"", data)  # the colours of saved terminal output
    found = chardet.detect(
        _PLAIN_LINE.sub(b"", data),
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        max_bytes=len(data) + 1,
        prefer_superset=True,
        no_match_encoding=None,
    )
    if not found["encoding"] or found["confidence"] < _LEAST_CONFIDENCE:
        raise ValueError("it is not text in a known encoding; save it as UTF-8")
    text = data.decode(found["encoding"], "replace").lstrip("\ufeff").rstrip("\x1a\x00")
    return text.replace("\r\n", "\n").replace("\r", "\n")
