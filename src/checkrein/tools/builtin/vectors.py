"""Search by meaning: a vector for each passage, stored in the index under a digest of its text.

So an edit costs only the passages that it changed, and an interrupt at most one batch.
"""

import hashlib
import sqlite3
from collections.abc import Callable, Sequence

import numpy as np
from langchain_core.embeddings import Embeddings
from numpy.typing import ArrayLike, NDArray

from checkrein.errors import CheckreinError
from checkrein.redaction import redact_text
from checkrein.tools.builtin.passages import Hit, Passage
from checkrein.tools.search.terms import terms

MAX_PASSAGES = 200_000

_SCHEMA = """
CREATE TABLE IF NOT EXISTS vectors (model BLOB, text BLOB, vector BLOB, PRIMARY KEY (model, text))
"""
# An `Embeddings` object has no name to go by, so a model is known by what it makes of this.
_PROBE = "Which model is this? 这是哪个模型？"
_BATCH = 10  # the most that some providers take at once
# In standard deviations of similarity: what a perfect match of the words is worth, and what it
# is worth to hold a code from the query, since to a model all part numbers look alike.
_WORDS, _CODE = 1.5, 4.0


class Vectors:
    def __init__(self, embeddings: Embeddings) -> None:
        self._embeddings = embeddings
        [self._probe] = _unit(lambda: embeddings.embed_documents([_PROBE]))
        self._stamps: list[tuple[str, str]] | None = None
        self._loaded: tuple[list[tuple[str, Passage]], NDArray[np.float32]] = [], self._probe

    def update(self, db: sqlite3.Connection, progress: Callable[[int, int], None] | None) -> None:
        stamps = db.execute("SELECT name, stamp FROM files ORDER BY name").fetchall()
        if stamps == self._stamps:
            return
        rows = db.execute("SELECT DISTINCT file, section, text FROM passages").fetchall()
        if len(rows) > MAX_PASSAGES:
            raise CheckreinError(
                f"The folder has over {MAX_PASSAGES:,} passages. "
                "Choose a smaller one, or search without embeddings."
            )
        texts = [f"{file}: {section}\n{text}" for file, section, text in rows]
        stored = self._stored(db, {_digest(text): text for text in texts}, progress)
        matrix = np.array([np.frombuffer(stored[_digest(text)], np.float32) for text in texts])
        self._loaded = [(file, Passage(*passage)) for file, *passage in rows], matrix
        self._stamps = stamps

    def rank(self, query: str, by_words: list[Hit]) -> list[Hit]:
        """The best passages by their meaning and their words together."""
        places, matrix = self._loaded
        if not places:
            return []
        similarity = matrix @ _unit(lambda: [self._embeddings.embed_query(query)])[0]
        # Each model has its own range of similarities, so they are measured by their spread.
        scores = (similarity - similarity.min()) / max(similarity.std(), 0.01)
        codes = {term for term in terms(query) if len(term) > 2 and any(map(str.isdigit, term))}
        words = {
            (file, passage): _WORDS * score + _CODE * bool(codes.intersection(terms(passage.text)))
            for score, file, passage in by_words
        }
        scores += [words.get(place, 0.0) for place in places]
        return [Hit(float(scores[at]), *places[at]) for at in np.argsort(-scores)[:100]]

    def _stored(
        self,
        db: sqlite3.Connection,
        texts: dict[bytes, str],
        progress: Callable[[int, int], None] | None,
    ) -> dict[bytes, bytes]:
        """The vectors of `texts`. Those that are missing are made, and all others are deleted."""
        db.execute(_SCHEMA)
        model = self._model(db)
        stored = dict(db.execute("SELECT text, vector FROM vectors WHERE model = ?", [model]))
        gone = [(model, digest) for digest in stored.keys() - {*texts, _digest(_PROBE)}]
        _write(db, "DELETE FROM vectors WHERE model = ? AND text = ?", gone)
        # Texts of like length need the least padding.
        missing = sorted(texts.keys() - stored.keys(), key=lambda digest: len(texts[digest]))
        for at in range(0, len(missing), _BATCH):
            batch = missing[at : at + _BATCH]
            made = self._embed([texts[digest] for digest in batch])
            stored.update(zip(batch, made, strict=True))
            rows = [(model, digest, stored[digest]) for digest in batch]
            _write(db, "REPLACE INTO vectors VALUES (?, ?, ?)", rows)
            if progress:
                progress(at + len(batch), len(missing))
        return stored

    def _embed(self, texts: list[str]) -> list[bytes]:
        return [row.tobytes() for row in _unit(lambda: self._embeddings.embed_documents(texts))]

    def _model(self, db: sqlite3.Connection) -> bytes:
        """Its key. A provider's vectors for one text differ a little from call to call."""
        probes = db.execute("SELECT model, vector FROM vectors WHERE text = ?", [_digest(_PROBE)])
        for model, vector in probes.fetchall():
            probe = np.frombuffer(vector, np.float32)
            if probe.shape == self._probe.shape and probe @ self._probe > 0.999:
                return bytes(model)
        row = _digest(self._probe.tobytes().hex()), _digest(_PROBE), self._probe.tobytes()
        db.execute("REPLACE INTO vectors VALUES (?, ?, ?)", row)
        return row[0]


def _unit(embed: Callable[[], ArrayLike]) -> NDArray[np.float32]:
    try:
        vectors = np.array(embed(), np.float32)
        lengths: NDArray[np.float32] = np.linalg.norm(vectors, axis=1, keepdims=True)
    except Exception as error:  # each provider has its own
        cause = redact_text(f"{type(error).__name__}: {error}")[:300]
        raise CheckreinError(f"The embedding model failed. {cause}") from error
    vectors /= lengths.clip(1e-9)
    return vectors


def _write(db: sqlite3.Connection, statement: str, rows: Sequence[tuple[bytes, ...]]) -> None:
    db.execute("BEGIN IMMEDIATE")
    db.executemany(statement, rows)
    db.execute("COMMIT")


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()[:16]
