"""The public methods that `Guard` and `Agent` share: each checks its arguments, and runs."""

import asyncio
import os
from collections.abc import Callable, Collection, Coroutine, Mapping
from functools import cached_property, partial
from typing import Any, Generic, Self, TypeVar, Unpack, overload

from checkrein.errors import UsageError
from checkrein.events import OutputT
from checkrein.guard import action_commands
from checkrein.guard.catalogue import ToolInfo, describe_tools
from checkrein.guard.config import GuardConfig
from checkrein.guard.decisions import decisions_for, decisions_from
from checkrein.guard.direct import plain_call
from checkrein.guard.graph_tasks import ContinueGraph
from checkrein.guard.quota_use import QuotaUse, read_quotas
from checkrein.guard.recovery import DepsFor, made_deps, recover
from checkrein.guard.request import (
    CallOptions,
    DecideOptions,
    QuotaScope,
    ResumeOptions,
    RunHandle,
    RunRequest,
    UndoOptions,
    check_keywords,
    message_id,
    request_of,
)
from checkrein.guard.rulings import DecisionTerms, terms_of
from checkrein.guard.runner import Runner
from checkrein.result import Result
from checkrein.runtime.concurrency import check_real_threads, on_agent_loop, run_sync
from checkrein.runtime.settings import (
    NAMES,
    NONE,
    SECONDS,
    TEXT,
    check_settings,
    function_of,
    instance_of,
)
from checkrein.runtime.shutdown import catch_sigterm
from checkrein.state.actions import Action
from checkrein.state.budget import RESUMABLE, WAITING
from checkrein.state.database import check_readable
from checkrein.state.principal import Principal, as_names
from checkrein.storage import Storage

T = TypeVar("T")
Location = str | os.PathLike[str] | Storage | None
Work = Callable[[RunHandle], Coroutine[Any, Any, T]]  # a run that has been checked, and not begun


def blocking(work: Work[T]) -> T:
    """Run `work` on the agent loop, and block until it ends."""
    return run_sync(work(handle := RunHandle()), on_exit=handle.leave_to_recover)


async def awaited(work: Work[T]) -> T:
    """Run `work` on the agent loop. Its async tools and hooks run on the caller's loop."""
    return await on_agent_loop(work(RunHandle(asyncio.get_running_loop())))


def prepare_process(config: GuardConfig) -> None:
    check_real_threads()
    if config.makes_writes and not config.is_temporary:
        catch_sigterm()


