"""From the question to a person until the write is made, or is known never to be."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from functools import partial

import pytest
from conformance.hosts import needs
from conformance.shop import ANN, BOSS, CY, EXPORT, LOOKUP, NOTIFY, OTHER_REFUND, REFUND, THREAD
from support.lapses import expire_calls

from checkrein import CheckreinError, NotOwner, Principal

SMALLER = {"order": "A", "amount": 4}
DECISIONS = pytest.mark.parametrize(
    ("kind", "status", "heard"),
    [
        ("approve", "done", "paid 10"),
        ("edit", "done", "paid 4"),
        ("reject", "rejected", "rejected"),
    ],
)


def in_the_pause(host, action, kind="approve", approver=BOSS):
    given = {"approve": [action.id], "edit": {action.id: SMALLER}, "reject": {action.id: "No."}}
    host.answer(**{kind: given[kind]}, approver=CY if kind == "edit" else approver)
    if kind == "edit":  # nobody approves values of their own
        in_the_pause(host, action)


def by_its_id(host, action, kind="approve", approver=BOSS):
    more = {"approve": {}, "edit": {"edit": SMALLER}, "reject": {"reason": "No."}}[kind]
    given = {"approve": kind != "reject", "approver": approver, "deps": host.deps}
    if kind == "edit":
        host.guard.decide(action.id, **given | {"approver": CY}, **more)
        return by_its_id(host, action)
    return host.guard.decide(action.id, **given, **more)


BOTH_WAYS = pytest.mark.parametrize("decide", [in_the_pause, by_its_id])


def test_an_action_waits_in_the_inbox_and_is_announced_once(host, shop):
    told = []
    host.deploy({"approvers": ["supervisor"], "expires_in": 600}, on_pending=told.append)
    host.ask(REFUND)
    host.go_on()
    host.recover()
    [action] = host.storage.pending(tenant="north")
    assert (told, shop.done, host.held_by) == ([action], [], "awaiting_approval")
    assert (action.args, action.thread_id) == ({"order": "A", "amount": 10}, THREAD)
    assert (action.principal, action.approvers) == (ANN, ["supervisor"])
    assert action.created == pytest.approx(time.time(), abs=60)
    assert action.expires == pytest.approx(action.created + 600, abs=1)


@DECISIONS
def test_a_decision_in_the_pause_takes_the_task_to_its_end(host, shop, kind, status, heard):
    [action] = host.ask_approval(REFUND)
    host.deploy({"approvers": ["supervisor"]})
    in_the_pause(host, action, kind)
    ended = host.storage.action(action.id)
    assert (ended.status, ended.approver, host.heard()) == (status, "bo", [heard])
    assert shop.done == ["refund A"] * (status == "done")
    assert (host.storage.pending(), host.held_by, host.recover()) == ([], None, [])


@DECISIONS
def test_decide_needs_no_model_and_the_task_hears_of_it_afterwards(host, shop, kind, status, heard):
    [action] = host.ask_approval(REFUND)
    requests = len(shop.model.requests)
    ended = by_its_id(host, action, kind)
    assert (ended.status, ended.approver, len(shop.model.requests)) == (status, "bo", requests)
    assert ended.decided >= ended.created
    assert (ended.reason, ended.result) == (("No.", None) if kind == "reject" else (None, heard))
    host.go_on()
    assert (host.heard(), host.held_by) == ([heard], None)
    assert shop.done == ["refund A"] * (status == "done")


def test_decide_works_while_the_thread_is_busy(host, shop):
    [action] = host.ask_approval(REFUND)
    with host.busy():
        assert (by_its_id(host, action).status, shop.done) == ("done", ["refund A"])
    host.recover()
    assert (shop.done, host.recover()) == (["refund A"], [])


def test_a_second_decision_changes_nothing(host, shop):
    [action] = host.ask_approval(REFUND)
    in_the_pause(host, action, "reject")
    with pytest.raises(CheckreinError, match="awaits no decision"):
        by_its_id(host, action)
    assert (shop.done, host.status(action)) == ([], "rejected")


@BOTH_WAYS
def test_an_edit_passes_the_gates_too(host, shop, decide):
    [action] = host.ask_approval(REFUND, authorize=lambda who, args: args["amount"] > 5)
    with pytest.raises(CheckreinError, match="edit is refused"):
        decide(host, action, "edit")
    assert host.storage.pending() == [action]
    decide(host, action)
    assert host.storage.action(action.id).result == "paid 10"


@BOTH_WAYS
def test_only_a_second_person_with_the_role_and_the_tenant_decides(host, shop, decide):
    [action] = host.ask_approval(REFUND)
    herself, stranger = Principal("ann", "north", BOSS.roles), Principal("bo", "south", BOSS.roles)
    for approver in (None, "bo", Principal("cy", "north"), stranger, herself):
        with pytest.raises(CheckreinError, match=r"second person|another tenant"):
            decide(host, action, approver=approver)
    assert (shop.done, host.storage.pending()) == ([], [action])
    decide(host, action)
    assert shop.done == ["refund A"]


@BOTH_WAYS
def test_an_expired_action_leaves_the_inbox_and_never_runs(host, shop, decide):
    [action] = host.ask_approval(REFUND, expires_in=600)
    expire_calls(host.storage)
    assert (host.storage.pending(), host.status(action)) == ([], "expired")
    try:
        decide(host, action)
    except CheckreinError as refusal:  # a graph's pause is over by then, and it just goes on
        assert "expired" in str(refusal)
        host.go_on()
    assert (shop.done, host.heard(), host.held_by) == ([], ["rejected"], None)
    assert host.storage.action(action.id).reason


def test_only_the_requester_withdraws_and_then_nobody_can_approve(host, shop):
    [action] = host.ask_approval(REFUND)
    with pytest.raises(NotOwner):
        host.guard.withdraw(action.id, principal=BOSS)
    ended = host.guard.withdraw(action.id, principal=ANN, reason="Found it.")
    assert (ended.status, ended.reason, host.storage.pending()) == ("withdrawn", "Found it.", [])
    with pytest.raises(CheckreinError, match="awaits no decision"):
        by_its_id(host, action)
    host.go_on()
    assert (shop.done, host.heard(), host.held_by) == ([], ["rejected"], None)


def test_a_requester_who_rejects_her_own_action_withdraws_it(host, shop):
    [action] = host.ask_approval(REFUND)
    in_the_pause(host, action, "reject", ANN)
    assert (shop.done, host.status(action), host.held_by) == ([], "withdrawn", None)


def test_an_approved_action_can_be_withdrawn_until_it_starts(host, shop):
    [first] = host.ask_approval(REFUND)
    by_its_id(host, first)
    with pytest.raises(CheckreinError, match="is done"):
        host.guard.withdraw(first.id, principal=ANN)
    [second] = host.ask_approval(OTHER_REFUND)
    host.storage.halt("refund")
    assert by_its_id(host, second).status == "approved"
    host.guard.withdraw(second.id, principal=ANN)
    host.storage.unhalt("refund")
    host.recover()
    assert (shop.done, host.status(second)) == (["refund A"], "withdrawn")


# Later messages


@needs("a model")
def test_a_new_message_withdraws_what_only_waited_for_its_user(host, shop):
    host.deploy(writes="ask")
    host.ask(REFUND)
    [action] = host.storage.pending()
    host.ask(LOOKUP)
    assert (host.status(action), host.storage.pending()) == ("withdrawn", [])
    with pytest.raises(CheckreinError, match="awaits no decision"):
        by_its_id(host, action)
    assert (shop.done, host.recover()) == ([], [])


def test_a_supervisors_action_outlasts_later_messages(host, shop):
    [action] = host.ask_approval(REFUND)
    host.chat()
    host.ask(LOOKUP)
    assert host.storage.pending() == [action]
    ended = by_its_id(host, action)
    host.recover()
    assert (ended.status, ended.task_id, shop.done) == ("done", action.task_id, ["refund A"])


@needs("its own loop")
@pytest.mark.parametrize(("kind", "heard"), [("approve", "paid 10"), ("reject", "rejected")])
def test_a_late_decision_goes_on_with_the_task_that_asked(host, shop, kind, heard):
    [action] = host.ask_approval(REFUND)
    host.chat()
    host.resume(**{kind: [action.id]}, approver=BOSS)
    asking, _ = host.storage.tasks(THREAD)
    assert (host.heard()[-1], asking.id) == (heard, action.task_id)
    assert asking.stop in ("answered", "refused")


@needs("a model", "one conversation", "a lasting pause")
def test_the_next_message_tells_the_model_what_has_become_of_an_action(host, shop):
    [action] = host.ask_approval(REFUND)
    host.chat()
    assert host.heard() == ["pending"]
    by_its_id(host, action)
    host.chat()
    assert (host.heard(), host.recover(), shop.done) == (["paid 10"], [], ["refund A"])


def test_asking_again_for_a_pending_write_makes_no_second_action(host, shop):
    [action] = host.ask_approval(REFUND)
    host.ask(REFUND)
    assert [each.id for each in host.storage.pending()] == [action.id]
    by_its_id(host, action)
    host.go_on()
    assert (shop.done, host.storage.pending()) == (["refund A"], [])


# Replies with several calls


@needs("a model")
@BOTH_WAYS
def test_no_call_of_a_reply_runs_until_all_are_decided_and_then_in_order(host, shop, decide):
    first, second = host.ask_approval([REFUND, NOTIFY, OTHER_REFUND])
    decide(host, second)
    assert (shop.done, host.status(second), host.recover()) == ([], "approved", [])
    decide(host, first)
    host.go_on()
    assert shop.done == ["refund A", "notify hello", "refund B"]
    assert host.heard() == ["paid 10", "sent", "paid 10"]


@needs("a model")
def test_one_action_of_a_reply_is_paid_though_the_other_is_rejected(host, shop):
    first, second = host.ask_approval([REFUND, OTHER_REFUND])
    by_its_id(host, first)
    by_its_id(host, second, "reject")
    assert (shop.done, host.status(first), host.status(second)) == (
        ["refund A"],
        "done",
        "rejected",
    )


@needs("a model")
@pytest.mark.parametrize("asked", [{}, {"approvers": (), "approval": True}], ids=["boss", "user"])
def test_a_message_between_two_approvals_undoes_neither_and_splits_no_reply(host, shop, asked):
    first, second = host.ask_approval([NOTIFY, REFUND, OTHER_REFUND], **asked)
    by_its_id(host, first)
    host.ask(LOOKUP)
    assert (host.status(first), host.storage.pending(), shop.done) == ("approved", [second], [])
    by_its_id(host, second)
    host.recover()
    assert shop.done == ["notify hello", "refund A", "refund B"]


@needs("a model")
def test_the_write_after_a_late_approval_is_not_left_behind(host, shop):
    [action] = host.ask_approval([REFUND, NOTIFY])
    host.ask(LOOKUP)
    by_its_id(host, action)
    assert shop.done == ["refund A", "notify hello"]


@needs("a model")
def test_withdrawing_an_action_takes_the_rest_of_its_reply_along(host, shop):
    [action] = host.ask_approval([NOTIFY, REFUND])
    host.guard.withdraw(action.id, principal=ANN)
    host.go_on()
    assert (shop.done, host.heard()) == ([], ["rejected", "rejected"])


@needs("a model")
def test_two_supervisors_who_decide_one_reply_at_once_have_each_write_made_once(host, shop):
    asked = host.ask_approval([REFUND, NOTIFY, OTHER_REFUND])
    with ThreadPoolExecutor(2) as pool:
        assert len([*pool.map(partial(by_its_id, host), asked)]) == 2
    assert shop.done == ["refund A", "notify hello", "refund B"]


@needs("a model")
@pytest.mark.parametrize("end", ["expires", "is withdrawn"])
def test_an_approved_action_runs_when_the_other_of_its_reply_ends_undecided(host, shop, end):
    first, second = host.ask_approval([REFUND, OTHER_REFUND], expires_in=600)
    by_its_id(host, second)
    host.ask(LOOKUP)
    if end == "expires":
        expire_calls(host.storage)
    else:
        host.guard.withdraw(first.id, principal=ANN)
    host.recover()
    assert (shop.done, host.status(second)) == (["refund B"], "done")


@needs("a model")
@BOTH_WAYS
def test_an_approved_action_behind_a_job_runs_after_its_result(host, shop, decide):
    [action] = host.ask_approval([EXPORT, REFUND])
    decide(host, action)
    host.ask(LOOKUP)
    assert (shop.done, host.status(action)) == (["export May"], "approved")
    host.deliver({host.storage.waiting()[0].id: "may.csv"})
    assert shop.done == ["export May", "refund A"]


# Deployments and deps


@BOTH_WAYS
def test_an_action_does_not_run_once_writes_are_off_and_says_where_it_stands(host, shop, decide):
    [action] = host.ask_approval(REFUND)
    host.deploy({"approvers": ["supervisor"]}, writes="off")
    with suppress(CheckreinError):
        decide(host, action)
    now = host.storage.action(action.id)
    assert shop.done == [] and now.status in ("pending", "not_done") and now.reason


@BOTH_WAYS
def test_an_action_whose_tool_has_changed_goes_back_to_the_inbox(host, shop, decide):
    [action] = host.ask_approval(REFUND)
    host.deploy({"approvers": ["supervisor"], "description": "Pay it back to the customer."})
    decide(host, action)
    [again] = host.storage.pending()
    assert (again.id, shop.done, host.held_by) == (action.id, [], "awaiting_approval")
    assert "has changed" in again.reason
    decide(host, again)
    assert shop.done == ["refund A"]


def test_an_approval_does_not_cover_a_tool_that_now_needs_another_role(host, shop):
    [action] = host.ask_approval(REFUND)
    host.storage.halt("refund")
    by_its_id(host, action)
    host.deploy({"approvers": ["finance"]})
    host.storage.unhalt("refund")
    host.recover()
    [again] = host.storage.pending()
    assert (again.approvers, again.approver, shop.done) == (["finance"], None, [])
    assert by_its_id(host, again, approver=Principal("fi", "north", ["finance"])).status == "done"


@needs("a model")
@BOTH_WAYS
def test_a_write_that_waited_unasked_is_asked_about_under_a_stricter_policy(host, shop, decide):
    host.deploy({"approval": lambda who, args: args["order"] == "B"})
    host.ask([REFUND, OTHER_REFUND])
    [large] = host.storage.pending()
    host.deploy({"approval": lambda who, args: True})
    decide(host, large)
    [small] = host.storage.pending()
    assert (small.args["order"], shop.done) == ("A", [])
    decide(host, small)
    assert shop.done == ["refund A", "refund B"]


@BOTH_WAYS
def test_an_approval_without_the_tasks_deps_changes_nothing(host, shop, decide):
    host.deps = bank = {"A"}
    [action] = host.ask_approval(REFUND, authorize=lambda who, args, ctx: args["order"] in ctx.deps)
    host.deps = None
    with pytest.raises(CheckreinError, match="deps"):
        decide(host, action)
    assert host.storage.pending() == [action]
    host.deps = bank
    decide(host, action)
    assert (shop.done, shop.deps_seen) == (["refund A"], [bank])


def test_recover_without_the_tasks_deps_loses_no_approval(host, shop):
    host.deps = bank = object()
    [action] = host.ask_approval(REFUND)
    host.storage.halt()
    by_its_id(host, action)
    host.storage.unhalt()
    with pytest.raises(CheckreinError, match="deps"):
        host.guard.recover()
    assert host.status(action) == "approved"
    host.guard.recover(deps_for=lambda who: {ANN: bank}[who])
    assert (shop.done, shop.deps_seen) == (["refund A"], [bank])


@BOTH_WAYS
@pytest.mark.parametrize("hook", ["authorize", "rule"])
def test_a_check_that_fails_with_an_error_returns_an_approved_write_to_the_inbox(
    host, shop, decide, hook
):
    faults = []

    def check():
        if faults:
            raise faults.pop()
        return True

    hooks = {"authorize": lambda principal, args: check(), "rule": lambda args: check()}
    [action] = host.ask_approval(REFUND, **{hook: hooks[hook]})
    faults.append(ConnectionError())
    decide(host, action)
    [again] = host.storage.pending()
    assert (again.id, shop.done, host.held_by) == (action.id, [], "awaiting_approval")
    assert "failed with an error" in again.reason
    decide(host, again)
    assert (host.status(action), shop.done) == ("done", ["refund A"])


def test_a_guard_that_may_not_write_takes_no_approval(host, shop):
    [action] = host.ask_approval(REFUND)
    host.deploy({"approvers": ["supervisor"]}, writes="off")
    with pytest.raises(CheckreinError, match="nothing was changed"):
        by_its_id(host, action)
    assert (host.storage.pending(), shop.done) == ([action], [])


def test_an_action_keeps_the_reason_for_its_approval(host):
    [action] = host.ask_approval(REFUND)
    done = host.guard.decide(action.id, approve=True, approver=BOSS, reason="盖子坏了")
    assert (done.status, done.reason) == ("done", "盖子坏了")
    with pytest.raises(CheckreinError, match="It is done, and was decided by bo"):
        by_its_id(host, action)


@needs("a model", "its own loop", "one conversation")
def test_a_late_result_is_not_counted_as_a_repeated_request(host, shop):
    [action] = host.ask_approval(REFUND, REFUND)
    host.chat()
    by_its_id(host, action)
    host.go_on()
    assert (host.held_by, shop.done) == ("awaiting_approval", ["refund A"])


def test_pruning_keeps_a_task_that_has_not_heard_of_its_decision(host, shop):
    [action] = host.ask_approval(REFUND)
    by_its_id(host, action)
    if host.held_by:
        assert host.storage.prune(timedelta(0)) == []
    host.go_on()
    assert (host.heard(), host.storage.pending(), shop.done) == (["paid 10"], [], ["refund A"])
