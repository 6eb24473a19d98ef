"""Empty databases on the server that `.ci/services.sh` starts."""

import os
import secrets
from contextlib import contextmanager

import pytest


def service(name):
    if address := os.getenv(f"CHECKREIN_TEST_{name}"):
        return address
    return pytest.skip('run `.ci/services.sh start` and `eval "$(.ci/services.sh env)"` first')


def sql(address, statement):
    import psycopg

    with psycopg.connect(address, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


@contextmanager
def empty_database(options=""):
    server, name = service("POSTGRES"), f"test_{secrets.token_hex(6)}"
    sql(server, f"CREATE DATABASE {name} {options}")
    try:
        yield f"{server.rpartition('/')[0]}/{name}"
    finally:
        sql(server, f"DROP DATABASE {name} WITH (FORCE)")


def pooled(address):
    """The same database, through PgBouncer in transaction mode."""
    return f"{service('PGBOUNCER').rpartition('/')[0]}/{address.rpartition('/')[2]}"
