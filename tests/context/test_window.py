"""What the model is told is whole and true, whatever was evicted or cut off."""

import asyncio
import random
import threading
from itertools import pairwise

import pytest
from support.agents import assert_valid, codes, results, scripted

from checkrein import ContextPolicy, Stop, tool
from checkrein.testing import call

FILLERS = {"English": "The roller is probably worn. ", "Chinese": "搓纸轮可能已经磨损了。"}


@tool(effect="read", outside=False)
def manual(page: int) -> str:
    """Read one page of the printer's manual."""
    return f"Page {page}. " + "Clean the roller. " * 50


@pytest.mark.parametrize("language", FILLERS)
@pytest.mark.parametrize("seed", range(3))
def test_a_yes_is_never_sent_without_its_question(language, seed):
    rng, filler = random.Random(seed), FILLERS[language]
    agent, model = scripted(script := [], manual, window=3000)
    for n in range(8):
        script += [call("manual", page=page) for page in range(rng.choice([0, 0, 2]))]
        script.append(f"{filler * rng.randint(1, 60)} Shall I order part {n}?")
        script += [call("manual", page=page) for page in range(rng.choice([0, 1, 5]))]
        script.append("Ordered.")
        assert agent.run(filler * rng.randint(1, 30), thread_id="t").stop == Stop.answered
        assert agent.run(f"Yes {n}", thread_id="t").answer == "Ordered."

    assert "Yes 0" not in [message.text for message in model.requests[-1]["messages"]]
    for request in model.requests:
        sent = request["messages"]
        assert_valid(sent)
        for before, message in pairwise(sent):
            if message.text.startswith("Yes "):
                assert before.text.endswith(f"Shall I order part {message.text[4:]}?")


def test_the_latest_exchange_stays_whole_through_a_long_task():
    asked, question = "Printer 7 jams on every second page.", "Shall I order a new roller?"
    script = [question, *(call("manual", page=page) for page in range(20)), "Ordered."]
    agent, model = scripted(script, manual, window=2000)
    agent.run(asked, thread_id="t")
    result = agent.run("Yes.", thread_id="t")
    assert any(span["fate"] == "drop" for span in result.context[-1]["spans"])
    assert {asked, question, "Yes."} <= {message.text for message in model.requests[-1]["messages"]}


def test_of_a_question_too_long_for_the_window_the_end_is_kept():
    agent, model = scripted([FILLERS["English"] * 500 + "Shall I?", "Ordered."], window=2000)
    agent.run("It jams.", thread_id="t")
    assert agent.run("Yes.", thread_id="t").answer == "Ordered."
    *_, question, answer = model.requests[-1]["messages"]
    assert question.text.startswith("…") and question.text.endswith("Shall I?")
    assert answer.text == "Yes."


def test_a_policy_that_drops_everything_cannot_drop_the_question():
    policy = ContextPolicy(select=lambda items, _: ["drop"] * len(items))
    agent, model = scripted(["Shall I?", "Ordered."], context=policy)
    agent.run("It jams.", thread_id="t")
    agent.run("Yes.", thread_id="t")
    assert [m.text for m in model.requests[-1]["messages"][-2:]] == ["Shall I?", "Yes."]


def interrupted(effect, reply, **options):
    """What the model is told in the next task, after a cancel in the middle of `slow`."""
    entered, release = threading.Event(), threading.Event()

    @tool(effect=effect)
    def slow() -> str:
        """Build the yearly report."""
        entered.set()
        release.wait(30)
        return "built"

    @tool(effect="write")
    def send(text: str) -> str:
        """Send a notice to the customer."""
        return "sent"

    async def cancel():
        running = asyncio.create_task(agent.arun("Build it.", thread_id="t"))
        await asyncio.to_thread(entered.wait, 30)
        running.cancel()
        await asyncio.wait([running])

    agent, model = scripted([reply, "Sorry."], slow, send, manual, writes="allow", **options)
    try:
        asyncio.run(cancel())
        assert agent.run("What happened?", thread_id="t").answer == "Sorry."
    finally:
        release.set()
    assert_valid(model.requests[-1]["messages"])
    return model.requests[-1]["messages"]


def test_a_read_that_was_cut_off_is_reported_as_interrupted():
    [told] = results(interrupted("read", call("slow")))
    assert told["error"]["code"] == "unavailable" and "interrupted" in told["error"]["message"]


def test_a_write_that_was_cut_off_is_reported_as_in_doubt():
    assert codes(interrupted("write", call("slow"))) == ["outcome_unknown"]


def test_calls_around_one_that_was_cut_off_each_get_what_is_true_of_them():
    reply = [call("manual", page=1), call("send", text="a"), call("slow"), call("send", text="b")]
    told = interrupted("write", reply)
    assert codes(told) == [None, None, "outcome_unknown", "unavailable"]
    assert results(told)[1]["data"] == "sent"


def test_a_call_that_a_new_message_withdrew_is_not_reported_as_interrupted():
    send = tool(
        lambda: "sent", effect="write", name="send", description="Send the customer a notice."
    )
    agent, _ = scripted([call("send"), "Fine."], send, writes="ask")
    agent.run("Send it.", thread_id="t")
    [told] = results(agent.run("No, wait.", thread_id="t"))
    assert told["error"]["code"] == "rejected" and "new message" in told["error"]["message"]
