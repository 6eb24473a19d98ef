"""The nodes of the loop, in the order in which a step passes them.

Each may run twice, after a crash or a rewind. It then finds what it did in the journal.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from langchain_core.messages import AIMessage, HumanMessage
from langgraph.types import interrupt

from checkrein.context.calls import name_calls, with_ids
from checkrein.context.controls import Controls, result_limit
from checkrein.context.eviction import dropped_actions
from checkrein.context.evidence import cited
from checkrein.context.prompt import with_dates, with_new_day
from checkrein.context.summaries import summarise_evicted, summarise_task
from checkrein.errors import ToolError, UsageError
from checkrein.events import CallEvent, TextEvent
from checkrein.graph import chat
from checkrein.graph.run import Run
from checkrein.guard import approval
from checkrein.guard.decisions import Decisions, question, read_decisions
from checkrein.guard.direct import direct_ending
from checkrein.guard.execution import Execution
from checkrein.guard.gates import judge
from checkrein.guard.held import HeldReply
from checkrein.guard.late_results import LateResults, Unfinished
from checkrein.guard.loops import stuck
from checkrein.guard.order import first_stop
from checkrein.guard.rulings import take_answer
from checkrein.guard.verdicts import (
    Awaiting,
    Refused,
    Verdict,
    dump,
    is_judged,
    load,
    load_call,
    load_verdict,
)
from checkrein.models.reading import Reading, stored_message
from checkrein.models.step import Keeping, Overflow, Reply
from checkrein.state.budget import RESUMABLE, Budget, Stop, Stopped, exhausted
from checkrein.state.history import FEEDBACK, OUT_OF_TIME, History, blocked_newest, without_notices
from checkrein.state.records import Corrected, Ended, Ending, dump_message
from checkrein.state.schema import Plan, State, Task, Update
from checkrein.trace.view import as_text

_MARGIN = 1.1  # what comes next may be denser than what has been measured
_DECISIONS = Decisions.model_json_schema()
_SUMMARISED = (Stop.max_steps, Stop.max_calls, Stop.max_attempts, Stop.repeated_call)


async def assemble_context(state: State, run: Run) -> Update:
    """Choose the least that the model needs for its next step, and store the choice."""
    task, earlier, history = state["task"], state["context"], run.history(state["messages"])
    plan = await run.window.plan(task, earlier, history)
    if "backlog" in plan:
        plan = await summarise_evicted(task, earlier, plan, history, run.window, run.model)
    return {"context": plan}


async def model(state: State, run: Run) -> Update:
    """Ask the model for its next step, and store the reply with the calls that it asks for."""
    task, plan, history = state["task"], state["context"], run.history(state["messages"])
    assert plan
    store, step = run.store, task["step"] + 1
    zone = store.task.overrides.timezone or run.invocation.config.context.timezone
    task = with_new_day(task, history, zone)
    await run.context.handle.before_step(store)
    found: Reply | Keeping = Keeping(partial(_changes, task, plan, history, run))
    if step <= store.last_tried_step or not store.lease:
        found = await store.run(run.model.recorded, step, found)
    try:
        reply = found if isinstance(found, Reply) else await _ask(task, plan, history, run, found)
    except Stopped as stopped:
        return await _without_reply(stopped, task, history, run)
    if reply.reading.feedback and not reply.reading.refusal:
        run.context.handle.emit(TextEvent(step, "", retract=True))
    for call in reply.update.get("calls", ()):
        if not run.answers.holds_back(call["tool"], call["args"]):
            run.context.handle.emit(CallEvent(step, call["id"], call["tool"], call["args"]))
    return reply.update


async def _without_reply(stopped: Stopped, task: Task, history: History, run: Run) -> Update:
    """Stop the task. Keep what its user had read, and mark what a content filter has refused."""
    update: Update = {"stop": stopped.stop.value, "detail": stopped.detail}
    if stopped.stop == Stop.refused:
        update["messages"] = blocked_newest(history)
    elif (feed := run.context.handle.feed) and (text := feed.shown(task["step"] + 1)):
        update["messages"] = [AIMessage(text + OUT_OF_TIME, id=f"{task['id'][:12]}:stopped")]
    if "messages" in update and (kept := run.journalled("model", update)):
        await run.store.run(run.store.keep_update, task["step"], kept)
    return update


async def _ask(task: Task, plan: Plan, history: History, run: Run, keeping: Keeping) -> Reply:
    budget = run.context.budget
    if budget.summary and run.model.steps_left <= 1:
        raise exhausted(budget, "steps")  # the last step is kept for the summary

    def read(raw: AIMessage) -> Reading:
        return with_ids(run.model.read(raw).reading, task["id"], history)

    async def ask(task: Task, plan: Plan) -> Reply:
        request = replace(await run.window.request(plan, history), reader=read)
        dated, is_held = with_dates(request.messages, task), run.answers.check is not None
        request = replace(request, messages=dated, held=is_held)
        changes = partial(_changes, task, plan, history, run)
        return await run.model.ask(request, task, "step", plan, replace(keeping, changes=changes))

    try:
        return await ask(task, plan)
    except Overflow:
        smaller = task | {"room": plan["tokens"] * 3 // 5}
        return await ask(smaller, await run.window.plan(smaller, plan, history))


def _changes(
    task: Task, plan: Plan, history: History, run: Run, reply: Reply, allowed: int
) -> tuple[Update, str | None]:
    """Return what a reply does to the state, and the correction that it gets, if any."""
    task, reading = task | {"step": task["step"] + 1}, reply.reading
    task.pop("unfinished", None)
    if (usage := reply.raw.usage_metadata) and plan["tokens"] > 200:
        # Never below 1: a server that silently cuts the prompt reports too few tokens.
        ratio = _MARGIN * usage["input_tokens"] / plan["tokens"]
        task["scale"] = round(min(3.0, max(1.0, ratio)), 2)
    update: Update = {"task": task, "context": plan}
    if reading.refusal:
        return update | {"stop": Stop.refused.value, "detail": reading.refusal}, None
    if reading.feedback:
        return update | _correction(task, reading.feedback, run.context.budget), reading.feedback
    if reading.paused and not reading.calls:
        task["unfinished"] = True
    calls = name_calls(reading, task["id"], history)
    calls[allowed:] = [replace(call, over_budget=True) for call in calls[allowed:]]
    is_answer = not calls and not reading.paused
    if run.answers.check and not is_answer:  # words beside calls pass no check, so nobody sees them
        reading = replace(reading, text="")
    message = stored_message(reply.raw, reading, [call.id for call in calls])
    # LangChain's own id is unique, and lets a chat UI match the message to its streamed chunks.
    own = (reply.raw.id or "").startswith("lc_run-")
    message.id = reply.raw.id if own else f"{task['id'][:12]}:{task['step']}:reply"
    if run.answers.check and is_answer:
        task["draft"] = dump_message(message)
        return update | {"calls": []}, None
    return update | {"messages": [message], "calls": [*map(dump, calls)]}, None


def _correction(task: Task, feedback: str, budget: Budget) -> Update:
    """Send an unusable reply back, and count that in `task`."""
    if stopped := _count_correction(task, feedback, budget):
        return {"stop": stopped.stop.value, "detail": stopped.detail}
    return {"messages": [HumanMessage(feedback, id=f"{FEEDBACK}{task['id'][:12]}:{task['step']}")]}


def _count_correction(task: Task, problem: str, budget: Budget) -> Stopped | None:
    task["corrections"] += 1
    if task["corrections"] <= budget.corrections:
        return None
    detail = f"The model gave {task['corrections']} unusable replies in a row. The last: {problem}"
    return Stopped(Stop.invalid_reply, detail)


async def validate_tools(state: State, run: Run) -> Update:
    """Judge the reply: each call goes through the gates, and an answer through its checks."""
    task, history = state["task"].copy(), run.history(state["messages"])
    if state["calls"]:
        verdicts = await _judge_calls(state, task, history, run)
        if any(isinstance(each, Awaiting) for each in verdicts):
            return await _pause_if_asked({**state, "task": task}, verdicts, run)
        update: Update = {"calls": [*map(dump, verdicts)]}
    elif draft := task.pop("draft", None):
        update = await _judge_draft(AIMessage(**draft["data"]), state, task, history, run)
    elif isinstance(reply := state["messages"][-1], AIMessage):
        update = await _judge_answer(reply.text, state, task, history, run)
    else:
        return {}  # the reply was unreadable, and the model has been told so
    return update if task == state["task"] else update | {"task": task}


async def _judge_calls(state: State, task: Task, history: History, run: Run) -> list[Verdict]:
    if is_judged(state["calls"][0]):  # before the task stopped, and now it is taken up again
        return [*map(load_verdict, state["calls"])]
    plan = state["context"]
    assert plan
    offered = plan["tools"] if plan["choice"] in ("auto", "required") else [plan["choice"]]
    asked = [*map(load_call, state["calls"])]
    context = replace(run.context, dropped_actions=partial(dropped_actions, plan["spans"], history))
    verdicts = await judge(context, asked, task["step"], offered, history)
    first, *others = verdicts = await run.answers.check_calls(verdicts, history)
    if isinstance(first, Refused) and all(map(run.answers.is_unusable, verdicts)):
        stopped = _count_correction(task, first.error.message, run.context.budget)
        return [replace(first, stop=stopped or first.stop), *others]
    task["corrections"] = 0
    return verdicts


async def _judge_answer(text: str, state: State, task: Task, history: History, run: Run) -> Update:
    assert state["context"]
    try:
        output = await run.answers.check_text(text, state["context"]["choice"], history)
    except ToolError as error:
        run.context.handle.emit(TextEvent(task["step"], "", retract=True))
        update = {"task": task} | _correction(task, error.message, run.context.budget)
        kept = run.journalled("validate_tools", update)
        await run.store.run(run.store.record, Corrected(task["step"], error.message, update=kept))
        return update
    return {"stop": Stop.answered.value, "answer": text, "output": output}


async def _judge_draft(
    reply: AIMessage, state: State, task: Task, history: History, run: Run
) -> Update:
    """Judge an answer that was held back. Only one that passes is streamed, or joins the thread."""
    update = await _judge_answer(reply.text, state, task, history, run)
    if update.get("stop") != Stop.answered:
        return update
    update |= {"task": task, "messages": [reply]}
    if kept := run.journalled("validate_tools", update):
        await run.store.run(run.store.keep_update, task["step"], kept)
    run.context.handle.emit(TextEvent(task["step"], reply.text))
    return update


async def _pause_if_asked(
    state: State, verdicts: list[Verdict], run: Run, *, for_any: bool = False
) -> Update:
    """Pause while a call awaits its decision. With `for_any`, a sub-agent's call counts too."""
    now = await run.store.run(approval.read_status, run.context, verdicts, state["task"]["step"])
    update: Update = {"task": state["task"], "calls": [*map(dump, now.verdicts)]}
    if not for_any and not any(isinstance(each, Awaiting) for each in now.verdicts):
        return update | {"stop": None, "detail": None}
    held, kept = _held(state, now.verdicts, run), run.journalled("validate_tools", update)
    detail = await approval.pause(run.context, held, now.pending, kept)
    return update | {"stop": Stop.awaiting_approval.value, "detail": detail}


