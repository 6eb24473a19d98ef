"""Today's public interface holds all that each release's did."""

import json
from pathlib import Path

import pytest
from released.interface import describe, losses

FROZEN = sorted(Path(__file__).parent.glob("*/interface.json"))
# Each has its upgrade step in the changelog.
CHANGED = {"checkrein.Storage.threads: the default of tenant was None and is Ellipsis"}
A, B = "a POSITIONAL_OR_KEYWORD required", "b POSITIONAL_OR_KEYWORD 1"


@pytest.mark.parametrize("file", FROZEN, ids=lambda file: file.parent.name)
def test_nothing_that_a_release_offered_is_lost(file):
    released, today = json.loads(file.read_text(encoding="utf-8")), describe()
    assert [name for name in released if name not in today] == []
    lost = [f"{name}: {loss}" for name in released for loss in losses(released[name], today[name])]
    assert {*lost} <= CHANGED


@pytest.mark.parametrize(
    ("now", "loss"),
    [
        ([A], "b is gone"),
        ([A, "c POSITIONAL_OR_KEYWORD 0", B], "b has moved"),
        ([A, "b KEYWORD_ONLY 1"], "b was POSITIONAL_OR_KEYWORD and is KEYWORD_ONLY"),
        ([A, "b POSITIONAL_OR_KEYWORD 2"], "the default of b was 1 and is 2"),
        ([A, B, "c KEYWORD_ONLY required"], "c is new and required"),
        (["a POSITIONAL_OR_KEYWORD 0", B, "c KEYWORD_ONLY None"], None),
    ],
)
def test_only_a_signature_that_breaks_a_caller_is_a_loss(now, loss):
    assert next(losses({"parameters": [A, B]}, {"parameters": now}), None) == loss
