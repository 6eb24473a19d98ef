"""Chooses the least that the model needs for its next step, and stores the choice."""

from checkrein.context.summaries import summarise_evicted
from checkrein.runs.run import Run
from checkrein.state.schema import State, Update


async def assemble_context(state: State, run: Run) -> Update:
    task, earlier, history = state["task"], state["context"], run.history(state["messages"])
    plan = await run.window.plan(task, earlier, history)
    if earlier and run.window.policy.summarise:
        summary = await summarise_evicted(task, earlier, plan, history, run.window, run.model)
        if summary:
            plan["summary"] = summary
    return {"context": plan}
