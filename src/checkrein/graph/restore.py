"""Makes a checkpoint from the journal, where a run has ended before it could store one.

An agent's runner stores a checkpoint only when its task pauses or stops. Until then, each event's
record holds the change that it made to the state.
"""

from dataclasses import dataclass, field
from typing import Any

from langchain_core.messages import BaseMessage, ToolMessage

from checkrein.state import journal
from checkrein.state.database import Database
from checkrein.state.records import load_tool_message, load_update
from checkrein.state.schema import Update
from checkrein.state.tasks import TaskInfo


@dataclass
class Unsaved:
    """What a task's checkpoint lacks."""

    update: Update = field(default_factory=dict)
    node: str | None = None  # the last node whose change is in `update`
    messages: list[BaseMessage] = field(default_factory=list)
    # Results of the step that was under way. `execute_tools` finds them again when it is rerun.
    results: dict[str, ToolMessage] = field(default_factory=dict)

    def add(self, update: Update) -> None:
        self.messages += [*self.finished_results, *update.pop("messages")]
        self.node, self.results = update.pop("node"), {}
        self.update |= update

    @property
    def finished_results(self) -> list[BaseMessage]:
        """The results in the order of their calls. They are recorded as they end."""
        order = [call["id"] for call in self.update.get("calls", ())]
        place: Any = lambda result: (*order, result.tool_call_id).index(result.tool_call_id)  # noqa: E731
        return sorted(self.results.values(), key=place)


def read_unsaved(database: Database, task: TaskInfo) -> Unsaved:
    found = Unsaved()
    for stored in journal.read(database, task.id, task.unsaved or 0):
        if stored.record.kind == "call" and not stored.record.data.get("detached"):
            result = load_tool_message(stored.raw)
            found.results[result.tool_call_id] = result
        elif "update" in stored.raw:
            update = load_update(stored.raw)
            if update["node"] == "model":  # the step before it has ended, whatever had held it up
                update = {"calls": [], "stop": None, "detail": None} | update
            found.add(update)
    return found
