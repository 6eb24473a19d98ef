"""How the timeline and the page tell of calls that wait."""

import pytest
from support.agents import scripted
from support.lapses import expire_calls

from checkrein import Budget, Later, Principal, tool
from checkrein.testing import call
from checkrein.tools.builtin import ask_user


@tool(effect="write", approvers=["boss"], expires_in=600)
def refund() -> str:
    """Pay the order's price back."""
    return "paid"


@tool(effect="read", outside=False)
def export() -> Later:
    """Start a long export of all records."""
    return Later("job 7", expires_in=600)


@pytest.fixture
def agent():
    calls = {"refund": call("refund"), "export": call("export")}
    calls["ask"] = call("ask_user", question="Which?")
    script = lambda messages: calls.get(messages[-1].text, "Fine.")  # noqa: E731
    return scripted(script, refund, export, ask_user, writes="allow")[0]


def shows(result, words):
    both = [words in view for view in (result.trace.to_text(), result.trace.to_html())]
    assert len({*both}) == 1
    return both[0]


def test_a_wait_is_no_failure_and_its_result_is_marked(agent):
    paused = agent.run("export", thread_id="t", budget=Budget(steps=5))
    assert "? pending" in paused.trace.to_text() and "steps 1 of 5" in paused.trace.to_text()
    assert 'rein-stop rein-wait">awaiting_result' in paused.trace.to_html()
    assert shows(agent.resume("t", results={paused.waiting[0].id: 1}), "came later")


@pytest.mark.parametrize("task", ["refund", "export"])
def test_an_expiry_is_shown_once_where_the_thread_hears_of_it(agent, task):
    for thread in "ab":
        agent.run(task, thread_id=thread)
    assert not shows(agent.run("Well?", thread_id="b"), "expired")
    expire_calls(agent.storage)
    resumed = agent.resume("a")
    assert "expired)" in resumed.trace.to_text() and not shows(resumed, "came later")
    assert shows(agent.run("Well?", thread_id="b"), f"S1 {task} expired")
    assert not any(shows(agent.run("Well?", thread_id=each), "expired") for each in "ab")


def test_a_withdrawn_question_is_shown(agent):
    agent.run("ask", thread_id="t")
    assert shows(agent.run("The red one.", thread_id="t"), "S1 ask_user withdrawn")


def test_a_late_decision_stands_in_the_task_that_asked(agent):
    [action] = agent.run("refund", thread_id="t").pending
    agent.run("Well?", thread_id="t")
    done = agent.resume("t", approve=[action.id], approver=Principal("bo", roles=["boss"]))
    assert done.task_id == action.task_id
    assert shows(done, "approved") and not shows(done, "tell the user")


def test_a_task_that_no_message_opened_says_so(agent):
    assert shows(agent.call("export"), "(no model)")
