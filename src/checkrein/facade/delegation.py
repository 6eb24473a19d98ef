"""A sub-agent: an agent that runs as one call of another, under that one's guarantees."""

import json
from dataclasses import dataclass, replace
from typing import Any, get_args

from langchain_core.callbacks import BaseCallbackManager
from langchain_core.runnables import RunnableConfig, ensure_config

from checkrein.errors import Code, ToolError, UsageError
from checkrein.facade.driver import Driver
from checkrein.result import Result
from checkrein.runs.feed import SubFeed
from checkrein.runs.opening import delegated_request
from checkrein.runs.run import Caller
from checkrein.runs.setup import Setup
from checkrein.state.budget import RESUMABLE, Budget, Stop, Stopped
from checkrein.state.gauges import check_halt
from checkrein.state.tasks import outside_tool
from checkrein.tools.execution.recovery import writes_so_far
from checkrein.tools.gates import Writes
from checkrein.tools.scope import Job

MAX_DEPTH = 4  # sub-agents, one inside the other
_CODES: dict[Stop, Code] = {
    Stop.refused: "rejected",
    Stop.handoff: "rejected",
    Stop.invalid_reply: "internal",
}


@dataclass(frozen=True, eq=False)
class SubAgent:
    setup: Setup
    budget: Budget | None  # a limit of its own, inside its parent's

    def __post_init__(self) -> None:
        if self.depth > MAX_DEPTH:
            raise UsageError(f"Sub-agents nest at most {MAX_DEPTH} deep, and this would be deeper.")

    @property
    def depth(self) -> int:
        return 1 + max((each.depth for each in self.setup.toolbox.sub_agents.values()), default=0)

    def under(self, parent: Setup) -> Setup:
        """Its model, tools and window stay its own."""
        writes = min(parent.writes, self.setup.writes, key=get_args(Writes).index)
        toolbox = self.setup.toolbox
        return replace(
            self.setup,
            toolbox=toolbox.without_writes() if writes == "off" else toolbox,
            writes=writes,
            budget=self.budget or parent.budget,
            unattended=parent.unattended or self.setup.unattended,
            caps=parent.caps,
            on_pending=parent.on_pending,
            open_database=parent.open_database,
            world=parent.world,
            listener=parent.listener,
        )

    async def serve(self, job: Job, parent: Caller) -> Any:
        """The answer. A stop that can be resumed is raised as the parent's own."""
        store, outcome = job.scope.store, job.outcome
        await store.run(check_halt, store.database, job.call.tool)
        if self not in parent.setup.drivers:
            parent.setup.drivers[self] = Driver(self.under(parent.setup))
        driver: Driver = parent.setup.drivers[self]
        caller = self._caller(driver.setup, job, parent)
        request = delegated_request(job.values.copy()["task"], str(caller.address))
        result = await driver.delegated(caller, request)
        if await store.run(outside_tool, store.database, store.thread):
            outcome.served_by = replace(job.contract, outside=True)
        done = await store.run(writes_so_far, store, [job.scope.root.id])
        outcome.wrote = bool(done)
        if result.stop == Stop.answered:
            outcome.notes |= {"unverified": True} if result.unverified else {}
            return _answer(result)
        outcome.notes |= done
        if result.stop in RESUMABLE:
            raise Stopped(result.stop, f"{job.call.tool}: {result.detail}")
        why = f"It stopped with {result.stop}. {result.detail or ''} {result.summary or ''}"
        raise ToolError(_CODES.get(result.stop, "budget_exhausted"), why.strip())

    def _caller(self, setup: Setup, job: Job, parent: Caller) -> Caller:
        store, budget = job.scope.store, self.budget or replace(job.scope.budget, summary=False)
        if budget.cost is not None or job.scope.budget.cost is not None:
            setup.lineup.require_prices()
        return Caller(
            setup,
            parent.principal,
            store.thread,
            deps=parent.deps,
            budget=budget,
            config=_observers(job.call.tool),
            feed=parent.feed and SubFeed(parent.feed, job.step, job.call.id),
            loop=parent.loop,
            lease=store.lease,
            parent=job,
            root=parent.root or parent,
            redact=parent.redact,
        )


def _answer(result: Result[Any]) -> Any:
    return result.answer if result.output is None else json.loads(result.answer or "null")


def _observers(tool: str) -> RunnableConfig:
    """The parent's callbacks, but for LangGraph's own, which would show its text as a reply."""
    callbacks = ensure_config().get("callbacks")
    if isinstance(callbacks, BaseCallbackManager):
        callbacks = callbacks.copy()
        for handler in [*callbacks.handlers]:
            if type(handler).__module__.startswith("langgraph"):
                callbacks.remove_handler(handler)
    # By "emit-messages", AG-UI leaves the text out too.
    return {"callbacks": callbacks, "metadata": {"sub_agent": tool, "emit-messages": False}}
