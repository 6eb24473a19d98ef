"""Runs calls with no model: a task that is one call, and calls that are owed to a decision."""

import json
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolCall, ToolMessage
from pydantic_core import to_jsonable_python

from checkrein.errors import UsageError
from checkrein.events import CallEvent
from checkrein.guard import approval
from checkrein.guard.context import CallContext, context_of
from checkrein.guard.conversation import NoConversation
from checkrein.guard.execution import Execution
from checkrein.guard.gates import judge
from checkrein.guard.held import HeldReply, read_held
from checkrein.guard.order import first_stop
from checkrein.guard.verdicts import Awaiting, Call, Verdict, load_verdict
from checkrein.runtime.concurrency import on_thread
from checkrein.runtime.digests import digest
from checkrein.runtime.langgraph import configured, outside_graph
from checkrein.state import calls, journal, moves
from checkrein.state.budget import RESUMABLE, Stop, Stopped
from checkrein.state.calls import RUNNABLE, UNDO, CallRow
from checkrein.state.database import Database
from checkrein.state.halts import check_halt
from checkrein.state.history import GIVEN, History
from checkrein.state.lease import living
from checkrein.state.records import Ended, Ending, load_tool_message
from checkrein.state.results import whole_result
from checkrein.state.threads import lock_thread
from checkrein.tools.declaration.injection import FROM_GRAPH
from checkrein.trace.view import as_text

_STEP = 0  # a task that is one call asks no model, and so never leaves its first step


