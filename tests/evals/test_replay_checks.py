"""In replay, `check_answer` gets the actions that it got in the real run, whoever made them."""

import pytest
from support.agents import scripted

from checkrein import Principal, tool
from checkrein.evals import replay
from checkrein.testing import call

ANN, BOSS = Principal("ann", "north"), Principal("bo", "north", ["supervisor"])
HERS = {"thread_id": "t", "principal": ANN}
CLERK = call("clerk", task="Refund the order.")


class Check:
    """Lets every answer pass, and keeps what it was given."""

    def __init__(self):
        self.seen = []

    def __call__(self, answer, actions):
        self.seen.append((answer, [(a.tool, a.args, a.status, a.result) for a in actions]))

    def assert_replayed(self, agent, path):
        live, self.seen = sorted(self.seen, key=str), []
        assert any(actions for _, actions in live)
        (report := replay(agent, "t")).check()
        assert sorted(self.seen, key=str) == live
        report.save(path / "run.json")
        self.seen = []
        replay(agent, path / "run.json").check()
        assert sorted(self.seen, key=str) == live


def refund_tool(**declared):
    @tool(effect="write", **declared)
    def refund(order: str, amount: int = 5) -> str:
        """Pay an order's price back."""
        return f"paid {order}"

    return refund


def refund(order):
    return call("refund", order=order)


def sub_agent(script, *tools, name="clerk", **settings):
    agent, _ = scripted(script, *tools, writes="allow", **settings)
    return agent.as_tool(name=name, description="Handles the refund of one order.")


def front(script, *tools, check):
    return scripted(script, *tools, writes="allow", storage=":memory:", check_answer=check)[0]


def test_each_agents_check_gets_the_actions_of_all_in_their_order(tmp_path):
    check, pay = Check(), refund_tool()
    clerk = sub_agent([refund("A"), refund("B"), "Clerk."], pay, check_answer=check)
    manager = sub_agent([CLERK, refund("C"), "Boss."], clerk, pay, name="boss", check_answer=check)
    script = [refund("A"), call("boss", task="Go on."), refund("B"), refund("D"), "Front."]
    agent = front(script, manager, pay, check=check)
    agent.run("Refund.", **HERS)
    check.assert_replayed(agent, tmp_path)


def test_a_claim_that_was_false_until_a_sub_agent_wrote_is_false_in_replay():
    def is_true(answer, actions, context):
        return any(each.status == "done" for each in actions)

    clerk = sub_agent([refund("A"), "Done."], refund_tool())
    agent = front(["Refunded.", CLERK, "Refunded."], clerk, check=is_true)
    assert agent.run("Refund.", **HERS).answer == "Refunded."
    replay(agent, "t").check()


def test_the_check_of_a_direct_answer_gets_what_has_ended_during_its_pause(tmp_path):
    clerk = sub_agent([refund("A"), "Done."], refund_tool(approvers=["supervisor"]))
    direct = refund_tool(approval=True, return_direct=True)
    agent = front([CLERK, refund("B")], clerk, direct, check=(check := Check()))
    [first] = agent.run("Refund A.", **HERS).pending
    second = agent.run("And B.", **HERS).pending[-1]
    agent.decide(first.id, approve=True, approver=BOSS)
    agent.resume("t", approve=[second.id], principal=ANN)
    assert len(check.seen[-1][1]) == 2
    check.assert_replayed(agent, tmp_path)


@pytest.mark.parametrize("approve", [True, False])
@pytest.mark.parametrize("goes_on", [True, False])
def test_a_sub_agents_action_that_was_decided_later_is_replayed(approve, goes_on, tmp_path):
    clerk = sub_agent([refund("A"), "Done."], refund_tool(approvers=["supervisor"]))
    agent = front([CLERK, "One.", "Two."], clerk, check=(check := Check()))
    [action] = agent.run("Refund.", **HERS).pending
    agent.decide(action.id, approve=approve, approver=BOSS)
    if goes_on:
        agent.resume("t", principal=ANN)
    else:
        agent.run("Well?", **HERS)
    agent.run("Thanks.", **HERS)
    check.assert_replayed(agent, tmp_path)


def test_an_action_that_was_undone_since_is_replayed_as_done(tmp_path):
    clerk = sub_agent([refund("A"), "Done."], refund_tool(undo=lambda action: None))
    agent = front([CLERK, "Refunded."], clerk, check=(check := Check()))
    agent.undo(agent.run("Refund.", **HERS).task_id, principal=ANN)
    check.assert_replayed(agent, tmp_path)


def test_a_saved_run_masks_the_actions_of_sub_agents(tmp_path):
    @tool(effect="write", sensitive=["pin"])
    def unlock(email: str, pin: str = "default-pin-7") -> dict:
        """Unlock a customer's account."""
        return {"pin": "fresh-pin-9", "note": f"Sent fresh-pin-9 to {email}"}

    clerk = sub_agent([call("unlock", email="ann@corp.cn"), "Done."], unlock)
    agent = front([CLERK, "Unlocked."], clerk, check=lambda _, actions: bool(actions))
    agent.run("Unlock it.", **HERS)
    replay(agent, "t").save(path := tmp_path / "run.json")
    replay(agent, path).check()
    assert not [word for word in ("corp.cn", "pin-7", "pin-9") if word in path.read_text()]
