"""Imported once by the process that children are forked from, so that each starts warm."""

import gc
import tempfile
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from benchmarks.crash.hosts import HOSTS
from benchmarks.crash.master import over_http
from benchmarks.crash.scenario import Host, Job, Scenario
from benchmarks.crash.service import Client, Service


def _rehearse(host: Host) -> None:
    with Service() as service, tempfile.TemporaryDirectory() as folder:
        path, scenario = str(Path(folder, "runs.db")), Scenario(host, "plain", "approval")
        with over_http(Job(scenario, path, Client(service.port, "rehearsal"))) as job:
            program = HOSTS[host](job)
            while not program.advance():
                pass


_rehearse("facade")
_rehearse("guarded")
if find_spec("deepagents"):
    import_module("deepagents")
if find_spec("psycopg"):
    import_module("checkrein.state.postgres")
gc.collect()
gc.freeze()  # or else a child's first collection copies every page
