"""Testing an agent before a release: cases, a release gate, replay and a canary split."""

from checkrein.evals.canary import in_canary
from checkrein.evals.casefiles import read_cases
from checkrein.evals.cases import Case
from checkrein.evals.gate import Gate
from checkrein.evals.playback import Replay, replay
from checkrein.evals.report import Report
from checkrein.evals.rollout import Rollout, judge_release
from checkrein.evals.runner import evaluate
from checkrein.models.absence import without_model

__all__ = [
    "Case",
    "Gate",
    "Replay",
    "Report",
    "Rollout",
    "evaluate",
    "in_canary",
    "judge_release",
    "read_cases",
    "replay",
    "without_model",
]
