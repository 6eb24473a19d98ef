"""Sorts a thread's tasks into lanes, each of which is one conversation.

A larger graph can run several tasks of one thread side by side. Each lane is replayed alone, and
the recording supplies what the gates had read of the others.
"""

from collections.abc import Sequence

from checkrein.state import journal
from checkrein.state.budget import Stop
from checkrein.state.database import Database
from checkrein.state.tasks import TaskInfo


def split_into_lanes(database: Database, roots: Sequence[TaskInfo]) -> list[list[TaskInfo]]:
    """Give each position in the graph a lane, and one more wherever two of its tasks overlap."""
    lanes: list[list[TaskInfo]] = []
    newest: dict[str, list[TaskInfo]] = {}
    for task in roots:
        lane = newest.get(task.place)
        if lane is None or (task.place and _ran_on(database, lane[-1], task)):
            lanes.append(lane := [])
            newest[task.place] = lane
        lane.append(task)
    return lanes


def _ran_on(database: Database, earlier: TaskInfo, later: TaskInfo) -> bool:
    """Return whether a task went on with its work after the later one had opened."""
    start = journal.find(database, later.id, "start")
    since = [e for e in journal.read(database, earlier.id) if start and e.number > start.number]
    return any(_is_own_work(each.record) for each in since)


def _is_own_work(record: journal.Record) -> bool:
    if record.kind == "stop":
        return record.data["stop"] not in (Stop.cancelled, Stop.superseded)
    return record.kind in ("model", "call") and not (record.data or {}).get("detached")
