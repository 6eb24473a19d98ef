"""The statements that a task and each of its rounds send, counted in PostgreSQL's own log."""

import re

import psycopg

from benchmarks.workers.processes import Servers
from checkrein import Agent, Budget, tool
from checkrein.testing import ScriptedModel, call

_STATEMENT = re.compile(r"LOG:  (?:statement|execute [^:]*):")
_ROUNDS = 10


def count(servers: Servers) -> dict[str, float]:
    with psycopg.connect(servers.postgres, autocommit=True) as connection:
        connection.execute("ALTER ROLE CURRENT_USER SET log_statement = 'all'")
    _of_task(servers, "read", 0)  # makes the tables
    bare = _of_task(servers, "read", 0)
    return {"for a task with no call": bare} | {
        f"for each round with a {effect}": (_of_task(servers, effect, _ROUNDS) - bare) / _ROUNDS
        for effect in ("read", "write")
    }


def _of_task(servers: Servers, effect: str, rounds: int) -> int:
    def touch(order: int) -> str:
        """Do something with one order of the shop."""
        return "done"

    model = ScriptedModel([*(call("touch", order=n) for n in range(rounds)), "Done."])
    tools = [tool(touch, effect="read" if effect == "read" else "write")]
    log, budget = servers.folder / "postgres" / "log", Budget(steps=2 * _ROUNDS)
    with Agent(model, tools, writes="allow", budget=budget, storage=servers.for_workers) as agent:
        agent.storage.threads(limit=1)
        before = len(_STATEMENT.findall(log.read_text()))
        assert agent.run("Go.").answer == "Done."
        return len(_STATEMENT.findall(log.read_text())) - before
