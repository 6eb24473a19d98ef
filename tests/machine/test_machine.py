from dataclasses import replace

import pytest
from hypothesis import strategies as st
from machine.faults import Crash
from machine.machine import explore, moves_of, points
from machine.moves import Call, Decide, Prune, Resume, Say, TryAgain
from support.postgres import empty_database

from checkrein.guard import writes
from checkrein.guard.runner import Runner
from checkrein.state import calls, tasks


def test_nothing_is_lost_or_repeated_on_sqlite():
    tally = explore(60, 1)
    assert all(tally[name] for name in ("Crash", "Outage", "Meanwhile", "replayed"))


@pytest.mark.real
def test_nothing_is_lost_or_repeated_on_postgres():
    explore(10, 2, new_location=empty_database)


def duplicates_are_never_found(patch):
    patch("checkrein.guard.gates.find_duplicate", lambda *_: None)
    patch("checkrein.guard.writes.find_duplicate", lambda *_: None)


def the_claim_is_never_stored(patch):
    def claim(job, before, spend):
        with job.context.store.event():
            spend()
        return replace(before, status="started", claims=before.claims + 1)

    patch(writes, "claim", claim)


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
    update = calls._update_tasks

    def later(database, moved):
        def second():
            with database.transaction():
                update(database, moved)

        database.after_commit(second)

    patch(calls, "_update_tasks", later)


def a_rejection_is_stored_as_an_approval(patch):
    decide = Runner.decide

    def approving(self, given, *rest):
        decisions = [each.model_copy(update={"type": "approve"}) for each in given.decisions]
        return decide(self, given.model_copy(update={"decisions": decisions}), *rest)

    patch(Runner, "decide", approving)


def pruning_takes_every_thread(patch):
    def every(database, *_):
        return [thread for (thread,) in database.rows("SELECT id FROM rein_threads")]

    patch(tasks, "idle_threads", every)


CRASHES, NONE = st.builds(Crash, points), st.none()
# What each is reported as. So that it is found in seconds, only some moves and faults are drawn.
PLANTED = {
    duplicates_are_never_found: ("took effect twice", [Say, TryAgain], CRASHES),
    the_claim_is_never_stored: ("effect is on record as", [Say, Call], CRASHES),
    recover_skips_approved_actions: ("nobody's list", [Call, Decide], CRASHES),
    resuming_refills_the_budget: ("were refilled|and paid for", [Say, Resume], CRASHES),
    a_decision_frees_its_task_in_a_second_transaction: ("nobody's list", [Call, Decide], CRASHES),
    a_rejection_is_stored_as_an_approval: ("turned down", [Call, Decide], NONE),
    pruning_takes_every_thread: ("pruned unfinished", [Say, Prune], NONE),
}


@pytest.mark.parametrize("plant", PLANTED)
def test_a_planted_fault_is_found(plant, monkeypatch):
    report, kinds, faults = PLANTED[plant]
    plant(monkeypatch.setattr)
    with pytest.raises(AssertionError, match=report):
        explore(100, 1, steps=10, shrink=False, moves=moves_of(*kinds), faults=faults)
