"""Brings a storage to today's format."""

from checkrein.state.database import Database
from checkrein.state.tables import FORMAT, definitions


def migrate(database: Database, version: int, serial: str) -> None:
    """Upgrade from `version`, or from 0 for an empty database. The caller holds a transaction."""
    if version == FORMAT:
        return
    assert not version
    for statement in definitions(serial):
        database.rows(statement)
    database.rows("INSERT INTO rein_format VALUES (?)", (FORMAT,))
