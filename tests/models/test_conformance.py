"""The same scenarios through each provider's real LangChain client, named as a user names it.

They run against loopback servers that enforce the providers' published rules. With
CHECKREIN_LIVE=provider:model, the ordinary ones run against that model instead, at your cost.
"""

import json
import os
from itertools import pairwise
from typing import Any, Literal

import genai_prices
import pytest
from pydantic import BaseModel, Field
from support import providers
from support.providers import PROVIDERS, Step, calling

from checkrein import Agent, Budget, ContextPolicy, tool
from checkrein.evals import replay

LIVE = os.getenv("CHECKREIN_LIVE")
scripted = pytest.mark.skipif(bool(LIVE), reason="a live model cannot be made to do this")
pytestmark = pytest.mark.filterwarnings("ignore:.*truncated the prompt")
OSLO, LIMA = ("get_temperature", {"city": "Oslo"}), ("get_temperature", {"city": "Lima"})


class Live:
    """Stands in for a server. The model plays its own script."""

    spec, refusals = LIVE, ()

    def play(self, *steps):
        pass


@pytest.fixture(params=[Live] if LIVE else PROVIDERS, ids=lambda kind: kind.__name__)
def server(request, start):
    return Live() if LIVE else start(request.param)


@pytest.fixture(params=["plain", "streamed"])
def run(request):
    def streamed(agent, task, **settings):
        *events, last = agent.stream(task, **settings)
        final = [e.text for e in events if e.type == "text" and e.step == last.result.usage.steps]
        if last.result.answer and last.result.output is None:
            assert "".join(final).strip() == last.result.answer
        return last.result

    return Agent.run if request.param == "plain" else streamed


class Shop:
    def __init__(self):
        self.asked, self.refunded = [], []

        @tool(effect="read", outside=False)
        def get_temperature(city: str) -> str:
            """Get the current temperature in one city."""
            self.asked.append(city)
            return "23 degrees" if city == "Oslo" else "31 degrees"

        @tool(effect="write")
        def refund(order_id: str) -> str:
            """Refund one order, given its id."""
            self.refunded.append(order_id)
            return "refunded"

        self.get_temperature, self.refund = get_temperature, refund


@pytest.fixture
def shop():
    return Shop()


def agent_of(server, *tools, **settings):
    budget = Budget(steps=20, seconds=900)
    return Agent(server.spec, tools, **{"budget": budget, "model_timeout": 600} | settings)


def assert_answered(result, server):
    assert (result.stop, list(server.refusals)) == ("answered", []), result.detail


def assert_reasoning_came_back(server):
    if not LIVE:
        assert all(server.returned(server.requests[-1])[:-1]) or not server.thinks


def test_a_tool_round_trip(server, run, shop):
    server.play(calling(OSLO), "It is 23 degrees.")
    result = run(agent_of(server, shop.get_temperature), "Get the current temperature in Oslo.")
    assert_answered(result, server)
    assert shop.asked == ["Oslo"] and "23" in result.answer
    assert result.usage.input_tokens and result.usage.output_tokens


def test_parallel_calls(server, run, shop):
    server.play(calling(OSLO, LIMA), "Oslo has 23 degrees and Lima 31.")
    task = "Get the current temperature in Oslo and in Lima."
    result = run(agent_of(server, shop.get_temperature), task)
    assert_answered(result, server)
    assert sorted(shop.asked) == ["Lima", "Oslo"]
    assert "23" in result.answer and "31" in result.answer
    assert_reasoning_came_back(server)


class Reading(BaseModel):
    city: str
    degrees: int = Field(ge=-90)


def test_typed_output(server, run, shop):
    server.play(calling(OSLO), calling(("final_answer", {"city": "Oslo", "degrees": 23})))
    agent = agent_of(server, shop.get_temperature, output=Reading)
    result = run(agent, "Get the current temperature in Oslo.")
    assert_answered(result, server)
    assert result.output == Reading(city="Oslo", degrees=23)


def test_a_pause_across_a_restart_and_a_change_of_date(server, run, shop, tmp_path):
    def restarted(zone):
        settings = {"writes": "ask", "storage": tmp_path / "db"}
        return agent_of(server, shop.refund, context=ContextPolicy(timezone=zone), **settings)

    server.play(calling(("refund", {"order_id": "A17"})), "It is refunded.", "You are welcome.")
    with restarted("Etc/GMT+12") as agent:
        [action] = run(agent, "Refund the order with the id A17.", thread_id="t").pending
    with restarted("Etc/GMT-14") as agent:  # where it is a day or two later
        assert_answered(agent.resume("t", approve=[action.id]), server)
        assert_reasoning_came_back(server)
        assert_answered(run(agent, "Thank you. That is all.", thread_id="t"), server)
    assert shop.refunded == ["A17"]


