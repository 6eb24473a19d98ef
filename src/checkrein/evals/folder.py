"""An evaluation's folder. The plan is written first, then each sample, and the report last.

A folder with the same plan and no report holds an interrupted evaluation, which goes on. Any other
evaluation in it is moved aside and never reused, because code can change while its hashes do not.
"""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from checkrein.errors import StorageError, UsageError
from checkrein.evals.files import FORMAT
from checkrein.evals.scores import Sample
from checkrein.evals.violations import Violation
from checkrein.trace.export import json_text

PLAN, SAMPLES, REPORT, TRACES = "plan.json", "samples.jsonl", "report.json", "trials.db"
_MARK = {"checkrein_evaluation": FORMAT}
_FILES = (SAMPLES, REPORT, TRACES, f"{TRACES}-wal", f"{TRACES}-shm", PLAN)


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def held(self, plan: dict[str, Any], fresh: bool) -> Iterator[None]:
        with ExitStack() as held:
            with self._explained():
                self.path.mkdir(0o700, parents=True, exist_ok=True)
                held.enter_context(FileLock(self.path / ".lock", timeout=0))
                self._prepare(json.loads(json.dumps(_MARK | plan)), fresh)
            yield

    def _prepare(self, plan: dict[str, Any], fresh: bool) -> None:
        present = [self.path / name for name in _FILES if (self.path / name).exists()]
        earlier = self._stored_plan()
        if earlier == plan and not fresh and self.path / REPORT not in present:
            return
        if present and "checkrein_evaluation" not in earlier:
            raise UsageError(f"{present[0]} is not from an evaluation. Use another folder.")
        if present:
            places = (self.path / "earlier" / str(number) for number in count(1))
            (aside := next(place for place in places if not place.exists())).mkdir(parents=True)
            for file in present:
                file.rename(aside / file.name)
        self.write(PLAN, plan)

    def _stored_plan(self) -> dict[str, Any]:
        try:
            return dict(json.loads((self.path / PLAN).read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return {}

    def samples(self) -> Iterator[Sample]:
        file = self.path / SAMPLES
        for line in file.read_bytes().split(b"\n") if file.exists() else ():
            try:
                fields = json.loads(line)
            except ValueError:
                continue  # cut short by a crash, so its trial runs again
            del fields["format"], fields["passed"]
            fields["violations"] = [Violation(**each) for each in fields["violations"]]
            yield Sample(**fields)

    def add(self, sample: Sample) -> None:
        line = _encoded({"format": FORMAT, "passed": sample.passed, **asdict(sample)})
        with self._explained(), (self.path / SAMPLES).open("a+b") as file:
            if file.tell():
                file.seek(-1, 2)
                line = line if file.read(1) == b"\n" else b"\n" + line
            file.write(line)

    def write(self, name: str, value: Any) -> None:
        with self._explained():
            (draft := self.path / f".{name}.part").write_bytes(_encoded(value, indent=2))
            draft.replace(self.path / name)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Timeout:
            raise UsageError(
                f"Another evaluation is running in {self.path}. Wait, or use another folder."
            ) from None
        except OSError as error:
            reason = error.strerror
            raise StorageError(f"The folder {self.path} cannot be written: {reason}.") from None


def _encoded(value: Any, indent: int | None = None) -> bytes:
    return f"{json_text(value, indent)}\n".encode()
