"""The first node. It opens a task for a new message, or takes up one that had stopped."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, RemoveMessage

from checkrein.context.prompt import today
from checkrein.context.window import still_holds
from checkrein.errors import UsageError
from checkrein.events import CallEvent
from checkrein.graph.run import Invocation, all_instructions, task_overrides
from checkrein.guard import direct
from checkrein.guard.calls_made import calls_made
from checkrein.guard.context import CallContext, open_context
from checkrein.guard.held import HeldReply, read_held
from checkrein.guard.late_results import LateResults, Unfinished
from checkrein.guard.news import tell_ended
from checkrein.guard.opening import (
    NEW_MESSAGE,
    keep_held,
    leave_behind,
    open_task,
    reconcile_interrupted,
)
from checkrein.guard.runner import Runner
from checkrein.guard.verdicts import Awaiting, Ready, Refused, dump, load
from checkrein.runtime.digests import digest
from checkrein.runtime.media import Bodies, detached
from checkrein.state import journal, tasks
from checkrein.state.attachments import keep_bodies
from checkrein.state.budget import RESUMABLE, Stop
from checkrein.state.database import Database
from checkrein.state.history import (
    GIVEN,
    STOPPED_HERE,
    History,
    is_request,
    is_said_by_user,
    said_before,
)
from checkrein.state.journal import Draft
from checkrein.state.records import Started, TaskOverrides, dump_update
from checkrein.state.schema import State, Task, Update
from checkrein.state.tables import FORMAT
from checkrein.state.tasks import TaskInfo
from checkrein.state.threads import note_outside

_GOES_ON = "A call that was waiting goes on now. When you have its result, tell the user of it."
_UNSTOPPED = dict.fromkeys(("stop", "detail", "answer", "output"))


async def begin(state: State, invocation: Invocation) -> Update:
    """Open a task for a new message, or take up the task that had stopped."""
    earlier, wanted = state.get("task"), invocation.continues
    invocation.check_owner(earlier)
    request = next(
        (message for message in reversed(state["messages"]) if is_request(message)), None
    )
    if request is None or not request.content or str(request.content).isspace():
        raise UsageError("The task is empty. Send a user message that says what to do.")
    if not earlier or earlier["request"] != request.id:
        return await _open(state, request, invocation)
    if wanted and wanted.id != earlier["id"]:
        return await _return_to(wanted, state, invocation)
    if state["stop"] and state["stop"] not in RESUMABLE:
        return {}
    run = await invocation.enter(earlier)
    if not wanted:  # a runner has done this, together with the decision that it brought
        await run.store.run(run.store.reopen)
    return {"stop": None, "detail": None}


async def _open(state: State, request: BaseMessage, invocation: Invocation) -> Update:
    config, asker, handle = invocation.config, invocation.request, invocation.handle
    overrides = invocation.opening.overrides or await task_overrides(config, asker, handle)
    await invocation.load_model()
    waits = invocation.history(state["messages"]).unheard
    if waits or _unfinished(state):
        await reconcile_interrupted(config.guard, asker, handle)
    if waits and not handle.lease:  # inside a larger graph, no `resume` will come for these
        await Runner(config.guard).run_owed(asker, handle)
    opening = partial(_store_opening, state, request, invocation, overrides)
    context, update = await config.guard.database.threads.run(opening)
    invocation.work_on(context, update["task"], began=True)
    if invocation.position.nodes and (task := context.store.task).stop == Stop.superseded:
        return update | {"stop": task.stop.value, "detail": task.ending["detail"]}  # sent again
    return update


def _store_opening(
    state: State, request: BaseMessage, invocation: Invocation, overrides: TaskOverrides
) -> tuple[CallContext, Update]:
    """Open the task, and tell the model what has happened since its last turn."""
    config, asker, earlier = invocation.config, invocation.request, state.get("task")
    history, choice = (
        invocation.history(state["messages"]),
        config.checked_choice(invocation.opening.choice),
    )
    history.distrust_all_but({*config.guard.trusted, *config.toolbox.contracts})
    inline = Bodies()
    stored = [
        detached(message, inline)
        for message in state["messages"][-1 if earlier and not invocation.hosted else 0 :]
    ]
    is_last = state["messages"][-1].id == request.id
    started = Started(
        0,
        thread=asker.thread_id,
        request=history.request,
        earlier=len(state["messages"]) - 1,
        given=() if earlier else stored[:-1] if is_last else stored,
        principal=asker.principal,
        choice=choice,
        agent=invocation.agent,
        pinned=config.guard.snapshot,
        instructions=all_instructions(config, overrides),
        overrides=overrides,
        delegated=invocation.opening.delegated,
    )
    update: Update = {}

    def tell(context: CallContext, before: Sequence[TaskInfo]) -> Update:
        store = context.store
        keep_bodies(store.database, store.thread, inline)
        if history.outside and not store.shared.outside:
            note_outside(store.database, store.thread, next(iter(history.outside)))
        results = _close(state, history, context, NEW_MESSAGE, older=True)
        position = invocation.position
        is_node = position.nodes and position.hears_user and not position.branch
        news = tell_ended(context, history, results, but=[store.id]) if is_node else []
        between = [
            *filter(None, [stopped_reply(state, store.database)]),
            *chain.from_iterable(calls_made(before, history, context)),
            *news,
        ]
        task = Task(
            format=FORMAT,
            id=store.id,
            thread=store.thread,
            owner=asker.principal.key,
            request=str(request.id),
            step=0,
            choice=choice,
            corrections=0,
            today=today(overrides.timezone or config.context.timezone),
            scale=earlier["scale"] if earlier else 1.0,
        )
        plan = (
            state["context"] if still_holds(state.get("context"), history) and not between else None
        )
        is_moved = between and is_last
        moved = [RemoveMessage(str(request.id)), *between, request] if is_moved else between
        update.update(_UNSTOPPED, task=task, calls=[], context=plan, messages=[*results, *moved])
        sent = [*between, *(invocation.opening.messages or [request]), *results]
        return update | {"messages": sent, "node": "begin"}

    opening = invocation.position.opening(state["messages"], earlier["id"] if earlier else None)
    new, options = invocation.new_task(opening, overrides), invocation.context_options
    new = replace(new, sent=invocation.position.sent(state["messages"]))
    is_message = not invocation.above
    context, _ = open_task(
        config.guard,
        asker,
        invocation.handle,
        new,
        started,
        is_message=is_message,
        tell=tell,
        said_before=said_before(state["messages"]) if invocation.position.nodes else (),
        **options,
    )
    return context, update


def _unfinished(state: State) -> Unfinished | None:
    """Return the calls at which the state's task paused or was cut off, if any."""
    if (
        not (task := state.get("task"))
        or not state["calls"]
        or state["stop"] not in (None, *RESUMABLE)
    ):
        return None
    return Unfinished(task["id"], task["step"], [*map(load, state["calls"])])