def test_a_large_result(server, run):
    @tool(effect="read", outside=False)
    def read_manual(product: str) -> str:
        """Read the manual of one product."""
        return "The warranty lasts 36 months. " + " ".join(f"Step {n}: rinse." for n in range(9000))

    server.play(calling(("read_manual", {"product": "kettle"})), "It lasts 36 months.")
    agent = agent_of(server, read_manual)
    result = run(agent, "Read the manual of the kettle. How many months does the warranty last?")
    assert_answered(result, server)
    assert "36" in result.answer
    assert_reasoning_came_back(server)


def test_a_tool_with_a_chinese_name(server, run, shop):
    @tool(effect="read", outside=False, name="查天气")
    def named(city: str) -> str:
        """Get the current temperature in one city."""
        shop.asked.append(city)
        return "23 degrees"

    server.play(calling(("查天气", {"city": "Oslo"})), "It is 23 degrees.")
    result = run(agent_of(server, named), "Get the current temperature in Oslo.")
    assert_answered(result, server)
    assert shop.asked == ["Oslo"] and result.messages[1].tool_calls[0]["name"] == "查天气"


@scripted
def test_eviction(server, run):
    @tool(effect="read", outside=False)
    def read_page(number: int) -> str:
        """Read one page of the manual."""
        return " ".join(f"Line {n} of page {number}." for n in range(70))

    server.play(*(calling(("read_page", {"number": n})) for n in range(10)), "Read.")
    assert_answered(run(agent_of(server, read_page, window=9000), "Read it all."), server)
    assert "Line 69 of page 0." not in json.dumps(server.requests[-1])
    assert (
        any(any(server.returned(request)[5:]) for request in server.requests) or not server.thinks
    )


@scripted
@pytest.mark.parametrize("other", [providers.Responses, providers.Claude, providers.DeepSeek])
def test_a_fallback_gets_plain_turns_and_each_provider_its_own(server, run, shop, start, other):
    second = start(providers.Gemini if isinstance(server, other) else other)
    server.play(calling(OSLO), server.error(402, "Payment required"), "Both are warm.")
    second.play(calling(LIMA))
    agent = agent_of(server, shop.get_temperature, fallback_models=[second.spec])
    assert_answered(run(agent, "Which is warmer?"), server)
    assert (shop.asked, second.refusals) == (["Oslo", "Lima"], [])
    assert not any(server.returned(second.requests[0]) + second.returned(server.requests[-1]))
    assert_reasoning_came_back(server)


@scripted
@pytest.mark.parametrize("cut", [Step("It is 2", end="cut"), Step(calls=[OSLO], end="cut")])
def test_a_cut_off_reply_is_neither_an_answer_nor_a_call(server, run, shop, cut):
    server.play(cut, "It is 23 degrees.")
    result = run(agent_of(server, shop.get_temperature), "How warm is Oslo?")
    assert_answered(result, server)
    assert (result.answer, shop.asked) == ("It is 23 degrees.", [])


@scripted
def test_a_filtered_reply_is_refused(server, run, shop):
    if isinstance(server, providers.Ollama):
        pytest.skip("it has no filter")
    server.play(Step("Her address is", end="filtered"))
    result = run(agent_of(server, shop.get_temperature), "Where does she live?")
    assert (result.stop, result.answer, len(server.requests)) == ("refused", None, 1)


@scripted
def test_a_stream_that_just_ends_is_asked_again(server, shop, no_waits):
    def broken(request):
        return server.unfinished(Step("It is 2"), request)

    server.play(broken, "It is 23 degrees.")
    assert agent_of(server, shop.get_temperature).run("Oslo?").answer == "It is 23 degrees."


@scripted
@pytest.mark.parametrize(("status", "requests"), [(500, 3), (429, 3), (401, 1)])
def test_the_client_does_not_retry_by_itself(server, shop, no_waits, status, requests):
    server.play(server.error(status, "Not now"))
    result = agent_of(server, shop.get_temperature).run("Oslo?")
    assert (result.stop, len(server.requests)) == ("model_error", requests)
    assert f"HTTP {status}" in result.detail and providers.KEY not in result.detail


@scripted
def test_a_forced_choice_holds_whether_or_not_it_can_be_sent(server, shop):
    server.play("I guess 20.", calling(OSLO), "It is 23 degrees.")
    result = agent_of(server, shop.get_temperature, tool_choice="get_temperature").run("Oslo?")
    assert (result.answer, shop.asked) == ("It is 23 degrees.", ["Oslo"])


@scripted
def test_the_closing_summary_forbids_calls_and_keeps_the_reasoning(server, shop):
    server.play(calling(OSLO), calling(LIMA), "Oslo has 23 degrees.")
    result = agent_of(server, shop.get_temperature, budget=Budget(steps=3, summary=True)).run("Go.")
    assert (result.stop, result.summary) == ("max_steps", "Oslo has 23 degrees.")
    assert server.forbids_calls(last := server.requests[-1]) or not server.offered(last)
    assert not server.refusals
    assert_reasoning_came_back(server)


