"""Chooses the frozen storages on which a test runs. The test gets each as `sample`."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from support.postgres import sql

HERE = Path(__file__).parent


def read_then(file):
    return json.loads(Path(f"{file}.json").read_text(encoding="utf-8"))


def execute(location, statement):
    """Runs one statement past checkrein, so that an old storage stays in its format."""
    if "://" in location:
        return sql(location, statement)
    with closing(sqlite3.connect(location, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


def stored(*patterns, holding=None, releases="*"):
    files = [file for pattern in patterns for file in sorted(HERE.glob(f"{releases}/{pattern}"))]
    files = [file for file in files if not holding or holding in read_then(file)]
    marks = {".db": (), ".sql": pytest.mark.real}
    samples = [pytest.param(f, marks=marks[f.suffix], id=f"{f.parts[-2]}-{f.name}") for f in files]
    return pytest.mark.parametrize("sample", samples, indirect=True)


def in_old_format(*patterns, holding=None):
    """As `stored`, for the releases whose storage formats are 1 and 2."""
    return stored(*patterns, holding=holding, releases="0.[12].0")
