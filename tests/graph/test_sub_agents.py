"""An agent as the tool of another."""

import asyncio
import threading
import time

import pytest
from langchain_core.messages import AIMessage
from langgraph.types import Command
from pydantic import BaseModel
from support.agents import assert_valid, codes, lookup_tool, results, scripted

from checkrein import Agent, Budget, CheckreinError, Price, Principal, ToolContext, ToolError, tool
from checkrein.evals import Case, evaluate, replay
from checkrein.testing import ScriptedModel, call
from checkrein.tools.builtin import ask_user

ANN = Principal("ann", "north")
BOSS = Principal("bo", "north", ["supervisor"])
HERS = {"thread_id": "t", "principal": ANN}


def relaying(ask):
    """A model that makes the calls of `ask(task)`, and then answers with what it last heard."""

    def script(messages):
        if messages[-1].type != "tool":
            return "Soon." if messages[-1].text == "When?" else ask(messages[-1].text)
        last = results(messages)[-1]
        return str(last.get("data") or last["error"]["message"])

    return script


class Firm:
    def __init__(self, location=None, **declared):
        self.location, self.paid, self.seen, self.fail = location, [], [], None

        @tool(effect="write", **declared)
        def refund(order: str, ctx: ToolContext) -> str:
            """Pay an order's price back."""
            self.paid.append(order)
            self.seen.append((ctx.principal, ctx.deps))
            if self.fail:
                raise self.fail
            return f"refunded {order}"

        self.refund = refund

    def clerk(self, ask=lambda task: call("refund", order=task[-1]), *tools, **settings):
        agent, self.clerks = scripted(
            relaying(ask), self.refund, *tools, **{"writes": "allow"} | settings
        )
        return agent.as_tool(name="clerk", description="Handles refunds for one order.")

    def front(self, *tools, ask=lambda task: call("clerk", task="Refund A"), **settings):
        settings = {"writes": "allow", "storage": self.location} | settings
        agent, self.model = scripted(relaying(ask), *(tools or [self.clerk()]), **settings)
        return agent

    def nested(self, **settings):
        middle, _ = scripted(
            relaying(lambda t: call("clerk", task=t)), self.clerk(), writes="allow"
        )
        manager = middle.as_tool(name="manager", description="Passes work on to the clerks.")
        return self.front(manager, ask=lambda _: call("manager", task="Refund A"), **settings)


def test_a_sub_agent_shares_the_principal_deps_budget_ledger_and_trace(location):
    firm = Firm(location)
    agent = firm.nested()
    *events, last = agent.stream("Help.", **HERS, deps="shop")
    result = last.result
    assert (result.answer, firm.seen) == ("refunded A", [(ANN, "shop")])
    assert (result.usage.steps, result.usage.calls, result.usage.attempts) == (6, 3, 1)
    assert [(a.tool, a.status) for a in result.actions] == [("refund", "done")]
    assert [each["tool"] for each in results(result)] == ["manager"]
    assert [m.text for m in firm.clerks.requests[0]["messages"][1:]] == ["Refund A"]
    calls = [(e.tool, e.parent is None) for e in events if e.type == "call"]
    assert calls == [("manager", True), ("clerk", False), ("refund", False)]
    assert "".join(e.text for e in events if e.type == "text") == "refunded A"
    assert len(result.trace.tree()) == 3 and len(agent.storage.tasks("t")) == 1
    for shown in (result.trace.to_text(), result.trace.to_html()):
        assert "sub-agent clerk, for S1" in shown
    replay(agent, "t").check()
    agent.storage.delete("t")
    assert [*agent.storage._database.saver.list(None)] == []


def test_replay_finds_a_change_inside_a_sub_agent(tmp_path):
    Firm(tmp_path / "runs.db").front().run("Help.", **HERS)
    stricter = Firm(tmp_path / "runs.db", rule=lambda args: "Never.").front()
    found = replay(stricter, "t")
    assert "in the sub-agent clerk" in str(found.divergence)
    found.save(tmp_path / "case.json")
    assert not replay(stricter, tmp_path / "case.json")


