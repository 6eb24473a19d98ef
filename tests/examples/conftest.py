import importlib

import pytest
from support.checkout import ROOT

from checkrein.evals import Gate, evaluate, read_cases
from checkrein.models.absence import without_model
from checkrein.testing import ScriptedModel


@pytest.fixture
def example(monkeypatch, no_backoff):
    """An example's own agent, on a scripted model."""
    monkeypatch.delenv("OPEN_METEO", raising=False)

    def build(name, script, **changes):
        with without_model():
            agent = importlib.import_module(f"examples.{name}.agent").agent
        return agent.replace(model=ScriptedModel(script), **changes)

    return build


@pytest.fixture
def meets_its_cases(example):
    """A case that no model could pass would make the published figures meaningless."""

    def check(name, scripts):
        folder = ROOT / "examples" / name
        gate = Gate.read(folder / "gate.yaml")
        for case in read_cases(folder / "cases.yaml"):
            report = evaluate(example(name, scripts[case.id]), [case], gate=gate, trials=1)
            assert report.passed, report

    return check
