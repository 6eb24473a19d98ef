"""Runs the calls of one reply, and gives each exactly one result."""

import json

from checkrein.context.controls import Controls, result_limit
from checkrein.run import Run
from checkrein.state.budget import Stop
from checkrein.state.schema import State, Update
from checkrein.tools.verdicts import load_verdict


async def execute_tools(state: State, run: Run) -> Update:
    calls, plan, history = state["calls"], state["context"], run.history(state["messages"])
    assert plan
    limit = result_limit(plan, history, len(calls))
    controls = Controls(history, limit, run.window, run.terms, run.store)
    finished = await run.executor.run([*map(load_verdict, calls)], state["task"]["step"], controls)
    update: Update = {
        "messages": [each.message for each in finished],
        "calls": [call for call, each in zip(calls, finished, strict=True) if each.held],
    }
    # A write in doubt comes before any other stop, and then whatever else can be resumed.
    stops = [each.stopped for each in sorted(finished, key=lambda f: not f.held) if each.stopped]
    stops.sort(key=lambda each: each.stop != Stop.outcome_unknown)
    if stopped := stops[0] if stops else controls.found_nothing(update["messages"]):
        update |= {"stop": stopped.stop.value, "detail": stopped.detail or None}
    if update.get("stop") == Stop.answered:
        output = calls[0]["args"]
        update |= {"output": output, "answer": json.dumps(output, ensure_ascii=False)}
    return update
