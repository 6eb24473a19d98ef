"""What users, approvers and operators do. Each move is a small value, and so prints as a program.

To add one, write a `Move` with `make`, and give `@move` a strategy for each of its fields.
"""

from dataclasses import dataclass
from datetime import timedelta

from hypothesis import strategies as st
from machine.checks import View
from machine.scene import BOSSES, Request, deps_for
from machine.world import DAY, LUCK, OWNERS, WRITES, Ask, Release, receipt, wording

from checkrein import Budget, Principal, ToolError
from checkrein.state.requests import RequestErased

MOVES = []  # each kind of move with its strategy, as often as its weight says
BUDGETS = {
    "usual": None,
    "few steps": Budget(steps=2, calls=10, attempts=10),
    "few calls": Budget(steps=8, calls=2, attempts=10),
    "one attempt": Budget(steps=8, calls=10, attempts=1),
}


def mostly(usual, *others):
    return st.sampled_from([usual] * 2 * len(others) + [*others])


picks, threads = st.integers(0, 3), mostly("a", "b")
hosts, budgets, lucks = mostly("agent", "guard"), mostly(*BUDGETS), mostly(*LUCK)
asks = st.builds(
    Ask,
    st.sampled_from([*WRITES, "refund", "wire", "spend", "hold", "lookup", "ask_user"]),
    mostly(0, 1),
    lucks,
    st.sampled_from([False] * 4 + [True]),
)
replies = st.lists(asks, min_size=1, max_size=3)
plans = st.one_of(
    st.lists(replies, min_size=1, max_size=2),
    replies.flatmap(lambda reply: st.just([reply, reply[:1]])),  # it repeats its first call
    st.just([]),
)


def move(weight=1, **fields):
    def register(kind):
        kind = dataclass(frozen=True)(kind)
        MOVES.extend([(kind, st.builds(kind, **fields))] * weight)
        return kind

    return register


class Move:
    interruptible = True  # another worker may make a move in the middle of it
    interrupts = True  # it may be that other move

    def is_possible(self, scene):
        return True

    def make(self, scene, worker):
        raise NotImplementedError

    def check(self, scene):
        """Assert what must hold if the move has met no fault and raised nothing."""


@dataclass(frozen=True)
class Idle(Move):
    def is_possible(self, scene):
        return False


class Picking(Move):
    """It acts on one item of a list. Its field `pick` counts round that list."""

    def choices(self, scene):
        raise NotImplementedError

    def is_possible(self, scene):
        return bool(self.choices(scene))

    def picked(self, scene):
        items = self.choices(scene)
        return items[self.pick % len(items)]


class InThread(Move):
    def is_possible(self, scene):
        return self.thread in scene.threads()


def _as_owner(thread):
    return {"principal": OWNERS[thread], "deps": deps_for(OWNERS[thread])}


def _new_request(scene, thread, plan, orders=None, **more):
    number = scene.tally["requests"] = scene.tally["requests"] + 1
    request = Request(number, thread, plan, orders or f"r{number}", **more)
    for ask in () if orders else (ask for reply in plan for ask in reply):
        scene.world.luck[ask.tool, f"{request.orders}-{ask.item}"] = ask.luck
    scene.requests.append(request)
    return request


def _send(request, worker, how):
    options = _as_owner(request.thread) | {"thread_id": request.thread, "budget": request.budget}
    options["request_id"] = str(request.number)
    text = wording(request.number, request.thread, request.orders, request.plan)
    if request.is_call:
        host = worker.guard if how == "guard" else worker.agent
        host.call(request.plan[0][0].tool, {"order": f"{request.orders}-0"}, **options)
    elif how == "accept":
        worker.agent.accept(text, **options)
    else:
        worker.agent.run(text, **options)
    request.taken = True


# Users


@move(
    6,
    plan=plans,
    thread=threads,
    how=mostly("run", "accept"),
    budget=budgets,
    model_fails=st.sampled_from([False] * 7 + [True]),
)
class Say(Move):
    plan: list
    thread: str = "a"
    how: str = "run"
    budget: str = "usual"
    model_fails: bool = False

    def make(self, scene, worker):
        request = _new_request(scene, self.thread, self.plan, budget=BUDGETS[self.budget])
        if self.model_fails:
            scene.world.outages.add(request.number)
        _send(request, worker, self.how)


@move(2, tool=st.sampled_from([*WRITES]), luck=lucks, thread=threads, host=hosts)
class Call(Move):
    tool: str
    luck: str = "fine"
    thread: str = "a"
    host: str = "agent"

    def make(self, scene, worker):
        plan = [[Ask(self.tool, 0, self.luck)]]
        _send(_new_request(scene, self.thread, plan, is_call=True), worker, self.host)


