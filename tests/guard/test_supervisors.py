"""A second person's approval, the inbox, and what the model hears of each action."""

import threading
from datetime import timedelta

import pytest
from langgraph.types import Command
from support.agents import assert_valid, codes, results, scripted
from support.lapses import expire_calls

from checkrein import Budget, CheckreinError, Principal, tool
from checkrein.evals import replay
from checkrein.testing import call
from checkrein.tools.builtin import ask_user

ANN = Principal("ann", "north", ["supervisor"])
BOSS = Principal("bo", "north", ["supervisor"])
HERS = {"thread_id": "t", "principal": ANN}
REFUND = call("refund", order="A")


class Desk:
    """Each `agent` is a new one on the same storage, as after a restart."""

    def __init__(self, location, **declared):
        self.location, self.done, self.told = location, [], []

        @tool(effect="write", **{"approvers": ["supervisor"]} | declared)
        def refund(order: str) -> str:
            """Pay an order's price back."""
            self.done.append(order)
            return "refunded"

        @tool(effect="write", approval=True)
        def rename(name: str) -> str:
            """Change the name on the customer's account."""
            self.done.append(name)
            return "renamed"

        self.tools = [refund, rename]

    def agent(self, *script):
        settings = {"writes": "allow", "storage": self.location, "on_pending": self.told.append}
        agent, self.model = scripted(script, *self.tools, **settings)
        return agent

    def heard(self):
        assert_valid(messages := self.model.requests[-1]["messages"])
        return [each.get("data") or each["error"]["message"] for each in results(messages)]

    def inbox(self):
        return self.agent().storage.pending(tenant="north")


@pytest.fixture
def desk(location):
    return Desk(location)


@pytest.mark.parametrize("moved_on", [False, True])
@pytest.mark.parametrize("decision", ["approve", "reject"])
def test_only_a_second_person_with_the_role_and_tenant_decides(desk, moved_on, decision):
    [action] = desk.agent(REFUND).run("Refund A.", **HERS).pending
    if moved_on:
        desk.agent("Soon.").run("How long?", **HERS)
    agent = desk.agent()
    before = agent.storage.tasks("t")
    others = (None, "bo", Principal("cy", "north"), Principal("bo", "x", BOSS.roles))
    for approver in (*others, ANN) if decision == "approve" else others:  # she may withdraw it
        with pytest.raises(CheckreinError, match="needs a second person") as refusal:
            agent.resume("t", **{decision: [action.id]}, approver=approver, principal=ANN)
        assert isinstance(refusal.value, PermissionError)
    assert (desk.done, desk.inbox()) == ([], [action])
    assert [task.stop for task in agent.storage.tasks("t")] == [task.stop for task in before]


def test_the_bare_graph_believes_no_approver_that_a_client_names(tmp_path):
    desk, config = Desk(tmp_path / "runs.db"), {"configurable": {"thread_id": "t"}}
    graph = desk.agent(REFUND, "Done.").graph
    graph.invoke({"messages": "Refund A."}, config, context=ANN)
    decisions = [{"type": "approve", "action_id": desk.inbox()[0].id}]
    yes = Command(resume={"decisions": decisions, "approver": "bo"})
    graph.invoke(yes, config, context={"principal": ANN, "approver": "bo"})
    with pytest.raises(CheckreinError, match="approver is a Principal"):
        graph.invoke(yes, config, context={"principal": ANN, "approver": vars(BOSS)})
    assert desk.done == []
    graph.invoke(yes, config, context={"principal": ANN, "approver": BOSS})
    assert desk.done == ["A"]


@pytest.mark.parametrize(
    ("decision", "done", "heard"),
    [
        (lambda id: {"approve": [id]}, ["A"], "refunded"),
        (lambda id: {"reject": {id: "Too late."}}, [], "A person rejected this. Too late."),
    ],
)
def test_the_conversation_goes_on_and_hears_the_outcome_afterwards(desk, decision, done, heard):
    [action] = desk.agent(REFUND).run("Refund A.", **HERS, instructions="Be kind.").pending
    asked = desk.agent(REFUND, "Soon.").run("How long?", **HERS)
    assert (asked.answer, codes(asked)) == ("Soon.", ["pending", "pending"])
    assert "has not been done" in desk.heard()[0]
    assert [each.id for each in desk.inbox()] == [action.id]

    agent = desk.agent("There is news.")
    result = agent.resume("t", **decision(action.id), approver=BOSS, principal=ANN)
    assert (result.answer, desk.done, desk.heard()[-1]) == ("There is news.", done, heard)
    assert "Be kind." in desk.model.requests[-1]["messages"][0].text
    assert (desk.inbox(), len(desk.told)) == ([], 1)
    with pytest.raises(CheckreinError, match="awaits no decision"):
        agent.resume("t", approve=[action.id], approver=BOSS, principal=ANN)
    said = [message.text for message in agent.history("t", principal=ANN)]
    assert said == ["Refund A.", "How long?", "Soon.", "There is news."]
    replay(agent, "t").check()


def test_a_decision_leaves_the_users_own_pause_open_and_their_message_withdraws_it(desk):
    [refund] = desk.agent(REFUND).run("Refund A.", **HERS).pending
    [rename] = desk.agent(call("rename", name="Anna")).run("Rename me.", **HERS).pending
    desk.agent("Refunded.").resume("t", approve=[refund.id], approver=BOSS, principal=ANN)
    assert desk.inbox() == [rename]
    agent = desk.agent("Fine.")
    agent.run("Never mind.", **HERS)
    assert desk.heard()[1] == "A new message came before this call was run."
    assert desk.inbox() == [] == [a for task in agent.storage.tasks("t") for a in task.pending]
    with pytest.raises(CheckreinError):
        agent.resume("t", approve=[rename.id], principal=ANN)
    assert desk.done == ["A"]
    replay(agent, "t").check()


