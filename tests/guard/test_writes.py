import threading
import time

import pytest
from support.agents import assert_valid, codes, lookup_tool, results, scripted

from checkrein import CheckreinError, Principal, Stop, ThreadBusy, ToolContext, ToolError, tool
from checkrein.testing import call

pytestmark = pytest.mark.usefixtures("no_backoff")


class Bank:
    """`faults` are met in turn: ("before" or "after" the effect, what is raised or waited for)."""

    def __init__(self, *faults):
        self.faults, self.paid, self.keys = list(faults), [], []

    def tool(self, **options):
        @tool(effect="write", **options)
        def refund(amount: int, ctx: ToolContext) -> str:
            """Pay money back to the customer."""
            self.keys.append(ctx.idempotency_key)
            when, fault = self.faults.pop(0) if self.faults else (None, None)
            if when == "before" and not isinstance(fault, threading.Event):
                raise fault
            if when == "before":
                fault.wait(20)
            if not (options.get("honours_key") and self.find(ctx.idempotency_key)):
                self.paid.append((ctx.idempotency_key, amount))
            if when == "after":
                raise fault
            return f"paid {amount}"

        return refund

    def find(self, key):
        return next((f"found {amount}" for paid, amount in self.paid if paid == key), None)

    @property
    def amounts(self):
        return sorted(amount for _, amount in self.paid)


def refunds(*amounts):
    return [call("refund", amount=amount) for amount in amounts]


def ids(result):
    return [action.id for action in result.pending]


def test_writes_are_off_by_default():
    bank = Bank()
    agent, model = scripted([refunds(5), "ok"], bank.tool())
    assert (codes(agent.run("go")), model.requests[0]["tools"], bank.paid) == (
        ["forbidden"],
        [],
        [],
    )


def test_shadow_records_what_would_have_happened():
    bank = Bank()
    result = scripted([refunds(5, "x"), "ok"], bank.tool(approval=True), writes="shadow")[0].run(
        "go"
    )
    assert [(a.tool, a.args, a.status) for a in result.actions] == [
        ("refund", {"amount": 5}, "shadowed")
    ]
    assert "shadow" in results(result)[0] and (bank.paid, result.answer) == ([], "ok")


def test_a_rule_on_the_arguments_demands_approval_under_allow():
    bank = Bank()
    refund = bank.tool(approval=lambda who, args: args["amount"] > 100)
    result = scripted([refunds(5), refunds(500)], refund, writes="allow")[0].run("go")
    assert (bank.amounts, [a.args for a in result.pending]) == ([5], [{"amount": 500}])


@pytest.mark.parametrize("pause", ["approval", "halt"])
def test_a_rule_that_no_longer_holds_after_a_pause_refuses_the_write(pause):
    bank, balance = Bank(), [100]

    def covered(args):
        if pause == "halt" and balance[0]:
            agent.storage.halt(tool="refund")
        return args["amount"] <= balance[0] or "The balance is too low."

    mode = "ask" if pause == "approval" else "allow"
    agent, _ = scripted([refunds(80), "Sorry."], bank.tool(rule=covered), writes=mode)
    paused = agent.run("go", thread_id="t")
    assert paused.stop in ("awaiting_approval", "halted")
    balance[0] = 0
    agent.storage.unhalt(tool="refund")
    result = agent.resume("t", approve=[action.id for action in paused.pending])
    assert bank.paid == []
    assert results(result.messages)[-1]["error"]["message"] == "The balance is too low."


def test_a_write_in_doubt_is_reconciled_although_its_own_effect_now_breaks_the_rule():
    bank, reachable = Bank(("after", ConnectionResetError())), []
    refund = bank.tool(
        rule=lambda args: not bank.paid, reconcile=lambda key: reachable[0] and bank.find(key)
    )
    agent, _ = scripted([refunds(80), "Done."], refund, writes="allow")
    assert agent.run("go", thread_id="t").stop == Stop.outcome_unknown
    reachable.append(True)
    assert [action.status for action in agent.resume("t").actions] == ["done"]
    assert bank.amounts == [80]


