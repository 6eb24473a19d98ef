"""Ends the run: every call has its result, and the stop is stored and recorded."""

from checkrein.context.evidence import cited
from checkrein.context.summaries import summarise_task
from checkrein.runs import chat
from checkrein.runs.run import Run
from checkrein.state.budget import Stop
from checkrein.state.records import Ending
from checkrein.state.schema import State, Update
from checkrein.tools.verdicts import load

_SUMMARISED = (Stop.max_steps, Stop.max_calls, Stop.max_attempts, Stop.repeated_call)


async def finish(state: State, run: Run) -> Update:
    task, stop, history = state["task"], Stop(str(state["stop"])), run.history(state["messages"])
    closed, summary = [], None
    if history.entries[-1].open_calls:
        left = [*map(load, state["calls"])]
        closed = await run.executor.close(history, left, task, f"The task stopped: {stop}.")
    elif run.budget.summary and stop in _SUMMARISED:
        summary = await summarise_task(task, state["context"], history, run.window, run.model)
    answer = state["answer"] if state["output"] is None else state["output"]
    origins = run.executor.scope.origins
    links = await run.store.run(origins.unknown_links, answer or summary, history.messages)
    ending = Ending(
        detail=state["detail"],
        answer=state["answer"],
        output=state["output"],
        summary=summary,
        sources=[source for source in cited(answer) if source in history.sources],
        # The program cannot tell an honest "could not get it" from a guess, so it marks both.
        unverified=stop == Stop.answered and bool(history.task.failing),
        unknown_links=links,
        direct=task.get("direct", False),
    )
    await run.store.stop(task["step"], stop, ending)
    if summary and run.chat_ui:
        return {"messages": [chat.summary_notice(task, summary)]}
    return {"messages": closed} if closed else {}