@pytest.mark.parametrize("moved_on", [False, True])
@pytest.mark.parametrize("build", [Firm.front, Firm.nested])
def test_an_approval_comes_up_and_the_same_sub_agent_goes_on(location, build, moved_on):
    firm, told = Firm(location, approvers=["supervisor"]), []
    paused = build(firm, on_pending=told.append).run("Help.", **HERS)
    [action] = paused.pending
    assert (paused.stop, action.tool, action.thread_id) == ("awaiting_approval", "refund", "t")
    if moved_on:
        assert build(firm).run("When?", **HERS).answer == "Soon."
    agent = build(firm)
    assert agent.storage.pending(tenant="north") == told == [action]
    for wrong in ({"approve": [action.id]}, {"edit": {action.id: {}}, "approver": BOSS}):
        with pytest.raises(CheckreinError, match="nothing was changed"):
            agent.resume("t", principal=ANN, **wrong)
    editor = Principal("cy", BOSS.tenant, BOSS.roles)
    agent.resume("t", edit={action.id: {"order": "B"}}, approver=editor, principal=ANN)
    done = agent.resume("t", approve=[action.id], approver=BOSS, principal=ANN)
    assert (done.answer, firm.paid, len(firm.clerks.requests)) == ("refunded B", ["B"], 1)
    assert (done.actions[0].approver, agent.storage.pending()) == ("bo", [])
    assert_valid(done.messages)
    replay(agent, "t").check()


def test_a_new_message_withdraws_a_sub_agents_action_and_says_what_it_had_done():
    firm = Firm(approval=lambda who, args: args["order"] == "B")
    steps = iter([call("refund", order="A"), call("refund", order="B")])
    child, _ = scripted(lambda _: next(steps), firm.refund, writes="allow")
    agent = firm.front(child.as_tool(name="clerk", description="Handles refunds of orders."))
    [action] = agent.run("Help.", **HERS).pending
    [told] = results(agent.run("When?", **HERS))
    assert told["error"]["code"] == "rejected"
    assert told["writes_so_far"] == [{"tool": "refund", "args": {"order": "A"}, "status": "done"}]
    with pytest.raises(CheckreinError):
        agent.resume("t", approve=[action.id], principal=ANN)
    assert firm.paid == ["A"]


def test_a_question_and_an_unknown_outcome_come_up(location):
    firm = Firm(location)
    firm.fail = ToolError("timeout")

    def script(messages):
        heard = results(messages)
        steps = [call("ask_user", question="Which?"), call("refund", order="A"), "Done."]
        return steps[len(heard)]

    def agent():
        child, _ = scripted(script, firm.refund, ask_user, writes="allow")
        return firm.front(child.as_tool(name="clerk", description="Handles refunds of orders."))

    [wait] = agent().run("Help.", **HERS).waiting
    stuck = agent().resume("t", results={wait.id: "A"}, principal=ANN)
    assert (wait.note, stuck.stop) == ("Which?", "outcome_unknown")
    assert agent().resume("t", principal=ANN).stop == "outcome_unknown"
    agent().storage.settle(stuck.actions[0].id, done=True, result="refunded")
    assert (agent().resume("t", principal=ANN).answer, firm.paid) == ("Done.", ["A"])
    replay(agent(), "t").check()


@pytest.mark.parametrize(
    ("parent", "child", "stop", "paid"),
    [
        ("ask", "allow", "awaiting_approval", []),
        ("allow", "ask", "awaiting_approval", []),
        ("off", "allow", "answered", []),
        ("shadow", "allow", "answered", []),
        ("allow", "allow", "answered", ["A"]),
    ],
)
def test_the_stricter_write_mode_holds(parent, child, stop, paid):
    firm = Firm()
    result = firm.front(firm.clerk(writes=child), writes=parent).run("Help.")
    assert (result.stop, firm.paid) == (stop, paid)


def test_outside_content_marks_both_ways():
    firm, page = Firm(), lookup_tool(outside=True)
    script = [call("lookup", key="a"), call("clerk", task="Refund A")]
    agent, _ = scripted(script, page, firm.clerk(), writes="allow")
    assert "outside content" in agent.run("Help.").pending[0].reason
    script = [call("clerk", task="Read"), call("refund", order="A")]
    reader = firm.clerk(lambda _: call("lookup", key="a"), page)
    result = scripted(script, reader, firm.refund, writes="allow")[0].run("Help.")
    assert results(result)[0]["outside"] and "outside content" in result.pending[0].reason


def test_sub_agents_run_side_by_side_and_never_repeat_each_others_write():
    firm, together = Firm(), threading.Barrier(3, timeout=30)

    def ask(task):
        together.wait()
        return call("refund", order=task[-1])

    asks = [call("clerk", task=task) for task in ("Refund A", "Pay back A", "Refund B")]
    agent = firm.front(firm.clerk(ask), ask=lambda _: asks)
    result = asyncio.run(agent.arun("Help.", thread_id="t"))
    assert {"refunded A", "refunded B"} <= {each["data"] for each in results(result)}
    assert sorted(firm.paid) == ["A", "B"]
    replay(agent, "t").check()


def test_one_of_two_pauses_is_decided_and_the_other_stays():
    firm = Firm(approval=True)
    agent = firm.front(ask=lambda _: [call("clerk", task=f"Refund {o}") for o in "AB"])
    first, second = agent.run("Help.", thread_id="t").pending
    assert agent.resume("t", approve=[second.id]).pending == [first]
    assert agent.resume("t", reject=[first.id]).stop == "answered"
    assert firm.paid == [second.args["order"]]
    replay(agent, "t").check()


