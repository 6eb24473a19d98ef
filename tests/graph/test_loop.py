import asyncio
import threading
from typing import Literal

import pytest
from langchain_core.messages import AIMessage
from pydantic import BaseModel
from support.agents import assert_valid, codes, lookup_tool, results, scripted

from checkrein import Agent, Budget, CheckreinError, Stop, tool
from checkrein.testing import ScriptedModel, call


def test_a_result_goes_back_to_the_model_under_its_call_id():
    agent, model = scripted([call("lookup", key="水壶"), "三十天"], lookup_tool())
    result = agent.run("几天？")
    assert (result.stop, result.answer) == (Stop.answered, "三十天")
    *_, asked, told = model.requests[1]["messages"]
    assert told.tool_call_id == asked.tool_calls[0]["id"]
    assert "value of 水壶" in told.content
    assert (result.usage.steps, result.usage.calls, result.usage.attempts) == (2, 1, 1)


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_calls_of_one_reply_run_at_the_same_time(kind):
    meeting, async_meeting = threading.Barrier(8), asyncio.Barrier(8)

    def meet(n: int) -> int:
        meeting.wait(10)
        return n

    async def ameet(n: int) -> int:
        await async_meeting.wait()
        return n

    function = meet if kind == "sync" else ameet
    declared = tool(
        function, effect="read", outside=False, name="meet", description="Wait for all the others."
    )
    agent, _ = scripted([[call("meet", n=n) for n in range(8)], "ok"], declared)
    assert [each["data"] for each in results(agent.run("go"))] == list(range(8))


def test_max_steps_is_no_answer_and_the_thread_goes_on():
    script = [*(call("lookup", key=str(n)) for n in range(3)), "later"]
    agent, model = scripted(script, lookup_tool(), budget=Budget(steps=3))
    result = agent.run("go")
    assert (result.stop, result.answer, len(model.requests)) == (Stop.max_steps, None, 3)
    again = agent.run("and now?", thread_id=result.thread_id)
    assert (again.answer, again.usage.steps) == ("later", 1)
    assert_valid(again.messages)


def test_the_second_identical_request_gets_a_hint_and_the_third_ends_the_run():
    seen = []
    same = [
        call("lookup", key="a"),
        call("lookup", limit=3, key="a"),
        call("lookup", key="a", limit="3"),
    ]
    result = scripted(same, lookup_tool(seen))[0].run("go")
    assert (result.stop, seen) == (Stop.repeated_call, ["a", "a"])
    assert ["hint" in each for each in results(result)] == [False, True, False]
    assert_valid(result.messages)


def test_alternating_between_two_calls_is_caught():
    agent, _ = scripted([call("lookup", key=key) for key in "ababab"], lookup_tool())
    result = agent.run("go")
    assert (result.stop, result.usage.steps) == (Stop.repeated_call, 5)


def test_a_polling_tool_raises_its_own_limit():
    agent, _ = scripted([call("lookup", key="job")] * 5 + ["done"], lookup_tool(repeats=5))
    assert agent.run("go").stop == Stop.answered


def test_repeats_are_counted_within_one_task():
    agent, _ = scripted([call("lookup", key="a"), "ok"] * 4, lookup_tool())
    assert {agent.run("go", thread_id="t").stop for _ in range(4)} == {Stop.answered}


def test_unknown_tools_and_bad_arguments_go_back_naming_what_is_expected():
    seen = []
    bad = [
        call("lokup"),
        call("lookup", key="a", limit="many"),
        call("lookup", key="a", dry_run=True),
        call("lookup"),
    ]
    result = scripted([bad, "sorry"], lookup_tool(seen))[0].run("go")
    unknown, wrong, extra, missing = (each["error"]["message"] for each in results(result))
    assert codes(result) == ["unknown_tool", *["invalid_arguments"] * 3]
    assert "lookup" in unknown and "limit" in wrong and "integer" in wrong
    assert "dry_run" in extra and "key" in missing
    assert seen == []


def test_empty_doubled_and_reused_call_ids_are_made_unique():
    def reply(*ids):
        return AIMessage(
            "",
            tool_calls=[{**call("lookup", key=f"{ids}{n}"), "id": id} for n, id in enumerate(ids)],
        )

    result = scripted([reply("", ""), reply("x", "x"), reply("x"), "ok"], lookup_tool())[0].run(
        "go"
    )
    assert codes(result) == [None] * 5
    assert_valid(result.messages)


def test_unusable_replies_are_corrected_a_bounded_number_of_times():
    agent, model = scripted(lambda _: "", budget=Budget(corrections=2))
    result = agent.run("go")
    assert (result.stop, result.answer, len(model.requests)) == (Stop.invalid_reply, None, 3)


def test_a_failing_model_is_a_stop_that_can_be_resumed():
    agent, _ = scripted([call("lookup", key="a"), ValueError("no credit"), "ok"], lookup_tool())
    result = agent.run("go")
    assert result.stop == Stop.model_error and "no credit" in result.detail
    resumed = agent.resume(result.thread_id)
    assert (resumed.answer, resumed.task_id, resumed.usage.steps) == ("ok", result.task_id, 3)


def test_resuming_a_finished_task_gives_its_result_again():
    agent, model = scripted(["ok"])
    first = agent.run("go")
    assert agent.resume(first.thread_id).answer == "ok"
    assert len(model.requests) == 1


class Verdict(BaseModel):
    kind: Literal["refund", "other"]
    days: int


