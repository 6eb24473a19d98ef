"""Waits for a person. LangGraph reruns this node on resume, so nothing precedes the interrupt."""

from collections.abc import Sequence

from langgraph.types import interrupt

from checkrein import chat
from checkrein.errors import UsageError
from checkrein.run import Run
from checkrein.state.budget import Stop
from checkrein.state.records import Ending
from checkrein.state.schema import State, Task, Update
from checkrein.tools.approval import Decisions, pending, question, read_decisions
from checkrein.tools.verdicts import Verdict, dump, load_verdict

_SCHEMA = Decisions.model_json_schema()


async def approve(state: State, run: Run) -> Update:
    task, asked = state["task"], [*map(load_verdict, state["calls"])]
    pause = question(asked, state["detail"])
    answer = interrupt(pause, response_schema=_SCHEMA)
    verdicts = await run.executor.expire(asked)
    try:
        if run.chat_ui:
            answer = await chat.named(answer, pause["action_requests"], run)
        given = read_decisions(answer)
        given.approver = run.approver.id if run.approver else given.approver
        verdicts = await run.executor.decide(verdicts, given)
        await run.executor.record(given, task["step"])
    except UsageError as error:
        # Raising would keep the bad value for every later resume. Returning asks afresh.
        if verdicts == asked:
            await restore_pause(state, run)
            return {"detail": str(error)}
    await run.store.reopen()
    paused = await pause_if_needed(verdicts, task, run)
    return {"calls": [*map(dump, verdicts)], "stop": None, "detail": None, **paused}


async def pause_if_needed(verdicts: Sequence[Verdict], task: Task, run: Run) -> Update:
    if not (actions := pending(verdicts)):
        return {}
    counted = "1 action needs" if len(actions) == 1 else f"{len(actions)} actions need"
    stop, detail = Stop.awaiting_approval, f"{counted} a person's decision."
    await run.executor.await_decisions(verdicts)
    await run.store.stop(task["step"], stop, Ending(detail, pending=actions))
    return {"stop": stop.value, "detail": detail}


async def restore_pause(state: State, run: Run) -> None:
    """A crash may have lost the checkpoint of a decision that the tables already show."""
    verdicts = [*map(load_verdict, state["calls"])]
    await run.executor.await_decisions(verdicts)
    await run.store.restore(
        Stop.awaiting_approval, Ending(state["detail"], pending=pending(verdicts))
    )
