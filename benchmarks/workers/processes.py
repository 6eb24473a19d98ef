"""Servers and workers of our own, on loopback, which can be killed without harm to any other."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Self

ROOT = Path(__file__).parents[2]


class Servers:
    """`names` are postgres, pgbouncer or redis. `.ci/services.sh install` provides them."""

    def __init__(self, *names: str) -> None:
        self._names = names
        self._folder = tempfile.TemporaryDirectory()
        self.folder = Path(self._folder.name)
        self._env = {"SERVICES_DIR": str(self.folder)}
        with ExitStack() as bound:
            for name in ("POSTGRES", "PGBOUNCER", "REDIS"):
                free = bound.enter_context(socket.create_server(("127.0.0.1", 0)))
                self._env[f"{name}_PORT"] = str(free.getsockname()[1])
        addresses = (line.partition("=")[2] for line in self.do("env").splitlines())
        self.postgres, self.pgbouncer, self.redis = addresses
        self.for_workers = self.pgbouncer if "pgbouncer" in names else self.postgres

    def do(self, *words: str) -> str:
        command = ["bash", str(ROOT / ".ci" / "services.sh"), *words]
        return subprocess.check_output(command, env=os.environ | self._env, text=True)

    def __enter__(self) -> Self:
        try:
            self.do("start", *self._names)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.do("stop", *self._names)
        self._folder.cleanup()


class Worker:
    """One `celery worker`. Its threads are all in this one process."""

    def __init__(self, app: str, threads: int, env: Mapping[str, str], log: Path) -> None:
        self.log = log
        command = [sys.executable, "-m", "celery", "--app", app, "worker", "--loglevel", "INFO"]
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [*command, f"--concurrency={threads}", "--without-mingle", "--without-gossip"],
                cwd=ROOT,
                env={**os.environ, **env},
                stdout=output,
                stderr=output,
            )
        self.pid = self._process.pid

    def is_ready(self) -> bool:
        if self._process.poll() is not None:
            raise RuntimeError(f"The worker has ended:\n{self.log.read_text()}")
        return " ready." in self.log.read_text()

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()


def wait_until(condition: Callable[[], object], seconds: float, every: float = 0.1) -> bool:
    give_up = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > give_up:
            return False
        time.sleep(every)
    return True
