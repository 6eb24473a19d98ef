"""Calls whose result comes later, and what stops or holds a task from outside."""

from datetime import timedelta

import pytest
from conformance.hosts import needs
from conformance.shop import ANN, BOSS, EXPORT, LOOKUP, NOTIFY, QUESTION, QUOTE, REFUND, THREAD
from langgraph.types import interrupt
from support.lapses import expire_calls

from checkrein import CheckreinError, ThreadBusy, ToolError

AT_ONCE = timedelta(0)


def wait_of(host, *replies):
    host.ask(*replies)
    [wait] = host.storage.waiting(tenant="north")
    assert host.held_by == "awaiting_result"
    return wait


def test_a_jobs_first_result_counts_and_its_tool_runs_once(host, shop):
    wait = wait_of(host, EXPORT)
    assert (wait.note, host.status(wait), host.storage.unsettled()) == ("job 7", "started", [])
    host.deploy()
    host.deliver({wait.id: "may.csv"})
    host.deliver({wait.id: "other.csv"})
    [action] = host.storage.actions()
    assert (action.status, action.result, shop.done) == ("done", "may.csv", ["export May"])
    assert host.storage.waiting() == []


@needs("its own loop")
@pytest.mark.parametrize("asked", [QUOTE, QUESTION], ids=["job", "question"])
def test_a_result_takes_its_task_to_the_end(host, asked):
    wait = wait_of(host, asked)
    with pytest.raises(CheckreinError, match="No call waits"):
        host.deliver({"guessed": "forged"})
    host.deliver({wait.id: "A"})
    assert (host.heard(), host.held_by) == (["A"], None)


def test_a_job_outlasts_later_messages_and_is_not_started_twice(host, shop):
    wait = wait_of(host, EXPORT)
    host.ask(EXPORT)
    assert (host.heard()[-1], host.storage.waiting()) == ("pending", [wait])
    host.deliver({wait.id: "may.csv"})
    assert (shop.done, host.status(wait)) == (["export May"], "done")


@needs("a model", "one conversation")
def test_the_next_message_tells_the_model_of_a_result(host, shop):
    wait = wait_of(host, QUOTE)
    host.chat()
    host.deliver({wait.id: "5 EUR"})
    host.chat()
    assert sum("5 EUR" in each.text for each in shop.model.requests[-1]["messages"]) == 1


@needs("a model")
def test_the_next_message_ends_a_question_and_the_write_that_waited_behind_it(host, shop):
    wait = wait_of(host, [QUESTION, NOTIFY])
    host.ask(LOOKUP)
    with pytest.raises(CheckreinError, match="No call waits"):
        host.deliver({wait.id: "late"})
    assert (host.storage.waiting(), host.recover(), shop.done) == ([], [], [])


def test_a_write_that_interrupts_gets_its_answer_and_takes_effect_once(host, shop):
    def confirm():
        shop.done.append(interrupt("Which card?"))

    shop.before = [confirm, confirm]
    [action] = host.ask_approval(REFUND)
    host.answer(approve=[action.id], approver=BOSS)
    [wait] = host.storage.waiting()
    assert (wait.note, shop.done, host.storage.unsettled()) == ("Which card?", [], [])
    host.deliver({wait.id: "Visa"})
    assert (shop.done, host.status(action)) == (["Visa", "refund A"], "done")


def test_a_job_that_fails_is_not_done(host):
    wait = wait_of(host, EXPORT)
    host.resume(results={wait.id: ToolError("rejected", "No orders.")})
    ended = host.storage.action(wait.id)
    assert (ended.status, ended.reason) == ("not_done", "No orders.")


def test_a_job_that_never_reports_goes_to_the_operator(host, shop):
    wait = wait_of(host, EXPORT)
    expire_calls(host.storage)
    assert [action.id for action in host.storage.unsettled()] == [wait.id]
    host.ask(EXPORT)
    assert (shop.done, host.storage.waiting()) == (["export May"], [])


def test_a_job_that_blocks_erasure_can_be_settled(host):
    wait = wait_of(host, EXPORT)
    with pytest.raises(CheckreinError, match="Settle it first"):
        host.storage.delete(THREAD)
    host.storage.settle(wait.id, done=True)
    host.storage.delete(THREAD)
    assert host.storage.threads() == host.storage.actions() == []


