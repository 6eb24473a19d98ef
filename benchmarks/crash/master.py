"""A pre-fork server: it builds one agent, uses it, and forks the children that inherit it."""

import os
import secrets
import signal
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from langchain_core.messages import convert_to_messages

from benchmarks.crash.child import Child, Ending, Process, attempt, build, hear
from benchmarks.crash.scenario import ECHO, Job
from tests.support.endpoint import Endpoint, Reply, calls, says


class Master:
    """It runs a task of its own before each fork, and another beside each child."""

    def __init__(self, job: Job) -> None:
        self._process = Process(_serve, job)

    def ask(self, *command: Any) -> Any:
        self._process.pipe.send(command)
        return hear(self._process.pipe)

    def fork(self) -> Child:
        return Child(_Fork(self))

    def end(self) -> Ending:
        """Whether each of its own tasks got its own answer, and it outlived its children."""
        ending = self.ask("end")
        self._process.reap()
        self._process.pipe.close()
        return Ending("stuck", "The master died.") if ending.how == "killed" else ending


class _Fork:
    def __init__(self, master: Master) -> None:
        self.pipe, theirs = Pipe()
        self._master, self._pid = master, master.ask("fork", theirs)
        theirs.close()
        assert isinstance(self._pid, int), self._pid

    def send_signal(self, number: int) -> None:
        os.kill(self._pid, number)  # the id is its own until `reap`

    def reap(self) -> Any:
        self.send_signal(signal.SIGKILL)
        return self._master.ask("reap", self._pid)


@contextmanager
def over_http(job: Job) -> Iterator[Job]:
    """The job with its model behind a server, so that there are connections to inherit."""

    def reply(request: dict[str, Any]) -> Reply:
        said = job.scenario.reply(convert_to_messages(request["messages"]))
        wanted = [(call["name"], call["args"], call["id"]) for call in said.tool_calls]
        return calls(*wanted, piece=100) if wanted else says(said.text, piece=100)

    with Endpoint(reply) as endpoint:
        yield replace(job, model_url=endpoint.url)


def _serve(job: Job, pipe: Connection) -> None:
    host: Any = build(job)
    wrong: list[str] = []

    def own_task() -> None:
        word = secrets.token_hex(8)
        try:
            result = host.agent.run(ECHO + word)
            if result.answer != word:
                wrong.append(f"The master asked for {word}, and got {result}.")
        except Exception:
            wrong.append(traceback.format_exc())

    own_task()
    while True:
        match pipe.recv():
            case "fork", theirs:
                if not (pid := os.fork()):
                    try:
                        attempt(host, theirs)
                    finally:
                        os._exit(1)
                theirs.close()
                pipe.send(pid)
                own_task()
            case "reap", pid:
                pipe.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            case _:
                own_task()
                pipe.send(Ending("stuck", wrong[0]) if wrong else Ending("answered"))
                return