def test_one_pause_lists_every_valid_action_and_nothing_runs_until_all_are_decided(tmp_path):
    bank, seen = Bank(), []

    def restarted(*script):
        refund = bank.tool(authorize=lambda who, args: args["amount"] < 1000)
        return scripted(script, refund, lookup_tool(seen), writes="ask", storage=tmp_path / "db")[0]

    paused = restarted([*refunds(1, 2, 3, "x", 5000), call("lookup", key="a")]).run(
        "go", thread_id="t"
    )
    assert (paused.stop, [a.args["amount"] for a in paused.pending]) == (
        Stop.awaiting_approval,
        [1, 2, 3],
    )
    one, two, three = ids(paused)
    assert ids(restarted().resume("t")) == [one, two, three]
    assert ids(restarted().resume("t", approve=[one], approver="王芳")) == [two, three]
    assert bank.paid == []
    result = restarted("ok").resume("t", reject={two: "Too late."}, edit={three: {"amount": 30}})
    assert (bank.amounts, seen, result.answer) == ([1, 30], ["a"], "ok")
    assert codes(result) == [None, "rejected", None, "invalid_arguments", "skipped", None]
    assert "Too late." in results(result)[1]["error"]["message"]
    assert results(result)[2]["edited_by_a_person"] == {"amount": 30}
    assert {a.id: a.approver for a in result.actions} == {one: "王芳", three: None}
    assert result.trace.of("approval")[0].data["approver"] == "王芳"


def test_a_stale_repeated_or_malformed_decision_changes_nothing():
    bank = Bank()
    refund = bank.tool(authorize=lambda who, args: args["amount"] < 1000)
    agent, _ = scripted([refunds(1), refunds(2), "ok"], refund, writes="ask")
    [first] = ids(agent.run("go", thread_id="t"))
    [second] = ids(agent.resume("t", approve=[first]))
    for bad in (
        {"approve": [first]},
        {"approve": [second, "nope"]},
        {"approve": [second], "reject": [second]},
        {"approve": [7]},
        {"approve": True},
        {"approve": {second: False}},
        {"edit": {second: "more"}},
        {"edit": {second: {"amount": "x"}}},
        {"edit": {second: {"amount": 5000}}},
    ):
        with pytest.raises(CheckreinError):
            agent.resume("t", **bad)
    assert bank.amounts == [1]
    assert agent.resume("t", approve=[second]).answer == "ok"
    with pytest.raises(CheckreinError, match="awaits no decision"):
        agent.resume("t", approve=[second])
    assert bank.amounts == [1, 2]


def test_authorisation_is_checked_again_at_execution():
    bank = Bank()
    agent, _ = scripted([refunds(1), "ok"], bank.tool(roles="cashier"), writes="ask")
    paused = agent.run("go", thread_id="t", principal=Principal("ann", roles="cashier"))
    result = agent.resume("t", approve=ids(paused), principal=Principal("ann"))
    assert (codes(result), bank.paid) == (["forbidden"], [])


def test_a_new_message_withdraws_what_was_pending():
    bank = Bank()
    agent, model = scripted([refunds(1), "fine"], bank.tool(), writes="ask")
    paused = agent.run("go", thread_id="t")
    assert codes(agent.run("never mind", thread_id="t")) == ["rejected"]
    assert_valid(model.requests[-1]["messages"])
    with pytest.raises(CheckreinError):
        agent.resume("t", approve=ids(paused))
    assert bank.paid == []


def test_the_intent_is_stored_before_the_effect():
    @tool(effect="write")
    def note(ctx: ToolContext) -> list:
        """Report what the ledger holds right now."""
        return [(a.id == ctx.idempotency_key, a.status) for a in agent.storage.actions()]

    agent, _ = scripted([call("note"), "ok"], note, writes="allow")
    [action] = agent.run("go").actions
    assert (action.status, action.result) == ("done", [[True, "started"]])