# Stop


@needs("a model")
@pytest.mark.parametrize("replies", [[QUOTE, NOTIFY], [[QUOTE, NOTIFY]]], ids=["next", "same"])
def test_a_result_does_not_wake_a_task_that_its_user_has_stopped(host, shop, replies):
    wait = wait_of(host, *replies)
    host.guard.cancel(THREAD, principal=ANN)
    host.deliver({wait.id: "5 EUR"})
    host.recover()
    assert (shop.done, host.storage.tasks(THREAD)[0].stop) == ([], "cancelled")


def test_stop_leaves_an_action_in_the_inbox_and_its_approval_is_carried_out(host, shop):
    [action] = host.ask_approval(REFUND)
    shop.replies.append(NOTIFY)
    host.guard.cancel(THREAD, principal=ANN)
    assert host.guard.decide(action.id, approve=True, approver=BOSS).status == "done"
    assert (host.recover(), shop.done) == ([], ["refund A"])


@needs("a model")
def test_a_supervisors_answer_to_the_pause_does_not_wake_a_stopped_task(host, shop):
    [action] = host.ask_approval(REFUND, NOTIFY)
    host.guard.cancel(THREAD, principal=ANN)
    host.answer(approve=[action.id], approver=BOSS)
    assert shop.done == ["refund A"]


# Halts


@needs("its own loop")
@pytest.mark.parametrize("tenant", [..., "north"], ids=["everywhere", "in its tenant"])
def test_a_halted_task_goes_on_once_the_halt_is_lifted(host, shop, tenant):
    host.storage.halt(tenant="south")
    host.storage.halt("refund", reason="audit", tenant=tenant)
    host.ask(REFUND)
    assert (host.held_by, shop.done) == ("halted", [])
    host.storage.unhalt("refund", tenant=tenant)
    host.go_on()
    assert (host.held_by, shop.done, host.heard()) == (None, ["refund A"], ["paid 10"])


@pytest.mark.parametrize("way", ["pause", "decide"])
def test_an_approval_during_a_halt_is_carried_out_by_recover(host, shop, way):
    [action] = host.ask_approval(REFUND)
    host.storage.halt("refund")
    if way == "pause":
        host.answer(approve=[action.id], approver=BOSS)
    else:
        host.guard.decide(action.id, approve=True, approver=BOSS)
    host.recover()
    host.ask(LOOKUP)
    assert [each.id for each in host.storage.actions(status="approved")] == [action.id]
    assert (shop.done, host.storage.prune(AT_ONCE)) == ([], [])
    host.storage.unhalt("refund")
    host.recover()
    assert (shop.done, host.status(action), host.recover()) == (["refund A"], "done", [])


# Pruning


@pytest.mark.parametrize("unfinished", ["pending", "job", "unknown"])
def test_pruning_keeps_a_thread_until_its_last_action_has_ended(host, shop, unfinished):
    shop.after = [ConnectionResetError()]
    host.deploy({"approvers": ["supervisor"]} if unfinished == "pending" else {})
    host.ask(EXPORT if unfinished == "job" else REFUND)
    host.ask(LOOKUP)
    assert host.storage.prune(AT_ONCE) == []
    [action] = host.storage.actions(status=["pending", "started", "unknown"])
    if unfinished == "pending":
        host.guard.withdraw(action.id, principal=ANN)
    else:
        host.storage.settle(action.id, done=True)
    host.recover()
    host.ask(LOOKUP)
    assert host.storage.prune(timedelta(hours=1)) == []
    assert host.storage.prune(AT_ONCE) == [THREAD]


# Overlapping runs


@needs("a lease")
def test_a_busy_thread_turns_away_other_runs_and_keeps_nothing_of_them(host, shop):
    with host.busy():
        for overlap in (
            lambda: host.ask(NOTIFY),
            lambda: host.guard.resume(THREAD, principal=ANN),
            lambda: host.storage.delete(THREAD),
        ):
            with pytest.raises(ThreadBusy):
                overlap()
        shop.replies.clear()
        assert (host.recover(), host.storage.prune(AT_ONCE)) == ([], [])
    assert (shop.done, len(host.storage.tasks(THREAD)), host.heard()) == ([], 1, ["over"])
