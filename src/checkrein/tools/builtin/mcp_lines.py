"""Limits the length of a line that a local MCP server writes, by means of a text codec.

The SDK's stdio transport collects a line of any length, and takes neither a limit nor a stream.
Its only hook is the name of an encoding, and Python finds a name only in its process-wide registry.
The codec is UTF-8 under a name of our own, so it affects nothing else. The other way would be to
rewrite the transport, with its handling of processes on each platform.
"""

import codecs
import functools
from collections.abc import Callable
from encodings import utf_8
from typing import Any


@functools.cache
def checked_utf8(check: Callable[[int], None]) -> str:
    """Register an encoding that passes the current line's length to `check`. Return its name."""

    class Decoder(utf_8.IncrementalDecoder):
        length = 0

        def decode(self, data: Any, final: bool = False) -> str:
            _, newline, rest = data.rpartition(b"\n")
            self.length = len(rest) + (0 if newline else self.length)
            check(self.length)
            return super().decode(data, final)

    name = f"checkrein_lines_{id(check)}"
    codec = codecs.CodecInfo(utf_8.encode, utf_8.decode, incrementaldecoder=Decoder, name=name)
    codecs.register({name: codec}.get)
    return name
