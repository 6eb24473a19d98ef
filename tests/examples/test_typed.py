import runpy
from pathlib import Path

import pytest
from mypy import api
from support.checkout import ROOT

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples" / "typed.py"
MISTAKES = """
from examples.typed import build

result = build().run("Tea?")
print(result.output.units)
print(result.output and result.output.price)
print([event.text for event in build().stream("Tea?") if event.type == "call"])
"""


def test_the_example_runs(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert capsys.readouterr().out.count("42 units of tea") == 2


def test_strict_mypy_accepts_the_example_and_finds_each_misuse(tmp_path, monkeypatch):
    (mistakes := tmp_path / "mistakes.py").write_text(MISTAKES)
    monkeypatch.chdir(ROOT)  # to share the cache of `make lint`
    said, _, _ = api.run(["--strict", str(EXAMPLE), str(mistakes)])
    found = [line.partition(": error: ") for line in said.splitlines() if ": error: " in line]
    assert [Path(place).name for place, _, _ in found] == [f"mistakes.py:{n}" for n in (5, 6, 7)], (
        said
    )
    assert '"None"' in found[0][2] and '"Stock"' in found[1][2] and '"CallEvent"' in found[2][2]
