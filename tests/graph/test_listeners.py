"""Runs whose listener leaves, comes back or presses Stop."""

import asyncio
import threading

import pytest
from support.agents import lookup_tool, results, scripted

from checkrein import Agent, NotOwner, Principal, TaskContract, ThreadBusy, ToolContext, tool
from checkrein.evals import replay
from checkrein.testing import ScriptedModel, call


class Gated(ScriptedModel):
    """Stops at the word WAIT until `gate` is set, and breaks at BREAK."""

    gate: object = None

    def _stream(self, *args, **keywords):
        for chunk in super()._stream(*args, **keywords):
            if chunk.text == " BREAK":
                raise ConnectionResetError
            if chunk.text == " WAIT":
                assert self.gate.wait(30)
            else:
                yield chunk


@pytest.fixture
def gate():
    yield (event := threading.Event())
    event.set()


def read_until(events, word):
    seen = ""
    while word not in seen:
        seen += getattr(next(events), "text", "")
    return seen


def shown(events):
    steps = {}
    for event in events:
        if event.type == "text":
            steps[event.step] = "" if event.retract else steps.get(event.step, "") + event.text
    return "".join(steps.values())


def test_a_stream_takes_back_the_text_of_a_broken_or_refused_reply():
    script = ["It is 12 BREAK", call("lookup", key="a"), "No source.", "It is 120 [S1]."]
    agent = Agent(Gated(script), [lookup_tool()], contract=TaskContract(cite=True))
    events = [*agent.stream("My balance?", thread_id="t")]
    assert shown(events) == shown(agent.attach("t")) == "It is 120 [S1]."
    assert [message.text for message in agent.history("t")] == ["My balance?", "It is 120 [S1]."]


def test_the_history_leaves_out_a_last_reply_that_was_refused():
    agent, _ = scripted(lambda _: "It is 7.", lookup_tool(), contract=TaskContract(cite=True))
    assert agent.run("How many days?", thread_id="t").stop == "invalid_reply"
    assert [message.text for message in agent.history("t")] == ["How many days?"]
    with pytest.raises(NotOwner):
        agent.history("t", principal=Principal("eve"))


def test_a_started_run_outlives_its_listeners_and_each_hears_it_from_the_start(gate, location):
    script = [call("lookup", key="a"), "One two, WAIT three."]
    agent = Agent(Gated(script, gate=gate), [lookup_tool()], storage=location)
    thread = agent.start("Count.")
    first = agent.attach(thread)
    assert read_until(first, "two") == "One two,"
    first.close()
    here, elsewhere = agent.attach(thread), agent.replace().attach(thread)
    assert [next(here).type, next(elsewhere).type] == ["call", "call"]
    with pytest.raises(NotOwner):
        next(agent.attach(thread, principal=Principal("eve")))
    gate.set()
    for *events, last in ([*here], [*elsewhere]):
        assert (events[0].type, shown(events)) == ("result", "One two, three.")
        assert last.result.answer == "One two, three."


def test_starting_raises_misuse_at_once():
    agent, _ = scripted(["Hello."])
    agent.run("Hi.", thread_id="t")
    with pytest.raises(NotOwner):
        asyncio.run(agent.astart("Hi.", thread_id="t", principal=Principal("eve")))


@pytest.mark.parametrize("how", ["close", "cancel", "cancel from another worker"])
def test_after_stop_the_next_message_is_accepted_and_the_model_sees_what_was_read(
    gate, location, how
):
    model = Gated(["Lisbon, Porto, WAIT Faro", "On the Douro."], gate=gate)
    agent = Agent(model, storage=location)
    events = agent.stream("Name towns.", thread_id="t")
    read_until(events, "Porto")
    if how == "close":
        events.close()
    else:
        (agent if how == "cancel" else agent.replace()).cancel("t")
        assert [*events][-1].result.stop == "cancelled"
        assert agent.recover() == []
    assert [message.text for message in agent.history("t")] == ["Name towns.", "Lisbon, Porto,"]
    assert agent.run("Where is the second?", thread_id="t").answer == "On the Douro."
    assert model.requests[-1]["messages"][2].text.startswith("Lisbon, Porto,\n")
    said = [message.text for message in agent.history("t")]
    assert said == ["Name towns.", "Lisbon, Porto,", "Where is the second?", "On the Douro."]
    replay(agent, "t").check()


def test_a_cancelled_task_can_be_resumed(gate):
    agent = Agent(Gated(["One, WAIT two.", "One two."], gate=gate))
    read_until(agent.attach(thread := agent.start("Count.")), "One")
    with pytest.raises(NotOwner):
        agent.cancel(thread, principal=Principal("eve"))
    agent.cancel(thread)
    assert agent.storage.threads()[0].stop == "cancelled"
    assert agent.resume(thread).answer == "One two."
    replay(agent, thread).check()


@pytest.mark.parametrize("slow", [False, True])
def test_cancelling_lets_a_started_write_finish_and_records_it(slow):
    entered, leave, signalled = asyncio.Event(), asyncio.Event(), []

    @tool(effect="write")
    async def refund(ctx: ToolContext) -> str:
        """Pay the order's price back."""
        entered.set()
        await leave.wait()
        signalled.append(ctx.cancelled.is_set())
        return "refunded"

    agent, model = scripted([call("refund"), "Done."], refund, writes="allow")

    async def main():
        running = asyncio.create_task(agent.arun("Refund.", thread_id="t"))
        await entered.wait()
        running.cancel()
        await asyncio.wait([running], timeout=None if slow else 0.2)
        assert agent.storage.unsettled() == []
        leave.set()
        await asyncio.wait([running])
        while agent.storage.actions()[0].status == "started":
            await asyncio.sleep(0.02)
        await agent.arun("Well?", thread_id="t")

    asyncio.run(asyncio.wait_for(main(), 30))
    assert (signalled, agent.storage.actions()[0].status) == ([False], "done")
    assert results(model.requests[-1]["messages"])[0]["data"] == "refunded"


def test_a_stream_that_nobody_reads_rests_and_gives_way(monkeypatch):
    monkeypatch.setattr("checkrein.guard.leasing._ABANDONED", 0)
    seen = []

    def script(messages):
        return "Stopped." if messages[-1].text == "Stop." else call("lookup", key=str(len(seen)))

    agent, _ = scripted(script, lookup_tool(seen))
    events = agent.stream("Look up everything.", thread_id="t")
    next(events)
    threading.Event().wait(0.5)
    while (result := _attempt(agent)) is None:
        threading.Event().wait(0.05)
    assert (result.answer, seen) == ("Stopped.", ["0"])
    assert [*events][-1].result.stop == "cancelled"


def _attempt(agent):
    try:
        return agent.run("Stop.", thread_id="t")
    except ThreadBusy:
        return None
