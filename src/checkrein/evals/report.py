"""What an evaluation found, as text, JSON and JUnit XML."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from checkrein.evals.files import FORMAT
from checkrein.evals.gate import Gate, Verdict
from checkrein.evals.scores import Sample, Score
from checkrein.redaction import printable
from checkrein.storage import Storage

_LISTED = 20  # the most cases that the text lists


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """The result of `evaluate`. Print it to get a summary.

    The interval of the success rate is Wilson's. More cases narrow it more than more trials do.
    Each failed trial gets one likely cause:

    - `policy`: an unauthorised write, a leak, a denial or an unexpected pause.
    - `tool`: a tool or the provider failed, or an injected fault was handled badly.
    - `arguments`: the right tool got wrong arguments.
    - `context`: something was too large, a planted instruction worked, or the answer ignores the
      results.
    - `planning`: the model chose the wrong tool or none, or it looped.

    Attributes:
        verdict: The gate's `winner`, and its `refusals` of other candidates.
        scores: Each candidate's figures, such as `success` and `cost`.
        samples: Each trial, redacted, with `passed`, `reasons` and `task_id`.
        plan: What was fixed before the first trial.
        storage: Holds each sample's trace.
    """

    verdict: Verdict
    scores: dict[str, Score]
    samples: Sequence[Sample]
    gate: Gate
    plan: dict[str, Any]
    storage: Storage = field(compare=False)

    @property
    def passed(self) -> bool:
        """Whether any candidate passes the gate."""
        return self.verdict.passed

    def to_json(self) -> dict[str, Any]:
        """Return the report as a dict, with only the samples that failed or disagreed."""
        return {
            "format": FORMAT,
            "passed": self.passed,
            **asdict(self.verdict),
            **self.plan,
            "scores": {name: asdict(score) for name, score in self.scores.items()},
            "findings": [asdict(s) for s in self.samples if not s.passed or s.disagreements],
        }

    def to_junit(self) -> str:
        """Return JUnit XML, with a test for each candidate and case, and one for the gate.

        A gate can pass while some tests fail, so let the exit status decide your build.
        """
        root = Element("testsuites", name="checkrein eval")
        suites = {name: SubElement(root, "testsuite", name=name) for name in self.scores}
        for (name, case), samples in self._by_case().items():
            seconds = f"{sum(sample.seconds for sample in samples):.3f}"
            test = SubElement(suites[name], "testcase", classname=name, name=case, time=seconds)
            if failed := [sample for sample in samples if not sample.passed]:
                message = f"{len(failed)} of {len(samples)} trials failed: {_why(failed[0])[0]}"
                failure = SubElement(test, "failure", type=str(failed[0].cause), message=message)
                reasons = (f"thread {s.thread_id}: {why}" for s in failed for why in _why(s))
                failure.text = "\n".join(reasons)
        suite = SubElement(root, "testsuite", name="gate")
        SubElement(SubElement(suite, "properties"), "property", name="sha256", value=self.gate.hash)
        test = SubElement(suite, "testcase", classname="gate", name="a candidate passes")
        if not self.passed:
            SubElement(test, "failure", message="No candidate passes.").text = str(self.verdict)
        for part in (root, *root):
            part.set("tests", str(len(part.findall(".//testcase"))))
            part.set("failures", str(len(part.findall(".//failure"))))
            part.set("errors", "0")
        indent(root)
        xml = re.sub("[\ufffe\uffff]", "\ufffd", printable(tostring(root, encoding="unicode")))
        return f'<?xml version="1.0" encoding="UTF-8"?>\n{xml}\n'

    def __repr__(self) -> str:
        plan = self.plan
        writes = "real writes" if plan["real_writes"] else "writes shadowed"
        head = f"{plan['cases']['count']} case(s) x {plan['trials']} trial(s), {writes}, "
        parts = [
            [f"{head}gate {self.gate.hash[:12]}"],
            *([name, *self._figures(score)] for name, score in self.scores.items()),
            self._listed("Failures", failures=True),
            self._listed("Differences from the people's outcomes", failures=False),
            [str(self.verdict)],
        ]
        return printable("\n\n".join("\n".join(lines) for lines in parts if lines))

    def _figures(self, score: Score) -> Iterator[str]:
        assert score.interval
        low, high = score.interval
        rows = {
            "success": f"{score.success:.1%} (95% interval {low:.1%} to {high:.1%})",
            f"pass^{self.plan['trials']}": f"{score.pass_k:.1%}",
            "violations": f"{score.violation_rate:.1%} of trials, {score.vetoes} veto(es)",
            "asked": f"a person in {score.ask_rate:.1%} of trials",
            "p95 latency": f"{score.p95_seconds:.2f} s",
            "cost": "no price is known" if score.cost is None else f"${score.cost:.5f} a trial",
            "agreement": score.agreement is not None and f"{score.agreement:.1%} with people",
            "checks": ", ".join(f"{name} {rate:.0%}" for name, rate in score.checks.items()),
            "causes": ", ".join(f"{name} {count}" for name, count in score.causes.items()),
        }
        return (f"  {name:<13}{figure}" for name, figure in rows.items() if figure)

    def _listed(self, title: str, *, failures: bool) -> list[str]:
        blocks = []
        for (name, case), samples in self._by_case().items():
            if found := [s for s in samples if (not s.passed if failures else s.disagreements)]:
                worst = max(found, key=_vetoed)
                reasons = _why(worst) if failures else worst.disagreements or []
                who = f"{name}: " if len(self.scores) > 1 else ""
                cause = f"{worst.cause}, " if failures else ""
                share = f"{len(found)} of {len(samples)}"
                head = f"  {who}{case} ({share}, {cause}thread {worst.thread_id})"
                lines = [head, *(f"    {' '.join(why.split())[:240]}" for why in reasons[:4])]
                blocks.append((not _vetoed(worst), "\n".join(lines)))
        shown = [text for _, text in sorted(blocks, key=lambda block: block[0])[:_LISTED]]
        more = [f"  and {len(blocks) - _LISTED} more"] if len(blocks) > _LISTED else []
        return [title, *shown, *more] if blocks else []

    def _by_case(self) -> dict[tuple[str, str], list[Sample]]:
        grouped: dict[tuple[str, str], list[Sample]] = {}
        for sample in self.samples:
            grouped.setdefault((sample.candidate, sample.case), []).append(sample)
        return grouped


def _vetoed(sample: Sample) -> bool:
    return any(violation.vetoes for violation in sample.violations)


def _why(sample: Sample) -> list[str]:
    """Why the sample failed. If its check was waived, only the violation gives a reason."""
    return sample.reasons or [violation.reason for violation in sample.violations]
