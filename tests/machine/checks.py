"""The invariants. Each function in `INVARIANTS` is checked after every step."""

from collections import Counter
from functools import cached_property

from machine.faults import BUDGET
from machine.world import OWNERS, QUOTA, WRITES, Write

from checkrein.guard.recovery import unfinished

OVER = ("done", "not_done", "rejected", "expired", "withdrawn", "undone")
PAUSES = ("halted", "model_error", "cancelled")  # an operator or the user resumes these
LIMITS = ("steps", "calls", "attempts")
INVARIANTS = []


def invariant(check):
    INVARIANTS.append(check)
    return check


def after_step(scene):
    assert not scene.world.complaints, scene.world.complaints[0]
    seen = View(scene)
    for check in INVARIANTS:
        check(scene, seen)


class View:
    """What the storage's listings show at one moment."""

    def __init__(self, scene):
        self._scene, storage = scene, scene.storage
        self.tasks = scene.tasks()
        self.actions = {action.id: action for action in scene.actions()}
        self.unsettled = storage.unsettled()
        self.waiting = storage.waiting()
        self.with_people = [*storage.pending(), *self.waiting, *self.unsettled]
        self.halted = bool(storage.halts())

    @cached_property
    def paused(self):
        return {task.id for task in self._scene.storage.threads() if task.stop in PAUSES}

    def unfinished_actions(self):
        return [a for a in self.actions.values() if a.status not in OVER or a.will_retry]

    def unfinished_tasks(self):
        """A user gives a task up by cancelling it, or by writing again while it is paused."""
        return [
            task
            for task in self.tasks
            if not task.is_finished and task.stop != "cancelled"
            if not (task.stop in PAUSES and self.was_followed(task))
        ]

    def was_followed(self, task):
        """Return whether a message has a later one in its thread."""
        request_of, later = self._scene.request_of, self.tasks[self.tasks.index(task) + 1 :]
        return not request_of(task).is_call and any(
            each.thread_id == task.thread_id and not request_of(each).is_call for each in later
        )

    def left_to_recover(self):
        """Return the unfinished tasks and actions that no person has on a list."""
        listed = {each.id for each in self.with_people}
        held = {each.task_id for each in self.with_people} | self.paused
        held |= {task.id for task in self.tasks if task.stop == "halted" and self.halted}
        doubtful = {each.thread_id for each in (*self.unsettled, *self.waiting)}
        held |= {
            task.id
            for task in self.tasks
            if task.stop == "outcome_unknown" and task.thread_id in doubtful
        }
        return [task for task in self.unfinished_tasks() if task.id not in held] + [
            action
            for action in self.unfinished_actions()
            if action.id not in listed
            if action.status not in ("approved", "not_done")
            or not (action.task_id in held or self.halted)
        ]


@invariant
def no_effect_happens_twice(scene, seen):
    effects = scene.world.effects
    for key, times in Counter(each.key for each in effects).items():
        assert times == 1, f"It took effect twice under one key: {seen.actions.get(key)}"
    unmeant = Counter(
        each[:4] for each in scene.world.standing(effects) if each.key not in scene.warned
    )
    for write, times in unmeant.items():
        assert times == 1, f"It took effect twice: {write}"


@invariant
def no_effect_is_unapproved(scene, seen):
    tried = set()
    for write in scene.world.tries:
        assert write.key not in scene.denied, f"It ran, though it was turned down: {write}"
        if write.key not in tried:
            given = scene.approvals[write.key]
            people = {who for *what, who in given if what == [write.amount, write.release.version]}
            assert len(people) >= _people_needed(write, seen), f"It ran unapproved: {write}"
        tried.add(write.key)


def _people_needed(write, seen):
    is_undo = write.tool == "undo"
    declared = WRITES[seen.actions[write.order].tool if is_undo else write.tool]
    is_asked = (write.release.writes == "ask" and not is_undo) or declared.get("approval")
    return declared.get("quorum", int(bool(is_asked)))