def plain_call(tool: str, args: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return a call with its arguments as JSON, which is how a model would have given them."""
    if not isinstance(tool, str) or not isinstance(args, Mapping | None):
        raise UsageError('Write call("name", {"argument": value}).')
    try:
        return {"tool": tool, "args": dict(to_jsonable_python(dict(args or {})))}
    except ValueError as error:
        raise UsageError(f"The arguments of {tool} have no form as JSON: {error}") from None


def call_request(call: Mapping[str, Any], name: str) -> HumanMessage:
    """Return the message by which a trace or a model is told that the program made a call."""
    args = json.dumps(call["args"], ensure_ascii=False, sort_keys=True)
    return HumanMessage(f"Call {call['tool']} with {args}.", id=name, additional_kwargs={GIVEN: {}})


def as_reply(given: Sequence[Call], name: str) -> AIMessage:
    """Return a message that stands for a request for these calls."""
    asked = [ToolCall(name=each.tool, args=each.args, id=each.id) for each in given]
    return AIMessage("", tool_calls=asked, id=f"{name}:given")


def stored_calls(database: Database, task: str) -> list[Call]:
    """Return the task's one call, or the several of an undo."""
    start = journal.find(database, task, "start")
    assert start
    return [
        Call(digest([task, number])[:9], each["tool"], each["args"], f"S{number}")
        for number, each in enumerate(start.raw["call"].get("calls", [start.raw["call"]]), 1)
    ]


def stored_request(database: Database, task: str, opening: str) -> HumanMessage:
    start = journal.find(database, task, "start")
    assert start
    return call_request(start.raw["call"], opening)


def call_messages(database: Database, task: str, opening: str) -> list[BaseMessage]:
    """Return a task with no model as messages: the request, its calls and their newest results."""
    recorded = journal.of_kind(database, task, "call")
    results = [load_tool_message(each.raw) for each in recorded]
    newest = {each.tool_call_id: each for each in results}.values()
    given = stored_calls(database, task)
    return [stored_request(database, task, opening), as_reply(given, task[:12]), *newest]


async def run_call(context: CallContext) -> None:
    """Take a task that is one call as far as it can go, and stop it."""
    store = context.store
    try:
        now = await store.run(approval.read_status, context, await _judged(context), _STEP)
        held, stopped = HeldReply(_STEP, now.verdicts), None
        if not any(isinstance(each, Awaiting) for each in now.verdicts):
            async with _outside_graph(context, lambda: {"messages": []}) as seeing:
                finished = await Execution(seeing, _STEP, NoConversation()).run(now.verdicts)
            if not (stopped := first_stop(finished)):
                failed = (each.message for each in finished if each.message.status == "error")
                last = next(failed, finished[-1].message)
                stop, ending = await store.run(direct_ending, store.database, last)
                await store.run(store.stop, Ended(_STEP, stop, ending))
                return
        if stopped is None or stopped.stop == Stop.awaiting_approval:
            now = await store.run(approval.read_status, context, now.verdicts, _STEP)
            await approval.pause(context, held, now.pending)
            return
        raise stopped
    except Stopped as ended:
        await store.run(store.stop, Ended(_STEP, ended.stop, Ending(ended.detail)))


async def _judged(context: CallContext) -> Sequence[Verdict]:
    """Return the verdict of the task's call. It is judged and counted only once."""
    store = context.store
    if held := await store.run(read_held, store.database, store.id):
        return held.verdicts
    given, history = await store.run(stored_calls, store.database, store.id), History()
    for call in given:
        context.handle.emit(CallEvent(_STEP, call.id, call.tool, call.args))
        store.redact.learn(call.args)
    given = [replace(each, over_budget=context.budget.calls < len(given)) for each in given]
    history.extend([as_reply(given, store.id[:12])])
    offered = context.config.toolbox.permitted(context.principal)
    if store.task.opening.startswith(UNDO):
        offered = [name for name, each in context.contracts.items() if each.is_undo]
    verdicts = await judge(context, given, _STEP, offered, history)

    def keep() -> None:
        with store.event():
            store.meter.take_calls(len(given))
            store.append(HeldReply(_STEP, verdicts).draft())

    await store.run(keep)
    return verdicts


def direct_ending(database: Database, result: ToolMessage) -> tuple[Stop, Ending]:
    """Return the stop of a task whose answer is a call's result, with no model to word it."""
    if error := json.loads(result.text).get("error"):
        return Stop.refused, Ending(f"{error['code']}: {error['message']}")
    output = whole_result(database, result)
    return Stop.answered, Ending(answer=as_text(output), output=output)


@asynccontextmanager
async def _outside_graph(
    context: CallContext, state: Callable[[], Any]
) -> AsyncIterator[CallContext]:
    """Give tools what they would have in a node: the caller's config, a store and a runtime."""
    request = context.request
    settings = await on_thread(outside_graph, request.thread_id, request.deps, context.config.store)
    own = request.config.get("configurable", {}) | settings
    with configured({**request.config, "configurable": own}):
        yield context.seeing(state)


def owed_replies(database: Database, rows: Sequence[CallRow]) -> list[list[CallRow]]:
    """Return those of a thread's open `rows` that are owed and can run now, grouped by reply."""
    busy = living(database, [row.holder for row in rows if row.status == "retry" and row.holder])
    replies: dict[tuple[str, int], list[CallRow]] = {}
    for row in rows:
        if row.is_owed and not any(_holds_up(other, row, busy) for other in rows):
            replies.setdefault(row.reply, []).append(row)
    return [*replies.values()]


def _holds_up(other: CallRow, row: CallRow, busy: set[str]) -> bool:
    """Return whether a call of the same reply, or of a sub-agent under it, must end first."""
    is_same_step = (other.task, other.step) == (row.task, row.step)
    is_near = is_same_step and other.via[: len(row.via)] == row.via
    return is_near and (other.status not in RUNNABLE or other.holder in busy)


async def run_owed_reply(
    root: CallContext, owed: Sequence[CallRow], state: Callable[[], Any] | None
) -> bool:
    """Run a reply up to its last owed call, with no model. Return whether anything was tried.

    `root` is the context of the calls' root task. With no `state`, a tool that needs its graph is
    left for that graph to run.
    """
    store, (task, step) = root.store, owed[0].reply
    if not (context := await store.run(context_of, root, owed[0])):
        return False
    held = await store.run(read_held, store.database, task, step) or HeldReply(step, ())
    verdicts = _up_to_last(held, owed, task)
    verdicts = [each for each in verdicts if each.call.tool not in context.config.toolbox.control]
    contracts = [context.contracts.get(each.call.tool) for each in verdicts]
    needs_graph = any(i.kind in FROM_GRAPH for c in contracts if c for i in c.injected)
    is_foreign = store.task.host == "graph" and None in contracts  # another guard has the tool
    if is_foreign or (needs_graph and (state is None or owed[0].via)):
        return False
    try:
        await store.run(check_halt, store.database, store.task.principal, owed[0].tool)
    except Stopped:
        return False
    shown = NoConversation(held.limit, held.page) if held.limit else NoConversation()
    async with _outside_graph(context, state or dict) as seeing:
        finished = await Execution(seeing, step, shown, detached=True).run(verdicts)
    await store.run(context.store.count_time)
    stopped = first_stop(finished)
    return not (stopped and stopped.stop in RESUMABLE)


def _up_to_last(held: HeldReply, owed: Sequence[CallRow], task: str) -> list[Verdict]:
    """Return a reply's calls in order, as far as the last that is owed."""
    tickets = [each.ticket(task) for each in held.verdicts]
    last = max((tickets.index(row.id) for row in owed if row.id in tickets), default=-1)
    apart = [load_verdict(row.verdict) for row in owed if row.verdict and row.id not in tickets]
    return [*apart, *held.verdicts[: last + 1]]


def open_rows(database: Database, thread: str) -> list[CallRow]:
    """Return a thread's open calls, once those whose time has run out have ended."""
    rows = calls.open_in(database, thread)
    if any(row.overdue for row in rows):
        with database.transaction():
            lock_thread(database, thread)
            moves.expire(database, calls.open_in(database, thread))
        return calls.open_in(database, thread)
    return rows
