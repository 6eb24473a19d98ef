"""Loops that vary their words, and what a long task is told of the time."""

import itertools
import threading
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from support.agents import results, scripted

from checkrein import Agent, Budget, tool
from checkrein.testing import ScriptedModel, call


def searching(returns, effect="read", **options):
    about = {"name": "search", "description": "Search the help pages.", "outside": False}
    return tool(lambda query: returns(query), effect=effect, **about, **options)


@tool(effect="read", outside=False)
def track(order: str) -> str:
    """Say where an order is."""
    return "shipped"


def wordings(pattern="{}"):
    words = ("".join(each) for each in itertools.permutations("退货政策规定"))
    return lambda _: call("search", query=pattern.format(next(words)))


@pytest.mark.parametrize(
    "search",
    [
        searching(lambda query: ["We open at nine."]),
        searching(lambda query: f"Nothing matches {query}."),
        searching(str, rule=lambda args: f"{args['query']} is not allowed."),
        searching(
            lambda query: {"hits": [], "requestId": hex(hash(query)), "took": hash(query) % 99}
        ),
    ],
    ids=["same", "quoting", "refused", "stamped"],
)
def test_other_words_for_the_same_result_get_a_hint_and_then_a_stop(search):
    result = scripted(wordings(), search)[0].run("How?")
    assert (result.stop, result.usage.steps) == ("repeated_call", 7)
    assert ["hint" in each for each in results(result)] == [False] * 3 + [True] * 4


@pytest.mark.parametrize(
    ("search", "model"),
    [
        (track, lambda said: call("track", order=f"A{len(said)}")),
        (searching(lambda query: "noted", "write"), wordings()),
        (searching(lambda query: query[::-1]), wordings()),
        (searching(lambda query: "running", repeats=20), wordings()),
    ],
    ids=["other ids", "writes", "other results", "polled"],
)
def test_work_that_gets_somewhere_is_no_loop(search, model):
    agent, _ = scripted(model, search, writes="allow", budget=Budget(steps=12))
    assert agent.run("Go.").stop == "max_steps"


def test_a_task_that_goes_on_knows_todays_date_in_its_users_zone(monkeypatch):
    class Later(datetime):
        @classmethod
        def now(cls, zone=None):
            return datetime(2031, 5, 1, 20, tzinfo=ZoneInfo("UTC")).astimezone(zone)

    agent, model = scripted(
        [call("search", query="a"), "Done."], searching(str, "write"), writes="ask"
    )
    paused = agent.run("Go.", timezone="Asia/Shanghai")
    monkeypatch.setattr("checkrein.context.prompt.datetime", Later)
    agent.resume(paused.thread_id, approve=[paused.pending[0].id])
    assert "2031-05-02, in time zone Asia/Shanghai" in model.requests[1]["messages"][-1].text


def test_what_was_read_before_the_deadline_stays_in_the_thread():
    over = threading.Event()

    class Stalling(ScriptedModel):
        def _stream(self, *args, **keywords):
            yield from itertools.islice(super()._stream(*args, **keywords), 3)
            over.wait(30)

    agent = Agent(Stalling(["Unplug the kettle. Then wait."]), budget=Budget(seconds=1.5))
    *events, last = agent.stream("How?", thread_id="t")
    over.set()
    assert (last.result.stop, any(each.retract for each in events)) == ("deadline", False)
    assert agent.history("t")[-1].text == "".join(each.text for each in events) != ""
