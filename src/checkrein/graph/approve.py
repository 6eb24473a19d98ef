"""Waits for a person. LangGraph reruns this node on resume, so no effect precedes the interrupt."""

from collections.abc import Sequence

from langgraph.types import interrupt

from checkrein.errors import UsageError
from checkrein.runs import chat
from checkrein.runs.run import Run
from checkrein.state.budget import Stop
from checkrein.state.schema import State, Update
from checkrein.tools.approval import NO_DECISION, Decisions, pending, question
from checkrein.tools.verdicts import Verdict, dump, load_verdict

_SCHEMA = Decisions.model_json_schema()


async def approve(state: State, run: Run) -> Update:
    step, asked = state["task"]["step"], [*map(load_verdict, state["calls"])]
    actions = await run.approvals.asking(asked)
    answer = interrupt(question(actions, state["detail"]), response_schema=_SCHEMA)
    verdicts = await run.approvals.expire(asked)
    try:
        if run.chat_ui:
            answer = await chat.named(answer, actions, state["task"], run)
        verdicts = await run.approvals.take(verdicts, answer, step)
    except UsageError as error:
        # Raising would keep the bad value for every later resume. Returning asks afresh.
        if actions and verdicts == asked and (answer != NO_DECISION or pending(asked)):
            await run.approvals.restore(asked, state["detail"])
            return {"detail": str(error)}
    await run.store.reopen()
    paused = await pause_if_needed(verdicts, step, run)
    return {"calls": [*map(dump, verdicts)], "stop": None, "detail": None, **paused}


async def pause_if_needed(verdicts: Sequence[Verdict], step: int, run: Run) -> Update:
    if not pending(verdicts):
        return {}
    return {
        "stop": Stop.awaiting_approval.value,
        "detail": await run.approvals.pause(verdicts, step),
    }
