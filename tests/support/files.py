"""Small real files, as the content blocks that bring them."""

import base64
import struct
import zlib

PDF = b"%PDF-1.4\n1 0 obj<</Type/Pages/Count 1>>endobj\n2 0 obj<</Type/Page>>endobj\n%%EOF\n"


def png(shade=0, side=8):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    head = struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    rows = zlib.compress((b"\0" + bytes([shade, 90, 200]) * side) * side)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", head) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def encoded(data):
    return base64.b64encode(data).decode()


def image(shade=0):
    return {"type": "image", "base64": encoded(png(shade)), "mime_type": "image/png"}


def file(data, mime_type, name):
    block = {"type": "file", "base64": encoded(data), "mime_type": mime_type}
    return block | {"extras": {"filename": name}}