class Operations(Generic[OutputT]):
    """The methods that `Guard` and `Agent` have in common."""

    _location: Location
    _runner: Runner

    @cached_property
    def storage(self) -> Storage:
        """The `Storage` that holds the threads and actions."""
        return self._location if isinstance(self._location, Storage) else Storage(self._location)

    def call(
        self, tool: str, args: Mapping[str, Any] | None = None, **options: Unpack[CallOptions]
    ) -> Result[Any]:
        """Make one call through the gates, approval and the ledger, with no model.

        It takes `thread_id`, `principal`, `request_id`, `deps`, `budget` and `config`.
        """
        return blocking(self._call(tool, args, options))

    async def acall(
        self, tool: str, args: Mapping[str, Any] | None = None, **options: Unpack[CallOptions]
    ) -> Result[Any]:
        return await awaited(self._call(tool, args, options))

    def resume(self, thread_id: str, **options: Unpack[ResumeOptions]) -> Result[OutputT]:
        """Continue a task after a pause, a crash, a halt or a settled action.

        Give `principal`, `deps` and `config` again. Send decisions and results in separate calls.
        An old, repeated or malformed decision raises `CheckreinError` and changes nothing.

        Keyword Args:
            approve: The ids of actions to run.
            reject: A reason for each action id, or only the ids.
            edit: All the new arguments for each action id. They are checked, and then it runs.
            approver: Who decided. A tool with `approvers` needs a `Principal`, and not a name.
            results: A result or a `ToolError` for the id of each call that waits.
        """
        return blocking(self._resume(thread_id, options))

    async def aresume(self, thread_id: str, **options: Unpack[ResumeOptions]) -> Result[OutputT]:
        return await awaited(self._resume(thread_id, options))

    @overload
    def decide(self, action_id: str, *, approve: bool, **how: Unpack[DecideOptions]) -> Action: ...
    @overload
    def decide(
        self, action_id: list[str], *, approve: bool, **how: Unpack[DecideOptions]
    ) -> list[Action]: ...
    def decide(self, action_id: Any, *, approve: bool, **how: Unpack[DecideOptions]) -> Any:
        """Approve or reject an action, carry it out if it is approved, and return it.

        It works while the thread is busy, and asks no model. The model hears of the outcome with
        `resume`, `recover` or the user's next message. An action stays `approved` until the other
        actions of its reply are decided, and while its tool is halted. It stays `pending` while it
        lacks a vote.

        Args:
            action_id: The id of a pending action, or a list of up to 1,000. If one of them cannot
                be decided, none is.
            approve: `True` runs it, and `False` rejects it.

        Keyword Args:
            approver: Who decided. A tool with `approvers` needs a `Principal`, and not a name.
            reason: It is stored with the action. The model is told the reason for a rejection.
            edit: All the new arguments. If the tool has `approvers`, another must approve them.
            revision: The `revision` that the approver was shown, or one for each id. If the action
                has changed since, it raises.
            deps: What the tool and its hooks get as `ctx.deps`.
            deps_for: A function, sync or async, that makes `deps` from an action's principal.
            config: As for `run`.
        """
        return blocking(self._decide(action_id, approve, how))

    @overload
    async def adecide(
        self, action_id: str, *, approve: bool, **how: Unpack[DecideOptions]
    ) -> Action: ...
    @overload
    async def adecide(
        self, action_id: list[str], *, approve: bool, **how: Unpack[DecideOptions]
    ) -> list[Action]: ...
    async def adecide(self, action_id: Any, *, approve: bool, **how: Unpack[DecideOptions]) -> Any:
        return await awaited(self._decide(action_id, approve, how))

    def undo(self, task_id: str, **options: Unpack[UndoOptions]) -> list[Action]:
        """Reverse a task's done writes, newest first, and return its writes in that order.

        Each is then `undone`, or its `reason` says why not. It stops at a write that is in doubt,
        and at an undo that fails or is in doubt. If a write needed a second person, the undos wait
        in the inbox. Call it again to go on. It takes the task's `principal`, `deps` and `config`.

        Keyword Args:
            by: The `Principal` who asks for it, such as an operator. They cannot approve the undos,
                and the task's user cannot withdraw them.
        """
        return blocking(self._undo(task_id, options))

    async def aundo(self, task_id: str, **options: Unpack[UndoOptions]) -> list[Action]:
        return await awaited(self._undo(task_id, options))

    def quotas(
        self, principal: Principal | None = None, **scope: Unpack[QuotaScope]
    ) -> dict[str, QuotaUse]:
        """Return `most`, `used`, `left` and `resets` of each quota, by its name.

        A quota by thread, task or arguments needs `thread_id`, `task_id` or `args`.
        """
        return blocking(self._quotas(principal, scope))

    async def aquotas(
        self, principal: Principal | None = None, **scope: Unpack[QuotaScope]
    ) -> dict[str, QuotaUse]:
        return await awaited(self._quotas(principal, scope))

    def describe_tools(self) -> dict[str, ToolInfo]:
        """Return the tools by name, with those of sub-agents.

        Each has `name`, `description`, `effect`, `schema`, `approvers`, `quorum` and `has_undo`.
        """
        return describe_tools(self._runner.config.toolbox)

    def decision_terms(self, action: Action) -> DecisionTerms:
        """Return the `approvers` that `decide` accepts for a pending action, and `can_run`.

        A deployment may have changed the tool's approvers since the action was stored. `can_run`
        is false if the tool is gone or may not write, so that the action can only be rejected.
        """
        return terms_of(self._runner.config, action)

    def withdraw(
        self, action_id: str, *, principal: Principal | None = None, reason: str = ""
    ) -> Action:
        """Take back an action that has not started, for the user who asked for it. Return it."""
        return blocking(self._withdraw(action_id, principal, reason))

    async def awithdraw(
        self, action_id: str, *, principal: Principal | None = None, reason: str = ""
    ) -> Action:
        return await awaited(self._withdraw(action_id, principal, reason))

    def cancel(self, thread_id: str, *, principal: Principal | None = None) -> None:
        """Stop the thread's tasks, whether they run, in any process, wait or are stalled.

        A write that has started still finishes, and pending actions stay pending.
        """
        run_sync(self._runner.cancel(self._request(thread_id, principal)))

    async def acancel(self, thread_id: str, *, principal: Principal | None = None) -> None:
        await on_agent_loop(self._runner.cancel(self._request(thread_id, principal)))

    def recover(
        self,
        *,
        deps: Any = None,
        deps_for: DepsFor | None = None,
        idle_for: float = 0,
        thread_id: str | None = None,
        also: Collection[str] = (),
        continue_graph: ContinueGraph | None = None,
    ) -> list[Result[OutputT]]:
        """Carry out the approved actions, and go on with each task that nothing holds up.

        Each task runs under its own principal. The results are those of the tasks that went on.

        Args:
            deps: The `deps` of all the tasks.
            deps_for: A function, sync or async, that makes `deps` from a task's principal.
            idle_for: Skip tasks that were accepted or worked on within so many seconds.
            thread_id: Recover only this thread.
            also: Stops whose tasks are tried again too: `halted` (once its halt is lifted),
                `model_error`, `spend_cap`, `outcome_unknown` and `cancelled`.
            continue_graph: A function, sync or async, that runs your own graph again for a task
                that nothing holds up any more. It gets the task, with its `thread_id` and
                `principal`, and has the budget's seconds. One worker calls it, and another if
                that one dies. If it raises, the task stops with `model_error`.
        """
        return blocking(self._recover(deps, deps_for, idle_for, thread_id, also, continue_graph))

    async def arecover(
        self,
        *,
        deps: Any = None,
        deps_for: DepsFor | None = None,
        idle_for: float = 0,
        thread_id: str | None = None,
        also: Collection[str] = (),
        continue_graph: ContinueGraph | None = None,
    ) -> list[Result[OutputT]]:
        return await awaited(
            self._recover(deps, deps_for, idle_for, thread_id, also, continue_graph)
        )

    def close(self) -> None:
        """Close the storage, unless you passed in an open one. A `with` block does this too.

        Started writes get up to 25 seconds to finish, and their tasks are left to `recover`.
        """
        if self.storage is not self._location:
            self.storage.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _request(self, thread_id: str, principal: Principal | None) -> RunRequest:
        return request_of(self._runner.config, str(thread_id), {"principal": principal})

    def _call(
        self, tool: str, args: Mapping[str, Any] | None, options: CallOptions
    ) -> Work[Result[Any]]:
        check_keywords(options, CallOptions)
        request = request_of(self._runner.config, options.get("thread_id"), options)
        call, name = plain_call(tool, args), message_id(options)
        return lambda handle: self._runner.call(request, handle, call, name)

    def _resume(self, thread_id: str, options: ResumeOptions) -> Work[Result[Any]]:
        check_keywords(options, ResumeOptions)
        runner, results = self._runner, options.get("results")
        request = request_of(runner.config, str(thread_id), options)
        given = decisions_from(*map(options.get, ("approve", "reject", "edit", "approver")))
        if results is None and given:
            return lambda handle: runner.resume_with(request, handle, given)
        if results is None:
            return lambda handle: runner.resume(request, handle)
        if given or not isinstance(results, Mapping) or not results:
            raise UsageError("results is a dict of results by id. Send decisions in another call.")
        named = {str(name): results[name] for name in results}
        return lambda handle: runner.deliver(request, handle, named)

    def _decide(self, actions: Any, approve: bool, options: DecideOptions) -> Work[Any]:
        check_keywords(options, DecideOptions)
        runner, deps_for = self._runner, options.get("deps_for")
        check_settings("decide", locals(), deps_for=function_of("principal") | NONE)
        given, request = (
            decisions_for(actions, approve, options),
            request_of(runner.config, None, options),
        )

        async def work(handle: RunHandle) -> Action | list[Action]:
            deps_of = partial(made_deps, runner.config, deps_for, handle.loop) if deps_for else None
            decided = await action_commands.decide(runner, given, request, handle, deps_of)
            return decided[0] if isinstance(actions, str) else decided

        return work

    def _undo(self, task: str, options: UndoOptions) -> Work[list[Action]]:
        check_keywords(options, UndoOptions)
        check_settings("undo", {"by": (by := options.get("by"))}, by=instance_of(Principal) | NONE)
        request = request_of(self._runner.config, None, options)
        return partial(action_commands.undo, self._runner, task, by, request)

    def _quotas(self, principal: Principal | None, scope: QuotaScope) -> Work[dict[str, QuotaUse]]:
        check_keywords(scope, QuotaScope)
        whose = self._request("any", principal).principal
        named = (scope.get("thread_id"), scope.get("task_id"), scope.get("args", {}))
        return self._if_readable(partial(read_quotas, self._runner.config, whose, *named))

    def _withdraw(self, action: str, principal: Principal | None, reason: str) -> Work[Action]:
        request = request_of(self._runner.config, None, {"principal": principal})
        return partial(action_commands.withdraw, self._runner, action, str(reason), request)

    def _recover(
        self,
        deps: Any,
        deps_for: DepsFor | None,
        idle_for: float,
        thread: str | None,
        also: Any,
        continue_graph: ContinueGraph | None,
    ) -> Work[list[Result[Any]]]:
        check_settings(
            "recover",
            locals(),
            deps_for=function_of("principal") | NONE,
            idle_for=SECONDS,
            continue_graph=function_of("task") | NONE,
        )
        check_settings(
            "recover", {"thread_id": thread, "also": also}, thread_id=TEXT | NONE, also=NAMES
        )
        if (stops := {*map(str, as_names(also))}) - (known := RESUMABLE - WAITING):
            raise UsageError(f"also is a list of {', '.join(sorted(known))}, not {also!r}.")
        making = deps_for or (None if deps is None else lambda _: deps)
        return self._if_readable(
            lambda handle: recover(
                self._runner, making, idle_for, handle.loop, thread, stops, continue_graph
            )
        )

    def _if_readable(self, work: Work[T]) -> Work[T]:
        """For work that takes no thread, and so would not notice that the storage has got a key."""

        async def checked(handle: RunHandle) -> T:
            database = self._runner.config.database
            await database.threads.run(check_readable, database)
            return await work(handle)

        return checked
