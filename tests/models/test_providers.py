"""What only one provider does, and what is learnt from a server's refusal."""

import asyncio
import json

import pytest
from genai_prices import Usage, calc_price
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from langgraph.graph import MessagesState, StateGraph
from support.endpoint import Endpoint, Raw, calls, chunk, error, event, says
from support.providers import Azure, Claude, Gemini, Responses, Step, calling
from support.replies import OSLO

from checkrein import Agent, Budget, Price, tool
from checkrein.models.envelope import Completion
from checkrein.models.fallbacks import FallbackChain
from checkrein.models.reading import read_reply, stored_message
from checkrein.models.request import Answered, Request
from checkrein.runtime.concurrency import on_agent_loop, run_sync
from checkrein.runtime.timing import Deadline


@pytest.mark.parametrize(
    ("spec", "path"),
    [
        ("openai:gpt-5.6-terra", "/v1/responses"),
        ("openai:gpt-5.4-pro", "/v1/responses"),
        ("openai:qwen3-pro", "/v1/chat/completions"),
        ("openai:openai/gpt-6-luna", "/v1/chat/completions"),
        ("openai_responses:qwen3", "/v1/responses"),
        ("openai_chat:gpt-6-luna", "/v1/chat/completions"),
    ],
)
def test_the_name_chooses_the_api(start, desk, spec, path):
    server = start(Responses)
    Agent(spec, desk.tools).run("Hello")
    assert server.paths[0] == path


def test_a_refusal_that_names_responses_is_followed_from_then_on(start, desk):
    server = start(Responses)
    server.play(calling(OSLO), "Sun.")
    assert Agent("openai:a-deployment", desk.tools).run("Hello").answer == "Sun."
    assert server.paths == ["/v1/chat/completions", "/v1/responses", "/v1/responses"]


def test_an_old_azure_version_gets_chat_completions(start, desk):
    server = start(Azure)
    refusal = error(400, "Responses API is enabled only for api-version 2025-03-01-preview")
    Endpoint.play(server, lambda request: refusal if "input" in request else "Fine.")
    assert Agent("azure_openai:gpt-6-luna", desk.tools).run("Hello").answer == "Fine."
    assert ["input" in request for request in server.requests] == [True, False]


@pytest.mark.parametrize("key", ["function_call", "tool_calls"])
def test_an_empty_call_beside_an_answer_is_no_call(desk, key):
    empty = {"name": "", "arguments": ""}
    message = {"content": "Four.", key: [{"function": empty}] if key == "tool_calls" else empty}
    assert desk.run(Raw({"choices": [{"message": message}]})).answer == "Four."


def test_a_server_without_responses_gets_chat_completions(desk):
    assert desk.run("Fine.", model=desk.server.model("gpt-6-luna")).answer == "Fine."


