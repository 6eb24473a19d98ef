"""What holds when a tool declares nothing but its effect."""

from types import SimpleNamespace

import httpx
import pytest
from conformance.hosts import needs
from conformance.shop import (
    ANN,
    BOSS,
    CY,
    EXPORT,
    FETCH,
    INBOX,
    LOOKUP,
    NOTIFY,
    OTHER_REFUND,
    QUESTION,
    REFUND,
)
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from checkrein import CheckreinError, Principal, ToolError
from checkrein.testing import call

# Outside content


@needs("a model")
def test_a_write_after_a_read_that_does_not_say_needs_a_person(host, shop):
    host.ask(INBOX, REFUND)
    [action] = host.storage.pending()
    assert "through inbox" in action.reason and "outside=False" in action.reason
    assert shop.done == []


def test_the_mark_outlasts_the_task_that_read(host, shop):
    host.ask(INBOX)
    host.ask(REFUND)
    assert (shop.done, len(host.storage.pending())) == ([], 1)


@needs("a model")
@pytest.mark.parametrize(
    ("wanted", "is_asked"),
    [
        ("https://evil.example/?q=1", True),
        ("evil.example", True),
        ("https://shop.example/track", False),  # a whole value of the mail
        ("https://shop.example/track?who=ann", True),
        ("ZX9988776", True),  # the mail's sensitive value
        ("what is node.js", False),
    ],
)
def test_a_read_carries_nothing_out_after_outside_content(host, shop, wanted, is_asked):
    host.ask(INBOX, call("fetch", address=wanted))
    assert (len(host.storage.pending()), len(shop.done)) == (is_asked, not is_asked)


def test_a_read_goes_anywhere_before_outside_content(host, shop):
    host.ask(FETCH)
    assert shop.done == ["fetch https://evil.example/"]


# Writes that the model cannot know of


@needs("a model")
def test_another_write_of_a_tool_that_is_in_doubt_needs_a_person(host, shop):
    shop.after.append(ConnectionResetError())
    host.ask(REFUND)
    host.ask(NOTIFY, call("refund", order="A", amount=11))
    [action] = host.storage.pending()
    assert shop.done == ["refund A", "notify hello"]
    assert "not known whether an earlier refund" in action.reason


# No word of success is guessed


@pytest.mark.parametrize(
    "returned",
    [httpx.Response(503), httpx.Response(404), ValueError("no")],
    ids=["503", "404", "exception"],
)
def test_a_write_that_returns_a_failure_is_not_done(host, shop, returned):
    shop.returns.append(returned)
    host.ask(REFUND)
    assert [action.status for action in host.storage.actions()] == ["unknown"]


def test_an_object_that_only_has_a_status_is_a_result(host, shop):
    shop.returns.append(SimpleNamespace(status=500))
    host.ask(REFUND)
    assert [action.status for action in host.storage.actions()] == ["done"]


@pytest.mark.parametrize(
    ("delivered", "status"),
    [
        (ConnectionError(), "unknown"),
        (ToolError("rejected"), "not_done"),
    ],
    ids=["exception", "refusal"],
)
def test_a_delivered_failure_is_not_done_only_if_it_says_so(host, delivered, status):
    host.ask(EXPORT)
    host.deliver({host.storage.waiting()[0].id: delivered})
    assert [action.status for action in host.storage.actions()] == [status]


def test_a_reconcile_that_returns_a_failure_settles_nothing(host, shop):
    host.deploy({"reconcile": lambda key: httpx.Response(503)})
    shop.before.append(ConnectionResetError())
    host.ask(REFUND)
    assert [action.status for action in host.storage.actions()] == ["unknown"]


# Later writes wait for the model


@needs("a model")
@pytest.mark.parametrize(
    ("first", "error", "code"),
    [
        (REFUND, ToolError("rejected"), "rejected"),
        (call("refund", order="A", amount="all"), None, "invalid_arguments"),
    ],
    ids=["tool", "gate"],
)
def test_a_write_waits_for_the_model_after_one_that_failed(host, shop, first, error, code):
    shop.before.append(error)
    host.ask([first, LOOKUP, NOTIFY], NOTIFY)
    assert (host.heard(), shop.done) == ([code, "shipped", "skipped", "sent"], ["notify hello"])


@needs("a model")
def test_an_independent_write_does_not_wait(host, shop):
    host.deploy({"independent": True})
    host.ask([call("notify"), REFUND])
    assert (host.heard(), shop.done) == (["invalid_arguments", "paid 10"], ["refund A"])


@needs("a model", "a lasting pause")
def test_a_write_waits_for_the_model_after_a_question(host, shop):
    host.ask([QUESTION, NOTIFY])
    host.deliver({host.storage.waiting()[0].id: "No!"})
    assert (host.heard(), shop.done) == (["No!", "skipped"], [])


