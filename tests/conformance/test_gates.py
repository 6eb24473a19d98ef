"""What a call must pass before it runs, and what a task may spend."""

import pytest
from conformance.hosts import needs
from conformance.shop import ANN, BOSS, EXPORT, LOOKUP, NOTIFY, OTHER_REFUND, QUOTE, REFUND

from checkrein import Budget, NotOwner, Principal, ToolError
from checkrein.testing import call


def refuse(args):
    raise ToolError("rejected", "Too late.")


def test_a_write_that_passes_runs_once_under_its_actions_id(host, shop):
    host.ask(call("refund", order="A", amount="25"))
    [action] = host.storage.actions()
    assert (shop.done, shop.keys, host.heard()) == (["refund A"], [action.id], ["paid 25"])
    assert (action.status, action.args) == ("done", {"order": "A", "amount": 25})
    assert (action.principal.id, host.held_by, host.recover()) == ("ann", None, [])


@pytest.mark.parametrize(
    ("asked", "declared", "code"),
    [
        pytest.param(call("refnud", order="A"), {}, "unknown_tool", id="name"),
        pytest.param(call("refund", order="A", amount="all"), {}, "invalid_arguments", id="schema"),
        pytest.param(REFUND, {"roles": ["staff"]}, "forbidden", id="roles"),
        pytest.param(REFUND, {"rule": refuse}, "rejected", id="rule"),
        pytest.param(REFUND, {"authorize": lambda who, args: False}, "forbidden", id="authorize"),
    ],
)
def test_a_call_that_a_gate_refuses_is_neither_run_nor_asked_about(
    host, shop, asked, declared, code
):
    assert host.ask_approval(asked, **declared) == []
    assert (shop.done, host.heard(), host.storage.actions()) == ([], [code], [])


def test_a_shadowed_write_is_recorded_and_never_run(host, shop):
    host.deploy(writes="shadow")
    host.ask(REFUND)
    host.deploy()
    host.recover()
    assert (shop.done, [action.status for action in host.storage.actions()]) == ([], ["shadowed"])


def test_a_permission_that_is_lost_during_the_pause_ends_the_action_with_a_reason(host, shop):
    owners = {"A": "ann"}
    [action] = host.ask_approval(REFUND, authorize=lambda who, args: owners["A"] == who.id)
    owners["A"] = "cy"
    host.answer(approve=[action.id], approver=BOSS)
    ended = host.storage.action(action.id)
    assert (shop.done, host.heard(), ended.status) == ([], ["forbidden"], "not_done")
    assert ended.reason and not ended.will_retry


@needs("a model")
def test_a_write_that_is_asked_for_twice_in_one_task_runs_once(host, shop):
    host.ask(REFUND, LOOKUP, REFUND)
    assert (shop.done, host.heard()) == (["refund A"], ["paid 10", "shipped", "paid 10"])


@needs("sight of earlier writes")
def test_a_new_request_may_make_the_same_write_again(host, shop):
    host.ask(REFUND)
    host.ask(REFUND)
    assert (shop.done, len({*shop.keys})) == (["refund A"] * 2, 2)


@needs("a model")
@pytest.mark.parametrize("limit", ["calls", "attempts"])
def test_nobody_is_asked_about_a_call_that_the_budget_cannot_run(host, shop, limit):
    host.deploy(writes="ask", budget=Budget(**{limit: 3}))
    host.ask([call("refund", order=name) for name in "ABCDE"])
    asked = host.storage.pending()
    assert 0 < len(asked) <= 3
    host.answer(approve=[action.id for action in asked])
    assert shop.done == [f"refund {action.args['order']}" for action in asked]


@needs("a model")
def test_an_action_is_not_lost_to_the_retries_of_the_one_before_it(host, shop, no_backoff):
    host.deploy(writes="ask", budget=Budget(attempts=2))
    host.ask([REFUND, OTHER_REFUND])
    asked, shop.before = host.storage.pending(), [ToolError("unavailable")]
    host.answer(approve=[action.id for action in asked])
    first, second = (host.storage.action(action.id) for action in asked)
    assert (first.status, second.status, shop.done) == ("done", "not_done", ["refund A"])
    assert "attempts" in second.reason


@needs("a model")
def test_no_pause_refills_a_budget(host, shop):
    host.deploy(writes="ask", budget=Budget(attempts=2))
    host.ask(*(call("refund", order=name) for name in "ABCD"))
    while asked := host.storage.pending():
        host.answer(approve=[asked[0].id])
    assert shop.done == ["refund A", "refund B"]


@needs("a model", "its own loop")
def test_no_message_refills_the_budget_of_a_task_that_waits(host, shop):
    host.deploy(budget=Budget(attempts=2))
    host.ask(EXPORT, *(call("export", month=name) for name in ("June", "July", "August")))
    while waits := host.storage.waiting():
        host.chat()
        host.deliver({waits[0].id: "ready"})
    assert shop.done == ["export May", "export June"]


@needs("a model", "its own loop")
def test_a_task_remembers_its_writes_when_it_goes_on_after_other_messages(host, shop):
    host.ask(NOTIFY, QUOTE, NOTIFY)
    [wait] = host.storage.waiting()
    host.chat()
    host.deliver({wait.id: "5 EUR"})
    assert (shop.done, shop.replies) == (["notify hello"], [])


@needs("a model")
@pytest.mark.parametrize("writes", ["allow", "ask"])
def test_calls_that_share_an_id_each_run_once_with_their_own_arguments(host, shop, writes):
    host.deploy(writes=writes)
    host.ask([REFUND | {"id": "same"}, OTHER_REFUND | {"id": "same"}])
    if pending := host.storage.pending():
        host.answer(approve=[action.id for action in pending])
    assert (shop.done, len(host.heard())) == (["refund A", "refund B"], 2)
    assert [action.args["order"] for action in host.storage.actions()] == ["A", "B"]


@pytest.mark.parametrize("host", ["tool_node", "create_agent"], indirect=True)
def test_another_users_request_is_not_carried_out_by_the_owners_next_run(host, shop):
    host.ask(LOOKUP)
    host.principal = Principal("eve", "south")
    with pytest.raises(NotOwner):
        host.ask(REFUND)
    host.principal, shop.replies[:] = ANN, []
    host.go_on()
    assert shop.done == []