def _held(state: State, verdicts: list[Verdict], run: Run) -> HeldReply:
    history, task = run.history(state["messages"]), state["task"]
    limit = result_limit(state["context"], run.window.size, history, len(verdicts))
    return HeldReply(task["step"], verdicts, limit, run.window.page, {"task": task})


async def approve(state: State, run: Run) -> Update:
    """Wait for a person. LangGraph reruns this on resume, so no effect precedes the interrupt."""
    store, verdicts = run.store, [*map(load_verdict, state["calls"])]
    now = await store.run(approval.read_status, run.context, verdicts, state["task"]["step"])
    if not now.pending:  # they have been decided elsewhere, or have expired
        await store.run(store.reopen)
        return await _pause_if_asked(state, verdicts, run)
    answer = interrupt(
        question(now.pending, now.revisions, state["detail"]), response_schema=_DECISIONS
    )
    try:
        if run.invocation.chat_ui:
            answer = await chat.with_action_ids(answer, now.pending, state["task"], run)
        await take_answer(run.context, now.rows, read_decisions(answer))
    except UsageError as error:
        # Raising would keep the bad value for every later resume. Returning asks afresh.
        return {"detail": str(error)}
    return await _pause_if_asked(state, verdicts, run)


async def execute_tools(state: State, run: Run) -> Update:
    """Run the calls of one reply, and give each exactly one result."""
    calls, history, config = state["calls"], run.history(state["messages"]), run.invocation.config
    limit = result_limit(state["context"], run.window.size, history, len(calls))
    controls = Controls(
        history, limit, run.window, config.contract, run.store, run.invocation.address
    )
    verdicts = [*map(load_verdict, calls)]
    context = run.context.seeing(lambda: {"messages": without_notices(state["messages"])})
    finished = await Execution(context, state["task"]["step"], controls, progress=history.task).run(
        verdicts
    )
    results = [each.message for each in finished]
    held = [verdict for verdict, each in zip(verdicts, finished, strict=True) if each.is_held]
    update: Update = {"messages": results, "calls": [*map(dump, held)]}
    stopped = first_stop(finished) or controls.found_nothing(results)
    stopped = stopped or stuck(results, history.task, context)
    if stopped and stopped.stop == Stop.awaiting_approval:
        return update | await _pause_if_asked(state, held, run, for_any=True)
    if stopped and stopped.stop == Stop.answered:
        output: Any = calls[0]["args"]
        return update | {"stop": Stop.answered.value, "output": output, "answer": as_text(output)}
    if stopped:
        return update | {"stop": stopped.stop.value, "detail": stopped.detail or None}
    if all(map(config.toolbox.answers, results)):
        stop, ending = await run.store.run(direct_ending, run.store.database, results[-1])
        if await run.answers.may_show(ending.answer or ""):  # or else the model words an answer
            return update | {"stop": stop.value, "output": ending.output, "answer": ending.answer}
    return update


