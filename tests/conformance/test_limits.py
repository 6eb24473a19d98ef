"""Limits over many calls: quotas, `once_per`, several approvers, and undo."""

from decimal import Decimal

import pytest
from conformance.hosts import needs
from conformance.shop import ANN, BOSS, CY, NOTIFY, OTHER_REFUND, REFUND, THREAD

from checkrein import CheckreinError, Guard, NotOwner, Principal, Quota, ToolError
from checkrein.testing import call

ELSEWHERE = Principal("dee", "north")


def limited(host, most=25, **more):
    declared = {name: more.pop(name) for name in ("approvers",) if name in more}
    host.deploy({"quotas": [Quota("refunds", most=most, of="amount", **more)], **declared})


def used(host):
    return host.guard.quotas(ANN)["refunds"].used


def from_elsewhere(host, declared, **args):
    """Make a refund in another thread, for another user of the tenant."""
    guard = Guard(host.shop.tools(**declared), writes="allow", storage=host.storage)
    return guard.call("refund", args, principal=ELSEWHERE)


def test_a_quota_refuses_what_would_pass_it(host, shop):
    limited(host)
    for order in "ABC":
        host.ask(call("refund", order=order))
    assert (shop.done, host.heard()[-1], used(host)) == (["refund A", "refund B"], "forbidden", 20)


@needs("a model")
def test_slices_in_one_reply_add_up(host, shop):
    limited(host, by=["order"], over="ask")
    host.ask([call("refund", order=" a"), call("refund", order="A", amount=16)])
    [action] = host.storage.pending()
    assert "has 15 of 25 left" in action.reason and shop.done == []
    host.answer(approve=[action.id])
    assert host.guard.quotas(ANN, args={"order": "a"})["refunds"].used == 26


def test_a_negative_amount_gives_nothing_back(host):
    limited(host)
    host.ask(REFUND)
    host.ask(call("refund", order="B", amount=-10))
    assert used(host) == 10


def test_a_write_in_doubt_counts_until_it_is_found_not_done(host, shop):
    limited(host)
    shop.before.append(ConnectionResetError())
    host.ask(REFUND)
    [action], seen = host.storage.unsettled(), [used(host)]
    for found in ({"done": False, "retry": False}, {"done": True}):
        host.storage.settle(action.id, **found)
        seen.append(used(host))
    assert seen == [10, 0, 10]


def test_a_retry_counts_once_and_a_refusal_not_at_all(host, shop, no_backoff):
    limited(host, most=20)
    shop.before += [ToolError("unavailable"), None, ToolError("rejected")]
    host.ask(REFUND)
    host.ask(OTHER_REFUND)
    assert (shop.done, used(host)) == (["refund A"], 10)


@pytest.mark.parametrize(("over", "status"), [("refuse", "not_done"), ("ask", "pending")])
def test_a_quota_that_fills_during_a_pause_still_holds(host, shop, over, status):
    limited(host, over=over, approvers=["supervisor"])
    host.ask(REFUND)
    [action] = host.storage.pending()
    quota = Quota("refunds", most=25, of="amount")
    from_elsewhere(host, {"quotas": [quota]}, order="B", amount=20)
    host.answer(approve=[action.id], approver=BOSS)
    now = host.storage.action(action.id)
    assert (shop.done, now.status) == (["refund B"], status)
    assert "has 5 of 25 left" in now.reason


def test_a_shadowed_write_spends_nothing(host):
    host.deploy({"quotas": [Quota("refunds", most=15, of="amount")]}, writes="shadow")
    host.ask(REFUND)
    host.ask(call("refund", order="B", amount=16))
    assert (used(host), host.heard()[-1]) == (Decimal(0), "forbidden")


def test_a_business_action_happens_once_whatever_the_thread_or_wording(host, shop):
    host.deploy(once := {"once_per": ["order"]})
    from_elsewhere(host, once, order="a ", amount=77)
    host.ask(REFUND)
    assert (shop.done, host.heard()) == (["refund a "], ["rejected"])


