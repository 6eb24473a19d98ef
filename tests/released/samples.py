"""Chooses the frozen storages on which a test runs. The test gets each as `sample`."""

import json
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def read_then(file):
    return json.loads(Path(f"{file}.json").read_text(encoding="utf-8"))


def stored(*patterns, holding=None):
    files = [file for pattern in patterns for file in sorted(HERE.glob(f"*/{pattern}"))]
    files = [file for file in files if not holding or holding in read_then(file)]
    marks = {".db": (), ".sql": pytest.mark.real}
    samples = [pytest.param(f, marks=marks[f.suffix], id=f"{f.parts[-2]}-{f.name}") for f in files]
    return pytest.mark.parametrize("sample", samples, indirect=True)
