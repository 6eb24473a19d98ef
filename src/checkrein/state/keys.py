"""The user's key: opening a storage with it, encrypting one that has data, and changing it.

Each change is one transaction, so an interruption leaves the storage as it was.
"""

import copy
import os

from checkrein.errors import StorageError, ThreadBusy, UsageError
from checkrein.state import counters
from checkrein.state.cipher import Cipher
from checkrein.state.database import Database, not_encrypted
from checkrein.state.origins import within_thread
from checkrein.state.sealing import Sealing, checkpoints_of, put_all
from checkrein.state.tables import TABLES, columns, primary_key

VARIABLE = "CHECKREIN_KEY"
_SHORTEST = 16
_SEALED_TABLES = [name for name in TABLES if name not in ("rein_format", "rein_key")]


def checked_key(key: object, name: str = "key") -> bytes:
    if not isinstance(key, str | bytes) or len(key) < _SHORTEST:
        raise UsageError(
            f"{name} is a secret string of at least {_SHORTEST} characters. Make one with "
            'python -c "import secrets; print(secrets.token_urlsafe())"'
        )
    return key.encode(errors="surrogatepass") if isinstance(key, str) else key


def given_key(key: object) -> bytes | None:
    """Return the key that was passed, or else that of the environment."""
    if key is not None:
        return checked_key(key)
    return checked_key(os.environ[VARIABLE], VARIABLE) if VARIABLE in os.environ else None


def unlock(database: Database, key: bytes | None, *, create: bool) -> None:
    """Give a database that has just been opened its cipher. With `create`, encrypt an empty one."""
    made = None
    if key and create and not _wrapped(database) and _is_empty(database):
        with database.transaction(durable=True):
            database.lock_tables(["rein_key", "rein_threads"])
            if not _wrapped(database) and _is_empty(database):
                made = _encrypt(database, key)
    if key or _wrapped(database):
        database.cipher = made or _cipher(database, key)
        database.saver.use(database.cipher)


def _wrapped(database: Database) -> str | None:
    return next((each for (each,) in database.raw_rows("SELECT wrapped FROM rein_key")), None)


def _is_empty(database: Database) -> bool:
    return not any(database.raw_rows(f"SELECT 1 FROM {name} LIMIT 1") for name in _SEALED_TABLES)


def _cipher(database: Database, key: bytes | None) -> Cipher:
    if not (wrapped := _wrapped(database)):
        raise not_encrypted(database.name)
    if not key:
        raise StorageError(
            f"{database.name} is encrypted, and no key was given, so nothing was changed. "
            f"Pass Storage(..., key=...), or set {VARIABLE}."
        )
    if not (cipher := Cipher.unwrapped(wrapped, key)):
        raise StorageError(
            f"{database.name} is encrypted with another key, so nothing was changed. "
            f"Check the key that is passed, or {VARIABLE}."
        )
    return cipher


def change_key(database: Database, old: bytes, new: bytes) -> bool:
    """Wrap the data key anew. Return False if an earlier call has already done that."""
    with database.transaction(durable=True):
        database.lock_tables(["rein_key"])
        if (wrapped := _wrapped(database)) and Cipher.unwrapped(wrapped, new):
            return False
        database.raw_rows("UPDATE rein_key SET wrapped = ?", [_cipher(database, old).wrapped(new)])
    return True


def encrypt(database: Database, key: bytes) -> bool:
    """Encrypt a database that is open with no cipher. Return False if `key` already opens it."""
    with database.transaction(durable=True):
        database.lock_tables(["rein_key", *_SEALED_TABLES])
        if _wrapped(database):
            _cipher(database, key)
            return False
        if database.rows("SELECT 1 FROM rein_leases WHERE expires >= {now} LIMIT 1"):
            raise ThreadBusy(
                f"{database.name} is in use by a run, so nothing was changed. "
                "Stop all workers, and try again."
            )
        _encrypt(database, key)
    return True


def _encrypt(database: Database, key: bytes) -> Cipher:
    cipher = Cipher()
    counters.forget_writes(database)
    for table in _SEALED_TABLES:
        _seal_table(database, table, cipher)
    (sealing := copy.copy(database.saver)).use(cipher)
    writes = sealing.blob_tables[0].name
    threads = f"SELECT thread_id FROM checkpoints UNION SELECT thread_id FROM {writes}"
    for (thread,) in database.raw_rows(threads):
        _seal_checkpoints(database, thread, sealing, cipher)
    database.raw_rows("INSERT INTO rein_key VALUES (?)", [cipher.wrapped(key)])
    return cipher


def _seal_table(database: Database, table: str, cipher: Cipher) -> None:
    """Seal one row at a time, so that the memory needed does not depend on the rows' size."""
    key, names = primary_key(table), columns(table)
    where = " AND ".join(f"{name} = ?" for name in key)
    select = f"SELECT {', '.join(names)} FROM {table} WHERE {where}"
    update = f"UPDATE {table} SET {', '.join(f'{name} = ?' for name in names)} WHERE {where}"
    for which in database.raw_rows(f"SELECT {', '.join(key)} FROM {table}"):
        row = dict(zip(names, database.raw_rows(select, which)[0], strict=True))
        if table == "rein_origins":
            row["token"] = within_thread(row["thread"], row["token"])
        database.raw_rows(update, [*cipher.seal_values([*row.values()]), *which])


def _seal_checkpoints(database: Database, thread: str, sealing: Sealing, cipher: Cipher) -> None:
    def sealed(channel: str, kind: str, value: bytes) -> tuple[str, str, bytes]:
        name, encrypted = cipher.encrypt(value)
        return sealing.stored_name(thread), f"{kind}+{name}", encrypted

    checkpoints = checkpoints_of(database.saver, thread)
    sealing.blob_tables[0].rewrite(database, thread, sealed)
    Sealing.delete_thread(database.saver, thread)
    put_all(sealing, checkpoints)
