"""The release gate. It drops candidates that miss a threshold, and picks the best of the rest."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PrivateAttr

from checkrein.errors import UsageError
from checkrein.evals.fields import Fields
from checkrein.evals.files import check_version, read_yaml
from checkrein.evals.scores import Score
from checkrein.runtime.textfiles import read_text

MAX_TRIALS = 1_000


def _share(given: Any) -> Any:
    if isinstance(given, str) and given.strip().endswith(("%", "％")):
        try:
            return float(given.strip()[:-1]) / 100
        except ValueError:
            return given
    return given


Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_share)]


@dataclass(frozen=True)
class Verdict:
    """The gate's decision.

    Attributes:
        winner: The best candidate that passes, or None.
        margin: The winner's success rate minus `min_success`.
        lead: The winner's success rate minus that of the next candidate that passes.
        refusals: The reasons, for each candidate that does not pass.
    """

    winner: str | None
    margin: float | None
    lead: float | None
    refusals: dict[str, list[str]]

    @property
    def passed(self) -> bool:
        return self.winner is not None

    def __str__(self) -> str:
        lines = [f"{name} fails: {'; '.join(why)}." for name, why in self.refusals.items()]
        if self.winner is None:
            return "\n".join([*lines, "No candidate passes the gate."])
        lead = "" if self.lead is None else f", {self.lead:.2f} ahead of the next that passes"
        won = f"{self.winner} passes the gate with a margin of {self.margin:.2f}{lead}."
        return "\n".join([*lines, won])


class Gate(Fields):
    """The thresholds that a candidate must meet. One unauthorised write or leak always fails it.

    A figure that could not be measured fails its threshold.

    Attributes:
        min_success: The share of trials that pass. It is the only required field.
        min_success_lower_bound: The lower end of that share's 95% interval.
        min_pass_k: The share of cases that pass all their trials.
        min_agreement: The share of trials that agree with a person's outcome.
        max_violation_rate: The share of trials with a violation.
        max_ask_rate: The share of trials in which a person had to decide.
        max_p95_seconds: The 95th percentile of a trial's active time.
        max_cost: The mean cost of a trial, in US dollars.
        trials: The number of runs of each case, which `evaluate` must then use.
    """

    min_success: Share
    min_success_lower_bound: Share | None = None
    min_pass_k: Share | None = None
    min_agreement: Share | None = None
    max_violation_rate: Share | None = None
    max_ask_rate: Share | None = None
    max_p95_seconds: Annotated[float, Field(gt=0)] | None = None
    max_cost: Annotated[float, Field(ge=0)] | None = None
    trials: Annotated[int, Field(ge=1, le=MAX_TRIALS)] | None = None
    _file_hash: str | None = PrivateAttr(None)

    @classmethod
    def read(cls, path: str | PathLike[str]) -> Self:
        """Read a gate from a YAML or JSON file."""
        path = Path(path).expanduser()
        documents = read_yaml(path, read_text(path))
        if len(documents) != 1:
            raise UsageError(f"{path} must hold one gate, such as `min_success: 0.8`.")
        if isinstance(documents[0].value, dict):
            check_version(documents[0])
            for name, value in documents[0].value.items():
                if value is None:
                    raise documents[0].error("give it a value, or remove it", (name,))
        gate = documents[0].parse(cls)
        gate._file_hash = hashlib.sha256(path.read_bytes()).hexdigest()
        return gate

    @property
    def hash(self) -> str:
        """The SHA-256 of its file, or of its thresholds if it has none."""
        unused = {"max_ask_rate"} if self.max_ask_rate is None else None  # so 0.1.0's hashes match
        thresholds = self.model_dump_json(exclude=unused)
        return self._file_hash or hashlib.sha256(thresholds.encode()).hexdigest()

    def choose(self, candidates: Mapping[str, Score | float]) -> Verdict:
        """Pick the passing candidate with the highest success rate. A plain number is such a rate.

        A tie goes to the higher pass^k, then to the lower cost, then to the one named first.
        """
        scores = {n: s if isinstance(s, Score) else Score(success=s) for n, s in candidates.items()}
        refusals = {name: why for name, score in scores.items() if (why := self._refusals(score))}
        ranked = sorted(
            (name for name in scores if name not in refusals),
            key=lambda n: (-scores[n].success, -(scores[n].pass_k or 0), scores[n].cost or 0),
        )
        if not ranked:
            return Verdict(None, None, None, refusals)
        best, *others = (scores[name].success for name in ranked)
        lead = round(best - others[0], 9) if others else None
        return Verdict(ranked[0], round(best - self.min_success, 9) + 0.0, lead, refusals)

    def _refusals(self, score: Score) -> list[str]:
        why = [f"vetoed by {score.vetoes} unauthorised write(s) or leak(s)"] if score.vetoes else []
        measured = {
            "min_success": score.success,
            "min_success_lower_bound": score.interval[0] if score.interval else None,
            "min_pass_k": score.pass_k,
            "min_agreement": score.agreement,
            "max_violation_rate": score.violation_rate,
            "max_ask_rate": score.ask_rate,
            "max_p95_seconds": score.p95_seconds,
            "max_cost": score.cost,
        }
        for name, value in measured.items():
            if (limit := getattr(self, name)) is None:
                continue
            figure, least = name[4:].replace("_", " "), name.startswith("min")
            if value is None:
                why.append(f"{figure} was not measured, and {name} is {limit:g}")
            elif not (value - limit if least else limit - value) >= -1e-12:
                why.append(f"{figure} {value:.4g} is {'under' if least else 'over'} {limit:g}")
        return why
