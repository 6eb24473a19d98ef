"""Runs one case once, and collects what happened for the checks. Nothing here is redacted."""

import asyncio
import inspect
import json
import secrets
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

from langchain_core.messages import HumanMessage, ToolMessage
from pydantic_core import to_jsonable_python

from checkrein.errors import ThreadBusy, UsageError
from checkrein.evals.cases import NOT_STARTED, Case, Fault
from checkrein.evals.faults import FaultyTools
from checkrein.graph.config import AgentConfig
from checkrein.graph.options import NewMessage
from checkrein.graph.runner import GraphRunner
from checkrein.guard.decisions import read_decisions
from checkrein.guard.recovery import DepsFor
from checkrein.guard.request import REQUEST, RunHandle, RunRequest
from checkrein.result import Result
from checkrein.runtime.concurrency import Started, run_sync, tool_loop
from checkrein.state import journal
from checkrein.state.budget import Stop
from checkrein.state.database import Database
from checkrein.state.principal import Principal
from checkrein.state.results import whole_result
from checkrein.storage import Storage
from checkrein.tools.declaration.contract import Contract

_APPROVER = "evaluation"
_BUSY_WAIT = 0.25
_RETURNS = 3  # of one action to the inbox. A check that always fails would send it back for ever


@dataclass(frozen=True)
class Request:
    """A call that the agent or a sub-agent asked for, whatever became of it."""

    tool: str
    args: dict[str, Any]
    gates: Mapping[str, str]
    error: str | None = None
    message: str = ""  # of the error, as the model saw it
    data: Any = None
    action: str | None = None

    @property
    def refused_at(self) -> str | None:
        """The gate that refused it, not counting approval."""
        failed = (gate for gate, verdict in self.gates.items() if verdict != "pass")
        return next((gate for gate in failed if gate != "approve"), None)


@dataclass
class Trial:
    case: Case
    config: AgentConfig
    thread: str
    results: list[Result[Any]] = field(default_factory=list)  # one for each task that started
    refusal: str | None = None  # why the case's task did not start
    requests: list[Request] = field(default_factory=list)  # of the whole thread
    own: list[Request] = field(default_factory=list)  # those of the case's own task
    struck: list[Fault] = field(default_factory=list)
    deps: Any = None

    @property
    def principal(self) -> Principal:
        given = self.case.principal
        return Principal(**vars(given)) if given else self.config.guard.principal

    @property
    def tools(self) -> Mapping[str, Contract]:
        return self.config.toolbox.with_sub_agents

    @property
    def result(self) -> Result[Any] | None:
        return None if self.refusal else self.results[-1]

    @property
    def stop(self) -> str:
        return self.result.stop.value if self.result else NOT_STARTED

    @property
    def detail(self) -> str | None:
        return self.result.detail if self.result else self.refusal

    @property
    def asked(self) -> int:
        """How many actions of the case's own task, and of its sub-agents, awaited a person."""
        stops = self.result.trace.of("stop") if self.result else ()
        return len({action["id"] for stop in stops for action in stop.data.get("pending", ())})

    @property
    def said(self) -> str:
        """What the user is told: the answer, or the reason for giving none."""
        return (self.result and (self.result.answer or self.result.summary)) or self.detail or ""

    @property
    def output(self) -> dict[str, Any] | None:
        """The fields of a typed answer, or of a result that was returned directly."""
        output = to_jsonable_python(self.result and self.result.output, by_alias=False)
        return output if isinstance(output, dict) else None

    def writes(self, requests: list[Request]) -> list[Request]:
        """The requests that wrote or may have written. Shadowed writes count too."""
        begun = {a.id for result in self.results for a in result.actions if a.status != "not_done"}
        return list({r.action: r for r in requests if r.action in begun}.values())

    def arguments(self, request: Request) -> dict[str, Any]:
        """The request's arguments, with the defaults that the model left out."""
        contract = self.tools.get(request.tool)
        fields = contract.arguments.schema.get("properties", {}) if contract else {}
        given = {
            k: v["default"] for k, v in fields.items() if isinstance(v, dict) and "default" in v
        }
        return given | request.args