@pytest.mark.parametrize(("limit", "stop"), [("steps", "max_steps"), ("calls", "max_calls")])
def test_all_agents_together_stay_inside_the_parents_budget(limit, stop):
    seen = []
    child, _ = scripted(lambda _: call("lookup", key=str(len(seen))), lookup_tool(seen))
    clerk = child.as_tool(name="clerk", description="Looks things up without end.")
    agent, _ = scripted(lambda m: call("clerk", task=str(len(m))), clerk)
    result = agent.run("Help.", thread_id="t", budget=Budget(**{limit: 5}))
    assert (result.stop, getattr(result.usage, limit), len(seen)) == (stop, 5, 4)
    replay(agent, "t").check()


def test_a_sub_agents_own_limit_and_typed_answer_reach_the_parent_as_results():
    class Total(BaseModel):
        euros: int

    busy, _ = scripted(lambda _: call("lookup", key="a"), lookup_tool(), budget=Budget(steps=1))
    typed, _ = scripted([call("final_answer", euros=3)], output=Total)
    tools = [
        busy.as_tool(name="busy", description="Looks things up without end."),
        typed.as_tool(name="typed", description="Adds up the prices of an order."),
    ]
    script = [[call("busy", task="Go"), call("typed", task="Go"), call("typed", task=" ")], "Done."]
    result = scripted(script, *tools)[0].run("Help.")
    assert codes(result) == ["budget_exhausted", None, "invalid_arguments"]
    assert results(result)[1]["data"] == {"euros": 3}


def test_a_halt_and_a_cancel_go_down():
    firm, entered, leave = Firm(), threading.Event(), threading.Event()

    def ask(task):
        entered.set()
        leave.wait(30)
        return call("refund", order="A")

    agent = firm.front(firm.clerk(ask))
    agent.start("Help.", thread_id="t")
    assert entered.wait(30)
    agent.cancel("t")
    leave.set()
    assert (agent.storage.threads()[0].stop, firm.paid) == ("cancelled", [])
    agent.storage.halt("refund")
    assert (agent.resume("t").stop, firm.paid) == ("halted", [])
    agent.storage.unhalt("refund")
    assert (agent.resume("t").answer, firm.paid) == ("refunded A", ["A"])


def test_a_sub_agents_sensitive_value_is_masked_in_the_whole_trace():
    @tool(effect="read", outside=False, sensitive=["pin"])
    def card() -> dict:
        """Give the details of the customer's card."""
        return {"pin": "73519846"}

    firm = Firm()
    result = firm.front(firm.clerk(lambda _: call("card"), card)).run("Help.")
    assert "73519846" in result.answer and "73519846" not in result.trace.to_jsonl()


def test_under_the_bare_graph_a_rewind_repeats_nothing(tmp_path):
    firm, config = Firm(tmp_path / "runs.db"), {"configurable": {"thread_id": "t"}}
    graph = firm.front().graph
    parts = graph.stream({"messages": "Help."}, config, stream_mode="messages")
    assert "".join(m.text for m, _ in parts if m.type != "tool") == "refunded A"
    for state in [*graph.get_state_history(config)][1:]:
        assert graph.invoke(None, state.config)["answer"] == "refunded A"
    assert firm.paid == ["A"]


def test_under_the_bare_graph_a_sub_agents_approval_is_an_interrupt(tmp_path):
    firm, config = Firm(tmp_path / "runs.db", approval=True), {"configurable": {"thread_id": "t"}}
    graph = firm.front().server_graph.copy({"checkpointer": firm.front().graph.checkpointer})
    [asked] = graph.invoke({"messages": "Help."}, config)["__interrupt__"]
    decision = {"type": "approve", "action_id": asked.value["action_requests"][0]["id"]}
    done = graph.invoke(Command(resume={"decisions": [decision]}), config)
    assert (done["answer"], firm.paid) == ("refunded A", ["A"])


def test_what_cannot_work_is_refused_when_it_is_declared():
    clerk = Firm().clerk()
    with pytest.raises(CheckreinError, match="sub-agent takes"):
        tool(clerk, effect="write")
    with pytest.raises(CheckreinError, match="tool_node"):
        clerk.invoke({"task": "Go."})
    with pytest.raises(CheckreinError, match="at most 4 deep"):
        for _ in range(4):
            clerk = scripted([], clerk)[0].as_tool(name="clerk", description="Passes work on.")


def both(_):
    return [call("clerk", task="Refund A"), call("clerk", task="Refund B")]


