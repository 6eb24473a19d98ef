"""Who said what in a thread, indexed so that finding a value costs the same at any length.

It holds the user's words, the model's arguments, trusted fields and sensitive values. It lies
beside the messages, which a host may trim and which a sub-agent does not have.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from checkrein.runtime.digests import digest
from checkrein.state.addresses import MAX_LENGTH, canonical, is_part_of, pieces, stands_whole
from checkrein.state.database import Database

Speaker = Literal["user", "model"]
_CANDIDATES = 32  # texts that are read for one piece of a value
_PIECES = 4
_ROWS = 200  # in one statement


@dataclass(frozen=True)
class OriginIndex:
    database: Database
    thread: str

    def has(self, name: str) -> bool:
        query = "SELECT 1 FROM rein_words WHERE thread = ? AND name = ?"
        return bool(self.database.rows(query, (self.thread, name)))

    def add_words(self, speaker: Speaker, name: str, texts: Sequence[str]) -> None:
        body = _storable("\n".join(texts))
        tokens = [*pieces(body), *(_whole(text) for text in texts if speaker == "model")]
        self._add((f"{speaker}:{token}", name, None) for token in tokens)
        self.database.rows(  # last, since it says that the rest is there
            "INSERT INTO rein_words VALUES (?, ?, ?) ON CONFLICT DO NOTHING",
            (self.thread, name, body),
        )

    def add_fields(self, fields: Iterable[tuple[str, str, str]]) -> None:
        """Each as its value, an argument that it may fill, and where it stood."""
        self._add((f"field:{digest(canonical(value))}", arg, note) for value, arg, note in fields)

    def add_secrets(self, values: Iterable[str]) -> None:
        self._add(("secret", digest(value), _storable(value)) for value in values)

    def _stored(self, token: str) -> str:
        return within_thread(self.thread, token) if self.database.cipher else token

    def _add(self, rows: Iterable[tuple[str, str, str | None]]) -> None:
        left = [(self.thread, self._stored(token), *rest) for token, *rest in dict.fromkeys(rows)]
        for start in range(0, len(left), _ROWS):
            some = left[start : start + _ROWS]
            self.database.rows(
                "INSERT INTO rein_origins (thread, token, name, note) VALUES "
                f"{', '.join(['(?, ?, ?, ?)'] * len(some))} ON CONFLICT DO NOTHING",
                [value for row in some for value in row],
            )

    def user_said(self, value: str) -> bool:
        if len(value) > MAX_LENGTH:
            return False
        found = self._candidates("user", pieces(canonical(value)), None)
        return any(stands_whole(value, text) for texts in found for text in texts)

    def field(self, value: str, argument: str | None) -> tuple[str | None, bool]:
        """Where it first stood as a trusted field, and whether the model had written it before."""
        rows = self.database.rows(
            "SELECT name, seq, note FROM rein_origins WHERE thread = ? AND token = ? ORDER BY seq",
            (self.thread, self._stored(f"field:{digest(canonical(value))}")),
        )
        for name, seq, note in rows:
            if argument in (None, name):
                return note, self._model_wrote(value, seq)
        return None, False

    def _model_wrote(self, value: str, before: int) -> bool:
        if any(self._candidates("model", [_whole(value)], before)):
            return True
        found = [*self._candidates("model", pieces(canonical(value)), before)]
        texts = min(found, key=len, default=[])
        # With too many to read, it may have.
        return len(texts) > _CANDIDATES or any(is_part_of(value[:MAX_LENGTH], t) for t in texts)

    def _candidates(
        self, speaker: Speaker, tokens: Sequence[str], before: int | None
    ) -> Iterator[list[str]]:
        """The newest texts that hold each of the longest pieces."""
        for token in sorted(tokens, key=len, reverse=True)[:_PIECES]:
            rows = self.database.rows(
                "SELECT (SELECT body FROM rein_words WHERE thread = o.thread AND name = o.name) "
                "FROM rein_origins AS o WHERE thread = ? AND token = ? AND seq < ? "
                f"ORDER BY seq DESC LIMIT {_CANDIDATES + 1}",
                (self.thread, self._stored(f"{speaker}:{token}"), before or 2**62),
            )
            yield [body or "" for (body,) in rows]

    def secrets(self) -> list[str]:
        query = "SELECT note FROM rein_origins WHERE thread = ? AND token = 'secret'"
        return [note for (note,) in self.database.rows(query, (self.thread,))]


def within_thread(thread: str, token: str) -> str:
    """Return a token as an encrypted storage has it: sealed differently in each thread.

    Otherwise anyone who can both chat and read the storage could look words up in others' threads.
    """
    return token if token == "secret" else f"{_scope(thread)}:{token}"


@lru_cache(256)
def _scope(thread: str) -> str:
    return digest(thread)[:16]


def _whole(value: str) -> str:
    """Equal for the spellings that a tool is likely to take for one value."""
    value = canonical(value.strip()).casefold()
    with suppress(ValueError):
        value = str(float(value)) if len(value) < 16 else value
    return f"={digest(value)}"


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode()