@pytest.mark.parametrize(
    "reply",
    [call("final_answer", kind="refund", days=30), '```json\n{"kind": "refund", "days": 30}\n```'],
)
def test_typed_output_is_validated_and_corrected(reply):
    script = ["It is a refund.", call("final_answer", kind="nope", days=1), reply]
    agent, model = scripted(script, output=Verdict)
    result = agent.run("classify")
    assert (result.stop, result.output) == (Stop.answered, Verdict(kind="refund", days=30))
    assert "kind" in model.requests[2]["messages"][-1].content
    assert_valid(result.messages)


def test_output_that_never_fits_is_no_answer():
    result = scripted(lambda _: '{"kind": "refund"}', output=Verdict)[0].run("classify")
    assert (result.stop, result.output, result.answer) == (Stop.invalid_reply, None, None)


def other_tool():
    return tool(
        lambda: "noon",
        effect="read",
        outside=False,
        name="clock",
        description="Tell the time of day.",
    )


def test_a_forced_tool_is_forced_until_it_has_been_called():
    script = ["I just know.", call("clock"), "noon"]
    agent, model = scripted(script, lookup_tool(), other_tool())
    assert agent.run("time?", tool_choice="clock").answer == "noon"
    assert [request["tool_choice"] for request in model.requests] == ["clock", "clock", None]


@pytest.mark.parametrize(("choice", "offered"), [("none", []), (["clock"], ["clock"])])
def test_a_tool_that_the_choice_leaves_out_cannot_run(choice, offered):
    seen = []
    agent, model = scripted([call("lookup", key="a"), "ok"], lookup_tool(seen), other_tool())
    result = agent.run("go", tool_choice=choice)
    assert (model.requests[0]["tools"], seen, codes(result)) == (offered, [], ["forbidden"])


def test_every_way_of_running_gives_the_same_events_and_result():
    def agent():
        return scripted([call("lookup", key="a"), "two words"], lookup_tool())[0]

    async def both():
        return [e async for e in agent().astream("go")], await agent().arun("go"), agent().run("go")

    streamed, awaited, inside_a_loop = asyncio.run(both())
    for events in (streamed, list(agent().stream("go"))):
        assert [event.type for event in events][:3] == ["call", "result", "text"]
        assert "".join(event.text for event in events if event.type == "text") == "two words"
        assert events[-1].result.answer == awaited.answer == inside_a_loop.answer == "two words"


def test_an_async_tool_runs_on_its_callers_loop():
    @tool(effect="read", outside=False)
    async def where() -> int:
        """Say which event loop this is."""
        return id(asyncio.get_running_loop())

    async def main():
        result = await scripted([call("where"), "ok"], where)[0].arun("go")
        assert results(result)[0]["data"] == id(asyncio.get_running_loop())

    asyncio.run(main())


def test_cancelling_keeps_finished_calls_and_leaves_the_thread_resumable():
    seen, waiting, go = [], threading.Event(), threading.Event()

    @tool(effect="read", outside=False)
    def slow() -> str:
        """Wait until the test lets it go."""
        waiting.set()
        go.wait(10)
        return "late"

    agent, _ = scripted([[call("lookup", key="a"), call("slow")], "ok"], lookup_tool(seen), slow)
    events = agent.stream("go", thread_id="t")
    next(event for event in events if event.type == "result")
    waiting.wait(10)
    events.close()
    go.set()
    result = agent.resume("t")
    assert (result.answer, seen, codes(result)) == ("ok", ["a"], [None, None])


def test_a_new_message_after_a_cancel_closes_the_open_calls():
    started = threading.Event()

    @tool(effect="read", outside=False)
    async def forever() -> str:
        """Never give any result."""
        started.set()
        await asyncio.sleep(60)

    async def main():
        agent, model = scripted([call("forever"), "fine"], forever)
        running = asyncio.create_task(agent.arun("go", thread_id="t"))
        await asyncio.to_thread(started.wait, 10)
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)
        assert (await agent.arun("never mind", thread_id="t")).answer == "fine"
        assert_valid(model.requests[-1]["messages"])

    asyncio.run(main())


def test_an_agent_can_be_another_agents_tool():
    inner, _ = scripted([call("lookup", key="a"), "inner answer"], lookup_tool())

    @tool(effect="read", outside=False)
    def delegate(question: str) -> str:
        """Pass a question to a specialist."""
        return inner.run(question).answer

    result = scripted([call("delegate", question="q"), "ok"], delegate)[0].run("go")
    assert results(result)[0]["data"] == "inner answer"


def test_a_redelivered_request_continues_its_task():
    agent, model = scripted(["first", "second"])
    first = agent.run("go", request_id="job-1")
    agent.run("more", thread_id=first.thread_id)
    again = agent.run("go", request_id="job-1")
    assert (again.task_id, again.answer, len(model.requests)) == (first.task_id, "first", 2)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda m: Agent(m).run("  \n"), "empty"),
        (lambda m: Agent(m, [lookup_tool(), lookup_tool()]), "Two tools are named 'lookup'"),
        (lambda m: Agent(m, writes="yes"), "writes is one of"),
        (lambda m: Agent(m, output=dict), "pydantic"),
        (lambda m: Agent(m, tool_choice="nope"), "nope"),
        (lambda m: Agent(m).resume("missing"), "no thread 'missing'"),
        (lambda m: Agent(m).run("go", principal="ann"), "Principal"),
        (lambda m: Budget(steps=0), "Budget.steps"),
        (lambda m: Agent("openai:gpt-4o-mini"), "OPENAI_API_KEY"),
    ],
)
def test_misuse_names_its_cause(attempt, message):
    with pytest.raises(CheckreinError, match=message):
        attempt(ScriptedModel([]))