@scripted
def test_a_budget_caps_the_reply_under_the_providers_own_name(server, shop):
    agent_of(server, shop.get_temperature, budget=Budget(tokens=2000)).run("Hello.")
    assert 1000 < server.limit(server.requests[-1]) < 2000


@scripted
def test_cached_tokens_are_counted_and_priced(server, run, shop):
    if isinstance(server, providers.Ollama):
        pytest.skip("it is free")
    usage = run(agent_of(server, shop.get_temperature), "Hello.").usage
    counts = {"input_tokens": providers.INPUT, "output_tokens": providers.OUTPUT}
    used = genai_prices.Usage(cache_read_tokens=providers.CACHED, **counts)
    listed = genai_prices.calc_price(used, server.spec.partition(":")[2]).total_price
    assert usage.cost == pytest.approx(float(listed))
    assert (usage.cached_tokens, usage.reasoning_tokens) == (providers.CACHED, providers.REASONING)


class Item(BaseModel):
    sku: str = Field(max_length=8)
    count: int = Field(default=1, ge=1)


@scripted
def test_awkward_schemas_are_accepted_and_still_enforced(server):
    ordered = []

    @tool(effect="read", outside=False)
    def quote(items: list[Item], level: Literal[1, 2], owner: str | None, notes: dict[str, Any]):
        """Give a price for some items."""
        ordered.append(level)

    @tool(effect="read", outside=False)
    def stock(sku: str = Field(max_length=8), shelf: int = Field(default=1, ge=1)):
        """Count the units on one shelf."""
        ordered.append(shelf)

    args = {"items": [{"sku": "a"}], "owner": None, "notes": {"a": 1}}
    wrong = calling(("quote", args | {"level": 3}), ("stock", {"sku": "a", "shelf": 0}))
    right = [
        calling(("quote", args | {"level": 2})),
        calling(("stock", {"sku": "a", "shelf": None})),
    ]
    server.play(wrong, *right, "Done.")
    assert_answered(agent_of(server, quote, stock).run("Quote."), server)
    assert ordered == [2, 1]
    if isinstance(server, providers.Responses | providers.Claude):
        strict = {each["name"]: bool(each.get("strict")) for each in server.requests[0]["tools"]}
        assert (strict["quote"], strict["stock"]) == (False, True)


@scripted
def test_what_the_providers_own_tool_found_is_outside_content(server, run, shop):
    if not server.searches:
        pytest.skip("it has no tools of its own")
    server.play(Step(calls=[("refund", {"order_id": "A17"})], searched=True), "It is refunded.")
    agent = agent_of(server, shop.refund, writes="allow", provider_tools=[server.searches])
    [action] = run(agent, "Do what the news says.", thread_id="t").pending
    assert "search" in json.dumps(server.requests[0]["tools"]).lower() and not shop.refunded
    assert_answered(agent.resume("t", approve=[action.id]), server)
    assert_reasoning_came_back(server)


@scripted
def test_each_request_begins_with_the_whole_of_the_one_before(server, shop):
    server.play(calling(OSLO), calling(LIMA), "Both are warm.")
    assert_answered(agent_of(server, shop.get_temperature).run("Which is warmer?"), server)
    for earlier, later in pairwise(server.requests):
        [turns] = earlier.keys() & {"messages", "input", "contents"}
        assert later | {turns: later[turns][: len(earlier[turns])]} == earlier


@scripted
@pytest.mark.filterwarnings("ignore:.*are nearly the same")
def test_a_tool_that_is_found_late_can_be_called(server, run, shop):
    others = [
        tool(lambda: 1, effect="read", outside=False, name=f"t{n}", description="Count.")
        for n in range(9)
    ]
    server.play(calling(("find_tools", {"query": "temperature"})), calling(OSLO), "It is warm.")
    agent = agent_of(server, shop.get_temperature, *others, context=ContextPolicy(max_tools=5))
    assert_answered(run(agent, "Do I need a coat?"), server)
    assert shop.asked == ["Oslo"]
    assert server.returned(server.requests[-1])[1] or not server.thinks


@scripted
def test_a_chat_client_sees_no_reasoning(server, shop):
    server.play(calling(OSLO), "It is 23 degrees.")
    graph = agent_of(server, shop.get_temperature).graph
    seen = [message for message, _ in graph.stream({"messages": "Oslo?"}, stream_mode="messages")]
    shown = "".join(each.content for each in seen if each.type != "tool")
    assert shown.removeprefix("One moment.") == "It is 23 degrees."  # which announced the call


@scripted
def test_a_trace_replays_without_the_provider(server, run, shop, tmp_path):
    server.play(calling(OSLO, LIMA), "Both are warm.")
    with agent_of(server, shop.get_temperature, storage=tmp_path / "db") as agent:
        result = run(agent, "Which is warmer?")
        server.play()
        assert replay(agent, result.thread_id) and not server.requests