@pytest.mark.parametrize(("approve", "code"), [(None, "pending"), (False, "paid 10")])
def test_a_business_action_is_taken_while_it_waits(host, approve, code):
    host.deploy(once := {"once_per": ["order"]})
    [first] = from_elsewhere(host, once | {"approval": True}, order="A").pending
    if approve is not None:
        host.guard.decide(first.id, approve=approve)
    host.ask(REFUND)
    assert host.heard() == [code]


def test_a_business_action_stays_done_when_its_thread_is_erased(host, shop):
    host.deploy(once := {"once_per": ["order"]})
    host.storage.delete(from_elsewhere(host, once, order="A").thread_id)
    host.ask(REFUND)
    assert shop.done == ["refund A"]


def test_a_quorum_needs_different_people(host, shop):
    [action] = host.ask_approval(REFUND, quorum=2)
    host.answer(approve=[action.id], approver=BOSS)
    with pytest.raises(CheckreinError, match="already approved"):
        host.answer(approve=[action.id], approver=BOSS)
    assert (shop.done, host.storage.pending()[0].votes) == ([], ["bo"])
    host.answer(approve=[action.id], approver=CY)
    assert (host.heard(), host.storage.action(action.id).votes) == (["paid 10"], ["bo", "cy"])


def test_one_rejection_ends_a_vote(host, shop):
    [action] = host.ask_approval(REFUND, quorum=2)
    host.guard.decide(action.id, approve=True, approver=BOSS)
    assert host.guard.decide(action.id, approve=False, approver=CY).status == "rejected"


def test_an_edit_starts_a_vote_afresh(host):
    [action] = host.ask_approval(REFUND, quorum=2, expires_in=3600)
    host.guard.decide(action.id, approve=True, approver=BOSS)
    edited = host.guard.decide(action.id, approve=True, edit={"order": "B"}, approver=CY)
    assert (edited.status, edited.votes, edited.expires) == ("pending", [], action.expires)


def test_a_quorum_that_is_raised_sends_an_approved_action_back(host, shop):
    [action] = host.ask_approval(REFUND)
    host.storage.halt("refund")
    host.guard.decide(action.id, approve=True, approver=BOSS)
    host.storage.unhalt("refund")
    host.deploy({"approvers": ["supervisor"], "quorum": 2})
    host.recover()
    assert (shop.done, [each.quorum for each in host.storage.pending()]) == ([], [2])


@needs("a model")
def test_many_actions_are_decided_together_or_not_at_all(host, shop):
    ids = [action.id for action in host.ask_approval([REFUND, OTHER_REFUND])]
    with pytest.raises(CheckreinError, match="no action"):
        host.guard.decide([*ids, "other"], approve=True, approver=BOSS)
    decided = host.guard.decide(ids, approve=True, approver=BOSS)
    assert ([each.status for each in decided], len(shop.done)) == (["done", "done"], 2)


def undoable(host, *replies, **declared):
    def take_back(action, ctx):
        host.shop.happen(host.shop.before)
        host.shop.done.append(f"undo {action.args['order']}")

    host.deploy({"undo": take_back} | declared)
    host.ask(*replies)
    return host.storage.tasks(THREAD)[0].id


def test_an_undo_runs_once_and_frees_the_business_action(host, shop):
    task = undoable(host, REFUND, once_per=["order"])
    with pytest.raises(NotOwner):
        host.guard.undo(task, principal=ELSEWHERE)
    for _ in range(2):
        assert [each.status for each in host.guard.undo(task, principal=ANN)] == ["undone"]
    host.ask(call("refund", order="A", amount=5))
    assert shop.done == ["refund A", "undo A", "refund A"]


@needs("a model")
def test_an_undo_goes_newest_first_and_reports_what_has_none(host, shop):
    task = undoable(host, REFUND, NOTIFY, OTHER_REFUND)
    actions = host.guard.undo(task, principal=ANN)
    assert shop.done[3:] == ["undo B", "undo A"]
    assert [each.status for each in actions] == ["undone", "done", "undone"]
    assert actions[1].reason == "notify has no undo."


