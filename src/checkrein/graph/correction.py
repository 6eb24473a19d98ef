"""Sending an unusable reply back to the model, a bounded number of times."""

from langchain_core.messages import HumanMessage

from checkrein.events import TextEvent
from checkrein.runs.run import Run
from checkrein.state.budget import Budget, Stop, Stopped
from checkrein.state.history import FEEDBACK
from checkrein.state.records import Corrected
from checkrein.state.schema import Task, Update


async def correct(task: Task, feedback: str, run: Run) -> Update:
    """Counts the correction in `task`, which the caller stores."""
    run.emit(TextEvent(task["step"], "", retract=True))
    await run.store.record(Corrected(task["step"], feedback))
    if stopped := count_correction(task, feedback, run.budget):
        return {"stop": stopped.stop.value, "detail": stopped.detail}
    message = HumanMessage(feedback, id=f"{FEEDBACK}{task['id'][:12]}:{task['step']}")
    return {"messages": [message]}


def count_correction(task: Task, problem: str, budget: Budget) -> Stopped | None:
    task["corrections"] += 1
    if task["corrections"] <= budget.corrections:
        return None
    detail = f"The model gave {task['corrections']} unusable replies in a row. The last: {problem}"
    return Stopped(Stop.invalid_reply, detail)
