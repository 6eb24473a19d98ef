"""The node of somebody else's graph in which a guard runs, and the task that it opens there."""

import asyncio
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig

from checkrein.errors import NotOwner
from checkrein.graph.entry import request_in
from checkrein.graph.position import GraphPosition, levels_of, outermost_checkpoint
from checkrein.guard.config import GuardConfig
from checkrein.guard.context import CallContext, open_context
from checkrein.guard.opening import open_task
from checkrein.guard.request import RunHandle, RunRequest
from checkrein.runtime.digests import digest
from checkrein.runtime.langgraph import runtime_in
from checkrein.runtime.media import Bodies, detached
from checkrein.state import tasks
from checkrein.state.attachments import keep_bodies
from checkrein.state.records import Started, TaskOverrides
from checkrein.state.tasks import NewTask, TaskInfo

BY_MIDDLEWARE = "run:"  # starts the name of a request that the middleware has seen come in
_TOOLS = "tools"  # the node in which `create_agent` runs a tool, and so a sub-agent

Tell = Callable[[CallContext, Sequence[TaskInfo]], object]


@dataclass
class HostNode:
    """One run of a node: who calls it, and where it stands. Opening a task uses the database.

    With `in_agent`, the node is one of a `create_agent` graph, all of whose nodes are one place.
    """

    guard: GuardConfig
    config: RunnableConfig
    loop: asyncio.AbstractEventLoop | None
    in_agent: bool = False

    @cached_property
    def settings(self) -> dict[str, Any]:
        return self.config.get("configurable", {})

    @cached_property
    def outer(self) -> tuple[str, ...]:
        """The levels above the node's own graph."""
        return levels_of(self.settings)[:-1]

    @cached_property
    def position(self) -> GraphPosition:
        return GraphPosition(self.outer if self.in_agent else levels_of(self.settings))

    @property
    def is_sub_agent(self) -> bool:
        return self.in_agent and (_TOOLS in self.position.path or not self.position.hears_user)

    @cached_property
    def _asker(self) -> RunRequest:
        runtime = runtime_in(self.settings)
        return request_in(self.settings, runtime and runtime.context, self.guard, "")

    def request(self, name: str) -> RunRequest:
        """Return who is calling. With no thread id, the request `name` is a thread of its own."""
        thread = self.settings.get("thread_id") or digest([self._asker.principal.key, name])[:16]
        return replace(self._asker, thread_id=str(thread))

    def open(
        self, name: str, message: BaseMessage, earlier: int, tell: Tell, **more: Any
    ) -> CallContext:
        """Open the task of the request `name`, or find it. `tell` is part of the same event."""
        guard, request, inline = self.guard, self.request(name), Bodies()
        whose: Any = {"thread": request.thread_id, "principal": request.principal}
        whose["agent"] = guard.name
        new = NewTask(
            opening=self._opening(name),
            host="graph",
            has_deps=request.deps is not None,
            place=self.position.place,
            sender=outermost_checkpoint(self.settings) or secrets.token_hex(8),
            is_nested=self.in_agent and bool(self.outer),
            **whose,
        )
        facts: Any = {"earlier": earlier, "pinned": guard.snapshot, "overrides": TaskOverrides()}
        started = Started(0, request=detached(message, inline), **facts, **whose)

        def told(context: CallContext, before: Sequence[TaskInfo]) -> dict[str, Any]:
            keep_bodies(guard.database, request.thread_id, inline)
            tell(context, before)
            return {}

        handle = RunHandle(self.loop)
        more |= {"tell": told, "hears_user": self.position.hears_user and not self.in_agent}
        return open_task(guard, request, handle, new, started, is_message=True, **more)[0]

    def find(self, name: str) -> TaskInfo | None:
        thread = self.request(name).thread_id
        return tasks.opened_by(self.guard.database, thread, self._opening(name))

    def _opening(self, name: str) -> str:
        return f"{self.position.place}[{name}]"

    def callers_task(self) -> TaskInfo | None:
        """Return the task that the middleware has opened for the agent above this sub-agent."""
        path, thread = self.position.path, self.settings.get("thread_id")
        if _TOOLS not in path or not thread:
            return None
        start = f"{'|'.join(path[: path.index(_TOOLS)])}[{BY_MIDDLEWARE}"
        found = tasks.current(self.guard.database, str(thread))
        return next((task for task in reversed(found) if task.opening.startswith(start)), None)

    def join(self, task: TaskInfo, **more: Any) -> CallContext:
        """Return the context of a task that is already open, or raise `NotOwner`."""
        request = replace(self.request(""), thread_id=task.thread_id)
        if request.principal.key != task.principal.key:
            raise NotOwner(
                f"Thread {task.thread_id!r} belongs to another principal. "
                "Give each run of the graph its context, also when it resumes."
            )
        return open_context(
            self.guard, request, RunHandle(self.loop), task, hears_user=False, **more
        )