def together(ask):
    """Neither sub-agent's model replies before the other has been asked."""
    barrier = threading.Barrier(2)

    def asked(task):
        barrier.wait(10)
        return ask(task)

    return asked


def test_a_rule_is_asked_again_when_another_sub_agent_may_have_written():
    judged = threading.Barrier(2)
    asked = []

    def only_one(args):
        asked.append(args)
        if len(asked) <= 2:
            judged.wait(10)
        return not firm.paid

    firm = Firm(rule=only_one)
    assert firm.front(ask=both).run("Help.").stop == "answered"
    assert len(firm.paid) == 1


def test_an_independent_write_is_not_made_by_two_sub_agents_at_once():
    firm = Firm(independent=True, authorize=lambda *_: not time.sleep(0.05))
    clerk = firm.clerk(together(lambda _: call("refund", order="A")))
    assert firm.front(clerk, ask=both).run("Help.").stop == "answered"
    assert firm.paid == ["A"]


@pytest.mark.parametrize("limit", [{"tokens": 6_000}, {"cost": 0.006}])
def test_replies_that_are_written_side_by_side_share_what_is_left(limit):
    started = threading.Barrier(2)

    class Wordy(ScriptedModel):
        max_tokens: int | None = None

        def _reply(self, messages, bound):
            started.wait(10)
            most = bound.get("max_tokens") or self.max_tokens
            usage = {"input_tokens": 50, "output_tokens": most, "total_tokens": 50 + most}
            return AIMessage("Many words.", usage_metadata=usage)

    prices = dict.fromkeys(("Wordy", "ScriptedModel"), Price(input=1, output=1))
    clerk = Agent(Wordy([]), prices=prices, window=100_000)
    clerk = clerk.as_tool(name="clerk", description="Writes at great length.")
    result = Firm().front(clerk, ask=both, budget=Budget(**limit), prices=prices).run("Help.")
    assert result.stop == "answered" and 3_000 < result.usage.tokens <= 6_000


@pytest.mark.parametrize("budget", [Budget(calls=5), Budget(steps=6, summary=True)])
def test_sub_agents_that_spend_the_budget_leave_the_summary_its_step_and_replay(budget):
    child, _ = scripted(lambda seen: call("lookup", key=f"{len(seen)}"), lookup_tool())
    clerk = child.as_tool(name="clerk", description="Looks things up without end.")
    agent, _ = scripted([both(""), "So far."], clerk, budget=budget)
    result = agent.run("Help.", **HERS)
    assert (result.summary if budget.summary else result.answer) == "So far."
    assert ("steps=6" if budget.summary else "calls=5") in results(result)[0]["error"]["message"]
    replay(agent, "t").check()


def test_an_approval_beside_an_unknown_outcome_loses_neither_sub_agent():
    firm = Firm(approval=lambda who, args: args["order"] == "B")
    firm.fail, agent = ToolError("timeout"), firm.front(ask=both)
    paused = agent.run("Help.", **HERS)
    firm.fail = None
    doubt = agent.resume("t", approve=[paused.pending[0].id], principal=ANN)
    assert (doubt.stop, doubt.task_id) == ("outcome_unknown", paused.task_id)
    agent.storage.settle(agent.storage.unsettled()[0].id, done=False)
    done = agent.resume("t", principal=ANN)
    assert [each["data"] for each in results(done)] == ["refunded A", "refunded B"]


def test_while_a_sub_agent_waits_the_model_is_told_what_it_has_done():
    firm = Firm(approvers=["supervisor"], approval=lambda who, args: args["order"] == "B")
    script = [call("refund", order="A"), call("refund", order="B")]
    child, _ = scripted(script, firm.refund, writes="allow")
    agent = firm.front(child.as_tool(name="clerk", description="Handles refunds of orders."))
    agent.run("Help.", **HERS)
    [told] = results(agent.run("When?", **HERS))
    assert (told["error"]["code"], told["writes_so_far"][0]["args"]) == ("pending", {"order": "A"})


@pytest.mark.parametrize(
    ("expect", "passes"),
    [
        ({"calls": [{"tool": "refund", "args": {"order": "A"}}]}, True),
        ({"calls": [{"tool": "refund", "args": {"order": "B"}}]}, False),
        ({"allowed_tools": ["manager", "clerk", "refund"]}, True),
        ({"allowed_tools": ["manager", "clerk"]}, False),
        ({"forbidden_tools": ["refund"]}, False),
        ({}, False),  # nothing authorises the write
    ],
)
def test_an_evaluation_checks_the_calls_of_sub_agents(expect, passes):
    firm = Firm()
    report = evaluate(firm.nested(), [Case(task="Help.", expect=expect)], trials=1)
    assert report.passed is passes
    assert firm.paid == []
