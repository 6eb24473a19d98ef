"""One reply for each step of a task, however often and by however many it is asked for.

A crash can lose checkpoints that the ledger has outrun, and under a bare graph two processes can
reach one step together. A second reply could word the same write differently and so repeat it.
The first reply leads everyone to the same actions, which the ledger carries out once.
"""

from collections.abc import Callable
from typing import Any

from langchain_core.messages import AIMessage, message_to_dict, messages_from_dict

from checkrein.graph.run import Run
from checkrein.graph.turn import Turn
from checkrein.models.reading import read_reply
from checkrein.state import gauges
from checkrein.state.budget import RESUMABLE
from checkrein.state.ledger import acted_since
from checkrein.state.schema import Task
from checkrein.state.tasks import find_tasks
from checkrein.tools.arguments import digest
from checkrein.trace.records import load_raw


def agreed_turn(task: Task, run: Run, ask: Callable[[], Turn]) -> Turn:
    if run.setup.writes == "off":
        return ask()
    database, name = run.setup.database, f"reply:{task['id']}:{task['step'] + 1}"
    earlier = gauges.read(database, name)
    if earlier and _is_binding(task, run):
        return _recorded(earlier, task, run)
    turn = ask()
    mine = _mark(message_to_dict(turn.raw))

    def settle(now: Any, _: float) -> tuple[str, str]:
        return (mine, mine) if now == earlier else (now, now)

    first = gauges.change(database, name, settle, task["thread"])
    return turn if first == mine else _recorded(first, task, run)


def _is_binding(task: Task, run: Run) -> bool:
    """A finished task may be rewound and asked anew, but not to before one of its writes."""
    [stored] = find_tasks(run.setup.database, "id = ?", task["id"])
    unfinished = stored.stop is None or stored.stop in RESUMABLE
    return unfinished or acted_since(run.setup.database, task["id"], task["step"] + 1)


def _mark(message: dict[str, Any]) -> str:
    parts = ("content", "tool_calls", "invalid_tool_calls", "additional_kwargs")
    return digest([message["data"].get(part) or None for part in parts])


def _recorded(mark: str, task: Task, run: Run) -> Turn:
    records = load_raw(run.setup.database, task["id"], "model", task["step"] + 1)
    found = [
        raw["message"] for raw in records if "message" in raw and _mark(raw["message"]) == mark
    ]
    [message] = messages_from_dict(found[:1])
    assert isinstance(message, AIMessage)
    writes = [name for name, each in run.setup.toolbox.contracts.items() if each.effect == "write"]
    return Turn(message, read_reply(message, run.setup.schemas, writes))
