"""One conversation that uses every kind of wait, with a new agent at each turn."""

import asyncio

import pytest
from support.agents import scripted

from checkrein import Later, Principal, SpendCap, ToolContext, tool
from checkrein.evals import replay
from checkrein.testing import call
from checkrein.tools.builtin import ask_user

ANN, BOSS = Principal("安", "北"), Principal("bo", "北", ["supervisor"])


async def last(events):
    return [event async for event in events][-1].result


MODES = {  # the methods that run and resume, and how to get the result from what they give
    "sync": ("run", "resume", lambda result: result),
    "async": ("arun", "aresume", asyncio.run),
    "stream": ("stream", "stream_resume", lambda events: [*events][-1].result),
    "astream": ("astream", "astream_resume", lambda events: asyncio.run(last(events))),
}


@pytest.mark.parametrize("mode", MODES)
def test_a_question_an_approval_a_job_and_a_cap_work_together(location, mode):
    (run, resume, finish), paid = MODES[mode], []

    @tool(effect="write", approvers=["supervisor"])
    def refund(ctx: ToolContext) -> str:
        """Pay the order's price back."""
        paid.append(ctx.deps)
        return "refunded"

    @tool(effect="write")
    async def export() -> Later:
        """Start the export of the orders."""
        return Later()

    def agent(*script, tokens=10**6):
        settings = {"writes": "allow", "storage": location, "caps": [SpendCap(tokens=tokens)]}
        return scripted(script, refund, export, ask_user, **settings)[0]

    def say(agent, text):
        return finish(getattr(agent, run)(text, thread_id="t", principal=ANN, deps="first"))

    def go_on(agent, **given):
        return finish(getattr(agent, resume)("t", principal=ANN, deps="later", **given))

    [question] = say(agent(call("ask_user", question="哪个？")), "退款").waiting
    [action] = go_on(agent(call("refund")), results={question.id: "A"}).pending
    [job] = say(agent(call("export")), "导出").waiting
    go_on(agent("已退款"), approve=[action.id], approver=BOSS)
    assert go_on(agent(tokens=1), results={job.id: "url"}).stop == "spend_cap"
    go_on(agent("已导出"))

    said = [message.text for message in agent().history("t", principal=ANN)]
    assert (said, paid) == (["退款", "哪个？", "A", "导出", "已退款", "已导出"], ["later"])
    replay(agent(), "t").check()
