"""The trace of the task that asked tells all that became of an action."""

import html

from conformance.shop import ANN, BOSS, CY, LOOKUP, REFUND
from support.lapses import expire_calls

from checkrein.testing import call


def story(host, action, *phrases):
    """Return the statuses in an action's story, having found `phrases` in order in both views."""
    trace = host.storage.trace(action.task_id)
    for view in (trace.to_text(full=True), html.unescape(trace.to_html())):
        for phrase in phrases:
            _, found, view = view.partition(phrase)
            assert found, f"{phrase!r} is not in its place in:\n{trace.to_text(full=True)}"
    [told] = trace.actions
    assert (told.id, told.status) == (action.id, host.status(action))
    return [record.data["status"] for record in told.records]


def test_a_late_approval_is_told_with_who_asked_who_decided_and_the_payment(host):
    [action] = host.ask_approval(REFUND)
    assert story(host, action, "pending", "asked for by ann") == ["pending"]
    host.ask(LOOKUP)
    host.guard.decide(action.id, approve=True, approver=BOSS, reason="Goodwill.")
    phrases = ("done", "asked for by ann", "approved. Goodwill. (bo)", "Its tool returned.")
    assert story(host, action, *phrases) == ["pending", "approved", "started", "done"]


def test_each_settlement_is_told_with_who_made_it(host, shop):
    shop.before = [ConnectionResetError()]
    host.ask(REFUND)
    [action] = host.storage.unsettled()
    host.storage.settle(action.id, done=True, by="olga")
    host.storage.settle(action.id, done=False, by="omar")
    host.recover()
    statuses = story(host, action, "took effect. (olga)", "tried again. (omar)", "tool returned")
    assert statuses == ["started", "unknown", "done", "retry", "started", "done"]


def test_an_expiry_shows_before_anybody_has_gone_on(host):
    [action] = host.ask_approval(REFUND, expires_in=600)
    expire_calls(host.storage)
    story(host, action, "expired", "asked for by ann")
    host.recover()
    assert story(host, action, "expired", "Its time ran out.") == ["pending", "expired"]


def test_a_withdrawal_is_told_with_its_reason(host):
    [action] = host.ask_approval(REFUND)
    host.guard.withdraw(action.id, principal=ANN, reason="Found it.")
    assert story(host, action, "withdrawn. Found it. (ann)") == ["pending", "withdrawn"]


def test_a_story_is_redacted_and_the_action_is_not(host):
    [action] = host.ask_approval(call("refund", order="Kestrel Lane 41"), sensitive=["order"])
    reason = "It was Heron Road 52, not Kestrel Lane 41, says ann@example.com."
    edit = {"order": "Heron Road 52"}
    host.guard.decide(action.id, approve=True, approver=CY, edit=edit, reason=reason)
    ended = host.guard.decide(action.id, approve=True, approver=BOSS)
    host.go_on()
    assert (ended.args["order"], ended.status) == ("Heron Road 52", "done")
    trace = host.storage.trace(action.task_id)
    for view in (trace.to_text(full=True), trace.to_html(), trace.to_jsonl(), repr(trace.actions)):
        assert not [word for word in ("Kestrel", "Heron", "ann@example.com") if word in view]


def test_the_reason_for_a_withdrawal_is_redacted_too(host):
    [action] = host.ask_approval(call("refund", order="Kestrel Lane 41"), sensitive=["order"])
    host.guard.withdraw(action.id, principal=ANN, reason="I have left Kestrel Lane 41.")
    host.go_on()
    assert "Kestrel" not in host.storage.trace(action.task_id).to_text(full=True)
