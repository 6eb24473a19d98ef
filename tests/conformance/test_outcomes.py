"""Writes whose outcome is not known, and the three ways to find out."""

import signal

import pytest
from conformance.hosts import needs
from conformance.shop import BOSS, LOOKUP, NOTIFY, OTHER_REFUND, REFUND
from support.forks import die, exit_code, fork
from support.lapses import lapse_leases, wrong_clock

from checkrein import CheckreinError, ToolError


def in_doubt(host, *replies, took_effect):
    """Return a refund whose connection broke, before or after it was paid."""
    (host.shop.after if took_effect else host.shop.before).append(ConnectionResetError())
    host.ask(*replies or [REFUND])
    [action] = host.storage.unsettled()
    assert (action.status, host.held_by) == ("unknown", "outcome_unknown")
    return action


def test_a_write_in_doubt_is_repeated_by_nothing(host, shop):
    action = in_doubt(host, took_effect=True)
    host.go_on()
    host.recover()
    host.ask(REFUND)
    assert (shop.keys, host.storage.unsettled()) == ([action.id], [action])


def test_a_write_that_is_settled_as_done_keeps_the_operators_result(host, shop):
    action = in_doubt(host, took_effect=True)
    host.storage.settle(action.id, done=True, result="seen", by="olga")
    host.go_on()
    ended = host.storage.action(action.id)
    assert (ended.status, ended.result, ended.settled_by) == ("done", "seen", "olga")
    assert (shop.done, host.storage.unsettled()) == (["refund A"], [])


@needs("its own loop")
@pytest.mark.parametrize(
    ("found", "heard"),
    [
        pytest.param({"done": True, "result": "seen"}, "seen", id="done"),
        pytest.param({"done": False}, "paid 10", id="retry"),
        pytest.param({"done": False, "retry": False}, "rejected", id="for good"),
    ],
)
def test_a_settlement_takes_its_task_to_the_end(host, found, heard):
    host.storage.settle(in_doubt(host, took_effect=False).id, **found)
    host.go_on()
    assert (host.heard(), host.held_by, host.recover()) == ([heard], None, [])


@pytest.mark.parametrize("then", ["go_on", "recover"])
def test_an_approved_write_that_was_not_done_is_made_whatever_was_said_since(host, shop, then):
    host.deps, shop.before = object(), [ConnectionResetError()]
    [action] = host.ask_approval(REFUND)
    host.answer(approve=[action.id], approver=BOSS)
    host.ask(LOOKUP)
    host.storage.settle(action.id, done=False)
    assert host.storage.action(action.id).will_retry
    host.ask(LOOKUP)
    getattr(host, then)()
    assert (shop.done, shop.keys, host.status(action)) == (["refund A"], [action.id] * 2, "done")


def test_a_write_that_is_ended_for_good_stays_so_and_can_be_asked_for_anew(host, shop):
    action = in_doubt(host, took_effect=False)
    host.storage.settle(action.id, done=False, retry=False)
    host.recover()
    assert (shop.done, host.storage.action(action.id).will_retry) == ([], False)
    host.ask(REFUND)
    assert [each.status for each in host.storage.actions()] == ["not_done", "done"]


def test_a_mistaken_not_done_is_corrected_before_it_pays_twice(host, shop):
    action = in_doubt(host, took_effect=True)
    host.storage.settle(action.id, done=False)
    host.storage.settle(action.id, done=True)
    host.recover()
    assert (shop.done, host.status(action)) == (["refund A"], "done")


def test_a_mistaken_done_is_corrected_after_its_task_has_ended(host, shop):
    action = in_doubt(host, took_effect=False)
    host.storage.settle(action.id, done=True)
    host.go_on()
    host.storage.settle(action.id, done=False)
    host.recover()
    assert (shop.done, shop.keys, host.status(action)) == (["refund A"], [action.id] * 2, "done")
    with pytest.raises(CheckreinError, match="nothing to settle"):  # its tool has said so
        host.storage.settle(action.id, done=False)


@needs("a model")
def test_the_write_after_one_in_doubt_does_not_run_ahead_of_it(host, shop):
    action = in_doubt(host, [REFUND, NOTIFY], took_effect=False)
    host.recover()
    assert shop.done == []
    host.storage.settle(action.id, done=False)
    host.recover()
    assert shop.done[0] == "refund A"


