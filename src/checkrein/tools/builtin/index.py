"""A folder's passages in SQLite FTS5, kept in the user's cache and brought up to date by file.

Each transaction replaces whole files, so an interrupt loses at most one batch of work and
two processes at worst read the same file twice.
"""

import hashlib
import os
import sqlite3
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from checkrein.errors import StorageError
from checkrein.tools.builtin.folders import IN_PART, File, read, scan
from checkrein.tools.builtin.passages import Hit, Passage
from checkrein.tools.search.ranking import Ranking, rarity
from checkrein.tools.search.terms import STEMMER, is_character, terms

if TYPE_CHECKING:
    from checkrein.tools.builtin.vectors import Vectors

T = TypeVar("T")
ProgressCallback = Callable[[int, int], None]

FORMAT = 4  # raise it whenever the tables, the passages or the terms change

_SCHEMA = """
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS files (name TEXT PRIMARY KEY, stamp TEXT, skipped TEXT);
CREATE TABLE IF NOT EXISTS passages (id INTEGER PRIMARY KEY, file TEXT, section TEXT, text TEXT);
CREATE INDEX IF NOT EXISTS passages_of_file ON passages (file);
CREATE VIRTUAL TABLE IF NOT EXISTS words USING fts5(title, body, tokenize=ascii);
COMMIT;
"""
_CANDIDATES = """
SELECT file, section, text, title, body FROM
    (SELECT rowid AS id, title, body FROM words WHERE words MATCH ? ORDER BY rank LIMIT 100)
    JOIN passages USING (id)
"""
_SEARCHABLE = "SELECT name FROM files WHERE EXISTS (SELECT 1 FROM passages WHERE file = name)"
_WEIGHTS = (1.5, 1.0)  # of a term in the title and in the text
_MAX_TERMS = 64
_BATCH_SECONDS = 0.5


@dataclass(frozen=True)
class IndexReport:
    """How many files can be searched, how many of them were just read, and what was skipped."""

    files: int
    read: int
    skipped: dict[str, str]  # the reason, by file; a file that was read in part is here too

    def __str__(self) -> str:
        noun = "document" if self.files == 1 else "documents"
        lines = [f"{self.files:,} {noun} ({self.read:,} newly indexed)"]
        for name, why in list(self.skipped.items())[:10]:
            lines.append(f"Skipped {'part of ' if why.startswith(IN_PART) else ''}{name}: {why}")
        if len(self.skipped) > 10:
            lines.append(f"Skipped {len(self.skipped) - 10:,} more.")
        return "\n".join(lines)


class _Entry(NamedTuple):
    name: str
    stamp: str
    skipped: str
    rows: list[tuple[Passage, str, str]]  # with the terms of its title and of its text


class Index:
    def __init__(self, folder: Path, vectors: "Vectors | None" = None) -> None:
        self.folder = folder
        self._vectors = vectors
        self.report = IndexReport(0, 0, {})
        self._lock = threading.Lock()
        self._fresh_until = 0.0
        name = hashlib.sha256(os.fsencode(folder) + STEMMER.encode()).hexdigest()[:24]
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
        self._path = cache / "checkrein" / "documents" / f"{name}.v{FORMAT}.db"
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._path.parent).close()
        except OSError:  # a read-only home costs only the reuse
            self._scratch = tempfile.TemporaryDirectory(prefix="checkrein-")
            self._path = Path(self._scratch.name, "index.db")

    def refresh(self, progress: ProgressCallback | None = None) -> IndexReport:
        with self._lock:
            return self._repairing(lambda: self._refresh(progress))

    def search(self, query: str) -> list[Hit]:
        """The best passages for `query`, best first, from the folder as it is now."""

        def attempt() -> list[Hit]:
            with self._lock:
                if time.monotonic() >= self._fresh_until or not self._path.exists():
                    self._refresh(None)
            with self._connect() as db:
                hits = _search(db, query)
            return self._vectors.rank(query, hits) if self._vectors else hits

        return self._repairing(attempt)

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        if not self._path.exists():
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._path.touch(mode=0o600)
        with closing(sqlite3.connect(self._path, timeout=60, isolation_level=None)) as db:
            if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'words'").fetchone():
                db.executescript(_SCHEMA)
            yield db

    def _repairing(self, work: Callable[[], T]) -> T:
        try:
            try:
                return work()
            except sqlite3.DatabaseError as error:
                if error.sqlite_errorcode & 0xFF not in (
                    sqlite3.SQLITE_CORRUPT,
                    sqlite3.SQLITE_NOTADB,
                ):
                    raise
                self._path.unlink(missing_ok=True)  # only a cache: the documents have it all
                return work()
        except sqlite3.Error as error:
            raise StorageError(
                f"The index of {self.folder} cannot be used: {error}. "
                f"Check the disk's free space, or delete {self._path}."
            ) from error

    def _refresh(self, progress: ProgressCallback | None) -> IndexReport:
        started = time.monotonic()
        files, skipped = scan(self.folder)
        with self._connect() as db:
            known = dict(db.execute("SELECT name, stamp FROM files"))
            changed = sorted(name for name in files if known.get(name) != files[name].stamp)
            looked = time.monotonic() - started
            _store(db, [], gone=list(known.keys() - files.keys()))
            batch: list[_Entry] = []
            due = time.monotonic() + _BATCH_SECONDS
            for done, name in enumerate(changed, 1):
                batch.append(_entry(name, files[name]))
                if done == len(changed) or time.monotonic() > due:
                    _store(db, batch, gone=[])
                    batch, due = [], time.monotonic() + _BATCH_SECONDS
                    if progress:
                        progress(done, len(changed))
            skipped |= dict(db.execute("SELECT name, skipped FROM files WHERE skipped != ''"))
            searchable = {name for (name,) in db.execute(_SEARCHABLE)}
            if self._vectors:
                self._vectors.update(db, progress)
        # Looking for changes never takes more than a tenth of the time.
        self._fresh_until = time.monotonic() + (10 * looked if len(files) > 500 else 0)
        self.report = IndexReport(
            len(searchable), len(searchable.intersection(changed)), dict(sorted(skipped.items()))
        )
        return self.report


