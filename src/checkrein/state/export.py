"""What a storage holds about one person, as JSON to hand to them.

The agent's fixed instructions, its tools' artifacts and the names of other people are left out.
"""

import json
from collections.abc import Iterator
from datetime import UTC, datetime

from checkrein.state import calls, journal, tasks
from checkrein.state.actions import as_action, is_action
from checkrein.state.database import Database
from checkrein.state.deciders import find_decisions
from checkrein.state.principal import Principal
from checkrein.state.records import Json
from checkrein.state.threads import owned_by

_PINS = "SELECT pins FROM rein_threads WHERE id = ?"
_FILES = "SELECT id, body FROM rein_attachments WHERE thread = ?"
_OF_MESSAGE = ("content", "name", "tool_calls", "tool_call_id")


def export_person(database: Database, person: Principal) -> Json:
    decisions = [
        {"action": each.action, "decision": each.decision, "at": _time(each.at)}
        | {"reason": next(iter(each.reasons), None)}
        for made in find_decisions(database, person).values()
        for each in made
    ]
    threads = [_thread(database, thread) for thread in owned_by(database, person)]
    return {"id": person.id, "tenant": person.tenant, "threads": threads, "decisions": decisions}


def _thread(database: Database, thread: str) -> Json:
    pins = [json.loads(each or "{}") for (each,) in database.rows(_PINS, (thread,))]
    actions = map(as_action, filter(is_action, calls.of_thread(database, thread)))
    return {
        "id": thread,
        "tasks": [_task(database, task) for task in tasks.of_thread(database, thread)],
        "actions": [
            {name: getattr(each, name) for name in ("id", "tool", "args", "status", "result")}
            | {"task": each.task_id, "created": _time(each.created)}
            for each in actions
        ],
        "pins": [pin for by_agent in pins for each in by_agent.values() for pin in each],
        "attachments": dict(database.rows(_FILES, (thread,))),
    }


def _task(database: Database, task: tasks.TaskInfo) -> Json:
    large = database.rows("SELECT source, body FROM rein_results WHERE task = ?", (task.id,))
    return {
        "id": task.id,
        "roles": sorted(task.principal.roles),
        "instructions": task.overrides.instructions,
        "stop": task.stop and task.stop.value,
        "updated": _time(task.updated),
        "usage": vars(task.usage),
        "messages": [*_messages(database, task.id)],
        "large_results": {source: json.loads(body) for source, body in large},
        "sub_agents": [_task(database, each) for each in tasks.children(database, task.id)],
    }


def _messages(database: Database, task: str) -> Iterator[Json]:
    """Yield what was said, unredacted. The journal has it for every host, and for every branch."""
    for stored in journal.read(database, task):
        raw, kind = stored.raw, stored.record.kind
        said = [*raw.get("history", ())] if kind == "start" else []
        if kind == "start" and "request" in raw:
            said.append({"type": "human", "data": {"content": raw["request"]}})
        elif kind == "shown":
            said.append({"type": "ai", "data": {"content": raw["text"]}})
        elif kind in ("model", "call") and "message" in raw:
            said.append(raw["message"])
        for each in (each for each in said if each["type"] != "system"):
            fields = {name: each["data"][name] for name in _OF_MESSAGE if each["data"].get(name)}
            yield {"type": each["type"], "at": _time(stored.record.at), "content": ""} | fields


def _time(at: float | None) -> str | None:
    return None if at is None else datetime.fromtimestamp(at, UTC).isoformat(timespec="seconds")
