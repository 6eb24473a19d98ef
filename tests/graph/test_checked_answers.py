import re

import pytest
from langchain_core.messages import AIMessage
from pydantic import BaseModel
from support.agents import lookup_tool, scripted

from checkrein import Budget, tool
from checkrein.evals import replay
from checkrein.testing import call
from checkrein.tools.builtin import ask_user

PHONE = "Call 13800138000."


@tool(effect="write")
def refund(order: str) -> str:
    """Pay an order's price back."""
    return "paid"


def is_true(answer, actions):
    if "refunded" in answer and not any(each.status == "done" for each in actions):
        return "Nothing has been refunded."
    return None


def no_phone(answer, actions):
    return not re.search(r"\d{11}", str(answer))


def test_a_false_claim_is_sent_back_until_it_is_true():
    script = ["It is refunded.", call("refund", order="A"), "It is refunded."]
    agent, model = scripted(script, refund, writes="allow", check_answer=is_true)
    result = agent.run("Refund A.", thread_id="t")
    assert "Nothing has been refunded" in model.requests[1]["messages"][-1].text
    assert [each.text for each in agent.history("t")] == ["Refund A.", result.answer]
    replay(agent, "t").check()


@pytest.mark.parametrize("through", ["events", "messages"])
def test_no_text_is_streamed_before_it_has_passed(through):
    beside = AIMessage(PHONE, tool_calls=[call("lookup", key="a") | {"id": "1"}])
    script = [beside, PHONE, "Please write to us."]
    agent, _ = scripted(script, lookup_tool(), check_answer=no_phone)
    if through == "events":
        texts = [each.text for each in agent.stream("How?") if each.type == "text"]
    else:
        stream = agent.graph.stream({"messages": [("user", "How?")]}, stream_mode="messages")
        texts = [each.text for each, _ in stream if isinstance(each, AIMessage)]
    assert "".join(texts) == "Please write to us."


@pytest.mark.parametrize("check", [no_phone, lambda answer, actions: 1 / 0], ids=["no", "raises"])
def test_an_answer_that_never_passes_is_never_given(check):
    agent, _ = scripted(lambda _: PHONE, check_answer=check)
    result = agent.run("How?", thread_id="t")
    assert (result.stop, result.answer, len(agent.history("t"))) == ("invalid_reply", None, 1)


class Contact(BaseModel):
    how: str


def test_a_typed_answer_is_checked_as_its_type():
    script = [call("final_answer", how=PHONE), call("final_answer", how="By mail.")]
    agent, _ = scripted(script, output=Contact, check_answer=lambda it, _: no_phone(it.how, _))
    *events, last = agent.stream("How?")
    assert last.result.output.how == "By mail." and "138" not in repr(events)


def test_a_summary_that_fails_the_check_is_left_out():
    script, budget = [call("lookup", key="a"), PHONE], Budget(steps=2, summary=True)
    result = scripted(script, lookup_tool(), budget=budget, check_answer=no_phone)[0].run("How?")
    assert (result.stop, result.summary) == ("max_steps", None)


def test_a_question_to_the_user_is_checked_as_an_answer_is():
    script = [call("ask_user", question=f"{PHONE} All right?"), call("ask_user", question="Well?")]
    agent, _ = scripted(script, ask_user, check_answer=no_phone)
    events = [*agent.stream("Who brings it?", thread_id="t")]
    assert "13800138000" not in str(events[:-1])
    assert [each.text for each in agent.history("t")] == ["Who brings it?", "Well?"]
    replay(agent, "t").check()


@pytest.mark.parametrize(("found", "answer"), [(PHONE, "Please write to us."), ("Li", "Li")])
def test_a_tools_own_answer_is_checked_too(found, answer):
    @tool(effect="read", outside=False, return_direct=True)
    def courier() -> str:
        """Say who brings the parcel."""
        return found

    agent, _ = scripted([call("courier"), "Please write to us."], courier, check_answer=no_phone)
    assert agent.run("Who brings it?", thread_id="t").answer == answer
    assert found == answer or found not in str(agent.history("t"))
    replay(agent, "t").check()


def delegating(to, **options):
    """An agent that hands its task to `to`, and then answers."""
    below = to.as_tool(name="clerk", description="Handles the refund of one order.")
    return scripted([call("clerk", task="Refund A."), "Done."], below, writes="allow", **options)[0]


@pytest.mark.parametrize("nested", [False, True])
def test_a_sub_agents_question_passes_the_check_of_the_agent_whose_user_reads_it(nested):
    early, true = (call("ask_user", question=f"It is refunded{end}") for end in ("!", ". More?"))
    clerk, model = scripted(
        [early, call("refund", order="A"), true], refund, ask_user, writes="allow"
    )
    agent = delegating(delegating(clerk) if nested else clerk, check_answer=is_true)
    *events, last = agent.stream("Refund A.", thread_id="t")
    assert "Nothing has been refunded" in model.requests[1]["messages"][-1].text
    assert "refunded!" not in str([events, agent.history("t")])
    assert [each.note for each in last.result.waiting] == ["It is refunded. More?"]
    replay(agent, "t").check()
    assert not replay(agent.replace(check_answer=None, storage=agent.storage), "t")


def test_a_sub_agents_question_passes_its_own_check_too_and_its_answer_only_that():
    asked = [call("ask_user", question=each) for each in (PHONE, "It is refunded?")]
    clerk, _ = scripted([*asked, "It is not refunded."], ask_user, check_answer=no_phone)
    agent = delegating(clerk, check_answer=is_true)
    assert agent.run("Refund A.", thread_id="t").answer == "Done."
    replay(agent, "t").check()