@pytest.mark.parametrize(
    ("refusal", "suits"),
    [
        ("Use 'max_completion_tokens' instead.", lambda r: "max_completion_tokens" in r),
        ("Your organization must be verified to stream this model.", lambda r: not r["stream"]),
        ("reasoning_content is missing in a tool call", lambda r: "reasoning_content" in str(r)),
        ("Function call is missing a thought_signature.", lambda r: "skip_thought" in str(r)),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_request_is_changed_to_suit_and_refused_only_once(desk, refusal, suits, stream):
    def script(request):
        if not suits(request):
            return error(400, refusal)
        return calls(("list_cities", {})) if len(request["messages"]) < 6 else "Sun."

    assert desk.run(calls(OSLO), script, stream=stream, budget=Budget(tokens=9000)).answer == "Sun."
    assert len(desk.server.requests) == 4


def test_a_change_that_did_not_help_is_not_kept(desk):
    with desk.agent(error(400, "stream_options cannot fix this")) as agent:
        assert agent.run("Hello").stop == "model_error"
        desk.server.play("Fine.")
        agent.run("Hello")
    assert "stream_options" in desk.server.requests[0]


def test_claude_goes_on_after_it_pauses_its_turn(start, desk):
    server = start(Claude)
    server.play(Step("Let me search.", end="paused", searched=True), "It rains.")
    assert Agent(server.spec, desk.tools).run("Weather?").answer == "It rains."
    last = server.requests[1]["messages"][-1]
    assert [block["type"] for block in last["content"]][:2] == ["thinking", "server_tool_use"]
    assert not server.refusals


def test_claudes_turn_comes_back_in_its_order(start, desk):
    server = start(Claude)
    server.play(Step("Both.", [OSLO, ("list_cities", {})]), "Done.")
    Agent(server.spec, desk.tools).run("Weather?")
    back = [block["type"] for block in server.requests[1]["messages"][1]["content"]]
    assert back == ["thinking", "text", "tool_use", "thinking", "tool_use"]


def test_reasoning_that_the_provider_no_longer_takes_does_not_end_the_thread(start, desk):
    server = start(Responses)
    server.play(calling(OSLO), "Sun.")
    agent = Agent(server.spec, desk.tools)
    agent.run("Weather?", thread_id="t")
    server.marks.clear()  # as after a move to another organization
    assert agent.run("And now?", thread_id="t").answer == "Sun."
    assert len(server.refusals) == 1


@pytest.mark.parametrize(
    ("kind", "place"),
    [(Claude, "messages.1.content.0"), (Responses, "input[2].id"), (Gemini, "contents[1].parts")],
)
def test_a_turn_that_is_refused_for_any_reason_is_sent_plain(start, desk, kind, place):
    server = start(kind)
    server.play(calling(OSLO), server.error(400, f"{place}: not valid"), "Sun.")
    assert Agent(server.spec, desk.tools).run("Weather?").answer == "Sun."
    assert [server.returned(request)[0] for request in server.requests] == [False, True, False]


def test_a_thinking_budget_gives_way_to_a_smaller_cap(start):
    server = start(Claude)
    model = ChatAnthropic(
        model="claude-haiku-4-5", thinking={"type": "enabled", "budget_tokens": 2000}
    )
    for tokens, thinks in [(1500, False), (9000, True)]:
        Agent(model, budget=Budget(tokens=tokens)).run("Hello")
        assert ("thinking" in server.requests[-1]) is thinks


def test_claude_gets_no_more_strict_tools_than_it_takes(start):
    server = start(Claude)
    many = [{"name": f"t{n}", "description": "Do.", "parameters": {}} for n in range(25)]
    lineup = FallbackChain([server.spec], timeout=20, prices={})
    run_sync(lineup.ask(Request([HumanMessage("Hi")], many), Deadline.after(60)))
    assert sum(each.get("strict", False) for each in server.requests[0]["tools"]) == 20


def test_a_prompt_that_gemini_blocks_is_refused(start):
    server = start(Gemini)
    server.play(Raw([{"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}}]))
    assert (Agent(server.spec).run("Hello").stop, len(server.requests)) == ("refused", 1)


@pytest.mark.parametrize("reason", ["OTHER", "MALFORMED_RESPONSE", "MALFORMED_FUNCTION_CALL"])
def test_a_reply_that_gemini_gave_up_on_is_no_answer(start, reason):
    server = start(Gemini)
    candidate = {"content": {"parts": [{"text": "It is"}]}, "finishReason": reason}
    server.play(Raw([{"candidates": [candidate]}]), "It is 23 degrees.")
    assert Agent(server.spec).run("Hello").answer == "It is 23 degrees."


@pytest.mark.parametrize("kind", [Responses, Claude, Gemini])
def test_blocks_that_version_0_1_0_stored_are_not_sent(start, kind):
    server = start(kind)
    blocks = [{"type": "thinking", "thinking": "", "signature": "old"}]
    call = {"name": "look", "args": {}, "id": "c1"}
    old = AIMessage(blocks, tool_calls=[call], response_metadata={"model_provider": "anthropic"})
    messages = [HumanMessage("Hi"), old, ToolMessage("a tree", tool_call_id="c1", name="look")]
    request = Request(messages, [{"name": "look", "description": "Look.", "parameters": {}}])
    run_sync(FallbackChain([server.spec], timeout=20, prices={}).ask(request, Deadline.after(60)))
    assert not server.refusals


@pytest.mark.filterwarnings("ignore:.*truncated the prompt")
@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "reasoning_details"])
def test_reasoning_counts_against_the_window_under_each_name(desk, field):
    turns = [calls(("get_weather", {"city": f"city {n}"})) for n in range(12)]
    for turn in turns:
        thought = "let me think about it " * 150
        turn.message[field] = [{"text": thought}] if field == "reasoning_details" else thought
        turn.usage = None
    assert desk.run(*turns, "Done.", window=4000).answer == "Done."
    assert max(len(json.dumps(request)) for request in desk.server.requests) / 4 < 4400


def test_a_reused_id_takes_its_block_and_signature_along():
    raw = AIMessage(
        [{"type": "tool_use", "id": "old", "name": "f", "input": {}, "partial_json": "{"}],
        tool_calls=[{"name": "f", "args": {}, "id": "old"}],
        additional_kwargs={"__signatures__": {"old": "c2ln"}},
        response_metadata={"origin": {"format": "any"}, "headers": {"set-cookie": "secret"}},
    )
    message = stored_message(raw, read_reply(raw, {"f": {}}), ["new"])
    assert message.additional_kwargs.pop("given_ids") == {"new": "old"}
    stored = str(message)
    assert stored.count("'new'") == 3 and "old" not in stored and "secret" not in stored


@pytest.mark.parametrize(
    ("name", "prices", "dollars"),
    [
        ("house", {"house": Price(1, 10)}, 0.61),
        ("house", {"house": Price(1, 10, cached=0.1)}, 0.16),
        ("gpt-5.4", {}, 0.1 * 5 + 0.5 * 0.5 + 0.001 * 22.5),  # the rates for a long prompt
    ],
)
def test_a_long_and_mostly_cached_prompt_is_priced(name, prices, dollars):
    usage = {"prompt_tokens": 600_000, "completion_tokens": 1000, "cached_tokens": 500_000}
    with Endpoint(says("Hi.", usage=usage)) as server:
        cost = Agent(server.model(name), prices=prices).run("Hello").usage.cost
    assert cost == pytest.approx(dollars)


@pytest.mark.parametrize(
    ("name", "url", "seller"),
    [
        ("openai/gpt-oss-120b", "https://api.groq.com/openai/v1", "groq"),
        ("openai/gpt-oss-120b", "https://openrouter.ai/api/v1", "openrouter"),
        ("deepseek-flash", "https://gateway.example/v1", "deepseek"),
        ("models/gemini-3.5-flash", "https://gateway.example/v1", "google"),
    ],
)
def test_the_price_is_that_of_whoever_serves_the_model_or_else_its_makers(name, url, seller):
    lineup = FallbackChain(
        [ChatOpenAI(model=name, base_url=url, api_key="k")], timeout=1, prices={}
    )
    counts = {"input_tokens": 9000, "output_tokens": 100}
    reply = AIMessage("Hi.", usage_metadata=counts | {"total_tokens": 9100})
    listed = calc_price(Usage(**counts), name.removeprefix("models/"), provider_id=seller)
    assert lineup.used(Answered(reply, name), 0).cost == pytest.approx(float(listed.total_price))


@pytest.mark.parametrize("count", [10**30, -5, "many", 10**6])
def test_counts_that_cannot_be_right_do_no_harm(count):
    usage = {"prompt_tokens": 50, "completion_tokens": count, "cached_tokens": count}
    with Endpoint(says("Hi.", usage=usage)) as server:
        result = Agent(server.model("gpt-5.4")).run("Hello")
    assert result.answer == "Hi." and 0 < result.usage.cost < 20


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.text(max_size=5), min_size=1), st.integers(1, 40), st.sampled_from([b"\n", b"\r\n"])
)
def test_a_stream_reads_the_same_however_its_bytes_are_split(texts, size, newline):
    chunks = [json.dumps(chunk(content=text), ensure_ascii=False) for text in texts]
    data = b"".join(map(event, [*chunks, chunk("stop"), "[DONE]"])).replace(b"\n", newline)
    completion = Completion()
    blocks = [data[at : at + size] for at in range(0, len(data), size)]
    shown = [text for block in [*blocks, None] for text in completion.feed(block)]
    assert "".join(shown) == completion.message().text == "".join(texts)


def test_an_argument_whose_null_means_something_is_not_made_strict(start):
    @tool(effect="read", outside=False)
    def find(name: str, limit: int | None = 10, city: str | None = None) -> str:
        """Find customers by their name."""

    server = start(Responses)
    Agent(server.spec, [find]).run("Hello")
    sent = server.requests[0]["tools"][0]
    assert not sent["strict"] and sent["parameters"]["required"] == ["name"]
    assert ["null" in str(each) for each in sent["parameters"]["properties"].values()] == [0, 1, 0]


def test_a_chat_client_sees_a_tools_real_name(start):
    server = start(Claude)
    server.play(calling(("查天气", {})), "晴。")
    weather = tool(
        lambda: "晴", effect="read", outside=False, name="查天气", description="Give the weather."
    )
    seen = Agent(server.spec, [weather]).graph.stream({"messages": "天气"}, stream_mode="messages")
    assert [call["name"] for m, _ in seen for call in getattr(m, "tool_calls", ())] == ["查天气"]


def test_a_chat_client_does_not_see_a_reply_that_is_the_programs_own():
    async def node(state):
        request = Request([HumanMessage("Summarise.")], internal=True)
        await on_agent_loop(lineup.ask(request, Deadline.after(60)))

    with Endpoint("A summary.") as server:
        lineup = FallbackChain([server.model()], timeout=20, prices={})
        graph = StateGraph(MessagesState).add_node(node).set_entry_point("node").compile()

        async def watched():
            return [each async for each in graph.astream({"messages": []}, stream_mode="messages")]

        assert (asyncio.run(watched()), len(server.requests)) == ([], 1)
