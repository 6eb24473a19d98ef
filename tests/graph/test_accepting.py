"""A task that one process accepts, and another runs."""

import asyncio

import pytest
from support.agents import scripted

from checkrein import Budget, CheckreinError, NotOwner, Principal, ThreadBusy, tool
from checkrein.evals import replay
from checkrein.testing import call

ANN = Principal("ann", tenant="north", roles=["clerk"])


@pytest.fixture
def sent():
    return []


@pytest.fixture
def worker(location, sent):
    @tool(effect="write", roles=["clerk"])
    def greet() -> str:
        """Send the user a greeting card."""
        sent.append(1)
        return "sent"

    def reply(messages):
        return "已发送。" if messages[-1].type == "tool" else call("greet")

    return lambda: scripted(reply, greet, writes="allow", storage=location)


@pytest.mark.parametrize("how", ["run", "resume", "recover"])
def test_an_accepted_task_is_run_once_by_whichever_way_reaches_it(worker, sent, how):
    front, unused = worker()
    asking = {"request_id": "r1", "principal": ANN, "instructions": "Be brief."}
    thread = front.accept("寄一张贺卡", **asking)
    assert asyncio.run(front.aaccept("寄一张贺卡", **asking)) == thread
    assert not unused.requests and front.storage.tasks(thread)[0].stop is None

    agent, model = worker()
    [result] = {
        "run": lambda: [agent.run("寄一张贺卡", **asking)],
        "resume": lambda: [agent.resume(thread, principal=ANN)],
        "recover": agent.recover,
    }[how]()
    assert (result.answer, result.thread_id) == ("已发送。", thread)
    assert "Be brief." in model.requests[0]["messages"][0].text
    assert front.accept("寄一张贺卡", **asking) == thread
    assert agent.run("寄一张贺卡", **asking).task_id == result.task_id
    assert agent.recover() == [] and sent == [1]
    replay(agent, thread).check()


def test_recovery_can_leave_fresh_tasks_to_their_jobs(worker):
    agent, _ = worker()
    agent.accept("Greet.", principal=ANN, budget=Budget(steps=1))
    assert agent.recover(idle_for=3600) == []
    assert [each.stop for each in agent.recover(idle_for=0)] == ["max_steps"]
    with pytest.raises(CheckreinError, match="idle_for"):
        agent.recover(idle_for="a minute")


def test_an_accepted_task_is_not_pushed_aside_by_the_next_or_by_a_stranger(worker, sent):
    agent, _ = worker()
    agent.accept("First.", thread_id="t", request_id="r1", principal=ANN)
    with pytest.raises(ThreadBusy, match="has not stopped"):
        agent.accept("Second.", thread_id="t", principal=ANN)
    with pytest.raises(CheckreinError, match="different task"):
        agent.accept("Other words.", thread_id="t", request_id="r1", principal=ANN)
    with pytest.raises(NotOwner):
        agent.accept("Mine.", thread_id="t")
    agent.cancel("t", principal=ANN)
    agent.accept("Second.", thread_id="t", principal=ANN)
    assert [each.stop for each in agent.recover()] == ["answered"] and sent == [1]


def test_a_job_that_comes_after_the_users_stop_does_not_undo_it(worker, sent):
    agent, model = worker()
    thread = agent.accept("Greet.", request_id="r1", principal=ANN)
    agent.cancel(thread, principal=ANN)
    assert agent.run("Greet.", request_id="r1", principal=ANN).stop == "cancelled"
    assert not model.requests and not sent
    assert agent.resume(thread, principal=ANN).stop == "answered" and sent == [1]