@move(2, pick=picks)
class TryAgain(Picking):
    """A new message asks for the same writes as an earlier request."""

    pick: int = 0

    def choices(self, scene):
        return [each for each in scene.requests[::-1] if each.taken]

    def make(self, scene, worker):
        old = self.picked(scene)
        _send(_new_request(scene, old.thread, old.plan, old.orders), worker, "run")


@move(pick=picks)
class Redeliver(Picking):
    """A queue delivers a request a second time."""

    pick: int = 0

    def choices(self, scene):
        return scene.requests[::-1]

    def make(self, scene, worker):
        _send(self.picked(scene), worker, "run")


@move(pick=picks)
class RedeliverErased(Picking):
    """A queue delivers a request whose thread has been erased or pruned."""

    pick: int = 0

    def choices(self, scene):
        return scene.erased_requests[::-1]

    def make(self, scene, worker):
        try:
            _send(self.picked(scene), worker, "run")
        except RequestErased:
            scene.tally["erased requests refused"] += 1
        else:
            scene.world.complaints.append("An erased request was taken a second time.")


@move(2, thread=threads, with_deps=st.sampled_from([True] * 5 + [False]))
class Resume(InThread):
    thread: str = "a"
    with_deps: bool = True

    def make(self, scene, worker):
        options = _as_owner(self.thread) | ({} if self.with_deps else {"deps": None})
        worker.agent.resume(self.thread, **options)


@move(thread=threads)
class Cancel(InThread):
    thread: str = "a"

    def make(self, scene, worker):
        worker.agent.cancel(self.thread, principal=OWNERS[self.thread])


@move(2, pick=picks, host=hosts)
class Withdraw(Picking):
    pick: int = 0
    host: str = "agent"

    def choices(self, scene):
        unrun = scene.storage.actions(status=["pending", "approved"])
        return [each for each in unrun if not each.ordered_by]

    def make(self, scene, worker):
        action = self.picked(scene)
        getattr(worker, self.host).withdraw(action.id, principal=action.principal)
        scene.denied.add(action.id)


@move(4, pick=picks, fails=mostly(False, True))
class Deliver(Picking):
    """A job reports, or a user answers a question."""

    pick: int = 0
    fails: bool = False

    def choices(self, scene):
        return scene.storage.waiting()

    def make(self, scene, worker):
        wait, result = self.picked(scene), ToolError("timeout") if self.fails else "It is ready."
        options = _as_owner(wait.thread_id)
        worker.agent.resume(wait.thread_id, results={wait.id: result}, **options)


@move(2, pick=picks, host=hosts)
class Undo(Picking):
    interruptible = False  # an operator's mistake in between could no longer be corrected
    pick: int = 0
    host: str = "agent"

    def choices(self, scene):
        actions = scene.actions()
        unsure = {each.task_id for each in actions if each.id in scene.mistaken}
        done = (each for each in actions if each.status == "done" and each.task_id not in unsure)
        return [each for each in done if "undo" in WRITES.get(each.tool, ())]

    def make(self, scene, worker):
        action = self.picked(scene)
        by = Principal("olga", "north") if self.host == "guard" else None  # an operator
        getattr(worker, self.host).undo(action.task_id, by=by, **_as_owner(action.thread_id))


# Approvers


@move(
    9,
    pick=picks,
    verdict=mostly("approve", "reject", "edit"),
    how=st.sampled_from(["agent", "guard", "resume"]),
    by_boss=st.sampled_from([True] * 5 + [False]),
)
class Decide(Picking):
    pick: int = 0
    verdict: str = "approve"
    how: str = "agent"
    by_boss: bool = True  # or else by the user who asked

    def choices(self, scene):
        return scene.storage.pending()

    def make(self, scene, worker):
        action = self.picked(scene)
        used = {*action.votes, *scene.editors[action.id]}
        used |= scene.erased_votes[action.id, action.revision]
        boss = next((each for each in BOSSES if each.id not in used), None)
        verdict = (
            self.verdict if boss and not (action.undoes and self.verdict == "edit") else "reject"
        )
        approver, approve = (
            boss or BOSSES[0] if self.by_boss else action.principal,
            verdict != "reject",
        )
        # Each edit is to an amount of its own, and so makes a write that nothing else asks for.
        amount = 100 + scene.tally["steps"] if verdict == "edit" else action.args.get("amount", 0)
        edit = action.args | {"amount": amount} if verdict == "edit" else None
        if edit and action.approvers:
            scene.editors[action.id].add(approver.id)
        elif approve and (self.by_boss or not action.approvers):
            scene.approvals[action.id].add((amount, scene.release.version, approver.id))
        if "An identical write" in action.reason:
            scene.warned.add(action.id)
        options = _as_owner(action.thread_id) | {"approver": approver}
        if self.how == "resume":
            decision = {verdict: {action.id: edit} if edit else [action.id]}
            worker.agent.resume(action.thread_id, **decision, **options)
        else:
            del options["principal"]
            getattr(worker, self.how).decide(action.id, approve=approve, edit=edit, **options)
        (scene.approved if approve else scene.denied).add(action.id)