async def finish(state: State, run: Run) -> Update:
    """End the run: every call has its result, and the stop is stored."""
    task, stop, history = state["task"], Stop(str(state["stop"])), run.history(state["messages"])
    store, closed, summary = run.store, [], None
    if history.entries[-1].open_calls:
        left = Unfinished(task["id"], task["step"], [*map(load, state["calls"])])
        tell = partial(LateResults(run.context).results, older=False)
        closed = await store.run(tell, history, left, f"The task stopped: {stop}.")
    elif run.context.budget.summary and stop in _SUMMARISED:
        summary = await summarise_task(task, state["context"], history, run.window, run.model)
        summary = summary if summary and await run.answers.may_show(summary) else None
    answer = state["answer"] if state["output"] is None else state["output"]
    waits = stop in RESUMABLE and state["calls"] and is_judged(state["calls"][0])
    held = [_held(state, [*map(load_verdict, state["calls"])], run).draft()] if waits else []
    last: Any = {
        name: state.get(name) for name in ("task", "calls", "stop", "detail", "answer", "output")
    }

    def store_stop() -> None:
        writes = run.context.config.toolbox.changing
        ending = Ending(
            detail=state["detail"],
            answer=state["answer"],
            output=state["output"],
            summary=summary,
            sources=[source for source in cited(answer) if source in history.sources],
            # The program cannot tell an honest "could not get it" from a guess, so it marks both.
            unverified=stop == Stop.answered and history.task.is_unverified(writes),
            unknown_links=run.context.origins.unknown_links(answer or summary, history.messages),
        )
        kept = run.journalled("finish", last | {"messages": closed})
        store.stop(Ended(task["step"], stop, ending, update=kept), *held)

    await store.run(store_stop)
    if summary and run.invocation.chat_ui:
        return {"messages": [chat.summary_notice(task, summary)]}
    return {"messages": closed} if closed else {}
