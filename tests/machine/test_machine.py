from dataclasses import replace

import pytest
from hypothesis import strategies as st
from machine.faults import Crash
from machine.machine import explore, moves
from machine.moves import (
    Call,
    Decide,
    EraseApprover,
    EraseOwner,
    Idle,
    Prune,
    Recover,
    RedeliverErased,
    Resume,
    Say,
    TryAgain,
)
from machine.world import Ask
from support.postgres import empty_database

from checkrein.guard import action_commands, writes
from checkrein.state import calls, tasks
from checkrein.state import moves as call_moves


def test_nothing_is_lost_or_repeated_in_a_few_scenes():
    assert explore(6, 4, shrink=False)["replayed"]


@pytest.mark.slow
def test_nothing_is_lost_or_repeated_on_sqlite():
    tally = explore(40, 1, shrink=False)
    assert all(tally[name] for name in ("Crash", "Outage", "Meanwhile", "replayed"))


@pytest.mark.real
def test_nothing_is_lost_or_repeated_on_postgres():
    explore(8, 2, new_location=empty_database, shrink=False)


def test_nothing_is_lost_or_repeated_with_a_key_while_people_are_erased(monkeypatch):
    monkeypatch.setenv("CHECKREIN_KEY", "a key of some length")
    erasing = [Call("grant"), Call("spend"), Decide(), EraseOwner(), EraseApprover()]
    often = moves | st.sampled_from([*erasing, RedeliverErased()])
    assert explore(6, 3, shrink=False, moves=often)["erased requests refused"]


def duplicates_are_never_found(patch):
    patch("checkrein.guard.gates.find_duplicate", lambda *_: None)
    patch("checkrein.guard.writes.find_duplicate", lambda *_: None)
    patch("checkrein.guard.gates.unknown_before", lambda *_: None)


def the_claim_is_stored_after_the_effect(patch):
    claim, conclude, unstored = writes.claim, writes.conclude, {}

    def skip(job, before, needs, admit):
        with job.context.store.event():
            admit(before)
        unstored[before.id] = (job, before, needs, lambda _: None)
        return replace(before, status="started", claims=before.claims + 1)

    def catch_up(store, claimed, *outcome, **changes):
        return conclude(store, claim(*unstored[claimed.id]), *outcome, **changes)

    patch(writes, "claim", skip)
    patch(writes, "conclude", catch_up)


def recover_skips_approved_actions(patch):
    def skipping(find):
        def found(database, *args):
            return [t for t in find(database, *args) if not owes(database, t)]

        return found

    def owes(database, task):
        return any(row.is_owed for row in calls.open_in(database, task.thread_id))

    patch(tasks, "due_for", skipping(tasks.due_for))
    patch(tasks, "owing", skipping(tasks.owing))


def resuming_refills_the_budget(patch):
    reopen = tasks.reopen

    def refill(database, task):
        database.rows("UPDATE rein_tasks SET steps = 0, attempts = 0 WHERE id = ?", (task,))
        reopen(database, task)

    patch(tasks, "reopen", refill)


def a_decision_frees_its_task_in_a_second_transaction(patch):
    update = call_moves._update_tasks

    def later(database, moved):
        def second():
            with database.transaction():
                update(database, moved)

        database.after_commit(second)

    patch(call_moves, "_update_tasks", later)


def a_rejection_is_stored_as_an_approval(patch):
    decide = action_commands.decide

    def approving(runner, given, *rest):
        decisions = [each.model_copy(update={"type": "approve"}) for each in given.decisions]
        return decide(runner, given.model_copy(update={"decisions": decisions}), *rest)

    patch(action_commands, "decide", approving)


def pruning_takes_every_thread(patch):
    def every(database, *_):
        return [thread for (thread,) in database.rows("SELECT id FROM rein_threads")]

    patch(tasks, "idle_threads", every)


def a_quota_is_checked_only_at_the_gates(patch):
    patch(writes, "check_limits", lambda *_, **__: {})


def a_failed_write_keeps_its_share(patch):
    patch("checkrein.state.quotas.give_back", lambda *_: None)


def an_erased_business_action_is_forgotten(patch):
    same = calls.same_business
    patch(calls, "same_business", lambda *given: [*filter(None, same(*given))])


def an_erased_request_is_forgotten(patch):
    patch("checkrein.state.requests.mark_all", lambda *_: 0)


LOST_REPLY = Say([[Ask("pay", luck="reply lost")]])
ACTIONS = [Call("refund"), Decide(), Decide(verdict="reject")]
# What each is reported as, and the moves to draw from, which are few so that the test is quick.
PLANTED = {
    duplicates_are_never_found: ("took effect twice", [LOST_REPLY, TryAgain()]),
    the_claim_is_stored_after_the_effect: ("effect is on record as", [Call("pay")]),
    recover_skips_approved_actions: ("nobody's list", ACTIONS),
    resuming_refills_the_budget: ("were refilled|and paid for", [LOST_REPLY, Resume(), Recover()]),
    a_decision_frees_its_task_in_a_second_transaction: ("nobody's list", ACTIONS),
    a_rejection_is_stored_as_an_approval: ("turned down|ran unapproved", ACTIONS),
    pruning_takes_every_thread: ("pruned unfinished", [*ACTIONS, Prune()]),
    a_quota_is_checked_only_at_the_gates: (
        "is counted",
        [Say([[Ask("spend"), Ask("spend", 1), Ask("wire")]]), Call("spend"), Decide()],
    ),
    a_failed_write_keeps_its_share: ("the actions say", [Call("spend", "refused")]),
    an_erased_business_action_is_forgotten: ("held twice", [Call("hold"), Prune()]),
    an_erased_request_is_forgotten: (
        "a second time",
        [Call("pay"), EraseOwner(), RedeliverErased()],
    ),
}


@pytest.mark.parametrize("plant", PLANTED)
def test_a_planted_fault_is_found(plant, monkeypatch):
    report, few = PLANTED[plant]
    drawn = st.sampled_from([Idle(), *few])
    crashes = st.sampled_from([None] * 8 + [*map(Crash, range(4, 24))])
    plant(monkeypatch.setattr)
    with pytest.raises(AssertionError, match=report):
        explore(100, 1, steps=12, shrink=False, moves=drawn, faults=crashes)