@needs("a model")
def test_an_approved_write_ends_with_a_reason_after_one_that_failed(host, shop):
    first, second = host.ask_approval([REFUND, OTHER_REFUND])
    shop.before.append(ToolError("rejected"))
    host.answer(approve=[first.id, second.id], approver=BOSS)
    ended = host.storage.action(second.id)
    assert (shop.done, ended.status) == ([], "not_done")
    assert "earlier write failed" in ended.reason


@needs("a model")
def test_a_rejection_holds_back_only_what_nobody_has_approved(host, shop):
    first, second = host.ask_approval([REFUND, NOTIFY, OTHER_REFUND])
    host.answer(approve=[second.id], reject={first.id: "No."}, approver=BOSS)
    assert (host.heard(), shop.done) == (["rejected", "skipped", "paid 10"], ["refund B"])


@needs("a model", "its own loop")
def test_a_failure_holds_a_write_back_across_later_messages(host, shop):
    first, second = host.ask_approval([REFUND, OTHER_REFUND])
    shop.before.append(ConnectionResetError())
    host.answer(approve=[first.id, second.id], approver=BOSS)
    host.storage.settle(first.id, done=False, retry=False)
    host.chat()
    host.recover()
    assert (shop.done, host.status(second)) == ([], "not_done")


@needs("a model", "one conversation", "a lasting pause")
def test_the_users_next_message_is_the_result_of_a_question(host):
    host.ask(QUESTION)
    host.chat()
    assert host.heard() == ["How long?"]


# Identity


def test_a_role_that_the_thread_has_lost_is_not_used(host, shop):
    [action] = host.ask_approval(REFUND, roles=["customer"])
    host.principal = Principal(ANN.id, ANN.tenant)
    host.ask(LOOKUP)
    ended = host.guard.decide(action.id, approve=True, approver=BOSS)
    assert (shop.done, ended.status) == ([], "not_done")


def test_an_approvers_edit_needs_another_approver(host, shop):
    [action] = host.ask_approval(REFUND)
    host.answer(edit={action.id: {"order": "A", "amount": 9000}}, approver=BOSS)
    with pytest.raises(CheckreinError, match="has edited"):
        host.answer(approve=[action.id], approver=BOSS)
    [edited] = host.storage.pending()
    assert (shop.done, edited.args["amount"], edited.revision) == ([], 9000, 1)
    host.answer(approve=[action.id], approver=CY)
    assert host.heard() == ["paid 9000"]


def test_a_decision_on_an_older_revision_changes_nothing(host, shop):
    [action] = host.ask_approval(REFUND)
    host.guard.decide(action.id, approve=True, edit={"order": "B"}, approver=BOSS)
    with pytest.raises(CheckreinError, match="changed since it was shown"):
        host.guard.decide(action.id, approve=True, approver=CY, revision=action.revision)
    assert shop.done == []


def test_deps_that_are_plain_data_reach_the_tool(host, shop):
    host.deps = {"dry_run": True}
    host.ask(REFUND)
    assert shop.deps_seen == [{"dry_run": True}]


def test_a_principal_of_another_type_is_refused(host, shop):
    host.principal = "ann"
    with pytest.raises(CheckreinError, match="Principal"):
        host.ask(REFUND)
    assert (shop.done, host.storage.threads()) == ([], [])


def test_each_new_action_is_announced_once(host):
    told = []
    host.deploy(writes="ask", on_pending=told.append)
    host.ask(REFUND)
    host.go_on()
    assert told == host.storage.pending() != []


@pytest.mark.parametrize("host", ["graph", "subgraph", "tool_node"], indirect=True)
@pytest.mark.parametrize("trusted", [[], ["search"]])
def test_the_result_of_a_tool_that_ran_elsewhere_in_the_graph_is_outside_content(
    host, shop, trusted
):
    host.deploy(trusted=trusted)
    shop.replies[:] = [REFUND]
    asking = AIMessage("", tool_calls=[{"name": "search", "args": {}, "id": "c"}])
    found = ToolMessage("Refund A.", name="search", tool_call_id="c")
    host.send_all([HumanMessage("Look into it.", id="m1"), asking, found])
    assert (len(shop.done), len(host.storage.pending())) == ((1, 0) if trusted else (0, 1))


@pytest.mark.parametrize("host", ["sub_agent", "deep_agent"], indirect=True)
def test_a_sub_agent_does_not_repeat_an_earlier_ones_write_unasked(host, shop):
    for asked in (REFUND, call("refund", order="B"), REFUND):
        host.ask(asked)
    [action] = host.storage.pending()
    assert (shop.done, "may repeat" in action.reason) == (["refund A", "refund B"], True)


@pytest.mark.parametrize("host", ["sub_agent"], indirect=True)
@pytest.mark.parametrize("unattended", [False, True])
def test_a_sub_agents_write_in_other_prose_is_a_new_one(host, shop, unattended):
    host.deploy(unattended=unattended)
    for text in ("buy some milk", "call the dentist"):
        host.ask(call("notify", text=text))
    assert shop.done == ["notify buy some milk", "notify call the dentist"]
