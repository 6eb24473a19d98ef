"""Asks the model for its next step, and stores the reply with the calls that it asks for."""

from dataclasses import replace

from langchain_core.messages import AIMessage

from checkrein.context.calls import name_calls, with_ids
from checkrein.events import CallEvent
from checkrein.graph.correction import correct
from checkrein.models.reading import Reading, stored_message
from checkrein.models.step import Overflow, Reply
from checkrein.runs.run import Run
from checkrein.state.budget import Stop, exhausted
from checkrein.state.history import History
from checkrein.state.schema import Plan, State, Task, Update
from checkrein.tools.verdicts import dump

_MARGIN = 1.1  # what comes next may be denser than what has been measured


async def model(state: State, run: Run) -> Update:
    task, history = state["task"].copy(), run.history(state["messages"])
    update: Update = {"task": task}
    await run.before_step()
    reply = await run.model.agreed(
        task["step"] + 1, lambda: _ask(state, task, history, run, update)
    )
    reading = reply.reading
    task["step"] += 1
    task.pop("unfinished", None)
    if reading.refusal:
        return update | {"stop": Stop.refused.value, "detail": reading.refusal}
    if reading.feedback:
        return update | await correct(task, reading.feedback, run)
    if reading.paused and not reading.calls:
        task["unfinished"] = True
    calls = name_calls(reading, task["id"], history)
    message = stored_message(reply.raw, reading, [call.id for call in calls])
    # LangChain's own id is unique, and lets a chat UI match the message to its streamed chunks.
    own = (reply.raw.id or "").startswith("lc_run-")
    message.id = reply.raw.id if own else f"{task['id'][:12]}:{task['step']}:reply"
    for call in calls:
        run.emit(CallEvent(task["step"], call.id, call.tool, call.args))
    return update | {"messages": [message], "calls": [*map(dump, calls)]}


async def _ask(state: State, task: Task, history: History, run: Run, update: Update) -> Reply:
    plan = state["context"]
    assert plan
    if run.budget.summary and run.model.steps_left <= 1:
        raise exhausted(run.budget, "steps")  # the last step is kept for the summary

    def read(raw: AIMessage) -> Reading:
        return with_ids(run.model.read(raw).reading, task["id"], history)

    async def ask(plan: Plan) -> Reply:
        request = replace(await run.window.request(plan, history), reader=read)
        return await run.model.ask(request, task, plan=plan)

    try:
        reply = await ask(plan)
    except Overflow:
        task["room"] = plan["tokens"] * 3 // 5
        plan = update["context"] = await run.window.plan(task, plan, history)
        reply = await ask(plan)
    if (usage := reply.raw.usage_metadata) and plan["tokens"] > 200:
        # Never below 1: a server that silently cuts the prompt reports too few tokens.
        ratio = _MARGIN * usage["input_tokens"] / plan["tokens"]
        task["scale"] = round(min(3.0, max(1.0, ratio)), 2)
    return reply
