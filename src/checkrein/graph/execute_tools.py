"""Runs the calls of one reply, and gives each exactly one result."""

import json
from typing import Any

from langchain_core.messages import ToolMessage

from checkrein.context.controls import Controls, result_limit
from checkrein.runs.run import Run
from checkrein.runs.runtime import injecting
from checkrein.state.budget import Stop
from checkrein.state.history import without_notices
from checkrein.state.results import whole_result
from checkrein.state.schema import State, Update
from checkrein.tools.executor import first_stop
from checkrein.tools.verdicts import load_verdict
from checkrein.trace.view import as_text


async def execute_tools(state: State, run: Run) -> Update:
    calls, plan, history = state["calls"], state["context"], run.history(state["messages"])
    assert plan
    limit = result_limit(plan, history, len(calls))
    controls = Controls(history, limit, run.window, run.terms, run.store)
    verdicts, step = [*map(load_verdict, calls)], state["task"]["step"]
    executor = injecting(run.executor, lambda: {"messages": without_notices(state["messages"])})
    finished = await executor.run(verdicts, step, controls)
    update: Update = {
        "messages": [each.message for each in finished],
        "calls": [call for call, each in zip(calls, finished, strict=True) if each.held],
    }
    if stopped := first_stop(finished) or controls.found_nothing(update["messages"]):
        update |= {"stop": stopped.stop.value, "detail": stopped.detail or None}
    if update.get("stop") == Stop.awaiting_approval:
        update["detail"] = await run.approvals.pause(verdicts, step)
    elif update.get("stop") == Stop.answered:
        update |= _answer(calls[0]["args"])
    elif not stopped and (
        state["task"].get("direct") or all(map(executor.toolbox.answers, update["messages"]))
    ):
        update |= await _direct_ending(finished[-1].message, run)
    return update


async def _direct_ending(result: ToolMessage, run: Run) -> Update:
    """With no model to word an answer, the call's result is the task's."""
    if error := json.loads(result.text).get("error"):
        return {"stop": Stop.refused.value, "detail": f"{error['code']}: {error['message']}"}
    return _answer(await run.store.run(whole_result, run.store.database, result))


def _answer(output: Any) -> Update:
    return {"stop": Stop.answered.value, "output": output, "answer": as_text(output)}
