"""Opens a task for a new message, or takes up the one that had stopped."""

from checkrein.context.window import still_holds
from checkrein.errors import UsageError
from checkrein.runs.opening import given_calls, open_task, record_start, with_stopped_reply
from checkrein.runs.run import Caller
from checkrein.state.budget import RESUMABLE
from checkrein.state.history import is_request
from checkrein.state.schema import State, Update
from checkrein.tools.verdicts import dump, load


async def begin(state: State, caller: Caller) -> Update:
    earlier, messages = state.get("task"), state["messages"]
    await caller.storing(caller.check_owner, earlier)
    request = next((message for message in reversed(messages) if is_request(message)), None)
    if request is None or not request.content or str(request.content).isspace():
        raise UsageError("The task is empty. Send a user message that says what to do.")
    if earlier and earlier["request"] == request.id:
        return await _take_up(state, caller)
    await caller.prepare()
    task = await caller.storing(open_task, state, request, caller)
    run, history = await caller.enter(task), caller.history(messages)
    left = [*map(load, state.get("calls") or ())]
    await run.executor.tidy(left)
    await run.store.run(record_start, state, task, request, caller, run.store)
    caller.began = True
    caller.note_opened()
    why = "A new message came before this call was run."
    added = [
        *await run.executor.close(history, left, earlier, why),
        *await with_stopped_reply(state, request, run),
    ]
    asking, calls = await given_calls(request, history, run)
    return {
        "messages": added + asking,
        "task": task,
        "calls": [*map(dump, calls)],
        "context": state["context"] if still_holds(state.get("context"), history) else None,
        **dict.fromkeys(("stop", "detail", "answer", "output")),
    }


async def _take_up(state: State, caller: Caller) -> Update:
    if state["stop"] and state["stop"] not in RESUMABLE:
        return {}
    await (await caller.enter(state["task"])).store.reopen()
    return {"stop": None, "detail": None}
