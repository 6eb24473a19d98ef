"""Encrypts what a storage holds.

A database that has a `Cipher` seals every string that is bound to a statement, and opens every
sealed string that comes back. So a new table or query is covered with no code of its own. Equal
strings are sealed alike (AES-SIV), which keeps `=`, `IN`, joins and unique keys working. A query
must not otherwise look into a string: no `LIKE`, and no meaning in the order of texts.

The data key is random and never changes. It is stored wrapped by the user's key.
"""

import secrets
from binascii import a2b_base64, b2a_base64
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Self

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM, AESSIV
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt
from langgraph.checkpoint.serde.base import CipherProtocol

from checkrein.errors import StorageError

# The strings that stay as they are, because statements spell them out. They are part of the
# storage format: a value that is stored sealed would not be found once it stood here.
CLEAR_WORDS = frozenset(
    {
        *("", "*", "start", "resume", "secret", "read", "write", "agent", "call", "graph"),
        *("pending", "approved", "started", "waiting", "paused", "unknown", "retry", "done"),
        *("not_done", "rejected", "expired", "withdrawn", "shadowed", "undone"),
        *("answered", "awaiting_approval", "awaiting_result", "outcome_unknown", "halted"),
        *("model_error", "spend_cap", "cancelled", "superseded"),
    }
)
SEALED = "~1"  # starts a sealed string
_NONCE, _SALT, _SIV_KEY, _GCM_KEY = 12, 16, 64, 32  # bytes
_SHORT, _REMEMBERED = 200, 4096  # ids come in statement after statement, so their seals are kept


class Cipher(CipherProtocol):
    """The data key of one storage. `encrypt` and `decrypt` are for LangGraph's serializer."""

    def __init__(self, data_key: bytes | None = None) -> None:
        self._key = data_key or secrets.token_bytes(_SIV_KEY + _GCM_KEY)
        self._texts, self._blobs = AESSIV(self._key[:_SIV_KEY]), AESGCM(self._key[_SIV_KEY:])
        self._seal_short = lru_cache(_REMEMBERED)(self.seal)
        self._open_short = lru_cache(_REMEMBERED)(self.open)

    def seal(self, text: str) -> str:
        return SEALED + _as_text(self._texts.encrypt(f":{text}".encode(), None))  # never empty

    def open(self, sealed: str) -> str:
        try:
            return self._texts.decrypt(a2b_base64(sealed[len(SEALED) :]), None)[1:].decode()
        except (InvalidTag, ValueError):
            raise _damaged() from None

    def seal_values(self, values: Sequence[Any]) -> list[Any]:
        return [
            (self._seal_short if len(each) < _SHORT else self.seal)(each)
            if isinstance(each, str) and each not in CLEAR_WORDS
            else each
            for each in values
        ]

    def open_values(self, values: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(
            [
                (self._open_short if len(each) < _SHORT else self.open)(each)
                if isinstance(each, str) and each.startswith(SEALED)
                else each
                for each in values
            ]
        )

    def encrypt(self, plaintext: bytes) -> tuple[str, bytes]:
        return "aesgcm", _encrypted(self._blobs, plaintext)

    def decrypt(self, ciphername: str, ciphertext: bytes) -> bytes:
        try:
            return _decrypted(self._blobs, ciphertext)
        except (InvalidTag, ValueError):
            raise _damaged() from None

    def wrapped(self, key: bytes) -> str:
        """Return the data key in a form that only `key` opens."""
        salt = secrets.token_bytes(_SALT)
        return _as_text(salt + _encrypted(_derived(key, salt), self._key))

    @classmethod
    def unwrapped(cls, wrapped: str, key: bytes) -> Self | None:
        """Return None if `key` is not the one that wrapped it."""
        try:
            stored = a2b_base64(wrapped)
            return cls(_decrypted(_derived(key, stored[:_SALT]), stored[_SALT:]))
        except (InvalidTag, ValueError):
            return None


def _derived(key: bytes, salt: bytes) -> AESGCM:
    return AESGCM(Scrypt(salt, length=_GCM_KEY, n=2**14, r=8, p=1).derive(key))


def _encrypted(key: AESGCM, data: bytes) -> bytes:
    nonce = secrets.token_bytes(_NONCE)
    return nonce + key.encrypt(nonce, data, None)


def _decrypted(key: AESGCM, data: bytes) -> bytes:
    return key.decrypt(data[:_NONCE], data[_NONCE:], None)


def _as_text(data: bytes) -> str:
    return b2a_base64(data, newline=False).decode()


def _damaged() -> StorageError:
    return StorageError(
        "An encrypted value in the storage is damaged, or another program has changed it. "
        "Restore the storage from a backup."
    )