@pytest.mark.parametrize("then", ["resume", "message", "message after another"])
def test_an_expired_action_is_not_listed_and_never_runs(location, then):
    desk = Desk(location, expires_in=3600)
    [action] = desk.agent(REFUND).run("Refund A.", **HERS).pending
    assert action.expires == pytest.approx(action.created + 3600, abs=1)
    if then == "message after another":
        desk.agent("Soon.").run("How long?", **HERS)
    agent = desk.agent(REFUND)
    expire_calls(agent.storage)
    assert desk.inbox() == [] == agent.storage.tasks("t")[0].pending
    with pytest.raises(CheckreinError, match="expired"):
        agent.resume("t", approve=[action.id], approver=BOSS, principal=ANN)
    agent = desk.agent(REFUND)
    again = agent.resume("t", principal=ANN) if then == "resume" else agent.run("Well?", **HERS)
    assert "expired and was not done" in desk.heard()[0]
    assert (desk.done, desk.inbox()) == ([], again.pending)
    assert again.pending[0].id != action.id
    replay(agent, "t").check()


@pytest.mark.parametrize("moved_on", [False, True])
def test_the_customers_stop_does_not_throw_a_decision_away(tmp_path, moved_on):
    deciding = []

    def stop_meanwhile(who, args):
        if deciding:
            stopping = threading.Thread(target=agent.cancel, args=["t"], kwargs={"principal": ANN})
            stopping.start()
            stopping.join(0.3)
        return True

    desk = Desk(tmp_path / "runs.db", authorize=stop_meanwhile)
    [action] = desk.agent(REFUND).run("Refund A.", **HERS).pending
    if moved_on:
        desk.agent("Soon.").run("How long?", **HERS)
    agent = desk.agent("Done.")
    deciding.append(True)
    result = agent.resume("t", approve=[action.id], approver=BOSS, principal=ANN)
    assert (result.stop, desk.done, result.actions[0].principal) == ("cancelled", ["A"], ANN)


def test_an_approved_write_that_a_halt_held_back_outlasts_a_message(desk):
    [action] = desk.agent(REFUND).run("Refund A.", **HERS).pending
    agent, yes = desk.agent("Soon.", "Done."), {"approve": [action.id], "approver": BOSS}
    agent.storage.halt("refund")
    assert agent.resume("t", **yes, principal=ANN).stop == "halted"
    agent.run("How long?", **HERS)
    assert "has not been done yet" in desk.heard()[0]
    assert (agent.recover(), agent.storage.action(action.id).status) == ([], "approved")
    agent.storage.unhalt("refund")
    assert ([result.answer for result in agent.recover()], desk.done) == (["Done."], ["A"])
    replay(agent, "t").check()


def test_an_approval_function_says_when_the_supervisor_is_needed(tmp_path):
    desk = Desk(tmp_path / "runs.db", approval=lambda who, args: args["order"] == "B")
    result = desk.agent(REFUND, call("refund", order="B")).run("Refund.", **HERS)
    assert (desk.done, [action.args for action in result.pending]) == (["A"], [{"order": "B"}])


def test_a_failing_notification_loses_nothing(tmp_path, caplog):
    desk = Desk(tmp_path / "runs.db")
    agent = desk.agent(REFUND).replace(on_pending=lambda action: 1 / 0)
    assert agent.run("Refund A.", **HERS, budget=Budget(steps=3)).pending == desk.inbox()
    assert "ZeroDivisionError" in caplog.text


def test_pruning_keeps_a_thread_whose_action_still_waits(desk):
    desk.agent(REFUND).run("Refund A.", **HERS)
    storage = (agent := desk.agent("Soon.")).storage
    agent.run("How long?", **HERS)
    assert storage.prune(timedelta(0)) == []
    storage.delete("t")
    assert desk.inbox() == []


def test_the_check_of_the_first_answer_after_a_late_approval_sees_that_action(desk):
    seen = []
    agent = desk.agent(REFUND, "It is refunded.", "You are welcome.").replace(
        check_answer=lambda answer, actions: seen.append([each.status for each in actions])
    )
    agent.decide(agent.run("Refund A.", **HERS).pending[0].id, approve=True, approver=BOSS)
    for words in ("Is it refunded?", "Thanks."):
        agent.run(words, **HERS)
    assert seen == [["done"], []]
    replay(agent, "t").check()


@pytest.mark.parametrize(
    ("asked", "told"),
    [
        (REFUND, '"status":"done"'),
        (call("ask_user", question="哪一单？"), "asked the user: 哪一单？"),
    ],
)
def test_a_parent_hears_how_far_a_sub_agent_had_got_when_a_message_ended_it(desk, asked, told):
    clerk, _ = scripted([asked], *desk.tools, ask_user, writes="allow")
    desk.tools = [clerk.as_tool(name="clerk", description="Hand a job to the clerk.")]
    agent = desk.agent(call("clerk", task="Refund it."), "Fine.")
    for action in agent.run("Refund it.", **HERS).pending:
        agent.decide(action.id, approve=True, approver=BOSS)
    [result] = [each.text for each in agent.run("A", **HERS).messages if each.type == "tool"]
    assert told in result and "ended before it had answered" in result
