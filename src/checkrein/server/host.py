"""The agent or guard that is served, with the functions that the application gave for it."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from fastapi import Request
from fastapi.concurrency import run_in_threadpool

from checkrein import Action, Agent, CheckreinError, Guard, Principal, Storage, StorageError
from checkrein.server import access
from checkrein.server.problems import log, not_found

if TYPE_CHECKING:
    from checkrein.guard.catalogue import ToolInfo
    from checkrein.state.tasks import TaskInfo


async def called(function: Callable[..., Any], *args: Any) -> Any:
    """Call one of the application's functions, which may be async or may block."""
    if inspect.iscoroutinefunction(function):
        return await function(*args)
    result = await run_in_threadpool(function, *args)
    return await result if inspect.isawaitable(result) else result


@dataclass(frozen=True)
class Host:
    served: Agent[Any] | Guard
    authenticate: Callable[[Request], Any]
    deps_for: Callable[[Principal], Any] | None
    continue_graph: Callable[["TaskInfo"], object] | None
    facts: Callable[[Action], Any] | None
    trusted_origins: Collection[str]

    @property
    def storage(self) -> Storage:
        return self.served.storage

    @property
    def agent(self) -> Agent[Any]:
        """For the routes that a guard does not get."""
        assert isinstance(self.served, Agent)
        return self.served

    @cached_property
    def tools(self) -> Mapping[str, "ToolInfo"]:
        return self.served.describe_tools()

    def is_approver(self, user: Principal) -> bool:
        return any({*each.approvers} & {*user.roles} for each in self.tools.values())

    async def deps(self, principal: Principal) -> Any:
        return await called(self.deps_for, principal) if self.deps_for else None

    async def recover(self, **which: Any) -> None:
        """Go on with whatever is due. If that fails, the next round of the timer tries again."""
        try:
            await self.served.arecover(
                deps_for=self.deps_for, continue_graph=self.continue_graph, **which
            )
        except Exception:
            log.exception("Recovery failed.")

    def can_continue(self, task: "TaskInfo") -> bool:
        if task.host == "graph":
            return self.continue_graph is not None
        return task.host == "call" or isinstance(self.served, Agent)

    def _current(self, action: Action) -> Action:
        """Give a pending action today's approvers, since a deployment may have changed them."""
        if action.status != "pending":
            return action
        return replace(action, approvers=self.served.decision_terms(action).approvers)

    def actions(self, thread_id: str | None, **which: Any) -> list[Action]:
        """Do as `storage.actions` does, with today's approvers. It blocks."""
        return [*map(self._current, self.storage.actions(thread_id, **which))]

    def find_action(self, action_id: str) -> Action | None:
        try:
            return self._current(self.storage.action(action_id))
        except StorageError:
            raise
        except CheckreinError:
            return None

    def action(self, action_id: str, user: Principal) -> Action:
        """Return an action that the user may see. It blocks."""
        if (found := self.find_action(action_id)) and access.may_see(user, found):
            return found
        raise not_found("action")

    def find_tasks(self, thread_id: str) -> list["TaskInfo"]:
        try:
            return self.storage.tasks(thread_id)
        except StorageError:
            raise
        except CheckreinError:
            return []

    def tasks(self, thread_id: str, user: Principal) -> list["TaskInfo"]:
        """Return the tasks of a thread that the user may read. It blocks."""
        if (found := self.find_tasks(thread_id)) and access.may_read_thread(
            user, found[0].principal
        ):
            return found
        raise not_found("thread")