@needs("a model")
@pytest.mark.parametrize("error", [ToolError("rejected"), ConnectionResetError()], ids=repr)
def test_an_undo_stops_at_one_that_fails_and_can_go_on(host, shop, error):
    task = undoable(host, REFUND, OTHER_REFUND)
    shop.before.append(error)
    assert [each.status for each in host.guard.undo(task, principal=ANN)] == ["done", "done"]
    for action in host.storage.unsettled():
        host.storage.settle(action.id, done=False)
    host.guard.undo(task, principal=ANN)
    assert shop.done[2:] == ["undo B", "undo A"]


@needs("a model")
def test_an_undo_stops_at_a_write_in_doubt(host, shop):
    shop.after += [None, ConnectionResetError()]
    task = undoable(host, REFUND, OTHER_REFUND)
    actions = host.guard.undo(task, principal=ANN)
    assert ([each.status for each in actions], len(shop.done)) == (["unknown", "done"], 2)


def test_a_write_that_needed_a_second_person_needs_one_to_be_undone(host, shop):
    task = undoable(host, REFUND, approvers=["supervisor"])
    [action] = host.storage.pending()
    host.answer(approve=[action.id], approver=BOSS)
    [waiting] = host.guard.undo(task, principal=ANN)
    [undo] = host.storage.pending()
    assert (undo.undoes, waiting.status, shop.done) == (action.id, "done", ["refund A"])
    host.guard.decide(undo.id, approve=True, approver=BOSS)
    assert (host.status(action), shop.done) == ("undone", ["refund A", "undo A"])


def test_an_undo_that_another_person_orders_is_theirs(host, shop):
    task = undoable(host, REFUND, approvers=["supervisor"])
    host.answer(approve=[host.storage.pending()[0].id], approver=BOSS)
    counted = host.storage.overview()
    host.guard.undo(task, principal=ANN, by=CY)
    [undo] = host.storage.pending()
    assert undo.ordered_by == "cy" and "by cy" in host.storage.trace(undo.task_id).to_text()
    assert host.storage.export(CY)["decisions"][0]["decision"] == "undo"
    for attempt in (
        lambda: host.guard.withdraw(undo.id, principal=ANN),
        lambda: host.guard.decide(undo.id, approve=False, approver=ANN),
        lambda: host.guard.decide(undo.id, approve=True, approver=CY),
    ):
        with pytest.raises(PermissionError):
            attempt()
    host.storage.erase(CY)
    with pytest.raises(PermissionError, match="has ordered"):
        host.guard.decide(undo.id, approve=True, approver=CY)
    ended = host.guard.decide(undo.id, approve=True, approver=BOSS)
    assert (ended.ordered_by, shop.done) == ("(erased)", ["refund A", "undo A"])
    assert '"cy"' not in host.storage.trace(undo.task_id).to_jsonl()
    assert host.storage.overview() == counted


def test_an_undo_waits_for_a_halt_and_keeps_who_ordered_it(host, shop):
    task = undoable(host, REFUND)
    host.storage.halt()
    [action] = host.guard.undo(task, principal=ANN, by=CY)
    assert action.reason == "Its undo waits, and runs when the halt is lifted."
    host.storage.unhalt()
    host.keep_up()
    assert (host.status(action), host.storage.actions()[-1].ordered_by) == ("undone", "cy")


@needs("a model", "one conversation", "its own order of messages")
def test_the_model_hears_of_an_undo_once(host, shop):
    task, told = undoable(host, REFUND), []
    host.guard.undo(task, principal=ANN)
    for _ in range(2):
        host.chat()
        *earlier, last = shop.model.requests[-1]["messages"]
        told.append([each.text for each in earlier if "undo:refund" in each.text])
    assert (len(told[0]), told[1], last.text) == (1, told[0], "How long?")