def _entry(name: str, file: File) -> _Entry:
    passages, skipped, lasting = read(file)
    stem = name.rpartition(".")[0] or name
    rows = [(p, _joined(f"{stem} {p.section}"), _joined(p.text)) for p in passages]
    return _Entry(name, file.stamp if lasting else "", skipped, rows)


def _joined(text: str) -> str:
    return " ".join(terms(text, characters=True))


def _store(db: sqlite3.Connection, entries: list[_Entry], gone: list[str]) -> None:
    if not entries and not gone:
        return
    db.execute("BEGIN IMMEDIATE")
    for name in [*gone, *(entry.name for entry in entries)]:
        if db.execute("DELETE FROM files WHERE name = ?", [name]).rowcount:
            ids = db.execute("DELETE FROM passages WHERE file = ? RETURNING id", [name]).fetchall()
            db.executemany("DELETE FROM words WHERE rowid = ?", ids)
    for name, stamp, skipped, rows in entries:
        db.execute("INSERT INTO files VALUES (?, ?, ?)", [name, stamp, skipped])
        for passage, title, body in rows:
            row = db.execute("INSERT INTO passages VALUES (NULL, ?, ?, ?)", [name, *passage])
            db.execute(
                "INSERT INTO words (rowid, title, body) VALUES (?, ?, ?)",
                [row.lastrowid, title, body],
            )
    db.execute("COMMIT")


def _search(db: sqlite3.Connection, query: str) -> list[Hit]:
    """FTS5 picks the candidates, but not their order: in a small folder it weighs most words 0."""
    asked = terms(query, characters=True)
    wanted = sorted(dict.fromkeys(asked), key=is_character)[:_MAX_TERMS]
    db.execute("BEGIN")
    (total,) = db.execute("SELECT count(*) FROM passages").fetchone()
    weights = {}
    for term in wanted:
        (count,) = db.execute("SELECT count(*) FROM words(?)", [f'"{term}"']).fetchone()
        if count:
            weights[term] = rarity(term, count, total)
    if not weights:
        return []
    # Terms too common to change the order are what makes a large folder slow to search.
    telling = [term for term in weights if weights[term] >= sorted(weights.values())[-12:][0]]
    rows = db.execute(_CANDIDATES, [" OR ".join(f'"{term}"' for term in telling)]).fetchall()
    fields = [(title.split(), body.split()) for *_, title, body in rows]
    # A passage that holds every word of the query scores about 1.
    whole = sum(weights.get(term, rarity(term, 0, total)) for term in wanted)
    hits = []
    for at, score in Ranking(fields, _WEIGHTS, only=weights).scores(weights).items():
        share = _adjusted(score, asked, weights, *fields[at]) / whole
        hits.append(Hit(share, rows[at][0], Passage(*rows[at][1:3])))
    return sorted((hit for hit in hits if hit.score), key=lambda hit: (-hit.score, *hit[1:]))


def _adjusted(
    score: float, asked: list[str], weights: dict[str, float], title: list[str], body: list[str]
) -> float:
    """`score`, raised by words that stand together as in the query and by covering more of it."""
    present = sorted(weights.keys() & {*title, *body})
    if all(map(is_character, present)) and 3 * len(present) < sum(map(is_character, asked)):
        return 0.0  # any two Chinese texts share a character or two
    for first, second in set(pairwise(asked)) & {*pairwise(body), *pairwise(title)}:
        score += 0.2 * min(weights.get(first, 0.0), weights.get(second, 0.0))
    return score * (1 + sum(weights[term] for term in present) / sum(weights.values()))
