"""The programs in each release's manual run on today's code."""

import multiprocessing
import os
from pathlib import Path

import pytest
from support.endpoint import Endpoint
from support.manual import run_program

pytestmark = pytest.mark.slow

PROGRAMS = sorted(Path(__file__).parent.glob("*/manual/*.txt"))
# The upgrade steps of the changelog, for the programs that need one.
WITH_STORAGE = ('[refund], writes="allow")', '[refund], writes="allow", storage=":memory:")')
UPGRADES = {
    "0.2.0/manual/docs-delegation.txt": WITH_STORAGE,
    "0.2.0/manual/docs-writes.txt": WITH_STORAGE,
}


@pytest.mark.parametrize("file", PROGRAMS, ids=lambda file: f"{file.parts[-3]}-{file.stem}")
def test_a_released_program_runs(file, tmp_path):
    if step := UPGRADES.get("/".join(file.parts[-3:])):
        text, file = file.read_text(encoding="utf-8"), tmp_path / "upgraded.txt"
        file.write_text(text.replace(*step), encoding="utf-8")
    # Each program has a process of its own, forked from one that has done the slow imports.
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["checkrein.agent", "langchain_openai"])
    with Endpoint("Done.") as endpoint, processes.Pool(1) as pool:
        given = (file, tmp_path, {**os.environ, **endpoint.env()})
        failure = pool.apply_async(run_program, given).get(timeout=300)
    assert not failure, failure
