import shutil
from contextlib import ExitStack, contextmanager

import pytest
from released.desk import OFFICE_PLANS, PLANS, Desk, Office
from released.samples import read_then
from support.command import invoke
from support.postgres import empty_database, sql

from checkrein.evals import replay


class Sample:
    """A copy of a frozen storage. `then` is what the release itself read in it."""

    def __init__(self, file, location):
        self.file, self.location, self.then = file, location, read_then(file)

    def pending(self, thread):
        return [action["id"] for action in self.then[thread]["tasks"][-1]["pending"]]

    def action(self, thread):
        [action] = self.then[thread]["actions"]
        return action["id"]

    @contextmanager
    def desk(self, thread, kind=Desk, *, replays=True, **changes):
        """The thread must show and replay both before and after what the test does with it."""
        desk = kind(self.location, thread, **changes)
        with desk.agent:
            self._inspect(desk)
            yield desk
            self._inspect(desk, replays)

    def _inspect(self, desk, replays=True):
        storage, before = desk.agent.storage, (desk.effects[:], desk.reads[:])
        shown = invoke("show", desk.thread, "--storage", self.location)
        assert shown.exit_code == 0, shown.output
        for task in storage.tasks(desk.thread):
            trace = storage.trace(task.id)
            views = (shown.stdout, trace.to_text(), trace.to_text(full=True), trace.to_html())
            request = trace.of("start")[0].data["request"]
            # A direct call and a late decision have no words of the user's.
            words = [request] if request in PLANS | OFFICE_PLANS else []
            words += [record.data["tool"] for record in trace.of("call")]
            assert all(word in view for word in words for view in views)
        report = replay(desk.agent, desk.thread)
        assert bool(report) == replays, report
        if not isinstance(desk, Office):  # how open work is split into tasks may change
            assert report.tasks == len(storage.tasks(desk.thread))
        assert (desk.effects, desk.reads) == before


@pytest.fixture
def sample(request, tmp_path):
    file = request.param
    with ExitStack() as stack:
        if file.suffix == ".sql":
            location = stack.enter_context(empty_database())
            sql(location, file.read_text(encoding="utf-8"))
        else:
            location = str(shutil.copy(file, tmp_path))
        yield Sample(file, location)