@pytest.mark.parametrize("script", [[refunds(5), refunds(5)], [refunds(5, 5)]])
def test_an_identical_write_gets_the_first_result(script):
    bank = Bank()
    result = scripted([*script, "ok"], bank.tool(), writes="allow")[0].run("go")
    assert (bank.amounts, [r["data"] for r in results(result)]) == ([5], ["paid 5"] * 2)
    assert "already_done" in results(result)[1]


def test_actions_authorised_separately_get_separate_keys():
    bank = Bank()
    asked, _ = scripted([refunds(5), refunds(5), "ok"], bank.tool(), writes="ask")
    again = asked.resume("t", approve=ids(asked.run("go", thread_id="t")))
    assert "already done" in again.pending[0].reason
    asked.resume("t", approve=ids(again))
    scripted([refunds(5), refunds(5), "ok"], bank.tool(repeatable=True), writes="allow")[0].run(
        "go"
    )
    two_tasks, _ = scripted([refunds(5), "ok"] * 2, bank.tool(), writes="allow")
    for _ in range(2):
        two_tasks.run("go", thread_id="t")
    assert len(set(bank.keys)) == len(bank.paid) == 6


def test_a_read_after_a_write_is_no_repeat():
    read = call("lookup", key="balance")
    script = [read, refunds(1), read, refunds(2), read, refunds(3), read, "ok"]
    assert (
        scripted(script, Bank().tool(), lookup_tool(), writes="allow")[0].run("go").answer == "ok"
    )


def test_a_write_that_the_tool_says_it_did_not_do_is_retried_under_its_key():
    bank = Bank(("before", ToolError("unavailable")))
    result = scripted([refunds(5), "ok"], bank.tool(), writes="allow")[0].run("go")
    assert (codes(result), bank.amounts, bank.keys) == ([None], [5], [result.actions[0].id] * 2)


@pytest.mark.parametrize(
    "fault", [TimeoutError(), ConnectionResetError(), KeyError(), ToolError("timeout")]
)
@pytest.mark.parametrize("when", ["before", "after"])
def test_an_unknown_outcome_stops_until_an_operator_settles_it(when, fault):
    bank = Bank((when, fault))
    agent, _ = scripted([refunds(5), "ok"], bank.tool(), writes="allow")
    result = agent.run("go", thread_id="t")
    assert (result.stop, codes(result)) == (Stop.outcome_unknown, ["outcome_unknown"])
    assert (agent.resume("t").stop, len(bank.keys)) == (Stop.outcome_unknown, 1)
    [action] = agent.storage.unsettled()
    agent.storage.settle(action.id, done=when == "after", result="paid 5", by="ops")
    result = agent.resume("t")
    assert (result.answer, bank.paid) == ("ok", [(action.id, 5)])
    assert [each["data"] for each in results(result)] == ["paid 5"]
    with pytest.raises(CheckreinError, match="is done"):  # only an operator's word is corrected
        agent.storage.settle(action.id, done=when == "after")


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("remedy", ["reconcile", "honours_key"])
def test_a_lost_response_is_resolved_without_a_second_effect(when, remedy):
    bank = Bank((when, TimeoutError()))
    refund = bank.tool(**{remedy: bank.find if remedy == "reconcile" else True})
    result = scripted([refunds(5), "ok"], refund, writes="allow")[0].run("go")
    assert (result.answer, bank.amounts, len(set(bank.keys))) == ("ok", [5], 1)
    assert result.actions[0].status == "done"


@pytest.mark.parametrize("reconcile", [lambda key: 1 / 0, lambda key: []])
def test_a_reconcile_that_cannot_tell_leaves_it_unknown(reconcile):
    bank = Bank(("after", TimeoutError()))
    result = scripted([refunds(5)], bank.tool(reconcile=reconcile), writes="allow")[0].run("go")
    assert (result.stop, len(bank.keys)) == (Stop.outcome_unknown, 1)


