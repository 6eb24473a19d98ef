"""How a run ended, and everything that it gathered."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic

from langchain_core.messages import BaseMessage, ToolMessage

from checkrein.events import OutputT
from checkrein.state import calls
from checkrein.state.actions import Action, Wait, as_action, in_ledger, pending_among, waiting_among
from checkrein.state.attachments import with_bodies
from checkrein.state.budget import WAITING, Stop, Usage
from checkrein.state.database import Database
from checkrein.state.history import receipt
from checkrein.state.results import whole_result
from checkrein.state.tasks import TaskInfo
from checkrein.trace.records import Trace, load_trace

_WAIT_IS_OVER = "Its wait is over. Continue it with the agent or the graph in which it paused."


@dataclass(frozen=True)
class Source:
    """A result that the answer cites."""

    id: str
    tool: str
    _message: ToolMessage = field(repr=False)
    _database: Database = field(repr=False, compare=False)
    _thread: str = field(default="", repr=False)

    def read(self) -> Any:
        """The whole stored record, also when the model saw only a page of it."""
        return with_bodies(
            self._database, self._thread, whole_result(self._database, self._message)
        )


@dataclass(frozen=True, kw_only=True)
class Result(Generic[OutputT]):
    """How a run ended. In a notebook, it is displayed as its trace.

    Attributes:
        stop: Why the run ended.
        answer: The answer. It is `None` unless `stop` is `answered`.
        output: The typed answer, or the result of `Agent.call`.
        detail: The reason for any other stop, in words.
        summary: What is known so far, with `Budget(summary=True)`.
        unverified: Whether the answer was given after a read had failed, or a requested write
            was not done.
        sources: The results that the answer cites, each with `id`, `tool` and `read()`.
        unknown_links: The answer's links and images that have no origin.
        pending: The actions that await a decision.
        waiting: The calls whose result comes later, each with `id`, `tool`, `args`, `note`,
            `thread_id`, `task_id`, `principal`, `created` and `expires`.
        actions: This task's writes in the ledger, and any unsettled ones of the thread.
        usage: What the task has spent.
        thread_id: The thread's id.
        task_id: The task's id.
        messages: All messages of the thread.
        trace: The task's redacted records.
    """

    stop: Stop
    answer: str | None
    output: OutputT | None
    detail: str | None
    summary: str | None
    unverified: bool
    sources: Sequence[Source]
    unknown_links: Sequence[str] = ()
    pending: Sequence[Action]
    waiting: Sequence[Wait] = ()
    actions: Sequence[Action]
    usage: Usage
    thread_id: str
    task_id: str
    messages: list[BaseMessage] = field(repr=False)
    trace: Trace = field(repr=False)

    @property
    def context(self) -> list[dict[str, Any]]:
        """For each step: the `tools` on offer, the `tokens`, and the `spans` that were cut."""
        turns = [record for record in self.trace.of("model") if record.data["context"]]
        return [{"step": record.step, **record.data["context"]} for record in turns]

    def _repr_html_(self) -> str:
        return self.trace._repr_html_()


def load_result(
    database: Database, task: TaskInfo, messages: list[BaseMessage], output_type: Any
) -> Result[Any]:
    assert task.stop
    ending = task.ending
    cited = dict.fromkeys(ending.get("sources", ()))
    for message in messages if cited else ():
        if isinstance(message, ToolMessage) and (source := receipt(message).get("source")) in cited:
            cited[source] = Source(
                str(source), message.name or "", message, database, task.thread_id
            )
    output = ending.get("output")
    if task.host == "call":
        output, output_type = with_bodies(database, task.thread_id, output), None
    rows = calls.of_task(database, task.id, task.thread_id)
    own = [row for row in rows if row.task == task.id]
    return Result(
        stop=task.stop,
        answer=ending.get("answer"),
        output=output_type(output) if output is not None and output_type else output,
        detail=_WAIT_IS_OVER if task.due and task.stop in WAITING else ending.get("detail"),
        summary=ending.get("summary"),
        unverified=ending.get("unverified", False),
        sources=[source for source in cited.values() if source],
        unknown_links=ending.get("unknown_links", []),
        pending=pending_among(own),
        waiting=waiting_among(own),
        actions=[as_action(row) for row in rows if in_ledger(row)],
        usage=task.usage,
        thread_id=task.thread_id,
        task_id=task.id,
        messages=list(messages),
        trace=load_trace(database, task.id, own),
    )
