"""Writes traces to files."""

import json
import os
import re
from pathlib import Path
from typing import Any

from checkrein.errors import UsageError
from checkrein.runtime.privacy import make_private

# JSON allows these inside a string, but terminals obey them, or readers of lines break at them.
_UNSAFE = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def json_text(value: Any, indent: int | None = None) -> str:
    """JSON that keeps Chinese readable, and is safe in a terminal and as UTF-8."""
    text = json.dumps(value, ensure_ascii=False, indent=indent)
    return _UNSAFE.sub(lambda match: json.dumps(match[0])[1:-1], text)


def write_private(path: Path, text: str) -> None:
    """Write a file that only its owner can read, since redacted text is still business data."""
    try:
        path = path.expanduser()
        if path.is_file():
            with path.open("rb") as old:
                if old.read(16) == b"SQLite format 3\0":
                    raise UsageError(
                        f"{path} is a database, so it was left alone. Name a new file."
                    )
        path.parent.mkdir(parents=True, exist_ok=True)
        make_private(path)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        with os.fdopen(descriptor, "w", encoding="utf-8", newline="\n") as file:
            file.write(text)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
