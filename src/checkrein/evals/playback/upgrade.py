"""Brings a run that an earlier release recorded or saved into today's form."""

from checkrein.evals.playback.recording import Recording, Task
from checkrein.state.budget import WAITING
from checkrein.tools.values.paging import SMALL_PAGE


def page_of(recording: Recording, today: int) -> int:
    """Return the size of a page in the recorded run. Release 0.1.0 had only one."""
    asked = [task for task in recording.tasks if not task.call]
    return today if all("page" in task.pinned for task in asked) else SMALL_PAGE


def upgraded(recording: Recording) -> Recording:
    """Join each task that 0.2.0 opened for a late decision or result to the one that asked."""
    recording = recording.model_copy(deep=True)
    if recording.format < 2:
        _mark_old(recording.tasks)
    kept: list[Task] = []
    owners: list[Task] = []  # of each source, in order
    if not any(leg.order for task in recording.tasks for leg in task.legs):
        for place, leg in enumerate(leg for task in recording.tasks for leg in task.legs):
            leg.order = place
    for task in recording.tasks:
        owner = _owner(task, owners, kept)
        replies = [turn.message or {} for leg in task.legs for turn in leg.turns]
        asked = sum(len(reply.get("tool_calls", ())) for reply in replies)
        first = len(owners) + 1
        owners += [owner or task] * (len(task.taken_up) + bool(task.call) + asked)
        if owner:
            _join(owner, task, {f"S{n}": old for n, old in enumerate(task.taken_up, first)})
        else:
            kept.append(task)
        for call in (c for leg in task.legs for c in leg.calls) if (owner or task).call else ():
            call.source = "S1"
    return recording.model_copy(update={"format": 2, "tasks": kept})


def _mark_old(tasks: list[Task]) -> None:
    for task in tasks:
        task.is_old = True
        _mark_old(task.children)


def _owner(task: Task, owners: list[Task], earlier: list[Task]) -> Task | None:
    if not task.taken_up:
        return None
    waiting = [each for each in earlier if any(leg.stop in WAITING for leg in each.legs)]
    counted = owners[int(task.taken_up[0][1:]) - 1 :][:1]
    return next((each for each in waiting if [each] == counted), waiting[-1] if waiting else None)


def _join(owner: Task, late: Task, sources: dict[str, str]) -> None:
    """The late task's first leg only paused again. Its steps and sources began anew."""
    steps = [leg.step for leg in owner.legs if leg.order < late.legs[0].order][-1]
    for leg in late.legs[1:]:
        leg.step += steps
        for turn in leg.turns:
            turn.step, turn.steps = turn.step + steps, turn.steps + steps
        for call in leg.calls:
            call.source = sources.get(call.source, call.source) if call.step == 0 else call.source
            call.step += steps
        owner.legs.append(leg)
    owner.legs.sort(key=lambda leg: leg.order)  # the owner itself may have gone on since
    owner.answer, owner.children = owner.answer or late.answer, [*owner.children, *late.children]
