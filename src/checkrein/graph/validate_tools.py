"""Judges the reply: each call goes through the gates, and an answer through its checks."""

from dataclasses import replace

from langchain_core.messages import AIMessage

from checkrein.errors import ToolError
from checkrein.graph.approve import pause_if_needed
from checkrein.graph.correction import correct, count_correction
from checkrein.runs.run import Run
from checkrein.state.budget import Stop
from checkrein.state.history import History
from checkrein.state.schema import Plan, State, StoredCall, Task, Update
from checkrein.tools.verdicts import Refused, Verdict, dump, is_judged, load_call, load_verdict


async def validate_tools(state: State, run: Run) -> Update:
    task, plan, history = state["task"].copy(), state["context"], run.history(state["messages"])
    assert plan
    if state["calls"]:
        verdicts = await _judge_calls(state["calls"], task, plan, history, run)
        update = {
            "calls": [*map(dump, verdicts)],
            **await pause_if_needed(verdicts, task["step"], run),
        }
    elif isinstance(reply := state["messages"][-1], AIMessage):
        update = await _judge_answer(reply.text, task, plan, history, run)
    else:
        return {}  # the reply was unreadable, and the model has been told so
    return update if task == state["task"] else update | {"task": task}


async def _judge_calls(
    calls: list[StoredCall], task: Task, plan: Plan, history: History, run: Run
) -> list[Verdict]:
    if is_judged(calls[0]):  # before the task stopped, and now it is taken up again
        return [*map(load_verdict, calls)]
    offered = plan["tools"] if plan["choice"] in ("auto", "required") else [plan["choice"]]
    if task.get("direct"):
        offered = run.executor.toolbox.permitted(run.executor.scope.principal)
    verdicts = await run.executor.judge([*map(load_call, calls)], task["step"], offered, history)
    first, *others = verdicts = await run.answers.check_calls(verdicts, history)
    if isinstance(first, Refused) and all(map(run.answers.is_unusable, verdicts)):
        stopped = count_correction(task, first.error.message, run.budget)
        return [replace(first, stop=stopped or first.stop), *others]
    task["corrections"] = 0
    return verdicts


async def _judge_answer(text: str, task: Task, plan: Plan, history: History, run: Run) -> Update:
    try:
        output = await run.answers.check_text(text, plan["choice"], history)
    except ToolError as error:
        return await correct(task, error.message, run)
    return {"stop": Stop.answered.value, "answer": text, "output": output}