@needs("a model")
def test_an_approved_action_behind_one_in_doubt_runs_once_that_is_settled(host, shop):
    shop.after = [ConnectionResetError()]
    first, second = host.ask_approval([REFUND, OTHER_REFUND])
    host.answer(approve=[first.id, second.id], approver=BOSS)
    host.ask(LOOKUP)
    host.recover()
    assert (host.status(first), host.status(second)) == ("unknown", "approved")
    host.storage.settle(first.id, done=True)
    host.recover()
    assert shop.done == ["refund A", "refund B"]


def test_an_approved_action_whose_service_stays_down_ends_and_says_so(host, shop, no_backoff):
    shop.before = [ToolError("unavailable", "The bank is closed.")] * 3
    [action] = host.ask_approval(REFUND)
    ended = host.guard.decide(action.id, approve=True, approver=BOSS)
    host.go_on()
    assert (ended.status, ended.will_retry, ended.reason) == (
        "not_done",
        False,
        "The bank is closed.",
    )
    assert (shop.keys, host.heard()) == ([action.id] * 3, ["unavailable"])


@pytest.mark.parametrize("took_effect", [True, False])
def test_reconcile_finds_out_with_no_operator(host, shop, no_backoff, took_effect):
    (shop.after if took_effect else shop.before).append(ConnectionResetError())
    host.deploy({"reconcile": lambda key: "found" if shop.done else None})
    host.ask(REFUND)
    assert (shop.done, len({*shop.keys}), host.held_by) == (["refund A"], 1, None)
    assert host.heard() == ["found" if took_effect else "paid 10"]


def test_a_service_that_honours_the_key_is_asked_again_under_it(host, shop, no_backoff):
    shop.before = [ConnectionResetError()]
    host.deploy({"honours_key": True})
    host.ask(REFUND)
    [action] = host.storage.actions()
    assert (shop.keys, action.status, host.heard()) == ([action.id] * 2, "done", ["paid 10"])


def test_a_write_that_its_tool_refuses_is_not_done_and_needs_no_operator(host, shop):
    shop.before = [ToolError("rejected", "The card has expired.")]
    host.ask(REFUND)
    host.recover()
    [action] = host.storage.actions()
    assert (action.status, action.reason) == ("not_done", "The card has expired.")
    assert (len(shop.keys), host.storage.unsettled(), host.heard()) == (1, [], ["rejected"])


def test_a_write_whose_process_died_is_listed_reconciled_and_told_in_the_trace(host, shop):
    def die_while_paying():
        shop.after = [die]
        host.guard.decide(action.id, approve=True, approver=BOSS)

    [action] = host.ask_approval(REFUND, reconcile=lambda key: "found")
    assert exit_code(fork(die_while_paying)) == -signal.SIGKILL
    lapse_leases(host.storage)
    assert [each.id for each in host.storage.unsettled()] == [action.id]
    host.go_on()
    ended = host.storage.action(action.id)
    assert (ended.status, ended.settled_by, shop.keys) == ("done", "reconcile", [])
    trace = host.storage.trace(action.task_id)
    for view in (trace.to_text(), trace.to_html()):
        assert "Its process died" in view and "took effect. (reconcile)" in view


@pytest.mark.parametrize("seconds", [-86_400, 86_400], ids=["behind", "ahead"])
def test_a_workers_wrong_clock_expires_nothing_and_reorders_nothing(host, shop, seconds):
    [action] = host.ask_approval(REFUND, expires_in=600)
    with wrong_clock(seconds):
        assert host.guard.decide(action.id, approve=True, approver=BOSS).status == "done"
    host.go_on()
    with wrong_clock(seconds):
        host.ask(NOTIFY)
    first, second = host.storage.actions()
    assert (first.tool, second.tool, host.recover()) == ("refund", "notify", [])
    assert first.created <= first.decided <= second.created < first.created + 600


@needs("a model", "one conversation", "its own loop")
@pytest.mark.parametrize(
    ("first", "then", "heard"),
    [
        ({"done": False, "retry": False}, {"done": True, "result": "seen"}, "seen"),
        ({"done": True, "result": "seen"}, {"done": False, "retry": False}, "rejected"),
        ({"done": True, "result": "seen"}, {"done": False}, "paid 10"),
    ],
)
@pytest.mark.parametrize("told_by", ["go_on", "chat"])
def test_the_model_hears_of_a_corrected_settlement(host, first, then, heard, told_by):
    action = in_doubt(host, took_effect=False)
    host.storage.settle(action.id, **first, by=BOSS)
    getattr(host, told_by)()
    host.chat()
    host.storage.settle(action.id, **then)
    host.recover()
    host.chat()
    assert host.heard() == [heard]