def test_a_refusal_does_not_clear_the_doubt_about_an_earlier_attempt():
    bank = Bank(("after", TimeoutError()), ("before", ToolError("rejected")))
    result = scripted([refunds(5)], bank.tool(honours_key=True), writes="allow")[0].run("go")
    assert (result.stop, result.actions[0].status) == (Stop.outcome_unknown, "unknown")


def test_an_identical_proposal_is_blocked_while_the_outcome_is_unknown():
    bank = Bank(("after", TimeoutError()))
    agent, model = scripted(
        [refunds(5), refunds(5), "it went through"], bank.tool(), writes="allow"
    )
    [action] = agent.run("go", thread_id="t").actions
    assert agent.run("try again", thread_id="t").stop == Stop.outcome_unknown
    agent.storage.settle(action.id, done=True, result="paid 5")
    result = agent.run("well?", thread_id="t")
    assert (bank.amounts, codes(result)) == ([5], [None, None])
    assert_valid(model.requests[-1]["messages"])


def test_a_write_that_finishes_late_records_its_true_outcome():
    release = threading.Event()
    bank = Bank(("before", release))
    agent, _ = scripted(
        [refunds(5), "ok"], bank.tool(timeout=0.1, reconcile=bank.find), writes="allow"
    )
    result = agent.run("go", thread_id="t")
    assert result.stop == Stop.outcome_unknown  # "not found" means nothing while it still runs
    with pytest.raises(ThreadBusy, match="still running"):
        agent.storage.settle(result.actions[0].id, done=False)
    release.set()
    for _ in range(500):
        if not agent.storage.unsettled():
            break
        time.sleep(0.02)
    assert [(a.status, a.result) for a in agent.storage.actions()] == [("done", "paid 5")]
    assert (agent.resume("t").answer, bank.amounts) == ("ok", [5])


def test_a_cancelled_write_is_waited_for_and_the_thread_has_one_holder(tmp_path):
    release = threading.Event()
    bank = Bank(("before", release))
    agent, _ = scripted([refunds(5), "ok"], bank.tool(), writes="allow", storage=tmp_path / "db")
    events = agent.stream("go", thread_id="t")
    next(events)
    while not bank.keys:
        time.sleep(0.01)
    other = agent.replace()
    with pytest.raises(ThreadBusy):
        other.resume("t")
    assert other.storage.unsettled() == []
    events.close()
    assert other.storage.unsettled() == []
    threading.Timer(0.3, release.set).start()
    assert (other.resume("t").answer, len(bank.keys)) == ("ok", 1)


def test_a_write_that_was_held_under_allow_needs_approval_once_the_mode_is_ask(tmp_path):
    bank, script = Bank(), [refunds(5), refunds(5), "ok"]
    agent, _ = scripted(script, bank.tool(), writes="allow", storage=tmp_path / "db")
    agent.storage.halt("refund")
    assert agent.run("go", thread_id="t").stop == Stop.halted
    agent.storage.unhalt("refund")
    careful = agent.replace(writes="ask")
    paused = careful.resume("t")
    assert (paused.stop, bank.paid) == (Stop.awaiting_approval, [])
    assert careful.resume("t", approve=ids(paused)).answer == "ok" and bank.amounts == [5]


def test_an_agent_without_the_tool_cannot_use_up_an_approval(tmp_path):
    bank = Bank()
    agent, _ = scripted([refunds(5), "ok"], bank.tool(), writes="ask", storage=tmp_path / "db")
    approve = ids(agent.run("go", thread_id="t"))
    with pytest.raises(CheckreinError, match="no tool refund"):
        agent.replace(tools=[]).resume("t", approve=approve)
    assert agent.resume("t", approve=approve).answer == "ok" and bank.amounts == [5]


def test_only_true_or_false_settles_an_action():
    agent, _ = scripted([refunds(5)], Bank(("before", TimeoutError())).tool(), writes="allow")
    [action] = agent.run("go").actions
    with pytest.raises(CheckreinError, match="True or False"):
        agent.storage.settle(action.id, done="no")
    assert agent.storage.unsettled() == [action]