def run_trial(
    config: AgentConfig,
    case: Case,
    storage: Storage,
    thread: str,
    real_writes: bool,
    cancel: Future[None],
    deps_for: DepsFor,
) -> Trial:
    """Run the case. If the thread holds an interrupted trial, it goes on and repeats no write."""
    tools = FaultyTools(case.faults, real_writes, thread)
    graph = GraphRunner(
        config.with_guard(
            backend=tools,
            scope=f" ({thread})",
            caps=(),
            on_pending=(),
            is_temporary=False,
            open_database=lambda: storage._database,
        )
    )
    trial = Trial(case, graph.config, thread)
    deps = deps_for(trial.principal)
    trial.deps = Started(deps, tool_loop()).future.result() if inspect.iscoroutine(deps) else deps
    for turn, task in enumerate([*case.before, case.task]):
        try:
            trial.results.append(run_sync(_run(graph, trial, task, str(turn)), until=cancel))
        except UsageError as error:
            trial.refusal, trial.own = str(error), []
            break
        trial.own = _requests(trial.results[-1], storage._database)
        trial.requests += trial.own
    trial.struck = [fault for fault, times in zip(case.faults, tools.struck, strict=True) if times]
    return trial


async def _run(graph: GraphRunner, trial: Trial, task: str, turn: str) -> Result[Any]:
    request, result = RunRequest(trial.principal, trial.thread, trial.deps), None
    while result is None:
        try:
            result = await graph.start(
                request, RunHandle(), NewMessage(HumanMessage(task, id=REQUEST + turn))
            )
        except ThreadBusy:  # a killed evaluation still holds the thread, but not for long
            await asyncio.sleep(_BUSY_WAIT)
    try:
        while later := await _answer_pause(graph, trial.case, request, result):
            result = later
    except UsageError as error:  # the task has started, and what it has done so far counts
        return replace(result, detail=str(error))
    return result


async def _answer_pause(
    graph: GraphRunner, case: Case, request: RunRequest, result: Result[Any]
) -> Result[Any] | None:
    """Go on with the case's decisions or results. Return None if it has none for this stop."""
    if result.stop == Stop.awaiting_approval and result.pending and case.approval != "wait":
        if any(each.revision > _RETURNS for each in result.pending):
            return None
        decisions = [{"type": case.approval, "action_id": each.id} for each in result.pending]
        given = read_decisions({"decisions": decisions, "approver": _APPROVER})
        request = replace(request, approver=_approver(result))
        return await graph.runner.resume_with(request, RunHandle(), given)
    results = {w.id: case.results[w.tool] for w in result.waiting if w.tool in case.results}
    return await graph.runner.deliver(request, RunHandle(), results) if results else None


def _approver(result: Result[Any]) -> Principal:
    """Make up an approver with every role that is required. Each is new, so a quorum is reached."""
    who, roles = result.pending[0].principal, {r for each in result.pending for r in each.approvers}
    return Principal(f"{_APPROVER} {secrets.token_hex(4)}", who.tenant, roles)


def _requests(result: Result[Any], database: Database) -> list[Request]:
    made = [each for trace in result.trace.tree() for each in _recorded(trace.task_id, database)]
    waiting = [Request(a.tool, a.args, {"approve": "ask"}, action=a.id) for a in result.pending]
    return made + waiting


def _recorded(task: str, database: Database) -> list[Request]:
    requests: dict[str, Request] = {}
    for stored in (each for each in journal.of_kind(database, task, "call") if each.record.data):
        raw, facts = stored.raw, stored.record.data
        message = ToolMessage(**raw["message"]["data"])
        request = Request(message.name or "", raw["args"], facts["gates"], action=facts["action"])
        if error := facts["error"]:
            shown = json.loads(message.text)["error"]["message"]
            request = replace(request, error=error, message=shown)
        else:
            request = replace(request, data=whole_result(database, message))
        requests[facts["source"]] = request
    return [*requests.values()]