@invariant
def no_quota_is_passed_and_none_is_lost(scene, seen):
    world = scene.world
    spent = sum(each.amount for each in (*world.effects, *world.erased) if each.tool == "spend")
    used = scene.worker(0).guard.quotas(OWNERS["a"])["spending"].used
    counted = ("done", "started", "unknown")
    stored = [a for a in seen.actions.values() if a.tool == "spend" and a.status in counted]
    erased = sum(each.amount for each in world.erased if each.tool == "spend")
    assert spent <= used <= QUOTA, f"{spent} is spent, and {used} is counted."
    due = sum(a.args["amount"] for a in stored) + erased + scene.erased_in_error
    assert used == due, f"The quota counts {used}, and the actions say {due}."
    for thread in scene.threads():
        lent = [each for each in world.effects if (each.tool, each.thread) == ("lend", thread)]
        unasked = sum(each.amount for each in lent if not scene.approvals[each.key])
        assert unasked <= 5, f"{unasked} was lent in thread {thread} with nobody asked."


@invariant
def no_business_action_happens_twice(scene, seen):
    standing = scene.world.standing([*scene.world.effects, *scene.world.erased])
    held = Counter(each.amount for each in standing if each.tool == "hold")
    assert max(held.values(), default=0) <= 1, f"It was held twice: {held}"


@invariant
def the_record_is_true(scene, seen):
    happened = {each.key for each in scene.world.effects}
    for key in happened:
        status = key in seen.actions and seen.actions[key].status
        assert status in ("done", "started", "unknown", "undone"), (
            f"An effect is on record as {status}."
        )
    for action in seen.actions.values():
        if action.status == "undone":
            assert not scene.world.standing([Write("", "", "", 0, action.id, None)]) or any(
                seen.actions[name].undoes == action.id for name in scene.mistaken
            ), f"It was never undone: {action}"
        elif action.status == "done":
            assert action.id in happened | scene.mistaken, f"It never took effect: {action}"
        elif action.status in OVER and not action.will_retry:
            assert action.reason or action.approver, f"It ended with no reason: {action}"


@invariant
def no_limit_is_refilled(scene, seen):
    for task in seen.tasks:
        budget, before = scene.request_of(task).budget or BUDGET, scene.spent.get(task.id)
        for name in LIMITS:
            spent = getattr(task.usage, name)
            assert getattr(before, name, 0) <= spent, f"Its {name} were refilled: {task}"
            assert spent <= getattr(budget, name), f"It is over its budget of {name}: {task}"
        scene.spent[task.id] = task.usage
    for name, counted in {"steps": scene.world.replies, "attempts": scene.world.attempts}.items():
        for thread, real in counted.items():
            paid = sum(getattr(t.usage, name) for t in seen.tasks if t.thread_id == thread)
            assert real <= paid, f"Thread {thread} has had {real} {name}, and paid for {paid}."


@invariant
def each_request_has_one_task(scene, seen):
    opened = Counter(scene.request_of(task).number for task in seen.tasks)
    for request in scene.requests:
        assert request.taken <= opened[request.number] <= 1, f"It has not one task: {request}"
    for task in seen.tasks:
        is_displaced = task.stop == "superseded" and not seen.was_followed(task)
        assert not is_displaced, f"It was displaced, and not by a message: {task}"


@invariant
def no_approval_is_lost(scene, seen):
    tried = {each.key for each in scene.world.tries}
    excuses = ("budget", "the same write", "made earlier", "It was found that")
    excuses += ("an earlier", "of the quota", "for this amount", "for this action", "by now")
    for action in seen.actions.values():
        if action.id in scene.approved - tried:
            is_dropped = action.status == "not_done" and not action.will_retry
            assert not is_dropped or any(each in action.reason for each in excuses), (
                f"It was approved, and never tried: {action}"
            )


@invariant
def all_that_is_unfinished_is_on_a_list(scene, seen):
    if left := seen.left_to_recover():
        # `Recover.check` shows that `recover` then does take up what it has found here.
        found = {task.thread_id for task in unfinished(scene.worker(0).agent._runner)}
        for each in left:
            assert each.thread_id in found, f"It is on nobody's list: {each}"
