"""A sub-agent: an agent that runs as one call of another, under that one's guarantees."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, get_args
from weakref import WeakKeyDictionary

from langchain_core.callbacks import BaseCallbackManager
from langchain_core.messages import HumanMessage
from langchain_core.runnables import RunnableConfig, ensure_config

from checkrein.errors import Code, ToolError, UsageError
from checkrein.graph.config import AgentConfig
from checkrein.graph.run import Invocation, Opening, task_overrides
from checkrein.graph.runner import GraphRunner
from checkrein.guard.config import GuardConfig
from checkrein.guard.context import Delegation, Job, stored_task
from checkrein.guard.late_results import writes_so_far
from checkrein.runtime.feed import SubFeed
from checkrein.state import calls, journal, tasks
from checkrein.state.budget import RESUMABLE, Budget, Stop, Stopped
from checkrein.state.halts import check_halt
from checkrein.state.history import GIVEN
from checkrein.state.records import Resumed
from checkrein.state.tasks import TaskInfo
from checkrein.tools.toolbox import Toolbox, Writes

MAX_DEPTH = 4  # sub-agents, one inside the other
_INHERITED = (
    *("caps", "timezone", "is_temporary", "check_question"),
    *("open_database", "backend", "listener", "scope"),
)
_CODES: dict[Stop, Code] = {
    Stop.refused: "rejected",
    Stop.handoff: "rejected",
    Stop.invalid_reply: "internal",
}


@dataclass(frozen=True, eq=False)
class AgentAsTool:
    config: AgentConfig
    budget: Budget | None  # a limit of its own, inside its parent's
    _runners: WeakKeyDictionary[GuardConfig, GraphRunner] = field(default_factory=WeakKeyDictionary)

    def __post_init__(self) -> None:
        if _depth(self.toolbox) > MAX_DEPTH:
            raise UsageError(f"Sub-agents nest at most {MAX_DEPTH} deep, and this would be deeper.")

    @property
    def toolbox(self) -> Toolbox:
        return self.config.toolbox

    @property
    def redact(self) -> list[Callable[[str], str]]:
        return self.config.guard.redacting

    def under(self, parent: GuardConfig) -> GuardConfig:
        return self.runner_for(parent).config.guard

    def runner_for(self, parent: GuardConfig) -> GraphRunner:
        """Return its runner for one parent. Its model, tools and window stay its own."""
        if parent not in self._runners:
            own = self.config.guard
            writes = min(parent.writes, own.writes, key=get_args(Writes).index)
            self._runners[parent] = GraphRunner(
                self.config.with_guard(
                    toolbox=own.toolbox.without_writes() if writes == "off" else own.toolbox,
                    writes=writes,
                    budget=self.budget or parent.budget,
                    on_pending=[*dict.fromkeys([*own.on_pending, *parent.on_pending])],
                    unattended=parent.unattended or own.unattended,
                    **{name: getattr(parent, name) for name in _INHERITED},
                )
            )
        return self._runners[parent]

    async def serve(self, job: Job) -> Any:
        """Return the answer. A stop that can be resumed is raised as the parent's own."""
        store, outcome = job.context.store, job.outcome
        await store.run(check_halt, store.database, store.task.principal, job.call.tool)
        task = await self._run(job, self.runner_for(job.context.config))
        if await store.run(store.read_outside):
            outcome.served_by = replace(job.contract, outside=True)
        done = await store.run(writes_so_far, store.database, store.thread, job.context.root.id)
        outcome.wrote, ending = bool(done), task.ending
        assert task.stop
        if task.stop == Stop.answered:
            outcome.notes |= {"unverified": True} if ending["unverified"] else {}
            return (
                ending["answer"]
                if ending["output"] is None
                else json.loads(json.dumps(ending["output"]))
            )
        outcome.notes |= done
        if task.stop in RESUMABLE:
            raise Stopped(task.stop, f"{job.call.tool}: {ending['detail']}")
        why = f"It stopped with {task.stop}. {ending['detail'] or ''} {ending['summary'] or ''}"
        raise ToolError(_CODES.get(task.stop, "budget_exhausted"), why.strip())

    async def _run(self, job: Job, graph: GraphRunner) -> TaskInfo:
        """Run the call's one task, from wherever it had got to. The parent holds the thread."""
        parent, store, call, config = job.context, job.context.store, job.call, graph.config
        budget = self.budget or replace(parent.budget, summary=False)
        if budget.cost is not None or parent.budget.cost is not None:
            config.models.require_prices()
        request = replace(parent.request, budget=budget, config=_observers(call.tool))
        request = replace(request, timezone=store.task.overrides.timezone)
        feed = parent.handle.feed and SubFeed(parent.handle.feed, job.step, call.id)
        handle, address = parent.handle.below(feed, store.lease), f"sub-agent:{job.ticket}"
        above = (*parent.above, Delegation(parent, call.tool, job.ticket, job.step, call.id))
        if not (task := await store.run(tasks.opened_by, store.database, store.thread, address)):
            # The parent's words must not pass for the user's.
            words = HumanMessage(
                job.values.copy()["task"], id=address, additional_kwargs={GIVEN: {}}
            )
            opening = Opening(
                messages=[words],
                overrides=await task_overrides(config, request, handle),
                delegated={"task": store.id, "tool": call.tool, "source": call.source},
            )
            invocation = Invocation(config, request, handle, address, opening=opening, above=above)
            name = (await graph.invoke(invocation, {"messages": [words]}, is_new=True)).task
        elif await store.run(_reopen, job, config, task):
            now = await store.run(stored_task, config.guard, name := task.id)
            await graph.go_on(now, request, handle, above)
        else:
            return task
        return await store.run(stored_task, config.guard, name)


def _reopen(job: Job, config: AgentConfig, task: TaskInfo) -> bool:
    """Reopen a sub-agent's task, unless it has finished or still awaits a decision."""
    store, guard = job.context.store, config.guard
    rows = calls.open_in(store.database, store.thread)
    is_asked = any(r.own_task == task.id and r.status == "pending" and not r.overdue for r in rows)
    if task.is_finished or (is_asked and task.stop == Stop.awaiting_approval):
        return False
    step, agent = journal.last_step(store.database, task.id), guard.name or job.call.tool
    draft = store.draft(Resumed(step, thread=store.thread, agent=agent, pinned=guard.snapshot))
    with store.event():
        journal.append(store.database, task.id, draft, guard.listener)
        tasks.reopen(store.database, task.id)
    return True


def _depth(toolbox: Toolbox) -> int:
    return 1 + max((_depth(each.toolbox) for each in toolbox.sub_agents.values()), default=0)


def _observers(tool: str) -> RunnableConfig:
    """Return the parent's callbacks, but for LangGraph's, which would show its text as a reply."""
    callbacks = ensure_config().get("callbacks")
    if isinstance(callbacks, BaseCallbackManager):
        callbacks = callbacks.copy()
        for handler in [*callbacks.handlers]:
            if type(handler).__module__.startswith("langgraph"):
                callbacks.remove_handler(handler)
    # By "emit-messages", AG-UI leaves the text out too.
    return {"callbacks": callbacks, "metadata": {"sub_agent": tool, "emit-messages": False}}
