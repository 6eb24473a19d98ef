"""`agent.call`: one call with no model."""

import asyncio

import pytest
from support.agents import lookup_tool, scripted

from checkrein import CheckreinError, Principal, ToolError, tool
from checkrein.evals import replay

ME = Principal("cron", "north", ["billing"])


@pytest.fixture
def build(location):
    def build(fail=None):
        @tool(effect="write", roles=["billing"], approval=lambda who, args: args["euros"] > 50)
        def refund(euros: int) -> dict:
            """Pay an amount back."""
            build.paid.append(euros)
            if fail:
                raise fail
            return {"paid": euros}

        return scripted([], refund, lookup_tool(), writes="allow", storage=location)[0]

    build.paid = []
    return build


def test_a_call_that_is_sent_again_is_made_once(build):
    first, again = (
        build().call("refund", {"euros": 5}, principal=ME, request_id="job-1") for _ in "12"
    )
    assert (first.stop, first.output, first.usage.steps) == ("answered", {"paid": 5}, 0)
    assert (again.task_id, again.output, build.paid) == (first.task_id, first.output, [5])
    with pytest.raises(CheckreinError, match="different task"):
        build().call("refund", {"euros": 6}, principal=ME, request_id="job-1")
    assert asyncio.run(build().acall("lookup", {"key": "键"})).answer == "value of 键"
    replay(build(), first.thread_id).check()


@pytest.mark.parametrize(
    ("name", "args", "who", "code"),
    [
        ("refund", {"euros": "many"}, ME, "invalid_arguments"),
        ("refund", {"euros": 5}, Principal("eve"), "forbidden"),
        ("read_result", {"source": "S1"}, ME, "forbidden"),
        ("nothing", {}, ME, "unknown_tool"),
    ],
)
def test_a_refused_call_gives_a_result_that_says_why(build, name, args, who, code):
    result = build().call(name, args, principal=who)
    assert (result.stop, result.detail.partition(":")[0], build.paid) == ("refused", code, [])


def test_a_call_waits_for_approval_and_goes_on_with_no_model(build):
    paused = build().call("refund", {"euros": 80}, principal=ME)
    done = build().resume(paused.thread_id, approve=[paused.pending[0].id], principal=ME)
    assert (paused.stop, done.output, build.paid) == ("awaiting_approval", {"paid": 80}, [80])
    replay(build(), done.thread_id).check()


def test_a_call_in_doubt_is_not_made_again(build):
    job = {"principal": ME, "request_id": "job-1"}
    for agent in (build(ToolError("timeout")), build()):
        assert agent.call("refund", {"euros": 5}, **job).stop == "outcome_unknown"
    assert build.paid == [5]