def _close(
    state: State, history: History, context: CallContext, why: str, *, older: bool
) -> list[BaseMessage]:
    """Give each open call the result that it has now, and keep those that may yet go on."""
    is_answer = older and is_said_by_user(history.request) and history.request.text
    late = LateResults(context, history.request.text) if is_answer else LateResults(context)
    if left := _unfinished(state):
        judged = [
            each for each in late.judged(left) if isinstance(each, Ready | Refused | Awaiting)
        ]
        held = HeldReply(left.step, judged, 500, 500, {"task": state["task"]})
        keep_held(context.store.database, left.task, held)
    return [*late.results(history, left, why, older=older)]


async def _return_to(wanted: TaskInfo, state: State, invocation: Invocation) -> Update:
    """Go back to an earlier task whose calls can go on, with its own budget and memory."""
    guard, history = invocation.config.guard, invocation.history(state["messages"])
    await invocation.load_model()

    def store_return() -> tuple[CallContext, Update]:
        options = invocation.context_options
        context = open_context(guard, invocation.request, invocation.handle, wanted, **options)
        store, held = context.store, read_held(guard.database, wanted.id)
        assert held
        task: Task = held.host["task"]
        name = digest([store.id, len(state["messages"])])
        verdicts = [
            replace(each, call=replace(each.call, id=digest([name, each.call.source])[:9]))
            for each in held.verdicts
        ]
        given = {"continues": task["request"], "task": store.id, "step": held.step}
        notice = HumanMessage(_GOES_ON, id=name, additional_kwargs={GIVEN: given})
        asking = direct.as_reply([each.call for each in verdicts], name[:12])
        plan = state["context"] if still_holds(state["context"], history) else None
        with store.event():
            why = "The conversation turned to an earlier request before this call was run."
            results = _close(state, history, context, why, older=False)
            displaced = tasks.get(guard.database, state["task"]["id"])
            if displaced and not displaced.due:  # one that is due gets its own turn afterwards
                leave_behind(context, displaced)
            tasks.make_latest(guard.database, wanted)
            update = _UNSTOPPED | {
                "messages": [*results, notice, asking],
                "task": task | {"request": name},
                "calls": [*map(dump, verdicts)],
                "context": plan and plan | {"tools": []},
            }
            raw = {"update": dump_update(update | {"node": "begin"})}
            store.append(Draft(held.step, "update", None, raw))
        return context, update

    context, update = await guard.database.threads.run(store_return)
    invocation.work_on(context, update["task"])
    for call in update["calls"]:
        invocation.handle.emit(
            CallEvent(update["task"]["step"], call["id"], call["tool"], call["args"])
        )
    return update


def stopped_reply(state: State, database: Database) -> AIMessage | None:
    """Return what the user had read of a reply that was cut off."""
    if not (task := state.get("task")) or state["stop"]:
        return None
    for shown in journal.of_kind(database, task["id"], "shown", task["step"])[-1:]:
        return AIMessage(shown.raw["text"] + STOPPED_HERE, id=f"{task['id'][:12]}:stopped")
    return None