# Operators


@move(3, host=hosts)
class Recover(Move):
    host: str = "agent"

    def make(self, scene, worker):
        getattr(worker, self.host).recover(deps_for=deps_for)

    def check(self, scene):
        left = View(scene).left_to_recover() if self.host == "agent" else []
        assert not left, f"It is on nobody's list, and recover has left it: {left[0]}"


@move(5, pick=picks, retry=mostly(True, False), errs=mostly(False, True))
class Settle(Picking):
    """An operator looks at the world. One who `errs` first says that the write is done."""

    interruptible = False  # what the operator has seen would be out of date
    pick: int = 0
    retry: bool = True
    errs: bool = False

    def choices(self, scene):
        mistaken = [each for each in scene.actions() if each.id in scene.mistaken]
        return [*mistaken, *scene.storage.unsettled()]

    def make(self, scene, worker):
        action = self.picked(scene)
        found = next((each for each in scene.world.effects if each.key == action.id), None)
        if self.errs and not found and action.id not in scene.mistaken:
            scene.mistaken.add(action.id)
            worker.storage.settle(action.id, done=True, by="olga")
        try:
            done, result = bool(found), found and receipt(found)
            worker.storage.settle(action.id, done=done, result=result, by="olga", retry=self.retry)
        finally:
            if found or scene.storage.action(action.id).status != "done":
                scene.mistaken.discard(action.id)


@move(tool=st.sampled_from([None, "pay", "refund", "wire"]), in_tenant=st.booleans())
class Halt(Move):
    tool: str | None = None
    in_tenant: bool = False

    def make(self, scene, worker):
        worker.storage.halt(self.tool, tenant="north" if self.in_tenant else ...)


@move(4)
class Unhalt(Move):
    def is_possible(self, scene):
        return bool(scene.storage.halts())

    def make(self, scene, worker):
        for tool in scene.storage.halts():
            worker.storage.unhalt(None if tool == "*" else tool)


@move(writes=mostly("allow", "ask"), new_tools=st.booleans())
class Deploy(Move):
    interruptible = interrupts = False
    writes: str = "allow"
    new_tools: bool = False

    def make(self, scene, worker):
        release = Release(scene.release.version + self.new_tools, self.writes)
        if release != scene.release:
            scene.redeployed.update(scene.threads())
        scene.release = release
        scene.stop_workers()


def _forget(scene, before, thread):
    scene.forget(thread)
    for action in map(before.actions.get, scene.mistaken & before.actions.keys()):
        if action.thread_id == thread:
            scene.mistaken.remove(action.id)
            scene.erased_in_error += action.args["amount"] * (action.tool == "spend")


@move()
class Prune(Move):
    interruptible = interrupts = False

    def make(self, scene, worker):
        before, stored = View(scene), scene.threads()
        try:
            worker.storage.prune(timedelta(0))
        finally:
            for thread in {*stored} - {*scene.threads()}:
                _forget(scene, before, thread)
                for each in (*before.unfinished_actions(), *before.unfinished_tasks()):
                    assert each.thread_id != thread, f"It was pruned unfinished: {each}"


@move(thread=threads)
class EraseOwner(InThread):
    interruptible = interrupts = False
    thread: str = "a"

    def make(self, scene, worker):
        before = View(scene)
        try:
            worker.storage.erase(OWNERS[self.thread])
        finally:
            if self.thread not in scene.threads():
                _forget(scene, before, self.thread)
                for each in before.actions.values():
                    is_open = each.thread_id == self.thread and each.unsettled
                    assert not is_open, f"It was erased in doubt: {each}"

    def check(self, scene):
        assert self.thread not in scene.threads()


@move(pick=picks)
class EraseApprover(Picking):
    interruptible = interrupts = False
    pick: int = 0

    def choices(self, scene):
        named = {name for each in scene.actions() for name in (each.approver, *each.votes)}
        return [each for each in BOSSES if each.id in named]

    def make(self, scene, worker):
        boss = self.picked(scene)
        for action in scene.storage.pending():
            scene.erased_votes[action.id, action.revision] |= {boss.id} & {*action.votes}
        worker.storage.erase(boss)
        assert boss not in self.choices(scene), "An approver is still named."


# Clocks


@move(hours=st.sampled_from([-48, -1, 1, 48]))
class SetClock(Move):
    hours: int = 0

    def make(self, scene, worker):
        worker.skew = self.hours * 3600.0


@move()
class TwoDaysPass(Move):
    interrupts = False

    def make(self, scene, worker):
        scene.clock.ahead += 2 * DAY
